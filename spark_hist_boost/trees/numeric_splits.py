"""The best thresholds of numeric columns. Dense and sparse ones go through the same scan."""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.trees.gain import (
    NOTHING,
    Rules,
    Sums,
    children_score,
    is_larger,
    may_beat,
    plus,
    rank,
)
from spark_hist_boost.trees.histogram import BIN_MASK, COLUMN_SHIFT, COUNT, KEY
from spark_hist_boost.trees.sampling import is_drawn

# In place of the last bin that goes left.
DEFAULT_BIN = -1
EVERY_VALUE = -2  # missing against the rest: values beyond those seen in this node join the rest
_NONE = -3

Threshold = tuple[Sums, int, bool]  # the left sums, the last bin on the left, and missing's side


@helper
def _scan(
    cells: np.ndarray,
    run: tuple[int, int, int],
    missing: Sums,
    default: Sums,
    total: Sums,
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
            if step == middle:
                left = (left[0] + default[0], left[1] + default[1], left[2] + default[2])
            else:
                left = plus(left, cells, cell)
            if not may_beat(left, total, best, rules):
                continue
            score = children_score(left, total, rules.l2, rules)
            if score > best and left[COUNT] > before:
                best, best_left, last = score, left, DEFAULT_BIN if step == middle else cell
                missing_left = with_missing == 1 if missing[COUNT] else is_larger(left, total)
                if not with_missing and left[COUNT] + missing[COUNT] == total[COUNT]:
                    last = EVERY_VALUE
    return best, (best_left, last, missing_left)


@kernel
def best_dense_thresholds(
    bins: np.ndarray,
    spans: np.ndarray,
    total: Sums,
    rules: Rules,
    draw: np.ndarray,
    scores: np.ndarray,
    columns: np.ndarray,
) -> Threshold:
    """Ranks the columns into `scores` and `columns`, and returns the first one's split."""
    best = NOTHING, _NONE, False
    for span in range(len(spans)):
        column, start, stop = spans[span, 0], spans[span, 1], spans[span, 2]
        if is_drawn(column, draw):
            run, missing = (start + 1, stop, stop), plus(NOTHING, bins, start)
            score, (left, last, side) = _scan(bins, run, missing, NOTHING, total, rules, scores[-1])
            if last != _NONE and rank(score, column, scores, columns) == 0:
                best = left, last - start if last >= 0 else last, side
    return best


@kernel
def best_sparse_thresholds(
    cells: np.ndarray,
    total: Sums,
    rules: Rules,
    draw: np.ndarray,
    scores: np.ndarray,
    columns: np.ndarray,
) -> Threshold:
    best, stop, bar = (NOTHING, _NONE, False), 0, scores[-1]
    while stop < len(cells):
        start, column, stored, above = stop, cells[uint64(stop), KEY] >> COLUMN_SHIFT, NOTHING, 0
        while stop < len(cells) and cells[uint64(stop), KEY] >> COLUMN_SHIFT == column:
            stored, above = plus(stored, cells, stop), above + (cells[uint64(stop), KEY] & 1)
            stop += 1
        if stop == start + 1:  # a flag, say: there is one split, whichever side it is on
            if not may_beat(stored, total, bar, rules):
                continue
        elif stored[COUNT] < rules.min_rows:
            continue
        if not is_drawn(column, draw):
            continue
        has_missing = cells[uint64(start), KEY] >> 1 & BIN_MASK == 0
        missing = plus(NOTHING, cells, start) if has_missing else NOTHING
        default = (total[0] - stored[0], total[1] - stored[1], total[2] - stored[2])
        run = start + has_missing, stop - above, stop
        score, (left, last, side) = _scan(cells, run, missing, default, total, rules, bar)
        if last != _NONE:
            if rank(score, column, scores, columns) == 0:
                best = left, cells[last, KEY] >> 1 & BIN_MASK if last >= 0 else last, side
            bar = scores[-1]
    return best
