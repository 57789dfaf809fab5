"""Reading delimited text. A file that does not go on as it begins is refused, not misread.

1. `_detect_dialect` tries each separator on the first lines, and finds the header below any titles.
2. `_parse_file` has Spark parse all rows in that dialect, as text.
3. `_check_rows` checks that each row fits, and `cell_types.py` then gives the columns their types.

Every cell of the table comes from Spark's parser. Step 1 needs a second parser, Python's `csv`,
because it compares the lengths of rows: Spark's must be told the number of columns beforehand, and
pads or cuts each row to it. Python's cannot read the whole file instead, since only Spark's divides
a file among tasks. Should the two disagree on the header or the width, step 3 refuses the file.

Neither parser knows columns that are aligned by runs of spaces and tabs. For both, such lines are
first rewritten with single spaces, by `_ALIGNED_CELL`.
"""

import csv
import re
from collections import Counter
from itertools import takewhile
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import column
from spark_hist_boost.cli.io.cell_types import BLANKS, infer_types
from spark_hist_boost.cli.io.table import Layout, ReadRequest, Table
from spark_hist_boost.errors import InputError

_SAMPLE_LINES, _MAX_TITLE_LINES = 2000, 50
_ALIGNED = "  "  # This separator stands for any run of spaces and tabs.
# Of the separators that fit equally well the first wins, since commas also mark decimals.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_SPACES = {_ALIGNED: "runs of spaces", " ": "spaces"}
_ALIGNED_CELL = r'(?:"[^"]*"|[^ \t])+'
_BACKSLASHED_QUOTE = r'\\"[^",;|\t\r\n]|\\""[;|\t\r\n]|\\"",\S'
_UNPARSED = "_unparsed"  # Spark puts a row with another number of cells into this column.

_Row = list[str]


class _Dialect(NamedTuple):
    separator: str
    escape: str  # the character before a quote within quotes
    titles: list[_Row]  # the lines above the table
    header: _Row | None
    width: int


def read_csv(request: ReadRequest, head: str) -> Table:
    """Read delimited text whose first file begins with `head`."""
    dialect = _detect_dialect(request, head)
    names = [f"_c{index}" for index in range(dialect.width)]
    rows = _parse_file(request, dialect, names)
    if dialect.width == 1 and not request.options.separator and len(request.layout.kinds) != 1:
        raise InputError(f"{request.path} seems to have a single column: pass --separator")
    role = _row_role(names, dialect)
    folders = request.spark.read.text(request.path).columns[1:]  # such as year=2024
    cells = rows.where(role == "data").select(*names, *(column(n).cast("string") for n in folders))
    cells = cells.toDF(*_column_names(dialect, request.layout, request.path), *folders)
    cells = request.match_names(cells)
    _check_rows(rows, role, dialect, request.path)
    notes = [
        f"separated by {(_SEPARATORS | _SPACES).get(dialect.separator, dialect.separator)}",
        "with a header" if dialect.header else f"with no header (_c0 to {names[-1]})",
        *(f"skipping {dialect.separator.join(filter(None, row))[:40]!r}" for row in dialect.titles),
    ]
    table = Table(cells, "csv", notes, has_names=bool(dialect.header))
    return infer_types(table, request.options, request.layout)


def _detect_dialect(request: ReadRequest, head: str) -> _Dialect:
    lines, skipped = re.split("\r\n?|\n", head)[:_SAMPLE_LINES], request.options.skip_lines or 0
    expected = {name.lower() for name in request.layout.kinds or _names_in(request.label or "")}
    escape = "\\" if re.search(_BACKSLASHED_QUOTE, head) else '"'
    separators = _candidate_separators(lines, request.options.delimiter)
    samples = {sep: _parse_sample(lines[skipped:], sep, escape) for sep in separators}
    if not all(samples.values()):
        raise InputError(f"{request.path} has no rows")
    separator = max(samples, key=lambda sep: _score(samples[sep], expected))
    rows = samples[separator]
    first, is_header = _find_first_row(rows, expected, request)
    counts = Counter(name.lower() for name in rows[first] if name and is_header)
    if repeated := [name for name in rows[first] if counts[name.lower()] > 1]:
        remedy = "Rename one; or, if the file has no header, pass --no-header"
        raise InputError(f"{request.path} has the name {repeated[0]!r} more than once. {remedy}")
    titles = _parse_sample(lines[:skipped], separator, escape) + rows[:first]
    return _Dialect(separator, escape, titles, rows[first] if is_header else None, len(rows[first]))


