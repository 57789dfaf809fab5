"""What each feature does to a row's scores when it takes its value from another row, the *donor*.

Both rows' turns at all splits are found once (`masks.py`). A tree is then run again for each
feature that it splits on, with the donor's turns at that feature's splits. So the cost follows
from the trees' size, and not from the number of features.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import (
    MASK_WORDS,
    blend_masks,
    helper,
    kernel,
    load_mask,
    store_mask,
    use_widest_vectors,
)
from spark_hist_boost.data.arrays import distinct
from spark_hist_boost.data.features import Features
from spark_hist_boost.trees.model.masks import (
    GROUP,
    HIGH,
    LEAF_BITS,
    LOW,
    MIDDLE,
    MaskedTrees,
    add_leaves,
    number_leaves,
)
from spark_hist_boost.trees.model.predictor import Predictor

_MOST_CELLS = 1 << 21  # in the table of changes, which is filled for some features at a time


class Changes(NamedTuple):
    """Pairs of a feature and a row, with what swapping that feature adds to that row's scores."""

    features: np.ndarray
    rows: np.ndarray
    amounts: np.ndarray  # (outputs, pairs)


@dataclass(frozen=True)
class TreeSwaps:
    """An ensemble whose splits each belong to one feature. Features are numbered from 0."""

    predictor: Predictor
    owners: np.ndarray  # by split, in preorder: its feature

    def changes(self, features: Features, donors: Features) -> Iterator[Changes]:
        """Yield the pairs whose scores change, each once. Row i has the donor `donors[i]`."""
        if not len(self.owners):
            return
        predictor, trees = self.predictor, self.predictor.masked
        count, outputs = int(self.owners.max()) + 1, len(predictor.initial_scores)
        step = max(_MOST_CELLS // (outputs * GROUP), 1)
        by_split = np.repeat(np.arange(len(trees.tree_starts) - 1), np.diff(trees.tree_starts))
        uses = np.column_stack(np.divmod(distinct(by_split * count + self.owners), count))
        parts = {
            first: uses[uses[:, 1] // step == first // step] for first in range(0, count, step)
        }
        model, masks = (trees, predictor.leaf_values, self.owners), trees.workspace()
        groups = zip(predictor.turns(features), predictor.turns(donors), strict=True)
        for (rows, own), (_, given) in groups:
            for first, part in parts.items():
                table = np.zeros((outputs, min(step, count - first), GROUP))
                _add_changes(*model, part, first, own, given, masks, table)
                found, places = np.nonzero(table[:, :, : len(features) - rows.start].any(axis=0))
                yield Changes(found + first, places + rows.start, table[:, found, places])


@helper
def _descend(
    trees: MaskedTrees,
    tree: int,
    owners: np.ndarray,
    feature: int,
    own: np.ndarray,
    given: np.ndarray,
    masks: np.ndarray,
) -> None:
    """Send the rows down one tree as `add_trees` does, with the `given` turns for one feature."""
    first, last, beyond = trees.tree_starts[tree], trees.tree_starts[tree + 1], masks[LEAF_BITS:]
    for word in range(MASK_WORDS):
        beyond[0, word], beyond[last - first + 1, word] = ~uint64(0), uint64(0)
    for split in range(uint64(first), uint64(last)):
        left = load_mask(given, split) if owners[split] == feature else load_mask(own, split)
        low = load_mask(beyond, trees.splits[split, LOW])
        high = load_mask(beyond, trees.splits[split, HIGH])
        store_mask(beyond, trees.splits[split, MIDDLE], blend_masks(left, high, low))


@helper
def _read_leaves(
    trees: MaskedTrees,
    tree: int,
    leaf_values: np.ndarray,
    masks: np.ndarray,
    numbers: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write the value of the leaf that each row has reached."""
    first = trees.tree_starts[tree]
    leaves = trees.tree_starts[tree + 1] - first + 1
    size = 1 if leaves <= 256 else LEAF_BITS // 8
    number_leaves(masks[LEAF_BITS:], leaves, masks, numbers, size)
    for row in range(uint64(len(values))):
        values[row] = 0.0
    add_leaves(leaf_values[first + tree :], numbers, size, values)


@kernel
def _add_changes(
    trees: MaskedTrees,
    leaf_values: np.ndarray,
    owners: np.ndarray,
    uses: np.ndarray,
    first_feature: int,
    own: np.ndarray,
    given: np.ndarray,
    masks: np.ndarray,
    table: np.ndarray,
) -> None:
    """Add to `table` (outputs, features, rows). `uses` are the pairs of a tree and a feature in it.

    A row that stays in its leaf adds exactly 0.
    """
    use_widest_vectors()
    numbers = np.empty(LEAF_BITS // 8 * GROUP, np.uint8)
    before, after = np.empty(GROUP), np.empty(GROUP)
    for use in range(len(uses)):
        tree, feature = uses[use, 0], uses[use, 1]
        if use == 0 or tree != uses[use - 1, 0]:
            _descend(trees, tree, owners, feature, own, own, masks)
            _read_leaves(trees, tree, leaf_values, masks, numbers, before)
        _descend(trees, tree, owners, feature, own, given, masks)
        _read_leaves(trees, tree, leaf_values, masks, numbers, after)
        sums = table[tree % len(table), feature - first_feature]
        for row in range(uint64(GROUP)):
            sums[row] += after[row] - before[row]
