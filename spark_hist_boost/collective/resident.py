"""The `resident` transport: shards stay in long-running tasks, and rounds go over TCP.

`ResidentTransport` is the driver's side of this conversation, and `ResidentTask` the tasks':

1. Each task joins the driver's tracker, and loads its blocks.
2. If the tasks are to be linked, they connect. For that, the driver passes lines of text from
   each to all. It will then get only results, such as finished trees.
3. Each task says that it is ready, with an empty message, and receives the snapshot.
4. A round is one message each way, until the driver closes the connection.

`spark/resident.py` starts the tasks. In `spark/delegate.py`, one of them also plays the driver.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from spark_hist_boost.collective.channel import Channel, receive_from_each, send_to_each
from spark_hist_boost.collective.communicator import (
    Communicator,
    Network,
    Team,
    memory_file,
    partners,
)
from spark_hist_boost.collective.message import Message, as_text, from_text, size_of
from spark_hist_boost.collective.roles import (
    FETCH,
    Costs,
    ParallelStrategy,
    Snapshot,
    StateLost,
    TooFewTasks,
    Transport,
)
from spark_hist_boost.collective.tracker import (
    Allgather,
    NetworkSettings,
    PeerConnections,
    Tracker,
    TrackerAddress,
)
from spark_hist_boost.collective.worker import DriverReducer, Worker, divide
from spark_hist_boost.errors import FitError

_LINES = "lines"  # UTF-8: a task's line for all others, or all tasks' lines
_UNREACHABLE = "unreachable"  # UTF-8: why a task could not listen or reach its peers
_REFUSED = "refused"  # UTF-8: why a task cannot hold its shard


class DriverUnreachable(StateLost):
    """A task cannot call the driver."""


class PeersUnreachable(StateLost):
    """The tasks cannot reach each other."""

    def __str__(self) -> str:
        return f"the tasks cannot reach each other ({self.args[0]})"


class ResidentTransport(Transport):
    """Carries the rounds of tasks that a subclass starts."""

    name = "resident"

    def __init__(self, workers: int, settings: NetworkSettings, *, can_link: bool = True) -> None:
        self._settings, self._joined = settings, dict[int, Channel]()
        self._is_idle = False  # whether all tasks are waiting for a request
        self.costs = Costs(2e-3, workers, answer_bytes=64 << 20, can_link=can_link)
        self.bytes_moved = self.bytes_to_driver = 0

    def _launch(self, strategy: ParallelStrategy) -> Tracker:
        """Start a `ResidentTask` for each worker, and return the tracker that they will join."""
        raise NotImplementedError

    def _check_tasks(self) -> None:
        """Raise if the tasks are known to have ended."""

    def _all_have_slots(self) -> bool:
        """Return whether all tasks are known to be running."""
        return False

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        workers, self._reducer = self.costs.workers, DriverReducer(strategy, self.costs)
        waits = self._settings.first_join_seconds, self._settings.next_join_seconds
        with closing(self._launch(strategy)) as tracker:
            if not tracker.admit(self._joined, *waits, self._check_tasks, self._all_have_slots):
                raise TooFewTasks(len(self._joined), workers)
        self._channels = [self._joined[rank] for rank in range(workers)]
        with self._talking():
            self._relay_lines_until_ready()
            send_to_each(self._channels, self._counted(snapshot(), workers))

    def ask(self, request: Message) -> Message:
        with self._talking():
            parts = divide(request, len(self._channels))
            for channel, part in zip(self._channels, parts, strict=True):
                channel.send(self._counted(part))
            if FETCH in request:
                for channel, keys in zip(self._channels, list(self._receive()), strict=True):
                    channel.send(self._counted(self._reducer.serve(keys)))
            return self._reducer.reduce(request, self._receive())

    def consult(self, message: Message) -> Message:
        return self._reducer.consult(message)

    def close(self) -> None:
        for channel in self._joined.values():
            channel.close()

    def _relay_lines_until_ready(self) -> None:
        while True:
            messages = []
            for message in self._receive():
                if _REFUSED in message:
                    raise FitError(from_text(message[_REFUSED]))
                if _UNREACHABLE in message:
                    raise PeersUnreachable(from_text(message[_UNREACHABLE]))
                messages.append(message)
            if not any(messages):
                return
            lines = np.concatenate([message[_LINES] for message in messages])
            send_to_each(self._channels, self._counted({_LINES: lines}, len(messages)))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Turn a broken connection or a misshapen answer into StateLost."""
        self._is_idle = False
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError) as error:
            self._check_tasks()
            cause = str(error) if isinstance(error, OSError) else repr(error)
            raise StateLost(f"a worker was lost: {cause}") from error
        self._is_idle = True

    def _counted(self, message: Message, copies: int = 1) -> Message:
        self.bytes_moved += size_of(message) * copies
        return message

    def _receive(self) -> Iterator[Message]:
        """Yield a message from each task."""
        for message in receive_from_each(self._channels, self._settings.timeout, self._check_tasks):
            self.bytes_to_driver += size_of(self._counted(message))
            yield message


@dataclass(frozen=True)
class ResidentTask:
    """What every task runs. It travels in their closure."""

    tracker: TrackerAddress
    settings: NetworkSettings
    can_link: bool

    def run(self, rank: int, build_worker: Callable[[], Worker], threads: int) -> None:
        """Join the driver and answer its requests. End quietly when it or a peer is gone."""
        try:
            driver = self.tracker.connect(rank)
        except OSError as error:
            raise DriverUnreachable(f"{self.tracker}: {error}") from None
        with closing(driver):
            try:
                worker = build_worker()
            except FitError as error:
                driver.send({_REFUSED: as_text(error)})
                return
            peers = PeerConnections(rank, driver, self.settings, self.tracker)
            with suppress(OSError, StateLost), peers:
                try:
                    if self.can_link:
                        worker.link(_communicators(driver, peers, rank, threads))
                except OSError as error:  # The driver hangs up when it reads this.
                    driver.send({_UNREACHABLE: as_text(error)})
                    return
                driver.send({})
                worker.restore(driver.receive())
                _answer_driver(driver, worker)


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

    counts = np.array(allgather(str(threads)), int)  # Under CPU quotas they may differ.
    ours = counts * [file == files[rank] for file in files]
    first, size = int(ours[:rank].sum()), int(ours.sum())
    return [
        Communicator(
            Team(first + thread, size, host, hosts, int(counts.sum()), threads),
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
