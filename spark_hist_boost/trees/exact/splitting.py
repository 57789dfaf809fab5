"""The best boundary between two values of a column, among a node's sorted entries.

Negative values are walked upwards and positive ones downwards. So the zeros between them, which
are not stored, always lie on the far side. Ties are settled as `numeric_splits.py` settles them.

Fetching each entry's gradient is what takes the time. So a histogram gives each stretch's sums, and
a stretch is walked only if some order of its rows could give a better split. The stretches' ends
are tried first, which leaves little to be bettered.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from spark_hist_boost.compiled import helper, kernel, prefetch
from spark_hist_boost.trees.exact.sorting import (
    COLUMN,
    MISSING,
    POSITIVE,
    RANK_SHIFT,
    STOP,
    STRETCHES,
)
from spark_hist_boost.trees.hist.gain import (
    NOTHING,
    SplitParams,
    Sums,
    added,
    bars,
    children_score,
    direction_of,
    is_larger,
    less,
    may_beat,
    plus,
)
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.hist.layout import is_drawn

# In place of a rank.
ZERO = -1
ALL_PRESENT = -2  # the split parts the missing values from the rest

_TILE = 256  # boundaries that are ruled out together
_AHEAD = 24  # entries to prefetch
_LATE = 1 << 62
_MOST_REACH = 2.0**61  # more could overflow


class Boundary(NamedTuple):
    score: float
    column: int
    turn: int  # within its column, the lowest wins a tie
    below: int  # the ranks on either side
    above: int
    left: Sums
    missing_left: bool


class _Run(NamedTuple):
    """A column's negative entries, or its positive ones."""

    column: int
    first: int
    step: int  # 1 or -1
    length: int
    zeros: int
    missing: Sums


@kernel
def best_boundary(
    entries: np.ndarray,
    rank_columns: np.ndarray,
    bounds: np.ndarray,
    gradient_pairs: np.ndarray,
    stretches: np.ndarray,
    peak: int,
    total: Sums,
    params: SplitParams,
    tree_draw: np.ndarray,
    node_draw: np.ndarray,
) -> tuple[Boundary, float]:
    """Its column is -1 if no split is worth making. Also returns the node's own score.

    `stretches` is the first columns' histogram, and `peak` the greatest magnitude of a gradient.
    """
    parent_score, bar = bars(total, params)
    best, flat = Boundary(bar, -1, 0, 0, 0, NOTHING, False), gradient_pairs.reshape(-1)
    spare = np.empty(2 * _TILE, np.int64), np.empty(_TILE, np.int64)
    for skimming in True, False:
        stop = 0
        while stop < len(entries):
            start, own = stop, rank_columns[entries[uint64(stop)] >> RANK_SHIFT]
            column, stop = bounds[own, COLUMN], _first_from(entries, start, bounds[own, STOP])
            inner = stretches[int64(own) * STRETCHES :][:STRETCHES]
            if skimming and not len(inner):
                break
            drawn = is_drawn(column, tree_draw) and is_drawn(column, node_draw)
            if stop - start < params.min_rows or not drawn:
                continue
            positive = _first_from(entries, start, bounds[own, POSITIVE])
            end = _first_from(entries, positive, bounds[own, MISSING])
            missing, zeros = _sum_of(entries[end:stop], flat, spare[0]), total[COUNT] - stop + start
            if missing[COUNT]:
                left = less(total, missing)
                score = children_score(left, total, params.l2, direction_of(column, params), params)
                best = _better(
                    Boundary(score, column, _LATE - 1, 0, ALL_PRESENT, left, False), best
                )
            for first, step, length in (start, 1, positive - start), (end - 1, -1, end - positive):
                run = _Run(column, first, step, length, zeros, missing)
                best = _walk(entries, flat, run, inner, skimming, peak, total, params, best, spare)
    return best, parent_score


@helper
def _sum_of(entries: np.ndarray, gradient_pairs: np.ndarray, spare: np.ndarray) -> Sums:
    sums = NOTHING
    for first in range(0, len(entries), _TILE):
        used = min(_TILE, len(entries) - first)
        sums = added(sums, _sum_tile(entries, gradient_pairs, first, 1, used, spare))
    return sums


@helper
def _walk(
    entries: np.ndarray,
    gradient_pairs: np.ndarray,
    run: _Run,
    stretches: np.ndarray,
    skimming: bool,
    peak: int,
    total: Sums,
    params: SplitParams,
    best: Boundary,
    spare: tuple[np.ndarray, np.ndarray],
) -> Boundary:
    passed, stretch = NOTHING, 1 if run.step > 0 else STRETCHES - 1
    while passed[COUNT] < run.length:
        until = run.length
        if len(stretches):
            inside, stretch = plus(NOTHING, stretches, stretch), stretch + run.step
            until = passed[COUNT] + inside[COUNT]
            if skimming or not _may_hold(
                passed, inside, run.missing, peak, total, params, best.score
            ):
                passed = added(passed, inside)
                if skimming and inside[COUNT] and may_beat(passed, total, best.score, params):
                    best = _tried(entries, run, until, passed, total, params, best)
                continue
        best, passed = _scan(
            entries, gradient_pairs, run, passed, until, total, params, best, spare
        )
    return best


