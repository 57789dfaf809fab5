"""For each bin, the sums of gradients and hessians and the count of a node's rows.

Dense columns have a place for every bin. Sparse columns list only the *cells* that have rows, and
never the default bin, whose sums are the node's total less the others.
"""

from dataclasses import dataclass

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.rounds.message import Message

GRADIENT, HESSIAN, COUNT, KEY = range(4)

# A cell's key is its column, its bin, and a last bit that is set if it lies above the default bin.
COLUMN_SHIFT = 17
BIN_MASK = 0xFFFF

CELLS = "cells"
NO_CELLS = np.empty((0, 4), np.int64)

_MOST_EMPTIED = 0.25  # the share of cells without rows, past which they are taken out


@dataclass(slots=True)
class Histogram:
    total: np.ndarray  # int64 (3,)
    dense: np.ndarray  # int64 (bins, 3)
    cells: np.ndarray  # int64 (cells, 4), by ascending key
    emptied: int = 0  # cells that subtraction has left without rows

    @classmethod
    def received(cls, message: Message, place: int) -> "Histogram":
        cells = message.get(f"{place}.{CELLS}", NO_CELLS)
        return cls(message["totals"][place], message[f"{place}.dense"], cells)

    @property
    def nbytes(self) -> int:
        return self.dense.nbytes + self.cells.nbytes

    def detached(self) -> "Histogram":
        """One that keeps no larger buffer alive."""
        arrays = self.total, self.dense, self.cells
        total, dense, cells = (array if array.base is None else array.copy() for array in arrays)
        return Histogram(total, dense, cells, self.emptied)

    def less(self, child: "Histogram") -> "Histogram":
        """The child's sibling, in time that follows the child's size. Consumes this one."""
        self.total -= child.total
        self.dense -= child.dense
        if len(child.cells):
            self.emptied += _subtract(self.cells, child.cells)
            if self.emptied > _MOST_EMPTIED * len(self.cells):
                self.cells, self.emptied = self.cells.compress(self.cells[:, COUNT], axis=0), 0
        return self

    def cells_of(self, first_column: int, stop_column: int) -> np.ndarray:
        if not len(self.cells):
            return self.cells
        start, stop = (
            _place_of(self.cells, c << COLUMN_SHIFT) for c in (first_column, stop_column)
        )
        return self.cells[start:stop]


def as_message(histograms: list[Histogram], *, sparse: bool) -> Message:
    """`sparse` is the same in all shards' answers, so that they have the same names."""
    message = {"totals": np.array([each.total for each in histograms], np.int64).reshape(-1, 3)}
    message |= {f"{place}.dense": each.dense for place, each in enumerate(histograms)}
    if sparse:
        message |= {f"{place}.{CELLS}": each.cells for place, each in enumerate(histograms)}
    return message


def merge_cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if any(cells.dtype != np.int64 or cells.shape[1:] != (4,) for cells in (first, second)):
        raise ValueError(f"no cells have the shapes {first.shape} and {second.shape}")
    merged = np.empty((len(first) + len(second), 4), np.int64)
    merged.resize((_merge(first, second, merged), 4), refcheck=False)
    return merged


@helper
def _search(cells: np.ndarray, key: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if cells[uint64(middle), KEY] < key else (low, middle)
    return low


@kernel
def _place_of(cells: np.ndarray, key: int) -> int:
    """NumPy's `searchsorted` would copy the column of keys first."""
    return _search(cells, key, 0, len(cells))


@kernel
def _subtract(whole: np.ndarray, part: np.ndarray) -> int:
    """Returns how many cells it empties."""
    place = emptied = 0
    for cell in range(uint64(len(part))):
        key, step = part[cell, KEY], 1
        while place + step < len(whole) and whole[uint64(place + step - 1), KEY] < key:
            place, step = place + step, 2 * step
        place = _search(whole, key, place, min(place + step, len(whole)) - 1)
        if place < len(whole):
            for lane in range(KEY):
                whole[uint64(place), lane] -= part[cell, lane]
            emptied += whole[uint64(place), COUNT] == 0
            place += 1
    return emptied


@kernel
def _merge(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> int:
    i = j = used = uint64(0)
    while i < len(first) and j < len(second):  # without a branch on the keys, which are random
        from_first, from_second = first[i, KEY] <= second[j, KEY], second[j, KEY] <= first[i, KEY]
        for lane in range(KEY):
            out[used, lane] = first[i, lane] * from_first + second[j, lane] * from_second
        out[used, KEY] = min(first[i, KEY], second[j, KEY])
        i, j, used = i + uint64(from_first), j + uint64(from_second), used + uint64(1)
    rest = first[i:] if i < len(first) else second[j:]
    for cell in range(uint64(len(rest))):
        for lane in range(4):
            out[used + cell, lane] = rest[cell, lane]
    return int(used) + len(rest)
