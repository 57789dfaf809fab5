"""A thread that watches Spark during a fit, and says what the fit waits for.

A host that drops off the network closes no connection. Spark goes on sending tasks to its executor,
and asking it for blocks, until `spark.network.timeout` has passed. So in a classic session
the monitor asks each executor a trivial question every few seconds, and has Spark drop one that
stays silent for our own timeout. It makes the same two calls as Spark's `HeartbeatReceiver`, since
there is no public API.
"""

import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from spark_hist_boost.collective.channel import NOTICE_SECONDS, POLL_SECONDS
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.failures import SPARK_ERRORS
from spark_hist_boost.spark.settings import ClusterSettings

# Waits are counted in polls, so that a pause of the driver itself counts as one.
_POLL_SECONDS = 2.0
_NOTICE_POLLS = NOTICE_SECONDS // _POLL_SECONDS
# These mean that Spark has stopped, or that its vendor has changed the calls.
_CANNOT_ASK = (AttributeError, TypeError, *SPARK_ERRORS)


def running_tasks(spark: SparkSession, tag: str) -> int | None:
    """Return how many tasks of the jobs with this tag hold a slot, or None if no job is active."""
    tracker: Any = spark.sparkContext._jsc.sc().statusTracker()
    if not (jobs := set(tracker.getJobIdsForTag(tag)) & set(tracker.getActiveJobIds())):
        return None
    infos = (info.get() for info in map(tracker.getJobInfo, jobs) if info.isDefined())
    stages = (tracker.getStageInfo(stage) for info in infos for stage in info.stageIds())
    return sum(stage.get().numActiveTasks() for stage in stages if stage.isDefined())


@dataclass
class _Ping:
    reply: Any  # a Scala future
    polls: int = 0


class Monitor(ExitStack):
    """Runs from its creation until `close`. `awaited` is the tag of the fit's latest job."""

    def __init__(self) -> None:
        super().__init__()
        self.awaited = self._polled = ""
        self._idle_polls = 0
        stopped = threading.Event()
        thread = threading.Thread(target=self._run, args=[stopped], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(stopped.set)

    def _running_tasks(self) -> int | None:
        raise NotImplementedError

    def _poll_executors(self) -> None:
        """Only a classic session can."""

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(_POLL_SECONDS):
            for poll in (self._poll_queue, self._poll_executors):
                try:
                    poll()
                except _CANNOT_ASK:
                    logger.debug("The monitor could not ask Spark:", exc_info=True)

    def _poll_queue(self) -> None:
        # Every job begins without a running task, so a series of short ones is no long wait.
        if self._polled != self.awaited:
            self._polled, self._idle_polls = self.awaited, 0
        self._idle_polls = self._idle_polls + 1 if self._running_tasks() == 0 else 0
        if self._idle_polls == _NOTICE_POLLS:
            logger.warning("Waiting for Spark to give the fit a task slot: none is free")


class ConnectMonitor(Monitor):
    """Learns of tasks from the progress that the server sends with the session's queries."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._in_flight: int | None = None
        super().__init__()
        note: Any = self._note
        with suppress(*SPARK_ERRORS):
            spark.registerProgressHandler(note)
            self.callback(spark.removeProgressHandler, note)

    def _note(self, *, inflight_tasks: int, done: bool, **_: object) -> None:
        with suppress(*SPARK_ERRORS):  # It is called on the query's thread, which has its tags.
            if self.awaited in self._spark.getTags():
                self._in_flight = None if done else inflight_tasks

    def _running_tasks(self) -> int | None:
        return self._in_flight


class ClassicMonitor(Monitor):
    """Asks the JVM about the fit's tasks, and about the executors."""

    def __init__(self, spark: SparkSession, settings: ClusterSettings) -> None:
        context: Any = spark.sparkContext
        self._spark, self._jvm, self._context = spark, context._jvm, context._jsc.sc()
        self._timeout, self._is_local = max(settings.timeout, NOTICE_SECONDS), settings.is_local
        self._pings: dict[str, _Ping] = {}  # by executor
        self._lock = threading.Lock()
        super().__init__()

    def await_executors(self) -> None:
        """Wait until every executor has answered or has been dropped, as it must after a loss."""
        deadline = time.monotonic() + self._timeout + 3 * _POLL_SECONDS
        with suppress(*_CANNOT_ASK):
            for ping in self._ping_executors().values():
                while not ping.reply.isCompleted() and time.monotonic() < deadline:
                    if ping not in list(self._pings.values()):
                        break
                    time.sleep(POLL_SECONDS)

    def _running_tasks(self) -> int | None:
        return running_tasks(self._spark, self.awaited)

    def _poll_executors(self) -> None:
        for executor, ping in self._ping_executors().items():
            ping.polls += 1
            if (ping.polls - 1) * _POLL_SECONDS >= self._timeout:
                logger.warning("Dropping executor %s: silent for %g s", executor, self._timeout)
                self._drop(executor)
                self._ping_executors()
            elif ping.polls == _NOTICE_POLLS:
                words = "Waiting for executor %s, which is silent. It counts as lost after %g s"
                logger.warning(words, executor, self._timeout)

    def _ping_executors(self) -> dict[str, _Ping]:
        """Ping each executor that has answered its last ping, and return all executors' pings."""
        if self._is_local:
            return {}
        with self._lock:
            pings = {}
            for executor in filter(None, self._context.getExecutorIds().mkString(",").split(",")):
                last = self._pings.get(executor)
                if last and not last.reply.isCompleted():
                    pings[executor] = last
                elif (endpoint := self._endpoint(executor)).isDefined():
                    pings[executor] = _Ping(self._ask(endpoint.get()))
            self._pings = pings
            return pings

    def _endpoint(self, executor: str) -> Any:
        # Py4J cannot list the methods of `SparkEnv`: one names a class that PySpark does not ship.
        fields = self._jvm.org.apache.commons.lang3.reflect.FieldUtils
        blocks = fields.readField(self._context.env(), "blockManager", True)
        return blocks.master().getExecutorEndpointRef(executor)

    def _ask(self, endpoint: Any) -> Any:
        """Ask for the status of a block that does not exist."""
        spark, scala = self._jvm.org.apache.spark, self._jvm.scala
        kind = getattr(spark.storage, "BlockManagerMessages$GetBlockStatus")
        question = kind(spark.storage.RDDBlockId(-1, 0), True)
        patience = scala.concurrent.duration.FiniteDuration.apply(int(2 * self._timeout), "s")
        timeout = spark.rpc.RpcTimeout(patience, "spark.histBoost.timeout")
        return endpoint.ask(question, timeout, scala.reflect.ClassTag.Any())

    def _drop(self, executor: str) -> None:
        self._context.killAndReplaceExecutor(executor)
        reason = self._jvm.org.apache.spark.scheduler.ExecutorProcessLost(
            "It was silent for spark.histBoost.timeout.", self._jvm.scala.Option.empty(), False
        )
        self._context.schedulerBackend().removeExecutor(executor, reason)
