"""Best-first growth of an iteration's trees, a batch of nodes at a time.

    plan a batch --> the strategy's steps find its splits --> record them --> plan again

A tree is always the one that splitting the best leaf, one at a time, would give. Where a batch is
dear, as between hosts or under `jobs`, the plan also *expands* leaves whose turn has not come, and
has their children searched early. An expanded leaf whose turn never comes stays a leaf.

How many nodes to search in a batch. It weighs wasted work, and never changes a tree.

The state of an iteration's trees, as arrays: a table of nodes, and a heap of leaves each.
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
from spark_hist_boost.trees.hist.batch import (
    BUILDS,
    NO_COLUMN,
    NO_NODE,
    SEARCHES,
    SPLIT_FIELDS,
    Batch,
    Splits,
    left_of,
    outranks,
    sums_of,
)
from spark_hist_boost.trees.hist.gain import SplitParams, direction_of, leaf, less, within
from spark_hist_boost.trees.hist.partition import SplitList
from spark_hist_boost.trees.hist.pool import BIN_BYTES, CELL_BYTES, HELD_SHARE
from spark_hist_boost.trees.train.problem import Bounds, Problem, divided_inline
from spark_hist_boost.trees.train.protocol import Partitions
from spark_hist_boost.trees.train.sampling import ColumnSampler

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


_SECONDS_A_CELL = 1.2e-9
_SECONDS_AN_ENTRY = 1e-8
_SECONDS_A_BYTE = 4e-9  # of a histogram: to send, merge, subtract and search
_SECONDS_A_BYTE_SEARCHED = 1e-10
_LARGEST_BATCH = 4096
_RESERVE = 8  # sparse histograms are given room for their largest size, which few of them reach

# One tree's cutoff is close to the last one's, so it tells well which leaves will be split.
_EVEN_ODDS = 0.85  # the share of it at which a gain is as likely to be taken as not
_STEEPNESS = 8
_HOPELESS = 10.0


class Pace(NamedTuple):
    capacity: int  # of a batch, in histograms
    batch_bytes: float  # of one worker's
    batch_seconds: float  # what an empty batch costs each tree
    workers: float
    row_seconds: float
    dense_bytes: float
    sparse_bytes: float  # at most
    sparse_row_bytes: float

    @classmethod
    def of(cls, problem: Problem, costs: Costs) -> "Pace":
        """Where a batch costs nothing, it is one split's two children."""
        layout, fraction = problem.layout, problem.settings.feature_fraction
        dense, sparse = BIN_BYTES * layout.dense_bins, CELL_BYTES * layout.sparse_cells
        room = costs.answer_bytes * _RESERVE // max(_RESERVE * dense + sparse, 1)
        capacity = min(room, problem.most_nodes, _LARGEST_BATCH) if costs.round_seconds else 0
        return cls(
            max(capacity, 2),
            float(costs.answer_bytes),
            costs.round_seconds / problem.outputs,
            float(costs.workers),
            row_seconds(problem),
            float(fraction * dense),
            float(fraction * sparse),
            float(fraction * CELL_BYTES * problem.entries_a_row),
        )


def row_seconds(problem: Problem) -> float:
    """Roughly what it takes to add a row to a histogram."""
    dense = _SECONDS_A_CELL * len(problem.layout.dense)
    return float(dense + _SECONDS_AN_ENTRY * problem.entries_a_row)


@helper
def histogram_bytes(pace: Pace, rows: float) -> float:
    """An estimate, for so many rows on one worker."""
    return pace.dense_bytes + min(pace.sparse_bytes, rows * pace.sparse_row_bytes)


@helper
def is_worth_searching_early(pace: Pace, gain: float, cutoff: float, rows: int, built: int) -> bool:
    """For the children of a leaf with so many rows, of which so many are the smaller child's."""
    odds_against = min(_EVEN_ODDS * cutoff / gain, _HOPELESS) ** _STEEPNESS
    seconds = (
        pace.row_seconds * built / pace.workers
        + _SECONDS_A_BYTE * histogram_bytes(pace, built / pace.workers)
        + _SECONDS_A_BYTE_SEARCHED * histogram_bytes(pace, float(rows))
    )
    return odds_against * seconds <= pace.batch_seconds


class Limits(NamedTuple):
    depth: int
    rows: int  # the fewest that a node needs to be split
    held_bytes: int


