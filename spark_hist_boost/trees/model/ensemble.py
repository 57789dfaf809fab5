"""Trained trees, in the features' own values. Nothing here knows of bins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.trees.model.conventions import Conventions

LEAF = -1


class TreeNode(NamedTuple):
    tree: int  # it adds to output `tree % outputs`
    value: float  # what it would add as a leaf, with the step size applied
    cover: float
    rows: int
    feature: int = LEAF
    gain: float = 0.0
    missing_left: bool = False
    threshold: float | None = None  # values up to and including it go left
    categories: list[int] | None = None  # places in the vocabulary that go left


NODE_SCHEMA = pa.schema(
    {
        "tree": pa.int32(),
        "value": pa.float64(),
        "cover": pa.float64(),
        "rows": pa.int64(),
        "feature": pa.int32(),
        "gain": pa.float64(),
        "missing_left": pa.bool_(),
        "threshold": pa.float64(),
        "categories": pa.list_(pa.int32()),
    }
)


def node_table(nodes: Sequence[TreeNode]) -> pa.Table:
    return pa.Table.from_pylist([node._asdict() for node in nodes], NODE_SCHEMA)


@dataclass(frozen=True)
class Ensemble:
    nodes: pa.Table  # NODE_SCHEMA; tree after tree, each in preorder, which fixes its shape
    initial_scores: np.ndarray  # one for each output
    vocabularies: dict[int, pa.Array]  # the known categories, by slot; others count as missing
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def of(
        cls,
        nodes: Sequence[TreeNode],
        initial_scores: np.ndarray,
        vocabularies: Mapping[int, pa.Array],
    ) -> "Ensemble":
        return cls.of_table(node_table(nodes), initial_scores, vocabularies)

    @classmethod
    def of_table(
        cls, nodes: pa.Table, initial_scores: np.ndarray, vocabularies: Mapping[int, pa.Array]
    ) -> "Ensemble":
        """It keeps only the vocabularies that a split needs."""
        used = set(nodes["feature"].unique().to_pylist())
        return cls(nodes, initial_scores, {s: v for s, v in vocabularies.items() if s in used})

    def column(self, name: str) -> np.ndarray:
        return self.nodes[name].to_numpy()

    @cached_property
    def roots(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.column("tree"), prepend=-1))

    @cached_property
    def links(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's right child (-1 for a leaf) and depth. A left child follows its parent."""
        right, depth = [-1] * len(self.nodes), [0] * len(self.nodes)
        waiting: list[int] = []  # splits whose right child is still to come
        after_split = False
        for node, is_split in enumerate((self.column("feature") != LEAF).tolist()):
            if after_split:
                depth[node] = depth[node - 1] + 1
            elif waiting:
                parent = waiting.pop()
                right[parent], depth[node] = node, depth[parent] + 1
            if is_split:
                waiting.append(node)
            after_split = is_split
        return np.array(right, np.int64), np.array(depth, np.int64)

    def is_sound(self, width: int) -> bool:
        """Whether these are whole trees over `width` features, which a kernel can walk safely."""
        features, trees = self.column("feature"), self.column("tree")
        open_places = np.cumsum(np.where(features == LEAF, -1, 1))  # -(t + 1) where tree t ends
        ended = -np.minimum.accumulate(np.append(0, open_places))
        categories = self.nodes["categories"].to_pylist()
        return (
            np.array_equal(trees, ended[:-1])
            and ended[-1] == len(self.roots)
            and len(self.roots) % len(self.initial_scores) == 0
            and bool(((features >= LEAF) & (features < width)).all())
            and set(self.vocabularies) <= set(features.tolist())
            and all(map(self._has_sound_categories, features.tolist(), categories))
        )

    def _has_sound_categories(self, slot: int, places: list[int] | None) -> bool:
        if slot not in self.vocabularies or places is None:
            return slot not in self.vocabularies and places is None
        return all(0 <= place < len(self.vocabularies[slot]) for place in places)

    def thresholds_of(self, slot: int) -> np.ndarray:
        """Ascending. No split tells two values apart that have none of these between them."""
        return np.unique(self.column("threshold")[self.column("feature") == slot])

    def gain_by_feature(self) -> dict[int, float]:
        features = self.column("feature")
        splits = features != LEAF
        slots, places = np.unique(features[splits], return_inverse=True)
        gains = np.bincount(places, self.column("gain")[splits])
        return dict(zip(slots.tolist(), gains.tolist(), strict=True))
