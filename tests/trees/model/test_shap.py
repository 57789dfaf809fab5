"""SHAP values, leaves and the LightGBM export, against LightGBM and against the definition."""

from itertools import permutations

import lightgbm
import numpy as np
import pytest
import xgboost

from spark_hist_boost.trees.model.describe import importance_table
from spark_hist_boost.trees.model.ensemble import Ensemble, TreeNode
from spark_hist_boost.trees.model.formats.lightgbm import to_lightgbm
from spark_hist_boost.trees.model.formats.portable import Portable
from spark_hist_boost.trees.model.formats.xgboost_import import from_xgboost
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer
from tests.local import chunked, fit, sample, wide_sample

OBJECTIVES = {0: "regression", 2: "binary", 3: "multiclass"}


def explained(ensemble, x, sparse=False):
    """Return leaves (rows, trees), and contributions (rows, outputs, features and bias)."""
    (rows,), predictor = chunked(x, sparse=sparse), Predictor.of(ensemble)
    values = np.zeros((len(x), len(ensemble.initial_scores), x.shape[1] + 1))
    used = [*predictor.slots, -1]
    values[:, :, used] = Explainer.of(ensemble, predictor).contributions(rows.features)
    return predictor.leaves(rows.features).T, values


def exported(ensemble, classes, width):
    names = [f"feature {slot}" for slot in range(width)]
    return lightgbm.Booster(
        model_str=to_lightgbm(Portable(ensemble, OBJECTIVES[classes], width, names, []))
    )


@pytest.mark.parametrize(
    ("make", "classes", "params"),
    [
        (sample, 0, {"max_leaves": 150, "min_instances_per_node": 2}),
        (sample, 2, {"subsampling_rate": 0.5}),
        (sample, 3, {"split_method": "exact"}),
        (wide_sample, 2, {"min_instances_per_node": 3}),
        (sample, 3, {"min_split_gain": 1e9}),
    ],
)
def test_lightgbm_scores_and_explains_the_export_as_we_do(make, classes, params):
    x, y = make(classes=classes)
    x[::17, 4] = np.nan
    grown = fit(x, y, classify=classes > 0, categorical=[4], max_iter=5, **params)
    rng, x = np.random.default_rng(1), make(333, seed=1)[0]
    odd = rng.random(x.shape) < 0.05
    thresholds = grown.trees.threshold.dropna()
    x[odd] = rng.choice([np.nan, np.inf, -np.inf, 77, *thresholds[:9]], odd.sum())
    x[:, 4] = x[:, 4].round()
    booster = exported(grown.learner.ensemble(), classes, x.shape[1])
    leaves, values = explained(grown.learner.ensemble(), x, sparse=make is wide_sample)
    scores = booster.predict(x, raw_score=True).reshape(len(x), -1)
    np.testing.assert_allclose(scores, grown.scores(x).T, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(booster.predict(x, pred_leaf=True), leaves)
    theirs = booster.predict(x, pred_contrib=True).reshape(values.shape)
    np.testing.assert_allclose(values, theirs, rtol=0, atol=1e-9)
    np.testing.assert_allclose(values.sum(axis=2), scores, rtol=0, atol=1e-12)


def test_contributions_are_shapley_values():
    x, y = sample(500)
    x = np.nan_to_num(x[:, :4])
    grown = fit(x, y, max_iter=1, step_size=1)
    nodes = list(grown.trees.itertuples())

    def expected(row, known, node=nodes[0]):
        if node.feature < 0:
            return node.value
        left, right = nodes[node.left], nodes[node.right]
        if node.feature in known:
            return expected(row, known, left if row[node.feature] <= node.threshold else right)
        return (
            sum(expected(row, known, child) * child.count for child in (left, right)) / node.count
        )

    for row, values in zip(x[:5], explained(grown.learner.ensemble(), x[:5])[1], strict=True):
        shapley = np.zeros(4)
        for order in permutations(range(4)):
            shapley[list(order)] += np.diff([expected(row, order[:n]) for n in range(5)]) / 24
        np.testing.assert_allclose(values[0, :4], shapley, atol=1e-12)


def test_trees_that_go_on_from_xgboosts_add_their_contributions():
    x, y = sample(500)
    booster = xgboost.train({"max_depth": 3, "nthread": 1}, xgboost.DMatrix(x, y), 2)
    prior = from_xgboost(bytes(booster.save_raw("json"))).ensemble
    both = fit(x, y, prior=prior, max_iter=2).learner.ensemble()
    ours = [TreeNode(**node) for node in both.nodes.to_pylist() if node["tree"] >= 2]
    later = Ensemble.of([node._replace(tree=node.tree - 2) for node in ours], np.zeros(1), {})
    apart = explained(prior, x)[1] + explained(later, x)[1]
    np.testing.assert_allclose(explained(both, x)[1], apart, rtol=0, atol=1e-12)


def test_a_model_without_trees_is_all_bias():
    x, y = sample(100)
    ensemble = fit(x, y, max_iter=0).learner.ensemble()
    leaves, values = explained(ensemble, x)
    assert leaves.shape == (100, 0)
    np.testing.assert_allclose(values[0, 0], [0, 0, 0, 0, 0, y.mean()])
    np.testing.assert_allclose(exported(ensemble, 0, 5).predict(x), y.mean())


def test_importances_are_lightgbms():
    grown = fit(*sample(), max_iter=5)
    table, booster = importance_table(grown.trees, str), exported(grown.learner.ensemble(), 0, 5)
    assert table.gain.is_monotonic_decreasing
    np.testing.assert_allclose(table.gain, booster.feature_importance("gain")[table.feature], 1e-6)
    np.testing.assert_array_equal(table["count"], booster.feature_importance()[table.feature])
    assert table.cover.sum() == grown.trees.query("feature >= 0")["count"].sum()
