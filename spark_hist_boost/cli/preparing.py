"""From train.py's options to the rows to train and test on. Nothing here trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.features import Features, choose_features, refuse_doubtful
from spark_hist_boost.cli.holdout import is_held_out
from spark_hist_boost.cli.labels import Label, columns_read, resolve_label
from spark_hist_boost.cli.names import column, unused_name
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.cli.reading import read_table
from spark_hist_boost.cli.table import Kind, Layout, Table
from spark_hist_boost.cli.tasks import Task, choose_task
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.errors import InputError


@dataclass(frozen=True)
class Prepared:
    train: DataFrame
    test: DataFrame
    row_counts: dict[str, int]  # train, test and skipped
    format: str
    task: Task
    column_params: dict[str, Any]  # the estimator's params that name these columns


@contextmanager
def prepared(spark: SparkSession, options: TrainOptions) -> Iterator[Prepared]:
    """The rows stay cached until the block ends."""
    table = read_table(spark, options.data, options.format)
    label = resolve_label(table, options.label)
    features = choose_features(table, label, options)
    refuse_doubtful(table, label, features, options)
    rows = _marked_rows(table, label, features, options).persist()
    try:
        yield _split(rows, table.format, label, features, options)
    finally:
        rows.unpersist()


def _marked_rows(
    table: Table, label: Label, features: Features, options: TrainOptions
) -> DataFrame:
    """The estimator's columns, and last a column that is true in the test rows."""
    inputs = [*features.columns, *options.side_columns.values()]
    where = F.expr(options.where or "true")
    needed = [*inputs, *label.sources, *columns_read(table.rows, where, "--where")]
    mark = unused_name("is_test", [*inputs, label.name])

    def marked(rows: DataFrame, is_test: Column) -> DataFrame:
        with blaming_input("cannot use --where or --label"):
            return rows.where(where).select(
                *map(column, inputs), label.value.alias(label.name), is_test.alias(mark)
            )

    if not options.test:
        return marked(table.rows, is_held_out(table.rows))
    layout = Layout({name: table.kinds[name] for name in needed}, table.width)
    test = read_table(table.rows.sparkSession, options.test, options.format, layout)
    return marked(table.rows, F.lit(False)).union(marked(test.rows, F.lit(True)))


def _split(
    rows: DataFrame, file_format: str, label: Label, features: Features, options: TrainOptions
) -> Prepared:
    is_test = F.col(rows.columns[-1])
    counts = _count_rows(rows, label, is_test, options)
    rows = rows.where(column(label.name).isNotNull())
    task = choose_task(rows.where(~is_test) if options.test else rows, label, options.task)
    say(f"Task: {task}" + ("" if options.task else " (told from the labels; --task sets it)"))
    params = features.params | {"labelCol": label.name}
    if label.kind is not Kind.NUMBER:
        params["predictedLabelCol"] = "predictedLabel"
    train, test = (rows.where(side).drop(is_test) for side in (~is_test, is_test))
    if task.is_classification:
        _check_test_classes(train, test, label, counts["test"])
    return Prepared(train, test, counts, file_format, task, params)


def _count_rows(
    rows: DataFrame, label: Label, is_test: Column, options: TrainOptions
) -> dict[str, int]:
    value = column(label.name)
    role = F.when(value.isNull(), "skipped").when(is_test, "test").otherwise("train")
    if label.kind is Kind.NUMBER:
        role = F.when(F.abs(value) == float("inf"), "infinite").otherwise(role)
    with blaming_input("cannot compute the rows and their labels"):
        found = {row[0]: row[1] for row in rows.groupBy(role).count().collect()}
    counts = {name: found.get(name, 0) for name in ("train", "test", "skipped")}
    say(
        f"Rows: {counts['train']:,} to train on, {counts['test']:,} to test on, "
        f"{counts['skipped']:,} skipped for lack of a label"
    )
    if "infinite" in found:
        raise InputError(f"the label is infinite in {found['infinite']:,} rows")
    if not options.test and bool(counts["train"]) != bool(counts["test"]):
        raise InputError(f"{options.data} has too few rows to hold a fifth out: pass --test")
    for role_name, path in (("train", options.data), ("test", options.test)):
        if not counts[role_name]:
            condition = " and meets --where" if options.where else ""
            raise InputError(f"{path} has no row that has a label{condition}")
    return counts


def _check_test_classes(train: DataFrame, test: DataFrame, label: Label, test_rows: int) -> None:
    value = column(label.name).alias("value")
    unseen = test.select(value).join(train.select(value).distinct(), "value", "anti")
    count, example = unseen.agg(F.count("*"), F.min("value")).collect()[0]
    problem = (
        f"{count:,} of {test_rows:,} test rows have a label that no training row has, "
        f"such as {example!r}"
    )
    if count > test_rows / 2:
        raise InputError(f"{problem}: the label must name classes, the same in both")
    if count:
        say(f"Warning: {problem}")
