"""No other constant does better than the one that the report compares with."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from spark_hist_boost.cli.report.baseline import Baseline
from spark_hist_boost.cli.report.gains import terms_of
from spark_hist_boost.cli.report.sample import Sample, Task

RANDOM = np.random.default_rng(0)
AMOUNTS = Sample(RANDOM.gamma(2, 3, 300), RANDOM.uniform(0.1, 3, 300))
OFFSETS = RANDOM.uniform(0, 1, 300)


def loss_at(task, metric, rows, outputs):
    return terms_of(task, metric, replace(rows, outputs=outputs), outputs).values()[0][0]


@pytest.mark.parametrize(
    ("metric", "link"),
    [
        *product(["rmse", "mae", "huber", "quantile"], ["none", "added", "logarithmic"]),
        *product(["poisson", "gamma", "tweedie"], ["none", "logarithmic"]),
    ],
)
def test_the_constant_amount_is_the_best(metric, link):
    task = Task("amount", metric, is_logarithmic=link == "logarithmic")
    rows = replace(AMOUNTS, offsets=None if link == "none" else OFFSETS)
    best = Baseline(task, rows).outputs(metric, rows)["prediction"]
    step = 1e-3 * (np.exp(OFFSETS) if task.is_logarithmic else 1)
    lower, at, higher = (
        loss_at(task, metric, rows, {"prediction": best + k * step}) for k in (-1, 0, 1)
    )
    assert at < min(lower, higher)


def test_quantiles_and_intervals_are_those_of_the_labels():
    rows, task = (
        Sample(np.arange(1.0, 102), np.ones(101)),
        Task("amount", "quantile", levels=[0.25, 0.5], coverage=0.8),
    )
    constants = Baseline(task, rows).constants("quantile")
    assert (list(constants["quantiles"]), list(constants["interval"])) == ([26, 51], [11, 91])


def test_classes_get_their_shares_by_weight():
    rows = Sample(np.array([0, 0, 2, -1]), np.array([1, 1, 6, 5.0]))
    constants = Baseline(Task("classes", "logloss", [*"abc"]), rows).constants("accuracy")
    assert (list(constants["probability"]), constants["prediction"]) == ([0.25, 0, 0.75], 2)


@pytest.mark.parametrize("offsets", [None, 4 * OFFSETS])
def test_each_label_gets_its_own_rate(offsets):
    rows = replace(AMOUNTS, labels=1.0 * (AMOUNTS.labels[:, None] > [2, 9]), offsets=offsets)
    found = Baseline(Task("labels", "logloss", [*"ab"]), rows).outputs("logloss", rows)
    assert rows.weights @ found["probability"] == pytest.approx(rows.weights @ rows.labels)
    two = Baseline(Task("classes", "logloss", [*"ny"]), rows.of_one(1)).outputs("logloss", rows)
    assert two["probability"][:, 1] == pytest.approx(found["probability"][:, 1])
    assert (two["prediction"] == found["prediction"][:, 1]).all()
