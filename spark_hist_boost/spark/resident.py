"""The `resident` transport: shards stay in long-running Spark tasks, and a round is one message
each way.

The tasks are ordinary ones, not barrier tasks. Each joins, loads its blocks, says that it is
ready, takes the snapshot, and answers requests until the driver closes the connection. Where the
tasks work with each other, they first link up (`resident_task.py`), for which the driver passes a
line from each to all. It then gets only results: finished trees, or what the reducers report.

The executors' side of the `resident` transport. `resident.py` describes the conversation.

Tasks are on the same *host* if they can open each other's memory files, which Linux allows to the
processes of one user in one container. Names and addresses would not tell that.

A Spark job that runs beside the calling thread, and can be stopped without touching others.
"""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, Protocol

import numpy as np
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.collective.channel import POLL_SECONDS, Channel, one_from_each, send_to_each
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
    under_prefix,
    with_prefix,
)
from spark_hist_boost.collective.reducers import DriverReducers, Host, combine_hosted, hosted_shares
from spark_hist_boost.collective.roles import (
    FETCH,
    Block,
    Costs,
    ParallelStrategy,
    Snapshot,
    StateLost,
)
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.errors import FitError
from spark_hist_boost.spark.compat import inheriting_thread, is_stopped
from spark_hist_boost.spark.dataset import CELL, Batches, chunks_in
from spark_hist_boost.spark.failures import as_loss
from spark_hist_boost.spark.session import Engine, new_tag
from spark_hist_boost.spark.settings import ClusterSettings
from spark_hist_boost.spark.tasks import task_threads, this_task
from spark_hist_boost.spark.tracker import Allgather, Invitation, Mesh, Tracker

_CANCEL_SECONDS = 10.0


class BackgroundJob:
    """It inherits the caller's job group and pool, so cancelling that group cancels it too."""

    def __init__(self, spark: SparkSession, action: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self._spark, self._context = spark, spark.sparkContext
        self._tag = new_tag()
        self._thread = inheriting_thread(spark, lambda: self._run(action))
        self._thread.start()

    def _run(self, action: Callable[[], object]) -> None:
        try:
            self._context.addJobTag(self._tag)
            action()
        except Exception as error:
            self.error = error

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self, grace_seconds: float) -> None:
        """Let it end by itself, or else cancel it. A cancel sent before submission is lost."""
        self._thread.join(grace_seconds)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self.running and time.monotonic() < deadline and not is_stopped(self._spark):
            self._context.cancelJobsWithTag(self._tag)
            self._thread.join(0.1)


LINES = "lines"  # UTF-8: a task's line for all others, or all tasks' lines
CONSULT = "consult"  # the prefix of a message for a hosted reducer
UNLINKED = "unlinked"  # why a task could not listen or reach its peers, as UTF-8
REFUSED = "refused"  # why it cannot hold its shard, likewise


@dataclass(frozen=True)
class Duty:
    """What travels in the tasks' closure."""

    invitation: Invitation
    settings: ClusterSettings
    workers: int
    may_link: bool

    def serve(
        self, strategy: ParallelStrategy, rank: int, blocks: Iterable[Block], threads: int
    ) -> None:
        """A task's whole life. It ends quietly when the driver or a peer is gone."""
        with closing(self.invitation.accept(rank)) as driver:
            try:
                worker = Worker.in_memory(strategy, blocks, threads)
            except FitError as error:
                driver.send({REFUSED: as_text(error)})
                return
            mesh = Mesh(self.settings, self.invitation, rank, driver)
            with suppress(ConnectionError, TimeoutError, StateLost), mesh:
                hosting = self.may_link and hosted_shares(strategy, self.workers)
                try:
                    if hosting:
                        others = set(range(self.workers)) - {rank}
                        mesh.link(others, partial(_allgather, driver))
                    elif self.may_link and strategy.sharing(self.workers).linked:
                        worker.link(_communicators(driver, mesh, rank, threads))
                except OSError as error:  # the driver hangs up on reading this
                    driver.send({UNLINKED: as_text(error)})
                    return
                driver.send({})
                worker.restore(driver.receive())
                if hosting:
                    _host(driver, Host(strategy, worker, rank, self.workers, mesh.swap))
                else:
                    _answer_the_driver(driver, worker)


