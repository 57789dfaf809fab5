"""One boosting iteration: the rounds that grow a tree for each output, all in step."""

from fractions import Fraction

import numpy as np

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import from_digits
from spark_hist_boost.losses.fixed_point import scale_bits
from spark_hist_boost.rounds.message import Message, with_prefix
from spark_hist_boost.rounds.roles import Exchange
from spark_hist_boost.trees import sampling
from spark_hist_boost.trees.grower import Grower, Node, Split, can_split
from spark_hist_boost.trees.histogram import COUNT
from spark_hist_boost.trees.protocol import NO_NODE, Found, Searches, Splits, Step
from spark_hist_boost.trees.shard import Problem

# Rough costs, to weigh work that may be wasted against a round. They never change the model.
_SECONDS_A_CELL = 1.5e-9
_SECONDS_A_BIN = 1e-7  # to send, merge, subtract and search

_LARGEST_SUM = 1e150  # gains square it


class Iteration:
    def __init__(
        self, problem: Problem, exchange: Exchange, number: int, scale: np.ndarray
    ) -> None:
        """`scale` is a guess, such as the previous iteration's."""
        self._problem, self._exchange, self._number = problem, exchange, number
        self.scale = scale
        outputs = len(problem.initial_scores)
        self.roots = [Node(output, number * outputs + output) for output in range(outputs)]
        self._expanded: list[Node] = []
        self._batch = max(exchange.costs.answer_bytes // (24 * int(problem.starts[-1])), 1)

    def open(self, previous: Step | None, *, growing: bool) -> Fraction:
        """Bring the shards' scores up to date, and return their total loss.

        The right scale follows from the gradients, which this very round computes. It is rare
        that the guess is wrong and the round has to be repeated.
        """
        opening = {"opening": np.empty(0)}
        if previous is not None:
            opening |= with_prefix("previous", previous._asdict())
        while True:
            result = self._search(self.roots[: self._batch] if growing else [], opening)
            gradients, hessians, loss = map(from_digits, result["magnitudes"])
            if max(gradients, hessians) > _LARGEST_SUM or loss > _LARGEST_SUM**2:
                raise InputError(
                    f"The gradients overflowed after {self._number} iterations. Scale down the "
                    "label or weight column, or lower stepSize."
                )
            guess, self.scale = self.scale, np.array([scale_bits(gradients), scale_bits(hessians)])
            if not growing or guess.tolist() == self.scale.tolist():
                return loss

    def grow(self) -> None:
        self._search_all(self.roots[self._batch :])
        growers = [Grower(self._problem.settings, root, self._expand) for root in self.roots]
        while parents := [node for grower in growers for node in self._worth_expanding(grower)]:
            for parent in parents:
                self._expand(parent)
            self._search_all(parents)

    def splits(self) -> Splits:
        taken = [node.split for node in self._expanded if node.split is not None]
        masks = [split.mask for split in taken]
        return Splits(
            np.array([node.number for node in self._expanded], np.int64),
            np.array([split.column for split in taken], np.int64),
            np.array(masks, np.uint8).reshape(len(masks), self._problem.mask_bytes),
        )

    def _worth_expanding(self, grower: Grower) -> list[Node]:
        costs, problem = self._exchange.costs, self._problem
        row_seconds = _SECONDS_A_CELL * len(problem.slots) / costs.workers
        node_seconds = _SECONDS_A_BIN * int(problem.starts[-1])
        round_seconds = costs.round_seconds / len(self.roots)  # the trees share their rounds
        return [
            node
            for node, risk in grower.advance()
            if risk * (node.sums[COUNT] / 2 * row_seconds + node_seconds) <= round_seconds
        ]

    def _expand(self, node: Node) -> None:
        first = len(self.roots) + 2 * len(self._expanded)
        node.children = tuple(
            Node(first + side, node.tree, 2 * node.path + side, sums)
            for side, sums in enumerate(node.child_sums())
        )
        self._expanded.append(node)

    def _search_all(self, nodes: list[Node]) -> None:
        for start in range(0, len(nodes), self._batch):
            self._search(nodes[start : start + self._batch], {})

    def _search(self, nodes: list[Node], extra: Message) -> Message:
        """One round: find the splits of these roots, or of these expanded nodes' children."""
        settings = self._problem.settings
        build, searched, sources = [], [], []
        for place, node in enumerate(nodes):
            smaller, *larger = sorted(node.children, key=lambda child: child.sums[COUNT]) or [node]
            build.append(smaller.number)
            for child in (smaller, *larger):
                if child is node or can_split(settings, child.sums, child.depth):
                    searched.append(child)
                    parent = NO_NODE if child is smaller else node.number
                    sources.append((child.number, place, parent, child.tree))
        keys = [sampling.node_key(settings, node.tree, node.path) for node in searched]
        numbers, built, parents, trees = np.array(sources, np.int64).reshape(-1, 4).T
        searches = Searches(numbers, built, parents, trees, np.array(keys, np.uint64))
        result = self._exchange.ask(
            {
                "iteration": np.array(self._number),
                "scale": self.scale,
                "build": np.array(build, np.int64),
                **with_prefix("split", self.splits()._asdict()),
                **with_prefix("search", searches._asdict()),
                **extra,
            }
        )
        _record(searched, Found(*(result[name] for name in Found._fields)))
        return result


def _record(nodes: list[Node], found: Found) -> None:
    plain = (array.tolist() for array in found[:4])
    for node, gain, column, total, left, mask in zip(nodes, *plain, found.masks, strict=True):
        node.sums = tuple(total)
        node.split = Split(gain, column, tuple(left), mask) if column >= 0 else None
