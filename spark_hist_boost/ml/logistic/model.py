"""The fitted logistic regression, with its coefficients in MLlib's types."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pyspark.ml.classification import ProbabilisticClassificationModel
from pyspark.ml.linalg import DenseMatrix, DenseVector, Matrix, SparseMatrix, SparseVector, Vector

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.ml.logistic.params import LogisticParams
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.serving.linear_model import LinearModel

_INTERCEPT = "(intercept)"
_SPARSE_BYTES = 1.5  # the size of a sparse entry, relative to a dense one


class FetchPushLogisticRegressionModel(
    FittedClassifier, LogisticParams, ProbabilisticClassificationModel
):
    """The model that `FetchPushLogisticRegression` fits.

    It has the coefficients and the output columns of MLlib's `LogisticRegressionModel`.
    `scoreLocal` and the `predict` methods score without Spark.

    Examples
    --------
    >>> from spark_hist_boost import FetchPushLogisticRegression
    >>> rows = spark.range(100).selectExpr("id % 2 as x", "int(id % 2 = 1 or id < 50) as label")
    >>> model = FetchPushLogisticRegression(featuresCols=["x"], regParam=0.1).fit(rows)
    >>> model.coefficients.toArray().round(1)
    array([1.9])
    >>> model.predict([1])
    1.0
    """

    _model: LinearModel
    _model_type = LinearModel
    _in_spark_types: "_SparkCoefficients | None" = None

    @property
    def coefficients(self) -> Vector:
        """The coefficients of a binomial model. The vector is sparse if that is smaller.

        Those of the features come first, and then any of indicators. `coefficientTable` names them.
        """
        self._require_binomial("coefficientMatrix")
        return self._for_spark.vector

    @property
    def intercept(self) -> float:
        """The intercept of a binomial model."""
        self._require_binomial("interceptVector")
        return float(self.interceptVector[0])

    @property
    def coefficientMatrix(self) -> Matrix:
        """The coefficients, with a row for each class, or only one row for a binomial model."""
        return self._for_spark.matrix

    @property
    def interceptVector(self) -> DenseVector:
        """An intercept for each row of `coefficientMatrix`. A class without rows has -1000."""
        intercepts, trained = self._model.coefficients.intercepts, self._classes.trained
        if not self._model.multinomial:
            return DenseVector(-intercepts if trained == [0] else intercepts.copy())
        by_class = np.full(self.numClasses, -CERTAIN)
        by_class[trained] = intercepts
        return DenseVector(by_class)

    def coefficientTable(self) -> pd.DataFrame:
        """Return the intercept and every coefficient other than 0, by name.

        Returns
        -------
        pandas.DataFrame
            `name` is such as `age`, `age=(missing)`, `city=Oslo` or `when.weekday=Mon`, and
            `featureName` is the feature that it comes from. `coefficient` is the change of the
            margin for each unit. `mean` is that of training, so a category's is its share of the
            rows. `index` is the place in `coefficients`, and -1 for the intercept. A multinomial
            model has these rows for each `class`.

        Examples
        --------
        >>> from spark_hist_boost import FetchPushLogisticRegression
        >>> rows = spark.range(400).selectExpr(
        ...     "if(id < 100, 'Oslo', 'Rome') as city", "int(id % 4 < if(id < 100, 3, 1)) as label"
        ... )
        >>> model = FetchPushLogisticRegression(featuresCols=["city"]).fit(rows)
        >>> model.coefficientTable()[["name", "coefficient", "mean"]].iloc[1:].round(2)
                name  coefficient  mean
        1  city=Oslo         1.06  0.25
        2  city=Rome        -1.06  0.75
        """
        model, found = self._model, self._model.coefficients
        sources = model.expansion.sources(found.slots)
        order = np.argsort(sources, kind="stable")
        means = np.full(len(order), np.nan) if found.means is None else found.means[order]
        table = pd.DataFrame(
            {
                "name": [_INTERCEPT, *map(model.term_name, found.slots[order].tolist())],
                "featureName": [_INTERCEPT, *map(self._schema.name_of, sources[order].tolist())],
                "coefficient": np.append(self.interceptVector[0], found.values[order, 0]),
                "mean": np.append(1.0, means),
                "index": np.append(-1, found.slots[order]),
            }
        )
        if not self._model.multinomial:
            return table
        columns = np.vstack([found.intercepts, found.values[order]]).T
        by_class = [
            table.assign(coefficient=column, **{"class": label})
            for label, column in zip(self.trainedClasses, columns, strict=True)
        ]
        return pd.concat(by_class, ignore_index=True)[["class", *table.columns]]

    def __repr__(self) -> str:
        sizes = f"numClasses={self.numClasses}, numFeatures={self.numFeatures}"
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    def _require_binomial(self, instead: str) -> None:
        if self._model.multinomial:
            raise InputError(f"A multinomial model has a set for each class. Use {instead}.")

    @property
    def _for_spark(self) -> "_SparkCoefficients":
        if self._in_spark_types is None:
            classes = self._classes
            rows, height = (
                (classes.trained, self.numClasses) if self._model.multinomial else ([0], 1)
            )
            shape = height, self._model.expansion.width
            self._in_spark_types = _SparkCoefficients(self._model.coefficients, rows, shape)
        return self._in_spark_types


def largest_coefficients(model: FetchPushLogisticRegressionModel, count: int) -> dict[str, float]:
    """Return the `count` coefficients of largest magnitude, by name, the largest first.

    In a multinomial model, a term counts with its largest coefficient over the classes.
    """
    slots, values = model._model.coefficients.slots, model._model.coefficients.values
    largest = values[np.arange(len(slots)), np.abs(values).argmax(axis=1)]
    order = np.argsort(-np.abs(largest), kind="stable")[:count]
    return {model._model.term_name(int(slots[index])): float(largest[index]) for index in order}


@dataclass(frozen=True)
class _SparkCoefficients:
    """The coefficients in Spark's types, made on first use.

    They are kept outside the model, since Spark evaluates all of a stage's cached properties
    whenever it lists the params.
    """

    coefficients: Coefficients
    rows: list[int]  # the matrix's row for each output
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
