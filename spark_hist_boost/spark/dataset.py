"""A fit's rows in Spark's cache, and passes over them that outlast a lost worker or file.

Chunks of rows as a DataFrame: one binary cell for each chunk.

The JVM converts to Arrow one value at a time, so reading the user's columns is slow even from its
cache. They are read once; cells cross as plain bytes. Cells are pickles, which travel only
through Spark's own channels.
"""

import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from spark_hist_boost.data.dataset import (
    LocalDataset,
    Merger,
    SharedSummariser,
    Summariser,
    Summary,
    merged,
    summary_of,
)
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.compat import to_arrow
from spark_hist_boost.spark.failures import SPARK_ERRORS, cause_of, is_loss
from spark_hist_boost.spark.scratch import Stash, StashMissed, sweep
from spark_hist_boost.spark.session import Engine, merge_present, pack
from spark_hist_boost.spark.tasks import Task, killed_if_frozen, this_task

# A row holds a chunk, or a partition's summary. Spark caches by column, so the small columns of a
# persisted dataset can be read without its cells.
CELL = "cell"
ROWS = "rows"  # in the chunk
_SUMMARY = "summary"
_KEY = "key"  # decides the partition, in a shuffle
_SCHEMA = f"{CELL} binary, {_SUMMARY} binary, {ROWS} long, {_KEY} int"

Batches = Iterator[pa.RecordBatch]


def as_it_is(chunk: Any) -> list:
    return [chunk]


def chunks_in(batches: Batches) -> Iterator[Any]:
    cells = (cell for batch in batches for cell in batch[CELL] if cell.is_valid)
    return (pickle.loads(cell.as_buffer()) for cell in cells)


def _row(packed: bytes, column: str = CELL, rows: int = 0, key: int = 0) -> pa.RecordBatch:
    offsets = pa.py_buffer(np.array([0, len(packed)], np.int32))
    row = dict.fromkeys([CELL, _SUMMARY], pa.nulls(1, pa.binary()))
    row[column] = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(packed)])
    row[ROWS] = pa.array([rows], pa.int64())
    return pa.record_batch(row | {_KEY: pa.array([key], pa.int32())})


def _chunk_row(chunk: Any, key: int = 0) -> pa.RecordBatch:
    return _row(pack(chunk), CELL, chunk.row_count, key)


class Reading(NamedTuple):
    summary: Any  # None if there was no chunk
    rows: dict[int, int]  # by partition
    stashed: bool


def _read_partition(chunks: Iterable, summariser: Summariser, stash: Stash) -> Batches:
    rows, stashed, summaries = 0, False, Merger(summariser.merge)
    for chunk in chunks:
        summaries.add(summariser.summarise(chunk))
        packed = pack(chunk)
        ticket = stash.put(packed)
        rows, stashed = rows + chunk.row_count, stashed or ticket is not None
        yield _row(ticket or packed, CELL, chunk.row_count)
    reading = Reading(summaries.total(), {this_task().partitionId(): rows}, stashed)
    yield _row(pack(reading), _SUMMARY)


def _merge_readings(summariser: Summariser, first: Reading, second: Reading) -> Reading:
    summary = merge_present(summariser.merge, first.summary, second.summary)
    return Reading(summary, first.rows | second.rows, first.stashed or second.stashed)


