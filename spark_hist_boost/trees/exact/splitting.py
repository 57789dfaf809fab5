"""Choosing an exact split: the best boundary between two values, among a node's sorted entries.

A column's negative values are walked upwards and its positive ones downwards. So the zeros between
them, which are not stored, always lie on the far side. Ties are settled as in `hist/splitting.py`.

Fetching each entry's gradient pair is what takes the time. So a histogram gives each stretch's sums
(`sorting.py`), and a stretch is walked only if some order of its rows could give a better split. A
first pass *skims* the stretches' ends, which leaves little to be bettered.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from spark_hist_boost.compiled import helper, kernel, prefetch
from spark_hist_boost.trees.exact import sorting
from spark_hist_boost.trees.exact.sorting import COLUMN, MISSING, POSITIVE, RANK_SHIFT, STOP
from spark_hist_boost.trees.hist import gain
from spark_hist_boost.trees.hist.gain import EMPTY, SplitParams, Sums, minus, plus, plus_bin
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.hist.layout import is_sampled

# These stand in for a rank.
ZERO = -1
ALL_PRESENT = -2  # The split separates the missing values from the rest.

_TILE = 256  # how many boundaries are screened together, by vector instructions
_AHEAD = 24  # entries to prefetch
_LATE = 1 << 62  # Added to `order`, this makes a boundary lose ties.
_MAX_REACH = 2.0**61  # More could overflow.


class NodeSearch(NamedTuple):
    """What the search needs to know of a node, besides its entries."""

    pairs: np.ndarray  # (2 * rows,): the gradient pairs of all rows, flat
    stretches: np.ndarray  # int64 (n * STRETCHES, 3): the histogram of the first n columns
    peak: int  # the greatest magnitude of a gradient
    total: Sums
    params: SplitParams
    tree_sample: np.ndarray
    node_sample: np.ndarray


class Boundary(NamedTuple):
    """A candidate for an exact split."""

    score: float
    column: int
    order: int  # Within a column, the lowest wins a tie.
    below: int  # the ranks on either side
    above: int
    left: Sums
    missing_left: bool


class _Run(NamedTuple):
    """A column's negative entries or its positive ones, in the direction of the walk."""

    column: int
    first: int
    step: int  # 1 or -1
    length: int
    zeros: int  # how many of the node's rows have no entry in the column
    missing: Sums


@kernel
def best_boundary(
    entries: np.ndarray, rank_columns: np.ndarray, bounds: np.ndarray, node: NodeSearch
) -> tuple[Boundary, float]:
    """Return a node's best boundary, whose column is -1 if none pays, and the node's own score.

    `entries` ascend, and `rank_columns` gives each rank's row of `bounds`.
    """
    pairs, stretches, _, total, params, tree_sample, node_sample = node
    parent_score, to_beat = gain.parent_scores(total, params)
    best = Boundary(to_beat, -1, 0, 0, 0, EMPTY, False)
    scratch = np.empty(2 * _TILE, np.int64), np.empty(_TILE, np.int64)
    for skimming in True, False:
        stop = 0
        while stop < len(entries):
            start, index = stop, rank_columns[entries[uint64(stop)] >> RANK_SHIFT]
            column, stop = bounds[index, COLUMN], _first_from(entries, start, bounds[index, STOP])
            bins = stretches[int64(index) * sorting.STRETCHES :][: sorting.STRETCHES]
            if skimming and not len(bins):
                break
            sampled = is_sampled(column, tree_sample) and is_sampled(column, node_sample)
            if stop - start < params.min_rows or not sampled:
                continue
            positive = _first_from(entries, start, bounds[index, POSITIVE])
            end = _first_from(entries, positive, bounds[index, MISSING])
            missing = _sum_of(entries[end:stop], pairs, scratch[0])
            if missing[COUNT]:
                left, direction = minus(total, missing), gain.direction(column, params)
                score = gain.split_score(left, total, params.l2, direction, params)
                found = Boundary(score, column, _LATE - 1, 0, ALL_PRESENT, left, False)
                best = _better(found, best)
            for first, step, length in (start, 1, positive - start), (end - 1, -1, end - positive):
                run = _Run(column, first, step, length, total[COUNT] - stop + start, missing)
                best = _walk(entries, run, bins, skimming, node, best, scratch)
    return best, parent_score


@helper
def _walk(
    entries: np.ndarray,
    run: _Run,
    stretches: np.ndarray,
    skimming: bool,
    node: NodeSearch,
    best: Boundary,
    scratch: tuple,
) -> Boundary:
    """Return the better of `best` and a run's boundaries. `stretches` is its column's, or empty."""
    passed, stretch = EMPTY, 1 if run.step > 0 else sorting.STRETCHES - 1
    while passed[COUNT] < run.length:
        until = run.length
        if len(stretches):
            inside, stretch = plus_bin(EMPTY, stretches, stretch), stretch + run.step
            until = passed[COUNT] + inside[COUNT]
            if skimming or not _may_hold(passed, inside, run.missing, node, best.score):
                passed, total, params = plus(passed, inside), node.total, node.params
                if skimming and inside[COUNT] and gain.may_beat(passed, total, best.score, params):
                    best = _try_boundary(entries, run, until, passed, node, best)
                continue
        best, passed = _scan(entries, run, passed, until, node, best, scratch)
    return best


