"""The metrics of the validation rows, and early stopping.

Validation rows stay in their shards. After each iteration, a shard reports exact sums for each mean
metric, and a sketch of its scores by class for the areas. For a `SampleMetric` it reports the rows
of a sample, which is drawn by content. Reports merge exactly, so the values are the same anywhere.
"""

import math
import sys
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.labels import ClassWeights, Label, Targets, check_labels
from spark_hist_boost.data.sketch import Sketch, sketch_weighted
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import from_digits, to_digits, weighted_sum
from spark_hist_boost.losses.fixed_point import whole_weights
from spark_hist_boost.losses.loss import Loss, Truth
from spark_hist_boost.losses.metrics import AreaMetric, MeanMetric, Metric, SampleMetric
from spark_hist_boost.trees.train.protocol import ROWS, SUMS, sketch_in, sketch_report
from spark_hist_boost.trees.train.settings import TreeSettings

_CAPACITY = 1 << 14  # areas are exact while each class has no more distinct scores than this
_BY_CLASS = "scores"
_SAMPLE_ROWS = 100_000
_LEAST_REFERENCE = 0.01  # as in MLlib, validationTol is a share of the metric or at least of this
_LARGEST = Fraction(sys.float_info.max)


@dataclass(frozen=True)
class Validation:
    """The metrics that a fit measures on its validation rows."""

    metrics: list[Metric]  # the first decides when to stop
    weight: Fraction  # the total of the validation rows
    negligible: float = 0.0  # A gain of this share of all gains so far is no improvement.
    sample_share: float = 0.0  # of the rows, for a `SampleMetric`

    @classmethod
    def of(
        cls, metrics: list[Metric], stats: DatasetStats, schema: Schema, classes: list[Label] | None
    ) -> "Validation | None":
        """Validate the labels for the metrics. Return None if there is no validation column.

        `classes` are the labels that the model has outputs for.
        """
        if (labels := stats.validation_labels) is None:
            return None
        for metric in metrics:
            if not isinstance(labels, ClassWeights):
                user = f"metricName='{metric.name}' on the validation rows"
                check_labels(labels, metric.refused_labels, schema.label_column, user)
            if isinstance(metric, AreaMetric):
                _check_two_classes(metric.name, classes or [0.0, 1.0], classes_in(labels))
        samples = any(isinstance(metric, SampleMetric) for metric in metrics)
        share = samples * _SAMPLE_ROWS / max(stats.all_rows - stats.rows, 1)
        return cls(metrics, labels.weight, sample_share=share)

    def measure(self, loss: Loss, scores: np.ndarray, truth: Truth, sample: np.ndarray) -> Message:
        """Return the report of one shard's validation rows. `sample` lists those `in_sample`."""
        if not len(truth.labels):
            return {}
        reports: Message = {}
        with np.errstate(all="ignore"):
            predictions = loss.predictions(scores)
            for place, metric in enumerate(self.metrics):
                if isinstance(metric, MeanMetric):
                    given = scores if metric.reads == "scores" else predictions
                    given = _likeliest(given, truth) if metric.reads == "classes" else given
                    digits = [to_digits(total) for total in metric.sums(given, truth)]
                    reports[f"{SUMS}.metric{place}"] = np.array(digits)
        if any(isinstance(metric, AreaMetric) for metric in self.metrics):
            reports |= self._scores_by_class(scores.T.ravel(), truth.cells(), len(scores))
        if self.sample_share:
            weights = truth.weights if len(truth.weights) else np.ones(len(predictions))
            reports[ROWS] = np.column_stack([predictions, weights, truth.labels])[sample]
        return reports

    def values(self, result: Message) -> list[float]:
        """Return each metric's value, given the merged reports of all shards."""
        values = []
        for place, metric in enumerate(self.metrics):
            if isinstance(metric, AreaMetric):
                values.append(_area(metric, sketch_in(result, _BY_CLASS)))
            elif isinstance(metric, SampleMetric):
                table = result[ROWS][np.lexsort(result[ROWS].T)]
                labels = table[:, 2:] if table.shape[1] > 3 else table[:, 2]
                truth = Truth(labels.copy(), table[:, 1].copy(), np.empty(0, np.int64))
                values.append(metric.function(table[:, 0].copy(), truth))
            else:
                total, weight = map(from_digits, result[f"{SUMS}.metric{place}"])
                mean = max(min(total / weight, _LARGEST), -_LARGEST)
                values.append(metric.finish(float(mean)))
        return values

    def _scores_by_class(self, scores: np.ndarray, truth: Truth, outputs: int) -> Message:
        given = truth.weights if len(truth.weights) else np.ones(len(scores))
        weights = np.maximum(whole_weights(given, self.weight * outputs), 1)
        classes = (np.flatnonzero(truth.labels == label) for label in (0, 1))
        sketch = sketch_weighted(((scores[rows], weights[rows]) for rows in classes), _CAPACITY)
        return sketch_report(_BY_CLASS, sketch, _CAPACITY)


