"""The first pass over the rows, which finds all that must be known of them before training.

It counts the rows, summarises the labels and the features, and turns bad rows into one error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spark_hist_boost.data.dataset import Summariser
from spark_hist_boost.data.extents import Extents, span_bounds
from spark_hist_boost.data.features import Counts, SlotNames, count_categories, merge_counts
from spark_hist_boost.data.hashing import row_checksum_of
from spark_hist_boost.data.labels import LabelSummary
from spark_hist_boost.data.matrix import Matrix
from spark_hist_boost.data.rows import (
    CENSOR,
    GROUP,
    LABEL,
    OFFSET,
    RAGGED,
    VALIDATION,
    WEIGHT,
    InvalidRows,
    Rows,
)
from spark_hist_boost.data.sketch import Sketch, merge_sketches, sketch_values
from spark_hist_boost.errors import InputError

_NARROW = 256  # the sketches of this many features take up to 30 MB at the default maxBins


@dataclass(frozen=True)
class Schema:
    """What the DataFrame's schema and the params say of the input."""

    features_column: str = "features"
    label_column: str = "label"
    weight_column: str = "weight"
    offset_column: str = "offset"
    group_column: str = "group"
    validation_column: str = "validation"
    feature_names: SlotNames = field(default_factory=SlotNames)  # empty where no slot has a name
    categorical: Sequence[int] = ()  # ascending slots, those of text included
    censor_column: str = "censor"
    targets: int = 0  # the length of the label column's vectors, or 0 if it has none


@dataclass(frozen=True)
class DatasetStats:
    """The totals of the training rows. Validation rows count only where a field says so."""

    width: int
    rows: int
    entries: int  # how many feature values are stored
    row_checksum: np.ndarray  # includes the validation rows
    labels: Any  # an instance of the `LabelSummary`
    features: Any  # the summary that the collector's `features` made
    validation_labels: Any  # as `labels`; None without a validation column
    has_offsets: bool
    nonzeros: int
    has_missing: bool  # in a numeric feature
    has_sparse_vectors: bool
    extents: Extents

    def values_to_visit(self, categorical: int) -> int:
        """Estimate the values that a histogram visits. Unlike `entries`, it is free of storage."""
        return min(self.rows * self.width, 4 * self.nonzeros + categorical * self.rows)

    @property
    def all_rows(self) -> int:
        return int(self.row_checksum[0])