def _candidate_separators(lines: list[str], given: str | None) -> list[str]:
    """Return the separators to try, with those first that should win a tie."""
    if given and given != " ":
        return [given]
    separators = [*_SPACES] if given else [*_SEPARATORS, *_SPACES]
    if not any(re.search("^ |  |\t| $", line) for line in lines):
        separators.remove(_ALIGNED)
    elif sum(bool(re.search(r"\d  +-?\d+\b.*\t", line)) for line in lines) > len(lines) / 2:
        separators.sort(key=lambda sep: sep == "\t")  # Numbers are aligned, and a tab ends them.
    return separators


def _parse_sample(lines: list[str], separator: str, escape: str) -> list[_Row]:
    """Parse lines on the driver into rows of any length, leaving out blank ones."""
    if separator == _ALIGNED:
        lines = [" ".join(re.findall(_ALIGNED_CELL, line)) for line in lines]
    csv.field_size_limit(2**31 - 1)
    options: dict[str, Any] = {"delimiter": separator[0], "escapechar": escape.strip('"') or None}
    rows = csv.reader((f"{line}\n" for line in lines), skipinitialspace=separator != " ", **options)
    stripped = ([cell.strip(BLANKS) for cell in row] for row in rows)
    return [row for row in stripped if any(row)]


