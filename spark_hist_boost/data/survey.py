"""The first pass over the rows: everything that must be known of all of them before training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spark_hist_boost.data.dataset import Summariser
from spark_hist_boost.data.hashing import tally_of
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.names import SlotNames
from spark_hist_boost.data.rows import GROUP, LABEL, OFFSET, VALIDATION, WEIGHT, Flaws, Rows
from spark_hist_boost.errors import InputError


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


@dataclass(frozen=True)
class Survey:
    """Of the training rows, except where said."""

    width: int
    rows: int
    entries: int  # the values that are stored
    tally: np.ndarray  # with the validation rows
    labels: Any  # LabelMean or ClassWeights
    features: Any  # what the surveyor's `features` made of them
    validation_labels: Any  # as `labels`; None without a validation column
    has_offsets: bool
    nonzeros: int
    has_missing: bool  # in a numeric feature
    has_sparse_vectors: bool

    @property
    def all_rows(self) -> int:
        return int(self.tally[0])


@dataclass(frozen=True)
class Surveyor:
    schema: Schema
    label_summary: type[LabelMean] | type[ClassWeights]
    features: Summariser

    def conclude(self, survey: Survey | Flaws | None) -> Survey:
        """Given the summary of all rows, raises InputError if any cannot be trained on."""
        if survey is None:
            raise InputError("The DataFrame is empty: it has 0 rows with a weight above 0.")
        if isinstance(survey, Flaws):
            raise InputError(self._describe(survey))
        self._check_schema(survey.width)
        if survey.validation_labels is not None and survey.rows in (0, survey.all_rows):
            raise InputError(
                f"Validation column '{self.schema.validation_column}' is {not survey.rows} in all "
                f"{survey.all_rows:,} rows. It must be true for some, and false for the others."
            )
        return survey

    def summarise(self, rows: Rows | Flaws) -> Survey | Flaws:
        if isinstance(rows, Flaws):
            return rows
        numbers, tally = rows.features.numbers, tally_of(rows.hashes)
        labels, features = self.label_summary.of(rows), self.features.summarise(rows)
        held_out = None
        if rows.validation is not None:
            tally += tally_of(rows.validation.hashes)
            held_out = self.label_summary.of(rows.validation)
        return Survey(
            numbers.width,
            rows.row_count,
            numbers.values.size,
            tally,
            labels,
            features,
            held_out,
            has_offsets=rows.offsets is not None,
            nonzeros=int(np.count_nonzero(numbers.values)),
            has_missing=bool(np.isnan(numbers.values).any()),
            has_sparse_vectors=rows.was_sparse,
        )

    def merge(self, first: Survey | Flaws, second: Survey | Flaws) -> Survey | Flaws:
        if isinstance(first, Flaws) or isinstance(second, Flaws) or first.width != second.width:
            return _as_flaws(first) | _as_flaws(second)
        return Survey(
            first.width,
            first.rows + second.rows,
            first.entries + second.entries,
            first.tally + second.tally,
            first.labels + second.labels,
            self.features.merge(first.features, second.features),
            first.validation_labels and first.validation_labels + second.validation_labels,
            first.has_offsets,
            first.nonzeros + second.nonzeros,
            first.has_missing or second.has_missing,
            first.has_sparse_vectors or second.has_sparse_vectors,
        )

    def _describe(self, flaws: Flaws) -> str:
        schema = self.schema
        features = f"Features column '{schema.features_column}'"
        complaints: dict[str | int, str] = {
            LABEL: f"Label column '{schema.label_column}' is null, NaN or infinite",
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
            f"{complaint} in {count:,} row{'s' * (count > 1)}."
            for role, complaint in complaints.items()
            if (count := flaws.counts[role])
        ]
        if len(flaws.widths) > 1:
            low, high = min(flaws.widths), max(flaws.widths)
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


def _as_flaws(summary: Survey | Flaws) -> Flaws:
    return summary if isinstance(summary, Flaws) else Flaws(widths=frozenset([summary.width]))
