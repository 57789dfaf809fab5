"""The train job's steps before the fit: read the table, choose columns, split and check the rows.

`prepare_data` runs them in order. Each step has its module: `io/`, `labels.py`, `features.py`,
`holdout.py`, `splitting.py` and `data_checks.py`.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli import data_checks as checks
from spark_hist_boost.cli.columns import Kind, column, columns_read, listing, unused_name
from spark_hist_boost.cli.features import account_for_columns, choose_features, without_ids
from spark_hist_boost.cli.holdout import add_split_keys
from spark_hist_boost.cli.io.libsvm_reader import QUERY
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import Layout, ReadRequest, Table
from spark_hist_boost.cli.job import say
from spark_hist_boost.cli.labels import Task, choose_task, label_sources, resolve_label
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.cli.splitting import date_columns, split, time_columns, validation_mark
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import coalesced
from spark_hist_boost.spark.failures import blaming_input


@dataclass(frozen=True)
class PreparedData:
    """The rows to fit and test on, and all that was learnt about them."""

    train: DataFrame  # It includes the validation rows.
    test: DataFrame
    labelled: DataFrame  # all rows that have a label, for the refit
    test_rows: dict[str, str]  # how they were chosen
    fold_column: str
    time_column: str | None  # for the report's score over time; it need not be a feature
    left_out: dict[str, str]  # why each other column of the file is no feature
    row_counts: dict[str, int]
    format: str
    task: Task
    column_params: dict[str, Any]  # the estimator's params that name these columns
    layout: Layout  # what a file to score must have
    options: TrainOptions  # the user's, completed with what was inferred
    warnings: list[str]

    @property
    def refits(self) -> bool:
        asked = self.options.refit
        return self.test_rows["by"] == "time" if asked is None else asked


@contextmanager
def prepare_data(spark: SparkSession, options: TrainOptions) -> Iterator[PreparedData]:
    """Read, split and check the rows. They stay cached until the block ends."""
    source = _Source(spark, options)
    with ExitStack() as cached:
        # Choosing the features and the split takes several passes, so the file is parsed once.
        with blaming_input("cannot select the rows"):
            selected = source.select_rows().persist()
            cached.callback(selected.unpersist)
        with blaming_input("cannot compute the rows and their labels"):
            source.drop_ids(selected)
            rows, test_rows = source.assign_roles(selected)
            cached.callback(rows.persist().unpersist)
            counts = checks.count_rows(rows, source.label, F.col(source.role), source.options)
        data = source.check_splits(coalesced(rows, sum(counts.values())), test_rows, counts)
        selected.unpersist()
        yield data


class _Source:
    """The training table with its label and features. The methods are steps of `prepare_data`."""

    def __init__(self, spark: SparkSession, options: TrainOptions) -> None:
        wanted = partial(_columns_in_flags, spark, options)
        request = ReadRequest(spark, options.data, options, label=options.label, wanted=wanted)
        table = read_table(request)
        self.options = _with_query_column(options, table)
        label = resolve_label(table, options.label, options.event_condition)
        self.features = choose_features(table, label, self.options)
        checks.check_types(table, label, self.features, self.options)
        self.table = checks.keep_codes(table, label, self.features, self.options)
        # The label may have become text.
        self.label = resolve_label(self.table, options.label, options.event_condition)
        with blaming_input("cannot select the rows"):
            self.times = time_columns(self.table, self.options)
            dates = self.times or date_columns(self.table)
        self.time = next((name for name in dates if not self.table.has_unread_dates(name)), None)
        # These are the names of the columns that the steps add.
        taken = [*table.rows.columns, *self.label.names]
        self.mark, self.fold, self.role = (unused_name(n, taken) for n in ("mark", "fold", "role"))

    def select_rows(self) -> DataFrame:
        """Return the rows that meet --where, with the columns that the fit or the split needs."""
        options, label = self.options, self.label
        names = [*self.features.columns, *options.side_columns.values(), *self.times]
        values = {name.lower(): column(name) for name in filter(None, [*names, self.time])}
        values |= zip(map(str.lower, label.names), label.columns, strict=True)
        mark = validation_mark(self.table, options).alias(self.mark)
        return self.table.rows.where(options.where or "true").select(*values.values(), mark)

    def drop_ids(self, rows: DataFrame) -> None:
        """Choose the features, and print each column's role."""
        has_header = self.table.has_names
        self.features = without_ids(rows, self.features, self.label.name, self.options, has_header)
        account_for_columns(self.table, self.features)

    def assign_roles(self, rows: DataFrame) -> tuple[DataFrame, dict[str, str]]:
        """Return all rows, those of --test too, with their folds and roles; and `test_rows`."""
        options, label, features = self.options, self.label, self.features.columns
        inputs = [*features, *options.side_columns.values()]
        value, query = column(label.name), options.side_columns.get("group")
        labelled = rows.where(value.isNotNull())
        if labelled.isEmpty():
            raise checks.no_rows_error(options.data, options)
        keyed = add_split_keys(labelled, features, label.name, query, self.times)
        role, fold, test_rows, validation_time = split(
            labelled, keyed, self.times, column(self.mark), options, self._class_column(labelled)
        )
        self.options = replace(options, validation_time=validation_time)
        self.time = test_rows.get("column", self.time)
        test = self._read_test(options.test, inputs) if options.test else None
        kept = {name.lower(): column(name) for name in filter(None, [*inputs, self.time])}
        others = [kept[name] for name in kept if name not in map(str.lower, label.names)]

        def with_role(rows: DataFrame, labels: Iterable, fold: Column, role: Column) -> DataFrame:
            return rows.select(*others, *labels, fold.alias(self.fold), role.alias(self.role))

        labels = list(map(column, label.names))
        skipped = with_role(rows.where(value.isNull()), labels, F.lit(0), F.lit("skipped"))
        joined = with_role(keyed.rows, labels, fold, role).union(skipped)
        if test is not None:
            joined = joined.union(with_role(test, label.columns, F.lit(0), F.lit("test")))
        return joined, test_rows

    def _class_column(self, rows: DataFrame) -> str | None:
        """Return the column of classes or events, if the split may have to look at them."""
        if self.options.test or not (self.times and self.options.tunes_on_folds):
            return None
        if self.label.event:
            return self.label.event.name
        task = choose_task(rows, self.label, self.options.task)
        return self.label.name if task.is_classification else None

    def _read_test(self, path: str, inputs: list[str]) -> DataFrame:
        """Return the rows of --test. They need not have the time, which only the report shows."""
        spark, where = self.table.rows.sparkSession, self.options.where or "true"
        filtered_by = columns_read(spark, where, self.table.rows.columns, "--where")
        layout = self._layout([*inputs, *self.label.sources, *filtered_by])
        table = read_table(ReadRequest(spark, path, self.options, layout))
        if self.time and table.kinds.get(self.time) is not self.table.kinds[self.time]:
            self.time = None
        return table.rows.where(where)

    def check_splits(
        self, rows: DataFrame, test_rows: dict[str, str], counts: dict
    ) -> PreparedData:
        """Choose the task, collect the warnings, and return the result."""
        options, label, features = self.options, self.label, self.features.columns
        role, time = F.col(self.role), test_rows.get("column")
        rows = rows.where(column(label.name).isNotNull())
        train, test = rows.where(role.isin("train", "validation")), rows.where(role == "test")
        task = choose_task(train if options.test else rows, label, options.task)
        say(
            f"Task: {task}" + ("" if options.task or label.event else " (inferred; --task sets it)")
        )
        checks.print_label_rates(rows, label, role, task)
        warnings = []
        if task.is_classification:
            warnings += checks.check_test_classes(train, test, label, counts["test"], bool(time))
        warnings += checks.warn_of_features(train, features, label.name, task, counts["train"])
        ranges = checks.time_ranges(rows.where(role == "train"), features)
        if options.test:  # The job's own test rows are either later by design, or drawn at random.
            warnings += checks.warn_of_times(test, ranges, "test rows")
        params = self.features.params | {"labelCol": label.name}
        if label.event:
            params["censorCol"] = label.event.name
        if label.kind in (Kind.BOOLEAN, Kind.TEXT):
            params["predictedLabelCol"] = "predictedLabel"
        if options.has_validation:
            params["validationIndicatorCol"] = self.role
        offset, reasons = options.side_columns.get("offset"), self.features.left_out
        layout = self._layout([*features, offset] if offset else features)
        return PreparedData(
            train=train.withColumn(self.role, role == "validation"),
            test=test.drop(self.role),
            labelled=rows.drop(self.role),
            test_rows=test_rows,
            fold_column=self.fold,
            time_column=self.time,
            left_out={name: reasons[name] for name in self.table.kinds if name in reasons},
            row_counts=counts,
            format=self.table.format,
            task=task,
            column_params=params,
            layout=replace(layout, time_ranges=ranges),
            options=replace(options, task=task.name, test_time=time or options.test_time),
            warnings=warnings,
        )

    def _layout(self, names: list[str]) -> Layout:
        """Describe these columns, so that a later file is read as the training file was."""
        table = self.table
        return Layout(
            kinds={name: table.kinds[name] for name in names},
            width=table.width,
            first_index=table.first_index,
            positions=[] if table.has_names else table.rows.columns,
            labels=self.label.sources,
            # The other flags could misread a file that someone else saved, and are inferred afresh.
            spelling={"missing": self.options.missing, "date_format": self.options.date_format},
            readings={name: reading for name, reading in table.readings.items() if name in names},
        )


