"""What a split is worth, and what rules it out.

A leaf whose gradients sum to G and whose hessians sum to H has the *value* -G / (H + l2) and the
*score* G^2 / (H + l2), which is twice what that value takes off the loss. The L1 penalty first
shrinks G towards 0. The *gain* of a split is its children's scores minus its parent's.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN

_NOISE = 2.0**-48  # A gain below this share of the parent's score is rounding error.
_SLACK = 1 - 2.0**-40  # This leaves far more room than rounding can lose.

Sums = tuple[int, int, int]  # the GRADIENT, HESSIAN and COUNT of some rows
EMPTY: Sums = (0, 0, 0)


class SplitParams(NamedTuple):
    """The penalties and limits of a split, in the form that kernels take."""

    gradient_unit: float  # the real value of the integer 1
    hessian_unit: float
    min_rows: int
    min_hessian: float
    min_gain: float
    l2: float
    l1: float
    max_thresholds: int  # how many a node tries in a dense column; 0 for all
    max_categories: int  # the most categories that may go left
    min_category_rows: int  # the fewest rows on a side of a split that groups categories
    min_ranked_rows: float  # the fewest rows that a category needs to be ranked
    smoothing: float
    category_l2: float
    directions: np.ndarray  # int8, by column: the monotone constraints; empty if there are none
    low: float = -math.inf  # the bounds of the leaf values below the node at hand
    high: float = math.inf


@helper
def for_node(params: SplitParams, node: Any) -> SplitParams:
    """Return the params with a node's bounds. Numba has no `_replace`."""
    return SplitParams(*(params[:-2] + (node.low, node.high)))  # noqa: RUF005


@helper
def value_and_score(sums: Sums, l2: float, params: SplitParams) -> tuple[float, float]:
    """Return a leaf's value, clipped to the bounds, and its score at that value."""
    gradient = sums[GRADIENT] * params.gradient_unit
    shrunk = math.copysign(max(abs(gradient) - params.l1, 0.0), gradient)
    curvature = sums[HESSIAN] * params.hessian_unit + l2
    unbounded = -shrunk / curvature
    if unbounded < params.low or unbounded > params.high:
        value = min(max(unbounded, params.low), params.high)
        return value, -2.0 * (gradient * value + params.l1 * abs(value)) - curvature * value * value
    return unbounded, shrunk * shrunk / curvature


@helper
def parent_scores(total: Sums, params: SplitParams) -> tuple[float, float]:
    """Return a node's score, and the score that a split of it must beat to be worth making."""
    parent = value_and_score(total, params.l2, params)[1]
    return parent, parent + max(params.min_gain, abs(parent) * _NOISE)


@helper
def split_score(left: Sums, total: Sums, l2: float, direction: int, params: SplitParams) -> float:
    """Return the children's scores, or -inf if one is too small or they break the `direction`."""
    right = minus(total, left)
    min_hessian = min(left[HESSIAN], right[HESSIAN]) * params.hessian_unit
    min_rows = min(left[COUNT], right[COUNT])
    if min_rows < params.min_rows or min_hessian < params.min_hessian or min_hessian + l2 <= 0:
        return -np.inf
    left_value, left_score = value_and_score(left, l2, params)
    right_value, right_score = value_and_score(right, l2, params)
    if left_value == right_value or direction * (right_value - left_value) < 0:
        return -np.inf
    return left_score + right_score


@helper
def may_beat(left: Sums, total: Sums, to_beat: float, params: SplitParams) -> bool:
    """Screen a split without a division or a branch. It is true if `split_score` beats `to_beat`.

    Hessians are divided by the node's, so that no product overflows before a score would.
    """
    unit = 1.0 / (total[HESSIAN] * params.hessian_unit + params.l2)  # The compiler hoists this.
    left_gradient = left[GRADIENT] * params.gradient_unit
    right_gradient = (total[GRADIENT] - left[GRADIENT]) * params.gradient_unit
    left_share = (left[HESSIAN] * params.hessian_unit + params.l2) * unit
    right_share = ((total[HESSIAN] - left[HESSIAN]) * params.hessian_unit + params.l2) * unit
    scaled = (
        left_gradient * left_gradient * right_share + right_gradient * right_gradient * left_share
    )
    enough_rows = min(left[COUNT], total[COUNT] - left[COUNT]) >= params.min_rows
    return enough_rows & (scaled >= left_share * right_share * (to_beat / unit * _SLACK))


@helper
def direction(column: int, params: SplitParams) -> int:
    """Return a column's monotone constraint: 1, -1, or 0 for none."""
    return params.directions[column] if len(params.directions) else 0


@helper
def is_larger(left: Sums, total: Sums) -> bool:
    """Say whether the left child is the larger. Missing values go there if training had none."""
    return 2 * left[COUNT] >= total[COUNT]


@helper
def plus_bin(sums: Sums, histogram: np.ndarray, index: int) -> Sums:
    row = uint64(index)
    return sums[0] + histogram[row, 0], sums[1] + histogram[row, 1], sums[2] + histogram[row, 2]


@helper
def plus(first: Sums, second: Sums) -> Sums:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


@helper
def minus(whole: Sums, part: Sums) -> Sums:
    return whole[0] - part[0], whole[1] - part[1], whole[2] - part[2]


@helper
def total_sums(split: Any) -> Sums:
    return split.gradient, split.hessian, split.count


@helper
def left_sums(split: Any) -> Sums:
    return split.left_gradient, split.left_hessian, split.left_count
