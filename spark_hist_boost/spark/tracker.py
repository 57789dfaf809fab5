"""Connections between resident tasks.

Where resident tasks join the driver, or each other.

A task's first bytes are the token and its partition number. Nothing else is read from a
connection until the token has matched. Each attempt has its own tracker and token, so a task left
over from an earlier attempt cannot join a later one.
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

from spark_hist_boost.collective.channel import POLL_SECONDS, Channel, one_from_each
from spark_hist_boost.collective.message import Message
from spark_hist_boost.spark.settings import ClusterSettings

_TOKEN_BYTES = 32
_HELLO_BYTES = _TOKEN_BYTES + 4


@dataclass(frozen=True)
class Invitation:
    """Travels to the tasks in their closure."""

    host: str
    port: int
    timeout: float
    token: bytes = field(repr=False)

    def accept(self, partition: int) -> Channel:
        connection = socket.create_connection((self.host, self.port), min(self.timeout, 10))
        connection.sendall(self.token + partition.to_bytes(4, "little"))
        return Channel(connection, self.timeout)


class Tracker:
    def __init__(
        self, settings: ClusterSettings, awaited: Collection[int], token: bytes = b""
    ) -> None:
        """`awaited` are partitions. Without a `token`, a new one is drawn."""
        self._listener = _listen(settings, len(awaited))
        self._listener.setblocking(False)
        self._awaited = set(awaited)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        port, token = self._listener.getsockname()[1], token or secrets.token_bytes(_TOKEN_BYTES)
        self.invitation = Invitation(settings.host, port, settings.timeout, token)

    def admit(self, seconds: float) -> Iterator[tuple[int, Channel]]:
        """Wait at most `seconds` for news. Each partition is admitted once."""
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._greet()
            elif joined := self._hear(*key.data):
                yield joined

    def close(self) -> None:
        for key in list((self._selector.get_map() or {}).values()):  # None once closed
            (key.data[0] if key.data else self._listener).close()
        self._selector.close()

    def _greet(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # the caller has gone already
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))

    def _hear(self, connection: socket.socket, hello: bytearray) -> tuple[int, Channel] | None:
        try:
            received = connection.recv(_HELLO_BYTES - len(hello))
        except OSError:
            received = b""
        hello += received
        if received and len(hello) < _HELLO_BYTES:
            return None
        self._selector.unregister(connection)
        partition = int.from_bytes(hello[_TOKEN_BYTES:], "little")
        invited = hmac.compare_digest(hello[:_TOKEN_BYTES], self.invitation.token)
        if not (received and invited and partition in self._awaited):
            connection.close()
            return None
        self._awaited.remove(partition)
        return partition, Channel(connection, self.invitation.timeout)


def _listen(settings: ClusterSettings, workers: int) -> socket.socket:
    family = socket.getaddrinfo(settings.bind_host, None, type=socket.SOCK_STREAM)[0][0]
    for port in settings.ports:
        try:
            return socket.create_server(
                (settings.bind_host, port), family=family, backlog=workers + 128
            )
        except OSError:
            if port == settings.ports[-1]:
                raise
    raise AssertionError("the range of ports is never empty")


# Called by all tasks together: takes a line of text from each, and gives them all, by rank.
Allgather = Callable[[str], list[str]]


class Mesh(ExitStack):
    """Every failure is an OSError. Leaving the `with` block closes all connections."""

    def __init__(
        self, settings: ClusterSettings, invitation: Invitation, rank: int, driver: Channel
    ) -> None:
        """It listens on the address from which this task reaches the driver."""
        super().__init__()
        self._settings = replace(settings, host=driver.local_host, bind_host=driver.local_host)
        self._invitation, self._rank, self._driver = invitation, rank, driver
        self._peers: dict[int, Channel] = {}

    def link(self, peers: Collection[int], allgather: Allgather) -> None:
        """Each task calls those of its peers that come before it, and admits the others."""
        self._senders = self.enter_context(ThreadPoolExecutor(len(peers) + 1))
        callers = [peer for peer in peers if peer > self._rank]
        with ExitStack() as listening:
            own = ""
            if callers:
                tracker = Tracker(self._settings, callers, self._invitation.token)
                listening.enter_context(closing(tracker))
                own = f"{tracker.invitation.host} {tracker.invitation.port}"
            addresses = allgather(own)
            for peer in sorted(set(peers).difference(callers)):
                host, port = addresses[peer].split()
                invitation = replace(self._invitation, host=host, port=int(port))
                self._keep(peer, invitation.accept(self._rank))
            deadline = time.monotonic() + self._settings.timeout / 4
            while len(self._peers) < len(peers):
                if time.monotonic() > deadline:
                    raise TimeoutError("some tasks did not call")
                for peer, channel in tracker.admit(POLL_SECONDS):
                    self._keep(peer, channel)

    def swap(self, messages: dict[int, Message], senders: Iterable[int]) -> dict[int, Message]:
        """Both ends send and receive at once, so no send may wait for its reader."""
        sends = [self._peers[peer].post(own, self._senders) for peer, own in messages.items()]
        channels = {peer: self._peers[peer] for peer in senders}
        arriving = one_from_each(list(channels.values()), self._settings.timeout)
        received = dict(zip(channels, arriving, strict=True))
        for send in filter(None, sends):
            while not wait([send], POLL_SECONDS).done:  # the reader may still be at work
                self._driver.check()
            send.result()
        return received

    def _keep(self, rank: int, channel: Channel) -> None:
        self._peers[rank] = channel
        self.callback(channel.close)
