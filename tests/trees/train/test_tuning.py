"""Automatic mode without Spark."""

import numpy as np
import pytest
from scipy.special import expit

from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.losses.metrics import CLASS_METRICS, loss_metric, ndcg_metric
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import AbsoluteLoss, PoissonLoss, QuantileLoss, SquaredLoss
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.tuning import Tuner
from tests import local
from tests.local import sample, workers
from tests.trees.test_right_answers import assert_learns_one_in_a_thousand, predictions, table


def fit(*columns, **params):
    return local.fit(*columns, automatic=True, **params)


def chosen(fitted):
    return fitted.learner.problem.settings


def test_it_beats_the_fixed_defaults_and_trains_on_every_row():
    (x, y), (new_x, new_y) = sample(500), sample(5000, seed=1)
    automatic, fixed = (train(x, y, categorical=[4]) for train in (fit, local.fit))
    errors = [np.std(fitted.scores(new_x)[0] - new_y) for fitted in (automatic, fixed)]
    assert errors[0] < 0.9 * errors[1]
    assert automatic.learner.problem.rows == 500


@pytest.mark.slow
@pytest.mark.parametrize("is_discrete", [False, True])
def test_the_choices_are_the_same_on_any_cluster(is_discrete):
    x, y = sample(300, classes=2)
    x, order = np.sign(x) if is_discrete else x, np.random.default_rng(0).permutation(300)
    params = {"classify": True, "max_leaves": 4, "max_thresholds": 3}
    one = fit(x, y, **params)
    other = fit(x[order], y[order], parts=4, transport=workers(2, can_link=False), **params)
    assert chosen(one) == chosen(other)
    assert chosen(one).max_iter > 0
    assert (chosen(one).max_leaves, chosen(one).max_thresholds) == (4, 3)
    assert one.same_as(other)


@pytest.mark.parametrize("copies", [1, 5])
def test_noise_gives_about_a_constant(copies):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1000, 5)), rng.integers(0, 2, 1000) * 1.0
    fitted = fit(np.tile(x, (copies, 1)), np.tile(y, copies), classify=True)
    assert predictions(fitted, x).std() < 0.03


@pytest.mark.parametrize("rows", [1, 2, 5, 20])
def test_few_rows_give_a_sensible_model(rows):
    x = np.arange(rows * 1.0)[:, None]
    errors = predictions(fit(x, x[:, 0]), x) - x[:, 0]
    assert np.abs(errors).max() <= (rows - 1) / (2 if rows < 20 else 8)


def test_one_class_needs_no_tree():
    x, _ = sample(50)
    assert chosen(fit(x, np.ones(50), classify=True)).max_iter == 0


def test_an_area_is_measured_on_the_folds_that_have_both_classes():
    x = np.arange(60.0)[:, None]
    fitted = fit(x, (x[:, 0] > 56) * 1.0, classify=True, metrics=[CLASS_METRICS["auc"]])
    assert np.ptp(predictions(fitted, [0, 59])) > 0


def test_trials_measure_the_weighted_classes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 1))
    y = (rng.random(4000) < expit(x[:, 0] - 3)) * 1.0
    ratio = (1 - y.mean()) / y.mean()
    found = predictions(fit(x, y, classify=True, class_weights=[1, ratio]), x)
    assert np.abs(found - expit(x[:, 0] - 3 + np.log(ratio))).mean() < 0.06


def test_the_users_validation_rows_decide_where_it_stops():
    x, y = sample(900)
    rmse, held = loss_metric(SquaredLoss()), np.arange(900) >= 600
    fitted = fit(x, y, held_out=held, metrics=[rmse])
    history = fitted.learner.metric_history.values["rmse"]
    assert 0 < fitted.learner.kept_iterations == np.argmin(history)
    y[held] *= -1
    assert fit(x, y, held_out=held, metrics=[rmse]).learner.kept_iterations < 5


@pytest.mark.parametrize("queries", [1, 40])
def test_queries_are_held_out_whole(queries):
    x, y = sample(400, classes=3)
    params = {"loss": LambdaRank(), "metrics": [ndcg_metric("ndcg@10")]}
    fitted = fit(x, y, groups=np.arange(400) % queries, **params)
    assert (chosen(fitted).step_size == 0.1) == (queries == 1)  # One query cannot be divided.
    assert np.corrcoef(fitted.scores(x)[0], y)[0, 1] > 0.3


@pytest.mark.slow
def test_tied_labels_and_tiny_weights_reach_their_values():
    x, y = table((100, 0, 0), (100, 1, 10))
    for params in {"loss": QuantileLoss(0.9)}, {"weights": np.full(200, 1e-6)}:
        assert predictions(fit(x, y, **params), [0, 1]) == pytest.approx([0, 10], abs=0.01)


def test_outliers_do_not_hide_the_gains_of_a_robust_loss():
    x, y = table((200, 0, 0), (200, 1, 10), (10, 0, 1e9), (10, 1, -1e9))
    found = predictions(fit(x, y, loss=AbsoluteLoss()), [0, 1])
    assert found == pytest.approx([0, 10], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_small_segment_of_a_rare_class_gets_its_rate(seed):
    x, y = table((19_990, 0, 0), (10, 0, 1), (20, 1, 0), (20, 1, 1))
    found = predictions(fit(x, y, classify=True, seed=seed), [0, 1])
    assert found == pytest.approx([0.0005, 0.5], rel=0.05)


@pytest.mark.slow
def test_a_rare_count_gets_its_mean():
    fitted = fit(*table((20_000, 0, 0), (20, 1, 1)), loss=PoissonLoss())
    assert predictions(fitted, [0, 1]) == pytest.approx([0, 1], abs=0.01)


@pytest.mark.slow
def test_one_positive_in_a_thousand_is_learned():
    assert_learns_one_in_a_thousand(fit)


@pytest.mark.slow
def test_two_huge_labels_do_not_drown_the_rest():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(101_000, 2))
    y = 1 + x[:, 0] / 10 + rng.normal(0, 0.02, len(x))
    x[1], y[:2] = x[0], (1e9, -1e9)
    assert np.std((predictions(fit(x, y), x) - y)[2:]) < 0.022


def test_the_budget_does_not_depend_on_how_the_rows_are_stored():
    x = np.zeros((2000, 2000))
    x[:, :3], y = sample()[0][:, :3], np.ones(2000)
    tuners = []
    for sparse in False, True:
        dataset = local.chunked(x, y, sparse=sparse)
        data = TrainingSet(dataset, Schema(), LabelMean, 255)
        objective = Objective.of_numbers(SquaredLoss(), dataset, data.stats)
        tuners.append(Tuner(Holdout(data, None), TreeSettings(), (), objective, None))
    assert len({(tuner._most, tuner._left, tuner._step) for tuner in tuners}) == 1
