"""Best-first growth of an iteration's trees, a batch of nodes at a time.

    plan a batch --> the strategy's steps find its splits --> record them --> plan again

A tree is always the one that splitting the best leaf, one at a time, would give. Where a batch is
dear, as between hosts or under `jobs`, the plan also *expands* leaves whose turn has not come, and
has their children searched early. An expanded leaf whose turn never comes stays a leaf.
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
    Batch,
    Splits,
    left_of,
    outranks,
    sums_of,
)
from spark_hist_boost.trees.hist.gain import Rules, direction_of, leaf, less, within
from spark_hist_boost.trees.hist.partition import SplitList
from spark_hist_boost.trees.hist.pool import HELD_SHARE
from spark_hist_boost.trees.train.constraints import Bounds, divided_inline
from spark_hist_boost.trees.train.nodes import NODE, TREE, Growth, pop, push
from spark_hist_boost.trees.train.pacing import Pace, histogram_bytes, is_worth_searching_early
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Partitions
from spark_hist_boost.trees.train.sampling import ColumnSampler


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

    def steps(self, rules: Rules, search: Sequence[Step], best: Splits) -> list[Step]:
        """`search` leaves each worker's best splits in `best`."""
        state = self._growth, self.batch, self._limits
        return [
            bind(_plan, *state, rules, self.pace, self._rows),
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
def _plan(growth: Growth, batch: Batch, limits: Limits, rules: Rules, pace: Pace, rows: int) -> int:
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
        _take_certain(growth, number, rules)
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
                _expand(growth, first, rules)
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
def _take_certain(growth: Growth, number: int, rules: Rules) -> None:
    nodes, tree, heap = growth.nodes, growth.trees[number], growth.heaps[number]
    while tree.queued and tree.splits_left and not _awaits_search(nodes[heap[0]], tree.splits_left):
        first, tree.queued = heap[0], pop(nodes, heap, tree.queued)
        node = nodes[first]
        if not node.child:
            _expand(growth, first, rules)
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
def _expand(growth: Growth, number: int, rules: Rules) -> None:
    """List its split for the shards, and give it children."""
    node, split = growth.nodes[number], growth.splits.table[growth.splits.span[1]]
    split[0], split[1], split[2] = number, node.column, number
    node.child = len(growth.trees) + 2 * growth.splits.span[1]
    growth.splits.span[1] += 1
    growth.trees[node.tree].early += 1
    sums, rules = (left_of(node), less(sums_of(node), left_of(node))), within(rules, node)
    steps = leaf(sums[0], rules.l2, rules)[0], leaf(sums[1], rules.l2, rules)[0]
    bounds = divided_inline((node.low, node.high), direction_of(node.column, rules), steps)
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
