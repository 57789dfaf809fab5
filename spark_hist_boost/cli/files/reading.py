"""From a path to a table, in any format."""

import re
from dataclasses import replace
from urllib.parse import unquote

from pyspark.sql import DataFrame

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.files.cell_types import with_types
from spark_hist_boost.cli.files.csv_reader import read_csv
from spark_hist_boost.cli.files.libsvm_reader import read_libsvm
from spark_hist_boost.cli.files.table import Kind, Layout, Request, Table
from spark_hist_boost.cli.names import column
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.cluster.storage import HadoopPath
from spark_hist_boost.errors import InputError

_HEAD_BYTES = 1 << 20
_BEGINNINGS = {
    "parquet": rb"PAR1",
    "orc": rb"(?s)ORC.{0,40}[\x00-\x08]",
    "json": rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"',
    "libsvm": rb"(\xef\xbb\xbf)?(\s*(#.*|[-+.\deE]+)[ \t]*[\r\n])*?"
    rb"\s*[-+.\deE]+[ \t]+(qid:\d+[ \t]+)?\d+:[^\s,:;]+(\s|$)",
    "an archive or a workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0|\x1f\x8b",
}
_ALIKE = {Kind.NUMBER: "double", Kind.BOOLEAN: "boolean"}


def read_table(request: Request) -> Table:
    """With a layout in the request, the table has its columns, of the same kinds."""
    path, file_format = request.path, request.spelling.format
    with blaming_input(f"cannot read {path}"):
        head = b"" if file_format == "table" else _head(request)
    file_format = file_format or _tell_format(head, path)
    with blaming_input(f"cannot read {path} as {file_format}"):
        table = _read(request, file_format, head)
    say(f"Read {path} as {', '.join([file_format, *table.dialect])}")
    return _conformed(table, request.layout, path) if request.layout else table


def _head(request: Request) -> bytes:
    """Of the first file that has any. It ends with a whole line, if it has a line break."""
    for uri in sorted(request.spark.read.text(request.path).inputFiles()):
        try:
            head = HadoopPath(request.spark, unquote(uri)).head(_HEAD_BYTES)
        except OSError as error:
            raise InputError(f"cannot read {unquote(uri)}: {error}") from None
        if head.strip():
            return head if len(head) < _HEAD_BYTES else head.rpartition(b"\n")[0] or head
    raise InputError(f"{request.path} is empty")


def _tell_format(head: bytes, path: str) -> str:
    """By content, since libsvm files have no extension of their own and folders have none."""
    found = next((name for name, form in _BEGINNINGS.items() if re.match(form, head)), "csv")
    if " " in found:
        raise InputError(f"{path} is {found}: save it as CSV. A gzipped file must end in .gz")
    return found


def _read(request: Request, file_format: str, head: bytes) -> Table:
    reader = request.spark.read
    match file_format:
        case "csv":
            return read_csv(request, head)
        case "libsvm":
            return read_libsvm(request)
        case "json":
            return _read_json(request, is_one_list=bool(re.match(rb"[^{]*\[", head)))
        case "table":
            rows = reader.table(request.path)
        case _:  # unmerged, the columns would be those of one file, picked at random
            rows = reader.load(request.path, file_format, mergeSchema=True)
    return Table(_renamed(rows, request), file_format)


def _read_json(request: Request, is_one_list: bool) -> Table:
    """Plain values are typed as CSV cells are, so that dates and training's types hold."""
    rows = request.spark.read.json(
        request.path, multiLine=is_one_list, primitivesAsString=True, mode="FAILFAST"
    )
    spelling = request.spelling.inheriting({"decimal": ".", "missing": []})
    return with_types(Table(_renamed(rows, request), "json"), replace(request, spelling=spelling))


def _renamed(rows: DataFrame, request: Request) -> DataFrame:
    names = request.named(rows.columns)
    return rows if names == rows.columns else rows.toDF(*names)


def _conformed(table: Table, layout: Layout, path: str) -> Table:
    casts = {}
    for name, kind in layout.kinds.items():
        found = table.kinds[name]
        if found is Kind.EMPTY and kind is Kind.TEXT:
            casts[name] = column(name).cast("string")
        elif {found, kind} == _ALIKE.keys():
            casts[name] = column(name).cast(_ALIKE[kind])
        elif found not in (kind, Kind.EMPTY):
            raise InputError(
                f"column {name!r} of {path} holds {found.value}, but held {kind.value} in training"
            )
    return replace(table, rows=table.rows.withColumns(casts))
