"""Sums of floats that are exact, and so do not depend on the order of their terms."""

from fractions import Fraction

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import add_lanes, float_bits, kernel

_UNIT = Fraction(1, 2**1074)  # every float64 is a whole multiple of this
_LOW_BITS = 26  # a mantissa is added in two halves, which leaves room for 2**36 terms
_COPIES = 4  # neighbours often share an exponent; taking turns keeps their adds independent
_DIGITS = 70  # of 32 bits: enough for 2**100 of the largest float


@kernel
def _accumulate(values: np.ndarray, table: np.ndarray) -> None:
    for i in range(len(values)):
        bits = float_bits(values[i])
        head = (bits >> 52) & 0xFFF  # sign and exponent
        mantissa = (bits & (2**52 - 1)) | (2**52 if head & 0x7FF else 0)
        halves = (mantissa >> _LOW_BITS, mantissa & (2**_LOW_BITS - 1))
        add_lanes(table, uint64((head * _COPIES + (i & (_COPIES - 1))) * 2), halves)


class ExactSum:
    """Keeps one integer sum for each sign and exponent. Infinities and NaN count as over 1e308."""

    def __init__(self) -> None:
        self._table = np.zeros(2**12 * _COPIES * 2, np.int64)

    def add(self, values: np.ndarray) -> "ExactSum":
        _accumulate(values.reshape(-1), self._table)
        return self

    def _units(self) -> tuple[int, int]:
        """The positive terms' sum, and the negative terms' magnitude."""
        sums = [0, 0]
        used = np.flatnonzero(self._table != 0)
        for index, amount in zip(used.tolist(), self._table[used].tolist(), strict=True):
            sign, exponent = divmod(index // (2 * _COPIES), 2**11)
            sums[sign] += amount << (max(exponent - 1, 0) + (0 if index & 1 else _LOW_BITS))
        return sums[0], sums[1]

    def total(self) -> Fraction:
        positive, negative = self._units()
        return (positive - negative) * _UNIT

    def magnitude_digits(self) -> np.ndarray:
        """The sum of absolute values, as int64 digits that merge by plain addition."""
        digits = sum(self._units()).to_bytes(4 * _DIGITS, "little")
        return np.frombuffer(digits, "<u4").astype(np.int64)


def from_digits(digits: np.ndarray) -> Fraction:
    return sum(digit << (32 * place) for place, digit in enumerate(digits.tolist())) * _UNIT
