"""Where each column's bins lie in a histogram, and which owner has them."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.trees.hist.histogram import Histogram
from spark_hist_boost.trees.hist.packing import Packing
from spark_hist_boost.trees.train.sampling import EVERY_COLUMN, Draw


class Spans(NamedTuple):
    """A dense histogram's columns: int64 (columns, 3), of the column, its start and its stop."""

    numeric: np.ndarray
    categorical: np.ndarray
    bins: int


class Share(NamedTuple):
    """One owner's part of a tree's histograms."""

    spans: Spans
    first_bin: int
    sparse_columns: tuple[int, int]  # the first, and the one after the last

    def of(self, histogram: Histogram) -> Histogram:
        dense = histogram.dense[self.first_bin : self.first_bin + self.spans.bins]
        return Histogram(histogram.total, dense, histogram.cells_of(*self.sparse_columns))


@dataclass(frozen=True)
class Layout:
    """The same in every process, whichever columns it has entries of."""

    edge_counts: np.ndarray  # these as in `Bins`
    sparse: np.ndarray
    dense: np.ndarray  # a shard that holds only some columns lists only those
    defaults: np.ndarray
    categorical: np.ndarray
    widest: int
    trees_at_once: int
    _by_draw: dict[bytes, "TreeLayout"] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, bins: Bins, trees_at_once: int) -> "Layout":
        arrays = bins.edge_counts, bins.sparse, bins.dense, bins.defaults, bins.categorical
        return cls(*arrays, bins.widest, trees_at_once)

    def __len__(self) -> int:
        return len(self.sparse)

    def __reduce__(self) -> tuple:
        """Without what is cached."""
        return Layout, tuple(getattr(self, each.name) for each in fields(self) if each.init)

    def sizes(self, columns: np.ndarray) -> np.ndarray:
        """How many bins each has."""
        return self.edge_counts[columns].astype(np.int64) + 2

    @cached_property
    def has_sparse(self) -> bool:
        return bool(self.sparse.any())

    @property
    def mask_bytes(self) -> int:
        return (self.widest + 7) // 8

    @cached_property
    def dense_bins(self) -> int:
        return int(self.sizes(self.dense).sum())

    @cached_property
    def sparse_cells(self) -> int:
        """The most that a histogram can list, if no value is missing."""
        return int(self.edge_counts.sum(dtype=np.int64, where=self.sparse))

    @cached_property
    def packing(self) -> Packing:
        return Packing.of(offsets_of(self.sizes(self.dense)))

    def spans(self, columns: np.ndarray) -> Spans:
        """Of a histogram that has these columns, one after another."""
        starts = offsets_of(self.sizes(columns))
        table = np.column_stack([columns, starts[:-1], starts[1:]])
        categorical = np.isin(columns, self.categorical)
        return Spans(table[~categorical], table[categorical], int(starts[-1]))

    def of_tree(self, draw: np.ndarray) -> "TreeLayout":
        if (found := self._by_draw.get(key := draw.tobytes())) is None:
            if len(self._by_draw) > 2 * self.trees_at_once:
                self._by_draw.clear()
            found = self._by_draw[key] = TreeLayout(self, Draw(*draw))
        return found


class TreeLayout:
    """A tree's histograms have only the columns that were drawn for it."""

    def __init__(self, layout: Layout, draw: Draw) -> None:
        self._layout, self._draw = layout, draw
        drawn = draw.takes(layout.dense)
        self.places = np.flatnonzero(drawn)  # among the dense columns
        self.starts = offsets_of(layout.sizes(layout.dense) * drawn)  # by place
        self._shares: dict[int, list[Share]] = {}

    def shares(self, count: int) -> list[Share]:
        """Runs of columns with about equally many bins, of the dense and of the sparse ones."""
        if count not in self._shares:
            dense, starts = self._layout.dense[self.places], self.starts[self.places]
            starts = np.append(starts, self.starts[-1])
            bounds = pairwise(_even_bounds(starts, count)), pairwise(self._sparse_bounds(count))
            self._shares[count] = [
                Share(self._layout.spans(dense[first:stop]), int(starts[first]), sparse)
                for (first, stop), sparse in zip(*bounds, strict=True)
            ]
        return self._shares[count]

    def _sparse_bounds(self, count: int) -> list[int]:
        layout = self._layout
        if count == 1:
            return [0, len(layout)]
        drawn = layout.sparse
        if self._draw != EVERY_COLUMN:
            drawn = drawn & self._draw.takes(np.arange(len(layout)))
        return _even_bounds(offsets_of(np.maximum(layout.edge_counts, 1) * drawn), count)


def _even_bounds(starts: np.ndarray, count: int) -> list[int]:
    inner = np.searchsorted(starts, np.arange(1, count) * starts[-1] // count)
    return [0, *inner.tolist(), len(starts) - 1]
