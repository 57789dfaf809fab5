"""A quantile sketch that merges exactly, and exact weighted quantiles that are found with it.

Values that agree in their leading bits share a bucket, which knows its count and its least and
greatest value. Each group (a feature, say) keeps as many leading bits as fit in `capacity` buckets.
More values can only lower that number, so the order of merging makes no difference.

Zeros are left out, since sparse rows do not store them, unless the values have weights. NaN has a
bucket of its own, the last.

For an exact quantile, the bucket that holds it is sketched again until it has only one value.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import bit_length, float_bits, helper, kernel, use_widest_vectors
from spark_hist_boost.data.arrays import offsets_of, run_bounds

_APART = 64  # the distance between values that never share a bucket
_BATCH_VALUES = 1 << 15
_WITHOUT_SIGN = 2**63 - 1

Part = tuple[np.ndarray, np.ndarray]  # values in any order, and their int64 weights


class Sketch(NamedTuple):
    """Arrays with an entry for each bucket, sorted by group and then by value."""

    group: np.ndarray  # int32
    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray  # int64: the count of values, or the sum of their integer weights

    @classmethod
    def empty(cls, buckets: int) -> "Sketch":
        return cls(*(np.empty(buckets, dtype) for dtype in (np.int32, float, float, np.int64)))

    @classmethod
    def concatenated(cls, sketches: Iterable["Sketch"]) -> "Sketch":
        return cls(*map(np.concatenate, zip(*sketches, strict=True)))

    def where(self, buckets: np.ndarray) -> "Sketch":
        """Return the buckets that a mask or an array of indices selects."""
        places = np.flatnonzero(buckets) if buckets.dtype == np.bool_ else buckets
        return Sketch(*(array.take(places) for array in self))

    def runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the groups that have buckets, and where each one's buckets start and stop."""
        bounds = run_bounds(self.group)
        return self.group[bounds[:-1]], bounds[:-1], bounds[1:]


def sketch_values(
    groups: np.ndarray, starts: np.ndarray, stops: np.ndarray, values: np.ndarray, capacity: int
) -> Sketch:
    """Sketch `values[starts[i] : stops[i]]`, which are sorted, as `groups[i]`."""
    out = Sketch.empty(np.minimum(stops - starts, capacity).sum())
    used = _bucket_values(groups.astype(np.int32), starts, stops, values, capacity, out)
    return _shortened(out, used)


def sketch_weighted(parts: Iterable[Part], capacity: int) -> Sketch:
    """Sketch each part as a group."""
    sketches, first = [Sketch.empty(0)], 0
    for batch in _sorted_batches(parts):
        values, weights = map(np.concatenate, zip(*batch, strict=True))
        values += 0.0  # This turns -0.0 into 0.0.
        bounds = offsets_of(np.array([len(part) for part, _ in batch]))
        groups, first = first + np.arange(len(batch)), first + len(batch)
        runs = groups, bounds[:-1], bounds[1:]
        sketches.append(_coarsened(*runs, values, values, weights, capacity))
    return Sketch.concatenated(sketches)


def _sorted_batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Sort each part, and gather small ones, so that one call of the kernel serves many."""
    batch, size = [], 0
    for values, weights in parts:
        if np.count_nonzero(weights != weights[:1]):
            order = values.argsort()
            batch.append((values[order], weights[order]))
        else:
            batch.append((np.sort(values), weights))
        if (size := size + len(values)) >= _BATCH_VALUES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def sketch_within(parts: Iterable[Part], ranges: np.ndarray, capacity: int) -> Sketch:
    """Return `sketch_weighted` of each part's values that lie within its closed range."""

    def within(part: Part, ends: list[float]) -> Part:
        if ends == [-math.inf, math.inf]:
            return part
        inside = ((part[0] >= ends[0]) & (part[0] <= ends[1])).nonzero()[0]
        return part[0][inside], part[1][inside]

    return sketch_weighted(map(within, parts, ranges.tolist()), capacity)


