"""One boosting iteration: the rounds that grow a tree for each output, all in step."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Exchange, expected
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import DIGITS, from_digits
from spark_hist_boost.trees.hist.gain import newton_step
from spark_hist_boost.trees.hist.histogram import COUNT
from spark_hist_boost.trees.hist.pool import Retention
from spark_hist_boost.trees.pacing import Pacing
from spark_hist_boost.trees.parallel.voting import ask_by_vote
from spark_hist_boost.trees.train import bagging
from spark_hist_boost.trees.train.constraints import Bounds
from spark_hist_boost.trees.train.grower import Grower, Node, Split, can_split, children_can_split
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import (
    NO_NODE,
    SIDES,
    Found,
    Request,
    Searches,
    Splits,
    Step,
)
from spark_hist_boost.trees.train.reports import raise_fault
from spark_hist_boost.trees.train.sampling import TreeSample, as_draws
from spark_hist_boost.trees.train.scored_rows import EXPONENTS, MAGNITUDES

_LEAST_SUM, _LARGEST_SUM = 1e-130, 1e150  # gains square them


class Iteration:
    def __init__(
        self,
        problem: Problem,
        exchange: Exchange,
        number: int,
        scale: np.ndarray,
        bounds: list[Bounds],
    ) -> None:
        """`scale` is a guess, such as the previous iteration's. See `ties` for `bounds`."""
        self._problem, self._exchange, self.number = problem, exchange, number
        self._pacing, self.scale, self._top = Pacing(problem, exchange.costs), scale, 0.0
        settings, overall = problem.settings, problem.earlier_iterations + number
        outputs = len(problem.initial_scores)
        self.roots = [Node(output, overall * outputs + output) for output in range(outputs)]
        first, *self._other_bounds = bounds
        for root in self.roots:
            root.bounds = first
        self._by_gradient = bagging.samples_by_gradient(settings, overall)
        self._expanded: list[Node] = []
        self.sent = 0  # how many of their splits the shards have
        self._samples = [TreeSample(settings, len(problem.layout), r.tree) for r in self.roots]
        self._tree_draws = np.array([sample.draw for sample in self._samples])
        self._retention = Retention(settings.max_memory_in_mb << 20)
        self._root_batches = list(self._batches(self.roots))
        if self._by_gradient:  # the opening round only tells which rows to sample
            self._root_batches.insert(0, [])

    def open(
        self, previous: Step | None, *, growing: bool, saving: bool
    ) -> tuple[Fraction, Message]:
        """Bring the shards' scores up to date. Returns their total loss, and their reports.

        The right scale follows from the gradients, which this very round computes. It is rare
        that the guess is wrong and the round has to be repeated.
        """
        asked = dict.fromkeys(["opening", *["saving"] * saving], np.empty(0))
        roots = self._root_batches[0] if growing else []
        while True:
            self._retention.clear()
            result = self._search(roots, asked, previous)
            magnitudes = expected(result[MAGNITUDES], np.int64, (3, DIGITS))
            gradients, hessians, loss = map(from_digits, magnitudes)
            if self._by_gradient:
                share = Fraction(bagging.other_share(self._problem.settings))
                gradients, hessians = gradients / share, hessians / share
            if max(gradients, hessians) > _LARGEST_SUM or loss > _LARGEST_SUM**2:
                raise InputError(
                    f"The gradients overflowed after {self.number} iterations. Scale down the "
                    "label, weight or offset column, lower stepSize, or set maxLeafStep."
                )
            if 0 < gradients < _LEAST_SUM and not self.number:
                raise InputError("The gradients underflow. Scale up the label or weight column.")
            exponents = expected(result[EXPONENTS], np.int64, (2, 3))
            guess, self.scale = (
                self.scale,
                self._problem.scale_for([gradients, hessians], exponents),
            )
            if self._by_gradient:
                self._top = bagging.least_top_importance(self._problem.settings, result)
            if not roots or np.array_equal(guess, self.scale):
                self.rules = self._problem.rules(self.scale)
                return loss, result

    def grow(self, cutoffs: list[float]) -> list[float]:
        """Takes the cutoffs of the last iteration's trees, and returns this one's."""
        for batch in self._root_batches[1:]:
            self._search(batch, {})
        for bounds in self._other_bounds:
            if unsplit := [root for root in self.roots if root.split is None]:
                for root in unsplit:
                    root.bounds = bounds
                self._search(unsplit, {})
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

    def ask(self, questions: Message) -> Message:
        """A round for reports alone, once the trees are grown."""
        self._retention.clear()
        return self._search([], questions)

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
        return Splits(
            np.array([earlier]), np.array([self._top]), numbers, columns, lengths, bitmaps
        )

    def _worth_expanding(self, grower: Grower) -> list[Node]:
        ahead = grower.advance()
        return [node for node, odds in ahead if self._pacing.is_worth_expanding(node, odds)]

    def _expand(self, node: Node) -> None:
        assert node.split is not None
        first, column = len(self.roots) + 2 * len(self._expanded), node.split.column
        sums, used = node.child_sums(), node.used | {column}
        steps = (newton_step(own, self.rules.l2, self.rules) for own in sums)
        bounds = self._problem.constraints.divided(node.bounds, column, steps)
        node.children = tuple(
            Node(first + side, node.tree, 2 * node.path + side, sums[side], bounds[side], used)
            for side in (0, 1)
        )
        self._expanded.append(node)

    def _batches(self, nodes: list[Node]) -> Iterator[list[Node]]:
        """As many at a time as fit in an answer."""
        batch: list[Node] = []
        used = 0
        for node in nodes:
            size = self._pacing.answer_bytes(node, subtracting=self._retention.has(node))
            if batch and used + size > self._exchange.costs.answer_bytes:
                yield batch
                batch, used = [], 0
            batch.append(node)
            used += size
        yield batch

    def _search(self, nodes: list[Node], asked: Message, previous: Step | None = None) -> Message:
        """One round: find the splits of these roots, or of these expanded nodes' children."""
        keep = self._retention.trimmed()
        built, searched, searches = self._plan(nodes)
        builds = np.array([(node.number, self._output(node)) for node in built], np.int64)
        request = Request(
            iteration=self.number,
            scale=self.scale,
            draws=self._tree_draws,
            builds=builds.reshape(-1, 2),
            keep=keep,
            splits=self.splits(self.sent),
            searches=searches,
            previous=previous,
            asked=asked,
        )
        if self._problem.settings.votes:
            result = ask_by_vote(self._exchange, request)
        else:
            result = self._exchange.ask(request.packed())
        raise_fault(result)
        self.sent = len(self._expanded)
        if searched:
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
        bounds = np.array([node.bounds for node in searched]).reshape(-1, 2)
        searches = Searches(numbers, places, parents, outputs, self._draws(searched), bounds)
        return built, searched, searches

    def _draws(self, nodes: list[Node]) -> np.ndarray:
        allowed = [self._problem.constraints.allowed(node.used) for node in nodes]
        listed = zip(nodes, allowed, strict=True)
        draws = [
            self._samples[self._output(node)].node_draw(node.path, own) for node, own in listed
        ]
        return as_draws(draws, allowed)

    def _output(self, node: Node) -> int:
        return node.tree % len(self.roots)

    def _record(self, nodes: list[Node], result: Message) -> None:
        found = Found(*(result[name] for name in Found._fields))
        numbers = found.gains, found.columns, found.totals, found.lefts, found.thresholds
        plain = (own.tolist() for own in (*numbers, found.sizes))
        listed = enumerate(zip(nodes, *plain, found.masks, strict=True))
        for place, (node, gain, column, total, left, threshold, size, mask) in listed:
            node.sums, node.split = tuple(total), None
            if column >= 0:
                mask, sides = mask.copy(), result.get(f"{SIDES}.{place}")  # copies free the message
                bitmap = mask if sides is None else sides.copy()
                node.split = Split(gain, column, tuple(left), mask, threshold, bitmap)
                node.needs_search = children_can_split(self._problem.settings, node)
                if node.needs_search:
                    self._retention.add(node, size)
