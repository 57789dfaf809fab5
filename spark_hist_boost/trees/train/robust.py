"""Leaves and splits under the absolute, quantile and Huber losses.

The gradient of such a loss tells only on which side of its score a label lies. So each leaf is
refitted to the exact quantile of its residuals, which takes a few more rounds with the shards.
Where labels repeat, boosting can then stall in two ways, and the trees take turns against them.

First, suppose that rows at 10 and at 20 share a leaf whose lower quantile is 10. Shrunken steps
approach 10 and never pass it, so the gradients stay equal and no split parts the rows. Even
iterations therefore search by *graded* gradients, which also tell how far off a label is.

Second, suppose that most labels are 0, and so is the median. A tree then spends its leaves on
regions with fewer and with more other labels, though each one's median is still 0, and never
reaches a segment whose median is 50. But a leaf is sure to move if its mean gradient lies far
enough from 0. So after a tree whose leaves mostly stayed idle, an odd iteration searches with its
steps bounded away from 0. Regions that fall short of the bound all get the same step, and splitting
them gains nothing.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, cast

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.sketch import Sketch, find_quantiles, sketch_within
from spark_hist_boost.losses.exact import DIGITS, from_digits, weighted_sum
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import AbsoluteLoss, HuberLoss, QuantileLoss, RobustLoss
from spark_hist_boost.losses.stacked import PerTarget
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import SUMS, sketch_in, sketch_report

_CAPACITY = 512  # buckets for each leaf: three rounds find a quantile among millions of rows
_RESIDUALS = "residuals"
_DEVIATIONS = f"{SUMS}.deviations"
_WEIGHT_BITS = 62  # whole weights are divided by 2 to this power, so that no product overflows

_IDLE = 0.01  # a leaf is idle if its step is at most this share of the mean loss


def refitted(
    loss: Loss, leaves: np.ndarray, nodes: np.ndarray, ask: Callable[[Message], Message]
) -> np.ndarray:
    """Return each leaf's step: the quantile of its residuals. `ask` queries all shards.

    `nodes` are the leaves' records. Under Huber's loss the median only starts `_huber_step`.
    """

    def sketch_of(places: np.ndarray, ranges: np.ndarray) -> Sketch:
        return sketch_in(ask({"leaves": leaves[places], "ranges": ranges}), _RESIDUALS)

    parts = [cast(RobustLoss, loss.part(tree)) for tree in nodes["tree"].tolist()]
    steps, hessians = find_quantiles(sketch_of, [part.level for part in parts]), nodes["hessian"]
    if isinstance(parts[0], HuberLoss):
        sums = ask({"leaves": leaves, "medians": steps, "reach": np.array(parts[0].delta)})
        for leaf, pair in enumerate(sums[_DEVIATIONS]):
            weight = Fraction(max(int(hessians[leaf]), 1), 2**_WEIGHT_BITS)
            steps[leaf] = _huber_step(steps[leaf], *(float(from_digits(d) / weight) for d in pair))
    return steps


def _huber_step(median: float, from_zero: float, from_median: float) -> float:
    """Return a leaf's step, given its residuals' mean clipped deviations from 0 and the median.

    The best step is where that deviation is 0. Friedman's step, `median + from_median`, misses it
    if the residuals are skewed, and would keep moving a leaf that is right. But adding a deviation
    to its centre never passes the best step, so the two sums narrow down where it lies.
    """
    estimates = [from_zero, median + from_median]
    if min(from_zero, from_median) > 0:
        return max(estimates)
    if max(from_zero, from_median) < 0:
        return min(estimates)
    interpolated = from_zero and median * (from_zero / (from_zero - from_median))
    return min(max(interpolated, min(estimates)), max(estimates))


def residual_report(parts: Iterable[tuple[np.ndarray, np.ndarray]], asked: Message) -> Message:
    """Answer `refitted` for one shard. Each part has a leaf's residuals and integer weights."""
    if "ranges" in asked:
        sketch = sketch_within(parts, asked["ranges"], _CAPACITY)
        return sketch_report(_RESIDUALS, sketch, _CAPACITY)
    reach = float(asked["reach"])
    sums = [
        weighted_sum((residuals - centre).clip(-reach, reach), weights * 2.0**-_WEIGHT_BITS)
        for (residuals, weights), median in zip(parts, asked["medians"], strict=True)
        for centre in (0.0, median)
    ]
    return {_DEVIATIONS: np.array([total.digits() for total in sums]).reshape(-1, 2, DIGITS)}


def searched_loss(problem: Problem, iteration: int) -> Loss:
    """Return the loss whose gradients choose this iteration's splits."""
    if problem.loss.is_robust and _is_graded(problem, iteration):
        return problem.loss.graded()
    return problem.loss


def bounds_to_try(
    problem: Problem, iteration: int, last_leaves: np.ndarray, mean_loss: float
) -> list[tuple[Any, Any]]:
    """Return bounds on each root's steps for its search. The first that find a split are used.

    `last_leaves` is (2, leaves): the output and the value of each leaf of the last iteration.
    """
    if not problem.refits_leaves:
        return [problem.step_bounds]
    loss, unbounded = problem.loss, (-math.inf, math.inf)
    if _is_graded(problem, iteration) or not isinstance(loss.part(0), AbsoluteLoss | QuantileLoss):
        return [unbounded]
    sizes = np.array(loss.sizes if isinstance(loss, PerTarget) else [1.0] * problem.outputs)
    least = _IDLE * mean_loss * problem.settings.step_size
    outputs, values = last_leaves[0].astype(np.intp), last_leaves[1]
    is_idle = np.abs(values) <= least * (sizes * len(sizes) / (math.fsum(sizes) or 1.0))[outputs]
    idle, leaves = (np.bincount(some, minlength=len(sizes)) for some in (outputs[is_idle], outputs))
    if not (is_stuck := (2 * idle >= leaves) & (leaves > 0)).any():
        return [unbounded]
    parts = map(loss.part, range(problem.outputs))
    sure = [one.level * (1 - one.level) if isinstance(one, QuantileLoss) else 0.5 for one in parts]
    bound = np.where(is_stuck, sure, -math.inf)
    up, down = (bound, math.inf), (-math.inf, -bound)
    return [up, down, unbounded] if iteration % 4 < 2 else [down, up, unbounded]


def _is_graded(problem: Problem, iteration: int) -> bool:
    # A forest's trees do not build on each other, so they cannot take turns.
    return problem.settings.is_forest or (problem.earlier_iterations + iteration) % 2 == 0
