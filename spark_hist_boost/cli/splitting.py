"""Giving each row its role: training, validation or test.

A model is used on rows that come after those it learnt from, so a table with a time column is
tested on its latest rows. Other tables are split by the keys of `holdout.py`. For the same reason,
automatic mode validates on the rows just before those: its own folds are random, and would reward a
model that learns each day's luck by heart.

A cut in time lies between two values, so equal times stay together, and a row without a time falls
before it. Where a query or the duplicates of a row lie across a cut, the later part is set aside as
"overlapping": it is neither early enough to learn from nor new enough to test on.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import TimestampType

from spark_hist_boost.cli.columns import Kind, column, expression, kind_of, kinds_of, type_of
from spark_hist_boost.cli.holdout import BUCKETS, KeyedRows
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.cli.job import say
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.data.times import TIME_OF_DAY
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import to_arrow

_LATEST_SHARE = 0.2
_ISO_DATE, _SAMPLE_ROWS = r"^\d{4}-\d\d-\d\d([T ]\d|$)", 1000
_MAX_TIMES_COLLECTED = 100_000
# A column that no flag names must give a test set between these shares of the rows.
_MIN_TESTED, _MAX_TESTED = 0.02, 0.75
_MIN_VALIDATED = 1000  # Fewer rows say less about the params than the folds of all rows do.


class Split(NamedTuple):
    """Expressions over the `KeyedRows` that give each row's role and cross-validation fold."""

    role: Column  # "train", "validation", "test" or "overlapping"
    fold: Column
    test_rows: dict[str, str]  # how they were chosen, for metrics.json
    validation_time: str | None  # the column that chose the validation rows, if one did


class _Cut(NamedTuple):
    name: str  # the time column
    first: str  # the earliest value after the cut
    is_later: Column  # It is never null.
    undated: float  # the share of the rows that have no time


def split(
    rows: DataFrame,
    keyed: KeyedRows,
    times: list[str],
    mark: Column,
    options: TrainOptions,
    classes: str | None = None,
) -> Split:
    """Split the rows by time, or by their keys, and print how.

    `rows` are those of `keyed` without the keys, which are costly to compute. They have the
    `time_columns` named in `times`, and the `validation_mark`. `classes` names the column of the
    rows' classes or events, if they have any.
    """
    cut = _test_cut(rows, keyed, times, mark, options)
    is_late = cut.is_later if cut else F.lit(False)
    if cut:
        test_rows = {"by": "time", "column": cut.name, "from": cut.first}
    elif options.test:
        test_rows = {"by": "file", "path": options.test}
    else:
        test_rows = {"by": "query" if "group" in options.side_columns else "content"}
    undated = ". Rows without one are not tested" if cut and cut.undated else ""
    say(f"Testing on {_describe_test_rows(test_rows)}{undated}")

    is_test = is_late if cut or options.test else keyed.is_held_out
    role = F.when(is_late & _begins_earlier(keyed, is_late), "overlapping").when(is_test, "test")
    later = None
    if name := options.validation_time:
        later = _find_cut(rows.where(~is_late), name, options.validation_fraction or _LATEST_SHARE)
        if not later:
            raise InputError(f"--validation-time needs several values in {name!r}")
    elif cut and options.tunes_on_folds:
        later = _default_validation_cut(rows, keyed, cut, classes)
    if later:
        say(f"Validating on the rows with {later.name} from {later.first}")
        mark = later.is_later
        role = role.when(mark & _begins_earlier(keyed, mark | is_late), "overlapping")
    elif options.validation_fraction:
        mark = keyed.bucket < options.validation_fraction * BUCKETS
    fold = (keyed.bucket % options.folds).cast("int") if options.grid else F.lit(0)
    role = role.when(mark, "validation").otherwise("train")
    return Split(role, fold, test_rows, later.name if later else None)


