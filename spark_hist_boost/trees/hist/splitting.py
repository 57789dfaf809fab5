"""From a batch's built histograms to the best splits among one worker's share of the columns.

Sums stay integers until a score is computed, so equal row sets have equal scores. Ties go to the
lowest column, then the lowest bin.

The best splits of categorical columns. Missing values are one more category.

The best thresholds of numeric columns. Dense and sparse ones go through the same scan.
"""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import pool
from spark_hist_boost.trees.hist.batch import NO_COLUMN, SEARCHES, Batch, Splits, offer, sums_of
from spark_hist_boost.trees.hist.gain import (
    NOTHING,
    SplitParams,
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
from spark_hist_boost.trees.hist.histogram import (
    COLUMN_SHIFT,
    COUNT,
    GRADIENT,
    HESSIAN,
    KEY,
    Histograms,
    key_bin,
)
from spark_hist_boost.trees.hist.layout import Layout, Share, TreeLayouts, is_drawn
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
    params: SplitParams,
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
            if not may_beat(left, total, best, params):
                continue
            score = children_score(left, total, params.l2, direction_of(column, params), params)
            if score > best and left[COUNT] > before:
                best, best_left, last = score, left, DEFAULT_BIN if step == middle else cell
                missing_left = with_missing == 1 if missing[COUNT] else is_larger(left, total)
                if not with_missing and left[COUNT] + missing[COUNT] == total[COUNT]:
                    last = EVERY_VALUE
    return best, (best_left, last, missing_left)


@helper
def _is_hopeful(
    bins: np.ndarray, total: Sums, params: SplitParams, bar: float, lefts: np.ndarray
) -> bool:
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
                found |= may_beat(sums, total, bar, params)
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
        params, total = within(work.params, search), sums_of(best)
        scores, columns, (parent, bar) = (
            work.scores[place],
            work.columns[place],
            bars(total, params),
        )
        start_ranking(bar, scores, columns)
        for index in range(layouts.columns.shape[1]):
            column = layouts.columns[search.tree, index]
            start, stop = bins_of(work, place, layouts, spans, index)
            bins, bar = work.pool.bins[start:stop], scores[-1]
            if (
                start == stop
                or categorical[column]
                or not _is_hopeful(bins, total, params, bar, spare)
            ):
                continue
            run, missing = (1, len(bins), len(bins)), plus(NOTHING, bins, 0)
            score, (left, last, side) = _scan(
                bins, run, missing, NOTHING, total, column, params, bar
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
        params, total = within(work.params, search), sums_of(best)
        scores, columns, (parent, bar) = (
            work.scores[place],
            work.columns[place],
            bars(total, params),
        )
        start_ranking(bar, scores, columns)
        entry = work.pool.entries[search.node]
        cells = work.pool.cells[entry.first_cell : entry.first_cell + entry.cells]
        start, carried = len(cells), (0, 0, 0, 0)
        for stop in range(len(cells), 0, -_TILE):
            first = max(stop - _TILE, 0)
            carried = _sum_backwards(cells[first:stop], carried, rights)
            if not _mark_hopeful(rights, stop - first, total, params, bar, hopeful):
                continue
            for cell in range(stop - 1, first - 1, -1):
                if not hopeful[uint64(cell - first)] or cell >= start:
                    continue
                column, (start, end) = cells[cell, KEY] >> COLUMN_SHIFT, _cells_around(cells, cell)
                if not is_drawn(column, work.batch.draws[place]):
                    continue
                score, (left, last, side) = _scan_sparse(cells, start, end, total, params, bar)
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
    rights: np.ndarray, used: int, total: Sums, params: SplitParams, bar: float, hopeful: np.ndarray
) -> int:
    """Also marks the cells below the default bin, whose sums tell nothing. Returns 0 for none."""
    found, tile = 0, uint64(_TILE)
    for cell in range(uint64(used)):
        right = rights[cell], rights[tile + cell], rights[uint64(2) * tile + cell]
        mark = may_beat(right, total, bar, params) | ~rights[uint64(3) * tile + cell] & 1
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
    cells: np.ndarray, start: int, stop: int, total: Sums, params: SplitParams, bar: float
) -> tuple[float, Threshold]:
    stored, above = NOTHING, 0
    for place in range(start, stop):
        stored, above = plus(stored, cells, place), above + (cells[uint64(place), KEY] & 1)
    if stored[COUNT] < params.min_rows:
        return bar, (NOTHING, _NONE, False)
    has_missing = key_bin(cells[uint64(start), KEY]) == 0
    missing = plus(NOTHING, cells, start) if has_missing else NOTHING
    default, column = less(total, stored), cells[uint64(start), KEY] >> COLUMN_SHIFT
    run = start + has_missing, stop - above, stop
    score, (left, last, side) = _scan(cells, run, missing, default, total, column, params, bar)
    return score, (left, key_bin(cells[last, KEY]) if last >= 0 else last, side)


ONE_AGAINST_REST_BINS = 4  # a column with no more bins than this tries each category alone


