"""The rows and the labels of each split: counted, printed and checked."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import say, warn
from spark_hist_boost.cli.io.table import Kind
from spark_hist_boost.cli.labels import Label
from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.cli.tasks import Task
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input

_PURPOSES = {
    "train": "to train on",
    "validation": "to validate on",
    "test": "to test on",
    "overlapping": "set aside as later rows of an earlier query or copies of an earlier row",
    "skipped": "skipped for lack of a label",
}
_MOST_RATES = 5


def count_rows(
    rows: DataFrame, label: Label, role: Column, options: TrainOptions
) -> dict[str, int]:
    value = column(label.name)
    role = F.when(value.isNull(), "skipped").otherwise(role)
    if label.kind is Kind.NUMBER:
        role = F.when(F.abs(value) == float("inf"), "infinite").otherwise(role)
    with blaming_input("cannot compute the rows and their labels"):
        found = {row[0]: row[1] for row in rows.groupBy(role).count().collect()}
    counts = {name: found.get(name, 0) for name in _PURPOSES}
    if not (options.validation_condition or options.validation_time or options.validation_fraction):
        del counts["validation"]
    if not counts["overlapping"]:
        del counts["overlapping"]
    say("Rows: " + ", ".join(f"{count:,} {_PURPOSES[name]}" for name, count in counts.items()))
    if "infinite" in found:
        raise InputError(f"the label is infinite in {found['infinite']:,} rows")
    _refuse_empty_splits(counts, options)
    return counts


def no_rows(path: str | None, options: TrainOptions) -> InputError:
    condition = " and meets --where" if options.where else ""
    return InputError(f"{path} has no row that has a label{condition}")


def _refuse_empty_splits(counts: dict[str, int], options: TrainOptions) -> None:
    learnt = counts["train"] + counts.get("validation", 0)
    if not options.test and bool(learnt) != bool(counts["test"]):
        raise InputError(f"{options.data} has too few rows to hold a fifth out: pass --test")
    if not counts["test"]:
        raise no_rows(options.test, options)
    for name in ("train", "validation"):
        if counts.get(name) == 0:
            raise InputError(f"the validation split leaves no row {_PURPOSES[name]}")


def say_label_rates(rows: DataFrame, label: Label, role: Column, task: Task) -> None:
    value = column(label.name)
    rates = {"Mean label": F.avg(value)}
    if task.is_classification:
        shown = task.some_labels[task.is_binary : _MOST_RATES]
        rates = {f"Share of the label {own}": F.avg((value == own).cast("int")) for own in shown}
    by_role = {name: values for name, *values in rows.groupBy(role).agg(*rates.values()).collect()}
    for place, title in enumerate(rates):
        figures = (f"{name} {by_role[name][place]:.6g}" for name in _PURPOSES if name in by_role)
        say(f"{title}: {', '.join(figures)}")


def check_test_classes(
    train: DataFrame, test: DataFrame, label: Label, rows: int, *, by_time: bool
) -> list[str]:
    value = column(label.name).alias("value")
    unseen = test.select(value).join(train.select(value).distinct(), "value", "anti")
    count, example = unseen.agg(F.count("*"), F.min("value")).collect()[0]
    problem = (
        f"{count:,} of {rows:,} test rows have a label that no training row has, "
        f"such as {example!r}"
    )
    if count > rows / 2 and by_time:
        raise InputError(
            f"{problem}. They are the latest rows: --test-time none draws them instead"
        )
    if count > rows / 2:
        raise InputError(
            f"{problem}: the label must name classes, the same in both. An expression can even "
            f"""them out, such as --label "lower(rtrim('.', {label.sources[0]}))" """.strip()
        )
    return [warn(problem)] if count else []
