"""The regression losses.

Adding a loss
-------------
A smooth loss needs a formula, a class, and an entry in `REGRESSION_LOSSES` at the end of this file:

    def _pseudo_huber(score: Any, label: Any, delta: float) -> Terms:
        error = score - label
        root = root_of(1.0 + error * error / (delta * delta))
        return error / root, 1.0 / root, error * error / (1.0 + root)  # gradient, hessian, loss

    @dataclass(frozen=True)
    class PseudoHuberLoss(RegressionLoss):  # or LogLinkLoss, where the prediction is exp(score)
        name = "pseudohuber"
        formula = _pseudo_huber
        delta: float = 1.0

The name is then a `lossType` and a `metricName`. The initial score, validation, the evaluator,
saving and the GPU need nothing more. Run `python docs/make_params.py` to list the name in the docs.

- The formula is a function of this module, of one row or of arrays. It is also compiled for the
  GPU, and must give the same bits everywhere. So it uses only `+ - * /`, comparisons, `abs`,
  `np.minimum`, `np.maximum`, `exp_of`, `log_of` and `root_of`, and has no `if`.
- The loss and the hessian must not be negative.
- A leaf moves by -gradient / hessian. Where the second derivative vanishes far from the label, that
  overshoots, so return a larger curvature: above, it is gradient / error.
- The class may have one field, which the formula gets as its third argument: `level`, `delta` or
  `power`, which users set as `alpha`, `huberDelta` and `variancePower`. The param's default
  applies, not the field's.
"""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from spark_hist_boost.losses.elementary import exp_of, log_of, root_of
from spark_hist_boost.losses.loss import NEGATIVE, ZERO, Derivatives, LinkLoss, Loss, Terms


@dataclass(frozen=True)
class RegressionLoss(Loss):
    """A loss with one output, which `formula` defines."""

    formula: ClassVar[Any]  # from a score, a label and the `shape` to their `Terms`
    task: ClassVar[str] = "regression"  # tells saved and exported models what the scores mean
    has_closed_form: ClassVar[bool] = False  # whether the best constant prediction is the mean
    # The loss's metric is its mean times a factor, or the square root of that.
    metric_name: ClassVar[str | None] = None  # by default, the loss's name
    metric_factor: ClassVar[float] = 1.0
    metric_is_root: ClassVar[bool] = False

    @property
    def shape(self) -> float:
        return next((getattr(self, param.name) for param in fields(self)), 0.0)

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        gradients, hessians, losses = type(self).formula(scores[0], labels, self.shape)
        return Derivatives(gradients[None], np.full(scores.shape, hessians), losses)


class LogLinkLoss(RegressionLoss, LinkLoss):
    """A loss whose score is the logarithm of the prediction."""

    task = "poisson"  # other libraries predict exp(score) under this objective
    refused_labels: ClassVar[tuple[str, ...]] = (NEGATIVE,)

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return exp_of(scores[0])

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        return np.array([(labels, exp_of(scores[0]))])

    def fitted_hessian(self, score: float) -> float:
        """Return the hessian of a row whose label this score predicts exactly."""
        scores = np.array([[score]])
        return self.derivatives(scores, exp_of(scores[0])).hessians.item()


class RobustLoss(RegressionLoss):
    """A loss whose curvature does not tell how far to step: see `trees/train/robust.py`.

    Each leaf is refitted to the quantile `level` of its residuals. The hessian is 1, which makes a
    node's cover its weight.
    """

    is_robust = True
    level = 0.5

    def graded(self) -> "RobustLoss":
        return _GRADED[self.name](**vars(self))


def _squared(score: Any, label: Any, _: float) -> Terms:
    error = score - label
    return error, 1.0, 0.5 * error * error


def _absolute(score: Any, label: Any, _: float) -> Terms:
    error = score - label
    return 1.0 * (error > 0) - 1.0 * (error < 0), 1.0, abs(error)


def _quantile(score: Any, label: Any, level: float) -> Terms:
    # A tie has a gradient of 0, so that a split can part it from the rows on both sides of it.
    error = score - label
    slope = (1.0 - level) * (error > 0) - level * (error < 0)
    return slope, 1.0, slope * error


def _huber(score: Any, label: Any, delta: float) -> Terms:
    error = score - label
    slope = np.minimum(np.maximum(error, -delta), delta)
    return slope, 1.0, slope * (error - 0.5 * slope)


def _graded(terms: Terms, distance: Any) -> Terms:
    # The fourth root tells distances apart, and still gives an outlier little influence.
    return terms[0] * root_of(root_of(distance)), terms[1], terms[2]


