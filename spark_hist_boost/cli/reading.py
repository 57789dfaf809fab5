"""From a path to a table, in any format."""

import re

from pyspark.sql import SparkSession

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.csv_reader import read_csv
from spark_hist_boost.cli.libsvm_reader import read_libsvm
from spark_hist_boost.cli.names import hint
from spark_hist_boost.cli.table import Kind, Layout, Table
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.errors import InputError

_LINES_TO_TELL_FORMAT = 20
_LIBSVM_LINE = re.compile(r"\s*[-+.\deE]+\s+(qid:\d+\s+)?\d+:[^\s,:]+(\s|$)")


def read_table(
    spark: SparkSession, path: str, file_format: str | None, layout: Layout | None = None
) -> Table:
    """With a `layout`, the table has its columns, of the same kinds."""
    with blaming_input(f"cannot read {path}"):
        file_format = file_format or _tell_format(spark, path)
    say(f"Reading {path} as {file_format}")
    with blaming_input(f"cannot read {path} as {file_format}"):
        table = _READERS[file_format](spark, path, layout)
    if layout:
        _check_layout(table, layout, path)
    return table


def _tell_format(spark: SparkSession, path: str) -> str:
    """By content, since libsvm files have no extension of their own and folders have none."""
    lines = [row[0] for row in spark.read.text(path).head(_LINES_TO_TELL_FORMAT)]
    if lines and lines[0].startswith("PAR1"):
        return "parquet"
    return "libsvm" if any(map(_LIBSVM_LINE.match, lines)) else "csv"


def _read_parquet(spark: SparkSession, path: str, layout: Layout | None) -> Table:
    # Unmerged, the columns would be those of one file, picked at random.
    return Table(spark.read.parquet(path, mergeSchema=True), "parquet")


_READERS = {"csv": read_csv, "libsvm": read_libsvm, "parquet": _read_parquet}


def _check_layout(table: Table, layout: Layout, path: str) -> None:
    found = table.kinds
    if missing := [name for name in layout.kinds if name not in found]:
        others = [name for name in found if name not in layout.kinds]
        raise InputError(
            f"{path} lacks columns that training used: {', '.join(map(repr, missing))}. "
            + hint(missing[0], others or list(found))
        )
    for name, kind in layout.kinds.items():
        if found[name] is not kind and {found[name], kind} != {Kind.NUMBER, Kind.BOOLEAN}:
            raise InputError(
                f"column {name!r} of {path} holds {found[name].value}, "
                f"but held {kind.value} in training"
            )
