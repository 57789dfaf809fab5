"""The keys of the weights, and the step from rows to blocks of them.

Key 0 is the intercept. The dense features follow, then the sparse ones. A constant feature has no
key, and so a coefficient of 0, as in MLlib. With an intercept, dense features are centred.

Each feature's weighted mean and spread, from the reading pass. Only used features take room.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.arrays import SlotIndex, union
from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock
from spark_hist_boost.data.features import name_of
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError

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


_DENSE_SHARE = 0.25  # of the rows' weight; a rarer feature's mean is small beside its spread
_ROUNDING = 1e-12  # a smaller share of the weight is the error of summing it in two ways


class Spreads(NamedTuple):
    """By key."""

    variances: np.ndarray  # unbiased, as MLlib's; 0 for the intercept
    mean_squares: np.ndarray  # of the values as they are used, centred or not
    shares: np.ndarray  # of the weight that is in rows where it is stored


@dataclass(frozen=True)
class KeySpace:
    dense_slots: np.ndarray
    sparse_slots: np.ndarray
    centres: np.ndarray  # of the dense features
    value_type: type[np.floating]

    def __len__(self) -> int:
        return 1 + len(self.dense_slots) + len(self.sparse_slots)

    def __reduce__(self) -> tuple:
        """Without what is cached."""
        return KeySpace, (self.dense_slots, self.sparse_slots, self.centres, self.value_type)

    def empty_block(self) -> ArrayBlock:
        by_row = {
            "dense": np.empty((0, len(self.dense_slots)), self.value_type),
            **dict.fromkeys(["labels", "weights", "offsets"], np.empty(0)),
            HASHES: np.empty(0, np.uint64),
            LENGTHS: np.empty(0, np.uint32),
        }
        by_entry = {"keys": np.empty(0, np.int32), "values": np.empty(0, self.value_type)}
        return ArrayBlock(by_row, by_entry)

    def blocks(self, rows: Rows, classes: list[Label]) -> Iterator[ArrayBlock]:
        numbers, block = rows.features.numbers, self.empty_block()
        by_row, by_entry = block.by_row, block.by_entry
        if isinstance(numbers, DenseMatrix):
            dense = numbers.restricted(SlotIndex(self.dense_slots)).values
        else:
            dense = numbers.columns(self.dense_slots, 0, len(numbers))
        by_row["dense"], by_row[HASHES] = dense.astype(self.value_type, copy=False), rows.hashes
        by_row["labels"] = encode_labels(rows.labels, classes)
        given = {"weights": rows.weights, "offsets": rows.offsets}
        by_row |= {name: array for name, array in given.items() if array is not None}
        if len(self.sparse_slots):
            values, places, offsets = numbers.restricted(self._sparse_index).entries()
            by_row[LENGTHS] = np.diff(offsets).astype(np.uint32)
            by_entry["keys"] = places + np.int32(1 + len(self.dense_slots))
            by_entry["values"] = values.astype(self.value_type, copy=False)
        yield block

    @cached_property
    def _sparse_index(self) -> SlotIndex:
        return SlotIndex(self.sparse_slots)


def find_space(
    moments: Moments, total_weight: float, schema: Schema, *, centring: bool
) -> tuple[KeySpace, Spreads]:
    _check_finite(moments, schema)
    stored, mean, squares = moments.sums.T
    shares = stored / total_weight
    absent = np.where(shares < 1 - _ROUNDING, 1 - shares, 0.0)
    variances, means = squares / total_weight + mean * mean * shares * absent, mean * shares
    dense = np.flatnonzero((shares >= _DENSE_SHARE) & (variances > 0))
    sparse = np.flatnonzero((shares < _DENSE_SHARE) & (variances > 0))
    centres = means[dense] * centring
    space = KeySpace(
        moments.slots[dense],
        moments.slots[sparse],
        centres,
        np.float32 if moments.narrow else np.float64,
    )
    means[dense] -= centres
    shares[dense] = 1.0
    used = np.concatenate([dense, sparse])
    # MLlib divides by the total weight less this much of it, which is n - 1 for equal weights.
    unbiasing = 1 / max(1 - moments.squared_weights / total_weight / total_weight, _ROUNDING)
    return space, Spreads(
        np.append(0.0, variances[used] * unbiasing),
        np.append(1.0, (variances + means * means)[used]),
        np.append(1.0, shares[used]),
    )


def _check_finite(moments: Moments, schema: Schema) -> None:
    with np.errstate(over="ignore"):
        flawed = ~np.isfinite(moments.sums[:, SQUARES] + moments.sums[:, MEAN] ** 2)
    if flawed.any():
        first = int(flawed.argmax())
        name, others = name_of(int(moments.slots[first]), schema.feature_names), flawed.sum() - 1
        if np.isfinite(moments.sums[first, MEAN]):
            raise InputError(f"Feature '{name}' is too large to be squared. Scale it down.")
        more = f" So have {others:,} more." if others else ""
        raise InputError(f"In '{schema.features_column}': {not_finite(name)}{more}")


def not_finite(feature: str) -> str:
    return f"Feature '{feature}' has null, NaN or infinite values, which a linear model cannot use."
