"""How a fit runs its Spark jobs, in a classic session or over Spark Connect.

A `JobRunner` labels jobs, retries them, broadcasts values, and merges one pickle from each
partition. Spark Connect has no broadcast and no RDDs, so there values travel in closures.

Only the rounds of `jobs` merge by `treeAggregate` (`rounds.py`). All else merges by DataFrame
operations, because Spark gives RDDs Python workers of their own, which a session's first fit would
have to start and import everything into. Both ways keep the partitions' order, so that float sums
repeat.
"""

import math
import pickle
import threading
import time
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from spark_hist_boost.errors import InputError
from spark_hist_boost.progress import latest, logger
from spark_hist_boost.spark.compat import (
    VERSION,
    inheriting_thread,
    is_connect,
    is_stopped,
    to_arrow,
)
from spark_hist_boost.spark.failures import SPARK_ERRORS, cause_of
from spark_hist_boost.spark.monitor import ClassicMonitor, ConnectMonitor, Monitor
from spark_hist_boost.spark.recovery import DeadlineMissed, Retries, deadline
from spark_hist_boost.spark.refusals import read_conf, try_persist
from spark_hist_boost.spark.settings import ClusterSettings, task_slots
from spark_hist_boost.spark.tasks import Task, guarded

Merge = Callable[[Any, Any], Any]
Result = TypeVar("Result")

_CELL, _PARTITION = "cell", "partition"
_LEAST_FAN_IN = 8  # Up to this many cells go straight to the driver.
_DESCRIPTION = "spark.job.description"
_PARTITIONS_PER_SLOT = 4  # a guess, since a Connect client cannot ask before the rows are read
# A Python task costs tens of milliseconds, several times what one of Spark's own does. This many
# to a slot lose a second or two, and stay balanced even if 2% of the partitions have all the rows.
_TASKS_PER_SLOT = 50
_AWAITED_EXECUTORS = 32  # the most that are counted on before they have started
_CANCEL_SECONDS, _RECANCEL_SECONDS = 10.0, 0.1


class JobRunner(ExitStack):
    """Runs one fit's jobs. Closing it releases all that was registered with `on_exit`."""

    _monitor: Monitor

    def __init__(self, spark: SparkSession, settings: ClusterSettings, merge_depth: int) -> None:
        super().__init__()
        self.spark, self.settings = spark, settings
        self.has_cache = True  # until the session refuses `persist`
        self.merge_depth, self._longest_job = merge_depth, 0.0

    def run(
        self,
        action: Callable[[], Result],
        recover: Callable[[Exception], bool] = lambda _: False,
        *,
        has_deadline: bool = True,
    ) -> Result:
        """Call `action`, and again after a missed deadline or an error that `recover` accepts."""
        retries = Retries("A Spark job")
        while True:
            seconds = retries.next_deadline(self.settings.timeout, self._longest_job)
            try:
                return self.run_once(action, seconds if has_deadline else None)
            except (DeadlineMissed, *SPARK_ERRORS) as error:
                missed = isinstance(error, DeadlineMissed)
                if not (missed or recover(error)):
                    raise
                retries.record(cause_of(error), missed_deadline=missed)
                logger.warning("Starting a job again: %s", cause_of(error))

    def run_once(self, action: Callable[[], Result], seconds: float | None) -> Result:
        """Call `action`, and raise DeadlineMissed if its jobs take longer than `seconds`."""
        started = time.monotonic()
        with self.labelled() as tag, deadline(seconds, partial(self.cancel, tag)):
            self.awaits(tag)
            result = self._call(action, tag)
        self._longest_job = max(self._longest_job, time.monotonic() - started)
        return result

    def on_exit(self, release: Callable[[], object]) -> None:
        self.callback(lambda: is_stopped(self.spark) or release())

    def persist(self, frame: DataFrame, copies: int = 1) -> None:
        """Have Spark cache a DataFrame until this runner is closed, if the session has a cache."""
        self.has_cache = self.has_cache and try_persist(frame, copies)
        if self.has_cache:
            self.on_exit(frame.unpersist)

    def ship(self, task: Task, until: ExitStack | None = None) -> Task:
        """Prepare a task. A large one is broadcast here, or Spark would do so and keep it.

        The broadcast is destroyed when `until`, or else this runner, is closed.
        """

        def broadcast(packed: bytes) -> Any:
            shared = self.broadcast(packed)
            (until or self).callback(lambda: is_stopped(self.spark) or shared.destroy())
            return shared

        return guarded(task, broadcast)

    def in_few_partitions(self, frame: DataFrame) -> DataFrame:
        """Join the user's partitions if there are too many to start a Python task for each.

        This may run the jobs that `frame` depends on.
        """
        return frame.coalesce(self._most_tasks())

    def merge_cells(self, cells: DataFrame, merge: Merge, partitions: int) -> Any:
        """Merge the pickles in a DataFrame's only column, of which a partition has at most one.

        Return None if there is none. `partitions` is 0 if it is not known.
        """
        partitions = partitions or self._count_partitions(cells)
        cells = cells.toDF(_CELL).withColumn(_PARTITION, sql.spark_partition_id())
        fan_in = span = max(math.ceil(partitions ** (1 / self.merge_depth)), _LEAST_FAN_IN)
        while span < partitions:  # Each shuffle merges runs of `span` neighbouring partitions.
            group = sql.floor(sql.col(_PARTITION) / span)
            cells = cells.repartition(math.ceil(partitions / span), group).mapInArrow(
                partial(_merge_groups, merge, span), f"{_CELL} binary, {_PARTITION} int"
            )
            span *= fan_in
        return _merge_in_order(merge, _in_order(to_arrow(cells)))

    def usable_slots(self) -> int:
        """Return the slots, or 1 if there is none: under dynamic allocation, a task brings one."""
        return max(self.slots(), 1)

    def awaits(self, tag: str) -> None:
        """Note that the fit now waits for the jobs with this tag."""
        self._monitor.awaited = tag

    def await_executors(self) -> None:
        """Wait until Spark knows which executors there are, so that `slots` is up to date."""

    def _most_tasks(self) -> int:
        """Allow for executors that are yet to come, since only waiting tasks would bring them."""
        conf = partial(read_conf, self.spark)
        executors = int(conf("spark.executor.instances", "0"))
        if conf("spark.dynamicAllocation.enabled", "false").lower() == "true":
            executors = int(conf("spark.dynamicAllocation.maxExecutors", str(_AWAITED_EXECUTORS)))
        awaited = min(executors, _AWAITED_EXECUTORS) * int(conf("spark.executor.cores", "1"))
        slots = self.slots() or _AWAITED_EXECUTORS
        return _TASKS_PER_SLOT * (slots if self.settings.is_local else max(slots, awaited))

    def _call(self, action: Callable[[], Result], tag: str) -> Result:
        """Call an action whose jobs carry this tag."""
        return action()

    @abstractmethod
    def slots(self) -> int:
        """Return how many tasks can run at once, which is 0 while there is no executor."""

    @abstractmethod
    def broadcast(self, value: object) -> Any:
        """Return a Spark broadcast, or a stand-in that has its `value` and `destroy`."""

    @abstractmethod
    def labelled(self) -> AbstractContextManager[str]:
        """Describe this thread's jobs in Spark's UI, and yield a new tag that they carry."""

    @abstractmethod
    def cancel(self, tag: str) -> None:
        """Cancel the running jobs that have this tag."""

    @abstractmethod
    def _count_partitions(self, frame: DataFrame) -> int:
        """Count or guess. This may run the jobs that `frame` depends on."""


