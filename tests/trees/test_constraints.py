"""Monotone constraints, interaction constraints and the cap on a leaf's step."""

import numpy as np
import pytest
import xgboost

from spark_hist_boost.losses.regression import AbsoluteLoss, SquaredLoss
from tests.local import fit, wide_sample

LEARNERS = [{}, {"tree_learner": "voting"}, {"split_method": "exact"}]


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("loss", [SquaredLoss(), AbsoluteLoss()])
def test_scores_are_monotone_in_dense_and_sparse_features(learner, loss):
    x, y = wide_sample(width=80)
    y = 1000 * (y + np.sin(3 * x[:, 0]) + x[:, 0] - np.nan_to_num(x[:, 7] * 3))
    directions = [(0, 1), (3, -1), (7, -1)]
    settings = {"loss": loss, "max_iter": 15, "min_instances_per_node": 5, "categorical": [4]}

    def moves(fitted, slot):
        swept = x[:60].repeat(41, axis=0)
        swept[:, slot] = np.tile(np.linspace(-3, 3, 41), 60)
        return np.diff(fitted.scores(swept).reshape(60, 41))

    free, bound = (
        fit(x, y, monotone_constraints=given, **settings | learner) for given in ([], directions)
    )
    for slot, direction in directions:
        assert (direction * moves(bound, slot)).min() >= 0
    assert moves(free, 0).min() < 0 < moves(free, 3).max()
    assert moves(bound, 0).max() > 10 < -moves(bound, 7).min()


def test_monotone_trees_equal_xgboosts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 3)).astype(np.float32).astype(float)
    y = np.sin(3 * x[:, 0]) + x[:, 0] - x[:, 1] * np.abs(x[:, 2]) + rng.normal(0, 0.2, 800)
    ours = {
        "max_iter": 3,
        "max_depth": 4,
        "min_instances_per_node": 10,
        "reg_lambda": 1.0,
        "min_split_gain": 0.01,
    }
    fitted = fit(x, y, monotone_constraints=[(0, 1), (1, -1)], split_method="exact", **ours)
    theirs = xgboost.XGBRegressor(
        n_estimators=3,
        max_depth=4,
        min_child_weight=10,
        learning_rate=0.1,
        gamma=0.01,
        max_bin=1024,
        monotone_constraints=(1, -1, 0),
        base_score=y.mean(),
        n_jobs=1,
    )
    np.testing.assert_allclose(fitted.scores(x)[0], theirs.fit(x, y).predict(x), atol=1e-5)


def paths(trees):
    """Yield the features on the way to each leaf."""
    for _, tree in trees.groupby("tree"):
        used = {0: frozenset()}
        for node in tree.itertuples():
            if node.feature < 0:
                yield used[node.node]
            used[node.left] = used[node.right] = used[node.node] | {node.feature}


@pytest.mark.parametrize(
    "learner", [*LEARNERS, {"feature_fraction": 0.6, "feature_subset_strategy": "sqrt"}]
)
def test_features_meet_only_within_a_group(learner):
    x, y = wide_sample(width=80)
    groups = [{0, 1}, {1, 2, 4}, {3, 5, 6, 8}]
    fitted = fit(
        x,
        y,
        interaction_constraints=list(map(list, groups)),
        categorical=[4],
        max_iter=40,
        **learner,
    )
    found = set(paths(fitted.trees))
    assert all(len(path) < 2 or any(path <= group for group in groups) for path in found)
    assert any(len(path) > 1 for path in found)
    assert any(path - set().union(*groups) for path in found)  # the others are used, alone


@pytest.mark.parametrize("loss", [SquaredLoss(), AbsoluteLoss()])
def test_leaf_steps_are_capped(loss):
    x, y = wide_sample(width=80)
    values = fit(x, 100 * y, loss=loss, max_leaf_step=20.0, max_iter=3).trees.value
    assert values.abs().max() == 2.0 > values.abs().min()
