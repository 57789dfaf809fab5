"""From the options to the rows to train and test on. Nothing here trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli.cautions import time_ranges, warn_of_features, warn_of_times
from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.counting import check_test_classes, count_rows, say_label_rates
from spark_hist_boost.cli.doubts import refuse_doubtful
from spark_hist_boost.cli.expressions import columns_read
from spark_hist_boost.cli.features import Features, choose_features
from spark_hist_boost.cli.files.libsvm_reader import QUERY
from spark_hist_boost.cli.files.reading import read_table
from spark_hist_boost.cli.files.spelling import INHERITED
from spark_hist_boost.cli.files.table import Kind, Layout, Request, Table
from spark_hist_boost.cli.labels import Label, resolve_label
from spark_hist_boost.cli.names import column, listing, unused_name
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.cli.splitting import split
from spark_hist_boost.cli.tasks import Task, choose_task
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.errors import InputError


@dataclass(frozen=True)
class Prepared:
    train: DataFrame  # with the validation rows
    test: DataFrame
    fold_column: str
    row_counts: dict[str, int]
    format: str
    task: Task
    column_params: dict[str, Any]  # the estimator's params that name these columns
    layout: Layout  # of the rows to score
    options: TrainOptions  # with what was told from the data
    warnings: list[str]


class _Marked(NamedTuple):
    rows: DataFrame  # the estimator's columns, and these two
    fold_column: str
    role_column: str


@contextmanager
def prepared(spark: SparkSession, options: TrainOptions) -> Iterator[Prepared]:
    """The rows stay cached until the block ends."""
    wanted = partial(_columns_asked_for, spark, options)
    table = read_table(Request(spark, options.data, options, label=options.label, wanted=wanted))
    options = _with_queries(options, table)
    label = resolve_label(table, options.label)
    features = choose_features(table, label, options)
    refuse_doubtful(table, label, features, options)
    with blaming_input("cannot select the rows"):
        marked = _marked_rows(table, label, features, options)
        marked.rows.persist()
    try:
        yield _prepared(marked, table, label, features, options)
    finally:
        marked.rows.unpersist()


def _columns_asked_for(
    spark: SparkSession, options: TrainOptions, names: list[str]
) -> dict[str, str]:
    if not options.label and names[:2] != ["label", "features"]:
        raise InputError(f"--label is required. The columns are: {listing(names)}.")
    typed = {
        "--label": options.label,
        "--where": options.where,
        "--validation-column": options.validation_condition,
    }
    asked = {flag: columns_read(spark, text, names, flag) for flag, text in typed.items() if text}
    asked |= {f"{role}Col": [name] for role, name in options.side_columns.items()}
    asked["--validation-time"] = [options.validation_time] if options.validation_time else []
    asked["--drop"], asked["featuresCols"] = options.drop, options.set.get("featuresCols", [])
    return {name: f"{flag} names the column" for flag, own in asked.items() for name in own}


def _with_queries(options: TrainOptions, table: Table) -> TrainOptions:
    if options.task != "ranking" or "groupCol" in options.set:
        return options
    for name in table.rows.columns:
        if name.lower() in (QUERY, "group"):
            return replace(options, set=options.set | {"groupCol": name})
    raise InputError(
        "ranking needs queries: pass --set groupCol=COLUMN. A libsvm file has them as qid:N, "
        "or their sizes in FILE.query"
    )


def _layout(table: Table, label: Label, names: list[str], options: TrainOptions) -> Layout:
    kinds = {name: table.kinds[name] for name in names}
    spelling = {name: getattr(options, name) for name in INHERITED}
    positions = [] if table.has_names else table.rows.columns
    return Layout(kinds, table.width, table.first_index, positions, label.sources, spelling)


def _marked_rows(table: Table, label: Label, features: Features, options: TrainOptions) -> _Marked:
    spark, where = table.rows.sparkSession, options.where or "true"
    inputs = list(dict.fromkeys([*features.columns, *options.side_columns.values()]))
    fold_column, role_column = (unused_name(n, [*inputs, label.name]) for n in ("fold", "role"))

    def marked(rows: DataFrame, fold: Column, role: Column) -> DataFrame:
        own = label.value.alias(label.name), fold.alias(fold_column), role.alias(role_column)
        return rows.where(where).select(*map(column, inputs), *own)

    drawn = split(table, table.rows.where(where), options)
    rows = marked(table.rows, drawn.fold, drawn.role)
    if options.test:
        filtered_by = columns_read(spark, where, table.rows.columns, "--where")
        layout = _layout(table, label, [*inputs, *label.sources, *filtered_by], options)
        test = read_table(Request(spark, options.test, options, layout))
        rows = rows.union(marked(test.rows, F.lit(0), F.lit("test")))
    return _Marked(rows, fold_column, role_column)


def _prepared(
    marked: _Marked, table: Table, label: Label, features: Features, options: TrainOptions
) -> Prepared:
    role = F.col(marked.role_column)
    counts = count_rows(marked.rows, label, role, options)
    rows = marked.rows.where(column(label.name).isNotNull())
    train, test = rows.where(role != "test"), rows.where(role == "test")
    task = choose_task(train if options.test else rows, label, options.task)
    say(f"Task: {task}" + ("" if options.task else " (told from the labels; --task sets it)"))
    say_label_rates(rows, label, role, task)
    warnings = (
        check_test_classes(train, test, label, counts["test"]) if task.is_classification else []
    )
    warnings += warn_of_features(train, features.columns, label.name, task, counts["train"])
    ranges = time_ranges(rows.where(role == "train"), features.columns)
    warnings += warn_of_times(rows.where(role != "train"), ranges, "validation or test rows")
    validation_column = marked.role_column if "validation" in counts else None
    return Prepared(
        train=train.withColumn(marked.role_column, role == "validation"),
        test=test.drop(marked.role_column),
        fold_column=marked.fold_column,
        row_counts=counts,
        format=table.format,
        task=task,
        column_params=_column_params(label, features, validation_column),
        layout=replace(_scoring_layout(table, label, features, options), time_ranges=ranges),
        options=replace(options, task=task.name),
        warnings=warnings,
    )


def _column_params(
    label: Label, features: Features, validation_column: str | None
) -> dict[str, Any]:
    params = features.params | {"labelCol": label.name}
    if label.kind is not Kind.NUMBER:
        params["predictedLabelCol"] = "predictedLabel"
    if validation_column:
        params["validationIndicatorCol"] = validation_column
    return params


def _scoring_layout(
    table: Table, label: Label, features: Features, options: TrainOptions
) -> Layout:
    offset = [name for role, name in options.side_columns.items() if role == "offset"]
    return _layout(table, label, [*features.columns, *offset], options)
