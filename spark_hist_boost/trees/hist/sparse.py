"""A shard's sparse columns, and building the sparse part of a histogram from a node's rows.

An *entry* is a row's value that lies outside its column's default bin, and so in a cell. Entries
are stored twice: by row (CSR) to build histograms, and by cell (CSC) to partition rows. The shard
numbers only the cells that it has entries in, by ascending key.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.arena import Arena, Parts, is_mapped, release, rows_of
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import add_lanes, helper, kernel, lowest_bit, prefetch
from spark_hist_boost.data.blocks import entry_offsets
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.dense import aligned_zeros
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, COUNT, KEY, Histograms
from spark_hist_boost.trees.hist.layout import Layout, is_sampled
from spark_hist_boost.trees.hist.partition import START, STOP, TREE, NodeRows

_AHEAD = 6  # rows to prefetch
_CACHED_WORDS = 1 << 19  # More sums than these lie far enough from the CPU to be worth prefetching.


def lay_out_sparse(layout: Layout, lengths: np.ndarray, cells: np.ndarray, store: Store) -> None:
    """Store both copies, given the rows' numbers of entries and their `cells`."""
    arena, used = store.arena, 0
    counts = np.zeros(int(layout.edge_counts.sum(dtype=np.int64)) + 2 * len(layout), np.uint32)
    for entries in arena.sweep(len(cells), rows_of(cells)):
        used += _count_entries(cells[entries], counts)
    keys, cell_offsets = np.empty(used, np.int64), np.zeros(used + 1, np.int64)
    _number_cells(layout.edge_counts, layout.defaults, counts, keys, cell_offsets)
    row_offsets = entry_offsets(lengths, arena)
    row_cells = arena.zeros(cells.shape, np.uint32)  # Unlike `cells`, it gets huge pages.
    for entries in arena.sweep(len(cells), rows_of(cells, row_cells)):
        _renumber(cells[entries], counts, row_cells[entries])
    del cells, counts
    store["keys"], store["cell_offsets"] = keys, cell_offsets
    store["cell_rows"] = _by_cell(row_offsets, row_cells, cell_offsets, arena)
    store["row_offsets"], store["row_cells"] = row_offsets, row_cells


def _by_cell(
    row_offsets: np.ndarray, cells: np.ndarray, cell_offsets: np.ndarray, arena: Arena
) -> np.ndarray:
    """Return the entries' rows, cell after cell.

    They are written all over the result. So a file is filled in memory, a range of cells a sweep.
    """
    cell_rows, ends = arena.zeros(cells.shape, np.uint32), cell_offsets[:-1].copy()
    if not is_mapped(cell_rows):
        _transpose(row_offsets, 0, cells, 0, ends, cell_rows)
        return cell_rows
    room, parts = max(arena.work_bytes // cells.itemsize, 1), entries_of(row_offsets, cells)
    cuts = np.unique(cell_offsets.searchsorted([*range(0, len(cells), room), len(cells)]))
    for first, stop in pairwise(cuts.tolist()):
        span = cell_rows[cell_offsets[first] : cell_offsets[stop]]
        filled, span_ends = np.empty_like(span), ends[first:stop] - cell_offsets[first]
        for rows in arena.sweep(len(row_offsets) - 1, parts):
            offsets = row_offsets[rows.start : rows.stop + 1]
            _transpose(offsets, rows.start, cells, first, span_ends, filled)
        span[:] = filled
        release(span)
    return cell_rows


def entries_of(offsets: np.ndarray, cells: np.ndarray) -> Parts:
    """Return the `Parts` in which to sweep the entries by row."""
    return lambda rows: [cells[offsets[rows.start] : offsets[rows.stop]]]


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
        return cls.over(store["keys"], store["row_offsets"], store["row_cells"])

    @classmethod
    def over(cls, keys: np.ndarray, offsets: np.ndarray, cells: np.ndarray) -> "SparseRows":
        sums, touched = aligned_zeros(4 * len(keys)), np.zeros(len(keys) // 64 + 1, np.uint64)
        return cls(keys, offsets, cells, sums, touched, np.empty(len(keys), np.uint32))


@helper
def build_cells(
    sparse: SparseRows, nodes: NodeRows, batch: Batch, samples: np.ndarray, out: Histograms
) -> None:
    """Fill `out.cells` and `out.bounds` for each build, with the columns in its tree's sample."""
    for build in range(batch.sizes[BUILDS]):
        record = nodes.records[batch.builds[build, 0]]
        tree = record[TREE]
        rows = nodes.order[tree, record[START] : record[STOP]]
        add_rows(sparse, rows, nodes.gradient_pairs[tree])
        finish_build(sparse, samples[tree], out, build)


@helper
def finish_build(sparse: SparseRows, sample: np.ndarray, out: Histograms, build: int) -> None:
    """Move the sums of a tree's sampled columns to `out`, after those of the builds before."""
    listed, first = sparse.listed[: _list_touched(sparse.touched, sparse.listed)], out.bounds[build]
    count = _collect(sparse.sums, listed, sparse.keys, sample, out.cells[first:])
    out.bounds[build + 1] = first + count


@helper
def add_rows(sparse: SparseRows, rows: np.ndarray, pairs: np.ndarray) -> None:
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
    """Count the entries in each bin of all columns, and return how many bins had none before."""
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
def _renumber(cells: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> None:
    for entry in range(len(cells)):
        out[entry] = numbers[cells[entry]]


@kernel
def _transpose(
    offsets: np.ndarray,
    first_row: int,
    cells: np.ndarray,
    first_cell: int,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Append each entry's row at its cell's end in `out`, for the cells that `ends` covers."""
    last, first, covered = uint64(len(cells) - 1), uint64(first_cell), uint64(len(ends))
    for row in range(len(offsets) - 1):
        for entry in range(uint64(offsets[row]), uint64(offsets[row + 1])):
            far, near = min(entry + uint64(48), last), min(entry + uint64(16), last)
            prefetch(ends, min(uint64(cells[far]) - first, covered))
            prefetch(out, uint64(ends[min(uint64(cells[near]) - first, covered - uint64(1))]))
            cell = uint64(cells[entry]) - first  # One that lies below `first` wraps round.
            if cell < covered:
                out[uint64(ends[cell])] = first_row + row
                ends[cell] += 1
