"""Losses with a tree for each of several outputs: several targets, and several quantiles.

Each output has a loss of its own, its *part*, and a row's loss is the mean of its parts'.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np

from spark_hist_boost.losses.loss import Derivatives, Loss, Truth
from spark_hist_boost.losses.metrics import MeanMetric, Metric, Weighted
from spark_hist_boost.losses.regression import QuantileLoss


@dataclass(frozen=True)
class Stacked(Loss):
    """Losses of one kind. Each has its own entry of a vector label, or else all share the label."""

    parts: tuple[Loss, ...]

    def __post_init__(self) -> None:
        for trait in "name", "has_link", "has_counts", "is_robust", "refused_labels":
            object.__setattr__(self, trait, getattr(self.parts[0], trait))

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        gradients, hessians, losses = zip(*self.by_part(scores, labels), strict=True)
        mean = reduce(np.add, losses) / len(losses)
        return Derivatives(np.concatenate(gradients), np.concatenate(hessians), mean)

    def by_part(self, scores: np.ndarray, labels: np.ndarray) -> list[Derivatives]:
        return [
            part.derivatives(scores[output : output + 1], labels_of(labels, output))
            for output, part in enumerate(self.parts)
        ]

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        paired = zip(self.parts, scores, strict=True)
        return np.column_stack([part.predictions(own[None]) for part, own in paired])

    def part(self, output: int) -> Loss:
        return self.parts[output]

    def graded(self) -> Self:
        return replace(self, parts=tuple(part.graded() for part in self.parts))

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        own = scores[output : output + 1], labels_of(labels, output)
        return self.parts[output].observed_and_expected(*own, 0)

    @property
    def evenly_weighted(self) -> Self:
        return replace(self, parts=tuple(part.evenly_weighted for part in self.parts))


@dataclass(frozen=True)
class PerTarget(Stacked):
    """The loss of several targets, or of several labels that are 0 or 1."""

    sizes: tuple[float, ...] = ()  # each target's mean loss at the start, once that is known

    @classmethod
    def of(cls, loss: Loss, targets: int) -> "PerTarget":
        return cls((loss,) * targets)

    def adapted(self, metric: Metric, *, for_trials: bool = False) -> Metric:
        """Average over all entries. In trials, a target's unit must not decide its say."""
        if not isinstance(metric, MeanMetric) or metric.takes_vectors:
            return metric
        factors = np.ones(len(self.parts))
        if for_trials and self.sizes and metric.reads == "values":
            factors = np.array([1 / size if size else 0.0 for size in self.sizes])
        return replace(metric, terms=partial(_by_cell, metric, factors), takes_vectors=True)


@dataclass(frozen=True)
class SeveralQuantiles(Stacked):
    """Pinball losses of one label. Sorting a row's quantiles can only lower their total loss."""

    point: int = 0  # the quantile that serves as the prediction

    @classmethod
    def of(cls, levels: list[float], point: int = 0) -> "SeveralQuantiles":
        return cls(tuple(map(QuantileLoss, levels)), point)

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return np.sort(scores.T, axis=1)

    def adapted(self, metric: Metric, *, for_trials: bool = False) -> Metric:
        """The metric "quantile" is the mean of all pinball losses. Others are of the prediction."""
        if not isinstance(metric, MeanMetric) or metric.takes_vectors:
            return metric
        terms = self._pinball if metric.name == self.name else partial(self._of_point, metric)
        return replace(metric, terms=terms, takes_vectors=True)

    def _pinball(self, quantiles: np.ndarray, truth: Truth) -> Weighted:
        return self.derivatives(quantiles.T, truth.labels).losses, truth.weights

    def _of_point(self, metric: MeanMetric, quantiles: np.ndarray, truth: Truth) -> Weighted:
        return metric.terms(quantiles[:, self.point], truth)


def labels_of(labels: np.ndarray, output: int) -> np.ndarray:
    """Return the labels that one output of a stacked loss is fitted to."""
    return labels if labels.ndim == 1 else np.ascontiguousarray(labels[:, output])


def _by_cell(
    metric: MeanMetric, factors: np.ndarray, predictions: np.ndarray, truth: Truth
) -> Weighted:
    values, weights = metric.terms(predictions.ravel(), truth.cells())
    return (values.reshape(predictions.shape) * factors).ravel(), weights
