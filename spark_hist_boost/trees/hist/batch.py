"""A batch of nodes that are worked on together, and the split info that is found for them.

A batch has two lists. A *build* is a node whose histogram is summed from its rows. A *search* is a
node whose best split is wanted. Usually the smaller child of a split is built and both are
searched, since the larger child's histogram is its parent's minus its sibling's.

The nodes of all of an iteration's trees are numbered together: the roots from 0, and then two
children for each split, in the order in which the splits were listed.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import expected
from spark_hist_boost.trees.hist.histogram import Allocate, for_one_worker

NO_NODE = NO_COLUMN = -1
BUILDS, SEARCHES = range(2)

# A searched node's histogram is that of `parent` minus that of `sibling`, unless `parent` is
# NO_NODE. Its children's values must lie between `low` and `high`.
SEARCH = np.dtype(
    [(name, np.int64) for name in ("node", "tree", "parent", "sibling")]
    + [(name, np.float64) for name in ("low", "high")]
)

# A node's best split, with the sums of the node and of its left child. Splits are compared by the
# `score` of their two children, since the gain, `score - parent_score`, is rounded once more. Only
# exact splits have a threshold. `size` is the most bytes that the histogram takes on any worker.
SPLIT_FIELDS = [
    *((name, np.float64) for name in ("score", "parent_score", "threshold")),
    *((name, np.int64) for name in ("column", "size", "gradient", "hessian", "count")),
    *((name, np.int64) for name in ("left_gradient", "left_hessian", "left_count")),
]
SPLIT_INFO = np.dtype(SPLIT_FIELDS)


class Batch(NamedTuple):
    """The builds and searches that the grower has planned. It refills the same arrays each time."""

    sizes: np.ndarray  # int64 (2,): how many BUILDS and SEARCHES are in use
    builds: np.ndarray  # int64 (capacity, 2): a node and its tree
    searches: np.ndarray  # SEARCH (capacity,)
    samples: np.ndarray  # uint64 (capacity, words): each searched node's column sample

    @classmethod
    def empty(cls, capacity: int, sample_words: int) -> "Batch":
        builds, searches = np.zeros((capacity, 2), np.int64), np.zeros(capacity, SEARCH)
        samples = np.zeros((capacity, sample_words), np.uint64)
        return cls(np.zeros(2, np.int64), builds, searches, samples)

    def searched_nodes(self) -> list[int]:
        return self.searches["node"][: self.sizes[SEARCHES]].tolist()

    def packed(self) -> Message:
        builds, searches = self.sizes.tolist()
        return {
            "builds": self.builds[:builds].copy(),
            "searches": self.searches[:searches].view(np.uint8).copy(),
            "samples": self.samples[:searches].copy(),
        }

    def load(self, message: Message) -> None:
        builds, searches = self.sizes[:] = len(message["builds"]), len(message["samples"])
        self.builds[:builds], self.samples[:searches] = message["builds"], message["samples"]
        self.searches[:searches] = message["searches"].view(SEARCH)


class BestSplits(NamedTuple):
    """The best split of each of a batch's searches, on one worker or stacked for several."""

    info: np.ndarray  # SPLIT_INFO (capacity,)
    masks: np.ndarray  # uint8 (capacity, bytes): a bit for each bin, set if it goes left

    @classmethod
    def stacked(
        cls, capacity: int, mask_bytes: int, allocate: Allocate = for_one_worker
    ) -> "BestSplits":
        return cls(allocate((capacity,), SPLIT_INFO), allocate((capacity, mask_bytes), np.uint8))

    def of(self, worker: int) -> "BestSplits":
        return BestSplits(self.info[worker], self.masks[worker])

    def packed(self, count: int) -> Message:
        return {"info": self.info[:count].view(np.uint8).copy(), "masks": self.masks[:count].copy()}

    def load(self, message: Message, count: int) -> None:
        info = expected(message["info"], np.uint8, (count * SPLIT_INFO.itemsize,))
        self.info[:count] = info.view(SPLIT_INFO)
        self.masks[:count] = expected(message["masks"], np.uint8, self.masks[:count].shape)


def best_of(info: np.ndarray, masks: np.ndarray) -> Message:
    """Return each search's best split among the stacked ones, as `BestSplits.packed` would.

    Splits rank as in `splitting.outranks`. Where there is none, the sums of most rows are kept.
    """
    keys = -info["count"], info["column"], -info["score"], info["column"] == NO_COLUMN
    winners = np.lexsort(keys, axis=0)[0], np.arange(info.shape[1])
    best = info[winners]
    best["size"] = info["size"].max(axis=0)
    return {"info": best.view(np.uint8), "masks": masks[winners]}


def better_splits(first: Message, second: Message) -> Message:
    """Merge two messages of `BestSplits.packed`. They are stacked as bytes: records are slow."""
    info, masks = (np.array([first[name], second[name]]) for name in ("info", "masks"))
    return best_of(info.view(SPLIT_INFO), masks)
