"""`resident` on Spark without a port on the driver: under Spark Connect, or behind a firewall.

A short job starts a meeting point on an executor (`collective/rendezvous.py`). A second job has a
task for each worker. They meet there and learn the address of the first task, which runs a segment
of the driver loop in a thread, and returns it as its result. The tasks then end, so each segment
lays its shards out anew.
"""

import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from pyspark.sql import DataFrame

from spark_hist_boost.collective import rendezvous
from spark_hist_boost.collective.channel import NOTICE_SECONDS
from spark_hist_boost.collective.loop import Delegate, Segment
from spark_hist_boost.collective.resident import (
    DriverUnreachable,
    PeersUnreachable,
    ResidentTask,
    ResidentTransport,
)
from spark_hist_boost.collective.roles import ParallelStrategy, StateLost, TooFewTasks
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.tracker import NetworkSettings, Tracker, TrackerAddress
from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.progress import logger
from spark_hist_boost.spark.background import BackgroundJob
from spark_hist_boost.spark.dataset import CELL, Batches
from spark_hist_boost.spark.growth import Growth
from spark_hist_boost.spark.recovery import watchdog
from spark_hist_boost.spark.resident import WorkerInput
from spark_hist_boost.spark.tasks import this_task

# Of the tasks' results, the first kind that occurs tells best how the segment ended.
_PRECEDENCE = (InputError, FitError, PeersUnreachable, Segment, TooFewTasks, StateLost)
_HEAD_START_SECONDS = 5.0  # The workers get their slots before any more are asked for.


class SparkDelegate(Delegate):
    """Runs a segment in a job that has a task on each partition of the input."""

    def __init__(self, source: WorkerInput, growth: Growth) -> None:
        self._source, self._runner, self._growth = source, source.chunks.runner, growth
        self._jobs = ExitStack()
        self._jobs.callback(growth.close)
        self.most_state_bytes = self._runner.settings.max_result_bytes // 2

    def run(self, segment: Segment) -> Segment:
        settings, workers = self._runner.settings, self._source.chunks.partitions
        credentials, meeting = Credentials.new(encrypted=settings.encrypts_network), None
        if workers > 1:
            start = partial(_start_rendezvous, settings, workers, credentials)
            job = self._launch(self._runner.spark.range(0, 1, 1, 1), start)
            if not job.ends_within(settings.first_join_seconds):
                raise TooFewTasks(0, workers)
            (meeting,) = job.results()
            if isinstance(meeting, StateLost):
                raise meeting
        run_task = self._source.runner_of_task(segment.strategy)
        task = _SegmentTask(segment, run_task, settings, workers, credentials, meeting)
        expiry = time.monotonic() + rendezvous.lifetime(settings)
        job = self._launch(self._source.chunks.frame.select(CELL), task.run)
        if not job.ends_within(_HEAD_START_SECONDS):
            self._growth.ask_for_executors()
        if not job.ends_within(NOTICE_SECONDS - 1):
            logger.info("Waiting for the workers' next report")
        results = [*job.results(), StateLost("a worker was lost")]
        first = next(found for kind in _PRECEDENCE for found in results if isinstance(found, kind))
        if isinstance(first, Segment):
            return first
        if isinstance(first, PeersUnreachable) and time.monotonic() > expiry:
            raise StateLost("the tasks waited too long for their slots")
        raise first

    def close(self) -> None:
        self._jobs.close()

    def _launch(self, frame: DataFrame, task: Callable) -> BackgroundJob:
        job = BackgroundJob(self._runner, frame, task)
        self._jobs.callback(job.stop)
        self._runner.awaits(job.tag)
        return job


def _start_rendezvous(
    settings: NetworkSettings, workers: int, credentials: Credentials, batches: Batches
) -> Iterator[TrackerAddress | StateLost]:
    list(batches)  # Spark discards a worker that leaves input unread.
    try:
        yield rendezvous.start(settings.at(_own_address()), workers, credentials)
    except OSError as error:
        yield PeersUnreachable(str(error))


def _own_address() -> str:
    """Return the address from which this executor reaches Spark's driver. No packet is sent."""
    driver = (this_task().getLocalProperty("spark.driver.host") or socket.gethostname()).strip("[]")
    family, kind, _, _, address = socket.getaddrinfo(driver, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


@dataclass(frozen=True)
class _SegmentTask:
    """What every task runs. None raises for a loss, or the job would drop the segment."""

    segment: Segment
    run_task: Callable[[ResidentTask, Batches], None]
    settings: NetworkSettings
    workers: int
    credentials: Credentials
    meeting: TrackerAddress | None  # A lone worker needs none.

    def run(self, batches: Batches) -> Iterator[Segment | Exception]:
        leading: Future | None = None
        with watchdog(self.settings.timeout), ThreadPoolExecutor(1) as thread, ExitStack() as held:
            try:
                tracker, address = self._meet(held)
                if tracker is not None:
                    leading = thread.submit(self._lead, tracker)
                self.run_task(ResidentTask(address, self.settings, can_link=True), batches)
            except StateLost as loss:
                if not this_task().attemptNumber():  # A later attempt mostly finds the others gone.
                    yield PeersUnreachable(loss) if isinstance(loss, DriverUnreachable) else loss
            if leading is not None:
                yield leading.result()

    def _meet(self, held: ExitStack) -> tuple[Tracker | None, TrackerAddress]:
        """Return the tracker if this is the first task, and in any case its address."""

        def listen(host: str) -> Tracker:
            tracker = Tracker(self.settings.at(host), range(self.workers), self.credentials)
            return held.enter_context(closing(tracker))

        rank = this_task().partitionId()
        try:
            if self.meeting is None:
                return (lone := listen("127.0.0.1")), lone.address
            channel = held.enter_context(closing(self.meeting.connect(rank)))
            tracker = None if rank else listen(channel.local_host)
        except OSError as error:
            raise PeersUnreachable(f"{self.meeting or 'loopback'}: {error}") from None
        line = rendezvous.meet(channel, self.workers, str(tracker.address) if tracker else "")
        return tracker, self.meeting.moved_to(line)

    def _lead(self, tracker: Tracker) -> Segment | Exception:
        with closing(_Hosted(tracker, self.workers, self.settings)) as transport:
            try:
                self.segment.run(transport)
            except (FitError, InputError) as error:
                return error
        return self.segment


class _Hosted(ResidentTransport):
    """The transport of tasks that are running already."""

    def __init__(self, tracker: Tracker, workers: int, settings: NetworkSettings) -> None:
        super().__init__(workers, settings)
        self._tracker, self._deadline = tracker, time.monotonic() + settings.next_join_seconds

    def _launch(self, strategy: ParallelStrategy) -> Tracker:
        return self._tracker

    def _check_tasks(self) -> None:
        if not self._joined and time.monotonic() > self._deadline:
            raise StateLost("no task joined")
