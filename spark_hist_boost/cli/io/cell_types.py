"""Type inference for the text cells of CSV and JSON files.

One pass counts each column's cells by shape, such as "whole" or "time". The counts show which kind
the column is meant to hold, and a `Conversion` to that kind is chosen. If none fits all the cells,
or two do, the column stays text and gets a type problem, which matters only if the column is used.

Spark's own inference would read the seat "12F" as 12.0, knows no decimal commas, and does not name
the cell at fault.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import Kind, column
from spark_hist_boost.cli.io.table import Conversion, Layout, Table
from spark_hist_boost.cli.job import warn
from spark_hist_boost.cli.options import MISSING_TOKENS, ReadOptions
from spark_hist_boost.data import times
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.cells import numbers_among, read_instants
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.tasks import guarded

# These values of `Conversion.reading` are saved in input.json.
NA_AS_VALUE, NA_AS_MISSING = "NA as a value", "NA as missing"
DECIMAL_READINGS = {".": "decimal points", ",": "decimal commas"}
BLANKS = " \t\r\n\u00a0\ufeff"
_SIGN, _GROUP_MARKS = "[-+\u2212]?", "'\u2019 \u00a0\u202f\u2009"
_LEAD, _POWER = r"[1-9]\d{0,2}", r"([eE][-+]?\d+)"
_DIGITS = rf"(\d*|{_LEAD}([{_GROUP_MARKS}]\d{{3}})+)"
# A cell has the first shape that it matches.
_SHAPES = {
    "whole": rf"{_SIGN}(0|[1-9]\d{{0,17}})",
    "code": rf"{_SIGN}\d+",  # leading zeros, or more digits than a long holds
    "unmarked": rf"(?i){_SIGN}((?=\d){_DIGITS}{_POWER}?|inf|infinity)|nan",
    "1.234": rf"{_SIGN}{_LEAD}\.\d{{3}}",  # either a fraction or thousands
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
_RARE = 0.05  # A larger share of text among numbers makes a column of codes, such as tickets.
_DATE_ORDERS = [times.DAY_FIRST, times.MONTH_FIRST]


def infer_types(table: Table, options: ReadOptions, layout: Layout) -> Table:
    """Give each string column the type that it had in training, or that all its cells allow."""
    names = [name for name, kind in table.kinds.items() if kind is Kind.TEXT]
    if not names:
        return table
    columns = [_TextColumn(table, name, options, layout) for name in names]
    _count_shapes(table.cells, columns, options)
    numeric = (col for col in columns if col.counts.keys() <= _NUMBERS)
    marks_in_file = {".", ","} & {shape for col in numeric for shape in col.counts}
    kinds = {col: col.trained or col.likely_kind() for col in columns}
    if dated := [col for col in columns if kinds[col] is Kind.TIME]:
        _try_date_patterns(table.cells, dated, options)
    conversions, problems = {}, {}
    for col, kind in kinds.items():
        try:
            conversions[col.name] = col.convert(kind, marks_in_file)
        except InputError as problem:
            conversions[col.name] = col.convert(Kind.TEXT, marks_in_file)
            meant = f"held {kind.value} in training" if col.trained else f"looks like {kind.value}"
            problems[col.name] = f"{meant}, but {problem}"
    return replace(table, type_problems=problems, conversions=conversions)


class _TextColumn:
    """A column of text cells, with the statistics from which its conversion is chosen."""

    def __init__(self, table: Table, name: str, options: ReadOptions, layout: Layout) -> None:
        self._table, self._options, self._layout = table, options, layout
        self.name = name
        self.trained = layout.kinds.get(name)  # its kind in training
        self.cell = F.btrim(column(name), F.lit(BLANKS if table.format == "csv" else ""))
        self.value = F.when(~_is_missing(self.cell, options), self.cell)
        self.counts: Counter[str] = Counter()  # the cells of each shape
        self.distinct: Counter[str] = Counter()  # the distinct cells of each shape, roughly
        self.missing: set[str] = set()  # the shapes of missing cells, such as NULL
        self.fits: dict[str | None, Row] = {}  # the `_pattern_fit` of each date pattern

    def likely_kind(self) -> Kind:
        """Return the kind of most cells, if the strays can be slips or markers such as "-"."""
        shapes, total = self.counts.keys(), self.counts.total()
        if shapes <= {"boolean"}:
            return Kind.BOOLEAN if shapes else Kind.EMPTY
        kind, strays = Kind.NUMBER, shapes - _NUMBERS - {"styled"}
        if self.distinct["measure"] > 20:  # These are too many for categories.
            strays.remove("measure")
        if self.counts["time"] > sum(self.counts[shape] for shape in shapes - strays):
            # Scoring passes the dates that it does not use through as text.
            kind, strays = Kind.TEXT if self._layout.kinds else Kind.TIME, shapes - {"time"}
        count, distinct = sum(self.counts[s] for s in strays), sum(self.distinct[s] for s in strays)
        is_lone = count == 1 and total > 5
        is_rare = count < total / 2 if kind is Kind.TIME else count <= _RARE * total or is_lone
        are_few = count <= total / 2 or (distinct == 1 and self.distinct.total() > 2)
        are_markers = strays <= _WORDS or self.distinct.total() > 10 * distinct  # or #DIV/0!, 15+
        return kind if is_rare or (are_few and are_markers) else Kind.TEXT

    def convert(self, kind: Kind, marks_in_file: set[str]) -> Conversion:
        """Return the conversion to `kind`, or raise an InputError that names a cell at fault."""
        if kind is Kind.BOOLEAN or (kind is Kind.NUMBER and self.counts.keys() == {"boolean"}):
            self._refuse(self.counts.keys() - {"boolean"}, f"{_IF_MISSING} write true or false")
            return Conversion(self.value.cast("boolean"), is_lossless=not self.missing)
        if kind is Kind.NUMBER:
            return self._to_numbers(marks_in_file)
        if kind is Kind.TIME:
            return self._to_times() if self.fits else Conversion(F.lit(None).cast("timestamp"))
        return Conversion(F.lit(None)) if kind is Kind.EMPTY else self._to_text()

    def _to_text(self) -> Conversion:
        """Keep the text. NA is missing, except among abbreviations such as EU and AS."""
        if "NA" not in self.missing or self._options.missing is not None:
            return Conversion(self.value)
        is_value = self.counts["abbreviation"] > self.counts.total() / 2
        if self.trained:
            is_value = self._layout.readings.get(self.name) == NA_AS_VALUE
        kept = F.when(F.upper(self.cell) == "NA", self.cell).otherwise(self.value)
        return Conversion(kept, NA_AS_VALUE) if is_value else Conversion(self.value, NA_AS_MISSING)

    def _to_numbers(self, marks_in_file: set[str]) -> Conversion:
        """Parse numbers with the decimal mark of the flag, or of the column, or of the file."""
        shapes, given = self.counts.keys(), self._options.decimal
        marks = {given} if given else shapes & {".", ","} or marks_in_file
        mark = "," if marks == {","} else "."
        remedy = f"{_IF_MISSING} write numbers without units, and with the decimal mark {mark!r}"
        self._refuse(shapes - _UNMARKED - {mark}, remedy)
        if len(marks) != 1:
            has_semicolons = "separated by semicolons" in self._table.notes
            either = {"1,234", "1.234"} if has_semicolons else {"1,234"}
            self._refuse(shapes & either, "Is it a fraction, or thousands? Pass --decimal . or ,")
        plain = F.translate(self.value, f"\u2212{mark}.,{_GROUP_MARKS}", "-.")
        mark_matters = shapes & ({",", "1,234", "1.234"} if mark == "," else {"1,234"})
        number = plain.cast("long" if shapes == {"whole"} else "double")
        # --missing -999 also covers -999.0. In the features that it scores, the model sees to that.
        is_ours = not self._layout.kinds or (self.trained and self.name in self._layout.labels)
        if is_ours and (codes := numbers_among(self._options.missing or ())):
            number = F.when(~number.isin(codes), number)
        is_lossless = not (self.missing or "code" in shapes)
        return Conversion(number, DECIMAL_READINGS[mark] if mark_matters else None, is_lossless)

    def _to_times(self) -> Conversion:
        """Parse times with training's pattern, or else the first of those that read most cells."""
        fits, given, rows = self.fits, self._options.date_format, self._table.cells
        trained = self._layout.readings.get(self.name)
        patterns = [given, None, *_DATE_ORDERS, *([] if self.trained else [times.TIME_OF_DAY])]
        if trained and given == self._layout.spelling.get("date_format"):
            patterns = [trained]
        pattern, invalid = min(patterns, key=lambda p: fits[p].unread), fits[None].invalid
        time = _parse_time(rows, self.value, pattern, self._options)
        if fits[pattern].unread > (invalid if self.trained else 0):
            raise self._error(time.isNull(), f"{_IF_MISSING} correct it, or pass its --date-format")
        rivals = [order for order in _DATE_ORDERS if fits[order].unread == invalid]
        # Taken for years, the days of a month would span decades.
        if fits[times.YEAR_FIRST].unread == invalid and fits[times.YEAR_FIRST].days < 25 * 365:
            rivals.append(times.YEAR_FIRST)
        if pattern in rivals and pattern not in (given, trained) and len(rivals) > 1:
            remedy = f"It has several readings: pass --date-format {' or '.join(rivals)}"
            raise self._error(_parse_time(rows, self.value, None, self._options).isNull(), remedy)
        if invalid:
            warn(f"column {self.name!r} {self._error(time.isNull(), 'Scored as missing')}")
        time = time.cast("date") if fits[pattern].is_date else time
        return Conversion(time, pattern, is_lossless=not (self.missing or invalid))

    def _refuse(self, shapes: set[str], remedy: str) -> None:
        if shapes:
            raise self._error(_shape(self.value, self._options).isin(*shapes), remedy)

    def _error(self, is_at_fault: Column, remedy: str) -> InputError:
        cell = F.when(is_at_fault, self.value)
        example, count = self._table.cells.agg(F.min(cell), F.count(cell)).collect()[0]
        total = self.counts.total()
        return InputError(f"has the cell {example!r} ({count:,} of {total:,} cells). {remedy}")


