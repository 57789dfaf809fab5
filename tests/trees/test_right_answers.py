"""Data on which plain Newton boosting diverges, stalls or is biased, against the true values."""

from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_tweedie_deviance, roc_auc_score

from spark_hist_boost import InputError
from spark_hist_boost.losses.metrics import loss_metric
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import (
    AbsoluteLoss,
    GammaLoss,
    HuberLoss,
    PoissonLoss,
    QuantileLoss,
    SquaredLoss,
    TweedieLoss,
    regression_losses,
)
from tests.local import fit, sample

FOREST = {"boosting_type": "rf", "subsampling_rate": 0.8}
LOGARITHMIC = [PoissonLoss(), TweedieLoss(), GammaLoss()]
REGRESSION = regression_losses(level=0.9, delta=1.0, power=1.5)


def table(*runs):
    """Return x and y from runs of equal rows: their count, their feature and their label."""
    counts, x, y = np.array(runs, float).T
    return x.repeat(counts.astype(int))[:, None], y.repeat(counts.astype(int))


def predictions(fitted, x):
    x = np.array(x, float)
    return fitted.learner.problem.loss.predictions(fitted.scores(x.reshape(len(x), -1)))


def test_a_small_segment_of_a_rare_class_gets_its_rate():
    fitted = fit(*table((19_990, 0, 0), (10, 0, 1), (20, 1, 0), (20, 1, 1)), classify=True)
    assert predictions(fitted, [0, 1]) == pytest.approx([0.0005, 0.5], rel=0.01)
    assert (np.diff(fitted.learner.objective_history) <= 0).all()


def test_a_lone_segment_with_one_event_is_not_damped_away():
    fitted = fit(*table((19_990, 0, 0), (10, 0, 1), (19, 1, 0), (1, 1, 1)), classify=True)
    assert predictions(fitted, [0, 1]) == pytest.approx([0.0005, 0.05], rel=0.01)


def test_rare_amounts_among_noise_do_not_overfit_and_keep_their_segment():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 4))
    x[:, 3] = np.arange(len(x)) % 1000 == 0
    y = (rng.random(len(x)) < expit(x[:, 0] - 5.5)) * rng.exponential(1000, len(x))
    y[::1000] = 1000
    found = predictions(fit(x[:30_000], y[:30_000], loss=TweedieLoss()), x[30_000:])
    assert 500 < np.median(found[::1000]) < 1000  # from a start of 7
    rest = x[30_000:, 3] == 0
    held, constant = y[30_000:][rest], np.full(rest.sum(), y[x[:, 3] == 0].mean())
    deviance = partial(mean_tweedie_deviance, held, power=1.5)
    assert deviance(found[rest]) < 1.05 * deviance(constant)


def test_one_positive_in_a_thousand_is_learned():
    assert_learns_one_in_a_thousand(fit)


def assert_learns_one_in_a_thousand(fit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150_000, 5))
    signal = 1.5 * x[:, 0] + x[:, 1]
    chances = expit(signal + brentq(lambda c: expit(signal + c).mean() - 0.001, -20, 0))
    y = (rng.random(len(x)) < chances) * 1.0
    found, held = predictions(fit(x[:50_000], y[:50_000], classify=True), x[50_000:]), y[50_000:]
    assert roc_auc_score(held, found) > 0.8
    assert log_loss(held, found) < log_loss(held, np.full(len(held), 0.001))


def test_rare_classes_among_many_are_learned():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 3))
    chances = softmax(x @ rng.normal(size=(3, 5)) - [0, 0, 4, 6, 7], axis=1)
    y = (chances.cumsum(axis=1) < rng.random((len(x), 1))).sum(axis=1)
    shares = np.bincount(y[:5000]) / 5000
    found = predictions(fit(x[:5000], y[:5000] * 1.0, classify=True), x[5000:])
    assert shares.min() < 0.005
    assert log_loss(y[5000:], found) < 0.8 * log_loss(y[5000:], np.tile(shares, (5000, 1)))


@pytest.mark.parametrize("loss", LOGARITHMIC)
def test_a_rare_amount_gets_its_mean(loss):
    least = 1e-6 * isinstance(loss, GammaLoss)
    fitted = fit(*table((20_000, 0, least), (20, 1, 1)), loss=loss)
    assert predictions(fitted, [0, 1]) == pytest.approx([0, 1], rel=0.05, abs=1e-4)


@pytest.mark.parametrize("loss", [AbsoluteLoss(), *map(QuantileLoss, (0.01, 0.1, 0.5, 0.9, 0.99))])
def test_labels_that_tie_with_the_start_are_told_apart(loss):
    fitted = fit(*table((100, 0, 0), (100, 1, 10), (100, 2, 20)), loss=loss)
    assert predictions(fitted, [0, 1, 2]) == pytest.approx([0, 10, 20], abs=0.1)


