"""Reading a path in any format: detect the format, call its reader, and match training's types."""

import json
import re
from dataclasses import replace
from urllib.parse import unquote

from spark_hist_boost.cli.columns import Kind, column, listing
from spark_hist_boost.cli.io.cell_types import infer_types
from spark_hist_boost.cli.io.csv_reader import read_csv
from spark_hist_boost.cli.io.libsvm_reader import read_libsvm
from spark_hist_boost.cli.io.table import Conversion, Layout, ReadRequest, Table
from spark_hist_boost.cli.job import say
from spark_hist_boost.cli.options import FORMATS
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

_HEAD_BYTES = 1 << 20
# Formats are known by how they begin, since libsvm files and folders have no telling extension.
_SIGNATURES = {
    "parquet": r"PAR1",
    "orc": r"(?s)ORC.{0,40}[\x00-\x08]",
    "json": r'((#|//|`).*\n)*\s*(\[\s*)?\{\s*"',
    "libsvm": r"(\s*(#.*|[-+.\deE]+)[ \t]*[\r\n])*?"
    r"\s*[-+.\deE]+[ \t]+(qid:\d+[ \t]+)?\d+:[^\s,:;]+(\s|$)",
    "an archive or a workbook": r"PK\x03\x04|\ufffd\ufffd\x11|\x1f\ufffd",
}
# The keys are a column's kind in this file, and its kind in training.
_CASTS = {
    (Kind.BOOLEAN, Kind.NUMBER): "double",
    (Kind.NUMBER, Kind.BOOLEAN): "boolean",
    (Kind.EMPTY, Kind.TEXT): "string",
}


def read_table(request: ReadRequest) -> Table:
    """Read a table, and print what was inferred. It has the columns and kinds of the layout."""
    path, file_format = request.path, request.options.format
    with blaming_input(f"cannot read {path}"):
        head = b"" if file_format == "table" else _first_bytes(request)
    if (encoding := json.detect_encoding(head)) in ("utf-16", "utf-32"):  # by a byte-order mark
        request = replace(request, options=request.options.with_defaults(encoding=encoding))
    text = head.decode(request.options.encoding or "utf-8", "replace").lstrip("\ufeff")
    detected = (name for name, pattern in _SIGNATURES.items() if re.match(pattern, text))
    file_format = file_format or next(detected, "csv")
    if file_format not in FORMATS:
        raise InputError(f"{path} is {file_format}: save it as CSV. A gzipped file must end in .gz")
    with blaming_input(f"cannot read {path} as {file_format}"):
        table = _read_format(request, file_format, text)
    readings = [f"{name!r} with {reading}" for name, reading in table.readings.items()]
    say(f"Read {path} as {listing([file_format, *table.notes, *readings])}")
    return _cast_to_layout(table, request.layout, path)


def _first_bytes(request: ReadRequest) -> bytes:
    """Return the beginning of the first file that is not blank."""
    for uri in sorted(request.spark.read.text(request.path).inputFiles()):
        try:
            head = HadoopPath(request.spark, unquote(uri)).head(_HEAD_BYTES)
        except OSError as error:
            raise InputError(f"cannot read {unquote(uri)}: {error}") from None
        if head.strip():
            return head
    raise InputError(f"{request.path} is empty")


def _read_format(request: ReadRequest, file_format: str, head: str) -> Table:
    if file_format == "csv":
        return read_csv(request, head)
    if file_format == "libsvm":
        return read_libsvm(request)
    if file_format == "json":
        return _read_json(request, is_one_list=bool(re.match(r"[^{]*\[", head)))
    reader = request.spark.read.option("mergeSchema", True)  # Else one file gives the columns.
    read = reader.table if file_format == "table" else reader.format(file_format).load
    return Table(request.match_names(read(request.path)), file_format)


def _read_json(request: ReadRequest, is_one_list: bool) -> Table:
    """Read JSON. Plain values are typed as CSV cells are, so dates and training's types hold."""
    reader = request.spark.read.options(primitivesAsString=True, mode="FAILFAST")
    if request.options.encoding and not is_one_list:
        rows = reader.json(request.lines().rdd.map(lambda line: line.value))
    else:
        rows = reader.json(request.path, multiLine=is_one_list, encoding=request.options.encoding)
    options = request.options.with_defaults(decimal=".", missing=[])
    return infer_types(Table(request.match_names(rows), "json"), options, request.layout)


def _cast_to_layout(table: Table, layout: Layout, path: str) -> Table:
    conversions = {name: Conversion(column(name)) for name in layout.kinds} | table.conversions
    for name, kind in layout.kinds.items():
        found = table.kinds[name]
        if (found, kind) in _CASTS:
            conversions[name] = Conversion(conversions[name].value.cast(_CASTS[found, kind]))
        elif found not in (kind, Kind.EMPTY):
            problem = f"holds {found.value}, but held {kind.value} in training"
            raise InputError(f"column {name!r} of {path} {table.type_problems.get(name, problem)}")
    return replace(table, conversions=conversions)
