"""The state of an iteration's trees, as arrays: a table of nodes, and a heap of leaves each."""

from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.compiled import helper
from spark_hist_boost.trees.hist.batch import SPLIT_FIELDS
from spark_hist_boost.trees.hist.partition import SplitList

# A node has its best split, whether or not that is `taken`. Once *expanded*, it has the children
# `child` and the next; until then `child` is 0. `key` is a hash of its path from the root, and
# `low` and `high` bound the steps of all nodes below it.
NODE = np.dtype(
    SPLIT_FIELDS
    + [(name, np.int64) for name in ("tree", "parent", "child", "depth")]
    + [(name, np.int64) for name in ("is_searched", "has_splittable_child", "taken")]
    + [(name, np.float64) for name in ("gain", "low", "high")]
    + [("key", np.uint64)]
)

# `queued` leaves are in the tree's heap, and `early` ones are expanded though not yet taken.
# `least_gain` is of the splits so far, and `cutoff` is what a split needed in the last tree.
TREE = np.dtype(
    [(name, np.int64) for name in ("queued", "splits_left", "early")]
    + [(name, np.float64) for name in ("least_gain", "cutoff")]
)


class Growth(NamedTuple):
    nodes: np.ndarray  # NODE
    trees: np.ndarray  # TREE
    heaps: np.ndarray  # (trees + 1, leaves); the last is for looking ahead
    splits: SplitList  # of the expanded nodes; its masks are by node
    held: np.ndarray  # by node: the bytes of its histogram in the pool, or 0
    held_bytes: np.ndarray  # (1,): their sum


@helper
def push(nodes: np.ndarray, heap: np.ndarray, size: int, node: int) -> int:
    """A node without a split is left out. Returns the new size."""
    if nodes[node].column < 0:
        return size
    place = size
    while place and _comes_before(nodes, node, heap[place - 1 >> 1]):
        heap[place], place = heap[place - 1 >> 1], place - 1 >> 1
    heap[place] = node
    return size + 1


@helper
def pop(nodes: np.ndarray, heap: np.ndarray, size: int) -> int:
    """Removes the first leaf. Returns the new size."""
    size, last, place = size - 1, heap[size - 1], 0
    while 2 * place + 1 < size:
        left, right = 2 * place + 1, min(2 * place + 2, size - 1)
        child = right if _comes_before(nodes, heap[right], heap[left]) else left
        if not _comes_before(nodes, heap[child], last):
            break
        heap[place], place = heap[child], child
    heap[place] = last
    return size


@helper
def _comes_before(nodes: Any, first: int, second: int) -> bool:
    """By gain, then by depth, then from left to right. A node's number depends on the batches."""
    one, other = nodes[first], nodes[second]
    if one.gain != other.gain:
        return one.gain > other.gain
    if one.depth != other.depth:
        return one.depth < other.depth
    while nodes[first].parent != nodes[second].parent:
        first, second = nodes[first].parent, nodes[second].parent
    return first < second
