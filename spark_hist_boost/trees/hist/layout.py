"""Where each column's bins lie in a histogram, and which of them a worker searches.

A shard's two copies of its bins: by column for splitting, and by row for histograms.

A histogram costs one add for each byte of a row. So in the row copy, columns with few bins share a
byte, as the digits of one number. Their own histograms are the margins of their group's.

The row copy is cut into *slabs* of a few groups each, whose cells fit in the CPU's cache together.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import helper
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.data.hashing import mix, mix_word
from spark_hist_boost.trees.hist.batch import NO_COLUMN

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


# A *draw* is a sample of the columns, as uint64 words: those whose hash under a key is at most a
# limit. If the third word is not 0, so many columns follow, ascending, and no others are allowed.
KEY, LIMIT, ALLOWED, DRAW_WORDS = range(4)
NO_LIMIT = np.uint64(2**64 - 1)
_ALL = slice(None)


def column_hashes(columns: np.ndarray, key: np.uint64 | np.ndarray) -> np.ndarray:
    return mix(columns.astype(np.uint64) + key)


@helper
def is_drawn(column: int, draw: np.ndarray) -> bool:
    if draw[ALLOWED]:
        allowed = draw[DRAW_WORDS : DRAW_WORDS + int64(draw[ALLOWED])]
        if allowed[min(first_from(allowed, uint64(column)), len(allowed) - 1)] != column:
            return False
    return draw[LIMIT] == NO_LIMIT or mix_word(uint64(column) + draw[KEY]) <= draw[LIMIT]


@helper
def first_from(values: np.ndarray, key: int) -> int:
    """As `searchsorted`, which is slow to compile."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < key else (low, middle)
    return low


class Share(NamedTuple):
    """The parts `first` to `stop` of a histogram that is cut into `parts`, between its columns."""

    first: int = 0
    stop: int = 1
    parts: int = 1

    def of(self, starts: np.ndarray) -> np.ndarray:
        """The first column and the one after the last, where the columns' bins start at these."""
        total = int(starts[-1])
        return starts.searchsorted([total * end // self.parts for end in (self.first, self.stop)])


class TreeLayouts(NamedTuple):
    """A row for each tree of an iteration. Its dense histograms have only the drawn columns."""

    draws: np.ndarray
    columns: np.ndarray  # int64 (trees, places); NO_COLUMN for bins that are not searched
    starts: np.ndarray  # int64 (trees, places + 1): of their bins
    sizes: np.ndarray  # by place, where all are drawn

    def redraw(self, draws: np.ndarray) -> None:
        if self.draws.tobytes() != draws.tobytes():
            self.draws[:] = draws
            drawn = column_hashes(self.columns, draws[:, [KEY]]) <= draws[:, [LIMIT]]
            self.starts[:, 1:] = (self.sizes * (drawn | (self.columns == NO_COLUMN))).cumsum(axis=1)

    def spans(self, share: Share, trees: np.ndarray | slice = _ALL) -> np.ndarray:
        """int64 (trees, 2): where a share's bins start and stop."""
        return np.array([starts[share.of(starts)] for starts in self.starts[trees]])


@dataclass(frozen=True)
class Layout:
    """The same in every process, whichever columns it has entries of."""

    edge_counts: np.ndarray  # these as in `Bins`
    sparse: np.ndarray
    dense: np.ndarray  # a shard that holds only some columns lists only those
    defaults: np.ndarray
    categorical: np.ndarray
    widest: int

    @classmethod
    def of(cls, bins: Bins) -> "Layout":
        return cls(*(getattr(bins, field.name) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.sparse)

    def __reduce__(self) -> tuple:
        """Without what is cached."""
        return Layout, tuple(getattr(self, field.name) for field in fields(self))

    def sizes(self, columns: np.ndarray) -> np.ndarray:
        """How many bins each has."""
        return self.edge_counts[columns].astype(np.int64) + 2

    @cached_property
    def has_sparse(self) -> bool:
        return bool(self.sparse.any())

    @cached_property
    def is_categorical(self) -> np.ndarray:
        flags = np.zeros(len(self), np.bool_)
        flags[self.categorical] = True
        return flags

    @property
    def mask_bytes(self) -> int:
        return (self.widest + 7) // 8

    @cached_property
    def dense_bins(self) -> int:
        return int(self.sizes(self.dense).sum())

    @cached_property
    def sparse_cells(self) -> int:
        """The most that a histogram can list."""
        return int(self.edge_counts.sum(dtype=np.int64, where=self.sparse) + self.sparse.sum())

    @cached_property
    def packing(self) -> Packing:
        return Packing.of(offsets_of(self.sizes(self.dense)))

    def sparse_share(self, share: Share) -> tuple[int, int, int]:
        """Its first column, the one after its last, and the most cells that those can list."""
        if share == Share() or not self.has_sparse:
            return 0, len(self), self.sparse_cells
        first, stop = share.of(self._cell_starts).tolist()
        return first, stop, int(self._cell_starts[stop] - self._cell_starts[first])

    @cached_property
    def _cell_starts(self) -> np.ndarray:
        return offsets_of((self.edge_counts.astype(np.int64) + 1) * self.sparse)

    def of_trees(self, trees: int, further: tuple[int, ...] = ()) -> TreeLayouts:
        """With every column drawn, and after them places of the `further` sizes."""
        columns = np.array([*self.dense.tolist(), *[NO_COLUMN] * len(further)], np.int64)
        sizes = np.array([*self.sizes(self.dense).tolist(), *further], np.int64)
        rows = np.array([0, NO_LIMIT, 0], np.uint64), columns, offsets_of(sizes)
        return TreeLayouts(*(np.tile(row, (trees, 1)) for row in rows), sizes)  # type: ignore[call-arg]
