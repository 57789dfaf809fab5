"""Scoring rows with an ensemble.

The predictor adds the derived features, turns categories into codes, and hands the columns that the
trees use to one of two kernels: `walk.py` for a few rows, and `masks.py` for more. Both add the
trees in training's order, so they give the same bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from spark_hist_boost.compiled import MASK_WORDS
from spark_hist_boost.data.arrays import SlotIndex
from spark_hist_boost.data.derived import Derived
from spark_hist_boost.data.features import CategoryIndex, Features, Row
from spark_hist_boost.data.matrix import DenseMatrix, Entries
from spark_hist_boost.records import Uncached
from spark_hist_boost.trees.model.ensemble import LEAF, Conventions, Ensemble
from spark_hist_boost.trees.model.masks import GROUP, MaskedTrees, Tile, add_trees, find_turns
from spark_hist_boost.trees.model.walk import FlatTrees

_FEW_ROWS = 8  # Walking this many takes about as long as a whole group of masks.


@dataclass(frozen=True)
class Predictor(Uncached):
    """An ensemble laid out for scoring."""

    slots: np.ndarray  # the features in use, ascending
    vocabularies: dict[int, pa.Array]
    initial_scores: np.ndarray
    trees: FlatTrees
    leaf_values: np.ndarray  # tree after tree, from left to right
    conventions: Conventions
    derived: Derived

    @classmethod
    def of(cls, ensemble: Ensemble) -> "Predictor":
        features = ensemble.nodes["feature"]
        slots = np.setdiff1d(features.unique().to_numpy(), [LEAF])
        values = ensemble.column("value")[features.to_numpy() == LEAF]
        trees, scores = FlatTrees.of(ensemble, slots), np.array(ensemble.initial_scores, float)
        reading = ensemble.conventions, ensemble.derived
        return cls(slots, ensemble.vocabularies, scores, trees, values, *reading)

    def scores(self, features: Features, offsets: np.ndarray | None = None) -> np.ndarray:
        """Return float64 (outputs, rows). Offsets and trees are added in training's order."""
        scores = np.repeat(self.initial_scores[:, None], len(features), axis=1)
        if offsets is not None:
            scores += offsets
        return self._added(self.leaf_values, features, scores)

    def row_scores(self, row: Row) -> np.ndarray:
        """Return what `scores` does, for one row, in microseconds."""
        if self.conventions.code_slots or self.conventions.cut_words:
            return self.scores(row.features())
        values = row.numbers
        if derivations := self.derived.derivations:
            values = np.concatenate([values, [x for one in derivations for x in one.of_row(row)]])
        values = values.take(self.slots)
        for column, slot, index in self._categorical:
            values[column] = np.nan if (code := row.code(slot, index)) is None else code
        scores = self.initial_scores[:, None].copy()
        self.trees.add(self.leaf_values, values[None], scores)
        return scores

    def leaves(self, features: Features) -> np.ndarray:
        """Return float64 (trees, rows): each row's leaf, counted from the left of its tree."""
        # Each tree gets an output of its own, and each leaf has its number as its value.
        trees = len(self.trees.roots)
        firsts = (self.trees.roots + np.arange(trees)) // 2  # A tree has one leaf more than splits.
        scores = np.repeat(-firsts[:, None], len(features), axis=1).astype(float)
        return self._added(np.arange(len(self.leaf_values), dtype=float), features, scores)

    def turns(self, features: Features) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield groups of rows, with a mask for each split of the rows that would go left."""
        masks = self.masked.workspace()
        turns = np.empty((len(self.masked.splits), MASK_WORDS), np.uint64)
        for tile in self._tiles(self._read(features)):
            for start in range(0, len(tile.values), GROUP):
                find_turns(self.masked, tile, start, masks, turns)
                yield slice(tile.first_row + start, tile.first_row + start + GROUP), turns

    def _added(self, leaf_values: np.ndarray, features: Features, scores: np.ndarray) -> np.ndarray:
        features = self._read(features)
        if len(features) <= _FEW_ROWS:
            for _, values in features.tiles(self.slots, self._indices, _FEW_ROWS):
                self.trees.add(leaf_values, values, scores)
            return scores
        masks = self.masked.workspace()
        for tile in self._tiles(features):
            add_trees(self.masked, leaf_values, tile, masks, scores)
        return scores

    def _read(self, features: Features) -> Features:
        return self.conventions.read(self.derived.extend(features), self.vocabularies)

    def _tiles(self, features: Features) -> Iterator[Tile]:
        if isinstance(features.numbers, DenseMatrix):
            entries = Entries(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int64))
            dense = np.arange(len(self.slots))
        else:
            entries = features.numbers.restricted(SlotIndex(self.slots)).entries()
            dense = np.flatnonzero(self.masked.is_categorical)
        for rows, values in features.tiles(self.slots[dense], self._indices, GROUP):
            yield Tile(values, dense, entries, rows.start)

    @cached_property
    def _indices(self) -> dict[int, CategoryIndex]:
        return {slot: CategoryIndex(words) for slot, words in self.vocabularies.items()}

    @cached_property
    def _categorical(self) -> list[tuple[int, int, CategoryIndex]]:
        """Each categorical feature's column, slot and vocabulary."""
        return [(int(self.slots.searchsorted(s)), s, index) for s, index in self._indices.items()]

    @cached_property
    def masked(self) -> MaskedTrees:
        categories = np.full(len(self.slots), -1)
        for column, _, index in self._categorical:
            categories[column] = len(index)
        return MaskedTrees.of(self.trees, categories)
