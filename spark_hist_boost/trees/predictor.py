"""Scoring. Many rows step down a tree together, so no row waits on its own loads or branches."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.features import Features
from spark_hist_boost.trees.ensemble import LEAF, Ensemble

_ROWS_TOGETHER = 64


@dataclass(frozen=True)
class Predictor:
    """An ensemble laid out for the kernel. Arrays by node, except where said."""

    slots: np.ndarray  # the features in use
    vocabularies: dict[int, pa.Array]
    initial_scores: np.ndarray
    roots: np.ndarray  # by tree
    depths: np.ndarray  # by tree
    sources: np.ndarray  # 2 * the feature's place in `slots`, plus 1 if missing goes left
    thresholds: np.ndarray
    children: np.ndarray  # (nodes, 2); a leaf is its own children
    values: np.ndarray
    side_starts: np.ndarray  # where a categorical split's run of `sides` starts; else 0
    sides: np.ndarray  # for missing, then for each category: 1 if it goes right

    @classmethod
    def of(cls, ensemble: Ensemble) -> "Predictor":
        features, (right, depth) = ensemble.column("feature"), ensemble.links
        leaves, own = features == LEAF, np.arange(len(features))
        slots = np.unique(features[~leaves])
        children = np.stack([np.where(leaves, own, own + 1), np.where(leaves, own, right)], axis=1)
        sources = 2 * np.searchsorted(slots, features) + ensemble.column("missing_left")
        return cls(
            slots,
            ensemble.vocabularies,
            ensemble.initial_scores,
            ensemble.roots,
            np.maximum.reduceat(depth, ensemble.roots),
            sources.astype(np.uint32),
            ensemble.column("threshold").copy(),
            children.astype(np.uint32),
            ensemble.column("value").copy(),
            *_category_sides(ensemble),
        )

    def scores(self, features: Features) -> np.ndarray:
        """float64 (outputs, rows). Trees are added in order, just as in training."""
        scores = np.repeat(self.initial_scores[:, None], len(features), axis=1)
        for rows, tile in features.tiles(self.slots, self.vocabularies):
            _add_trees(
                tile,
                self.roots,
                self.depths,
                self.sources,
                self.thresholds,
                self.children.reshape(-1),
                self.values,
                self.side_starts,
                self.sides,
                scores,
                rows.start,
            )
        return scores


def _category_sides(ensemble: Ensemble) -> tuple[np.ndarray, np.ndarray]:
    features, missing_left = ensemble.column("feature"), ensemble.column("missing_left")
    starts, runs, used = np.zeros(len(features), np.uint64), [np.zeros(1, np.uint8)], 1
    for node, categories in enumerate(ensemble.nodes["categories"].to_pylist()):
        if categories is not None:
            run = np.ones(1 + len(ensemble.vocabularies[features[node]]), np.uint8)
            run[0] = not missing_left[node]
            run[1:][categories] = 0
            runs.append(run)
            starts[node], used = used, used + len(run)
    return starts, np.concatenate(runs)


@kernel
def _add_trees(
    tile: np.ndarray,
    roots: np.ndarray,
    depths: np.ndarray,
    sources: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    side_starts: np.ndarray,
    sides: np.ndarray,
    scores: np.ndarray,
    first_score: int,
) -> None:
    # Each feature is held twice: with NaN, which fails `<=` and goes right, and with -inf.
    together = uint64(_ROWS_TOGETHER)
    held = np.zeros(2 * tile.shape[1] * _ROWS_TOGETHER, np.float64)
    nodes = np.empty(_ROWS_TOGETHER, np.uint32)
    for first in range(0, tile.shape[0], _ROWS_TOGETHER):
        rows = uint64(min(_ROWS_TOGETHER, tile.shape[0] - first))
        for row in range(rows):
            for place in range(uint64(tile.shape[1])):
                value = tile[uint64(first) + row, place]
                held[uint64(2) * place * together + row] = value
                held[(uint64(2) * place + uint64(1)) * together + row] = (
                    value if value == value else -np.inf
                )
        for tree in range(len(roots)):
            for row in range(rows):
                nodes[row] = roots[tree]
            for _ in range(depths[tree]):
                for row in range(rows):
                    node = uint64(nodes[row])
                    value = held[uint64(sources[node]) * together + row]
                    if len(sides) > 1 and side_starts[node]:
                        code = uint64(value + 1.0) if value >= 0.0 else uint64(0)
                        right = uint64(sides[side_starts[node] + code])
                    else:
                        right = uint64(not value <= thresholds[node])
                    nodes[row] = children[uint64(2) * node + right]
            output = scores[tree % len(scores), first_score + first :]
            for row in range(rows):
                output[row] += values[nodes[row]]
