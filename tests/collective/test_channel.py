"""Heartbeats and frames, on loopback."""

import socket
import threading
from contextlib import closing

import numpy as np
import pytest

from spark_hist_boost.collective.channel import Channel, Connection


@pytest.fixture
def sockets():
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    with server, client, server.accept()[0] as served:
        yield client, served


def test_a_silent_peer_times_out(sockets):
    with closing(Channel(Connection(sockets[0]), 0.1)) as channel, pytest.raises(TimeoutError):
        channel.receive()


def test_heartbeats_keep_a_busy_peer_alive(sockets):
    with (
        closing(Channel(Connection(sockets[0]), 1)) as waiting,
        closing(Channel(Connection(sockets[1]), 0.1)) as busy,
    ):
        threading.Timer(1.5, busy.send, [{"done": np.ones(1)}]).start()
        assert list(waiting.receive()) == ["done"]


@pytest.mark.parametrize("frame", [b"\xff" * 8, (8).to_bytes(8, "little") + b"nonsense", b"\x09"])
def test_an_oversized_malformed_or_unfinished_frame_is_a_lost_connection(sockets, frame):
    sockets[1].sendall(frame)
    sockets[1].shutdown(socket.SHUT_WR)
    with closing(Channel(Connection(sockets[0]), 5)) as channel, pytest.raises(ConnectionError):
        channel.receive()
