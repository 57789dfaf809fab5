"""Delimited text. A file of another shape than its first lines show is refused, not misread.

The driver tries each separator on the first lines, and finds the header below any titles. Spark
then reads all rows in that dialect, as text, and checks that each fits it.
"""

import csv
import re
from collections import Counter
from itertools import takewhile
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.io.cell_types import BLANKS, with_types
from spark_hist_boost.cli.io.table import Request, Table
from spark_hist_boost.cli.names import column
from spark_hist_boost.errors import InputError

_SAMPLE_LINES, _MOST_LINES_ABOVE = 2000, 50
_RUNS = "  "  # of spaces and tabs, which align the columns
# Of those that fit equally well the first wins, since commas also mark decimals.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_SPACES = {_RUNS: "runs of spaces", " ": "spaces"}
_ALIGNED_CELL = r'(?:"[^"]*"|[^ \t])+'
_BACKSLASHED_QUOTE = r'\\"[^",;|\t\r\n]|\\""[;|\t\r\n]|\\"",\S'
_UNPARSED = "_unparsed"  # a row with another number of cells, as it was written

Row = list[str]


class Dialect(NamedTuple):
    separator: str
    escape: str  # before a quote within quotes
    above: list[Row]  # titles and notes
    header: Row | None
    width: int


def read_csv(request: Request, head: str) -> Table:
    dialect = _find_dialect(request, head)
    own = [f"_c{place}" for place in range(dialect.width)]
    rows = _parsed(request, dialect, ", ".join(f"{name} string" for name in [*own, _UNPARSED]))
    if dialect.width == 1 and not request.spelling.separator and len(request.layout.kinds) != 1:
        raise InputError(f"{request.path} seems to have a single column: pass --separator")
    role = _role(F.array(*(F.btrim(F.coalesce(n, F.lit("")), F.lit(BLANKS)) for n in own)), dialect)
    folders = request.spark.read.text(request.path).columns[1:]  # such as year=2024
    cells = rows.where(role == "data").select(*own, *(column(n).cast("string") for n in folders))
    cells = request.named(cells.toDF(*_names(dialect, request), *folders))
    _check_rows(rows, role, dialect, request.path)
    notes = [
        f"separated by {(_SEPARATORS | _SPACES).get(dialect.separator, dialect.separator)}",
        "with a header" if dialect.header else f"with no header (_c0 to {own[-1]})",
        *(f"skipping {dialect.separator.join(filter(None, row))[:40]!r}" for row in dialect.above),
    ]
    return with_types(Table(cells, "csv", notes, has_names=bool(dialect.header)), request)


def _find_dialect(request: Request, head: str) -> Dialect:
    lines, skipped = re.split("\r\n?|\n", head)[:_SAMPLE_LINES], request.spelling.skip_lines or 0
    words = {word.lower() for word in request.layout.kinds or _mentioned(request.label or "")}
    escape, given = "\\" if re.search(_BACKSLASHED_QUOTE, head) else '"', request.spelling.delimiter
    separators = [*_SPACES] if given == " " else [given] if given else [*_SEPARATORS, *_SPACES]
    if not any(re.search("^ |  |\t| $", line) for line in lines):
        separators = [own for own in separators if own != _RUNS]
    elif sum(bool(re.search(r"\d  +-?\d+\b.*\t", line)) for line in lines) > len(lines) / 2:
        separators.sort(key=lambda own: own == "\t")  # aligned numbers, and a tab before a name
    tables = {own: _rows(lines[skipped:], own, escape) for own in separators}
    if not all(tables.values()):
        raise InputError(f"{request.path} has no rows")
    separator = max(tables, key=lambda own: _merit(tables[own], words))
    rows = tables[separator]
    first, is_header = _first_row(rows, words, request)
    counts = Counter(name.lower() for name in rows[first] if name and is_header)
    if repeated := [name for name in rows[first] if counts[name.lower()] > 1]:
        remedy = "Rename one; or, if the file has no header, pass --no-header"
        raise InputError(f"{request.path} has the name {repeated[0]!r} more than once. {remedy}")
    above = _rows(lines[:skipped], separator, escape) + rows[:first]
    return Dialect(separator, escape, above, rows[first] if is_header else None, len(rows[first]))


def _rows(lines: list[str], separator: str, escape: str) -> list[Row]:
    if separator == _RUNS:
        lines = [" ".join(re.findall(_ALIGNED_CELL, line)) for line in lines]
    csv.field_size_limit(2**31 - 1)
    options: dict[str, Any] = {"delimiter": separator[0], "escapechar": escape.strip('"') or None}
    parsed = csv.reader((f"{own}\n" for own in lines), skipinitialspace=separator != " ", **options)
    return [row for row in ([cell.strip(BLANKS) for cell in own] for own in parsed) if any(row)]


