"""What the losses and boosting modes compute, against LightGBM and against plain NumPy."""

import lightgbm
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import huber

from spark_hist_boost import InputError
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import (
    AbsoluteLoss,
    GammaLoss,
    HuberLoss,
    PoissonLoss,
    QuantileLoss,
    SquaredLoss,
    TweedieLoss,
)
from spark_hist_boost.trees.model.predictor import Predictor
from tests.local import chunked, fit, sample

RNG = np.random.default_rng(0)
X = RNG.integers(1, 30, (1500, 4)).astype(float)  # so few values that both libraries bin alike
SIGNAL = np.sin(X[:, 0] / 5) + X[:, 1] * X[:, 2] / 600 - X[:, 3] / 40
COUNTS = RNG.poisson(np.exp(SIGNAL)).astype(float)
AMOUNTS = RNG.gamma(2, np.exp(SIGNAL)).astype(np.float32).astype(float)
WEIGHTS, OFFSETS = RNG.integers(1, 4, len(X)).astype(float), RNG.normal(0, 0.5, len(X))


def lightgbm_scores(y, params, **data):
    usual = {"num_leaves": 8, "verbosity": -1, "num_threads": 1, "min_data_in_bin": 1}
    booster = lightgbm.train(usual | params, lightgbm.Dataset(X, y, **data), 5)
    return booster.predict(X, raw_score=True)


def leaves_of(fitted, x, tree):
    predictor = Predictor.of(fitted.learner.ensemble())
    return predictor.leaves(chunked(x).chunks[0].features)[tree]


@pytest.mark.parametrize(
    ("y", "ours", "theirs"),
    [
        (COUNTS, {"loss": PoissonLoss()}, {"objective": "poisson", "poisson_max_delta_step": 1e-9}),
        (AMOUNTS, {"loss": GammaLoss()}, {"objective": "gamma"}),
        (
            COUNTS,
            {"loss": TweedieLoss(1.3)},
            {"objective": "tweedie", "tweedie_variance_power": 1.3},
        ),
        (AMOUNTS, {"max_leaf_step": 1.5}, {"max_delta_step": 1.5}),
        (
            AMOUNTS,
            {"interaction_constraints": [[0, 1], [1, 2, 3]]},
            {"interaction_constraints": [[0, 1], [1, 2, 3]]},
        ),
    ],
)
def test_scores_equal_lightgbms(y, ours, theirs):
    # LightGBM estimates row counts from hessians, so the limit is put on those.
    fitted = fit(
        X,
        y,
        WEIGHTS,
        max_iter=5,
        max_leaves=8,
        min_instances_per_node=1,
        min_sum_hessian=30.5,
        **ours,
    )
    limits = {"min_data_in_leaf": 0, "min_sum_hessian_in_leaf": 30.5}
    expected = lightgbm_scores(y, theirs | limits, weight=WEIGHTS)
    np.testing.assert_allclose(fitted.scores(X)[0], expected, atol=1e-5)


def test_ranking_scores_equal_lightgbms():
    """Offsets break the ties, which LightGBM leaves in the order of the file."""
    grades, groups = np.minimum(COUNTS, 4), np.arange(len(X)) // 50
    ours = {"max_iter": 5, "max_leaves": 8, "min_instances_per_node": 1, "min_sum_hessian": 1.0}
    fitted = fit(X, grades, loss=LambdaRank(10), groups=groups, offsets=OFFSETS, **ours)
    theirs = {
        "objective": "lambdarank",
        "lambdarank_truncation_level": 10,
        "min_data_in_leaf": 0,
        "min_sum_hessian_in_leaf": 1.0,
    }
    expected = lightgbm_scores(grades, theirs, group=np.bincount(groups), init_score=OFFSETS)
    np.testing.assert_allclose(fitted.scores(X)[0], expected, atol=1e-4)  # it tabulates the sigmoid


@pytest.mark.parametrize("loss", [AbsoluteLoss(), QuantileLoss(0.75)])
def test_leaves_are_exact_quantiles_of_their_residuals(loss):
    x, y = sample(20_000)
    weights, offsets = np.arange(len(y)) % 3 + 1, np.cos(np.arange(len(y)))
    fitted = fit(x, y, weights * 1.0, offsets=offsets, loss=loss, max_iter=1, max_leaves=5, parts=3)

    def quantile(values, repeats):
        return np.quantile(values.repeat(repeats), loss.level, method="averaged_inverted_cdf")

    start = quantile(y - offsets, weights)
    assert fitted.trees.initialScore[0] == pytest.approx(start, rel=1e-14)
    leaves, values = leaves_of(fitted, x, 0), fitted.trees.query("feature < 0").value
    for leaf, value in enumerate(values):
        residuals, repeats = (y - (start + offsets))[leaves == leaf], weights[leaves == leaf]
        assert value == pytest.approx(0.1 * quantile(residuals, repeats), rel=1e-12)
    assert len(values) == 5


