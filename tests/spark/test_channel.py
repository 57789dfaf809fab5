"""The tracker and channels of the `resident` transport, on loopback and without a JVM."""

import socket
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from spark_hist_boost.collective.channel import Channel
from spark_hist_boost.spark.settings import ClusterSettings
from spark_hist_boost.spark.tracker import Tracker

SETTINGS = ClusterSettings("127.0.0.1", "127.0.0.1", range(1), 5, False, False, 1 << 30)


@pytest.fixture
def tracker():
    with closing(Tracker(SETTINGS, range(2))) as tracker:
        yield tracker


@pytest.fixture
def sockets():
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    with server, client, server.accept()[0] as served:
        yield client, served


def admitted(tracker):
    return [channel for _ in range(8) for _rank, channel in tracker.admit(0.02)]


def test_small_and_large_messages_cross(tracker):
    message = {"small": np.arange(3), "large": np.arange(3_000_000), "last": np.array(1.5)}
    with closing(tracker.invitation.accept(1)) as task, closing(*admitted(tracker)) as driver:
        sender = threading.Thread(target=task.send, args=(message,))
        sender.start()
        np.testing.assert_equal(driver.receive(), message)
        sender.join()


def test_only_the_token_and_an_awaited_partition_open_the_tracker(tracker):
    with closing(Tracker(SETTINGS, range(2))) as earlier:
        stale = replace(tracker.invitation, token=earlier.invitation.token)
    with socket.create_connection(("127.0.0.1", tracker.invitation.port)):  # and says nothing
        with closing(tracker.invitation.accept(0)), closing(*admitted(tracker)):
            for invitation, partition in (
                (stale, 1),
                (tracker.invitation, 0),
                (tracker.invitation, 2),
            ):
                with closing(invitation.accept(partition)) as refused:
                    assert admitted(tracker) == []
                    with pytest.raises(ConnectionError):
                        refused.receive()
        with closing(tracker.invitation.accept(1)), closing(*admitted(tracker)) as driver:
            assert isinstance(driver, Channel)


def test_the_token_is_not_printed(tracker):
    assert "token" not in repr(tracker.invitation)


def test_a_taken_port_is_passed_over(tracker):
    port = tracker.invitation.port
    with closing(
        Tracker(replace(SETTINGS, ports=range(port, min(port + 16, 65536))), [0])
    ) as second:
        assert port < second.invitation.port < port + 16
    with pytest.raises(OSError, match="in use"):
        Tracker(replace(SETTINGS, ports=range(port, port + 1)), [0])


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
