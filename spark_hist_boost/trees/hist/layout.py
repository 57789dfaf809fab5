"""Where each column's bins lie, in a histogram and in a shard's rows.

Bin 0 of every column holds its missing values. A tree's histograms have the bins of the dense
columns that were sampled for it, one column after another (`TreeLayouts`). Each worker sums and
searches one `Share` of them.

A shard keeps its dense bins twice: by column to partition rows, and by row to build histograms.
Building costs one add for each byte of a row, so in the copy by row a *group* of columns with few
bins shares one byte, as the digits of a number (`Packing`). A column's histogram is then a marginal
of its group's. That copy is cut into *slabs* of a few groups, whose sums fit the CPU's cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.arena import Arena, release, rows_of
from spark_hist_boost.compiled import helper
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.data.hashing import mix, mix_word
from spark_hist_boost.records import Uncached
from spark_hist_boost.trees.hist.batch import NO_COLUMN

SLAB = 32  # the most groups in a slab
_VALUES_IN_A_BYTE = 256
_BINS_AT_ONCE = 1 << 16  # Bins are transposed in tiles that stay in the CPU's cache.

# A *column sample* is a row of uint64 words. It has the columns whose hash under SALT is at most
# LIMIT. If ALLOWED is not 0, that many columns follow, ascending, and the sample has no others.
SALT, LIMIT, ALLOWED, SAMPLE_WORDS = range(4)
NO_LIMIT = np.uint64(2**64 - 1)
ALL_COLUMNS = np.array([0, NO_LIMIT, 0], np.uint64)


class Share(NamedTuple):
    """The parts `first` to `stop` of a histogram that is cut, between columns, into `parts`."""

    first: int
    stop: int
    parts: int

    def columns(self, starts: np.ndarray) -> np.ndarray:
        """Return its first column and the one after its last, given where their bins start."""
        total = int(starts[-1])
        return starts.searchsorted([total * end // self.parts for end in (self.first, self.stop)])


WHOLE = Share(0, 1, 1)


class TreeLayouts(NamedTuple):
    """The layout of the dense histograms of each of an iteration's trees."""

    samples: np.ndarray  # uint64 (trees, SAMPLE_WORDS): each tree's column sample
    columns: np.ndarray  # int64 (trees, columns); NO_COLUMN for bins that are built, not searched
    starts: np.ndarray  # int64 (trees, columns + 1): offsets; a column not sampled has no bins
    sizes: np.ndarray  # int64 (columns,): the bins that each has if sampled, for `resample`

    def resample(self, samples: np.ndarray) -> None:
        """Lay the histograms out for new column samples, in place, so that bound steps see it."""
        if self.samples.tobytes() != samples.tobytes():
            self.samples[:] = samples
            sampled = column_hashes(self.columns, samples[:, [SALT]]) <= samples[:, [LIMIT]]
            sizes = np.where(sampled | (self.columns == NO_COLUMN), self.sizes, 0)
            self.starts[:, 1:] = sizes.cumsum(axis=1)

    def spans(self, share: Share, trees: np.ndarray | None = None) -> np.ndarray:
        """Return int64 (trees, 2): where a share's bins start and stop in these trees, or all."""
        wanted = self.starts if trees is None else self.starts[trees]
        return np.array([starts[share.columns(starts)] for starts in wanted])