class Grower:
    def __init__(self, problem: Problem, costs: Costs, pool_bytes: int) -> None:
        """`pool_bytes` is the most that a worker's pool of histograms may take."""
        settings, trees, count = problem.settings, problem.outputs, problem.most_nodes
        self._leaves, self.pace = problem.most_leaves, Pace.of(problem, costs)
        self.sampler, self.pool_bytes = ColumnSampler(problem), pool_bytes
        self.batch = Batch.empty(self.pace.capacity, self.sampler.draw_words)
        self.nodes, self._trees = np.zeros(count, NODE), np.zeros(trees, TREE)
        masks = reserved((count, problem.layout.mask_bytes), np.uint8)
        self.splits = SplitList(np.zeros(2, int), np.zeros((count // 2, 3), np.int64), masks)
        self.sides: dict[int, np.ndarray] = {}  # by node, under the column learner
        self.held, heaps = np.zeros(count, int), np.zeros((trees + 1, 2 * self._leaves), int)
        self._growth = Growth(
            self.nodes, self._trees, heaps, self.splits, self.held, np.zeros(1, int)
        )
        rows = 2 * settings.min_instances_per_node
        self._limits = Limits(int(settings.max_depth), int(rows), int(pool_bytes * HELD_SHARE))
        self._rows, self._roots = problem.rows, np.zeros(trees, NODE)
        self._roots["tree"], self._roots["parent"] = range(trees), NO_NODE

    def steps(self, params: SplitParams, search: Sequence[Step], best: Splits) -> list[Step]:
        """`search` leaves each worker's best splits in `best`."""
        state = self._growth, self.batch, self._limits
        return [
            bind(_plan, *state, params, self.pace, self._rows),
            *self.sampler.steps(self.batch, self.nodes),
            *search,
            bind(_record, *state, best),
        ]

    def plant(self, bounds: Bounds) -> None:
        """Start each tree as a root."""
        roots, trees = self._roots, self._trees
        roots["key"], (roots["low"], roots["high"]) = self.sampler.root_keys, bounds
        self.nodes[: len(roots)] = roots
        trees["cutoff"] = np.where(trees["splits_left"], 0.0, trees["least_gain"])
        trees["splits_left"], trees["least_gain"], trees["early"] = self._leaves - 1, np.inf, 0
        self.splits.span[1] = self.held[:] = self._growth.held_bytes[0] = 0
        self.sides.clear()

    def partitions(self, top: float, earlier: int = 0) -> Partitions:
        """The expanded nodes' splits, without the first few."""
        nodes, columns, _ = self.splits.table[earlier : self.splits.span[1]].T.copy()
        if self.sides:
            sides = [self.sides[node] for node in nodes.tolist()]
            lengths = np.array(list(map(len, sides)), np.int64)
            bitmaps = np.concatenate([np.empty(0, np.uint8), *sides])
        else:
            lengths = np.full(len(nodes), self.splits.masks.shape[1])
            bitmaps = self.splits.masks[nodes].reshape(-1)
        return Partitions(np.array([earlier]), np.array([top]), nodes, columns, lengths, bitmaps)


@helper
def _plan(
    growth: Growth, batch: Batch, limits: Limits, params: SplitParams, pace: Pace, rows: int
) -> int:
    """Take every split whose turn is certain, and fill the batch with what the next ones await."""
    batch.sizes[BUILDS] = batch.sizes[SEARCHES] = 0
    nodes, ahead, room = growth.nodes, growth.heaps[-1], pace.batch_bytes
    for number in range(len(growth.trees)):
        tree, heap = growth.trees[number], growth.heaps[number]
        if _is_full(batch, room):
            break
        if not nodes[number].is_searched:
            _add_build(batch, number, number)
            _add_search(batch, nodes, number, NO_NODE, NO_NODE)
            room -= histogram_bytes(pace, rows / pace.workers)
            continue
        _take_certain(growth, number, params)
        # Play on as if no unknown child had a split. Those that have one push the rest back.
        size = tree.queued if pace.batch_seconds else min(tree.queued, 1)
        for place in range(size):
            ahead[place] = heap[place]
        for turn in range(tree.splits_left):
            if not size or _is_full(batch, room):
                break
            first, size = ahead[0], pop(nodes, ahead, size)
            node = nodes[first]
            built = min(node.left_count, node.count - node.left_count)
            if not _awaits_search(node, tree.splits_left - turn):
                for child in range(node.child, node.child + 2 * (node.child > 0)):
                    size = push(nodes, ahead, size, child)
            elif not turn or (
                tree.early < len(heap) // 2
                and is_worth_searching_early(pace, node.gain, tree.cutoff, node.count, built)
            ):
                _expand(growth, first, params)
                _add_children(batch, growth, first, limits)
                room -= histogram_bytes(pace, built / pace.workers) * (
                    1 if growth.held[first] else 2
                )
    return GO_ON if batch.sizes[SEARCHES] else STOP


@helper
def _is_full(batch: Batch, room: float) -> bool:
    used = max(batch.sizes[BUILDS], batch.sizes[SEARCHES])
    return used + 2 > len(batch.builds) or (used > 0 and room <= 0)


@helper
def _awaits_search(node: Any, splits_left: int) -> bool:
    """Whether taking this split would leave us needing to know its children's."""
    return node.has_splittable_child != 0 and node.child == 0 and splits_left > 1


@helper
def _take_certain(growth: Growth, number: int, params: SplitParams) -> None:
    nodes, tree, heap = growth.nodes, growth.trees[number], growth.heaps[number]
    while tree.queued and tree.splits_left and not _awaits_search(nodes[heap[0]], tree.splits_left):
        first, tree.queued = heap[0], pop(nodes, heap, tree.queued)
        node = nodes[first]
        if not node.child:
            _expand(growth, first, params)
        _release(growth, first)
        node.taken, tree.least_gain = 1, min(tree.least_gain, node.gain)
        tree.splits_left, tree.early = tree.splits_left - 1, tree.early - 1
        for child in range(node.child, node.child + 2):
            tree.queued = push(nodes, heap, tree.queued, child)
    if not tree.splits_left:
        for node in heap[: tree.queued]:
            _release(growth, node)
        tree.queued = 0


@helper
def _expand(growth: Growth, number: int, params: SplitParams) -> None:
    """List its split for the shards, and give it children."""
    node, split = growth.nodes[number], growth.splits.table[growth.splits.span[1]]
    split[0], split[1], split[2] = number, node.column, number
    node.child = len(growth.trees) + 2 * growth.splits.span[1]
    growth.splits.span[1] += 1
    growth.trees[node.tree].early += 1
    sums, params = (left_of(node), less(sums_of(node), left_of(node))), within(params, node)
    steps = leaf(sums[0], params.l2, params)[0], leaf(sums[1], params.l2, params)[0]
    bounds = divided_inline((node.low, node.high), direction_of(node.column, params), steps)
    for side in range(2):
        child = growth.nodes[node.child + side]
        child.tree, child.parent, child.depth = node.tree, number, node.depth + 1
        child.gradient, child.hessian, child.count = sums[side]
        child.low, child.high = bounds[side]
        child.key, child.column = mix_word(~node.key + uint64(side)), NO_COLUMN
        child.child = child.taken = 0


@helper
def _add_children(batch: Batch, growth: Growth, parent: int, limits: Limits) -> None:
    """The larger child is built only if the pool has dropped its parent."""
    nodes, left, is_held = growth.nodes, growth.nodes[parent].child, growth.held[parent] > 0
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
def _can_split(rows: int, depth: int, limits: Limits) -> bool:
    return depth != limits.depth and rows >= limits.rows


@helper
def _record(growth: Growth, batch: Batch, limits: Limits, best: Splits) -> None:
    """Give each searched node the best of the workers' splits, and decide what the pools keep."""
    for place in range(batch.sizes[SEARCHES]):
        search, winner, size = batch.searches[place], 0, 1
        for worker in range(len(best.info)):
            own = best.info[worker, place]
            winner = worker if outranks(own.score, own.column, best.info[winner, place]) else winner
            size = max(size, own.size)
        node, split = growth.nodes[search.node], best.info[winner, place]
        node.gradient, node.hessian, node.count = sums_of(best.info[0, place])
        node.left_gradient, node.left_hessian, node.left_count = left_of(split)
        node.gain, node.threshold = split.score - split.parent_score, split.threshold
        node.is_searched = 1
        node.column = split.column if _can_split(node.count, node.depth, limits) else NO_COLUMN
        for byte in range(best.masks.shape[2]):
            growth.splits.masks[search.node, byte] = best.masks[winner, place, byte]
        larger = max(node.left_count, node.count - node.left_count)
        node.has_splittable_child = node.column >= 0 and _can_split(larger, node.depth + 1, limits)
        growth.held[search.node] = size * node.has_splittable_child
        growth.held_bytes[0] += growth.held[search.node]
        if node.depth:
            _release(growth, node.parent)
        else:
            growth.trees[node.tree].queued = push(
                growth.nodes, growth.heaps[node.tree], 0, search.node
            )
    while growth.held_bytes[0] > limits.held_bytes:  # those of least gain would be split last
        least = NO_NODE
        for number in range(len(growth.trees) + 2 * growth.splits.span[1]):
            if growth.held[number] and (
                least == NO_NODE or growth.nodes[number].gain < growth.nodes[least].gain
            ):
                least = number
        _release(growth, least)


@helper
def _release(growth: Growth, node: int) -> None:
    growth.held_bytes[0] -= growth.held[node]
    growth.held[node] = 0
