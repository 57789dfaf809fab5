"""Several targets, several labels and several quantiles, against one fit for each."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import norm
from sklearn.metrics import log_loss, mean_pinball_loss, roc_auc_score

from spark_hist_boost.data.rows import RAGGED, InvalidRows, read_rows
from spark_hist_boost.losses.classification import LogisticLoss
from spark_hist_boost.losses.metrics import CLASS_METRICS, loss_metric
from spark_hist_boost.losses.regression import (
    AbsoluteLoss,
    HuberLoss,
    PoissonLoss,
    QuantileLoss,
    SquaredLoss,
)
from spark_hist_boost.losses.stacked import PerTarget, SeveralQuantiles
from tests.local import Forgetful, fit, sample, workers

X, Y = sample(1500)
TARGETS = np.column_stack([Y, X[:, 0] - Y, X[:, 1] ** 2])
LEVELS = [0.1, 0.5, 0.9]
HELD_OUT = np.arange(len(X)) % 4 == 0
SMALL = {"max_iter": 6, "max_leaves": 8, "categorical": [4]}
KINDS = {
    "targets": (PerTarget.of(SquaredLoss(), 3), TARGETS),
    "medians": (PerTarget.of(AbsoluteLoss(), 3), TARGETS.round()),
    "huber": (PerTarget.of(HuberLoss(), 3), TARGETS),
    "counts": (PerTarget.of(PoissonLoss(), 3), abs(TARGETS).round()),
    "labels": (PerTarget.of(LogisticLoss(), 3), (TARGETS > 0.5) * 1.0),
    "quantiles": (SeveralQuantiles.of(LEVELS, 1), Y),
}


@pytest.mark.parametrize("kind", ["targets", "huber", "counts", "quantiles"])
@pytest.mark.parametrize("mode", [{}, {"boosting_type": "rf"}])
def test_each_output_is_what_its_own_fit_gives(kind, mode):
    loss, y = KINDS[kind]
    mode = mode | {"category_smoothing": 0.0, "category_reg_lambda": 0.0}  # Targets share these.
    together = fit(X, y, loss=loss, **SMALL, **mode).scores(X)
    for output, part in enumerate(loss.parts):
        alone = fit(X, y if y.ndim == 1 else y[:, output], loss=part, **SMALL, **mode)
        np.testing.assert_allclose(together[output], alone.scores(X)[0], atol=1e-5)


@pytest.mark.parametrize("kind", ["targets", "quantiles"])
def test_an_offset_shifts_every_output(kind):
    (loss, y), offsets = KINDS[kind], X[:, 2]
    shifted = fit(X, (y.T - offsets).T, loss=loss, **SMALL).scores(X)
    np.testing.assert_allclose(fit(X, y, offsets=offsets, loss=loss, **SMALL).scores(X), shifted)


def test_a_tiny_target_beside_a_huge_one_is_fitted_as_well():
    units = np.array([1e15, 1.0, 1e-15])
    loss = KINDS["targets"][0]
    plain, scaled = (fit(X, y, loss=loss, **SMALL).scores(X) for y in (TARGETS, TARGETS * units))
    np.testing.assert_allclose(scaled / units[:, None], plain, atol=1e-9)


def test_a_rare_large_amount_does_not_hold_back_a_count():
    rng = np.random.default_rng(0)
    rates = np.sin(X[:, 0])
    y = np.column_stack([rng.poisson(np.exp(rates)), rng.random(len(X)) < 0.03]) * 1.0
    options = {"loss": PerTarget.of(PoissonLoss(), 2), "max_iter": 30, "max_leaves": 16}
    plain, scaled = (fit(X, y * [1, size], **options).scores(X) for size in (2**5, 2**25))
    assert abs(scaled[0] - rates).mean() < 0.25
    np.testing.assert_allclose(scaled - [[0], [np.log(2**20)]], plain, atol=1e-6)


def test_a_large_target_of_noise_does_not_stop_the_others():
    y = np.column_stack([Y, np.random.default_rng(0).normal(0, 1000, len(Y))])
    done = fit(X, y, loss=PerTarget.of(SquaredLoss(), 2), held_out=HELD_OUT, automatic=True)
    assert (done.scores(X)[0] - Y)[HELD_OUT].std() < 0.6 * Y.std()


def test_each_label_is_a_classifier_and_a_constant_one_is_certain():
    y = np.column_stack([Y > 0.5, np.zeros(len(Y)), np.ones(len(Y))]) * 1.0
    loss = KINDS["labels"][0]
    scores = fit(X, y, loss=loss, **SMALL).scores(X)
    np.testing.assert_allclose(scores[0], fit(X, y[:, 0], classify=True, **SMALL).scores(X)[0])
    np.testing.assert_allclose(loss.predictions(scores)[:, 1:], y[:, 1:], atol=1e-300)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "how",
    [
        {"transport": workers(3, 2)},
        {"transport": workers(2, can_link=False)},
        {"transport": workers(2), "tree_learner": "column"},
        {"transport": Forgetful},
        {"transport": Forgetful, "tree_learner": "column"},
    ],
)
def test_any_workers_give_the_same_trees(kind, how):
    (loss, y), order = KINDS[kind], np.random.default_rng(0).permutation(len(X))
    metric = CLASS_METRICS["auc"] if kind == "labels" else loss_metric(loss.part(0))
    weights, options = 1 + X[:, 2], {"loss": loss, "metrics": [metric], "subsampling_rate": 0.8}
    one = fit(X, y, weights, held_out=HELD_OUT, **SMALL | options)
    rows = X[order], y[order], weights[order]
    assert one.same_as(fit(*rows, held_out=HELD_OUT[order], parts=5, **SMALL | options | how))


def test_the_metrics_are_means_over_all_outputs():
    def last(kind, *metrics):
        loss, y = KINDS[kind]
        done = fit(X, y, loss=loss, metrics=metrics, held_out=HELD_OUT, **SMALL)
        values = [series[-1] for series in done.learner.metric_history.values.values()]
        return values, y[HELD_OUT], loss.predictions(done.scores(X[HELD_OUT]))

    values, y, predicted = last("targets", loss_metric(SquaredLoss()))
    assert values == pytest.approx([np.sqrt(((y - predicted) ** 2).mean())])
    values, y, p = last("labels", *map(CLASS_METRICS.get, ["logloss", "auc", "error"]))
    y, p = y.ravel(), p.ravel()
    assert values == pytest.approx([log_loss(y, p), roc_auc_score(y, p), ((p > 0.5) != y).mean()])
    values, y, q = last("quantiles", loss_metric(QuantileLoss()), loss_metric(AbsoluteLoss()))
    pinball = [mean_pinball_loss(y, q[:, i], alpha=level) for i, level in enumerate(LEVELS)]
    assert values == pytest.approx([np.mean(pinball), abs(y - q[:, 1]).mean()])


def test_automatic_quantiles_are_near_the_true_ones():
    rng = np.random.default_rng(1)
    x = rng.uniform(size=(6000, 1))
    y = 3 * x[:, 0] + (0.2 + x[:, 0]) * rng.normal(size=len(x))
    loss = KINDS["quantiles"][0]
    quantiles = loss.predictions(fit(x, y, loss=loss, automatic=True).scores(x))
    true = 3 * x + (0.2 + x) * norm.ppf(LEVELS)
    assert abs(quantiles - true).mean(axis=0).max() < 0.1


def test_bad_vectors_are_counted():
    def invalid(*labels):
        batch = pa.record_batch({"x": np.zeros(len(labels)), "label": pa.array(labels)})
        return next(read_rows([batch], targets=2))

    assert invalid([1.0, 2], [1.0], None) == InvalidRows({RAGGED: 1, "label": 1}, frozenset([1]))
    assert invalid([1.0, 2], [1, None], [np.inf, np.nan]).counts == {"label": 2}