def _allgather(driver: Channel, line: str) -> list[str]:
    driver.send({LINES: as_text(f"{line}\n")})
    return from_text(driver.receive()[LINES]).splitlines()


def _communicators(driver: Channel, mesh: Mesh, rank: int, threads: int) -> list[Communicator]:
    """One for each of this task's threads."""
    allgather = partial(_allgather, driver)
    memory, files = _hosts_memory(rank, allgather, mesh)
    leaders = sorted(files.index(file) for file in set(files))
    host, hosts = leaders.index(files.index(files[rank])), len(leaders)
    mesh.link([leaders[own] for own in partners(host, hosts) if rank == leaders[host]], allgather)

    def swap(messages: dict[int, Message], senders: Iterable[int]) -> dict[int, Message]:
        outgoing = {leaders[receiver]: own for receiver, own in messages.items()}
        received = mesh.swap(outgoing, [leaders[sender] for sender in senders])
        return {leaders.index(sender): own for sender, own in received.items()}

    first, size = (own.count(files[rank]) * threads for own in (files[:rank], files))
    teams = (
        Team(first + thread, size, host, hosts, len(files) * threads, threads)
        for thread in range(threads)
    )
    return [Communicator(team, memory, Network(host, hosts, swap), driver.check) for team in teams]


def _hosts_memory(rank: int, allgather: Allgather, held: ExitStack) -> tuple[BinaryIO, list[str]]:
    """Each task offers a file, and takes the first that it can open. All hear who took whose."""
    name = f"hist-boost-{secrets.token_hex(16)}"
    memory, taken = held.enter_context(memory_file(name)), rank
    offers = allgather(f"{name} /proc/{os.getpid()}/fd/{memory.fileno()}")
    for other, (name, path) in enumerate(offer.split() for offer in offers[:rank]):
        with suppress(OSError):
            if name in os.readlink(path):  # on another machine, the path leads to something else
                memory = held.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
                taken = other
                break
    return memory, allgather(str(taken))


def _answer_the_driver(driver: Channel, worker: Worker) -> None:
    def serve(keys: Message) -> Message:
        driver.send(keys)
        return driver.receive()

    while True:
        driver.send(worker.answer(worker.fetch(driver.receive(), serve)))


def _host(driver: Channel, host: Host) -> None:
    while True:
        message = driver.receive()
        part = under_prefix(CONSULT, message)
        driver.send(host.consult(part) if part else host.take_part(message))


_GOODBYE_SECONDS = 3.0
# Until a task joins we hold no slot, so waiting in Spark's queue harms nobody. After that we do,
# and the rest must follow soon, or two fits could each hold half the cluster for ever.
_FIRST_JOIN_TIMEOUTS = 10.0
_NEXT_JOIN_TIMEOUTS = 0.25


class Understaffed(StateLost):
    def __init__(self, joined: int, wanted: int, reason: str) -> None:
        super().__init__(f"{joined} of {wanted} tasks joined ({reason})")
        self.joined = joined


class Unlinked(StateLost):
    """The tasks cannot reach each other."""


class Job(Protocol):
    error: Exception | None

    @property
    def running(self) -> bool: ...

    def stop(self, grace_seconds: float) -> None: ...


Launch = Callable[[Duty, ParallelStrategy], Job]


def launch_tasks(
    engine: Engine,
    chunks: DataFrame,
    to_blocks: Callable[[Any], Iterable],
    duty: Duty,
    strategy: ParallelStrategy,
) -> Job:
    """`chunks` has a partition for each worker."""

    def task(batches: Batches) -> Batches:
        blocks = (block for chunk in chunks_in(batches) for block in to_blocks(chunk))
        duty.serve(strategy, this_task().partitionId(), blocks, task_threads())
        yield from ()

    tasks = chunks.select(CELL).mapInArrow(engine.shipped(task), "unused int")
    with engine.describing():
        return BackgroundJob(engine.spark, tasks.collect)


