"""A shard's two copies of its bins: by column for splitting, and by row for histograms.

A histogram costs one add for each byte of a row. So in the row copy, columns with few bins share a
byte, as the digits of one number. Their own histograms are the margins of their group's.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.runs import offsets_of

_VALUES_IN_A_BYTE = 256
_CELLS_AT_ONCE = 1 << 16  # transposed in pieces that stay in the CPU's cache


class Packing(NamedTuple):
    """Group g has the columns `members[bounds[g] : bounds[g + 1]]`."""

    members: np.ndarray
    bounds: np.ndarray
    groups: np.ndarray  # of each column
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
        return cls(members, bounds, groups, factors, np.array(sizes, np.int64))

    def rows_from(self, by_column: np.ndarray) -> np.ndarray:
        """(rows, groups), from (columns, rows)."""
        by_row = np.empty((by_column.shape[1], len(self.sizes)), by_column.dtype)
        factors, counts = self.factors.astype(by_column.dtype)[:, None], np.diff(self.bounds)
        for rows in _pieces(*by_column.shape[::-1]):
            packed = by_column[self.members[self.bounds[:-1]], rows]
            for digit in range(1, counts.max(initial=0)):
                columns = self.members[self.bounds[:-1][counts > digit] + digit]
                packed[counts > digit] += by_column[columns, rows] * factors[columns]
            by_row[rows] = packed.T
        return by_row


def columns_from(bins: np.ndarray) -> np.ndarray:
    """(columns, rows), from (rows, columns)."""
    by_column = np.empty(bins.shape[::-1], bins.dtype)
    for rows in _pieces(*bins.shape):
        by_column[:, rows] = bins[rows].T
    return by_column


def _pieces(rows: int, columns: int) -> list[slice]:
    step = max(_CELLS_AT_ONCE // max(columns, 1), 64)
    return [slice(start, start + step) for start in range(0, rows, step)]