def time_columns(table: Table, options: TrainOptions) -> list[str]:
    """Return the columns that a split may go by: those that flags name, or else all of dates."""
    for flag, name in options.time_flags.items():
        kind = kind_of(type_of(column(name), table.rows))
        if kind is Kind.TEXT and (cell := _find_non_date(table.rows, name)) is not None:
            remedy = "pass --date-format" if table.conversions else "write them as 2024-01-27 18:00"
            raise InputError(
                f"{flag} needs dates, times or numbers, but {name!r} holds text, such as {cell!r}. "
                f"If they are dates, {remedy}"
            )
        if kind not in (Kind.TIME, Kind.NUMBER, Kind.TEXT):
            raise InputError(f"{flag} needs dates, times or numbers: {name!r} holds {kind.value}")
    if options.time_flags or options.test or options.test_time:
        return list(options.time_flags.values())
    return date_columns(table)


def date_columns(table: Table) -> list[str]:
    """Return the columns of dates or times, with those that hold them as text."""
    clocks = {name for name, reading in table.readings.items() if reading == TIME_OF_DAY}
    kinds = {name: kind for name, kind in table.kinds.items() if name not in clocks}
    as_text = _dates_stored_as_text(table) | set(filter(table.has_unread_dates, kinds))
    return [name for name in kinds if kinds[name] is Kind.TIME or name in as_text]


def validation_mark(table: Table, options: TrainOptions) -> Column:
    """Return a column that is true in the rows that the user marked for validation."""
    if not (text := options.validation_condition):
        return F.lit(False)
    condition = expression(text, table.rows.columns)
    if kind_of(type_of(condition, table.rows)) not in (Kind.BOOLEAN, Kind.NUMBER):
        raise InputError(
            f"the validation column {text!r} must hold booleans or 0 and 1. A condition "
            f"will do: --validation-column \"{text} = 'valid'\""
        )
    return F.coalesce(condition.cast("boolean"), F.lit(False))


def _describe_test_rows(test_rows: dict[str, str]) -> str:
    return {
        "time": "the latest rows: those with {column} from {from}",
        "file": "the rows of {path}",
        "query": "a fifth of the queries, drawn at random",
        "content": "a fifth of the rows, drawn by their content",
    }[test_rows["by"]].format_map(test_rows)


def _test_cut(
    rows: DataFrame, keyed: KeyedRows, times: list[str], mark: Column, options: TrainOptions
) -> _Cut | None:
    """Cut by the column that a flag names, or else by the first that gives a useful test set."""
    if options.test or options.tests_by_content:
        return None
    if name := options.test_time or options.validation_time:
        validates_too = name.lower() == (options.validation_time or "").lower()
        cut = _find_cut(rows, name, _LATEST_SHARE, mark, values_before=2 if validates_too else 1)
        if cut and _tested_shares(keyed, cut)[1]:
            return cut
        need = "rows whose query or duplicates do not also occur earlier" if cut else "more values"
        raise InputError(
            f"to test on its latest rows, {name!r} needs {need}: pass --test-time none, or --test"
        )
    for name in times:
        if kinds_of(rows)[name] is Kind.TEXT and _find_non_date(rows, name):
            say(f"Not testing by {name}, whose dates cannot be read: --test-time {name} says why")
            continue
        if cut := _find_cut(rows, name, _LATEST_SHARE, mark):
            later, tested = _tested_shares(keyed, cut)
            if cut.undated <= 0.5 and max(_MIN_TESTED, later / 2) <= tested <= _MAX_TESTED:
                return cut
            if tested < later / 2:
                say(f"Not testing by {name}: its latest rows repeat earlier rows or queries")
                continue
        say(f"Not testing by {name}, whose values do not set the latest rows apart")
    return None


def _default_validation_cut(
    rows: DataFrame, keyed: KeyedRows, test: _Cut, classes: str | None
) -> _Cut | None:
    """Return the cut that --validation-time would make, if both sides have enough for a fit."""
    if not (cut := _find_cut(rows.where(~test.is_later), test.name, _LATEST_SHARE)):
        return None
    validates = cut.is_later & ~test.is_later & ~_begins_earlier(keyed, cut.is_later)
    sides = keyed.rows.select(column(classes) if classes else F.lit(0), ~cut.is_later, validates)
    counts = F.count_if("trains").alias("trains"), F.count_if("validates").alias("validates")
    by_class = sides.toDF("class", "trains", "validates").groupBy("class").agg(*counts)
    found = to_arrow(by_class.where("trains + validates > 0")).to_pandas()
    has_classes = found["trains"].all() and (found["validates"] > 0).sum() >= min(len(found), 2)
    has_rows = _MIN_VALIDATED <= found["validates"].sum() <= found["trains"].sum()
    return cut if has_classes and has_rows else None


