"""A loss in Python reports its own value."""

import numpy as np
import pytest

from spark_hist_boost.losses.classification import LogisticLoss
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.regression import SquaredLoss

LABELS, SCORES = np.array([1.0, 2.0, 900.0, 0.0]), np.array([2.0, -1.0, 3.0, 0.5])
ERRORS = SCORES - LABELS


def lopsided(y, s):
    return np.where(s < y, 10, 1) * 2 * (s - y), np.where(s < y, 20.0, 2.0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lopsided, np.where(ERRORS < 0, 10, 1) * ERRORS**2),
        (lambda y, s: (np.sign(s - y), np.ones_like(s)), abs(ERRORS)),
        (lambda y, s: (s - y, np.ones_like(s), -abs(s)), -abs(SCORES)),
        (lambda y, s: (np.exp(s) - y, np.exp(s)), np.exp(SCORES) - 1 - LABELS * SCORES),
    ],
)
def test_a_regressor_reports_the_true_loss(function, expected):
    loss = PythonLoss(function, SquaredLoss()).probed(LABELS[:3], 1)
    np.testing.assert_allclose(loss.derivatives(SCORES[None], LABELS).losses, expected, rtol=1e-6)


def test_a_classifier_has_its_own_metric_only_if_it_returns_values():
    def probed(function):
        return PythonLoss(function, LogisticLoss()).probed(np.array([0.0, 1.0]), 1)

    assert probed(lambda y, s: (s, y)).metric("mine") is None
    assert probed(lambda y, s: (s, y, y)).metric("mine").name == "mine"
