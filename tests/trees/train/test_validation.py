from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from spark_hist_boost import InputError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.losses.classification import softmax
from spark_hist_boost.losses.custom import custom_metric
from spark_hist_boost.losses.metrics import CLASS_METRICS, loss_metric, ndcg_metric
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import PoissonLoss, SquaredLoss, regression_losses
from tests.local import fit, sample, wide_sample

THREE = partial(LocalTransport, threads=3)
RMSE = [loss_metric(SquaredLoss())]
HELD_OUT, WEIGHTS = np.arange(2000) % 4 == 0, np.arange(2000) % 7 / 3 + 0.1


def last_values(fitted):
    return {name: values[-1] for name, values in fitted.learner.metric_history.values.items()}


def test_binary_metrics_equal_scikit_learns():
    x, y = sample(classes=2)
    fitted = fit(
        x,
        y,
        WEIGHTS,
        classify=True,
        held_out=HELD_OUT,
        metrics=CLASS_METRICS.values(),
        max_iter=5,
        transport=THREE,
    )
    shares = 1 / (1 + np.exp(-fitted.scores(x[HELD_OUT])[0]))
    y, weighted = y[HELD_OUT], {"sample_weight": WEIGHTS[HELD_OUT]}
    expected = {
        "logloss": metrics.log_loss(y, shares, **weighted),
        "auc": metrics.roc_auc_score(y, shares, **weighted),
        "aucpr": metrics.average_precision_score(y, shares, **weighted),
        "error": metrics.zero_one_loss(y, shares > 0.5, **weighted),
        "accuracy": metrics.accuracy_score(y, shares > 0.5, **weighted),
    }
    assert last_values(fitted) == pytest.approx(expected, rel=1e-12)


def test_areas_of_very_many_scores_are_close_and_the_same_on_any_workers():
    x, y = sample(120_000, classes=2)
    held_out, offsets = np.arange(len(y)) >= 2000, np.sin(np.arange(len(y))) / 100
    areas = [CLASS_METRICS["auc"], CLASS_METRICS["aucpr"]]
    train = partial(
        fit, x, y, classify=True, held_out=held_out, offsets=offsets, metrics=areas, max_iter=4
    )
    fitted = train(transport=THREE)
    scores = (fitted.scores(x)[0] + offsets)[held_out]
    expected = (
        metrics.roc_auc_score(y[held_out], scores),
        metrics.average_precision_score(y[held_out], scores),
    )
    assert tuple(last_values(fitted).values()) == pytest.approx(expected, abs=2e-4)
    assert fitted.same_as(train())


def test_a_class_that_only_validation_rows_have_is_always_missed():
    x, y = sample(classes=3)
    y[0] = 7
    chosen = [CLASS_METRICS["logloss"], CLASS_METRICS["error"]]
    fitted = fit(x, y, classify=True, held_out=HELD_OUT, metrics=chosen, max_iter=3)
    shares, y = softmax(fitted.scores(x[HELD_OUT]))[0].T, y[HELD_OUT].astype(int)
    of_label = np.append(np.finfo(float).eps, shares[np.arange(1, len(y)), y[1:]])
    expected = {"logloss": -np.log(of_label).mean(), "error": np.mean(shares.argmax(axis=1) != y)}
    assert last_values(fitted) == pytest.approx(expected)


def test_regression_metrics_equal_scikit_learns():
    x, y = sample()
    y = np.exp(y / 2)
    chosen = [
        *map(loss_metric, regression_losses(0.8, 1e9, 1.3).values()),
        custom_metric("bias", np.subtract),
    ]
    fitted = fit(
        x,
        y,
        WEIGHTS,
        loss=PoissonLoss(),
        held_out=HELD_OUT,
        metrics=chosen,
        max_iter=5,
        transport=THREE,
    )
    pair = y[HELD_OUT], np.exp(fitted.scores(x[HELD_OUT])[0])
    weighted = {"sample_weight": WEIGHTS[HELD_OUT]}
    expected = {
        "rmse": metrics.root_mean_squared_error(*pair, **weighted),
        "mae": metrics.mean_absolute_error(*pair, **weighted),
        "huber": metrics.mean_squared_error(*pair, **weighted) / 2,
        "quantile": metrics.mean_pinball_loss(*pair, alpha=0.8, **weighted),
        "poisson": metrics.mean_poisson_deviance(*pair, **weighted),
        "gamma": metrics.mean_gamma_deviance(*pair, **weighted),
        "tweedie": metrics.mean_tweedie_deviance(*pair, power=1.3, **weighted),
        "bias": np.average(pair[0] - pair[1], weights=WEIGHTS[HELD_OUT]),
    }
    assert last_values(fitted) == pytest.approx(expected, rel=1e-10)


