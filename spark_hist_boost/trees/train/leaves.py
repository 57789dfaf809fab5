"""From grown trees to finished ones: their nodes in preorder, and the value of each.

A leaf's value is usually its Newton step, clipped to its bounds and shrunk by `stepSize`. Two kinds
of leaf are refitted to their rows, by further requests. Under a robust loss a leaf moves to a
quantile of its residuals (`robust.py`). In a random forest under a link, it moves to the logarithm
of its rows' mean or odds: boosting mends a poor Newton step with later trees, but a forest's trees
all start from the same scores, so each leaf has to land on its value at once.
"""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.losses.elementary import log_of_fraction
from spark_hist_boost.losses.exact import from_digits
from spark_hist_boost.trees.hist.batch import NO_COLUMN
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.splitting import ONE_AGAINST_REST_BINS
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem, child_bounds
from spark_hist_boost.trees.train.protocol import FINISHED
from spark_hist_boost.trees.train.robust import refitted
from spark_hist_boost.trees.train.scored_rows import COUNTS

Ask = Callable[[Message], Message]


def finish_trees(
    problem: Problem, grower: Grower, params: SplitParams, iteration: int, ask: Ask
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the nodes and masks of an `Outcome`, and the leaves and values of an `Update`."""
    nodes = grower.nodes
    order = _in_preorder(nodes, problem.outputs)
    is_split = nodes["taken"][order] > 0
    splits, leaves = order[is_split], order[~is_split]
    if problem.refits_leaves:
        values = np.zeros(len(nodes))
        if problem.loss.is_robust:
            values[leaves] = refitted(problem.loss, leaves, nodes[leaves], ask)
        else:
            for tree in range(problem.outputs):
                in_tree = leaves[nodes["tree"][leaves] == tree]
                counts, unit = ask({"counts": in_tree})[COUNTS], problem.observations.unit
                values[in_tree] = _forest_values(counts, iteration, unit, params)
        _average_upwards(nodes, splits, values)
    else:
        values = _newton_steps(problem, nodes, leaves, params)
    gradient_unit, hessian_unit = problem.units[nodes["tree"]].T if len(problem.units) else (1, 1)
    units = gradient_unit / hessian_unit
    values = (
        _clipped(problem, nodes, splits, values) * problem.settings.shrinkage(iteration) * units
    )
    finished = np.empty(len(order), FINISHED)
    for name in "tree", "count", "threshold":
        finished[name] = nodes[name][order]
    finished["value"] = values[order]
    finished["cover"] = (nodes["hessian"] * params.hessian_unit * hessian_unit)[order]
    finished["column"] = np.where(is_split, nodes["column"][order], NO_COLUMN)
    finished["gain"] = np.where(is_split, (nodes["gain"] * units * gradient_unit)[order], 0.0)
    return finished, grower.splits.masks[splits], leaves, values[leaves]


def _in_preorder(nodes: np.ndarray, trees: int) -> np.ndarray:
    """List the nodes that the taken splits lead to, tree after tree."""
    children, order = np.where(nodes["taken"], nodes["child"], 0).tolist(), []
    stack = list(reversed(range(trees)))
    while stack:
        order.append(node := stack.pop())
        if left := children[node]:
            stack += left + 1, left
    return np.array(order)


def _newton_steps(
    problem: Problem, nodes: np.ndarray, leaves: np.ndarray, params: SplitParams
) -> np.ndarray:
    """Return, for each node, the value that minimises its penalised loss."""
    gradients = nodes["gradient"] * params.gradient_unit
    hessians = nodes["hessian"] * params.hessian_unit
    l2, layout = np.full(len(nodes), float(problem.settings.reg_lambda)), problem.layout
    if problem.loss.has_link:
        tree_leaves = np.bincount(nodes["tree"][leaves])[nodes["tree"]]
        l2 = np.maximum(l2, problem.observations.damping(gradients, hessians, tree_leaves))
    if len(layout.categorical):  # The children of a split that groups categories pay a further L2.
        columns = nodes["column"][nodes["parent"][problem.outputs :]]
        grouped = layout.is_categorical[columns] & (layout.sizes(columns) > ONE_AGAINST_REST_BINS)
        l2[problem.outputs :] += np.where(grouped, params.category_l2, 0.0)
    shrunk = np.copysign(np.maximum(np.abs(gradients) - params.l1, 0.0), gradients)
    curvatures = hessians + l2
    with np.errstate(over="ignore"):  # Adding 0.0 turns -0.0 into 0.0.
        return np.divide(-shrunk, curvatures, np.zeros(len(nodes)), where=curvatures > 0) + 0.0


def _forest_values(counts: np.ndarray, trees: int, unit: float, params: SplitParams) -> list[float]:
    """Return a new tree's leaf values from their COUNTS, in a forest that has so many `trees`.

    A mean of logarithms lies below the logarithm of the mean, by far where events are rare. So
    the new tree also takes on the shift that the earlier ones need to predict the right total.
    """
    *leaves, forest = ([list(map(from_digits, side)) for side in sides] for sides in counts)
    # An observation may be far smaller than the typical one, and then a leaf's sum shows it.
    least = min([Fraction(unit), *(side[0] for leaf in leaves for side in leaf if side[0])])
    correction = trees * _log_ratio(forest, least, 0.0, 0.0)
    return [_log_ratio(leaf, least, params.l1, params.l2) + correction for leaf in leaves]


def _log_ratio(sides: list[list[Fraction]], least: Fraction, l1: float, l2: float) -> float:
    """Return log(observed / expected), minus the same of a second side where there are odds."""
    ratios = []
    for observed, expected in sides:
        # Where nothing is observed, half the least observation keeps the logarithm finite.
        observed = observed or min(least, expected) / 2
        observed += max(-Fraction(l1), min(expected - observed, Fraction(l1)))
        ratios.append((observed + Fraction(l2)) / (expected + Fraction(l2)) if expected else 1)
    return log_of_fraction(Fraction(ratios[0], *ratios[1:]))


def _average_upwards(nodes: np.ndarray, splits: np.ndarray, values: np.ndarray) -> None:
    """Give each split the weighted mean of its leaves' values."""
    children, hessians = nodes["child"].tolist(), nodes["hessian"].tolist()
    for node in reversed(splits.tolist()):
        left = children[node]
        share = hessians[left] / max(hessians[node], 1)
        values[node] = values[left] * share + values[left + 1] * (1 - share)


def _clipped(
    problem: Problem, nodes: np.ndarray, splits: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Clip the values. Monotone bounds are worked out anew, since the search had other values."""
    bounds = np.full((len(nodes), 2), problem.step_bounds)
    if len(directions := problem.constraints.directions):
        for node in splits.tolist():
            children = slice(nodes["child"][node], nodes["child"][node] + 2)
            direction = directions[nodes["column"][node]]
            bounds[children] = child_bounds(tuple(bounds[node]), direction, tuple(values[children]))
    return np.minimum(np.maximum(values, bounds[:, 0]), bounds[:, 1])
