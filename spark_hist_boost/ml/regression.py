"""Boosted trees for a numeric label, under squared loss."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import pyarrow as pa
from pyspark.ml.linalg import Vector
from pyspark.ml.regression import RegressionModel, Regressor
from pyspark.sql import DataFrame

from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.ml.scoring import Scoring
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel


class HistBoostRegressor(TreeEstimator, Regressor):
    """Gradient-boosted trees for regression. `explainParams()` lists the keyword arguments."""

    _label_summary = LabelMean

    def _model_maker(self, source: TrainingInput, survey: Survey) -> Callable[..., Any]:
        return HistBoostRegressionModel


class HistBoostRegressionModel(TreeModel, RegressionModel):
    """The model that `HistBoostRegressor` fits."""

    def predict(self, value: Vector | Sequence[Any]) -> float:
        return float(self._scores(self._space.read_row(value))[0, 0])

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scoring = Scoring(
            self._space,
            self._scores,
            lambda scores: {"prediction": scores[0]},
            {"prediction": "double"},
        )
        return scoring.transform(dataset, self, lambda out: {"predictionCol": (out.prediction, {})})

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        return cls(*cls._saved_trees(state, table))
