"""Scoring a few rows, by walking down each tree. `masks.py` is faster for more of them.

A row takes one step in every tree before the next in any. A step has no branch, so the CPU overlaps
the trees' loads and mispredicts nothing. A node takes 16 bytes, and its left child follows it.

A *column* is a feature's index among those that the trees use. A category is its code.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import PromptKernel, choose
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.records import Uncached
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble

# A node's `kind` is its column times KINDS, plus these flags. A marked split takes the values in an
# imported model's `missing_range` as missing.
IS_LEAF, IS_CATEGORICAL, MISSING_LEFT, IS_MARKED, KINDS = 1, 2, 4, 8, 16
# A categorical split's `threshold` is where its bits start. A leaf's `right` is its own number.
_NODE = np.dtype([("threshold", np.float64), ("right", np.uint32), ("kind", np.uint32)], align=True)


@dataclass(frozen=True)
class FlatTrees(Uncached):
    """The trees' shapes and splits, without the values of their leaves."""

    nodes: np.ndarray  # in preorder
    roots: np.ndarray
    set_starts: np.ndarray  # where each categorical split's codes start, and where the last stop
    set_codes: np.ndarray  # the categories that go left, ascending within a set
    bit_starts: np.ndarray  # the same for bits, of which it has one for each known category
    missing_above: float  # The two give the `missing_range`.
    missing_up_to: float

    @classmethod
    def of(cls, ensemble: Ensemble, slots: np.ndarray) -> "FlatTrees":
        """Lay out the trees. `slots` are the features in use, in ascending order."""
        features, conventions = ensemble.column("feature"), ensemble.conventions
        is_leaf, (categorical, starts, codes) = features == LEAF, ensemble.category_sets
        missing_left = ensemble.nodes["missing_left"].to_numpy()
        kinds = slots.searchsorted(features) * KINDS + missing_left * MISSING_LEFT + is_leaf
        kinds[: ensemble.column("tree").searchsorted(conventions.missing_trees)] |= IS_MARKED
        kinds[categorical] = kinds[categorical] & ~IS_MARKED | IS_CATEGORICAL
        nodes = np.empty(len(features), _NODE)
        nodes["threshold"], nodes["kind"] = ensemble.column("threshold"), kinds
        sizes = np.array([len(ensemble.vocabularies.get(slot, ())) for slot in slots.tolist()], int)
        bit_starts = offsets_of(sizes[kinds[categorical] // KINDS])
        nodes["threshold"][categorical] = bit_starts[:-1]
        nodes["right"] = np.where(is_leaf, is_leaf.cumsum() - 1, ensemble.rights)
        return cls(nodes, ensemble.roots, starts, codes, bit_starts, *conventions.missing_range)

    def add(self, leaf_values: np.ndarray, tile: np.ndarray, scores: np.ndarray) -> None:
        """Add the leaves that `tile` (rows, columns) reaches to `scores` (outputs, rows)."""
        _walk(len(tile) * len(self.roots), *self._for_kernel, leaf_values, tile, scores)

    @cached_property
    def _for_kernel(self) -> tuple:
        places = np.repeat(self.bit_starts[:-1], np.diff(self.set_starts)) + self.set_codes
        bits = np.zeros(self.bit_starts[-1] // 8 + 1, np.uint8)
        np.add.at(bits, places >> 3, (1 << (places & 7)).astype(np.uint8))
        return self.nodes, self.roots, bits, self.missing_above, self.missing_up_to


@PromptKernel
def _walk(
    nodes: np.ndarray,
    roots: np.ndarray,
    left_bits: np.ndarray,
    missing_above: float,
    missing_up_to: float,
    leaf_values: np.ndarray,
    tile: np.ndarray,
    scores: np.ndarray,
) -> None:
    reached, walking = np.empty(len(roots), np.uint64), np.empty(len(roots), np.uint64)
    for row in range(len(tile)):
        for tree in range(len(roots)):
            reached[tree], walking[tree] = roots[tree], tree
        count = uint64(len(roots) if tile.shape[1] else 0)  # Without columns there are only leaves.
        while count:
            unfinished = uint64(0)
            for place in range(count):
                current = walking[place]
                index = uint64(reached[current])
                threshold, kind = nodes[index]["threshold"], uint64(nodes[index]["kind"])
                value = tile[row, kind // uint64(KINDS)]
                is_marked = (value <= missing_up_to) & (not value <= missing_above)
                is_missing = (value != value) | (is_marked & (kind & uint64(IS_MARKED) != 0))
                is_category = (kind & uint64(IS_CATEGORICAL) != 0) & (value == value)
                bit = uint64(int(choose(is_category, threshold + value, 0.0)))
                is_listed = left_bits[bit >> uint64(3)] >> (bit & uint64(7)) & uint64(1) != 0
                goes_left = choose(is_category, is_listed, value <= threshold)
                goes_left = choose(is_missing, kind & uint64(MISSING_LEFT) != 0, goes_left)
                child = choose(goes_left, index + uint64(1), uint64(nodes[index]["right"]))
                is_split = kind & uint64(IS_LEAF) == 0
                reached[current], walking[unfinished] = choose(is_split, child, index), current
                unfinished += uint64(is_split)
            count = unfinished
        output = 0
        for tree in range(len(roots)):
            scores[output, row] += leaf_values[nodes[reached[tree]]["right"]]
            output = output + 1 if output + 1 < len(scores) else 0
