"""The model that `FetchPushLogisticRegression` fits."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.classification import ProbabilisticClassificationModel
from pyspark.ml.linalg import DenseMatrix, DenseVector, Matrix, SparseMatrix, SparseVector, Vector

from spark_hist_boost.data import matrix
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.space import not_finite
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.ml.classes import Classes
from spark_hist_boost.ml.linear_params import LogisticParams
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.serving.schema import InputSchema

_SPARSE_BYTES = 1.5  # of a sparse entry, against a dense one


@dataclass(frozen=True)
class _Shown:
    """The coefficients in Spark's types, made on first use. Spark reads all of a stage's own
    cached properties whenever it lists the params.
    """

    coefficients: Coefficients
    rows: list[int]  # of the matrix, for each output
    shape: tuple[int, int]

    @cached_property
    def vector(self) -> Vector:
        slots, values = self.coefficients.slots, self.coefficients.values[:, 0]
        if _SPARSE_BYTES * len(slots) < self.shape[1]:
            return SparseVector(self.shape[1], slots, values)
        return DenseVector(self.matrix.toArray()[0])

    @cached_property
    def matrix(self) -> Matrix:
        slots, (height, width) = self.coefficients.slots, self.shape
        values = np.zeros((height, len(slots)))
        values[self.rows] = self.coefficients.values.T
        stored = values != 0
        if _SPARSE_BYTES * stored.sum() < height * width:
            starts, columns = offsets_of(stored.sum(axis=1)), slots[stored.nonzero()[1]]
            return SparseMatrix(height, width, starts, columns, values[stored], isTransposed=True)
        dense = np.zeros(self.shape)
        dense[:, slots] = values
        return DenseMatrix(height, width, dense.ravel(), isTransposed=True)


class FetchPushLogisticRegressionModel(
    FittedClassifier, LogisticParams, ProbabilisticClassificationModel
):
    """The model that `FetchPushLogisticRegression` fits."""

    def __init__(
        self,
        classes: Classes,
        coefficients: Coefficients,
        multinomial: bool,
        space: InputSchema,
        summary: TrainingSummary | None = None,
    ) -> None:
        super().__init__(space, summary)
        self._classes, self._coefficients, self._multinomial = classes, coefficients, multinomial
        self._scores = partial(_checked_scores, coefficients, space)
        rows, height = (classes.trained, len(classes.labels)) if multinomial else ([0], 1)
        self._shown = _Shown(coefficients, rows, (height, space.width))

    @property
    def coefficients(self) -> Vector:
        """Sparse where that is smaller."""
        self._require_binomial("coefficientMatrix")
        return self._shown.vector

    @property
    def intercept(self) -> float:
        self._require_binomial("interceptVector")
        return float(self.interceptVector[0])

    @property
    def coefficientMatrix(self) -> Matrix:
        """A row for each class; one row in all for the binomial family."""
        return self._shown.matrix

    @property
    def interceptVector(self) -> DenseVector:
        intercepts, trained = self._coefficients.intercepts, self._classes.trained
        if not self._multinomial:
            return DenseVector(-intercepts if trained == [0] else intercepts.copy())
        by_class = np.full(self.numClasses, -CERTAIN)
        by_class[trained] = intercepts
        return DenseVector(by_class)

    def __repr__(self) -> str:
        sizes = f"numClasses={self.numClasses}, numFeatures={self.numFeatures}"
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    def _require_binomial(self, instead: str) -> None:
        if self._multinomial:
            raise InputError(f"A multinomial model has a set for each class. Use {instead}.")

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        own = self._coefficients
        slots, values, intercepts = own.slots, own.values, own.intercepts
        ours = {
            "multinomial": self._multinomial,
            "intercepts": intercepts.tolist(),
            "slots": len(slots),
        }
        columns = {f"output{output}": column for output, column in enumerate(values.T)}
        return super()._state()[0] | ours, pa.table({"slot": slots} | columns)

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        space, intercepts = (
            InputSchema.from_state(state["features"]),
            np.array(state["intercepts"], float),
        )
        columns = [table[f"output{output}"].to_numpy() for output in range(len(intercepts))]
        coefficients = Coefficients(table["slot"].to_numpy(), np.column_stack(columns), intercepts)
        if len(table) != state["slots"] or not coefficients.is_sound(space.width):
            raise ValueError("its coefficients are not those that were saved")
        return cls(Classes(**state["classes"]), coefficients, state["multinomial"], space)


def largest_coefficients(model: FetchPushLogisticRegressionModel, count: int) -> dict[str, float]:
    """By feature, the largest in magnitude first. Of several classes', each feature's largest."""
    slots, values = model._coefficients.slots, model._coefficients.values
    largest = values[np.arange(len(slots)), np.abs(values).argmax(axis=1)]
    order = np.argsort(-np.abs(largest), kind="stable")[:count]
    return {model._space.name_of(int(slots[place])): float(largest[place]) for place in order}


def _checked_scores(
    coefficients: Coefficients, space: InputSchema, features: Features
) -> np.ndarray:
    numbers = features.numbers
    if (flawed := ~np.isfinite(numbers.values)).any():
        place = flawed.nonzero()[-1][0]
        slot = numbers.slots[place] if isinstance(numbers, matrix.SparseMatrix) else place
        raise InputError(not_finite(space.name_of(int(slot))))
    return coefficients.scores(features)
