"""A vector for each row, for Spark or for NumPy."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.features import DENSE_VECTOR, SPARSE_VECTOR
from spark_hist_boost.data.runs import offsets_of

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
