"""Where resident tasks join the driver, or each other.

A task's first bytes are the token and its partition number. Nothing else is read from a
connection until the token has matched. Each attempt has its own gate and token, so a task left
over from an earlier attempt cannot join a later one.
"""

import hmac
import secrets
import selectors
import socket
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from spark_hist_boost.cluster.channel import Channel
from spark_hist_boost.cluster.settings import ClusterSettings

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


class Gate:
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
