"""Losses that depend on one row at a time. Scores are float64 (outputs, rows)."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from spark_hist_boost.compiled import kernel
from spark_hist_boost.losses.elementary import exp, log

CERTAIN = 1000.0  # a margin whose rival has probability exactly 0


class Derivatives(NamedTuple):
    gradients: np.ndarray  # (outputs, rows)
    hessians: np.ndarray  # (outputs, rows)
    losses: np.ndarray  # (rows,), never negative

    @classmethod
    def like(cls, scores: np.ndarray) -> "Derivatives":
        return cls(np.empty(scores.shape), np.empty(scores.shape), np.empty(scores.shape[1]))


class Loss(Protocol):
    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives: ...


@dataclass(frozen=True)
class SquaredLoss:
    """Half the squared error, so that the hessian is 1."""

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        errors = scores - labels
        return Derivatives(errors, np.ones(scores.shape), 0.5 * errors[0] * errors[0])


@dataclass(frozen=True)
class LogisticLoss:
    """Two classes, labelled 0 and 1. The one output is the log-odds."""

    def initial_scores(self, class_weights: Sequence[Fraction]) -> list[float]:
        return [_portable_log(class_weights[1] / class_weights[0])]

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        out = Derivatives.like(scores)
        _logistic(scores[0], labels, out.gradients[0], out.hessians[0], out.losses)
        return out


@dataclass(frozen=True)
class SoftmaxLoss:
    """Classes labelled from 0, with one output for each."""

    def initial_scores(self, class_weights: Sequence[Fraction]) -> list[float]:
        if len(class_weights) == 1:
            return [CERTAIN]
        total = sum(class_weights)
        return [_portable_log(weight / total) for weight in class_weights]

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        gradients, log_totals = softmax(scores)
        classes = len(scores)
        # Friedman's factor, as in LightGBM: the outputs have one degree of freedom too many.
        hessians = gradients * (1.0 - gradients) * (classes / max(classes - 1, 1))
        labelled = (labels.astype(np.intp), np.arange(len(labels)))
        gradients[labelled] -= 1.0
        return Derivatives(gradients, hessians, log_totals - scores[labelled])


def softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's probabilities (outputs, rows), and the log of its sum of exponentials."""
    probabilities, log_totals = np.empty(scores.shape), np.zeros(scores.shape[1])
    _softmax(np.ascontiguousarray(scores), scores.max(axis=0), probabilities, log_totals)
    return probabilities, log_totals


def _portable_log(value: Fraction) -> float:
    """Decimal arithmetic gives the same digits on every machine; `math.log` does not."""
    context = Context(prec=40)
    return float(context.ln(context.divide(Decimal(value.numerator), Decimal(value.denominator))))


@kernel
def _logistic(
    scores: np.ndarray,
    labels: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    losses: np.ndarray,
) -> None:
    # Three short loops, whose iterations the CPU can overlap; one long one takes twice the time.
    for i in range(len(labels)):
        hessians[i] = exp(-abs(scores[i]))
    for i in range(len(labels)):
        losses[i] = log(1.0 + hessians[i])
    for i in range(len(labels)):
        sign = 1.0 - 2.0 * labels[i]
        against = sign * scores[i]  # the log-odds of the wrong class
        small_odds = hessians[i]
        likelier = 1.0 / (1.0 + small_odds)
        rarer = small_odds * likelier
        gradients[i] = sign * (likelier if against > 0.0 else rarer)
        hessians[i] = likelier * rarer
        losses[i] += against if against > 0.0 else 0.0


@kernel
def _softmax(
    scores: np.ndarray, peaks: np.ndarray, probabilities: np.ndarray, totals: np.ndarray
) -> None:
    for output in range(scores.shape[0]):
        for i in range(len(peaks)):
            probabilities[output, i] = exp(scores[output, i] - peaks[i])
            totals[i] += probabilities[output, i]
    for output in range(scores.shape[0]):
        for i in range(len(peaks)):
            probabilities[output, i] /= totals[i]
    for i in range(len(peaks)):
        totals[i] = peaks[i] + log(totals[i])
