"""The histogram pool: a worker's share of the summed histograms, kept to subtract from.

Of a split's two children, only the one with fewer rows is built. The other takes over its parent's
place in the pool, less its sibling. Histograms lie one after another, the dense bins in one array
and the sparse cells in another, and are moved together when the gaps between them grow.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.communicator import reserved
from spark_hist_boost.compiled import helper, prefetch
from spark_hist_boost.trees.hist.batch import BUILDS, NO_COLUMN, NO_NODE, SEARCHES, Batch, Splits
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.histogram import (
    COLUMN_SHIFT,
    COUNT,
    KEY,
    Histograms,
    merge_inline,
)
from spark_hist_boost.trees.hist.layout import TreeLayouts, first_from, is_drawn

BIN_BYTES, CELL_BYTES = 24, 32
HELD_SHARE = 2 / 3  # of a pool's memory; the rest is for gaps

# A node's sums, its place in `stored`, and where its bins and cells lie. `emptied` counts the cells
# that subtraction has left without rows.
_FIELDS = "gradient", "hessian", "count", "place", "first_bin", "bins", "first_cell", "cells"
_ENTRY = np.dtype([(name, np.int64) for name in (*_FIELDS, "emptied")])
_STORED, _BINS, _CELLS = range(3)

_SMALL_GAPS = 1 << 18  # bytes that are not worth moving histograms for
_WINDOW = 8  # keys compared at once
_AHEAD = 96  # cells to prefetch
_MOST_EMPTIED = 0.25  # the share of emptied cells, past which they are taken out


class Pool(NamedTuple):
    held: np.ndarray  # by node: 0, unless its histogram is still needed. The grower decides
    entries: np.ndarray  # by node
    stored: np.ndarray  # nodes, in the order of their histograms
    used: np.ndarray  # how much of `stored`, `bins` and `cells`
    bins: np.ndarray  # int64 (bins, 3)
    cells: np.ndarray  # int64 (cells, 4)

    @classmethod
    def empty(cls, held: np.ndarray, batch: int, bins: int, cells: int, most_bytes: int) -> "Pool":
        """For histograms of at most so many bins and cells, and a `batch` of them on top."""
        largest = bins * BIN_BYTES + cells * CELL_BYTES
        with_gaps = min(math.ceil(len(held) * largest / HELD_SHARE), most_bytes) + 2 * _SMALL_GAPS
        room = [
            size and with_gaps // each + (batch + 1) * size  # and one to merge in
            for size, each in ((bins, BIN_BYTES), (cells, CELL_BYTES))
        ]
        by_node = np.zeros(len(held), _ENTRY), np.zeros(len(held) + batch, np.int64)
        arrays = reserved((room[0], 3), np.int64), reserved((room[1], 4), np.int64)
        return cls(held, *by_node, np.zeros(3, np.int64), *arrays)

    def histogram_of(self, node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its total, its bins and its cells."""
        *total, _, first_bin, bins, first_cell, cells, _ = self.entries[node].tolist()
        return np.array(total), self.bins[first_bin:][:bins], self.cells[first_cell:][:cells]


class Search(NamedTuple):
    """What the search among one kind of column works on."""

    batch: Batch
    pool: Pool
    params: SplitParams
    best: Splits  # of all kinds so far
    scores: np.ndarray  # (searches, ranks): these two rank the kind's best columns, for voting
    columns: np.ndarray


@helper
def bins_of(
    work: Search, place: int, layouts: TreeLayouts, spans: np.ndarray, index: int
) -> tuple[int, int]:
    """Where a dense column of a searched node lies in the pool. Nowhere, if it is not for us."""
    search = work.batch.searches[place]
    column, starts = layouts.columns[search.tree, index], layouts.starts[search.tree]
    first, stop = spans[search.tree, 0], spans[search.tree, 1]
    is_ours = column != NO_COLUMN and first <= starts[index] < stop
    if not (is_ours and is_drawn(column, work.batch.draws[place])):
        return 0, 0
    shift = work.pool.entries[search.node].first_bin - first
    return starts[index] + shift, starts[index + 1] + shift


@helper
def add_built(pool: Pool, batch: Batch, built: Histograms, spans: np.ndarray) -> None:
    """Store the sums of all workers' totals, and of their bins in each tree's span."""
    _close_gaps(pool)
    for build in range(batch.sizes[BUILDS]):
        node, first = batch.builds[build, 0], spans[batch.builds[build, 1], 0]
        entry, used = pool.entries[node], pool.used
        entry.place, entry.first_bin, entry.first_cell = used[_STORED], used[_BINS], used[_CELLS]
        entry.bins, entry.cells = spans[batch.builds[build, 1], 1] - first, 0
        entry.gradient = entry.hessian = entry.count = entry.emptied = 0
        pool.stored[entry.place] = node
        used[_STORED], used[_BINS] = entry.place + 1, entry.first_bin + entry.bins
        for worker in range(len(built.totals)):
            entry.gradient += built.totals[worker, build, 0]
            entry.hessian += built.totals[worker, build, 1]
            entry.count += built.totals[worker, build, 2]
            bins = built.dense[worker, build, first : first + entry.bins]
            add_bins(pool.bins[entry.first_bin :], -(worker > 0), bins, 1)


@helper
def add_bins(bins: np.ndarray, kept: int, other: np.ndarray, sign: int) -> None:
    """`kept` masks what `bins` held before."""
    flat, other_flat = bins.flat, other.flat
    for word in range(uint64(other.size)):
        flat[word] = (flat[word] & kept) + (other_flat[word] if sign > 0 else -other_flat[word])


