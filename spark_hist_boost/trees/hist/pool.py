"""The histogram pool: a worker's share of the summed histograms, kept for histogram subtraction.

Only the smaller child of a split is built. The larger child takes over its parent's histogram in
the pool, and its sibling's is subtracted from that. The grower decides which histograms are still
needed, within `maxMemoryInMB`. They lie one after another, the dense bins in one array and the
sparse cells in another, and are compacted when the gaps between them grow.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.communicator import reserved
from spark_hist_boost.compiled import helper, prefetch
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import histogram
from spark_hist_boost.trees.hist.batch import (
    BUILDS,
    NO_COLUMN,
    NO_NODE,
    SEARCHES,
    Batch,
    BestSplits,
)
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, COUNT, KEY, Histograms
from spark_hist_boost.trees.hist.layout import lower_bound

BIN_BYTES, CELL_BYTES = 24, 32
HELD_SHARE = 2 / 3  # Histograms may fill this share of a pool's memory. The rest is for gaps.

# An entry has a node's sums, its `slot` in `stored`, and where its bins and cells lie. `emptied`
# counts the cells that subtraction has left without rows.
_FIELDS = "gradient", "hessian", "count", "slot", "first_bin", "bins", "first_cell", "cells"
_ENTRY = np.dtype([(name, np.int64) for name in (*_FIELDS, "emptied")])
_STORED, _BINS, _CELLS = range(3)

_SMALL_GAPS = 1 << 18  # bytes that are not worth moving histograms for
_WINDOW = 8  # keys compared at once
_AHEAD = 96  # cells to prefetch
_MAX_EMPTIED = 0.25  # Emptied cells are dropped once they are this share of a histogram.


class HistogramPool(NamedTuple):
    """The histograms of an iteration's nodes, over all workers' rows."""

    held: np.ndarray  # int64 (nodes,): not 0 while the grower needs the node's histogram
    entries: np.ndarray  # _ENTRY (nodes,)
    stored: np.ndarray  # int64: nodes, in the order in which their histograms lie
    used: np.ndarray  # int64 (3,): how much of `stored`, `bins` and `cells` is in use
    bins: np.ndarray  # int64 (bins, 3)
    cells: np.ndarray  # int64 (cells, 4)

    @classmethod
    def empty(
        cls, held: np.ndarray, builds: int, bins: int, cells: int, max_bytes: int
    ) -> "HistogramPool":
        """Make a pool for histograms of at most so many bins and cells each."""
        largest = bins * BIN_BYTES + cells * CELL_BYTES
        with_gaps = min(math.ceil(len(held) * largest / HELD_SHARE), max_bytes) + 2 * _SMALL_GAPS
        # On top of what is held come a batch's builds, and one more histogram to merge in.
        all_bins = with_gaps // BIN_BYTES + (builds + 1) * bins if bins else 0
        all_cells = with_gaps // CELL_BYTES + (builds + 1) * cells if cells else 0
        entries, stored = np.zeros(len(held), _ENTRY), np.zeros(len(held) + builds, np.int64)
        dense, sparse = reserved((all_bins, 3), np.int64), reserved((all_cells, 4), np.int64)
        return cls(held, entries, stored, np.zeros(3, np.int64), dense, sparse)

    def steps(
        self, batch: Batch, built: Histograms, best: BestSplits, spans: np.ndarray, share: tuple
    ) -> list[Step]:
        """Return the steps that sum the workers' `built` histograms and subtract the siblings'.

        They cover each tree's span of the dense bins, and a `Layout.sparse_share` of the cells.
        """
        add = bind(_add_built, self, batch, built, spans)
        subtract = bind(_subtract_siblings, self, batch, best)
        if not built.cells.size:
            return [add, subtract]
        add_cells = bind(_add_built_cells, self, batch, built, share)
        return [add, add_cells, subtract, bind(_subtract_siblings_cells, self, batch)]

    def histogram_of(self, node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a node's total, its dense bins and its cells."""
        *total, _, first_bin, bins, first_cell, cells, _ = self.entries[node].tolist()
        return np.array(total), self.bins[first_bin:][:bins], self.cells[first_cell:][:cells]


