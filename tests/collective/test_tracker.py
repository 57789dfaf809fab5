"""The tracker and the rendezvous, on loopback, with and without TLS."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from spark_hist_boost.collective import rendezvous
from spark_hist_boost.collective import tracker as tracker_module
from spark_hist_boost.collective.roles import TooFewTasks
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.tracker import NetworkSettings, Tracker
from tests.spark.faults import descendants, eventually

SETTINGS = NetworkSettings("127.0.0.1", "127.0.0.1", range(1), timeout=5)


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def credentials(request):
    return Credentials.new(encrypted=request.param)


@pytest.fixture
def tracker(credentials):
    with closing(Tracker(SETTINGS, range(2), credentials)) as tracker:
        yield tracker


def admitted(tracker, seconds=5):
    tracker.admit(joined := {}, seconds, 0)
    return list(joined.values())


def test_small_and_large_messages_cross_both_ways_at_once(tracker):
    message = {"small": np.arange(3), "large": np.arange(3_000_000), "last": np.array(1.5)}
    with (
        closing(tracker.address.connect(1)) as task,
        closing(*admitted(tracker)) as driver,
        ThreadPoolExecutor() as threads,
    ):
        for _ in range(2):
            sends = [end.start_send(message, threads) for end in (task, driver)]
            for end in task, driver:
                np.testing.assert_equal(end.receive(), message)
            assert not any(send.result() for send in sends if send)


def test_only_the_token_and_an_awaited_rank_open_the_tracker(tracker, credentials):
    stale = replace(tracker.address, credentials=replace(credentials, token=bytes(32)))
    with socket.create_connection(("127.0.0.1", tracker.address.port)):  # This caller says nothing.
        with closing(tracker.address.connect(0)), closing(*admitted(tracker)):
            for address, rank in (stale, 1), (tracker.address, 0), (tracker.address, 2):
                with closing(address.connect(rank)) as refused, pytest.raises(ConnectionError):
                    refused.receive()
            assert admitted(tracker, 0) == []
        with closing(tracker.address.connect(1)):
            (driver,) = admitted(tracker)
            driver.close()


def test_under_tls_neither_the_token_nor_a_message_can_be_read_on_the_way(tracker, credentials):
    seen = bytearray()

    def forward(source, target):
        while chunk := source.recv(1 << 16):
            seen.extend(chunk)
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)

    def tap(listener):
        callee = socket.create_connection(("127.0.0.1", tracker.address.port))
        with callee, listener.accept()[0] as caller:
            back = threading.Thread(target=forward, args=(callee, caller))
            back.start()
            forward(caller, callee)
            back.join()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        threads.submit(tap, listener)
        address = replace(tracker.address, port=listener.getsockname()[1])
        with closing(address.connect(0)) as task, closing(*admitted(tracker)) as driver:
            task.send({"salaries": np.arange(3)})
            assert list(driver.receive()) == ["salaries"]
    is_plain = not credentials.certificate
    assert (b"salaries" in seen, credentials.token in seen) == (is_plain, is_plain)


def test_a_caller_trusts_only_its_own_attempts_certificate():
    ours, theirs = (Credentials.new(encrypted=True) for _ in range(2))
    tracker = Tracker(SETTINGS, [0], theirs)
    with closing(tracker), pytest.raises(ssl.SSLCertVerificationError):
        replace(tracker.address, credentials=ours).connect(0)


def test_the_secrets_are_not_printed(tracker):
    assert "Credentials()" in repr(tracker.address)


def test_a_taken_port_is_passed_over(tracker, credentials):
    port = tracker.address.port
    ports = range(port, min(port + 16, 65536))
    with closing(Tracker(replace(SETTINGS, ports=ports), [0], credentials)) as second:
        assert port < second.address.port < port + 16
    with pytest.raises(OSError, match="in use"):
        Tracker(replace(SETTINGS, ports=ports[:1]), [0], credentials)
    with pytest.raises(OSError, match=r"cannot listen on 127\.0\.0\.1: .*in use"):
        rendezvous.start(replace(SETTINGS, ports=ports[:1]), 2, credentials)


def test_a_long_wait_for_workers_is_announced(tracker, monkeypatch, caplog):
    monkeypatch.setattr(tracker_module, "NOTICE_SECONDS", 0)
    assert not tracker.admit({}, 0.3, 0)
    assert caplog.text.count("0 of 2 are there") == 1


def test_workers_that_have_slots_may_be_slow_to_start(tracker):
    calls, joined = [], {}
    threading.Timer(0.3, lambda: calls.extend(map(tracker.address.connect, range(2)))).start()
    assert tracker.admit(joined, 0, 0, all_have_slots=lambda: True)
    assert eventually(lambda: len(calls) == 2)
    for channel in *calls, *joined.values():
        channel.close()


def meet(address, rank):
    with closing(address.connect(rank)) as channel:
        return rendezvous.meet(channel, 3, f"line {rank}")


def test_all_workers_learn_the_first_ones_line_and_the_rendezvous_ends(credentials):
    address = rendezvous.start(SETTINGS, 3, credentials)
    assert descendants(rendezvous.__name__)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(meet, [address] * 3, [2, 0, 1])) == ["line 0"] * 3
    assert eventually(lambda: not descendants(rendezvous.__name__))


def test_workers_that_come_too_late_hear_how_many_came_in_time():
    settings = replace(SETTINGS, timeout=2, least_join_seconds=0)
    address = rendezvous.start(settings, 3, Credentials.new(encrypted=False))
    for rank in 1, 0, 2:
        with pytest.raises(TooFewTasks, match="1 of 3"):
            meet(address, rank)
