"""What a fit gives: values by their definitions, on extreme labels and on degenerate data."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

from spark_hist_boost import InputError
from spark_hist_boost.losses.classification import softmax
from tests.local import fit, sample


def test_gain_cover_and_value_follow_their_definitions():
    x, y = sample()
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    trees = fit(x, y, weights, max_iter=1, max_leaves=2, reg_lambda=3.0).trees
    root, values = trees.iloc[0], x[:, trees.feature[0]]
    left = np.where(np.isnan(values), root.missingLeft, values <= root.threshold)
    gradients = weights * (np.average(y, weights=weights) - y)
    g, h = (np.array([v.sum(), v[left].sum(), v[~left].sum()]) for v in (gradients, weights))
    assert root.gain == pytest.approx((g**2 / (h + 3)) @ [-1, 1, 1])
    assert trees.cover.tolist() == pytest.approx(h)
    assert trees.value.tolist() == pytest.approx(-0.1 * g / (h + 3))
    assert trees["count"].tolist() == [len(y), left.sum(), (~left).sum()]


@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_the_last_objective_is_the_predictors_loss_on_all_rows(rate):
    x, y = sample(classes=3)
    grown = fit(x, y, classify=True, categorical=[4], max_iter=7, subsampling_rate=rate)
    history = grown.learner.objective_history
    assert len(history) == 8
    assert history[0] == pytest.approx(np.log(3), abs=1e-5)
    assert history[-1] == pytest.approx(log_loss(y, softmax(grown.scores(x))[0].T), rel=1e-12)


def test_a_huge_label_does_not_round_the_other_rows_away():
    x, y = sample(5000)
    x[0, 0], y[0] = 99, 1e12
    x[1:, 0] = x[1:, 0].round(1)
    grown = fit(x, y, max_iter=30, step_size=1, min_instances_per_node=1)
    assert np.std(grown.scores(x)[0, 1:] - y[1:]) < 0.3 * np.std(y[1:])


@pytest.mark.parametrize("factor", [2.0**-300, 2.0**300])
def test_the_labels_scale_does_not_matter(factor):
    x, y = sample()
    scaled = fit(x, y * factor, max_iter=3).scores(x)
    np.testing.assert_array_equal(scaled / factor, fit(x, y, max_iter=3).scores(x))


@pytest.mark.parametrize(("factor", "step"), [(1e200, 0.1), (1e307, 0.1), (1.0, 1e30)])
def test_overflow_is_an_error_not_a_model(factor, step):
    x, y = sample()
    with pytest.raises(InputError, match="overflow"):
        fit(x, y * factor, step_size=step)


def test_separable_classes_keep_finite_scores():
    x = np.repeat([0.0, 1.0], 50)[:, None]
    grown = fit(x, x[:, 0], classify=True, max_iter=900, step_size=1, min_sum_hessian=0)
    # Damped, a score s grows by 50 e^-s / 1e-6 an iteration, so e^s reaches 900 * 5e7.
    np.testing.assert_allclose(grown.scores(x)[0] * (2 * x[:, 0] - 1), np.log(900 * 5e7), atol=0.1)


def test_nothing_to_split_on_gives_the_mean():
    y = np.arange(50.0)
    grown = fit(np.ones((50, 2)), y, max_iter=2)
    assert grown.trees.feature.tolist() == [-1, -1]
    assert grown.scores(np.zeros((1, 2))).tolist() == [[24.5]]


def test_rows_of_weight_zero_have_no_influence():
    x, y = sample()
    weights = np.arange(len(y)) % 3 * 1.0
    kept = weights > 0
    assert fit(x, y, weights, max_iter=3).same_as(fit(x[kept], y[kept], weights[kept], max_iter=3))
