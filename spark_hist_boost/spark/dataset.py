"""A fit's rows in Spark's cache, as a DataFrame with one binary cell for each chunk of rows.

The JVM converts to Arrow one value at a time, so reading the user's columns is slow even from its
cache. `CachedRows` therefore reads them once, and in later passes the cells cross as plain bytes.
Cells are pickles, which travel only through Spark's own channels.

Where the session has no cache, every job that needs the cells reads the user's rows again. If those
have changed, the row checksum ends the fit at its first round.
"""

import math
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.data.dataset import (
    Finish,
    LocalDataset,
    Merger,
    SharedSummariser,
    Split,
    Summariser,
    Summary,
    merged,
    summary_of,
)
from spark_hist_boost.data.rows import InvalidRows
from spark_hist_boost.errors import FitError
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.batches import (
    batch_rows,
    in_batches_of,
    in_bounded_batches,
    is_overflow,
)
from spark_hist_boost.spark.compat import to_arrow
from spark_hist_boost.spark.failures import is_loss
from spark_hist_boost.spark.recovery import watchdog
from spark_hist_boost.spark.scratch import SpillFileLost, SpillFiles, remove_scratch
from spark_hist_boost.spark.session import (
    JobRunner,
    Merge,
    Result,
    merge_present,
    pack,
    pack_tightly,
)
from spark_hist_boost.spark.tasks import Task, this_task

# A row holds a chunk, or a partition's summary. Spark caches by column, so the small columns of a
# persisted dataset can be read without its cells.
CELL = "cell"
ROWS = "rows"  # how many the chunk has
_SUMMARY = "summary"
_KEY = "key"  # It decides the partition in a shuffle.
_SCHEMA = f"{CELL} binary, {_SUMMARY} binary, {ROWS} long, {_KEY} int"
_CELLS_PER_BATCH = 8  # where Spark does not count bytes; most cells have about 8 MB

Batches = Iterator[pa.RecordBatch]
Convert = Callable[[Any], Iterable]  # from one chunk to any number of chunks or blocks


@dataclass(frozen=True)
class SparkDataset:
    """A DataFrame of chunks, with the operations of `LocalDataset`."""

    frame: DataFrame
    runner: JobRunner
    partitions: int = 0  # 0 until it is known

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        def summarise(batches: Batches) -> Batches:
            yield _row(pack_tightly(summary_of(chunks_in(batches), summariser)), _SUMMARY)

        return self._map(summarise).merge_summaries(summariser.merge)

    def merge_summaries(self, merge: Merge) -> Any:
        return self.runner.merge_cells(self.frame.select(_SUMMARY).dropna(), merge, self.partitions)

    def in_shares(self, summariser: SharedSummariser, shares: int) -> list:
        """Merge and finish each share of the summary in a task, and return the outcomes."""
        keys = _partition_keys(self.runner.spark, shares)

        def cut(batches: Batches) -> Batches:
            if (summary := summary_of(chunks_in(batches), summariser)) is not None:
                for part, key in zip(summariser.cut(summary, shares), keys, strict=True):
                    yield _row(pack(part), key=key)

        def finish(batches: Batches) -> Batches:
            yield _row(pack(summariser.finish(merged(chunks_in(batches), summariser.merge))))

        return self._map(cut)._shuffle(shares)._map(finish).collect().chunks

    def flat_map(self, convert: Convert) -> "SparkDataset":
        def convert_all(batches: Batches) -> Batches:
            return (_row(pack(new), rows=new.row_count) for new in chunks_in(batches, convert))

        return self._map(convert_all)

    def hash_partition(self, to_blocks: Convert, partitions: int) -> "SparkDataset":
        """Convert to blocks, and shuffle their rows evenly, keeping equal rows together."""
        keys = _partition_keys(self.runner.spark, partitions)

        def split(batches: Batches) -> Batches:
            for block in chunks_in(batches, to_blocks):
                for part, key in zip(block.hash_partition(partitions, salt=0), keys, strict=True):
                    if part.row_count:
                        yield _row(pack(part), rows=part.row_count, key=key)

        return self._map(split)._shuffle(partitions)

    def regrouped(self, split: Split, finish: Finish) -> "SparkDataset":
        """Return what `StoredDataset.regroup` leaves, in as many partitions as there are now."""
        keys = _partition_keys(self.runner.spark, self.partitions)

        def send(batches: Batches) -> Batches:
            for chunk in chunks_in(batches):
                for piece, key in zip(split(chunk, len(keys)), keys, strict=True):
                    yield _row(pack(piece), key=key)

        def receive(batches: Batches) -> Batches:
            return (_row(pack(new), rows=new.row_count) for new in finish(chunks_in(batches)))

        return self._map(send)._shuffle(self.partitions)._map(receive)

    def persist(self, copies: int = 1) -> "SparkDataset":
        """Have Spark cache the dataset until its runner is closed, if the session has a cache."""
        self.runner.persist(self.frame, copies)
        return self

    def materialize(self, copies: int = 1) -> "SparkDataset":
        """Persist the dataset on so many executors, and run a job that fills the cache."""
        self.persist(copies)
        if self.runner.has_cache:
            self.frame.select(ROWS).collect()
        return self

    def unpersist(self) -> None:
        if self.runner.has_cache:
            self.frame.unpersist()

    def without_cells(self) -> DataFrame:
        """Return a cheap DataFrame with as many partitions, which run where these are cached."""
        if self.runner.has_cache:
            return self.frame.select(ROWS)
        return self.runner.spark.range(0, self.partitions, 1, self.partitions)

    def collect(self) -> LocalDataset:
        return LocalDataset(list(chunks_in(to_arrow(self.frame.select(CELL)).to_batches())))

    def _map(self, task: Task) -> "SparkDataset":
        frame = self.frame.select(CELL).mapInArrow(self.runner.ship(task), _SCHEMA)
        return replace(self, frame=frame)

    def _shuffle(self, partitions: int) -> "SparkDataset":
        return replace(self, frame=self.frame.repartition(partitions, _KEY), partitions=partitions)


