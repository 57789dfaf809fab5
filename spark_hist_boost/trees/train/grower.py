"""Leaf-wise growth of an iteration's trees, a batch of nodes at a time.

    _plan_batch --> a `SplitFinder`'s steps find the nodes' splits --> _record_splits --> again

Each tree has a heap of its leaves, ordered by the gain of their best splits, which are found in
`hist/splitting.py`. The first leaf is *expanded*: it gets two children, which make the next batch.
Its split is then *taken* into the tree, and the children enter the heap.

Where a batch is costly, as between hosts or under `jobs`, the plan also expands leaves whose turn
has not come, as far as the `CostModel` expects it to pay. If its turn never comes, such a leaf
stays a leaf. So speculative expansion saves batches, and never changes a tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.communicator import reserved
from spark_hist_boost.collective.roles import Costs
from spark_hist_boost.compiled import helper
from spark_hist_boost.data.hashing import mix_word
from spark_hist_boost.steps import GO_ON, STOP, Step, bind
from spark_hist_boost.trees.hist import gain
from spark_hist_boost.trees.hist.batch import (
    BUILDS,
    NO_COLUMN,
    NO_NODE,
    SEARCHES,
    SPLIT_FIELDS,
    Batch,
    BestSplits,
)
from spark_hist_boost.trees.hist.dense import LANES
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.partition import SplitList
from spark_hist_boost.trees.hist.pool import BIN_BYTES, CELL_BYTES, HELD_SHARE
from spark_hist_boost.trees.hist.splitting import outranks
from spark_hist_boost.trees.train.problem import Bounds, Problem, child_bounds_inline
from spark_hist_boost.trees.train.protocol import Partitions
from spark_hist_boost.trees.train.sampling import ColumnSampler

# A searched node has the split info of its best split, whether or not that is `taken`. Once it is
# expanded, its children are `child` and the next; until then `child` is 0. `key` is a hash of its
# path from the root, and `low` and `high` bound the values of all nodes below it.
NODE = np.dtype(
    SPLIT_FIELDS
    + [(name, np.int64) for name in ("tree", "parent", "child", "depth")]
    + [(name, np.int64) for name in ("is_searched", "has_splittable_child", "taken")]
    + [(name, np.float64) for name in ("gain", "low", "high")]
    + [("key", np.uint64)]
)

# A tree has `queued` leaves in its heap, and `speculated` ones that are expanded but not taken.
# `min_gain` is the least gain taken so far, and `cutoff` is what a split needed in the last tree.
_TREE = np.dtype(
    [(name, np.int64) for name in ("queued", "splits_left", "speculated")]
    + [(name, np.float64) for name in ("min_gain", "cutoff")]
)

_SECONDS_PER_DENSE_VALUE = 1.2e-9
_SECONDS_PER_SPARSE_ENTRY = 1e-8
_SECONDS_PER_BYTE_BUILT = 4e-9  # of a histogram: to send, merge, subtract and search it
_SECONDS_PER_BYTE_SEARCHED = 1e-10
_MAX_CAPACITY = 4096
_OVERBOOKING = 8  # Sparse histograms get room for their largest size, which few reach.

# One tree's cutoff is close to the last one's, so it predicts well which leaves will be split.
_EVEN_ODDS = 0.85  # the share of the cutoff at which a gain is as likely to be taken as not
_STEEPNESS = 8  # the power by which the odds fall with the gain
_HOPELESS = 10.0  # the cap on the ratio that is raised to that power


class Grower:
    """The state of an iteration's trees, and the steps that grow them."""

    def __init__(self, problem: Problem, costs: Costs, pool_bytes: int) -> None:
        """`pool_bytes` is the most that a worker's histogram pool may take."""
        settings, trees, nodes = problem.settings, problem.outputs, problem.most_nodes
        self._problem, self.pool_bytes = problem, pool_bytes
        self.cost_model, self.sampler = CostModel.of(problem, costs), ColumnSampler(problem)
        self.batch = Batch.empty(self.cost_model.capacity, self.sampler.sample_words)
        masks = reserved((nodes, problem.layout.mask_bytes), np.uint8)
        self.splits = SplitList(np.zeros(2, int), np.zeros((nodes // 2, 3), np.int64), masks)
        self.sides: dict[int, np.ndarray] = {}  # by node: the column learner's bitmaps of rows
        self.held = np.zeros(nodes, int)
        heaps = np.zeros((trees + 1, 2 * problem.most_leaves), int)
        node_table, tree_table = np.zeros(nodes, NODE), np.zeros(trees, _TREE)
        self._state = _State(
            node_table, tree_table, heaps, self.splits, self.held, np.zeros(1, int)
        )
        min_rows, held_bytes = 2 * settings.min_instances_per_node, pool_bytes * HELD_SHARE
        self._limits = _Limits(int(settings.max_depth), int(min_rows), int(held_bytes))
        self._roots = np.zeros(trees, NODE)
        self._roots["tree"], self._roots["parent"] = range(trees), NO_NODE

    @property
    def nodes(self) -> np.ndarray:
        """The roots and the expanded nodes' children, as NODE records."""
        return self._state.nodes[: len(self._roots) + 2 * self.splits.span[1]]

    def reset(self, bounds: Bounds) -> None:
        """Make each tree a bare root, whose descendants' values lie within `bounds`."""
        roots, trees = self._roots, self._state.trees
        roots["key"] = self.sampler.root_keys
        roots["low"], roots["high"] = bounds
        self._state.nodes[: len(roots)] = roots
        trees["cutoff"] = np.where(trees["splits_left"], 0.0, trees["min_gain"])
        trees["splits_left"], trees["min_gain"] = self._problem.most_leaves - 1, np.inf
        trees["speculated"] = self.splits.span[1] = self.held[:] = self._state.held_bytes[0] = 0
        self.sides.clear()

    def steps(self, params: SplitParams, search: Sequence[Step], best: BestSplits) -> list[Step]:
        """Return the steps of one batch. `search` must leave each worker's splits in `best`."""
        state, batch, limits = self._state, self.batch, self._limits
        return [
            bind(_plan_batch, state, batch, limits, params, self.cost_model),
            *self.sampler.steps(batch, state.nodes),
            *search,
            bind(_record_splits, state, batch, limits, best),
        ]

    def partitions(self, goss_threshold: float, first: int = 0) -> Partitions:
        """Return the expanded nodes' splits from number `first` on, as the shards apply them."""
        nodes, columns, _ = self.splits.table[first : self.splits.span[1]].T.copy()
        if self.sides:
            sides = [self.sides[node] for node in nodes.tolist()]
            lengths = np.array(list(map(len, sides)), np.int64)
            bitmaps = np.concatenate([np.empty(0, np.uint8), *sides])
        else:
            lengths = np.full(len(nodes), self.splits.masks.shape[1])
            bitmaps = self.splits.masks[nodes].reshape(-1)
        earlier, top = np.array([first]), np.array([goss_threshold])
        return Partitions(earlier, top, nodes, columns, lengths, bitmaps)


class _State(NamedTuple):
    nodes: np.ndarray  # NODE (most nodes,)
    trees: np.ndarray  # _TREE (trees,)
    heaps: np.ndarray  # int64 (trees + 1, 2 * most leaves); the last is scratch for speculation
    splits: SplitList  # the expanded nodes' splits; its masks are by node
    held: np.ndarray  # int64, by node: the bytes of its histogram in the pool, or 0
    held_bytes: np.ndarray  # int64 (1,): their sum


class _Limits(NamedTuple):
    max_depth: int  # negative for none
    min_rows: int  # the fewest that a node needs to be split
    held_bytes: int


class CostModel(NamedTuple):
    """Rough costs, which weigh work that may be wasted against the cost of one more batch."""

    capacity: int  # the most builds or searches in a batch
    batch_bytes: float  # the most bytes of one worker's histograms in a batch
    batch_seconds: float  # what an empty batch costs each tree
    workers: float
    rows: int
    row_seconds: float
    dense_bytes: float  # of a histogram
    sparse_bytes: float  # of a histogram, at most
    sparse_row_bytes: float  # what a row adds to that

    @classmethod
    def of(cls, problem: Problem, costs: Costs) -> "CostModel":
        """Estimate a fit's costs. A batch that costs nothing has a split's children, or roots."""
        layout, fraction = problem.layout, problem.settings.feature_fraction
        dense, sparse = BIN_BYTES * layout.dense_bins, CELL_BYTES * layout.sparse_cells
        room = costs.answer_bytes * _OVERBOOKING // max(_OVERBOOKING * dense + sparse, 1)
        roots = min(problem.outputs, LANES) + 1  # `_is_full` always leaves room for two more.
        capacity = min(room, problem.most_nodes, _MAX_CAPACITY if costs.round_seconds else roots)
        return cls(
            capacity=max(capacity, 2),
            batch_bytes=float(costs.answer_bytes),
            batch_seconds=costs.round_seconds / problem.outputs,
            workers=float(costs.workers),
            rows=problem.rows,
            row_seconds=row_seconds(problem),
            dense_bytes=float(fraction * dense),
            sparse_bytes=float(fraction * sparse),
            sparse_row_bytes=float(fraction * CELL_BYTES * problem.entries_per_row),
        )


def row_seconds(problem: Problem) -> float:
    """Estimate the time that it takes to add a row to a histogram."""
    dense = _SECONDS_PER_DENSE_VALUE * len(problem.layout.dense)
    return float(dense + _SECONDS_PER_SPARSE_ENTRY * problem.entries_per_row)


@helper
def _plan_batch(
    state: _State, batch: Batch, limits: _Limits, params: SplitParams, costs: CostModel
) -> int:
    """Take the splits whose turn is certain, and fill the batch. STOP once all trees are done."""
    batch.sizes[BUILDS] = batch.sizes[SEARCHES] = 0
    nodes, ahead, room = state.nodes, state.heaps[-1], costs.batch_bytes
    for root in range(len(state.trees)):
        tree, heap = state.trees[root], state.heaps[root]
        # Where batches are free, a few roots are built together, and then one tree after another.
        has_children = batch.sizes[SEARCHES] and nodes[batch.searches[0].node].depth
        if _is_full(batch, room) or (has_children and not costs.batch_seconds):
            break
        if not nodes[root].is_searched:
            _add_build(batch, root, root)
            _add_search(batch, nodes, root, NO_NODE, NO_NODE)
            room -= _histogram_bytes(costs, costs.rows / costs.workers)
            continue
        _take_splits(state, root, params)
        # Grow on in a copy of the heap, as if no unsearched child had a split. Turn 0 is certain.
        size = tree.queued if costs.batch_seconds else min(tree.queued, 1)
        for i in range(size):
            ahead[i] = heap[i]
        for turn in range(tree.splits_left):
            if not size or _is_full(batch, room):
                break
            leaf, size = ahead[0], _pop(nodes, ahead, size)
            node = nodes[leaf]
            smaller = min(node.left_count, node.count - node.left_count)
            if not _awaits_search(node, tree.splits_left - turn):
                for child in range(node.child, node.child + 2 * (node.child > 0)):
                    size = _push(nodes, ahead, size, child)
            elif not turn or (
                tree.speculated < len(heap) // 2
                and _pays_to_speculate(costs, node.gain, tree.cutoff, node.count, smaller)
            ):
                _expand(state, leaf, params)
                _add_children(batch, state, leaf, limits)
                builds = 1 if state.held[leaf] else 2
                room -= _histogram_bytes(costs, smaller / costs.workers) * builds
    return GO_ON if batch.sizes[SEARCHES] else STOP


@helper
def _record_splits(state: _State, batch: Batch, limits: _Limits, best: BestSplits) -> None:
    """Give each searched node the best of the workers' splits, and decide what the pools hold."""
    nodes = state.nodes
    for i in range(batch.sizes[SEARCHES]):
        search, winner, size = batch.searches[i], 0, 1
        for worker in range(len(best.info)):
            rival = best.info[worker, i]
            winner = worker if outranks(rival.score, rival.column, best.info[winner, i]) else winner
            size = max(size, rival.size)
        node, split = nodes[search.node], best.info[winner, i]
        node.gradient, node.hessian, node.count = gain.total_sums(best.info[0, i])
        node.left_gradient, node.left_hessian, node.left_count = gain.left_sums(split)
        node.gain, node.threshold = split.score - split.parent_score, split.threshold
        node.is_searched = 1
        node.column = split.column if _can_split(node.count, node.depth, limits) else NO_COLUMN
        for byte in range(best.masks.shape[2]):
            state.splits.masks[search.node, byte] = best.masks[winner, i, byte]
        larger = max(node.left_count, node.count - node.left_count)
        node.has_splittable_child = node.column >= 0 and _can_split(larger, node.depth + 1, limits)
        state.held[search.node] = size * node.has_splittable_child
        state.held_bytes[0] += state.held[search.node]
        if node.depth:
            _release(state, node.parent)
        else:
            state.trees[node.tree].queued = _push(nodes, state.heaps[node.tree], 0, search.node)
    while state.held_bytes[0] > limits.held_bytes:  # The leaf of least gain would be split last.
        least = NO_NODE
        for number in range(len(state.trees) + 2 * state.splits.span[1]):
            if state.held[number] and (least == NO_NODE or nodes[number].gain < nodes[least].gain):
                least = number
        _release(state, least)


@helper
def _take_splits(state: _State, root: int, params: SplitParams) -> None:
    """Split a tree's best leaf, again and again, until that needs a search or the tree is full."""
    nodes, tree, heap = state.nodes, state.trees[root], state.heaps[root]
    while tree.queued and tree.splits_left and not _awaits_search(nodes[heap[0]], tree.splits_left):
        leaf, tree.queued = heap[0], _pop(nodes, heap, tree.queued)
        node = nodes[leaf]
        if not node.child:
            _expand(state, leaf, params)
        _release(state, leaf)
        node.taken, tree.min_gain = 1, min(tree.min_gain, node.gain)
        tree.splits_left, tree.speculated = tree.splits_left - 1, tree.speculated - 1
        for child in range(node.child, node.child + 2):
            tree.queued = _push(nodes, heap, tree.queued, child)
    if not tree.splits_left:
        for leaf in heap[: tree.queued]:
            _release(state, leaf)
        tree.queued = 0


@helper
def _awaits_search(node: Any, splits_left: int) -> bool:
    """Say whether a leaf's children must be searched before the tree can go on from its split."""
    return node.has_splittable_child != 0 and node.child == 0 and splits_left > 1


@helper
def _expand(state: _State, leaf: int, params: SplitParams) -> None:
    """List a leaf's split for the shards to apply, and give the leaf two children."""
    node, split = state.nodes[leaf], state.splits.table[state.splits.span[1]]
    split[0], split[1], split[2] = leaf, node.column, leaf
    node.child = len(state.trees) + 2 * state.splits.span[1]
    state.splits.span[1] += 1
    state.trees[node.tree].speculated += 1
    sums = gain.left_sums(node), gain.minus(gain.total_sums(node), gain.left_sums(node))
    params, direction = gain.for_node(params, node), gain.direction(node.column, params)
    left_value = gain.value_and_score(sums[0], params.l2, params)[0]
    right_value = gain.value_and_score(sums[1], params.l2, params)[0]
    bounds = child_bounds_inline((node.low, node.high), direction, (left_value, right_value))
    for side in range(2):
        child = state.nodes[node.child + side]
        child.tree, child.parent, child.depth = node.tree, leaf, node.depth + 1
        child.gradient, child.hessian, child.count = sums[side]
        child.low, child.high = bounds[side]
        child.key, child.column = mix_word(~node.key + uint64(side)), NO_COLUMN
        child.child = child.taken = 0


@helper
def _add_children(batch: Batch, state: _State, parent: int, limits: _Limits) -> None:
    """Add a split's children to the batch. The larger is built only if its parent is not held."""
    nodes, left, is_held = state.nodes, state.nodes[parent].child, state.held[parent] > 0
    side = int64(nodes[left + 1].count < nodes[left].count)
    smaller, larger = left + side, left + 1 - side
    for child in smaller, larger:
        is_subtracted = is_held and child == larger
        is_searched = _can_split(nodes[child].count, nodes[child].depth, limits)
        if not is_subtracted and (is_held or is_searched):
            _add_build(batch, child, nodes[child].tree)
        if is_searched:
            _add_search(batch, nodes, child, parent if is_subtracted else NO_NODE, smaller)


@helper
def _add_build(batch: Batch, node: int, tree: int) -> None:
    batch.builds[batch.sizes[BUILDS], 0], batch.builds[batch.sizes[BUILDS], 1] = node, tree
    batch.sizes[BUILDS] += 1


@helper
def _add_search(batch: Batch, nodes: np.ndarray, number: int, parent: int, sibling: int) -> None:
    search, node = batch.searches[batch.sizes[SEARCHES]], nodes[number]
    search.node, search.tree, search.parent, search.sibling = number, node.tree, parent, sibling
    search.low, search.high = node.low, node.high
    batch.sizes[SEARCHES] += 1


@helper
def _is_full(batch: Batch, room: float) -> bool:
    used = max(batch.sizes[BUILDS], batch.sizes[SEARCHES])
    return used + 2 > len(batch.builds) or (used > 0 and room <= 0)


@helper
def _can_split(rows: int, depth: int, limits: _Limits) -> bool:
    return depth != limits.max_depth and rows >= limits.min_rows


@helper
def _release(state: _State, node: int) -> None:
    """Let the pools drop a node's histogram."""
    state.held_bytes[0] -= state.held[node]
    state.held[node] = 0


@helper
def _pays_to_speculate(
    costs: CostModel, split_gain: float, cutoff: float, rows: int, smaller: int
) -> bool:
    """Say whether to expand a leaf before its turn, given its rows and its smaller child's."""
    odds_against = min(_EVEN_ODDS * cutoff / split_gain, _HOPELESS) ** _STEEPNESS
    seconds = (
        costs.row_seconds * smaller / costs.workers
        + _SECONDS_PER_BYTE_BUILT * _histogram_bytes(costs, smaller / costs.workers)
        + _SECONDS_PER_BYTE_SEARCHED * _histogram_bytes(costs, float(rows))
    )
    return odds_against * seconds <= costs.batch_seconds


@helper
def _histogram_bytes(costs: CostModel, rows: float) -> float:
    return costs.dense_bytes + min(costs.sparse_bytes, rows * costs.sparse_row_bytes)


@helper
def _push(nodes: np.ndarray, heap: np.ndarray, size: int, leaf: int) -> int:
    """Add a leaf to the heap `heap[:size]`, unless it has no split. Return the new size."""
    if nodes[leaf].column < 0:
        return size
    i = size
    while i and _comes_before(nodes, leaf, heap[i - 1 >> 1]):
        heap[i], i = heap[i - 1 >> 1], i - 1 >> 1
    heap[i] = leaf
    return size + 1


@helper
def _pop(nodes: np.ndarray, heap: np.ndarray, size: int) -> int:
    """Remove the heap's first leaf, and return the new size."""
    size, last, i = size - 1, heap[size - 1], 0
    while 2 * i + 1 < size:
        left, right = 2 * i + 1, min(2 * i + 2, size - 1)
        child = right if _comes_before(nodes, heap[right], heap[left]) else left
        if not _comes_before(nodes, heap[child], last):
            break
        heap[i], i = heap[child], child
    heap[i] = last
    return size


@helper
def _comes_before(nodes: Any, first: int, second: int) -> bool:
    """Order leaves by gain, depth and then left to right. Their numbers depend on the batches."""
    one, other = nodes[first], nodes[second]
    if one.gain != other.gain:
        return one.gain > other.gain
    if one.depth != other.depth:
        return one.depth < other.depth
    while nodes[first].parent != nodes[second].parent:
        first, second = nodes[first].parent, nodes[second].parent
    return first < second
