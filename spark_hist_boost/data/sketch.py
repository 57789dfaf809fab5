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
from numba import int64, uint64

from spark_hist_boost.compiled import (
    bit_length,
    choose,
    float_bits,
    helper,
    kernel,
    use_widest_vectors,
)
from spark_hist_boost.data.arrays import run_bounds

_APART = 64  # the distance between values that never share a bucket
_BATCH_VALUES = 1 << 15
_WITHOUT_SIGN = 2**63 - 1

Range = tuple[int, int]  # where some buckets start and stop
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
        groups = np.arange(first, first + len(batch), dtype=np.int32)
        singles = Sketch(groups.repeat([len(part) for part, _ in batch]), values, values, weights)
        sketches.append(merge_sketches(singles, sketches[0], capacity))
        first += len(batch)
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
    buckets = len(first.group) + len(second.group)
    out, both = Sketch.empty(buckets), Sketch.empty(buckets)  # Untouched room costs nothing.
    return _shortened(out, _merge(first, second, capacity, both, out))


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
def _merge(first: Sketch, second: Sketch, capacity: int, both: Sketch, out: Sketch) -> int:
    """Merge group by group, through the start of `both`, and return the number of buckets."""
    gaps = np.empty(_APART + 1, np.int64)  # how many neighbours lie at each distance
    i = j = used = 0
    while i < len(first.group) or j < len(second.group):
        group = min(_group_at(first, i), _group_at(second, j))
        own, other = (i, _group_stop(first, i, group)), (j, _group_stop(second, j, group))
        count = _interleave(first, own, second, other, both)
        dropped = 0
        for bucket in range(uint64(count)):  # Earlier merges have dropped this many bits.
            dropped = max(dropped, _distance(both.low[bucket], both.high[bucket]))
        if count > capacity:
            dropped = _bits_to_drop(both.low[:count], dropped, capacity, gaps)
        i, j, used = own[1], other[1], _join(both, count, dropped, group, out, used)
    return used


@helper
def _group_at(sketch: Sketch, bucket: int) -> int:
    return int64(sketch.group[bucket]) if bucket < len(sketch.group) else _WITHOUT_SIGN


@helper
def _group_stop(sketch: Sketch, bucket: int, group: int) -> int:
    while _group_at(sketch, bucket) == group:
        bucket += 1
    return bucket


@helper
def _interleave(first: Sketch, own: Range, second: Sketch, other: Range, both: Sketch) -> int:
    """Sort two runs of buckets into `both`, without joining any, and return their number."""
    i, j, used, one = uint64(own[0]), uint64(other[0]), uint64(0), uint64(1)
    while i < uint64(own[1]) and j < uint64(other[1]):  # A branch would often be mispredicted.
        is_first = (first.low[i] <= second.low[j]) | (second.low[j] != second.low[j])
        both.low[used] = choose(is_first, first.low[i], second.low[j])
        both.high[used] = choose(is_first, first.high[i], second.high[j])
        both.rows[used] = choose(is_first, first.rows[i], second.rows[j])
        i, j, used = i + uint64(is_first), j + one - uint64(is_first), used + one
    for rest, start, stop in (first, i, uint64(own[1])), (second, j, uint64(other[1])):
        for bucket in range(start, stop):
            both.low[used], both.high[used] = rest.low[bucket], rest.high[bucket]
            both.rows[used], used = rest.rows[bucket], used + one
    return int64(used)


@helper
def _join(both: Sketch, count: int, dropped: int, group: int, out: Sketch, used: int) -> int:
    """Append buckets to the `used` ones of `out`, joining those that agree. Return the new end."""
    low, high, rows, last = both.low[0], both.high[0], 0, uint64(used)
    previous = low
    for bucket in range(uint64(count)):
        is_new = _distance(previous, both.low[bucket]) > dropped
        previous, last = both.low[bucket], last + uint64(is_new)
        low = choose(is_new, previous, low)
        high = choose(is_new | (both.high[bucket] > high), both.high[bucket], high)
        rows = choose(is_new, 0, rows) + both.rows[bucket]
        out.group[last], out.low[last], out.high[last], out.rows[last] = group, low, high, rows
    return int64(last) + 1


@helper
def _leading_bits(value: float, dropped: int) -> int:
    """Return a word that values of one sign share if they share a bucket. It is -1 for NaN."""
    return (float_bits(np.float64(value)) & _WITHOUT_SIGN) >> dropped if value == value else -1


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
        group, own, negative, zeros = groups[run], values[starts[run] : stops[run]], 0, 0
        for i in range(uint64(len(own))):
            negative, zeros = negative + (own[i] < 0.0), zeros + (own[i] == 0.0)
        sides = own[:negative], own[negative + zeros :]
        dropped, enough = 0, _APART - 1 if len(own) - zeros > capacity else 0
        while dropped < enough:
            middle = (dropped + enough) >> 1
            fits = _count_buckets(sides[0], middle) + _count_buckets(sides[1], middle) <= capacity
            dropped, enough = (dropped, middle) if fits else (middle + 1, enough)
        for side in sides:
            low, rows, previous = 0.0, 0, -2  # No value has those leading bits.
            for i in range(uint64(len(side))):  # Nothing branches on the values.
                value, bits = np.float64(side[i]), _leading_bits(side[i], dropped)
                is_new, previous = bits != previous, bits
                low, rows = choose(is_new, value, low), choose(is_new, 0, rows) + 1
                used += is_new
                last = uint64(used - 1)
                out.group[last], out.rows[last] = group, rows
                out.low[last], out.high[last] = low, value
    return used
