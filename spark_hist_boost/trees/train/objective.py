"""What is to be predicted: the loss, and the scores that boosting starts from.

The constant that boosting starts from. With offsets or a quantile, it takes further passes.

What keeps a Newton step from overshooting under a link, whatever the data's units.

A leaf's step is its gradient over its hessian. Under a link the hessian is about the number of
events that the leaf is expected to have, so a leaf that expects 0.01 and has one would step by 100,
where 4.6 is right. Two things prevent that. Steps are bounded, which is enough for the loss to
fall. And where events are rare, hessians are damped: most leaves then have no event or one, and
without damping the trees would chase single rows.

Both depend only on exact sums of the labels and weights, so the trees are the same on any cluster.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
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
from spark_hist_boost.losses.elementary import log_of_fraction
from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.fixed_point import whole_weights
from spark_hist_boost.losses.loss import Function, Loss, PythonLoss
from spark_hist_boost.losses.regression import (
    RobustLoss,
    SquaredLoss,
    TweedieLoss,
    observed_and_expected,
)
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.settings import TreeSettings

_LONGEST_STEP = 5.0
_LONGEST_SHRUNK_STEP = 1.0  # a longer one could land as far beyond the best score as it began
_RARE_CLASS, _RARE_AMOUNT = 0.02, 0.1  # the shares of events below which damping sets in
_MOST_DAMPING = 8.0  # in events
_MANY_EVENTS = 40.0  # a leaf that has or expects this many needs none of it
_MANY_LEAVES = 16  # a tree with fewer has had few chances to fit noise, and needs less
_FALL = 256  # how far below the start a leaf without events would take its mean
_LEAST_DAMPING = 1e-6  # it slows the scores of rows that are already fitted perfectly


def longest_step(settings: TreeSettings) -> float:
    if settings.is_forest:  # whose steps are averaged, and do not add up
        return _LONGEST_STEP
    return min(_LONGEST_STEP, _LONGEST_SHRUNK_STEP / settings.step_size)


@dataclass(frozen=True)
class Observations:
    """`unit` is the hessian that one typical observation gives a leaf that has been fitted.

    Every default that is compared with a hessian counts in it. It is 1 for rows without weights,
    except under a `TweedieLoss`. An *event* is a row of the rarest class, or a label above 0.
    """

    unit: float
    rarity: float = 0.0  # from 0 where events are common, to 1 where they vanish
    events: tuple[float, float] = (1.0, 1.0)  # one's hessian, to a leaf that rises and that falls

    @classmethod
    def of_numbers(cls, loss: Loss, labels: LabelMean) -> "Observations":
        amounts = labels.typical_amount
        if not (isinstance(loss, TweedieLoss) and amounts.count):
            return cls(labels.typical_weight.to_the(1))
        unit = labels.typical_amount_weight.to_the(1) * amounts.to_the(2 - loss.power)
        rate = float(labels.amount_weight / labels.weight)
        # The lower a Tweedie mean, the more an event weighs, and the more it costs to miss one.
        fallen = unit * GeometricMean.of(np.array([rate / _FALL])).to_the(1 - loss.power)
        return cls(unit, max(1 - rate / _RARE_AMOUNT, 0.0), (unit, fallen))

    @classmethod
    def of_classes(
        cls, labels: ClassWeights, factors: dict[Label, float], rows: int
    ) -> "Observations":
        """`factors` are the classes' own weights."""
        weights, shares, counts = [], [], []
        for label, factor in factors.items():
            if factor and (total := labels.by_label.get(label)):
                typical = labels.typical_weights.get(label, GeometricMean())
                weights.append(typical.to_the(1) * factor)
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
        """The least L2 penalty of leaves with these sums, in trees of so many leaves."""
        if not self.rarity:
            return _LEAST_DAMPING * self.unit
        event = np.where(gradient > 0, self.events[1], self.events[0])
        size = np.minimum(leaves / _MANY_LEAVES, 1.0)
        doubt = 1 - (hessian + abs(gradient)) / event / _MANY_EVENTS
        strength = _MOST_DAMPING * self.rarity * doubt * size * size
        return np.maximum(_LEAST_DAMPING * self.unit, strength * event)


_CAPACITY = 1 << 15  # two passes find a quantile among hundreds of millions of values
_LARGEST_SUM = 2**1000


def intercept(loss: Loss, dataset: Dataset, stats: DatasetStats) -> float:
    """The best constant for a built-in regression loss (the median for Huber's), else 0."""
    if isinstance(loss, RobustLoss):
        sketch_of = partial(_residual_sketch, dataset, stats.labels.weight)
        return float(find_quantiles(sketch_of, 1, loss.level)[0])
    if not isinstance(loss, SquaredLoss | TweedieLoss):
        return 0.0
    observed, expected = stats.labels.weighted_sum, stats.labels.weight
    if stats.has_offsets:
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


@dataclass(frozen=True)
class Objective:
    loss: Loss
    initial_scores: list[float]  # with a prior, 0: each row starts from its own scores
    total_weight: Fraction
    observations: Observations
    prior: Ensemble | None = None
    labels: list[Label] | None = None  # the classes that have outputs, in order
    class_weights: Sequence[float] = ()  # of those; empty where all are 1

    @classmethod
    def of_numbers(
        cls, loss: Loss, dataset: Dataset, stats: DatasetStats, prior: Ensemble | None = None
    ) -> "Objective":
        """May read `dataset` again, as may `of_classes`."""
        start = 0.0 if prior else intercept(loss, dataset, stats)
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
        factors = list(class_weights) or [1.0] * len(labels)
        listed = zip(labels, factors, strict=True)
        weights = [stats.labels.by_label.get(label, 0) * Fraction(own) for label, own in listed]
        outputs = len(prior.initial_scores) if prior else 1 if len(labels) == 2 else len(labels)
        loss = LogisticLoss() if outputs < len(labels) else SoftmaxLoss()
        if prior:
            starts = [0.0] * outputs
        elif stats.has_offsets and len(labels) == 2:
            starts = [log_odds_beside_offsets(dataset, labels, factors, weights)]
        else:
            starts = loss.initial_scores(weights)
        observations = Observations.of_classes(
            stats.labels, dict(zip(labels, factors, strict=True)), stats.rows
        )
        total = sum(weights, Fraction())
        return cls(loss, starts, total, observations, prior, labels, class_weights)

    def by_function(self, function: Function) -> "Objective":
        return replace(self, loss=PythonLoss(function, self.loss))

    def coder(self) -> RowCoder:
        prior = Predictor.of(self.prior).scores if self.prior else None
        return RowCoder(self.labels, len(self.initial_scores), prior)
