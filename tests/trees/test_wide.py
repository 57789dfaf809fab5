"""Wide data: neither its layout nor where its histograms are merged may show in the model."""

from functools import partial

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost import FitError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.data import bins, profile
from spark_hist_boost.trees import owner
from spark_hist_boost.trees.hist.histogram import COUNT, KEY, Histogram, merge_cells
from spark_hist_boost.trees.train import program, sampling, scored_rows
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, fit, prepare, wide_sample

SAMPLED = {"subsampling_rate": 0.7, "feature_fraction": 0.6, "feature_subset_strategy": "0.5"}


def workers(count):
    return partial(LocalTransport, threads=count)


@pytest.fixture
def shared(monkeypatch):
    monkeypatch.setattr(program, "SHARED_FROM_BYTES", 0)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([0, 2, 3]),
    params=st.sampled_from([{}, SAMPLED, {"max_bins": 300}, {"max_bins": 3}]),
    min_rows=st.sampled_from([1, 5, 20]),
    dense_columns=st.booleans(),
    count=st.integers(1, 5),
    shared_from=st.sampled_from([0, 1 << 40]),
)
def test_sparse_storage_and_shared_owners_give_the_plain_model(
    seed, classes, params, min_rows, dense_columns, count, shared_from
):
    x, y = wide_sample(800, 300, seed, classes)
    x, categorical = (x, [4]) if dense_columns else (x[:, 25:], [])
    params = params | {"max_iter": 3, "min_instances_per_node": min_rows}
    train = partial(fit, classify=classes > 0, categorical=categorical, **params)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bins, "_FEW_COLUMNS", 10**6)
        patch.setattr(profile, "_NARROW", 10**6)
        plain = train(x, y)
    order = np.random.default_rng(seed).permutation(len(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bins, "_FEW_COLUMNS", 0)
        patch.setattr(program, "SHARED_FROM_BYTES", shared_from)
        wide = train(x[order], y[order], parts=3, sparse=True, transport=workers(count))
    assert wide.learner.program.problem.layout.has_sparse
    assert not plain.learner.program.problem.layout.has_sparse
    assert wide.same_as(plain)
    np.testing.assert_array_equal(wide.scores(x, sparse=True), plain.scores(x))


def test_sparse_trees_are_lightgbms():
    x, y = wide_sample(3000, 200)
    x = np.round(x[:, 5:] * 4)  # few enough values for a bin each, in both
    ours = fit(x, y, sparse=True, max_iter=3, max_leaves=12, min_instances_per_node=3)
    exact = {"min_data_in_bin": 1, "enable_bundle": False, "verbosity": -1, "num_leaves": 12}
    theirs = lightgbm.train(exact | {"min_data_in_leaf": 3}, lightgbm.Dataset(x, y), 3)
    assert ours.learner.program.problem.layout.has_sparse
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


def test_the_driver_receives_the_same_bytes_for_any_number_of_features(shared):
    def bytes_a_round(width):
        x, y = wide_sample(width=width)
        stumps = {"max_iter": 5, "max_leaves": 2, "min_instances_per_node": 2}
        traffic = fit(x, y, sparse=True, transport=workers(3), **stumps).traffic
        return traffic.bytes_to_driver / traffic.rounds, traffic.bytes_moved

    (narrow, narrow_total), (wide, wide_total) = bytes_a_round(70), bytes_a_round(3000)
    assert wide == narrow
    assert wide_total > 1.3 * narrow_total


@pytest.mark.parametrize("fraction", [1, 0.3])
def test_shares_cover_the_drawn_columns_evenly(fraction):
    chosen = TreeSettings(feature_fraction=fraction, min_instances_per_node=1)
    learner, _, _ = prepare(chunked(*wide_sample(width=3000), sparse=True), chosen)
    layout = learner.program.problem.layout
    for tree in range(3):
        draw = sampling.TreeSample(chosen, len(layout), tree).draw
        drawn = draw.takes(np.arange(len(layout)))
        assert drawn.sum() == round(fraction * len(layout))
        cells = np.maximum(layout.edge_counts, 1) * (drawn & layout.sparse)
        shares = layout.of_tree(np.array(draw)).shares(4)
        sizes = [cells[slice(*share.sparse_columns)].sum() for share in shares]
        assert sum(sizes) == cells.sum()
        assert np.ptp(sizes) <= 2 * cells.max()


def test_a_node_among_very_many_columns_draws_about_its_share():
    sample = sampling.TreeSample(TreeSettings(feature_subset_strategy="sqrt"), 10**6, 0)
    first, second = (sample.node_draw(path).takes(np.arange(10**6)) for path in (2, 3))
    assert 880 < first.sum() < 1120
    assert (first & second).sum() < 10


def test_past_the_memory_cap_parents_are_rebuilt(monkeypatch):
    kept, settle = [], owner.TreeOwner.settle

    def watched(self, request, merged):
        kept.append(sum(self._kept[node].nbytes for node in request["keep"]))
        return settle(self, request, merged)

    monkeypatch.setattr(owner.TreeOwner, "settle", watched)
    x = np.random.default_rng(0).normal(size=(3000, 60))
    train = partial(fit, x, x[:, :9].sum(axis=1), max_iter=2)
    free = train()
    assert max(kept) > 2 << 20
    for megabytes in (1, 0):
        kept.clear()
        assert train(max_memory_in_mb=megabytes).same_as(free)
        assert (megabytes << 19) <= max(kept) <= megabytes << 20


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

    def histogram(cells):
        return Histogram(cells[:, :KEY].sum(axis=0), np.empty((0, 3), np.int64), cells)

    merged = merge_cells(listed(first), listed(second))
    np.testing.assert_array_equal(merged, listed(first + second))
    rest = histogram(merged).less(histogram(listed(second))).cells
    np.testing.assert_array_equal(rest[rest[:, COUNT] > 0], listed(first))
    assert len(rest) <= len(listed(first)) * 4 / 3
