"""The best split of one node, from its histogram.

Sums stay integers until a gain is computed, so equal row sets have equal gains. Ties go to the
lowest column, then the lowest bin.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.trees.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.settings import TreeSettings

ONE_AGAINST_REST_BINS = 4  # a column with no more bins than this tries each category alone
_NOISE = 2.0**-48  # a gain below this share of the parent's score is rounding error

Sums = tuple[int, int, int]
_NOTHING: Sums = (0, 0, 0)


class Rules(NamedTuple):
    gradient_unit: float  # the value of the integer 1
    hessian_unit: float
    min_rows: int
    min_hessian: float
    min_gain: float
    l2: float
    l1: float
    max_categories: int
    min_category_rows: int
    smoothing: float
    category_l2: float

    @classmethod
    def of(cls, settings: TreeSettings, scale: np.ndarray) -> "Rules":
        return cls(
            math.ldexp(1.0, -int(scale[0])),
            math.ldexp(1.0, -int(scale[1])),
            settings.min_instances_per_node,
            float(settings.min_sum_hessian),
            float(settings.min_split_gain),
            float(settings.reg_lambda),
            float(settings.reg_alpha),
            settings.max_categories_per_split,
            settings.min_instances_per_category,
            float(settings.category_smoothing),
            float(settings.category_reg_lambda),
        )


def newton_step(sums: Sums, l2: float, rules: Rules) -> float:
    """The value that minimises a leaf's penalised loss."""
    gradient = sums[GRADIENT] * rules.gradient_unit
    curvature = sums[HESSIAN] * rules.hessian_unit + l2
    shrunk = math.copysign(max(abs(gradient) - rules.l1, 0.0), gradient)
    return -shrunk / curvature + 0.0 if curvature > 0 else 0.0


@helper
def _score(gradient: int, hessian: int, l2: float, rules: Rules) -> float:
    shrunk = max(abs(gradient * rules.gradient_unit) - rules.l1, 0.0)
    return shrunk * shrunk / (hessian * rules.hessian_unit + l2)


@helper
def _children_score(left: Sums, total: Sums, l2: float, rules: Rules) -> float:
    """Minus infinity if a child is too small."""
    right_hessian = total[HESSIAN] - left[HESSIAN]
    least_hessian = min(left[HESSIAN], right_hessian) * rules.hessian_unit
    least_rows = min(left[COUNT], total[COUNT] - left[COUNT])
    if least_rows < rules.min_rows or least_hessian < rules.min_hessian or least_hessian + l2 <= 0:
        return -np.inf
    right_score = _score(total[GRADIENT] - left[GRADIENT], right_hessian, l2, rules)
    return _score(left[GRADIENT], left[HESSIAN], l2, rules) + right_score


@helper
def _plus(sums: Sums, histogram: np.ndarray, cell: int) -> Sums:
    place = uint64(cell)
    return (
        sums[0] + histogram[place, 0],
        sums[1] + histogram[place, 1],
        sums[2] + histogram[place, 2],
    )


@helper
def _is_larger(left: Sums, total: Sums) -> bool:
    """With no missing rows to learn from, missing values follow the larger child."""
    return 2 * left[COUNT] >= total[COUNT]


@helper
def _bar(total: Sums, rules: Rules) -> tuple[float, float]:
    """The parent's score, and the score that its children must exceed."""
    parent = _score(total[GRADIENT], total[HESSIAN], rules.l2, rules)
    return parent, parent + max(rules.min_gain, parent * _NOISE)


@kernel
def sums_of(histogram: np.ndarray) -> Sums:
    sums = _NOTHING
    for cell in range(len(histogram)):
        sums = _plus(sums, histogram, cell)
    return sums


@kernel
def best_threshold(
    histogram: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    total: Sums,
    rules: Rules,
    goes_left: np.ndarray,
) -> tuple[float, int, Sums]:
    """The gain, column (-1 for none) and left sums of the best numeric split. Sets `goes_left`."""
    parent, best = _bar(total, rules)
    best_column, best_bin, best_left, missing_left = -1, 0, _NOTHING, False
    for column in columns:
        start, stop = starts[column], starts[column + 1]
        missing = histogram[start, COUNT]
        for with_missing in range(2 if missing else 1):
            left = _plus(_NOTHING, histogram, start) if with_missing else _NOTHING
            for cell in range(start + 1, stop):
                if histogram[uint64(cell), COUNT] == 0:
                    continue
                left = _plus(left, histogram, cell)
                score = _children_score(left, total, rules.l2, rules)
                if score > best:
                    best, best_column, best_left = score, column, left
                    # Missing against the rest: values beyond those seen here join the rest.
                    only_missing_right = not with_missing and left[COUNT] + missing == total[COUNT]
                    best_bin = (stop - 1 if only_missing_right else cell) - start
                    missing_left = with_missing == 1 if missing else _is_larger(left, total)
    for place in range(len(goes_left)):
        goes_left[place] = place <= best_bin
    goes_left[0] = missing_left
    return best - parent, best_column, best_left


@helper
def _rank_categories(
    histogram: np.ndarray, sign: float, rules: Rules, ranked: np.ndarray, keys: np.ndarray
) -> int:
    """Fill `ranked` with the bins of least signed, smoothed mean gradient; say how many to try."""
    usable = 0
    for cell in range(len(histogram)):
        if histogram[cell, COUNT] < max(rules.smoothing, 1.0):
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
    histogram: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    total: Sums,
    rules: Rules,
    goes_left: np.ndarray,
) -> tuple[float, int, Sums]:
    """As `best_threshold`, for categorical columns. Missing values are one more category.

    Categories are ranked by mean gradient, and prefixes are tried from both ends of the ranking.
    """
    parent, best = _bar(total, rules)
    best_column, best_left = -1, _NOTHING
    ranked = np.empty(min(rules.max_categories, len(goes_left)) + 1, np.int64)
    keys = np.empty(len(ranked), np.float64)
    for column in columns:
        own = histogram[starts[column] : starts[column + 1]]
        few = len(own) <= ONE_AGAINST_REST_BINS
        l2 = rules.l2 if few else rules.l2 + rules.category_l2
        min_group = 0 if few else rules.min_category_rows
        for attempt in range(len(own) if few else 2):
            ranked[0] = attempt
            length = 1 if few else _rank_categories(own, 1.0 - 2 * attempt, rules, ranked, keys)
            left, tried_rows, chosen = _NOTHING, 0, 0
            for place in range(length):
                left = _plus(left, own, ranked[place])
                if min(left[COUNT] - tried_rows, total[COUNT] - left[COUNT]) < min_group:
                    continue
                score = _children_score(left, total, l2, rules)
                if score > -np.inf:
                    tried_rows = left[COUNT]
                if score > best:
                    best, best_column, best_left, chosen = score, column, left, place + 1
            if chosen:
                for place in range(len(goes_left)):
                    goes_left[place] = False
                for place in range(chosen):
                    goes_left[ranked[place]] = True
                if own[0, COUNT] == 0:
                    goes_left[0] = _is_larger(best_left, total)
    return best - parent, best_column, best_left
