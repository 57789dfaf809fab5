"""The objective of a fit: its loss, its initial scores, and the damping of its Newton steps.

The initial score is the best constant. It usually follows from the dataset stats. Offsets, a
quantile, or a loss with no closed form take further passes over the rows.

A leaf's step is its gradient over its hessian. Under a link the hessian is about the number of
events that the leaf is expected to have, so a leaf that expects 0.01 and has one would step by 100,
where 4.6 is right. Two things prevent that. Steps are bounded, which is enough for the loss to
fall. And where events are rare, the L2 penalty is raised (*damping*): most leaves then have no
event or one, and the trees would otherwise chase single rows.

All of this depends only on exact sums, so the trees are the same on any cluster.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from spark_hist_boost.data.blocks import RowCoder
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.labels import (
    ClassWeights,
    GeometricMean,
    Label,
    LabelMean,
    encode_labels,
)
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch, find_quantiles, merge_sketches, sketch_within
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.elementary import log_of, log_of_fraction
from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.fixed_point import whole_weights
from spark_hist_boost.losses.loss import Derivatives, Function, Loss, PythonLoss
from spark_hist_boost.losses.regression import LogLinkLoss, RegressionLoss, RobustLoss
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.settings import TreeSettings

_LONGEST_STEP = 5.0
_LONGEST_SHRUNK_STEP = 1.0  # a longer one could land as far beyond the best score as it began
_RARE_CLASS, _RARE_AMOUNT = 0.02, 0.1  # the shares of events below which damping sets in
_MOST_DAMPING = 8.0  # in events
_MANY_EVENTS = 40.0  # a leaf that has or expects this many needs no damping
_MANY_LEAVES = 16  # a tree with fewer has had few chances to fit noise, and needs less
_FALL = 256  # how far below the start a leaf without events would take its mean
_LEAST_DAMPING = 1e-6  # slows the scores of rows that are already fitted perfectly

_CAPACITY = 1 << 15  # two passes find a quantile among hundreds of millions of values
_LARGEST_SUM = 2**1000
_NEWTON_PASSES = 20  # at most; the first trees make up for a start that is still a little off
_NEWTON_TOLERANCE = Fraction(1, 10**12)  # as a share of the loss that a step must promise to save


@dataclass(frozen=True)
class Objective:
    """The loss that a fit minimises, and the scores that it starts from."""

    loss: Loss
    initial_scores: list[float]  # 0 with a prior, since each row then starts from the prior's
    total_weight: Fraction
    observations: "Observations"
    prior: Ensemble | None = None  # the model that a warm start continues
    labels: list[Label] | None = None  # the classes that have outputs, in order
    class_weights: Sequence[float] = ()  # one for each of `labels`; empty where all are 1

    @classmethod
    def of_numbers(
        cls, loss: Loss, dataset: Dataset, stats: DatasetStats, prior: Ensemble | None = None
    ) -> "Objective":
        """Return the objective of a regressor or a ranker. This may read `dataset` again."""
        start = 0.0 if prior else _initial_score(loss, dataset, stats)
        observations = Observations.of_numbers(loss, stats.labels)
        return cls(loss, [start], stats.labels.weight, observations, prior)

    @classmethod
    def of_classes(
        cls,
        labels: list[Label],
        class_weights: Sequence[float],
        dataset: Dataset,
        stats: DatasetStats,
        prior: Ensemble | None = None,
    ) -> "Objective":
        """Return the objective of a classifier. This may read `dataset` again."""
        factors = list(class_weights) or [1.0] * len(labels)
        by_label = dict(zip(labels, factors, strict=True))
        weights = [stats.labels.by_label.get(key, 0) * Fraction(by_label[key]) for key in labels]
        outputs = 1 if len(labels) == 2 else len(labels)
        if prior:
            outputs = len(prior.initial_scores)
        loss = LogisticLoss() if outputs < len(labels) else SoftmaxLoss()
        if prior:
            starts = [0.0] * outputs
        elif stats.has_offsets and len(labels) == 2:
            starts = [_log_odds_beside_offsets(dataset, labels, factors, weights)]
        else:
            starts = loss.initial_scores(weights)
        observations = Observations.of_classes(stats.labels, by_label, stats.rows)
        total = sum(weights, Fraction())
        return cls(loss, starts, total, observations, prior, labels, class_weights)

    def by_function(self, function: Function) -> "Objective":
        """Return the same objective, with a user's function for its gradients and hessians."""
        return replace(self, loss=PythonLoss(function, self.loss))

    def derivatives_at_start(self, rows: Rows) -> Derivatives:
        """Return those of some training rows before any tree, with only the classes' weights."""
        scores = np.repeat(np.array(self.initial_scores)[:, None], rows.row_count, axis=1)
        if not rows.row_count:
            return Derivatives.like(scores)
        _, by_row = next(self.coder.parts(rows))
        if len(by_row["starts"]):
            scores += by_row["starts"].T
        derivatives = self.loss.derivatives(scores, by_row["labels"])
        for values in derivatives if len(self.class_weights) else ():
            values *= np.take(self.class_weights, by_row["labels"].astype(np.intp))
        return derivatives

    @cached_property
    def coder(self) -> RowCoder:
        """What turns labels, offsets and the prior model into each row's arrays."""
        prior = Predictor.of(self.prior).scores if self.prior else None
        return RowCoder(self.labels, len(self.initial_scores), prior)


