"""The metrics' terms against other implementations, and the intervals against the truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from spark_hist_boost.cli.report.gains import Terms, critical_value, share_of, terms_of
from spark_hist_boost.losses.concordance import concordance
from spark_hist_boost.losses.loss import Truth
from tests.cli.report.examples import comparison, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def weighted(example, size=400):
    test = comparison(example, size)
    rows = replace(test.rows, weights=np.random.default_rng(5).integers(1, 9, size).astype(float))
    return replace(test, rows=rows, _terms={})


@pytest.mark.parametrize(
    ("example", "metric", "output", "oracle"),
    [
        ("binary", "auc", "probability", lambda y, p, **w: metrics.roc_auc_score(y, p[:, 1], **w)),
        ("three classes", "logloss", "probability", metrics.log_loss),
        ("three classes", "accuracy", "prediction", metrics.accuracy_score),
        ("amount", "rmse", "prediction", metrics.root_mean_squared_error),
        ("amount", "mae", "prediction", metrics.mean_absolute_error),
        ("counts", "poisson", "prediction", metrics.mean_poisson_deviance),
    ],
)
def test_terms_average_to_the_metric(example, metric, output, oracle):
    test = weighted(example)
    rows = test.rows
    if metric == "auc":
        rows.outputs[output] = rows.outputs[output].round(1)  # Many scores then tie.
    both = rows.outputs, test.constant(metric)
    expected = [oracle(rows.labels, x[output], sample_weight=rows.weights) for x in both]
    assert np.ravel(test.terms(metric).values()) == pytest.approx(expected)


@pytest.mark.parametrize(("example", "size"), [("aft", 200), ("cox", 201)])
def test_pairs_average_to_the_concordance(example, size):
    test = weighted(example, size)
    rows = replace(test.rows, labels=test.rows.labels.round(1))
    rows.outputs["prediction"] = rows.outputs["prediction"].round(1)
    truth = Truth(np.column_stack([rows.labels, rows.events]), rows.weights, np.empty(0, int))
    lifetimes = rows.outputs["prediction"] * (-1 if example == "cox" else 1)
    terms = terms_of(test.task, "concordance", rows, test.constant("concordance"))
    assert np.ravel(terms.values()) == pytest.approx([concordance(lifetimes, truth), 0.5])


@pytest.mark.parametrize(
    ("example", "metric", "size"),
    [
        ("binary", "logloss", 200),
        ("binary", "auc", 100),
        ("binary", "accuracy", 200),
        ("amount", "rmse", 100),
        ("counts", "poisson", 300),
        ("quantiles", "quantile", 100),
        ("ranking", "ndcg@10", 400),
        ("aft", "concordance", 40),
    ],
)
def test_intervals_hold_the_true_gain_as_often_as_they_say(example, metric, size):
    whole = comparison(example, 3000 if example == "aft" else 100_000, skill=0.7)
    truth, held = whole.gain(metric).value, []
    for seed in range(10, 210):
        rows = sample(example, size, seed, skill=0.7)
        gain = terms_of(whole.task, metric, rows, whole.baseline.outputs(metric, rows)).gain()
        held.append(gain.low <= truth <= gain.high)
    assert 0.9 <= np.mean(held) <= 0.99


def test_a_gain_is_paired():
    """Losses vary far more between rows than between the model and the constant."""
    constant = np.random.default_rng(0).exponential(size=100)
    gain = Terms(0.99 * constant, constant, np.ones(100), is_loss=True).gain()
    assert gain == pytest.approx([0.01] * 3)


def test_rows_that_share_their_days_luck_widen_the_interval():
    held, days = {"rows": [], "days": []}, np.arange(40).repeat(50)
    for seed in range(200):
        random = np.random.default_rng(seed)
        lead = random.normal(size=40)[days] + random.normal(size=len(days))
        terms = Terms(lead, np.zeros(len(days)), np.ones(len(days)), is_loss=False)
        for name, gain in ("rows", terms.gain()), ("days", terms.gain(days)):
            held[name].append(gain.low <= 0 <= gain.high)
    assert np.mean(held["rows"]) < 0.5
    assert np.mean(held["days"]) > 0.92


def test_the_gain_of_a_sample_is_centred_on_that_of_all_rows():
    terms = comparison("amount", 500).terms("rmse")
    own, centred = terms.gain(), terms.gain(known=(3.0, 4.0))
    assert centred.value == 0.25
    assert (1 - centred.low) / 0.75 == pytest.approx((1 - own.low) / (1 - own.value))


def test_few_rows_or_events_give_no_interval():
    assert not comparison("amount", 19).gain("rmse").has_interval
    test = comparison("binary", 1000)
    rows = replace(test.rows, labels=1.0 * (np.arange(1000) < 4))
    assert not terms_of(test.task, "logloss", rows, test.constant("logloss")).gain().has_interval


def test_a_share_of_all_rows_is_not_certain():
    assert share_of(np.ones(100, bool), np.ones(100)) == pytest.approx((1, 0.97, 1), abs=1e-3)


@pytest.mark.parametrize(("tail", "freedom"), [(0.025, 4), (0.025, 1000), (1e-4, 29)])
def test_critical_values_are_students(freedom, tail):
    assert critical_value(tail, freedom) == pytest.approx(stats.t.isf(tail, freedom), rel=0.02)