def _width(rows: list[Row]) -> int:
    return Counter(map(len, rows[(len(rows) - 1) // 2 :])).most_common(1)[0][0]


def _merit(rows: list[Row], words: set[str]) -> tuple[bool, bool, float]:
    """The right separator sets apart the names that the job asks for, and gives even rows."""
    width = _width(rows)
    even = [row for row in rows if len(row) == width]
    has_names = any(words.intersection(map(str.lower, row)) for row in even[:_MOST_LINES_ABOVE])
    return has_names, width > 1, len(even) / len(rows)


def _mentioned(label: str) -> set[str]:
    words = re.findall(r"'[^']*'|`([^`]+)`|\b([^\W\d]\w*)", label)
    return {label, *(quoted or word for quoted, word in words)} - {""}


def _first_row(rows: list[Row], words: set[str], request: Request) -> tuple[int, bool]:
    """Where the table starts, and whether with a header."""
    width, has_header = _width(rows), request.spelling.header
    by_position = any(re.fullmatch(r"_c\d+", word) for word in words)
    if has_header is None and (request.layout.positions if request.layout.kinds else by_position):
        has_header = False
    rows = rows[: _MOST_LINES_ABOVE if request.spelling.skip_lines is None else 1]

    def is_title(row: Row) -> bool:
        """Spreadsheets pad a title with empty cells."""
        return (sum(map(bool, row)) == 1 and (len(row) != width or width > 2)) or row[0] == "sep="

    hits = [0 if is_title(row) else len(words.intersection(map(str.lower, row))) for row in rows]
    if has_header is not False and any(hits):
        return max(range(len(rows)), key=lambda n: (hits[n], len(rows[n]) == width)), True
    first = len(list(takewhile(is_title, rows[:-1])))
    numbers = [cell for cell in rows[first] if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell)]
    are_names = numbers == [str(place + 1) for place in range(len(numbers))]
    return first, are_names if has_header is None else has_header


def _names(dialect: Dialect, request: Request) -> list[str]:
    """Without a header, only their number tells whether the columns are those of training."""
    layout = request.layout
    if dialect.header or not layout.positions:
        given = dialect.header or [""] * dialect.width  # pandas leaves its index unnamed
        return [name or f"_c{place}" for place, name in enumerate(given)]
    unlabelled = [name for name in layout.positions if name not in layout.labels]
    for names in (layout.positions, unlabelled):
        if len(names) == dialect.width:
            return names
    raise InputError(
        f"{request.path} has {dialect.width} columns and no header, but the training data had "
        f"{len(layout.positions)}, or {len(unlabelled)} without the label"
    )


def _parsed(request: Request, dialect: Dialect, schema: str) -> DataFrame:
    options: dict[str, Any] = {
        "sep": dialect.separator[0],
        "escape": dialect.escape,
        "ignoreLeadingWhiteSpace": "true",
        "ignoreTrailingWhiteSpace": "true",
        "maxColumns": str(dialect.width + 20480),
        "columnNameOfCorruptRecord": _UNPARSED,
        "columnPruning": "false",  # or cells would not be counted
    }
    is_whole = _has_quoted_breaks(request, dialect) or request.spelling.is_wide
    if dialect.separator == _RUNS:
        line = F.array_join(F.regexp_extract_all("value", F.lit(_ALIGNED_CELL), 0), " ")
        return request.lines().select("*", F.inline(F.array(F.from_csv(line, schema, options))))
    reader = request.spark.read.options(**options, multiLine=is_whole)
    return reader.csv(request.path, schema, encoding=request.spelling.encoding)


def _has_quoted_breaks(request: Request, dialect: Dialect) -> bool:
    """Such a file cannot be split between tasks. The pass also finds bytes that are no text."""
    line = F.replace("value", F.lit('\\"')) if dialect.escape == "\\" else F.col("value")
    is_odd = F.regexp_count(line, F.lit('"')) % 2 == 1
    opens = is_odd & line.rlike(rf'(^|{re.escape(dialect.separator)})\s*"(?:[^"]++|"")*+$')
    found = (F.min(F.when(own, line)) for own in (opens, line.rlike("\ufffd|\0.\0")))
    count, opening, garbled = request.lines().agg(F.count_if(is_odd), *found).collect()[0]
    if garbled and not request.spelling.encoding:
        problem = f"is not text in UTF-8, as in {garbled[:80]!r}"
        raise InputError(f"{request.path} {problem}: pass --encoding, such as --encoding cp1252")
    if opening is not None and count % 2:
        raise InputError(f"{request.path} has a quote that is never closed: {opening[:200]!r}")
    return opening is not None


def _role(cells: Column, dialect: Dialect) -> Column:
    """Told by content, since the tasks that read parts of a file do not know its line numbers."""
    content = F.lower(F.array_join(cells, "\0"))

    def is_among(rows: list[Row]) -> Column:
        padded = ((row + [""] * dialect.width)[: dialect.width] for row in rows)
        return content.isin([F.lower(F.lit("\0".join(row))) for row in padded])

    has_more = F.col(_UNPARSED).rlike(r"[\p{L}\p{N}]")  # in cells beyond the last column
    return (
        F.when(is_among([dialect.header] if dialect.header else []), "header")
        .when(is_among(dialect.above), "above")
        .when(is_among([[]]) & ~F.coalesce(has_more, F.lit(False)), "blank")
        .when(F.col(_UNPARSED).isNotNull(), "ragged")
        .otherwise("data")
    )


def _check_rows(rows: DataFrame, role: Column, dialect: Dialect, path: str) -> None:
    counts = (F.count_if(F.col("role") == own) for own in ("header", "above", "ragged", "data"))
    by_file = rows.select("_metadata.file_path", role.alias("role")).groupBy("file_path")
    for file, headers, above, ragged, data in sorted(by_file.agg(*counts).collect()):
        if ragged:
            example = rows.where(role == "ragged").take(1)[0][_UNPARSED].strip()[:200]
            raise InputError(
                f"{path} has {dialect.width} columns, but this row has another number of cells: "
                f"{example!r}. If it lies above the table, pass --skip-lines; if the cells are "
                f"not separated by {dialect.separator!r}, pass --separator"
            )
        if dialect.header and data and not headers:
            raise InputError(f"{file} lacks the header that the first file of {path} has")
        if above > len(dialect.above) * max(headers, 1):
            raise InputError(f"the lines to skip at the top of {file} recur among its rows")
