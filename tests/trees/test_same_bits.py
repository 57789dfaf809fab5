"""The same rows, params and seed give the same trees, however they are ordered or carried."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import Costs
from tests.local import fit, sample, workers

SAMPLED = {"subsampling_rate": 0.6, "feature_fraction": 0.8, "feature_subset_strategy": "0.7"}


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([0, 2, 4]),
    params=st.sampled_from([{}, SAMPLED, {"max_bins": 300}, {"max_bins": 4, "max_depth": 3}]),
    parts=st.integers(1, 9),
    transport=st.builds(workers, st.integers(1, 6), st.integers(1, 6), can_link=st.booleans()),
    sparse=st.booleans(),
    precision=st.sampled_from(["full", "low"]),
)
def test_order_chunks_workers_and_sparsity_change_nothing(
    seed, classes, params, parts, transport, sparse, precision
):
    rng = np.random.default_rng(seed)
    x, y = sample(700, seed, classes)
    weights = np.exp(rng.normal(0, 2, 700))
    repeated = rng.integers(0, 700, 1500)
    train = partial(fit, classify=classes > 0, categorical=[4], max_iter=4, **params)
    train = partial(train, gradient_precision=precision)
    alone = train(x[repeated], y[repeated], weights[repeated])
    order = rng.permutation(repeated)
    shared = train(
        x[order], y[order], weights[order], parts=parts, sparse=sparse, transport=transport
    )
    assert shared.same_as(alone)


def costing(round_seconds, answer_bytes=1 << 26):
    def transport(blocks):
        local = LocalTransport(blocks)
        local.costs = Costs(round_seconds, 1, answer_bytes)
        return local

    return transport


@pytest.mark.parametrize("params", [{}, SAMPLED])
def test_batching_changes_the_rounds_but_not_the_trees(params):
    train = partial(fit, *sample(classes=3), classify=True, max_iter=3, **params)
    eager, lazy, cramped = (train(transport=t) for t in (costing(9), costing(1e-9), costing(9, 1)))
    assert lazy.same_as(eager)
    assert cramped.same_as(eager)
    assert eager.traffic.rounds * 1.5 < lazy.traffic.rounds < cramped.traffic.rounds


def test_a_full_tree_takes_a_round_for_each_level():
    grown = fit(*sample(), transport=costing(9), max_iter=5, max_leaves=64, max_depth=6)
    assert grown.traffic.rounds <= 5 * 6 + 3  # the first scale, a change of scale, the last loss


def test_linked_workers_need_no_more_than_a_round_a_tree():
    grown = fit(*sample(), transport=workers(2), max_iter=100, max_leaves=8)
    assert grown.traffic.rounds < 30


@pytest.mark.parametrize("hosts", [1, 3, 8])
def test_more_workers_than_rows(hosts):
    x, y = sample(3)
    train = partial(fit, x, y, max_iter=2, min_instances_per_node=1)
    assert train(transport=workers(8, hosts)).same_as(train())


@pytest.mark.parametrize("transport", [workers(1), workers(2, can_link=False)])
def test_a_hessian_beyond_32_bits_gets_full_precision(transport):
    weights = np.ones(2_200_000)
    weights[0] = 1e12  # over 2**21 times the mean, which has 11 bits
    x, y = np.zeros((len(weights), 1)), np.zeros(len(weights))
    fitted = fit(x, y, weights, transport=transport, gradient_precision="low", max_iter=1)
    assert fitted.trees.cover[0] == weights.sum()
