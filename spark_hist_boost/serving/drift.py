"""Comparing new rows with those of training: missing, unknown and out-of-range values.

A `DriftCounter` counts them in batches of features, after the model's own conversion, so it sees
what the model sees. Counts add up in any order. `check` does this for local rows, and
`ml/scoring/drift.py` on a cluster. What a model without a `Profile` cannot know is NaN.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.extents import Extents, span_bounds
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import SparseMatrix
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.profile import is_unknown
from spark_hist_boost.serving.schema import InputSchema

_OF_TRAINING = ["trainingMissing", "trainingUnknown", "trainingMin", "trainingMax"]


def check(reader: FeatureReader, features: Features) -> pd.DataFrame:
    """Return a row for each feature, with the columns that `model.check` documents."""
    counter = DriftCounter.of(reader)
    return counter.table(counter.summarise(features))


@dataclass(frozen=True)
class DriftCounts:
    """The counts of some rows, by span of slots."""

    extents: Extents
    unknown: np.ndarray

    def __add__(self, other: "DriftCounts") -> "DriftCounts":
        return DriftCounts(self.extents + other.extents, self.unknown + other.unknown)


@dataclass(frozen=True)
class DriftCounter:
    """Counts what is new to one model, and sets the counts beside those of training."""

    schema: InputSchema
    vocabularies: Mapping[int, pa.Array]  # the model's own
    known: Mapping[int, pa.Array]  # These add the profile's categories for the other slots.
    categorical: list[int]
    bounds: np.ndarray
    limits: np.ndarray | None  # as in `Extents.of`

    @classmethod
    def of(cls, reader: FeatureReader) -> "DriftCounter":
        schema, known, profile = reader.schema, dict(reader.vocabularies), reader.schema.profile
        categorical = sorted({*known, *schema.text_slots, *schema.categorical})
        if profile is None:
            bounds, limits = span_bounds(schema.width, schema.slot_names, categorical), None
        else:
            bounds = np.array(profile.bounds)
            limits = np.column_stack([profile.least, profile.most])
            for slot in profile.categories.keys() - known.keys():
                known[slot] = pa.array(profile.categories[slot].commonest)
        return cls(schema, reader.vocabularies, known, categorical, bounds, limits)

    def summarise(self, features: Features) -> DriftCounts:
        unknown = np.zeros(len(self.bounds) - 1, np.int64)
        for slot, known in self.known.items():
            values, catch_all = features.categories(slot), self.schema.catch_all(slot)
            rows = is_unknown(values, known, catch_all, exact=features.exact)
            unknown[self.bounds.searchsorted(slot)] = rows.sum()
        return DriftCounts(Extents.of(features, self.bounds, self.limits), unknown)

    def merge(self, first: DriftCounts, second: DriftCounts) -> DriftCounts:
        return first + second

    def table(self, counts: DriftCounts | None) -> pd.DataFrame:
        """Return the shares beside training's. Without any rows, the shares are NaN."""
        counts = counts or self._of_no_rows()
        extents, starts = counts.extents, self.bounds[:-1]
        rows, is_category = extents.rows or np.nan, np.isin(starts, self.categorical)
        can_tell = ~is_category | np.isin(starts, list(self.known))
        outside = np.nan if self.limits is None else extents.outside
        least, most = self._range(extents.least, extents.most)
        training = self._training()
        return pd.DataFrame(
            {
                "feature": starts,
                "featureName": list(map(self._name, starts.tolist(), self.bounds[1:].tolist())),
                "missing": extents.missing / rows,
                "trainingMissing": training["trainingMissing"],
                "unknown": np.where(can_tell, counts.unknown, np.nan) / rows,
                "trainingUnknown": training["trainingUnknown"],
                "outOfRange": np.where(is_category, 0, outside) / rows,
                "min": least,
                "max": most,
                "trainingMin": training["trainingMin"],
                "trainingMax": training["trainingMax"],
            }
        )

    def _training(self) -> dict[str, np.ndarray | float]:
        """Return the columns that describe the training rows."""
        if (profile := self.schema.profile) is None:
            return dict.fromkeys(_OF_TRAINING, np.nan)
        unknown = np.zeros(len(profile.missing))
        for slot, found in profile.categories.items():
            rows = found.beyond_vocabulary if slot in self.vocabularies else found.beyond_commonest
            unknown[self.bounds.searchsorted(slot)] = rows
        shares = np.array([profile.missing, unknown]) / profile.rows
        ends = self._range(np.array(profile.least), np.array(profile.most))
        return dict(zip(_OF_TRAINING, [*shares, *ends], strict=True))

    def _range(self, least: np.ndarray, most: np.ndarray) -> np.ndarray:
        """Return both ends, with NaN for categories and for spans without a value."""
        has_range = (least <= most) & ~np.isin(self.bounds[:-1], self.categorical)
        return np.where(has_range, [least, most], np.nan)

    def _name(self, start: int, stop: int) -> str:
        first = self.schema.name_of(start)
        return first if stop - start == 1 else f"{first} to {self.schema.name_of(stop - 1)}"

    def _of_no_rows(self) -> DriftCounts:
        none = np.empty(0), np.empty(0, np.int32), np.zeros(1, np.int64)
        extents = Extents.of(Features(SparseMatrix(*none, self.schema.width)), self.bounds)
        return DriftCounts(extents, np.zeros(len(self.bounds) - 1, np.int64))
