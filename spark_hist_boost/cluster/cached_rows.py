"""A fit's rows in Spark's cache, and passes over them that outlast a lost worker or file."""

import sys
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.dataset import Batches, SparkDataset, as_it_is
from spark_hist_boost.cluster.failures import SPARK_ERRORS, cause_of, is_loss
from spark_hist_boost.cluster.scratch import sweep
from spark_hist_boost.cluster.stash import Stash, StashMissed
from spark_hist_boost.data.dataset import LocalDataset, Summariser, Summary
from spark_hist_boost.progress import logger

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