def test_ndcg_equals_scikit_learns():
    x, y = sample(classes=4)
    groups, held_out = np.arange(2000) // 20, np.arange(2000) >= 1500
    y[-20:] = 0
    fitted = fit(
        x,
        y,
        loss=LambdaRank(),
        groups=groups,
        held_out=held_out,
        metrics=[ndcg_metric("ndcg@5")],
        max_iter=2,
        max_leaves=4,
        transport=THREE,
    )
    gains, scores = (a[1500:-20].reshape(-1, 20) for a in (2**y - 1, fitted.scores(x)[0]))
    # The last query has nothing to gain, so it counts as 1.
    expected = (24 * metrics.ndcg_score(gains, scores, k=5) + 1) / 25
    assert last_values(fitted) == pytest.approx({"ndcg@5": expected})


@pytest.mark.parametrize(
    "settings", [{"subsampling_rate": 0.7}, {"boosting_type": "goss"}, {"split_method": "exact"}]
)
@pytest.mark.parametrize("width", [80, 400])
def test_validation_rows_are_scored_but_not_learnt_from(settings, width):
    x, y = wide_sample(2000, width)
    x[HELD_OUT] *= 2  # other values, and unknown categories
    settings = settings | {"max_iter": 5, "step_size": 0.5, "categorical": [4], "sparse": True}
    held_out = HELD_OUT | (np.arange(2000) < 700)  # the first part has no training rows
    fitted = fit(x, y, held_out=held_out, metrics=RMSE, parts=3, **settings)
    assert fitted.trees.equals(fit(x[~held_out], y[~held_out], **settings).trees)
    expected = metrics.root_mean_squared_error(y[held_out], fitted.scores(x[held_out])[0])
    assert last_values(fitted)["rmse"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "mode", [{"step_size": 0.6}, {"boosting_type": "rf", "subsampling_rate": 0.5}]
)
def test_early_stopping_keeps_the_best_iteration(mode):
    x, y = sample()
    train = partial(fit, x, y, held_out=HELD_OUT, metrics=RMSE, **mode)
    stopped = train(early_stopping_rounds=3)
    values = stopped.learner.metric_history.values["rmse"]
    best = stopped.learner.metric_history.best_iteration
    assert best == np.argmin(values) == len(values) - 4 < 90
    assert stopped.trees.equals(train(max_iter=best).trees)
    expected = metrics.root_mean_squared_error(y[HELD_OUT], stopped.scores(x[HELD_OUT])[0])
    assert values[best] == pytest.approx(expected)


def test_gains_within_the_tolerance_do_not_count():
    fitted = fit(
        *sample(), held_out=HELD_OUT, metrics=RMSE, early_stopping_rounds=1, validation_tol=0.02
    )
    values = np.array(fitted.learner.metric_history.values["rmse"])
    gains = 1 - values[1:] / values[:-1]
    assert gains[:-1].min() > 0.02 > gains[-1] > 0


@pytest.mark.parametrize(
    ("held_out", "chosen", "message"),
    [
        (np.zeros(2000, bool), "logloss", "is False in all 2,000 rows"),
        (np.ones(2000, bool), "logloss", "is True in all 2,000 rows"),
        (np.arange(2000) < 1, "auc", "needs the same two classes"),
    ],
)
def test_unusable_validation_rows_are_refused(held_out, chosen, message):
    with pytest.raises(InputError, match=message):
        fit(*sample(classes=2), classify=True, held_out=held_out, metrics=[CLASS_METRICS[chosen]])
