"""Collectives within and between hosts, with threads as the workers."""

import gc
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost.collective.communicator import (
    Network,
    _core_size,
    _narrowed,
    _widened,
    partners,
)
from spark_hist_boost.collective.local import LocalTransport, Mailboxes
from spark_hist_boost.collective.message import add_into, size_of
from tests.local import fit, sample, workers


def on_each(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


@settings(max_examples=25)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.lists(st.sampled_from([0, 3, 9000, 40_000]), max_size=4),
)
def test_every_worker_gets_the_sum_of_all(count, hosts, lengths):
    """Messages outgrow the shared boxes, and a fast worker runs ahead into the next exchange."""

    def take_part(numbered):
        number, communicator = numbered
        return [
            communicator.allreduce({"a": np.arange(n) + number}, add_into)["a"] for n in lengths
        ]

    with closing(workers(count, hosts)([])) as transport:
        for sums in on_each(take_part, list(enumerate(transport._communicators()))):
            for total, length in zip(sums, lengths, strict=True):
                np.testing.assert_array_equal(total, count * np.arange(length) + sum(range(count)))


@pytest.mark.parametrize("hosts", [1, 2, 3, 7, 8, 13])
def test_each_host_of_the_core_gets_the_sum_of_its_share(hosts):
    mailboxes, core = Mailboxes(), _core_size(hosts)
    given = np.random.default_rng(hosts).integers(1000, size=(hosts, core))
    sums = given.copy()

    def take_part(host):
        def add(first, stop, theirs):
            sums[host, first:stop] += theirs["a"]

        network = Network(host, hosts, partial(mailboxes.send_receive, host))
        network.reduce_scatter(lambda first, stop: {"a": sums[host, first:stop]}, add)
        return network.bytes_sent

    assert max(on_each(take_part, range(hosts))) <= given[0].nbytes
    assert sums.diagonal().tolist() == given.sum(axis=0).tolist()
    assert all(receiver in partners(sender, hosts) for sender, receiver in mailboxes._queues)


@given(st.integers(0, 999), st.lists(st.integers(0, 63), min_size=1, max_size=4))
def test_tables_travel_in_the_narrowest_integers_and_arrive_whole(seed, bits):
    lanes = [np.random.default_rng(seed).integers(-(2**n), 2**n, 300) for n in bits]
    table = np.vstack([np.column_stack(lanes), [2**n - 1 for n in bits], [-(2**n) for n in bits]])
    sent = _narrowed({"table": table})
    assert size_of(sent) == len(table) * sum(
        next(s for s in (1, 2, 4, 8) if n < 8 * s) for n in bits
    )
    np.testing.assert_array_equal(_widened(sent)["table"], table, strict=True)


@pytest.mark.parametrize("learner", ["data", "voting", "column"])
def test_a_hosts_messages_grow_with_the_logarithm_of_the_hosts(learner):
    def messages_a_step(hosts):
        made = []

        def transport(blocks):
            made.append(LocalTransport(blocks, hosts, hosts))
            return made[0]

        fit(*sample(6000), transport=transport, max_iter=1, max_depth=2, tree_learner=learner)
        return max(made[0].post.sent.values()) / math.log2(hosts)

    assert messages_a_step(4) == messages_a_step(16) == messages_a_step(64) < 10


def test_a_wait_at_a_barrier_ends_when_a_peer_is_lost():
    with closing(LocalTransport([], 2)) as transport:
        waiting, _absent = transport._communicators()
        threading.Timer(0.2, transport.post.close).start()
        with pytest.raises(ConnectionAbortedError):
            waiting.barrier[0]()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it reads /proc")
def test_shared_memory_has_no_path_and_goes_with_the_fit():
    def open_files():
        paths = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return [path for path in paths if "memfd:hist-boost" in path]

    class Watched(LocalTransport):
        def ask(self, request):
            seen.extend(open_files())
            return super().ask(request)

    gc.collect()
    seen, before = [], len(open_files())
    fit(*sample(), transport=partial(Watched, threads=2), max_iter=2)
    assert len(seen) > before
    assert len(open_files()) <= before