@dataclass(frozen=True)
class SparkDataset:
    frame: DataFrame
    engine: Engine
    partitions: int = 0  # until it is known

    def read(
        self, read: Callable[[Batches], Iterable], summariser: Summariser, stash: Stash
    ) -> "SparkDataset":
        """From the user's rows. Chunks are summarised while they are at hand: see `reading`."""
        timeout = self.engine.settings.timeout

        def read_partition(rows: Batches) -> Batches:
            with killed_if_frozen(timeout):
                yield from _read_partition(read(rows), summariser, stash)

        return replace(self, frame=self._map(read_partition, self.frame))

    def reading(self, summariser: Summariser) -> Reading:
        reading = self._merge_summaries(partial(_merge_readings, summariser))
        return reading or Reading(None, {}, stashed=False)

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        def summarise(batches: Batches) -> Batches:
            yield _row(pack(summary_of(chunks_in(batches), summariser)), _SUMMARY)

        return replace(self, frame=self._map(summarise))._merge_summaries(summariser.merge)

    def in_shares(self, summariser: SharedSummariser, shares: int) -> list:
        keys = _partition_keys(shares)

        def cut(batches: Batches) -> Batches:
            if (summary := summary_of(chunks_in(batches), summariser)) is not None:
                for part, key in zip(summariser.cut(summary, shares), keys, strict=True):
                    yield _row(pack(part), key=key)

        def finish(batches: Batches) -> Batches:
            yield _row(pack(summariser.finish(merged(chunks_in(batches), summariser.merge))))

        shuffled = self._map(cut).repartition(shares, _KEY).select(CELL)
        return replace(self, frame=self._map(finish, shuffled)).collect().chunks

    def _merge_summaries(self, merge: Callable[[Any, Any], Any]) -> Any:
        return self.engine.merge(self.frame.select(_SUMMARY).dropna(), merge, self.partitions)

    def flat_map(self, convert: Callable[[Any], Iterable]) -> "SparkDataset":
        def convert_partition(batches: Batches) -> Batches:
            return (_chunk_row(new) for chunk in chunks_in(batches) for new in convert(chunk))

        return replace(self, frame=self._map(convert_partition))

    def hash_partition(self, convert: Callable[[Any], Iterable], partitions: int) -> "SparkDataset":
        """As `flat_map` to blocks, whose rows are then shuffled evenly, equal rows together."""
        keys = _partition_keys(partitions)

        def deal_partition(batches: Batches) -> Batches:
            for block in (new for chunk in chunks_in(batches) for new in convert(chunk)):
                hands = zip(block.hash_partition(partitions, salt=0), keys, strict=True)
                yield from (_chunk_row(hand, key) for hand, key in hands if hand.row_count)

        dealt = self._map(deal_partition).repartition(partitions, _KEY)
        return replace(self, frame=dealt, partitions=partitions)

    def _map(self, convert: Task, frame: DataFrame | None = None) -> DataFrame:
        source = self.frame.select(CELL) if frame is None else frame
        return source.mapInArrow(self.engine.shipped(convert), _SCHEMA)

    def fill_cache(self) -> None:
        self.frame.select(ROWS).collect()

    def collect(self) -> LocalDataset:
        return LocalDataset(list(chunks_in(to_arrow(self.frame.select(CELL)).to_batches())))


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


_ATTEMPTS = 5  # at a pass over the rows

Result = TypeVar("Result")


def persisted(dataset: SparkDataset) -> SparkDataset:
    """Until its engine is closed."""
    dataset.engine.on_exit(dataset.frame.persist().unpersist)
    return dataset


class CachedRows(Generic[Summary]):
    """Making it reads the rows, so a DataFrame that changes between readings is read once."""

    def __init__(
        self,
        source: SparkDataset,
        read: Callable[[Batches], Iterable],
        summariser: Summariser[Summary],
    ) -> None:
        self._engine, self._read = source.engine, partial(source.read, read, summariser)
        self._stash = Stash(uuid.uuid4().hex, self._stashing_partitions())
        self._stashed = self._stash.partitions > 0  # until the reading says otherwise
        self._engine.on_exit(self._sweep)
        self._cached = persisted(self._read(self._stash))
        summary, rows, self._stashed = self._again_after_losses(
            lambda: self._engine.within(None, lambda: self._cached.reading(summariser))
        )
        self.summary: Summary | None = summary
        self.sizes = np.array([rows.get(n, 0) for n in range(max(rows, default=0) + 1)])
        self._cached = replace(self._cached, partitions=len(self.sizes))

    @property
    def frame(self) -> DataFrame:
        """A pass may replace it."""
        return self._cached.frame

    def pass_over(self, run: Callable[[SparkDataset], Result]) -> Result:
        """`run` may be called again."""
        return self._again_after_losses(lambda: self._engine.patiently(lambda: run(self._cached)))

    def collect(self) -> LocalDataset:
        return self.pass_over(
            lambda rows: (rows.flat_map(as_it_is) if self._stashed else rows).collect()
        )

    def _stashing_partitions(self) -> int:
        """On a cluster, only the first wave of a job's tasks is sure to return to its executors."""
        if self._engine.settings.encrypts_disk:
            return 0
        return sys.maxsize if self._engine.settings.is_local else self._engine.slots()

    def _again_after_losses(self, run: Callable[[], Result]) -> Result:
        """Spark gives up at a task's fourth failure, and in local mode at its first."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return run()
            except SPARK_ERRORS as error:
                if StashMissed.__name__ in str(error):
                    self._read_without_stash()
                elif is_loss(error):
                    logger.warning("Starting a pass over the rows again: %s", cause_of(error))
                else:
                    raise
        return run()

    def _read_without_stash(self) -> None:
        logger.warning("Reading the rows again: a task could not reach its scratch files")
        self._cached.frame.unpersist()
        again = self._read(replace(self._stash, partitions=0))
        self._cached = persisted(replace(again, partitions=self._cached.partitions))

    def _sweep(self) -> None:
        if self._stashed:
            slots = self._engine.usable_slots()
            sweep(self._engine, self._stash.fit_id, self._engine.spark.range(0, slots, 1, slots))
