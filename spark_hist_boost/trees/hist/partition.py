"""The row partition: which of a shard's rows are in which node.

Each tree has an `order` of the rows, uint32 (trees, rows). A node has two ranges of it: its rows
in the bag, which histograms are built from, and its *unused* rows, which only follow the splits.
A leaf's rows ascend within each range. A split reorders its node's ranges and nothing else, so the
ranges of its ancestors stay true.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from spark_hist_boost.compiled import helper, kernel, never_inline
from spark_hist_boost.steps import bind
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, bin_of_inline
from spark_hist_boost.trees.hist.layout import lower_bound

# The fields of `records`, int64 (nodes, FIELDS): a node's tree, its two ranges and its parent.
TREE, START, STOP, UNUSED_START, UNUSED_STOP, PARENT, FIELDS = range(7)

MARKED_GO_LEFT = np.array([0, 1], np.uint8)
_WINDOW = 1 << 16  # rows whose scores are updated together


class NodeRows(NamedTuple):
    """The row partition and the gradient pairs, from which histograms are built."""

    order: np.ndarray
    records: np.ndarray
    gradient_pairs: np.ndarray  # (trees, rows, 2): int64, or int32 at low precision


class SplitList(NamedTuple):
    """A run of an iteration's splits. Split i makes the children `trees + 2 i` and the next."""

    span: np.ndarray  # int64 (2,): the number of the first split, and of the one after the last
    table: np.ndarray  # int64 (splits, 3): the node, its column, and its row of `masks`
    masks: np.ndarray  # uint8 (any, bytes): a bit for each bin, set if it goes left


class Columns(NamedTuple):
    """A shard's bins by column, and scratch to tell which side each row goes to."""

    dense: np.ndarray  # int64: the dense columns, ascending
    bins: np.ndarray  # (dense columns, rows)
    defaults: np.ndarray  # by column: its default bin
    keys: np.ndarray  # These three are the sparse entries by cell, as `sparse.py` stores them.
    cell_offsets: np.ndarray
    cell_rows: np.ndarray
    marks: np.ndarray  # by row, of the bins' dtype; all zeros between uses
    goes_left: np.ndarray  # uint8, by bin or by mark


def root_records(trees: int, bagged: int, rows: int) -> np.ndarray:
    """Return the records of roots whose first `bagged` rows are in the bag."""
    return np.array([[tree, 0, bagged, bagged, rows, -1] for tree in range(trees)], np.int64)


def with_room(records: np.ndarray, nodes: int) -> np.ndarray:
    return np.concatenate([records, np.empty((nodes, FIELDS), np.int64)])


def ranges_of(order: np.ndarray, record: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a node's rows in the bag, and its unused rows."""
    tree, start, stop, unused_start, unused_stop, _ = record.tolist()
    return order[tree, start:stop], order[tree, unused_start:unused_stop]


def split_marked(
    marks: np.ndarray, order: np.ndarray, scratch: np.ndarray, records: np.ndarray, *nodes: int
) -> None:
    """Call `_split_node` for a node and its left child, which gets the rows whose mark is 1."""
    bind(_split_node, marks, MARKED_GO_LEFT, order, scratch, records, *nodes)()


@helper
def split_rows(
    columns: Columns,
    order: np.ndarray,
    scratch: np.ndarray,
    records: np.ndarray,
    splits: SplitList,
    applied: np.ndarray,
) -> None:
    """Partition the rows by the splits from number `applied[0]` on, and advance that count."""
    for number in range(applied[0], splits.span[1]):
        split, left = splits.table[number - splits.span[0]], len(order) + 2 * number
        mask = splits.masks[split[2]]
        index = _mark(columns, split[1], mask, 1)
        bins = columns.marks if index < 0 else columns.bins[index]
        _split_node(bins, columns.goes_left, order, scratch, records, split[0], left)
        if index < 0:
            _mark(columns, split[1], mask, 0)
        applied[0] = number + 1


@helper
def find_sides(
    columns: Columns, column: int, mask: np.ndarray, rows: np.ndarray, sides: np.ndarray
) -> None:
    """Set `sides[i]` to 1 if a split sends `rows[i]` left, and otherwise to 0."""
    index = _mark(columns, column, mask, 1)
    bins = columns.marks if index < 0 else columns.bins[index]
    for i in range(len(rows)):
        sides[i] = columns.goes_left[bins[rows[i]]]
    _mark(columns, column, mask, 0)


@helper
def _mark(columns: Columns, column: int, mask: np.ndarray, mark: int) -> int:
    """Fill `columns.goes_left`, and return a dense column's index in `columns.bins`.

    For a sparse column, return -1 and `mark` the rows that leave the default bin's side.
    """
    index = lower_bound(columns.dense, column)
    if index < len(columns.dense) and columns.dense[index] == column:
        for i in range(len(columns.goes_left)):
            columns.goes_left[i] = _bit(mask, i)
        return index
    default = _bit(mask, int64(columns.defaults[column]))
    columns.goes_left[0], columns.goes_left[1] = default, 1 - default
    cell = lower_bound(columns.keys, column << COLUMN_SHIFT)
    while cell < len(columns.keys) and columns.keys[cell] >> COLUMN_SHIFT == column:
        if _bit(mask, bin_of_inline(columns.keys[cell])) != default:
            for entry in range(columns.cell_offsets[cell], columns.cell_offsets[cell + 1]):
                columns.marks[columns.cell_rows[entry]] = mark
        cell += 1
    return -1


@helper
def _bit(mask: np.ndarray, index: int) -> int:
    return int64(mask[index >> 3]) >> 7 - (index & 7) & 1


@helper
def _split_node(
    bins: np.ndarray,
    goes_left: np.ndarray,
    order: np.ndarray,
    scratch: np.ndarray,
    records: np.ndarray,
    node: int,
    left: int,
) -> None:
    """Partition a node's ranges stably, and write the records of `left` and `left + 1`.

    `bins` is by row and `goes_left` by bin. Only the low 32 bits of an item of `order` name a row.
    """
    never_inline()
    tree = records[node, TREE]
    records[left, TREE] = records[left + 1, TREE] = tree
    records[left, PARENT] = records[left + 1, PARENT] = node
    rows = order[tree]
    for field in (START, UNUSED_START):
        start, stop = records[node, field], records[node, field + 1]
        middle, rights = uint64(start), uint64(0)
        for i in range(uint64(start), uint64(stop)):  # Writing to both sides avoids a branch.
            row = rows[i]
            is_left = uint64(goes_left[bins[uint32(row)]])
            rows[middle] = scratch[rights] = row
            middle += is_left
            rights += uint64(1) - is_left
        right_rows = rows[middle:]
        for i in range(rights):
            right_rows[i] = scratch[i]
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
    """Add each leaf's value to the `scores` (trees, rows) of its rows.

    All leaves advance through a window of rows together, so that those scores are loaded once.
    """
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
def reset_order(order: np.ndarray) -> None:
    for rows in order:
        for row in range(len(rows)):
            rows[row] = row
