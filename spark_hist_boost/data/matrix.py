"""The numbers in some rows, stored densely or sparsely. Absent means 0, and NaN means missing.

Values are kept as float32 where that loses nothing, and always handed out as float64.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.hashing import hash_rows


class SortedColumns(NamedTuple):
    """`values[starts[i] : starts[i + 1]]` are the entries of `slots[i]`, ascending, NaN last."""

    slots: np.ndarray
    starts: np.ndarray
    values: np.ndarray


def _read_only(values: np.ndarray) -> np.ndarray:
    """As Arrow's own buffers are. Numba would compile a kernel again for a writable array."""
    view = values.astype(np.float64, copy=False).view()
    view.flags.writeable = False
    return view


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.isnan(values[narrow != values]).all() else values


@dataclass(frozen=True)
class DenseMatrix:
    values: np.ndarray  # (rows, width)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def compacted(self) -> "DenseMatrix":
        return DenseMatrix(_narrowed(self.values))

    def columns(self, slots: np.ndarray, start: int, stop: int) -> np.ndarray:
        """A new float64 array of these ascending slots, for the rows in [start, stop)."""
        rows = self.values[start:stop]
        if len(slots) == self.width:
            return rows.astype(np.float64, order="C")
        return rows.take(slots, axis=1).astype(np.float64, copy=False)

    def sorted_columns(self) -> SortedColumns:
        columns = self.values.T.copy()
        columns.sort(axis=1)
        starts = np.arange(self.width + 1) * len(self)
        return SortedColumns(np.arange(self.width), starts, columns.ravel().astype(np.float64))

    def hashes(self) -> np.ndarray:
        offsets = np.arange(len(self) + 1) * self.width
        return hash_rows(_read_only(self.values.ravel()), np.empty(0, np.int32), offsets)


@dataclass(frozen=True)
class SparseMatrix:
    """Compressed rows: row i has the entries in [offsets[i], offsets[i + 1])."""

    values: np.ndarray
    slots: np.ndarray  # int32
    offsets: np.ndarray  # int64
    width: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def compacted(self) -> "Matrix":
        if 4 * len(self.values) >= len(self) * self.width:
            return DenseMatrix(self.columns(np.arange(self.width), 0, len(self))).compacted()
        return SparseMatrix(_narrowed(self.values), self.slots, self.offsets, self.width)

    def columns(self, slots: np.ndarray, start: int, stop: int) -> np.ndarray:
        offsets = self.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        dense = np.zeros((len(offsets) - 1, len(slots)))
        if len(slots):
            rows = np.repeat(np.arange(len(dense)), np.diff(offsets))
            places = np.searchsorted(slots, self.slots[entries]).clip(max=len(slots) - 1)
            wanted = slots[places] == self.slots[entries]
            dense[rows[wanted], places[wanted]] = self.values[entries][wanted]
        return dense

    def sorted_columns(self) -> SortedColumns:
        order = np.lexsort((self.values, self.slots))
        slots, starts = np.unique(self.slots[order], return_index=True)
        values = self.values[order].astype(np.float64)
        return SortedColumns(slots.astype(np.int64), np.append(starts, len(order)), values)

    def hashes(self) -> np.ndarray:
        return hash_rows(_read_only(self.values), self.slots, self.offsets)


Matrix = DenseMatrix | SparseMatrix
