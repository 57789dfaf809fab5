"""A shard's sparse columns, stored twice: by row for histograms, and by cell for splitting.

The shard numbers only the cells that it has entries in.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import add_lanes, helper, kernel, lowest_bit, prefetch
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.dense import aligned_zeros
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, COUNT, KEY, Histograms
from spark_hist_boost.trees.hist.layout import Layout, is_drawn
from spark_hist_boost.trees.hist.partition import START, STOP, TREE, NodeRows

_AHEAD = 6  # rows to prefetch
_CACHED_WORDS = 1 << 19  # more sums than these are far enough from the CPU to be worth prefetching


def lay_out_sparse(layout: Layout, lengths: np.ndarray, cells: np.ndarray, store: Store) -> None:
    """`cells` is consumed."""
    counts = np.zeros(int(layout.edge_counts.sum(dtype=np.int64)) + 2 * len(layout), np.uint32)
    used = _count(cells, counts)
    keys, cell_offsets = np.empty(used, np.int64), np.zeros(used + 1, np.int64)
    _number(layout.edge_counts, layout.defaults, counts, keys, cell_offsets)
    row_offsets, cell_rows = offsets_of(lengths), np.empty(len(cells), np.uint32)
    _transpose(row_offsets, cells, counts, cell_offsets[:-1].copy(), cell_rows)
    store["keys"], store["cell_offsets"], store["cell_rows"] = keys, cell_offsets, cell_rows
    store["row_offsets"], store["row_cells"] = row_offsets, cells


class SparseRows(NamedTuple):
    """The cells of each row, and room to sum them in."""

    keys: np.ndarray
    offsets: np.ndarray
    cells: np.ndarray
    sums: np.ndarray  # four words for each cell; zeros between uses
    touched: np.ndarray  # a bit for each cell; likewise
    listed: np.ndarray

    @classmethod
    def of(cls, store: Store) -> "SparseRows":
        count = len(keys := store["keys"])
        spare = np.zeros(count // 64 + 1, np.uint64), np.empty(count, np.uint32)
        return cls(keys, store["row_offsets"], store["row_cells"], aligned_zeros(4 * count), *spare)


@helper
def build_cells(
    sparse: SparseRows, rows: NodeRows, batch: Batch, draws: np.ndarray, out: Histograms
) -> None:
    """The sparse part of each histogram, for the columns that were drawn for its tree."""
    for build in range(batch.sizes[BUILDS]):
        record, first = rows.records[batch.builds[build, 0]], out.bounds[build]
        own, gradient_pairs = (
            rows.order[record[TREE], record[START] : record[STOP]],
            rows.gradient_pairs[record[TREE]],
        )
        _add_rows(sparse.offsets, sparse.cells, own, gradient_pairs, sparse.sums, sparse.touched)
        listed = sparse.listed[: _list_touched(sparse.touched, sparse.listed)]
        count = _collect(sparse.sums, listed, sparse.keys, draws[record[TREE]], out.cells[first:])
        out.bounds[build + 1] = first + count


@kernel
def _count(cells: np.ndarray, counts: np.ndarray) -> int:
    used = 0
    for cell in cells:
        used += counts[cell] == 0
        counts[cell] += 1
    return used


@kernel
def _number(
    edge_counts: np.ndarray,
    defaults: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Replaces each count that is not 0 by its cell's number in this shard."""
    cell = used = 0
    for column in range(len(edge_counts)):
        for own in range(edge_counts[column] + 2):
            if counts[cell]:
                keys[used] = column << COLUMN_SHIFT | own << 1 | (own > defaults[column])
                offsets[used + 1] = offsets[used] + counts[cell]
                counts[cell] = used
                used += 1
            cell += 1


@kernel
def _transpose(
    row_offsets: np.ndarray,
    cells: np.ndarray,
    numbers: np.ndarray,
    next_places: np.ndarray,
    cell_rows: np.ndarray,
) -> None:
    for entry in range(len(cells)):
        cells[entry] = numbers[cells[entry]]
    last = uint64(len(cells) - 1)
    for row in range(len(row_offsets) - 1):
        for entry in range(uint64(row_offsets[row]), uint64(row_offsets[row + 1])):
            far, near = (min(entry + uint64(48), last), min(entry + uint64(16), last))
            prefetch(next_places, uint64(cells[far]))
            prefetch(cell_rows, uint64(next_places[cells[near]]))
            cell_rows[uint64(next_places[cells[entry]])] = row
            next_places[cells[entry]] += 1


@helper
def _add_rows(
    offsets: np.ndarray,
    cells: np.ndarray,
    rows: np.ndarray,
    gradient_pairs: np.ndarray,
    sums: np.ndarray,
    touched: np.ndarray,
) -> None:
    """Sets the bits of the cells that it adds to."""
    entries = len(rows) * len(cells) // max(len(offsets) - 1, 1)
    marking, distant = entries < len(sums) // 4, len(sums) > _CACHED_WORDS
    for i in range(len(rows)):
        prefetch(offsets, uint64(rows[min(i + 2 * _AHEAD, len(rows) - 1)]))
        ahead = uint64(rows[min(i + _AHEAD, len(rows) - 1)])
        prefetch(gradient_pairs, ahead * uint64(2))
        for line in range(uint64(3)):
            prefetch(cells, uint64(offsets[ahead]) + uint64(16) * line)
        row = uint64(rows[i])
        lanes = (int64(gradient_pairs[row, 0]), int64(gradient_pairs[row, 1]), 1, 0)
        own = range(uint64(offsets[row]), uint64(offsets[row + uint64(1)]))
        if distant:
            ahead = uint64(rows[min(i + 1, len(rows) - 1)])
            for entry in range(uint64(offsets[ahead]), uint64(offsets[ahead + uint64(1)])):
                prefetch(sums, uint64(cells[entry]) * uint64(4))
        for entry in own:
            cell = uint64(cells[entry])
            add_lanes(sums, cell * uint64(4), lanes)
            if marking:
                touched[cell >> uint64(6)] |= uint64(1) << (cell & uint64(63))
    for cell in range(uint64(0 if marking else len(sums) // 4)):  # fewer steps than marking
        has_rows = uint64(sums[cell * uint64(4) + uint64(COUNT)] != 0)
        touched[cell >> uint64(6)] |= has_rows << (cell & uint64(63))


@helper
def _list_touched(touched: np.ndarray, listed: np.ndarray) -> int:
    """Leaves `touched` all zeros."""
    used = uint64(0)
    for place in range(uint64(len(touched))):
        word, touched[place] = touched[place], 0
        while word:
            listed[used] = place * uint64(64) + lowest_bit(word)
            word, used = word & (word - uint64(1)), used + uint64(1)
    return int64(used)


@helper
def _collect(
    sums: np.ndarray, listed: np.ndarray, keys: np.ndarray, draw: np.ndarray, out: np.ndarray
) -> int:
    """Leaves `sums` all zeros."""
    used = uint64(0)
    for place in range(len(listed)):
        ahead, cell = (
            uint64(listed[uint64(min(place + 24, len(listed) - 1))]),
            uint64(listed[place]),
        )
        prefetch(sums, ahead * uint64(4))
        prefetch(keys, ahead)
        for lane in range(uint64(KEY)):
            out[used, lane] = sums[cell * uint64(4) + lane]
            sums[cell * uint64(4) + lane] = 0
        out[used, KEY] = key = keys[cell]
        used += uint64(is_drawn(key >> COLUMN_SHIFT, draw))
    return int64(used)