@pytest.mark.parametrize("loss", [AbsoluteLoss(), HuberLoss(), *map(QuantileLoss, (0.1, 0.9))])
@pytest.mark.parametrize("mode", [{}, FOREST])
def test_every_level_of_a_stepped_label_is_reached(loss, mode):
    rng = np.random.default_rng(0)
    levels = rng.geometric(0.4, 3000).clip(max=6) * 1e6
    y = np.where(rng.random(3000) < 0.04, rng.choice(levels, 3000), levels)
    x = np.column_stack([levels, rng.normal(size=3000)])
    found = predictions(fit(x, y, loss=loss, **mode), x)
    for level in np.unique(levels):
        # The tolerance is a fifth of the distance between two levels.
        assert np.median(found[levels == level]) == pytest.approx(level, abs=2e5)


@pytest.mark.parametrize(
    ("loss", "sign"), [(AbsoluteLoss(), 1), (QuantileLoss(0.1), 1), (QuantileLoss(0.9), -1)]
)
def test_regions_whose_quantile_cannot_move_do_not_hide_one_whose_can(loss, sign):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 5))
    chances = expit(x[:, :4].sum(axis=1) - 1) * 0.8 * max(loss.level, 1 - loss.level)
    y = (rng.random(len(x)) < chances) * rng.exponential(10, len(x))
    x[:, 4], x[:25, 4], y[:25] = 0, 1, 50
    found = sign * predictions(fit(x, sign * y, loss=loss, max_leaves=8), x)
    assert found[:25] == pytest.approx(50, rel=0.02)
    assert np.median(found[25:]) == 0


@pytest.mark.parametrize("loss", [SquaredLoss(), *LOGARITHMIC])
def test_a_forest_estimates_the_mean(loss):
    fitted = fit(*table((950, 0, 1), (25, 1, 50), (25, 1, 150)), loss=loss, **FOREST)
    assert predictions(fitted, [0, 1]) == pytest.approx([1, 100], rel=0.01)


@pytest.mark.parametrize("loss", [PoissonLoss(), TweedieLoss(), TweedieLoss(1.9)])
def test_a_forest_estimates_the_mean_beside_zeros(loss):
    fitted = fit(*table((950, 0, 0), (50, 1, 100)), loss=loss, **FOREST)
    assert predictions(fitted, [0, 1]) == pytest.approx([0, 100], rel=0.02, abs=0.1)
    fitted = fit(*table((950, 0, 0), (100, 1, 1), (500, 2, 1e6)), loss=loss, **FOREST)
    assert predictions(fitted, [0, 1, 2]) == pytest.approx([0, 1, 1e6], rel=0.01, abs=0.1)


def test_a_forest_estimates_the_probability():
    runs = (891, 0, 0), (9, 0, 1), (50, 1, 0), (50, 1, 1)
    fitted = fit(*table(*runs), classify=True, **FOREST)
    assert predictions(fitted, [0, 1]) == pytest.approx([0.01, 0.5], rel=0.03)
    fitted = fit(*table(*runs, (100, 0, 2), (100, 1, 2)), classify=True, **FOREST)
    expected = [[0.891, 0.009, 0.1], [0.25, 0.25, 0.5]]
    np.testing.assert_allclose(predictions(fitted, [0, 1]), expected, rtol=0.04)


def test_a_forest_counts_weights_and_offsets():
    x, y = table((300, 0, 2), (300, 0, 0), (100, 1, 60))
    weights, exposures = np.where(y == 0, 3.0, 1.0), 1 + 9 * x[:, 0]
    fitted = fit(x, y, weights, offsets=np.log(exposures), loss=PoissonLoss(), **FOREST)
    assert predictions(fitted, [0, 1]) == pytest.approx([0.5, 6], rel=0.02)


def test_a_forest_of_rare_events_predicts_their_total():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 3))
    y = (rng.random(len(x)) < expit(x[:, 0] - 6)) * 1.0
    found = predictions(fit(x, y, classify=True, max_iter=40, **FOREST), x)
    assert found.sum() == pytest.approx(y.sum(), rel=0.03)


