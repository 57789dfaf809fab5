"""The numeric features of some rows, stored densely or sparsely behind one set of methods.

An absent entry is 0, and NaN is missing. Values are kept as float32 where that loses nothing, and
are returned as float64 except by `sorted_columns`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import ABSENT, SlotIndex, offsets_of, places_in_runs, run_bounds
from spark_hist_boost.data.hashing import hash_rows

_TILE_CELLS = 1 << 14  # Rows are transposed in tiles that stay in the CPU's cache.


class SortedValues(NamedTuple):
    """`values[starts[i] : starts[i + 1]]` are the entries of `slots[i]`, ascending, NaN last."""

    slots: np.ndarray
    starts: np.ndarray
    values: np.ndarray


class Entries(NamedTuple):
    """Compressed sparse rows (CSR), in the types that kernels take."""

    values: np.ndarray  # float64
    slots: np.ndarray  # int32
    offsets: np.ndarray  # int64


@dataclass(frozen=True)
class DenseMatrix:
    """A value for every row and slot. Its methods' docstrings also hold for `SparseMatrix`."""

    values: np.ndarray  # (rows, width)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def compacted(self) -> "DenseMatrix":
        """Return the same values in the form that is best for keeping them."""
        return DenseMatrix(_narrowed(self.values))

    def columns(self, slots: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return a new float64 array of these ascending slots, for the rows in [start, stop)."""
        rows = self.values[start:stop]
        if len(slots) == self.width:
            return rows.astype(np.float64, order="C")
        return rows.take(slots, axis=1).astype(np.float64, copy=False)

    def rows(self, start: int, stop: int) -> "DenseMatrix":
        return DenseMatrix(self.values[start:stop])

    def restricted(self, index: SlotIndex) -> "DenseMatrix":
        """Return only these slots, renumbered by their position in the index."""
        if len(index.slots) == self.width:
            return self
        return DenseMatrix(self.values.take(index.slots, axis=1))

    def entries(self) -> Entries:
        stored = self.values != 0
        values, slots = self.values[stored].astype(np.float64), stored.nonzero()[1]
        return Entries(values, slots.astype(np.int32), offsets_of(stored.sum(axis=1)))

    def sorted_columns(self) -> SortedValues:
        columns = np.empty(self.values.shape[::-1], self.values.dtype)
        step = max(_TILE_CELLS // max(self.width, 1), 64)
        for start in range(0, len(self), step):
            columns[:, start : start + step] = self.values[start : start + step].T
        columns.sort(axis=1)
        starts = np.arange(self.width + 1) * len(self)
        return SortedValues(np.arange(self.width), starts, columns.ravel())

    def hashes(self) -> np.ndarray:
        offsets = np.arange(len(self) + 1) * self.width
        return hash_rows(_read_only(self.values.ravel()), np.empty(0, np.int32), offsets)


@dataclass(frozen=True)
class SparseMatrix:
    """Compressed sparse rows: row i has the entries in [offsets[i], offsets[i + 1])."""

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
        dense = np.zeros((stop - start, len(slots)))
        if len(slots):
            values, places, offsets = self.rows(start, stop).restricted(SlotIndex(slots)).entries()
            dense[np.repeat(np.arange(len(dense)), np.diff(offsets)), places] = values
        return dense

    def rows(self, start: int, stop: int) -> "SparseMatrix":
        offsets = self.offsets[start : stop + 1]
        kept = slice(offsets[0], offsets[-1])
        return SparseMatrix(self.values[kept], self.slots[kept], offsets - offsets[0], self.width)

    def restricted(self, index: SlotIndex) -> "SparseMatrix":
        places = index.find(self.slots)
        kept = np.flatnonzero(places != ABSENT)
        if len(kept) == len(places):
            return SparseMatrix(self.values, places, self.offsets, len(index.slots))
        offsets = np.searchsorted(kept, self.offsets)
        return SparseMatrix(self.values[kept], places[kept], offsets, len(index.slots))

    def entries(self) -> Entries:
        return Entries(self.values.astype(np.float64), self.slots, self.offsets)

    def sorted_columns(self) -> SortedValues:
        # Two sorts of plain numbers are ten times as fast as `lexsort`.
        by_value = np.argsort(self.values)
        keys = self.slots[by_value].astype(np.int64) << 32 | np.arange(len(by_value))
        keys.sort()
        slots = keys >> 32
        starts, values = run_bounds(slots), self.values[by_value][keys & 0xFFFFFFFF]
        return SortedValues(slots[starts[:-1]], starts, values)

    def hashes(self) -> np.ndarray:
        return hash_rows(_read_only(self.values), self.slots, self.offsets)


Matrix = DenseMatrix | SparseMatrix


def side_by_side(parts: list[Matrix]) -> Matrix:
    """Join matrices of the same rows into one, which is dense only if all of them are."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, DenseMatrix) for part in parts):
        return DenseMatrix(np.hstack([part.values for part in parts]))
    entries = [part.entries() for part in parts]
    offsets = np.sum([part.offsets for part in entries], axis=0)
    values, slots = np.empty(offsets[-1]), np.empty(offsets[-1], np.int32)
    free, width = offsets[:-1].copy(), 0
    for part, csr in zip(parts, entries, strict=True):
        places = places_in_runs(free, np.diff(csr.offsets))
        values[places], slots[places] = csr.values, csr.slots + width
        free += np.diff(csr.offsets)
        width += part.width
    return SparseMatrix(values, slots, offsets, width)


def stacked(parts: list[Matrix]) -> Matrix:
    """Join matrices of the same width, one below another."""
    if all(isinstance(part, DenseMatrix) for part in parts):
        return DenseMatrix(np.vstack([part.values for part in parts]))
    values, slots, offsets = zip(*(part.entries() for part in parts), strict=True)
    lengths = np.concatenate(list(map(np.diff, offsets)))
    arrays = np.concatenate(values), np.concatenate(slots), offsets_of(lengths)
    return SparseMatrix(*arrays, parts[0].width).compacted()


def taken_rows(matrix: Matrix, rows: np.ndarray) -> Matrix:
    if isinstance(matrix, DenseMatrix):
        return DenseMatrix(matrix.values.take(rows, axis=0))
    lengths = np.diff(matrix.offsets)[rows]
    kept = places_in_runs(matrix.offsets[rows], lengths)
    return SparseMatrix(matrix.values[kept], matrix.slots[kept], offsets_of(lengths), matrix.width)


def with_slots_moved(matrix: Matrix, moved: dict[int, int]) -> Matrix:
    """Return the matrix with some slots permuted. `moved` maps old slots to new ones."""
    if not moved:
        return matrix
    old, new = np.array(sorted(moved.items())).T
    if isinstance(matrix, DenseMatrix):
        values = matrix.values.copy()
        values[:, new] = matrix.values[:, old]
        return DenseMatrix(values)
    places = SlotIndex(old).find(matrix.slots)
    slots = np.where(places == ABSENT, matrix.slots, new[places])
    return _compressed(matrix, _rows_of(matrix), slots, matrix.values)


def with_columns(matrix: Matrix, slots: np.ndarray, columns: np.ndarray) -> Matrix:
    """Return the matrix with `columns` (rows, slots) in these ascending slots, which may be new."""
    width = int(slots.max(initial=matrix.width - 1)) + 1
    if isinstance(matrix, DenseMatrix):
        values = np.zeros((len(matrix), width))
        values[:, : matrix.width], values[:, slots] = matrix.values, columns
        return DenseMatrix(values)
    matrix = replace(matrix, width=width)
    kept, (rows, places) = SlotIndex(slots).find(matrix.slots) == ABSENT, columns.nonzero()
    return _compressed(
        matrix,
        np.append(_rows_of(matrix)[kept], rows),
        np.append(matrix.slots[kept], slots[places]),
        np.append(matrix.values[kept], columns[rows, places]),
    )


def _read_only(values: np.ndarray) -> np.ndarray:
    """Return a float64 view, read-only like Arrow's, so that Numba compiles kernels once."""
    view = values.astype(np.float64, copy=False).view()
    view.flags.writeable = False
    return view


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.isnan(values[narrow != values]).all() else values


def _rows_of(matrix: SparseMatrix) -> np.ndarray:
    return np.repeat(np.arange(len(matrix)), np.diff(matrix.offsets))


def _compressed(
    like: SparseMatrix, rows: np.ndarray, slots: np.ndarray, values: np.ndarray
) -> SparseMatrix:
    """Build CSR rows with ascending slots, since a linear model's sums depend on their order."""
    order = np.argsort(rows << 32 | slots)
    offsets = offsets_of(np.bincount(rows, minlength=len(like)))
    return SparseMatrix(values[order], slots[order].astype(np.int32), offsets, like.width)