@helper
def _add_built(pool: HistogramPool, batch: Batch, built: Histograms, spans: np.ndarray) -> None:
    """Append an entry for each build, with all workers' totals and dense bins summed."""
    _compact(pool)
    for build in range(batch.sizes[BUILDS]):
        node, first = batch.builds[build, 0], spans[batch.builds[build, 1], 0]
        entry, used = pool.entries[node], pool.used
        entry.slot, entry.first_bin, entry.first_cell = used[_STORED], used[_BINS], used[_CELLS]
        entry.bins, entry.cells = spans[batch.builds[build, 1], 1] - first, 0
        entry.gradient = entry.hessian = entry.count = entry.emptied = 0
        pool.stored[entry.slot] = node
        used[_STORED], used[_BINS] = entry.slot + 1, entry.first_bin + entry.bins
        for worker in range(len(built.totals)):
            entry.gradient += built.totals[worker, build, 0]
            entry.hessian += built.totals[worker, build, 1]
            entry.count += built.totals[worker, build, 2]
            bins = built.dense[worker, build, first : first + entry.bins]
            add_bins(pool.bins[entry.first_bin :], -(worker > 0), bins, 1)


@helper
def add_bins(bins: np.ndarray, keep: int, other: np.ndarray, sign: int) -> None:
    """Add `sign * other` to the start of `bins`. `keep` is -1, or 0 to overwrite what was there."""
    flat, other_flat = bins.flat, other.flat
    for word in range(uint64(other.size)):
        flat[word] = (flat[word] & keep) + (other_flat[word] if sign > 0 else -other_flat[word])


@helper
def _add_built_cells(pool: HistogramPool, batch: Batch, built: Histograms, share: tuple) -> None:
    """Merge all workers' cells into the entries that `_add_built` has appended."""
    workers, scratch = len(built.totals), len(pool.cells) - share[2]
    for build in range(batch.sizes[BUILDS]):
        entry = pool.entries[batch.builds[build, 0]]
        entry.first_cell = pool.used[_CELLS]
        for worker in range(min(1, workers - 1), workers):
            # The sum goes back and forth between the pool's end and the entry, where it ends up.
            source, target = scratch, entry.first_cell
            if (workers - worker) % 2 == 0:
                source, target = target, source
            so_far = pool.cells[source : source + entry.cells]
            if worker == 1:
                so_far = built.cells[0, _share_of(built, 0, build, share)]
            cells = built.cells[worker, _share_of(built, worker, build, share)]
            entry.cells = histogram.merge_inline(so_far, cells, pool.cells[target:])
        pool.used[_CELLS] += entry.cells


@helper
def _share_of(built: Histograms, worker: int, build: int, share: tuple) -> slice:
    start = built.bounds[worker, build]
    keys = built.cells[worker, start : built.bounds[worker, build + 1], KEY]
    first = lower_bound(keys, share[0] << COLUMN_SHIFT)
    return slice(start + first, start + lower_bound(keys, share[1] << COLUMN_SHIFT))


@helper
def _subtract_siblings(pool: HistogramPool, batch: Batch, best: BestSplits) -> None:
    """Get the larger children's dense bins by subtraction, and reset every search's split info."""
    for i in range(batch.sizes[SEARCHES]):
        search, info = batch.searches[i], best.info[i]
        entry = pool.entries[search.node]
        if search.parent != NO_NODE:
            sibling = pool.entries[search.sibling]
            pool.entries[search.node] = pool.entries[search.parent]
            pool.stored[entry.slot] = search.node
            entry.gradient -= sibling.gradient
            entry.hessian -= sibling.hessian
            entry.count -= sibling.count
            bins = pool.bins[sibling.first_bin : sibling.first_bin + sibling.bins]
            add_bins(pool.bins[entry.first_bin :], -1, bins, -1)
        info.gradient, info.hessian, info.count = entry.gradient, entry.hessian, entry.count
        info.size = entry.bins * BIN_BYTES + entry.cells * CELL_BYTES
        info.score, info.parent_score, info.column, info.threshold = 0.0, 0.0, NO_COLUMN, np.nan


