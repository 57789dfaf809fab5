"""Which rows are in which node.

Each tree has an order of the shard's rows, in which a node's rows lie together, ascending. A
split reorders its node's range and nothing else, so the ranges of its ancestors stay true.
"""

import numpy as np
from numba import uint32, uint64

from spark_hist_boost.compiled import kernel

# A node's record, int64: its tree, the ranges of its rows in and out of the bag, and its parent.
TREE, START, STOP, UNUSED_START, UNUSED_STOP, PARENT = range(6)

MARKED_GO_LEFT = np.array([0, 1], np.uint8)
_WINDOW = 1 << 16


def root_records(trees: int, bagged: int, rows: int) -> np.ndarray:
    return np.array([[tree, 0, bagged, bagged, rows, -1] for tree in range(trees)], np.int64)


def with_room(records: np.ndarray, nodes: int) -> np.ndarray:
    return np.concatenate([records, np.empty((nodes, records.shape[1]), np.int64)])


def ranges_of(order: np.ndarray, record: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A node's part of the order: in the bag, and out of it."""
    tree, start, stop, unused_start, unused_stop, _ = record.tolist()
    return order[tree, start:stop], order[tree, unused_start:unused_stop]


@kernel
def split_node(
    bins: np.ndarray,
    goes_left: np.ndarray,
    order: np.ndarray,
    spare: np.ndarray,
    records: np.ndarray,
    node: int,
) -> None:
    """`bins` is by row, and `goes_left` by bin. The children get the last two records.

    Only the low 32 bits of an item of `order` name its row.
    """
    tree, left = records[node, TREE], len(records) - 2
    records[left, TREE] = records[left + 1, TREE] = tree
    records[left, PARENT] = records[left + 1, PARENT] = node
    rows = order[tree]
    for field in (START, UNUSED_START):
        start, stop = records[node, field], records[node, field + 1]
        middle, rights = uint64(start), uint64(0)
        for i in range(uint64(start), uint64(stop)):  # writes both sides, to avoid a branch
            row = rows[i]
            is_left = uint64(goes_left[bins[uint32(row)]])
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
    """A window of rows at a time, so that their scores are loaded once, not by each leaf."""
    cursors = np.empty((len(leaves), 2), np.int64)
    for index, leaf in enumerate(leaves):
        cursors[index, 0], cursors[index, 1] = records[leaf, START], records[leaf, UNUSED_START]
    for limit in range(_WINDOW, order.shape[1] + _WINDOW, _WINDOW):
        for index, leaf in enumerate(leaves):
            tree_scores, rows = scores[records[leaf, TREE]], order[records[leaf, TREE]]
            for side, field in enumerate((STOP, UNUSED_STOP)):
                i, stop, value = cursors[index, side], records[leaf, field], values[index]
                while i < stop and rows[uint64(i)] < limit:
                    tree_scores[rows[uint64(i)]] += value
                    i += 1
                cursors[index, side] = i


@kernel
def number_rows(order: np.ndarray) -> None:
    for rows in order:
        for row in range(len(rows)):
            rows[row] = row
