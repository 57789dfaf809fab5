"""Which transport a fit on Spark starts with, and which it takes after each loss.

After a loss, `resident` is started again on the slots that are left. If that keeps failing, or no
task can join, the fit moves to `jobs`. `recovery.py` says how many attempts it gets.
"""

import sys
from collections.abc import Callable

from spark_hist_boost.collective.roles import StateLost, Transport
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.dataset import SparkDataset, as_it_is
from spark_hist_boost.spark.jobs import JobsTransport
from spark_hist_boost.spark.recovery import Retries
from spark_hist_boost.spark.resident import PeersUnreachable, ResidentTransport, TooFewTasks


class SparkFailover:
    """The `FailoverPolicy` on Spark. `blocks` persists a partition for each shard, once.

    A `shortcut` makes the first transport, whose tasks build their own blocks from the rows. That
    saves a trip through Spark's cache, since `blocks` is then called only after a loss.
    """

    def __init__(
        self,
        blocks: Callable[[], SparkDataset],
        transport: str,
        shortcut: Callable[[], Transport] | None = None,
    ) -> None:
        self._blocks, self._transport, self._shortcut = blocks, transport, shortcut
        self._most_workers, self._can_link = sys.maxsize, True

    def __call__(self, loss: StateLost | None) -> Transport:
        if loss is None or loss.after_progress:
            self._retries = Retries("Training on Spark")
        if loss is not None:
            logger.debug("Where the round was lost:", exc_info=loss)
            self._adapt_to(loss)
            logger.warning("Going on with %s from the last snapshot: %s", self._transport, loss)
        elif self._shortcut is not None:
            return self._shortcut()
        blocks = self._blocks()
        if self._transport == "jobs":
            return JobsTransport(blocks)
        if (workers := self._most_workers) < blocks.partitions:
            blocks = SparkDataset(blocks.frame.coalesce(workers), blocks.runner, workers)
        return ResidentTransport(blocks, as_it_is, can_link=self._can_link)

    def _adapt_to(self, loss: StateLost) -> None:
        if isinstance(loss, PeersUnreachable):
            self._can_link = False
            return
        self._retries.record(str(loss))
        # The wait for the blocks gives Spark time to replace an executor.
        slots = self._blocks().runner.usable_slots()
        self._most_workers = loss.joined if isinstance(loss, TooFewTasks) else slots
        if not self._most_workers or self._retries.is_half_used:
            self._transport = "jobs"
