"""Choosing a node's split: from a batch's histograms to the best split of each searched node.

`Splitter` lists one step for each kind of column: `_search_dense`, `_search_categorical` and
`_search_sparse`. Each scores its columns' candidates with `gain.split_score` and passes the best to
`_offer`, which keeps the one that `outranks` all others. A worker searches only its share of the
columns; `train/grower.py` then takes the best of the workers' splits, and picks the next leaf.

Sums stay integers until a score is computed, so equal sets of rows have equal scores. Ties go to
the lowest column and then to the lowest bin. In all kernels, `i` counts the batch's searches,
`total` is the node's sums, and `to_beat` is the score that a split must exceed to be of interest.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import float_bits, float_from_bits, helper
from spark_hist_boost.data.hashing import mix_word
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import gain, histogram
from spark_hist_boost.trees.hist.batch import NO_COLUMN, SEARCHES, Batch, BestSplits
from spark_hist_boost.trees.hist.gain import EMPTY, SplitParams, Sums, minus, plus, plus_bin
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, COUNT, GRADIENT, HESSIAN, KEY
from spark_hist_boost.trees.hist.layout import SALT, WHOLE, Layout, Share, TreeLayouts, is_sampled
from spark_hist_boost.trees.hist.pool import HistogramPool

ONE_AGAINST_REST_BINS = 4  # A column with no more bins than this tries each category alone.
_TILE = 128  # how many candidates are screened together, by vector instructions

# A threshold is the left child's sums, the last bin that goes left, and whether missing values do.
Threshold = tuple[Sums, int, bool]
# These stand in for that last bin.
_DEFAULT_BIN = -1
_EVERY_VALUE = -2  # Only missing values go right, so values unseen in this node go left too.
_NO_SPLIT = -3


class Splitter:
    """One worker's steps from the `built` histograms, stacked by worker, to its `best` splits.

    For voting, `top_scores` and `top_columns` (kinds, capacity, top_k) also rank each node's best
    columns of each kind: dense, categorical and sparse.
    """

    def __init__(
        self,
        layout: Layout,
        layouts: TreeLayouts,
        batch: Batch,
        built: histogram.Histograms,
        best: BestSplits,
        held: np.ndarray,
        pool_bytes: int,
        share: Share = WHOLE,
        top_k: int = 1,
    ) -> None:
        self._layout, self.layouts, self.batch, self.best = layout, layouts, batch, best
        self._built, self._share, self._spans = built, share, layouts.spans(share)
        self._sparse_share = layout.sparse_share(share) if built.cells.size else (0, 0, 0)
        capacity, bins, cells = len(batch.builds), built.dense.shape[2], self._sparse_share[2]
        self.pool = HistogramPool.empty(held, capacity, bins, cells, pool_bytes)
        self.top_scores = np.zeros((3, capacity, top_k))
        self.top_columns = np.full(self.top_scores.shape, NO_COLUMN)

    def resample(self, tree_samples: np.ndarray) -> None:
        """Take in the column samples of a new iteration's trees."""
        self.layouts.resample(tree_samples)
        self._spans[:] = self.layouts.spans(self._share)

    def summing_steps(self) -> list[Step]:
        """Return the steps that bring the searched nodes' histograms into the pool."""
        return self.pool.steps(self.batch, self._built, self.best, self._spans, self._sparse_share)

    def searching_steps(self, params: SplitParams) -> list[Step]:
        """Return a search step for each kind of column that the data has."""
        layout, scratch = self._layout, np.empty(5 * _TILE, np.int64)
        dense, categorical, sparse = (
            _Work(self.batch, self.pool, params, self.best, scores, columns)
            for scores, columns in zip(self.top_scores, self.top_columns, strict=True)
        )
        columns = _DenseColumns(self.layouts, self._spans, layout.is_categorical)
        kinds = layout.is_categorical[self.layouts.columns[self.layouts.columns != NO_COLUMN]]
        steps: list[Step] = []
        if not kinds.all():
            steps.append(bind(_search_dense, dense, columns, scratch))
        if kinds.any():
            ranked = np.empty(min(params.max_categories, layout.widest) + 1, np.int64)
            keys = np.empty(len(ranked))
            steps.append(bind(_search_categorical, categorical, columns, ranked, keys))
        if self._built.cells.size:
            steps.append(bind(_search_sparse, sparse, layout.edge_counts, layout.defaults, scratch))
        return steps


