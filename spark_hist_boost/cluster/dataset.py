"""Chunks of rows as a DataFrame: one binary cell for each chunk.

The JVM converts to Arrow one value at a time, so reading the user's columns is slow even from its
cache. They are read once; cells cross as plain bytes. Cells are pickles, which travel only
through Spark's own channels.
"""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.tasks import shorten_collections
from spark_hist_boost.data.dataset import LocalDataset, Summariser, Summary

# A row holds a chunk, or a partition's summary. Spark caches by column, so the small columns of a
# persisted dataset can be read without its cells.
CELL = "cell"
ROWS = "rows"  # in the chunk
_SUMMARY = "summary"
_KEY = "key"  # decides the partition, in a shuffle
_SCHEMA = f"{CELL} binary, {_SUMMARY} binary, {ROWS} long, {_KEY} int"

Batches = Iterator[pa.RecordBatch]


def pack(chunk: object) -> bytes:
    return pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)


def chunks_in(batches: Batches) -> Iterator[Any]:
    cells = (cell for batch in batches for cell in batch[CELL] if cell.is_valid)
    return (pickle.loads(cell.as_buffer()) for cell in cells)


def _row(content: object, column: str = CELL, key: int = 0) -> pa.RecordBatch:
    packed = pack(content)
    offsets = pa.py_buffer(np.array([0, len(packed)], np.int32))
    row = dict.fromkeys([CELL, _SUMMARY], pa.nulls(1, pa.binary()))
    row[column] = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(packed)])
    row[ROWS] = pa.array([getattr(content, "row_count", 0)], pa.int64())
    return pa.record_batch(row | {_KEY: pa.array([key], pa.int32())})


def _summarised(chunks: Iterable, summariser: Summariser, *, keep: bool) -> Batches:
    summary = None
    for chunk in chunks:
        latest = summariser.summarise(chunk)
        summary = latest if summary is None else summariser.merge(summary, latest)
        if keep:
            yield _row(chunk)
    if summary is not None:
        yield _row(summary, _SUMMARY)


def _map_partitions(frame: DataFrame, convert: Callable[[Batches], Batches]) -> DataFrame:
    # Spark shares a cache between equal plans, so one fit would unpersist another's.
    unique = uuid.uuid4()

    def task(batches: Batches, _unique: uuid.UUID = unique) -> Batches:
        shorten_collections()
        yield from convert(batches)

    return frame.mapInArrow(task, _SCHEMA)


def merge_cells(frame: DataFrame, merge: Callable[[Any, Any], Any], depth: int) -> Any:
    """Merge the chunks in a DataFrame's first column by `treeAggregate`. None if there are none."""

    def combine(first: Any, second: Any) -> Any:
        if first is None or second is None:
            return second if first is None else first
        return merge(first, second)

    def fold(total: Any, row: Any) -> Any:
        shorten_collections()
        return combine(total, pickle.loads(row[0]))

    return frame.rdd.treeAggregate(None, fold, combine, depth)


@dataclass(frozen=True)
class SparkDataset:
    frame: DataFrame
    depth: int  # of `treeAggregate`

    @classmethod
    def read(
        cls,
        source: DataFrame,
        read: Callable[[Batches], Iterable],
        summariser: Summariser,
        depth: int,
    ) -> "SparkDataset":
        """The chunks are summarised while they are at hand, which saves a pass: see `summary`."""
        return cls(
            _map_partitions(source, lambda rows: _summarised(read(rows), summariser, keep=True)),
            depth,
        )

    def summary(self, summariser: Summariser[Summary]) -> Summary | None:
        summaries = self.frame.select(_SUMMARY).dropna()
        return merge_cells(summaries, summariser.merge, self.depth)

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        def summarise(batches: Batches) -> Batches:
            return _summarised(chunks_in(batches), summariser, keep=False)

        return replace(self, frame=self._map(summarise)).summary(summariser)

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "SparkDataset":
        def convert_partition(batches: Batches) -> Batches:
            return (_row(new) for chunk in chunks_in(batches) for new in convert(chunk))

        return replace(self, frame=self._map(convert_partition))

    def deal(self, convert: Callable[[Any], Iterable], partitions: int) -> "SparkDataset":
        """As `flat_map` to blocks, whose rows are then shuffled evenly, equal rows together."""
        keys = _partition_keys(partitions)

        def deal_partition(batches: Batches) -> Batches:
            for block in (new for chunk in chunks_in(batches) for new in convert(chunk)):
                hands = zip(block.deal(partitions, salt=0), keys, strict=True)
                yield from (_row(hand, key=key) for hand, key in hands if hand.row_count)

        dealt = self._map(deal_partition).repartition(partitions, _KEY)
        return replace(self, frame=dealt)

    def _map(self, convert: Callable[[Batches], Batches]) -> DataFrame:
        return _map_partitions(self.frame.select(CELL), convert)

    def partition_rows(self) -> np.ndarray:
        """The rows in each partition. It fills the cache of a persisted dataset."""
        rows = np.zeros(self.frame.rdd.getNumPartitions(), np.int64)
        for partition, count in self.frame.select(sql.spark_partition_id(), ROWS).collect():
            rows[partition] += count
        return rows

    def collect(self) -> LocalDataset:
        return LocalDataset(
            [pickle.loads(row[0]) for row in self.frame.select(CELL).dropna().collect()]
        )


def _partition_keys(partitions: int) -> list[int]:
    """For each partition, an int that `repartition` sends there: it takes Murmur3 with seed 42."""

    def rotate(words: np.ndarray, bits: int) -> np.ndarray:
        return (words << np.uint32(bits)) | (words >> np.uint32(32 - bits))

    words = np.arange(64 * partitions, dtype=np.uint32) * np.uint32(0xCC9E2D51)
    words = rotate(rotate(words, 15) * np.uint32(0x1B873593) ^ np.uint32(42), 13)
    words = (words * np.uint32(5) + np.uint32(0xE6546B64)) ^ np.uint32(4)
    for bits, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ (words >> np.uint32(bits))) * np.uint32(factor)
    return np.unique(words.view(np.int32) % partitions, return_index=True)[1].tolist()
