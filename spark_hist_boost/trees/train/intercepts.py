"""The constant that boosting starts from. With offsets or a quantile, it takes further passes."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.quantiles import find_quantiles, sketch_within
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch, merge_sketches
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import LogisticLoss
from spark_hist_boost.losses.elementary import log_of_fraction
from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.fixed_point import whole_weights
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.regression import (
    RobustLoss,
    SquaredLoss,
    TweedieLoss,
    observed_and_expected,
)

_CAPACITY = 1 << 15  # two passes find a quantile among hundreds of millions of values
_LARGEST_SUM = 2**1000


def intercept(loss: Loss, dataset: Dataset, survey: Survey) -> float:
    """The best constant for a built-in regression loss (the median for Huber's), else 0."""
    if isinstance(loss, RobustLoss):
        sketch_of = partial(_residual_sketch, dataset, survey.labels.weight)
        return float(find_quantiles(sketch_of, 1, loss.level)[0])
    if not isinstance(loss, SquaredLoss | TweedieLoss):
        return 0.0
    observed, expected = survey.labels.weighted_sum, survey.labels.weight
    if survey.has_offsets:
        observed, expected = _sums(dataset, partial(_regression_terms, loss))
    if max(abs(observed), expected) >= _LARGEST_SUM or not expected:
        raise InputError(
            "The labels' sum overflows. Scale down the label, weight or offset column."
        )
    if isinstance(loss, SquaredLoss):
        return float(observed / expected)
    if not observed:
        raise InputError(f"lossType='{loss.name}' needs a label above 0, but all are 0.")
    return log_of_fraction(observed / expected)


def log_odds_beside_offsets(
    dataset: Dataset, labels: list[Label], factors: list[float], weights: list[Fraction]
) -> float:
    """The odds observed over those expected: exact if the offsets are calibrated, or all equal."""
    misses, hits = _sums(dataset, partial(_expected_classes, labels, factors))
    return log_of_fraction(weights[1] / weights[0] * misses / hits) if misses and hits else 0.0


def _regression_terms(loss: Loss, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    labels, offsets = to_floats(rows.labels), _offsets(rows)
    if isinstance(loss, TweedieLoss):
        return observed_and_expected(offsets, labels, loss.power)
    return labels - offsets, np.ones(len(labels))


def _expected_classes(labels: list[Label], factors: list[float], rows: Rows) -> list[np.ndarray]:
    own = np.take(factors, encode_labels(rows.labels, labels).astype(np.intp))
    return [own * LogisticLoss().predictions(sign * _offsets(rows)[None]) for sign in (-1, 1)]


def _offsets(rows: Rows) -> np.ndarray:
    return np.zeros(rows.row_count) if rows.offsets is None else rows.offsets


def _sums(dataset: Dataset, terms: Callable) -> list[Fraction]:
    return dataset.aggregate(_Sums(terms)) or []


@dataclass(frozen=True)
class _Sums:
    terms: Callable

    def summarise(self, rows: Rows) -> list[Fraction]:
        with np.errstate(all="ignore"):
            return [weighted_sum(own, rows.weights_or_ones).total() for own in self.terms(rows)]

    def merge(self, first: list[Fraction], second: list[Fraction]) -> list[Fraction]:
        return [one + other for one, other in zip(first, second, strict=True)]


def _residual_sketch(
    dataset: Dataset, weight: Fraction, _groups: np.ndarray, ranges: np.ndarray
) -> Sketch:
    return dataset.aggregate(_Residuals(weight, ranges)) or Sketch.empty(0)


@dataclass(frozen=True)
class _Residuals:
    total_weight: Fraction
    ranges: np.ndarray

    def summarise(self, rows: Rows) -> Sketch:
        residuals = to_floats(rows.labels) - _offsets(rows)
        part = residuals, whole_weights(rows.weights_or_ones, self.total_weight)
        return sketch_within([part], self.ranges, _CAPACITY)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, _CAPACITY)
