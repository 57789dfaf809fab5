import numpy as np
import pytest
from sklearn import metrics

from spark_hist_boost.losses.regression import regression_losses

LOSSES = regression_losses(level=0.8, delta=0.7, power=1.3)
RNG = np.random.default_rng(0)
LABELS, SCORES = RNG.gamma(2, 1, 200), RNG.normal(size=(1, 200))


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_are_the_losses_slopes(name):
    above, below = (LOSSES[name].derivatives(SCORES + step, LABELS) for step in (1e-6, -1e-6))
    at = LOSSES[name].derivatives(SCORES, LABELS)
    np.testing.assert_allclose(at.gradients[0], (above.losses - below.losses) / 2e-6, atol=1e-6)
    if name in ("squared", "poisson", "gamma", "tweedie"):
        slopes = (above.gradients - below.gradients) / 2e-6
        np.testing.assert_allclose(at.hessians, slopes, rtol=1e-6)


@pytest.mark.parametrize(("name", "power"), [("poisson", 1), ("tweedie", 1.3), ("gamma", 2)])
def test_logarithmic_losses_are_half_the_deviance(name, power):
    labels = LABELS if name == "gamma" else np.floor(LABELS)
    expected = metrics.mean_tweedie_deviance(labels, np.exp(SCORES[0]), power=power)
    assert 2 * LOSSES[name].derivatives(SCORES, labels).losses.mean() == pytest.approx(expected)