def _begins_earlier(keyed: KeyedRows, is_later: Column) -> Column:
    """Return whether a row's query, or one of its duplicates, has a row before the cut."""
    is_all_later = F.min(is_later).over(Window.partitionBy(keyed.key))
    return ~is_all_later if keyed.binds_times else F.lit(False)


def _tested_shares(keyed: KeyedRows, cut: _Cut) -> tuple[float, float]:
    """Return the share of the rows after the cut, with and without the overlapping ones."""
    is_tested = cut.is_later & ~_begins_earlier(keyed, cut.is_later)
    rows = keyed.rows.select(cut.is_later.cast("int"), is_tested.cast("int")).toDF("later", "test")
    later, tested = rows.agg(F.avg("later"), F.avg("test")).collect()[0]
    return later, tested


def _find_cut(
    rows: DataFrame, name: str, share: float, mark: Column | None = None, values_before: int = 1
) -> _Cut | None:
    """Return the cut that comes nearest to leaving `share` of the dated rows after it, if any.

    At least `values_before` distinct values stay before it. So do half of the rows in `mark`, if
    they can: users often mark the latest rows for validation.
    """
    time, data_type = column(name), type_of(column(name), rows)
    if kind_of(data_type) is Kind.NUMBER:
        time = F.when(~F.isnan(time), time)  # To SQL, NaN is the largest number.
    elif kind_of(data_type) is Kind.TEXT:
        time, data_type = _parse_iso_date(time), TimestampType()
    found = _count_by_time(rows, time, F.lit(False) if mark is None else mark)
    dated = found.dropna()
    starts = np.arange(values_before, len(dated))  # the first value after each possible cut
    if not len(starts):
        return None
    before = dated[["rows", "marked"]].cumsum().iloc[starts - 1]
    misses = np.abs(before["rows"] / dated["rows"].sum() - (1 - share)).to_numpy()
    # A miss is below 1, so a cut that takes most of the marked rows loses to every other.
    takes_the_marked = (before["marked"] < dated["marked"].sum() / 2).to_numpy()
    first = dated["time"].iloc[starts[np.argmin(misses + takes_the_marked)]]
    is_later = F.coalesce(time >= F.lit(first).cast(data_type), F.lit(False))
    return _Cut(name, first, is_later, 1 - dated["rows"].sum() / found["rows"].sum())


def _count_by_time(rows: DataFrame, time: Column, mark: Column) -> pd.DataFrame:
    """Return each `time` as text, in order, with its numbers of `rows` and of `marked` rows.

    There may be too many to collect, so rare times are sampled, and stand for those left out.
    """
    least, size = F.lit(rows.count() / _MAX_TIMES_COLLECTED), F.col("size")
    groups = rows.groupBy(time.alias("time")).agg(
        F.count("*").alias("size"), F.avg(mark.cast("int")).alias("share")
    )
    text, weight = F.col("time").cast("string"), F.greatest(size, least)
    sampled = groups.where(F.pmod(F.xxhash64(text), F.lit(BUCKETS)) / BUCKETS * least < size)
    counts = weight.alias("rows"), (weight * F.col("share")).alias("marked")
    return to_arrow(sampled.orderBy("time").select(text, *counts)).to_pandas()


def _dates_stored_as_text(table: Table) -> set[str]:
    """Return the string columns of Parquet and the like whose first cells are mostly dates."""
    names = [n for n in table.kinds if table.kinds[n] is Kind.TEXT and n not in table.conversions]
    shares = (F.avg(column(name).rlike(_ISO_DATE).cast("int")) for name in names)
    found = table.rows.limit(_SAMPLE_ROWS).agg(*shares).collect()[0] if names else []
    return {name for name, share in zip(names, found, strict=True) if share and share > 0.5}


def _parse_iso_date(text: Column) -> Column:
    return F.when(text.rlike(_ISO_DATE), F.try_to_timestamp(text))


def _find_non_date(rows: DataFrame, name: str) -> str | None:
    """Return a cell of this text column that is neither empty nor a date."""
    text = column(name)
    return (
        rows.where((text != "") & _parse_iso_date(text).isNull()).agg(F.min(text)).collect()[0][0]
    )
