"""Where a fit runs, and how its rows get there.

`Placement` takes a DataFrame through a fit's steps: it reads the rows once, makes further passes
over them, and places them as blocks where the shards will be. `ExecutionConfig` holds the user's
params, and decides what they leave open: the transport and the number of workers.
"""

import math
from dataclasses import dataclass
from functools import cache

from pyspark.sql import DataFrame

from spark_hist_boost import quota
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import FailoverPolicy
from spark_hist_boost.data.dataset import (
    Finish,
    LocalDataset,
    SharedSummariser,
    Split,
    Summariser,
    Summary,
)
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.dataset import CachedRows, Convert, SparkDataset, as_it_is
from spark_hist_boost.spark.failover import SparkFailover
from spark_hist_boost.spark.failures import is_loss
from spark_hist_boost.spark.resident import WorkerInput
from spark_hist_boost.spark.session import JobRunner, runner_for

_DRIVER_CELLS = 2_000_000  # `auto` trains on the driver up to this many cells.
# With less of both, a worker's histograms cost more to merge than to build.
_ROWS_PER_WORKER, _CELLS_PER_WORKER = 100_000, 2_000_000
# A task's start costs the driver 2 ms, so beyond this the best number grows as a square root.
_CHEAP_WORKERS = 400
_RESIDENT_BYTES = 4 << 30  # the most that `auto` gives a worker that cannot map its shard
_JOBS_BYTES = 1 << 30  # the largest shard under `jobs`
_IMBALANCE = 1.15  # the largest partition against the mean, past which a shuffle pays

_Plan = tuple[str, int, int]  # the first transport, its workers, and those that the fit could use


@dataclass(frozen=True)
class ExecutionConfig:
    """The params that say where a fit is to run."""

    execution: str
    workers: int | None
    aggregation_depth: int
    on_gpus: bool = False

    def suits_driver(self, cells: int) -> bool:
        is_small = cells <= _DRIVER_CELLS and not self.on_gpus
        return self.execution == "driver" or (self.execution == "auto" and is_small)

    def driver_threads(self, workers_matter: bool) -> int:
        """Limit the threads to the CPUs if the model allows, since their cost is quadratic."""
        workers = self.workers or 1
        return workers if workers_matter else min(workers, quota.cpus())

    def wanted_workers(self, rows: int, cells: int) -> int:
        """Return how many workers the fit would use if the cluster had slots for them."""
        by_size = max(rows / _ROWS_PER_WORKER, cells / _CELLS_PER_WORKER)
        return self.workers or math.ceil(min(by_size, math.sqrt(_CHEAP_WORKERS * by_size)))

    def on_spark(
        self, runner: JobRunner, rows: int, cells: int, nbytes: int, mappable: bool
    ) -> _Plan:
        """Choose how a fit starts on the executors."""
        wanted = self.wanted_workers(rows, cells)
        workers = min(wanted, runner.usable_slots())
        may_map = mappable and not runner.settings.encrypts_disk
        fits = may_map or nbytes <= _RESIDENT_BYTES * workers or self.on_gpus
        if self.execution == "resident" or (self.execution == "auto" and fits):
            return "resident", workers, wanted
        return "jobs", max(self.workers or workers, math.ceil(nbytes / _JOBS_BYTES)), wanted


