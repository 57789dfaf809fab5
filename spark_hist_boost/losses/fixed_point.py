"""Gradients and hessians as fixed-point integers, whose sums are the same in any order.

Values are multiplied by a power of two, the *scale*, and rounded. At full precision the scale is as
large as their sum allows. At low precision the mean value has 11 bits and none has over 30. A
pseudo-random *dither* is then added before rounding, so that the errors cancel in a sum.
"""

import math
from fractions import Fraction

import numpy as np

from spark_hist_boost.compiled import float_bits, helper, kernel, use_widest_vectors
from spark_hist_boost.losses.elementary import nearest_whole

_SUM_BITS = 62  # rounding adds at most half a unit a row, which the 63rd bit absorbs
_LIMIT = 2.0**_SUM_BITS
_STEP = 4  # scales lie this many bits apart, so one tree's scale nearly always suits the next
_MAX_BITS = 960  # keeps 2.0**bits and its inverse normal floats
_EXPONENT_BIAS = 1022  # a float's stored exponent, minus the one that `frexp` returns
_MEAN_BITS, _PEAK_BITS = 11, 30
_DEVIATIONS = 3
_DITHER_STEP = 2.0**-16  # a factor, since CUDA turns a division by 65536 into a fusable product


def scale_bits(magnitude: Fraction) -> int:
    """Return the scale's exponent at which values with this absolute sum cannot overflow."""
    # The denominator is a power of two, so this is the least e with magnitude < 2**e.
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length() + 1
    return min((_SUM_BITS - exponent) // _STEP * _STEP, _MAX_BITS)


def low_scale_bits(magnitude: Fraction, count: int) -> int:
    """Return the scale's exponent for `count` values at low precision."""
    return min(_MEAN_BITS - math.frexp(magnitude / count)[1], _MAX_BITS)


def fits_low_precision(exponent: int, bits: int) -> bool:
    """Return whether a value with this stored exponent fits an int32 at the scale 2**bits."""
    return exponent - _EXPONENT_BIAS + bits <= _PEAK_BITS


def suits_low_precision(mean: Fraction, count: int, exponents: int, squares: int) -> bool:
    """Return whether nearly all values keep a bit. They do not if a few huge ones make the mean.

    `count`, `exponents` and `squares` are the sums that `quantise` collects. The least exponent
    that matters is taken to lie a few standard deviations below the mean exponent.
    """
    rounded_away = math.frexp(mean)[1] + _EXPONENT_BIAS - _MEAN_BITS
    margin = exponents - rounded_away * count
    return margin >= _DEVIATIONS * math.isqrt(squares * count - exponents**2)


def whole_weights(weights: np.ndarray, total: Fraction) -> np.ndarray:
    """Return some weights as proportional int64 values, given the `total` of all weights."""
    return np.rint(np.ldexp(weights, scale_bits(total))).astype(np.int64)


def turn_of(iteration: int) -> int:
    """Return the shift of an iteration's dithers. Steps of the golden ratio spread them evenly."""
    return iteration * 40503 % 65536


@helper
def dither(key: int, turn: int) -> float:
    """Return a number between -0.5 and 0.5, from 16 bits of a row's hash."""
    return ((key + turn & 0xFFFF) - 32767.5) * _DITHER_STEP


@helper
def quantised(value: float, factor: float, added: float) -> np.int64:
    """Scale and round one value. It is clipped only under a scale that will be rejected."""
    return nearest_whole(min(_LIMIT, max(-_LIMIT, value * factor + added)))


@kernel
def quantise(
    gradients: np.ndarray,
    hessians: np.ndarray,
    factors: np.ndarray,
    keys: np.ndarray,
    turn: int,
    gradient_pairs: np.ndarray,
    exponents: np.ndarray,
) -> None:
    """Write each row's gradient and hessian, as integers, side by side into `gradient_pairs`.

    `keys` are the rows' hashes for dithering; if it is empty, values are rounded to the nearest.
    `exponents` is (2, 4), with a row for the gradients and one for the hessians. It accumulates the
    count of nonzero values, the sum of their exponents, the sum of the exponents' squares, and the
    greatest exponent. None of these depends on the scale.
    """
    use_widest_vectors()
    gradient_factor, hessian_factor, is_dithered = factors[0], factors[1], len(keys) > 0
    for i in range(len(gradients)):
        added = dither(keys[i], turn) if is_dithered else 0.0
        gradient_pairs[2 * i] = quantised(gradients[i], gradient_factor, added)
        gradient_pairs[2 * i + 1] = quantised(hessians[i], hessian_factor, added)
    _add_exponents(gradients, exponents[0])
    _add_exponents(hessians, exponents[1])


@helper
def _add_exponents(values: np.ndarray, sums: np.ndarray) -> None:
    count = total = squares = peak = 0
    for i in range(len(values)):
        exponent = float_bits(values[i]) >> 52 & 0x7FF
        count, total = count + (exponent > 0), total + exponent
        squares, peak = squares + exponent * exponent, max(peak, exponent)
    sums[0] += count
    sums[1] += total
    sums[2] += squares
    sums[3] = max(sums[3], peak)
