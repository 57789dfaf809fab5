"""Permutation importance: how far the held-out loss rises when a feature is another row's.

The rows come in blocks, each a random sample of all. Within a block every row has the next one as
its donor. A pair of rows counts with the product of their weights, so that a weight of 2 means two
such rows on both sides.

A row is in two pairs, so neighbouring pairs are not independent. The standard error therefore has
their covariance too. A block's `Rises` add up with those of others.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.serving.explaining.blocks import Block
from spark_hist_boost.serving.explaining.held_out import HeldOutLoss, held_out_loss
from spark_hist_boost.serving.explaining.inputs import InputFeatures
from spark_hist_boost.serving.explaining.linear import LinearSwaps
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.links import Params
from spark_hist_boost.serving.models import Model, TreeModel
from spark_hist_boost.serving.scorer import Scorer
from spark_hist_boost.trees.model.ensemble import LEAF
from spark_hist_boost.trees.model.swaps import Changes, TreeSwaps

_BLOCK_ROWS = 4096
_BLOCK_QUERIES = 64  # With fewer, too many rows would have a donor in their own query.
_NONE = np.empty(0)


class Rises(NamedTuple):
    """Sums over *units*, which are rows or queries. A unit has a weight w and a rise d."""

    rows: int
    units: int
    loss: np.ndarray  # the sum of the losses before any swap, and of their own weights
    weight: float
    total: np.ndarray  # by feature, the sum of w * d
    # These are (2, ...): the sums of products within a unit, and between a unit and the next.
    rise_products: np.ndarray  # by feature, of w * d with itself
    mixed_products: np.ndarray  # by feature, of w * d with w, both ways
    weight_products: np.ndarray  # (2, 1), of w with itself

    def standard_errors(self) -> np.ndarray:
        mean = self.total / self.weight
        own, beside = (
            self.rise_products - mean * self.mixed_products + mean * mean * self.weight_products
        )
        # In a few rows the covariance can be so far below 0, by chance, that no variance is left.
        variance = np.maximum(own + 2 * np.maximum(beside, 0), 0)
        return np.sqrt(variance) / self.weight if self.units > 2 else np.full(len(mean), np.nan)


def block_count(rows: int, queries: int | None) -> int:
    """Return the number of blocks that so many rows are dealt into."""
    blocks = rows // _BLOCK_ROWS
    return max(blocks if queries is None else min(blocks, queries // _BLOCK_QUERIES), 1)


@dataclass(frozen=True)
class Permutation:
    """The pass that sums the rises of one model's features."""

    scorer: Scorer
    loss: HeldOutLoss
    swaps: TreeSwaps | LinearSwaps
    used: np.ndarray  # the features that the model depends on, ascending; `swaps` counts these

    @classmethod
    def of(cls, model: Model, params: Params) -> "Permutation":
        swaps: Callable[[np.ndarray], TreeSwaps | LinearSwaps]
        if isinstance(model, TreeModel):
            sources = model.ensemble.sources[model.ensemble.sources != LEAF]
            swaps = partial(TreeSwaps, model.predictor)
        else:
            assert isinstance(model, LinearModel)
            sources = model.expansion.sources(model.coefficients.slots)
            swaps = partial(LinearSwaps, model.predictor)
        used, owners = np.unique(InputFeatures(model.reader).firsts(sources), return_inverse=True)
        scorer = model.scorer({**params, "intervalCol": ""}, explaining=False)
        return cls(scorer, held_out_loss(model, params), swaps(owners), used.astype(np.int64))

    def summarise(self, block: Block) -> Rises:
        scores, units, weights = self.scorer.raw_scores(block.features), block.units, block.weights
        if (offsets := block.offsets) is not None:
            scores = scores + offsets
        truth = Truth(self.loss.labels(block), weights, units)
        before, (donors, given) = self.loss.values(scores, truth), block.donors()
        changes = self.swaps.changes(block.features, given)
        own = np.add.reduceat(weights, units[:-1]) / np.diff(units)
        if self.loss.is_rowwise:
            found, paired = self._by_row(scores, truth, before, changes), weights * weights[donors]
        else:
            found, paired = self._by_feature(scores, truth, before, changes), own
        loss = np.array([(own * before).sum(), own.sum()])
        nexts = donors if len(own) == len(block) else np.roll(np.arange(len(own)), -1)
        return Rises(len(block), len(own), loss, *self._sums(paired, nexts, list(found)))

    def merge(self, first: Rises, second: Rises) -> Rises:
        return Rises._make(map(operator.add, first, second))

    def table(self, rises: Rises | None) -> pd.DataFrame:
        """Return the frame that `permutationImportance` documents."""
        if rises is None:
            raise InputError("There are no rows to measure the importance on.")
        inputs = InputFeatures(self.scorer.local_reader.reader)
        listed = inputs.listed(self.used)
        values = np.zeros((2, len(listed)))
        found = rises.total / rises.weight, rises.standard_errors()
        values[:, listed.searchsorted(self.used)] = found
        names = pd.Series(list(map(inputs.name, listed.tolist())), dtype=object)
        table = pd.DataFrame({"feature": listed, "featureName": names})
        table = table.assign(importance=values[0], standardError=values[1])
        table = table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)
        base = float(rises.loss[0] / rises.loss[1])
        table.attrs = {"loss": self.loss.name, "baseLoss": base, "rows": rises.rows}
        return table

    def _by_row(
        self, scores: np.ndarray, truth: Truth, before: np.ndarray, changes: Iterator[Changes]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield places in a table (features, units), and the rises there. All others are 0."""
        for features, rows, amounts in changes:
            swapped = np.ascontiguousarray(scores[:, rows] + amounts)
            after = self.loss.values(swapped, Truth(truth.labels[rows], _NONE, _NONE))
            yield features * len(before) + rows, after - before[rows]

    def _by_feature(
        self, scores: np.ndarray, truth: Truth, before: np.ndarray, changes: Iterator[Changes]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield what `_by_row` does, for a loss that needs all scores of a swap together."""
        if not (parts := list(changes)):
            return
        features, rows, amounts = (np.hstack(arrays) for arrays in zip(*parts, strict=True))
        order = features.argsort(kind="stable")
        for chosen in np.split(order, run_bounds(features[order])[1:])[:-1]:
            swapped = scores.copy()
            swapped[:, rows[chosen]] += amounts[:, chosen]
            rises = self.loss.values(swapped, truth) - before
            units = np.flatnonzero(rises)
            yield features[chosen[0]] * len(before) + units, rises[units]

    def _sums(self, weights: np.ndarray, nexts: np.ndarray, found: list[tuple]) -> tuple:
        """Return the fields of `Rises` from `weight` on. `nexts` has each unit's next one."""
        count, nothing = len(weights), (np.empty(0, np.int64), _NONE)
        places, rises = map(np.concatenate, zip(nothing, *found, strict=True))
        order = places.argsort(kind="stable")
        places, (features, units) = places[order], np.divmod(places[order], count)
        terms = rises[order] * weights[units]
        wanted = features * count + nexts[units]
        at = places.searchsorted(wanted).clip(max=len(places) - 1)
        next_terms, next_weights = terms[at] * (places[at] == wanted), weights[nexts]
        around = next_weights + np.bincount(nexts, weights)

        def summed(*factors: np.ndarray | float) -> np.ndarray:
            return np.array([np.bincount(features, terms * f, len(self.used)) for f in factors])

        return (
            weights.sum(),
            summed(1.0)[0],
            summed(terms, next_terms),
            summed(2 * weights[units], around[units]),
            np.array([[(weights * weights).sum()], [(weights * next_weights).sum()]]),
        )