def _columns_in_flags(spark: SparkSession, options: TrainOptions, names: list[str]) -> dict:
    """Return the columns that the flags name, in the form of `ReadRequest.wanted`."""
    if not options.label and names[:2] != ["label", "features"]:
        raise InputError(f"--label is required. The columns are: {listing(names)}.")
    typed = {
        "--event": options.event_condition,
        "--where": options.where,
        "--validation-column": options.validation_condition,
    }
    asked = {"--label": label_sources(spark, options.label, names) if options.label else []}
    asked |= {flag: columns_read(spark, text, names, flag) for flag, text in typed.items() if text}
    asked |= {f"{role}Col": [name] for role, name in options.side_columns.items()}
    asked |= {flag: [name] for flag, name in options.time_flags.items()}
    asked |= {"--keep": options.keep, "--drop": options.drop}
    asked["featuresCols"] = options.set.get("featuresCols", [])
    return {name: f"{flag} names the column" for flag in asked for name in asked[flag]}


def _with_query_column(options: TrainOptions, table: Table) -> TrainOptions:
    if options.task != "ranking" or "groupCol" in options.set:
        return options
    for name in table.rows.columns:
        if name.lower() in (QUERY, "group"):
            return replace(options, set=options.set | {"groupCol": name})
    raise InputError(
        "ranking needs queries: pass --set groupCol=COLUMN. A libsvm file has them as qid:N, "
        "or their sizes in FILE.query"
    )
