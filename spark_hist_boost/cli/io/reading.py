"""From a path to a table, in any format."""

import json
import re
from dataclasses import replace
from urllib.parse import unquote

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.io.cell_types import with_types
from spark_hist_boost.cli.io.csv_reader import read_csv
from spark_hist_boost.cli.io.libsvm_reader import read_libsvm
from spark_hist_boost.cli.io.spelling import FORMATS
from spark_hist_boost.cli.io.table import Kind, Layout, Request, Table, Typed
from spark_hist_boost.cli.names import column, listing
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

_HEAD_BYTES = 1 << 20
_BEGINNINGS = {
    "parquet": r"PAR1",
    "orc": r"(?s)ORC.{0,40}[\x00-\x08]",
    "json": r'((#|//|`).*\n)*\s*(\[\s*)?\{\s*"',
    "libsvm": r"(\s*(#.*|[-+.\deE]+)[ \t]*[\r\n])*?"
    r"\s*[-+.\deE]+[ \t]+(qid:\d+[ \t]+)?\d+:[^\s,:;]+(\s|$)",
    "an archive or a workbook": r"PK\x03\x04|\ufffd\ufffd\x11|\x1f\ufffd",
}
_CASTS = {
    (Kind.BOOLEAN, Kind.NUMBER): "double",
    (Kind.NUMBER, Kind.BOOLEAN): "boolean",
    (Kind.EMPTY, Kind.TEXT): "string",
}


def read_table(request: Request) -> Table:
    """The table has the columns of the request's layout, of the same kinds."""
    path, file_format = request.path, request.spelling.format
    with blaming_input(f"cannot read {path}"):
        head = b"" if file_format == "table" else _head(request)
    if (marked := json.detect_encoding(head)) in ("utf-16", "utf-32"):  # by a byte-order mark
        request = replace(request, spelling=request.spelling.inheriting({"encoding": marked}))
    text = head.decode(request.spelling.encoding or "utf-8", "replace").lstrip("\ufeff")
    # By content, since libsvm files have no extension of their own and folders have none.
    found = (name for name, form in _BEGINNINGS.items() if re.match(form, text))
    file_format = file_format or next(found, "csv")
    if file_format not in FORMATS:
        raise InputError(f"{path} is {file_format}: save it as CSV. A gzipped file must end in .gz")
    with blaming_input(f"cannot read {path} as {file_format}"):
        table = _read(request, file_format, text)
    notes = [f"{name!r} with {own.reading}" for name, own in table.typed.items() if own.reading]
    say(f"Read {path} as {listing([file_format, *table.dialect, *notes])}")
    return _conformed(table, request.layout, path)


def _head(request: Request) -> bytes:
    """Of the first file that has any."""
    for uri in sorted(request.spark.read.text(request.path).inputFiles()):
        try:
            head = HadoopPath(request.spark, unquote(uri)).head(_HEAD_BYTES)
        except OSError as error:
            raise InputError(f"cannot read {unquote(uri)}: {error}") from None
        if head.strip():
            return head
    raise InputError(f"{request.path} is empty")


def _read(request: Request, file_format: str, head: str) -> Table:
    if file_format == "csv":
        return read_csv(request, head)
    if file_format == "libsvm":
        return read_libsvm(request)
    if file_format == "json":
        return _read_json(request, is_one_list=bool(re.match(r"[^{]*\[", head)))
    reader = request.spark.read.option("mergeSchema", True)  # or one file would give the columns
    read = reader.table if file_format == "table" else reader.format(file_format).load
    return Table(request.named(read(request.path)), file_format)


def _read_json(request: Request, is_one_list: bool) -> Table:
    """Plain values are typed as CSV cells are, so that dates and training's types hold."""
    reader = request.spark.read.options(primitivesAsString=True, mode="FAILFAST")
    if request.spelling.encoding and not is_one_list:
        rows = reader.json(request.lines().rdd.map(lambda line: line.value))
    else:
        rows = reader.json(request.path, multiLine=is_one_list, encoding=request.spelling.encoding)
    spelling = request.spelling.inheriting({"decimal": ".", "missing": []})
    return with_types(Table(request.named(rows), "json"), replace(request, spelling=spelling))


def _conformed(table: Table, layout: Layout, path: str) -> Table:
    typed = {name: Typed(column(name)) for name in layout.kinds} | table.typed
    for name, kind in layout.kinds.items():
        found = table.kinds[name]
        if (found, kind) in _CASTS:
            typed[name] = Typed(typed[name].value.cast(_CASTS[found, kind]))
        elif found not in (kind, Kind.EMPTY):
            problem = f"holds {found.value}, but held {kind.value} in training"
            raise InputError(f"column {name!r} of {path} {table.doubtful.get(name, problem)}")
    return replace(table, typed=typed)
