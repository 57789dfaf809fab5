"""The best thresholds of numeric columns. Dense and sparse ones go through the same scan."""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper
from spark_hist_boost.trees.hist.batch import SEARCHES, offer, sums_of
from spark_hist_boost.trees.hist.gain import (
    NOTHING,
    Rules,
    Sums,
    added,
    bars,
    children_score,
    direction_of,
    is_larger,
    just_below,
    less,
    may_beat,
    plus,
    rank,
    start_ranking,
    within,
)
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, COUNT, KEY, key_bin
from spark_hist_boost.trees.hist.layout import TreeLayouts, is_drawn
from spark_hist_boost.trees.hist.pool import Search, bins_of

# In place of the last bin that goes left.
DEFAULT_BIN = -1
EVERY_VALUE = -2  # missing against the rest: values beyond those seen in this node join the rest
_NONE = -3

_TILE = 128  # cells that are ruled out together
SPARE_WORDS = 5 * _TILE

Cell = tuple[int, int, int, int]
Threshold = tuple[Sums, int, bool]  # the left sums, the last bin on the left, and missing's side


@helper
def _scan(
    cells: np.ndarray,
    run: tuple[int, int, int],
    missing: Sums,
    default: Sums,
    total: Sums,
    column: int,
    rules: Rules,
    best: float,
) -> tuple[float, Threshold]:
    """A column's best split above `best`, with the place of its last cell on the left, or _NONE.

    `run` is where its values' cells start, where its default bin belongs, and where they stop.
    """
    first, middle, stop = run
    last, best_left, missing_left = _NONE, NOTHING, False
    for with_missing in range(2 if missing[COUNT] else 1):
        left = missing if with_missing else NOTHING
        for step in range(first, stop + 1):
            cell = step - (step > middle)
            before = left[COUNT]
            left = added(left, default) if step == middle else plus(left, cells, cell)
            if not may_beat(left, total, best, rules):
                continue
            score = children_score(left, total, rules.l2, direction_of(column, rules), rules)
            if score > best and left[COUNT] > before:
                best, best_left, last = score, left, DEFAULT_BIN if step == middle else cell
                missing_left = with_missing == 1 if missing[COUNT] else is_larger(left, total)
                if not with_missing and left[COUNT] + missing[COUNT] == total[COUNT]:
                    last = EVERY_VALUE
    return best, (best_left, last, missing_left)


@helper
def _is_hopeful(bins: np.ndarray, total: Sums, rules: Rules, bar: float, lefts: np.ndarray) -> bool:
    """Whether `_scan` may find anything in a dense column. It runs on vectors, as that cannot."""
    found, tile = False, uint64(_TILE)
    for with_missing in range(2 if bins[0, COUNT] else 1):
        left = plus(NOTHING, bins, 0) if with_missing else NOTHING
        for first in range(1, len(bins), _TILE):
            own = bins[first : first + _TILE]
            for cell in range(uint64(len(own))):
                left = plus(left, own, cell)
                lefts[cell], lefts[tile + cell], lefts[tile + tile + cell] = left
            for cell in range(uint64(len(own))):
                sums = lefts[cell], lefts[tile + cell], lefts[tile + tile + cell]
                found |= may_beat(sums, total, bar, rules)
    return found


@helper
def search_dense(
    work: Search,
    layouts: TreeLayouts,
    spans: np.ndarray,
    categorical: np.ndarray,
    spare: np.ndarray,
) -> None:
    """The numeric columns whose bins lie in their tree's span."""
    for place in range(work.batch.sizes[SEARCHES]):
        search, best = work.batch.searches[place], work.best.info[place]
        rules, total = within(work.rules, search), sums_of(best)
        scores, columns, (parent, bar) = work.scores[place], work.columns[place], bars(total, rules)
        start_ranking(bar, scores, columns)
        for index in range(layouts.columns.shape[1]):
            column = layouts.columns[search.tree, index]
            start, stop = bins_of(work, place, layouts, spans, index)
            bins, bar = work.pool.bins[start:stop], scores[-1]
            if (
                start == stop
                or categorical[column]
                or not _is_hopeful(bins, total, rules, bar, spare)
            ):
                continue
            run, missing = (1, len(bins), len(bins)), plus(NOTHING, bins, 0)
            score, (left, last, side) = _scan(
                bins, run, missing, NOTHING, total, column, rules, bar
            )
            if last != _NONE:
                rank(score, column, scores, columns)
                if offer(best, score, parent, column, left):
                    _write_mask(work.best.masks[place], last if last >= 0 else len(bins) - 1, side)


