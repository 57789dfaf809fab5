"""The objectives of survival: what their losses must know of the rows before the first tree.

Cox's loss needs the distinct event times. The log-normal loss needs its scale, which starts as the
constant model's. Training rows are fitted too well to tell the trees' own scale, so that comes from
held-out rows. It also matters to the trees: the larger it is, the further beyond its time a
censored row pushes the score. So trees and scale are fitted in turn, until the scale settles.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import cast

import numpy as np

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import refuse_labels
from spark_hist_boost.data.rows import Rows, label_values
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import weighted_sum
from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.losses.regression import PoissonLoss
from spark_hist_boost.losses.survival import MOST_EVENT_TIMES, AftLoss, CoxLoss, breslow, fit_errors
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.train.holdout import HeldOut, Holdout
from spark_hist_boost.trees.train.objective import Objective, Observations
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.starts import weighted_sums

# The step size of the held-out fits, and the events wanted. 2,000 give the scale to about 2%.
_ROUGH, _FINE = (0.4, 200), (0.1, 2000)
_MOST_ROUGH_FITS = _MOST_FOLDS = 4
_MOST_FOLD_ROWS = 1_000_000  # The driver gets their scores and labels.
_SETTLED = 0.1  # the share by which the scale may differ from the one that its trees had


def aft_objective(
    dataset: Dataset,
    stats: DatasetStats,
    schema: Schema,
    prior: Ensemble | None = None,
    scale: float | None = None,
) -> Objective:
    """Return the objective, with the constant model's scale by default. This takes a few passes."""
    _check_labels(AftLoss, stats, schema)
    times, events = stats.labels.columns
    # A leaf without events would rise for ever, so steps are damped as far as rows are censored.
    unit, censored = times.typical_weight.value, float(1 - events.positive_weight / events.weight)
    event = events.typical_positive_weight.value
    observations = Observations(unit, censored, (event, event))
    objective = Objective(AftLoss(), [0.0], times.weight, observations, prior, label_shape=(2,))

    def sums(terms: Callable) -> list[Fraction]:
        return weighted_sums(dataset, partial(_terms_at_start, objective, terms))

    guess = 0.0 if prior else times.typical_positive.mean_log
    start, likeliest = fit_errors(sums, guess, 1.0, shifting=not prior)
    loss = AftLoss(scale or likeliest, least_hessian=censored * (1 - censored))
    return replace(objective, loss=loss, initial_scores=[start])


def cox_objective(
    dataset: Dataset, stats: DatasetStats, schema: Schema, prior: Ensemble | None = None
) -> Objective:
    """Return the objective. One pass finds the event times, and two the first baseline."""
    _check_labels(CoxLoss, stats, schema)
    times = dataset.aggregate(_EventTimes())
    if times is None or len(times) > MOST_EVENT_TIMES:
        raise InputError(
            f"Label column '{schema.label_column}' has over {MOST_EVENT_TIMES:,} distinct times of "
            "events, which lossType='cox' does not allow. Round the times, or use 'aft'."
        )
    events = stats.labels.columns[1]
    observations = Observations.of_numbers(PoissonLoss(), events)
    objective = Objective(
        PoissonLoss(), [0.0], events.weight, observations, prior, label_shape=(2,)
    )
    loss = breslow(times, lambda *asked: np.asarray(dataset.aggregate(_Pooled(objective, *asked))))
    return replace(objective, loss=loss)


def with_held_out_scale(
    holdout: Holdout, settings: TreeSettings, objective: Objective, metrics: Sequence[Metric]
) -> Objective:
    """Return a log-normal objective with the scale of its trees' errors on held-out rows."""
    loss = cast(AftLoss, objective.loss)
    scale, stats = loss.scale, holdout.data.stats
    # Where events are rare, one large fold saves the fits of many small ones.
    rows = min(
        _FINE[1] * stats.rows // stats.labels.columns[1].typical_positive.count, _MOST_FOLD_ROWS
    )

    def scaled(scale: float) -> Objective:
        return replace(objective, loss=replace(loss, scale=scale))

    def improved(longest_step: float, wanted: int, *, shifting: bool) -> float:
        fits = _shortened(settings, longest_step), scaled(scale), metrics
        folds, events = [], 0
        for fold in islice(holdout.calibrations(*fits, rows), _MOST_FOLDS):
            folds.append(fold)
            if (events := events + int(fold.truth.labels[:, 1].sum())) >= wanted:
                break
        sums = partial(_held_out_sums, folds)
        return fit_errors(sums, 0.0, scale, shifting=shifting)[1] if events else scale

    # Too large a scale makes the scores too high. Fitting a shift as well keeps that bias out of
    # the next scale. The last one is for the scores as they are.
    for _ in range(_MOST_ROUGH_FITS):
        before, scale = scale, improved(*_ROUGH, shifting=True)
        if abs(scale - before) <= _SETTLED * before:
            break
    return scaled(improved(*_FINE, shifting=False))


def _shortened(settings: TreeSettings, longest_step: float) -> TreeSettings:
    """Return settings whose steps add up to the same, but are fewer and longer."""
    iterations = math.ceil(settings.max_iter * settings.step_size / longest_step)
    if settings.boosting_type in ("rf", "dart") or not 0 < iterations < settings.max_iter:
        return settings
    step = settings.step_size * settings.max_iter / iterations
    return replace(settings, max_iter=iterations, step_size=step)


def _check_labels(loss: type[AftLoss | CoxLoss], stats: DatasetStats, schema: Schema) -> None:
    user = f"lossType='{loss.name}'"
    for rows, labels in ("training", stats.labels), ("validation", stats.validation_labels):
        if labels is None:
            continue
        times, events = labels.columns
        refuse_labels(times.unusual, loss.refused_labels, schema.label_column, user)
        if not events.positive_weight:
            raise InputError(
                f"Censor column '{schema.censor_column}' is 0 in all {rows} rows, so they have no "
                "events. It must be 1 where the event was seen."
            )


def _terms_at_start(objective: Objective, terms: Callable, rows: Rows) -> Iterable[np.ndarray]:
    scores, labels = objective.at_start(rows)
    return terms(scores[0], labels)


def _held_out_sums(folds: list[HeldOut], terms: Callable) -> list[Fraction]:
    by_fold = [
        [weighted_sum(values, truth.weights).total() for values in terms(scores[0], truth.labels)]
        for _, scores, truth in folds
    ]
    return [sum(totals, Fraction()) for totals in zip(*by_fold, strict=True)]


class _EventTimes:
    """The summariser that lists the distinct event times, but only one more than are allowed."""

    def summarise(self, rows: Rows) -> np.ndarray:
        times, events = label_values(rows.labels).T
        return np.unique(times[events == 1] + 0.0)  # Adding 0.0 turns -0.0 into 0.0.

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.union1d(first, second)[: MOST_EVENT_TIMES + 1]


@dataclass(frozen=True)
class _Pooled:
    """The summariser that answers a loss's question for the scores at the start."""

    objective: Objective
    loss: CoxLoss
    question: np.ndarray

    def summarise(self, rows: Rows) -> np.ndarray:
        scores, labels = self.objective.at_start(rows)
        truth = Truth(labels, rows.weights_or_ones, np.empty(0, np.int64))
        return self.loss.pooled_sums(self.question, scores, truth)

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first + second
