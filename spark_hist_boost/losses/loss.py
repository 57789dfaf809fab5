"""A user's own loss or metric: a Python function over arrays, with its results checked.

What every loss offers. Scores are float64 (outputs, rows).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from spark_hist_boost.errors import InputError

# The gradient, the hessian and the loss of a row, or arrays of them. The functions that give them
# are compiled for the GPU too, so they are plain arithmetic.
Terms = tuple[Any, Any, Any]


class Truth(NamedTuple):
    """What is known of some rows besides their features."""

    labels: np.ndarray
    weights: np.ndarray  # empty where all are 1
    queries: np.ndarray  # where each one starts, and where the last one stops; empty for none

    def rows(self, start: int, stop: int) -> "Truth":
        """They must be whole queries. Their labels are float64, however those are stored."""
        first, last = self.queries.searchsorted([start, stop])
        queries = self.queries[first : last + 1] - start
        return Truth(
            self.labels[start:stop].astype(float, copy=False), self.weights[start:stop], queries
        )


class Derivatives(NamedTuple):
    gradients: np.ndarray  # (outputs, rows)
    hessians: np.ndarray  # (outputs, rows)
    losses: np.ndarray  # (rows,), never negative

    @classmethod
    def like(cls, scores: np.ndarray) -> "Derivatives":
        return cls(np.empty(scores.shape), np.empty(scores.shape), np.empty(scores.shape[1]))


NO_CLASS = -1  # as the label of a validation row whose class had no rows in training

# The labels that a loss or a metric can have no use for, in words that follow "is".
NEGATIVE = "negative"
ZERO = "0"
TOP_GRADE = 31
UNGRADED = f"not a whole number from 0 to {TOP_GRADE}"


class Loss:
    name: ClassVar[str]

    @property
    def has_link(self) -> bool:
        """Whether scores are logarithms, of means or of odds. Then hessians can all but vanish."""
        return False

    @property
    def shape(self) -> float:
        """Its one param, if it has any."""
        return 0.0

    @property
    def refused_labels(self) -> tuple[str, ...]:
        return ()

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        """Of a loss that depends on one row at a time."""
        raise NotImplementedError

    def against(self, scores: np.ndarray, truth: Truth) -> Derivatives:
        """New arrays, without the weights."""
        return self.derivatives(scores, truth.labels)

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        """(rows,): values, or the second class's probabilities. (rows, classes) for more."""
        return scores[0]


class LinkLoss(Loss):
    """Its scores are the logarithms of means or of odds, which can be counted in a set of rows."""

    @property
    def has_link(self) -> bool:
        return True

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        """(1, 2, rows) for a mean. (2, 2, rows) for odds: of the hits, and then of the misses.

        A set of rows is fitted by shifting this output by log(observed / expected) of their sums,
        less that of the misses.
        """
        raise NotImplementedError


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
