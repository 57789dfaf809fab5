"""The features of a linear model: their statistics, and the keys of their weights.

A pass over the rows finds the `Moments`: the weighted mean and variance of each feature in use.
From those, `build_key_space` gives each weight a key on the parameter server. Key 0 is the
intercept. The dense features follow, then the sparse ones. A constant feature has no key, and so a
coefficient of 0, as in MLlib. With an intercept, dense features are centred.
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
from spark_hist_boost.data.matrix import DenseMatrix, Matrix, SparseMatrix
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.records import Uncached

# The columns of `Moments.sums`. They cover nonzero values, and `build_key_space` adds the zeros.
_WEIGHT, _MEAN, _SQUARES = range(3)  # The squares are of the deviations from the mean.

DENSE_SHARE = 0.25  # A feature in less of the weight has a small mean, and needs no centring.
_ROUNDING = 1e-12  # A smaller share of the weight is the error of summing it in two ways.
_BLOCK = 1 << 16  # The driver works on this many features at a time, to keep its temporaries small.


class Moments(NamedTuple):
    """The weight, mean and squared deviations of each feature that has a value other than 0."""

    slots: np.ndarray  # int32, ascending
    sums: np.ndarray  # (slots, 3)
    squared_weights: float  # the sum over all rows
    fits_float32: bool  # whether float32 holds every value

    @classmethod
    def of(cls, numbers: Matrix, weights: np.ndarray) -> "Moments":
        if isinstance(numbers, DenseMatrix):
            slots, sums = np.arange(numbers.width, dtype=np.int32), np.zeros((numbers.width, 3))
            _add_dense(numbers.values, weights, sums)
            slots, sums = slots[sums[:, _WEIGHT] > 0], sums[sums[:, _WEIGHT] > 0]
        else:
            slots, sums = _sparse_moments(numbers, weights)
        return cls(slots, sums, float(weights @ weights), numbers.values.dtype == np.float32)

    def merged(self, other: "Moments") -> "Moments":
        slots, own_indices, other_indices = union(self.slots, other.slots)
        sums = np.zeros((len(slots), 3))
        _merge_moments(self.sums, own_indices, sums)
        _merge_moments(other.sums, other_indices, sums)
        squared_weights = self.squared_weights + other.squared_weights
        return Moments(slots, sums, squared_weights, self.fits_float32 and other.fits_float32)

    def at(self, slots: np.ndarray) -> np.ndarray:
        """Return the `sums` of these slots, which are 0 for one that is not listed."""
        places, sums = self.slots.searchsorted(slots), np.zeros((len(slots), 3))
        is_listed = np.append(self.slots, -1)[places] == slots
        sums[is_listed] = self.sums[places[is_listed]]
        return sums


class KeyStats(NamedTuple):
    """What the solvers scale their steps and penalties by. Each array has a value for each key."""

    variances: np.ndarray  # unbiased, as MLlib's; 0 for the intercept
    mean_squares: np.ndarray  # of the values that the solvers see, so after any centring
    shares: np.ndarray  # the share of the total weight in rows that store the key
    priors: np.ndarray | None = None  # an L2 penalty besides that of the settings


@dataclass(frozen=True)
class KeySpace(Uncached):
    """Which feature each key stands for, and how rows become blocks under those keys."""

    dense_slots: np.ndarray
    sparse_slots: np.ndarray
    centres: np.ndarray  # what the solvers subtract from each dense feature
    value_type: type[np.floating]

    def __len__(self) -> int:
        return 1 + len(self.dense_slots) + len(self.sparse_slots)

    @property
    def slots(self) -> np.ndarray:
        """The feature of each key after the intercept's."""
        return np.concatenate([self.dense_slots, self.sparse_slots])

    def empty_block(self) -> ArrayBlock:
        """Return a block of no rows, with the types and shapes that all blocks have."""
        by_row = {
            "dense": np.empty((0, len(self.dense_slots)), self.value_type),
            **dict.fromkeys(["labels", "weights", "offsets"], np.empty(0)),
            HASHES: np.empty(0, np.uint64),
            LENGTHS: np.empty(0, np.uint32),
        }
        by_entry = {"keys": np.empty(0, np.int32), "values": np.empty(0, self.value_type)}
        return ArrayBlock(by_row, by_entry)

    def blocks(self, rows: Rows, classes: list[Label]) -> Iterator[ArrayBlock]:
        """Yield the rows as a block: a matrix of dense features, and (key, value) for the rest."""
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
            values, indices, indptr = numbers.restricted(self._sparse_index).entries()
            by_row[LENGTHS] = np.diff(indptr).astype(np.uint32)
            by_entry["keys"] = indices + np.int32(1 + len(self.dense_slots))
            by_entry["values"] = values.astype(self.value_type, copy=False)
        yield block

    @cached_property
    def _sparse_index(self) -> SlotIndex:
        return SlotIndex(self.sparse_slots)


