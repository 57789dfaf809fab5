"""The keys of the weights, and the step from rows to blocks of them.

Key 0 is the intercept. The dense features follow, then the sparse ones. A constant feature has no
key, and so a coefficient of 0, as in MLlib. With an intercept, dense features are centred.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.matrix import DenseMatrix
from spark_hist_boost.data.names import name_of
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.slots import SlotIndex
from spark_hist_boost.data.survey import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.moments import MEAN, SQUARES, Moments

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
