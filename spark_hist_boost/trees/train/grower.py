"""Best-first growth of one tree, without a round for each split.

The tree is always the one that splitting the best leaf, one at a time, would give. To save rounds
the grower also *expands* leaves whose turn has not come: it has their children searched early.
An expanded leaf whose turn never comes stays a leaf.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.trees.hist.gain import Sums
from spark_hist_boost.trees.hist.histogram import COUNT
from spark_hist_boost.trees.train.settings import TreeSettings

# One tree's cutoff is close to the last one's, so it tells well which leaves will be split.
_EVEN_ODDS = 0.85  # the share of it at which a gain is as likely to be taken as not
_STEEPNESS = 8
_HOPELESS = 10.0


@dataclass(slots=True)
class Split:
    gain: float
    column: int
    left: Sums
    mask: np.ndarray  # these two as in `Found`
    threshold: float
    bitmap: np.ndarray  # as in `Splits`


@dataclass(slots=True, eq=False)
class Node:
    number: int  # within the iteration; it depends on how rounds were batched
    tree: int
    path: int = 1  # a leading 1, then a bit for each turn from the root; it depends on nothing else
    sums: Sums = (0, 0, 0)
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of the steps of it and all below it
    used: frozenset[int] = frozenset()  # the columns that the path splits on
    split: Split | None = None  # the best one, whether or not it is taken
    needs_search: bool = False  # whether the children of that split could be split in turn
    children: tuple["Node", ...] = ()  # once expanded
    taken: bool = False

    @property
    def depth(self) -> int:
        return self.path.bit_length() - 1

    def in_preorder(self) -> Iterator["Node"]:
        """It and the nodes below it, in the finished tree."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children) if node.taken else ()

    def child_sums(self) -> tuple[Sums, Sums]:
        assert self.split is not None
        left, total = self.split.left, self.sums
        return left, (total[0] - left[0], total[1] - left[1], total[2] - left[2])


def can_split(settings: TreeSettings, sums: Sums, depth: int) -> bool:
    return depth != settings.max_depth and sums[COUNT] >= 2 * settings.min_instances_per_node


def children_can_split(settings: TreeSettings, node: Node) -> bool:
    return any(can_split(settings, sums, node.depth + 1) for sums in node.child_sums())


Queue = list[tuple[float, int, Node]]


def _enqueue(queue: Queue, nodes: tuple[Node, ...]) -> None:
    for node in nodes:
        if node.split is not None:
            heapq.heappush(queue, (-node.split.gain, node.path, node))


class Grower:
    def __init__(
        self, settings: TreeSettings, root: Node, expand: Callable[[Node], None], cutoff: float
    ) -> None:
        """`root` has been searched. `expand` gives a node its children.

        `cutoff` is that of a like tree, or 0.
        """
        self._expand, self._like_cutoff = expand, cutoff
        self._least_gain = math.inf
        self._splits_left = settings.max_leaves - 1
        self._queue: Queue = []
        if can_split(settings, root.sums, 0):
            _enqueue(self._queue, (root,))

    @property
    def cutoff(self) -> float:
        """The gain that a split needed to get into the finished tree."""
        return 0.0 if self._splits_left else self._least_gain

    def advance(self) -> Iterator[tuple[Node, float]]:
        """Take every split whose turn is certain, then list the leaves that could be expanded.

        Each comes with the odds that its turn never comes. The first is needed now.
        The tree is finished when there are none.
        """
        while self._queue and self._splits_left:
            if self._awaits_search(self._queue[0][2], self._splits_left):
                break
            priority, _, node = heapq.heappop(self._queue)
            self._least_gain = min(self._least_gain, -priority)
            if not node.children:
                self._expand(node)
            node.taken = True
            self._splits_left -= 1
            _enqueue(self._queue, node.children)
        return self._look_ahead()

    def _look_ahead(self) -> Iterator[tuple[Node, float]]:
        """Play on as if no unknown child had a split. Those that have one push the rest back."""
        queue = self._queue.copy()
        for turn in range(self._splits_left):
            if not queue:
                return
            priority, _, node = heapq.heappop(queue)
            if self._awaits_search(node, self._splits_left - turn):
                shortfall = min(_EVEN_ODDS * self._like_cutoff / -priority, _HOPELESS)
                yield node, shortfall**_STEEPNESS if turn else 0.0
            else:
                _enqueue(queue, node.children)

    def _awaits_search(self, node: Node, splits_left: int) -> bool:
        """Whether taking this split would leave us needing to know its children's."""
        return node.needs_search and not node.children and splits_left > 1
