"""Scoring. Rows go down a tree 64 at a time, as the bits of a word.

A split compares all 64 values in a few vector instructions and parts the word in two, which is
several times faster than a branch or a chain of loads for each row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import at_most_mask, fill_where, helper, kernel, lowest_bit
from spark_hist_boost.data.arrays import SlotIndex, offsets_of
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, Entries
from spark_hist_boost.trees.model.ensemble import LEAF, Conventions, Ensemble

_WORD = 64


class _Walk(NamedTuple):
    """The trees' splits alone, in preorder. Arrays by split, except where said."""

    starts: np.ndarray  # by tree: its first split; then the number of splits
    first_leaves: np.ndarray  # by tree: its leftmost leaf, as a node
    values: np.ndarray  # by node
    places: np.ndarray  # of the feature, among those in use
    thresholds: np.ndarray
    missing_left: np.ndarray
    lefts: np.ndarray  # the child, as a split; the number of splits if it is a leaf
    rights: np.ndarray
    right_leaves: np.ndarray  # the leftmost leaf on its right, as a node
    afters: np.ndarray  # the next split that is not below it
    side_starts: np.ndarray  # where a categorical split's run of `sides` starts; else -1
    sides: np.ndarray  # for each category of a vocabulary, whether it goes left
    # In the first `marked_splits`, the values in (missing_above, missing_up_to] are missing too.
    marked_splits: int
    missing_above: float
    missing_up_to: float

    @classmethod
    def of(cls, ensemble: Ensemble, slots: np.ndarray) -> "_Walk":
        features, rights = ensemble.column("feature"), ensemble.links[0]
        splits, leaves = np.flatnonzero(features != LEAF), np.flatnonzero(features == LEAF)
        splits_before = offsets_of(features != LEAF).astype(np.uint32)
        as_child = np.where(features == LEAF, len(splits), splits_before[:-1]).astype(np.uint32)
        leftmost = leaves[leaves.searchsorted(np.arange(len(features)))].astype(np.uint32)
        rightmost = np.where(features == LEAF, np.arange(len(features)), rights)
        while (features[rightmost] != LEAF).any():
            rightmost = rightmost[rightmost]
        side_starts, sides = _category_sides(ensemble)
        starts = splits_before[np.append(ensemble.roots, len(features))]
        return cls(
            starts,
            leftmost[ensemble.roots],
            ensemble.column("value").copy(),
            slots.searchsorted(features[splits]).astype(np.uint32),
            ensemble.column("threshold")[splits],
            ensemble.column("missing_left")[splits],
            as_child[splits + 1],
            as_child[rights[splits]],
            leftmost[rights[splits]],
            splits_before[rightmost[splits]],
            side_starts[splits],
            sides,
            int(starts[ensemble.conventions.missing_trees]),
            *ensemble.conventions.missing_range,
        )