@dataclass
class MetricHistory:
    """Each metric's values by its name: before any tree, and then after each iteration."""

    values: dict[str, list[float]] = field(default_factory=dict)
    best_iteration: int | None = None

    def record(
        self, validation: Validation, settings: TreeSettings, done: int, values: list[float]
    ) -> None:
        """Store the values after `done` iterations. An iteration may be recorded again."""
        for metric, value in zip(validation.metrics, values, strict=True):
            self.values.setdefault(metric.name, [])[done:] = [value]
        first = validation.metrics[0]
        best = self.values[first.name][self.best_iteration or 0]
        latest = self.values[first.name][done]
        gain = latest - best if first.larger_is_better else best - latest
        needed = settings.validation_tol * max(abs(best), _LEAST_REFERENCE)
        needed = max(needed, validation.negligible * abs(self.values[first.name][0] - best))
        if not done or gain > needed:
            self.best_iteration = done

    def patience(self, settings: TreeSettings, done: int) -> float:
        """Return how many more iterations may pass without an improvement."""
        return (settings.early_stopping_rounds or math.inf) - done + (self.best_iteration or 0)


def in_sample(hashes: np.ndarray, share: float) -> np.ndarray:
    """Say which rows are in a sample of this share, given their hashes."""
    return hashes >> np.uint64(11) < share * 2.0**53


def classes_in(labels: ClassWeights | Targets) -> list[Label]:
    """Return the classes that occur, in any entry where the labels are vectors of 0 and 1."""
    each = [one.as_classes() for one in labels.columns] if isinstance(labels, Targets) else [labels]
    return sorted({label for one in each for label, weight in one.by_label.items() if weight})


def _likeliest(probabilities: np.ndarray, truth: Truth) -> np.ndarray:
    is_binary = probabilities.shape == truth.labels.shape
    return probabilities > 0.5 if is_binary else probabilities.argmax(axis=1)


def _check_two_classes(metric: str, classes: list[Label], held_out: list[Label]) -> None:
    if len(classes) != 2 or held_out != classes:
        raise InputError(
            f"metricName='{metric}' needs the same two classes in training and in validation, but "
            f"they have {classes[:5]} and {held_out[:5]}. Use logloss or error."
        )


def _area(metric: AreaMetric, sketch: Sketch) -> float:
    """Return the metric of a sketch of scores by class. A bucket's rows all lie at its middle."""
    scores, places = np.unique(-sketch.low / 2 - sketch.high / 2, return_inverse=True)
    by_class = np.zeros((2, len(scores)), np.int64)
    np.add.at(by_class, (sketch.group, places), sketch.rows)
    values, weights = metric.terms(by_class, by_class.cumsum(axis=1), by_class[1].sum())
    return float(weighted_sum(values, weights / weights.sum()).total())
