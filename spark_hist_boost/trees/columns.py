"""A shard's bins, dense and sparse: what builds its histograms and parts its rows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock
from spark_hist_boost.trees.hist.dense import DenseBuilder
from spark_hist_boost.trees.hist.histogram import NO_CELLS, Histogram
from spark_hist_boost.trees.hist.layout import Layout
from spark_hist_boost.trees.hist.packing import columns_from
from spark_hist_boost.trees.hist.sparse import SparseColumns, lay_out_sparse

# While it is open: a number for each row, and for each number whether its rows go left.
Marks = AbstractContextManager[tuple[np.ndarray, np.ndarray]]


def lay_out_columns(layout: Layout, block: ArrayBlock, store: Store) -> None:
    """Takes the bins out of `block`, so that they are freed as soon as they are copied."""
    by_column = columns_from(block.by_row.pop("bins"))
    store["by_column"], store["slabs"] = by_column, layout.packing.slabs_from(by_column)
    if layout.has_sparse:
        lay_out_sparse(layout, block.by_row[LENGTHS], block.by_entry.pop("cells"), store)


class Columns:
    def __init__(self, layout: Layout, store: Store) -> None:
        self._layout, self._by_column = layout, store["by_column"]
        self._dense = DenseBuilder(store["slabs"], layout.packing)
        self._sparse = SparseColumns(store) if layout.has_sparse else None
        rows = self._by_column.shape[1]
        self._marks = np.zeros(rows * layout.has_sparse, self._by_column.dtype)

    def histogram(
        self, rows: np.ndarray, pairs: np.ndarray, draw: np.ndarray, *, low_precision: bool
    ) -> Histogram:
        tree = self._layout.of_tree(draw)
        dense = self._dense.build(rows, pairs, tree.starts, in_words=low_precision)
        if len(dense):
            total = _sum_of_bins(dense[: tree.starts[tree.places[0] + 1]])
        else:
            total = _sum_of_rows(rows, pairs)
        cells = NO_CELLS if self._sparse is None else self._sparse.cells(rows, pairs, draw)
        return Histogram(np.array(total), dense, cells)

    @contextmanager
    def marks(self, column: int, goes_left: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`goes_left` is by bin."""
        if self._sparse is None or not self._layout.sparse[column]:
            yield self._by_column[self._layout.dense.searchsorted(column)], goes_left
            return
        default_left = goes_left[self._layout.defaults[column]]
        others = self._sparse.rows_in(column, goes_left != default_left).astype(np.intp)
        self._marks[others] = 1
        yield self._marks, np.array([default_left, not default_left], np.uint8)
        self._marks[others] = 0


@kernel
def _sum_of_bins(bins: np.ndarray) -> tuple[int, int, int]:
    gradient = hessian = count = 0
    for own in bins:
        gradient, hessian, count = gradient + own[0], hessian + own[1], count + own[2]
    return gradient, hessian, count


@kernel
def _sum_of_rows(rows: np.ndarray, pairs: np.ndarray) -> tuple[int, int, int]:
    gradient = hessian = 0
    for row in rows:
        gradient, hessian = gradient + pairs[row, 0], hessian + pairs[row, 1]
    return gradient, hessian, len(rows)
