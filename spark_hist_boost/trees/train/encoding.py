"""Target encoding: a categorical feature with many values becomes a number for each output.

A split that groups thousands of categories by their gradients fits noise, and wins over the splits
that would help. So each category gets a *target statistic* instead: the step by which its rows'
scores would have to move, shrunk towards 0. It follows from the gradients and hessians, and so
suits every loss, and takes offsets, weights and an initial model into account. The scores are those
of a *pilot*: a few trees on the other features, whose effects could drown those of the categories.

A training row never sees its own label. Rows are divided into folds (`data/folds.py`), and each
gets the statistic of the other folds. Scoring uses all folds. The sums are integers, so the
statistics are the same on any cluster.

The folds also show how much the categories really differ, as in a one-way analysis of variance.
That sets the shrinkage, and a feature whose folds do not agree beyond chance gets no statistic.

A statistic misses a category that matters only together with another feature. So splits may still
group the categories that have too many rows to be overfitted.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.derived import (
    Calendar,
    Derived,
    TargetEncoding,
    category_rows,
)
from spark_hist_boost.data.features import commonest_first
from spark_hist_boost.data.folds import Folds
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.losses.fixed_point import scale_bits
from spark_hist_boost.trees.train.objective import Objective, weighted_sums
from spark_hist_boost.trees.train.settings import TreeSettings

FOLDS = 5
PILOT_ROWS, PILOT_VALUES = 20_000, 2_000_000  # The pilot is fitted on the driver, to about so many.
PILOT = TreeSettings(max_iter=12, step_size=0.5, max_leaves=16, min_instances_per_node=40)

# A category is common with this many rows and this share of all rows, or else with plenty of rows.
_COMMON_ROWS, _COMMON_SHARE, _PLENTY_ROWS = 2000, 1 / 256, 10_000
_MOST_SUMS = 1 << 24  # for one feature: its categories, times the folds and the outputs
_MOST_OUTPUTS = 32  # Among more classes, those that the feature tells most about get a statistic.
_SIGNIFICANT = 2.0  # standard deviations


@dataclass(frozen=True)
class Encoder:
    """Gives training rows their derived features. Validation rows get those of scoring."""

    derived: Derived
    grouped: Mapping[int, pa.Array] = field(default_factory=dict)  # `_common`, by encoded slot
    folds: Folds | None = None
    # For each of the `TargetEncoding`s: (folds, vocabulary + 1, outputs), without each fold's rows.
    out_of_fold: Sequence[np.ndarray] = ()

    def learn(
        self, dataset: Dataset, counts: dict[int, pa.Table], objective: Objective, folds: Folds
    ) -> "Encoder":
        """Return this encoder with statistics for the slots in `counts`. It takes two passes."""
        learned = list(_learn(dataset, counts, objective, folds))
        derivations = [*self.derived.derivations, *(encoding for encoding, _ in learned)]
        grouped = {slot: _common(table) for slot, table in counts.items()}
        derived = replace(self.derived, derivations=derivations)
        return Encoder(derived, grouped, folds, [values for _, values in learned])

    def digest(self) -> str:
        """Return a hash that is equal for encoders that give the same rows, and "" for none."""
        derivations = [(one.source, one.parts) for one in self.derived.derivations]
        parts = [
            repr((derivations, list(self.grouped))).encode(),
            *(a.tobytes() for a in self.out_of_fold),
        ]
        return hashlib.sha256(b"".join(parts)).hexdigest() if derivations or self.grouped else ""

    def __call__(self, rows: Rows) -> Rows:
        derivations = self.derived.derivations
        columns = [one.columns(rows.features) for one in derivations if isinstance(one, Calendar)]
        if self.folds and self.out_of_fold:
            rows = self.folds.told_apart(rows)
            folds = self.folds.assign(rows)
        for encoding, values in zip(derivations[len(columns) :], self.out_of_fold, strict=True):
            assert isinstance(encoding, TargetEncoding)
            categories = category_rows(rows.features, encoding.source, encoding.vocabulary)
            columns.append(values[folds, categories])
        if held_out := rows.validation:
            held_out = replace(held_out, features=self.derived.extend(held_out.features))
        features = self.derived.extend(rows.features, columns)
        return replace(rows, features=features, validation=held_out)


def _learn(
    dataset: Dataset, counts: dict[int, pa.Table], objective: Objective, folds: Folds
) -> Iterator[tuple[TargetEncoding, np.ndarray]]:
    outputs = len(objective.initial_scores)
    magnitudes = weighted_sums(dataset, partial(_magnitudes, objective))
    bits = np.array(list(map(scale_bits, magnitudes)))
    most = _MOST_SUMS // (folds.count * outputs)
    vocabularies = {slot: _vocabulary(table, most) for slot, table in counts.items()}
    found = dataset.aggregate(_CategorySums(objective, bits, vocabularies, folds)) or []
    for (slot, vocabulary), (cells, sums) in zip(vocabularies.items(), found, strict=True):
        table = np.zeros((folds.count, len(vocabulary) + 1, 2, outputs))
        table.reshape(-1, 2, outputs)[cells] = sums
        fits = [_Spread.of(-table[:, :, 0, k], table[:, :, 1, k]) for k in range(outputs)]
        ranked = sorted(range(outputs), key=lambda output: -fits[output].evidence)[:_MOST_OUTPUTS]
        if kept := sorted(output for output in ranked if fits[output].evidence > _SIGNIFICANT):
            shrinkage = np.array([fits[output].shrinkage for output in kept])
            table, unit = table[..., kept], math.ldexp(1.0, int(bits[1] - bits[0]))
            total = table.sum(axis=0)
            values, out_of_fold = (
                _steps(part, shrinkage) * unit for part in (total, total - table)
            )
            yield TargetEncoding(slot, vocabulary, values), out_of_fold


def _common(counts: pa.Table) -> pa.Array:
    """Return those of an encoded feature's categories that splits may also group."""
    sizes = counts["counts"].to_numpy()
    least = max(_COMMON_ROWS, min(sizes.sum() * _COMMON_SHARE, _PLENTY_ROWS))
    return counts["values"].filter(sizes >= least).combine_chunks()


