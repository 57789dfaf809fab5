"""Threads that stand in for hosts, and talk over TCP as the tasks of `resident` do.

This is the only place where the benchmarks and the tests of scale put the communicator's parts
together. Besides counting each host's messages and bytes, it times a host's leader and the driver.
"""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

from spark_hist_boost.collective.channel import Channel, receive_from_each, send_to_each
from spark_hist_boost.collective.communicator import (
    Communicator,
    Network,
    Team,
    memory_file,
    partners,
)
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.message import Message, size_of
from spark_hist_boost.collective.roles import Block, Costs, ParallelStrategy
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.tracker import (
    NetworkSettings,
    PeerConnections,
    Tracker,
    TrackerAddress,
)
from spark_hist_boost.collective.worker import DriverReducer, divide

_TRIALS = 5  # The median counts.
_LOOPBACK = "127.0.0.1"
_SETTINGS = NetworkSettings(_LOOPBACK, _LOOPBACK, range(1), timeout=300)
_CREDENTIALS = Credentials.new(encrypted=False)


class Stopwatch:
    """Adds up the CPU time that a thread spends within `running`. Waiting does not count."""

    seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self.seconds += time.thread_time() - start


class TcpHosts(LocalTransport):
    """Hosts with `sizes` workers each.

    `move_to` is called with a host's number by the thread that then opens its sockets. It returns
    the host's address.
    """

    def __init__(
        self,
        blocks: Iterable[Block],
        sizes: Sequence[int],
        move_to: Callable[[int], str] = lambda _: _LOOPBACK,
    ) -> None:
        super().__init__(blocks, sum(sizes), len(sizes))
        self._sizes, self._move_to, self._connections = sizes, move_to, ExitStack()
        self.messages: Counter[int] = Counter()  # These two count what each host has sent.
        self.bytes: Counter[int] = Counter()

    def close(self) -> None:
        self._connections.close()
        super().close()

    def _communicators(self) -> Iterator[Communicator]:
        hosts, workers = len(self._sizes), self.costs.workers
        for host, (size, peers) in enumerate(zip(self._sizes, self._connect(), strict=True)):
            memory = self._files.enter_context(memory_file("hist-boost"))
            network = Network(host, hosts, partial(self._send_receive, host, peers))
            for rank in range(size):
                team = Team(rank, size, host, hosts, workers, threads=workers)
                yield Communicator(team, memory, network, self.post.check)

    def _connect(self) -> list[PeerConnections]:
        hosts = len(self._sizes)
        lines, all_have_written = [""] * hosts, threading.Barrier(hosts, timeout=_SETTINGS.timeout)

        def allgather(host: int, line: str) -> list[str]:
            lines[host] = line
            all_have_written.wait()
            return lines

        def connect(host: int) -> PeerConnections:
            driver: Any = SimpleNamespace(local_host=self._move_to(host), check=self.post.check)
            tracker = TrackerAddress("", 0, _SETTINGS.timeout, _CREDENTIALS)  # Nobody calls it.
            peers = PeerConnections(host, driver, _SETTINGS, tracker)
            self._connections.enter_context(peers)
            peers.connect(partners(host, hosts), partial(allgather, host))
            return peers

        with ThreadPoolExecutor(hosts) as threads:
            return list(threads.map(connect, range(hosts)))

    def _send_receive(
        self, host: int, peers: PeerConnections, outgoing: dict, senders: Iterable[int]
    ) -> dict[int, Message]:
        self.messages[host] += len(outgoing)
        self.bytes[host] += sum(map(size_of, outgoing.values()))
        return peers.send_receive(outgoing, senders)


class TimedLeader(TcpHosts):
    """Times the first host's leader in one round, without the other hosts competing for the GIL.

    All hosts run the round once. The first then runs it again alone, and sends itself, over TCP,
    what it received the first time. The number of hosts must be a power of two.
    """

    def time(self, strategy: ParallelStrategy, snapshot: Message, request: Message) -> tuple:
        """Return the leader's CPU seconds, and the part of them in collectives between hosts."""
        self._received: list[dict[int, Message]] = []
        self._replay: Iterator[dict[int, Message]] | None = None
        self._in_network, whole, trials = Stopwatch(), Stopwatch(), []
        self.start(strategy, lambda: snapshot)
        self.ask(request)

        def run_again(rank: int) -> None:
            self._workers[rank].restore(snapshot)
            with (Stopwatch() if rank else whole).running():
                self._workers[rank].answer(request)

        with _connected(1) as ([self._near], [self._far]):
            for _ in range(_TRIALS):
                self._replay, whole.seconds, self._in_network.seconds = iter(self._received), 0, 0
                self._map(run_again, range(self._sizes[0]))
                trials.append((whole.seconds, self._in_network.seconds))
        return statistics.median_low(trials)

    def _communicators(self) -> Iterator[Communicator]:
        # The compiled barrier spins, and with few CPUs that would be timed as work.
        barrier = threading.Barrier(self._sizes[0])
        self._connections.callback(barrier.abort)

        def wait() -> None:
            barrier.wait()

        for communicator in super()._communicators():
            if communicator.team.host == 0:
                communicator.barrier = [wait]
            if communicator.team.host == communicator.team.rank == 0:
                for name in ("allreduce", "reduce_scatter"):
                    timed = self._in_network.running()(getattr(communicator.network, name))
                    setattr(communicator.network, name, timed)
            yield communicator

    def _send_receive(
        self, host: int, peers: PeerConnections, outgoing: dict, senders: Iterable[int]
    ) -> dict[int, Message]:
        if self._replay is None:
            received = super()._send_receive(host, peers, outgoing, senders)
            self._received += [deepcopy(received)] if host == 0 else []
            return received
        ((sender, message),) = next(self._replay).items()
        self._far.start_send(message, self._threads)
        return {sender: next(receive_from_each([self._near], _SETTINGS.timeout))}


def driver_seconds(
    strategy: ParallelStrategy, request: Message, answer: Message
) -> tuple[float, float]:
    """Return the driver's CPU seconds for a task: to admit it, and to ask it in a round."""
    tasks, rounds, asking = 256, 20, Stopwatch()
    reducer = DriverReducer(strategy, Costs(0, tasks, 0, can_link=True))
    start = _seconds_of_other_threads()  # The tracker has its own, and this one plays the tasks.
    with _connected(tasks) as (channels, tasks_ends):
        joining = _seconds_of_other_threads() - start
        for _ in range(rounds):
            send_to_each(tasks_ends, answer)
            with asking.running():
                for channel, part in zip(channels, divide(request, tasks), strict=True):
                    channel.send(part)
                reducer.reduce(request, receive_from_each(channels, _SETTINGS.timeout))
    return joining / tasks, asking.seconds / tasks / rounds


def _seconds_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


@contextmanager
def _connected(count: int) -> Iterator[tuple[list[Channel], list[Channel]]]:
    """Yield the tracker's and the callers' ends of some connections over loopback."""
    admitted: dict[int, Channel] = {}
    with closing(Tracker(_SETTINGS, range(count), _CREDENTIALS)) as tracker:
        callers = list(map(tracker.address.connect, range(count)))
        tracker.admit(admitted, _SETTINGS.timeout, _SETTINGS.timeout)
    try:
        yield list(admitted.values()), callers
    finally:
        for channel in [*admitted.values(), *callers]:
            channel.close()
