"""Gradients as integers, whose sums are the same in any order."""

from fractions import Fraction

import numpy as np

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.losses.elementary import nearest_whole

_SUM_BITS = 62  # rounding adds at most half a unit a row, which the 63rd bit absorbs
_LIMIT = 2.0**_SUM_BITS
_STEP = 4  # scales lie this many bits apart, so one tree's scale nearly always suits the next
_MAX_BITS = 960  # keeps 2.0**bits and its inverse normal floats


def scale_bits(magnitude: Fraction) -> int:
    """How far to shift values, whose absolute sum is `magnitude`, so that no sum overflows."""
    # The denominator is a power of two, so this is the least e with magnitude < 2**e.
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length() + 1
    return min((_SUM_BITS - exponent) // _STEP * _STEP, _MAX_BITS)


def whole_weights(weights: np.ndarray, total: Fraction) -> np.ndarray:
    """int64, in proportion to these weights, which are some of those that add up to `total`."""
    return np.rint(np.ldexp(weights, scale_bits(total))).astype(np.int64)


@helper
def quantised(value: float, factor: float) -> np.int64:
    """Clipping only happens under a scale that gets rejected."""
    return nearest_whole(min(_LIMIT, max(-_LIMIT, value * factor)))


@kernel
def quantise(
    gradients: np.ndarray, hessians: np.ndarray, factors: np.ndarray, pairs: np.ndarray
) -> None:
    """Round to `pairs`, int64 (rows, 2)."""
    gradient_factor, hessian_factor = factors[0], factors[1]
    flat = pairs.reshape(-1)  # the loop runs on vectors only if it knows the stride
    for i in range(len(gradients)):
        flat[2 * i] = quantised(gradients[i], gradient_factor)
        flat[2 * i + 1] = quantised(hessians[i], hessian_factor)
