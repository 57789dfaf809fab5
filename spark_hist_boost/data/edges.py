"""Bin edges for numeric features: bins of about equal counts, and one for each frequent value."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch, merge_sketches, sketch_values

_REFINED_CAPACITY = 512  # each further pass resolves at least 8 more bits of a crowded bucket


def sketch_capacity(max_bins: int) -> int:
    """Buckets for each feature: enough that a second pass is rare."""
    return max(min(16 * max_bins, 16384), 4 * max_bins, 1024)


class _Buckets(NamedTuple):
    """One feature's values, zero included and NaN left out."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray


class _Range(NamedTuple):
    slot: int
    low: float
    high: float


def find_edges(
    dataset: Dataset, sketch: Sketch, total_rows: int, max_bins: int, min_rows: int
) -> dict[int, np.ndarray]:
    """Edges for each slot that could give both sides of a split `min_rows` rows.

    Bin i holds the values in (edges[i - 1], edges[i]]; the last edge is infinite.
    """
    pending = _splittable(sketch, total_rows, min_rows)
    edges = {}
    while True:
        crowded: list[_Range] = []
        for slot, buckets in pending.items():
            size = _bin_size(buckets.rows, max_bins)
            edges[slot] = _midpoints(buckets, _cuts(buckets.rows, size))
            too_full = (buckets.rows > 2 * size) & (buckets.low < buckets.high)
            crowded += map(partial(_Range, slot), buckets.low[too_full], buckets.high[too_full])
        if not crowded:
            return edges
        pending = _refined(dataset, pending, crowded)


def _splittable(sketch: Sketch, total_rows: int, min_rows: int) -> dict[int, _Buckets]:
    slots, starts, stops = sketch.runs()
    stored = np.add.reduceat(sketch.rows, starts)
    found = {}
    for run in np.flatnonzero(stored >= min_rows):
        low, high, rows = (array[starts[run] : stops[run]] for array in sketch[1:])
        if zeros := total_rows - stored[run]:
            place = np.searchsorted(low, 0.0)
            low, high = np.insert(low, place, 0.0), np.insert(high, place, 0.0)
            rows = np.insert(rows, place, zeros)
        inseparable = rows[~(low < high)].max(initial=0)
        present = ~np.isnan(low)
        if total_rows - inseparable >= min_rows:
            found[int(slots[run])] = _Buckets(low[present], high[present], rows[present])
    return found


def _cuts(rows: np.ndarray, size: int) -> np.ndarray:
    """Which gaps between buckets to cut at. A bucket of `size` rows or more stands alone."""
    capped = np.minimum(rows, size)
    bins = (2 * np.cumsum(capped) - capped) // (2 * size)  # where each bucket's middle falls
    alone = rows >= size
    return (bins[1:] != bins[:-1]) | alone[1:] | alone[:-1]


def _bin_size(rows: np.ndarray, max_bins: int) -> int:
    if len(rows) <= max_bins:
        return 1
    sizes = range(1, int(rows.sum()) + 1)
    return sizes[bisect_left(sizes, True, key=lambda size: _cuts(rows, size).sum() < max_bins)]


def _midpoints(buckets: _Buckets, cuts: np.ndarray) -> np.ndarray:
    below, above = buckets.high[:-1][cuts], buckets.low[1:][cuts]
    with np.errstate(invalid="ignore"):
        middle = below / 2 + above / 2
    # Next to an infinity, or between adjacent floats, the middle does not separate them.
    return np.append(np.where((below <= middle) & (middle < above), middle, below), np.inf)


def _refined(
    dataset: Dataset, features: dict[int, _Buckets], crowded: list[_Range]
) -> dict[int, _Buckets]:
    """Read the rows again, and replace each crowded bucket with a sketch of its own."""
    finer = dataset.aggregate(_RangeSketcher(crowded))
    assert finer is not None
    refined: dict[int, _Buckets] = {}
    for index, (slot, low, _) in enumerate(crowded):
        buckets = refined.get(slot, features[slot])
        place = np.searchsorted(buckets.low, low)
        parts = slice(*np.searchsorted(finer.group, [index, index + 1]))
        refined[slot] = _Buckets(
            *(
                np.concatenate([old[:place], new[parts], old[place + 1 :]])
                for old, new in zip(buckets, finer[1:], strict=True)
            )
        )
    return refined


@dataclass(frozen=True)
class _RangeSketcher:
    ranges: list[_Range]

    def summarise(self, rows: Rows) -> Sketch:
        slots, bounds, values = rows.features.numbers.sorted_columns()
        starts, stops = np.zeros((2, len(self.ranges)), np.int64)
        for index, (slot, low, high) in enumerate(self.ranges):
            first, last = bounds[np.searchsorted(slots, [slot, slot + 1])]
            starts[index] = first + np.searchsorted(values[first:last], low, "left")
            stops[index] = first + np.searchsorted(values[first:last], high, "right")
        return sketch_values(np.arange(len(starts)), starts, stops, values, _REFINED_CAPACITY)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, _REFINED_CAPACITY)
