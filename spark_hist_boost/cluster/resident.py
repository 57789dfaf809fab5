"""The `resident` transport: shards stay in long-running Spark tasks, and a round is one message
each way.

The tasks are ordinary ones, not barrier tasks. Each joins, loads its blocks, says that it is
ready, takes the snapshot, and answers requests until the driver closes the connection. Where the
tasks work with each other, they first link up (`resident_task.py`), for which the driver passes a
line from each to all. It then gets only results: finished trees, or what the owners report.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Protocol

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.background import BackgroundJob
from spark_hist_boost.cluster.channel import POLL_SECONDS, Channel, one_from_each, send_to_each
from spark_hist_boost.cluster.dataset import CELL, Batches, chunks_in
from spark_hist_boost.cluster.engine import Engine
from spark_hist_boost.cluster.failures import as_loss
from spark_hist_boost.cluster.gate import Gate
from spark_hist_boost.cluster.resident_task import CONSULT, LINES, REFUSED, UNLINKED, Duty
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.cluster.tasks import task_threads, this_task
from spark_hist_boost.collective.message import Message, from_text, size_of, with_prefix
from spark_hist_boost.collective.owners import DriverOwners, combine_hosted, hosted_shares
from spark_hist_boost.collective.roles import FETCH, Costs, Program, Snapshot, StateLost
from spark_hist_boost.errors import FitError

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


Launch = Callable[[Duty, Program], Job]


def launch_tasks(
    engine: Engine,
    chunks: DataFrame,
    to_blocks: Callable[[Any], Iterable],
    duty: Duty,
    program: Program,
) -> Job:
    """`chunks` has a partition for each worker."""

    def task(batches: Batches) -> Batches:
        blocks = (block for chunk in chunks_in(batches) for block in to_blocks(chunk))
        duty.serve(program, this_task().partitionId(), blocks, task_threads())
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

    def start(self, program: Program, snapshot: Snapshot) -> None:
        workers, self._program = self.costs.workers, program
        self._hosted = hosted_shares(program, workers) if self.costs.can_link else 0
        try:
            gate = Gate(self._settings, range(workers))
        except OSError as error:
            raise Understaffed(0, workers, f"cannot listen: {error}") from None
        with closing(gate):
            duty = Duty(gate.invitation, self._settings, workers, self.costs.can_link)
            self._job = self._launch(duty, program)
            self._await_tasks(gate)
        self._channels = [self._joined[rank] for rank in range(workers)]
        with self._talking():
            while any(ready := self._readiness()):
                self._send_to_all({LINES: np.concatenate([each[LINES] for each in ready])})
            if not self._hosted:
                self._owners = DriverOwners(program, workers)
            self._send_to_all(snapshot())

    def ask(self, request: Message) -> Message:
        with self._talking():
            self._send_to_all(request)
            if self._hosted:
                return combine_hosted(self._program, list(self._one_from_each()))
            if FETCH in request:
                for channel, keys in zip(self._channels, list(self._one_from_each()), strict=True):
                    self._send(channel, self._owners.serve(keys))
            return self._owners.settle(request, self._one_from_each())

    def consult(self, message: Message) -> Message:
        if not self._hosted:
            return self._owners.consult(message)
        with self._talking():
            parts = self._program.cut({}, message, self._hosted)
            for channel, part in zip(self._channels, parts, strict=False):
                self._send(channel, with_prefix(CONSULT, part))
            return self._program.combine(list(self._one_from_each(self._hosted)))

    def close(self) -> None:
        for channel in self._joined.values():
            channel.close()
        if self._job is not None:
            self._job.stop(_GOODBYE_SECONDS if self._healthy else 0)

    def _await_tasks(self, gate: Gate) -> None:
        timeout, wanted = self._settings.timeout, self.costs.workers
        deadline = time.monotonic() + timeout * _FIRST_JOIN_TIMEOUTS
        while len(self._joined) < wanted:
            try:
                self._check_job()
            except StateLost as loss:
                raise Understaffed(len(self._joined), wanted, str(loss)) from None
            if time.monotonic() > deadline:
                raise Understaffed(len(self._joined), wanted, "the rest found no free slot")
            for rank, channel in gate.admit(POLL_SECONDS):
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
