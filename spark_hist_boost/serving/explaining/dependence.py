"""Partial dependence: the mean prediction if every row had the same value of one feature.

A `GridFinder` chooses the values from those that the rows have, and a `Dependence` sums the
predictions. Both depend on the set of rows alone, since counts and sums are exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.features import (
    MAX_DISTINCT,
    Counts,
    Features,
    commonest_first,
    count_categories,
    is_text,
    merge_counts,
    to_floats,
)
from spark_hist_boost.data.matrix import with_columns
from spark_hist_boost.data.zones import DAY
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import ExactSum, weighted_sum
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.explaining.blocks import Block
from spark_hist_boost.serving.explaining.inputs import InputFeatures
from spark_hist_boost.serving.links import Link, Outputs, Quantiles, Values
from spark_hist_boost.serving.schema import TIMES
from spark_hist_boost.serving.scorer import Scorer

_POINTS = 20  # quantiles or categories
_FEW_VALUES = 32  # Up to this many numbers are all shown, such as the hours or a month's days.
_MOST_COUNTED = 1 << 15  # distinct numbers; more lose their last bits
_NO_ROWS = "There are no rows to average the predictions over."


class ValueCounts(NamedTuple):
    counts: Counts
    missing: int
    cut_bits: int = 0  # of the numbers that are counted


@dataclass(frozen=True)
class GridFinder:
    """The pass that counts one slot's values."""

    inputs: InputFeatures
    slot: int

    def summarise(self, block: Block) -> ValueCounts:
        values = block.features.categories(self.slot)
        return self._bounded(ValueCounts(count_categories(values), values.null_count))

    def merge(self, first: ValueCounts, second: ValueCounts) -> ValueCounts:
        bits = max(first.cut_bits, second.cut_bits)
        counts = merge_counts(_cut(first.counts, bits), _cut(second.counts, bits))
        return self._bounded(ValueCounts(counts, first.missing + second.missing, bits))

    def grid(self, found: ValueCounts | None) -> pa.Array:
        """Return the commonest categories or some quantiles, and then null if any is missing."""
        if found is None:
            raise InputError(_NO_ROWS)
        if found.counts is None:
            name = self.inputs.slot_name(self.slot)
            raise InputError(f"Feature '{name}' has over {MAX_DISTINCT:,} categories. Pass values.")
        if self.inputs.is_categorical(self.slot):
            values = commonest_first(found.counts)["values"][:_POINTS].combine_chunks()
            values = values.sort() if self.slot in self.inputs.reader.schema.ordinal else values
        else:
            numbers, counts = (column.to_numpy() for column in found.counts.sort_by("values"))
            if len(numbers) > _FEW_VALUES:
                numbers = numbers[_quantiles(counts)]
                if self.inputs.reader.schema.kind_of(self.slot) in TIMES:
                    numbers = _in_step(numbers)
            values = pa.array(numbers)
        return pa.concat_arrays([values, pa.nulls(min(found.missing, 1), values.type)])

    def _bounded(self, found: ValueCounts) -> ValueCounts:
        """Cut off as few bits as must go. That number is the same however the rows were divided."""
        counts, bits = found.counts, found.cut_bits
        if self.inputs.is_categorical(self.slot) or counts is None or len(counts) <= _MOST_COUNTED:
            return found
        words = np.sort(counts["values"].to_numpy().view(np.int64))
        while np.count_nonzero(np.diff(words >> bits)) >= _MOST_COUNTED:
            bits += 1
        return ValueCounts(merge_counts(_cut(counts, bits), counts[:0]), found.missing, bits)


class Totals(NamedTuple):
    weight: Fraction
    sums: np.ndarray  # Fractions (values, outputs)