@helper
def _rank_categories(
    histogram: np.ndarray, sign: float, params: SplitParams, ranked: np.ndarray, keys: np.ndarray
) -> int:
    """Fill `ranked` with the bins of least signed, smoothed mean gradient; say how many to try."""
    usable = 0
    for cell in range(len(histogram)):
        if histogram[cell, COUNT] < max(params.min_ranked_rows, 1.0):
            continue
        curvature = histogram[cell, HESSIAN] * params.hessian_unit + params.smoothing
        key = sign * histogram[cell, GRADIENT] * params.gradient_unit / max(curvature, 1e-300)
        place = min(usable, len(ranked) - 1)  # the last place takes what falls off the end
        while place > 0 and keys[place - 1] > key:
            ranked[place], keys[place] = ranked[place - 1], keys[place - 1]
            place -= 1
        ranked[place], keys[place] = cell, key
        usable += 1
    return min(len(ranked) - 1, (usable + 1) // 2)


@helper
def search_categories(
    work: Search,
    layouts: TreeLayouts,
    spans: np.ndarray,
    categorical: np.ndarray,
    ranked: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Categories are ranked by mean gradient, and prefixes are tried from both ends of the ranking.

    `ranked` and `keys` have room for one more than the most categories that may go left.
    """
    for place in range(work.batch.sizes[SEARCHES]):
        search, best = work.batch.searches[place], work.best.info[place]
        params, total, mask = within(work.params, search), sums_of(best), work.best.masks[place]
        scores, columns, (parent, bar) = (
            work.scores[place],
            work.columns[place],
            bars(total, params),
        )
        start_ranking(bar, scores, columns)
        for index in range(layouts.columns.shape[1]):
            column = layouts.columns[search.tree, index]
            start, stop = bins_of(work, place, layouts, spans, index)
            if start == stop or not categorical[column]:
                continue
            bins, top = work.pool.bins[start:stop], scores[-1]
            few = len(bins) <= ONE_AGAINST_REST_BINS
            for attempt in range(len(bins) if few else 2):
                ranked[0], sign = attempt, 1.0 - 2 * attempt
                length = 1 if few else _rank_categories(bins, sign, params, ranked, keys)
                score, left, length = _best_prefix(bins, ranked[:length], total, params, top)
                top = max(top, score)
                if length and offer(best, score, parent, column, left):
                    for byte in range(len(mask)):
                        mask[byte] = 0
                    for own in ranked[:length]:
                        mask[own >> 3] |= 0x80 >> (own & 7)
                    if bins[0, COUNT] == 0:
                        mask[0] = mask[0] & 0x7F | 0x80 * is_larger(left, total)
            if top > scores[-1]:
                rank(top, column, scores, columns)


@helper
def _best_prefix(
    bins: np.ndarray, ranked: np.ndarray, total: Sums, params: SplitParams, best: float
) -> tuple[float, Sums, int]:
    """Its score, its sums and its length, which is 0 if none scores above `best`."""
    few = len(bins) <= ONE_AGAINST_REST_BINS
    l2 = params.l2 if few else params.l2 + params.category_l2
    min_group = 0 if few else params.min_category_rows
    left, best_left, tried_rows, length = NOTHING, NOTHING, 0, 0
    for place in range(len(ranked)):
        left = plus(left, bins, ranked[place])
        if min(left[COUNT] - tried_rows, total[COUNT] - left[COUNT]) >= min_group:
            score = children_score(left, total, l2, 0, params)
            tried_rows = left[COUNT] if score > -np.inf else tried_rows
            if score > best:
                best, best_left, length = score, left, place + 1
    return best, best_left, length


_WHOLE = Share()


class Searcher:
    """It lists steps only for the kinds of column that the layouts have."""

    def __init__(
        self,
        layout: Layout,
        layouts: TreeLayouts,
        batch: Batch,
        built: Histograms,
        best: Splits,
        memory: tuple[np.ndarray, int],
        share: Share = _WHOLE,
        ranks: int = 1,
    ) -> None:
        """`built` is stacked. `memory` is the pool's `held`, and the bytes that it may take."""
        self._layout, self.layouts, self.batch, self.best = layout, layouts, batch, best
        self._built, self._share, self._sparse_share = built, share, layout.sparse_share(share)
        self._has_cells, capacity = bool(built.cells.size), len(batch.builds)
        cells = self._sparse_share[2] * self._has_cells
        self.pool = pool.Pool.empty(memory[0], capacity, built.dense.shape[2], cells, memory[1])
        self._spans = layouts.spans(share)
        self.scores = np.zeros((3, capacity, ranks))  # by kind: dense, categorical and sparse
        self.columns = np.full(self.scores.shape, NO_COLUMN)

    def redraw(self, draws: np.ndarray) -> None:
        """At the start of an iteration."""
        self.layouts.redraw(draws)
        self._spans[:] = self.layouts.spans(self._share)

    def summing_steps(self) -> list[Step]:
        """They bring the searched nodes' histograms into the pool."""
        own, built = (self.pool, self.batch), self._built
        added = bind(pool.add_built, *own, built, self._spans)
        subtracted = bind(pool.subtract_siblings, *own, self.best)
        if not self._has_cells:
            return [added, subtracted]
        merged = bind(pool.add_built_cells, *own, built, self._sparse_share)
        return [added, merged, subtracted, bind(pool.subtract_siblings_cells, *own)]

    def searching_steps(self, params: SplitParams) -> list[Step]:
        layout, spare, steps = self._layout, np.empty(SPARE_WORDS, np.int64), list[Step]()
        numeric, categorical, sparse = (
            pool.Search(self.batch, self.pool, params, self.best, *ranking)
            for ranking in zip(self.scores, self.columns, strict=True)
        )
        dense, columns = (self.layouts, self._spans, layout.is_categorical), self.layouts.columns
        kinds = layout.is_categorical[columns[columns != NO_COLUMN]]
        if not kinds.all():
            steps.append(bind(search_dense, numeric, *dense, spare))
        if kinds.any():
            ranked = np.empty(min(params.max_categories, layout.widest) + 1, np.int64)
            keys = np.empty(len(ranked))
            steps.append(bind(search_categories, categorical, *dense, ranked, keys))
        if self._has_cells:
            steps.append(bind(search_sparse, sparse, layout.edge_counts, layout.defaults, spare))
        return steps