@pytest.mark.parametrize("unit", [2.0**-40, 2.0**30])
@pytest.mark.parametrize("kind", ["classes", "ranking", "squared", "quantile", "poisson"])
def test_the_unit_of_the_weights_changes_nothing(kind, unit):
    x, y = sample(600)
    grades = np.clip(np.rint(y), 0, 2)
    params = {
        "classes": {"classify": True},
        "ranking": {"loss": LambdaRank(), "groups": np.arange(len(y)) // 20, "offsets": x[:, 0]},
    }.get(kind) or {"loss": REGRESSION[kind]}
    params |= {"max_iter": 5, "categorical": [4], "min_instances_per_category": 10}
    plain, weighted = fit(x, grades, **params), fit(x, grades, np.full(len(y), unit), **params)
    np.testing.assert_allclose(weighted.scores(x), plain.scores(x), atol=1e-9)


def test_tiny_weights_give_the_unweighted_model():
    x, y = table((100, 0, 0), (100, 1, 1))
    assert predictions(fit(x, y, np.full(200, 1e-6)), [0, 1]) == pytest.approx([0, 1], abs=1e-4)


@pytest.mark.parametrize("loss", [SquaredLoss(), AbsoluteLoss()])
def test_light_rows_beside_heavy_ones_are_learned(loss):
    x, y = table((100, 0, 0), (100, 1, 1), (1000, 2, 5))
    fitted = fit(x, y, np.where(y == 5, 1, 1e-6), loss=loss)
    assert predictions(fitted, [0, 1, 2]) == pytest.approx([0, 1, 5], abs=0.01)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
@pytest.mark.parametrize("name", ["squared", "absolute", "poisson", "tweedie", "gamma"])
def test_the_unit_of_the_labels_only_scales_the_model(name, unit):
    x, y = sample(600)
    params = {"max_iter": 5, "categorical": [4], "min_instances_per_category": 10}
    plain, scaled = (
        fit(x, np.exp(y) * factor, loss=REGRESSION[name], **params) for factor in (1, unit)
    )
    np.testing.assert_allclose(predictions(scaled, x) / unit, predictions(plain, x), rtol=1e-8)


def test_gradients_too_small_to_square_are_an_error():
    with pytest.raises(InputError, match="Scale up the label"):
        fit(*table((100, 0, 0), (100, 1, 1e-200)))


def test_huge_labels_do_not_drown_the_rest_at_the_default_precision():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(101_000, 2))
    y = 1 + x[:, 0] / 10 + rng.normal(0, 0.02, len(x))
    usual = {"max_iter": 3, "max_leaves": 8}
    assert fit(x, y, **usual).same_as(fit(x, y, **usual, gradient_precision="low"))
    x[1], y[:2] = x[0], (1e9, -1e9)
    assert fit(x, y, **usual).same_as(fit(x, y, **usual, gradient_precision="full"))
    assert np.std((predictions(fit(x, y, max_leaves=8), x) - y)[2:]) < 0.022
    y[:70_000] = 1 + rng.choice([-1e5, 1e5], 70_000)
    assert fit(x, y, **usual).same_as(fit(x, y, **usual, gradient_precision="full"))


@pytest.mark.parametrize("warm", [False, True])
def test_no_tree_is_kept_if_each_harms_the_validation_rows(warm):
    x, y = table((100, 0, 0), (100, 1, 1), (50, 0, 1), (50, 1, 0))
    prior = fit(x[:200], y[:200], max_iter=int(warm))
    fitted = fit(
        x,
        y,
        held_out=np.arange(300) >= 200,
        metrics=[loss_metric(SquaredLoss())],
        early_stopping_rounds=3,
        prior=prior.learner.ensemble() if warm else None,
    )
    assert fitted.learner.metric_history.best_iteration == 0
    assert len(fitted.learner.objective_history) == 4
    assert fitted.trees.equals(prior.trees)
    assert predictions(fitted, x).tolist() == predictions(prior, x).tolist()


@settings(max_examples=40)
@example(kind="huber", seed=205627, skew=1.0, label_unit=1.0, weight_unit=1e-9)
@given(
    kind=st.sampled_from([*REGRESSION, "two classes", "four classes"]),
    seed=st.integers(0, 2**32),
    skew=st.floats(0, 4),
    label_unit=st.sampled_from([1e-9, 1.0, 1e9]),
    weight_unit=st.sampled_from([None, 1e-9, 1e6]),
)
def test_the_loss_falls_and_predictions_stay_within_reach(
    kind, seed, skew, label_unit, weight_unit
):
    """One large segment and some small ones, whose levels lie orders of magnitude apart."""
    rng = np.random.default_rng(seed)
    segments = np.repeat(np.arange(4), [rng.integers(500, 4000), *rng.integers(20, 60, 3)])
    x = np.column_stack([segments, rng.integers(0, 3, len(segments))]) * 1.0
    levels = np.append(-7.0, rng.normal(0, skew, 3))[segments]
    weights = weight_unit and weight_unit * rng.lognormal(size=len(x))
    if kind in REGRESSION:
        y = rng.poisson(np.exp(levels)) + (kind == "gamma") * rng.gamma(2, np.exp(levels))
        y[-1] += 1
        y, params = y * label_unit, {"loss": REGRESSION[kind]}
    else:
        y = (rng.random(len(x)) < expit(levels)) * (segments.clip(1) if "four" in kind else 1.0)
        y[-1] = 1
        y, params = y * 1.0, {"classify": True}
    fitted = fit(x, y, weights, max_iter=60, max_leaves=8, **params)
    history = np.array(fitted.learner.objective_history)
    assert (np.diff(history) <= 1e-9 * history[0]).all()
    if kind in REGRESSION:
        found = predictions(fitted, x)
        assert -0.2 * y.max() < found.min() <= found.max() < 1.2 * y.max()
    else:
        assert np.abs(fitted.scores(x)).max() < 30
    if kind not in ("absolute", "quantile"):  # whose best model may be the constant
        assert history[-1] < history[0]
