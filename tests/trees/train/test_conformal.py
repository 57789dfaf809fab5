"""Intervals hold their share of new labels, and their widths follow the noise."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.losses.regression import PoissonLoss, SquaredLoss
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.conformal import calibrate, fit_band
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.holdout import HeldOut, Holdout
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, workers


def band_of(rows, coverage=0.8, loss=None, transport=LocalTransport):
    def train(_view, learner):
        learner.train(lambda _: transport(rows.flat_map(learner.to_blocks)))

    holdout = Holdout(TrainingSet(rows, Schema(), LabelMean, 255), train)
    return fit_band(holdout, TreeSettings(max_leaves=6), loss or SquaredLoss(), coverage)


def bounds(band, x):
    return band.bounds(Predictor.of(band.ensemble).scores(next(iter(chunked(x))).features))


def noisy(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 3))
    return x, 5 * x[:, 0] + (0.1 + x[:, 1]) * rng.normal(size=rows)


@pytest.mark.parametrize(("coverage", "reach"), [(0.5, 0.6745), (0.9, 1.6449)])
def test_intervals_hold_and_have_the_true_width(coverage, reach):
    x, y = noisy(20_000, 1)
    low, high = bounds(band_of(chunked(*noisy(12_000, 0)), coverage), x)
    assert ((low <= y) & (y <= high)).mean() == pytest.approx(coverage, abs=0.02)
    for rows in x[:, 1] < 0.3, x[:, 1] > 0.7:
        true = 2 * reach * (0.1 + x[rows, 1])
        assert (high - low)[rows].mean() == pytest.approx(true.mean(), rel=0.15)


def test_any_workers_give_the_same_band():
    x, y = noisy(1500, 0)
    one = band_of(chunked(x, y, 1 + x[:, 2]))
    other = band_of(chunked(x[::-1], y[::-1], 1 + x[::-1, 2], parts=5), transport=workers(2))
    assert one.ensemble.nodes.to_pylist() == other.ensemble.nodes.to_pylist()
    assert (one.stretch, one.least_spread) == (other.stretch, other.least_spread)


def test_under_a_log_link_the_band_is_of_rates_and_stops_at_zero():
    rng = np.random.default_rng(0)
    x, exposure = rng.uniform(size=(8000, 1)), rng.uniform(1, 30, 8000)
    y = rng.gamma(1.0, 0.01 + x[:, 0]) * exposure
    rows = chunked(x[:5000], y[:5000], offsets=np.log(exposure[:5000]))
    low, high = bounds(band_of(rows, 0.95, PoissonLoss()), x[5000:]) * exposure[5000:]
    assert ((low <= y[5000:]) & (y[5000:] <= high)).mean() == pytest.approx(0.95, abs=0.02)
    assert low.min() >= 0


def test_validation_rows_calibrate_it():
    x, y = noisy(6000, 0)
    later = np.arange(len(y)) >= 4000
    y[later] += np.random.default_rng(1).normal(size=later.sum())
    low, high = bounds(band_of(chunked(x, y, held_out=later)), x)
    holds = (low <= y) & (y <= high)
    assert holds[later].mean() == pytest.approx(0.8, abs=0.002)
    assert holds[~later].mean() > 0.9


def test_a_constant_label_gives_a_point_and_too_few_rows_an_error():
    x, y = noisy(100, 0)
    assert (bounds(band_of(chunked(x, np.full(100, 7.0))), x) == 7).all()
    with pytest.raises(InputError, match=r"coverage=0\.99 needs 99 rows to calibrate on"):
        band_of(chunked(x, y), 0.99)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 99), st.integers(20, 60), st.sampled_from([0.5, 0.8, 0.95]))
def test_each_row_is_held_by_the_others_often_enough(seed, count, coverage):
    """This is the conformal guarantee, which holds for quantiles of any quality."""
    rng = np.random.default_rng(seed)
    scores, labels, held = rng.normal(size=(2, count)), rng.standard_cauchy(count), 0
    scores[1] = scores[0] + 1  # Equal widths keep the least spread the same without any one row.
    for row in range(count):
        others = np.arange(count) != row
        truth = Truth(labels[others], np.ones(count - 1), np.empty(0))
        stretch = calibrate(HeldOut(None, scores[:, others], truth), coverage)
        low, high = Band(None, coverage, *stretch, -np.inf, False).bounds(scores)[:, row]
        held += low <= labels[row] <= high
    assert coverage <= held / count <= coverage + 1 / count
