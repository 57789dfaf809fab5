"""Boosting, as the driver sees it: iterations, one after another, and the trees that they leave."""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.progress import Progress, report
from spark_hist_boost.rounds.message import Message
from spark_hist_boost.rounds.roles import Exchange
from spark_hist_boost.trees.category_splits import ONE_AGAINST_REST_BINS
from spark_hist_boost.trees.ensemble import LEAF, Ensemble, TreeNode
from spark_hist_boost.trees.gain import Rules, newton_step
from spark_hist_boost.trees.grower import Node, Split
from spark_hist_boost.trees.histogram import COUNT, HESSIAN
from spark_hist_boost.trees.iteration import Iteration
from spark_hist_boost.trees.layout import Layout
from spark_hist_boost.trees.problem import Problem
from spark_hist_boost.trees.program import TreeProgram
from spark_hist_boost.trees.protocol import Step, pack_steps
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
            survey.entries / survey.rows * bool(bins.sparse.any()),
        )
        self.program = TreeProgram(self._problem)
        self.objective_history: list[float] = []  # before any tree, then after each iteration
        self._steps: list[Step] = []
        self._nodes: list[TreeNode] = []
        self._scale = np.zeros(2, np.int64)
        self._cutoffs = [0.0] * len(target.initial_scores)

    def snapshot(self) -> Message:
        return pack_steps(self._steps)

    def learn(self, exchange: Exchange) -> None:
        while True:
            done, total = len(self._steps), self._settings.max_iter
            iteration = Iteration(self._problem, exchange, done, self._scale)
            loss = iteration.open(self._steps[-1] if done else None, growing=done < total)
            self.objective_history[done:] = [float(loss / self._total_weight)]
            report(Progress("training", done, total, self.objective_history[-1]))
            if done == total:
                return
            self._cutoffs = iteration.grow(self._cutoffs)
            self._keep(iteration)

    def ensemble(self) -> Ensemble:
        return Ensemble.of(self._nodes, self._problem.initial_scores, self._bins.vocabularies)

    def _keep(self, iteration: Iteration) -> None:
        rules = Rules.of(self._settings, iteration.scale)
        nodes = [pair for root in iteration.roots for pair in self._in_preorder(root, rules)]
        leaves = {number: node.value for number, node in nodes if node.feature == LEAF}
        values = np.array(list(leaves.values()))
        self._steps.append(Step(*iteration.splits(), np.array(list(leaves)), values))
        self._nodes += [node for _, node in nodes]
        self._scale = iteration.scale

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
        return node._replace(threshold=self._bins.threshold(split.column, 1 + int(places[-1])))
