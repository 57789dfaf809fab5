"""The hosts are apart, their faults are real, and they leave nothing behind."""

import os
import socket
import time

import psutil
import pytest

from tests.cluster.remote import RemotePython

pytestmark = pytest.mark.cluster
_listeners = []


def listen(port):
    _listeners.append(socket.create_server(("", port)))


def seconds_to_connect(name, port):
    start = time.monotonic()
    try:
        socket.create_connection((name, port), timeout=0.5).close()
    except TimeoutError:
        return None
    return time.monotonic() - start


def test_the_router_drops_delays_and_records_calls(new_lan):
    with new_lan() as lan:
        caller, callee = (RemotePython(lan.boot(name), os.environ) for name in "ab")
        for port in (1000, 2000):
            callee.call(listen, port)

        def reached():
            return [port for port in (1000, 2000) if caller.call(seconds_to_connect, "b", port)]

        lan.firewall("b", [1000])
        assert reached() == [1000]
        assert lan.take_calls() == [("a", "b", 1000)]
        lan.cut("b")
        assert reached() == []
        lan.heal()
        with lan.delayed(0.05):
            assert caller.call(seconds_to_connect, "b", 2000) >= 0.1
        assert reached() == [1000, 2000]


def test_hosts_share_no_process_or_disk_and_leave_none(new_lan):
    before = set(psutil.Process().children(recursive=True))
    with new_lan() as lan:
        first, second = lan.boot("a"), lan.boot("b")
        first.run("sh", "-c", "touch mine; setsid -f sleep 600 >/dev/null 2>&1")
        for host, is_first in ((first, True), (second, False)):
            assert ("mine" in host.run("ls")) == is_first
            assert ("sleep" in host.run("sh", "-c", "cat /proc/[0-9]*/comm")) == is_first
            assert "default" not in host.run("ip", "route")
        started = set(psutil.Process().children(recursive=True)) - before
        assert "sleep" in {process.name() for process in started}
    assert not any(process.is_running() for process in started)
    assert not first.disk.exists()
