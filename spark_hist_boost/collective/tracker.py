"""How workers find the driver and each other: trackers, and the connections between peers.

A tracker is a listening socket that waits for workers of known ranks. A worker's first bytes are a
secret token and its rank, and nothing else is read until the token has matched. Each attempt at
training has its own token, so a worker left over from an earlier attempt cannot join a later one.
"""

import hmac
import secrets
import selectors
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from spark_hist_boost.collective.channel import POLL_SECONDS, Channel, receive_from_each
from spark_hist_boost.collective.message import Message

_TOKEN_BYTES = 32
_HELLO_BYTES = _TOKEN_BYTES + 4

# All workers call it together. It takes a line of text from each, and returns them all, by rank.
Allgather = Callable[[str], list[str]]


@dataclass(frozen=True)
class NetworkSettings:
    """Where a tracker listens."""

    host: str  # its address, as workers reach it
    bind_host: str
    ports: range  # tried in turn
    timeout: float  # seconds of silence after which a peer counts as lost


@dataclass(frozen=True)
class TrackerAddress:
    """All that a worker needs to join a tracker."""

    host: str
    port: int
    timeout: float
    token: bytes = field(repr=False)

    def connect(self, rank: int) -> Channel:
        connection = socket.create_connection((self.host, self.port), min(self.timeout, 10))
        connection.sendall(self.token + rank.to_bytes(4, "little"))
        return Channel(connection, self.timeout)


class Tracker:
    """Admits each of the given ranks once. Without a `token`, it draws a new one."""

    def __init__(self, settings: NetworkSettings, ranks: Collection[int], token: bytes = b""):
        self._listener = _listen(settings, len(ranks))
        self._listener.setblocking(False)
        self._awaited = set(ranks)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        token = token or secrets.token_bytes(_TOKEN_BYTES)
        port = self._listener.getsockname()[1]
        self.address = TrackerAddress(settings.host, port, settings.timeout, token)

    def admit(self, seconds: float) -> Iterator[tuple[int, Channel]]:
        """Wait at most `seconds`, and yield the rank and channel of each worker that has joined."""
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._accept()
            elif joined := self._read_hello(*key.data):
                yield joined

    def close(self) -> None:
        for key in list((self._selector.get_map() or {}).values()):  # The map is None once closed.
            (key.data[0] if key.data else self._listener).close()
        self._selector.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # The caller has gone already.
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))

    def _read_hello(self, caller: socket.socket, hello: bytearray) -> tuple[int, Channel] | None:
        try:
            received = caller.recv(_HELLO_BYTES - len(hello))
        except OSError:
            received = b""
        hello += received
        if received and len(hello) < _HELLO_BYTES:
            return None
        self._selector.unregister(caller)
        rank = int.from_bytes(hello[_TOKEN_BYTES:], "little")
        has_token = hmac.compare_digest(hello[:_TOKEN_BYTES], self.address.token)
        if not (received and has_token and rank in self._awaited):
            caller.close()
            return None
        self._awaited.remove(rank)
        return rank, Channel(caller, self.address.timeout)


class PeerConnections(ExitStack):
    """One worker's connections to other workers. Every failure is an OSError.

    The worker listens on the address from which it reaches the driver. Leaving the `with` block
    closes all connections.
    """

    def __init__(self, rank: int, driver: Channel, settings: NetworkSettings, token: bytes) -> None:
        super().__init__()
        self._rank, self._driver, self._token = rank, driver, token
        self._settings = replace(settings, host=driver.local_host, bind_host=driver.local_host)
        self._peers: dict[int, Channel] = {}

    def connect(self, peers: Collection[int], allgather: Allgather) -> None:
        """Call the peers of lower rank, and admit those of higher rank."""
        self._senders = self.enter_context(ThreadPoolExecutor(len(peers) + 1))
        callers, timeout = [peer for peer in peers if peer > self._rank], self._settings.timeout
        with ExitStack() as listening:
            address = ""
            if callers:
                tracker = Tracker(self._settings, callers, self._token)
                listening.enter_context(closing(tracker))
                address = f"{tracker.address.host} {tracker.address.port}"
            addresses = allgather(address)
            for peer in sorted(set(peers).difference(callers)):
                host, port = addresses[peer].split()
                channel = TrackerAddress(host, int(port), timeout, self._token).connect(self._rank)
                self._peers[peer] = self.enter_context(closing(channel))
            deadline = time.monotonic() + timeout / 4
            while len(self._peers) < len(peers):
                if time.monotonic() > deadline:
                    raise TimeoutError("some tasks did not call")
                for peer, channel in tracker.admit(POLL_SECONDS):
                    self._peers[peer] = self.enter_context(closing(channel))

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
