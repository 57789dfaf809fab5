"""The metrics, for a fit's validation rows and for `HistBoostEvaluator`.

Rows are spread over workers, so every metric is computed from sums that merge by addition. A
`MeanMetric` is a weighted mean over rows or queries. An `AreaMetric` is a weighted mean over the
distinct scores, and also needs the weight of all rows that score higher. A `SampleMetric` is the
exception: it needs the rows themselves.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, Literal

import numpy as np

from spark_hist_boost.losses.elementary import log_of
from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.loss import NO_CLASS, UNGRADED, Truth
from spark_hist_boost.losses.ranking import ndcg
from spark_hist_boost.losses.regression import RegressionLoss

# These keep one hopeless row from making a mean infinite.
_LEAST_PROBABILITY = sys.float_info.epsilon
_LEAST_MEAN = 1e-10  # stands in for a prediction that is not above 0

Weighted = tuple[np.ndarray, np.ndarray]  # values, and their weights (empty where all are 1)


@dataclass(frozen=True)
class MeanMetric:
    """A weighted mean over rows or queries, or a function of one."""

    name: str
    terms: Callable[[np.ndarray, Truth], Weighted]
    # `terms` gets the predicted classes, the raw scores, or else what `Loss.predictions` returns.
    reads: Literal["values", "probabilities", "classes", "scores"] = "values"
    finish: Callable[[Any], float] = float
    larger_is_better: bool = False
    refused_labels: tuple[str, ...] = ()
    takes_vectors: bool = False  # whether it needs no adapting to several targets or quantiles

    def sums(self, predictions: np.ndarray, truth: Truth) -> list[Fraction]:
        """Return the exact sums of some rows, which add up to those of all rows."""
        return mean_sums(*self.terms(predictions, truth))

    def value(self, sums: Sequence[Fraction]) -> float:
        """Return the metric, given the sums of all rows."""
        return float(self.finish(_ratio(*sums)))


@dataclass(frozen=True)
class AreaMetric:
    """The area under a curve, for two classes.

    `terms(weights, running, positives)` covers some distinct scores, in descending order. `weights`
    is (2, scores): the weights of the negative and the positive rows that have each score.
    `running` also counts all higher scores, and `positives` is the weight of all positive rows.
    """

    name: str
    terms: Callable[[np.ndarray, np.ndarray, float], Weighted]
    reads = "probabilities"
    larger_is_better = True
    refused_labels = ()


@dataclass(frozen=True)
class SampleMetric:
    """A function of many rows together. In a fit it gets a sample of the validation rows."""

    name: str
    function: Callable[[np.ndarray, Truth], float]  # of `Loss.predictions`, one for each row
    larger_is_better: bool = False
    reads = "values"
    refused_labels = ()


class R2Metric(MeanMetric):
    """One minus the mean squared error over the labels' variance."""

    def sums(self, predictions: np.ndarray, truth: Truth) -> list[Fraction]:
        # Squares of large labels would round their variance away. So the squares are taken about
        # a centre, and moved back to 0 in exact arithmetic.
        labels, weights = truth.labels, truth.weights
        total, weight = mean_sums(labels, weights)
        centre = float(np.clip(float(_ratio(total, weight)), labels.min(), labels.max()))
        deviations, shift = labels - centre, Fraction(centre)
        first, second = (weighted_sum(deviations**power, weights).total() for power in (1, 2))
        squares = second + 2 * shift * first + shift * shift * weight
        return [*super().sums(predictions, truth), first + shift * weight, squares]

    def value(self, sums: Sequence[Fraction]) -> float:
        error, weight, total, squares = sums
        variation = squares - total * total / weight
        if not variation:  # All labels are equal, so there is no variance to explain.
            return float(error == 0)
        return float(1 - _ratio(error, variation))


Metric = MeanMetric | AreaMetric | SampleMetric


