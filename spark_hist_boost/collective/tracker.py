"""How workers find the driver and each other: trackers, and the connections between peers.

A tracker is a listening socket that waits for workers of known ranks. A worker's first bytes are a
secret token and its rank, and nothing else is read until the token has matched. Each attempt at
training has its own credentials, so a worker left over from an earlier one cannot join a later one.
"""

import hmac
import queue
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace

from spark_hist_boost.collective.channel import (
    NOTICE_SECONDS,
    POLL_SECONDS,
    Channel,
    Connection,
    receive_from_each,
)
from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.tls import TOKEN_BYTES, Credentials
from spark_hist_boost.progress import logger

CONNECT_SECONDS = 5.0  # Linux sends the first packet three times within this.
_RANK_BYTES = 4

# All workers call it together. It takes a line of text from each, and returns them all, by rank.
Allgather = Callable[[str], list[str]]


@dataclass(frozen=True)
class NetworkSettings:
    """Where a tracker listens."""

    host: str  # its address, as workers reach it
    bind_host: str
    ports: range  # tried in turn
    timeout: float  # seconds of silence after which a peer counts as lost
    # A new executor needs some seconds to start Python, whatever the timeout.
    least_join_seconds: float = field(default=10.0, kw_only=True)

    @property
    def first_join_seconds(self) -> float:
        """Until a task joins, a fit holds no slot, so waiting in Spark's queue harms nobody."""
        return 10 * self.timeout

    @property
    def next_join_seconds(self) -> float:
        """The rest must follow soon, or two fits could each hold half the cluster for ever."""
        return max(self.timeout / 4, self.least_join_seconds)

    def at(self, host: str) -> "NetworkSettings":
        """Return the settings for a tracker on another host."""
        least = self.least_join_seconds
        return NetworkSettings(host, host, self.ports, self.timeout, least_join_seconds=least)


@dataclass(frozen=True)
class TrackerAddress:
    """All that a worker needs to join a tracker."""

    host: str
    port: int
    timeout: float
    credentials: Credentials

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"

    def moved_to(self, line: str) -> "TrackerAddress":
        """Return the address of another tracker of this attempt, from that one's `str`."""
        host, _, port = line.split()
        return replace(self, host=host, port=int(port))

    def connect(self, rank: int) -> Channel:
        with ExitStack() as on_failure:
            plain = socket.create_connection((self.host, self.port), CONNECT_SECONDS)
            on_failure.enter_context(plain).settimeout(self.timeout)
            connection = Connection(plain, self.credentials.caller_context())
            connection.sendall(self.credentials.token + rank.to_bytes(_RANK_BYTES, "little"))
            on_failure.pop_all()
        return Channel(connection, self.timeout)


