"""What is to be predicted: a column, or a SQL expression."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from pyspark.sql import Column
from pyspark.sql import functions as F

from spark_hist_boost.cli.expressions import columns_read, expression
from spark_hist_boost.cli.io.table import Kind, Table, kind_of
from spark_hist_boost.cli.names import column, hint, unused_name
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input


@dataclass(frozen=True)
class Label:
    name: str  # of the column that holds it in training
    value: Column  # null where the label is missing
    kind: Kind
    sources: list[str]  # the columns that it reads


def resolve_label(table: Table, text: str | None) -> Label:
    rows, names = table.rows, table.rows.columns
    text = text or "label"
    value = expression(text, names)
    sources = columns_read(rows.sparkSession, text, names, "--label")
    if not sources:
        raise InputError(f"--label {text!r} reads no column. {hint(text, names)}")
    with blaming_input(f"cannot use --label {text!r}"):
        kind = kind_of(rows.select(value).schema[0].dataType)
    if kind not in (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT):
        raise InputError(f"--label {text!r} holds {kind.value}, not numbers, booleans or text")
    # To SQL, NaN is a very large number: `delay > 15` would label such rows true.
    numbers = [column(name) for name in sources if table.kinds[name] is Kind.NUMBER]
    numbers += [value] if kind is Kind.NUMBER else []
    value = F.when(~reduce(or_, map(F.isnan, numbers), F.lit(False)), value)
    is_column = text.lower() == sources[0].lower()
    return Label(sources[0] if is_column else unused_name("label", names), value, kind, sources)
