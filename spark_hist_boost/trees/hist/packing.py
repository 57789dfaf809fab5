"""A shard's two copies of its bins: by column for splitting, and by row for histograms.

A histogram costs one add for each byte of a row. So in the row copy, columns with few bins share a
byte, as the digits of one number. Their own histograms are the margins of their group's.

The row copy is cut into *slabs* of a few groups each, whose cells fit in the CPU's cache together.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.runs import offsets_of

SLAB = 32  # groups, at most
_VALUES_IN_A_BYTE = 256
_CELLS_AT_ONCE = 1 << 16  # transposed in pieces that stay in the CPU's cache


class Packing(NamedTuple):
    """Group g has the columns `members[bounds[g] : bounds[g + 1]]`."""

    members: np.ndarray
    bounds: np.ndarray
    factors: np.ndarray  # of each column: the place value of its digit
    sizes: np.ndarray  # of each group: how many values it can have

    @classmethod
    def of(cls, starts: np.ndarray) -> "Packing":
        """`starts` are of each column's bins."""
        bins = np.diff(starts)
        members = np.argsort(bins, kind="stable")
        groups, factors = np.empty_like(members), np.empty_like(members)
        sizes: list[int] = []
        for column, count in zip(members.tolist(), bins[members].tolist(), strict=True):
            if not sizes or sizes[-1] * count > _VALUES_IN_A_BYTE:
                sizes.append(1)
            groups[column], factors[column] = len(sizes) - 1, sizes[-1]
            sizes[-1] *= count
        bounds = offsets_of(np.bincount(groups))
        return cls(members, bounds, factors, np.array(sizes, np.int64))

    def slabs_from(self, by_column: np.ndarray) -> np.ndarray:
        """(slabs, rows, groups in each), from (columns, rows). The last slab may end in zeros."""
        count = max(-(-len(self.sizes) // SLAB), 1)
        width = -(-len(self.sizes) // count)
        slabs = np.zeros((count, by_column.shape[1], width), by_column.dtype)
        factors, counts = self.factors.astype(by_column.dtype)[:, None], np.diff(self.bounds)
        for rows in _pieces(by_column.shape[1], width):
            packed = by_column[self.members[self.bounds[:-1]], rows]
            for digit in range(1, counts.max(initial=0)):
                columns = self.members[self.bounds[:-1][counts > digit] + digit]
                packed[counts > digit] += by_column[columns, rows] * factors[columns]
            for number, slab in enumerate(slabs):
                own = packed[number * width : (number + 1) * width]
                slab[rows, : len(own)] = own.T
        return slabs


def columns_from(bins: np.ndarray) -> np.ndarray:
    """(columns, rows), from (rows, columns)."""
    by_column = np.empty(bins.shape[::-1], bins.dtype)
    for rows in _pieces(*bins.shape):
        by_column[:, rows] = bins[rows].T
    return by_column


def _pieces(rows: int, columns: int) -> list[slice]:
    step = max(_CELLS_AT_ONCE // max(columns, 1), 64)
    return [slice(start, start + step) for start in range(0, rows, step)]
