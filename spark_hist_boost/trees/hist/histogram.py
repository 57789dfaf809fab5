"""A node's histogram: for each bin, its rows' sum of gradients, sum of hessians and count.

Dense columns have a row of sums for every bin. Sparse columns list only their *cells*: the bins
that have rows, each with a key, by ascending key. A sparse column's *default bin*, which holds its
zeros, is never listed. Its sums are the node's total minus the column's cells.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.communicator import reserved
from spark_hist_boost.collective.message import Message, add_into
from spark_hist_boost.collective.roles import StateLost, expected
from spark_hist_boost.compiled import choose, helper, kernel

GRADIENT, HESSIAN, COUNT, KEY = range(4)  # the lanes of a cell; a dense bin has no key

# A cell's key is its column, its bin, and a last bit that is set if it lies above the default bin.
COLUMN_SHIFT = 17
CELLS = "cells"  # the suffix of the names of cells in a message

# Such a function returns zeros of a shape and dtype, *stacked* along a first axis of workers.
Allocate = Callable[[tuple[int, ...], Any], np.ndarray]


def for_one_worker(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate as `Communicator.shared` does, for a worker that shares with no other."""
    return reserved((1, *shape), dtype)


class Histograms(NamedTuple):
    """The histograms of a batch's builds over one worker's rows, or stacked for several workers."""

    totals: np.ndarray  # int64 (builds, 3)
    dense: np.ndarray  # int64 (builds, bins, 3), each in the layout of its tree
    cells: np.ndarray  # int64 (cells, 4), histogram after histogram
    bounds: np.ndarray  # int64 (builds + 1,): the offsets of each histogram's cells

    @classmethod
    def stacked(
        cls, builds: int, bins: int, cells: int, allocate: Allocate = for_one_worker
    ) -> "Histograms":
        """Allocate so many bins and cells for each build. Room that is never used costs nothing."""
        shapes = (builds, 3), (builds, bins, 3), (builds * cells, 4), (builds + 1,)
        return cls(*(allocate(shape, np.int64) for shape in shapes))

    def of(self, workers: int | slice) -> "Histograms":
        return Histograms(*(array[workers] for array in self))

    def packed(self, spans: np.ndarray, sparse_share: tuple[int, int, int]) -> Message:
        """Return a message with each build's span of the dense bins and its share of the cells."""
        dense = [self.dense[build, first:stop] for build, (first, stop) in enumerate(spans)]
        message = {"totals": self.totals[: len(spans)].copy(), "dense": np.concatenate(dense)}
        first, stop, _ = sparse_share
        if first < stop:
            for build in range(len(spans)):
                message[f"{build}.{CELLS}"] = cells_between(self._cells(build), first, stop).copy()
        return message

    def load(self, message: Message, spans: np.ndarray) -> None:
        """Take in what `packed` returns. The dense bins outside the spans stay as they are."""
        self.totals[: len(spans)] = expected(message["totals"], np.int64, (len(spans), 3))
        dense = expected(message["dense"], np.int64, (int(np.diff(spans).sum()), 3))
        for build, (first, stop) in enumerate(spans.tolist()):
            self.dense[build, first:stop], dense = dense[: stop - first], dense[stop - first :]
            cells = message.get(f"{build}.{CELLS}", self.cells[:0])
            if len(cells) * len(self.totals) > len(self.cells):
                raise StateLost(f"a worker sent {len(cells):,} cells")
            self.bounds[build + 1] = self.bounds[build] + len(cells)
            self._cells(build)[:] = expected(cells, np.int64, (len(cells), 4))

    def _cells(self, build: int) -> np.ndarray:
        return self.cells[self.bounds[build] : self.bounds[build + 1]]


def add_histograms(total: Message, other: Message) -> Message:
    """Add two messages of `Histograms.packed`, and any other sums in them. Both are consumed."""
    names = [name for name in total if name.endswith(CELLS)]
    cells = {name: merge_cells(total.pop(name), other.pop(name)) for name in names}
    return add_into(total, other) | cells


def cells_between(cells: np.ndarray, first_column: int, stop_column: int) -> np.ndarray:
    """Return the cells of a range of columns. `searchsorted` would copy the keys first."""
    start = bisect_left(cells[:, KEY], first_column << COLUMN_SHIFT)
    return cells[start : bisect_left(cells[:, KEY], stop_column << COLUMN_SHIFT)]


def merge_cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the sum of two lists of cells."""
    if any(cells.dtype != np.int64 or cells.shape[1:] != (4,) for cells in (first, second)):
        raise ValueError(f"no cells have the shapes {first.shape} and {second.shape}")
    merged = np.empty((len(first) + len(second), 4), np.int64)
    return merged[: _merge_kernel(first, second, merged)]


def _merge(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> int:
    """Write the sum of two lists of cells to `out`, which overlaps neither. Return its length."""
    i = j = used = uint64(0)
    while i < len(first) and j < len(second):  # A branch on the keys would often be mispredicted.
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
    return int64(used) + len(rest)


def bin_of(keys: Any) -> Any:
    return keys >> 1 & 0xFFFF


# Python and compiled steps both need these two, so each is wrapped once for either.
_merge_kernel, merge_inline = kernel(_merge), helper(_merge)
bin_of_inline = helper(bin_of)
