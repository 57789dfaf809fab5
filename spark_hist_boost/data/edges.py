"""Bin edges for numeric features: bins of about equal counts, and one for each frequent value.

A value that equals an edge belongs to the bin below it. Edges lie between the buckets of a sketch.
A bucket is *crowded* if it has several values and over two bins' worth of rows. Its feature then
gets no edges until that bucket has been sketched more finely.

A rare feature would get a bin for nearly every entry, which would make histograms as large as the
data. So its values are grouped into bins of about half the rows that a leaf needs, or more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.data.arrays import offsets_of, places_in_runs
from spark_hist_boost.data.sketch import Sketch

RARE = 8  # a feature is rare if under one row in this many has an entry
_DROPPED, _CROWDED = -1, -2  # these stand in for a feature's count of edges


class Limits(NamedTuple):
    """The counts that decide how many bins a feature gets."""

    total_rows: int
    max_bins: int
    min_rows: int  # the fewest rows that a leaf may hold


class Edges(NamedTuple):
    """The edges of some features, by ascending slot."""

    slots: np.ndarray  # int32
    densities: np.ndarray  # float32: the share of the rows that are not 0
    counts: np.ndarray  # uint16: how many of `values` each has
    values: np.ndarray

    @classmethod
    def without_values(cls, sketch: Sketch, limits: Limits) -> "Edges":
        """Return, with no edges, all features that have enough entries to fill a leaf."""
        slots, starts, _ = sketch.runs()
        stored = np.add.reduceat(sketch.rows, starts)
        kept = stored >= limits.min_rows
        densities = (stored[kept] / limits.total_rows).astype(np.float32)
        return cls(slots[kept], densities, np.zeros(kept.sum(), np.uint16), np.empty(0))

    @classmethod
    def joined(cls, parts: Sequence["Edges"]) -> "Edges":
        slots, densities, counts, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(slots, kind="stable")
        places = places_in_runs(offsets_of(counts)[order], counts[order])
        return cls(slots[order], densities[order], counts[order], values[places])


class EdgeSearch(NamedTuple):
    """The edges that a sketch gave, and the buckets of the features that need a finer one."""

    edges: Edges
    unfinished: Sketch  # of the features that have a crowded bucket
    crowded: np.ndarray  # bool, for each of those buckets: whether it is too coarse


def find_edges(sketch: Sketch, limits: Limits) -> EdgeSearch:
    """Find the edges of all features that could give both sides of a split `min_rows` rows."""
    slots, starts, stops = sketch.runs()
    counts, stored = np.empty((2, len(slots)), np.int64)
    values, crowded = np.empty(len(sketch.rows)), np.zeros(len(sketch.rows), np.bool_)
    longest = int((stops - starts).max(initial=0))
    spare = *np.empty((2, longest + 1)), np.empty(longest + 1, np.int64)
    used = _find(starts, stops, *sketch[1:], limits, spare, counts, stored, values, crowded)
    kept, unfinished = counts >= 0, np.repeat(counts == _CROWDED, stops - starts)
    densities = (stored[kept] / limits.total_rows).astype(np.float32)
    edges = Edges(slots[kept], densities, counts[kept].astype(np.uint16), values[:used].copy())
    return EdgeSearch(edges, sketch.where(unfinished), crowded[unfinished])


def midpoint(below: float, above: float) -> float:
    """Return a threshold between two values: their middle if that parts them, or else the lower."""
    middle = below / 2 + above / 2
    return middle if below <= middle < above else below


_midpoint = helper(midpoint)


@helper
def _cuts(rows: np.ndarray, size: int, gap: int, before: int) -> bool:
    """Return whether to cut after bucket `gap`. A bucket of `size` rows or more stands alone.

    `before` is the number of rows in earlier buckets, with each bucket capped at `size`.
    """
    if rows[gap] >= size or rows[gap + 1] >= size:
        return True
    middle, next_middle = 2 * before + rows[gap], 2 * (before + rows[gap]) + rows[gap + 1]
    return middle // (2 * size) != next_middle // (2 * size)


@helper
def _bin_size(rows: np.ndarray, present: int, max_bins: int) -> int:
    """Return the least number of rows in a bin that gives at most `max_bins` bins."""
    low, high = 1, present if len(rows) > max_bins else 1
    while low < high:
        size, cuts, before = (low + high) // 2, 0, 0
        for gap in range(len(rows) - 1):
            cuts += _cuts(rows, size, gap, before)
            before += min(rows[gap], size)
        low, high = (low, size) if cuts < max_bins else (size + 1, high)
    return low


@helper
def _with_zero(
    low: np.ndarray, high: np.ndarray, rows: np.ndarray, zeros: int, out: tuple
) -> tuple[int, int]:
    """Copy a feature's buckets, adding zero's and dropping NaN's. Return their count and NaN's."""
    used = missing = 0
    for i in range(len(rows) + 1):
        if zeros and (i == len(rows) or not low[i] < 0.0):
            out[0][used], out[1][used], out[2][used] = 0.0, 0.0, zeros
            used, zeros = used + 1, 0
        if i < len(rows) and low[i] != low[i]:
            missing = rows[i]
        elif i < len(rows):
            out[0][used], out[1][used], out[2][used] = low[i], high[i], rows[i]
            used += 1
    return used, missing


@kernel
def _find(
    starts: np.ndarray,
    stops: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    rows: np.ndarray,
    limits: Limits,
    spare: tuple,
    counts: np.ndarray,
    stored: np.ndarray,
    values: np.ndarray,
    crowded: np.ndarray,
) -> int:
    """Write all features' edges into `values`, and return how many there are.

    Feature i has the buckets from `starts[i]` to `stops[i]`. `counts[i]` gets its number of edges,
    and `stored[i]` its rows that are not 0. `crowded` is by bucket, and `spare` is scratch space.
    """
    used, (run_low, run_high, run_rows) = 0, spare
    for run in range(len(starts)):
        start, stop = starts[run], stops[run]
        stored[run], counts[run] = 0, _DROPPED
        for i in range(start, stop):
            stored[run] += rows[i]
        if stored[run] < limits.min_rows:
            continue
        zeros = limits.total_rows - stored[run]
        buckets, missing = _with_zero(
            low[start:stop], high[start:stop], rows[start:stop], zeros, spare
        )
        present = limits.total_rows - missing
        size = _bin_size(run_rows[:buckets], present, limits.max_bins)
        if stored[run] * RARE < limits.total_rows:
            size = max(size, limits.min_rows // 2)
        for i in range(start, stop):
            if rows[i] > 2 * size and low[i] < high[i]:
                crowded[i], counts[run] = True, _CROWDED
        if counts[run] == _CROWDED:
            continue
        first, before, left = used, 0, 0
        for gap in range(buckets - 1):
            left += run_rows[gap]
            usable = min(left, present - left) + missing >= limits.min_rows  # for both sides
            if usable and _cuts(run_rows, size, gap, before):
                values[used] = _midpoint(run_high[gap], run_low[gap + 1])
                used += 1
            before += min(run_rows[gap], size)
        if used > first or min(missing, present) >= limits.min_rows:
            counts[run] = used - first
    return used
