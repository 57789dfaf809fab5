import numpy as np
import pytest

from spark_hist_boost.losses.concordance import concordance
from spark_hist_boost.losses.loss import Truth


def by_definition(times, events, lifetimes, weights):
    """Compare every row with every other."""
    is_later = (times > times[:, None]) | ((times == times[:, None]) & (events == 0))
    pairs = is_later * np.outer(weights * events, weights)
    return (pairs * (1 + np.sign(lifetimes - lifetimes[:, None])) / 2).sum() / pairs.sum()


def tied_rows(seed, rows=300):
    """Return times, events, predictions and weights. Times and predictions often tie."""
    rng = np.random.default_rng(seed)
    times = np.where(rng.random(rows) < 0.5, rng.integers(0, 8, rows), rng.exponential(4, rows))
    lifetimes = (times + rng.normal(0, 3, rows)).round(seed % 3)
    return times, 1.0 * (rng.random(rows) < 0.6), lifetimes, rng.exponential(1, rows)


def of(times, events, lifetimes, weights=()):
    return concordance(lifetimes, Truth(np.c_[times, events], np.array(weights), np.empty(0)))


@pytest.mark.parametrize("seed", range(6))
def test_weights_and_ties_follow_the_definition(seed):
    *rows, weights = tied_rows(seed)
    expected = pytest.approx(by_definition(*rows, weights), rel=1e-12)
    assert of(*rows, weights) == expected
    assert of(*rows, weights * 1e200) == expected


def test_it_matches_lifelines():
    utils = pytest.importorskip("lifelines.utils")
    times, events, lifetimes, _ = tied_rows(0)
    expected = utils.concordance_index(times, lifetimes, events)
    assert of(times, events, lifetimes) == pytest.approx(expected, rel=1e-12)


def test_the_extremes():
    times, events = np.arange(5.0), np.ones(5)
    assert [of(times, events, sign * times) for sign in (1, 0, -1)] == [1, 0.5, 0]
    assert of(times, 0 * events, times) == 0.5