@dataclass(frozen=True)
class Layout(Uncached):
    """The fields of `Bins` that histograms need. All workers number columns and bins alike."""

    edge_counts: np.ndarray
    sparse: np.ndarray  # bool, by column
    dense: np.ndarray  # the dense columns; a shard that holds only some columns lists only those
    defaults: np.ndarray  # by column: the bin of the value 0
    categorical: np.ndarray  # the categorical columns
    widest: int  # the most bins of any column

    @classmethod
    def of(cls, bins: Bins) -> "Layout":
        return cls(*(getattr(bins, field.name) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.sparse)

    def sizes(self, columns: np.ndarray) -> np.ndarray:
        """Return how many bins each of these columns has."""
        return self.edge_counts[columns].astype(np.int64) + 2

    def of_trees(self, trees: int, extra_sizes: tuple[int, ...] = ()) -> TreeLayouts:
        """Lay out all dense columns, and then runs of `extra_sizes` bins that are not searched."""
        columns = np.array(self.dense.tolist() + [NO_COLUMN] * len(extra_sizes), np.int64)
        sizes = np.array([*self.sizes(self.dense).tolist(), *extra_sizes], np.int64)
        samples, starts = np.tile(ALL_COLUMNS, (trees, 1)), np.tile(offsets_of(sizes), (trees, 1))
        return TreeLayouts(samples, np.tile(columns, (trees, 1)), starts, sizes)

    def sparse_share(self, share: Share) -> tuple[int, int, int]:
        """Return a share's first column, the one after its last, and the most cells it can have."""
        if not self.has_sparse:
            return 0, 0, 0
        if share == WHOLE:
            return 0, len(self), self.sparse_cells
        first, stop = share.columns(self._cell_starts).tolist()
        return first, stop, int(self._cell_starts[stop] - self._cell_starts[first])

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
        """The most cells that a histogram can list."""
        return int(self.edge_counts.sum(dtype=np.int64, where=self.sparse) + self.sparse.sum())

    @cached_property
    def packing(self) -> "Packing":
        return Packing.of(offsets_of(self.sizes(self.dense)))

    @cached_property
    def _cell_starts(self) -> np.ndarray:
        return offsets_of((self.edge_counts.astype(np.int64) + 1) * self.sparse)


class Packing(NamedTuple):
    """The groups of dense columns. Group g has the columns `members[bounds[g] : bounds[g + 1]]`."""

    members: np.ndarray
    bounds: np.ndarray
    factors: np.ndarray  # by column: the place value of its digit
    sizes: np.ndarray  # by group: how many values it can have

    @classmethod
    def of(cls, starts: np.ndarray) -> "Packing":
        """Group the columns, narrowest first, given the offsets of their bins."""
        bins = np.diff(starts)
        members = np.argsort(bins, kind="stable")
        groups, factors = np.empty_like(members), np.empty_like(members)
        sizes: list[int] = []
        for column, count in zip(members.tolist(), bins[members].tolist(), strict=True):
            if not sizes or sizes[-1] * count > _VALUES_IN_A_BYTE:
                sizes.append(1)
            groups[column], factors[column] = len(sizes) - 1, sizes[-1]
            sizes[-1] *= count
        return cls(members, offsets_of(np.bincount(groups)), factors, np.array(sizes, np.int64))

    def slabs_from(self, by_column: np.ndarray, arena: Arena) -> np.ndarray:
        """Pack bins (columns, rows) as (slabs, rows, groups). The last slab may end in zeros."""
        count = max(-(-len(self.sizes) // SLAB), 1)
        width = -(-len(self.sizes) // count)
        slabs = arena.zeros((count, by_column.shape[1], width), by_column.dtype)
        factors, digits = self.factors.astype(by_column.dtype)[:, None], np.diff(self.bounds)
        for rows in _tiles(by_column.T, width, slabs, arena):
            packed = by_column[self.members[self.bounds[:-1]], rows]
            for digit in range(1, digits.max(initial=0)):
                columns = self.members[self.bounds[:-1][digits > digit] + digit]
                packed[digits > digit] += by_column[columns, rows] * factors[columns]
            for number, slab in enumerate(slabs):
                groups = packed[number * width : (number + 1) * width]
                slab[rows, : len(groups)] = groups.T
        return slabs


def transposed(bins: np.ndarray, arena: Arena) -> np.ndarray:
    """Return a contiguous copy (columns, rows) of bins (rows, columns)."""
    by_column = arena.zeros(bins.shape[::-1], bins.dtype)
    for rows in _tiles(bins, bins.shape[1], by_column, arena):
        by_column[:, rows] = bins[rows].T
    return by_column


def _tiles(bins: np.ndarray, width: int, copy: np.ndarray, arena: Arena) -> Iterator[slice]:
    """Sweep bins (rows, columns) to fill `copy`, in tiles of rows that are `width` wide."""
    step = max(_BINS_AT_ONCE // max(width, 1), 64)
    for piece in arena.sweep(len(bins), rows_of(bins)):
        for start in range(piece.start, piece.stop, step):
            yield slice(start, min(start + step, piece.stop))
        release(copy)


def column_hashes(columns: np.ndarray, salt: np.uint64 | np.ndarray) -> np.ndarray:
    return mix(columns.astype(np.uint64) + salt)


@helper
def is_sampled(column: int, sample: np.ndarray) -> bool:
    if sample[ALLOWED]:
        allowed = sample[SAMPLE_WORDS : SAMPLE_WORDS + int64(sample[ALLOWED])]
        if allowed[min(lower_bound(allowed, uint64(column)), len(allowed) - 1)] != column:
            return False
    return sample[LIMIT] == NO_LIMIT or mix_word(uint64(column) + sample[SALT]) <= sample[LIMIT]


@helper
def lower_bound(values: np.ndarray, key: int) -> int:
    """Return what `np.searchsorted` would, which is slow to compile."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < key else (low, middle)
    return low
