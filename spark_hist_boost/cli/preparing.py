"""From the options to the rows to train and test on. Nothing here trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli.cautions import time_ranges, warn_of_features, warn_of_times
from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.counting import check_test_classes, count_rows, no_rows, say_label_rates
from spark_hist_boost.cli.doubts import refuse_doubtful, with_codes
from spark_hist_boost.cli.expressions import columns_read
from spark_hist_boost.cli.features import Features, account_for_columns, choose_features
from spark_hist_boost.cli.holdout import draw_rows
from spark_hist_boost.cli.identifiers import without_ids
from spark_hist_boost.cli.io.libsvm_reader import QUERY
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.spelling import INHERITED
from spark_hist_boost.cli.io.table import Kind, Layout, Request, Table
from spark_hist_boost.cli.labels import Label, resolve_label
from spark_hist_boost.cli.names import column, listing, unused_name
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.cli.splitting import split, time_columns, validation_mark
from spark_hist_boost.cli.tasks import Task, choose_task
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input


@dataclass(frozen=True)
class Prepared:
    train: DataFrame  # with the validation rows
    test: DataFrame
    everything: DataFrame  # all rows that have a label
    test_rows: dict[str, str]  # how they were chosen
    fold_column: str
    row_counts: dict[str, int]
    format: str
    task: Task
    column_params: dict[str, Any]  # the estimator's params that name these columns
    layout: Layout  # of the rows to score
    options: TrainOptions  # with what was told from the data
    warnings: list[str]

    @property
    def refits(self) -> bool:
        asked = self.options.refit
        return self.test_rows["by"] == "time" if asked is None else asked


class _Marked(NamedTuple):
    rows: DataFrame  # the estimator's columns, and these two
    fold_column: str
    role_column: str
    test_rows: dict[str, str]


@contextmanager
def prepared(spark: SparkSession, options: TrainOptions) -> Iterator[Prepared]:
    """The rows stay cached until the block ends."""
    wanted = partial(_columns_asked_for, spark, options)
    table = read_table(Request(spark, options.data, options, label=options.label, wanted=wanted))
    options = _with_queries(options, table)
    label = resolve_label(table, options.label)
    features = choose_features(table, label, options)
    refuse_doubtful(table, label, features, options)
    table = with_codes(table, label, features, options)
    label = resolve_label(table, options.label)  # which may be a code
    with ExitStack() as cached:
        # Choosing the features and the split takes several passes, so the file is parsed once.
        with blaming_input("cannot select the rows"):
            mark = unused_name("marked", [*table.rows.columns, label.name])
            rows = _selected_rows(table, label, features, mark, options).persist()
            cached.callback(rows.unpersist)
        with blaming_input("cannot compute the rows and their labels"):
            features = without_ids(rows, features, label.name, options, table.has_names)
            account_for_columns(table, features)
            marked = _marked_rows(rows, mark, table, label, features, options)
            cached.callback(marked.rows.persist().unpersist)
        data = _prepared(marked, table, label, features, options)
        rows.unpersist()
        yield data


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
    asked |= {flag: [name] for flag, name in options.named_times.items()} | {"--keep": options.keep}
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
    readings = {n: own.reading for n, own in table.typed.items() if n in kinds and own.reading}
    shape = table.width, table.first_index, positions
    return Layout(kinds, *shape, label.sources, spelling, readings=readings)


def _selected_rows(
    table: Table, label: Label, features: Features, mark: str, options: TrainOptions
) -> DataFrame:
    """Those that meet --where, with the columns that the estimator or the split may read."""
    names = [*features.columns, *options.side_columns.values(), *time_columns(table, options)]
    own = {name.lower(): column(name) for name in names}
    own[label.name.lower()] = label.value.alias(label.name)
    marks = validation_mark(table, options).alias(mark)
    return table.rows.where(options.where or "true").select(*own.values(), marks)


def _marked_rows(
    rows: DataFrame,
    mark: str,
    table: Table,
    label: Label,
    features: Features,
    options: TrainOptions,
) -> _Marked:
    spark, where = rows.sparkSession, options.where or "true"
    inputs = list(dict.fromkeys([*features.columns, *options.side_columns.values()]))
    fold_column, role_column, draw_column = (
        unused_name(name, rows.columns) for name in ("fold", "role", "draw")
    )

    def marked(rows: DataFrame, value: Column, fold: Column, role: Column) -> DataFrame:
        own = value.alias(label.name), fold.alias(fold_column), role.alias(role_column)
        return rows.select(*map(column, inputs), *own)

    value, query = column(label.name), options.side_columns.get("group")
    labelled = rows.where(value.isNotNull())
    if labelled.isEmpty():
        raise no_rows(options.data, options)
    times = time_columns(table, options)
    draw = draw_rows(labelled, features.columns, label.name, query, draw_column, times)
    drawn = split(labelled, draw, times, column(mark), options)
    skipped = marked(rows.where(value.isNull()), value, F.lit(0), F.lit("skipped"))
    joined = marked(draw.rows, value, drawn.fold, drawn.role).union(skipped)
    if options.test:
        filtered_by = columns_read(spark, where, table.rows.columns, "--where")
        layout = _layout(table, label, [*inputs, *label.sources, *filtered_by], options)
        test = read_table(Request(spark, options.test, options, layout))
        joined = joined.union(marked(test.rows.where(where), label.value, F.lit(0), F.lit("test")))
    return _Marked(joined, fold_column, role_column, drawn.test_rows)


def _prepared(
    marked: _Marked, table: Table, label: Label, features: Features, options: TrainOptions
) -> Prepared:
    role, time = F.col(marked.role_column), marked.test_rows.get("column")
    counts = count_rows(marked.rows, label, role, options)
    rows = marked.rows.where(column(label.name).isNotNull())
    train, test = rows.where(role.isin("train", "validation")), rows.where(role == "test")
    task = choose_task(train if options.test else rows, label, options.task)
    say(f"Task: {task}" + ("" if options.task else " (told from the labels; --task sets it)"))
    say_label_rates(rows, label, role, task)
    warnings = []
    if task.is_classification:
        warnings += check_test_classes(train, test, label, counts["test"], by_time=bool(time))
    warnings += warn_of_features(train, features.columns, label.name, task, counts["train"])
    ranges = time_ranges(rows.where(role == "train"), features.columns)
    if options.test:  # the job's own test rows are either later by design, or drawn at random
        warnings += warn_of_times(test, ranges, "test rows")
    validation_column = marked.role_column if "validation" in counts else None
    return Prepared(
        train=train.withColumn(marked.role_column, role == "validation"),
        test=test.drop(marked.role_column),
        everything=rows.drop(marked.role_column),
        test_rows=marked.test_rows,
        fold_column=marked.fold_column,
        row_counts=counts,
        format=table.format,
        task=task,
        column_params=_column_params(label, features, validation_column),
        layout=replace(_scoring_layout(table, label, features, options), time_ranges=ranges),
        options=replace(options, task=task.name, test_time=time or options.test_time),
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
