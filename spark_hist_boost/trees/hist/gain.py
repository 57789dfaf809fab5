"""What a split is worth, and what rules it out."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import float_bits, float_from_bits, helper
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN

_NOISE = 2.0**-48  # a gain below this share of the parent's score is rounding error
_SLACK = 1 - 2.0**-40  # far more than rounding can lose

Sums = tuple[int, int, int]
NOTHING: Sums = (0, 0, 0)


class SplitParams(NamedTuple):
    gradient_unit: float  # the value of the integer 1
    hessian_unit: float
    min_rows: int
    min_hessian: float
    min_gain: float
    l2: float
    l1: float
    max_categories: int
    min_category_rows: int
    min_ranked_rows: float  # of a category
    smoothing: float
    category_l2: float
    directions: np.ndarray  # as in `Constraints`
    low: float = -math.inf  # the bounds of the steps, in the node at hand
    high: float = math.inf


@helper
def within(params: SplitParams, node: Any) -> SplitParams:
    return SplitParams(*(params[:-2] + (node.low, node.high)))  # noqa: RUF005


@helper
def leaf(sums: Sums, l2: float, params: SplitParams) -> tuple[float, float]:
    """Its step within the bounds, and its score: twice what that step takes off the loss."""
    gradient = sums[GRADIENT] * params.gradient_unit
    shrunk = math.copysign(max(abs(gradient) - params.l1, 0.0), gradient)
    curvature = sums[HESSIAN] * params.hessian_unit + l2
    best = -shrunk / curvature
    if best < params.low or best > params.high:
        step = min(max(best, params.low), params.high)
        return step, -2.0 * (gradient * step + params.l1 * abs(step)) - curvature * step * step
    return best, shrunk * shrunk / curvature


@helper
def direction_of(column: int, params: SplitParams) -> int:
    return params.directions[column] if len(params.directions) else 0


@helper
def children_score(
    left: Sums, total: Sums, l2: float, direction: int, params: SplitParams
) -> float:
    """Minus infinity if a child is too small, or if their steps do not go in the direction."""
    right = less(total, left)
    least_hessian = min(left[HESSIAN], right[HESSIAN]) * params.hessian_unit
    least_rows = min(left[COUNT], right[COUNT])
    if (
        least_rows < params.min_rows
        or least_hessian < params.min_hessian
        or least_hessian + l2 <= 0
    ):
        return -np.inf
    left_step, left_score = leaf(left, l2, params)
    right_step, right_score = leaf(right, l2, params)
    if left_step == right_step or direction * (right_step - left_step) < 0:
        return -np.inf
    return left_score + right_score


@helper
def may_beat(left: Sums, total: Sums, bar: float, params: SplitParams) -> bool:
    """Never false if `children_score` is above `bar`. It takes no division and no branch.

    Hessians are divided by the node's own, so that no product overflows before a score would.
    """
    unit = 1.0 / (total[HESSIAN] * params.hessian_unit + params.l2)  # the compiler hoists it
    left_gradient = left[GRADIENT] * params.gradient_unit
    right_gradient = (total[GRADIENT] - left[GRADIENT]) * params.gradient_unit
    left_share = (left[HESSIAN] * params.hessian_unit + params.l2) * unit
    right_share = ((total[HESSIAN] - left[HESSIAN]) * params.hessian_unit + params.l2) * unit
    scaled = (
        left_gradient * left_gradient * right_share + right_gradient * right_gradient * left_share
    )
    enough = min(left[COUNT], total[COUNT] - left[COUNT]) >= params.min_rows
    return enough & (scaled >= left_share * right_share * (bar / unit * _SLACK))


@helper
def plus(sums: Sums, histogram: np.ndarray, cell: int) -> Sums:
    place = uint64(cell)
    return (
        sums[0] + histogram[place, 0],
        sums[1] + histogram[place, 1],
        sums[2] + histogram[place, 2],
    )


@helper
def added(first: Sums, second: Sums) -> Sums:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


@helper
def less(whole: Sums, part: Sums) -> Sums:
    return whole[0] - part[0], whole[1] - part[1], whole[2] - part[2]


@helper
def is_larger(left: Sums, total: Sums) -> bool:
    """With no missing rows to learn from, missing values follow the larger child."""
    return 2 * left[COUNT] >= total[COUNT]


@helper
def bars(total: Sums, params: SplitParams) -> tuple[float, float]:
    """The parent's score, and the score that its children must exceed."""
    parent = leaf(total, params.l2, params)[1]
    return parent, parent + max(params.min_gain, abs(parent) * _NOISE)


@helper
def just_below(score: float) -> float:
    """The next float down."""
    return float_from_bits(float_bits(score) + (1 if score < 0 else -1)) if score else -5e-324


@helper
def rank(score: float, column: int, scores: np.ndarray, columns: np.ndarray) -> int:
    """Enter a column that outranks the last one so far. Returns its place."""
    place = len(scores) - 1
    while place > 0 and (scores[place - 1], column) < (score, columns[place - 1]):
        scores[place], columns[place] = scores[place - 1], columns[place - 1]
        place -= 1
    scores[place], columns[place] = score, column
    return place


@helper
def start_ranking(bar: float, scores: np.ndarray, columns: np.ndarray) -> None:
    for place in range(len(scores)):
        scores[place], columns[place] = bar, -1
