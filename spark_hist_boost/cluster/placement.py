"""A fit's rows on Spark: read once, passed over, and placed as blocks where the shards will be."""

import sys
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.classic import ClassicEngine
from spark_hist_boost.cluster.connect import ConnectEngine
from spark_hist_boost.cluster.dataset import Batches, SparkDataset, as_it_is
from spark_hist_boost.cluster.failures import SPARK_ERRORS, cause_of, is_loss
from spark_hist_boost.cluster.resident import launch_tasks
from spark_hist_boost.cluster.route import SparkRoute
from spark_hist_boost.cluster.scratch import sweep
from spark_hist_boost.cluster.stash import Stash, StashMissed
from spark_hist_boost.cluster.versions import is_connect
from spark_hist_boost.cluster.wishes import Wishes
from spark_hist_boost.data.dataset import LocalDataset, SharedSummariser, Summariser, Summary
from spark_hist_boost.errors import InputError
from spark_hist_boost.progress import logger
from spark_hist_boost.rounds.local import LocalTransport
from spark_hist_boost.rounds.loop import Route

_ATTEMPTS = 5  # at a pass over the rows
_IMBALANCE = 1.15  # the largest partition against the mean, past which a shuffle pays

Result = TypeVar("Result")


class Placement:
    """One fit's use of Spark. `close` releases all that it cached."""

    def __init__(self, source: DataFrame, wishes: Wishes, *, reused: bool = False) -> None:
        """If it is `reused` by several fits, the rows and the blocks are kept for all of them."""
        spark = source.sparkSession
        if is_connect(spark) and wishes.execution == "resident":
            raise InputError(
                "execution='resident' needs a port on the driver, which Spark Connect does not "
                "have. Use 'auto' or 'jobs'."
            )
        kind = ConnectEngine if is_connect(spark) else ClassicEngine
        self._engine = kind(spark, wishes.aggregation_depth)
        self._source, self._settings = SparkDataset(source, self._engine), self._engine.settings
        self._wishes, self._reused = wishes, reused
        self._collected: LocalDataset | None = None

    def close(self) -> None:
        self._engine.close()

    def read(
        self, read: Callable[[Batches], Iterable], summariser: Summariser[Summary]
    ) -> Summary | None:
        """The rows are persisted, so a DataFrame that changes between readings is read once."""
        self._read = partial(self._source.read, read, summariser)
        self._stash = Stash(uuid.uuid4().hex, self._stashing_partitions())
        self._stashed = self._stash.partitions > 0  # until the reading says otherwise
        self._engine.on_exit(self._sweep)
        self._cached = self._persisted(self._read(self._stash))
        summary, rows, self._stashed = self._again_after_losses(
            lambda: self._engine.within(None, lambda: self._cached.reading(summariser))
        )
        self._partition_rows = np.array([rows.get(n, 0) for n in range(max(rows, default=0) + 1)])
        self._cached = replace(self._cached, partitions=len(self._partition_rows))
        return summary

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """A further pass over the rows."""
        if self._collected is not None:
            return self._collected.aggregate(summariser)
        return self._pass(lambda rows: rows.aggregate(summariser))

    def in_shares(self, summariser: SharedSummariser) -> list:
        if self._collected is not None:
            return self._collected.in_shares(summariser)
        shares = self._engine.usable_slots()
        return self._pass(lambda rows: rows.in_shares(summariser, shares))

    def collect_if_small(self, cells: int) -> None:
        """`cells` is the stored values times the outputs."""
        if self._wishes.suits_driver(cells):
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
        transport, shards = self._wishes.on_spark(self._engine, int(sizes.sum()), shard_bytes)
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
            shortcut = partial(launch_tasks, self._engine, self._cached.frame, to_blocks)
        else:
            placed()
        return SparkRoute(self._engine, placed, shortcut, shards, transport)

    def _stashing_partitions(self) -> int:
        """On a cluster, only the first wave of a job's tasks is sure to return to its executors."""
        if self._settings.encrypts_disk:
            return 0
        return sys.maxsize if self._settings.is_local else self._engine.slots()

    def _pass(self, run: Callable[[SparkDataset], Result]) -> Result:
        return self._again_after_losses(lambda: self._engine.patiently(lambda: run(self._cached)))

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
        self._cached = self._persisted(replace(again, partitions=self._cached.partitions))

    def _collect(self, rows: SparkDataset) -> LocalDataset:
        return (rows.flat_map(as_it_is) if self._stashed else rows).collect()

    def _sweep(self) -> None:
        if self._stashed:
            slots = self._engine.usable_slots()
            sweep(self._engine, self._stash.fit_id, self._engine.spark.range(0, slots, 1, slots))

    def _persisted(self, dataset: SparkDataset) -> SparkDataset:
        self._engine.on_exit(dataset.frame.persist().unpersist)
        return dataset
