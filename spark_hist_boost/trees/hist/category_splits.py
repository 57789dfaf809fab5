"""The best splits of categorical columns. Missing values are one more category."""

import numpy as np

from spark_hist_boost.compiled import helper
from spark_hist_boost.trees.hist.batch import SEARCHES, offer, sums_of
from spark_hist_boost.trees.hist.gain import (
    NOTHING,
    Rules,
    Sums,
    bars,
    children_score,
    is_larger,
    plus,
    rank,
    start_ranking,
    within,
)
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.hist.layout import TreeLayouts
from spark_hist_boost.trees.hist.pool import Search, bins_of

ONE_AGAINST_REST_BINS = 4  # a column with no more bins than this tries each category alone


@helper
def _rank_categories(
    histogram: np.ndarray, sign: float, rules: Rules, ranked: np.ndarray, keys: np.ndarray
) -> int:
    """Fill `ranked` with the bins of least signed, smoothed mean gradient; say how many to try."""
    usable = 0
    for cell in range(len(histogram)):
        if histogram[cell, COUNT] < max(rules.min_ranked_rows, 1.0):
            continue
        curvature = histogram[cell, HESSIAN] * rules.hessian_unit + rules.smoothing
        key = sign * histogram[cell, GRADIENT] * rules.gradient_unit / max(curvature, 1e-300)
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
        rules, total, mask = within(work.rules, search), sums_of(best), work.best.masks[place]
        scores, columns, (parent, bar) = work.scores[place], work.columns[place], bars(total, rules)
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
                length = 1 if few else _rank_categories(bins, sign, rules, ranked, keys)
                score, left, length = _best_prefix(bins, ranked[:length], total, rules, top)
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
    bins: np.ndarray, ranked: np.ndarray, total: Sums, rules: Rules, best: float
) -> tuple[float, Sums, int]:
    """Its score, its sums and its length, which is 0 if none scores above `best`."""
    few = len(bins) <= ONE_AGAINST_REST_BINS
    l2 = rules.l2 if few else rules.l2 + rules.category_l2
    min_group = 0 if few else rules.min_category_rows
    left, best_left, tried_rows, length = NOTHING, NOTHING, 0, 0
    for place in range(len(ranked)):
        left = plus(left, bins, ranked[place])
        if min(left[COUNT] - tried_rows, total[COUNT] - left[COUNT]) >= min_group:
            score = children_score(left, total, l2, 0, rules)
            tried_rows = left[COUNT] if score > -np.inf else tried_rows
            if score > best:
                best, best_left, length = score, left, place + 1
    return best, best_left, length
