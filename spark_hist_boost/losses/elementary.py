"""`exp` and `log` from a fixed sequence of IEEE operations.

Library versions differ in the last bit between CPUs, and between a vector loop's body and its
tail, which would make a row's gradient depend on where the row lies. These have no branches, so
loops over them vectorise.
"""

import math
from decimal import Context, Decimal
from fractions import Fraction

import numpy as np

from spark_hist_boost.compiled import float_bits, float_from_bits, helper, kernel

# ln 2 in two parts. The first has 32 significant bits, so its product with an exponent is exact.
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
_LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2.0**52  # adding it rounds to a whole number, and leaves that in the low bits
_LEAST_NORMAL = 2.0**-1022
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(14))
_ATANH_SERIES = tuple(1 / power for power in range(1, 23, 2))


@helper
def _four_terms(series: tuple[float, ...], first: int, x: float) -> float:
    """Evaluate by Estrin's scheme, since Horner's is one long chain of dependent operations."""
    low, high = series[first] + series[first + 1] * x, series[first + 2] + series[first + 3] * x
    return low + high * (x * x)


@helper
def _eight_terms(series: tuple[float, ...], first: int, x: float) -> float:
    return _four_terms(series, first, x) + _four_terms(series, first + 4, x) * ((x * x) * (x * x))


@helper
def exp(x: float) -> float:
    """Return e**x, for x <= 709. Results too small for a normal float64 are 0."""
    shifted = x * _LOG2_E + ROUNDER
    twos = shifted - ROUNDER
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    tail = _eight_terms(_EXP_SERIES, 6, rest) * (rest * rest) * (rest * rest)
    series = 1.0 + rest * (1.0 + rest * (_four_terms(_EXP_SERIES, 2, rest) + tail))
    power_of_two = float_from_bits((float_bits(shifted) + 1023) << 52)
    return 0.0 if x < -708.0 else series * power_of_two


@helper
def log(x: float) -> float:
    """Return the natural logarithm of a positive, normal x."""
    exponent = (float_bits(x) - _ROOT_HALF_BITS) >> 52
    fraction = float_from_bits(float_bits(x) - (exponent << 52))  # in [sqrt(1/2), sqrt(2))
    twos = float_from_bits(float_bits(ROUNDER) + exponent) - ROUNDER
    ratio = (fraction - 1.0) / (fraction + 1.0)
    square = ratio * ratio
    series = _ATANH_SERIES[1] + square * (
        _ATANH_SERIES[2] + square * _eight_terms(_ATANH_SERIES, 3, square)
    )
    return twos * _LN2_HIGH + (2.0 * ratio * (1.0 + square * series) + twos * _LN2_LOW)


@helper
def any_exp(x: float) -> float:
    return np.inf if x > 709.0 else exp(x)


@helper
def any_log(x: float) -> float:
    """Return log(x), where 0 counts as the least normal float so that `0 * any_log(0)` is 0."""
    return log(max(x, _LEAST_NORMAL))


@helper
def nearest_whole(x: float) -> np.int64:
    """Round to an integer, with ties to the even one."""
    return np.int64(np.rint(x))


def exp_of(values: np.ndarray) -> np.ndarray:
    """Return `any_exp` of each value, in a new array."""
    out = np.array(values, np.float64, order="C")
    _exp_in_place(out.reshape(-1))
    return out


def log_of(values: np.ndarray) -> np.ndarray:
    """Return `any_log` of each value, in a new array."""
    out = np.array(values, np.float64, order="C")
    _log_in_place(out.reshape(-1))
    return out


def root_of(values: np.ndarray) -> np.ndarray:
    """Return the square roots, which every machine rounds alike."""
    return np.sqrt(values)


def log_of_fraction(value: Fraction) -> float:
    context = Context(prec=40)
    return float(context.ln(context.divide(Decimal(value.numerator), Decimal(value.denominator))))


@kernel
def _exp_in_place(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = any_exp(values[i])


@kernel
def _log_in_place(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = any_log(values[i])