@dataclass(frozen=True)
class Observations:
    """The size of a typical hessian, and how rare events are.

    `unit` is the hessian that one typical row gives a leaf that has been fitted. Every default that
    is compared with a hessian is a multiple of it. For rows without weights it is 1, except under a
    log link. An *event* is a row of the rarest class, or a label above 0.
    """

    unit: float
    rarity: float = 0.0  # from 0 where events are common, to 1 where they vanish
    events: tuple[float, float] = (1.0, 1.0)  # an event's hessian in a rising and a falling leaf

    @classmethod
    def of_numbers(cls, loss: Loss, labels: LabelMean) -> "Observations":
        if not (isinstance(loss, LogLinkLoss) and labels.typical_positive.count):
            return cls(labels.typical_weight.value)
        hessian = loss.fitted_hessian(labels.typical_positive.mean_log)
        unit = labels.typical_positive_weight.value * hessian
        rate = float(labels.positive_weight / labels.weight)
        # The lower a Tweedie mean, the more an event weighs, and the more it costs to miss one.
        low_score = log_of(np.array([[rate / _FALL]]))
        falling = unit * float(loss.observed_and_expected(low_score, np.ones(1), 0)[0, 0, 0])
        return cls(unit, max(1 - rate / _RARE_AMOUNT, 0.0), (unit, falling))

    @classmethod
    def of_classes(
        cls, labels: ClassWeights, factors: dict[Label, float], rows: int
    ) -> "Observations":
        """Measure the classes, where `factors` are the class weights."""
        weights, shares, counts = [], [], []
        for label, factor in factors.items():
            if factor and (total := labels.by_label.get(label)):
                typical = labels.typical_weights.get(label, GeometricMean())
                weights.append(typical.value * factor)
                shares.append(total * Fraction(factor))
                counts.append(typical.count or int(total))
        # The lightest class decides: the others' rows may each stand for many that were left out.
        unit = event = min(weights)
        rate = float(min(shares) / sum(shares))
        # Weights that balance two classes leave the rare one's rows as few as they were.
        if len(counts) == 2 and min(counts) / rows < rate:
            event, rate = weights[counts.index(min(counts))], min(counts) / rows
        return cls(unit, max(1 - rate / _RARE_CLASS, 0.0), (event, event))

    @property
    def most_damping(self) -> float:
        """The least L2 penalty while splits are searched."""
        return float(self.damping(0.0, 0.0, _MANY_LEAVES))

    def damping(self, gradient: Any, hessian: Any, leaves: Any) -> Any:
        """Return the least L2 penalty for nodes with these sums, in trees of so many leaves."""
        if not self.rarity:
            return _LEAST_DAMPING * self.unit
        event = np.where(gradient > 0, self.events[1], self.events[0])
        size = np.minimum(leaves / _MANY_LEAVES, 1.0)
        doubt = 1 - (hessian + abs(gradient)) / event / _MANY_EVENTS
        strength = _MOST_DAMPING * self.rarity * doubt * size * size
        return np.maximum(_LEAST_DAMPING * self.unit, strength * event)


def longest_step(settings: TreeSettings) -> float:
    """Return the default bound on a leaf's step under a link, before shrinkage."""
    if settings.is_forest:  # A forest's steps are averaged, so they do not add up.
        return _LONGEST_STEP
    return min(_LONGEST_STEP, _LONGEST_SHRUNK_STEP / settings.step_size)


def _initial_score(loss: Loss, dataset: Dataset, stats: DatasetStats) -> float:
    """Return the best constant score (the median for Huber's loss). Other tasks start from 0."""
    if not isinstance(loss, RegressionLoss):
        return 0.0
    if isinstance(loss, RobustLoss):
        return _residual_quantile(loss.level, dataset, stats)
    if loss.has_closed_form:
        return _mean_score(loss, dataset, stats)
    if loss.has_link:
        return _minimise(loss, dataset, _mean_score(loss, dataset, stats))
    # The median is the safer guess, since an outlier can put the mean where the loss is linear.
    return _minimise(loss, dataset, _residual_quantile(0.5, dataset, stats))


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


def _residual_quantile(level: float, dataset: Dataset, stats: DatasetStats) -> float:
    def sketch_of(_groups: np.ndarray, ranges: np.ndarray) -> Sketch:
        return dataset.aggregate(_Residuals(stats.labels.weight, ranges)) or Sketch.empty(0)

    return float(find_quantiles(sketch_of, 1, level)[0])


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


def _log_odds_beside_offsets(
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
    ranges: np.ndarray

    def summarise(self, rows: Rows) -> Sketch:
        residuals = to_floats(rows.labels) - _offsets(rows)
        part = residuals, whole_weights(rows.weights_or_ones, self.total_weight)
        return sketch_within([part], self.ranges, _CAPACITY)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, _CAPACITY)