class ResidentTransport:
    name = "resident"

    def __init__(
        self, launch: Launch, workers: int, settings: ClusterSettings, *, may_link: bool = True
    ) -> None:
        self._launch, self._settings = launch, settings
        self._job: Job | None = None
        self._joined: dict[int, Channel] = {}
        self._healthy = False  # whether all tasks are waiting for a request
        self.costs = Costs(
            round_seconds=2e-3, workers=workers, answer_bytes=64 << 20, can_link=may_link
        )
        self.bytes_moved = self.bytes_to_driver = 0

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        workers, self._strategy = self.costs.workers, strategy
        self._hosted = hosted_shares(strategy, workers) if self.costs.can_link else 0
        try:
            tracker = Tracker(self._settings, range(workers))
        except OSError as error:
            raise Understaffed(0, workers, f"cannot listen: {error}") from None
        with closing(tracker):
            duty = Duty(tracker.invitation, self._settings, workers, self.costs.can_link)
            self._job = self._launch(duty, strategy)
            self._await_tasks(tracker)
        self._channels = [self._joined[rank] for rank in range(workers)]
        with self._talking():
            while any(ready := self._readiness()):
                self._send_to_all({LINES: np.concatenate([each[LINES] for each in ready])})
            if not self._hosted:
                self._reducers = DriverReducers(strategy, workers)
            self._send_to_all(snapshot())

    def ask(self, request: Message) -> Message:
        with self._talking():
            self._send_to_all(request)
            if self._hosted:
                return combine_hosted(self._strategy, list(self._one_from_each()))
            if FETCH in request:
                for channel, keys in zip(self._channels, list(self._one_from_each()), strict=True):
                    self._send(channel, self._reducers.serve(keys))
            return self._reducers.reduce(request, self._one_from_each())

    def consult(self, message: Message) -> Message:
        if not self._hosted:
            return self._reducers.consult(message)
        with self._talking():
            parts = self._strategy.cut({}, message, self._hosted)
            for channel, part in zip(self._channels, parts, strict=False):
                self._send(channel, with_prefix(CONSULT, part))
            return self._strategy.combine(list(self._one_from_each(self._hosted)))

    def close(self) -> None:
        for channel in self._joined.values():
            channel.close()
        if self._job is not None:
            self._job.stop(_GOODBYE_SECONDS if self._healthy else 0)

    def _await_tasks(self, tracker: Tracker) -> None:
        timeout, wanted = self._settings.timeout, self.costs.workers
        deadline = time.monotonic() + timeout * _FIRST_JOIN_TIMEOUTS
        while len(self._joined) < wanted:
            try:
                self._check_job()
            except StateLost as loss:
                raise Understaffed(len(self._joined), wanted, str(loss)) from None
            if time.monotonic() > deadline:
                raise Understaffed(len(self._joined), wanted, "the rest found no free slot")
            for rank, channel in tracker.admit(POLL_SECONDS):
                self._joined[rank] = channel
                deadline = time.monotonic() + timeout * _NEXT_JOIN_TIMEOUTS

    def _readiness(self) -> list[Message]:
        messages = []
        for message in self._one_from_each():
            messages.append(message)
            if REFUSED in message:
                raise FitError(from_text(message[REFUSED]))
            if UNLINKED in message:
                raise Unlinked(
                    f"the tasks cannot reach each other ({from_text(message[UNLINKED])})"
                )
        return messages

    def _check_job(self) -> None:
        """Cancelled tasks go on answering for a while, so the job is asked, not the tasks."""
        if self._job is not None and not self._job.running:
            raise as_loss(self._job.error) if self._job.error else StateLost("the tasks ended")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self._healthy = False
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError) as error:  # or a misshapen answer
            self._check_job()
            cause = str(error) if isinstance(error, OSError) else repr(error)
            raise StateLost(f"a worker was lost: {cause}") from error
        self._healthy = True

    def _send(self, channel: Channel, message: Message) -> None:
        channel.send(message)
        self.bytes_moved += size_of(message)

    def _send_to_all(self, message: Message) -> None:
        send_to_each(self._channels, message)
        self.bytes_moved += size_of(message) * len(self._channels)

    def _one_from_each(self, count: int | None = None) -> Iterator[Message]:
        """From all tasks, or from the first `count`."""
        channels = self._channels[:count]
        for message in one_from_each(channels, self._settings.timeout, self._check_job):
            self.bytes_moved += size_of(message)
            self.bytes_to_driver += size_of(message)
            yield message
