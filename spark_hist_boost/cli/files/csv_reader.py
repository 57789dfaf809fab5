"""Delimited text, which Spark reads. A file of another shape is refused, not misread."""

import re
from collections import Counter, defaultdict
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.files.cell_types import with_types
from spark_hist_boost.cli.files.csv_dialect import BLANKS, Dialect, Row, find_dialect
from spark_hist_boost.cli.files.table import Request, Table
from spark_hist_boost.cli.names import column
from spark_hist_boost.errors import InputError

_UNPARSED = "_unparsed"  # a row with another number of cells, as it was written


def read_csv(request: Request, head: bytes) -> Table:
    dialect = find_dialect(request, head)
    is_read_whole, layout = _is_read_whole(request, dialect), request.layout
    if dialect.width == 1 and not (
        request.spelling.separator or (layout and len(layout.kinds) < 2)
    ):
        raise InputError(f"{request.path} seems to have a single column: pass --separator")
    own = [f"_c{place}" for place in range(dialect.width)]
    schema = ", ".join(f"{name} string" for name in [*own, _UNPARSED])
    reader = request.spark.read.schema(schema).options(**_options(request, dialect))
    from_folders = reader.csv(request.path).columns[len(own) + 1 :]  # such as year=2024
    names = request.named([*_names(dialect, request), *from_folders])
    rows = reader.csv(request.path, multiLine=is_read_whole)
    cells = [F.btrim(F.coalesce(name, F.lit("")), F.lit(BLANKS)) for name in own]
    role = _role(F.array(*cells), dialect)
    _check_rows(rows, role, dialect, request.path)
    cells += [column(name).cast("string") for name in from_folders]
    rows = rows.where(role == "data").select(cells).toDF(*names)
    table = Table(rows, "csv", dialect.describe(), has_names=dialect.header is not None)
    return with_types(table, request)


def _options(request: Request, dialect: Dialect) -> dict[str, Any]:
    return {
        "sep": dialect.separator,
        "escape": dialect.escape,
        "encoding": request.spelling.encoding or "utf-8",
        "ignoreLeadingWhiteSpace": True,
        "ignoreTrailingWhiteSpace": True,
        "maxColumns": dialect.width + 20480,
        "columnNameOfCorruptRecord": _UNPARSED,
        "columnPruning": False,  # or cells would not be counted
    }


def _names(dialect: Dialect, request: Request) -> list[str]:
    """Without a header, only their number tells whether the columns are those of training."""
    layout = request.layout
    if dialect.header or not (layout and layout.positions):
        return dialect.names
    unlabelled = [name for name in layout.positions if name not in layout.labels]
    for names in (layout.positions, unlabelled):
        if len(names) == dialect.width:
            return names
    raise InputError(
        f"{request.path} has {dialect.width} columns and no header, but the training data had "
        f"{len(layout.positions)}, or {len(unlabelled)} without the label"
    )


def _is_read_whole(request: Request, dialect: Dialect) -> bool:
    """A file with line breaks within quotes, or with wide characters, cannot be split."""
    if "a\n".encode(request.spelling.encoding or "utf-8") != b"a\n":
        return True
    line = F.replace("value", F.lit('\\"')) if dialect.escape == "\\" else F.col("value")
    quotes = F.length(line) - F.length(F.replace(line, F.lit('"')))
    opens = line.rlike(rf'(^|{re.escape(dialect.separator)})\s*"(?:[^"]++|"")*+$')
    odd = request.spark.read.text(request.path).where(quotes % 2 == 1)
    count, opening = odd.agg(F.count("*"), F.min(F.when(opens, line))).collect()[0]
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
    by_file: dict[str, Counter] = defaultdict(Counter)
    for file, name, count in rows.groupBy(F.col("_metadata.file_path"), role).count().collect():
        by_file[file][name] = count
    if any(counts["ragged"] for counts in by_file.values()):
        ragged = rows.where(role == "ragged").take(1)[0][_UNPARSED]
        raise InputError(
            f"{path} has {dialect.width} columns, but this row has another number of cells: "
            f"{ragged.strip()[:200]!r}. If it lies above the table, pass --skip-lines; if the "
            f"cells are not separated by {dialect.separator!r}, pass --separator"
        )
    for file, counts in sorted(by_file.items()):
        if dialect.header and counts["data"] and not counts["header"]:
            raise InputError(f"{file} lacks the header that the first file of {path} has")
        if counts["above"] > len(dialect.above) * max(counts["header"], 1):
            raise InputError(f"the lines to skip at the top of {file} recur among its rows")