def merge_sketches(first: Sketch, second: Sketch, capacity: int) -> Sketch:
    """Return the sketch of both sketches' values."""
    both = Sketch.empty(len(first.group) + len(second.group))
    _interleave(first, second, both)
    return _coarsened(*both.runs(), both.low, both.high, both.rows, capacity)


def find_quantiles(
    sketch_of: Callable[[np.ndarray, np.ndarray], Sketch], levels: Sequence[float]
) -> np.ndarray:
    """Return each group's exact weighted quantile at its level, or 0 if it has no values.

    `sketch_of(groups, ranges)` must return the merged `sketch_within` of all workers. Where the
    level falls just between two values, their middle is taken.
    """
    exact = {level: Fraction(repr(level)) for level in set(levels)}
    searches = [_Search(exact[level]) for level in levels]
    while unsettled := [group for group, search in enumerate(searches) if search.found is None]:
        ranges = np.array([searches[group].range for group in unsettled])
        sketch = sketch_of(np.array(unsettled), ranges)
        bounds = sketch.group.searchsorted(np.arange(len(unsettled) + 1)).tolist()
        for group, start, stop in zip(unsettled, bounds, bounds[1:], strict=False):
            searches[group].narrow(sketch, start, stop)
    return np.array([search.found for search in searches])


