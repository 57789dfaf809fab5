from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.losses.exact import ExactSum
from spark_hist_boost.losses.fixed_point import low_scale_bits, quantise, scale_bits, turn_of


def quantised(values, bits, keys=(), turn=0):
    pairs = np.empty((len(values), 2), np.int64)
    quantise(
        np.array(values),
        np.abs(values),
        np.ldexp(1.0, [bits, bits]),
        np.array(keys, np.uint16),
        turn,
        pairs.ravel(),
        np.zeros((2, 4), np.int64),
    )
    return pairs[:, 0].tolist()


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=10))
def test_the_sums_of_ten_billion_rows_fit_in_64_bits(values):
    repeats = 10**10 // len(values)
    bits = scale_bits(ExactSum(absolute=True).add(np.array(values)).total() * repeats)
    assert sum(map(abs, quantised(values, bits))) * repeats < 2**63


def test_one_huge_gradient_among_ten_billion_leaves_the_rest_their_digits():
    bits = scale_bits(Fraction(10**12) + 10**10 * Fraction(3, 10))
    assert quantised([0.3], bits)[0] / 2**bits == pytest.approx(0.3, rel=1e-5)


@pytest.mark.parametrize("value", [0.003, -0.4, 7.0, 1234.56])
def test_dithered_errors_cancel_over_rows_and_over_iterations(value):
    by_row = quantised([value] * 65536, 0, range(65536), turn_of(5))
    assert set(by_row) == {np.floor(value), np.ceil(value)}
    assert np.mean(by_row) == pytest.approx(value, abs=2**-16)
    by_iteration = [quantised([value], 0, [77], turn_of(number)) for number in range(1000)]
    assert np.mean(by_iteration) == pytest.approx(value, abs=0.003)


@given(st.floats(1e-200, 1e150), st.integers(1, 10**10))
def test_the_mean_value_has_eleven_bits_at_low_precision(total, count):
    mean = Fraction(total) / count * Fraction(2) ** low_scale_bits(Fraction(total), count)
    assert 1023.999 < mean < 2048
