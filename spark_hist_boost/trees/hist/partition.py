"""Which rows are in which node.

Each tree has an order of the shard's rows, in which a node's rows lie together, ascending. A
split reorders its node's range and nothing else, so the ranges of its ancestors stay true.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from spark_hist_boost.compiled import helper, kernel, never_inline
from spark_hist_boost.steps import bind
from spark_hist_boost.trees.hist.histogram import COLUMN_SHIFT, key_bin
from spark_hist_boost.trees.hist.layout import first_from

# A node's record, int64: its tree, the ranges of its rows in and out of the bag, and its parent.
TREE, START, STOP, UNUSED_START, UNUSED_STOP, PARENT, FIELDS = range(7)

MARKED_GO_LEFT = np.array([0, 1], np.uint8)
_WINDOW = 1 << 16


def root_records(trees: int, bagged: int, rows: int) -> np.ndarray:
    return np.array([[tree, 0, bagged, bagged, rows, -1] for tree in range(trees)], np.int64)


def with_room(records: np.ndarray, nodes: int) -> np.ndarray:
    return np.concatenate([records, np.empty((nodes, FIELDS), np.int64)])


class NodeRows(NamedTuple):
    order: np.ndarray  # uint32 (trees, rows)
    records: np.ndarray
    gradient_pairs: np.ndarray  # (trees, rows, 2): each row's gradient and hessian, as integers


class SplitList(NamedTuple):
    """A run of an iteration's splits. Split i makes the children `trees + 2 i` and the next."""

    span: np.ndarray  # the number of the first, and of the one after the last
    table: np.ndarray  # int64 (splits, 3): the node, its column, and its row of `masks`
    masks: np.ndarray


class Columns(NamedTuple):
    """A shard's bins by column, and room to tell which side each row goes to."""

    dense: np.ndarray  # ascending
    bins: np.ndarray  # (dense columns, rows)
    defaults: np.ndarray  # these four are of the sparse columns, as `sparse.py` stores them
    keys: np.ndarray
    cell_offsets: np.ndarray
    cell_rows: np.ndarray
    marks: np.ndarray  # by row, of the bins' type; zeros between uses
    goes_left: np.ndarray  # by bin, or by mark


def ranges_of(order: np.ndarray, record: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A node's part of the order: in the bag, and out of it."""
    tree, start, stop, unused_start, unused_stop, _ = record.tolist()
    return order[tree, start:stop], order[tree, unused_start:unused_stop]


def split_marked(
    marks: np.ndarray, order: np.ndarray, spare: np.ndarray, records: np.ndarray, *nodes: int
) -> None:
    """As `split_node`. The rows that have the mark 1 go left."""
    bind(split_node, marks, MARKED_GO_LEFT, order, spare, records, *nodes)()


@helper
def split_rows(
    columns: Columns,
    order: np.ndarray,
    spare: np.ndarray,
    records: np.ndarray,
    splits: SplitList,
    applied: np.ndarray,
) -> None:
    """Apply the splits that are new. `applied` counts those that are not."""
    for number in range(applied[0], splits.span[1]):
        split, left = splits.table[number - splits.span[0]], len(order) + 2 * number
        mask = splits.masks[split[2]]
        place = _mark(columns, split[1], mask, 1)
        bins = columns.marks if place < 0 else columns.bins[place]
        split_node(bins, columns.goes_left, order, spare, records, split[0], left)
        if place < 0:
            _mark(columns, split[1], mask, 0)
        applied[0] = number + 1


@helper
def find_sides(
    columns: Columns, column: int, mask: np.ndarray, rows: np.ndarray, sides: np.ndarray
) -> None:
    """Whether each of these rows goes left."""
    place = _mark(columns, column, mask, 1)
    bins = columns.marks if place < 0 else columns.bins[place]
    for i in range(len(rows)):
        sides[i] = columns.goes_left[bins[rows[i]]]
    _mark(columns, column, mask, 0)


@helper
def _mark(columns: Columns, column: int, mask: np.ndarray, mark: int) -> int:
    """Fill `goes_left`, and return a dense column's place.

    A sparse column has none. Its rows that leave the default bin's side get the mark instead.
    """
    place = first_from(columns.dense, column)
    if place < len(columns.dense) and columns.dense[place] == column:
        for own in range(len(columns.goes_left)):
            columns.goes_left[own] = _bit(mask, own)
        return place
    default = _bit(mask, int64(columns.defaults[column]))
    columns.goes_left[0], columns.goes_left[1] = default, 1 - default
    cell = first_from(columns.keys, column << COLUMN_SHIFT)
    while cell < len(columns.keys) and columns.keys[cell] >> COLUMN_SHIFT == column:
        if _bit(mask, key_bin(columns.keys[cell])) != default:
            for entry in range(columns.cell_offsets[cell], columns.cell_offsets[cell + 1]):
                columns.marks[columns.cell_rows[entry]] = mark
        cell += 1
    return -1


@helper
def _bit(mask: np.ndarray, place: int) -> int:
    return int64(mask[place >> 3]) >> 7 - (place & 7) & 1


@helper
def split_node(
    bins: np.ndarray,
    goes_left: np.ndarray,
    order: np.ndarray,
    spare: np.ndarray,
    records: np.ndarray,
    node: int,
    left: int,
) -> None:
    """`bins` is by row, and `goes_left` by bin. The children get the records from `left` on.

    Only the low 32 bits of an item of `order` name its row.
    """
    never_inline()
    tree = records[node, TREE]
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
