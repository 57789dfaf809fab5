"""The gate and channels of the `resident` transport, on loopback and without a JVM."""

import socket
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from spark_hist_boost.cluster.channel import Channel
from spark_hist_boost.cluster.gate import Gate
from spark_hist_boost.cluster.settings import ClusterSettings

SETTINGS = ClusterSettings("127.0.0.1", "127.0.0.1", range(1), 5, False, False, 1 << 30)


@pytest.fixture
def gate():
    with closing(Gate(SETTINGS, range(2))) as gate:
        yield gate


@pytest.fixture
def sockets():
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    with server, client, server.accept()[0] as served:
        yield client, served


def admitted(gate):
    return [channel for _ in range(8) for _rank, channel in gate.admit(0.02)]


def test_small_and_large_messages_cross(gate):
    message = {"small": np.arange(3), "large": np.arange(3_000_000), "last": np.array(1.5)}
    with closing(gate.invitation.accept(1)) as task, closing(*admitted(gate)) as driver:
        sender = threading.Thread(target=task.send, args=(message,))
        sender.start()
        np.testing.assert_equal(driver.receive(), message)
        sender.join()


def test_only_the_token_and_an_awaited_partition_open_the_gate(gate):
    with closing(Gate(SETTINGS, range(2))) as earlier:
        stale = replace(gate.invitation, token=earlier.invitation.token)
    with socket.create_connection(("127.0.0.1", gate.invitation.port)):  # and says nothing
        with closing(gate.invitation.accept(0)), closing(*admitted(gate)):
            for invitation, partition in (stale, 1), (gate.invitation, 0), (gate.invitation, 2):
                with closing(invitation.accept(partition)) as refused:
                    assert admitted(gate) == []
                    with pytest.raises(ConnectionError):
                        refused.receive()
        with closing(gate.invitation.accept(1)), closing(*admitted(gate)) as driver:
            assert isinstance(driver, Channel)


def test_the_token_is_not_printed(gate):
    assert "token" not in repr(gate.invitation)


def test_a_taken_port_is_passed_over(gate):
    port = gate.invitation.port
    with closing(Gate(replace(SETTINGS, ports=range(port, min(port + 16, 65536))), [0])) as second:
        assert port < second.invitation.port < port + 16
    with pytest.raises(OSError, match="in use"):
        Gate(replace(SETTINGS, ports=range(port, port + 1)), [0])


def test_a_silent_peer_times_out(sockets):
    with closing(Channel(sockets[0], 0.1)) as channel, pytest.raises(TimeoutError):
        channel.receive()


def test_heartbeats_keep_a_busy_peer_alive(sockets):
    with closing(Channel(sockets[0], 1)) as waiting, closing(Channel(sockets[1], 0.1)) as busy:
        threading.Timer(1.5, busy.send, [{"done": np.ones(1)}]).start()
        assert list(waiting.receive()) == ["done"]


@pytest.mark.parametrize("frame", [b"\xff" * 8, (8).to_bytes(8, "little") + b"nonsense", b"\x09"])
def test_an_oversized_malformed_or_unfinished_frame_is_a_lost_connection(sockets, frame):
    sockets[1].sendall(frame)
    sockets[1].shutdown(socket.SHUT_WR)
    with closing(Channel(sockets[0], 5)) as channel, pytest.raises(ConnectionError):
        channel.receive()
