"""The trees against LightGBM and a naive grower, on data that binning cannot disturb."""

from dataclasses import asdict

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import fit, sample

# A feature with no gain in a parent is not tried in LightGBM's children, so under an L1 penalty or
# a least gain it misses splits. The naive grower checks those two.
LIGHTGBM_NAMES = {
    "max_leaves": "num_leaves",
    "max_depth": "max_depth",
    "min_instances_per_node": "min_data_in_leaf",
    "min_sum_hessian": "min_sum_hessian_in_leaf",
    "reg_lambda": "lambda_l2",
    "step_size": "learning_rate",
    "max_categories_per_split": "max_cat_threshold",
    "min_instances_per_category": "min_data_per_group",
    "category_smoothing": "cat_smooth",
    "category_reg_lambda": "cat_l2",
}


def assert_as_lightgbm(x, y, objective, weights=None, categorical=(), **settings):
    params = {LIGHTGBM_NAMES[name]: value for name, value in settings.items()}
    params |= {"objective": objective, "verbose": -1, "min_data_in_bin": 1, "num_threads": 1}
    params["num_class"] = len(set(y)) if objective == "multiclass" else 1
    data = lightgbm.Dataset(x, y, weight=weights, categorical_feature=list(categorical))
    expected = lightgbm.train(params, data, 8).predict(x, raw_score=True)
    classify = objective != "regression"
    settings["target_encoding_threshold"] = 0  # LightGBM only groups categories.
    ours = fit(x, y, weights, classify=classify, categorical=categorical, max_iter=8, **settings)
    np.testing.assert_allclose(ours.scores(x).T.squeeze(), expected, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_leaves": 100, "max_depth": 4, "step_size": 0.5},
        {"max_leaves": 2},
        {"reg_lambda": 30.0, "max_leaves": 10},
        {"min_instances_per_node": 150},
        {"min_sum_hessian": 90.5},
    ],
)
def test_regression_equals_lightgbm(settings):
    x, y = sample(3000)
    assert_as_lightgbm(x.round(1), y, "regression", **settings)


@pytest.mark.parametrize(
    ("objective", "classes"), [("regression", 0), ("binary", 2), ("multiclass", 3)]
)
def test_weighted_fits_equal_lightgbm(objective, classes):
    x, y = sample(3000, classes=classes)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(y))
    # LightGBM estimates row counts from hessians, so only the hessian limit is comparable.
    limits = {"min_instances_per_node": 1, "min_sum_hessian": 15.0, "max_leaves": 12}
    assert_as_lightgbm(x.round(1), y, objective, weights, **limits)


@pytest.mark.parametrize(
    ("categories", "settings"),
    [
        (3, {}),
        (40, {}),
        (70, {}),  # with more, LightGBM gives the rarest no bin
        (40, {"max_categories_per_split": 3, "min_instances_per_category": 10}),
        (40, {"category_smoothing": 60.0, "category_reg_lambda": 200.0}),
    ],
)
def test_categorical_splits_equal_lightgbm(categories, settings):
    rng = np.random.default_rng(2)
    x = np.column_stack([rng.integers(0, categories, 8000), rng.normal(size=8000).round(1)])
    y = rng.normal(size=categories)[x[:, 0].astype(int)] * (1 + x[:, 1]) + rng.normal(size=8000)
    assert_as_lightgbm(x, y, "regression", categorical=[0], max_leaves=8, **settings)


def shrunk_sum(values, settings):
    return np.sign(values.sum()) * max(abs(values.sum()) - settings.reg_alpha, 0)


def naive_leaves(x, y, settings):
    """Try every threshold and both sides for missing values, splitting the best leaf each time."""

    def best_split(rows):
        def score(part):
            return shrunk_sum(y[part], settings) ** 2 / (len(part) + settings.reg_lambda)

        options = [(settings.min_split_gain, None, None)]
        for values in x[rows].T:
            for threshold in np.unique(values[~np.isnan(values)]):
                for left in values <= threshold, ~(values > threshold):
                    if min(left.sum(), (~left).sum()) >= settings.min_instances_per_node:
                        gain = score(rows[left]) + score(rows[~left]) - score(rows)
                        options.append((gain, rows[left], rows[~left]))
        return max(options, key=lambda option: option[0])

    leaves = [np.arange(len(y))]
    while len(leaves) < settings.max_leaves:
        splits = [best_split(leaf) for leaf in leaves]
        best = max(range(len(leaves)), key=lambda leaf: splits[leaf][0])
        if splits[best][1] is None:
            break
        leaves[best : best + 1] = splits[best][1:]
    return leaves


@given(
    st.integers(0, 10**6),
    st.builds(
        TreeSettings,
        max_iter=st.just(1),
        max_leaves=st.integers(2, 12),
        min_instances_per_node=st.integers(1, 8),
        min_split_gain=st.sampled_from([1e-9, 1.5]),
        reg_lambda=st.sampled_from([0.0, 2.0]),
        reg_alpha=st.sampled_from([0.0, 0.7]),
    ),
)
def test_a_tree_equals_the_naive_best_first_one(seed, settings):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-3, 4, (60, 3)) * 1.0, rng.normal(size=60)
    x[rng.random(x.shape) < 0.15] = np.nan
    ours, residuals = fit(x, y, **asdict(settings)), y - y.mean()
    leaves, scores = naive_leaves(x, residuals, settings), ours.scores(x)[0]
    for leaf in leaves:
        step = shrunk_sum(residuals[leaf], settings) / (len(leaf) + settings.reg_lambda)
        np.testing.assert_allclose(scores[leaf], y.mean() + 0.1 * step, atol=1e-12)
    assert sorted(ours.trees.query("feature < 0")["count"]) == sorted(map(len, leaves))
