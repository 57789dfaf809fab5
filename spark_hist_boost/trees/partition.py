"""Which rows are in which node.

Each tree has an order of the shard's rows, in which a node's rows lie together, ascending. A
split reorders its node's range and nothing else, so the ranges of its ancestors stay true.
"""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import kernel

# A node's record, int64: its tree, then the ranges of its rows in the bag and out of the bag.
TREE, START, STOP, UNUSED_START, UNUSED_STOP = range(5)


def root_records(trees: int, bagged: int, rows: int) -> np.ndarray:
    return np.array([[tree, 0, bagged, bagged, rows] for tree in range(trees)], np.int64)


@kernel
def split_node(
    bins: np.ndarray,
    goes_left: np.ndarray,
    order: np.ndarray,
    spare: np.ndarray,
    records: np.ndarray,
    node: int,
) -> None:
    """`bins` is by row, and `goes_left` by bin. The children get the last two records."""
    tree, left = records[node, TREE], len(records) - 2
    records[left, TREE] = records[left + 1, TREE] = tree
    rows = order[tree]
    for field in (START, UNUSED_START):
        start, stop = records[node, field], records[node, field + 1]
        middle, rights = uint64(start), uint64(0)
        for i in range(uint64(start), uint64(stop)):  # writes both sides, to avoid a branch
            row = rows[i]
            is_left = uint64(goes_left[bins[row]])
            rows[middle] = spare[rights] = row
            middle += is_left
            rights += uint64(1) - is_left
        right_rows = rows[middle:]
        for i in range(rights):
            right_rows[i] = spare[i]
        records[left, field], records[left, field + 1] = start, middle
        records[left + 1, field], records[left + 1, field + 1] = middle, stop


@kernel
def add_leaf_values(
    scores: np.ndarray,
    order: np.ndarray,
    records: np.ndarray,
    leaves: np.ndarray,
    values: np.ndarray,
) -> None:
    for index in range(len(leaves)):
        record, value = records[leaves[index]], values[index]
        tree_scores, rows = scores[record[TREE]], order[record[TREE]]
        for field in (START, UNUSED_START):
            for i in range(uint64(record[field]), uint64(record[field + 1])):
                tree_scores[rows[i]] += value
