"""For each bin, the sums of gradients and hessians and the count of a node's rows.

Dense columns have a place for every bin. Sparse columns list only the *cells* that have rows, by
ascending key, and never the default bin, whose sums are the node's total less the others.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.message import Message, add_into
from spark_hist_boost.collective.roles import StateLost, expected
from spark_hist_boost.compiled import choose, helper, kernel

GRADIENT, HESSIAN, COUNT, KEY = range(4)

# A cell's key is its column, its bin, and a last bit that is set if it lies above the default bin.
COLUMN_SHIFT = 17
CELLS = "cells"  # in a message, each histogram's are named by its place and this


def bin_of(keys: Any) -> Any:
    return keys >> 1 & 0xFFFF


key_bin = helper(bin_of)


class Histograms(NamedTuple):
    """Those of a batch's builds, over one worker's rows. Several workers' are stacked."""

    totals: np.ndarray  # int64 (builds, 3)
    dense: np.ndarray  # int64 (builds, bins, 3), laid out as each one's tree is
    cells: np.ndarray  # int64 (cells, 4), histogram after histogram
    bounds: np.ndarray  # where each one's cells start, and where the last one's stop

    @classmethod
    def stacked(cls, allocate: Any, capacity: int, bins: int, cells: int) -> "Histograms":
        """Each has room for so many bins and cells. Room that is never used takes no memory."""
        shapes = (capacity, 3), (capacity, bins, 3), (capacity * cells, 4), (capacity + 1,)
        return cls(*(allocate(shape, np.int64) for shape in shapes))

    def of(self, workers: int | slice) -> "Histograms":
        return Histograms(*(array[workers] for array in self))

    def cells_of(self, place: int) -> np.ndarray:
        return self.cells[self.bounds[place] : self.bounds[place + 1]]

    def packed(self, spans: np.ndarray, columns: tuple[int, ...]) -> Message:
        """These spans of the first ones' bins, and the cells of a range of columns, if any."""
        dense = [self.dense[place, first:stop] for place, (first, stop) in enumerate(spans)]
        message = {"totals": self.totals[: len(spans)].copy(), "dense": np.concatenate(dense)}
        for place in range(len(spans)) if columns else ():
            message[f"{place}.{CELLS}"] = within(self.cells_of(place), *columns[:2]).copy()
        return message

    def load(self, message: Message, spans: np.ndarray) -> None:
        """The reverse of `packed`. The bins outside the spans stay as they are."""
        self.totals[: len(spans)] = expected(message["totals"], np.int64, (len(spans), 3))
        dense = expected(message["dense"], np.int64, (int(np.diff(spans).sum()), 3))
        for place, (first, stop) in enumerate(spans.tolist()):
            self.dense[place, first:stop], dense = dense[: stop - first], dense[stop - first :]
            cells = message.get(f"{place}.{CELLS}", self.cells[:0])
            if len(cells) * len(self.totals) > len(self.cells):
                raise StateLost(f"a worker sent {len(cells):,} cells")
            self.bounds[place + 1] = self.bounds[place] + len(cells)
            self.cells_of(place)[:] = expected(cells, np.int64, (len(cells), 4))


def add_histograms(total: Message, other: Message) -> Message:
    """Merges what `Histograms.packed` gives, and any other sums. Both are consumed."""
    listed = [name for name in total if name.endswith(CELLS)]
    cells = {name: merge_cells(total.pop(name), other.pop(name)) for name in listed}
    return add_into(total, other) | cells


def within(cells: np.ndarray, first_column: int, stop_column: int) -> np.ndarray:
    """`searchsorted` would copy the keys first."""
    ends = (column << COLUMN_SHIFT for column in (first_column, stop_column))
    return cells[slice(*(bisect_left(cells[:, KEY], key) for key in ends))]


def merge_cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if any(cells.dtype != np.int64 or cells.shape[1:] != (4,) for cells in (first, second)):
        raise ValueError(f"no cells have the shapes {first.shape} and {second.shape}")
    merged = np.empty((len(first) + len(second), 4), np.int64)
    return merged[: _merge_cells(first, second, merged)]


def merge_into(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> int:
    """Returns how many cells `out` has got."""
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
    return int64(used) + len(rest)


_merge_cells, merge_inline = kernel(merge_into), helper(merge_into)
