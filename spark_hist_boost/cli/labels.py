"""The label, which is a column or a SQL expression, and the task that its values imply."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli import columns
from spark_hist_boost.cli.columns import Kind, column, listing
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input

# Whole labels with a number of values between these two could as well be counts or grades.
_MAX_OBVIOUS_CLASSES, _MAX_PLAUSIBLE_CLASSES = 10, 50


@dataclass(frozen=True)
class Label:
    """What is to be predicted."""

    name: str  # the column that holds it in training
    value: Column  # It is null where the label is missing.
    kind: Kind
    sources: list[str]  # the file's columns that it reads


@dataclass(frozen=True)
class Task:
    """Classification, regression or ranking."""

    name: str
    first_labels: list[Any]  # the distinct labels in order, up to _MAX_PLAUSIBLE_CLASSES + 1

    @property
    def is_classification(self) -> bool:
        return self.name == "classification"

    @property
    def is_binary(self) -> bool:
        return self.is_classification and len(self.first_labels) == 2

    @property
    def metrics(self) -> list[str]:
        """The task's usual metrics. Cross-validation goes by the first."""
        if self.name == "ranking":
            return ["ndcg@10", "ndcg@5", "ndcg@1"]
        if not self.is_classification:
            return ["rmse", "mae", "r2"]
        return (["auc", "aucpr"] if self.is_binary else []) + ["logloss", "accuracy", "error"]

    def __str__(self) -> str:
        if not self.is_classification:
            return self.name
        if len(self.first_labels) > _MAX_PLAUSIBLE_CLASSES:
            return f"classification into more than {_MAX_PLAUSIBLE_CLASSES} classes"
        kind = "binary" if self.is_binary else "multiclass"
        return f"{kind} classification into {listing(self.first_labels)}"


def resolve_label(table: Table, text: str | None) -> Label:
    """Turn the text of --label into a column of numbers, booleans or text."""
    text, names = text or "label", table.rows.columns
    value = columns.expression(text, names)
    sources = columns.columns_read(table.rows.sparkSession, text, names, "--label")
    if not sources:
        raise InputError(f"--label {text!r} reads no column. {columns.hint(text, names)}")
    with blaming_input(f"cannot use --label {text!r}"):
        kind = columns.kind_of(columns.type_of(value, table.rows))
    if kind not in (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT):
        raise InputError(f"--label {text!r} holds {kind.value}, not numbers, booleans or text")
    # To SQL, NaN is a very large number: `delay > 15` would label such rows true.
    numbers = [column(name) for name in sources if table.kinds[name] is Kind.NUMBER]
    numbers += [value] if kind is Kind.NUMBER else []
    value = F.when(~reduce(or_, map(F.isnan, numbers), F.lit(False)), value)
    name = sources[0] if text.lower() == sources[0].lower() else columns.unused_name("label", names)
    return Label(name, value, kind, sources)


def choose_task(rows: DataFrame, label: Label, wanted: str | None) -> Task:
    """Check the task that the user wants against the labelled `rows`, or infer one from them."""
    distinct = rows.select(column(label.name).alias("value")).distinct()
    values = [row.value for row in distinct.orderBy("value").head(_MAX_PLAUSIBLE_CLASSES + 1)]
    if len(values) == 1:
        raise InputError(f"every row has the label {values[0]!r}, so there is nothing to learn")
    if wanted in ("regression", "ranking") and label.kind is not Kind.NUMBER:
        raise InputError(f"{wanted} needs numbers, but the label holds {label.kind.value}")
    if not wanted and label.kind is Kind.TEXT and len({v.lower() for v in values}) < len(values):
        raise InputError(
            f"some of the labels {listing(values)} differ only in letter case. To merge them, pass "
            f'--label "lower({label.sources[0]})"; to keep them apart, --task classification'
        )
    return Task(wanted or infer_task_name(values, label.kind), values)


def infer_task_name(values: list[Any], kind: Kind) -> str:
    """Infer the task from the sorted, distinct labels, or raise if they allow either."""
    if kind is not Kind.NUMBER or len(values) == 2:
        return "classification"
    if len(values) > _MAX_PLAUSIBLE_CLASSES or any(value % 1 for value in values):
        return "regression"
    counts_up = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if counts_up and len(values) <= _MAX_OBVIOUS_CLASSES:
        return "classification"
    raise InputError(
        f"the labels {listing(values)} could be classes or quantities: "
        "pass --task classification or --task regression"
    )
