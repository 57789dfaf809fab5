"""Which task the labels make, and the metrics that go with it."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.io.table import Kind
from spark_hist_boost.cli.labels import Label
from spark_hist_boost.cli.names import column, listing
from spark_hist_boost.errors import InputError

# Whole labels between these two numbers of values could as well be counts or grades.
_MOST_OBVIOUS_CLASSES = 10
_MOST_PLAUSIBLE_CLASSES = 50


@dataclass(frozen=True)
class Task:
    name: str  # one of TASKS
    some_labels: list[Any]  # all of them, unless there are more than _MOST_PLAUSIBLE_CLASSES

    @property
    def is_classification(self) -> bool:
        return self.name == "classification"

    @property
    def is_binary(self) -> bool:
        return self.is_classification and len(self.some_labels) == 2

    @property
    def metrics(self) -> list[str]:
        """The first is the one that cross-validation goes by."""
        if self.name == "ranking":
            return ["ndcg@10", "ndcg@5", "ndcg@1"]
        if not self.is_classification:
            return ["rmse", "mae", "r2"]
        return (["auc", "aucpr"] if self.is_binary else []) + ["logloss", "accuracy", "error"]

    def __str__(self) -> str:
        if not self.is_classification:
            return self.name
        if len(self.some_labels) > _MOST_PLAUSIBLE_CLASSES:
            return f"classification into more than {_MOST_PLAUSIBLE_CLASSES} classes"
        kind = "binary" if self.is_binary else "multiclass"
        return f"{kind} classification into {listing(self.some_labels)}"


def choose_task(rows: DataFrame, label: Label, wanted: str | None) -> Task:
    """`rows` all have a label."""
    distinct = rows.select(column(label.name).alias("value")).distinct()
    values = [
        row.value for row in distinct.orderBy(F.col("value")).head(_MOST_PLAUSIBLE_CLASSES + 1)
    ]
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
    if kind is not Kind.NUMBER or len(values) == 2:
        return "classification"
    if len(values) > _MOST_PLAUSIBLE_CLASSES or any(value % 1 for value in values):
        return "regression"
    counts_up = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if counts_up and len(values) <= _MOST_OBVIOUS_CLASSES:
        return "classification"
    raise InputError(
        f"the labels {listing(values)} could be classes or quantities: "
        "pass --task classification or --task regression"
    )
