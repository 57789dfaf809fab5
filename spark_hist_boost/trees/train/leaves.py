"""From a grown tree to a model's nodes: their steps, and splits in the features' own values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.bins import Bins
from spark_hist_boost.losses.regression import RobustLoss
from spark_hist_boost.trees.hist.category_splits import ONE_AGAINST_REST_BINS
from spark_hist_boost.trees.hist.gain import Rules, newton_step
from spark_hist_boost.trees.hist.histogram import COUNT, GRADIENT, HESSIAN
from spark_hist_boost.trees.model.ensemble import TreeNode
from spark_hist_boost.trees.train import forest
from spark_hist_boost.trees.train.booster import Iteration
from spark_hist_boost.trees.train.constraints import clipped
from spark_hist_boost.trees.train.grower import Node, Split
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.refit import refitted

Steps = dict[Node, float]  # before any bound or shrinking


@dataclass(frozen=True)
class Finisher:
    problem: Problem
    bins: Bins

    def nodes(self, iteration: Iteration) -> Iterator[tuple[int, TreeNode]]:
        """Each one with its number, tree after tree, in preorder. It may take rounds."""
        for root in iteration.roots:
            leaves = [node for node in root.in_preorder() if not node.taken]
            if self.problem.refits_leaves:
                steps = dict(zip(leaves, self._refitted(leaves, iteration), strict=True))
                _average_upwards(root, steps)
            else:
                steps = self._newton_steps(root, iteration.rules, len(leaves))
            yield from self._in_preorder(root, steps, iteration.rules)

    def _refitted(self, leaves: list[Node], iteration: Iteration) -> list[float]:
        if isinstance(loss := self.problem.loss, RobustLoss):
            return refitted(loss, leaves, iteration.ask).tolist()
        counts = iteration.ask({"counted": np.array([leaf.number for leaf in leaves])})
        unit = self.problem.observations.unit
        return forest.fitted_leaves(counts, iteration.number, unit, iteration.rules)

    def _newton_steps(self, root: Node, rules: Rules, leaves: int) -> Steps:
        steps = {root: self._newton_step(root, 0.0, rules, leaves)}
        for node in root.in_preorder():
            if node.taken and node.split is not None:
                extra = rules.category_l2 * self._is_many_against_many(node.split.column)
                steps |= {
                    own: self._newton_step(own, extra, rules, leaves) for own in node.children
                }
        return steps

    def _newton_step(self, node: Node, extra_l2: float, rules: Rules, leaves: int) -> float:
        l2 = self.problem.settings.reg_lambda
        if self.problem.loss.has_link:
            gradient = node.sums[GRADIENT] * rules.gradient_unit
            hessian = node.sums[HESSIAN] * rules.hessian_unit
            l2 = max(l2, self.problem.observations.damping(gradient, hessian, leaves))
        return newton_step(node.sums, l2 + extra_l2, rules)

    def _in_preorder(
        self, root: Node, steps: Steps, rules: Rules
    ) -> Iterator[tuple[int, TreeNode]]:
        """The bounds are worked out anew, since these steps can differ from the search's."""
        bounds = {root: self.problem.step_bounds}
        for node in root.in_preorder():
            value = clipped(steps[node], bounds[node]) * self.problem.settings.shrinkage
            cover = node.sums[HESSIAN] * rules.hessian_unit
            described = TreeNode(node.tree, value, cover, node.sums[COUNT])
            if node.taken and node.split is not None:
                described = self._with_split(described, node.split)
                below = map(steps.__getitem__, node.children)
                divided = self.problem.constraints.divided(bounds[node], node.split.column, below)
                bounds.update(zip(node.children, divided, strict=True))
            yield node.number, described

    def _is_many_against_many(self, column: int) -> bool:
        categorical = int(self.bins.slots[column]) in self.bins.vocabularies
        return categorical and int(self.bins.edge_counts[column]) + 2 > ONE_AGAINST_REST_BINS

    def _with_split(self, node: TreeNode, split: Split) -> TreeNode:
        goes_left = np.unpackbits(split.mask)
        places = np.flatnonzero(goes_left[1:])
        slot = int(self.bins.slots[split.column])
        node = node._replace(feature=slot, gain=split.gain, missing_left=bool(goes_left[0]))
        if slot in self.bins.vocabularies:
            return node._replace(categories=places.tolist())
        if self.problem.settings.exact:
            return node._replace(threshold=split.threshold)
        return node._replace(threshold=self.bins.threshold(split.column, 1 + int(places[-1])))


def _average_upwards(root: Node, steps: Steps) -> None:
    """Give each split the mean of its leaves' steps, by their weights."""
    for node in reversed(list(root.in_preorder())):
        if node.taken:
            left, right = node.children
            share = left.sums[HESSIAN] / max(node.sums[HESSIAN], 1)
            steps[node] = steps[left] * share + steps[right] * (1 - share)
