"""The `resident` transport: shards stay in long-running Spark tasks, and rounds go over TCP.

The tasks are ordinary ones, not barrier tasks. `ResidentTransport` is the driver's side of this
conversation, and `ResidentTask` the tasks':

1. Each task joins the driver's tracker, and loads its blocks.
2. If the tasks work with each other, they connect. For that, the driver passes lines of text from
   each to all. It will then get only results: finished trees, or what the servers report.
3. Each task says that it is ready, with an empty message, and receives the snapshot.
4. A round is one message each way, until the driver closes the connection.
"""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from spark_hist_boost.collective.channel import (
    POLL_SECONDS,
    Channel,
    receive_from_each,
    send_to_each,
)
from spark_hist_boost.collective.communicator import (
    Communicator,
    Network,
    Team,
    memory_file,
    partners,
)
from spark_hist_boost.collective.message import (
    Message,
    as_text,
    from_text,
    size_of,
)
from spark_hist_boost.collective.roles import FETCH, Costs, ParallelStrategy, Snapshot, StateLost
from spark_hist_boost.collective.tracker import (
    Allgather,
    NetworkSettings,
    PeerConnections,
    Tracker,
    TrackerAddress,
)
from spark_hist_boost.collective.worker import DriverReducer, Worker, divide
from spark_hist_boost.errors import FitError
from spark_hist_boost.spark.compat import inheriting_thread, is_stopped
from spark_hist_boost.spark.dataset import CELL, Batches, Convert, SparkDataset, chunks_in
from spark_hist_boost.spark.failures import as_loss
from spark_hist_boost.spark.session import JobRunner
from spark_hist_boost.spark.tasks import task_threads, this_task

_LINES = "lines"  # UTF-8: a task's line for all others, or all tasks' lines
_UNREACHABLE = "unreachable"  # UTF-8: why a task could not listen or reach its peers
_REFUSED = "refused"  # UTF-8: why a task cannot hold its shard

# Until a task joins we hold no slot, so waiting in Spark's queue harms nobody. After that we do,
# and the rest must follow soon, or two fits could each hold half the cluster for ever.
_FIRST_JOIN_TIMEOUTS, _NEXT_JOIN_TIMEOUTS = 10.0, 0.25
_GOODBYE_SECONDS, _CANCEL_SECONDS = 3.0, 10.0


class TooFewTasks(StateLost):
    """Only some of the tasks joined the driver."""

    def __init__(self, joined: int, wanted: int, reason: str) -> None:
        super().__init__(f"{joined} of {wanted} tasks joined ({reason})")
        self.joined = joined


class PeersUnreachable(StateLost):
    """The tasks cannot reach each other."""


