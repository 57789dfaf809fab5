"""Each feature's least and greatest value, and the rows in which it is missing or out of range.

Training measures them in its first pass, and a drift check measures new rows in the same way.

A vector may have billions of slots, so they are measured in *spans*: runs of neighbouring slots.
A plain column, a categorical slot and each of a vector's first slots is a span of its own. The rest
of a long vector is one span, which counts a row once, however many of its values are missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import choose, helper, kernel
from spark_hist_boost.data.arrays import distinct, places_in_runs
from spark_hist_boost.data.features import Features, SlotNames
from spark_hist_boost.data.matrix import DenseMatrix, Entries, Matrix

SINGLE_SLOTS = 2048  # of each vector, this many slots are spans of their own


def span_bounds(width: int, names: SlotNames, categorical: Sequence[int]) -> np.ndarray:
    """Return each span's first slot, and then the width."""
    columns = names.starts[names.starts < width]
    single = places_in_runs(columns, np.minimum(np.diff(columns, append=width), SINGLE_SLOTS + 1))
    apart = np.array(categorical, np.int64)
    return distinct(np.minimum(np.concatenate([single, apart, apart + 1, [width]]), width))


@dataclass(frozen=True)
class Extents:
    """What some rows hold in each span. A sum of extents does not depend on its order."""

    bounds: np.ndarray  # as `span_bounds` gives them
    rows: int
    least: np.ndarray  # Where every value is missing, it is infinity, and `most` is its negative.
    most: np.ndarray
    missing: np.ndarray  # counts of rows
    outside: np.ndarray  # counts of the rows with a value beyond the limits

    @classmethod
    def of(
        cls, features: Features, bounds: np.ndarray, limits: np.ndarray | None = None
    ) -> "Extents":
        """Measure the rows. `limits` (spans, 2) are the least and the greatest values in range."""
        rows, spans = len(features), len(bounds) - 1
        if limits is None:
            limits = np.tile([-np.inf, np.inf], (spans, 1))
        least, most = np.full(spans, np.inf), np.full(spans, -np.inf)
        stored, missing, outside = np.zeros((3, spans), np.int64)
        numbers, found = features.numbers, (limits, least, most, stored, missing, outside)
        if isinstance(numbers, DenseMatrix) and spans == numbers.width:
            _measure_columns(_entries(numbers).values, *found)
        else:
            _measure(*_entries(numbers), bounds, *found)
        # An absent entry is 0. A span of several slots always takes 0, so none is out of range.
        is_single = np.diff(bounds) == 1
        absent = np.where(is_single, rows - stored, rows)
        least = np.where(absent > 0, np.minimum(least, 0.0), least) + 0.0  # It turns -0.0 into 0.0.
        most = np.where(absent > 0, np.maximum(most, 0.0), most) + 0.0
        outside += absent * (is_single & ((limits[:, 0] > 0) | (limits[:, 1] < 0)))
        for slot, words in features.text.items():
            missing[bounds.searchsorted(slot, "right") - 1] = words.null_count
        return cls(bounds, rows, least, most, missing, outside)

    def __add__(self, other: "Extents") -> "Extents":
        return Extents(
            self.bounds,
            self.rows + other.rows,
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
            self.missing + other.missing,
            self.outside + other.outside,
        )


def _entries(numbers: Matrix) -> Entries:
    """Return the stored values without a copy. Dense rows list no slots."""
    values = numbers.values.ravel().view()
    values.flags.writeable = False  # as Arrow's are, so that Numba compiles the kernel less often
    if isinstance(numbers, DenseMatrix):
        return Entries(values, np.empty(0, np.int32), np.arange(len(numbers) + 1) * numbers.width)
    return Entries(values, numbers.slots, numbers.offsets)


@helper
def _span_of(slot: int, bounds: np.ndarray, guess: int) -> int:
    """Return the span that has this slot. Within a row, that is mostly the last one or the next."""
    guess += uint64(slot >= bounds[guess + uint64(1)])
    if bounds[guess] <= slot < bounds[guess + uint64(1)]:
        return guess
    low, high = uint64(0), uint64(len(bounds) - 1)
    while high - low > 1:
        middle = (low + high) >> uint64(1)
        low, high = (middle, high) if bounds[middle] <= slot else (low, middle)
    return low


@kernel
def _measure_columns(
    values: np.ndarray,
    limits: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    stored: np.ndarray,
    missing: np.ndarray,
    outside: np.ndarray,
) -> None:
    """Do as `_measure`, for dense rows in which each slot is a span, in vectorised loops."""
    width, low, high = len(least), limits[:, 0].copy(), limits[:, 1].copy()
    for slot in range(width):
        stored[slot] = len(values) // width
    for start in range(0, len(values), width):
        row = values[start : start + width]
        for slot in range(uint64(width)):
            value = np.float64(row[slot])
            least[slot] = choose(value < least[slot], value, least[slot])
            most[slot] = choose(value > most[slot], value, most[slot])
            missing[slot] += value != value
            outside[slot] += (value < low[slot]) | (value > high[slot])


@kernel
def _measure(
    values: np.ndarray,
    slots: np.ndarray,
    offsets: np.ndarray,
    bounds: np.ndarray,
    limits: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    stored: np.ndarray,
    missing: np.ndarray,
    outside: np.ndarray,
) -> None:
    """Add CSR rows to the arrays from `least` on, which are by span."""
    all_single = bounds[-1] == len(bounds) - 1
    for row in range(len(offsets) - 1):
        span, last_missing, last_outside = uint64(0), uint64(len(bounds)), uint64(len(bounds))
        for entry in range(offsets[row], offsets[row + 1]):
            slot = slots[uint64(entry)] if len(slots) else entry - offsets[row]
            span = uint64(slot) if all_single else _span_of(slot, bounds, span)
            value = np.float64(values[uint64(entry)])
            stored[span] += 1
            if least[span] <= value <= most[span] and limits[span, 0] <= value <= limits[span, 1]:
                continue
            if value != value:
                missing[span] += span != last_missing
                last_missing = span
                continue
            least[span], most[span] = min(least[span], value), max(most[span], value)
            if not limits[span, 0] <= value <= limits[span, 1]:
                outside[span] += span != last_outside
                last_outside = span
