"""Losses for a numeric label."""

from dataclasses import dataclass

import numpy as np

from spark_hist_boost.losses.elementary import exp_of, log_of
from spark_hist_boost.losses.loss import NEGATIVE, ZERO, Derivatives, Loss

# Where the counts are far above their prediction, a plain Newton step overshoots. LightGBM and
# XGBoost shorten it by this factor, e**0.7.
_POISSON_DAMPING = 2.0137527074704766


@dataclass(frozen=True)
class SquaredLoss(Loss):
    """Half the squared error, so that the hessian is 1."""

    name = "squared"

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        errors = scores - labels
        return Derivatives(errors, np.ones(scores.shape), 0.5 * errors[0] * errors[0])


class RobustLoss(Loss):
    """Its curvature says nothing of how far to step, so each leaf is refitted to a quantile of its
    residuals. The hessian is 1, which makes a node's cover its weight.
    """

    level = 0.5


@dataclass(frozen=True)
class AbsoluteLoss(RobustLoss):
    name = "absolute"

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        errors = scores - labels
        return Derivatives(np.sign(errors), np.ones(scores.shape), np.abs(errors[0]))


@dataclass(frozen=True)
class QuantileLoss(RobustLoss):
    name = "quantile"
    level: float = 0.5

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        errors = scores - labels
        slopes = (errors >= 0) - self.level
        return Derivatives(slopes, np.ones(scores.shape), slopes[0] * errors[0])


@dataclass(frozen=True)
class HuberLoss(RobustLoss):
    name = "huber"
    delta: float = 1.0

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        errors = scores - labels
        slopes = errors.clip(-self.delta, self.delta)
        return Derivatives(slopes, np.ones(scores.shape), slopes[0] * (errors[0] - slopes[0] / 2))


@dataclass(frozen=True)
class TweedieLoss(Loss):
    """Half the deviance, where the variance grows as the mean to this power. Scores are logs."""

    name = "tweedie"
    power: float = 1.5  # between 1 and 2

    @property
    def refused_labels(self) -> tuple[str, ...]:
        return (NEGATIVE,)

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient is their difference, and the best shift the log of their sums' ratio."""
        return labels * exp_of((1 - self.power) * scores), exp_of((2 - self.power) * scores)

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        observed, expected = self.observed_and_expected(scores, labels)
        hessians = self._curvatures(observed, expected)
        losses = self._losses(scores[0], labels, observed[0], expected[0])
        return Derivatives(expected - observed, hessians, np.maximum(losses, 0.0))

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return exp_of(scores[0])

    def _curvatures(self, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return (self.power - 1) * observed + (2 - self.power) * expected

    def _losses(
        self, scores: np.ndarray, labels: np.ndarray, observed: np.ndarray, expected: np.ndarray
    ) -> np.ndarray:
        low, high = 1 - self.power, 2 - self.power
        best = exp_of(high * log_of(labels)) * (labels > 0)
        return best / (low * high) - observed / low + expected / high


@dataclass(frozen=True)
class PoissonLoss(TweedieLoss):
    name = "poisson"
    power: float = 1.0

    def _curvatures(self, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return expected * _POISSON_DAMPING

    def _losses(
        self, scores: np.ndarray, labels: np.ndarray, observed: np.ndarray, expected: np.ndarray
    ) -> np.ndarray:
        return labels * (log_of(labels) - scores - 1) + expected


@dataclass(frozen=True)
class GammaLoss(TweedieLoss):
    name = "gamma"
    power: float = 2.0

    @property
    def refused_labels(self) -> tuple[str, ...]:
        return NEGATIVE, ZERO

    def _losses(
        self, scores: np.ndarray, labels: np.ndarray, observed: np.ndarray, expected: np.ndarray
    ) -> np.ndarray:
        return scores - log_of(labels) + observed - 1


def regression_losses(level: float, delta: float, power: float) -> dict[str, Loss]:
    """By name."""
    robust = AbsoluteLoss(), HuberLoss(delta), QuantileLoss(level)
    logarithmic = PoissonLoss(), GammaLoss(), TweedieLoss(power)
    return {loss.name: loss for loss in (SquaredLoss(), *robust, *logarithmic)}
