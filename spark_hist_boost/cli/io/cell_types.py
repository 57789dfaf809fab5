"""Giving types to cells of text.

One pass counts each column's cells by their shape, which shows what the column is meant to hold.
If no reading fits all its cells, or two do, it stays text and the doubt is noted. Spark's own
inference would read the seat "12F" as 12.0, knows no decimal commas, and names no cell at fault.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, Row
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import warn
from spark_hist_boost.cli.io.spelling import MISSING_TOKENS
from spark_hist_boost.cli.io.table import Kind, Request, Table, Typed
from spark_hist_boost.cli.names import column
from spark_hist_boost.data import times
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.cells import numbers_among, read_instants
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.tasks import guarded

NA_KEPT, NA_LOST = "NA as a value", "NA as missing"
DECIMAL_READINGS = {".": "decimal points", ",": "decimal commas"}
BLANKS = " \t\r\n\u00a0\ufeff"
_SIGN, _GAPS = "[-+\u2212]?", "'\u2019 \u00a0\u202f\u2009"
_LEAD, _POWER = r"[1-9]\d{0,2}", r"([eE][-+]?\d+)"
_DIGITS = rf"(\d*|{_LEAD}([{_GAPS}]\d{{3}})+)"
# A cell has the first shape that it matches.
_SHAPES = {
    "whole": rf"{_SIGN}(0|[1-9]\d{{0,17}})",
    "code": rf"{_SIGN}\d+",  # leading zeros, or more digits than a long holds
    "unmarked": rf"(?i){_SIGN}((?=\d){_DIGITS}{_POWER}?|inf|infinity)|nan",
    "1.234": rf"{_SIGN}{_LEAD}\.\d{{3}}",
    "1,234": rf"{_SIGN}{_LEAD},\d{{3}}",
    ".": rf"{_SIGN}(?=\.?\d)({_DIGITS}\.\d*{_POWER}?|{_LEAD}(,\d{{3}})+(\.\d*)?)",
    ",": rf"{_SIGN}(?=,?\d)({_DIGITS},\d*{_POWER}?|{_LEAD}(\.\d{{3}})+(,\d*)?)",
    "boolean": "(?i)true|false",
    "NA": "(?i)NA",
    "abbreviation": "(?!(?i:yes|no)$)([A-Za-z]{2}|[A-Z]{3,5})",
    "word": r"\D*",
    "time": times.DATE.replace("?P<", "?<") + r"|([01]?\d|2[0-3]):\d\d([:\h].*|[ap]m)?",
    "styled": r"[-+\u2212(<>]?\p{Sc}?\h?-?\d+([.,'\h]\d{3})*([.,]\d+)?\h?[%\p{Sc})-]?"  # $20
    r"|-?\d+[.,]\d+\h?\D{1,6}",  # 1.5 kg
    "measure": r"\d+\h\D{1,6}",  # 130 kg, or one of a few categories such as 36 months
    "text": "(?s).*",
}
_UNMARKED = {"whole", "code", "unmarked", "1.234", "1,234"}  # numbers under either decimal mark
_NUMBERS = {*_UNMARKED, ".", ","}
_WORDS = {"word", "abbreviation", "NA"}
_IF_MISSING = "If it stands for a missing value, pass --missing; else"
_DIGITS_OF_A_DATE = r"^\d+([-./]\d+){2}[-\d.:+TZ ]*$"
_RARE = 0.05  # a larger share of other text makes a column of codes, such as tickets
_ORDERS = [times.DAY_FIRST, times.MONTH_FIRST]


def with_types(table: Table, request: Request) -> Table:
    """Every column of strings gets the type that all its cells allow, or that of training."""
    columns = [_Column(table, request, n) for n, kind in table.kinds.items() if kind is Kind.TEXT]
    if not columns:
        return table
    # A row for each cell keeps the query small, however many columns there are.
    cells = table.cells.select(F.posexplode(F.array(*(own.cell for own in columns))))
    cell, first = F.col("col"), columns[0]
    groups = cells.where(cell != "").groupBy("pos", first.shape(cell), first.is_missing(cell))
    census = groups.agg(F.count("*"), F.approx_count_distinct(cell, 0.1))
    for place, shape, is_missing, count, variety in census.collect():
        own = columns[place]
        if is_missing:
            own.missing.add(shape)
        else:
            own.counts[shape], own.variety[shape] = count, variety
    marks = {".", ","} & {s for own in columns if own.counts.keys() <= _NUMBERS for s in own.counts}
    kinds = {own: own.trained or own.meant() for own in columns}
    if dated := [own for own in columns if kinds[own] is Kind.TIME]:
        first.try_patterns(dated)
    typed, doubtful = {}, {}
    for own, kind in kinds.items():
        try:
            typed[own.name] = own.typed(kind, marks)
        except InputError as doubt:
            typed[own.name] = own.typed(Kind.TEXT, marks)
            meant = f"held {kind.value} in training" if own.trained else f"looks like {kind.value}"
            doubtful[own.name] = f"{meant}, but {doubt}"
    return replace(table, doubtful=doubtful, typed=typed)


class _Column:
    def __init__(self, table: Table, request: Request, name: str) -> None:
        self._table, self._flags, self._layout = table, request.spelling, request.layout
        self.name, self.trained = name, self._layout.kinds.get(name)
        self.cell = F.btrim(column(name), F.lit(BLANKS if table.format == "csv" else ""))
        self._value = F.when(~self.is_missing(self.cell), self.cell)
        self.counts: Counter[str] = Counter()  # of the cells, by shape
        self.variety: Counter[str] = Counter()  # of the distinct ones, roughly
        self.missing: set[str] = set()  # the shapes of cells such as NULL
        self.fits: dict[str | None, Row] = {}  # by pattern, for a column of times

    def is_missing(self, cell: Column) -> Column:
        tokens = MISSING_TOKENS if self._flags.missing is None else self._flags.missing
        return F.upper(cell).isin("", *map(str.upper, tokens))

    def shape(self, cell: Column) -> Column:
        matches = (F.when(cell.rlike(rf"\A(?:{form})\z"), name) for name, form in _SHAPES.items())
        return F.coalesce(F.when(self._as_told(cell).isNotNull(), "time"), *matches)

    def meant(self) -> Kind:
        """What most cells are. The others may be slips, or markers such as "-" and "unknown"."""
        shapes, total = self.counts.keys(), self.counts.total()
        if shapes <= {"boolean"}:
            return Kind.BOOLEAN if shapes else Kind.EMPTY
        kind, strays = Kind.NUMBER, shapes - _NUMBERS - {"styled"}
        if self.variety["measure"] > 20:  # too many for categories
            strays.remove("measure")
        if self.counts["time"] > sum(self.counts[shape] for shape in shapes - strays):
            # Scoring passes the dates that it does not use through as text.
            kind, strays = Kind.TEXT if self._layout.kinds else Kind.TIME, shapes - {"time"}
        count, variety = (sum(own[s] for s in strays) for own in (self.counts, self.variety))
        is_rare = count < total / 2 if kind is Kind.TIME else count <= max(_RARE * total, total > 5)
        are_few = count <= total / 2 or (variety == 1 and self.variety.total() > 2)
        are_markers = strays <= _WORDS or self.variety.total() > 10 * variety  # or #DIV/0!, 15+
        return kind if is_rare or (are_few and are_markers) else Kind.TEXT

    def typed(self, kind: Kind, marks_in_file: set[str]) -> Typed:
        if kind is Kind.BOOLEAN or (kind is Kind.NUMBER and self.counts.keys() == {"boolean"}):
            self._refuse(self.counts.keys() - {"boolean"}, f"{_IF_MISSING} write true or false")
            return Typed(self._value.cast("boolean"), is_exact=not self.missing)
        if kind is Kind.NUMBER:
            return self._numbers(marks_in_file)
        if kind is Kind.TIME:
            return self._times(self.fits) if self.fits else Typed(F.lit(None).cast("timestamp"))
        return Typed(F.lit(None)) if kind is Kind.EMPTY else self._text()

    def _text(self) -> Typed:
        """Among abbreviations, such as EU and AS, NA is one too."""
        if "NA" not in self.missing or self._flags.missing is not None:
            return Typed(self._value)
        is_kept = self.counts["abbreviation"] > self.counts.total() / 2
        if self.trained:
            is_kept = self._layout.readings.get(self.name) == NA_KEPT
        kept = F.when(F.upper(self.cell) == "NA", self.cell).otherwise(self._value)
        return Typed(kept, NA_KEPT) if is_kept else Typed(self._value, NA_LOST)

    def _numbers(self, marks_in_file: set[str]) -> Typed:
        """The decimal mark is the flag's, or the column's, or that of the file's other numbers."""
        shapes, given = self.counts.keys(), self._flags.decimal
        marks = {given} if given else shapes & {".", ","} or marks_in_file
        mark = "," if marks == {","} else "."
        remedy = f"{_IF_MISSING} write numbers without units, and with the decimal mark {mark!r}"
        self._refuse(shapes - _UNMARKED - {mark}, remedy)
        if len(marks) != 1:
            has_semicolons = "separated by semicolons" in self._table.dialect
            either = {"1,234", "1.234"} if has_semicolons else {"1,234"}
            self._refuse(shapes & either, "Is it a fraction, or thousands? Pass --decimal . or ,")
        plain = F.translate(self._value, f"\u2212{mark}.,{_GAPS}", "-.")
        is_open = shapes & ({",", "1,234", "1.234"} if mark == "," else {"1,234"})
        number = plain.cast("long" if shapes == {"whole"} else "double")
        # --missing -999 also covers -999.0. In the features that it scores, the model sees to that.
        is_ours = not self._layout.kinds or (self.trained and self.name in self._layout.labels)
        if is_ours and (codes := numbers_among(self._flags.missing or ())):
            number = F.when(~number.isin(codes), number)
        is_exact = not (self.missing or "code" in shapes)
        return Typed(number, DECIMAL_READINGS[mark] if is_open else None, is_exact)

    def try_patterns(self, columns: list["_Column"]) -> None:
        """Each is tried on the distinct cells of all these columns, in one pass."""
        cell, others = F.col("col"), [*_ORDERS, times.TIME_OF_DAY, times.YEAR_FIRST, "yyyy/d/M"]
        tried = {own: self._time(cell, own) for own in [self._flags.date_format, None, *others]}
        # A day that exists in no order, such as 2024-02-30, casts no doubt on the other cells.
        is_void = cell.rlike(_DIGITS_OF_A_DATE) & F.coalesce(*tried.values()).isNull()
        cells = self._table.cells.select(F.posexplode(F.array(*(own._value for own in columns))))
        fits = (_fit(time, is_void) for time in tried.values())
        with short_errors(cells):
            by_column = cells.dropna().distinct().groupBy("pos").agg(*fits).collect()
        for place, *found in by_column:
            columns[place].fits = dict(zip(tried, found, strict=True))

    def _times(self, fits: dict[str | None, Row]) -> Typed:
        """The first of the patterns that read most cells wins."""
        given, trained = self._flags.date_format, self._layout.readings.get(self.name)
        patterns = [given, None, *_ORDERS, *([] if self.trained else [times.TIME_OF_DAY])]
        if trained and given == self._layout.spelling.get("date_format"):
            patterns = [trained]
        pattern, voids = min(patterns, key=lambda own: fits[own].misfits), fits[None].voids
        time = self._time(self._value, pattern)
        if fits[pattern].misfits > (voids if self.trained else 0):
            raise self._doubt(time.isNull(), f"{_IF_MISSING} correct it, or pass its --date-format")
        rivals = [own for own in _ORDERS if fits[own].misfits == voids]
        # Taken for years, the days of a month would span decades.
        if fits[times.YEAR_FIRST].misfits == voids and fits[times.YEAR_FIRST].days < 25 * 365:
            rivals.append(times.YEAR_FIRST)
        if pattern in rivals and pattern not in (given, trained) and len(rivals) > 1:
            remedy = f"It has several readings: pass --date-format {' or '.join(rivals)}"
            raise self._doubt(self._time(self._value, None).isNull(), remedy)
        if voids:
            warn(f"column {self.name!r} {self._doubt(time.isNull(), 'Scored as missing')}")
        time = time.cast("date") if fits[pattern].is_date else time
        return Typed(time, pattern, is_exact=not (self.missing or voids))

    def _time(self, cell: Column, pattern: str | None) -> Column:
        zone = self._table.cells.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"

        def read(cells: pd.Series) -> pd.Series:
            found = read_instants(pa.array(cells, pa.string()), pattern, zone)
            return found.cast(pa.int64()).to_pandas(integer_object_nulls=True)

        read_each = guarded(partial(map, read))

        # Spark would give each iterator UDF a Python worker of its own.
        @F.pandas_udf("long")  # type: ignore[call-overload]  # the stubs lack this form
        def microseconds(cells: pd.Series) -> pd.Series:
            return next(read_each(iter([cells])))

        time = F.timestamp_micros(microseconds(cell))
        return F.coalesce(time, self._as_told(cell)) if pattern == self._flags.date_format else time

    def _as_told(self, cell: Column) -> Column:
        """Spark reads the spellings that only --date-format can describe, such as yyyyMMdd."""
        return F.try_to_timestamp(cell, F.lit(self._flags.date_format or None))

    def _refuse(self, shapes: set[str], remedy: str) -> None:
        if shapes:
            raise self._doubt(self.shape(self._value).isin(*shapes), remedy)

    def _doubt(self, is_at_fault: Column, remedy: str) -> InputError:
        cell = F.when(is_at_fault, self._value)
        example, count = self._table.cells.agg(F.min(cell), F.count(cell)).collect()[0]
        total = self.counts.total()
        return InputError(f"has the cell {example!r} ({count:,} of {total:,} cells). {remedy}")


def _fit(time: Column, is_void: Column) -> Column:
    return F.struct(
        F.count_if(is_void).alias("voids"),
        F.count_if(time.isNull()).alias("misfits"),
        F.coalesce(F.datediff(F.max(time), F.min(time)), F.lit(0)).alias("days"),
        F.every(time == F.date_trunc("day", time)).alias("is_date"),
    )
