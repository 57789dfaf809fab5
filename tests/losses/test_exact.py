from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.losses.exact import ExactSum, from_digits

floats = st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=30)


def magnitude(values):
    return ExactSum(absolute=True).add(np.array(values, float)).digits()


@given(floats)
def test_the_sum_is_exact(values):
    assert ExactSum().add(np.array(values, float)).total() == sum(map(Fraction, values))


def test_the_sum_of_thousands_of_values_of_every_size_is_exact():
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.integers(-1080, 1020, 1500), rng.integers(-3, 3, 2000)])
    values = np.ldexp(rng.normal(size=3500), exponents)
    assert ExactSum().add(values).total() == sum(map(Fraction, values))


@given(floats, floats)
def test_magnitudes_merge_by_addition(first, second):
    merged = from_digits(magnitude(first) + magnitude(second))
    assert merged == sum(abs(Fraction(value)) for value in first + second)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_stand_out(value):
    assert from_digits(magnitude([1.0, value])) >= 2**1024


def test_the_accumulator_has_room_for_ten_billion_rows():
    total = ExactSum().add(np.array([np.nextafter(2.0, 0)]))
    total._table *= 10**10
    assert total.total() == Fraction(np.nextafter(2.0, 0)) * 10**10


def test_signed_sums_merge_by_addition():
    parts = [np.array([-1e30, 1.5]), np.array([1e30, -4.0])]
    assert from_digits(sum(ExactSum().add(part).digits() for part in parts)) == -2.5
