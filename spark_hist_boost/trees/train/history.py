"""What the driver keeps of the finished iterations.

`History` has them as updates, which a new shard replays to get its scores. `NodeTable` has them as
the nodes of the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.trees.model.dropout import Dropout
from spark_hist_boost.trees.model.ensemble import LEAF, NODE_SCHEMA, TreeNode, node_table
from spark_hist_boost.trees.train.protocol import Update, leaves_in

_SET_BITS = np.array([byte.bit_count() for byte in range(256)], np.uint8)


@dataclass
class History:
    """The updates so far. The column learner's have bits for every row, so scores replace them."""

    scores: np.ndarray  # (outputs, rows); with no rows until some are saved
    saved_after: int = 0  # the iterations that `scores` include
    updates: list[Update] = field(default_factory=list)  # the later ones

    @property
    def iterations(self) -> int:
        return self.saved_after + len(self.updates)

    def packed(self) -> Message:
        """Return a message with each field of all updates joined. Checkpoints store it."""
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
            cuts = np.cumsum(message["sizes"], axis=0)[:-1]
            fields = (np.split(message[name], cuts[:, i]) for i, name in enumerate(Update._fields))
            updates = list(map(Update, *fields))
        return cls(message["scores"], int(message["saved_after"]), updates)


class Droppable:
    """The updates that DART may drop, with what is left of their values. Others keep none."""

    def __init__(self, dropout: Dropout, updates: Sequence[Update] = ()) -> None:
        self._dropout, self._factors = dropout, np.empty(0)
        self._updates: list[Update] = []
        for update in updates:
            self.append(update)

    def append(self, update: Update) -> None:
        if self._dropout.rate:
            self._updates.append(update)
            self._factors = self._dropout.advance(self._factors)

    def dropped(self) -> list[Update]:
        """Return those that the next iteration leaves out, with their present values."""
        return [
            self._updates[i]._replace(values=self._updates[i].values * self._factors[i])
            for i in self._dropout.dropped(len(self._updates))
        ]


class NodeTable:
    """The model's nodes. Their bins become thresholds and categories only when asked for."""

    def __init__(self, bins: Bins, outputs: int, nodes: Sequence[TreeNode] = ()) -> None:
        self._bins, self._table, self._count = bins, node_table(nodes), len(nodes)
        self._binned: list[tuple[np.ndarray, np.ndarray]] = []
        last = [n for n in nodes if n.tree > nodes[-1].tree - outputs and n.feature == LEAF]
        self.last_leaves = np.array([[n.tree % outputs for n in last], [n.value for n in last]])

    def __len__(self) -> int:
        return self._count

    def add(self, first_tree: int, nodes: np.ndarray, masks: np.ndarray) -> None:
        """Append the nodes and masks of an `Outcome`."""
        self.last_leaves, nodes = leaves_in(nodes), nodes.copy()
        nodes["tree"] += first_tree
        self._binned.append((nodes, masks))
        self._count += len(nodes)

    def table(self) -> pa.Table:
        if self._binned:
            new = self._unbinned(*map(np.concatenate, zip(*self._binned, strict=True)))
            self._table, self._binned = pa.concat_tables([self._table, new]).combine_chunks(), []
        return self._table

    def _unbinned(self, nodes: np.ndarray, masks: np.ndarray) -> pa.Table:
        """Convert FINISHED nodes and their splits' masks, whose first bit is for missing values."""
        bins, is_split = self._bins, nodes["column"] >= 0
        is_categorical = np.isin(nodes["column"], bins.categorical)
        missing_left, bins_left = np.zeros(len(nodes), np.bool_), np.zeros(len(nodes), np.int64)
        missing_left[is_split] = masks[:, 0] >> 7
        bins_left[is_split] = _SET_BITS[masks].sum(axis=1, dtype=np.int64) - missing_left[is_split]
        numeric, thresholds = is_split & ~is_categorical, nodes["threshold"].copy()
        if not bins.exact:
            thresholds[numeric] = bins.thresholds(nodes["column"][numeric], bins_left[numeric])
        sets = [np.flatnonzero(np.unpackbits(mask)[1:]) for mask in masks[is_categorical[is_split]]]
        categories = pa.ListArray.from_arrays(
            offsets_of(np.where(is_categorical, bins_left, 0)).astype(np.int32),
            np.concatenate([np.empty(0, int), *sets]).astype(np.int32),
            mask=pa.array(~is_categorical),
        )
        columns = {name: nodes[name].copy() for name in ("tree", "value", "cover", "gain")} | {
            "rows": nodes["count"].copy(),
            "feature": np.where(is_split, bins.slots[nodes["column"]], LEAF),
            "missing_left": missing_left,
            "threshold": pa.array(thresholds, mask=~numeric),
            "categories": categories,
        }
        return pa.table(columns, NODE_SCHEMA)
