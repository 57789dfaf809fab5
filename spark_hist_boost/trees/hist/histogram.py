"""For each bin, the sums of gradients and hessians and the count of a node's rows.

Dense columns have a place for every bin. Sparse columns list only the *cells* that have rows, and
never the default bin, whose sums are the node's total less the others.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import uint64

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import expected
from spark_hist_boost.compiled import choose, helper, kernel, prefetch

GRADIENT, HESSIAN, COUNT, KEY = range(4)

# A cell's key is its column, its bin, and a last bit that is set if it lies above the default bin.
COLUMN_SHIFT = 17


def bin_of(keys: Any) -> Any:
    return keys >> 1 & 0xFFFF


key_bin = helper(bin_of)

CELLS = "cells"
NO_CELLS = np.empty((0, 4), np.int64)

_WINDOW = 8  # keys compared at once
_AHEAD = 96  # cells to prefetch
_MOST_EMPTIED = 0.25  # the share of cells without rows, past which they are taken out


@dataclass(slots=True)
class Histogram:
    total: np.ndarray  # int64 (3,)
    dense: np.ndarray  # int64 (bins, 3)
    cells: np.ndarray  # int64 (cells, 4), by ascending key
    emptied: int = 0  # cells that subtraction has left without rows

    @classmethod
    def received(cls, message: Message, place: int) -> "Histogram":
        dense, cells = message[f"{place}.dense"], message.get(f"{place}.{CELLS}", NO_CELLS)
        return cls(
            expected(message["totals"][place], np.int64, (3,)),
            expected(dense, np.int64, (len(dense), 3)),
            expected(cells, np.int64, (len(cells), 4)),
        )

    @property
    def nbytes(self) -> int:
        return self.dense.nbytes + self.cells.nbytes

    def detached(self) -> "Histogram":
        """One that keeps no larger buffer alive."""
        arrays = self.total, self.dense, self.cells
        total, dense, cells = (array if array.base is None else array.copy() for array in arrays)
        return Histogram(total, dense, cells, self.emptied)

    def less(self, child: "Histogram") -> "Histogram":
        """The child's sibling. Consumes this one, which must be `detached`."""
        self.total -= child.total
        self.dense -= child.dense
        if len(child.cells):
            self.emptied += _subtract(self.cells, child.cells)
            if self.emptied > _MOST_EMPTIED * len(self.cells):
                self.cells.resize((_drop_emptied(self.cells), 4), refcheck=False)
                self.emptied = 0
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


@kernel
def _place_of(cells: np.ndarray, key: int) -> int:
    """NumPy's `searchsorted` would copy the column of keys first."""
    low, high = 0, len(cells)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if cells[middle, KEY] < key else (low, middle)
    return low


@kernel
def _subtract(whole: np.ndarray, part: np.ndarray) -> int:
    """Returns how many cells it empties. It finds them without a branch that could be mistaken."""
    place, emptied, last = uint64(0), 0, uint64(len(whole) - 1)
    for cell in range(uint64(len(part) if len(whole) else 0)):
        key = part[cell, KEY]
        while place < last and whole[min(place + uint64(_WINDOW), last), KEY] < key:
            prefetch(whole, (place + uint64(_AHEAD)) * uint64(4))
            place = min(place + uint64(_WINDOW), last)
        prefetch(whole, (place + uint64(_AHEAD)) * uint64(4))
        smaller = uint64(0)
        for step in range(uint64(_WINDOW)):
            smaller += uint64(whole[min(place + step, last), KEY] < key)
        place = min(place + smaller, last)
        for lane in range(KEY):
            whole[place, lane] -= part[cell, lane]
        emptied += whole[place, COUNT] == 0
    return emptied


@kernel
def _drop_emptied(cells: np.ndarray) -> int:
    used = uint64(0)
    for cell in range(uint64(len(cells))):
        for lane in range(4):
            cells[used, lane] = cells[cell, lane]
        used += uint64(cells[used, COUNT] != 0)
    return int(used)


@kernel
def _merge(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> int:
    i = j = used = uint64(0)
    while i < len(first) and j < len(second):  # without a branch on the keys, which are random
        from_first, from_second = first[i, KEY] <= second[j, KEY], second[j, KEY] <= first[i, KEY]
        for lane in range(KEY):
            both = choose(from_first, first[i, lane], 0), choose(from_second, second[j, lane], 0)
            out[used, lane] = both[0] + both[1]
        out[used, KEY] = choose(from_first, first[i, KEY], second[j, KEY])
        i, j, used = i + uint64(from_first), j + uint64(from_second), used + uint64(1)
    rest = first[i:] if i < len(first) else second[j:]
    for cell in range(uint64(len(rest))):
        for lane in range(4):
            out[used + cell, lane] = rest[cell, lane]
    return int(used) + len(rest)
