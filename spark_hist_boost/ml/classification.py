"""Boosted trees for two or more classes, under log loss."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import pyarrow as pa
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.labels import ClassWeights, Label
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.ml.classes import OUTPUT_TYPES, Classes
from spark_hist_boost.ml.params import ClassParams
from spark_hist_boost.ml.scoring import FeatureSpace, Outputs, Scoring
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.trees.ensemble import Ensemble


class HistBoostClassifier(TreeEstimator, ClassParams, ProbabilisticClassifier):
    """Gradient-boosted trees for classification. `explainParams()` lists the keyword arguments."""

    _label_summary = ClassWeights

    def _model_maker(self, source: TrainingInput, survey: Survey) -> Callable[..., Any]:
        classes = Classes.of(sorted(survey.labels.by_label), survey.rows, source.label)
        classes.check_thresholds(self._value("thresholds"))
        return partial(HistBoostClassificationModel, classes)


class HistBoostClassificationModel(TreeModel, ClassParams, ProbabilisticClassificationModel):
    """The model that `HistBoostClassifier` fits."""

    def __init__(
        self,
        classes: Classes,
        ensemble: Ensemble,
        space: FeatureSpace,
        summary: TrainingSummary | None = None,
    ) -> None:
        super().__init__(ensemble, space, summary)
        self._classes = classes

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the probability vector."""
        return list(self._classes.labels)

    @property
    def numClasses(self) -> int:
        return len(self._classes.labels)

    def predict(self, value: Vector | Sequence[Any]) -> float:
        return float(self._score_row(value, "prediction"))

    def predictRaw(self, value: Vector | Sequence[Any]) -> DenseVector:
        return DenseVector(self._score_row(value, "margins"))

    def predictProbability(self, value: Vector | Sequence[Any]) -> DenseVector:
        return DenseVector(self._score_row(value, "probabilities"))

    def _score_row(self, value: Vector | Sequence[Any], output: str) -> Any:
        return self._scorer()(self._space.read_row(value))[output][0]

    def _scorer(self) -> Callable[[Features], Outputs]:
        """Refers to nothing but what an executor needs."""
        predictor, classes, thresholds = self._predictor, self._classes, self._value("thresholds")
        classes.check_thresholds(thresholds)
        return lambda features: classes.outputs(predictor.scores(features), thresholds)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scoring = Scoring(self._space, self._scorer(), OUTPUT_TYPES)
        return scoring.transform(dataset, self, self._classes.columns)

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        state, table = super()._state()
        return state | {"classes": asdict(self._classes)}, table

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        return cls(Classes(**state["classes"]), *cls._saved_trees(state, table))
