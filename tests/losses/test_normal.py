import numpy as np
import pytest
from scipy import special, stats

from spark_hist_boost.losses.normal import normal_quantile, tail_terms


def test_the_tail_matches_scipy_on_both_sides():
    z = np.r_[np.linspace(-37, 37, 1481), 1e-300, -1e-300]
    slopes, curvatures, values = tail_terms(z)
    hazards = np.exp(stats.norm.logpdf(z) - special.log_ndtr(-z))
    np.testing.assert_allclose(values, -special.log_ndtr(-z), rtol=1e-12)
    np.testing.assert_allclose(slopes, hazards, rtol=1e-12)
    np.testing.assert_allclose(curvatures, hazards * (hazards - z), rtol=1e-9)


def test_far_out_the_tail_follows_its_asymptotes():
    z = np.array([1e4, 1e8, 1e100])
    expected = z + 1 / z, 1 - 1 / z**2, z * z / 2 + np.log(z * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(tail_terms(z), expected, rtol=1e-13)
    assert not tail_terms(-z).any()


@pytest.mark.parametrize("level", [1e-300, 1e-9, 0.01, 0.3, 0.4999, 0.5, 0.5001, 0.75, 1 - 1e-12])
def test_quantiles_match_scipy(level):
    assert normal_quantile(level) == pytest.approx(stats.norm.ppf(level), rel=1e-13, abs=2e-14)