class CachedRows(Generic[Summary]):
    """The user's rows, which are read, summarised and cached when this object is made.

    So a DataFrame that changes between readings is read only once. `summary` is None if there is
    no row, and `sizes` has the number of rows in each partition.
    """

    def __init__(
        self, runner: JobRunner, source: DataFrame, read: Convert, summariser: Summariser[Summary]
    ) -> None:
        self._runner, self._convert = runner, read
        self._arrange: Callable[[SparkDataset], SparkDataset] = lambda rows: rows
        self._source = runner.run(
            lambda: in_bounded_batches(runner.in_few_partitions(source)),
            is_loss,
            has_deadline=False,
        )
        self._read_task = partial(_read_partition, read, summariser, runner.settings.timeout)
        self._spill = SpillFiles(uuid.uuid4().hex, self._spilling_partitions())
        self.dataset = self._read(self._spill)
        if not runner.has_cache:  # Nothing would keep the files' names.
            self._spill = replace(self._spill, partitions=0)
            self.dataset = self._read(self._spill)
        self._has_spilled = self._spill.partitions > 0  # until the reading says otherwise
        runner.on_exit(self._remove_spill_files)
        merge = partial(_merge_readings, summariser)
        reading = runner.run(
            lambda: self.dataset.merge_summaries(merge), self._recover, has_deadline=False
        )
        summary, rows, self._has_spilled = reading or _Reading(None, {}, has_spilled=False)
        self.summary: Summary | None = summary
        self.sizes = np.array([rows.get(n, 0) for n in range(max(rows, default=0) + 1)])
        if not runner.has_cache:
            self.dataset = self._read_again()
        self.dataset = replace(self.dataset, partitions=len(self.sizes))

    def run_pass(self, action: Callable[[SparkDataset], Result]) -> Result:
        """Call `action` on the rows, and again after a fault. `dataset` may be replaced then."""
        return self._runner.run(lambda: action(self.dataset), self._recover)

    def regroup(self, split: Split, finish: Finish) -> None:
        """Regroup the rows, now and whenever they are read again. `sizes` keeps only its sum."""
        self._arrange = lambda rows: rows.regrouped(split, finish).persist()
        as_read, self.dataset = self.dataset, self._arrange(self.dataset)
        self.run_pass(SparkDataset.materialize)
        as_read.unpersist()

    def collect(self) -> LocalDataset:
        """Bring the rows to the driver. A task loads the spilled ones first."""
        return self.run_pass(
            lambda rows: (rows.flat_map(as_it_is) if self._has_spilled else rows).collect()
        )

    def _read(self, spill: SpillFiles, partitions: int = 0) -> SparkDataset:
        frame = self._source.mapInArrow(self._runner.ship(partial(self._read_task, spill)), _SCHEMA)
        self._runner.persist(frame)  # This plans the reading, with batches that suit the source.
        return SparkDataset(in_batches_of(frame, _CELLS_PER_BATCH), self._runner, partitions)

    def _read_again(self) -> SparkDataset:
        """Return the chunks for later jobs to compute, without the work of summarising them."""
        task = self._runner.ship(partial(_reread_partition, self._convert))
        return SparkDataset(self._source.mapInArrow(task, _SCHEMA), self._runner)

    def _spilling_partitions(self) -> int:
        """On a cluster, only the first wave of a job's tasks is sure to return to its executors."""
        if self._runner.settings.encrypts_disk:
            return 0
        return sys.maxsize if self._runner.settings.is_local else self._runner.slots()

    def _recover(self, error: Exception) -> bool:
        """Accept losses: Spark gives up at a task's fourth failure, or in local mode its first."""
        if SpillFileLost.__name__ in str(error):
            logger.warning("Reading the rows again: a task could not reach its scratch files")
            self._spill = replace(self._spill, partitions=0)
        elif is_overflow(error) and (rows := batch_rows(self._source.sparkSession)) > 1:
            self._source = in_batches_of(self._source, math.isqrt(rows))
        else:
            return is_loss(error)
        self.dataset.unpersist()
        self.dataset = self._arrange(self._read(self._spill, self.dataset.partitions))
        return True

    def _remove_spill_files(self) -> None:
        if self._has_spilled:
            slots = self._runner.usable_slots()
            everywhere = self._runner.spark.range(0, slots, 1, slots)
            remove_scratch(self._runner, self._spill.fit_id, everywhere)