@helper
def add_built_cells(
    pool: Pool, batch: Batch, built: Histograms, share: tuple[int, int, int]
) -> None:
    """After `add_built`: merge all workers' cells in a share, as `Layout.sparse_share` gives it."""
    workers, spare = len(built.totals), len(pool.cells) - share[2]
    for build in range(batch.sizes[BUILDS]):
        entry = pool.entries[batch.builds[build, 0]]
        entry.first_cell = pool.used[_CELLS]
        for worker in range(workers):
            bounds = built.bounds[worker]
            cells = built.cells[worker, bounds[build] : bounds[build + 1]]
            first = first_from(cells[:, KEY], share[0] << COLUMN_SHIFT)
            stop = first_from(cells[:, KEY], share[1] << COLUMN_SHIFT)
            # The sum goes back and forth between two places, and ends in its own.
            source, target = spare, entry.first_cell
            if (workers - worker) % 2 == 0:
                source, target = target, source
            so_far = pool.cells[source : source + entry.cells]
            entry.cells = merge_inline(so_far, cells[first:stop], pool.cells[target:])
        pool.used[_CELLS] += entry.cells


@helper
def subtract_siblings(pool: Pool, batch: Batch, best: Splits) -> None:
    """Complete the searched nodes' histograms, but for their cells. No split is known yet."""
    for place in range(batch.sizes[SEARCHES]):
        search, info = batch.searches[place], best.info[place]
        entry = pool.entries[search.node]
        if search.parent != NO_NODE:
            sibling = pool.entries[search.sibling]
            pool.entries[search.node] = pool.entries[search.parent]
            pool.stored[entry.place] = search.node
            entry.gradient -= sibling.gradient
            entry.hessian -= sibling.hessian
            entry.count -= sibling.count
            bins = pool.bins[sibling.first_bin : sibling.first_bin + sibling.bins]
            add_bins(pool.bins[entry.first_bin :], -1, bins, -1)
        info.gradient, info.hessian, info.count = entry.gradient, entry.hessian, entry.count
        info.size = entry.bins * BIN_BYTES + entry.cells * CELL_BYTES
        info.score, info.parent_score, info.column, info.threshold = 0.0, 0.0, NO_COLUMN, np.nan


@helper
def subtract_siblings_cells(pool: Pool, batch: Batch) -> None:
    for place in range(batch.sizes[SEARCHES]):
        search = batch.searches[place]
        if search.parent != NO_NODE:
            entry, sibling = pool.entries[search.node], pool.entries[search.sibling]
            cells = pool.cells[entry.first_cell : entry.first_cell + entry.cells]
            part = pool.cells[sibling.first_cell : sibling.first_cell + sibling.cells]
            entry.emptied += _subtract(cells, part)
            if entry.emptied > _MOST_EMPTIED * entry.cells:
                entry.cells, entry.emptied = _drop_emptied(cells), 0


@helper
def _close_gaps(pool: Pool) -> None:
    """Only when they are half as large as the histograms, so that each is moved seldom."""
    kept = needed = 0
    for place in range(pool.used[_STORED]):
        node = pool.stored[place]
        entry = pool.entries[node]
        if pool.held[node] and entry.place == place:
            pool.stored[kept], entry.place = node, kept
            kept, needed = kept + 1, needed + entry.bins * BIN_BYTES + entry.cells * CELL_BYTES
    pool.used[_STORED] = kept
    gaps = pool.used[_BINS] * BIN_BYTES + pool.used[_CELLS] * CELL_BYTES - needed
    if gaps <= needed // 2 + _SMALL_GAPS and kept:
        return
    pool.used[_BINS] = pool.used[_CELLS] = 0
    for place in range(kept):
        entry = pool.entries[pool.stored[place]]
        _move(pool.bins, entry.first_bin, pool.used[_BINS], entry.bins)
        _move(pool.cells, entry.first_cell, pool.used[_CELLS], entry.cells)
        entry.first_bin, entry.first_cell = pool.used[_BINS], pool.used[_CELLS]
        pool.used[_BINS] += entry.bins
        pool.used[_CELLS] += entry.cells


@helper
def _move(table: np.ndarray, source: int, target: int, rows: int) -> None:
    if source != target:
        add_bins(table[target:], 0, table[source : source + rows], 1)


@helper
def _subtract(whole: np.ndarray, part: np.ndarray) -> int:
    """Returns how many cells it empties. It finds them without a branch that could be mistaken."""
    place, emptied, last = uint64(0), 0, uint64(len(whole) - 1)
    for cell in range(uint64(len(part) if len(whole) else 0)):
        key = part[cell, KEY]
        while place < last and whole[min(place + uint64(_WINDOW), last), KEY] < key:
            prefetch(whole, (place + uint64(_AHEAD)) * uint64(4))
            place = min(place + uint64(_WINDOW), last)
        prefetch(whole, (place + uint64(_AHEAD)) * uint64(4))
        smaller = uint64(0)
        for step in range(uint64(_WINDOW)):
            smaller += uint64(whole[min(place + step, last), KEY] < key)
        place = min(place + smaller, last)
        for lane in range(KEY):
            whole[place, lane] -= part[cell, lane]
        emptied += whole[place, COUNT] == 0
    return emptied


@helper
def _drop_emptied(cells: np.ndarray) -> int:
    used = uint64(0)
    for cell in range(uint64(len(cells))):
        for lane in range(4):
            cells[used, lane] = cells[cell, lane]
        used += uint64(cells[used, COUNT] != 0)
    return int64(used)
