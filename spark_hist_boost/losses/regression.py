"""Losses for a numeric label."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from spark_hist_boost.losses.elementary import exp_of, log_of, root_of
from spark_hist_boost.losses.loss import NEGATIVE, ZERO, Derivatives, LinkLoss, Loss, Terms


def _squared(score: Any, label: Any, _: float) -> Terms:
    error = score - label
    return error, 1.0, 0.5 * error * error


def _absolute(score: Any, label: Any, _: float) -> Terms:
    error = score - label
    return 1.0 * (error > 0) - 1.0 * (error < 0), 1.0, abs(error)


def _quantile(score: Any, label: Any, level: float) -> Terms:
    """A tie pulls neither way, so that it differs from the rows on both sides of it."""
    error = score - label
    slope = (1.0 - level) * (error > 0) - level * (error < 0)
    return slope, 1.0, slope * error


def _huber(score: Any, label: Any, delta: float) -> Terms:
    error = score - label
    slope = np.minimum(np.maximum(error, -delta), delta)
    return slope, 1.0, slope * (error - 0.5 * slope)


def _graded(terms: Terms, distance: Any) -> Terms:
    """The fourth root tells distances apart, and still leaves an outlier little say."""
    return terms[0] * root_of(root_of(distance)), terms[1], terms[2]


def _graded_absolute(score: Any, label: Any, _: float) -> Terms:
    return _graded(_absolute(score, label, _), abs(score - label))


def _graded_quantile(score: Any, label: Any, level: float) -> Terms:
    return _graded(_quantile(score, label, level), abs(score - label))


def _graded_huber(score: Any, label: Any, delta: float) -> Terms:
    return _graded(_huber(score, label, delta), np.maximum(abs(score - label) / delta, 1.0))


def observed_and_expected(score: Any, label: Any, power: float) -> tuple[Any, Any]:
    """A `TweedieLoss`'s gradient is their difference, and its best shift their sums' log ratio."""
    return label * exp_of((1.0 - power) * score), exp_of((2.0 - power) * score)


def _tweedie(score: Any, label: Any, power: float) -> Terms:
    observed, expected = observed_and_expected(score, label, power)
    low, high = 1.0 - power, 2.0 - power
    best = exp_of(high * log_of(label)) * (label > 0)
    loss = best / (low * high) - observed / low + expected / high
    return expected - observed, high * expected - low * observed, np.maximum(loss, 0.0)


def _poisson(score: Any, label: Any, power: float) -> Terms:
    observed, expected = observed_and_expected(score, label, power)
    loss = label * (log_of(label) - score - 1.0) + expected
    return expected - observed, expected, np.maximum(loss, 0.0)


def _gamma(score: Any, label: Any, power: float) -> Terms:
    observed, expected = observed_and_expected(score, label, power)
    return expected - observed, observed, np.maximum(score - log_of(label) + observed - 1.0, 0.0)


class RegressionLoss(Loss):
    formula: ClassVar[Any]  # from a score, a label and the `shape` to their `Terms`

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        gradients, hessians, losses = type(self).formula(scores[0], labels, self.shape)
        return Derivatives(gradients[None], np.full(scores.shape, hessians), losses)


@dataclass(frozen=True)
class SquaredLoss(RegressionLoss):
    """Half the squared error, so that the hessian is 1."""

    name = "squared"
    formula = _squared


class RobustLoss(RegressionLoss):
    """Its curvature says nothing of how far to step, so each leaf is refitted to a quantile of its
    residuals. The hessian is 1, which makes a node's cover its weight.
    """

    level = 0.5

    def graded(self) -> "RobustLoss":
        """The same loss, with gradients that grow slowly with the residual: see `trees.ties`."""
        return _GRADED[self.name](**vars(self))


@dataclass(frozen=True)
class AbsoluteLoss(RobustLoss):
    name = "absolute"
    formula = _absolute


@dataclass(frozen=True)
class QuantileLoss(RobustLoss):
    name = "quantile"
    formula = _quantile
    level: float = 0.5

    @property
    def shape(self) -> float:
        return self.level


@dataclass(frozen=True)
class HuberLoss(RobustLoss):
    name = "huber"
    formula = _huber
    delta: float = 1.0

    @property
    def shape(self) -> float:
        return self.delta


class _GradedAbsolute(AbsoluteLoss):
    formula = _graded_absolute


class _GradedQuantile(QuantileLoss):
    formula = _graded_quantile


class _GradedHuber(HuberLoss):
    formula = _graded_huber


_GRADED = {kind.name: kind for kind in (_GradedAbsolute, _GradedQuantile, _GradedHuber)}


@dataclass(frozen=True)
class TweedieLoss(RegressionLoss, LinkLoss):
    """Half the deviance, where the variance grows as the mean to this power. Scores are logs."""

    name = "tweedie"
    formula = _tweedie
    power: float = 1.5  # between 1 and 2

    @property
    def shape(self) -> float:
        return self.power

    @property
    def refused_labels(self) -> tuple[str, ...]:
        return (NEGATIVE,)

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        return np.array([observed_and_expected(scores[0], labels, self.power)])

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return exp_of(scores[0])


@dataclass(frozen=True)
class PoissonLoss(TweedieLoss):
    name = "poisson"
    formula = _poisson
    power: float = 1.0


@dataclass(frozen=True)
class GammaLoss(TweedieLoss):
    name = "gamma"
    formula = _gamma
    power: float = 2.0

    @property
    def refused_labels(self) -> tuple[str, ...]:
        return NEGATIVE, ZERO


def regression_losses(level: float, delta: float, power: float) -> dict[str, Loss]:
    """By name."""
    robust = AbsoluteLoss(), HuberLoss(delta), QuantileLoss(level)
    logarithmic = PoissonLoss(), GammaLoss(), TweedieLoss(power)
    return {loss.name: loss for loss in (SquaredLoss(), *robust, *logarithmic)}
