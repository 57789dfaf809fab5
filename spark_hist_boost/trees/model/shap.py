"""Exact TreeSHAP, with the training rows' counts as the background.

Seen from a leaf, a feature has a share `z` of the rows that its splits let pass, and `o`, which is
1 if they let the explained row pass. Its Shapley value is the leaf's value times

    (o - z) * the integral over t in [0, 1] of the other features' product of (z * (1 - t) + o * t).

That is a polynomial, so a few Gauss points integrate it exactly. Leaves share their products on the
way down the tree and their sums on the way up, so a row costs nodes times points.

A split on a derived feature is one more split on its source, so the values are exact for the input.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import Features
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble
from spark_hist_boost.trees.model.predictor import Predictor

# At an edge, the splits on its feature have turned the row away earlier, or do so here, or pass it.
_GONE, _STOPPED, _PASSES = range(3)
_LEAST_COVER = 1e-30  # Covers stand in for the counts that XGBoost's models lack.
_LANES = 4  # The Gauss points come in whole SIMD vectors.


class _Edges(NamedTuple):
    """The edge that leads to each node, in arrays by node. A root's entries are not read."""

    starts: np.ndarray  # by tree: its root; then the number of nodes
    parents: np.ndarray
    splits: np.ndarray  # the parent, as a split
    columns: np.ndarray  # the index of the parent's feature among those in use
    earlier: np.ndarray  # the last edge above with the same feature; else the root
    values: np.ndarray  # 0 except in a leaf
    factors: np.ndarray  # (nodes, 3, points): what the product is multiplied by
    weights: np.ndarray  # (nodes, 3, points): what the sum below adds to the feature's value


@dataclass(frozen=True)
class Explainer:
    """An ensemble with the tables from which its SHAP values are computed."""

    predictor: Predictor
    slots: np.ndarray  # the input slots in use, ascending
    edges: _Edges
    biases: np.ndarray  # by output: the mean score of the training rows

    @classmethod
    def of(cls, ensemble: Ensemble, predictor: Predictor) -> "Explainer":
        features, trees, rows = ensemble.sources, ensemble.column("tree"), ensemble.column("rows")
        slots = np.unique(features[features != LEAF])
        # Each tree is checked for counts, since our trees may follow imported ones.
        counted = rows[ensemble.roots][trees] > 0
        rows = np.where(counted, rows, np.maximum(ensemble.column("cover"), _LEAST_COVER))
        parents, earlier, shares, most_features = _paths(ensemble, rows.tolist())
        values = np.where(features == LEAF, ensemble.column("value"), 0.0)
        edges = _Edges(
            np.append(ensemble.roots, len(features)),
            parents,
            offsets_of(features != LEAF)[parents],
            slots.searchsorted(features[parents]),
            earlier,
            values,
            *_tables(shares[:, None], shares[earlier, None], most_features),
        )
        means = values * (rows / rows[ensemble.roots][trees])
        outputs = len(ensemble.initial_scores)
        biases = ensemble.initial_scores + np.bincount(trees % outputs, means, outputs)
        return cls(predictor, slots, edges, biases)

    def contributions(self, features: Features) -> np.ndarray:
        """Return (rows, outputs, features in use + 1). With the bias last, each sums to a score."""
        out = np.zeros((len(features), len(self.biases), len(self.slots) + 1))
        out[:, :, -1] = self.biases
        for rows, turns in self.predictor.turns(features):
            _add_contributions(turns, self.edges, out[rows])
        return out


def _paths(ensemble: Ensemble, rows: list) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return each edge's parent, `earlier` edge and `z`, and the most features on any path."""
    features = ensemble.sources.tolist()
    rights, count = ensemble.rights.tolist(), len(features)
    parents, earlier, shares, most = list(range(count)), list(range(count)), [1.0] * count, 0
    for root in ensemble.roots.tolist():
        stack: list[tuple[int, dict[int, int]]] = [(root, {})]  # with each feature's last edge
        while stack:
            node, last = stack.pop()
            most = max(most, len(last))
            for child in (node + 1, rights[node]) if features[node] != LEAF else ():
                parents[child], earlier[child] = node, last.get(features[node], root)
                shares[child] = shares[earlier[child]] * rows[child] / rows[node]
                stack.append((child, last | {features[node]: child}))
    return np.array(parents, np.int64), np.array(earlier, np.int64), np.array(shares), most


def _tables(z: np.ndarray, earlier_z: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `factors` and `weights`. An edge swaps its feature's earlier term for its own."""
    points, weights = np.polynomial.legendre.leggauss(_LANES * (degree // (2 * _LANES) + 1))
    t = (points + 1) / 2
    before, stopped, passes = earlier_z * (1 - t) + t, z * (1 - t), z * (1 - t) + t
    undone, ones = (1 - earlier_z) / before, np.ones_like(passes)
    factors = z / earlier_z * ones, stopped / before, passes / before
    terms = 0 * ones, -z / stopped - undone, (1 - z) / passes - undone
    return np.stack(factors, axis=1), np.stack(terms, axis=1) * (weights / 2)


@kernel
def _add_contributions(turns: np.ndarray, edges: _Edges, out: np.ndarray) -> None:
    """Add to `out` (rows, outputs, columns), given the decisions from `Predictor.turns`.

    Nodes are in preorder, so the forward pass meets a parent before its children, and the backward
    pass after them. The work arrays are indexed by a node's offset from its root.
    """
    points, largest = uint64(edges.factors.shape[2]), 0
    for tree in range(len(edges.starts) - 1):
        largest = max(largest, edges.starts[tree + 1] - edges.starts[tree])
    products, sums = np.ones((largest, int(points))), np.zeros((largest, int(points)))
    states = np.full(largest, _PASSES, np.uint8)
    for tree in range(len(edges.starts) - 1):
        root, size = uint64(edges.starts[tree]), uint64(edges.starts[tree + 1] - edges.starts[tree])
        output = uint64(tree % out.shape[1])
        for row in range(uint64(len(out))):
            for local in range(uint64(1), size):
                node = root + local
                parent = uint64(edges.parents[node]) - root
                word = turns[uint64(edges.splits[node]), row >> uint64(6)]
                follows = (word >> (row & uint64(63)) & uint64(1)) == (local == parent + uint64(1))
                arrives = states[uint64(edges.earlier[node]) - root] == _PASSES
                states[local] = arrives * (_STOPPED + follows)
                for point in range(points):
                    product = products[parent, point] * edges.factors[node, states[local], point]
                    products[local, point], sums[local, point] = (
                        product,
                        product * edges.values[node],
                    )
            for step in range(uint64(1), size):
                local = size - step
                node, total = root + local, 0.0
                parent = uint64(edges.parents[node]) - root
                for point in range(points):
                    total += sums[local, point] * edges.weights[node, states[local], point]
                    sums[parent, point] += sums[local, point]
                out[row, output, uint64(edges.columns[node])] += total
