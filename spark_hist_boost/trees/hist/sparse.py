"""A shard's sparse columns, and building the sparse part of a histogram from a node's rows.

An *entry* is a row's value that lies outside its column's default bin, and so in a cell. Entries
are stored twice: by row (CSR) to build histograms, and by cell (CSC) to partition rows. The shard
numbers only the cells that it has entries in, by ascending key.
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
from spark_hist_boost.trees.hist.layout import Layout, is_sampled
from spark_hist_boost.trees.hist.partition import START, STOP, TREE, NodeRows

_AHEAD = 6  # rows to prefetch
_CACHED_WORDS = 1 << 19  # More sums than these lie far enough from the CPU to be worth prefetching.


def lay_out_sparse(layout: Layout, lengths: np.ndarray, cells: np.ndarray, store: Store) -> None:
    """Store both copies, given the rows' numbers of entries and their `cells`, which are reused."""
    counts = np.zeros(int(layout.edge_counts.sum(dtype=np.int64)) + 2 * len(layout), np.uint32)
    used = _count_entries(cells, counts)
    keys, cell_offsets = np.empty(used, np.int64), np.zeros(used + 1, np.int64)
    _number_cells(layout.edge_counts, layout.defaults, counts, keys, cell_offsets)
    row_offsets, cell_rows = offsets_of(lengths), np.empty(len(cells), np.uint32)
    _transpose(row_offsets, cells, counts, cell_offsets[:-1].copy(), cell_rows)
    store["keys"], store["cell_offsets"], store["cell_rows"] = keys, cell_offsets, cell_rows
    store["row_offsets"], store["row_cells"] = row_offsets, cells


