"""Reading libsvm files into `label`, sparse vectors in `features`, and `qid` for queries.

Tasks parse batches of lines with Arrow, since Spark's own reader takes only the strictest form.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_hist_boost.cli.io.table import ReadRequest, Table
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import SPARSE_VECTOR
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.dataset import Batches
from spark_hist_boost.spark.storage import HadoopPath
from spark_hist_boost.spark.tasks import guarded

QUERY = "qid"
LARGEST_INDEX = 2**31 - 2
_MAX_QUERY_FILE_BYTES = 1 << 28
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:[-+]?(nan|inf|infinity))"
_LINE = rf"^({_NUMBER})([ \t]+qid:\d{{1,18}})?([ \t]+\d{{1,10}}:({_NUMBER}))*$"


def read_libsvm(request: ReadRequest) -> Table:
    """Read libsvm. The vectors get training's size, since files differ in their highest index."""
    lines = request.lines().select("value")
    indices = F.unwrap_udt("features")["indices"]
    summary = F.count("*"), F.count(QUERY), F.min(F.array_min(indices)), F.max(F.array_max(indices))
    rows, with_qid, least, largest = _parse(lines, 0, LARGEST_INDEX + 1).agg(*summary).collect()[0]
    if not rows:
        raise InputError(f"{request.path} has no rows")
    first_index = request.options.first_index
    if first_index is None:
        first_index = request.layout.first_index if request.layout.kinds else int(least != 0)
    if least == 0 and first_index == 1:
        remedy = "If they start from 0, pass --first-index 0"
        raise InputError(f"{request.path} has the index 0, but the indices start from 1. {remedy}")
    found = max((largest or 0) - first_index + 1, 1)
    width = request.layout.width or found
    notes = [f"with indices from {first_index}", f"{width:,} features"]
    if found > width:
        notes.append(f"leaving out {found - width:,} more, which the training data lacks")
    ends = None if with_qid else _query_ends(request, rows, notes)
    table = _parse(lines, first_index, width, ends)
    table = table if with_qid or ends is not None else table.drop(QUERY)
    return Table(request.match_names(table), "libsvm", notes, width, first_index)


def _query_ends(request: ReadRequest, rows: int, notes: list[str]) -> np.ndarray | None:
    """Return the row at which each query ends, if LightGBM's FILE.query lies beside the data."""
    file = HadoopPath(request.spark, re.sub(r"(\.gz)?$", r".query\1", request.path, count=1))
    if not file.exists():
        return None
    sizes = file.head(_MAX_QUERY_FILE_BYTES).split()
    if not all(size.isdigit() for size in sizes) or sum(map(int, sizes)) != rows:
        raise InputError(f"{file} must list the queries' sizes, which add up to {rows:,} rows")
    notes.append(f"with {len(sizes):,} queries from {file.name}")
    return np.cumsum(list(map(int, sizes)))


def _parse(lines: DataFrame, first: int, width: int, ends: np.ndarray | None = None) -> DataFrame:
    def read(batches: Batches) -> Batches:
        done = 0
        for batch in batches:
            labels, vectors, queries = parse_lines(batch[0], first, width)
            if ends is not None:
                queries = ends.searchsorted(done + np.arange(len(labels)), "right")
            yield pa.record_batch([labels, vectors, queries], schema.names)
            done += len(labels)

    schema = T.StructType().add("label", "double")
    schema.add("features", VectorUDT(), metadata={"numFeatures": width}).add(QUERY, "long")
    # Only a task that reads the whole file knows its line numbers.
    return (lines if ends is None else lines.coalesce(1)).mapInArrow(guarded(read), schema)


def parse_lines(text: pa.Array, first: int, width: int) -> tuple[np.ndarray, pa.Array, pa.Array]:
    """Return the labels, VectorUDT's structs and the queries. Slots beyond `width` are dropped."""
    text = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, "#.*", ""))
    text = text.filter(pc.not_equal(text, ""))
    malformed = pc.invert(pc.match_substring_regex(text, _LINE))
    _refuse(text.filter(malformed), "is not 'LABEL [qid:QUERY] INDEX:VALUE ...'")
    queries = pc.struct_field(pc.extract_regex(text, r"qid:(?P<query>\d+)"), 0).cast(pa.int64())
    entries = pc.replace_substring_regex(text, r"[ \t]+qid:\d+", "")
    words = pc.ascii_split_whitespace(pc.replace_substring(entries, ":", " "))
    numbers = words.flatten().cast(pa.float64()).to_numpy()
    lengths = pc.list_value_length(words).to_numpy()
    starts = offsets_of(lengths)[:-1]  # Each line's label is followed by (index, value) pairs.
    indices, values = np.delete(numbers, starts).reshape(-1, 2).T
    line = np.repeat(np.arange(len(text)), lengths // 2)
    _refuse(text.take(line[indices > LARGEST_INDEX]), f"has an index above {LARGEST_INDEX:,}")
    keys = line << 31 | indices.astype(np.int64)  # These sort by line, and then by index.
    order = np.argsort(keys, kind="stable")
    _refuse(text.take(line[1:][np.diff(keys[order]) == 0]), "has an index twice")
    kept = order[indices[order] - first < width]
    offsets = pa.array(line[kept].searchsorted(np.arange(len(text) + 1)), pa.int32())
    fields = {
        "type": np.full(len(text), SPARSE_VECTOR, np.int8),
        "size": np.full(len(text), width, np.int32),
        "indices": pa.ListArray.from_arrays(offsets, (indices[kept] - first).astype(np.int32)),
        "values": pa.ListArray.from_arrays(offsets, values[kept]),
    }
    return numbers[starts], pa.StructArray.from_arrays([*fields.values()], [*fields]), queries


def _refuse(lines: pa.Array, problem: str) -> None:
    if len(lines):
        shown = lines.cast(pa.binary())[0].as_py()[:200].decode(errors="replace")
        raise InputError(f"a line {problem}: {shown!r}")
