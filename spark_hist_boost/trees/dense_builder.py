"""The hot loop: the dense part of a histogram, from a node's rows."""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import add_lanes, helper, kernel, prefetch
from spark_hist_boost.trees.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.packing import Packing

_LANES = 4  # while building, a cell is padded to 256 bits, so that one add updates it
_TILE = 32  # groups built together: their cells fit in the L2 cache
_STRIDE = 258  # cells from one byte-sized group to the next; 256 would crowd a few cache sets
_AHEAD = 12  # rows to prefetch


def aligned_zeros(words: int) -> np.ndarray:
    """int64. A cell that lies across two cache lines is slower by half."""
    spare = np.zeros(words + 8, np.int64)
    start = -spare.ctypes.data % 64 // 8
    return spare[start : start + words]


class DenseBuilder:
    def __init__(self, by_row: np.ndarray, packing: Packing) -> None:
        self._by_row, self._packing = by_row, packing
        self._stride = max(_STRIDE, int(packing.sizes.max(initial=0)) + 2)
        self._cells = aligned_zeros(_TILE * self._stride * _LANES)

    def build(
        self, rows: np.ndarray, pairs: np.ndarray, columns: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """`starts` are of all columns in the result, where only `columns` have any room."""
        out = np.empty((starts[-1], 3), np.int64)
        if len(columns):
            members, bounds, group_of, factors, sizes = self._packing
            groups = np.bincount(group_of[columns]).nonzero()[0]
            layout = members, bounds, factors, sizes, starts
            _build(self._by_row, rows, pairs, groups, *layout, self._stride, self._cells, out)
        return out


@helper
def _add_rows(
    by_row: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    groups: np.ndarray,
    stride: int,
    cells: np.ndarray,
) -> None:
    width, count = uint64(by_row.shape[1]), uint64(len(groups))
    first, last = uint64(groups[0]), uint64(groups[count - uint64(1)])
    plain = stride == _STRIDE and last - first + uint64(1) == count
    for i in range(len(rows)):
        ahead = uint64(rows[uint64(min(i + _AHEAD, len(rows) - 1))])
        prefetch(by_row, ahead * width + first)
        prefetch(by_row, ahead * width + last)
        prefetch(pairs, ahead * uint64(2))
        row = uint64(rows[i])
        lanes = (pairs[row, 0], pairs[row, 1], 1, 0)
        if plain:  # unrolled to four instructions a cell, as every offset is a constant
            for j in range(uint64(_TILE)):
                if j == count:
                    break
                cell = j * uint64(_STRIDE) + uint64(by_row[row, first + j])
                add_lanes(cells, cell * uint64(_LANES), lanes)
        else:
            for j in range(count):
                cell = j * uint64(stride) + uint64(by_row[row, uint64(groups[j])])
                add_lanes(cells, cell * uint64(_LANES), lanes)


@helper
def _write_margin(cells: np.ndarray, factor: int, out: np.ndarray) -> None:
    """One column's histogram, from that of its group, in which its digit is worth `factor`."""
    for digit in range(len(out)):
        gradient = hessian = count = 0
        higher = digit * factor * _LANES
        while higher < len(cells):
            for lower in range(factor):
                word = uint64(higher + lower * _LANES)
                gradient += cells[word]
                hessian += cells[word + uint64(1)]
                count += cells[word + uint64(2)]
            higher += factor * len(out) * _LANES
        out[digit, GRADIENT], out[digit, HESSIAN], out[digit, COUNT] = gradient, hessian, count


@kernel
def _build(
    by_row: np.ndarray,
    rows: np.ndarray,
    pairs: np.ndarray,
    groups: np.ndarray,
    members: np.ndarray,
    bounds: np.ndarray,
    factors: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    stride: int,
    cells: np.ndarray,
    out: np.ndarray,
) -> None:
    """`cells` is all zeros before and after."""
    for first in range(0, len(groups), _TILE):
        tile = groups[first : first + _TILE]
        _add_rows(by_row, rows, pairs, tile, stride, cells)
        for j in range(len(tile)):
            own = cells[j * stride * _LANES : (j * stride + sizes[tile[j]]) * _LANES]
            for column in members[bounds[tile[j]] : bounds[tile[j] + 1]]:
                _write_margin(own, factors[column], out[starts[column] : starts[column + 1]])
            for word in range(uint64(len(own))):
                own[word] = 0