def _count_shapes(rows: DataFrame, columns: list[_TextColumn], options: ReadOptions) -> None:
    """Fill in the `counts`, `distinct` and `missing` of all columns in one pass."""
    # A row for each cell keeps the query small, however many columns there are.
    cell = F.col("col")
    cells = rows.select(F.posexplode(F.array(*(col.cell for col in columns)))).where(cell != "")
    groups = cells.groupBy("pos", _shape(cell, options), _is_missing(cell, options))
    counted = groups.agg(F.count("*"), F.approx_count_distinct(cell, 0.1))
    for index, shape, is_missing, count, distinct in counted.collect():
        if is_missing:
            columns[index].missing.add(shape)
        else:
            columns[index].counts[shape], columns[index].distinct[shape] = count, distinct


def _try_date_patterns(rows: DataFrame, columns: list[_TextColumn], options: ReadOptions) -> None:
    """Fill in the `fits` of all columns, by trying each pattern on their distinct cells."""
    cell, others = F.col("col"), [*_DATE_ORDERS, times.TIME_OF_DAY, times.YEAR_FIRST, "yyyy/d/M"]
    tried = {p: _parse_time(rows, cell, p, options) for p in [options.date_format, None, *others]}
    # A day that exists in no order, such as 2024-02-30, casts no doubt on the other cells.
    is_invalid = cell.rlike(_DIGITS_OF_A_DATE) & F.coalesce(*tried.values()).isNull()
    cells = rows.select(F.posexplode(F.array(*(col.value for col in columns))))
    fits = (_pattern_fit(time, is_invalid) for time in tried.values())
    with short_errors(cells):
        by_column = cells.dropna().distinct().groupBy("pos").agg(*fits).collect()
    for index, *found in by_column:
        columns[index].fits = dict(zip(tried, found, strict=True))