class ResidentTransport:
    """Starts a task on each partition of `chunks`, and carries their rounds."""

    name = "resident"

    def __init__(self, chunks: SparkDataset, to_blocks: Convert, *, can_link: bool = True) -> None:
        self._runner, self._chunks, self._to_blocks = chunks.runner, chunks.frame, to_blocks
        self._job: BackgroundJob | None = None
        self._joined: dict[int, Channel] = {}
        self._is_idle = False  # whether all tasks are waiting for a request
        self.costs = Costs(2e-3, chunks.partitions, answer_bytes=64 << 20, can_link=can_link)
        self.bytes_moved = self.bytes_to_driver = 0

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        workers, settings = self.costs.workers, self._runner.settings
        self._reducer = DriverReducer(strategy, self.costs)
        try:
            tracker = Tracker(settings, range(workers))
        except OSError as error:
            raise TooFewTasks(0, workers, f"cannot listen: {error}") from None
        with closing(tracker):
            self._job = self._launch(ResidentTask(tracker.address, settings, self.costs, strategy))
            self._await_tasks(tracker)
        self._channels = [self._joined[rank] for rank in range(workers)]
        with self._talking():
            self._relay_lines_until_ready()
            self._send(self._channels, snapshot())

    def ask(self, request: Message) -> Message:
        with self._talking():
            parts = divide(request, len(self._channels))
            for channel, part in zip(self._channels, parts, strict=True):
                self._send([channel], part)
            if FETCH in request:
                for channel, keys in zip(self._channels, list(self._receive()), strict=True):
                    self._send([channel], self._reducer.serve(keys))
            return self._reducer.reduce(request, self._receive())

    def consult(self, message: Message) -> Message:
        return self._reducer.consult(message)

    def close(self) -> None:
        for channel in self._joined.values():
            channel.close()
        if self._job is not None:
            self._job.stop(_GOODBYE_SECONDS if self._is_idle else 0)

    def _launch(self, task: "ResidentTask") -> "BackgroundJob":
        to_blocks = self._to_blocks  # The closure must not hold this transport.

        def run(batches: Batches) -> Batches:
            task.run(this_task().partitionId(), chunks_in(batches, to_blocks), task_threads())
            yield from ()

        tasks = self._chunks.select(CELL).mapInArrow(self._runner.ship(run), "unused int")
        return BackgroundJob(self._runner, tasks.collect)

    def _await_tasks(self, tracker: Tracker) -> None:
        timeout, wanted = self._runner.settings.timeout, self.costs.workers
        deadline = time.monotonic() + timeout * _FIRST_JOIN_TIMEOUTS
        while len(self._joined) < wanted:
            try:
                self._check_job()
            except StateLost as loss:
                raise TooFewTasks(len(self._joined), wanted, str(loss)) from None
            if time.monotonic() > deadline:
                raise TooFewTasks(len(self._joined), wanted, "the rest found no free slot")
            for rank, channel in tracker.admit(POLL_SECONDS):
                self._joined[rank] = channel
                deadline = time.monotonic() + timeout * _NEXT_JOIN_TIMEOUTS

    def _relay_lines_until_ready(self) -> None:
        while True:
            messages = []
            for message in self._receive():
                if _REFUSED in message:
                    raise FitError(from_text(message[_REFUSED]))
                if _UNREACHABLE in message:
                    reason = from_text(message[_UNREACHABLE])
                    raise PeersUnreachable(f"the tasks cannot reach each other ({reason})")
                messages.append(message)
            if not any(messages):
                return
            lines = np.concatenate([message[_LINES] for message in messages])
            self._send(self._channels, {_LINES: lines})

    def _check_job(self) -> None:
        """Raise if the job has ended. Its tasks cannot tell: cancelled ones go on for a while."""
        if self._job is not None and not self._job.running:
            raise as_loss(self._job.error) if self._job.error else StateLost("the tasks ended")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Turn a broken connection or a misshapen answer into StateLost."""
        self._is_idle = False
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError) as error:
            self._check_job()
            cause = str(error) if isinstance(error, OSError) else repr(error)
            raise StateLost(f"a worker was lost: {cause}") from error
        self._is_idle = True

    def _send(self, channels: list[Channel], message: Message) -> None:
        send_to_each(channels, message)
        self.bytes_moved += size_of(message) * len(channels)

    def _receive(self) -> Iterator[Message]:
        """Yield a message from each task."""
        timeout = self._runner.settings.timeout
        for message in receive_from_each(self._channels, timeout, self._check_job):
            self.bytes_moved += size_of(message)
            self.bytes_to_driver += size_of(message)
            yield message


@dataclass(frozen=True)
class ResidentTask:
    """What every task runs. It travels in their closure."""

    tracker: TrackerAddress
    settings: NetworkSettings
    costs: Costs
    strategy: ParallelStrategy

    def run(self, rank: int, blocks: Iterable, threads: int) -> None:
        """Join the driver and answer its requests. End quietly when it or a peer is gone."""
        with closing(self.tracker.connect(rank)) as driver:
            try:
                worker = Worker.in_memory(self.strategy, blocks, threads)
            except FitError as error:
                driver.send({_REFUSED: as_text(error)})
                return
            peers = PeerConnections(rank, driver, self.settings, self.tracker.token)
            with suppress(ConnectionError, TimeoutError, StateLost), peers:
                try:
                    if self.costs.can_link:
                        worker.link(_communicators(driver, peers, rank, threads))
                except OSError as error:  # The driver hangs up when it reads this.
                    driver.send({_UNREACHABLE: as_text(error)})
                    return
                driver.send({})
                worker.restore(driver.receive())
                _answer_driver(driver, worker)


class BackgroundJob:
    """A Spark job that runs beside the calling thread, and can be stopped without touching others.

    It inherits the caller's job group and pool, so cancelling that group cancels it too.
    """

    def __init__(self, runner: JobRunner, action: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self._runner = runner

        def run() -> None:
            try:
                action()
            except Exception as error:
                self.error = error

        with runner.labelled() as self._tag:  # The thread inherits the tag when it starts.
            self._thread = inheriting_thread(runner.spark, run)
            self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self, grace_seconds: float) -> None:
        """Let the job end, or else cancel it repeatedly: a cancel before its submission is lost."""
        self._thread.join(grace_seconds)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self.running and time.monotonic() < deadline and not is_stopped(self._runner.spark):
            self._runner.cancel(self._tag)
            self._thread.join(POLL_SECONDS)


def _answer_driver(driver: Channel, worker: Worker) -> None:
    def serve(keys: Message) -> Message:
        driver.send(keys)
        return driver.receive()

    while True:
        driver.send(worker.answer(worker.fetch(driver.receive(), serve)))


def _allgather(driver: Channel, line: str) -> list[str]:
    driver.send({_LINES: as_text(f"{line}\n")})
    return from_text(driver.receive()[_LINES]).splitlines()


def _communicators(
    driver: Channel, peers: PeerConnections, rank: int, threads: int
) -> list[Communicator]:
    """Connect the hosts' leaders, and return a communicator for each of this task's threads."""
    allgather = partial(_allgather, driver)
    memory, files = _share_memory(rank, allgather, peers)
    leaders = sorted(files.index(file) for file in set(files))  # the first rank of each host
    host, hosts = leaders.index(files.index(files[rank])), len(leaders)
    partner_hosts = partners(host, hosts) if rank == leaders[host] else []
    peers.connect([leaders[partner] for partner in partner_hosts], allgather)

    def send_receive(messages: dict[int, Message], senders: Iterable[int]) -> dict[int, Message]:
        by_rank = {leaders[receiver]: message for receiver, message in messages.items()}
        received = peers.send_receive(by_rank, [leaders[sender] for sender in senders])
        return {leaders.index(sender): message for sender, message in received.items()}

    first, size = files[:rank].count(files[rank]) * threads, files.count(files[rank]) * threads
    return [
        Communicator(
            Team(first + thread, size, host, hosts, len(files) * threads, threads),
            memory,
            Network(host, hosts, send_receive),
            driver.check,
        )
        for thread in range(threads)
    ]


def _share_memory(rank: int, allgather: Allgather, held: ExitStack) -> tuple[BinaryIO, list[str]]:
    """Return the memory file of this task's host, and for each task the rank whose file it uses.

    Each task offers a file, and takes the first that it can open. Linux allows that to the
    processes of one user in one container, which makes them a *host*. Addresses would not tell.
    """
    name = f"hist-boost-{secrets.token_hex(16)}"
    memory, taken = held.enter_context(memory_file(name)), rank
    offers = allgather(f"{name} /proc/{os.getpid()}/fd/{memory.fileno()}")
    for other, (name, path) in enumerate(offer.split() for offer in offers[:rank]):
        with suppress(OSError):
            if name in os.readlink(path):  # On another machine, the path leads to something else.
                memory = held.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
                taken = other
                break
    return memory, allgather(str(taken))
