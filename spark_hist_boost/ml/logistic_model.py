"""The model that `FetchPushLogisticRegression` fits."""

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
from spark_hist_boost.losses.pointwise import CERTAIN
from spark_hist_boost.ml.classes import Classes
from spark_hist_boost.ml.linear_params import LogisticParams
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.scoring import FeatureSpace
from spark_hist_boost.ml.summary import TrainingSummary

_SPARSE_BYTES = 1.5  # of a sparse entry, against a dense one


class FetchPushLogisticRegressionModel(
    FittedClassifier, LogisticParams, ProbabilisticClassificationModel
):
    """The model that `FetchPushLogisticRegression` fits."""

    def __init__(
        self,
        classes: Classes,
        coefficients: Coefficients,
        multinomial: bool,
        space: FeatureSpace,
        summary: TrainingSummary | None = None,
    ) -> None:
        super().__init__(space, summary)
        self._classes, self._coefficients, self._multinomial = classes, coefficients, multinomial
        self._scores = partial(_checked_scores, coefficients, space)

    @cached_property
    def coefficients(self) -> Vector:
        """Sparse where that is smaller."""
        self._require_binomial("coefficientMatrix")
        slots, values = self._coefficients.slots, self._coefficients.values[:, 0]
        if _SPARSE_BYTES * len(slots) < self.numFeatures:
            return SparseVector(self.numFeatures, slots, values)
        return DenseVector(self.coefficientMatrix.toArray()[0])

    @property
    def intercept(self) -> float:
        self._require_binomial("interceptVector")
        return float(self.interceptVector[0])

    @cached_property
    def coefficientMatrix(self) -> Matrix:
        """A row for each class; one row in all for the binomial family."""
        slots, rows = self._coefficients.slots, self._classes.trained if self._multinomial else [0]
        values = np.zeros((self.numClasses if self._multinomial else 1, len(slots)))
        values[rows] = self._coefficients.values.T
        shape, stored = (len(values), self.numFeatures), values != 0
        if _SPARSE_BYTES * stored.sum() < shape[0] * shape[1]:
            starts, columns = offsets_of(stored.sum(axis=1)), slots[stored.nonzero()[1]]
            return SparseMatrix(*shape, starts, columns, values[stored], isTransposed=True)
        dense = np.zeros(shape)
        dense[:, slots] = values
        return DenseMatrix(*shape, dense.ravel(), isTransposed=True)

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
        space, intercepts = FeatureSpace(**state["features"]), np.array(state["intercepts"], float)
        columns = [table[f"output{output}"].to_numpy() for output in range(len(intercepts))]
        coefficients = Coefficients(table["slot"].to_numpy(), np.column_stack(columns), intercepts)
        if len(table) != state["slots"] or not coefficients.is_sound(space.width):
            raise ValueError("its coefficients are not those that were saved")
        return cls(Classes(**state["classes"]), coefficients, state["multinomial"], space)


def _checked_scores(
    coefficients: Coefficients, space: FeatureSpace, features: Features
) -> np.ndarray:
    numbers = features.numbers
    if (flawed := ~np.isfinite(numbers.values)).any():
        place = flawed.nonzero()[-1][0]
        slot = numbers.slots[place] if isinstance(numbers, matrix.SparseMatrix) else place
        raise InputError(not_finite(space.name_of(int(slot))))
    return coefficients.scores(features)
