"""One boosting iteration: the rounds that grow a tree for each output, all in step."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import from_digits
from spark_hist_boost.losses.fixed_point import scale_bits
from spark_hist_boost.rounds.message import Message, with_prefix
from spark_hist_boost.rounds.roles import Exchange
from spark_hist_boost.trees.grower import Grower, Node, Split, can_split, children_can_split
from spark_hist_boost.trees.histogram import COUNT
from spark_hist_boost.trees.problem import Problem
from spark_hist_boost.trees.protocol import NO_NODE, SIDES, Found, Searches, Splits, Step
from spark_hist_boost.trees.retention import Retention
from spark_hist_boost.trees.sampling import TreeSample
from spark_hist_boost.trees.voting import ask_by_vote

# Rough costs, to weigh work that may be wasted against a round. They never change the model.
_SECONDS_A_CELL = 1.5e-9
_SECONDS_AN_ENTRY = 1e-8
_SECONDS_A_BYTE = 4e-9  # of a histogram: to send, merge, subtract and search
_SECONDS_A_BYTE_SEARCHED = 1e-10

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
        self.sent = 0  # how many of their splits the shards have
        settings, columns = problem.settings, len(problem.layout)
        self._samples = [TreeSample(settings, columns, root.tree) for root in self.roots]
        self._retention = Retention(settings.max_memory_in_mb << 20)
        self._root_batches = list(self._batches(self.roots))

    def open(
        self, previous: Step | None, *, growing: bool, saving: bool
    ) -> tuple[Fraction, np.ndarray | None]:
        """Bring the shards' scores up to date. Returns their total loss and, if `saving`, them.

        The right scale follows from the gradients, which this very round computes. It is rare
        that the guess is wrong and the round has to be repeated.
        """
        opening = dict.fromkeys(["opening", *["saving"] * saving], np.empty(0))
        if previous is not None:
            opening |= with_prefix("previous", previous._asdict())
        while True:
            self._retention.clear()
            result = self._search(self._root_batches[0] if growing else [], opening)
            gradients, hessians, loss = map(from_digits, result["magnitudes"])
            if max(gradients, hessians) > _LARGEST_SUM or loss > _LARGEST_SUM**2:
                raise InputError(
                    f"The gradients overflowed after {self._number} iterations. Scale down the "
                    "label or weight column, or lower stepSize."
                )
            guess, self.scale = self.scale, np.array([scale_bits(gradients), scale_bits(hessians)])
            if not growing or guess.tolist() == self.scale.tolist():
                return loss, result.get("scores_now")

    def grow(self, cutoffs: list[float]) -> list[float]:
        """Takes the cutoffs of the last iteration's trees, and returns this one's."""
        for batch in self._root_batches[1:]:
            self._search(batch, {})
        growers = [
            Grower(self._problem.settings, root, self._expand, cutoff)
            for root, cutoff in zip(self.roots, cutoffs, strict=True)
        ]
        while parents := [node for grower in growers for node in self._worth_expanding(grower)]:
            for parent in parents:
                self._expand(parent)
            for batch in self._batches(parents):
                self._search(batch, {})
        return [grower.cutoff for grower in growers]

    def splits(self, earlier: int = 0) -> Splits:
        """Without the first few."""
        nodes = self._expanded[earlier:]
        splits = [node.split for node in nodes if node.split is not None]
        table = [
            (node.number, split.column, len(split.bitmap))
            for node, split in zip(nodes, splits, strict=True)
        ]
        numbers, columns, lengths = np.array(table, np.int64).reshape(-1, 3).T
        bitmaps = np.concatenate([np.empty(0, np.uint8), *(split.bitmap for split in splits)])
        return Splits(np.array([earlier]), numbers, columns, lengths, bitmaps)

    def _worth_expanding(self, grower: Grower) -> list[Node]:
        round_seconds = self._exchange.costs.round_seconds / len(self.roots)  # the trees share it
        ahead = grower.advance()
        return [node for node, odds in ahead if odds * self._seconds(node) <= round_seconds]

    def _seconds(self, parent: Node) -> float:
        problem, rows = self._problem, self._rows_to_build(parent)
        row = (
            _SECONDS_A_CELL * len(problem.layout.dense) + _SECONDS_AN_ENTRY * problem.entries_a_row
        )
        searching = _SECONDS_A_BYTE_SEARCHED * problem.histogram_bytes(parent.sums[COUNT])
        return rows * row + searching + _SECONDS_A_BYTE * problem.histogram_bytes(rows)

    def _rows_to_build(self, node: Node) -> float:
        """On one worker, for a root or for a parent's children."""
        rows = min(sums[COUNT] for sums in node.child_sums()) if node.split else self._problem.rows
        return rows / self._exchange.costs.workers

    def _expand(self, node: Node) -> None:
        first = len(self.roots) + 2 * len(self._expanded)
        node.children = tuple(
            Node(first + side, node.tree, 2 * node.path + side, sums)
            for side, sums in enumerate(node.child_sums())
        )
        self._expanded.append(node)

    def _batches(self, nodes: list[Node]) -> Iterator[list[Node]]:
        """As many at a time as fit in an answer."""
        batch: list[Node] = []
        used = 0
        for node in nodes:
            size = self._answer_bytes(node)
            if batch and used + size > self._exchange.costs.answer_bytes:
                yield batch
                batch, used = [], 0
            batch.append(node)
            used += size
        yield batch

    def _answer_bytes(self, node: Node) -> int:
        problem, workers = self._problem, self._exchange.costs.workers
        if not node.children or self._retention.has(node):
            return problem.histogram_bytes(self._rows_to_build(node))
        return sum(problem.histogram_bytes(child.sums[COUNT] / workers) for child in node.children)

    def _search(self, nodes: list[Node], extra: Message) -> Message:
        """One round: find the splits of these roots, or of these expanded nodes' children."""
        keep = self._retention.trimmed()
        built, searched, searches = self._plan(nodes)
        request = {
            "iteration": np.array(self._number),
            "scale": self.scale,
            "draws": np.array([sample.draw for sample in self._samples]),
            "build.nodes": np.array([node.number for node in built], np.int64),
            "build.outputs": np.array([self._output(node) for node in built], np.int64),
            "keep": keep,
            **with_prefix("split", self.splits(self.sent)._asdict()),
            **with_prefix("search", searches._asdict()),
            **extra,
        }
        if self._problem.settings.votes:
            result = ask_by_vote(self._exchange, request)
        else:
            result = self._exchange.ask(request)
        self.sent = len(self._expanded)
        self._record(searched, result)
        return result

    def _plan(self, nodes: list[Node]) -> tuple[list[Node], list[Node], Searches]:
        """What to build and to search. The larger child is built only if its parent was dropped."""
        built, searched, sources = [], [], []
        for node in nodes:
            smaller, *larger = sorted(node.children, key=lambda child: child.sums[COUNT]) or [node]
            subtracting = self._retention.take(node)
            built += [smaller] * subtracting
            for child in (smaller, *larger):
                if child is node or can_split(self._problem.settings, child.sums, child.depth):
                    built += [child] * (not subtracting)
                    parent = node.number if subtracting and child is not smaller else NO_NODE
                    searched.append(child)
                    sources.append((child.number, len(built) - 1, parent, self._output(child)))
        numbers, places, parents, outputs = np.array(sources, np.int64).reshape(-1, 4).T
        draws = [self._samples[self._output(node)].node_draw(node.path) for node in searched]
        as_array = np.array(draws, np.uint64).reshape(-1, 2)
        return built, searched, Searches(numbers, places, parents, outputs, as_array)

    def _output(self, node: Node) -> int:
        return node.tree % len(self.roots)

    def _record(self, nodes: list[Node], result: Message) -> None:
        found = Found(*(result[name] for name in Found._fields))
        plain = (array.tolist() for array in (*found[1:5], found.thresholds, found.sizes))
        listed = enumerate(zip(nodes, *plain, found.masks, strict=True))
        for place, (node, gain, column, total, left, threshold, size, mask) in listed:
            node.sums, node.split = tuple(total), None
            if column >= 0:
                bitmap = result.get(f"{SIDES}.{place}", mask).copy()  # frees the message
                node.split = Split(gain, column, tuple(left), mask.copy(), threshold, bitmap)
                if children_can_split(self._problem.settings, node):
                    self._retention.add(node, size)
