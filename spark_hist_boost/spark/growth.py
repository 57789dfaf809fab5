"""How a `resident` fit gets more workers while it runs.

Under dynamic allocation, Spark adds executors while tasks are waiting for a slot. So a fit that
wants more workers than it has starts a job of placeholder tasks, which only sleep. Once executors
have arrived, for that or any other reason, the fit pauses between two iterations and starts again
on all slots, if the time that this saves is worth the new start.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from spark_hist_boost.progress import Progress
from spark_hist_boost.spark.background import BackgroundJob
from spark_hist_boost.spark.session import JobRunner

_POLL_SECONDS = 0.5
_SETTLING_SECONDS = 3.0  # Executors come in waves, so the fit waits for a pause between two.
_RESTART_COST = 2  # in start-ups, since the blocks are shuffled too, and the trees replayed


@dataclass
class Growth:
    """Watches the cluster for one transport's `workers`. `available` counts the possible ones."""

    runner: JobRunner
    workers: int
    wanted: int
    available: Callable[[], int]
    _opened: float = field(default_factory=time.monotonic)
    _first: tuple[float, int] | None = None  # the first report's time and iterations
    _polled: float = 0.0
    _seen: tuple[int, float] = (0, 0.0)  # the last count of possible workers, and since when
    _placeholders: BackgroundJob | None = None

    def pays(self, progress: Progress) -> bool:
        """Return whether to start again now. Call it after every iteration."""
        now = time.monotonic()
        self._first = self._first or (now, progress.done)
        started, done = self._first[0], progress.done - self._first[1]
        if self.workers >= self.wanted or not done or now < self._polled + _POLL_SECONDS:
            return False
        self._polled, left = now, (now - started) / done * (progress.total - progress.done)

        def is_worth(workers: int) -> bool:
            return left * (1 - self.workers / workers) > _RESTART_COST * (started - self._opened)

        if not is_worth(self.wanted):
            self.close()
            return False
        self.ask_for_executors()
        if (available := self.available()) != self._seen[0]:
            self._seen = available, now
        has_settled = available == self.wanted or now > self._seen[1] + _SETTLING_SECONDS
        return has_settled and is_worth(available)

    def ask_for_executors(self) -> None:
        """Start the placeholders, if Spark would add executors for them."""
        missing = self.wanted - self.workers
        may_ask = missing and self.runner.settings.allocates_dynamically and not self._placeholders
        if may_ask and self.runner.slots() <= self.workers:  # They must not take others' slots.
            partitions = self.runner.spark.range(0, missing, 1, missing)
            self._placeholders = BackgroundJob(self.runner, partitions, _hold_slot)

    def close(self) -> None:
        if self._placeholders is not None:
            self._placeholders.stop()
        self._placeholders = None


def _hold_slot(_batches: Iterator) -> Iterator:
    while True:  # Spark kills the worker when the job is cancelled.
        time.sleep(60)
