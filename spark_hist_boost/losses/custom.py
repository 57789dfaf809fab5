"""A user's own loss or metric: a Python function over arrays, with its results checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Derivatives, Loss

Function = Callable[[np.ndarray, np.ndarray], Any]  # of labels, and scores or predictions


@dataclass(frozen=True)
class PythonLoss(Loss):
    """The function gives no value of the loss, so that of `standard` is reported."""

    name = "custom"
    function: Function
    standard: Loss

    @property
    def has_link(self) -> bool:
        return self.standard.has_link

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        by_row = scores[0] if len(scores) == 1 else scores.T
        with _blaming("lossType"):
            gradients, hessians = self.function(labels.copy(), by_row.copy())
            gradients = _checked("gradients", gradients, by_row.shape)
            hessians = _checked("hessians", hessians, by_row.shape)
            if (hessians < 0).any():
                raise ValueError("it returned negative hessians")
        out = self.standard.derivatives(scores, labels)
        out.gradients[:], out.hessians[:] = gradients.T, hessians.T
        return out

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        return self.standard.predictions(scores)


def metric_values(function: Function, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    with _blaming("metricName"):
        return _checked("values", function(labels.copy(), predictions.copy()), labels.shape)


def _checked(subject: str, returned: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(returned, np.float64)
    if values.shape != shape:
        raise ValueError(f"it returned {subject} of shape {values.shape}, in place of {shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"it returned {subject} that are NaN or infinite")
    return values


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"The function in {param} failed. {cause}") from error
