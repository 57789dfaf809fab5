"""Which rows train, which validate and which test.

A model is used on rows that come after those it learnt from, so a table with a time column is
tested on its latest rows. Other tables are split by the draws of `holdout.py`.

A cut in time lies between two values, so equal times stay together, and a row without a time falls
before it. Where a query or the copies of a row lie across a cut, the later part is set aside: it is
neither early enough to learn from nor new enough to test on.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import TimestampType

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.doubts import looks_like_times
from spark_hist_boost.cli.expressions import expression
from spark_hist_boost.cli.holdout import LOTS, Draw
from spark_hist_boost.cli.io.table import Kind, Table, kind_of
from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.data.times import TIME_OF_DAY
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import to_arrow

_LATEST_SHARE = 0.2
_ISO_DATE, _FIRST_ROWS = r"^\d{4}-\d\d-\d\d([T ]\d|$)", 1000
_TIMES_TO_PLACE_THE_CUT = 100_000
# A column that nobody named must give a test of a size between these shares of the rows.
_LEAST_TESTED, _MOST_TESTED = 0.02, 0.75


@dataclass(frozen=True)
class Split:
    role: Column  # "train", "validation", "test" or "overlapping", of the rows of a `Draw`
    fold: Column
    test_rows: dict[str, str]  # how they were chosen, for metrics.json


class _Cut(NamedTuple):
    name: str  # of the column
    first: str  # the earliest value after the cut
    is_later: Column  # never null
    undated: float  # the share of the rows that have no value


def time_columns(table: Table, options: TrainOptions) -> list[str]:
    """All that a split may be made by."""
    for flag, name in options.named_times.items():
        kind = kind_of(table.rows.select(column(name)).schema[0].dataType)
        if kind is Kind.TEXT and (cell := _no_date(table.rows, name)) is not None:
            remedy = "pass --date-format" if table.typed else "write them as 2024-01-27 18:00"
            raise InputError(
                f"{flag} needs dates, times or numbers, but {name!r} holds text, such as {cell!r}. "
                f"If they are dates, {remedy}"
            )
        if kind not in (Kind.TIME, Kind.NUMBER, Kind.TEXT):
            raise InputError(f"{flag} needs dates, times or numbers: {name!r} holds {kind.value}")
    if options.named_times or options.test or options.test_time:
        return list(options.named_times.values())
    clocks = [name for name, own in table.typed.items() if own.reading == TIME_OF_DAY]
    kinds = {name: kind for name, kind in table.kinds.items() if name not in clocks}
    as_text = _stored_as_text(table) | {name for name in kinds if looks_like_times(table, name)}
    return [name for name in kinds if kinds[name] is Kind.TIME or name in as_text]


def _stored_as_text(table: Table) -> set[str]:
    """The string columns of a typed format, such as Parquet, whose first cells are mostly dates."""
    names = [n for n, kind in table.kinds.items() if kind is Kind.TEXT and n not in table.typed]
    shares = (F.avg(column(name).rlike(_ISO_DATE).cast("int")) for name in names)
    found = table.rows.limit(_FIRST_ROWS).agg(*shares).collect()[0] if names else []
    return {name for name, share in zip(names, found, strict=True) if share and share > 0.5}


def _date_in(text: Column) -> Column:
    return F.when(text.rlike(_ISO_DATE), F.try_to_timestamp(text))


def _no_date(rows: DataFrame, name: str) -> str | None:
    """A cell of this text column that is neither empty nor a date."""
    text = column(name)
    return rows.where((text != "") & _date_in(text).isNull()).agg(F.min(text)).collect()[0][0]


def validation_mark(table: Table, options: TrainOptions) -> Column:
    """True in the rows that the user marked for validation."""
    if not (text := options.validation_condition):
        return F.lit(False)
    condition = expression(text, table.rows.columns)
    if kind_of(table.rows.select(condition).schema[0].dataType) not in (Kind.BOOLEAN, Kind.NUMBER):
        raise InputError(
            f"the validation column {text!r} must hold booleans or 0 and 1. A condition "
            f"""will do: --validation-column "{text} = 'valid'" """.strip()
        )
    return F.coalesce(condition.cast("boolean"), F.lit(False))


def split(
    rows: DataFrame, draw: Draw, times: list[str], mark: Column, options: TrainOptions
) -> Split:
    """`rows` are the draw's before it was made, and have the columns `times` and `mark`."""
    cut = _test_cut(rows, draw, times, mark, options)
    is_late = cut.is_later if cut else F.lit(False)
    if cut:
        test_rows = {"by": "time", "column": cut.name, "from": cut.first}
    elif options.test:
        test_rows = {"by": "file", "path": options.test}
    else:
        test_rows = {"by": "query" if "group" in options.side_columns else "content"}
    undated = ". Rows without one are not tested" if cut and cut.undated else ""
    say(f"Testing on {describe_test_rows(test_rows)}{undated}")

    is_test = is_late if cut or options.test else draw.is_held_out
    role = F.when(is_late & _begins_earlier(draw, is_late), "overlapping").when(is_test, "test")
    if name := options.validation_time:
        later = _cut(rows.where(~is_late), name, options.validation_fraction or _LATEST_SHARE)
        if not later:
            raise InputError(f"--validation-time needs several values in {name!r}")
        say(f"Validating on the rows with {name} from {later.first}")
        mark = later.is_later
        role = role.when(mark & _begins_earlier(draw, mark | is_late), "overlapping")
    elif options.validation_fraction:
        mark = draw.lot < options.validation_fraction * LOTS
    fold = (draw.lot % options.folds).cast("int") if options.grid else F.lit(0)
    return Split(role.when(mark, "validation").otherwise("train"), fold, test_rows)


