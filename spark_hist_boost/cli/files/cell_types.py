"""Giving types to cells of text.

Spark's own inference would read the seat "12F" as 12.0 and a column with one "nan" as text. It
reads no decimal commas, and it cannot say which cell stands in the way.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.files.csv_dialect import not_utf8
from spark_hist_boost.cli.files.spelling import MISSING_TOKENS
from spark_hist_boost.cli.files.table import Kind, Request, Table
from spark_hist_boost.cli.names import column
from spark_hist_boost.errors import InputError

_SIGN, _GAP, _POWER = r"[-+\u2212]?", r"'\u2019\h", r"([eE][-+]?\d+)?"


def _with_mark(mark: str, other: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{other}{_GAP}]\d{{3}})+([{mark}]\d*)?"
    return rf"{_SIGN}((\d+[{mark}]\d*|[{mark}]\d+){_POWER}|{grouped})"


# A cell has the first shape that it matches, or else the shape "text".
_SHAPES = {
    "whole": rf"{_SIGN}(0|[1-9]\d{{0,17}})",
    "either point": rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    "code": rf"{_SIGN}\d+",  # leading zeros, or more digits than a long holds
    "unmarked": rf"(?i){_SIGN}(\d+e[-+]?\d+|inf|infinity|[1-9]\d{{0,2}}([{_GAP}]\d{{3}})+)|nan",
    "either comma": rf"{_SIGN}[1-9]\d{{0,2}},\d{{3}}",
    ".": _with_mark(".", ","),
    ",": _with_mark(",", "."),
    "boolean": r"(?i)true|false",
    "day": r"\d{4}-\d\d-\d\d",
    "time": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)?",
    "date": r"(\d\d?[-./]\d\d?[-./]\d\d(\d\d)?|\d{4}[-./]\d\d?[-./]\d\d?"
    r"|\d\d?[- ]\p{L}{3,9}[- ]\d\d(\d\d)?|\p{L}{3,9}\.? \d\d?,? \d{4})([T, ]+\d\d?:\d\d.*)?",
    "styled": r"[-+\u2212(]?\p{Sc}?\h?-?\d+([.,'\h]\d{3})*([.,]\d+)?\h?[%\p{Sc})-]?",  # $20
    "undecoded": r"(?s).*\ufffd.*",
    "word": r"\D*",
}
_NUMBERS = {"whole", "code", "unmarked", "either point", "either comma", ".", ","}
_MARKS = {".", ","}
_TIMES = {"day", "time"}
_RARE = 0.05  # a larger share of other text makes a column of codes, such as tickets
_FITTING = {Kind.NUMBER: _NUMBERS | {"boolean"}, Kind.BOOLEAN: {"boolean"}, Kind.TIME: _TIMES}
_FOR_NUMBERS = "If it stands for a missing value, pass --missing; write numbers without units"
_FOR_DATES = "Pass --date-format, such as --date-format d/M/yyyy or --date-format M/d/yy"


class _Cells(NamedTuple):
    """The cells of one shape in one column."""

    number: int
    all_equal: bool


_Census = dict[str, _Cells]  # of one column, by shape


def with_types(table: Table, request: Request) -> Table:
    """Every column of strings gets the type that all its cells allow, or that of training."""
    typing = _Typing(table, request)
    columns = [
        typing.typed(name).alias(name) if kind is Kind.TEXT else column(name)
        for name, kind in table.kinds.items()
    ]
    notes = ["with decimal commas"] * ("," in typing.marks_used)
    rows = table.rows.select(columns)
    return replace(table, rows=rows, dialect=table.dialect + notes, doubtful=typing.doubtful)


class _Typing:
    def __init__(self, table: Table, request: Request) -> None:
        self._rows, self._request, self._spelling = table.rows, request, request.spelling
        self._has_semicolons = "separated by semicolons" in table.dialect
        texts = [name for name, kind in table.kinds.items() if kind is Kind.TEXT]
        self._censuses = self._take_census(table.rows, texts)
        numeric = (own for own in self._censuses.values() if own.keys() <= _NUMBERS)
        self._marks_in_file = {mark for own in numeric for mark in own.keys() & _MARKS}
        self.marks_used: set[str] = set()
        self.doubtful: dict[str, str] = {}

    def typed(self, name: str) -> Column:
        census, layout = self._censuses[name], self._request.layout
        if "undecoded" in census and not self._spelling.encoding:
            raise not_utf8(self._request.path, self._example(name, "undecoded"))
        if layout and name not in layout.kinds:
            return self._passed_through(name)
        if layout:
            self._check_fit(name, layout.kinds[name])
            return self._converted(name, layout.kinds[name])
        kind = _inferred_kind(census)
        if kind is Kind.NUMBER and (doubt := self._doubt_of_mark(name)):
            kind, self.doubtful[name] = Kind.TEXT, doubt
        elif kind is Kind.TEXT and (stray := _stray(census)):
            looks, remedy = ("dates", _FOR_DATES) if stray == "date" else ("numbers", _FOR_NUMBERS)
            cell = self._example(name, stray)
            self.doubtful[name] = f"looks like {looks}, but has the cell {cell!r}. {remedy}"
        return self._converted(name, kind)

    def _passed_through(self, name: str) -> Column:
        """An id such as 007, or the country NA, must come out as it went in."""
        census = self._censuses[name]
        kind = _inferred_kind(census)
        is_plain = kind is Kind.NUMBER and "code" not in census and not self._doubt_of_mark(name)
        if is_plain or kind is Kind.BOOLEAN:
            return self._converted(name, kind)
        return F.when(column(name) != "", column(name))

    def _check_fit(self, name: str, kind: Kind) -> None:
        subject = f"column {name!r} of {self._request.path}"
        census = self._censuses[name]
        if misfits := census.keys() - _FITTING.get(kind, census):
            raise InputError(
                f"{subject} held {kind.value} in training, but has the cell "
                f"{self._example(name, min(misfits))!r}. "
                + (_FOR_DATES if kind is Kind.TIME else _FOR_NUMBERS)
            )
        if kind is Kind.NUMBER and (doubt := self._doubt_of_mark(name)):
            raise InputError(f"{subject} {doubt}")

    def _mark(self, name: str) -> str | None:
        """The flag's; or what the column shows; or what the file's other numbers show."""
        shapes = self._censuses[name].keys()
        marks = {self._spelling.decimal} - {None} or shapes & _MARKS or self._marks_in_file
        if len(marks) == 1:
            return next(iter(marks))
        is_open = "either comma" in shapes or (self._has_semicolons and "either point" in shapes)
        return None if is_open else "."

    def _doubt_of_mark(self, name: str) -> str | None:
        shapes, mark = self._censuses[name].keys(), self._mark(name)
        if mark is None:
            cell = self._example(name, min(shapes & {"either comma", "either point"}))
            return f"has {cell!r}, which could be a fraction or thousands. Pass --decimal . or ,"
        for other in shapes & _MARKS - {mark}:
            return (
                f"has {self._example(name, other)!r} among numbers with the decimal mark {mark!r}"
            )
        return None

    def _converted(self, name: str, kind: Kind) -> Column:
        cell = self._present(column(name))
        match kind:
            case Kind.NUMBER if "boolean" in self._censuses[name]:
                flags = cell.cast("boolean").cast("double")
                is_flag = self._shape(cell) == "boolean"
                return F.when(is_flag, flags).otherwise(self._numbers(name, cell))
            case Kind.NUMBER:
                return self._numbers(name, cell)
            case Kind.BOOLEAN:
                return cell.cast("boolean")
            case Kind.TIME:  # exports write 0000-00-00 for a missing date
                time = F.coalesce(self._by_date_format(cell), F.try_to_timestamp(cell))
                return time if "time" in self._censuses[name] else time.cast("date")
            case Kind.EMPTY:
                return F.lit(None)
        return cell

    def _numbers(self, name: str, cell: Column) -> Column:
        shapes, mark = self._censuses[name].keys(), self._mark(name) or "."
        self.marks_used |= {mark} if shapes - {"whole", "code", "unmarked"} else set()
        grouping = "'\u2019 \u00a0\u202f\u2009" + ("," if mark == "." else ".")
        plain = F.translate(cell, f"\u2212{mark}{grouping}", "-.")
        return plain.cast("long" if shapes == {"whole"} else "double")

    def _present(self, cell: Column) -> Column:
        tokens = MISSING_TOKENS if self._spelling.missing is None else self._spelling.missing
        return F.when(~F.upper(cell).isin(["", *(token.upper() for token in tokens)]), cell)

    def _by_date_format(self, cell: Column) -> Column:
        pattern = self._spelling.date_format
        return F.try_to_timestamp(cell, F.lit(pattern)) if pattern else F.lit(None)

    def _shape(self, cell: Column) -> Column:
        matches = (F.when(cell.rlike(rf"\A(?:{form})\z"), name) for name, form in _SHAPES.items())
        has_clock = set(self._spelling.date_format or "") & set("HhKkms")
        as_told = F.when(self._by_date_format(cell).isNotNull(), "time" if has_clock else "day")
        return F.coalesce(as_told, *matches, F.when(cell.isNotNull(), "text"))

    def _take_census(self, rows: DataFrame, names: list[str]) -> dict[str, _Census]:
        censuses: dict[str, _Census] = defaultdict(dict)
        if not names:
            return censuses
        # A row for each cell keeps the query small, however many columns there are. Hashes stand
        # for the cells, since Spark would sort the rows to find the least string.
        cell = F.col("cell")
        groups = (
            rows.select(F.posexplode(F.array(*map(column, names))).alias("position", "cell"))
            .where(self._present(cell).isNotNull())
            .groupBy("position", self._shape(cell))
            .agg(F.count("*"), F.min(F.hash(cell)) == F.max(F.hash(cell)))
        )
        for position, shape, *summary in groups.collect():
            censuses[names[position]][shape] = _Cells(*summary)
        return censuses

    def _example(self, name: str, shape: str) -> str:
        cell = self._present(column(name))
        return self._rows.where(self._shape(cell) == shape).take(1)[0][name]


def _inferred_kind(census: _Census) -> Kind:
    if not census:
        return Kind.EMPTY
    if census.keys() <= _NUMBERS:
        return Kind.NUMBER
    if census.keys() == {"boolean"}:
        return Kind.BOOLEAN
    return Kind.TIME if census.keys() <= _TIMES else Kind.TEXT


def _stray(census: _Census) -> str | None:
    """The shape of cells such as "-" or "$5", if only they keep a column from being numbers."""
    counts = {shape: cells.number for shape, cells in census.items()}
    dates = sum(counts.get(shape, 0) for shape in ("date", *_TIMES))
    if "date" in counts and dates > sum(counts.values()) / 2:
        return "date"
    strays = counts.keys() - _NUMBERS - {"styled"}
    if not strays:
        return "styled" if "styled" in census else None
    share = sum(counts[shape] for shape in strays) / sum(counts.values())
    is_marker = strays == {"word"} and share < (1 if census["word"].all_equal else 0.5)
    return min(strays) if is_marker or share < _RARE else None
