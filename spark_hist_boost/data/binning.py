"""The passes over the rows that end in bins.

Narrow data is sketched while it is read. Wide data has too many features for any one process to
hold their sketches, so they are merged in shares and only finished edges reach the driver.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.blocks import dealt_rows
from spark_hist_boost.data.categories import MAX_DISTINCT, Counts, choose_vocabulary
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.edges import Edges, Limits, Outcome, find_edges
from spark_hist_boost.data.features import is_text
from spark_hist_boost.data.names import name_of
from spark_hist_boost.data.profile import sketch_capacity, sketch_of
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.runs import places_in_runs
from spark_hist_boost.data.sketch import Sketch, merge_sketches, sketch_values
from spark_hist_boost.data.slots import SlotIndex
from spark_hist_boost.data.survey import Schema, Survey
from spark_hist_boost.errors import InputError

_COUNTING_CAPACITY = 4  # enough to finish a feature with few values, such as a one-hot one
_REFINED_CAPACITY = 512  # each further pass resolves at least 8 more bits of a crowded bucket


def find_bins(
    dataset: Dataset,
    survey: Survey,
    schema: Schema,
    max_bins: int,
    min_rows: int,
    min_category_rows: float,
    *,
    exact: bool = False,
) -> Bins:
    """`min_rows` is the least that a leaf may hold. May read `dataset` again."""
    limits = Limits(survey.rows, max_bins, min_rows)
    find = _usable_features if exact else _edges
    edges = find(dataset, survey, limits, np.array(schema.categorical, np.int32))
    return Bins.of(edges, _vocabularies(survey, schema, limits, min_category_rows), exact)


def _usable_features(
    dataset: Dataset, survey: Survey, limits: Limits, categorical: np.ndarray
) -> list[Edges]:
    if survey.features.sketch is None:
        return dataset.in_shares(_Lister(limits, categorical, _COUNTING_CAPACITY))
    return [Edges.without_values(_numeric(survey.features.sketch, categorical), limits)]


def _edges(
    dataset: Dataset, survey: Survey, limits: Limits, categorical: np.ndarray
) -> list[Edges]:
    if survey.features.sketch is None:
        edges, outcomes = _in_shares(dataset, survey, limits, categorical)
    else:
        edges, outcomes = [], [find_edges(_numeric(survey.features.sketch, categorical), limits)]
    while True:
        edges += [outcome.edges for outcome in outcomes]
        unfinished = Sketch(
            *map(np.concatenate, zip(*(o.unfinished for o in outcomes), strict=True))
        )
        if not len(unfinished.rows):
            return edges
        crowded = np.concatenate([outcome.crowded for outcome in outcomes])
        outcomes = [find_edges(_refined(dataset, unfinished, crowded), limits)]


def _numeric(sketch: Sketch, categorical: np.ndarray) -> Sketch:
    return sketch.where(~np.isin(sketch.group, categorical)) if len(categorical) else sketch


def _in_shares(
    dataset: Dataset, survey: Survey, limits: Limits, categorical: np.ndarray
) -> tuple[list[Edges], list[Outcome]]:
    """A counting pass settles the features that are too rare or have few values."""
    edges, slots = [], None
    if 2 * survey.entries < survey.rows * survey.width:
        counted = dataset.in_shares(_Counter(limits, categorical, _COUNTING_CAPACITY))
        edges, slots = [part for part, _ in counted], np.concatenate([rest for _, rest in counted])
        if not len(slots):
            return edges, [find_edges(Sketch.empty(0), limits)]
    index = None if slots is None else SlotIndex(np.sort(slots))
    return edges, dataset.in_shares(
        _Sketcher(limits, categorical, sketch_capacity(limits.max_bins), index)
    )


@dataclass(frozen=True)
class _SharedSketches:
    limits: Limits
    categorical: np.ndarray
    capacity: int
    only: SlotIndex | None = None

    def summarise(self, rows: Rows) -> Sketch:
        numbers = rows.features.numbers
        if self.only is None:
            return _numeric(sketch_of(numbers, self.capacity), self.categorical)
        sketch = sketch_of(numbers.restricted(self.only), self.capacity)
        return sketch._replace(group=self.only.slots[sketch.group])

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, self.capacity)

    def cut(self, sketch: Sketch, shares: int) -> list[Sketch]:
        slots, starts, stops = sketch.runs()
        hands = dealt_rows(slots.astype(np.uint64), shares, salt=0)
        return [sketch.where(places_in_runs(starts[own], (stops - starts)[own])) for own in hands]


class _Counter(_SharedSketches):
    def finish(self, sketch: Sketch) -> tuple[Edges, np.ndarray]:
        """The edges of the features whose every value is known, and the slots left to sketch."""
        slots, starts, stops = sketch.runs()
        vague = np.logical_or.reduceat(sketch.low < sketch.high, starts)
        frequent = np.add.reduceat(sketch.rows, starts) >= self.limits.min_rows
        known = sketch.where(np.repeat(frequent & ~vague, stops - starts))
        return find_edges(known, self.limits).edges, slots[frequent & vague]


class _Lister(_SharedSketches):
    def finish(self, sketch: Sketch) -> Edges:
        return Edges.without_values(sketch, self.limits)


class _Sketcher(_SharedSketches):
    def finish(self, sketch: Sketch) -> Outcome:
        return find_edges(sketch, self.limits)


def _refined(dataset: Dataset, sketch: Sketch, crowded: np.ndarray) -> Sketch:
    """Read the rows again, and replace each crowded bucket with a sketch of its own."""
    finer = dataset.aggregate(_RangeSketcher(sketch.where(crowded)))
    assert finer is not None
    copies = np.ones(len(crowded), np.int64)
    copies[crowded] = np.bincount(finer.group, minlength=crowded.sum())
    refined, replaced = (
        sketch.where(np.repeat(np.arange(len(copies)), copies)),
        crowded.repeat(copies),
    )
    for array, new in zip(refined[1:], finer[1:], strict=True):
        array[replaced] = new
    return refined


@dataclass(frozen=True)
class _RangeSketcher:
    ranges: Sketch

    def summarise(self, rows: Rows) -> Sketch:
        index = SlotIndex(np.unique(self.ranges.group))
        places, bounds, values = rows.features.numbers.restricted(index).sorted_columns()
        wanted, lows, highs = index.find(self.ranges.group), self.ranges.low, self.ranges.high
        starts, stops = bounds[np.searchsorted(places, [wanted, wanted + 1])]
        for at, (first, last) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            starts[at] = first + np.searchsorted(values[first:last], lows[at], "left")
            stops[at] = first + np.searchsorted(values[first:last], highs[at], "right")
        return sketch_values(np.arange(len(starts)), starts, stops, values, _REFINED_CAPACITY)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, _REFINED_CAPACITY)


def _vocabularies(
    survey: Survey, schema: Schema, limits: Limits, min_category_rows: float
) -> dict[int, pa.Array]:
    vocabularies = {}
    for slot, unchecked in survey.features.categories.items():
        counts = _checked(unchecked, name_of(slot, schema.feature_names))
        sizes = counts["counts"].to_numpy()
        commonest = sizes.max(initial=survey.rows - sizes.sum())  # or the missing values
        if survey.rows - commonest >= limits.min_rows:
            vocabularies[slot] = choose_vocabulary(counts, limits.max_bins, min_category_rows)
    return vocabularies


def _checked(counts: Counts, name: str) -> pa.Table:
    if counts is None:
        raise InputError(
            f"Feature '{name}' has over {MAX_DISTINCT:,} categories. Leave it out if it is an id."
        )
    if not is_text(counts["values"]):
        values = counts["values"].to_numpy()
        odd = values[(values != np.rint(values)) | (np.abs(values) >= 2**53)]
        if len(odd):
            raise InputError(
                f"Feature '{name}' is categorical, but has the value {odd.min():g}. Categories are "
                "strings, or whole numbers below 2^53."
            )
    return counts
