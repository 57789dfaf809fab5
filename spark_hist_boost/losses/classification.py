"""The log loss of a classifier: logistic for two classes, and softmax for more."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from spark_hist_boost.compiled import helper, kernel, use_widest_vectors
from spark_hist_boost.losses.elementary import exp, exp_of, log, log_of_fraction
from spark_hist_boost.losses.loss import Derivatives, LinkLoss, Terms

CERTAIN = 1000.0  # a margin whose rival has probability exactly 0


@dataclass(frozen=True)
class LogisticLoss(LinkLoss):
    """The loss for two classes, labelled 0 and 1. Its one output is the log-odds."""

    name = "logloss"

    def initial_scores(self, class_weights: Sequence[Fraction]) -> list[float]:
        return [log_of_fraction(class_weights[1] / class_weights[0])]

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        out = Derivatives.like(scores)
        _logistic(scores[0], labels, out.gradients[0], out.hessians[0], out.losses)
        return out

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        hits, misses = self.predictions(scores), self.predictions(-scores)
        return np.array([(labels, hits), (1.0 - labels, misses)])

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return 1.0 / (1.0 + exp_of(-scores[0]))


@dataclass(frozen=True)
class SoftmaxLoss(LinkLoss):
    """The loss for classes labelled from 0, with one output for each."""

    name = "logloss"

    def initial_scores(self, class_weights: Sequence[Fraction]) -> list[float]:
        if len(class_weights) == 1:
            return [CERTAIN]
        total = sum(class_weights)
        return [log_of_fraction(weight / total) for weight in class_weights]

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        probabilities, log_totals = softmax(scores)
        out = Derivatives(probabilities, np.empty(scores.shape), log_totals)
        _softmax_terms(np.ascontiguousarray(scores), labels, *out)
        return out

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        return np.array([(labels == output, softmax(scores)[0][output])])

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores)[0].T


def softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities (outputs, rows), and each row's log of its sum of exponentials."""
    probabilities, log_totals = np.empty(scores.shape), np.zeros(scores.shape[1])
    _softmax(np.ascontiguousarray(scores), scores.max(axis=0), probabilities, log_totals)
    return probabilities, log_totals


@helper
def class_terms(probability: float, is_labelled: bool, classes: int) -> tuple[float, float]:
    """Return one row's gradient and hessian for one class under the softmax loss."""
    # Friedman's factor, as in LightGBM: the outputs have one degree of freedom too many.
    factor = classes / max(classes - 1, 1)
    return probability - is_labelled, probability * (1.0 - probability) * factor


@helper
def logistic_row(score: float, label: float, _: float) -> Terms:
    """Return one row's gradient, hessian and loss. The GPU runs this function."""
    small_odds = exp(-abs(score))
    return _logistic_terms(score, label, small_odds, log(1.0 + small_odds))


@helper
def _logistic_terms(score: float, label: float, small_odds: float, small_loss: float) -> Terms:
    sign = 1.0 - 2.0 * label
    wrong_margin = sign * score  # the log-odds of the wrong class
    likelier = 1.0 / (1.0 + small_odds)
    rarer = small_odds * likelier
    gradient = sign * (likelier if wrong_margin > 0.0 else rarer)
    return gradient, likelier * rarer, small_loss + (wrong_margin if wrong_margin > 0.0 else 0.0)


@kernel
def _logistic(
    scores: np.ndarray,
    labels: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    losses: np.ndarray,
) -> None:
    """Compute `logistic_row` in short loops, whose steps the CPU overlaps. That halves the time."""
    use_widest_vectors()
    for i in range(len(labels)):
        hessians[i] = exp(-abs(scores[i]))
    for i in range(len(labels)):
        losses[i] = log(1.0 + hessians[i])
    for i in range(len(labels)):
        terms = _logistic_terms(scores[i], labels[i], hessians[i], losses[i])
        gradients[i], hessians[i], losses[i] = terms


@kernel
def _softmax(
    scores: np.ndarray, peaks: np.ndarray, probabilities: np.ndarray, totals: np.ndarray
) -> None:
    use_widest_vectors()
    for output in range(scores.shape[0]):
        for i in range(len(peaks)):
            probabilities[output, i] = exp(scores[output, i] - peaks[i])
            totals[i] += probabilities[output, i]
    for output in range(scores.shape[0]):
        for i in range(len(peaks)):
            probabilities[output, i] /= totals[i]
    for i in range(len(peaks)):
        totals[i] = peaks[i] + log(totals[i])


@kernel
def _softmax_terms(
    scores: np.ndarray,
    labels: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    losses: np.ndarray,
) -> None:
    """On entry, `gradients` holds the probabilities and `losses` the log totals, from `softmax`."""
    for output in range(len(scores)):
        class_gradients, class_hessians = gradients[output], hessians[output]
        for i in range(len(labels)):
            is_labelled = labels[i] == output
            terms = class_terms(class_gradients[i], is_labelled, len(scores))
            class_gradients[i], class_hessians[i] = terms
            losses[i] -= scores[output, i] if is_labelled else 0.0
