"""Scoring. Rows go down a tree 64 at a time, as the bits of a word.

A split compares all 64 values in a few vector instructions and parts the word in two, which is
several times faster than a branch or a chain of loads for each row.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import at_most_mask, helper, kernel, lowest_bit
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, Entries
from spark_hist_boost.data.slots import SlotIndex
from spark_hist_boost.trees.ensemble import LEAF, Ensemble

_WORD = 64


@dataclass(frozen=True)
class Predictor:
    """An ensemble laid out for the kernel. Arrays by node, except where said."""

    slots: np.ndarray  # the features in use
    vocabularies: dict[int, pa.Array]
    initial_scores: np.ndarray
    roots: np.ndarray  # by tree
    depth: int  # of the deepest leaf
    places: np.ndarray  # of the feature, in `slots`
    rights: np.ndarray  # -1 in a leaf; the left child is the next node
    numbers: np.ndarray  # a split's threshold, or a leaf's value
    missing_left: np.ndarray
    side_starts: np.ndarray  # where a categorical split's run of `sides` starts; else -1
    sides: np.ndarray  # for each category of a vocabulary, whether it goes left

    @classmethod
    def of(cls, ensemble: Ensemble) -> "Predictor":
        features, (rights, depths) = ensemble.column("feature"), ensemble.links
        slots = np.unique(features[features != LEAF])
        return cls(
            slots,
            ensemble.vocabularies,
            ensemble.initial_scores,
            ensemble.roots,
            int(depths.max(initial=0)),
            np.searchsorted(slots, features),
            rights,
            np.where(features == LEAF, ensemble.column("value"), ensemble.column("threshold")),
            ensemble.column("missing_left").copy(),
            *_category_sides(ensemble),
        )

    def scores(self, features: Features) -> np.ndarray:
        """float64 (outputs, rows). Trees are added in order, just as in training."""
        scores = np.repeat(self.initial_scores[:, None], len(features), axis=1)
        nodes = self.places, self.rights, self.numbers, self.missing_left, self.side_starts
        tiled, entries = self._divided(features)
        for rows, tile in features.tiles(self.slots[tiled], self.vocabularies):
            values = tile, tiled, entries, len(self.slots)
            _add_trees(*values, self.roots, self.depth, *nodes, self.sides, scores, rows.start)
        return scores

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


@kernel
def _add_trees(
    tile: np.ndarray,
    tiled: np.ndarray,
    entries: Entries,
    width: int,
    roots: np.ndarray,
    depth: int,
    places: np.ndarray,
    rights: np.ndarray,
    numbers: np.ndarray,
    missing_left: np.ndarray,
    side_starts: np.ndarray,
    sides: np.ndarray,
    scores: np.ndarray,
    first_score: int,
) -> None:
    held, missing = np.zeros(width * _WORD, np.float64), np.zeros(width, np.uint64)
    nodes, words = np.empty(depth + 2, np.uint64), np.empty(depth + 2, np.uint64)  # a stack
    one = uint64(1)
    for first in range(0, len(tile), _WORD):
        start, count = uint64(first_score + first), uint64(min(_WORD, len(tile) - first))
        everyone = ~uint64(0) >> (uint64(_WORD) - count)
        _scatter(entries, start, count, held, missing, True)
        _hold(tile[first : first + _WORD], tiled, held, missing)
        for tree in range(len(roots)):
            output = uint64(tree % len(scores))
            nodes[0], words[0], top = roots[tree], everyone, one
            while top:
                top -= one
                node, word = nodes[top], words[top]
                if rights[node] < 0:
                    value = numbers[node]
                    while word:
                        scores[output, start + lowest_bit(word)] += value
                        word &= word - one
                    continue
                place = uint64(places[node])
                left = missing[place] if missing_left[node] else uint64(0)
                if side_starts[node] < 0:
                    left |= at_most_mask(held, place * uint64(_WORD), numbers[node])
                else:
                    present = word & ~missing[place]
                    while present:
                        row = lowest_bit(present)
                        code = uint64(side_starts[node] + int(held[place * uint64(_WORD) + row]))
                        left |= uint64(sides[code]) << row
                        present &= present - one
                nodes[top], words[top] = rights[node], word & ~left
                top += uint64(words[top] != 0)
                nodes[top], words[top] = node + one, word & left
                top += uint64(words[top] != 0)
        _scatter(entries, start, count, held, missing, False)
