"""Scoring rows with an ensemble. Rows go down a tree 64 at a time, as the bits of a word.

A split compares all 64 values in a few vector instructions and parts the word in two, which is
several times faster than a branch or a chain of loads for each row.

The kernels transpose each group of rows into `group`, where `group[column * 64 + row]` is a value
or a category's index, and `missing[column]` has a bit for each row that lacks one. A *column* is a
feature's index among those that the trees use.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import at_most_mask, fill_where, helper, kernel, lowest_bit
from spark_hist_boost.data.arrays import SlotIndex, offsets_of
from spark_hist_boost.data.derived import Derived
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, Entries
from spark_hist_boost.trees.model.ensemble import LEAF, Conventions, Ensemble

_WORD = 64


class _FlatTrees(NamedTuple):
    """The trees' splits in preorder, for the kernels. Arrays are by split, except where said."""

    starts: np.ndarray  # by tree: its first split; then the number of splits
    first_leaves: np.ndarray  # by tree: its leftmost leaf, as a node
    values: np.ndarray  # by node
    columns: np.ndarray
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
    def of(cls, ensemble: Ensemble, slots: np.ndarray) -> "_FlatTrees":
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
    """An ensemble laid out for scoring."""

    slots: np.ndarray  # the features in use, ascending
    vocabularies: dict[int, pa.Array]
    initial_scores: np.ndarray
    trees: _FlatTrees
    leaf_numbers: np.ndarray  # by node: the leaves before it in its tree
    conventions: Conventions
    derived: Derived

    @classmethod
    def of(cls, ensemble: Ensemble) -> "Predictor":
        features = ensemble.column("feature")
        slots = np.unique(features[features != LEAF])
        before = offsets_of(features == LEAF)
        numbers = (before[:-1] - before[ensemble.roots][ensemble.column("tree")]).astype(float)
        trees, scores = _FlatTrees.of(ensemble, slots), ensemble.initial_scores
        reading = ensemble.conventions, ensemble.derived
        return cls(slots, ensemble.vocabularies, scores, trees, numbers, *reading)

    def scores(self, features: Features, offsets: np.ndarray | None = None) -> np.ndarray:
        """Return float64 (outputs, rows). Offsets and trees are added in training's order."""
        scores = np.repeat(self.initial_scores[:, None], len(features), axis=1)
        if offsets is not None:
            scores += offsets
        features = self._read(features)
        tiled, entries = self._layout(features)
        for rows, tile in features.tiles(self.slots[tiled], self.vocabularies):
            _add_trees(tile, tiled, entries, len(self.slots), self.trees, scores, rows.start)
        return scores

    def leaves(self, features: Features) -> np.ndarray:
        """Return float64 (trees, rows): each row's leaf, counted from the left of its tree."""
        # Each tree gets an output of its own, and each leaf has its number as its value.
        numbering = self.trees._replace(values=self.leaf_numbers)
        zeros = np.zeros(len(self.trees.first_leaves))
        return replace(self, initial_scores=zeros, trees=numbering).scores(features)

    def turns(self, features: Features) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of rows, with uint64 (groups, splits): the rows that would go left."""
        features = self._read(features)
        tiled, entries = self._layout(features)
        for rows, tile in features.tiles(self.slots[tiled], self.vocabularies):
            words = np.empty((-(-len(tile) // _WORD), len(self.trees.columns)), np.uint64)
            _find_turns(tile, tiled, entries, len(self.slots), self.trees, words, rows.start)
            yield rows, words

    def _read(self, features: Features) -> Features:
        return self.conventions.read(self.derived.extend(features), self.vocabularies)

    def _layout(self, features: Features) -> tuple[np.ndarray, Entries]:
        """Return the columns to read as dense tiles, and the sparse entries of the rest."""
        if isinstance(features.numbers, DenseMatrix):
            none = Entries(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int64))
            return np.arange(len(self.slots)), none
        categorical = np.flatnonzero(np.isin(self.slots, list(self.vocabularies)))
        return categorical, features.numbers.restricted(SlotIndex(self.slots)).entries()


def _category_sides(ensemble: Ensemble) -> tuple[np.ndarray, np.ndarray]:
    """Return `side_starts` by node, and `sides`."""
    features = ensemble.column("feature")
    starts, runs, used = np.full(len(features), -1), [np.empty(0, np.bool_)], 0
    for node, categories in enumerate(ensemble.nodes["categories"].to_pylist()):
        if categories is not None:
            runs.append(np.zeros(len(ensemble.vocabularies[features[node]]), np.bool_))
            runs[-1][categories] = True
            starts[node], used = used, used + len(runs[-1])
    return starts, np.concatenate(runs)


@helper
def _load_dense(
    tile: np.ndarray, columns: np.ndarray, group: np.ndarray, missing: np.ndarray
) -> None:
    """Transpose up to 64 rows into the given columns of `group`, and note their missing values."""
    for row in range(uint64(len(tile))):
        for given in range(uint64(len(columns))):
            group[uint64(columns[given]) * uint64(_WORD) + row] = tile[row, given]
    for column in columns:
        missing[column] = ~at_most_mask(group, uint64(column) * uint64(_WORD), np.inf)


@helper
def _load_sparse(
    entries: Entries, first: int, rows: int, group: np.ndarray, missing: np.ndarray, present: bool
) -> None:
    """Put sparse rows into `group`, which holds zeros. Without `present`, take them out again."""
    values, columns, offsets = entries
    for row in range(rows if len(offsets) else uint64(0)):
        for entry in range(uint64(offsets[first + row]), uint64(offsets[first + row + uint64(1)])):
            column, value = uint64(columns[entry]), values[entry] if present else 0.0
            group[column * uint64(_WORD) + row] = value
            missing[column] = (
                missing[column] | uint64(value != value) << row if present else uint64(0)
            )


@helper
def _going_left(
    trees: _FlatTrees, split: int, word: int, group: np.ndarray, missing: np.ndarray
) -> int:
    """Return the rows that go left. Only the bits that are set in `word` are meaningful."""
    column = uint64(trees.columns[split])
    first, if_missing = column * uint64(_WORD), uint64(0) - uint64(trees.missing_left[split])
    left = missing[column] & if_missing
    if trees.side_starts[split] < 0:
        left |= at_most_mask(group, first, trees.thresholds[split])
        if split < uint64(trees.marked_splits):
            marked = at_most_mask(group, first, trees.missing_up_to)
            marked &= ~at_most_mask(group, first, trees.missing_above)
            left = left & ~marked | marked & if_missing
        return left
    present = word & ~missing[column]
    while present:
        row = lowest_bit(present)
        code = uint64(trees.side_starts[split] + int(group[first + row]))
        left |= uint64(trees.sides[code]) << row
        present &= present - uint64(1)
    return left


@kernel
def _add_trees(
    tile: np.ndarray,
    tiled: np.ndarray,
    entries: Entries,
    width: int,
    trees: _FlatTrees,
    scores: np.ndarray,
    first_score: int,
) -> None:
    """Add the trees' values for a tile of rows to `scores` (outputs, rows), from `first_score` on.

    `tile` is (rows, len(tiled)), and `width` counts all columns. Rows start in a tree's leftmost
    leaf, and each split moves those that go right. `words[split]` holds the rows that reach it.
    """
    group, missing = np.zeros(width * _WORD, np.float64), np.zeros(width, np.uint64)
    words, leaves = np.empty(len(trees.columns) + 1, np.uint64), np.empty(_WORD, np.uint32)
    for first in range(0, len(tile), _WORD):
        start, count = uint64(first_score + first), uint64(min(_WORD, len(tile) - first))
        _load_sparse(entries, start, count, group, missing, True)
        _load_dense(tile[first : first + _WORD], tiled, group, missing)
        for tree in range(len(trees.first_leaves)):
            split, stop = uint64(trees.starts[tree]), uint64(trees.starts[tree + 1])
            words[split] = ~uint64(0) >> (uint64(_WORD) - count)
            fill_where(leaves, ~uint64(0), trees.first_leaves[tree])
            while split < stop:
                word = words[split]
                if not word:
                    split = uint64(trees.afters[split])
                    continue
                left = word & _going_left(trees, split, word, group, missing)
                words[trees.lefts[split]], words[trees.rights[split]] = left, word ^ left
                fill_where(leaves, word ^ left, trees.right_leaves[split])
                split += uint64(1)
            output = uint64(tree % len(scores))
            for row in range(count):
                scores[output, start + row] += trees.values[leaves[row]]
        _load_sparse(entries, start, count, group, missing, False)


@kernel
def _find_turns(
    tile: np.ndarray,
    tiled: np.ndarray,
    entries: Entries,
    width: int,
    trees: _FlatTrees,
    words: np.ndarray,
    first_row: int,
) -> None:
    """Fill `words` (groups, splits) with every split's decisions, for rows as in `_add_trees`."""
    group, missing = np.zeros(width * _WORD, np.float64), np.zeros(width, np.uint64)
    for number in range(len(words)):
        rows = tile[number * _WORD : (number + 1) * _WORD]
        start, count = uint64(first_row + number * _WORD), uint64(len(rows))
        _load_sparse(entries, start, count, group, missing, True)
        _load_dense(rows, tiled, group, missing)
        all_rows = ~uint64(0) >> (uint64(_WORD) - count)
        for split in range(uint64(len(trees.columns))):
            words[number, split] = _going_left(trees, split, all_rows, group, missing)
        _load_sparse(entries, start, count, group, missing, False)