class ClassicRunner(JobRunner):
    """The runner for a session that has its own SparkContext."""

    _monitor: ClassicMonitor

    def __init__(self, spark: SparkSession, merge_depth: int) -> None:
        super().__init__(spark, ClusterSettings.of(spark), merge_depth)
        self._context = spark.sparkContext
        self._monitor = self.enter_context(ClassicMonitor(spark, self.settings))

    def await_executors(self) -> None:
        self._monitor.await_executors()

    def in_few_partitions(self, frame: DataFrame) -> DataFrame:
        # `coalesce` loses the partitions' locality unless it joins several, so they are counted
        # first. That runs the plan's shuffles, and going on from its RDD reuses them. The alias
        # makes a new plan, since one that has failed would repeat its error.
        rows, session = frame.alias("rows")._jdf.queryExecution().toRdd(), self.spark._jsparkSession
        planned = session.internalCreateDataFrame(rows, frame._jdf.schema(), False)
        frame, most = DataFrame(planned, self.spark), self._most_tasks()
        return frame.coalesce(most) if rows.getNumPartitions() >= 2 * most else frame

    def slots(self) -> int:
        return task_slots(self.spark)

    def broadcast(self, value: object) -> Any:
        return self._context.broadcast(value)

    @contextmanager
    def labelled(self) -> Iterator[str]:
        tag, earlier = _new_tag(), self._context.getLocalProperty(_DESCRIPTION)
        self._context.setJobDescription(" | ".join(filter(None, [earlier, _description()])))
        self._context.addJobTag(tag)
        try:
            yield tag
        finally:
            if not is_stopped(self.spark):
                self._context.removeJobTag(tag)
                self._context.setLocalProperty(_DESCRIPTION, earlier)  # type: ignore[arg-type]

    def cancel(self, tag: str) -> None:
        if not is_stopped(self.spark):
            self._context.cancelJobsWithTag(tag)

    def _count_partitions(self, frame: DataFrame) -> int:
        return frame.rdd.getNumPartitions()

    def _call(self, action: Callable[[], Result], tag: str) -> Result:
        """Keep signals out of the action, and cancel its jobs if one ends the wait for it.

        Interrupted within the action, PySpark either waits for the whole job, or leaves the JVM to
        go on planning and then start it.
        """
        if threading.current_thread() is not threading.main_thread():
            return action()
        outcome: Future[Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        try:
            inheriting_thread(self.spark, partial(copy_context().run, run)).start()
            return outcome.result()
        finally:
            limit = time.monotonic() + _CANCEL_SECONDS
            while not outcome.done() and time.monotonic() < limit:
                self.cancel(tag)  # It is repeated, since it is lost on a job not yet submitted.
                wait([outcome], _RECANCEL_SECONDS)


class ConnectRunner(JobRunner):
    """The runner for a Spark Connect client."""

    def __init__(self, spark: SparkSession, merge_depth: int) -> None:
        if VERSION < (4, 0):
            raise InputError("Spark Connect needs PySpark 4. Upgrade, or use a classic session.")
        super().__init__(spark, ClusterSettings.of_connect(spark), merge_depth)
        self._monitor = self.enter_context(ConnectMonitor(spark))

    def slots(self) -> int:
        # The default parallelism counts cores, and is the nearest thing that a client can learn.
        return self._default_parallelism // int(read_conf(self.spark, "spark.task.cpus", "1"))

    def await_executors(self) -> None:
        vars(self).pop("_default_parallelism", None)

    def broadcast(self, value: object) -> Any:
        return SimpleNamespace(value=value, destroy=lambda: None)

    @contextmanager
    def labelled(self) -> Iterator[str]:
        # Connect describes its jobs itself, but the UI also shows their tags.
        tags = _new_tag(), _description().replace(",", "")
        with ExitStack() as added:
            with suppress(*SPARK_ERRORS):  # Where tags are refused, a job cannot be cancelled.
                for tag in tags:
                    self.spark.addTag(tag)
                    added.callback(self.spark.removeTag, tag)
            yield tags[0]

    def cancel(self, tag: str) -> None:
        if not is_stopped(self.spark):
            with suppress(*SPARK_ERRORS):
                self.spark.interruptTag(tag)

    @cached_property
    def _default_parallelism(self) -> int:
        return self.spark.range(100_000).select(sql.spark_partition_id()).distinct().count()

    def _count_partitions(self, frame: DataFrame) -> int:
        return _PARTITIONS_PER_SLOT * self.usable_slots()


def runner_for(spark: SparkSession, merge_depth: int = 2) -> JobRunner:
    return (ConnectRunner if is_connect(spark) else ClassicRunner)(spark, merge_depth)


def pack(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def pack_tightly(value: object) -> bytes:
    """Return a pickle that is compressed if that saves a third. It loads like any other.

    Histograms and the summaries of wide data are repetitive, and Spark copies each about ten times.
    """
    packed = pack(value)
    compressed = _Compressed(pa.compress(packed, "lz4", asbytes=True), len(packed))
    return pack(compressed) if 3 * len(compressed.content) <= 2 * len(packed) else packed


@dataclass(frozen=True)
class _Compressed:
    content: bytes
    size: int

    def __reduce__(self) -> tuple:
        return _decompressed, (self.content, self.size)


def _decompressed(content: bytes, size: int) -> Any:
    return pickle.loads(pa.decompress(content, size, "lz4"))


def merge_present(merge: Merge, first: Any, second: Any) -> Any:
    """Merge two values, either of which may be None."""
    if first is None or second is None:
        return second if first is None else first
    return merge(first, second)


def _merge_groups(merge: Merge, span: int, batches: Iterator) -> Iterator[pa.RecordBatch]:
    if received := list(batches):
        table = pa.Table.from_batches(received)
        groups = table[_PARTITION].to_numpy() // span
        for group in np.unique(groups).tolist():
            merged = pack_tightly(_merge_in_order(merge, _in_order(table.filter(groups == group))))
            yield pa.record_batch({_CELL: [merged], _PARTITION: pa.array([group * span], "int32")})


def _in_order(table: pa.Table) -> deque[pa.ChunkedArray]:
    """Return a view of each cell, by partition."""
    return deque(table[_CELL].slice(row, 1) for row in np.argsort(table[_PARTITION].to_numpy()))


def _merge_in_order(merge: Merge, cells: deque[pa.ChunkedArray]) -> Any:
    """Consume the cells, so that each one's memory is free once it has been unpickled."""
    values = (pickle.loads(cells.popleft()[0].as_buffer()) for _ in range(len(cells)))
    return reduce(partial(merge_present, merge), values, None)


def _new_tag() -> str:
    return f"spark-hist-boost-{uuid.uuid4().hex}"


def _description() -> str:
    progress = latest.get(None)
    if progress is None or not progress.total:
        return f"spark-hist-boost: {progress.phase if progress else 'fitting'}"
    iteration = min(progress.done + 1, progress.total)
    return f"spark-hist-boost: {progress.phase}, iteration {iteration} of {progress.total}"
