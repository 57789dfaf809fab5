"""The base classes of all fitted models: their features, their summary, and scoring.

Each wraps a model of `serving/models.py`, which knows nothing of Spark. `_scorer` joins that with
the current params into a `Scorer`, which does the work of `transform`, `scoreLocal` and `predict`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import is_distributed
from spark_hist_boost.ml.fitting import TrainingSummary
from spark_hist_boost.ml.params import ClassParams, ColumnParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.scoring.deployment import Deployable
from spark_hist_boost.ml.scoring.drift import DriftChecks
from spark_hist_boost.ml.scoring.explaining import Explanations
from spark_hist_boost.ml.scoring.transform import transform
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.links import Link
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.models import Model
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.serving.scorer import Scorer
from spark_hist_boost.spark.refusals import session_zone


class Fitted(Deployable, DriftChecks, Explanations, ColumnParams, Saveable):
    """A fitted model, which scores DataFrames and local rows alike."""

    _model_type: ClassVar[type[Model]]

    def __init__(self, model: Model, summary: TrainingSummary | None = None) -> None:
        super().__init__()
        self._model, self._summary = model, summary
        self._scorers: tuple[Model | None, dict, dict[tuple, Scorer]] = None, {}, {}

    @property
    def numFeatures(self) -> int:
        """The number of features. Each slot of a vector counts as one."""
        return self._schema.width

    @property
    def featureNames(self) -> list[str]:
        """The features' names, which are `f0`, `f1`, ... if training gave none."""
        return [self._schema.name_of(slot) for slot in range(self.numFeatures)]

    @property
    def textFeatures(self) -> list[str]:
        """The names of the features that were strings in training."""
        return [self._schema.name_of(slot) for slot in self._schema.text_slots]

    @property
    def hasSummary(self) -> bool:
        """Whether `summary` exists. A loaded, imported or truncated model has none."""
        return self._summary is not None

    @property
    def summary(self) -> TrainingSummary:
        """The fit's objective history, timings and traffic. It is not saved with the model."""
        if self._summary is None:
            raise RuntimeError("A loaded, imported or truncated model has no training summary.")
        return self._summary

    def scoreLocal(self, data: Any) -> dict[str, np.ndarray]:
        """Score rows in this process, without Spark. The results equal those of `transform`.

        Parameters
        ----------
        data : pandas.DataFrame, pyarrow.Table, dict, list, numpy.ndarray or SciPy sparse matrix
            The rows. Columns are found by name where they have names, and otherwise by position.
            A dict is one row, and a list holds rows such as `predict` takes.

        Returns
        -------
        dict of str to numpy.ndarray
            An array for each output column, with an entry for each row.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> model.scoreLocal([{"x": 20}, {"x": 80}])
        {'prediction': array([ 0., 10.])}
        """
        self._check_local(data)
        return self._scorer(explaining=True).score(data)

    def predict(self, value: Vector | Sequence[Any]) -> Any:
        """Predict one row in this process. A model with an `offsetCol` needs `scoreLocal`.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, in order or by name.

        Returns
        -------
        float or DenseVector
            The value or the label. Where the labels are not numbers, it is the class's index.
            Several targets or labels give a vector.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostClassifier
        >>> rows = spark.range(100).selectExpr("id as x", "int(id >= 50) as label")
        >>> model = HistBoostClassifier(featuresCols=["x"], maxIter=1).fit(rows)
        >>> model.predict([80]), model.predict({"x": 20})
        (1.0, 0.0)
        >>> model.predictProbability([80]).round(2), model.predictRaw([80]).round(2)
        (array([0.45, 0.55]), array([-0.2,  0.2]))
        """
        found = self._scorer(intervalCol="").score_row(value, "prediction")
        return DenseVector(found) if found.ndim else float(found)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return transform(dataset, self, self._model, self._scorer(explaining=True), self._watch)

    def _scorer(self, *, explaining: bool = False, **columns: str) -> Scorer:
        """Return the scorer for the current params, with leaves and SHAP only if `explaining`.

        `columns` replace the values of params. The scorer is kept until a param changes, since
        building one takes longer than scoring a row.
        """
        model, params, scorers = self._scorers
        if model is not self._model or params != self._paramMap:
            model, params, scorers = self._scorers = self._model, dict(self._paramMap), {}
        if (key := (explaining, *columns.items())) not in scorers:
            given, defaults = self._param_values()
            scorers[key] = self._model.scorer(defaults | given | columns, explaining=explaining)
        return scorers[key]

    def _local_reader(self) -> LocalReader:
        return LocalReader(self._reader, self._value("featuresCols"), self._value("featuresCol"))

    def _check_local(self, data: Any) -> None:
        """Refuse a Spark DataFrame, and warn of times that the session may have written."""
        if is_distributed(data):
            raise InputError("This takes a pandas DataFrame. For one of Spark's, use transform.")
        if isinstance(data, pd.DataFrame) and self._schema.timestamp_slots:
            spark = SparkSession.getActiveSession()
            if spark:
                self._local_reader().warn_of_session_zone(data, session_zone(spark))

    @property
    def _schema(self) -> InputSchema:
        return self._model.schema

    @property
    def _link(self) -> Link:
        """The kind of the model, as its fit left it. `_scorer().link` also follows the params."""
        return self._model.link

    @property
    def _reader(self) -> FeatureReader:  # type: ignore[override]
        return self._model.reader

    def _amend_schema(self, **fields: Any) -> None:
        """Record what only the jobs know of the input, such as how its file was written."""
        self._model = replace(self._model, schema=replace(self._schema, **fields))

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        return self._model.to_state()

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        return cls(cls._model_type.from_state(state, table))


class FittedClassifier(Fitted, ClassParams):
    """A fitted model that chooses among classes, or gives each of several labels 0 or 1."""

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the probability vector.

        Several 0/1 labels go by the names of their slots, or else by their indices.
        """
        return list(self._classes.labels)

    @property
    def trainedClasses(self) -> list[Label]:
        """The labels of the classes that had training rows. The others have probability 0."""
        return [self._classes.labels[index] for index in self._classes.trained]

    @property
    def numClasses(self) -> int:
        """The number of classes, with those that had no training rows."""
        return len(self._classes.labels)

    def predictRaw(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Return the margins of one row, in the order of `classes`.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`, which has an example.

        Returns
        -------
        DenseVector
            A margin for each class. Two classes have `[-m, m]`, where `m` is the log-odds.
            Several labels each have their own log-odds.
        """
        return DenseVector(self._scorer().score_row(value, "rawPrediction"))

    def predictProbability(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Return the class probabilities of one row.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`, which has an example.

        Returns
        -------
        DenseVector
            A probability for each of `classes`.
        """
        return DenseVector(self._scorer().score_row(value, "probability"))

    @property
    def _classes(self) -> Classes | Labels:
        assert isinstance(self._link, Classes | Labels)
        return self._link
