"""Histogram subtraction, and the limit on the histogram pool's memory."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.steps import bind
from spark_hist_boost.trees.hist import pool
from spark_hist_boost.trees.hist.histogram import COUNT, merge_cells
from spark_hist_boost.trees.train.grower import Grower
from tests.local import fit


@given(st.integers(0, 999), st.sampled_from([0, 0.02, 0.5, 1]), st.sampled_from([0, 0.1, 1]))
def test_cells_merge_and_subtract_like_full_arrays(seed, first_share, second_share):
    rng = np.random.default_rng(seed)
    keys = np.sort(rng.choice(2**48, 500, replace=False))
    first, second = (
        rng.integers(1, 2**40, (500, 3)) * (rng.random((500, 1)) < share)
        for share in (first_share, second_share)
    )

    def listed(sums):
        return np.column_stack([sums, keys])[sums[:, COUNT] > 0]

    merged = merge_cells(listed(first), listed(second))
    np.testing.assert_array_equal(merged, listed(first + second))
    bind(pool._subtract_cells, merged, listed(second))()
    np.testing.assert_array_equal(merged[merged[:, COUNT] > 0], listed(first))


def test_past_the_memory_cap_parents_are_rebuilt(monkeypatch):
    kept, steps = [], Grower.steps

    def watched(grower, *arguments):
        return [*steps(grower, *arguments), lambda: kept.append(grower.held.sum())]

    monkeypatch.setattr(Grower, "steps", watched)
    x = np.random.default_rng(0).normal(size=(3000, 60))
    train = partial(fit, x, x[:, :9].sum(axis=1), max_iter=2)
    free = train()
    assert max(kept) > 2 << 20
    for megabytes in (1, 0):
        kept.clear()
        assert train(max_memory_in_mb=megabytes).same_as(free)
        assert (megabytes << 18) <= max(kept) <= megabytes << 20


def test_limits_far_beyond_the_machine_cost_only_what_is_used():
    x = np.random.default_rng(0).normal(size=(20_000, 300))
    loose = {"max_leaves": 131_072, "min_instances_per_node": 1, "max_memory_in_mb": 1 << 20}
    assert len(fit(x, np.sign(x[:, 0]), max_iter=1, min_split_gain=100.0, **loose).trees) == 3