def _vocabulary(counts: pa.Table, most: int) -> pa.Array:
    """List the categories that get a statistic. Those of one row stand for the unknown ones."""
    repeated = counts.filter(counts["counts"].to_numpy() > 1)
    return commonest_first(repeated)["values"][:most].combine_chunks().sort()


def _steps(sums: np.ndarray, shrinkage: np.ndarray) -> np.ndarray:
    """Return the Newton steps of sums (..., 2, outputs), with 24 bits, as the exports prefer."""
    fractions, exponents = np.frexp(-sums[..., 0, :] / (np.abs(sums[..., 1, :]) + shrinkage))
    return np.ldexp(fractions.astype(np.float32).astype(float), exponents) + 0.0


class _Spread(NamedTuple):
    """How much the categories of a feature differ in one output."""

    evidence: float  # that they differ at all, in standard deviations
    shrinkage: float  # the hessian at which a category's own step deserves half of the weight

    @classmethod
    def of(cls, gradients: np.ndarray, hessians: np.ndarray) -> "_Spread":
        """Estimate it from integer sums (folds, categories). `fsum` is the same on any machine."""
        filled = np.count_nonzero(hessians > 0, axis=0)
        gradients, hessians = gradients[:, filled > 1], hessians[:, filled > 1]
        total = hessians.sum(axis=0)
        if not total.size:
            return cls(0.0, 1.0)
        # The start need not suit all rows on average, and only the differences count here.
        gradients = gradients - hessians * (math.fsum(gradients.sum(axis=0)) / math.fsum(total))
        # The product of two folds' sums has the mean 0 if the categories do not differ. Its weight
        # must come from the other folds, since weights and copies can depend on the labels.
        typical, agreement, variance, expected = math.fsum(total) / len(total), 0.0, 0.0, 0.0
        for one, other in combinations(range(len(hessians)), 2):
            weights = 1 / (total - hessians[one] - hessians[other] + typical)
            products = weights * gradients[one] * gradients[other]
            agreement += math.fsum(products)
            variance += math.fsum(products * products)
            expected += math.fsum(weights * hessians[one] * hessians[other])
        if agreement <= 0 or variance <= 0:
            return cls(0.0, 1.0)
        summed, squares = gradients.sum(axis=0), gradients * gradients / np.maximum(hessians, 1)
        residuals = math.fsum(squares.sum(axis=0) - summed * summed / total)
        noise = residuals / int((filled[filled > 1] - 1).sum())
        return cls(agreement / math.sqrt(variance), max(noise * expected / agreement, 1.0))


def _magnitudes(objective: Objective, rows: Rows) -> list[np.ndarray]:
    return [np.abs(values).max(axis=0) for values in objective.derivatives_at_start(rows)[:2]]


Cells = tuple[np.ndarray, np.ndarray]  # ascending (fold, category) cells, and their (2, outputs)


@dataclass(frozen=True)
class _CategorySums:
    """Sums the gradient pairs of each feature by fold and category, for those that occur."""

    objective: Objective
    bits: np.ndarray  # the scales of the gradients and of the hessians
    vocabularies: dict[int, pa.Array]
    folds: Folds

    def summarise(self, rows: Rows) -> list[Cells]:
        with np.errstate(all="ignore"):  # The booster reports any overflow.
            pairs = np.array(self.objective.derivatives_at_start(rows)[:2]) * rows.weights_or_ones
            scaled = np.rint(np.ldexp(pairs, self.bits[:, None, None]))
            by_row = scaled.astype(np.int64).transpose(2, 0, 1)
        folds = self.folds.assign(rows)
        return [
            _summed(folds * (len(words) + 1) + category_rows(rows.features, slot, words), by_row)
            for slot, words in self.vocabularies.items()
        ]

    def merge(self, first: list[Cells], second: list[Cells]) -> list[Cells]:
        return [
            _summed(*map(np.concatenate, zip(one, other, strict=True)))
            for one, other in zip(first, second, strict=True)
        ]


def _summed(cells: np.ndarray, sums: np.ndarray) -> Cells:
    if not len(cells):
        return cells, sums
    order = np.argsort(cells, kind="stable")
    starts = run_bounds(cells[order])[:-1]
    return cells[order[starts]], np.add.reduceat(sums[order], starts)