class _Work(NamedTuple):
    """What the search among one kind of column reads and writes."""

    batch: Batch
    pool: HistogramPool
    params: SplitParams
    best: BestSplits  # the best among all kinds so far
    top_scores: np.ndarray  # (capacity, top_k), descending; a column must beat the last to enter
    top_columns: np.ndarray


class _DenseColumns(NamedTuple):
    layouts: TreeLayouts
    spans: np.ndarray  # int64 (trees, 2): this worker's share of each tree's bins
    is_categorical: np.ndarray  # bool, by column


@helper
def outranks(score: float, column: int, best: Any) -> bool:
    """Say whether a split is better than the split info `best`. Ties go to the lowest column."""
    is_better = score > best.score or (score == best.score and column < best.column)
    return column != NO_COLUMN and (best.column == NO_COLUMN or is_better)


@helper
def _offer(best: Any, score: float, parent_score: float, column: int, left: Sums) -> bool:
    """Make a split the node's `best` if it is better. If so, the caller must write its mask."""
    if not outranks(score, column, best):
        return False
    best.score, best.parent_score, best.column = score, parent_score, column
    best.left_gradient, best.left_hessian, best.left_count = left
    return True


@helper
def _search_dense(work: _Work, dense: _DenseColumns, scratch: np.ndarray) -> None:
    """Offer the best threshold of each dense numeric column in this worker's share."""
    for i in range(work.batch.sizes[SEARCHES]):
        search, best = work.batch.searches[i], work.best.info[i]
        params, total = gain.for_node(work.params, search), gain.total_sums(best)
        top_scores, top_columns = work.top_scores[i], work.top_columns[i]
        parent_score, to_beat = gain.parent_scores(total, params)
        _clear_ranking(to_beat, top_scores, top_columns)
        for index in range(dense.layouts.columns.shape[1]):
            column = dense.layouts.columns[search.tree, index]
            start, stop = _bins_in_pool(work, i, dense, index)
            bins, to_beat = work.pool.bins[start:stop], top_scores[-1]
            if start == stop or dense.is_categorical[column]:
                continue
            if not _screen_dense(bins, total, params, to_beat, scratch):
                continue
            grid = _grid(len(bins) - 2, column, work.batch.samples[i], params)
            run, missing = (1, len(bins), len(bins), *grid), plus_bin(EMPTY, bins, 0)
            score, threshold = _scan(bins, run, missing, EMPTY, total, column, params, to_beat)
            left, last, missing_left = threshold
            if last != _NO_SPLIT:
                _rank(score, column, top_scores, top_columns)
                if _offer(best, score, parent_score, column, left):
                    last = last if last >= 0 else len(bins) - 1
                    _write_mask(work.best.masks[i], last, missing_left)