class Placement:
    """One fit's use of Spark. Call `read`, `size_for` and `failover` in that order, then `close`.

    If it is `reused` by several fits, the rows and the blocks are kept for all of them.
    """

    def __init__(self, source: DataFrame, config: ExecutionConfig, *, reused: bool = False) -> None:
        self._runner = runner_for(source.sparkSession, config.aggregation_depth)
        self._source, self._config, self._reused = source, config, reused
        self._collected: LocalDataset | None = None  # the rows, if they are on the driver
        self._on_driver = False
        self._trial_blocks: list[SparkDataset] = []

    def close(self) -> None:
        """Release all that was cached or broadcast."""
        self._runner.close()

    def read(self, read: Convert, summariser: Summariser[Summary]) -> Summary | None:
        """Cache the chunks that `read` makes of each partition's batches, and summarise them."""
        self._rows: CachedRows = CachedRows(self._runner, self._source, read, summariser)
        summary, self._rows.summary = self._rows.summary, None  # The caller may let it go.
        return summary

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """Summarise the rows in a further pass."""
        if self._collected is not None:
            return self._collected.aggregate(summariser)
        return self._rows.run_pass(lambda rows: rows.aggregate(summariser))

    def in_shares(self, summariser: SharedSummariser) -> list:
        """Summarise the rows in shares, for a summary that is too large for one process."""
        if self._collected is not None:
            return self._collected.in_shares(summariser)
        shares = self._runner.usable_slots()
        return self._rows.run_pass(lambda rows: rows.in_shares(summariser, shares))

    def size_for(self, cells: int) -> None:
        """Note the work of one pass (stored values times outputs), and collect a small data set."""
        self._cells, self._on_driver = cells, self._config.suits_driver(cells)
        if self._on_driver:
            self._collected = self._rows.collect()

    @property
    def is_large(self) -> bool:
        """Whether the rows are more than `auto` would bring to the driver."""
        return self._cells > _DRIVER_CELLS

    def begin_trials(self) -> None:
        """Collect a small data set, wherever the fit is to run. Its trials give the same there."""
        if self._collected is None and not self.is_large:
            self._collected = self._rows.collect()

    def end_trials(self) -> None:
        while self._trial_blocks:
            self._trial_blocks.pop().unpersist()

    def regroup(self, split: Split, finish: Finish) -> None:
        """Regroup the rows, in each place that a pass or a worker may read them from."""
        if self._collected is not None:
            self._collected.regroup(split, finish)
        if not self._on_driver:
            self._rows.regroup(split, finish)

    def starts_with_jobs(self, shard_bytes: int) -> bool:
        """Return whether `failover`, given the same bytes, will choose `jobs` first."""
        return not self._on_driver and self._plan(shard_bytes, mappable=False)[0] == "jobs"

    def failover(
        self,
        to_blocks: Convert,
        shard_bytes: int,
        *,
        needs_shuffle: bool,
        workers_matter: bool,
        mappable: bool,
        is_compact: bool,
        is_trial: bool = False,
    ) -> FailoverPolicy:
        """Turn the rows into blocks, and return the policy that opens transports on them.

        `shard_bytes` is the memory that all shards need together. Without `needs_shuffle`, each
        partition may become a shard where it lies. `workers_matter` says that another number of
        workers changes the model by more than rounding. A `mappable` shard may outgrow its memory.
        Blocks that are `is_compact` get a spare copy on a cluster. A trial leaves the rows in
        place, and its blocks last until `end_trials`.
        """
        if self._collected is None or not (self._on_driver or is_trial):
            plan = self._plan(shard_bytes, mappable)
            return self._spark_failover(to_blocks, plan, needs_shuffle, is_compact, is_trial)
        blocks = self._collected.flat_map(to_blocks)
        if not (self._reused or is_trial):
            self._collected = None
        threads = self._config.driver_threads(workers_matter)
        return lambda _loss: LocalTransport(blocks, threads)

    def _plan(self, nbytes: int, mappable: bool) -> _Plan:
        rows = int(self._rows.sizes.sum())
        return self._config.on_spark(self._runner, rows, self._cells, nbytes, mappable)

    def _spark_failover(
        self, to_blocks: Convert, plan: _Plan, shuffle: bool, is_compact: bool, is_trial: bool
    ) -> FailoverPolicy:
        transport, shards, wanted = plan
        if transport == "jobs" != self._config.execution:
            logger.warning(
                "Training with jobs, which is slow: a worker's share is over 4 GiB, and it "
                "cannot go to files with this learner or under spark.io.encryption.enabled. Add "
                "executors, or set execution='resident' if they have the memory."
            )
        sizes = self._rows.sizes
        balanced = len(sizes) == shards and sizes.max() <= _IMBALANCE * sizes.mean()
        # Without a cache, only a shuffle gives a partition the same rows in every job.
        in_place = balanced and self._runner.has_cache and not (shuffle and shards > 1)
        # With a spare copy, a lost executor does not make Spark compute the user's rows again.
        may_copy = self._runner.has_cache and not self._runner.settings.is_local
        has_spare = may_copy and is_compact and transport == "resident" and not is_trial

        def place(rows: SparkDataset) -> SparkDataset:
            if in_place:
                blocks = rows.flat_map(to_blocks)
            else:
                blocks = rows.hash_partition(to_blocks, shards)
            return blocks.materialize(copies=1 + has_spare)

        @cache
        def placed() -> SparkDataset:
            blocks = self._rows.run_pass(place)
            if is_trial:
                self._trial_blocks.append(blocks)
            elif not self._reused:
                self._rows.dataset.unpersist()
            return blocks

        @cache
        def placed_once() -> SparkDataset:
            if not has_spare:
                return placed()
            return self._runner.run(placed().flat_map(as_it_is).materialize, is_loss)

        policy = SparkFailover(self._runner, placed, placed_once, transport, shards, wanted)
        if in_place and transport == "resident" and not (self._reused or has_spare):
            policy.shortcut = WorkerInput(self._rows.dataset, to_blocks)
        else:
            placed()
        return policy
