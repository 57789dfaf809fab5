"""The objective of a fit: its loss, its initial scores, and the damping of its Newton steps.

A leaf's step is its gradient over its hessian. Under a link the hessian is about the number of
events that the leaf is expected to have, so a leaf that expects 0.01 and has one would step by 100,
where 4.6 is right. Two things prevent that. Steps are bounded, which is enough for the loss to
fall. And where events are rare, the L2 penalty is raised (*damping*): most leaves then have no
event or one, and the trees would otherwise chase single rows.

All of this depends only on exact sums, so the trees are the same on any cluster.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from spark_hist_boost.data.blocks import RowCoder
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import (
    ClassWeights,
    GeometricMean,
    Label,
    LabelMean,
    Targets,
)
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.elementary import log_of
from spark_hist_boost.losses.loss import Derivatives, Function, Loss
from spark_hist_boost.losses.regression import LogLinkLoss
from spark_hist_boost.losses.stacked import PerTarget, Stacked
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.starts import (
    initial_scores,
    log_odds_beside_offsets,
    weighted_sums,
)

_LONGEST_STEP = 5.0
_LONGEST_SHRUNK_STEP = 1.0  # a longer one could land as far beyond the best score as it began
_RARE_CLASS, _RARE_AMOUNT = 0.02, 0.1  # the shares of events below which damping sets in
_MOST_DAMPING = 8.0  # in events
_MANY_EVENTS = 40.0  # a leaf that has or expects this many needs no damping
_MANY_LEAVES = 16  # a tree with fewer has had few chances to fit noise, and needs less
_FALL = 256  # how far below the start a leaf without events would take its mean
_LEAST_DAMPING = 1e-6  # slows the scores of rows that are already fitted perfectly
_LARGEST = Fraction(2**1000)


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
    label_shape: tuple[int, ...] = ()  # (k,) where labels are vectors
    # Several targets share a scale and `observations`. For each, these two powers of two divide its
    # gradients and its hessians, to bring them to about the size of the others'.
    units: Sequence[tuple[float, float]] = ()

    @classmethod
    def of_numbers(
        cls, loss: Loss, dataset: Dataset, stats: DatasetStats, prior: Ensemble | None = None
    ) -> "Objective":
        """Return the objective of labels that are numbers or vectors. This may read `dataset`.

        Vectors need a `PerTarget` loss, or a `PythonLoss` around one.
        """
        standard, labels = loss.rowwise, stats.labels
        outputs = len(standard.parts) if isinstance(standard, Stacked) else 1
        first = standard if isinstance(standard.part(0), LogisticLoss) else loss
        starts = [0.0] * outputs if prior else initial_scores(first, outputs, dataset, stats)
        if not isinstance(labels, Targets):
            return cls(loss, starts, labels.weight, Observations.of_numbers(loss, labels), prior)
        each = [Observations.of_target(first.part(0), one, stats.rows) for one in labels.columns]
        objective = cls(loss, starts, labels.weight, _shared(each), prior, label_shape=(outputs,))
        if isinstance(first.part(0), LogLinkLoss):
            ratios = (one.unit / objective.observations.unit for one in each)
            objective = replace(objective, units=[(_power_of_two(r),) * 2 for r in ratios])
        return objective._sized(dataset) if isinstance(loss, PerTarget) else objective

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
            starts = [log_odds_beside_offsets(dataset, labels, factors, weights)]
        else:
            starts = loss.initial_scores(weights)
        observations = Observations.of_classes(stats.labels, by_label, stats.rows)
        total = sum(weights, Fraction())
        return cls(loss, starts, total, observations, prior, labels, class_weights)

    def by_function(self, function: Function) -> "Objective":
        """Return the same objective, with a user's function for its gradients and hessians."""
        classes = np.arange(float(len(self.labels or ())))
        loss = PythonLoss(function, self.loss).probed(classes, len(self.initial_scores))
        return replace(self, loss=loss)

    def derivatives_at_start(self, rows: Rows) -> Derivatives:
        """Return those of some training rows before any tree, with only the classes' weights."""
        scores, labels = self.at_start(rows)
        if not rows.row_count:
            return Derivatives.like(scores)
        derivatives = self.loss.derivatives(scores, labels)
        for values in derivatives if len(self.class_weights) else ():
            values *= np.take(self.class_weights, labels.astype(np.intp))
        return derivatives

    def digest(self) -> str:
        """Return a hash that is equal for objectives whose `coder` gives the same arrays."""
        prior = [self.prior.initial_scores, self.prior.column("value")] if self.prior else []
        shapes = repr((self.labels, len(self.initial_scores))).encode()
        return hashlib.sha256(b"".join([shapes, *(part.tobytes() for part in prior)])).hexdigest()

    @cached_property
    def coder(self) -> RowCoder:
        """What turns labels, offsets and the prior model into each row's arrays."""
        prior = Predictor.of(self.prior).scores if self.prior else None
        return RowCoder(self.labels, len(self.initial_scores), prior, self.label_shape)

    def at_start(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return some training rows' scores before any tree, and their labels."""
        scores = np.repeat(np.array(self.initial_scores)[:, None], rows.row_count, axis=1)
        by_row = next(self.coder.parts(rows))[1] if rows.row_count else self.coder.empty()
        if len(by_row["starts"]):
            scores += by_row["starts"].T
        return scores, by_row["labels"]

    def _sized(self, dataset: Dataset) -> "Objective":
        """Measure how large each target's loss and gradients are, since their units may differ."""
        assert isinstance(self.loss, PerTarget)
        totals = weighted_sums(dataset, self._sizes)
        means = [float(min(total / self.total_weight, _LARGEST)) for total in totals]
        loss = replace(self.loss, sizes=tuple(means[::2]))
        if loss.has_link or loss.is_robust:
            return replace(self, loss=loss)
        units = [(_power_of_two(mean), 1.0) for mean in means[1::2]]
        return replace(self, loss=loss, units=units)

    def _sizes(self, rows: Rows) -> list[np.ndarray]:
        assert isinstance(self.loss, PerTarget)
        parts = self.loss.by_part(*self.at_start(rows))
        return [values for part in parts for values in (part.losses, abs(part.gradients[0]))]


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

    @classmethod
    def of_target(cls, loss: Loss, labels: LabelMean, rows: int) -> "Observations":
        """Measure one entry of vector labels."""
        if isinstance(loss, LogisticLoss):
            return cls.of_classes(labels.as_classes(), {0.0: 1.0, 1.0: 1.0}, rows)
        return cls.of_numbers(loss, labels)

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


def _shared(targets: list[Observations]) -> Observations:
    """Join several targets' observations. As among classes, the rarest and the lightest decide."""
    rarest, unit = max(targets, key=lambda one: one.rarity), min(one.unit for one in targets)
    rising, falling = (event * unit / rarest.unit for event in rarest.events)
    return Observations(unit, rarest.rarity, (rising, falling))


def _power_of_two(value: float) -> float:
    """Return the greatest power of two that is at most a positive value."""
    return math.ldexp(0.5, math.frexp(value)[1])


def longest_step(settings: TreeSettings) -> float:
    """Return the default bound on a leaf's step under a link, before shrinkage."""
    if settings.is_forest:  # A forest's steps are averaged, so they do not add up.
        return _LONGEST_STEP
    return min(_LONGEST_STEP, _LONGEST_SHRUNK_STEP / settings.step_size)