@dataclass(frozen=True)
class Predictor:
    slots: np.ndarray  # the features in use
    vocabularies: dict[int, pa.Array]
    initial_scores: np.ndarray
    walk: _Walk
    leaf_numbers: np.ndarray  # by node
    conventions: Conventions

    @classmethod
    def of(cls, ensemble: Ensemble) -> "Predictor":
        features = ensemble.column("feature")
        slots = np.unique(features[features != LEAF])
        before = offsets_of(features == LEAF)
        numbers = (before[:-1] - before[ensemble.roots][ensemble.column("tree")]).astype(float)
        walk = _Walk.of(ensemble, slots)
        return cls(
            slots,
            ensemble.vocabularies,
            ensemble.initial_scores,
            walk,
            numbers,
            ensemble.conventions,
        )

    def scores(self, features: Features, offsets: np.ndarray | None = None) -> np.ndarray:
        """float64 (outputs, rows). Offsets and then trees are added in order, as in training."""
        scores = np.repeat(self.initial_scores[:, None], len(features), axis=1)
        if offsets is not None:
            scores += offsets
        features = self.conventions.read(features, self.vocabularies)
        tiled, entries = self._divided(features)
        for rows, tile in features.tiles(self.slots[tiled], self.vocabularies):
            _add_trees(tile, tiled, entries, len(self.slots), self.walk, scores, rows.start)
        return scores

    def leaves(self, features: Features) -> np.ndarray:
        """float64 (trees, rows): the leaf that each row ends in, counted in its tree's preorder."""
        numbering = self.walk._replace(values=self.leaf_numbers)
        trees = np.zeros(len(self.walk.first_leaves))
        return replace(self, initial_scores=trees, walk=numbering).scores(features)

    def turns(self, features: Features) -> Iterator[tuple[slice, np.ndarray]]:
        """For runs of rows, uint64 (groups of 64 rows, splits): which would go left, if there."""
        features = self.conventions.read(features, self.vocabularies)
        tiled, entries = self._divided(features)
        for rows, tile in features.tiles(self.slots[tiled], self.vocabularies):
            words = np.empty((-(-len(tile) // _WORD), len(self.walk.places)), np.uint64)
            _find_turns(tile, tiled, entries, len(self.slots), self.walk, words, rows.start)
            yield rows, words

    def _divided(self, features: Features) -> tuple[np.ndarray, Entries]:
        """The places of the slots to read as tiles, and the entries of the rest."""
        if isinstance(features.numbers, DenseMatrix):
            none = Entries(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int64))
            return np.arange(len(self.slots)), none
        categorical = np.flatnonzero(np.isin(self.slots, list(self.vocabularies)))
        return categorical, features.numbers.restricted(SlotIndex(self.slots)).entries()


def _category_sides(ensemble: Ensemble) -> tuple[np.ndarray, np.ndarray]:
    features = ensemble.column("feature")
    starts, runs, used = np.full(len(features), -1), [np.empty(0, np.bool_)], 0
    for node, categories in enumerate(ensemble.nodes["categories"].to_pylist()):
        if categories is not None:
            runs.append(np.zeros(len(ensemble.vocabularies[features[node]]), np.bool_))
            runs[-1][categories] = True
            starts[node], used = used, used + len(runs[-1])
    return starts, np.concatenate(runs)


@helper
def _hold(tile: np.ndarray, places: np.ndarray, held: np.ndarray, missing: np.ndarray) -> None:
    """Transpose up to 64 rows into `held`, and note their missing values."""
    for row in range(uint64(len(tile))):
        for column in range(uint64(len(places))):
            held[uint64(places[column]) * uint64(_WORD) + row] = tile[row, column]
    for place in places:
        missing[place] = ~at_most_mask(held, uint64(place) * uint64(_WORD), np.inf)


@helper
def _scatter(
    entries: Entries, first: int, rows: int, held: np.ndarray, missing: np.ndarray, present: bool
) -> None:
    """As `_hold`, for sparse rows. Without `present`, it sets their entries back to zero."""
    values, places, offsets = entries
    for row in range(rows if len(offsets) else uint64(0)):
        for entry in range(uint64(offsets[first + row]), uint64(offsets[first + row + uint64(1)])):
            place, value = uint64(places[entry]), values[entry] if present else 0.0
            held[place * uint64(_WORD) + row] = value
            missing[place] = (
                missing[place] | uint64(value != value) << row if present else uint64(0)
            )


@helper
def _going_left(walk: _Walk, split: int, word: int, held: np.ndarray, missing: np.ndarray) -> int:
    place = uint64(walk.places[split])
    first, if_missing = place * uint64(_WORD), uint64(0) - uint64(walk.missing_left[split])
    left = missing[place] & if_missing
    if walk.side_starts[split] < 0:
        left |= at_most_mask(held, first, walk.thresholds[split])
        if split < uint64(walk.marked_splits):
            marked = at_most_mask(held, first, walk.missing_up_to)
            marked &= ~at_most_mask(held, first, walk.missing_above)
            left = left & ~marked | marked & if_missing
        return left
    present = word & ~missing[place]
    while present:
        row = lowest_bit(present)
        code = uint64(walk.side_starts[split] + int(held[first + row]))
        left |= uint64(walk.sides[code]) << row
        present &= present - uint64(1)
    return left


@kernel
def _add_trees(
    tile: np.ndarray,
    tiled: np.ndarray,
    entries: Entries,
    width: int,
    walk: _Walk,
    scores: np.ndarray,
    first_score: int,
) -> None:
    """Rows start in a tree's leftmost leaf, and each split moves those that go right."""
    held, missing = np.zeros(width * _WORD, np.float64), np.zeros(width, np.uint64)
    words, leaves = np.empty(len(walk.places) + 1, np.uint64), np.empty(_WORD, np.uint32)
    for first in range(0, len(tile), _WORD):
        start, count = uint64(first_score + first), uint64(min(_WORD, len(tile) - first))
        _scatter(entries, start, count, held, missing, True)
        _hold(tile[first : first + _WORD], tiled, held, missing)
        for tree in range(len(walk.first_leaves)):
            split, stop = uint64(walk.starts[tree]), uint64(walk.starts[tree + 1])
            words[split] = ~uint64(0) >> (uint64(_WORD) - count)
            fill_where(leaves, ~uint64(0), walk.first_leaves[tree])
            while split < stop:
                word = words[split]
                if not word:
                    split = uint64(walk.afters[split])
                    continue
                left = word & _going_left(walk, split, word, held, missing)
                words[walk.lefts[split]], words[walk.rights[split]] = left, word ^ left
                fill_where(leaves, word ^ left, walk.right_leaves[split])
                split += uint64(1)
            output = uint64(tree % len(scores))
            for row in range(count):
                scores[output, start + row] += walk.values[leaves[row]]
        _scatter(entries, start, count, held, missing, False)


@kernel
def _find_turns(
    tile: np.ndarray,
    tiled: np.ndarray,
    entries: Entries,
    width: int,
    walk: _Walk,
    words: np.ndarray,
    first_row: int,
) -> None:
    held, missing = np.zeros(width * _WORD, np.float64), np.zeros(width, np.uint64)
    for group in range(len(words)):
        own = tile[group * _WORD : (group + 1) * _WORD]
        start, count = uint64(first_row + group * _WORD), uint64(len(own))
        _scatter(entries, start, count, held, missing, True)
        _hold(own, tiled, held, missing)
        everyone = ~uint64(0) >> (uint64(_WORD) - count)
        for split in range(uint64(len(walk.places))):
            words[group, split] = _going_left(walk, split, everyone, held, missing)
        _scatter(entries, start, count, held, missing, False)
