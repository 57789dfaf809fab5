"""A batch: the nodes whose splits are searched together, and what the search finds.

One iteration grows a tree for each of the loss's outputs. Its nodes are numbered together: the
roots from 0, then two children for each split, in the order in which the splits were listed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import expected
from spark_hist_boost.compiled import helper
from spark_hist_boost.trees.hist.gain import Sums

NO_NODE = NO_COLUMN = -1
BUILDS, SEARCHES = range(2)

# Gives zeros of a shape and type, with one more axis in front: a place for each worker.
Allocate = Callable[[tuple[int, ...], Any], np.ndarray]

# A node's histogram is built, or else it is its parent's less its sibling's. Its children's steps
# must lie between `low` and `high`.
SEARCH = np.dtype(
    [(name, np.int64) for name in ("node", "tree", "parent", "sibling")]
    + [(name, np.float64) for name in ("low", "high")]
)

# A node's best split, with the sums of the node and of its left child. Splits are compared by the
# score of their two children, since the gain over the parent's is rounded once more. Only exact
# splits have a threshold. `size` is the bytes of the node's histogram on any one worker.
SPLIT_FIELDS = [
    *((name, np.float64) for name in ("score", "parent_score", "threshold")),
    *((name, np.int64) for name in ("column", "size", "gradient", "hessian", "count")),
    *((name, np.int64) for name in ("left_gradient", "left_hessian", "left_count")),
]
SPLIT_INFO = np.dtype(SPLIT_FIELDS)


def for_one_worker(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.zeros((1, *shape), dtype)


class Batch(NamedTuple):
    sizes: np.ndarray  # how many BUILDS and SEARCHES are in use
    builds: np.ndarray  # int64 (capacity, 2): the nodes whose rows are summed, and their trees
    searches: np.ndarray  # SEARCH
    draws: np.ndarray  # uint64: each searched node's sample of the columns, for `is_drawn`

    @classmethod
    def empty(cls, capacity: int, draw_words: int) -> "Batch":
        builds, searches = np.zeros((capacity, 2), np.int64), np.zeros(capacity, SEARCH)
        return cls(np.zeros(2, int), builds, searches, np.zeros((capacity, draw_words), np.uint64))

    def packed(self) -> Message:
        builds, searches = self.sizes.tolist()
        return {
            "builds": self.builds[:builds].copy(),
            "searches": self.searches[:searches].view(np.uint8).copy(),
            "draws": self.draws[:searches].copy(),
        }

    def load(self, message: Message) -> None:
        builds, searches = self.sizes[:] = len(message["builds"]), len(message["draws"])
        self.builds[:builds], self.draws[:searches] = message["builds"], message["draws"]
        self.searches[:searches] = message["searches"].view(SEARCH)


class Splits(NamedTuple):
    """The best split of each of a batch's searches. Those of several workers are stacked."""

    info: np.ndarray  # SPLIT_INFO
    masks: np.ndarray  # uint8 (searches, bytes): a bit for each bin, set if it goes left

    @classmethod
    def stacked(cls, allocate: Allocate, capacity: int, mask_bytes: int) -> "Splits":
        return cls(allocate((capacity,), SPLIT_INFO), allocate((capacity, mask_bytes), np.uint8))

    def of(self, worker: int) -> "Splits":
        return Splits(self.info[worker], self.masks[worker])

    def packed(self, count: int) -> Message:
        return {"info": self.info[:count].view(np.uint8).copy(), "masks": self.masks[:count].copy()}

    def load(self, message: Message, count: int) -> None:
        info = expected(message["info"], np.uint8, (count * SPLIT_INFO.itemsize,))
        self.info[:count] = info.view(SPLIT_INFO)
        self.masks[:count] = expected(message["masks"], np.uint8, self.masks[:count].shape)


def better_splits(first: Message, second: Message) -> Message:
    """Merges what `Splits.packed` gives. Without a split, the sums of more rows are kept."""
    info = np.stack([own["info"].view(SPLIT_INFO) for own in (first, second)])
    keys = -info["count"], info["column"], -info["score"], info["column"] == NO_COLUMN
    winners = np.lexsort(keys, axis=0)[0], np.arange(info.shape[1])
    best = info[winners]
    best["size"] = info["size"].max(axis=0)
    masks = np.stack([first["masks"], second["masks"]])[winners]
    return {"info": best.view(np.uint8), "masks": masks}


@helper
def outranks(score: float, column: int, best: Any) -> bool:
    """Ties go to the lowest column."""
    is_better = score > best.score or (score == best.score and column < best.column)
    return column != NO_COLUMN and (best.column == NO_COLUMN or is_better)


@helper
def offer(best: Any, score: float, parent_score: float, column: int, left: Sums) -> bool:
    """Whether this split has taken the place of the best so far. Its mask is then to be written."""
    if not outranks(score, column, best):
        return False
    best.score, best.parent_score, best.column = score, parent_score, column
    best.left_gradient, best.left_hessian, best.left_count = left
    return True


@helper
def sums_of(split: Any) -> Sums:
    return split.gradient, split.hessian, split.count


@helper
def left_of(split: Any) -> Sums:
    return split.left_gradient, split.left_hessian, split.left_count
