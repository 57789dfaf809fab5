"""The interface of a loss: all that the boosting loop knows of one.

A *score* is a model's raw output for a row, before any link: XGBoost's margin. Arrays of scores are
float64 (outputs, rows). Labels are (rows,), or (rows, k) where each is a vector.

A loss of one row at a time implements `derivatives` (`regression.py`, `classification.py`). One
that needs whole queries overrides `against` (`ranking.py`), and one that needs sums over all rows
overrides `pool`. `stacked.py` joins losses with an output each, and `custom.py` wraps a function.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from spark_hist_boost.losses.metrics import Metric

# The gradient, the hessian and the loss of a row, or arrays of them. The functions that give them
# are compiled for the GPU too, so they are plain arithmetic.
Terms = tuple[Any, Any, Any]
Function = Callable[[np.ndarray, np.ndarray], Any]  # a user's, of labels and scores or predictions

NO_CLASS = -1  # the label of a validation row whose class had no rows in training
TOP_GRADE = 31  # the highest label in ranking

# The kinds of label that a loss or a metric may refuse. Each one completes "The label is ...".
NEGATIVE = "negative"
ZERO = "0"
NOT_BINARY = "neither 0 nor 1"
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

    def cells(self) -> "Truth":
        """Return a row for each entry of vector labels, in the order of `ravel`."""
        width = self.labels.shape[1] if self.labels.ndim == 2 else 1
        return Truth(self.labels.ravel(), self.weights.repeat(width), self.queries)


class Derivatives(NamedTuple):
    """A loss of some rows, and its first and second derivatives by their scores."""

    gradients: np.ndarray  # (outputs, rows)
    hessians: np.ndarray  # (outputs, rows)
    losses: np.ndarray  # (rows,)

    @classmethod
    def like(cls, scores: np.ndarray) -> "Derivatives":
        return cls(np.empty(scores.shape), np.empty(scores.shape), np.empty(scores.shape[1]))


class Loss:
    """A function of a row's scores and label, whose weighted sum boosting minimises."""

    name: ClassVar[str]
    # Under a link, scores are the logarithms of means or of odds, and hessians can all but vanish.
    has_link: ClassVar[bool] = False
    has_counts: ClassVar[bool] = False  # whether it has `observed_and_expected`
    is_robust: ClassVar[bool] = False  # whether its parts are `RobustLoss`es
    is_bounded: ClassVar[bool] = True  # whether a light leaf's step is known to stay within reach
    by_query: ClassVar[bool] = False  # whether a query's rows must stay together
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
        """Return values or the second class's probabilities (rows,), or else (rows, outputs)."""
        return scores[0]

    def part(self, output: int) -> "Loss":
        """Return the loss that decides one output's leaves."""
        return self

    @property
    def rowwise(self) -> "Loss":
        """A loss like this one that has `derivatives`, and is safe on any sample of the rows."""
        return self

    def graded(self) -> "Loss":
        """Return a robust loss with gradients that also grow slowly with the residual."""
        raise NotImplementedError

    def adapted(self, metric: "Metric", *, for_trials: bool = False) -> "Metric":
        """Return a metric of single predictions as it applies to this loss's `predictions`."""
        return metric

    def observed_and_expected(
        self, scores: np.ndarray, labels: np.ndarray, output: int
    ) -> np.ndarray:
        """Return each row's observed amount, and the amount that its scores expect.

        The shape is (1, 2, rows) for a mean. For odds it is (2, 2, rows): the positive class, and
        then the negative. A set of rows is fitted by adding log(observed / expected) of their sums
        to this output, and for odds by also subtracting that of the negative class.
        """
        raise NotImplementedError

    @property
    def evenly_weighted(self) -> "Loss":
        """The loss whose `observed_and_expected` are plain totals."""
        return self

    def pool(self, ask: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the *state*: what this iteration's gradients need to know of all training rows.

        `ask(question)` returns the total of all shards' `pooled_sums`, and costs a round.
        """
        return np.empty(0)

    def pooled_sums(self, question: np.ndarray, scores: np.ndarray, truth: Truth) -> np.ndarray:
        """Answer `pool` with int64 sums of one shard's training rows, which may be none."""
        raise NotImplementedError

    def at(self, state: np.ndarray) -> "Loss":
        """Return the loss whose `derivatives` use a state from `pool`."""
        return self


class LinkLoss(Loss):
    """A loss whose scores are the logarithms of means or of odds."""

    has_link = has_counts = True
