"""How much better than the constant a model is, and how sure that is.

Each metric is written as a weighted mean of `Terms`: one for the model and one for the constant in
each row, or in each query. Both are measured on the same rows, so a gain's interval comes from the
spread of their differences, by the delta method. AUC and concordance count pairs of rows. There a
row's term is its share of pairs in the right order, and for AUC the interval is then DeLong's.

Rows that are close in time share their luck, such as the weather. For rows of another period than
training's, the spread is therefore also measured between stretches of time, and the larger counts.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from spark_hist_boost.cli.report.baseline import loss_of
from spark_hist_boost.cli.report.sample import Groups, Outputs, Sample, Task, outputs_of_one
from spark_hist_boost.losses.metrics import (
    CLASS_METRICS,
    MeanMetric,
    loss_metric,
    ndcg_metric,
    ndcg_positions,
)
from spark_hist_boost.losses.regression import QuantileLoss

RISK = 0.05  # An interval misses the truth this often.
_FEWEST_UNITS, _FEWEST_EVENTS = 20, 5  # With fewer, no interval can be trusted.
_STRETCHES, _FEWEST_STRETCHES = 20, 5
_MOST_PAIRS = 20_000_000
_ROUNDING = 1e-6  # A model without trees differs from the constant by less than this share.


class Estimate(NamedTuple):
    """A value with its interval, whose ends are NaN if there are too few rows for one."""

    value: float
    low: float
    high: float

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


@dataclass(frozen=True)
class Terms:
    """A metric of the model and of the constant, row by row or query by query."""

    model: np.ndarray
    constant: np.ndarray
    weights: np.ndarray
    is_loss: bool  # If so, less is better, and a gain is a share of the constant's loss.
    power: float = 1.0  # The metric is the terms' mean to this power.
    rows_per_pair: int = 1  # It is 2 where a term is shared between the two rows of a pair.
    events: float = math.inf  # the rows with an event, or outside the commonest class

    def values(self, groups: Groups | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the metric of the model and of the constant in each group, or in all rows."""
        groups = (
            Groups(np.zeros(len(self.weights), int), self.weights) if groups is None else groups
        )
        return groups.means(self.model) ** self.power, groups.means(self.constant) ** self.power

    def gain(self, times: np.ndarray | None = None, known: tuple | None = None) -> Estimate:
        """Return the gain over the constant. `times` are given for rows of another period.

        `known` has the metric of the model and of the constant in all rows, where these terms are
        of a sample. The interval then has the sample's width, and so errs on the safe side.
        """
        model, constant = (float(values[0]) ** (1 / self.power) for values in self.values())
        ours, theirs = map(np.float64, known or (model**self.power, constant**self.power))
        ours = theirs if math.isclose(ours, theirs, rel_tol=_ROUNDING) else ours
        if not self.is_loss:
            margin = self._margin(self.model - model - self.constant + constant, times)
            return Estimate(*(ours - theirs + margin * np.array([0, -1, 1])))
        # The logarithm of a ratio is closer to normal than the ratio, which cannot be negative.
        deviations = (self.model / model if model else 1) - self.constant / np.float64(constant)
        margin = self.power * self._margin(deviations, times)
        return Estimate(*(1 - ours / theirs * np.exp(margin * np.array([0, 1, -1]))))

    def _margin(self, deviations: np.ndarray, times: np.ndarray | None) -> float:
        if len(deviations) < _FEWEST_UNITS or self.events < _FEWEST_EVENTS:
            return math.nan
        influences = self.rows_per_pair * deviations * self.weights / self.weights.sum()
        margin = _margin_of_sum(influences)
        if (stretches := stretches_of(times)) is not None:
            margin = max(margin, _margin_of_sum(stretches.sums(influences)))
        return margin


def terms_of(task: Task, metric: str, rows: Sample, constant: Outputs) -> Terms | None:
    """Return the terms of a metric, unless it is no mean or these rows do not define it."""
    if task.has_several:
        return None
    if metric in ("auc", "concordance"):
        count_pairs = _ranked_pairs if metric == "auc" else _concordant_pairs
        (ours, weights), (theirs, _) = (
            count_pairs(task, rows, x) for x in (rows.outputs, constant)
        )
        terms = Terms(ours, theirs, weights, is_loss=False, rows_per_pair=2)
    elif metric in ("accuracy", "coverage"):
        ours, theirs = (_hits(metric, rows.labels, x) for x in (rows.outputs, constant))
        terms = Terms(ours, theirs, rows.weights, is_loss=False)
    elif metric == "quantile" and task.levels:
        ours, theirs = (
            pinball(task.levels, rows, x).mean(axis=1) for x in (rows.outputs, constant)
        )
        terms = Terms(ours, theirs, rows.weights, is_loss=True)
    elif mean := _mean_metric(task, metric):
        read = "probability" if mean.reads == "probabilities" else "prediction"
        ours, weights = mean.terms(rows.outputs[read], rows.truth)
        theirs, _ = mean.terms(constant[read], rows.truth)
        power = 0.5 if mean.finish is math.sqrt else 1.0
        terms = Terms(ours, theirs, weights, not mean.larger_is_better, power)
    else:
        return None
    return replace(terms, events=_count_events(task, rows)) if terms.weights.sum() > 0 else None


def terms_by_label(task: Task, metric: str, rows: Sample, constant: Outputs) -> list[Terms | None]:
    """Return the terms of each of several labels."""
    return [
        terms_of(task.of_one, metric, rows.of_one(index), outputs_of_one(constant, index))
        for index in range(len(task.names))
    ]