def mean_sums(values: np.ndarray, weights: np.ndarray) -> list[Fraction]:
    """Return the exact numerator and denominator of a weighted mean."""
    return [weighted_sum(terms, weights).total() for terms in (values, np.ones(len(values)))]


def loss_metric(loss: RegressionLoss) -> MeanMetric:
    """Return the metric that goes with a regression loss."""
    return MeanMetric(
        loss.metric_name or loss.name,
        partial(_losses, loss),
        finish=math.sqrt if loss.metric_is_root else float,
        refused_labels=loss.refused_labels,
    )


def ndcg_metric(name: str) -> MeanMetric:
    """Return the metric with this name, which `ndcg_positions` must accept."""
    terms = partial(_ndcg_terms, ndcg_positions(name) or 0)
    return MeanMetric(name, terms, larger_is_better=True, refused_labels=(UNGRADED,))


def ndcg_positions(name: str) -> int | None:
    """Return K for the name `ndcg@K`, 10 for `ndcg`, and None for any other name."""
    kind, _, positions = ("ndcg@10" if name == "ndcg" else name).partition("@")
    known = kind == "ndcg" and positions.isdecimal() and 0 < int(positions) < 2**31
    return int(positions) if known else None


def _ratio(total: Fraction, divisor: Fraction) -> Fraction | float:
    """Divide exactly, but return infinity where the sum or the quotient has overflowed."""
    return (
        total / divisor if max(abs(total), abs(total / divisor)) <= sys.float_info.max else math.inf
    )


def _auc_terms(weights: np.ndarray, running: np.ndarray, positives: float) -> Weighted:
    """Return the share of the positives that outrank each negative. A tie counts half."""
    return (running[1] - weights[1] / 2) / positives, weights[0]


def _precisions(weights: np.ndarray, running: np.ndarray, _positives: float) -> Weighted:
    return running[1] / running.sum(axis=0), weights[1]


def _log_losses(probabilities: np.ndarray, truth: Truth) -> Weighted:
    labels = truth.labels.astype(np.intp)
    if probabilities.ndim == 1:
        of_label = np.where(labels == 1, probabilities, 1.0 - probabilities)
    else:
        of_label = probabilities[np.arange(len(labels)), labels]
    of_label[labels == NO_CLASS] = 0.0
    return -log_of(np.maximum(of_label, _LEAST_PROBABILITY)), truth.weights


def _errors(classes: np.ndarray, truth: Truth) -> Weighted:
    return (classes != truth.labels).astype(np.float64), truth.weights


def _complement(share: float) -> float:
    return 1 - share


def _squared_errors(predictions: np.ndarray, truth: Truth) -> Weighted:
    return (predictions - truth.labels) ** 2, truth.weights


def _losses(loss: RegressionLoss, predictions: np.ndarray, truth: Truth) -> Weighted:
    scores = predictions
    if loss.has_link:
        scores = log_of(np.where(predictions > 0, predictions, _LEAST_MEAN))
    return loss.metric_factor * loss.derivatives(scores[None], truth.labels).losses, truth.weights


def _ndcg_terms(positions: int, predictions: np.ndarray, truth: Truth) -> Weighted:
    """Return each query's NDCG, and as its weight the mean of its rows' weights."""
    weights = truth.weights
    if len(weights):
        weights = np.add.reduceat(weights, truth.queries[:-1]) / np.diff(truth.queries)
    return ndcg(predictions, truth, positions), weights


CLASS_METRICS: dict[str, Metric] = {
    "logloss": MeanMetric("logloss", _log_losses, "probabilities"),
    "auc": AreaMetric("auc", _auc_terms),
    "aucpr": AreaMetric("aucpr", _precisions),
    "error": MeanMetric("error", _errors, "classes"),
    "accuracy": MeanMetric("accuracy", _errors, "classes", _complement, larger_is_better=True),
}
R2 = R2Metric("r2", _squared_errors, larger_is_better=True)
