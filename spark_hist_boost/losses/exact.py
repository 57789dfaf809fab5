"""Exact sums of floats, which do not depend on the order of their terms.

Every float64 is a whole multiple of 2**-1074, so a sum of floats is one long integer. It is
accumulated in a table with an int64 for each power of two, travels between workers as an array of
32-bit *digits*, and is read as a `Fraction`.
"""

from fractions import Fraction

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import (
    float_bits,
    float_from_bits,
    helper,
    kernel,
    use_widest_vectors,
)
from spark_hist_boost.losses.elementary import ROUNDER

_UNIT = Fraction(1, 2**1074)  # every float64 is a whole multiple of this
_TILE = 1024  # values that are summed together, in the CPU's cache
_PEELED = 50  # bits of each value that one pass takes, so that a tile's sum fits in an int64
_LOW_BITS = 26  # a tile's sum is added in two parts, which leaves room for 2**36 terms
_NOT_FINITE = 0x7FF  # as an exponent
_WITHOUT_SIGN = 2**63 - 1
_PLACES = 2100  # powers of two in the table; the last one marks an infinity or NaN
DIGITS = 70  # 32-bit digits in a sum: enough for 2**100 times the largest float


class ExactSum:
    """An accumulator of floats, or of their magnitudes. An infinity or NaN makes it over 1e308."""

    def __init__(self, *, absolute: bool = False) -> None:
        self._kept_bits = _WITHOUT_SIGN if absolute else -1
        self._table = np.zeros(_PLACES, np.int64)

    def add(self, values: np.ndarray) -> "ExactSum":
        _accumulate(values.reshape(-1), self._kept_bits, self._table)
        return self

    def _units(self) -> int:
        used = np.flatnonzero(self._table)
        listed = zip(used.tolist(), self._table[used].tolist(), strict=True)
        return sum(amount << place for place, amount in listed)

    def total(self) -> Fraction:
        return self._units() * _UNIT

    def digits(self) -> np.ndarray:
        """Return the sum as `to_digits` would."""
        return _digits_of(self._units())


def weighted_sum(values: np.ndarray, weights: np.ndarray) -> ExactSum:
    """Return the sum of values times their weights, which are all 1 if the array is empty."""
    with np.errstate(over="ignore", invalid="ignore"):
        return ExactSum().add(values * weights if len(weights) else np.array(values, np.float64))


def to_digits(total: Fraction) -> np.ndarray:
    """Return a sum of floats as int64 digits of 32 bits each, which merge by plain addition."""
    return _digits_of(int(total / _UNIT))


def from_digits(digits: np.ndarray) -> Fraction:
    """Return the value of some digits, or of several arrays of digits that were added up."""
    units = sum(digit << (32 * place) for place, digit in enumerate(digits.tolist()) if digit)
    return units * _UNIT


def carried(digits: np.ndarray) -> np.ndarray:
    """Return the same sum in digits of 32 bits again, so that they have room to be merged."""
    return to_digits(from_digits(digits))


@helper
def _power_of_two(exponent: int) -> float:
    bits = (exponent + 1023) << 52 if exponent > -1023 else 1 << (exponent + 1074)
    return float_from_bits(bits)


@helper
def _peel(rest: np.ndarray, exponent: int) -> tuple[int, int]:
    """Take all whole multiples of 2**exponent out of `rest`.

    Return how many they were, and the bits of the largest magnitude that is left.
    """
    unit, half = _power_of_two(exponent), -exponent // 2
    first, second = _power_of_two(half), _power_of_two(-exponent - half)  # 1 / unit may overflow
    total = peak = 0
    for i in range(uint64(len(rest))):
        whole = np.trunc(rest[i] * first * second)
        rest[i] -= whole * unit
        total += float_bits(whole + ROUNDER) - float_bits(ROUNDER)
        peak = max(peak, float_bits(rest[i]) & _WITHOUT_SIGN)
    return total, peak


@kernel
def _accumulate(values: np.ndarray, kept_bits: int, table: np.ndarray) -> None:
    """Add values to `table`. Those of like size need two passes, and every loop is vectorised."""
    use_widest_vectors()
    spare = np.empty(_TILE)
    for start in range(0, len(values), _TILE):
        tile = values[start : start + _TILE]
        rest, peak = spare[: len(tile)], 0
        for i in range(uint64(len(tile))):
            rest[i] = float_from_bits(float_bits(tile[i]) & kept_bits)
            peak = max(peak, float_bits(tile[i]) & _WITHOUT_SIGN)
        if peak >> 52 == _NOT_FINITE:
            table[-1], peak = 1, 0
        while peak:
            place = (peak >> 52) + 52 - _PEELED if peak >> _PEELED else 0
            total, peak = _peel(rest, place - 1074)
            table[place] += total & ((1 << _LOW_BITS) - 1)
            table[place + _LOW_BITS] += total >> _LOW_BITS


def _digits_of(units: int) -> np.ndarray:
    digits = np.frombuffer(abs(units).to_bytes(4 * DIGITS, "little"), "<u4").astype(np.int64)
    return -digits if units < 0 else digits