def pooled(parts: list[Terms]) -> Terms:
    """Return the losses of several labels as one. Each counts as a share of the constant's."""
    scales = [np.average(part.constant, weights=part.weights) or math.inf for part in parts]
    pairs = list(zip(parts, scales, strict=True))
    model = np.mean([part.model / scale for part, scale in pairs], axis=0)
    constant = np.mean([part.constant / scale for part, scale in pairs], axis=0)
    return replace(parts[0], model=model, constant=constant)


def pinball(levels: list[float], rows: Sample, outputs: Outputs) -> np.ndarray:
    """Return the loss (rows, levels) of each quantile."""
    pairs = zip(levels, outputs["quantiles"].T, strict=True)
    losses = (QuantileLoss(level).derivatives(x[None], rows.labels).losses for level, x in pairs)
    return np.column_stack(list(losses))


def share_of(hits: np.ndarray, weights: np.ndarray, times: np.ndarray | None = None) -> Estimate:
    """Return the share of the rows that are `hits`, with an interval like that of a gain."""
    terms = Terms(hits.astype(float), np.zeros(len(hits)), weights, is_loss=False)
    share, low, high = terms.gain(times)
    # Where all rows agree they show no spread, yet up to three in as many again may differ.
    least = -math.log(RISK) / len(hits)
    ends = np.minimum(low, share - least), np.maximum(high, share + least)
    return Estimate(share, *np.clip(ends, 0, 1))


def stretches_of(times: np.ndarray | None) -> Groups | None:
    """Divide rows into stretches of time that count as independent, if there are enough."""
    if times is None:
        return None
    stretches = Groups.by_size(times, np.ones(len(times)), _STRETCHES)
    return stretches if len(stretches) >= _FEWEST_STRETCHES else None


def critical_value(tail: float, freedom: float | np.ndarray) -> np.ndarray:
    """Return the value that Student's t exceeds with this probability, by Wallace's formula."""
    normal = -NormalDist().inv_cdf(tail) * (8 * freedom + 3) / (8 * freedom + 1)
    return np.sqrt(freedom * np.expm1(normal**2 / freedom))


def _margin_of_sum(influences: np.ndarray) -> float:
    """Return half the width of the interval for a sum of independent terms, whose mean is 0."""
    count, scale = len(influences), np.abs(influences).max()
    if not scale:
        return 0.0
    squares = np.square(influences / scale)
    # Where a few terms make most of the variance, it is itself uncertain (Satterthwaite).
    freedom = np.fmin(2 * squares.sum() ** 2 / (count * squares.var()), count - 1)
    error = scale * np.sqrt(squares.sum() * count / (count - 1))
    return float(critical_value(RISK / 2, freedom) * error)


def _mean_metric(task: Task, metric: str) -> MeanMetric | None:
    if ndcg_positions(metric):
        return ndcg_metric(metric)
    if metric == "logloss" and isinstance(found := CLASS_METRICS[metric], MeanMetric):
        return found
    found = loss_metric(loss_of(task, metric))
    return found if found.name == metric else None


def _count_events(task: Task, rows: Sample) -> float:
    if task.kind == "classes":
        return len(rows) - np.unique(rows.labels, return_counts=True)[1].max()
    return math.inf if rows.events is None else rows.events.sum()


def _hits(metric: str, labels: np.ndarray, outputs: Outputs) -> np.ndarray:
    if metric == "accuracy":
        return (outputs["prediction"] == labels).astype(float)
    low, high = outputs["interval"].T
    return ((low <= labels) & (labels <= high)).astype(float)


def _ranked_pairs(_: Task, rows: Sample, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of the other class that each row is rightly ranked against, and weights."""
    is_positive = rows.labels == 1
    scores = Groups(np.unique(outputs["probability"][:, 1], return_inverse=True)[1], rows.weights)
    positives, negatives = scores.sums(is_positive), scores.sums(~is_positive)
    lower_negatives = (negatives.cumsum() - negatives / 2) / negatives.sum()  # A tie counts half.
    higher_positives = 1 - (positives.cumsum() - positives / 2) / positives.sum()
    shares = np.where(is_positive, lower_negatives[scores.codes], higher_positives[scores.codes])
    return shares, rows.weights * np.where(is_positive, negatives.sum(), positives.sum())


def _concordant_pairs(task: Task, rows: Sample, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's share of comparable pairs that are in the right order, and their weight.

    Each row meets those after it, around a circle. Their order is random, so a large sample needs
    only the nearer ones.
    """
    assert rows.events is not None
    count, events = len(rows), rows.events.astype(bool)
    lifetimes = outputs["prediction"] * (-1 if task.is_hazard else 1)
    # At equal times, an event comes before the end of an observation.
    ends = 2 * np.unique(rows.labels, return_inverse=True)[1] + ~events
    own = ends, events, lifetimes, rows.weights
    circle = [np.tile(values, 2) for values in own]
    right, pairs = np.zeros((2, 2 * count))
    for step in range(1, min(count // 2, _MOST_PAIRS // count) + 1):
        others = slice(step, step + count)
        their_ends, their_events, their_lifetimes, their_weights = (x[others] for x in circle)
        is_first = ends < their_ends
        is_comparable = np.where(is_first, events, their_events & (ends != their_ends))
        # The rows that face each other across the circle meet twice.
        weights = is_comparable * rows.weights * their_weights / (2 if 2 * step == count else 1)
        in_order = np.where(
            lifetimes == their_lifetimes, 0.5, (lifetimes < their_lifetimes) == is_first
        )
        for total, added in (right, weights * in_order), (pairs, weights):
            total[:count] += added
            total[others] += added
    right, pairs = (total[:count] + total[count:] for total in (right, pairs))
    return np.where(pairs > 0, right / pairs, 0.5), pairs
