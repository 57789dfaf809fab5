"""64 hosts' communicators, each with its sockets in a network namespace of its own."""

import ctypes
import os
from pathlib import Path

import pytest

from benchmarks.tcp_hosts import TcpHosts
from tests.local import fit, sample, wide_sample

pytestmark = pytest.mark.cluster
HOSTS, STEPS = 64, 6  # A collective takes a step for each bit of the hosts' number.
TREES, LEAVES = 2, 6
_CLONE_NEWNET = 0x40000000
_HEADER_BYTES = 2048  # the most that a message's names and shapes, TCP and IP add to a small one


@pytest.fixture(scope="module")
def hosts(new_lan):
    with new_lan() as lan:
        yield [lan.boot(f"h{number}") for number in range(HOSTS)]


def move_thread_to(host):
    with open(f"/proc/{host.pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(os.strerror(ctypes.get_errno()))
    return host.address


def bytes_on_the_wire(host):
    """Return how many bytes the kernel has sent for a host."""
    return int(Path(f"/proc/{host.pid}/net/dev").read_text().split("eth0:")[1].split()[8])


def fit_on(hosts, x, y, **settings):
    """Return the fit, its transport, and the bytes that each host has put on the wire."""
    transports, before = [], list(map(bytes_on_the_wire, hosts))

    def transport(blocks):
        transports.append(TcpHosts(blocks, [1] * len(hosts), lambda n: move_thread_to(hosts[n])))
        return transports[-1]

    result = fit(x, y, transport=transport, **settings)
    (used,) = transports
    return result, used, [bytes_on_the_wire(h) - b for h, b in zip(hosts, before, strict=True)]


@pytest.mark.parametrize(
    ("rows", "count", "learner"),
    [(sample, HOSTS, "data"), (wide_sample, HOSTS - 3, "data"), (wide_sample, HOSTS, "column")],
)
def test_many_hosts_grow_the_trees_of_one_worker(hosts, rows, count, learner):
    x, y = rows(6400)
    settings = {
        "max_iter": TREES,
        "max_leaves": LEAVES,
        "categorical": [4],
        "feature_fraction": 0.8,
    }
    result, _, _ = fit_on(hosts[:count], x, y, tree_learner=learner, **settings)
    assert len(result.trees) == TREES * (2 * LEAVES - 1)
    assert result.same_as(fit(x, y, **settings))


def test_messages_and_bytes_grow_at_most_with_the_logarithm_of_the_hosts(hosts):
    x, y = sample(6400)
    _, four, _ = fit_on(hosts[:4], x, y, max_iter=TREES, max_leaves=LEAVES)
    result, many, on_the_wire = fit_on(hosts, x, y, max_iter=TREES, max_leaves=LEAVES)
    # A tree has at most a batch for each split. Each batch and each loss takes collectives.
    collectives = TREES * 2 * (LEAVES - 1) + 2 * (TREES + 1)
    assert 2 * TREES * STEPS <= max(many.messages.values()) <= collectives * STEPS
    assert many.bytes.total() / HOSTS <= STEPS / 2 * four.bytes.total() / 4
    assert many.bytes.total() == pytest.approx(result.traffic.bytes_moved, rel=0.05)
    for host, wire in enumerate(on_the_wire):
        assert many.bytes[host] < wire < many.bytes[host] + _HEADER_BYTES * many.messages[host]
