"""Scoring rows in groups of 512, which go down a tree together as the bits of a *mask*.

First each value is looked up among its column's thresholds. That gives a mask for each threshold,
with the rows that are at most that large, one for each category, and one for each column's missing
values. The rows that a split would send left are the exclusive or of a few of these, its *terms*.

Then, for each tree, `beyond[k]` gets the rows that end in leaf k or further right. A split's leaves
run from `low` to before `high`, and its right child's start at `middle`, so one blend of
`beyond[low]` and `beyond[high]` gives `beyond[middle]`. The bits of the rows' leaf numbers follow
from those masks. A split thus costs a few instructions for all 512 rows, and no branch.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import (
    MASK_WORDS,
    blend_masks,
    bytes_of_masks,
    choose,
    helper,
    kernel,
    load_mask,
    store_mask,
    use_widest_vectors,
    xor_masks,
)
from spark_hist_boost.data.arrays import distinct, offsets_of, places_in_runs
from spark_hist_boost.data.matrix import Entries
from spark_hist_boost.trees.model.walk import (
    IS_CATEGORICAL,
    IS_LEAF,
    IS_MARKED,
    KINDS,
    MISSING_LEFT,
    FlatTrees,
)

GROUP = 64 * MASK_WORDS  # rows

_NO_ROWS = 0  # the mask that stays empty
LEAF_BITS = 32
# A split has two terms, and those in `more_terms` from the previous split's stop to its own.
_FIRST, _SECOND, _TERMS_STOP, LOW, MIDDLE, HIGH = range(6)


class MaskedTrees(NamedTuple):
    """The trees' splits in terms of masks.

    A numeric column has a mask for each threshold, and one for the values above them all. A
    categorical column has one for each category. Either's last mask is for its missing values.
    """

    column_starts: np.ndarray  # by column: its first mask; then the number of masks
    is_categorical: np.ndarray  # by column
    thresholds: np.ndarray  # by mask
    splits: np.ndarray  # uint32 (splits, 6), in preorder; leaves are counted within their tree
    more_terms: np.ndarray
    tree_starts: np.ndarray  # by tree: its first split; then the number of splits

    @classmethod
    def of(cls, trees: FlatTrees, categories: np.ndarray) -> "MaskedTrees":
        """Restate the trees. `categories` has each column's number of them, or -1 for numbers."""
        is_split = trees.nodes["kind"] & IS_LEAF == 0
        nodes = trees.nodes[is_split]
        kinds, columns = nodes["kind"], nodes["kind"] // KINDS
        grouped, marked = (np.flatnonzero(kinds & flag) for flag in (IS_CATEGORICAL, IS_MARKED))
        missing_left = kinds & MISSING_LEFT != 0

        # A marked split takes the rows of the missing range out of its own, and may add them all.
        low, high = trees.missing_above, trees.missing_up_to
        within = np.minimum(np.fmax(nodes["threshold"][marked], low), high)
        limits = [nodes["threshold"], within, np.where(missing_left[marked], high, low)]
        limits[0] = np.where(kinds & IS_CATEGORICAL, np.nan, limits[0])
        owners = np.concatenate([columns, columns[marked], columns[marked]])
        starts, thresholds, terms = _number_masks(owners, np.concatenate(limits), categories)

        counts = np.zeros(len(nodes), np.int64)
        counts[grouped], counts[marked] = np.diff(trees.set_starts), 2
        firsts = offsets_of(counts)
        more_terms = np.empty(firsts[-1], np.uint32)
        more_terms[firsts[marked] + [[0], [1]]] = terms[len(nodes) :].reshape(2, len(marked))
        codes = np.repeat(starts[columns[grouped]], counts[grouped]) + trees.set_codes
        more_terms[places_in_runs(firsts[grouped], counts[grouped])] = codes

        missing = np.where(missing_left, starts[columns + 1] - 1, _NO_ROWS)
        fields = terms[: len(nodes)], missing, firsts[1:], *_leaf_bounds(trees, is_split)
        splits = np.stack(fields, axis=1, dtype=np.uint32, casting="unsafe")
        tree_starts = offsets_of(is_split)[np.append(trees.roots, len(is_split))]
        return cls(starts, categories >= 0, thresholds, splits, more_terms, tree_starts)

    def workspace(self) -> np.ndarray:
        """Return the masks that a thread's calls work in: the columns', and then a tree's."""
        count = len(self.thresholds) + LEAF_BITS + np.diff(self.tree_starts).max(initial=0) + 2
        words = np.empty((count + 1) * MASK_WORDS, np.uint64)
        aligned = words[-words.ctypes.data % 64 // 8 :]  # A mask is then one line of the cache.
        return aligned[: count * MASK_WORDS].reshape(count, MASK_WORDS)


class Tile(NamedTuple):
    """Some consecutive rows. Their columns are dense, or else among the sparse entries."""

    values: np.ndarray  # (rows, dense columns), with categories as their codes
    dense_columns: np.ndarray  # These include all categorical ones.
    entries: Entries  # of all rows, by column; without offsets if all columns are dense
    first_row: int


def _number_masks(
    columns: np.ndarray, limits: np.ndarray, categories: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `column_starts`, `thresholds`, and the mask of the values up to each limit."""
    given = np.flatnonzero(~np.isnan(limits))  # No value is at most NaN.
    values, ranks = np.unique(limits[given], return_inverse=True)
    keys = columns[given].astype(np.int64) << 32 | ranks
    found = distinct(keys)
    counts = np.bincount(found >> 32, minlength=len(categories))
    starts = offsets_of(np.where(categories >= 0, categories, counts + 1) + 1) + 1
    places = places_in_runs(starts[:-1], counts)
    thresholds, masks = np.zeros(starts[-1]), np.full(len(limits), _NO_ROWS)
    thresholds[places], masks[given] = values[found & 0xFFFFFFFF], places[found.searchsorted(keys)]
    return starts, thresholds, masks


def _leaf_bounds(trees: FlatTrees, is_split: np.ndarray) -> np.ndarray:
    """Return `low`, `middle` and `high` for each split."""
    splits, before = np.flatnonzero(is_split), offsets_of(~is_split)
    rights = trees.nodes["right"][splits].astype(np.int64)
    last = np.arange(len(is_split))
    last[splits] = rights
    while is_split[last].any():
        last = last[last]
    roots = np.repeat(trees.roots, np.diff(trees.roots, append=len(is_split)))[splits]
    return before[np.stack([splits, rights, last[splits] + 1])] - before[roots]


@helper
def _narrowed(thresholds: np.ndarray, first: int, half: int, value: float) -> int:
    """Take one step of a binary search for the first threshold that is not below the value."""
    return choose(thresholds[first + half - uint64(1)] < value, first + half, first)


@helper
def _mask_of(trees: MaskedTrees, column: int, value: float) -> int:
    """Return the first of a numeric column's masks that has a row with this value."""
    found = uint64(trees.column_starts[column])
    missing = uint64(trees.column_starts[column + uint64(1)] - 1)
    count = missing - found
    while count > uint64(1):
        found = _narrowed(trees.thresholds, found, count >> uint64(1), value)
        count -= count >> uint64(1)
    return choose(value == value, found, missing)


@helper
def _mark(masks: np.ndarray, mask: int, row: int) -> None:
    masks[mask, row >> uint64(6)] |= uint64(1) << (row & uint64(63))


@helper
def _mark_numbers(
    trees: MaskedTrees, column: int, rows: np.ndarray, given: int, masks: np.ndarray
) -> None:
    """Do `_mask_of` for the values `rows[:, given]`, four at once so that their loads overlap."""
    first, missing = (
        uint64(trees.column_starts[column]),
        uint64(trees.column_starts[column + 1] - 1),
    )
    quarter, last = uint64(len(rows) + 3) >> uint64(2), uint64(len(rows) - 1)
    for a in range(quarter):
        b = min(a + quarter, last)
        c = min(b + quarter, last)
        d = min(c + quarter, last)
        w, x, y, z = rows[a, given], rows[b, given], rows[c, given], rows[d, given]
        at_w = at_x = at_y = at_z = first
        count = missing - first
        while count > uint64(1):
            half = count >> uint64(1)
            at_w = _narrowed(trees.thresholds, at_w, half, w)
            at_x = _narrowed(trees.thresholds, at_x, half, x)
            at_y = _narrowed(trees.thresholds, at_y, half, y)
            at_z = _narrowed(trees.thresholds, at_z, half, z)
            count -= half
        _mark(masks, choose(w == w, at_w, missing), a)
        _mark(masks, choose(x == x, at_x, missing), b)
        _mark(masks, choose(y == y, at_y, missing), c)
        _mark(masks, choose(z == z, at_z, missing), d)


@helper
def _mark_entries(trees: MaskedTrees, tile: Tile, start: int, stop: int, masks: np.ndarray) -> None:
    """Start all rows at 0 in every numeric column, and move those that have an entry."""
    values, columns, offsets = tile.entries
    for column in range(uint64(len(trees.is_categorical))):
        if not trees.is_categorical[column]:
            zeros = _mask_of(trees, column, 0.0)
            for word in range(MASK_WORDS):
                masks[zeros, word] = ~uint64(0)
    for row in range(uint64(stop - start)):
        place, bit = uint64(tile.first_row + start) + row, uint64(1) << (row & uint64(63))
        for entry in range(uint64(offsets[place]), uint64(offsets[place + uint64(1)])):
            column = uint64(columns[entry])
            if not trees.is_categorical[column]:
                masks[_mask_of(trees, column, 0.0), row >> uint64(6)] ^= bit
                _mark(masks, _mask_of(trees, column, values[entry]), row)


@helper
def _fill_masks(trees: MaskedTrees, tile: Tile, start: int, stop: int, masks: np.ndarray) -> None:
    """Fill the columns' masks for a group of the tile's rows."""
    for mask in range(uint64(len(trees.thresholds))):
        for word in range(MASK_WORDS):
            masks[mask, word] = 0
    if len(tile.entries.offsets):
        _mark_entries(trees, tile, start, stop, masks)
    rows = tile.values[start:stop]
    for given in range(uint64(len(tile.dense_columns))):
        column = tile.dense_columns[given]
        if not trees.is_categorical[column]:
            _mark_numbers(trees, column, rows, given, masks)
            continue
        first, missing = trees.column_starts[column], trees.column_starts[column + 1] - 1
        for row in range(uint64(len(rows))):
            code = rows[row, given]
            _mark(masks, uint64(first + int(code) if code == code else missing), row)
    for column in range(len(trees.is_categorical)):
        if not trees.is_categorical[column]:
            at_most = load_mask(masks, _NO_ROWS)
            for mask in range(trees.column_starts[column], trees.column_starts[column + 1] - 2):
                at_most = xor_masks(at_most, load_mask(masks, mask))
                store_mask(masks, mask, at_most)


@helper
def _going_left(trees: MaskedTrees, split: int, first_term: int, masks: np.ndarray) -> object:
    """Return the mask of the rows that a split would send left."""
    first, second = trees.splits[split, _FIRST], trees.splits[split, _SECOND]
    left = xor_masks(load_mask(masks, first), load_mask(masks, second))
    for term in range(first_term, uint64(trees.splits[split, _TERMS_STOP])):
        left = xor_masks(left, load_mask(masks, trees.more_terms[term]))
    return left


@helper
def number_leaves(
    beyond: np.ndarray, leaves: int, bits: np.ndarray, numbers: np.ndarray, size: int
) -> None:
    """Write each row's leaf into `numbers`, as `size` bytes that lie GROUP apart.

    Bit b of a number n is the parity of the multiples of 2^b in [1, n].
    """
    parity = load_mask(beyond, leaves)  # No row is beyond the last leaf.
    for bit in range(8 * size - 1, -1, -1):
        leaf = 1 << bit
        while leaf < leaves:
            parity = xor_masks(parity, load_mask(beyond, leaf))
            leaf += 2 << bit
        store_mask(bits, bit, parity)
    for byte in range(size):
        for word in range(MASK_WORDS):
            bytes_of_masks(numbers, byte * GROUP + 64 * word, bits, 8 * byte * MASK_WORDS + word)


@kernel
def add_trees(
    trees: MaskedTrees, leaf_values: np.ndarray, tile: Tile, masks: np.ndarray, scores: np.ndarray
) -> None:
    """Add the leaves that a tile's rows reach to `scores` (outputs, all rows)."""
    use_widest_vectors()
    bits, numbers = masks[len(trees.thresholds) :], np.empty(LEAF_BITS // 8 * GROUP, np.uint8)
    beyond = bits[LEAF_BITS:]
    for word in range(MASK_WORDS):
        beyond[0, word] = ~uint64(0)
    for start in range(0, len(tile.values), GROUP):
        stop, term = min(start + GROUP, len(tile.values)), uint64(0)
        _fill_masks(trees, tile, start, stop, masks)
        for tree in range(len(trees.tree_starts) - 1):
            first, last = trees.tree_starts[tree], trees.tree_starts[tree + 1]
            leaves = last - first + 1
            store_mask(beyond, leaves, load_mask(masks, _NO_ROWS))
            for split in range(uint64(first), uint64(last)):
                left = _going_left(trees, split, term, masks)
                low = load_mask(beyond, trees.splits[split, LOW])
                high = load_mask(beyond, trees.splits[split, HIGH])
                store_mask(beyond, trees.splits[split, MIDDLE], blend_masks(left, high, low))
                term = uint64(trees.splits[split, _TERMS_STOP])
            size = 1 if leaves <= 256 else LEAF_BITS // 8
            number_leaves(beyond, leaves, bits, numbers, size)
            sums = scores[tree % len(scores), tile.first_row + start : tile.first_row + stop]
            add_leaves(leaf_values[first + tree :], numbers, size, sums)


@helper
def add_leaves(values: np.ndarray, numbers: np.ndarray, size: int, sums: np.ndarray) -> None:
    if size == 1:
        for row in range(uint64(len(sums))):
            sums[row] += values[numbers[row]]
        return
    for row in range(uint64(len(sums))):
        leaf = uint64(0)
        for byte in range(uint64(LEAF_BITS // 8)):
            leaf |= uint64(numbers[byte * uint64(GROUP) + row]) << uint64(8) * byte
        sums[row] += values[leaf]


@kernel
def find_turns(
    trees: MaskedTrees, tile: Tile, start: int, masks: np.ndarray, turns: np.ndarray
) -> None:
    """Fill `turns` with a mask for each split: those of a group's rows that it would send left."""
    _fill_masks(trees, tile, start, min(start + GROUP, len(tile.values)), masks)
    term = uint64(0)
    for split in range(uint64(len(trees.splits))):
        store_mask(turns, split, _going_left(trees, split, term, masks))
        term = uint64(trees.splits[split, _TERMS_STOP])
