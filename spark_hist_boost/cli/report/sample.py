"""What the report knows of a model's task and of some rows, and sums over groups of those rows."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.losses.regression import RegressionLoss, regression_losses

# By output, as in "prediction" and "probability": an array with an entry or a vector for each row.
Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    """What a model predicts."""

    kind: Literal["classes", "labels", "amount", "targets", "survival", "ranking"]
    metric: str  # the one that the verdict goes by
    names: list[str] = field(default_factory=list)  # of the classes, labels or targets
    losses: dict[str, RegressionLoss] = field(default_factory=regression_losses)  # by name
    levels: list[float] = field(default_factory=list)  # the probabilities of "quantiles"
    coverage: float | None = None  # that of "interval"
    is_logarithmic: bool = False  # whether an offset is added to the prediction's logarithm
    is_hazard: bool = False  # whether a larger prediction means an earlier event

    @property
    def is_binary(self) -> bool:
        return self.kind == "classes" and len(self.names) == 2

    @property
    def has_several(self) -> bool:
        """Whether a row has several labels, each of which is a task of its own."""
        return self.kind in ("labels", "targets")

    @property
    def quantiles(self) -> list[float]:
        """The probabilities of the quantiles that are predicted, if any. One is "prediction"."""
        return self.levels or ([self.losses["quantile"].shape] if self.metric == "quantile" else [])

    @property
    def of_one(self) -> "Task":
        """The task of one among several labels."""
        if self.kind == "labels":
            return replace(self, kind="classes", names=["no", "yes"])
        return replace(self, kind="amount", names=[])

    @property
    def unit(self) -> tuple[str, str]:
        """What gets a score of its own: the noun and its plural."""
        return ("query", "queries") if self.kind == "ranking" else ("row", "rows")


@dataclass(frozen=True)
class Sample:
    """Some rows, in an order that follows from their content. A query's rows lie together.

    Classes are indices of `Task.names`, in the labels and in "prediction". A class that had no
    training rows is -1. Training rows have no outputs.
    """

    labels: np.ndarray  # (rows,), or (rows, labels). In survival they are the times.
    weights: np.ndarray  # all above 0
    outputs: Outputs = field(default_factory=dict)
    offsets: np.ndarray | None = None
    events: np.ndarray | None = None  # whether the time is that of an event
    queries: np.ndarray | None = None  # each query's first row, and then the row count
    columns: pd.DataFrame = field(default_factory=pd.DataFrame)  # the features to find segments by
    times: pd.Series | None = None  # numbers or datetime64, under the column's name

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def truth(self) -> Truth:
        queries = np.empty(0, int) if self.queries is None else self.queries
        return Truth(self.labels.astype(float), self.weights, queries)

    def of_one(self, index: int) -> "Sample":
        """Return the rows with one of their several labels, for `Task.of_one`."""
        return replace(
            self, labels=self.labels[:, index], outputs=outputs_of_one(self.outputs, index)
        )

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))


def outputs_of_one(outputs: Outputs, index: int) -> Outputs:
    """Return the outputs for one of several labels. One of 0 or 1 is then two classes."""
    chosen = {name: values[:, index] for name, values in outputs.items()}
    if (positive := chosen.get("probability")) is not None:
        chosen["probability"] = np.column_stack([1 - positive, positive])
    return chosen


class Groups:
    """A division of rows or queries into numbered groups. Those with the code -1 are in none."""

    def __init__(self, codes: np.ndarray, weights: np.ndarray, count: int | None = None) -> None:
        self.codes, self._weights = codes, weights
        self._count = int(codes.max(initial=-1)) + 1 if count is None else count
        self.sizes = self._add_up(None).astype(int)
        self.weights = self._add_up(weights)

    @classmethod
    def by_size(cls, values: np.ndarray, weights: np.ndarray, most: int) -> "Groups":
        """Cut the sorted values into groups of about equal size. Equal values stay together."""
        known = ~pd.isna(values)
        _, places, sizes = np.unique(values[known], return_inverse=True, return_counts=True)
        # A value goes to the group that holds the middle of its rows.
        shares = (sizes.cumsum() - sizes / 2) / max(sizes.sum(), 1)
        groups = np.arange(len(sizes)) if len(sizes) <= most else (shares * most).astype(int)
        codes = np.full(len(values), -1)
        codes[known] = np.unique(groups, return_inverse=True)[1][places]
        return cls(codes, weights)

    def __len__(self) -> int:
        return self._count

    def sums(self, values: np.ndarray) -> np.ndarray:
        return self._add_up(values * self._weights)

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values) / self.weights

    def quantiles(self, values: np.ndarray, level: float) -> np.ndarray:
        members = (self.codes == code for code in range(len(self)))
        return np.array([quantile(values[rows], self._weights[rows], level) for rows in members])

    def ranges(self, values: np.ndarray) -> list[tuple]:
        """Return each group's least and greatest value."""
        members = (values[self.codes == code] for code in range(len(self)))
        return [(found.min(), found.max()) for found in members]

    def _add_up(self, values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.codes + 1, values, self._count + 1)[1:]


def quantile(values: np.ndarray, weights: np.ndarray, level: float) -> float:
    """Return the least value that has this share of the weight at or below it."""
    order = np.argsort(values, kind="stable")
    reached = weights[order].cumsum()
    return values[order[min(reached.searchsorted(level * reached[-1]), len(order) - 1)]]
