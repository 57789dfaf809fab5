"""The best splits of categorical columns. Missing values are one more category."""

import numpy as np

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.trees.hist.gain import (
    NOTHING,
    Rules,
    Sums,
    children_score,
    is_larger,
    plus,
    rank,
)
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.train.sampling import is_drawn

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


@kernel
def best_categories(
    bins: np.ndarray,
    spans: np.ndarray,
    total: Sums,
    rules: Rules,
    draw: np.ndarray,
    scores: np.ndarray,
    columns: np.ndarray,
    goes_left: np.ndarray,
) -> Sums:
    """Ranks the columns into `scores` and `columns`. The rest is of the first one's split.

    Categories are ranked by mean gradient, and prefixes are tried from both ends of the ranking.
    """
    best_left = NOTHING
    ranked = np.empty(min(rules.max_categories, len(goes_left)) + 1, np.int64)
    keys = np.empty(len(ranked), np.float64)
    for span in range(len(spans)):
        if not is_drawn(spans[span, 0], draw):
            continue
        own, best = bins[spans[span, 1] : spans[span, 2]], scores[-1]
        few = len(own) <= ONE_AGAINST_REST_BINS
        l2 = rules.l2 if few else rules.l2 + rules.category_l2
        min_group = 0 if few else rules.min_category_rows
        for attempt in range(len(own) if few else 2):
            ranked[0] = attempt
            length = 1 if few else _rank_categories(own, 1.0 - 2 * attempt, rules, ranked, keys)
            left, tried_rows, chosen = NOTHING, 0, 0
            for place in range(length):
                left = plus(left, own, ranked[place])
                if min(left[COUNT] - tried_rows, total[COUNT] - left[COUNT]) < min_group:
                    continue
                score = children_score(left, total, l2, 0, rules)
                if score > -np.inf:
                    tried_rows = left[COUNT]
                if score > best:
                    best = score
                    if score > scores[0]:
                        best_left, chosen = left, place + 1
            if chosen:
                for place in range(len(goes_left)):
                    goes_left[place] = False
                for place in range(chosen):
                    goes_left[ranked[place]] = True
                if own[0, COUNT] == 0:
                    goes_left[0] = is_larger(best_left, total)
        if best > scores[-1]:
            rank(best, spans[span, 0], scores, columns)
    return best_left
