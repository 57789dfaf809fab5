"""The tracker, on loopback."""

import socket
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from spark_hist_boost.collective.channel import Channel
from spark_hist_boost.collective.tracker import NetworkSettings, Tracker

SETTINGS = NetworkSettings("127.0.0.1", "127.0.0.1", range(1), timeout=5)


@pytest.fixture
def tracker():
    with closing(Tracker(SETTINGS, range(2))) as tracker:
        yield tracker


def admitted(tracker):
    return [channel for _ in range(8) for _rank, channel in tracker.admit(0.02)]


def test_small_and_large_messages_cross(tracker):
    message = {"small": np.arange(3), "large": np.arange(3_000_000), "last": np.array(1.5)}
    with closing(tracker.address.connect(1)) as task, closing(*admitted(tracker)) as driver:
        sender = threading.Thread(target=task.send, args=(message,))
        sender.start()
        np.testing.assert_equal(driver.receive(), message)
        sender.join()


def test_only_the_token_and_an_awaited_rank_open_the_tracker(tracker):
    with closing(Tracker(SETTINGS, range(2))) as earlier:
        stale = replace(tracker.address, token=earlier.address.token)
    with socket.create_connection(("127.0.0.1", tracker.address.port)):  # This caller says nothing.
        with closing(tracker.address.connect(0)), closing(*admitted(tracker)):
            for address, rank in (
                (stale, 1),
                (tracker.address, 0),
                (tracker.address, 2),
            ):
                with closing(address.connect(rank)) as refused:
                    assert admitted(tracker) == []
                    with pytest.raises(ConnectionError):
                        refused.receive()
        with closing(tracker.address.connect(1)), closing(*admitted(tracker)) as driver:
            assert isinstance(driver, Channel)


def test_the_token_is_not_printed(tracker):
    assert "token" not in repr(tracker.address)


def test_a_taken_port_is_passed_over(tracker):
    port = tracker.address.port
    with closing(
        Tracker(replace(SETTINGS, ports=range(port, min(port + 16, 65536))), [0])
    ) as second:
        assert port < second.address.port < port + 16
    with pytest.raises(OSError, match="in use"):
        Tracker(replace(SETTINGS, ports=range(port, port + 1)), [0])
