"""The hot loop: for each bin, the sums of gradients and hessians and the count of a node's rows."""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import add_lanes, helper, kernel, prefetch

GRADIENT, HESSIAN, COUNT = range(3)  # a histogram is int64 (bins, 3)

_LANES = 4  # while building, a cell is padded to 256 bits, so that one add updates it
_TILE = 32  # columns built together: their cells fit in the L2 cache
_STRIDE = 258  # cells from one byte-sized column to the next; 256 would crowd a few cache sets
_AHEAD = 12  # rows to prefetch


class HistogramBuilder:
    def __init__(self, bins: np.ndarray, starts: np.ndarray) -> None:
        self._bins, self._starts = bins, starts
        self._stride = max(_STRIDE, int(np.diff(starts).max()) + 2)
        words = _TILE * self._stride * _LANES
        spare = np.zeros(words + 8, np.int64)
        aligned = (
            -spare.ctypes.data % 64 // 8
        )  # a cell across two cache lines costs half as much again
        self._cells = spare[aligned : aligned + words]

    def build(
        self, rows: np.ndarray, pairs: np.ndarray, columns: np.ndarray, out: np.ndarray
    ) -> None:
        """Write the histograms of `columns` (ascending) over `rows`. The rest of `out` is left."""
        _build(self._bins, rows, pairs, columns, self._starts, self._stride, self._cells, out)


@helper
def _add_rows(
    bins: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    columns: np.ndarray,
    stride: int,
    cells: np.ndarray,
) -> None:
    width, count = uint64(bins.shape[1]), uint64(len(columns))
    first, last = uint64(columns[0]), uint64(columns[count - uint64(1)])
    plain = stride == _STRIDE and last - first + uint64(1) == count
    for i in range(len(rows)):
        ahead = uint64(rows[uint64(min(i + _AHEAD, len(rows) - 1))])
        prefetch(bins, ahead * width + first)
        prefetch(bins, ahead * width + last)
        prefetch(pairs, ahead * uint64(2))
        row = uint64(rows[i])
        lanes = (pairs[row, 0], pairs[row, 1], 1, 0)
        if plain:  # unrolled to four instructions a cell, as every offset is a constant
            for j in range(uint64(_TILE)):
                if j == count:
                    break
                cell = j * uint64(_STRIDE) + uint64(bins[row, first + j])
                add_lanes(cells, cell * uint64(_LANES), lanes)
        else:
            for j in range(count):
                cell = j * uint64(stride) + uint64(bins[row, uint64(columns[j])])
                add_lanes(cells, cell * uint64(_LANES), lanes)


@kernel
def _build(
    bins: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    stride: int,
    cells: np.ndarray,
    out: np.ndarray,
) -> None:
    """`cells` is all zeros before and after."""
    for first in range(0, len(columns), _TILE):
        tile = columns[first : first + _TILE]
        _add_rows(bins, rows, pairs, tile, stride, cells)
        for j in range(len(tile)):
            source = uint64(j * stride * _LANES)
            for target in range(uint64(starts[tile[j]]), uint64(starts[tile[j] + 1])):
                for lane in range(uint64(3)):
                    out[target, lane] = cells[source + lane]
                    cells[source + lane] = 0
                source += uint64(_LANES)
