"""Choosing a linear model's terms from its training rows, and making the rows that the solvers see.

The first pass *surveys* the input. If that is plain numbers, nothing more is needed. Otherwise it
gives the `Expansion`, and a second pass finds the terms' moments and samples their levels, from
which `priors.py` chooses how far each factor is shrunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.derived import Calendar
from spark_hist_boost.data.features import (
    MAX_DISTINCT,
    Counts,
    Features,
    count_categories,
    folded_words,
    is_text,
    merge_counts,
    name_of,
)
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.matrix import Matrix, side_by_side
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.expansion import (
    Categorical,
    Expansion,
    Factor,
    Periodic,
    filled,
    missing_entries,
)
from spark_hist_boost.linear.priors import USUAL_PRECISION, Sample, precisions, sample_rows
from spark_hist_boost.linear.space import Moments, means_where_present

_MOST_TERMS = 2**31 - 1


class Survey(NamedTuple):
    """What the first pass finds of the features."""

    moments: Moments  # with 0 for a missing value
    gaps: Moments  # of a matrix that has 1 for each missing value
    categories: dict[int, Counts]  # by slot


@dataclass(frozen=True)
class Surveyor:
    """The summariser that makes a `Survey`."""

    categorical: Sequence[int] = ()

    def summarise(self, rows: Rows) -> Survey:
        features, weights = rows.features, rows.weights_or_ones
        numbers = features.numbers
        moments = Moments.of(numbers, weights)
        gaps = Moments(moments.slots[:0].copy(), moments.sums[:0].copy(), 0.0, True)
        if not np.isfinite(moments.sums).all():
            gaps = Moments.of(missing_entries(numbers), weights)
            moments = Moments.of(filled(numbers, gaps.slots, np.zeros(len(gaps.slots))), weights)
        slots = (slot for slot in self.categorical if slot < numbers.width)
        return Survey(moments, gaps, {s: count_categories(features.categories(s)) for s in slots})

    def merge(self, first: Survey, second: Survey) -> Survey:
        counts = {
            slot: merge_counts(found, second.categories[slot])
            for slot, found in first.categories.items()
        }
        return Survey(first.moments.merged(second.moments), first.gaps.merged(second.gaps), counts)


@dataclass(frozen=True)
class Design:
    """An expansion, with the value that stands for a missing one in each of its `gaps`."""

    expansion: Expansion
    fills: np.ndarray

    @classmethod
    def of(
        cls, stats: DatasetStats, schema: Schema, calendars: Sequence[Calendar], min_rows: int
    ) -> "Design":
        """Choose the terms. A category needs `min_rows` rows for a level of its own."""
        survey: Survey = stats.features
        factors: list[Factor] = []
        for slot, counts in survey.categories.items():
            if counts is None:
                raise InputError(
                    f"Feature '{name_of(slot, schema.feature_names)}' has over {MAX_DISTINCT:,} "
                    "categories. Leave it out, or hash it with FeatureHasher."
                )
            factors.append(Categorical(slot, _vocabulary(counts, min_rows)))
        ranges, extents = {}, stats.extents
        for one in calendars:
            span = extents.bounds.searchsorted(one.source)
            if extents.least[span] <= extents.most[span]:  # Otherwise it is always missing.
                ranges[one.source] = float(extents.least[span]), float(extents.most[span])
                factors += [Periodic(one.source, part, one.zone) for part in one.parts]
        total = float(sum(stats.labels.by_label.values()))
        is_number = ~np.isin(survey.gaps.slots, schema.categorical)
        fills = means_where_present(survey.moments, survey.gaps, total)[is_number]
        expansion = Expansion(stats.width, survey.gaps.slots[is_number].tolist(), factors, ranges)
        if expansion.width > _MOST_TERMS:
            raise InputError(
                f"The features and their indicators take {expansion.width:,} slots, and the most "
                "is 2^31 - 1. Make the vectors narrower."
            )
        return cls(expansion, fills)

    def numbers(self, features: Features) -> Matrix:
        """Return the terms that are not indicators."""
        gaps = np.array(self.expansion.gaps, np.int32)
        return filled(self.expansion.numbers(features), gaps, self.fills).compacted()

    def expanded(self, rows: Rows) -> Rows:
        """Return the rows with their terms as features."""
        if not self.expansion:
            return rows
        parts = [self.numbers(rows.features), self.expansion.indicators(rows.features)]
        return replace(rows, features=Features(side_by_side(parts)))


class Terms(NamedTuple):
    """What the solvers need to know of a design's terms."""

    design: Design
    moments: Moments
    precisions: Sequence[float] = ()  # by factor; see `priors.py`

    @classmethod
    def of(cls, design: Design, rows: Dataset, stats: DatasetStats) -> "Terms":
        """Measure the terms. Unless they are the input's own slots, this takes a pass."""
        if not design.expansion:
            return cls(design, stats.features.moments)
        labels, factors = sorted(stats.labels.by_label), design.expansion.factors
        share = sample_rows(len(factors), len(labels)) / stats.rows
        found = rows.aggregate(_TermFinder(design, labels, int(min(share, 1) * (2**64 - 1))))
        assert found is not None
        moments, sample = found
        return cls(design, moments, precisions(sample, len(labels)))

    def penalties(self, slots: np.ndarray, total_weight: float, given: float | None) -> np.ndarray:
        """Return the L2 penalty that shrinks each of these terms. A `given` one is for all levels.

        A prior weighs against the effective number of rows, so the weights' scale has no effect.
        """
        expansion = self.design.expansion
        per_row = self.moments.squared_weights / total_weight / total_weight
        chosen = per_row * np.array([USUAL_PRECISION, *self.precisions])
        by_run = np.append(0.0, chosen if given is None else np.full(len(chosen), given))
        return by_run[np.searchsorted([expansion.inputs, *expansion.starts], slots, "right")]


@dataclass(frozen=True)
class _TermFinder:
    """The second pass. It samples the rows whose hash is at most `limit`."""

    design: Design
    labels: list[Label]
    limit: int

    def summarise(self, rows: Rows) -> tuple[Moments, Sample]:
        expansion, features, weights = self.design.expansion, rows.features, rows.weights_or_ones
        levels = expansion.levels(features)
        later = Moments.of(expansion.indicators(features, levels), weights)
        later = later._replace(slots=later.slots + np.int32(expansion.inputs), squared_weights=0.0)
        classes = encode_labels(rows.labels, self.labels).astype(np.int32)
        sample = Sample(rows.hashes, np.ones(len(levels), np.int64), weights, classes, levels)
        moments = Moments.of(self.design.numbers(features), weights).merged(later)
        return moments, sample.up_to(self.limit)

    def merge(
        self, first: tuple[Moments, Sample], second: tuple[Moments, Sample]
    ) -> tuple[Moments, Sample]:
        return first[0].merged(second[0]), first[1].merged(second[1])


def _vocabulary(counts: pa.Table, min_rows: int) -> pa.Array:
    """Return the sorted categories that have enough rows. A blank string counts as missing."""
    values = counts["values"].combine_chunks().filter(counts["counts"].to_numpy() >= min_rows)
    if is_text(values) and len(values):
        values = values.filter(pc.not_equal(folded_words(values), ""))
    return values.sort()
