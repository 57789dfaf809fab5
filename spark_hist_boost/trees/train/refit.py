"""The leaves of a `RobustLoss`: exact quantiles of their residuals, found in a few more rounds."""

from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.quantiles import find_quantiles, sketch_within
from spark_hist_boost.data.sketch import Sketch
from spark_hist_boost.losses.exact import from_digits, weighted_sum
from spark_hist_boost.losses.regression import HuberLoss, RobustLoss
from spark_hist_boost.trees.train.reports import SUMS, sketch_in, sketch_report

_CAPACITY = 512  # buckets a leaf: three rounds settle a leaf of some millions of rows
_RESIDUALS = "residuals"
_DEVIATIONS = f"{SUMS}.deviations"
_WEIGHT_BITS = 62  # whole weights are divided by 2 to this power, so that no product overflows


def refitted(
    loss: RobustLoss, leaves: np.ndarray, hessians: np.ndarray, ask: Callable[[Message], Message]
) -> np.ndarray:
    """Under Huber's loss, Friedman's step: the median, and the mean clipped deviation from it."""

    def sketch_of(places: np.ndarray, ranges: np.ndarray) -> Sketch:
        return sketch_in(ask({"leaves": leaves[places], "ranges": ranges}), _RESIDUALS)

    steps = find_quantiles(sketch_of, len(leaves), loss.level)
    if isinstance(loss, HuberLoss):
        sums = ask({"leaves": leaves, "centres": steps, "reach": np.array(loss.delta)})
        weights = (Fraction(max(own, 1), 2**_WEIGHT_BITS) for own in hessians.tolist())
        listed = zip(sums[_DEVIATIONS], weights, strict=True)
        steps = steps + [float(from_digits(digits) / weight) for digits, weight in listed]
    return steps


def residual_report(parts: Iterable[tuple[np.ndarray, np.ndarray]], asked: Message) -> Message:
    """A shard's side. Each part has a leaf's residuals and their whole weights."""
    if "ranges" in asked:
        return sketch_report(
            _RESIDUALS, sketch_within(parts, asked["ranges"], _CAPACITY), _CAPACITY
        )
    reach = float(asked["reach"])
    sums = (
        weighted_sum((residuals - centre).clip(-reach, reach), weights * 2.0**-_WEIGHT_BITS)
        for (residuals, weights), centre in zip(parts, asked["centres"], strict=True)
    )
    return {_DEVIATIONS: np.array([total.digits() for total in sums])}
