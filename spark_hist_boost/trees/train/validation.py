"""Metrics of the validation rows, which stay in their shards, and when they say to stop."""

import math
import sys
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.labels import Label, LabelMean, refuse_labels
from spark_hist_boost.data.sketch import sketch_weighted
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import from_digits, weighted_sum
from spark_hist_boost.losses.fixed_point import whole_weights
from spark_hist_boost.losses.loss import Loss, Truth
from spark_hist_boost.losses.metrics import Area, Mean, Metric
from spark_hist_boost.trees.train.protocol import SUMS, sketch_in, sketch_report
from spark_hist_boost.trees.train.settings import TreeSettings

_CAPACITY = 1 << 14  # areas are exact while each class has no more distinct scores than this
_BY_CLASS = "scores"
_LEAST_REFERENCE = 0.01  # validationTol is a share of the metric, or of this: as in MLlib
_LARGEST = Fraction(sys.float_info.max)


@dataclass(frozen=True)
class Validation:
    metrics: list[Metric]  # the first decides when to stop
    weight: Fraction

    @classmethod
    def of(
        cls, metrics: list[Metric], stats: DatasetStats, schema: Schema, classes: list[Label] | None
    ) -> "Validation | None":
        """`classes` are those that have outputs."""
        if (labels := stats.validation_labels) is None:
            return None
        for metric in metrics:
            if isinstance(labels, LabelMean):
                user = f"metricName='{metric.name}' on the validation rows"
                refuse_labels(labels.unusual, metric.refused_labels, schema.label_column, user)
            elif isinstance(metric, Area):
                _check_two_classes(metric.name, classes or [], sorted(labels.by_label))
        return cls(metrics, labels.weight)

    def measure(self, loss: Loss, scores: np.ndarray, truth: Truth) -> Message:
        """A shard's reports."""
        reports: Message = {}
        if not len(truth.labels):
            return reports
        with np.errstate(all="ignore"):
            predictions = loss.predictions(scores)
            for place, metric in enumerate(self.metrics):
                if isinstance(metric, Mean):
                    values, weights = metric.terms(predictions, truth)
                    sums = (weighted_sum(own, weights) for own in (values, np.ones(len(values))))
                    reports[f"{SUMS}.metric{place}"] = np.array([own.digits() for own in sums])
        if any(isinstance(metric, Area) for metric in self.metrics):
            reports |= self._scores_by_class(scores[0], truth)
        return reports

    def values(self, result: Message) -> list[float]:
        """From all shards' reports."""
        values = []
        for place, metric in enumerate(self.metrics):
            if isinstance(metric, Area):
                values.append(metric.of(*_curve(result)))
            else:
                total, weight = map(from_digits, result[f"{SUMS}.metric{place}"])
                values.append(metric.finish(float(max(min(total / weight, _LARGEST), -_LARGEST))))
        return values

    def _scores_by_class(self, scores: np.ndarray, truth: Truth) -> Message:
        given = truth.weights if len(truth.weights) else np.ones(len(scores))
        weights = np.maximum(whole_weights(given, self.weight), 1)
        classes = (np.flatnonzero(truth.labels == label) for label in (0, 1))
        sketch = sketch_weighted(((scores[own], weights[own]) for own in classes), _CAPACITY)
        return sketch_report(_BY_CLASS, sketch, _CAPACITY)


def _check_two_classes(metric: str, classes: list[Label], held_out: list[Label]) -> None:
    if len(classes) != 2 or held_out != classes:
        raise InputError(
            f"metricName='{metric}' needs the same two classes in training and in validation, but "
            f"they have {classes[:5]} and {held_out[:5]}. Use logloss or error."
        )


def _curve(result: Message) -> np.ndarray:
    """int64 (2, scores): as `Area` takes them. A bucket's rows all count as lying at its middle."""
    sketch = sketch_in(result, _BY_CLASS)
    scores, places = np.unique(-sketch.low / 2 - sketch.high / 2, return_inverse=True)
    weights = np.zeros((2, len(scores)), np.int64)
    np.add.at(weights, (sketch.group, places), sketch.rows)
    return weights


@dataclass
class MetricHistory:
    """By name: each metric before any tree, and then after each iteration."""

    values: dict[str, list[float]] = field(default_factory=dict)
    best_iteration: int | None = None

    def record(
        self, validation: Validation, settings: TreeSettings, done: int, values: list[float]
    ) -> None:
        """It may be told of the same iteration twice."""
        for metric, value in zip(validation.metrics, values, strict=True):
            self.values.setdefault(metric.name, [])[done:] = [value]
        first = validation.metrics[0]
        own, sign = self.values[first.name], 1 if first.larger_is_better else -1
        best = own[self.best_iteration or 0]
        needed = settings.validation_tol * max(abs(best), _LEAST_REFERENCE)
        if not done or sign * (own[done] - best) > needed:
            self.best_iteration = done

    def patience(self, settings: TreeSettings, done: int) -> float:
        """How many more iterations may pass without a better one."""
        return (settings.early_stopping_rounds or math.inf) - done + (self.best_iteration or 0)