def build_key_space(
    moments: Moments,
    total_weight: float,
    schema: Schema,
    *,
    centring: bool,
    dense_share: float = DENSE_SHARE,
) -> tuple[KeySpace, KeyStats, np.ndarray]:
    """Give each feature that varies a key. Return the keys, their statistics and their means."""
    _check_finite(moments, schema)
    sums = moments.sums
    is_dense, is_sparse = np.empty((2, len(sums)), bool)
    for block in in_blocks(len(sums)):
        shares, _, variances = _with_zeros(sums[block], total_weight)
        is_dense[block] = (shares >= dense_share) & (variances > 0)
        is_sparse[block] = (shares < dense_share) & (variances > 0)
    _, means, variances = _with_zeros(sums[is_dense], total_weight)
    centres = means if centring else np.zeros(len(means))
    value_type = np.float32 if moments.fits_float32 else np.float64
    space = KeySpace(moments.slots[is_dense], moments.slots[is_sparse], centres, value_type)

    stats = KeyStats(np.zeros(len(space)), np.ones(len(space)), np.ones(len(space)))
    keys, key_means = slice(1, 1 + len(centres)), np.ones(len(space))
    key_means[keys] = means
    stats.variances[keys], stats.mean_squares[keys] = variances, variances + (means - centres) ** 2
    for block in in_blocks(len(sums)):
        shares, means, variances = _with_zeros(sums[block][is_sparse[block]], total_weight)
        keys = slice(keys.stop, keys.stop + len(shares))
        stats.variances[keys], stats.mean_squares[keys] = variances, variances + means**2
        stats.shares[keys], key_means[keys] = shares, means
    # This is MLlib's correction of a weighted variance, which is n / (n - 1) for equal weights.
    unbiasing = 1 / max(1 - moments.squared_weights / total_weight / total_weight, _ROUNDING)
    np.multiply(stats.variances, unbiasing, out=stats.variances)
    return space, stats, key_means


def means_where_present(moments: Moments, gaps: Moments, total_weight: float) -> np.ndarray:
    """Return the mean of each slot of `gaps`, over the rows in which it has a value."""
    nonzero, means, _ = moments.at(gaps.slots).T
    zeros = total_weight - gaps.sums[:, _WEIGHT] - nonzero
    has_zeros = zeros > _ROUNDING * total_weight  # A constant's mean must be exactly its value.
    return means * np.divide(nonzero, nonzero + zeros, out=np.ones(len(means)), where=has_zeros)


def in_blocks(count: int) -> Iterator[slice]:
    """Cut a number of features, or of keys, into the blocks that the driver works on."""
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def _with_zeros(sums: np.ndarray, total_weight: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's nonzero share of the weight, and its mean and variance in all rows."""
    nonzero_weight, mean, squares = sums.T
    shares = nonzero_weight / total_weight
    absent = np.where(shares < 1 - _ROUNDING, 1 - shares, 0.0)
    return shares, mean * shares, squares / total_weight + mean * mean * shares * absent


def _check_finite(moments: Moments, schema: Schema) -> None:
    with np.errstate(over="ignore"):
        bad = ~np.isfinite(moments.sums[:, _SQUARES] + moments.sums[:, _MEAN] ** 2)
    if bad.any():
        first = int(bad.argmax())
        name, others = name_of(int(moments.slots[first]), schema.feature_names), bad.sum() - 1
        if np.isfinite(moments.sums[first, _MEAN]):
            raise InputError(f"Feature '{name}' is too large to be squared. Scale it down.")
        more = f" So have {others:,} more." if others else ""
        raise InputError(f"In '{schema.features_column}': {not_finite_message(name)}{more}")


def not_finite_message(feature: str, *, takes_missing: bool = True) -> str:
    """Return the message that refuses a feature, in `fit` or in `transform`."""
    if takes_missing:
        return f"Feature '{feature}' has infinite values, which a linear model cannot use."
    return f"Feature '{feature}' has null, NaN or infinite values, which this model cannot use."


def _sparse_moments(numbers: SparseMatrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = numbers.slots.astype(np.int64) << 32 | np.arange(len(numbers.slots))
    order.sort()  # This is several times as fast as `argsort`.
    slots, sums = np.empty(len(order), np.int32), np.empty((len(order), 3))
    by_entry = np.repeat(weights, np.diff(numbers.offsets))
    used = _add_sparse(order, numbers.values, by_entry, slots, sums)
    return slots[:used], sums[:used]


@kernel
def _add_dense(values: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Fill `sums` (width, 3) from `values` (rows, width), in two passes.

    The first sums deviations from a value of the column, so a constant's variance is exactly 0.
    """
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
        sums[slot, _WEIGHT], sums[slot, _MEAN] = totals[slot], means[slot]
        sums[slot, _SQUARES] = squares[slot]


@kernel
def _add_sparse(
    order: np.ndarray, values: np.ndarray, weights: np.ndarray, slots: np.ndarray, sums: np.ndarray
) -> int:
    """Fill `slots` and `sums` by Welford's updates, and return how many slots are in use.

    `order` is slot << 32 | entry, sorted. `values` and `weights` are indexed by entry.
    """
    last = -1
    for key in order:
        value, weight = values[uint64(key & 0xFFFFFFFF)], weights[uint64(key & 0xFFFFFFFF)]
        if value == 0.0:
            continue
        if last < 0 or slots[last] != key >> 32:
            last += 1
            slots[last], sums[last, _WEIGHT] = key >> 32, 0.0
            sums[last, _MEAN], sums[last, _SQUARES] = value, 0.0
        delta = value - sums[last, _MEAN]
        sums[last, _WEIGHT] += weight
        sums[last, _MEAN] += delta * (weight / sums[last, _WEIGHT])
        sums[last, _SQUARES] += weight * delta * (value - sums[last, _MEAN])
    return last + 1


@kernel
def _merge_moments(part: np.ndarray, indices: np.ndarray, sums: np.ndarray) -> None:
    """Merge row i of `part` into row `indices[i]` of `sums`, by Chan's formula."""
    for i in range(len(part)):
        index = uint64(indices[i])
        before, delta = sums[index, _WEIGHT], part[i, _MEAN] - sums[index, _MEAN]
        share = part[i, _WEIGHT] / (before + part[i, _WEIGHT])
        sums[index, _WEIGHT] += part[i, _WEIGHT]
        sums[index, _MEAN] += delta * share
        sums[index, _SQUARES] += part[i, _SQUARES] + delta * before * delta * share
