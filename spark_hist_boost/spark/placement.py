"""A fit's rows on Spark: read once, passed over, and placed as blocks where the shards will be.

Where a fit is to run: the user's params, and the rules that settle what they leave open.
"""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from pyspark.sql import DataFrame

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import FailoverPolicy
from spark_hist_boost.data.dataset import LocalDataset, SharedSummariser, Summariser, Summary
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import is_connect
from spark_hist_boost.spark.dataset import Batches, CachedRows, SparkDataset, persisted
from spark_hist_boost.spark.failover import SparkFailover
from spark_hist_boost.spark.resident import launch_tasks
from spark_hist_boost.spark.session import ClassicEngine, ConnectEngine, Engine

_DRIVER_CELLS = 2_000_000  # `auto` trains on the driver up to this many cells
# With less of both, a worker's histograms cost more to merge than to build.
_ROWS_A_WORKER, _CELLS_A_WORKER = 100_000, 2_000_000
_RESIDENT_BYTES = 4 << 30  # `auto` holds no more than this in a worker's memory
_JOBS_BYTES = 1 << 30  # of a shard under `jobs`


@dataclass(frozen=True)
class ExecutionConfig:
    execution: str
    workers: int | None
    aggregation_depth: int
    on_gpus: bool = False

    def suits_driver(self, cells: int) -> bool:
        is_small = cells <= _DRIVER_CELLS and not self.on_gpus
        return self.execution == "driver" or (self.execution == "auto" and is_small)

    def on_driver(self, workers_matter: bool) -> int:
        """How many threads. Their cost is quadratic, and those beyond the CPUs gain nothing."""
        workers = self.workers or 1
        return workers if workers_matter else min(workers, os.cpu_count() or 1)

    def on_spark(self, engine: Engine, rows: int, cells: int, shard_bytes: int) -> tuple[str, int]:
        """The first transport, and how many shards."""
        slots = engine.usable_slots()
        wanted = math.ceil(max(rows / _ROWS_A_WORKER, cells / _CELLS_A_WORKER))
        workers = self.workers or min(slots, wanted)
        resident_workers = min(workers, slots)
        fits = shard_bytes <= _RESIDENT_BYTES * resident_workers or self.on_gpus
        may_listen = engine.settings.ports and not engine.settings.encrypts_network
        if self.execution == "resident" or (self.execution == "auto" and fits and may_listen):
            return "resident", resident_workers
        return "jobs", max(workers, math.ceil(shard_bytes / _JOBS_BYTES))


_IMBALANCE = 1.15  # the largest partition against the mean, past which a shuffle pays

ToBlocks = Callable[[Any], Iterable]


class _Plan(NamedTuple):
    transport: str  # the first
    shards: int
    in_place: bool  # whether each partition becomes a shard, with no shuffle


class Placement:
    """One fit's use of Spark. `close` releases all that it cached."""

    _rows: CachedRows  # from `read` on
    _cells: int  # from `size_for` on

    def __init__(self, source: DataFrame, config: ExecutionConfig, *, reused: bool = False) -> None:
        """If it is `reused` by several fits, the rows and the blocks are kept for all of them."""
        spark = source.sparkSession
        if is_connect(spark) and config.execution == "resident":
            raise InputError(
                "execution='resident' needs a port on the driver, which Spark Connect does not "
                "have. Use 'auto' or 'jobs'."
            )
        kind = ConnectEngine if is_connect(spark) else ClassicEngine
        self._engine = kind(spark, config.aggregation_depth)
        self._source = SparkDataset(source, self._engine)
        self._execution_config, self._reused = config, reused
        self._collected: LocalDataset | None = None

    def close(self) -> None:
        self._engine.close()

    def read(
        self, read: Callable[[Batches], Iterable], summariser: Summariser[Summary]
    ) -> Summary | None:
        """The first step, which is taken once."""
        self._rows = CachedRows(self._source, read, summariser)
        return self._rows.summary

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """A further pass over the rows."""
        if self._collected is not None:
            return self._collected.aggregate(summariser)
        return self._rows.pass_over(lambda rows: rows.aggregate(summariser))

    def in_shares(self, summariser: SharedSummariser) -> list:
        if self._collected is not None:
            return self._collected.in_shares(summariser)
        shares = self._engine.usable_slots()
        return self._rows.pass_over(lambda rows: rows.in_shares(summariser, shares))

    def size_for(self, cells: int) -> None:
        """The work of one pass: the stored values times the outputs. Little goes to the driver."""
        self._cells = cells
        if self._execution_config.suits_driver(cells):
            self._collected = self._rows.collect()

    def starts_with_jobs(self, shard_bytes: int) -> bool:
        """Whether `failover` will, for the same bytes."""
        return self._collected is None and self._plan(shard_bytes, False).transport == "jobs"

    def failover(
        self, to_blocks: ToBlocks, shard_bytes: int, *, needs_shuffle: bool, workers_matter: bool
    ) -> FailoverPolicy:
        """Turn the rows into blocks. `shard_bytes` is the memory that all shards need together.

        Without `needs_shuffle`, a shard may keep the blocks of the partition at hand.
        `workers_matter` says that another number of them changes the model by more than rounding.
        """
        if self._collected is None:
            return self._spark_failover(to_blocks, self._plan(shard_bytes, needs_shuffle))
        blocks = self._collected.flat_map(to_blocks)
        self._collected = self._collected if self._reused else None
        threads = self._execution_config.on_driver(workers_matter)
        return lambda _loss: LocalTransport(blocks, threads)

    def _plan(self, shard_bytes: int, needs_shuffle: bool) -> _Plan:
        sizes = self._rows.sizes
        work = int(sizes.sum()), self._cells, shard_bytes
        transport, shards = self._execution_config.on_spark(self._engine, *work)
        balanced = len(sizes) == shards and sizes.max() <= _IMBALANCE * sizes.mean()
        return _Plan(transport, shards, in_place=balanced and not (needs_shuffle and shards > 1))

    def _spark_failover(self, to_blocks: ToBlocks, plan: _Plan) -> FailoverPolicy:
        placed = cache(partial(self._rows.pass_over, partial(self._place, to_blocks, plan)))
        if plan.in_place and plan.transport == "resident" and not self._reused:
            shortcut = partial(launch_tasks, self._engine, self._rows.frame, to_blocks)
            return SparkFailover(self._engine, placed, shortcut, plan.shards, plan.transport)
        placed()
        return SparkFailover(self._engine, placed, None, plan.shards, plan.transport)

    def _place(self, to_blocks: ToBlocks, plan: _Plan, rows: SparkDataset) -> SparkDataset:
        blocks = (
            rows.flat_map(to_blocks)
            if plan.in_place
            else rows.hash_partition(to_blocks, plan.shards)
        )
        persisted(blocks).fill_cache()
        if not self._reused:
            rows.frame.unpersist()
        return blocks
