"""The finished iterations, as updates from which a new shard gets its scores, and as nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.trees.model.ensemble import LEAF, NODE_SCHEMA, TreeNode, node_table
from spark_hist_boost.trees.train.protocol import Update

_SET_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(
    axis=1, dtype=np.uint8
)


@dataclass
class History:
    """Under the column learner an update has bits for every row, so saved scores replace them."""

    scores: np.ndarray  # (outputs, rows); with no rows until some are saved
    saved_after: int = 0  # the iterations that `scores` include
    updates: list[Update] = field(default_factory=list)  # the later ones

    @property
    def iterations(self) -> int:
        return self.saved_after + len(self.updates)

    def packed(self) -> Message:
        sizes = np.array([list(map(len, update)) for update in self.updates], np.int64)
        joined = map(np.concatenate, zip(*self.updates, strict=True))
        return {
            "scores": self.scores,
            "saved_after": np.array(self.saved_after),
            "sizes": sizes.reshape(-1, len(Update._fields)),
            **dict(zip(Update._fields, joined, strict=False)),
        }

    @classmethod
    def unpacked(cls, message: Message) -> "History":
        updates = []
        if len(message["sizes"]):
            ends = zip(Update._fields, np.cumsum(message["sizes"], axis=0)[:-1].T, strict=True)
            updates = list(map(Update, *(np.split(message[name], own) for name, own in ends)))
        return cls(message["scores"], int(message["saved_after"]), updates)


class NodeTable:
    """The model's nodes. They are put in the features' own values only when they are asked for."""

    def __init__(self, bins: Bins, nodes: Sequence[TreeNode] = ()) -> None:
        self._bins, self._table, self._count = bins, node_table(nodes), len(nodes)
        self._binned: list[tuple[np.ndarray, np.ndarray]] = []
        last = (node for node in nodes if node.tree == nodes[-1].tree and node.feature == LEAF)
        self.last_leaves = np.array([node.value for node in last])

    def __len__(self) -> int:
        return self._count

    def add(self, first_tree: int, nodes: np.ndarray, masks: np.ndarray) -> None:
        """As an `Outcome` has them."""
        nodes = nodes.copy()
        nodes["tree"] += first_tree
        self._binned.append((nodes, masks))
        self._count, self.last_leaves = (
            self._count + len(nodes),
            nodes["value"][nodes["column"] < 0],
        )

    def table(self) -> pa.Table:
        if self._binned:
            new = self._in_values(*map(np.concatenate, zip(*self._binned, strict=True)))
            self._table, self._binned = pa.concat_tables([self._table, new]).combine_chunks(), []
        return self._table

    def _in_values(self, nodes: np.ndarray, masks: np.ndarray) -> pa.Table:
        bins, is_split = self._bins, nodes["column"] >= 0
        is_categorical = np.isin(nodes["column"], bins.categorical)
        missing_left, others_left = np.zeros(len(nodes), np.bool_), np.zeros(len(nodes), np.int64)
        missing_left[is_split] = masks[:, 0] >> 7
        others_left[is_split] = (
            _SET_BITS[masks].sum(axis=1, dtype=np.int64) - missing_left[is_split]
        )
        is_numeric, thresholds = is_split & ~is_categorical, nodes["threshold"].copy()
        if not bins.exact:
            thresholds[is_numeric] = bins.thresholds(
                nodes["column"][is_numeric], others_left[is_numeric]
            )
        places = [np.flatnonzero(np.unpackbits(own)[1:]) for own in masks[is_categorical[is_split]]]
        categories = pa.ListArray.from_arrays(
            offsets_of(others_left * is_categorical).astype(np.int32),
            np.concatenate([np.empty(0, int), *places]).astype(np.int32),
            mask=pa.array(~is_categorical),
        )
        columns = {name: nodes[name].copy() for name in ("tree", "value", "cover", "gain")} | {
            "rows": nodes["count"].copy(),
            "feature": np.where(is_split, bins.slots[nodes["column"]], LEAF),
            "missing_left": missing_left,
            "threshold": pa.array(thresholds, mask=~is_numeric),
            "categories": categories,
        }
        return pa.table(columns, NODE_SCHEMA)
