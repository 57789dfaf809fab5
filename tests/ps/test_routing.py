"""Fetches and pushes between linked workers, against one table in one place."""

import math
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost.collective.communicator import partners
from spark_hist_boost.ps.routing import Router
from spark_hist_boost.ps.tables import Server, Table
from tests.collective.test_communicator import on_each
from tests.local import workers


def push_and_fetch(transport, table, servers, keys, changes):
    """Have each worker push to its keys twice, and fetch its neighbour's after each push."""

    def take_part(numbered):
        rank, communicator = numbered
        router = Router(communicator, {"t": table}, servers)
        server, fetched = Server({"t": table}, router.span), []
        for _ in range(2):
            server.reduce({}, router.push({"t.keys": keys[rank], "t.values": changes[rank]}))
            fetched.append(router.fetch(0, {"t.keys": keys[rank - 1]}, server)["t.values"])
        return fetched

    return on_each(take_part, list(enumerate(transport._communicators())))


@settings(max_examples=30)
@given(
    count=st.integers(1, 9),
    hosts=st.integers(1, 7),
    servers=st.sampled_from([2, 3, 5, 100]),
    shape=st.sampled_from([(1,), (7, 2), (900, 3)]),
    seed=st.integers(0, 999),
)
def test_a_fetch_sees_all_pushes_and_the_servers_change_no_bit(count, hosts, servers, shape, seed):
    rng, table, total = np.random.default_rng(seed), Table(shape), np.zeros(shape)
    used = (rng.random(shape[0]) < rng.choice([0, 0.1, 0.6, 1]) for _ in range(count))
    keys = [np.flatnonzero(mask).astype(np.int32) for mask in used]
    changes = [rng.normal(size=(len(own), *shape[1:])) for own in keys]
    for own, change in zip(keys, changes, strict=True):
        total[own] += change
    found = []
    for each in (servers, 1):
        with closing(workers(count, hosts)([])) as transport:
            found.append(push_and_fetch(transport, table, each, keys, changes))
    for rank, (fetched, from_one) in enumerate(zip(*found, strict=True)):
        wanted = total[keys[rank - 1]]
        np.testing.assert_allclose(fetched, [wanted, 2 * wanted], atol=1e-12)
        np.testing.assert_array_equal(fetched, from_one)


@pytest.mark.parametrize("hosts", [4, 13, 32])
def test_a_host_talks_to_a_logarithmic_number_of_others(hosts):
    keys = [np.arange(64, dtype=np.int32)] * hosts
    with closing(workers(hosts, hosts)([])) as transport:
        found = push_and_fetch(transport, Table((64,)), hosts, keys, [np.ones(64)] * hosts)
    assert (np.array(found)[:, 1] == 2 * hosts).all()
    # There are two pushes, two fetches, and one search for the fetches' route.
    assert max(transport.post.sent.values()) <= 5 * math.ceil(math.log2(hosts))
    assert all(to in partners(sender, hosts) for sender, to in transport.post._queues)
