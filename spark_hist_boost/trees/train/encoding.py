"""Target encoding: a categorical feature with many values becomes a number for each output.

A split that groups thousands of categories by their gradients fits noise, and wins over the splits
that would help. So each category gets a *target statistic* instead: the step by which its rows'
scores would have to move from the start, shrunk towards 0. It follows from the gradients and
hessians, and so suits every loss, and takes offsets, weights and an initial model into account.

A training row never sees its own label. Rows are divided into folds (`data/folds.py`), and each
gets the statistic of the other folds. Scoring uses all folds. The sums are integers, so the
statistics are the same on any cluster.

The folds also show how much the categories really differ, as in a one-way analysis of variance.
That sets the shrinkage, and a feature whose folds do not agree beyond chance gets no statistic.

A statistic is made once, so it keeps the noise that the other features add to a category's labels.
Splits that group categories work on what the earlier trees have left, and can do better. They stay
possible for the categories that have rows enough not to be overfitted.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.derived import (
    Calendar,
    Derivation,
    Derived,
    TargetEncoding,
    category_rows,
)
from spark_hist_boost.data.features import commonest_first
from spark_hist_boost.data.folds import Folds
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.losses.fixed_point import scale_bits
from spark_hist_boost.losses.loss import Loss, PythonLoss
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import SquaredLoss
from spark_hist_boost.trees.train.objective import Objective, weighted_sums

FOLDS = 5

# A category is reliable with this many times the hessian of its feature's shrinkage. It is common
# with this many rows and this share of all rows, or with plenty of rows whatever its share.
_RELIABLE = 6.0
_COMMON_ROWS, _COMMON_SHARE, _PLENTY_ROWS = 2000, 1 / 256, 10_000
_MOST_SUMS = 1 << 24  # for one feature: its categories, times the folds and the outputs
_MOST_OUTPUTS = 32  # Among more classes, those that the feature tells most about get a statistic.
_SIGNIFICANT = 2.0  # standard deviations


@dataclass(frozen=True)
class Encoder:
    """Gives training rows their derived features. Validation rows get those of scoring."""

    derived: Derived
    grouped: dict[int, pa.Table]  # for each encoded slot, its `_groupable` categories
    folds: Folds | None
    # For each of the `TargetEncoding`s: (folds, vocabulary + 1, outputs), without each fold's rows.
    out_of_fold: Sequence[np.ndarray]

    @classmethod
    def learn(
        cls,
        dataset: Dataset,
        width: int,
        calendars: Sequence[Calendar],
        counts: dict[int, pa.Table],
        objective: Objective,
        folds: Folds | None,
    ) -> "Encoder":
        """Find the statistics of the slots in `counts`, if there are any, in two passes."""
        learned = list(_learn(dataset, counts, objective, folds)) if folds else []
        derivations: list[Derivation] = [*calendars, *(one.encoding for one in learned)]
        reliable = {one.encoding.source: one.reliable for one in learned}
        grouped = {slot: _groupable(table, reliable.get(slot)) for slot, table in counts.items()}
        return cls(
            Derived(width, derivations), grouped, folds, [one.out_of_fold for one in learned]
        )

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


class _Learned(NamedTuple):
    encoding: TargetEncoding
    out_of_fold: np.ndarray
    reliable: pa.Array  # the categories whose own rows tell much about them


def _learn(
    dataset: Dataset, counts: dict[int, pa.Table], objective: Objective, folds: Folds
) -> Iterator[_Learned]:
    outputs = len(objective.initial_scores)
    objective = replace(objective, loss=_encoded_loss(objective.loss))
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
            reliable = vocabulary.filter((total[:-1, 1] >= _RELIABLE * shrinkage).any(axis=1))
            yield _Learned(TargetEncoding(slot, vocabulary, values), out_of_fold, reliable)


def _encoded_loss(loss: Loss) -> Loss:
    """Return the loss that the statistics follow. It must be smooth enough, and work row by row."""
    if isinstance(loss, PythonLoss):
        return loss.standard
    return SquaredLoss() if isinstance(loss, LambdaRank) else loss


def _groupable(counts: pa.Table, reliable: pa.Array | None) -> pa.Table:
    """Return the counts of those of an encoded feature's categories that splits may also group."""
    sizes = counts["counts"].to_numpy()
    kept = sizes >= max(_COMMON_ROWS, min(sizes.sum() * _COMMON_SHARE, _PLENTY_ROWS))
    if reliable is not None:
        kept |= np.asarray(pc.is_in(counts["values"], reliable))
    return counts.filter(kept)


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
        squares = gradients * gradients
        within, summed = squares.sum(axis=0), gradients.sum(axis=0)
        # Products of two folds' sums have the mean 0 if the categories do not differ.
        agreement = math.fsum((summed * summed - within) / total)
        variance = 2 * math.fsum(
            (within * within - (squares * squares).sum(axis=0)) / (total * total)
        )
        if agreement <= 0 or variance <= 0:
            return cls(0.0, 1.0)
        between = agreement / math.fsum(total - (hessians * hessians).sum(axis=0) / total)
        residuals = (squares / np.maximum(hessians, 1)).sum(axis=0) - summed * summed / total
        noise = math.fsum(residuals) / int((filled[filled > 1] - 1).sum())
        return cls(agreement / math.sqrt(variance), max(noise / between, 1.0))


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