def _pattern_fit(time: Column, is_invalid: Column) -> Column:
    return F.struct(
        F.count_if(is_invalid).alias("invalid"),
        F.count_if(time.isNull()).alias("unread"),
        F.coalesce(F.datediff(F.max(time), F.min(time)), F.lit(0)).alias("days"),
        F.every(time == F.date_trunc("day", time)).alias("is_date"),
    )


def _parse_time(rows: DataFrame, cell: Column, pattern: str | None, options: ReadOptions) -> Column:
    """Parse with the code that local scoring uses. Without a pattern, no date order is assumed."""
    zone = rows.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"

    def read(cells: pd.Series) -> pd.Series:
        found = read_instants(pa.array(cells, pa.string()), pattern, zone)
        return found.cast(pa.int64()).to_pandas(integer_object_nulls=True)

    read_batches = guarded(partial(map, read))

    # Spark would give each iterator UDF a Python worker of its own.
    @F.pandas_udf("long")  # type: ignore[call-overload]  # the stubs lack this form
    def microseconds(cells: pd.Series) -> pd.Series:
        return next(read_batches(iter([cells])))

    time = F.timestamp_micros(microseconds(cell))
    return F.coalesce(time, _by_flag(cell, options)) if pattern == options.date_format else time


def _by_flag(cell: Column, options: ReadOptions) -> Column:
    """Have Spark parse the times that only --date-format can describe, such as yyyyMMdd."""
    return F.try_to_timestamp(cell, F.lit(options.date_format or None))


def _shape(cell: Column, options: ReadOptions) -> Column:
    matches = (F.when(cell.rlike(rf"\A(?:{form})\z"), name) for name, form in _SHAPES.items())
    return F.coalesce(F.when(_by_flag(cell, options).isNotNull(), "time"), *matches)


def _is_missing(cell: Column, options: ReadOptions) -> Column:
    tokens = MISSING_TOKENS if options.missing is None else options.missing
    return F.upper(cell).isin("", *map(str.upper, tokens))