class SparseRows(NamedTuple):
    """The entries by row, and scratch to sum them in."""

    keys: np.ndarray  # int64 (cells,), ascending
    offsets: np.ndarray  # (rows + 1,): where each row's entries start
    cells: np.ndarray  # uint32 (entries,)
    sums: np.ndarray  # int64 (4 * cells,); all zeros between uses
    touched: np.ndarray  # uint64: a bit for each cell; all zeros between uses
    listed: np.ndarray  # uint32 (cells,)

    @classmethod
    def of(cls, store: Store) -> "SparseRows":
        keys = store["keys"]
        sums, touched = aligned_zeros(4 * len(keys)), np.zeros(len(keys) // 64 + 1, np.uint64)
        listed = np.empty(len(keys), np.uint32)
        return cls(keys, store["row_offsets"], store["row_cells"], sums, touched, listed)


@helper
def build_cells(
    sparse: SparseRows, nodes: NodeRows, batch: Batch, samples: np.ndarray, out: Histograms
) -> None:
    """Fill `out.cells` and `out.bounds` for each build, with the columns in its tree's sample."""
    for build in range(batch.sizes[BUILDS]):
        record, first = nodes.records[batch.builds[build, 0]], out.bounds[build]
        tree = record[TREE]
        rows = nodes.order[tree, record[START] : record[STOP]]
        _add_rows(sparse, rows, nodes.gradient_pairs[tree])
        listed = sparse.listed[: _list_touched(sparse.touched, sparse.listed)]
        count = _collect(sparse.sums, listed, sparse.keys, samples[tree], out.cells[first:])
        out.bounds[build + 1] = first + count


@helper
def _add_rows(sparse: SparseRows, rows: np.ndarray, pairs: np.ndarray) -> None:
    """Add these rows' gradient pairs to their cells' `sums`, and set those cells' bits."""
    offsets, cells, sums, touched = sparse.offsets, sparse.cells, sparse.sums, sparse.touched
    expected_entries = len(rows) * len(cells) // max(len(offsets) - 1, 1)
    marking, distant = expected_entries < len(sums) // 4, len(sums) > _CACHED_WORDS
    for i in range(len(rows)):
        prefetch(offsets, uint64(rows[min(i + 2 * _AHEAD, len(rows) - 1)]))
        ahead = uint64(rows[min(i + _AHEAD, len(rows) - 1)])
        prefetch(pairs, ahead * uint64(2))
        for line in range(uint64(3)):
            prefetch(cells, uint64(offsets[ahead]) + uint64(16) * line)
        row = uint64(rows[i])
        lanes = (int64(pairs[row, 0]), int64(pairs[row, 1]), 1, 0)
        entries = range(uint64(offsets[row]), uint64(offsets[row + uint64(1)]))
        if distant:
            ahead = uint64(rows[min(i + 1, len(rows) - 1)])
            for entry in range(uint64(offsets[ahead]), uint64(offsets[ahead + uint64(1)])):
                prefetch(sums, uint64(cells[entry]) * uint64(4))
        for entry in entries:
            cell = uint64(cells[entry])
            add_lanes(sums, cell * uint64(4), lanes)
            if marking:
                touched[cell >> uint64(6)] |= uint64(1) << (cell & uint64(63))
    # With more entries than cells, one pass over the cells is cheaper than marking each entry.
    for cell in range(uint64(0 if marking else len(sums) // 4)):
        has_rows = uint64(sums[cell * uint64(4) + uint64(COUNT)] != 0)
        touched[cell >> uint64(6)] |= has_rows << (cell & uint64(63))


@helper
def _list_touched(touched: np.ndarray, listed: np.ndarray) -> int:
    """List the set bits, ascending, clear them, and return their number."""
    used = uint64(0)
    for i in range(uint64(len(touched))):
        word, touched[i] = touched[i], 0
        while word:
            listed[used] = i * uint64(64) + lowest_bit(word)
            word, used = word & (word - uint64(1)), used + uint64(1)
    return int64(used)


@helper
def _collect(
    sums: np.ndarray, listed: np.ndarray, keys: np.ndarray, sample: np.ndarray, out: np.ndarray
) -> int:
    """Write the listed cells of sampled columns to `out` (n, 4), count them, and clear `sums`."""
    used = uint64(0)
    for i in range(len(listed)):
        ahead, cell = uint64(listed[uint64(min(i + 24, len(listed) - 1))]), uint64(listed[i])
        prefetch(sums, ahead * uint64(4))
        prefetch(keys, ahead)
        for lane in range(uint64(KEY)):
            out[used, lane] = sums[cell * uint64(4) + lane]
            sums[cell * uint64(4) + lane] = 0
        out[used, KEY] = key = keys[cell]
        used += uint64(is_sampled(key >> COLUMN_SHIFT, sample))
    return int64(used)


@kernel
def _count_entries(cells: np.ndarray, counts: np.ndarray) -> int:
    """Count the entries in each bin of all columns, and return how many bins have any."""
    used = 0
    for cell in cells:
        used += counts[cell] == 0
        counts[cell] += 1
    return used


@kernel
def _number_cells(
    edges: np.ndarray, zeros: np.ndarray, counts: np.ndarray, keys: np.ndarray, offsets: np.ndarray
) -> None:
    """Fill the cells' `keys` and `offsets`, and replace each count above 0 by its cell's number.

    `edges` has each column's number of edges, and `zeros` its default bin.
    """
    cell = used = 0
    for column in range(len(edges)):
        for index in range(edges[column] + 2):
            if counts[cell]:
                keys[used] = column << COLUMN_SHIFT | index << 1 | (index > zeros[column])
                offsets[used + 1] = offsets[used] + counts[cell]
                counts[cell] = used
                used += 1
            cell += 1


@kernel
def _transpose(
    offsets: np.ndarray, cells: np.ndarray, numbers: np.ndarray, ends: np.ndarray, out: np.ndarray
) -> None:
    """Renumber `cells` in place, and append each entry's row at its cell's end in `out`."""
    for entry in range(len(cells)):
        cells[entry] = numbers[cells[entry]]
    last = uint64(len(cells) - 1)
    for row in range(len(offsets) - 1):
        for entry in range(uint64(offsets[row]), uint64(offsets[row + 1])):
            far, near = min(entry + uint64(48), last), min(entry + uint64(16), last)
            prefetch(ends, uint64(cells[far]))
            prefetch(out, uint64(ends[cells[near]]))
            out[uint64(ends[cells[entry]])] = row
            ends[cells[entry]] += 1
