"""The `resident` transport: shards stay in long-running Spark tasks, and a round is one message
each way.

The tasks are ordinary ones, not barrier tasks. Each joins, loads its blocks, says that it is
ready, takes the snapshot, and answers requests until the driver closes the connection.
"""

import selectors
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial, reduce

from pyspark.sql import DataFrame

from spark_hist_boost.cluster.background import BackgroundJob
from spark_hist_boost.cluster.channel import Channel
from spark_hist_boost.cluster.dataset import CELL, Batches, chunks_in
from spark_hist_boost.cluster.failures import as_loss
from spark_hist_boost.cluster.gate import Gate, Invitation
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.cluster.tasks import shorten_collections, task_threads, this_task
from spark_hist_boost.rounds.message import Message, size_of
from spark_hist_boost.rounds.roles import Costs, Program, Snapshot, StateLost
from spark_hist_boost.rounds.worker import Worker, merge_answers

_POLL_SECONDS = 0.1
_GOODBYE_SECONDS = 3.0
# Until a task joins we hold no slot, so waiting in Spark's queue harms nobody. After that we do,
# and the rest must follow soon, or two fits could each hold half the cluster for ever.
_FIRST_JOIN_TIMEOUTS = 10.0
_NEXT_JOIN_TIMEOUTS = 0.25


class Understaffed(StateLost):
    def __init__(self, joined: int, wanted: int, reason: str) -> None:
        super().__init__(f"{joined} of {wanted} tasks joined ({reason})")
        self.joined = joined


class ResidentTransport:
    name = "resident"

    def __init__(self, blocks: DataFrame, workers: int, settings: ClusterSettings) -> None:
        """`blocks` has exactly `workers` partitions."""
        self._blocks, self._settings = blocks, settings
        self._job: BackgroundJob | None = None
        self._channels: list[Channel] = []
        self._healthy = False  # whether all tasks are waiting for a request
        self.costs = Costs(round_seconds=1e-3, workers=workers, answer_bytes=64 << 20)
        self.bytes_moved = 0

    def start(self, program: Program, snapshot: Snapshot) -> None:
        self._program = program
        try:
            gate = Gate(self._settings, self.costs.workers)
        except OSError as error:
            raise Understaffed(0, self.costs.workers, f"cannot listen: {error}") from None
        with closing(gate):
            serve = partial(_serve, gate.invitation, program)
            tasks = self._blocks.select(CELL).mapInArrow(serve, "unused int")
            self._job = BackgroundJob(self._blocks.sparkSession, tasks.collect)
            self._await_tasks(gate)
        with self._talking():
            for _ready in self._one_from_each():
                pass
            self._send(snapshot())

    def gather(self, request: Message) -> Message:
        with self._talking():
            self._send(request)
            return reduce(partial(merge_answers, self._program), self._one_from_each())

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        if self._job is not None:
            self._job.stop(_GOODBYE_SECONDS if self._healthy else 0)

    def _await_tasks(self, gate: Gate) -> None:
        timeout, wanted = self._settings.timeout, self.costs.workers
        deadline = time.monotonic() + timeout * _FIRST_JOIN_TIMEOUTS
        while len(self._channels) < wanted:
            try:
                self._check_job()
            except StateLost as loss:
                raise Understaffed(len(self._channels), wanted, str(loss)) from None
            if time.monotonic() > deadline:
                raise Understaffed(len(self._channels), wanted, "the rest found no free slot")
            for channel in gate.admit(_POLL_SECONDS):
                self._channels.append(channel)
                deadline = time.monotonic() + timeout * _NEXT_JOIN_TIMEOUTS

    def _check_job(self) -> None:
        """Cancelled tasks go on answering for a while, so the job is asked, not the tasks."""
        if self._job is not None and not self._job.running:
            raise as_loss(self._job.error) if self._job.error else StateLost("the tasks ended")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self._healthy = False
        try:
            yield
        except (OSError, ValueError, KeyError) as error:  # the last two from a misshapen answer
            self._check_job()
            raise StateLost(f"a worker was lost: {error}") from None
        self._healthy = True

    def _send(self, message: Message) -> None:
        for channel in self._channels:
            channel.send(message)
        self.bytes_moved += size_of(message) * len(self._channels)

    def _one_from_each(self) -> Iterator[Message]:
        heard = dict.fromkeys(self._channels, time.monotonic())  # of those still awaited
        with selectors.PollSelector() as selector:
            for channel in heard:
                selector.register(channel, selectors.EVENT_READ, channel)
            while heard:
                self._check_job()
                polled = time.monotonic()
                for key, _ in selector.select(_POLL_SECONDS):
                    heard[key.data] = time.monotonic()
                    if (message := key.data.read_frame()) is not None:
                        selector.unregister(key.data)
                        del heard[key.data]
                        self.bytes_moved += size_of(message)
                        yield message
                if polled - min(heard.values(), default=polled) > self._settings.timeout:
                    raise TimeoutError(f"it was silent for {self._settings.timeout:g} s")


def _serve(invitation: Invitation, program: Program, batches: Batches) -> Batches:
    """A task's whole life. It ends quietly when the driver hangs up or falls silent."""
    shorten_collections()
    with closing(invitation.accept(this_task().partitionId())) as driver:
        worker = Worker.in_memory(program, chunks_in(batches), task_threads())
        with suppress(ConnectionError, TimeoutError):
            driver.send({})
            worker.restore(driver.receive())
            while True:
                driver.send(worker.answer(driver.receive()))
    yield from ()
