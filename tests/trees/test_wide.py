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
from spark_hist_boost.trees.train import scored_rows
from tests.local import fit, wide_sample, workers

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
    x = np.round(x[:, 5:] * 4)  # few enough values for a bin step, in both
    ours = fit(x, y, sparse=True, max_iter=3, max_leaves=12, min_instances_per_node=3)
    exact = {"min_data_in_bin": 1, "enable_bundle": False, "verbosity": -1, "num_leaves": 12}
    theirs = lightgbm.train(exact | {"min_data_in_leaf": 3}, lightgbm.Dataset(x, y), 3)
    assert ours.learner.strategy.problem.layout.has_sparse
    np.testing.assert_allclose(ours.scores(x, sparse=True)[0], theirs.predict(x), atol=1e-5)


def test_the_declared_width_costs_nothing():
    x, y = wide_sample()
    spread = (2**31 - 1) // x.shape[1]
    narrow, wide = (fit(x, y, sparse=step, parts=2, max_iter=3) for step in (1, spread))
    splits = narrow.trees.feature >= 0
    assert (wide.trees.feature[splits] == narrow.trees.feature[splits] * spread).all()
    np.testing.assert_array_equal(wide.scores(x, sparse=spread), narrow.scores(x))
    assert wide.traffic.bytes_moved == narrow.traffic.bytes_moved


def test_workers_with_different_features_agree():
    x, y = wide_sample()
    x[:700, 5:200], x[700:, 200:] = 0, 0

    class InOrder(LocalTransport):
        def _build_workers(self, strategy, count):
            return [
                LocalTransport([block])._build_workers(strategy, 1)[0] for block in self._blocks
            ]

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


def test_more_rows_than_a_shard_can_number_are_refused(monkeypatch):
    monkeypatch.setattr(scored_rows, "MOST_ROWS", 1000)
    with pytest.raises(FitError, match="Raise numWorkers"):
        fit(*wide_sample(width=5))