def describe_test_rows(test_rows: dict[str, str]) -> str:
    return {
        "time": "the latest rows: those with {column} from {from}",
        "file": "the rows of {path}",
        "query": "a fifth of the queries, drawn at random",
        "content": "a fifth of the rows, drawn by their content",
    }[test_rows["by"]].format_map(test_rows)


def _begins_earlier(draw: Draw, is_later: Column) -> Column:
    """Whether a row's query, or one of its copies, has a row before the cut."""
    is_all_later = F.min(is_later).over(Window.partitionBy(draw.name))
    return ~is_all_later if draw.binds_times else F.lit(False)


def _test_cut(
    rows: DataFrame, draw: Draw, times: list[str], mark: Column, options: TrainOptions
) -> _Cut | None:
    if options.test or options.tests_by_content:
        return None
    if name := options.test_time or options.validation_time:
        validates_too = name.lower() == (options.validation_time or "").lower()
        cut = _cut(rows, name, _LATEST_SHARE, mark, values_before=1 + validates_too)
        if cut and _tested_shares(draw, cut)[1]:
            return cut
        need = "rows whose query or copies do not also occur earlier" if cut else "more values"
        raise InputError(
            f"to test on its latest rows, {name!r} needs {need}: pass --test-time none, or --test"
        )
    for name in times:
        if kind_of(rows.schema[name].dataType) is Kind.TEXT and _no_date(rows, name):
            say(f"Not testing by {name}, whose dates cannot be read: --test-time {name} says why")
            continue
        if cut := _cut(rows, name, _LATEST_SHARE, mark):
            later, tested = _tested_shares(draw, cut)
            if cut.undated <= 0.5 and max(_LEAST_TESTED, later / 2) <= tested <= _MOST_TESTED:
                return cut
            if tested < later / 2:
                say(f"Not testing by {name}: its latest rows repeat earlier rows or queries")
                continue
        say(f"Not testing by {name}, whose values do not set the latest rows apart")
    return None


def _tested_shares(draw: Draw, cut: _Cut) -> tuple[float, float]:
    """Of all rows: those after the cut, and those of them that are not set aside."""
    is_tested = cut.is_later & ~_begins_earlier(draw, cut.is_later)
    flags = draw.rows.select(cut.is_later.cast("int"), is_tested.cast("int")).toDF("later", "test")
    later, tested = flags.agg(F.avg("later"), F.avg("test")).collect()[0]
    return later, tested


def _cut(
    rows: DataFrame, name: str, share: float, mark: Column | None = None, values_before: int = 1
) -> _Cut | None:
    """The cut that comes nearest to leaving `share` of the dated rows after it, if there is one.

    At least `values_before` distinct values stay before it. So do half of the rows in `mark`, if
    they can: users often mark the latest rows for validation.
    """
    kind, time = rows.select(column(name)).schema[0].dataType, column(name)
    if kind_of(kind) is Kind.NUMBER:
        time = F.when(~F.isnan(time), time)  # to SQL, NaN is the largest number
    elif kind_of(kind) is Kind.TEXT:
        kind, time = TimestampType(), _date_in(time)
    found = _count_by_time(rows, time, F.lit(False) if mark is None else mark)
    dated = found.dropna()
    places = np.arange(values_before, len(dated))  # of the first value after the cut
    if not len(places):
        return None
    before = dated[["rows", "marked"]].cumsum().iloc[places - 1]
    misses = np.abs(before["rows"] / dated["rows"].sum() - (1 - share)).to_numpy()
    takes_the_marked = (before["marked"] < dated["marked"].sum() / 2).to_numpy()
    first = dated["time"].iloc[places[np.argmin(misses + takes_the_marked)]]
    is_later = F.coalesce(time >= F.lit(first).cast(kind), F.lit(False))
    return _Cut(name, first, is_later, 1 - dated["rows"].sum() / found["rows"].sum())


def _count_by_time(rows: DataFrame, time: Column, mark: Column) -> pd.DataFrame:
    """Each `time` as text, in order, with its numbers of `rows` and of `marked` rows.

    There may be too many to collect, so rare times are sampled, and stand for those left out.
    """
    least, size = F.lit(rows.count() / _TIMES_TO_PLACE_THE_CUT), F.col("size")
    groups = rows.groupBy(time.alias("time")).agg(
        F.count("*").alias("size"), F.avg(mark.cast("int")).alias("share")
    )
    text, weight = F.col("time").cast("string"), F.greatest(size, least)
    drawn = groups.where(F.pmod(F.xxhash64(text), F.lit(LOTS)) / LOTS * least < size)
    counts = weight.alias("rows"), (weight * F.col("share")).alias("marked")
    return to_arrow(drawn.orderBy("time").select(text, *counts)).to_pandas()
