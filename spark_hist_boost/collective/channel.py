"""Messages over one TCP connection, with heartbeats, so that silence means loss.

A frame is its length (8 bytes) and an encoded message. A frame of length 0 is a heartbeat.
"""

import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress

import numpy as np

from spark_hist_boost.collective.message import Message, decode, encode
from spark_hist_boost.collective.tls import TlsSession
from spark_hist_boost.progress import logger

_LENGTH_BYTES = 8
_LONGEST_FRAME = 1 << 34
NOTICE_SECONDS = 10.0  # A fit that has waited for so long says what for.
_BEATS_IN_A_TIMEOUT, _LONGEST_BEAT_SECONDS = 5, NOTICE_SECONDS / 3
POLL_SECONDS = 0.1
_PARTS_AT_ONCE = 512  # buffers in one write, which is within every system's limit


class Heartbeat:
    """A thread that shows this process to be alive, by calling `beat` often within a timeout."""

    def __init__(self, beat: Callable[[], object], timeout: float) -> None:
        seconds = min(timeout / _BEATS_IN_A_TIMEOUT, _LONGEST_BEAT_SECONDS)

        def run() -> None:
            with suppress(OSError):  # The listener is gone, which the next message will reveal.
                while not self._stopped.wait(seconds):
                    beat()

        self._stopped = threading.Event()
        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()


class Connection:
    """A socket's bytes, which are encrypted if there is a `context`. That takes a handshake."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext | None = None) -> None:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.peer_host = plain, plain.getpeername()[0]
        self._tls = context and TlsSession(
            context, lambda length: _read(plain, length).tobytes(), plain.sendall
        )

    def outgoing(self, parts: list[memoryview]) -> list[memoryview]:
        """Return what to write to the socket for these bytes."""
        return self._tls.encrypt(parts) if self._tls else parts

    def sendall(self, content: bytes) -> None:
        self.socket.sendall(b"".join(self.outgoing([memoryview(content)])))

    def read(self, length: int) -> np.ndarray:
        return _read(self._tls or self.socket, length)


class Channel:
    """A connection on which every failure is an OSError, also a silent peer or a bad frame."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        connection.socket.settimeout(timeout)
        self._socket, self.peer_host = connection.socket, connection.peer_host
        self._outgoing, self._read = connection.outgoing, connection.read
        self._sending = threading.Lock()
        self._checking = threading.Lock()
        self._timeout, self._last_heard = timeout, time.monotonic()
        self._closed = False
        self._heartbeat = Heartbeat(lambda: self._send([memoryview(bytes(_LENGTH_BYTES))]), timeout)

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def local_host(self) -> str:
        return self._socket.getsockname()[0]

    def send(self, message: Message) -> None:
        self._send(_frame(message))

    def start_send(self, message: Message, threads: Executor) -> Future | None:
        """Send what the socket takes at once, and leave any rest to one of the `threads`."""
        parts, rest = _frame(message), None
        self._sending.acquire()
        try:
            parts = self._outgoing(parts)
            with suppress(BlockingIOError):
                parts = _unsent(parts, os.writev(self._socket.fileno(), parts[:_PARTS_AT_ONCE]))
            rest = threads.submit(self._finish, parts) if parts else None
            return rest
        finally:
            if rest is None:
                self._sending.release()

    def _finish(self, parts: list[memoryview]) -> None:
        """Send the rest of a frame, and release the lock that `start_send` took."""
        try:
            while parts:
                with suppress(TimeoutError):  # The peer is busy; `close` ends the wait.
                    parts = self._write(parts)
        finally:
            self._sending.release()

    def read_frame(self) -> Message | None:
        """Return the next frame's message, or None for a heartbeat."""
        length = int.from_bytes(self._read(_LENGTH_BYTES).tobytes(), "little")
        self._last_heard = time.monotonic()
        if length > _LONGEST_FRAME:
            raise ConnectionError(f"the peer announced a message of {length:,} bytes")
        try:
            return decode(self._read(length)) if length else None
        except ValueError as error:
            raise ConnectionError(f"the peer sent a malformed message: {error}") from error

    def receive(self) -> Message:
        while (message := self.read_frame()) is None:
            pass
        return message

    def check(self) -> None:
        """Raise if the peer is gone or silent. Any thread may call it while no message is due."""
        with self._checking:
            if self._closed:
                raise ConnectionAbortedError("the connection is closed")
            poller = select.poll()
            poller.register(self, select.POLLIN)
            while poller.poll(0):
                if self.read_frame() is not None:
                    raise ConnectionError("the peer sent a message out of turn")
            if time.monotonic() - self._last_heard > self._timeout:
                raise TimeoutError(f"it was silent for {self._timeout:g} s")

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes a heartbeat stuck in send.
        self._heartbeat.close()
        self._socket.close()

    def _send(self, parts: list[memoryview]) -> None:
        with self._sending:
            parts = self._outgoing(parts)
            while parts:
                parts = self._write(parts)

    def _write(self, parts: list[memoryview]) -> list[memoryview]:
        """Send some bytes and return the rest. `sendall` would time out on a large message."""
        return _unsent(parts, self._socket.sendmsg(parts[:_PARTS_AT_ONCE]))


def send_to_each(channels: Sequence[Channel], message: Message) -> None:
    """Send a message on every channel, encoding it only once."""
    parts = _frame(message)
    for channel in channels:
        channel._send(parts)


def receive_from_each(
    channels: Sequence[Channel], timeout: float, check: Callable[[], None] = lambda: None
) -> Iterator[Message]:
    """Read messages as they arrive, and yield them in order. `check` may raise to stop waiting."""
    started, poller = time.monotonic(), select.poll()
    awaited: dict[int, Channel] = {}  # by file descriptor
    for channel in channels:
        awaited[descriptor := channel.fileno()] = channel
        poller.register(descriptor, select.POLLIN)
    heard = dict.fromkeys(channels, started)  # only those still awaited
    arrived: dict[Channel, Message] = {}
    named: set[str] = set()
    patience = min(timeout, NOTICE_SECONDS)
    for channel in channels:
        while channel not in arrived:
            check()
            polled = time.monotonic()
            for descriptor, _ in poller.poll(1000 * POLL_SECONDS):
                sender = awaited[descriptor]
                heard[sender] = time.monotonic()
                if (message := sender.read_frame()) is not None:
                    poller.unregister(descriptor)
                    del heard[sender]
                    arrived[sender] = message
            if polled - started > patience and heard:  # No silence is longer than this wait.
                quietest = min(heard, key=heard.__getitem__)
                silence, host = polled - heard[quietest], quietest.peer_host
                if silence > timeout:
                    raise TimeoutError(f"it was silent for {timeout:g} s, on {host}")
                if silence > patience and host not in named:
                    named.add(host)
                    words = "Waiting for a silent worker on %s. It counts as lost after %g s"
                    logger.warning(words, host, timeout)
        yield arrived.pop(channel)


def _read(source: socket.socket | TlsSession, length: int) -> np.ndarray:
    buffer = np.empty(length, np.uint8)
    rest = buffer.data
    while rest:
        if not (count := source.recv_into(rest)):
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]
    return buffer


def _frame(message: Message) -> list[memoryview]:
    parts = encode(message)
    length = sum(map(len, parts))
    return [memoryview(length.to_bytes(_LENGTH_BYTES, "little")), *parts]


def _unsent(parts: list[memoryview], sent: int) -> list[memoryview]:
    for place, part in enumerate(parts):
        if sent < len(part):
            return [part[sent:], *parts[place + 1 :]]
        sent -= len(part)
    return []
