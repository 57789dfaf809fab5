"""The scores that boosting starts from: the best constant for each output.

It usually follows from the dataset stats. Offsets, a quantile, or a loss with no closed form take
further passes over the rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import cast

import numpy as np

from spark_hist_boost.data.dataset import Dataset, MappedDataset
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.labels import (
    Label,
    Targets,
    encode_labels,
    one_target,
)
from spark_hist_boost.data.rows import Rows, label_values
from spark_hist_boost.data.sketch import Sketch, find_quantiles, merge_sketches, sketch_within
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import CERTAIN, LogisticLoss
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.elementary import log_of_fraction
from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.fixed_point import whole_weights
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import LogLinkLoss, RegressionLoss, RobustLoss
from spark_hist_boost.losses.stacked import labels_of

_CAPACITY = 1 << 15  # two passes find a quantile among hundreds of millions of values
_LARGEST_SUM = 2**1000
_NEWTON_PASSES = 20  # at most; the first trees make up for a start that is still a little off
_NEWTON_TOLERANCE = Fraction(1, 10**12)  # as a share of the loss that a step must promise to save


def initial_scores(loss: Loss, outputs: int, dataset: Dataset, stats: DatasetStats) -> list[float]:
    """Return the best constant scores of numeric labels (the median for Huber's loss)."""
    parts = list(map(loss.part, range(outputs)))
    if loss.is_robust:
        return _residual_quantiles([cast(RobustLoss, part).level for part in parts], dataset, stats)
    if isinstance(loss, PythonLoss) and loss.predicts_label:  # The median suits any such loss.
        return _residual_quantiles([0.5] * outputs, dataset, stats)
    if not isinstance(stats.labels, Targets):
        return [_initial_score(loss, dataset, stats)]
    starts = []
    for target, (part, labels) in enumerate(zip(parts, stats.labels.columns, strict=True)):
        rows = MappedDataset(dataset, partial(one_target, target))
        try:
            starts.append(_initial_score(part, rows, replace(stats, labels=labels)))
        except InputError as error:
            raise InputError(f"Target {target}: {error}") from None
    return starts


def _initial_score(loss: Loss, dataset: Dataset, stats: DatasetStats) -> float:
    if isinstance(loss, LogisticLoss):
        weights = list(stats.labels.as_classes().by_label.values())
        if not all(weights):
            return CERTAIN if weights[1] else -CERTAIN
        if stats.has_offsets:
            return log_odds_beside_offsets(dataset, [0.0, 1.0], [1.0, 1.0], weights)
        return loss.initial_scores(weights)[0]
    if not isinstance(loss, RegressionLoss):  # A ranker and any other loss in Python start from 0.
        return 0.0
    if loss.has_closed_form:
        return _mean_score(loss, dataset, stats)
    if loss.has_link:
        return _minimise(loss, dataset, _mean_score(loss, dataset, stats))
    # The median is the safer guess, since an outlier can put the mean where the loss is linear.
    return _minimise(loss, dataset, *_residual_quantiles([0.5], dataset, stats))


def _mean_score(loss: RegressionLoss, dataset: Dataset, stats: DatasetStats) -> float:
    """Return the score that, added to the offsets, predicts the labels' mean."""
    observed, expected = stats.labels.weighted_sum, stats.labels.weight
    if stats.has_offsets:
        observed, expected = weighted_sums(dataset, partial(_mean_terms, loss))
    if max(abs(observed), expected) >= _LARGEST_SUM or not expected:
        raise InputError(
            "The labels' sum overflows. Scale down the label, weight or offset column."
        )
    if not loss.has_link:
        return float(observed / expected)
    if not observed:
        raise InputError(f"lossType='{loss.name}' needs a label above 0, but all are 0.")
    return log_of_fraction(observed / expected)


def _residual_quantiles(levels: list[float], dataset: Dataset, stats: DatasetStats) -> list[float]:
    def sketch_of(outputs: np.ndarray, ranges: np.ndarray) -> Sketch:
        residuals = _Residuals(stats.labels.weight, outputs, ranges)
        return dataset.aggregate(residuals) or Sketch.empty(0)

    return find_quantiles(sketch_of, levels).tolist()


def _minimise(loss: RegressionLoss, dataset: Dataset, score: float) -> float:
    """Improve a constant score by Newton steps, each of which takes one pass over the rows."""
    gradient, curvature, total = weighted_sums(dataset, partial(_loss_terms, loss, score))
    for _ in range(_NEWTON_PASSES):
        if not gradient or not 0 < total < _LARGEST_SUM:
            break
        # With less curvature than this, the step would promise to take the loss below 0.
        curvature = max(curvature, gradient * gradient / (2 * total))
        if gradient * gradient / curvature <= _NEWTON_TOLERANCE * total:
            break
        step = float(-gradient / curvature)
        new_gradient, hessian, new_total = weighted_sums(
            dataset, partial(_loss_terms, loss, score + step)
        )
        if new_total >= total:
            curvature *= 4  # The step overshot, so try a quarter of it.
            continue
        # A loss may overstate its hessian, so the gradients' own slope converges faster.
        slope = (new_gradient - gradient) / Fraction(step)
        curvature = slope if slope > 0 else hessian
        score, gradient, total = score + step, new_gradient, new_total
    return score


def log_odds_beside_offsets(
    dataset: Dataset, labels: list[Label], factors: list[float], weights: list[Fraction]
) -> float:
    """Return log(observed odds / expected odds). It is best if offsets are calibrated or equal."""
    negatives, positives = weighted_sums(dataset, partial(_expected_classes, labels, factors))
    if not (negatives and positives):
        return 0.0
    return log_of_fraction(weights[1] / weights[0] * negatives / positives)


def _mean_terms(loss: RegressionLoss, rows: Rows) -> Iterable[np.ndarray]:
    labels, offsets = to_floats(rows.labels), _offsets(rows)
    if isinstance(loss, LogLinkLoss):
        return loss.observed_and_expected(offsets[None], labels, 0)[0]
    return labels - offsets, np.ones(len(labels))


def _loss_terms(loss: RegressionLoss, score: float, rows: Rows) -> Iterable[np.ndarray]:
    return loss.derivatives(score + _offsets(rows)[None], to_floats(rows.labels))


def _expected_classes(labels: list[Label], factors: list[float], rows: Rows) -> list[np.ndarray]:
    by_row = np.take(factors, encode_labels(rows.labels, labels).astype(np.intp))
    return [by_row * LogisticLoss().predictions(sign * _offsets(rows)[None]) for sign in (-1, 1)]


def _offsets(rows: Rows) -> np.ndarray:
    return np.zeros(rows.row_count) if rows.offsets is None else rows.offsets


def weighted_sums(dataset: Dataset, terms: Callable) -> list[Fraction]:
    """Return the exact weighted sum, over all rows, of each array that `terms(rows)` gives."""
    return dataset.aggregate(_Sums(terms)) or []


@dataclass(frozen=True)
class _Sums:
    terms: Callable

    def summarise(self, rows: Rows) -> list[Fraction]:
        with np.errstate(all="ignore"):
            return [weighted_sum(terms, rows.weights_or_ones).total() for terms in self.terms(rows)]

    def merge(self, first: list[Fraction], second: list[Fraction]) -> list[Fraction]:
        return [one + other for one, other in zip(first, second, strict=True)]


@dataclass(frozen=True)
class _Residuals:
    total_weight: Fraction
    outputs: np.ndarray
    ranges: np.ndarray  # one for each of them

    def summarise(self, rows: Rows) -> Sketch:
        labels, offsets = label_values(rows.labels), _offsets(rows)
        weights = whole_weights(rows.weights_or_ones, self.total_weight)
        parts = ((labels_of(labels, output) - offsets, weights) for output in self.outputs)
        return sketch_within(parts, self.ranges, _CAPACITY)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, _CAPACITY)