@helper
def _may_hold(passed: Sums, inside: Sums, missing: Sums, node: NodeSearch, to_beat: float) -> bool:
    """Say whether a stretch with the sums `inside` could hold a split that reaches `to_beat`.

    Its running sums stay in a box, and the score is convex, so it is greatest at a corner.
    """
    if inside[COUNT] == 0 or float(inside[COUNT]) * node.peak > _MAX_REACH:
        return inside[COUNT] > 0
    reach, found = inside[COUNT] * node.peak, False
    for with_missing in range(2 if missing[COUNT] else 1):
        gradient, hessian, _ = plus(passed, missing) if with_missing else passed
        for rise in (inside[GRADIENT] - reach) // 2, (inside[GRADIENT] + reach) // 2:
            for weight in hessian, hessian + inside[HESSIAN]:
                corner = gradient + rise, weight, node.total[COUNT] // 2
                found |= gain.may_beat(corner, node.total, to_beat, node.params)
    return found


@helper
def _scan(
    entries: np.ndarray,
    run: _Run,
    passed: Sums,
    until: int,
    node: NodeSearch,
    best: Boundary,
    scratch: tuple,
) -> tuple[Boundary, Sums]:
    """Try each boundary of a run, from the entries summed in `passed` until so many are."""
    sums, candidates = scratch
    for done in range(passed[COUNT], until, _TILE):
        used = min(_TILE, until - done)
        in_tile = _sum_tile(entries, node.pairs, run.first + run.step * done, run.step, used, sums)
        for with_missing in range(2 if run.missing[COUNT] else 1):
            before = plus(passed, run.missing) if with_missing else passed
            if _screen(sums, used, before, node, best.score, candidates):
                for i in range(used):
                    if candidates[i]:
                        near = plus(before, (sums[i], sums[_TILE + i], i + 1))
                        best = _try_boundary(entries, run, done + i + 1, near, node, best)
        passed = plus(passed, in_tile)
    return best, passed


@helper
def _sum_tile(
    entries: np.ndarray, pairs: np.ndarray, first: int, step: int, used: int, sums: np.ndarray
) -> Sums:
    """Sum `used` entries. `sums` gets two lanes of _TILE: the running gradients and hessians."""
    gradient = hessian = 0
    last, two = uint64(len(entries) - 1), uint64(2)
    for i in range(used):
        index = first + step * i
        prefetch(pairs, uint64(uint32(entries[min(uint64(index + step * _AHEAD), last)])) * two)
        pair = uint64(uint32(entries[uint64(index)])) * two
        gradient, hessian = gradient + pairs[pair], hessian + pairs[pair + uint64(1)]
        sums[uint64(i)], sums[uint64(_TILE + i)] = gradient, hessian
    return gradient, hessian, used


@helper
def _screen(
    sums: np.ndarray, used: int, before: Sums, node: NodeSearch, to_beat: float, out: np.ndarray
) -> int:
    """Mark a tile's boundaries that may beat `to_beat`, in a vectorised loop. Return 0 for none."""
    found = 0
    for i in range(uint64(used)):
        near = plus(before, (sums[i], sums[uint64(_TILE) + i], int64(i) + 1))
        out[i] = mark = int64(gain.may_beat(near, node.total, to_beat, node.params))
        found |= mark
    return found


@helper
def _try_boundary(
    entries: np.ndarray, run: _Run, walked: int, near: Sums, node: NodeSearch, best: Boundary
) -> Boundary:
    """Return the better of `best` and the boundary after `walked` entries, which sum to `near`."""
    total, params = node.total, node.params
    if walked + run.missing[COUNT] == total[COUNT]:
        return best
    index = run.first + run.step * (walked - 1)
    last, following = int64(entries[index] >> RANK_SHIFT), ZERO
    if walked < run.length or not run.zeros:
        following = int64(entries[index + run.step] >> RANK_SHIFT)
    if following == last:
        return best
    upwards = run.step > 0
    left = near if upwards else minus(total, near)
    score = gain.split_score(left, total, params.l2, gain.direction(run.column, params), params)
    missing_left = run.missing[COUNT] > 0 and (near[COUNT] > walked) == upwards
    order = index + _LATE * missing_left
    missing_left = missing_left if run.missing[COUNT] else gain.is_larger(left, total)
    below, above = (last, following) if upwards else (following, last)
    return _better(Boundary(score, run.column, order, below, above, left, missing_left), best)


@helper
def _better(new: Boundary, best: Boundary) -> Boundary:
    wins = (-new.score, new.column, new.order) < (-best.score, best.column, best.order)
    return new if wins else best


@helper
def _sum_of(entries: np.ndarray, pairs: np.ndarray, scratch: np.ndarray) -> Sums:
    sums = EMPTY
    for first in range(0, len(entries), _TILE):
        used = min(_TILE, len(entries) - first)
        sums = plus(sums, _sum_tile(entries, pairs, first, 1, used, scratch))
    return sums


@helper
def _first_from(entries: np.ndarray, start: int, rank: int) -> int:
    """Return the first index from `start` on with at least this rank, by a galloping search."""
    key, reach = uint64(rank) << RANK_SHIFT, 1
    while start + reach <= len(entries) and entries[uint64(start + reach - 1)] < key:
        start, reach = start + reach, 2 * reach
    stop = min(start + reach - 1, len(entries))
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if entries[uint64(middle)] < key else (start, middle)
    return start
