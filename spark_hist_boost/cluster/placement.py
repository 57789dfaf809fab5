"""Where a fit runs: how many shards, on which transport, and what comes next after a loss."""

import math
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.dataset import Batches, SparkDataset, as_it_is
from spark_hist_boost.cluster.failures import SPARK_ERRORS
from spark_hist_boost.cluster.resident import (
    launch_tasks,
)
from spark_hist_boost.cluster.route import SparkRoute
from spark_hist_boost.cluster.scratch import sweep
from spark_hist_boost.cluster.settings import ClusterSettings, task_slots, usable_slots
from spark_hist_boost.cluster.stash import Stash, StashMissed
from spark_hist_boost.data.dataset import LocalDataset, SharedSummariser, Summariser, Summary
from spark_hist_boost.progress import logger
from spark_hist_boost.rounds.local import LocalTransport
from spark_hist_boost.rounds.loop import Route

_DRIVER_CELLS = 2_000_000  # `auto` trains on the driver up to this many cells
_ROWS_A_WORKER = 100_000  # with fewer, a worker's histograms cost more to merge than to build
_RESIDENT_BYTES = 4 << 30  # `auto` holds no more than this in a worker's memory
_JOBS_BYTES = 1 << 30  # of a shard under `jobs`
_IMBALANCE = 1.15  # the largest partition against the mean, past which a shuffle pays

Result = TypeVar("Result")


@dataclass(frozen=True)
class Wishes:
    """The user's params."""

    execution: str
    workers: int | None
    aggregation_depth: int


class Placement(ExitStack):
    """One fit's use of Spark. Leaving the `with` block releases all that it cached."""

    def __init__(self, source: DataFrame, wishes: Wishes, *, reused: bool = False) -> None:
        """If it is `reused` by several fits, the rows and the blocks are kept for all of them."""
        super().__init__()
        self._reused = reused
        self._source, self._spark, self._wishes = source, source.sparkSession, wishes
        self._settings = ClusterSettings.of(self._spark)
        self._collected: LocalDataset | None = None

    def read(
        self, read: Callable[[Batches], Iterable], summariser: Summariser[Summary]
    ) -> Summary | None:
        """The rows are persisted, so a DataFrame that changes between readings is read once."""
        depth = self._wishes.aggregation_depth
        self._read = partial(SparkDataset.read, self._source, read, summariser, depth=depth)
        self._stash = Stash(uuid.uuid4().hex, self._stashing_partitions())
        self._stashed = self._stash.partitions > 0  # until the reading says otherwise
        self.callback(self._sweep)
        self._cached = self._persisted(self._read(self._stash))
        summary, rows, self._stashed = self._cached.reading(summariser)
        self._partition_rows = np.array([rows.get(n, 0) for n in range(self._cached.partitions)])
        return summary

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """A further pass over the rows."""
        if self._collected is not None:
            return self._collected.aggregate(summariser)
        return self._pass(lambda rows: rows.aggregate(summariser))

    def in_shares(self, summariser: SharedSummariser) -> list:
        if self._collected is not None:
            return self._collected.in_shares(summariser)
        shares = usable_slots(self._spark)
        return self._pass(lambda rows: rows.in_shares(summariser, shares))

    def collect_if_small(self, cells: int) -> None:
        """`cells` is the stored values times the outputs."""
        execution = self._wishes.execution
        if execution == "driver" or (execution == "auto" and cells <= _DRIVER_CELLS):
            self._collected = self._pass(self._collect)

    def route(
        self, to_blocks: Callable[[Any], Iterable], shard_bytes: int, needs_dealing: bool
    ) -> Route:
        """Turn the rows into blocks. `shard_bytes` is the memory that all shards need together.

        Without `needs_dealing`, a shard may keep the blocks of the partition at hand.
        """
        if self._collected is not None:
            blocks = self._collected.flat_map(to_blocks)
            self._collected = self._collected if self._reused else None
            return lambda _loss: LocalTransport(blocks, self._wishes.workers or 1)
        sizes = self._partition_rows
        transport, shards = self._choose(int(sizes.sum()), shard_bytes)
        balanced = len(sizes) == shards and sizes.max() <= _IMBALANCE * sizes.mean()
        in_place = balanced and not (needs_dealing and shards > 1)

        def place(rows: SparkDataset) -> SparkDataset:
            blocks = rows.flat_map(to_blocks) if in_place else rows.deal(to_blocks, shards)
            self._persisted(blocks).fill_cache()
            if not self._reused:
                rows.frame.unpersist()
            return blocks

        placed, shortcut = cache(partial(self._pass, place)), None
        if in_place and transport == "resident" and not self._reused:
            shortcut = partial(launch_tasks, self._cached.frame, to_blocks)
        else:
            placed()
        return SparkRoute(placed, shortcut, shards, transport, self._settings)

    def _stashing_partitions(self) -> int:
        """On a cluster, only the first wave of a job's tasks is sure to return to its executors."""
        if self._settings.encrypts_disk:
            return 0
        return sys.maxsize if self._settings.is_local else task_slots(self._spark)

    def _pass(self, run: Callable[[SparkDataset], Result]) -> Result:
        try:
            return run(self._cached)
        except SPARK_ERRORS as error:
            if StashMissed.__name__ not in str(error):
                raise
        logger.warning("Reading the rows again: a task could not reach its scratch files")
        self._cached.frame.unpersist()
        self._cached = self._persisted(self._read(replace(self._stash, partitions=0)))
        return run(self._cached)

    def _collect(self, rows: SparkDataset) -> LocalDataset:
        return (rows.flat_map(as_it_is) if self._stashed else rows).collect()

    def _sweep(self) -> None:
        if self._stashed and self._spark.sparkContext._jsc is not None:
            slots = usable_slots(self._spark)
            sweep(self._stash.fit_id, self._spark.range(0, slots, 1, slots))

    def _choose(self, rows: int, shard_bytes: int) -> tuple[str, int]:
        slots = usable_slots(self._spark)
        workers = self._wishes.workers or min(slots, math.ceil(rows / _ROWS_A_WORKER))
        resident_workers = min(workers, slots)
        fits = shard_bytes <= _RESIDENT_BYTES * resident_workers
        suits = self._wishes.execution == "auto" and fits and not self._settings.encrypts_network
        if suits or self._wishes.execution == "resident":
            return "resident", resident_workers
        return "jobs", max(workers, math.ceil(shard_bytes / _JOBS_BYTES))

    def _persisted(self, dataset: SparkDataset) -> SparkDataset:
        self.callback(dataset.frame.persist().unpersist)
        return dataset
