"""libsvm files: a `label` column, sparse vectors in `features`, and `qid` if there are queries."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_hist_boost.cli.files.libsvm_lines import parse
from spark_hist_boost.cli.files.table import Request, Table
from spark_hist_boost.cluster.dataset import Batches
from spark_hist_boost.cluster.storage import HadoopPath
from spark_hist_boost.cluster.tasks import guarded
from spark_hist_boost.errors import InputError

QUERY = "qid"
_SURVEYED = ["rows", "queried", "least", "largest"]
_LONGEST_QUERY_FILE = 1 << 28


def read_libsvm(request: Request) -> Table:
    """A file's width is its highest index, so files of one data set can differ in it."""
    lines = request.spark.read.text(request.path).select("value")
    survey = lines.mapInArrow(guarded(_survey), ", ".join(f"{name} long" for name in _SURVEYED))
    rows, queried, least, largest = survey.agg(
        F.sum("rows"), F.sum("queried"), F.min("least"), F.max("largest")
    ).collect()[0]
    if not rows:
        raise InputError(f"{request.path} has no rows")
    first_index = _first_index(least, request)
    found = max((largest or 0) - first_index + 1, 1)
    width = request.layout.width if request.layout and request.layout.width else found
    notes = [f"with indices from {first_index}", f"{width:,} features"]
    if found > width:
        notes.append(f"leaving out {found - width:,} more, which the training data lacks")
    ends = None if queried else _query_ends(request, rows, notes)
    schema = T.StructType().add("label", "double")
    schema.add("features", VectorUDT(), metadata={"numFeatures": width}).add(QUERY, "long")
    # Only a task that reads the whole file knows its line numbers.
    lines = lines if ends is None else lines.coalesce(1)
    table = lines.mapInArrow(guarded(partial(_read, first_index, width, ends)), schema)
    table = table if queried or ends is not None else table.drop(QUERY)
    names = dict(zip(table.columns, request.named(table.columns), strict=True))
    table = table.select([F.col(own).alias(name) for own, name in names.items()])
    return Table(table, "libsvm", notes, width, first_index)


def _first_index(least: int | None, request: Request) -> int:
    first = request.spelling.first_index
    if first is None:
        first = request.layout.first_index if request.layout else int(least != 0)
    if least == 0 and first == 1:
        raise InputError(
            f"{request.path} has the index 0, but the indices were taken to start from 1. "
            "If they start from 0, pass --first-index 0"
        )
    return first


def _query_ends(request: Request, rows: int, notes: list[str]) -> np.ndarray | None:
    """LightGBM keeps the sizes of the queries beside the data, in FILE.query."""
    file = HadoopPath(request.spark, re.sub(r"(\.gz)?$", r".query\1", request.path, count=1))
    if not file.exists():
        return None
    sizes = file.head(_LONGEST_QUERY_FILE).split()
    if not all(size.isdigit() for size in sizes) or sum(map(int, sizes)) != rows:
        raise InputError(f"{file} must list the queries' sizes, which add up to {rows:,} rows")
    notes.append(f"with {len(sizes):,} queries from {file.name}")
    return np.cumsum(list(map(int, sizes)))


def _survey(batches: Batches) -> Batches:
    for batch in batches:
        lines = parse(batch[0])
        span = (lines.indices.min(), lines.indices.max()) if len(lines.indices) else (None, None)
        counts = len(lines.labels), len(lines.labels) - lines.queries.null_count
        columns = [pa.array([value], pa.int64()) for value in (*counts, *span)]
        yield pa.RecordBatch.from_arrays(columns, _SURVEYED)


def _read(first_index: int, width: int, ends: np.ndarray | None, batches: Batches) -> Batches:
    done = 0
    for batch in batches:
        lines = parse(batch[0])
        numbers = done + np.arange(len(lines.labels))
        queries = lines.queries if ends is None else ends.searchsorted(numbers, "right")
        columns = [lines.labels, lines.vectors(first_index, width), queries]
        yield pa.RecordBatch.from_arrays(columns, ["label", "features", QUERY])
        done += len(numbers)
