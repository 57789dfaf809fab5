"""Losses and metrics that users write in Python, with their results checked.

A loss function returns gradients and hessians, and may add the rows' losses as a third array. If
a regressor's does not, the loss is the integral of the gradient, from the label to the score.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal

import numpy as np

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Derivatives, Function, Loss, Truth
from spark_hist_boost.losses.metrics import MeanMetric, Metric, Weighted

# Gauss and Legendre's four points on [0, 1], with their weights. They are exact up to degree 7.
_POINTS = 0.06943184420297371, 0.33000947820757187, 0.6699905217924281, 0.9305681557970262
_WEIGHTS = 0.17392742256872692, 0.32607257743127305, 0.32607257743127305, 0.17392742256872692
_NUDGE = 1e-6  # as a share of the label


@dataclass(frozen=True)
class PythonLoss(Loss):
    """A user's function for the derivatives. `standard` is the loss that says what scores mean."""

    name = "custom"
    function: Function
    standard: Loss
    # The rows' losses are those that it returns, an integral of its gradient, or else `standard`'s.
    values: Literal["returned", "integral", "standard"] = "standard"
    predicts_label: bool = False  # whether the label is the best score, unlike under a log link

    def __post_init__(self) -> None:
        for trait in "has_link", "is_bounded":
            object.__setattr__(self, trait, self.standard.has_link)

    def probed(self, labels: np.ndarray, outputs: int) -> "PythonLoss":
        """Call the function on some typical labels, to learn what it returns and means."""
        returns = predicts_label = False
        # Training tells of a function that fails, with the real rows.
        with suppress(InputError), np.errstate(all="ignore"):
            returns = len(self._call(np.zeros((outputs, len(labels))), labels)) == 3
            if not self.has_link:
                best = np.atleast_2d(labels.T)
                nudge = _NUDGE * np.where(best, abs(best), 1.0)
                below, above = (self._call(best + side * nudge, labels)[0] for side in (-1, 1))
                predicts_label = bool((below <= 0).all() and (above >= 0).all())
        if returns:
            return replace(self, values="returned", predicts_label=predicts_label)
        return (
            self
            if self.has_link
            else replace(self, values="integral", predicts_label=predicts_label)
        )

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        gradients, hessians, *returned = self._call(scores, labels)
        if returned:
            return Derivatives(gradients, hessians, *returned)
        if self.values == "integral":
            return Derivatives(gradients, hessians, self._integral(scores, labels))
        return Derivatives(gradients, hessians, self.standard.derivatives(scores, labels).losses)

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return self.standard.predictions(scores)

    @property
    def rowwise(self) -> Loss:
        return self.standard

    def adapted(self, metric: Metric, *, for_trials: bool = False) -> Metric:
        return self.standard.adapted(metric, for_trials=for_trials)

    def metric(self, name: str) -> MeanMetric | None:
        """Return the mean of the rows' losses, unless the function tells nothing of them."""
        metric = MeanMetric(name, self._losses, "scores", takes_vectors=True)
        return None if self.values == "standard" else metric

    def _losses(self, scores: np.ndarray, truth: Truth) -> Weighted:
        return self.derivatives(scores, truth.labels).losses, truth.weights

    def _integral(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        start = np.atleast_2d(labels.T) if self.predicts_label else 0.0
        path = scores - start
        slopes = (self._call(start + point * path, labels)[0] for point in _POINTS)
        mean = reduce(np.add, map(np.multiply, _WEIGHTS, slopes))
        return reduce(np.add, mean * path) / len(scores)

    def _call(self, scores: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """Return new gradients and hessians (outputs, rows), and any losses (rows,)."""
        by_row = scores[0] if len(scores) == labels.ndim == 1 else scores.T
        with _naming_param("lossType"):
            returned = list(self.function(labels.copy(), by_row.copy()))
            if len(returned) not in (2, 3):
                raise ValueError(f"it returned {len(returned)} values, in place of 2 or 3 arrays")
            gradients = _checked("gradients", returned[0], by_row.shape)
            hessians = _checked("hessians", returned[1], by_row.shape)
            if (hessians < 0).any():
                raise ValueError("it returned negative hessians")
            losses = [_checked("losses", one, by_row.shape[:1]).copy() for one in returned[2:]]
        return [*(one.T.reshape(scores.shape).copy() for one in (gradients, hessians)), *losses]


def custom_metric(name: str, function: Function) -> MeanMetric:
    """Return the mean of a user's function of labels and predictions."""
    return MeanMetric(name, partial(_metric_terms, function), takes_vectors=True)


def _metric_terms(function: Function, predictions: np.ndarray, truth: Truth) -> Weighted:
    with _naming_param("metricName"):
        returned = function(truth.labels.copy(), predictions.copy())
        return _checked("values", returned, truth.labels.shape[:1]), truth.weights


def _checked(subject: str, returned: object, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(returned, np.float64)
    if values.shape != shape:
        raise ValueError(f"it returned {subject} of shape {values.shape}, in place of {shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"it returned {subject} that are NaN or infinite")
    return values


@contextmanager
def _naming_param(param: str) -> Iterator[None]:
    """Turn any failure of a user's function into an InputError that names its param."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"The function in {param} failed. {cause}") from error
