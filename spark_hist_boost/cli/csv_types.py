"""Giving types to CSV cells.

Spark's own inference would read the seat "12F" as 12.0 and a column with one "nan" as text, and
it cannot say which cell stands in the way.
"""

from collections import defaultdict
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.names import column
from spark_hist_boost.cli.table import Kind, Layout, Table
from spark_hist_boost.errors import InputError

# A cell has the first shape that it matches, or else the shape "text".
_SHAPES = {
    "whole": r"[-+]?(0|[1-9]\d{0,17})",
    "code": r"[-+]?\d+",  # leading zeros, or more digits than a long holds
    "decimal": r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)|nan",
    "boolean": r"(?i)true|false",
    "time": r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)?)?",
    "styled": r"[-+\u2212(]?\p{Sc}?\d+([.,'\h]\d{3})*([.,]\d+)?\h?[%\p{Sc})-]?",  # 1,5 or $20
    "word": r"\D*",
}
_NUMBERS = {"whole", "code", "decimal"}
_RARE = 0.05  # a larger share of other text makes a column of codes, such as tickets
_SHAPES_OF_KIND = {
    Kind.NUMBER: _NUMBERS | {"boolean"},
    Kind.BOOLEAN: {"boolean"},
    Kind.TIME: {"time"},
}


class _Cells(NamedTuple):
    """The cells of one shape in one column."""

    number: int
    all_equal: bool


_Census = dict[str, _Cells]  # of one column, by shape


def with_types(cells: DataFrame, layout: Layout | None, path: str) -> Table:
    # Columns from folder names, such as year=2024, come with a type of Spark's choosing.
    cells = cells.select([column(name).cast("string") for name in cells.columns])
    censuses = _take_census(cells)
    columns, doubtful = [], {}
    for name in cells.columns:
        census = censuses[name]
        if layout is None:
            kind = _inferred_kind(census)
        elif name in layout.kinds:
            kind = layout.kinds[name]
            if misfits := census.keys() - _SHAPES_OF_KIND.get(kind, census):
                raise InputError(
                    f"column {name!r} of {path} held {kind.value} in training, but has the cell "
                    f"{_example(cells, name, min(misfits))!r}. Write NA or nothing where a value "
                    "is missing."
                )
        else:
            kind = _lossless_kind(census)
        columns.append(_converted(column(name), census, kind).alias(name))
        if kind is Kind.TEXT and (stray := _stray_among_numbers(census)):
            doubtful[name] = _example(cells, name, stray)
    return Table(cells.select(columns), "csv", doubtful=doubtful)


def _take_census(cells: DataFrame) -> dict[str, _Census]:
    # A row for each cell keeps the query small, however many columns there are.
    cell = F.col("cell")
    # Hashes stand for the cells, since Spark would sort the rows to find the least string.
    groups = (
        cells.select(F.posexplode(F.array(*map(column, cells.columns))).alias("position", "cell"))
        .where(cell.isNotNull())
        .groupBy("position", _shape(cell))
        .agg(F.count("*"), F.min(F.hash(cell)) == F.max(F.hash(cell)))
    )
    names = cells.columns
    censuses: dict[str, _Census] = defaultdict(dict)
    for position, shape_name, *summary in groups.collect():
        censuses[names[position]][shape_name] = _Cells(*summary)
    return censuses


def _shape(cell: Column) -> Column:
    matches = (F.when(cell.rlike(rf"\A(?:{form})\z"), name) for name, form in _SHAPES.items())
    return F.coalesce(*matches, F.when(cell.isNotNull(), "text"))


def _example(cells: DataFrame, name: str, shape: str) -> str:
    return cells.where(_shape(column(name)) == shape).take(1)[0][name]


def _inferred_kind(census: _Census) -> Kind:
    if not census:
        return Kind.EMPTY
    if census.keys() <= _NUMBERS:
        return Kind.NUMBER
    if census.keys() == {"boolean"}:
        return Kind.BOOLEAN
    return Kind.TIME if census.keys() == {"time"} else Kind.TEXT


def _lossless_kind(census: _Census) -> Kind:
    """For a column that only passes through: an id such as 007 must come out as it went in."""
    kind = _inferred_kind(census)
    return kind if kind in (Kind.NUMBER, Kind.BOOLEAN) and "code" not in census else Kind.TEXT


def _converted(cell: Column, census: _Census, kind: Kind) -> Column:
    match kind:
        case Kind.NUMBER if "boolean" in census:
            is_boolean = _shape(cell) == "boolean"
            return F.when(is_boolean, cell.cast("boolean").cast("double")).otherwise(
                cell.cast("double")
            )
        case Kind.NUMBER:
            return cell.cast("long" if census.keys() == {"whole"} else "double")
        case Kind.BOOLEAN:
            return cell.cast("boolean")
        case Kind.TIME:
            return cell.try_cast("timestamp")  # exports write 0000-00-00 for a missing date
        case Kind.EMPTY:
            return F.lit(None)
    return cell


def _stray_among_numbers(census: _Census) -> str | None:
    """The shape of cells such as "?" or "1,5", if only they keep a column from being numbers."""
    counts = {shape: cells.number for shape, cells in census.items()}
    strays = counts.keys() - _NUMBERS - {"styled"}
    if not strays:
        return "styled" if "styled" in census else None
    share = sum(counts[shape] for shape in strays) / sum(counts.values())
    is_marker = strays == {"word"} and share < (1 if census["word"].all_equal else 0.5)
    return min(strays) if is_marker or share < _RARE else None
