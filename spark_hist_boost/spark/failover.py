"""Which transport a fit on Spark starts with, and which it takes after each loss.

`resident` needs less of the network at each step down this list, and `jobs` needs nothing:

1. The tasks call the driver and each other. If only the driver can be reached, it merges for them.
2. The tasks call only each other, and the driver loop is delegated to one of them.
3. `jobs`.

After a lost worker, the same step is started again on the slots that there are now. If that keeps
failing, or no task can start, the fit moves to `jobs`. `recovery.py` counts the attempts.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from spark_hist_boost.collective.loop import Delegate, StateTooLarge
from spark_hist_boost.collective.resident import DriverUnreachable, PeersUnreachable
from spark_hist_boost.collective.roles import Paused, StateLost, TooFewTasks, Transport
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.dataset import SparkDataset, as_it_is
from spark_hist_boost.spark.delegate import SparkDelegate
from spark_hist_boost.spark.failures import is_loss
from spark_hist_boost.spark.growth import Growth
from spark_hist_boost.spark.jobs import JobsTransport
from spark_hist_boost.spark.recovery import Retries
from spark_hist_boost.spark.resident import SparkResident, WorkerInput
from spark_hist_boost.spark.session import JobRunner

_BUSY_TIMEOUTS = 5  # Trying busy slots in vain costs a quarter of a timeout, and two starts.


@dataclass
class SparkFailover:
    """The `FailoverPolicy` on Spark. `blocks` persists a partition for each of `workers`, once.

    From a `shortcut`, the first tasks build their own blocks from the rows. That saves a trip
    through Spark's cache, since `blocks` is then called only if the workers have to start again.
    """

    runner: JobRunner
    blocks: Callable[[], SparkDataset]
    # The same without a spare copy, by which the tasks of `jobs` would miss their scratch files.
    single_blocks: Callable[[], SparkDataset]
    transport: str
    workers: int
    wanted: int  # the workers that the fit would use if there were slots for them
    shortcut: WorkerInput | None = None
    _can_link: bool = True
    _busy_slots: int = 0  # those that other jobs were found to hold
    _busy_until: float = 0.0  # when to try them again
    _has_trained: bool = False
    # The blocks by their number of partitions. The fits of a param grid share this one dict.
    _repartitioned: dict[int, SparkDataset] = field(default_factory=dict)

    def __call__(self, loss: StateLost | None) -> Transport | Delegate:
        if loss is None:
            self._delegates = not self.runner.settings.listens_on_driver
        if loss is None or loss.after_progress:
            self._retries = Retries("Training on Spark")
        if loss is not None:
            self._adapt_to(loss)
        if self.transport == "jobs":
            return JobsTransport(self.single_blocks())
        source = self.shortcut or WorkerInput(self._blocks_of_workers(), as_it_is)
        growth = Growth(self.runner, self.workers, self.wanted, self._available)
        if self._delegates:
            return SparkDelegate(source, growth)
        return SparkResident(source, growth, can_link=self._can_link)

    def _adapt_to(self, loss: StateLost) -> None:
        logger.debug("Where the round was lost:", exc_info=loss)
        if isinstance(loss, DriverUnreachable):
            self._delegates = True
            remedy = "spark.histBoost.listenOnDriver=false saves this attempt"
            logger.warning(
                "Going on with resident, without a port on the driver: %s. %s", loss, remedy
            )
            return
        self._has_trained |= (
            loss.after_progress
        )  # If so, it is a host that failed, not the network.
        if isinstance(loss, StateTooLarge):
            self.transport = "jobs"
        elif isinstance(loss, PeersUnreachable) and not self._has_trained:
            self._can_link = False
            self.transport = "jobs" if self._delegates else self.transport
        else:
            self._resize_after(loss)
        if not isinstance(loss, Paused):
            logger.warning("Going on with %s from the last snapshot: %s", self.transport, loss)

    def _resize_after(self, loss: StateLost) -> None:
        if not isinstance(loss, Paused):
            self._retries.record(str(loss))
        self.runner.await_executors()
        self.shortcut, before = None, self.workers
        self.blocks()  # Any wait for the blocks gives Spark time to replace an executor.
        if isinstance(loss, TooFewTasks):
            self._busy_slots = max(self.runner.usable_slots() - loss.joined, 0)
            self._busy_until = time.monotonic() + _BUSY_TIMEOUTS * self.runner.settings.timeout
        self.workers = self._available()
        if self._retries.is_half_used or (isinstance(loss, TooFewTasks) and not loss.joined):
            self.transport = "jobs"
        elif self.workers > before:
            logger.info("Going on with %d workers in place of %d", self.workers, before)

    def _available(self) -> int:
        busy = self._busy_slots if time.monotonic() < self._busy_until else 0
        return max(min(self.runner.slots() - busy, self.wanted), 1)

    def _blocks_of_workers(self) -> SparkDataset:
        """Return the blocks in a partition for each worker. Segments use the same ones again."""
        if (blocks := self.blocks()).partitions == self.workers:
            return blocks
        if not self._delegates:
            return blocks.hash_partition(as_it_is, self.workers)
        if (cached := self._repartitioned.get(self.workers)) is None:
            for outdated in list(self._repartitioned.values()):
                outdated.unpersist()
            self._repartitioned.clear()
            cached = blocks.hash_partition(as_it_is, self.workers)
            self._repartitioned[self.workers] = self.runner.run(cached.materialize, is_loss)
        return cached