@dataclass(frozen=True)
class Dependence:
    """The pass that sums the predictions, with one slot set to each of some values."""

    scorer: Scorer
    slot: int
    grid: pa.Array  # strings or floats

    def summarise(self, block: Block) -> Totals:
        weights, offsets, link = block.weights, block.offsets, self.scorer.link
        sums = [
            [weighted_sum(column, weights).total() for column in _averaged(link, outputs).values()]
            for features in self._variants(block.features)
            for outputs in [link.outputs(self.scorer.raw_scores(features), offsets)]
        ]
        return Totals(ExactSum().add(np.array(weights)).total(), np.array(sums, object))

    def merge(self, first: Totals, second: Totals) -> Totals:
        return Totals(first.weight + second.weight, first.sums + second.sums)

    def table(self, totals: Totals | None) -> pd.DataFrame:
        """Return the frame that `partialDependence` documents."""
        if totals is None:
            raise InputError(_NO_ROWS)
        inputs, link = InputFeatures(self.scorer.local_reader.reader), self.scorer.link
        no_scores = self.scorer.raw_scores(self.scorer.local_reader.no_rows())
        means = np.vectorize(_as_float)(totals.sums / totals.weight)
        table = pd.DataFrame(means, columns=list(_averaged(link, link.outputs(no_scores))))
        table.insert(0, "value", inputs.shown(self.slot, self.grid))
        is_flag = table["value"].dtype == object
        table.attrs = {
            "feature": inputs.slot_name(self.slot),
            "categorical": is_flag or inputs.is_categorical(self.slot),
        }
        return table

    def _variants(self, features: Features) -> Iterator[Features]:
        for index in range(len(self.grid)):
            column = self.grid.take(np.full(len(features), index))
            if is_text(column):
                yield replace(features, text=features.text | {self.slot: column})
            else:
                slots, values = np.array([self.slot]), to_floats(column)[:, None]
                yield replace(features, numbers=with_columns(features.numbers, slots, values))


def output_names(link: Link) -> list[str]:
    """Return what the classes, labels, targets or quantiles are called; [] for a lone value."""
    if isinstance(link, Classes | Labels):
        is_whole = [isinstance(label, float) and label.is_integer() for label in link.labels]
        return [str(int(x) if whole else x) for x, whole in zip(link.labels, is_whole, strict=True)]
    if isinstance(link, Values):
        return link.names or list(map(str, range(link.count)))
    return list(map(str, link.probabilities)) if isinstance(link, Quantiles) else []


def _averaged(link: Link, outputs: Outputs) -> dict[str, np.ndarray]:
    """Return the outputs whose means are shown, by the names of their columns."""
    names = output_names(link)
    if isinstance(link, Classes) and len(names) == 2:
        return {"probability": outputs["probability"][:, 1]}
    output = "probability" if "probability" in outputs else "prediction"
    if outputs[output].ndim == 2:
        return {f"{output}_{n}": x for n, x in zip(names, outputs[output].T, strict=True)}
    quantiles = {f"quantile_{name}": outputs["quantiles"][:, i] for i, name in enumerate(names)}
    return {output: outputs[output]} | quantiles


def _as_float(mean: Fraction) -> float:
    """An exact sum stands for an infinity by a number beyond the floats."""
    return float(mean) if abs(mean) < 1e308 else np.inf


def _cut(counts: Counts, bits: int) -> Counts:
    if counts is None or not bits:
        return counts
    words = counts["values"].to_numpy().view(np.int64) >> bits << bits
    return counts.set_column(0, "values", pa.array(words.view(float) + 0.0))


def _quantiles(counts: np.ndarray) -> np.ndarray:
    """Return which of the ascending values lie at evenly spaced shares of the rows.

    A value that most rows have, such as 0, counts for no more than a few shares.
    """
    for _ in range(_POINTS):
        counts = np.minimum(counts, max(counts.sum() // 10, 1))
    shares = (np.arange(_POINTS) + 0.5) / _POINTS
    return np.unique(counts.cumsum().searchsorted(shares * counts.sum()))


def _in_step(times: np.ndarray) -> np.ndarray:
    """Move times that lie days or weeks apart to the hour and the weekday of the middle one.

    The curve then shows the trend, and not which hours its points happened to fall on.
    """
    middle, gap = times[len(times) // 2], np.median(np.diff(times))
    period = next((period for period in (7 * DAY, DAY) if gap >= period), 0)
    return np.unique(middle + np.rint((times - middle) / period) * period) if period else times
