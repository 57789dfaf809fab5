"""Comma-separated files with a header. A file of another shape is refused, not misread."""

import re
from collections import Counter
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from spark_hist_boost.cli.csv_types import with_types
from spark_hist_boost.cli.names import column, unused_name
from spark_hist_boost.cli.table import Layout, Table
from spark_hist_boost.errors import InputError

_DIALECT: dict[str, Any] = {
    "escape": '"',  # RFC 4180 doubles a quote; Spark's default is a backslash
    "ignoreLeadingWhiteSpace": True,
    "ignoreTrailingWhiteSpace": True,
}
_MISSING = "NA"  # Spark also reads an empty cell as this, even in the header
_OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
_OPENS_A_QUOTED_CELL = r'(^|,)\s*"(?:[^"]++|"")*+$'


def read_csv(spark: SparkSession, path: str, layout: Layout | None) -> Table:
    lines = spark.read.text(path).where(F.col("value").rlike(r"\S"))
    _check_encoding(lines, path)
    _check_separator(lines, path)
    dialect = _DIALECT | {"multiLine": _has_quoted_line_breaks(lines, path)}
    header = _header(spark, path, dialect)
    unparsed = unused_name("unparsed", header)
    names = [name or _MISSING for name in [*header, unparsed]]
    cells = spark.read.options(**dialect, columnPruning=False).csv(
        path,
        StructType([StructField(name, StringType()) for name in names]),
        header=True,
        enforceSchema=False,  # every file's header must be the first one's
        nullValue=_MISSING,
        emptyValue=_MISSING,
        columnNameOfCorruptRecord=unparsed,
    )
    if ragged := cells.where(column(unparsed).isNotNull()).head():
        raise InputError(
            f"the first line of {path} names {len(header)} columns, but this row has "
            f"another number of cells: {ragged[unparsed].strip()[:200]!r}"
        )
    if "" in header:  # as pandas writes its index
        cells = cells.withColumnRenamed(_MISSING, f"_c{header.index('')}")
    return with_types(cells.drop(unparsed), layout, path)


def _check_separator(lines: DataFrame, path: str) -> None:
    first = lines.head()
    if first is None:
        raise InputError(f"{path} is empty")
    unquoted = re.sub('"[^"]*"', "", first.value)
    for separator, name in _OTHER_SEPARATORS.items():
        if unquoted.count(separator) > unquoted.count(","):
            raise InputError(f"{path} separates its columns with {name}: save it with commas")


def _check_encoding(lines: DataFrame, path: str) -> None:
    if bad := lines.where(~F.is_valid_utf8("value")).select(F.make_valid_utf8("value")).head():
        raise InputError(f"{path} is not text in UTF-8, as in the line {bad[0][:80]!r}")


def _has_quoted_line_breaks(lines: DataFrame, path: str) -> bool:
    """Only then is a file read whole by one task, since it cannot be split between lines."""
    line = F.col("value")
    quotes = F.length(line) - F.length(F.replace(line, F.lit('"')))
    count, opening = (
        lines.where(quotes % 2 == 1)
        .agg(F.count("*"), F.min(F.when(line.rlike(_OPENS_A_QUOTED_CELL), line)))
        .collect()[0]
    )
    if opening is not None and count % 2:
        raise InputError(f"{path} has a quote that is never closed, as in {opening[:200]!r}")
    return opening is not None


def _header(spark: SparkSession, path: str, dialect: dict[str, Any]) -> list[str]:
    # Read as a row, because Spark would quietly rename the columns that share a name.
    row = spark.read.options(**dialect).csv(path).take(1)[0].asDict()
    # The other keys come from folders such as year=2024.
    names = [name or "" for key, name in row.items() if re.fullmatch(r"_c\d+", key)]
    counts = Counter(name.lower() for name in names)
    if repeated := [name for name in names if counts[name.lower()] > 1]:
        problem = f"{repeated[0]!r} more than once" if repeated[0] else "several empty cells"
        raise InputError(
            f"the first line of {path} must give each column its own name, but has {problem}"
        )
    return names