def _graded_absolute(score: Any, label: Any, _: float) -> Terms:
    return _graded(_absolute(score, label, _), abs(score - label))


def _graded_quantile(score: Any, label: Any, level: float) -> Terms:
    return _graded(_quantile(score, label, level), abs(score - label))


def _graded_huber(score: Any, label: Any, delta: float) -> Terms:
    return _graded(_huber(score, label, delta), np.maximum(abs(score - label) / delta, 1.0))


def _observed_and_expected(score: Any, label: Any, power: float) -> tuple[Any, Any]:
    # The Tweedie gradient is their difference, and the best shift is the log of their sums' ratio.
    return label * exp_of((1.0 - power) * score), exp_of((2.0 - power) * score)


def _tweedie(score: Any, label: Any, power: float) -> Terms:
    observed, expected = _observed_and_expected(score, label, power)
    low, high = 1.0 - power, 2.0 - power
    best = exp_of(high * log_of(label)) * (label > 0)
    loss = best / (low * high) - observed / low + expected / high
    return expected - observed, high * expected - low * observed, np.maximum(loss, 0.0)


def _poisson(score: Any, label: Any, power: float) -> Terms:
    observed, expected = _observed_and_expected(score, label, power)
    loss = label * (log_of(label) - score - 1.0) + expected
    return expected - observed, expected, np.maximum(loss, 0.0)


def _gamma(score: Any, label: Any, power: float) -> Terms:
    observed, expected = _observed_and_expected(score, label, power)
    return expected - observed, observed, np.maximum(score - log_of(label) + observed - 1.0, 0.0)


class SquaredLoss(RegressionLoss):
    """Half the squared error, so that the hessian is 1."""

    name = "squared"
    formula = _squared
    has_closed_form = True
    metric_name = "rmse"
    metric_factor = 2.0
    metric_is_root = True


class AbsoluteLoss(RobustLoss):
    """The absolute error, which the median minimises."""

    name = "absolute"
    formula = _absolute
    metric_name = "mae"


@dataclass(frozen=True)
class QuantileLoss(RobustLoss):
    """The pinball loss, which the quantile `level` minimises."""

    name = "quantile"
    formula = _quantile
    level: float = 0.5


@dataclass(frozen=True)
class HuberLoss(RobustLoss):
    """Half the squared error up to an error of `delta`, and linear beyond it."""

    name = "huber"
    formula = _huber
    delta: float = 1.0


class _GradedAbsolute(AbsoluteLoss):
    formula = _graded_absolute


class _GradedQuantile(QuantileLoss):
    formula = _graded_quantile


class _GradedHuber(HuberLoss):
    formula = _graded_huber


_GRADED = {kind.name: kind for kind in (_GradedAbsolute, _GradedQuantile, _GradedHuber)}


@dataclass(frozen=True)
class TweedieLoss(LogLinkLoss):
    """Half the deviance of labels whose variance grows as their mean to the `power`."""

    name = task = "tweedie"
    formula = _tweedie
    has_closed_form = True
    metric_factor = 2.0
    power: float = 1.5  # between 1 and 2

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        return np.array([_observed_and_expected(scores[0], labels, self.power)])

    def fitted_hessian(self, score: float) -> float:
        return float(exp_of(np.array(score * (2 - self.power))))

    @property
    def evenly_weighted(self) -> Loss:
        return PoissonLoss()


@dataclass(frozen=True)
class PoissonLoss(TweedieLoss):
    """The Tweedie loss of counts."""

    name = task = "poisson"
    formula = _poisson
    power: float = field(default=1.0, init=False)


@dataclass(frozen=True)
class GammaLoss(TweedieLoss):
    """The Tweedie loss of positive amounts whose spread is in proportion to their mean."""

    name = task = "gamma"
    formula = _gamma
    refused_labels = NEGATIVE, ZERO
    power: float = field(default=2.0, init=False)


REGRESSION_LOSSES: list[type[RegressionLoss]] = [
    SquaredLoss,
    AbsoluteLoss,
    HuberLoss,
    QuantileLoss,
    PoissonLoss,
    GammaLoss,
    TweedieLoss,
]


def regression_losses(
    level: float = 0.5, delta: float = 1.0, power: float = 1.5
) -> dict[str, RegressionLoss]:
    """Return every loss by its name, each with the argument that it has a field for."""
    given = {"level": level, "delta": delta, "power": power}
    return {
        kind.name: kind(**{param.name: given[param.name] for param in fields(kind) if param.init})
        for kind in REGRESSION_LOSSES
    }