@helper
def _subtract_siblings_cells(pool: HistogramPool, batch: Batch) -> None:
    """Subtract the cells too, once `_subtract_siblings` has given the parents' entries away."""
    for i in range(batch.sizes[SEARCHES]):
        search = batch.searches[i]
        if search.parent != NO_NODE:
            entry, sibling = pool.entries[search.node], pool.entries[search.sibling]
            cells = pool.cells[entry.first_cell : entry.first_cell + entry.cells]
            part = pool.cells[sibling.first_cell : sibling.first_cell + sibling.cells]
            entry.emptied += _subtract_cells(cells, part)
            if entry.emptied > _MAX_EMPTIED * entry.cells:
                entry.cells, entry.emptied = _drop_emptied(cells), 0


@helper
def _subtract_cells(whole: np.ndarray, part: np.ndarray) -> int:
    """Subtract cells whose keys are all in `whole`, and return how many are left without rows.

    A key is found by counting the smaller ones in a window, which needs no unpredictable branch.
    """
    found, emptied, last = uint64(0), 0, uint64(len(whole) - 1)
    for cell in range(uint64(len(part) if len(whole) else 0)):
        key = part[cell, KEY]
        while found < last and whole[min(found + uint64(_WINDOW), last), KEY] < key:
            prefetch(whole, (found + uint64(_AHEAD)) * uint64(4))
            found = min(found + uint64(_WINDOW), last)
        prefetch(whole, (found + uint64(_AHEAD)) * uint64(4))
        smaller = uint64(0)
        for offset in range(uint64(_WINDOW)):
            smaller += uint64(whole[min(found + offset, last), KEY] < key)
        found = min(found + smaller, last)
        for lane in range(KEY):
            whole[found, lane] -= part[cell, lane]
        emptied += whole[found, COUNT] == 0
    return emptied


@helper
def _drop_emptied(cells: np.ndarray) -> int:
    """Move the cells that have rows to the front, and return their number."""
    used = uint64(0)
    for cell in range(uint64(len(cells))):
        for lane in range(4):
            cells[used, lane] = cells[cell, lane]
        used += uint64(cells[used, COUNT] != 0)
    return int64(used)


@helper
def _compact(pool: HistogramPool) -> None:
    """Drop released histograms. The rest move only once the gaps are half their size, so seldom."""
    kept = needed = 0
    for slot in range(pool.used[_STORED]):
        node = pool.stored[slot]
        entry = pool.entries[node]
        if pool.held[node] and entry.slot == slot:
            pool.stored[kept], entry.slot = node, kept
            kept, needed = kept + 1, needed + entry.bins * BIN_BYTES + entry.cells * CELL_BYTES
    pool.used[_STORED] = kept
    gaps = pool.used[_BINS] * BIN_BYTES + pool.used[_CELLS] * CELL_BYTES - needed
    if gaps <= needed // 2 + _SMALL_GAPS and kept:
        return
    pool.used[_BINS] = pool.used[_CELLS] = 0
    for slot in range(kept):
        entry = pool.entries[pool.stored[slot]]
        _move(pool.bins, entry.first_bin, pool.used[_BINS], entry.bins)
        _move(pool.cells, entry.first_cell, pool.used[_CELLS], entry.cells)
        entry.first_bin, entry.first_cell = pool.used[_BINS], pool.used[_CELLS]
        pool.used[_BINS] += entry.bins
        pool.used[_CELLS] += entry.cells


@helper
def _move(table: np.ndarray, source: int, target: int, rows: int) -> None:
    if source != target:
        add_bins(table[target:], 0, table[source : source + rows], 1)
