"""Where each column's bins lie in a histogram, and which of them a worker searches."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import helper
from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.hashing import mix, mix_word
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.trees.hist.batch import NO_COLUMN
from spark_hist_boost.trees.hist.packing import Packing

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
