"""Boosted trees for a numeric label, under squared loss."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import Vector
from pyspark.ml.regression import RegressionModel, Regressor
from pyspark.sql import DataFrame
from pyspark.sql.types import DoubleType

from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.feature_space import FeatureSpace
from spark_hist_boost.ml.scoring import Scoring
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.trees.formats.portable import Portable, Task


class HistBoostRegressor(TreeEstimator, Regressor):
    """Gradient-boosted trees for regression. `explainParams()` lists the keyword arguments."""

    _label_summary = LabelMean

    def _model_maker(self, source: TrainingInput, survey: Survey) -> Callable[..., Any]:
        return HistBoostRegressionModel


class HistBoostRegressionModel(TreeModel, RegressionModel):
    """The model that `HistBoostRegressor` fits."""

    def predict(self, value: Vector | Sequence[Any]) -> float:
        return float(self._scores(self._space.read_row(value))[0, 0])

    def _task(self) -> Task:
        return "regression"

    @classmethod
    def _of_portable(cls, found: Portable, space: FeatureSpace) -> Self:
        if found.task != "regression":
            raise InputError("This model classifies. Use HistBoostClassificationModel.")
        return cls(found.ensemble, space)

    def _local_outputs(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"predictionCol": scores[0]}

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scoring = Scoring(
            self._space,
            self._scores,
            lambda scores: {"prediction": scores[0]},
            {"prediction": DoubleType()},
            self._vectors(),
        )
        return scoring.transform(dataset, self, lambda out: {"predictionCol": (out.prediction, {})})

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        return cls(*cls._saved_trees(state, table))