def as_it_is(chunk: Any) -> list:
    """Convert a chunk to itself."""
    return [chunk]


def chunks_in(batches: Batches, convert: Convert = as_it_is) -> Iterator[Any]:
    """Unpickle a partition's cells, and yield what `convert` makes of each."""
    cells = (cell for batch in batches for cell in batch[CELL] if cell.is_valid)
    return (chunk for cell in cells for chunk in convert(pickle.loads(cell.as_buffer())))


class _Reading(NamedTuple):
    summary: Any  # None if there was no chunk
    rows: dict[int, int]  # by partition
    has_spilled: bool


def _read_partition(
    read: Convert, summariser: Summariser, timeout: float, spill: SpillFiles, batches: Batches
) -> Batches:
    """Yield a row for each chunk, and then one that holds the partition's `_Reading`."""
    rows, has_spilled, summaries = 0, False, Merger(summariser.merge)
    with watchdog(timeout):
        for chunk in read(batches):
            summaries.add(summariser.summarise(chunk))
            reference = spill.write(chunk)
            has_spilled |= reference is not None
            rows += chunk.row_count
            yield _row(reference or pack(chunk), rows=chunk.row_count)
        reading = _Reading(summaries.total(), {this_task().partitionId(): rows}, has_spilled)
        yield _row(pack_tightly(reading), _SUMMARY)


def _reread_partition(read: Convert, batches: Batches) -> Batches:
    for chunk in read(batches):
        if isinstance(chunk, InvalidRows):  # The first reading had none.
            raise FitError(
                "The DataFrame is not deterministic: it has invalid rows now, and had none at "
                "first. This session has no cache, so write it to a table, and train on that."
            )
        yield _row(pack(chunk), rows=chunk.row_count)


def _merge_readings(summariser: Summariser, first: _Reading, second: _Reading) -> _Reading:
    summary = merge_present(summariser.merge, first.summary, second.summary)
    return _Reading(summary, first.rows | second.rows, first.has_spilled or second.has_spilled)


def _row(packed: bytes, column: str = CELL, *, rows: int = 0, key: int = 0) -> pa.RecordBatch:
    """Return one row of `_SCHEMA` that has `packed` in `column`, without copying it."""
    offsets = pa.py_buffer(np.array([0, len(packed)], np.int32))
    row = dict.fromkeys([CELL, _SUMMARY], pa.nulls(1, pa.binary()))
    row[column] = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(packed)])
    return pa.record_batch(row | {ROWS: pa.array([rows], "int64"), _KEY: pa.array([key], "int32")})


@lru_cache(maxsize=8)
def _partition_keys(spark: SparkSession, partitions: int) -> list[int]:
    """Return, for each partition, the least int that `repartition` sends there.

    Spark's optimiser evaluates a query on literal values by itself, so this starts no job.
    """
    targets = f"transform(sequence(0, {64 * partitions}), key -> pmod(hash(key), {partitions}))"
    (row,) = spark.sql(f"SELECT {targets} FROM VALUES (0)").collect()
    return np.unique(row[0], return_index=True)[1].tolist()
