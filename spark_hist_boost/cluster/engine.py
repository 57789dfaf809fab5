"""What a fit needs of its Spark session. `classic.py` and `connect.py` each provide it."""

import threading
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.cluster.failures import SPARK_ERRORS
from spark_hist_boost.cluster.merging import Merge, merge_cells
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.cluster.tasks import Task, guarded
from spark_hist_boost.cluster.versions import is_stopped
from spark_hist_boost.errors import FitError
from spark_hist_boost.progress import latest, logger

_SLOWDOWN = 10  # a job that takes this many times as long as any before it is taken to be stuck
_DOUBLINGS = 8
_RECANCEL_SECONDS = 0.5

Result = TypeVar("Result")


class Shared(Protocol):
    """A value on its way to tasks, as a broadcast is."""

    @property
    def value(self) -> Any: ...

    def destroy(self) -> None: ...


class Overdue(Exception):
    """We cancelled a job that ran out of time."""


class Engine(ExitStack):
    """Leaving the `with` block releases all that was registered with `on_exit`."""

    settings: ClusterSettings

    def __init__(self, spark: SparkSession, depth: int) -> None:
        """`depth` is that of merging."""
        super().__init__()
        self.spark, self._depth, self._longest_job = spark, depth, 0.0

    @property
    def is_stopped(self) -> bool:
        return is_stopped(self.spark)

    @abstractmethod
    def slots(self) -> int:
        """How many tasks can run at once; 0 where there is no executor just now."""

    @abstractmethod
    def share(self, value: object) -> Shared: ...

    @abstractmethod
    def partitions_of(self, frame: DataFrame) -> int:
        """It may be a guess, and it may run the jobs that `frame` depends on."""

    def merge(self, cells: DataFrame, merge: Merge, partitions: int) -> Any:
        """As `merge_cells`. `partitions` is 0 where it is not known."""
        return merge_cells(cells, merge, partitions or self.partitions_of(cells), self._depth)

    def tree_aggregate(self, cells: DataFrame, merge: Merge, partitions: int) -> Any:
        """The same, by `treeAggregate` where there is one."""
        return self.merge(cells, merge, partitions)

    @abstractmethod
    def _labelled(self, tag: str, description: str) -> AbstractContextManager[None]:
        """For the jobs that this thread starts."""

    @abstractmethod
    def _cancel(self, tag: str) -> None: ...

    def usable_slots(self) -> int:
        """At least one: under dynamic allocation, asking for a task is what brings an executor."""
        return max(self.slots(), 1)

    def on_exit(self, release: Callable[[], object]) -> None:
        self.callback(lambda: self.is_stopped or release())

    def shipped(self, task: Task) -> Task:
        """Spark would broadcast a large closure by itself, and keep it."""

        def share(packed: bytes) -> Shared:
            self.on_exit((shared := self.share(packed)).destroy)
            return shared

        return guarded(task, share)

    def describing(self) -> AbstractContextManager[None]:
        """Name this thread's jobs in Spark's UI."""
        return self._labelled(new_tag(), _description())

    def patiently(self, run: Callable[[], Result]) -> Result:
        """Run jobs that may be repeated. Cancelling a stuck one kills its frozen worker."""
        seconds = max(self.settings.timeout, _SLOWDOWN * self._longest_job)
        for _ in range(_DOUBLINGS):
            try:
                return self.within(seconds, run)
            except Overdue:
                logger.warning("Starting a job again: it had not ended after %.0f s", seconds)
                seconds *= 2
        raise FitError(f"A Spark job did not end in {seconds / 2:.0f} s, after {_DOUBLINGS} tries.")

    def within(self, seconds: float | None, run: Callable[[], Result]) -> Result:
        """Raises Overdue after `seconds`."""
        tag, started = new_tag(), time.monotonic()
        with self._labelled(tag, _description()), self._deadline(tag, seconds):
            result = run()
        self._longest_job = max(self._longest_job, time.monotonic() - started)
        return result

    @contextmanager
    def _deadline(self, tag: str, seconds: float | None) -> Iterator[None]:
        ended, overdue = threading.Event(), threading.Event()

        def watch() -> None:
            # A cancel is lost if it comes before the job is submitted, so it is repeated.
            while not (ended.wait(_RECANCEL_SECONDS if overdue.is_set() else seconds)):
                overdue.set()
                if not self.is_stopped:
                    self._cancel(tag)

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        except SPARK_ERRORS:
            if overdue.is_set():
                raise Overdue from None
            raise
        except KeyboardInterrupt:
            self._cancel(tag)
            raise
        finally:
            ended.set()
            watcher.join()


def new_tag() -> str:
    return f"spark-hist-boost-{uuid.uuid4().hex}"


def _description() -> str:
    progress = latest.get(None)
    if progress is None or not progress.total:
        return f"spark-hist-boost: {progress.phase if progress else 'fitting'}"
    iteration = min(progress.done + 1, progress.total)
    return f"spark-hist-boost: {progress.phase}, iteration {iteration} of {progress.total}"
