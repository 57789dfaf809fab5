"""What is to be predicted: a column, or a SQL expression."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.names import column, hint, listing, require_name, unused_name
from spark_hist_boost.cli.table import Kind, Table, kind_of
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.errors import InputError


@dataclass(frozen=True)
class Label:
    name: str  # of the column that holds it in training
    value: Column  # null where the label is missing
    kind: Kind
    sources: list[str]  # the columns that it reads


def resolve_label(table: Table, text: str | None) -> Label:
    names = table.rows.columns
    if text is None and table.format != "libsvm":
        raise InputError(f"--label is required. The columns are: {listing(names)}.")
    text = text or "label"
    if text.isidentifier():
        require_name(text, names, "--label names the column")
    value = column(text) if text in names else F.expr(text)
    sources = columns_read(table.rows, value, f"--label {text!r}")
    if not sources:
        raise InputError(f"--label {text!r} reads no column. {hint(text, names)}")
    kind = kind_of(table.rows.select(value).schema[0].dataType)
    if kind not in (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT):
        raise InputError(f"--label {text!r} holds {kind.value}, not numbers, booleans or text")
    # To SQL, NaN is a very large number: `delay > 15` would label such rows true.
    numbers = [column(name) for name in sources if table.kinds[name] is Kind.NUMBER]
    numbers += [value] if kind is Kind.NUMBER else []
    value = F.when(~reduce(or_, map(F.isnan, numbers), F.lit(False)), value)
    return Label(text if text in names else unused_name("label", names), value, kind, sources)


def columns_read(rows: DataFrame, expression: Column, subject: str) -> list[str]:
    with blaming_input(f"cannot use {subject}"):
        references = rows.select(expression)._jdf.queryExecution().analyzed().references().toSeq()
    typed = {references.apply(index).name().lower() for index in range(references.size())}
    return [name for name in rows.columns if name.lower() in typed]  # SQL ignores case