class Tracker:
    """Admits each of the given ranks once. Each caller gets a thread, so none delays another."""

    def __init__(
        self, settings: NetworkSettings, ranks: Collection[int], credentials: Credentials
    ) -> None:
        self._context = credentials.listener_context()
        self._listener = _listen(settings, len(ranks))
        self._listener.settimeout(POLL_SECONDS)
        port = self._listener.getsockname()[1]
        self.address = TrackerAddress(settings.host, port, settings.timeout, credentials)
        self._ranks, self._awaited = frozenset(ranks), set(ranks)
        self._admitted: queue.SimpleQueue[tuple[int, Channel]] = queue.SimpleQueue()
        self._callers: dict[socket.socket, threading.Thread] = {}  # who have yet to say hello
        self._lock, self._is_closed = threading.Lock(), False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def admit(
        self,
        joined: dict[int, Channel],
        first_seconds: float,
        next_seconds: float,
        check: Callable[[], None] = lambda: None,
        all_have_slots: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Add the workers to `joined` as they come, and return whether all have.

        The wait for the first, and for each further one, is limited. Workers that are known to
        be starting get a timeout more. `check` may raise to end the wait.
        """
        deadline, notice = (time.monotonic() + wait for wait in (first_seconds, NOTICE_SECONDS))
        while not self._ranks <= joined.keys():
            check()
            try:
                rank, joined[rank] = self._admitted.get(timeout=POLL_SECONDS)
                deadline = time.monotonic() + next_seconds
            except queue.Empty:
                now = time.monotonic()
                if now > deadline and (
                    now > deadline + self.address.timeout or not all_have_slots()
                ):
                    return False
                if now > notice:
                    notice += self.address.timeout
                    words = "Waiting for Spark to start the workers: %d of %d are there"
                    logger.warning(words, len(joined), len(self._ranks))
        return True

    def close(self) -> None:
        """Stop listening, and hang up on all callers that `admit` has not handed over."""
        self._is_closed = True
        _shut_down(self._listener)
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            threads = list(self._callers.values())
            for caller in self._callers:
                _shut_down(caller)
        for thread in threads:
            thread.join()
        while not self._admitted.empty():
            self._admitted.get()[1].close()

    def _accept(self) -> None:
        while not self._is_closed:
            with suppress(OSError):  # Nobody has called, or the caller has gone already.
                caller, _ = self._listener.accept()
                with self._lock:
                    self._callers[caller] = threading.Thread(target=self._greet, args=[caller])
                    self._callers[caller].daemon = True
                    self._callers[caller].start()

    def _greet(self, caller: socket.socket) -> None:
        rank = None
        with suppress(OSError):
            caller.settimeout(self.address.timeout)
            connection = Connection(caller, self._context)
            hello = connection.read(TOKEN_BYTES + _RANK_BYTES).tobytes()
            if hmac.compare_digest(hello[:TOKEN_BYTES], self.address.credentials.token):
                rank = int.from_bytes(hello[TOKEN_BYTES:], "little")
        with self._lock:
            del self._callers[caller]
            if rank in self._awaited:
                self._awaited.remove(rank)
                self._admitted.put((rank, Channel(connection, self.address.timeout)))
            else:
                caller.close()


class PeerConnections(ExitStack):
    """One worker's connections to other workers. Every failure is an OSError.

    The worker listens on the address from which it reaches the driver, whose tracker is at
    `address`. Leaving the `with` block closes all connections.
    """

    def __init__(
        self, rank: int, driver: Channel, settings: NetworkSettings, address: TrackerAddress
    ) -> None:
        super().__init__()
        self._rank, self._driver, self._address = rank, driver, address
        self._settings = settings.at(driver.local_host)
        self._peers: dict[int, Channel] = {}

    def connect(self, peers: Collection[int], allgather: Allgather) -> None:
        """Call the peers of lower rank, and admit those of higher rank."""
        self._senders = self.enter_context(ThreadPoolExecutor(len(peers) + 1))
        self.callback(self._hang_up)  # This comes first at the end, and frees the senders.
        callers = [peer for peer in peers if peer > self._rank]
        with ExitStack() as listening:
            if callers:
                tracker = Tracker(self._settings, callers, self._address.credentials)
                listening.enter_context(closing(tracker))
            addresses = allgather(str(tracker.address) if callers else "")
            for peer in sorted(set(peers).difference(callers)):
                self._peers[peer] = self._address.moved_to(addresses[peer]).connect(self._rank)
            if callers and not tracker.admit(self._peers, 2 * CONNECT_SECONDS, CONNECT_SECONDS):
                raise TimeoutError(f"no call came to {tracker.address}")

    def _hang_up(self) -> None:
        for channel in self._peers.values():
            channel.close()

    def send_receive(
        self, outgoing: dict[int, Message], ranks: Iterable[int]
    ) -> dict[int, Message]:
        """Implement `SendReceive`. Both ends send first, so no send may wait for its reader."""
        sends = [self._peers[peer].start_send(outgoing[peer], self._senders) for peer in outgoing]
        channels = {peer: self._peers[peer] for peer in ranks}
        arriving = receive_from_each(list(channels.values()), self._settings.timeout)
        received = dict(zip(channels, arriving, strict=True))
        for send in filter(None, sends):
            while not wait([send], POLL_SECONDS).done:  # The reader may still be at work.
                self._driver.check()
            send.result()
        return received


def _listen(settings: NetworkSettings, workers: int) -> socket.socket:
    host = settings.bind_host
    family = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][0]
    for port in settings.ports:
        try:
            return socket.create_server((host, port), family=family, backlog=workers + 128)
        except OSError:
            if port == settings.ports[-1]:
                raise
    raise AssertionError("the range of ports is never empty")


def _shut_down(connection: socket.socket) -> None:
    """Wake any thread that waits on the socket."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