@helper
def _grid(edges: int, column: int, sample: np.ndarray, params: SplitParams) -> tuple[int, int]:
    """Return the first bin after which a node may cut a column, and the step to the next such."""
    step = max(-(-edges // params.max_thresholds), 1) if params.max_thresholds else 1
    return 1 + int64(mix_word(~sample[SALT] + uint64(column)) % uint64(step)), step


@helper
def _scan(
    bins: np.ndarray,
    run: tuple[int, int, int, int, int],
    missing: Sums,
    default: Sums,
    total: Sums,
    column: int,
    params: SplitParams,
    to_beat: float,
) -> tuple[float, Threshold]:
    """Try the thresholds of a dense or sparse column, with missing values right and then left.

    `bins` is int64 (n, 3 or 4). `run` says where in it the column's values start, where its
    `default` bin belongs, and where they stop, and then has the `_grid` of the thresholds to try.
    The returned last bin is an index into `bins`.
    """
    first, middle, stop, first_tried, step = run
    last, best_left, missing_left = _NO_SPLIT, EMPTY, False
    for with_missing in range(2 if missing[COUNT] else 1):
        left = missing if with_missing else EMPTY
        next_tried, tried_rows = first_tried, left[COUNT]
        for position in range(first, stop + 1):
            index = position - (position > middle)
            left = plus(left, default) if position == middle else plus_bin(left, bins, index)
            if position < min(next_tried, stop):
                continue
            next_tried, rows_before, tried_rows = next_tried + step, tried_rows, left[COUNT]
            if not gain.may_beat(left, total, to_beat, params):
                continue
            score = gain.split_score(left, total, params.l2, gain.direction(column, params), params)
            if score > to_beat and left[COUNT] > rows_before:
                to_beat, best_left = score, left
                last = _DEFAULT_BIN if position == middle else index
                missing_left = with_missing == 1 if missing[COUNT] else gain.is_larger(left, total)
                if not with_missing and left[COUNT] + missing[COUNT] == total[COUNT]:
                    last = _EVERY_VALUE
    return to_beat, (best_left, last, missing_left)


@helper
def _screen_dense(
    bins: np.ndarray, total: Sums, params: SplitParams, to_beat: float, lefts: np.ndarray
) -> bool:
    """Say whether `_scan` may find a split in `bins` (n, 3). Unlike it, this is vectorised."""
    found, tile = False, uint64(_TILE)
    for with_missing in range(2 if bins[0, COUNT] else 1):
        left = plus_bin(EMPTY, bins, 0) if with_missing else EMPTY
        for first in range(1, len(bins), _TILE):
            part = bins[first : first + _TILE]
            for j in range(uint64(len(part))):
                left = plus_bin(left, part, j)
                lefts[j], lefts[tile + j], lefts[tile + tile + j] = left
            for j in range(uint64(len(part))):
                sums = lefts[j], lefts[tile + j], lefts[tile + tile + j]
                found |= gain.may_beat(sums, total, to_beat, params)
    return found


@helper
def _search_categorical(
    work: _Work, dense: _DenseColumns, ranked: np.ndarray, keys: np.ndarray
) -> None:
    """Offer the best set of each categorical column's categories. Missing is one more category.

    As in LightGBM, categories are ranked by mean gradient, and prefixes are tried from both ends.
    `ranked` and `keys` are scratch, one longer than the most categories that may go left.
    """
    for i in range(work.batch.sizes[SEARCHES]):
        search, best, mask = work.batch.searches[i], work.best.info[i], work.best.masks[i]
        params, total = gain.for_node(work.params, search), gain.total_sums(best)
        top_scores, top_columns = work.top_scores[i], work.top_columns[i]
        parent_score, to_beat = gain.parent_scores(total, params)
        _clear_ranking(to_beat, top_scores, top_columns)
        for index in range(dense.layouts.columns.shape[1]):
            column = dense.layouts.columns[search.tree, index]
            start, stop = _bins_in_pool(work, i, dense, index)
            if start == stop or not dense.is_categorical[column]:
                continue
            bins, to_beat = work.pool.bins[start:stop], top_scores[-1]
            few = len(bins) <= ONE_AGAINST_REST_BINS
            for attempt in range(len(bins) if few else 2):
                ranked[0], sign = attempt, 1.0 - 2 * attempt
                length = 1 if few else _rank_categories(bins, sign, params, ranked, keys)
                score, left, length = _best_prefix(bins, ranked[:length], total, params, to_beat)
                to_beat = max(to_beat, score)
                if length and _offer(best, score, parent_score, column, left):
                    for byte in range(len(mask)):
                        mask[byte] = 0
                    for category in ranked[:length]:
                        mask[category >> 3] |= 0x80 >> (category & 7)
                    if bins[0, COUNT] == 0:
                        mask[0] = mask[0] & 0x7F | 0x80 * gain.is_larger(left, total)
            if to_beat > top_scores[-1]:
                _rank(to_beat, column, top_scores, top_columns)


@helper
def _rank_categories(
    bins: np.ndarray, sign: float, params: SplitParams, ranked: np.ndarray, keys: np.ndarray
) -> int:
    """Fill `ranked` with the bins of least signed, smoothed mean gradient; say how many to try."""
    usable = 0
    for category in range(len(bins)):
        if bins[category, COUNT] < max(params.min_ranked_rows, 1.0):
            continue
        curvature = bins[category, HESSIAN] * params.hessian_unit + params.smoothing
        key = sign * bins[category, GRADIENT] * params.gradient_unit / max(curvature, 1e-300)
        rank = min(usable, len(ranked) - 1)  # The last rank takes what falls off the end.
        while rank > 0 and keys[rank - 1] > key:
            ranked[rank], keys[rank] = ranked[rank - 1], keys[rank - 1]
            rank -= 1
        ranked[rank], keys[rank] = category, key
        usable += 1
    return min(len(ranked) - 1, (usable + 1) // 2)


@helper
def _best_prefix(
    bins: np.ndarray, ranked: np.ndarray, total: Sums, params: SplitParams, to_beat: float
) -> tuple[float, Sums, int]:
    """Return the score, sums and length of the best prefix of `ranked`. The length 0 is none."""
    few = len(bins) <= ONE_AGAINST_REST_BINS
    l2 = params.l2 if few else params.l2 + params.category_l2
    min_group = 0 if few else params.min_category_rows
    left, best_left, tried_rows, length = EMPTY, EMPTY, 0, 0
    for rank in range(len(ranked)):
        left = plus_bin(left, bins, ranked[rank])
        if min(left[COUNT] - tried_rows, total[COUNT] - left[COUNT]) >= min_group:
            score = gain.split_score(left, total, l2, 0, params)
            tried_rows = left[COUNT] if score > -np.inf else tried_rows
            if score > to_beat:
                to_beat, best_left, length = score, left, rank + 1
    return to_beat, best_left, length


@helper
def _search_sparse(
    work: _Work, edge_counts: np.ndarray, defaults: np.ndarray, scratch: np.ndarray
) -> None:
    """Offer the best threshold of each sparse column. Most are screened out, a tile at a time.

    The cells are walked backwards, where the running sums of those above a column's default bin are
    the sums of right children. A column thus wins a tie against all that came before it.
    """
    rights, candidates = scratch[: 4 * _TILE], scratch[4 * _TILE :]
    for i in range(work.batch.sizes[SEARCHES]):
        search, best = work.batch.searches[i], work.best.info[i]
        params, total = gain.for_node(work.params, search), gain.total_sums(best)
        top_scores, top_columns = work.top_scores[i], work.top_columns[i]
        parent_score, to_beat = gain.parent_scores(total, params)
        _clear_ranking(to_beat, top_scores, top_columns)
        entry = work.pool.entries[search.node]
        cells = work.pool.cells[entry.first_cell : entry.first_cell + entry.cells]
        start, carried = len(cells), (0, 0, 0, 0)  # The cells from `start` on have been scanned.
        for stop in range(len(cells), 0, -_TILE):
            first = max(stop - _TILE, 0)
            carried = _sum_backwards(cells[first:stop], carried, rights)
            if not _screen_sparse(rights, stop - first, total, params, to_beat, candidates):
                continue
            for cell in range(stop - 1, first - 1, -1):
                if not candidates[uint64(cell - first)] or cell >= start:
                    continue
                column, (start, end) = cells[cell, KEY] >> COLUMN_SHIFT, _column_around(cells, cell)
                if not is_sampled(column, work.batch.samples[i]):
                    continue
                score, threshold = _scan_sparse(cells, start, end, total, params, to_beat)
                left, last, missing_left = threshold
                if last == _NO_SPLIT:
                    continue
                _rank(score, column, top_scores, top_columns)
                to_beat = top_scores[-1] if top_columns[-1] < 0 else _just_below(top_scores[-1])
                if _offer(best, score, parent_score, column, left):
                    if last < 0:
                        last = defaults[column] if last == _DEFAULT_BIN else edge_counts[column] + 1
                    _write_mask(work.best.masks[i], last, missing_left)


@helper
def _sum_backwards(cells: np.ndarray, carried: tuple, rights: np.ndarray) -> tuple:
    """Fill `rights`, four lanes of _TILE, with each cell's sums to its column's end and its key.

    `carried` is those four of the cell after this tile. Those of its first cell are returned.
    """
    gradient, hessian, count, key = carried
    for done in range(uint64(len(cells))):
        cell = uint64(len(cells)) - uint64(1) - done
        same = ((key ^ cells[cell, KEY]) >> COLUMN_SHIFT) - 1 >> 63  # all ones in the same column
        key, kept = cells[cell, KEY], (gradient & same, hessian & same, count & same)
        gradient, hessian, count = plus_bin(kept, cells, cell)
        for lane, value in enumerate((gradient, hessian, count, key)):
            rights[uint64(lane * _TILE) + cell] = value
    return gradient, hessian, count, key


@helper
def _screen_sparse(
    rights: np.ndarray, used: int, total: Sums, params: SplitParams, to_beat: float, out: np.ndarray
) -> int:
    """Mark the cells that may split, and those below a default bin, whose sums tell nothing."""
    found, tile = 0, uint64(_TILE)
    for cell in range(uint64(used)):
        right = rights[cell], rights[tile + cell], rights[uint64(2) * tile + cell]
        mark = gain.may_beat(right, total, to_beat, params) | ~rights[uint64(3) * tile + cell] & 1
        out[cell], found = mark, found | mark
    return found


@helper
def _column_around(cells: np.ndarray, cell: int) -> tuple[int, int]:
    """Return where the cells of this cell's column start and stop."""
    column, start, stop = cells[uint64(cell), KEY] >> COLUMN_SHIFT, cell, cell + 1
    while start > 0 and cells[uint64(start - 1), KEY] >> COLUMN_SHIFT == column:
        start -= 1
    while stop < len(cells) and cells[uint64(stop), KEY] >> COLUMN_SHIFT == column:
        stop += 1
    return start, stop


@helper
def _scan_sparse(
    cells: np.ndarray, start: int, stop: int, total: Sums, params: SplitParams, to_beat: float
) -> tuple[float, Threshold]:
    """Work out the default bin of the column in `cells[start:stop]`, and `_scan` the column."""
    stored, above = EMPTY, 0
    for cell in range(start, stop):
        stored, above = plus_bin(stored, cells, cell), above + (cells[uint64(cell), KEY] & 1)
    if stored[COUNT] < params.min_rows:
        return to_beat, (EMPTY, _NO_SPLIT, False)
    has_missing = histogram.bin_of_inline(cells[uint64(start), KEY]) == 0
    missing = plus_bin(EMPTY, cells, start) if has_missing else EMPTY
    default, column = minus(total, stored), cells[uint64(start), KEY] >> COLUMN_SHIFT
    run = start + has_missing, stop - above, stop, 0, 1
    score, (left, last, side) = _scan(cells, run, missing, default, total, column, params, to_beat)
    return score, (left, histogram.bin_of_inline(cells[last, KEY]) if last >= 0 else last, side)


@helper
def _bins_in_pool(work: _Work, i: int, dense: _DenseColumns, index: int) -> tuple[int, int]:
    """Return a dense column's range of `pool.bins`; empty unless it is sampled and in our share."""
    search, layouts = work.batch.searches[i], dense.layouts
    column, starts = layouts.columns[search.tree, index], layouts.starts[search.tree]
    first, stop = dense.spans[search.tree, 0], dense.spans[search.tree, 1]
    is_ours = column != NO_COLUMN and first <= starts[index] < stop
    if not (is_ours and is_sampled(column, work.batch.samples[i])):
        return 0, 0
    shift = work.pool.entries[search.node].first_bin - first
    return starts[index] + shift, starts[index + 1] + shift


@helper
def _write_mask(mask: np.ndarray, last: int, missing_left: bool) -> None:
    """Send the bins 1 to `last` left. A byte's highest bit is its first bin."""
    for byte in range(len(mask)):
        mask[byte] = 0xFF00 >> min(max(last + 1 - 8 * byte, 0), 8) & 0xFF
    mask[0] = mask[0] & 0x7F | 0x80 * missing_left


@helper
def _clear_ranking(to_beat: float, scores: np.ndarray, columns: np.ndarray) -> None:
    for rank in range(len(scores)):
        scores[rank], columns[rank] = to_beat, NO_COLUMN


@helper
def _rank(score: float, column: int, scores: np.ndarray, columns: np.ndarray) -> None:
    """Insert a column into a ranking, whose last column it is known to outrank."""
    rank = len(scores) - 1
    while rank > 0 and (scores[rank - 1], column) < (score, columns[rank - 1]):
        scores[rank], columns[rank] = scores[rank - 1], columns[rank - 1]
        rank -= 1
    scores[rank], columns[rank] = score, column


@helper
def _just_below(score: float) -> float:
    return float_from_bits(float_bits(score) + (1 if score < 0 else -1)) if score else -5e-324
