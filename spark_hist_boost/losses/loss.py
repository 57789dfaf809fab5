"""The interface of a loss, and losses and metrics that users write in Python.

A *score* is a model's raw output for a row, before any link: XGBoost's margin. Arrays of scores are
float64 (outputs, rows), with one output for each class if there are more than two, and otherwise
one. The built-in losses are in `regression.py`, `classification.py` and `ranking.py`.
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
Function = Callable[[np.ndarray, np.ndarray], Any]  # a user's, of labels and scores or predictions

NO_CLASS = -1  # the label of a validation row whose class had no rows in training
TOP_GRADE = 31  # the highest label in ranking

# The kinds of label that a loss or a metric may refuse. Each one completes "The label is ...".
NEGATIVE = "negative"
ZERO = "0"
UNGRADED = f"not a whole number from 0 to {TOP_GRADE}"


class Truth(NamedTuple):
    """The labels, weights and queries of some rows."""

    labels: np.ndarray
    weights: np.ndarray  # empty where all are 1
    queries: np.ndarray  # each query's first row, and then the row count; empty without queries

    def rows(self, start: int, stop: int) -> "Truth":
        """Return a range of rows, which must be whole queries, with their labels as float64."""
        first, last = self.queries.searchsorted([start, stop])
        queries = self.queries[first : last + 1] - start
        labels = self.labels[start:stop].astype(float, copy=False)
        return Truth(labels, self.weights[start:stop], queries)


class Derivatives(NamedTuple):
    """A loss of some rows, and its first and second derivatives by their scores."""

    gradients: np.ndarray  # (outputs, rows)
    hessians: np.ndarray  # (outputs, rows)
    losses: np.ndarray  # (rows,), never negative

    @classmethod
    def like(cls, scores: np.ndarray) -> "Derivatives":
        return cls(np.empty(scores.shape), np.empty(scores.shape), np.empty(scores.shape[1]))


class Loss:
    """A function of a row's scores and label, whose weighted sum boosting minimises."""

    name: ClassVar[str]
    # Under a link, scores are the logarithms of means or of odds, and hessians can all but vanish.
    has_link: ClassVar[bool] = False
    refused_labels: ClassVar[tuple[str, ...]] = ()

    @property
    def shape(self) -> float:
        """The value of the loss's one param, or 0 if it has none."""
        return 0.0

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        """Return new, unweighted arrays, for a loss that depends on one row at a time."""
        raise NotImplementedError

    def against(self, scores: np.ndarray, truth: Truth) -> Derivatives:
        """Return `derivatives`. A ranking loss overrides this, since it needs whole queries."""
        return self.derivatives(scores, truth.labels)

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        """Return values or the second class's probabilities (rows,), or else (rows, classes)."""
        return scores[0]


class LinkLoss(Loss):
    """A loss whose scores are the logarithms of means or of odds."""

    has_link = True

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        """Return each row's observed amount, and the amount that its scores expect.

        The shape is (1, 2, rows) for a mean. For odds it is (2, 2, rows): the positive class, and
        then the negative. A set of rows is fitted by adding log(observed / expected) of their sums
        to this output, and for odds by also subtracting that of the negative class.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class PythonLoss(Loss):
    """A user's function that returns gradients and hessians, with its results checked.

    The function gives no value of the loss, so the value of `standard` is reported.
    """

    name = "custom"
    function: Function
    standard: Loss

    @property
    def has_link(self) -> bool:  # type: ignore[override]
        return self.standard.has_link

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> Derivatives:
        by_row = scores[0] if len(scores) == 1 else scores.T
        with _naming_param("lossType"):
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
    """Call a user's metric function, and return its checked value for each row."""
    with _naming_param("metricName"):
        return _checked("values", function(labels.copy(), predictions.copy()), labels.shape)


def _checked(subject: str, returned: Any, shape: tuple[int, ...]) -> np.ndarray:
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
