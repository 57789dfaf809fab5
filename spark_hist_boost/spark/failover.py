"""Which transport comes first on Spark, and which after each loss."""

from collections.abc import Callable
from functools import partial

from spark_hist_boost.collective.roles import StateLost, Transport
from spark_hist_boost.errors import FitError
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.dataset import SparkDataset, as_it_is
from spark_hist_boost.spark.jobs import JobsTransport
from spark_hist_boost.spark.resident import (
    Launch,
    ResidentTransport,
    Understaffed,
    Unlinked,
    launch_tasks,
)
from spark_hist_boost.spark.session import Engine

_ATTEMPTS = {"resident": 4, "jobs": 3}  # in a row, with no iteration finished


class SparkFailover:
    """After a loss: `resident` again with the slots that there are, then `jobs`, then give up."""

    def __init__(
        self,
        engine: Engine,
        blocks: Callable[[], SparkDataset],
        shortcut: Launch | None,
        shards: int,
        transport: str,
    ) -> None:
        """With a `shortcut`, the first tasks make their own blocks, which saves a trip through
        Spark's cache. `blocks` then persists them only after a loss.
        """
        self._engine, self._blocks, self._shards = engine, blocks, shards
        self._transport, self._workers, self._failures = transport, shards, 0
        self._shortcut, self._may_link = shortcut, True

    def __call__(self, loss: StateLost | None) -> Transport:
        settings = self._engine.settings
        if loss is not None:
            logger.debug("Where the round was lost:", exc_info=loss)
            self._step_down(loss)
            logger.warning("Going on with %s from the last snapshot: %s", self._transport, loss)
        elif self._shortcut is not None:
            return ResidentTransport(self._shortcut, self._shards, settings)
        if self._transport == "jobs":
            return JobsTransport(self._blocks())
        frame = self._blocks().frame
        merged = frame if self._workers == self._shards else frame.coalesce(self._workers)
        launch = partial(launch_tasks, self._engine, merged, as_it_is)
        return ResidentTransport(launch, self._workers, settings, may_link=self._may_link)

    def _step_down(self, loss: StateLost) -> None:
        if isinstance(loss, Unlinked):
            self._may_link = False
            return
        self._failures = 1 if loss.after_progress else self._failures + 1
        self._blocks()  # the wait for them lets Spark replace an executor
        slots = min(self._shards, self._engine.usable_slots())
        self._workers = loss.joined if isinstance(loss, Understaffed) else slots
        if self._workers and self._failures < _ATTEMPTS[self._transport]:
            return
        if self._transport == "jobs":
            raise FitError(f"Training failed {self._failures} times in a row on Spark: {loss}")
        self._transport, self._failures = "jobs", 0
