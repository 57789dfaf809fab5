"""Each feature's weighted mean and spread, from the reading pass. Only used features take room."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.keys import union
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.data.rows import Rows

# A feature's sums, over its stored values. Absent zeros are added at the end.
WEIGHT, MEAN, SQUARES = range(3)  # the last is of the distances from the mean


class Moments(NamedTuple):
    slots: np.ndarray  # int32, ascending
    sums: np.ndarray  # (slots, 3)
    squared_weights: float
    narrow: bool  # whether float32 holds every value


@dataclass(frozen=True)
class MomentFinder:
    def summarise(self, rows: Rows) -> Moments:
        numbers, weights = rows.features.numbers, rows.weights_or_ones
        if isinstance(numbers, DenseMatrix):
            slots, sums = np.arange(numbers.width, dtype=np.int32), np.zeros((numbers.width, 3))
            _add_dense(numbers.values, weights, sums)
            slots, sums = slots[sums[:, WEIGHT] > 0], sums[sums[:, WEIGHT] > 0]
        else:
            slots, sums = _of_sparse(numbers, weights)
        return Moments(slots, sums, float(weights @ weights), numbers.values.dtype == np.float32)

    def merge(self, first: Moments, second: Moments) -> Moments:
        slots, first_places, second_places = union(first.slots, second.slots)
        sums = np.zeros((len(slots), 3))
        _pool(first.sums, first_places, sums)
        _pool(second.sums, second_places, sums)
        squared_weights = first.squared_weights + second.squared_weights
        return Moments(slots, sums, squared_weights, first.narrow and second.narrow)


def _of_sparse(numbers: SparseMatrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = numbers.slots.astype(np.int64) << 32 | np.arange(len(numbers.slots))
    order.sort()  # several times as fast as `argsort`
    slots, sums = np.empty(len(order), np.int32), np.empty((len(order), 3))
    by_entry = np.repeat(weights, np.diff(numbers.offsets))
    used = _add_sparse(order, numbers.values, by_entry, slots, sums)
    return slots[:used], sums[:used]


@kernel
def _add_dense(values: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Sums distances from a value of the column, so that a constant has exactly no spread."""
    width = uint64(values.shape[1])
    totals, means, squares = np.zeros(width), np.zeros(width), np.zeros(width)
    firsts = np.zeros(width)
    for row in range(len(values)):
        for slot in range(width):
            value = np.float64(values[row, slot])
            weight = weights[row] if value != 0.0 else 0.0
            firsts[slot] = value if totals[slot] == 0.0 else firsts[slot]
            totals[slot] += weight
            means[slot] += weight * (value - firsts[slot])
    for slot in range(width):
        means[slot] = firsts[slot] + means[slot] / totals[slot]
    for row in range(len(values)):
        for slot in range(width):
            value = np.float64(values[row, slot])
            squares[slot] += (weights[row] if value != 0.0 else 0.0) * (value - means[slot]) ** 2
    for slot in range(width):
        sums[slot, WEIGHT], sums[slot, MEAN] = totals[slot], means[slot]
        sums[slot, SQUARES] = squares[slot]


@kernel
def _add_sparse(
    order: np.ndarray, values: np.ndarray, weights: np.ndarray, slots: np.ndarray, sums: np.ndarray
) -> int:
    """Welford's updates. `order` is slot << 32 | entry, sorted."""
    last = -1
    for key in order:
        value, weight = values[uint64(key & 0xFFFFFFFF)], weights[uint64(key & 0xFFFFFFFF)]
        if value == 0.0:
            continue
        if last < 0 or slots[last] != key >> 32:
            last += 1
            slots[last], sums[last, WEIGHT] = key >> 32, 0.0
            sums[last, MEAN], sums[last, SQUARES] = value, 0.0
        distance = value - sums[last, MEAN]
        sums[last, WEIGHT] += weight
        sums[last, MEAN] += distance * (weight / sums[last, WEIGHT])
        sums[last, SQUARES] += weight * distance * (value - sums[last, MEAN])
    return last + 1


@kernel
def _pool(part: np.ndarray, places: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(part)):
        place = uint64(places[i])
        before, distance = sums[place, WEIGHT], part[i, MEAN] - sums[place, MEAN]
        share = part[i, WEIGHT] / (before + part[i, WEIGHT])
        sums[place, WEIGHT] += part[i, WEIGHT]
        sums[place, MEAN] += distance * share
        sums[place, SQUARES] += part[i, SQUARES] + distance * before * distance * share
