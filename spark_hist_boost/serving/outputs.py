"""The output columns that explain a score.

A vector for each row, for Spark or for NumPy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import DENSE_VECTOR, SPARSE_VECTOR, Features
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer

Outputs = dict[str, np.ndarray]  # float64: (rows,), or (rows, k) for a vector

_DENSE_UP_TO = 4096  # longer vectors list only the values that are not 0


class RowVectors(NamedTuple):
    values: np.ndarray  # (rows, slots)
    slots: np.ndarray  # ascending; the others hold 0
    size: int

    @classmethod
    def dense(cls, values: np.ndarray) -> "RowVectors":
        return cls(values, np.arange(values.shape[1]), values.shape[1])

    def to_numpy(self) -> np.ndarray:
        if len(self.slots) == self.size:
            return self.values
        dense = np.zeros((len(self.values), self.size))
        dense[:, self.slots] = self.values
        return dense

    def to_arrow(self) -> pa.Array:
        """As VectorUDT's own struct, which the JVM then need not convert."""
        rows = len(self.values)
        if self.size <= max(_DENSE_UP_TO, len(self.slots)):
            kind, values = DENSE_VECTOR, self.to_numpy().ravel()
            offsets = pa.array(np.arange(rows + 1) * self.size, pa.int32())
            sizes, indices = pa.nulls(rows, pa.int32()), pa.nulls(rows, pa.list_(pa.int32()))
        else:
            stored = self.values != 0
            kind, values, sizes = (
                SPARSE_VECTOR,
                self.values[stored],
                np.full(rows, self.size, np.int32),
            )
            offsets = pa.array(offsets_of(stored.sum(axis=1)), pa.int32())
            indices = pa.ListArray.from_arrays(
                offsets, self.slots[stored.nonzero()[1]].astype(np.int32)
            )
        fields = (
            np.full(rows, kind, np.int8),
            sizes,
            indices,
            pa.ListArray.from_arrays(offsets, values),
        )
        return pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])


_LONGEST_VECTOR = 2**31 - 1


def leaf_vectors(predictor: Predictor, features: Features) -> RowVectors:
    return RowVectors.dense(predictor.leaves(features).T)


@dataclass(frozen=True)
class Contributions:
    """A vector has `blocks` parts, each with a value for every feature and then the bias."""

    explainer: Explainer
    width: int
    blocks: int
    scored: list[int]  # the block of each output; the others are of classes that had no rows

    def __post_init__(self) -> None:
        if self.blocks * (self.width + 1) > _LONGEST_VECTOR:
            raise InputError(
                f"contributionCol would need {self.blocks * (self.width + 1):,} slots, and a "
                f"vector has at most {_LONGEST_VECTOR:,}."
            )

    def __call__(self, features: Features) -> RowVectors:
        used = np.append(self.explainer.predictor.slots, self.width)
        values = np.zeros((len(features), self.blocks, len(used)))
        values[:, :, -1] = -CERTAIN
        values[:, self.scored] = self.explainer.contributions(features)
        slots = (np.arange(self.blocks)[:, None] * (self.width + 1) + used).ravel()
        size = self.blocks * (self.width + 1)
        return RowVectors(values.reshape(len(features), len(slots)), slots, size)