def _usual_width(rows: list[_Row]) -> int:
    """Return the most common length in the later half of the rows, which is clear of titles."""
    return Counter(map(len, rows[(len(rows) - 1) // 2 :])).most_common(1)[0][0]


def _score(rows: list[_Row], expected: set[str]) -> tuple[bool, bool, float]:
    """Rate a separator: the right one isolates the expected names, and gives rows of one length."""
    width = _usual_width(rows)
    even = [row for row in rows if len(row) == width]
    has_names = any(expected.intersection(map(str.lower, row)) for row in even[:_MAX_TITLE_LINES])
    return has_names, width > 1, len(even) / len(rows)


def _names_in(label: str) -> set[str]:
    """Return all that could be a column's name in --label, which may be a SQL expression."""
    words = re.findall(r"'[^']*'|`([^`]+)`|\b([^\W\d]\w*)", label)
    return {label, *(quoted or word for quoted, word in words)} - {""}


def _find_first_row(rows: list[_Row], expected: set[str], request: ReadRequest) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    width, has_header = _usual_width(rows), request.options.header
    by_position = any(re.fullmatch(r"_c\d+", name) for name in expected)
    if has_header is None and (request.layout.positions if request.layout.kinds else by_position):
        has_header = False
    rows = rows[: _MAX_TITLE_LINES if request.options.skip_lines is None else 1]

    def is_title(row: _Row) -> bool:  # Spreadsheets pad a title with empty cells.
        return (sum(map(bool, row)) == 1 and (len(row) != width or width > 2)) or row[0] == "sep="

    hits = [0 if is_title(row) else len(expected.intersection(map(str.lower, row))) for row in rows]
    if has_header is not False and any(hits):
        return max(range(len(rows)), key=lambda n: (hits[n], len(rows[n]) == width)), True
    first = len(list(takewhile(is_title, rows[:-1])))
    # A header has no numbers, unless they count the columns.
    numbers = [cell for cell in rows[first] if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell)]
    are_names = numbers == [str(index + 1) for index in range(len(numbers))]
    return first, are_names if has_header is None else has_header


def _column_names(dialect: _Dialect, layout: Layout, path: str) -> list[str]:
    """Name the columns. Without a header, only their number shows which of training's they are."""
    if dialect.header or not layout.positions:
        given = dialect.header or [""] * dialect.width  # pandas leaves its index unnamed.
        return [name or f"_c{index}" for index, name in enumerate(given)]
    unlabelled = [name for name in layout.positions if name not in layout.labels]
    for names in (layout.positions, unlabelled):
        if len(names) == dialect.width:
            return names
    raise InputError(
        f"{path} has {dialect.width} columns and no header, but the training data had "
        f"{len(layout.positions)}, or {len(unlabelled)} without the label"
    )


def _parse_file(request: ReadRequest, dialect: _Dialect, names: list[str]) -> DataFrame:
    """Parse every line with Spark, titles and headers too, into string columns."""
    schema = ", ".join(f"{name} string" for name in [*names, _UNPARSED])
    options: dict[str, Any] = {
        "sep": dialect.separator[0],
        "escape": dialect.escape,
        "ignoreLeadingWhiteSpace": "true",
        "ignoreTrailingWhiteSpace": "true",
        "maxColumns": str(dialect.width + 20480),
        "columnNameOfCorruptRecord": _UNPARSED,
        "columnPruning": "false",  # With pruning, Spark does not count a row's cells.
    }
    is_unsplittable = _has_quoted_breaks(request, dialect) or request.options.has_wide_encoding
    if dialect.separator == _ALIGNED:  # from_csv is the reader's parser, applied to a column.
        line = F.array_join(F.regexp_extract_all("value", F.lit(_ALIGNED_CELL), 0), " ")
        return request.lines().select("*", F.inline(F.array(F.from_csv(line, schema, options))))
    reader = request.spark.read.options(**options, multiLine=is_unsplittable)
    return reader.csv(request.path, schema, encoding=request.options.encoding)


def _has_quoted_breaks(request: ReadRequest, dialect: _Dialect) -> bool:
    """Return whether a quoted cell spans lines, so that tasks cannot divide the file.

    The same pass refuses what Spark's parser would accept: an unclosed quote, or undecodable bytes.
    """
    line = F.replace("value", F.lit('\\"')) if dialect.escape == "\\" else F.col("value")
    is_odd = F.regexp_count(line, F.lit('"')) % 2 == 1
    opens = is_odd & line.rlike(rf'(^|{re.escape(dialect.separator)})\s*"(?:[^"]++|"")*+$')
    examples = F.min(F.when(opens, line)), F.min(F.when(line.rlike("\ufffd|\0.\0"), line))
    odd_lines, opening, garbled = request.lines().agg(F.count_if(is_odd), *examples).collect()[0]
    if garbled and not request.options.encoding:
        problem = f"is not text in UTF-8, as in {garbled[:80]!r}"
        raise InputError(f"{request.path} {problem}: pass --encoding, such as --encoding cp1252")
    if opening is not None and odd_lines % 2:
        raise InputError(f"{request.path} has a quote that is never closed: {opening[:200]!r}")
    return opening is not None


def _row_role(names: list[str], dialect: _Dialect) -> Column:
    """Classify rows by content, since a task that reads part of a file knows no line numbers."""
    cells = (F.btrim(F.coalesce(name, F.lit("")), F.lit(BLANKS)) for name in names)
    content = F.lower(F.array_join(F.array(*cells), "\0"))

    def is_among(rows: list[_Row]) -> Column:
        padded = ((row + [""] * dialect.width)[: dialect.width] for row in rows)
        return content.isin([F.lower(F.lit("\0".join(row))) for row in padded])

    has_more = F.col(_UNPARSED).rlike(r"[\p{L}\p{N}]")  # Cells may lie beyond the last column.
    return (
        F.when(is_among([dialect.header] if dialect.header else []), "header")
        .when(is_among(dialect.titles), "title")
        .when(is_among([[]]) & ~F.coalesce(has_more, F.lit(False)), "blank")
        .when(F.col(_UNPARSED).isNotNull(), "ragged")
        .otherwise("data")
    )


def _check_rows(rows: DataFrame, role: Column, dialect: _Dialect, path: str) -> None:
    """Refuse ragged rows, a file with another header, and data that looks like a skipped title."""
    counts = (F.count_if(F.col("role") == name) for name in ("header", "title", "ragged", "data"))
    by_file = rows.select("_metadata.file_path", role.alias("role")).groupBy("file_path")
    for file, headers, titles, ragged, data in sorted(by_file.agg(*counts).collect()):
        if ragged:
            example = rows.where(role == "ragged").take(1)[0][_UNPARSED].strip()[:200]
            raise InputError(
                f"{path} has {dialect.width} columns, but this row has another number of cells: "
                f"{example!r}. If it lies above the table, pass --skip-lines; if the cells are "
                f"not separated by {dialect.separator!r}, pass --separator"
            )
        if dialect.header and data and not headers:
            raise InputError(f"{file} lacks the header that the first file of {path} has")
        if titles > len(dialect.titles) * max(headers, 1):
            raise InputError(f"the lines to skip at the top of {file} recur among its rows")
