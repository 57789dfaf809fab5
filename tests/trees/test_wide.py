"""Wide data: neither its layout nor where its histograms are merged may show in the model."""

from functools import partial

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost import FitError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.data import binning, stats
from spark_hist_boost.steps import bind
from spark_hist_boost.trees.hist import pool
from spark_hist_boost.trees.hist.batch import SEARCHES, Batch
from spark_hist_boost.trees.hist.histogram import COUNT, merge_cells
from spark_hist_boost.trees.hist.layout import KEY, LIMIT, Share, column_hashes
from spark_hist_boost.trees.train import grower as nodes
from spark_hist_boost.trees.train import sampling, scored_rows
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, fit, prepare, wide_sample, workers

SAMPLED = {"subsampling_rate": 0.7, "feature_fraction": 0.6, "feature_subset_strategy": "0.5"}


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([0, 2, 3]),
    params=st.sampled_from([{}, SAMPLED, {"max_bins": 300}, {"max_bins": 3}]),
    min_rows=st.sampled_from([1, 5, 20]),
    dense_columns=st.booleans(),
    transport=st.builds(workers, st.integers(1, 6), st.integers(1, 6), can_link=st.booleans()),
)
def test_sparse_storage_and_shared_columns_give_the_plain_model(
    seed, classes, params, min_rows, dense_columns, transport
):
    x, y = wide_sample(800, 300, seed, classes)
    x, categorical = (x, [4]) if dense_columns else (x[:, 25:], [])
    params = params | {"max_iter": 3, "min_instances_per_node": min_rows}
    train = partial(fit, classify=classes > 0, categorical=categorical, **params)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binning, "_FEW_COLUMNS", 10**6)
        patch.setattr(stats, "_NARROW", 10**6)
        plain = train(x, y)
    order = np.random.default_rng(seed).permutation(len(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binning, "_FEW_COLUMNS", 0)
        wide = train(x[order], y[order], parts=3, sparse=True, transport=transport)
    assert wide.learner.strategy.problem.layout.has_sparse
    assert not plain.learner.strategy.problem.layout.has_sparse
    assert wide.same_as(plain)
    np.testing.assert_array_equal(wide.scores(x, sparse=True), plain.scores(x))


def test_sparse_trees_are_lightgbms():
    x, y = wide_sample(3000, 200)
    x = np.round(x[:, 5:] * 4)  # few enough values for a bin each, in both
    ours = fit(x, y, sparse=True, max_iter=3, max_leaves=12, min_instances_per_node=3)
    exact = {"min_data_in_bin": 1, "enable_bundle": False, "verbosity": -1, "num_leaves": 12}
    theirs = lightgbm.train(exact | {"min_data_in_leaf": 3}, lightgbm.Dataset(x, y), 3)
    assert ours.learner.strategy.problem.layout.has_sparse
    np.testing.assert_allclose(ours.scores(x, sparse=True)[0], theirs.predict(x), atol=1e-5)


def test_the_declared_width_costs_nothing():
    x, y = wide_sample()
    spread = (2**31 - 1) // x.shape[1]
    narrow, wide = (fit(x, y, sparse=each, parts=2, max_iter=3) for each in (1, spread))
    splits = narrow.trees.feature >= 0
    assert (wide.trees.feature[splits] == narrow.trees.feature[splits] * spread).all()
    np.testing.assert_array_equal(wide.scores(x, sparse=spread), narrow.scores(x))
    assert wide.traffic.bytes_moved == narrow.traffic.bytes_moved


def test_workers_with_different_features_agree():
    x, y = wide_sample()
    x[:700, 5:200], x[700:, 200:] = 0, 0

    class InOrder(LocalTransport):
        def _deal(self, recipe, count):
            return [LocalTransport([block])._deal(recipe, 1)[0] for block in self._blocks]

    train = partial(fit, x, y, sparse=True, max_iter=3, min_instances_per_node=3)
    assert train(parts=2, transport=partial(InOrder, threads=2)).same_as(train())


def test_the_driver_receives_the_same_bytes_for_any_number_of_features():
    def bytes_a_round(width):
        x, y = wide_sample(width=width)
        stumps = {"max_iter": 5, "max_leaves": 2, "min_instances_per_node": 2}
        traffic = fit(x, y, sparse=True, transport=workers(3, hosts=3), **stumps).traffic
        return traffic.bytes_to_driver / traffic.rounds, traffic.bytes_moved

    (narrow, narrow_total), (wide, wide_total) = bytes_a_round(70), bytes_a_round(3000)
    assert wide == narrow
    assert wide_total > 1.3 * narrow_total


def wide_problem(**settings):
    chosen = TreeSettings(min_instances_per_node=1, **settings)
    return prepare(chunked(*wide_sample(width=3000), sparse=True), chosen)[0].problem


def drawn(columns, draw):
    return column_hashes(np.arange(columns), draw[KEY]) <= draw[LIMIT]


def test_shares_cover_the_sparse_columns_evenly():
    layout = wide_problem().layout
    firsts, stops, sizes = zip(
        *(layout.sparse_share(Share(n, n + 1, 4)) for n in range(4)), strict=True
    )
    assert (firsts[0], *firsts[1:]) == (0, *stops[:-1])
    assert sum(sizes) == layout.sparse_cells
    assert np.ptp(sizes) <= 2 * layout.widest


def test_a_tree_draws_exactly_its_share():
    problem = wide_problem(feature_fraction=0.3)
    sampler, columns = sampling.ColumnSampler(problem), len(problem.layout)
    for iteration in range(3):
        sampler.draw(iteration)
        assert drawn(columns, sampler.draws[0]).sum() == round(0.3 * columns)


@pytest.mark.parametrize(("counted", "slack"), [(10**6, 0), (10, 60)])
def test_a_node_draws_its_share_or_among_very_many_columns_about_that(counted, slack, monkeypatch):
    monkeypatch.setattr(sampling, "_COUNTED_COLUMNS", counted)
    problem = wide_problem(feature_subset_strategy="300")
    sampler, table = sampling.ColumnSampler(problem), np.zeros(2, nodes.NODE)
    batch = Batch.empty(2, sampler.draw_words)
    batch.sizes[SEARCHES], batch.searches["node"], table["key"] = 2, (0, 1), (1 << 20, 1 << 50)
    for step in sampler.steps(batch, table):
        step()
    first, second = (drawn(len(problem.layout), draw) for draw in batch.draws)
    assert abs(first.sum() - 300) <= slack
    assert (first & second).sum() < 2 * 300**2 / len(problem.layout)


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


def test_more_rows_than_a_shard_can_number_are_refused(monkeypatch):
    monkeypatch.setattr(scored_rows, "MOST_ROWS", 1000)
    with pytest.raises(FitError, match="Raise numWorkers"):
        fit(*wide_sample(width=5))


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
    bind(pool._subtract, merged, listed(second))()
    np.testing.assert_array_equal(merged[merged[:, COUNT] > 0], listed(first))


def test_limits_far_beyond_the_machine_cost_only_what_is_used():
    x = np.random.default_rng(0).normal(size=(20_000, 300))
    loose = {"max_leaves": 131_072, "min_instances_per_node": 1, "max_memory_in_mb": 1 << 20}
    assert len(fit(x, np.sign(x[:, 0]), max_iter=1, min_split_gain=100.0, **loose).trees) == 3