@pytest.mark.parametrize("delta", [0.01, 1.0, 100.0])
def test_huber_reaches_its_minimum_on_skewed_labels(delta):
    rng, segments = np.random.default_rng(0), np.arange(3000) % 3
    y = rng.gamma(0.5, 4, 3000) * np.array([1, -1, 3])[segments] + 20 * segments
    weights = rng.integers(1, 4, 3000) * 1.0
    fitted = fit(segments[:, None] * 1.0, y, weights, loss=HuberLoss(delta), step_size=0.3)

    def slope(score, rows):
        return weights[rows] @ (y[rows] - score).clip(-delta, delta)

    best = [brentq(slope, -99, 99, args=(segments == segment,)) for segment in range(3)]
    least = np.average(huber(delta, y - np.array(best)[segments]), weights=weights)
    assert fitted.learner.objective_history[-1] == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("loss", [SquaredLoss(), PoissonLoss(), GammaLoss(), TweedieLoss()])
def test_the_initial_score_is_the_best_constant_beside_the_offsets(loss):
    start = fit(X, AMOUNTS, WEIGHTS, offsets=OFFSETS, loss=loss, max_iter=0).scores(X)
    assert loss.derivatives(start + OFFSETS, AMOUNTS).gradients @ WEIGHTS == pytest.approx(
        0, abs=1e-8
    )


def test_a_constant_offset_only_moves_the_log_odds():
    y, settings = (COUNTS > 1) * 1.0, {"classify": True, "max_iter": 3}
    shifted = fit(X, y, offsets=np.full(len(X), -7.0), **settings).scores(X)
    np.testing.assert_allclose(shifted - 7, fit(X, y, **settings).scores(X), atol=1e-9)


def test_class_weights_are_row_weights():
    y, factors = np.minimum(COUNTS, 2), np.array([1.0, 0.5, 3.0])
    by_class = fit(X, y, WEIGHTS, classify=True, class_weights=factors.tolist(), max_iter=3)
    assert by_class.same_as(fit(X, y, WEIGHTS * factors[y.astype(int)], classify=True, max_iter=3))


def test_a_forest_is_the_mean_of_trees_that_fit_the_labels():
    fitted = fit(X, AMOUNTS, boosting_type="rf", feature_fraction=0.5, max_iter=4, max_leaves=6)
    means = []
    for leaves in (leaves_of(fitted, X, tree).astype(int) for tree in range(4)):
        means.append((np.bincount(leaves, AMOUNTS) / np.bincount(leaves))[leaves])
    np.testing.assert_allclose(fitted.scores(X)[0], np.mean(means, axis=0))
    loss = np.mean((fitted.scores(X)[0] - AMOUNTS) ** 2) / 2
    assert fitted.learner.objective_history[-1] == pytest.approx(loss)


def test_goss_keeps_the_top_rows_and_scales_up_a_sample_of_the_rest():
    x, y = sample(20_000)
    fitted = fit(
        x, y, boosting_type="goss", top_rate=0.1, other_rate=0.2, step_size=0.5, max_iter=4
    )
    roots = fitted.trees.query("node == 0")
    assert roots["count"].tolist()[:2] == [20_000] * 2
    np.testing.assert_allclose(roots["count"][2:], 6000, rtol=0.03)
    np.testing.assert_allclose(roots.cover, 20_000, rtol=0.04)
    top_rows = (4.5 * roots["count"] - roots.cover)[2:] / 3.5  # the others count 4.5 times
    np.testing.assert_allclose(top_rows, 2000, rtol=0.01)


def test_python_losses_give_the_built_in_trees():
    def softmax(labels, scores):
        shares = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
        return shares - np.eye(3)[labels.astype(int)], 1.5 * shares * (1 - shares)

    y, settings = np.minimum(COUNTS, 2), {"classify": True, "max_iter": 3, "max_leaves": 4}
    in_python, built_in = (
        fit(X, y, WEIGHTS, **settings | loss) for loss in ({"loss": softmax}, {})
    )
    np.testing.assert_allclose(in_python.scores(X), built_in.scores(X), atol=1e-10)


@pytest.mark.parametrize("learner", [{}, {"tree_learner": "voting"}, {"split_method": "exact"}])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda y, s: 1 / 0, "ZeroDivisionError"),
        (lambda y, s: (s - y, 1.0), r"hessians of shape \(\)"),
        (lambda y, s: (s - y, -np.ones(len(y))), "negative hessians"),
        (lambda y, s: (s + np.nan, y), "gradients that are NaN"),
    ],
)
def test_a_faulty_python_loss_is_named(function, cause, learner):
    with pytest.raises(InputError, match=f"function in lossType failed.*{cause}"):
        fit(X, AMOUNTS, loss=PythonLoss(function, SquaredLoss()), **learner)
