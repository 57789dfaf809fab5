"""From grown trees to finished ones: their nodes in preorder, and the value of each.

The leaves of a random forest under a link: the logarithms of their rows' means, or odds.

Boosting mends a short or long Newton step with later trees. A forest's trees all start from the
same scores, so each leaf has to land on its value at once. One more round counts what is observed
and what is expected in each leaf, exactly.
"""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.losses.elementary import log_of_fraction
from spark_hist_boost.losses.exact import from_digits, weighted_sum
from spark_hist_boost.losses.regression import RobustLoss
from spark_hist_boost.trees.hist.batch import NO_COLUMN
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.splitting import ONE_AGAINST_REST_BINS
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem, divided
from spark_hist_boost.trees.train.protocol import FINISHED, SUMS
from spark_hist_boost.trees.train.robust import refitted

# As digits (leaves + 1, sides, 2, digits). The last is of all rows, under the trees so far.
COUNTS = f"{SUMS}.counts"


def digits_of(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A shard's side. `terms` are as `LinkLoss.observed_and_expected` gives them."""
    return np.array([[weighted_sum(own, weights).digits() for own in side] for side in terms])


def fitted_leaves(result: Message, trees: int, unit: float, params: SplitParams) -> list[float]:
    """The values of a new tree's leaves, where the output has this many trees already.

    A mean of logarithms lies below the logarithm of the mean, by far where events are rare. So
    the new tree also takes on the shift that the earlier ones need to predict the right total.
    """
    *leaves, whole = ([list(map(from_digits, side)) for side in own] for own in result[COUNTS])
    # An observation may be far smaller than the typical one, and then a leaf's sum shows it.
    least = min([Fraction(unit), *(side[0] for leaf in leaves for side in leaf if side[0])])
    owed = trees * _shift(whole, least, 0.0, 0.0)
    return [_shift(leaf, least, params.l1, params.l2) + owed for leaf in leaves]


def _shift(sides: list[list[Fraction]], least: Fraction, l1: float, l2: float) -> float:
    ratios = []
    for observed, expected in sides:
        # Where nothing is observed, half the least observation keeps the logarithm finite.
        observed = observed or min(least, expected) / 2
        observed += max(-Fraction(l1), min(expected - observed, Fraction(l1)))
        ratios.append((observed + Fraction(l2)) / (expected + Fraction(l2)) if expected else 1)
    return log_of_fraction(Fraction(ratios[0], *ratios[1:]))


Ask = Callable[[Message], Message]


def finished_trees(
    problem: Problem, grower: Grower, params: SplitParams, iteration: int, ask: Ask
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The nodes and masks of an `Outcome`, and the leaves and values of an `Update`."""
    nodes = grower.nodes[: problem.outputs + 2 * grower.splits.span[1]]
    order = _in_preorder(nodes, problem.outputs)
    is_split = nodes["taken"][order] > 0
    splits, leaves = order[is_split], order[~is_split]
    if problem.refits_leaves:
        steps = np.zeros(len(nodes))
        for tree in range(problem.outputs):
            own = leaves[nodes["tree"][leaves] == tree]
            steps[own] = _refitted(problem, own, nodes["hessian"][own], params, iteration, ask)
        _average_upwards(nodes, splits, steps)
    else:
        steps = _newton_steps(problem, nodes, leaves, params)
    values = _bounded(problem, nodes, splits, steps) * problem.settings.shrinkage
    finished = np.empty(len(order), FINISHED)
    for name in "tree", "count", "threshold":
        finished[name] = nodes[name][order]
    finished["value"], finished["cover"] = (
        values[order],
        nodes["hessian"][order] * params.hessian_unit,
    )
    finished["column"] = np.where(is_split, nodes["column"][order], NO_COLUMN)
    finished["gain"] = np.where(is_split, nodes["gain"][order], 0.0)
    return finished, grower.splits.masks[splits], leaves, values[leaves]


def _in_preorder(nodes: np.ndarray, trees: int) -> np.ndarray:
    children, order = (nodes["child"] * nodes["taken"]).tolist(), []
    stack = list(reversed(range(trees)))
    while stack:
        order.append(node := stack.pop())
        if left := children[node]:
            stack += left + 1, left
    return np.array(order)


def _newton_steps(
    problem: Problem, nodes: np.ndarray, leaves: np.ndarray, params: SplitParams
) -> np.ndarray:
    """For each node, the value that minimises its penalised loss."""
    gradients, hessians = (
        nodes["gradient"] * params.gradient_unit,
        nodes["hessian"] * params.hessian_unit,
    )
    l2, layout = np.full(len(nodes), float(problem.settings.reg_lambda)), problem.layout
    if problem.loss.has_link:
        sizes = np.bincount(nodes["tree"][leaves])[nodes["tree"]]
        l2 = np.maximum(l2, problem.observations.damping(gradients, hessians, sizes))
    if len(layout.categorical):
        columns = nodes["column"][nodes["parent"][problem.outputs :]]
        many = layout.is_categorical[columns] & (layout.sizes(columns) > ONE_AGAINST_REST_BINS)
        l2[problem.outputs :] += params.category_l2 * many
    shrunk = np.copysign(np.maximum(np.abs(gradients) - params.l1, 0.0), gradients)
    curvatures = hessians + l2
    with np.errstate(over="ignore"):
        return np.divide(-shrunk, curvatures, np.zeros(len(nodes)), where=curvatures > 0) + 0.0


def _refitted(
    problem: Problem,
    leaves: np.ndarray,
    hessians: np.ndarray,
    params: SplitParams,
    trees: int,
    ask: Ask,
) -> np.ndarray | list[float]:
    if isinstance(problem.loss, RobustLoss):
        return refitted(problem.loss, leaves, hessians, ask)
    return fitted_leaves(ask({"counted": leaves}), trees, problem.observations.unit, params)


def _average_upwards(nodes: np.ndarray, splits: np.ndarray, steps: np.ndarray) -> None:
    """Give each split the mean of its leaves' steps, by their weights."""
    children, hessians = nodes["child"].tolist(), nodes["hessian"].tolist()
    for node in reversed(splits.tolist()):
        share = hessians[left := children[node]] / max(hessians[node], 1)
        steps[node] = steps[left] * share + steps[left + 1] * (1 - share)


def _bounded(
    problem: Problem, nodes: np.ndarray, splits: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """The monotone bounds are worked out anew, since these steps can differ from the search's."""
    directions, bounds = (
        problem.constraints.directions,
        np.full((len(nodes), 2), problem.step_bounds),
    )
    for node in splits.tolist() if len(directions) else ():
        children = slice(nodes["child"][node], nodes["child"][node] + 2)
        direction = directions[nodes["column"][node]]
        bounds[children] = divided(tuple(bounds[node]), direction, tuple(steps[children]))
    return np.minimum(np.maximum(steps, bounds[:, 0]), bounds[:, 1])
