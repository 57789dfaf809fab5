from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.losses.survival import (
    AFT_METRIC,
    COX_METRIC,
    LEAST_SCALE,
    AftLoss,
    EventTimes,
    breslow,
    fit_errors,
)
from tests.survival import lifetimes

X, LABELS, _, MEDIANS = lifetimes(200)
TIMES, EVENTS = LABELS.T
TIED = np.c_[TIMES.round(1), EVENTS]  # Some are 0.
WEIGHTS = np.random.default_rng(0).exponential(1, len(X))
ONES = np.ones(len(X))


def truth_of(labels, weights):
    return Truth(labels, weights, np.empty(0, int))


def numerical_gradient(total, scores):
    steps = 1e-5 * np.eye(len(scores))
    return np.array([total(scores + step) - total(scores - step) for step in steps]) / 2e-5


def aft_surprise(scores, scale=0.7):
    """Return each row's negative log likelihood of its log time."""
    error = stats.norm(scores, scale)
    return -np.where(EVENTS, error.logpdf(np.log(TIMES)), error.logsf(np.log(TIMES)))


def cox_surprise(labels, weights, scores):
    """Return the negative partial log likelihood with Breslow's ties, less a perfect model's."""
    times, events = labels.T
    sets = special.logsumexp(np.where(times >= times[:, None], scores, -np.inf), 1, weights)
    tied = ((times == times[:, None]) * weights * events).sum(axis=1)
    return (weights * events) @ (sets - scores - np.log(tied + (1 - events)))


def cox_at(labels, weights, scores):
    """Return the loss under the baseline of these scores, and how many questions that took."""
    asked, truth = [], truth_of(labels, weights)

    def ask(loss, question):
        asked.append(question)
        return loss.pooled_sums(question, scores[None], truth)

    return breslow(np.unique(labels[labels[:, 1] == 1, 0]), ask).rowwise, len(asked)


def errors_of(labels, weights, scores, **options):
    def sums(terms):
        return [weighted_sum(values, weights).total() for values in terms(scores, labels)]

    return fit_errors(sums, 0.0, 1.0, **options)


def test_the_aft_loss_and_its_derivatives_follow_the_likelihood():
    loss = AftLoss(0.7)
    gradients, hessians, _ = loss.derivatives(MEDIANS[None], LABELS)
    above, at, below = (0.49 * aft_surprise(MEDIANS + step) for step in (1e-4, 0, -1e-4))
    np.testing.assert_allclose(gradients[0], (above - below) / 2e-4, atol=1e-7)
    np.testing.assert_allclose(hessians[0], (above - 2 * at + below) / 1e-8, atol=1e-5)
    terms, _ = loss.adapted(AFT_METRIC).terms(MEDIANS[None], truth_of(LABELS, ONES))
    np.testing.assert_allclose(terms, aft_surprise(MEDIANS), rtol=1e-12, atol=1e-14)


def test_far_from_its_time_a_censored_row_counts_as_an_event_or_not_at_all():
    scores, labels = np.array([[-500.0, 500.0]]), np.array([[1.0, 0.0]] * 2)
    found = AftLoss(LEAST_SCALE).derivatives(scores, labels)
    np.testing.assert_allclose(np.vstack(found), [[-500, 0], [1, 0], [125_000, 0]])


def test_the_aft_optimum_and_likelihood_match_lifelines():
    lifelines = pytest.importorskip("lifelines")
    counts = np.ceil(WEIGHTS)
    table = pd.DataFrame({"x": X[:, 0], "time": TIMES, "event": EVENTS, "count": counts})
    peer = lifelines.LogNormalAFTFitter().fit(table, "time", "event", weights_col="count")
    slope, intercept, log_scale = peer.params_[
        [("mu_", "x"), ("mu_", "Intercept"), ("sigma_", "Intercept")]
    ]
    scores, scale = slope * X[:, 0], np.exp(log_scale)
    found = errors_of(LABELS, counts, scores, shifting=True)
    assert found == pytest.approx((intercept, scale), abs=1e-3)
    metric = AftLoss(scale).adapted(AFT_METRIC)
    total, _ = metric.sums(scores[None] + intercept, truth_of(LABELS, counts))
    of_times = float(total) + (counts * EVENTS) @ np.log(TIMES)  # Ours is of the log times.
    assert -of_times == pytest.approx(peer.log_likelihood_, rel=1e-9)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (300, 0.01), (-40, 20)])
def test_the_errors_of_events_are_their_mean_and_deviation(shift, scale):
    logs = scale * X[:, 0]
    found = errors_of(np.c_[np.exp(logs), ONES], ONES, -shift * ONES, shifting=True)
    assert found == pytest.approx((shift + logs.mean(), logs.std()), abs=1e-4 * scale)


def test_exact_predictions_leave_the_least_scale():
    found = errors_of(np.c_[TIMES, ONES], ONES, np.log(TIMES), shifting=False)
    assert found == pytest.approx((0, LEAST_SCALE))


@pytest.mark.parametrize("labels", [LABELS, TIED], ids=["distinct", "tied"])
def test_the_cox_loss_and_its_gradient_follow_the_partial_likelihood(labels):
    scores, total = -MEDIANS, partial(cox_surprise, labels, WEIGHTS)
    loss, questions = cox_at(labels, WEIGHTS, scores)
    gradients, hessians, losses = loss.derivatives(scores[None], labels)
    assert WEIGHTS @ losses == pytest.approx(total(scores), rel=1e-10)
    np.testing.assert_allclose(WEIGHTS * gradients[0], numerical_gradient(total, scores), atol=1e-6)
    assert hessians[0] @ WEIGHTS == pytest.approx(EVENTS @ WEIGHTS)
    assert questions == 2
    mean = COX_METRIC.function(np.exp(scores), truth_of(labels, WEIGHTS))
    assert mean == pytest.approx(total(scores) / WEIGHTS.sum(), rel=1e-10)


def test_the_cox_optimum_and_likelihood_match_lifelines():
    lifelines = pytest.importorskip("lifelines")
    table = pd.DataFrame(X).add_prefix("x").assign(time=TIMES, event=EVENTS)
    peer = lifelines.CoxPHFitter().fit(table, "time", "event")
    scores = X @ peer.params_.to_numpy()
    gradients, _, losses = cox_at(LABELS, ONES, scores)[0].derivatives(scores[None], LABELS)
    assert -losses.sum() == pytest.approx(peer.log_likelihood_, rel=1e-9)
    np.testing.assert_allclose(gradients @ X, 0, atol=1e-3)


def test_late_risk_sets_keep_their_precision_however_small_they_are():
    scores = 150 - 300 * stats.rankdata(TIMES) / len(TIMES)
    loss, questions = cox_at(LABELS, WEIGHTS, scores)
    times = np.sort(TIMES[EVENTS == 1])
    risks = (times[:, None] <= TIMES) @ (WEIGHTS * np.exp(scores))
    hazards = (times[:, None] == TIMES) @ WEIGHTS / risks
    np.testing.assert_allclose(np.exp(loss.baseline[1, 1:]), hazards, rtol=1e-8)
    assert 2 < questions < 20


@pytest.mark.parametrize(
    "times", [[3.0], [0.0], [0.0, 1e-300, 1.0, 1e300], np.unique(TIMES), np.unique(TIED[:, 0])]
)
def test_the_guide_finds_what_a_binary_search_does(times):
    given = np.r_[times, np.nextafter(times, 0), np.nextafter(times, np.inf), TIMES, -0.0, 1e308]
    found = EventTimes(np.array(times)).reached(given)
    np.testing.assert_array_equal(found, np.searchsorted(times, given, "right"))
