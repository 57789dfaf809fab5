"""Boosted trees for two or more classes, under log loss."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import pyarrow as pa
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.labels import ClassWeights, Label
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.ml.classes import Classes
from spark_hist_boost.ml.columns import FeatureColumns
from spark_hist_boost.ml.params import ClassParams
from spark_hist_boost.ml.scoring import FeatureSpace, Outputs, scored
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.trees.ensemble import Ensemble

_OUTPUT_TYPES = {
    "margins": "array<double>",
    "probabilities": "array<double>",
    "place": "double",
    "prediction": "double",
}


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
        classes, features = self._classes, FeatureColumns.of(dataset, self)
        outputs = scored(features, self._space, self._scorer(), _OUTPUT_TYPES)
        labels = sql.lit(classes.labels).cast(f"array<{classes.label_type}>")
        ours = classes.metadata()
        vector = ours | {"ml_attr": {"num_attrs": self.numClasses}}
        nominal = ours | ({"ml_attr": classes.label_attribute} if classes.label_attribute else {})
        return self._with_outputs(
            dataset,
            {
                "rawPredictionCol": (array_to_vector(outputs["margins"]), vector),
                "probabilityCol": (array_to_vector(outputs["probabilities"]), vector),
                "predictionCol": (outputs["prediction"], nominal),
                "predictedLabelCol": (labels[outputs["place"].cast("int")], {}),
            },
        )

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        state, table = super()._state()
        return state | {"classes": asdict(self._classes)}, table

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        return cls(Classes(**state["classes"]), *cls._saved_trees(state, table))
