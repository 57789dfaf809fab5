"""A loss that follows the recipe in `losses/regression.py` works with no other edit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

from spark_hist_boost import HistBoostEvaluator, HistBoostRegressionModel, HistBoostRegressor
from spark_hist_boost.losses import regression
from spark_hist_boost.losses.elementary import exp_of, root_of
from spark_hist_boost.losses.regression import LogLinkLoss, RegressionLoss, regression_losses
from tests.local import fit, workers

RNG = np.random.default_rng(0)
SEGMENTS = np.arange(600) % 3
X = SEGMENTS[:, None] * 1.0
Y = RNG.gamma(2, 1 + SEGMENTS) * np.where(RNG.random(600) < 0.05, 30, 1)  # with outliers
WEIGHTS, OFFSETS = RNG.integers(1, 4, 600) * 1.0, RNG.normal(0, 0.5, 600)


def _pseudo_huber(score, label, delta):
    error = score - label
    root = root_of(1.0 + error * error / (delta * delta))
    return error / root, 1.0 / root, error * error / (1.0 + root)


@dataclass(frozen=True)
class PseudoHuberLoss(RegressionLoss):
    name = "pseudohuber"
    formula = _pseudo_huber
    delta: float = 1.0


def _relative(score, label, _):
    ratio, inverse = label * exp_of(-score), exp_of(score) / label
    return inverse - ratio, inverse + ratio, np.maximum(inverse + ratio - 2.0, 0.0)


class RelativeLoss(LogLinkLoss):
    """The least product relative error, whose best constant is not the mean."""

    name = "relative"
    formula = _relative


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    listed = [*regression.REGRESSION_LOSSES, PseudoHuberLoss, RelativeLoss]
    monkeypatch.setattr(regression, "REGRESSION_LOSSES", listed)


def best_score(name, labels, weights=1.0, offsets=0.0):
    """Return the optimum, without the formulas above. The pseudo-Huber loss has a delta of 2."""
    if name == "relative":
        ratios = labels / np.exp(offsets)
        return np.log(np.sum(weights * ratios) / np.sum(weights / ratios)) / 2

    def slope(score):
        errors = score + offsets - labels
        return np.sum(weights * errors / np.hypot(2, errors))

    return brentq(slope, labels.min(), labels.max())


def best_by_segment(name):
    return np.array([best_score(name, Y[segment == SEGMENTS]) for segment in range(3)])[SEGMENTS]


NAMES = ["pseudohuber", "relative"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("unit", [1, 1e6])
def test_the_initial_score_is_the_best_constant_on_any_workers(name, unit):
    settings = {"loss": regression_losses(delta=2)[name], "offsets": OFFSETS, "max_iter": 0}
    start = fit(X, Y * unit, WEIGHTS, **settings).scores(X)[0, 0]
    assert start == pytest.approx(best_score(name, Y * unit, WEIGHTS, OFFSETS), rel=1e-5)
    assert fit(X, Y * unit, WEIGHTS, parts=3, **settings).scores(X)[0, 0] == start


@pytest.mark.parametrize("name", NAMES)
def test_boosting_reaches_each_segments_optimum(name):
    loss = regression_losses(delta=2)[name]
    fitted = fit(X, Y, loss=loss, max_iter=40, step_size=0.7, transport=workers(2))
    np.testing.assert_allclose(fitted.scores(X)[0], best_by_segment(name), rtol=1e-4)


def test_a_forest_under_a_new_link_predicts_the_means():
    fitted = fit(X, Y, loss=RelativeLoss(), boosting_type="rf", feature_fraction=0.9, max_iter=2)
    means = np.bincount(SEGMENTS, Y) / np.bincount(SEGMENTS)
    np.testing.assert_allclose(np.exp(fitted.scores(X)[0]), means[SEGMENTS], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_name_works_in_the_estimator_the_evaluator_and_a_saved_model(spark, tmp_path, name):
    table = pd.DataFrame({"x": SEGMENTS, "label": Y})
    rows = spark.createDataFrame(pd.concat([table.assign(held=held) for held in (False, True)]))
    params = {"lossType": name, "huberDelta": 2.0, "maxIter": 40, "stepSize": 0.7}
    estimator = HistBoostRegressor(featuresCols=["x"], validationIndicatorCol="held", **params)
    estimator.fit(rows).save(str(tmp_path / "model"))
    model = HistBoostRegressionModel.load(str(tmp_path / "model"))
    expected = np.exp(best_by_segment(name)) if name == "relative" else best_by_segment(name)
    np.testing.assert_allclose(model.scoreLocal(table)["prediction"], expected, rtol=1e-3)
    value = HistBoostEvaluator(metricName=name, huberDelta=2.0).evaluate(model.transform(rows))
    assert value == pytest.approx(model.metricHistory[name][-1], rel=1e-12)
