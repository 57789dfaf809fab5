"""Scoring a few rows, by walking down each tree. `masks.py` is faster for more of them.

A node takes 16 bytes, and its left child follows it, so a path touches few lines of the cache. A
*column* is a feature's index among those that the trees use. A category is its code.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import PromptKernel, helper
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble

# A node's `kind` is its column times KINDS, plus these flags. A marked split takes the values in an
# imported model's `missing_range` as missing.
IS_LEAF, IS_CATEGORICAL, MISSING_LEFT, IS_MARKED, KINDS = 1, 2, 4, 8, 16
# A categorical split's `threshold` is the number of its set. A leaf's `right` is its own number.
_NODE = np.dtype([("threshold", np.float64), ("right", np.uint32), ("kind", np.uint32)], align=True)


class FlatTrees(NamedTuple):
    """The trees' shapes and splits, without the values of their leaves."""

    nodes: np.ndarray  # in preorder
    roots: np.ndarray
    set_starts: np.ndarray  # where each set starts in `set_codes`, and then where the last stops
    set_codes: np.ndarray  # the categories that go left, ascending within a set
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
        nodes["threshold"][categorical] = np.arange(len(categorical))
        nodes["right"] = np.where(is_leaf, is_leaf.cumsum() - 1, ensemble.rights)
        return cls(nodes, ensemble.roots, starts, codes, *conventions.missing_range)

    def add(self, leaf_values: np.ndarray, tile: np.ndarray, scores: np.ndarray) -> None:
        """Add the leaves that `tile` (rows, columns) reaches to `scores` (outputs, rows)."""
        _walk(len(tile) * len(self.roots), *self, leaf_values, tile, scores)


@helper
def _is_among(code: int, codes: np.ndarray, start: int, stop: int) -> bool:
    while start < stop:
        middle = (start + stop) >> 1
        if codes[uint64(middle)] == code:
            return True
        start, stop = (middle + 1, stop) if codes[uint64(middle)] < code else (start, middle)
    return False


@PromptKernel
def _walk(
    nodes: np.ndarray,
    roots: np.ndarray,
    set_starts: np.ndarray,
    set_codes: np.ndarray,
    missing_above: float,
    missing_up_to: float,
    leaf_values: np.ndarray,
    tile: np.ndarray,
    scores: np.ndarray,
) -> None:
    for tree in range(len(roots)):
        output = uint64(tree % len(scores))
        for row in range(len(tile)):
            index = uint64(roots[tree])
            node = nodes[index]
            kind = int(node["kind"])
            while not kind & IS_LEAF:
                value = tile[row, uint64(kind // KINDS)]
                is_marked = kind & IS_MARKED and missing_up_to >= value
                if value != value or (is_marked and not value <= missing_above):
                    goes_left = kind & MISSING_LEFT != 0
                elif kind & IS_CATEGORICAL:
                    number = int(node["threshold"])
                    start, stop = set_starts[number], set_starts[number + 1]
                    goes_left = _is_among(int(value), set_codes, start, stop)
                else:
                    goes_left = value <= node["threshold"]
                index = index + uint64(1) if goes_left else uint64(node["right"])
                node = nodes[index]
                kind = int(node["kind"])
            scores[output, row] += leaf_values[node["right"]]
