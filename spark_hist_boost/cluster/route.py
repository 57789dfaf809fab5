"""Which transport comes first on Spark, and which after each loss."""

from collections.abc import Callable
from functools import partial

from spark_hist_boost.cluster.dataset import SparkDataset, as_it_is
from spark_hist_boost.cluster.jobs import JobsTransport
from spark_hist_boost.cluster.resident import (
    Launch,
    ResidentTransport,
    Understaffed,
    Unlinked,
    launch_tasks,
)
from spark_hist_boost.cluster.settings import ClusterSettings, usable_slots
from spark_hist_boost.errors import FitError
from spark_hist_boost.progress import logger
from spark_hist_boost.rounds.roles import StateLost, Transport

_ATTEMPTS = {"resident": 4, "jobs": 3}


class SparkRoute:
    """After a loss: `resident` again with the slots that there are, then `jobs`, then give up."""

    def __init__(
        self,
        blocks: Callable[[], SparkDataset],
        shortcut: Launch | None,
        shards: int,
        transport: str,
        settings: ClusterSettings,
    ) -> None:
        """With a `shortcut`, the first tasks make their own blocks, which saves a trip through
        Spark's cache. `blocks` then persists them only after a loss.
        """
        self._blocks, self._shards, self._settings = blocks, shards, settings
        self._transport, self._workers, self._failures = transport, shards, 0
        self._shortcut, self._may_host = shortcut, True

    def __call__(self, loss: StateLost | None) -> Transport:
        if loss is not None:
            self._step_down(loss)
            logger.warning("Going on with %s from the last snapshot: %s", self._transport, loss)
        elif self._shortcut is not None:
            return ResidentTransport(self._shortcut, self._shards, self._settings)
        if self._transport == "jobs":
            return JobsTransport(self._blocks(), self._shards, self._settings)
        frame = self._blocks().frame
        merged = frame if self._workers == self._shards else frame.coalesce(self._workers)
        launch = partial(launch_tasks, merged, as_it_is)
        return ResidentTransport(launch, self._workers, self._settings, may_host=self._may_host)

    def _step_down(self, loss: StateLost) -> None:
        if isinstance(loss, Unlinked):
            self._may_host = False
            return
        self._failures += 1
        slots = usable_slots(self._blocks().frame.sparkSession)
        self._workers = loss.joined if isinstance(loss, Understaffed) else min(self._shards, slots)
        if self._workers and self._failures < _ATTEMPTS[self._transport]:
            return
        if self._transport == "jobs":
            raise FitError(f"Training failed {self._failures} times on Spark: {loss}")
        self._transport, self._failures = "jobs", 0
