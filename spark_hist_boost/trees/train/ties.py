"""What keeps a robust loss from stalling on labels that repeat.

Its gradient tells only on which side of its score a label lies, and a leaf moves to a quantile of
its residuals. With repeated labels that can stall in two ways, and trees take turns against them.

Rows at 10 and at 20 share a leaf, whose lower quantile is 10. Shrunken steps approach 10 and never
pass it, so the gradients stay equal and no split parts the rows. Even iterations therefore search
by *graded* gradients, which also tell how far off a label is.

Or most labels are 0, and so is the median. A tree then spends its leaves on regions with fewer and
with more other labels, though each one's median is still 0, and never reaches a segment whose
median is 50. But a leaf is sure to move if its mean gradient lies far enough from 0. So after a
tree that was mostly idle, an odd iteration searches with its steps bounded away from 0. Regions
that fall short of the bound all get the same step, and splitting them gains nothing.
"""

import math

import numpy as np

from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import AbsoluteLoss, QuantileLoss, RobustLoss
from spark_hist_boost.trees.train.constraints import Bounds
from spark_hist_boost.trees.train.problem import Problem

_IDLE = 0.01  # a leaf is idle if its step is at most this share of the mean loss


def searched_loss(problem: Problem, iteration: int) -> Loss:
    """The one by whose gradients this iteration's splits are chosen."""
    loss = problem.loss
    return (
        loss.graded() if isinstance(loss, RobustLoss) and _is_graded(problem, iteration) else loss
    )


def _is_graded(problem: Problem, iteration: int) -> bool:
    """A forest's trees do not build on each other, so they cannot take turns."""
    return problem.settings.is_forest or (problem.earlier_iterations + iteration) % 2 == 0


def bounds_to_try(
    problem: Problem, iteration: int, last_leaves: np.ndarray, mean_loss: float
) -> list[Bounds]:
    """The bounds of the root's search, of which the first that finds a split is used."""
    if not problem.refits_leaves:
        return [problem.step_bounds]
    loss, unbounded = problem.loss, (-math.inf, math.inf)
    if _is_graded(problem, iteration) or not isinstance(loss, AbsoluteLoss | QuantileLoss):
        return [unbounded]
    least = _IDLE * mean_loss * problem.settings.step_size
    idle = np.abs(last_leaves) <= least
    if not len(idle) or 2 * idle.sum() < len(idle):
        return [unbounded]
    sure = loss.level * (1 - loss.level) if isinstance(loss, QuantileLoss) else 0.5
    up, down = (sure, math.inf), (-math.inf, -sure)
    return [up, down, unbounded] if iteration % 4 < 2 else [down, up, unbounded]