@dataclass
class _Search:
    """The range that is known to hold one group's quantile."""

    level: Fraction
    range: tuple[float, float] = -np.inf, np.inf
    # The weight in the range that is to lie below the quantile, times the level's denominator.
    wanted: int | None = None
    above: float | None = None  # the least value beyond the range
    found: float | None = None

    def narrow(self, sketch: Sketch, start: int, stop: int) -> None:
        """Go on within the bucket that holds the quantile, among this run of buckets."""
        if start == stop:
            self.found = 0.0
            return
        reached, unit = sketch.rows[start:stop].cumsum(), self.level.denominator
        wanted = self.level.numerator * reached.item(-1) if self.wanted is None else self.wanted
        place = int(reached.searchsorted(-(-wanted // unit)))
        bucket, through = start + place, reached.item(place)
        if bucket + 1 < stop:
            self.above = sketch.low.item(bucket + 1)
        low, high = self.range = sketch.low.item(bucket), sketch.high.item(bucket)
        self.wanted = wanted - (through - sketch.rows.item(bucket)) * unit
        if not low < high:
            between = wanted == through * unit and self.above is not None
            self.found = low / 2 + (self.above or 0.0) / 2 if between else low


def _coarsened(
    groups: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    count: np.ndarray,
    capacity: int,
) -> Sketch:
    out = Sketch.empty(np.minimum(stops - starts, capacity).sum())
    used = _coarsen(groups.astype(np.int32), starts, stops, low, high, count, capacity, *out)
    return _shortened(out, used)


def _shortened(sketch: Sketch, buckets: int) -> Sketch:
    """Give back the unused end of a new sketch, without copying the rest."""
    for array in sketch:
        array.resize(buckets, refcheck=False)
    return sketch


@helper
def _distance(first: float, second: float) -> int:
    """Return how many low bits must be dropped before two values agree."""
    if first != first or second != second:
        return 0 if first != first and second != second else _APART
    return bit_length(float_bits(first) ^ float_bits(second))


@helper
def _bits_to_drop(low: np.ndarray, dropped: int, capacity: int, gaps: np.ndarray) -> int:
    """Return the fewest bits, from `dropped` up, that leave at most `capacity` buckets."""
    for distance in range(_APART + 1):
        gaps[distance] = 0
    previous, buckets = 0.0, 0
    for value in low:
        gaps[_distance(previous, value) if buckets else _APART] += 1
        previous = value
        buckets += 1
    for distance in range(_APART):
        if distance <= dropped or buckets > capacity:
            buckets -= gaps[distance]
            dropped = max(dropped, distance)
    return dropped


@kernel
def _coarsen(
    groups: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    count: np.ndarray,
    capacity: int,
    out_group: np.ndarray,
    out_low: np.ndarray,
    out_high: np.ndarray,
    out_count: np.ndarray,
) -> int:
    """Join neighbouring buckets, and return how many are left."""
    gaps = np.empty(_APART + 1, np.int64)  # how many neighbours lie at each distance
    used = 0
    for run in range(len(groups)):
        items = range(uint64(starts[run]), uint64(stops[run]))
        dropped = 0
        for i in items:
            dropped = max(dropped, _distance(low[i], high[i]))  # as an earlier merge dropped
        if stops[run] - starts[run] > capacity:
            dropped = _bits_to_drop(low[starts[run] : stops[run]], dropped, capacity, gaps)
        first = used
        for i in items:
            if used == first or _distance(out_low[used - 1], low[i]) > dropped:
                out_group[used], out_count[used] = groups[run], 0
                out_low[used], out_high[used] = low[i], high[i]
                used += 1
            out_high[used - 1] = max(out_high[used - 1], high[i])
            out_count[used - 1] += count[i]
    return used


@helper
def _leading_bits(value: float, dropped: int) -> int:
    """Return a word that values of one sign share if they share a bucket. It is -1 for NaN."""
    return (float_bits(value) & _WITHOUT_SIGN) >> dropped if value == value else -1


@helper
def _count_buckets(values: np.ndarray, dropped: int) -> int:
    count, one = int(len(values) > 0), uint64(1)
    for i in range(one, uint64(len(values))):  # This loop is vectorised.
        count += _leading_bits(values[i], dropped) != _leading_bits(values[i - one], dropped)
    return count


@kernel
def _bucket_values(
    groups: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    values: np.ndarray,
    capacity: int,
    out: Sketch,
) -> int:
    """Write the buckets of runs of sorted values, without their zeros, and return their number."""
    use_widest_vectors()
    used = 0
    for run in range(len(groups)):
        own, negative, zeros = values[starts[run] : stops[run]], 0, 0
        for i in range(uint64(len(own))):
            negative, zeros = negative + (own[i] < 0.0), zeros + (own[i] == 0.0)
        sides = own[:negative], own[negative + zeros :]
        dropped, enough = 0, _APART - 1 if len(own) - zeros > capacity else 0
        while dropped < enough:
            middle = (dropped + enough) >> 1
            fits = _count_buckets(sides[0], middle) + _count_buckets(sides[1], middle) <= capacity
            dropped, enough = (dropped, middle) if fits else (middle + 1, enough)
        for side in sides:
            first = 0
            while first < len(side):
                stop, bits = first + 1, _leading_bits(side[uint64(first)], dropped)
                while stop < len(side) and _leading_bits(side[uint64(stop)], dropped) == bits:
                    stop += 1
                out.group[used], out.rows[used] = groups[run], stop - first
                out.low[used], out.high[used] = side[uint64(first)], side[uint64(stop - 1)]
                used, first = used + 1, stop
    return used


@kernel
def _interleave(first: Sketch, second: Sketch, both: Sketch) -> None:
    """Merge two sorted lists of buckets into `both`, without joining any."""
    i = j = 0
    for place in range(len(both.group)):
        if i == len(first.group) or j == len(second.group):
            take_first = j == len(second.group)
        elif first.group[i] != second.group[j]:
            take_first = first.group[i] < second.group[j]
        else:
            take_first = first.low[i] <= second.low[j] or second.low[j] != second.low[j]
        both.group[place] = first.group[i] if take_first else second.group[j]
        both.low[place] = first.low[i] if take_first else second.low[j]
        both.high[place] = first.high[i] if take_first else second.high[j]
        both.rows[place] = first.rows[i] if take_first else second.rows[j]
        i += take_first
        j += not take_first
