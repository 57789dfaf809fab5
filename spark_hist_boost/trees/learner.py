"""Boosting, as the driver sees it: iterations, one after another, and the trees that they leave."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.column_blocks import ColumnBinning
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.progress import Progress, report
from spark_hist_boost.rounds.message import Message, with_prefix
from spark_hist_boost.rounds.roles import Exchange
from spark_hist_boost.trees.category_splits import ONE_AGAINST_REST_BINS
from spark_hist_boost.trees.column_program import ColumnProgram
from spark_hist_boost.trees.ensemble import LEAF, Ensemble, TreeNode
from spark_hist_boost.trees.gain import Rules, newton_step
from spark_hist_boost.trees.grower import Node, Split
from spark_hist_boost.trees.histogram import COUNT, HESSIAN
from spark_hist_boost.trees.history import History
from spark_hist_boost.trees.iteration import Iteration
from spark_hist_boost.trees.layout import Layout
from spark_hist_boost.trees.problem import Problem
from spark_hist_boost.trees.program import TreeProgram
from spark_hist_boost.trees.protocol import Step
from spark_hist_boost.trees.settings import TreeSettings
from spark_hist_boost.trees.targets import Target


class TreeLearner:
    def __init__(self, settings: TreeSettings, survey: Survey, bins: Bins, target: Target) -> None:
        self._settings, self._bins, self._total_weight = settings, bins, target.total_weight
        self._problem = Problem(
            settings,
            target.loss,
            np.array(target.initial_scores),
            Layout.of(bins, len(target.initial_scores)),
            bins.empty_block(),
            survey.rows,
            survey.entries / survey.rows * (len(bins.dense) < len(bins.slots)),
        )
        self.program = (ColumnProgram if settings.by_column else TreeProgram)(self._problem)
        binning = ColumnBinning(bins) if settings.by_column else bins
        self.to_blocks = partial(binning.blocks, classes=target.labels)
        self.shard_bytes = self._problem.shard_bytes()
        self.objective_history: list[float] = []  # before any tree, then after each iteration
        self._history = History(self._problem.initial_scores[:, None])
        self._iteration: Iteration | None = None  # while one is under way
        self._nodes: list[TreeNode] = []
        self._scale = np.zeros(2, np.int64)
        self._cutoffs = [0.0] * len(target.initial_scores)

    def snapshot(self) -> Message:
        under_way = self._iteration.splits()._asdict() if self._iteration else {}
        return self._history.packed() | with_prefix("split", under_way)

    def learn(self, exchange: Exchange) -> None:
        total, previous = self._settings.max_iter, None
        try:
            for done in range(self._history.iterations, total + 1):
                self._iteration = Iteration(self._problem, exchange, done, self._scale)
                self._open(self._iteration, previous, growing=done < total)
                report(Progress("training", done, total, self.objective_history[-1]))
                if done < total:
                    self._cutoffs = self._iteration.grow(self._cutoffs)
                    previous = self._keep(self._iteration)
        finally:
            self._iteration = None

    def ensemble(self) -> Ensemble:
        return Ensemble.of(self._nodes, self._problem.initial_scores, self._bins.vocabularies)

    def _open(self, iteration: Iteration, previous: Step | None, *, growing: bool) -> None:
        done, rows = self._history.iterations, self._problem.rows
        saving = growing and self._settings.by_column and self._history.outweighs_scores(rows)
        loss, scores = iteration.open(previous, growing=growing, saving=saving)
        self.objective_history[done:] = [float(loss / self._total_weight)]
        if scores is not None:
            self._history = History(scores, done)

    def _keep(self, iteration: Iteration) -> Step:
        """Returns what the shards have yet to hear of it."""
        rules = Rules.of(self._settings, iteration.scale)
        nodes = [pair for root in iteration.roots for pair in self._in_preorder(root, rules)]
        leaves = {number: node.value for number, node in nodes if node.feature == LEAF}
        numbers, values = np.array(list(leaves)), np.array(list(leaves.values()))
        self._history.steps.append(Step(*iteration.splits(), numbers, values))
        self._nodes += [node for _, node in nodes]
        self._scale = iteration.scale
        return Step(*iteration.splits(iteration.sent), numbers, values)

    def _in_preorder(self, root: Node, rules: Rules) -> Iterator[tuple[int, TreeNode]]:
        stack = [(root, rules.l2)]
        while stack:
            node, l2 = stack.pop()
            value = newton_step(node.sums, l2, rules) * self._settings.step_size
            cover = node.sums[HESSIAN] * rules.hessian_unit
            described = TreeNode(node.tree, value, cover, node.sums[COUNT])
            if node.taken and node.split is not None:
                described = self._with_split(described, node.split)
                l2 = rules.l2 + rules.category_l2 * self._is_many_against_many(node.split.column)
                stack += [(child, l2) for child in reversed(node.children)]
            yield node.number, described

    def _is_many_against_many(self, column: int) -> bool:
        categorical = int(self._bins.slots[column]) in self._bins.vocabularies
        return categorical and int(self._bins.edge_counts[column]) + 2 > ONE_AGAINST_REST_BINS

    def _with_split(self, node: TreeNode, split: Split) -> TreeNode:
        """Translate a split from bins to the feature's own values."""
        goes_left = np.unpackbits(split.mask)
        places = np.flatnonzero(goes_left[1:])
        slot = int(self._bins.slots[split.column])
        node = node._replace(feature=slot, gain=split.gain, missing_left=bool(goes_left[0]))
        if slot in self._bins.vocabularies:
            return node._replace(categories=places.tolist())
        if self._settings.exact:
            return node._replace(threshold=split.threshold)
        return node._replace(threshold=self._bins.threshold(split.column, 1 + int(places[-1])))