@dataclass(frozen=True)
class StatsCollector:
    """The summariser that collects `DatasetStats`, or else counts the invalid rows."""

    schema: Schema
    label_summary: LabelSummary
    features: Summariser

    def conclude(self, stats: DatasetStats | InvalidRows | None) -> DatasetStats:
        """Return the stats of all rows, or raise an InputError if they cannot be trained on."""
        if stats is None:
            raise InputError("The DataFrame is empty: it has 0 rows with a weight above 0.")
        if isinstance(stats, InvalidRows):
            raise InputError(self._describe(stats))
        self._check_schema(stats.width)
        if stats.validation_labels is not None and stats.rows in (0, stats.all_rows):
            raise InputError(
                f"Validation column '{self.schema.validation_column}' is {not stats.rows} in all "
                f"{stats.all_rows:,} rows. It must be true for some, and false for the others."
            )
        return stats

    def summarise(self, rows: Rows | InvalidRows) -> DatasetStats | InvalidRows:
        if isinstance(rows, InvalidRows):
            return rows
        numbers, row_checksum = rows.features.numbers, row_checksum_of(rows.hashes)
        labels, features = self.label_summary.of(rows), self.features.summarise(rows)
        held_out = None
        if rows.validation is not None:
            row_checksum += row_checksum_of(rows.validation.hashes)
            held_out = self.label_summary.of(rows.validation)
        bounds = span_bounds(numbers.width, self.schema.feature_names, self.schema.categorical)
        return DatasetStats(
            numbers.width,
            rows.row_count,
            numbers.values.size,
            row_checksum,
            labels,
            features,
            held_out,
            has_offsets=rows.offsets is not None,
            nonzeros=int(np.count_nonzero(numbers.values)),
            has_missing=bool(np.isnan(numbers.values).any()),
            has_sparse_vectors=rows.was_sparse,
            extents=Extents.of(rows.features, bounds),
        )

    def merge(
        self, first: DatasetStats | InvalidRows, second: DatasetStats | InvalidRows
    ) -> DatasetStats | InvalidRows:
        if (
            isinstance(first, InvalidRows)
            or isinstance(second, InvalidRows)
            or first.width != second.width
        ):
            return _as_invalid(first) | _as_invalid(second)
        return DatasetStats(
            first.width,
            first.rows + second.rows,
            first.entries + second.entries,
            first.row_checksum + second.row_checksum,
            first.labels + second.labels,
            self.features.merge(first.features, second.features),
            first.validation_labels and first.validation_labels + second.validation_labels,
            first.has_offsets,
            first.nonzeros + second.nonzeros,
            first.has_missing or second.has_missing,
            first.has_sparse_vectors or second.has_sparse_vectors,
            first.extents + second.extents,
        )

    def _describe(self, invalid: InvalidRows) -> str:
        schema = self.schema
        features = f"Features column '{schema.features_column}'"
        complaints: dict[str | int, str] = {
            LABEL: f"Label column '{schema.label_column}' is null, NaN or infinite",
            RAGGED: f"Label column '{schema.label_column}' is ragged: its length is "
            f"{schema.targets} in one row, but differs",
            CENSOR: f"Censor column '{schema.censor_column}' is null, or neither 0 nor 1,",
            WEIGHT: f"Weight column '{schema.weight_column}' is null, negative, NaN or infinite",
            OFFSET: f"Offset column '{schema.offset_column}' is null, NaN or infinite",
            GROUP: f"Group column '{schema.group_column}' is null",
            VALIDATION: f"Validation column '{schema.validation_column}' is null",
            "features": f"{features} is null",
        }
        names = schema.feature_names
        for place, (name, width) in enumerate(zip(names.columns, names.widths, strict=False)):
            complaints[place] = f"Feature column '{name}' is null or not {width} wide"
        sentences = [
            f"{complaint} in {count:,} row{'s' if count > 1 else ''}."
            for role, complaint in complaints.items()
            if (count := invalid.counts[role])
        ]
        if len(invalid.widths) > 1:
            low, high = min(invalid.widths), max(invalid.widths)
            sentences.append(f"{features} has vectors of mixed widths, from {low} to {high}.")
        return " ".join(sentences) or f"{features} has vectors of width 0."

    def _check_schema(self, width: int) -> None:
        column, names = self.schema.features_column, self.schema.feature_names
        if names and len(names) != width:
            raise InputError(
                f"Features column '{column}' has vectors of width {width}, "
                f"but its metadata describes {len(names)} slots."
            )
        if (last := max(self.schema.categorical, default=0)) >= width:
            raise InputError(
                f"categoricalFeatures has slot {last}, but there are {width} features."
            )


@dataclass(frozen=True)
class FeatureStats:
    """What binning needs: sketches of the values, and counts of the categories by slot."""

    sketch: Sketch | None  # None for wide data
    categories: dict[int, Counts]


@dataclass(frozen=True)
class Profiler:
    """The summariser that collects `FeatureStats`."""

    categorical: Sequence[int]
    max_bins: int

    def summarise(self, rows: Rows) -> FeatureStats:
        numbers, capacity = rows.features.numbers, sketch_capacity(self.max_bins)
        return FeatureStats(
            sketch_of(numbers, capacity) if numbers.width <= _NARROW else None,
            {
                slot: count_categories(rows.features.categories(slot))
                for slot in self.categorical
                if slot < numbers.width
            },
        )

    def merge(self, first: FeatureStats, second: FeatureStats) -> FeatureStats:
        sketch = None
        if first.sketch is not None and second.sketch is not None:
            sketch = merge_sketches(first.sketch, second.sketch, sketch_capacity(self.max_bins))
        categories = {
            slot: merge_counts(counts, second.categories[slot])
            for slot, counts in first.categories.items()
        }
        return FeatureStats(sketch, categories)


def sketch_capacity(max_bins: int) -> int:
    """Return how many buckets each feature gets: enough that a second pass is rare."""
    return max(min(16 * max_bins, 16384), 4 * max_bins, 1024)


def sketch_of(numbers: Matrix, capacity: int) -> Sketch:
    slots, starts, values = numbers.sorted_columns()
    return sketch_values(slots, starts[:-1], starts[1:], values, capacity)


def _as_invalid(summary: DatasetStats | InvalidRows) -> InvalidRows:
    return (
        summary
        if isinstance(summary, InvalidRows)
        else InvalidRows(widths=frozenset([summary.width]))
    )