@helper
def _first_from(entries: np.ndarray, start: int, rank: int) -> int:
    """The first place from `start` on with at least this rank. Near places are found soonest."""
    key, reach = uint64(rank) << RANK_SHIFT, 1
    while start + reach <= len(entries) and entries[uint64(start + reach - 1)] < key:
        start, reach = start + reach, 2 * reach
    stop = min(start + reach - 1, len(entries))
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if entries[uint64(middle)] < key else (start, middle)
    return start


@helper
def _may_hold(
    passed: Sums,
    inside: Sums,
    missing: Sums,
    peak: int,
    total: Sums,
    params: SplitParams,
    bar: float,
) -> bool:
    """Whether a stretch with the sums `inside` could hold a split that reaches `bar`.

    Its running sums stay in a box, and the score is convex, so it is greatest at a corner.
    """
    if inside[COUNT] == 0 or float(inside[COUNT]) * peak > _MOST_REACH:
        return inside[COUNT] > 0
    reach, found = inside[COUNT] * peak, False
    for with_missing in range(2 if missing[COUNT] else 1):
        gradient, hessian, _ = added(passed, missing) if with_missing else passed
        for rise in (inside[GRADIENT] - reach) // 2, (inside[GRADIENT] + reach) // 2:
            for weight in hessian, hessian + inside[HESSIAN]:
                found |= may_beat((gradient + rise, weight, total[COUNT] // 2), total, bar, params)
    return found


@helper
def _scan(
    entries: np.ndarray,
    gradient_pairs: np.ndarray,
    run: _Run,
    passed: Sums,
    until: int,
    total: Sums,
    params: SplitParams,
    best: Boundary,
    spare: tuple[np.ndarray, np.ndarray],
) -> tuple[Boundary, Sums]:
    """Walk on from the entries that are summed in `passed`, until so many are."""
    sums, hopeful = spare
    for done in range(passed[COUNT], until, _TILE):
        used = min(_TILE, until - done)
        in_tile = _sum_tile(
            entries, gradient_pairs, run.first + run.step * done, run.step, used, sums
        )
        for with_missing in range(2 if run.missing[COUNT] else 1):
            before = added(passed, run.missing) if with_missing else passed
            if _mark_hopeful(sums, used, before, total, params, best.score, hopeful):
                for i in range(used):
                    if hopeful[i]:
                        near = added(before, (sums[i], sums[_TILE + i], i + 1))
                        best = _tried(entries, run, done + i + 1, near, total, params, best)
        passed = added(passed, in_tile)
    return best, passed


@helper
def _sum_tile(
    entries: np.ndarray,
    gradient_pairs: np.ndarray,
    first: int,
    step: int,
    used: int,
    sums: np.ndarray,
) -> Sums:
    """`sums` gets the running sums of the gradients, and then those of the hessians."""
    gradient = hessian = 0
    last, two = uint64(len(entries) - 1), uint64(2)
    for i in range(used):
        place = first + step * i
        prefetch(
            gradient_pairs, uint64(uint32(entries[min(uint64(place + step * _AHEAD), last)])) * two
        )
        pair = uint64(uint32(entries[uint64(place)])) * two
        gradient, hessian = (
            gradient + gradient_pairs[pair],
            hessian + gradient_pairs[pair + uint64(1)],
        )
        sums[uint64(i)], sums[uint64(_TILE + i)] = gradient, hessian
    return gradient, hessian, used


@helper
def _mark_hopeful(
    sums: np.ndarray,
    used: int,
    before: Sums,
    total: Sums,
    params: SplitParams,
    bar: float,
    hopeful: np.ndarray,
) -> int:
    """It runs on vectors. Returns 0 if it marks none."""
    found = 0
    for i in range(uint64(used)):
        near = added(before, (sums[i], sums[uint64(_TILE) + i], int64(i) + 1))
        hopeful[i] = mark = int64(may_beat(near, total, bar, params))
        found |= mark
    return found


@helper
def _tried(
    entries: np.ndarray,
    run: _Run,
    walked: int,
    near: Sums,
    total: Sums,
    params: SplitParams,
    best: Boundary,
) -> Boundary:
    """The better of `best` and the split after `walked` entries, whose side has the sums `near`."""
    if walked + run.missing[COUNT] == total[COUNT]:
        return best
    place = run.first + run.step * (walked - 1)
    last, following = int64(entries[place] >> RANK_SHIFT), ZERO
    if walked < run.length or not run.zeros:
        following = int64(entries[place + run.step] >> RANK_SHIFT)
    if following == last:
        return best
    upwards = run.step > 0
    left = near if upwards else less(total, near)
    score = children_score(left, total, params.l2, direction_of(run.column, params), params)
    missing_left = run.missing[COUNT] > 0 and (near[COUNT] > walked) == upwards
    turn = place + _LATE * missing_left
    missing_left = missing_left if run.missing[COUNT] else is_larger(left, total)
    below, above = (last, following) if upwards else (following, last)
    return _better(Boundary(score, run.column, turn, below, above, left, missing_left), best)


@helper
def _better(new: Boundary, best: Boundary) -> Boundary:
    wins = (-new.score, new.column, new.turn) < (-best.score, best.column, best.turn)
    return new if wins else best
