"""Log loss, for two classes and for more."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from spark_hist_boost.compiled import kernel
from spark_hist_boost.losses.elementary import exp, exp_of, log, log_of_fraction
from spark_hist_boost.losses.loss import Derivatives, Loss

CERTAIN = 1000.0  # a margin whose rival has probability exactly 0


@dataclass(frozen=True)
class LogisticLoss(Loss):
    """Two classes, labelled 0 and 1. The one output is the log-odds."""

    name = "logloss"

    def initial_scores(self, class_weights: Sequence[Fraction]) -> list[float]:
        return [log_of_fraction(class_weights[1] / class_weights[0])]

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        out = Derivatives.like(scores)
        _logistic(scores[0], labels, out.gradients[0], out.hessians[0], out.losses)
        return out

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return 1.0 / (1.0 + exp_of(-scores[0]))


@dataclass(frozen=True)
class SoftmaxLoss(Loss):
    """Classes labelled from 0, with one output for each."""

    name = "logloss"

    def initial_scores(self, class_weights: Sequence[Fraction]) -> list[float]:
        if len(class_weights) == 1:
            return [CERTAIN]
        total = sum(class_weights)
        return [log_of_fraction(weight / total) for weight in class_weights]

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        gradients, log_totals = softmax(scores)
        classes = len(scores)
        # Friedman's factor, as in LightGBM: the outputs have one degree of freedom too many.
        hessians = gradients * (1.0 - gradients) * (classes / max(classes - 1, 1))
        labelled = (labels.astype(np.intp), np.arange(len(labels)))
        gradients[labelled] -= 1.0
        return Derivatives(gradients, hessians, log_totals - scores[labelled])

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores)[0].T


def softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's probabilities (outputs, rows), and the log of its sum of exponentials."""
    probabilities, log_totals = np.empty(scores.shape), np.zeros(scores.shape[1])
    _softmax(np.ascontiguousarray(scores), scores.max(axis=0), probabilities, log_totals)
    return probabilities, log_totals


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