@helper
def search_sparse(
    work: Search, edge_counts: np.ndarray, defaults: np.ndarray, spare: np.ndarray
) -> None:
    """Most columns are ruled out by vector instructions.

    It runs backwards, where the running sums of a column's cells above the default bin are those of
    right children. So a column needs only to equal those ranked already, to win the tie.
    """
    rights, hopeful = spare[: 4 * _TILE], spare[4 * _TILE :]
    for place in range(work.batch.sizes[SEARCHES]):
        search, best = work.batch.searches[place], work.best.info[place]
        rules, total = within(work.rules, search), sums_of(best)
        scores, columns, (parent, bar) = work.scores[place], work.columns[place], bars(total, rules)
        start_ranking(bar, scores, columns)
        entry = work.pool.entries[search.node]
        cells = work.pool.cells[entry.first_cell : entry.first_cell + entry.cells]
        start, carried = len(cells), (0, 0, 0, 0)
        for stop in range(len(cells), 0, -_TILE):
            first = max(stop - _TILE, 0)
            carried = _sum_backwards(cells[first:stop], carried, rights)
            if not _mark_hopeful(rights, stop - first, total, rules, bar, hopeful):
                continue
            for cell in range(stop - 1, first - 1, -1):
                if not hopeful[uint64(cell - first)] or cell >= start:
                    continue
                column, (start, end) = cells[cell, KEY] >> COLUMN_SHIFT, _cells_around(cells, cell)
                if not is_drawn(column, work.batch.draws[place]):
                    continue
                score, (left, last, side) = _scan_sparse(cells, start, end, total, rules, bar)
                if last == _NONE:
                    continue
                rank(score, column, scores, columns)
                bar = scores[-1] if columns[-1] < 0 else just_below(scores[-1])
                if offer(best, score, parent, column, left):
                    if last < 0:
                        last = defaults[column] if last == DEFAULT_BIN else edge_counts[column] + 1
                    _write_mask(work.best.masks[place], last, side)


@helper
def _write_mask(mask: np.ndarray, last: int, missing_left: bool) -> None:
    for byte in range(len(mask)):
        mask[byte] = 0xFF00 >> min(max(last + 1 - 8 * byte, 0), 8) & 0xFF
    mask[0] = mask[0] & 0x7F | 0x80 * missing_left


@helper
def _sum_backwards(cells: np.ndarray, carried: Cell, rights: np.ndarray) -> Cell:
    """`rights` gets, lane after lane, the sums from each cell to its column's last, and its key."""
    gradient, hessian, count, key = carried
    for step in range(uint64(len(cells))):
        cell = uint64(len(cells)) - uint64(1) - step
        same, key = ((key ^ cells[cell, KEY]) >> COLUMN_SHIFT) - 1 >> 63, cells[cell, KEY]
        gradient, hessian, count = plus(
            (gradient & same, hessian & same, count & same), cells, cell
        )
        for lane, value in enumerate((gradient, hessian, count, key)):
            rights[uint64(lane * _TILE) + cell] = value
    return gradient, hessian, count, key


@helper
def _mark_hopeful(
    rights: np.ndarray, used: int, total: Sums, rules: Rules, bar: float, hopeful: np.ndarray
) -> int:
    """Also marks the cells below the default bin, whose sums tell nothing. Returns 0 for none."""
    found, tile = 0, uint64(_TILE)
    for cell in range(uint64(used)):
        right = rights[cell], rights[tile + cell], rights[uint64(2) * tile + cell]
        mark = may_beat(right, total, bar, rules) | ~rights[uint64(3) * tile + cell] & 1
        hopeful[cell], found = mark, found | mark
    return found


@helper
def _cells_around(cells: np.ndarray, place: int) -> tuple[int, int]:
    """Where a cell's column starts and stops."""
    column, start, stop = cells[uint64(place), KEY] >> COLUMN_SHIFT, place, place + 1
    while start > 0 and cells[uint64(start - 1), KEY] >> COLUMN_SHIFT == column:
        start -= 1
    while stop < len(cells) and cells[uint64(stop), KEY] >> COLUMN_SHIFT == column:
        stop += 1
    return start, stop


@helper
def _scan_sparse(
    cells: np.ndarray, start: int, stop: int, total: Sums, rules: Rules, bar: float
) -> tuple[float, Threshold]:
    stored, above = NOTHING, 0
    for place in range(start, stop):
        stored, above = plus(stored, cells, place), above + (cells[uint64(place), KEY] & 1)
    if stored[COUNT] < rules.min_rows:
        return bar, (NOTHING, _NONE, False)
    has_missing = key_bin(cells[uint64(start), KEY]) == 0
    missing = plus(NOTHING, cells, start) if has_missing else NOTHING
    default, column = less(total, stored), cells[uint64(start), KEY] >> COLUMN_SHIFT
    run = start + has_missing, stop - above, stop
    score, (left, last, side) = _scan(cells, run, missing, default, total, column, rules, bar)
    return score, (left, key_bin(cells[last, KEY]) if last >= 0 else last, side)
