"""A Spark Connect session. It has no broadcast, so values travel in closures.

A session with its own SparkContext: it has `broadcast`, `treeAggregate` and a scheduler.

What a fit needs of its Spark session. `classic.py` and `connect.py` each provide it.

Merges a pickle from each partition, by DataFrame operations and in the partitions' order.

`treeAggregate` would do the same, but Spark Connect lacks it. And Spark gives RDDs Python workers
of their own, which a session's first fit would have to start and import everything into.
"""

import math
import pickle
import threading
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.progress import latest, logger
from spark_hist_boost.spark.compat import VERSION, is_stopped, to_arrow
from spark_hist_boost.spark.failures import SPARK_ERRORS
from spark_hist_boost.spark.settings import ClusterSettings, task_slots
from spark_hist_boost.spark.tasks import Task, guarded, shorten_collections, this_task

Merge = Callable[[Any, Any], Any]

_CELL, _PLACE = "cell", "place"
_LEAST_FAN_IN = 8  # up to this many cells go straight to the driver


def pack(chunk: object) -> bytes:
    return pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)


def merge_present(merge: Merge, first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return merge(first, second)


def merge_cells(cells: DataFrame, merge: Merge, partitions: int, depth: int) -> Any:
    """`cells` has one column, and at most one row a partition. None if it has no row."""
    placed = cells.toDF(_CELL).withColumn(_PLACE, sql.spark_partition_id())
    fan_in = span = max(math.ceil(partitions ** (1 / depth)), _LEAST_FAN_IN)
    while span < partitions:
        groups = placed.repartition(math.ceil(partitions / span), sql.floor(sql.col(_PLACE) / span))
        merge_groups = partial(_merge_groups, merge, span)
        placed = groups.mapInArrow(merge_groups, f"{_CELL} binary, {_PLACE} int")
        span *= fan_in
    return _in_order(merge, to_arrow(placed))


def _merge_groups(merge: Merge, span: int, batches: Iterator) -> Iterator[pa.RecordBatch]:
    if held := list(batches):
        table = pa.Table.from_batches(held)
        groups = table[_PLACE].to_numpy() // span
        for group in np.unique(groups).tolist():
            merged = pack(_in_order(merge, table.filter(groups == group)))
            yield pa.record_batch({_CELL: [merged], _PLACE: pa.array([group * span], pa.int32())})


def _in_order(merge: Merge, table: pa.Table) -> Any:
    cells = (pickle.loads(cell.as_buffer()) for cell in table.sort_by(_PLACE)[_CELL])
    return reduce(partial(merge_present, merge), cells, None)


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


_DESCRIPTION = "spark.job.description"


class ClassicEngine(Engine):
    def __init__(self, spark: SparkSession, depth: int) -> None:
        super().__init__(spark, depth)
        self._context, self.settings = spark.sparkContext, ClusterSettings.of(spark)

    def slots(self) -> int:
        return task_slots(self.spark)

    def share(self, value: object) -> Shared:
        return self._context.broadcast(value)

    def partitions_of(self, frame: DataFrame) -> int:
        return frame.rdd.getNumPartitions()

    def tree_aggregate(self, cells: DataFrame, merge: Merge, partitions: int) -> Any:
        def fold(total: _InOrder, row: Any) -> _InOrder:
            shorten_collections()
            return total.joined(_InOrder(merge, {this_task().partitionId(): pickle.loads(row[0])}))

        zero = _InOrder(merge, {})
        return cells.rdd.treeAggregate(zero, fold, _InOrder.joined, self._depth).merged()

    @contextmanager
    def _labelled(self, tag: str, description: str) -> Iterator[None]:
        users = self._context.getLocalProperty(_DESCRIPTION)
        self._context.setJobDescription(f"{users} | {description}" if users else description)
        self._context.addJobTag(tag)
        try:
            yield
        finally:
            if not self.is_stopped:
                self._context.removeJobTag(tag)
                self._context.setLocalProperty(_DESCRIPTION, users)  # type: ignore[arg-type]

    def _cancel(self, tag: str) -> None:
        self._context.cancelJobsWithTag(tag)


@dataclass(frozen=True)
class _InOrder:
    """`treeAggregate` fixes which chunks meet in a task, but not their order, which float sums
    depend on. So they are only gathered, and merged in order when they leave the task.
    """

    merge: Merge
    by_partition: dict[int, Any]

    def joined(self, other: "_InOrder") -> "_InOrder":
        return _InOrder(self.merge, self.by_partition | other.by_partition)

    def merged(self) -> Any:
        chunks = (self.by_partition.pop(partition) for partition in sorted(self.by_partition))
        return reduce(partial(merge_present, self.merge), chunks, None)

    def __reduce__(self) -> tuple:
        if len(self.by_partition) > 1:
            first = min(self.by_partition)
            self.by_partition[first] = self.merged()
        return _InOrder, (self.merge, self.by_partition)


_PARTITIONS_A_SLOT = 4  # a guess, before the rows are read: a client cannot ask


class _InClosure(NamedTuple):
    value: Any

    def destroy(self) -> None:
        pass


class ConnectEngine(Engine):
    def __init__(self, spark: SparkSession, depth: int) -> None:
        if VERSION < (4, 0):
            raise InputError("Spark Connect needs PySpark 4. Upgrade, or use a classic session.")
        super().__init__(spark, depth)
        self.settings = ClusterSettings.of_connect(spark)

    def slots(self) -> int:
        return self._default_parallelism

    @cached_property
    def _default_parallelism(self) -> int:
        """The nearest thing to the slots that a client can learn."""
        return self.spark.range(100_000).select(sql.spark_partition_id()).distinct().count()

    def share(self, value: object) -> Shared:
        return _InClosure(value)

    def partitions_of(self, frame: DataFrame) -> int:
        return _PARTITIONS_A_SLOT * self.usable_slots()

    @contextmanager
    def _labelled(self, tag: str, description: str) -> Iterator[None]:
        """Connect describes its jobs itself, but the UI shows their tags."""
        tags = tag, description.replace(",", "")
        for each in tags:
            self.spark.addTag(each)
        try:
            yield
        finally:
            for each in tags:
                self.spark.removeTag(each)

    def _cancel(self, tag: str) -> None:
        self.spark.interruptTag(tag)
