"""From raw scores to predictions: the exponential, and a classifier's probabilities and choice.

They use training's `exp`, so the bits are the same on every machine and in a batch of any size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spark_hist_boost.compiled import PromptKernel
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.losses.elementary import any_exp, exp
from spark_hist_boost.serving.classes import Classes

Outputs = dict[str, np.ndarray]  # by name: (rows,), or (rows, k) for a vector

_EXP_STEPS = 4


class ClassLink(NamedTuple):
    """What turns a classifier's scores into its outputs. Arrays are by class, except the first."""

    trained: np.ndarray  # the classes that have scores
    thresholds: np.ndarray
    predictions: np.ndarray  # the label if it is a number, and else the index

    @classmethod
    def of(cls, classes: Classes, thresholds: Sequence[float] | None) -> "ClassLink":
        labels = classes.labels
        return cls(
            np.array(classes.trained, np.int64),
            np.array(thresholds or [1.0] * len(labels), float),
            np.array(range(len(labels)) if isinstance(labels[0], str) else labels, float),
        )

    def outputs(self, scores: np.ndarray) -> Outputs:
        """Return the outputs for scores (outputs, rows). "predictedLabel" is the class's index."""
        rows, classes = scores.shape[1], len(self.thresholds)
        outputs = {
            "rawPrediction": np.empty((rows, classes)),
            "probability": np.empty((rows, classes)),
            "prediction": np.empty(rows),
            "predictedLabel": np.empty(rows),
        }
        _classify(rows * classes * _EXP_STEPS, scores, *self, *outputs.values())
        return outputs


def exponentials(scores: np.ndarray) -> np.ndarray:
    """Return the predictions whose logarithms these are."""
    predictions = np.empty(len(scores))
    _exponentiate(len(scores) * _EXP_STEPS, scores, predictions)
    return predictions


@PromptKernel
def _exponentiate(scores: np.ndarray, predictions: np.ndarray) -> None:
    for row in range(len(scores)):
        predictions[row] = any_exp(scores[row])


@PromptKernel
def _classify(
    scores: np.ndarray,
    trained: np.ndarray,
    thresholds: np.ndarray,
    by_class: np.ndarray,
    margins: np.ndarray,
    probabilities: np.ndarray,
    predictions: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Take the softmax. Two classes share one score `m`: logits 0 and m, and margins -m and m."""
    shared = len(trained) - len(scores)
    for row in range(len(predictions)):
        for index in range(len(thresholds)):
            margins[row, index], probabilities[row, index] = -CERTAIN, 0.0
        if shared:
            margins[row, trained[0]] = -scores[0, row]
        peak, total = 0.0 if shared else -np.inf, 0.0
        for output in range(len(scores)):
            index, score = trained[shared + output], scores[output, row]
            margins[row, index] = probabilities[row, index] = score
            peak = score if score > peak else peak
        for index in trained:
            probabilities[row, index] = exp(probabilities[row, index] - peak)
            total += probabilities[row, index]
        chosen, greatest = 0, 0.0
        for index in trained:
            probabilities[row, index] /= total
            scaled = probabilities[row, index] / thresholds[index]
            if scaled > greatest:
                chosen, greatest = index, scaled
        predictions[row], indices[row] = by_class[chosen], chosen
