"""Boosted trees for two or more classes, under log loss."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import pyarrow as pa
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier

from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.classes import Classes
from spark_hist_boost.ml.feature_space import FeatureSpace
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.params import ClassParams
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.trees.ensemble import Ensemble
from spark_hist_boost.trees.formats.portable import Portable, Task


class HistBoostClassifier(TreeEstimator, ClassParams, ProbabilisticClassifier):
    """Gradient-boosted trees for classification. `explainParams()` lists the keyword arguments."""

    _label_summary = ClassWeights

    def _model_maker(self, source: TrainingInput, survey: Survey) -> Callable[..., Any]:
        classes = Classes.of(sorted(survey.labels.by_label), survey.rows, source.label)
        self._thresholds(len(classes.labels))
        return partial(HistBoostClassificationModel, classes)


class HistBoostClassificationModel(TreeModel, FittedClassifier, ProbabilisticClassificationModel):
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

    def _score_blocks(self) -> tuple[int, list[int]]:
        trained = self._classes.trained
        return (
            (1, [0])
            if len(self._ensemble.initial_scores) < len(trained)
            else (self.numClasses, trained)
        )

    def _task(self) -> Task:
        classes = len(self._classes.trained)
        if classes == 1:
            raise InputError("The model was trained on one class, and other libraries need two.")
        return "binary" if len(self._ensemble.initial_scores) == 1 else "multiclass"

    @classmethod
    def _of_portable(cls, found: Portable, space: FeatureSpace) -> Self:
        if found.task == "regression":
            raise InputError("This is a regression model. Use HistBoostRegressionModel.")
        places = list(range(max(len(found.ensemble.initial_scores), 2)))
        return cls(Classes([float(p) for p in places], places, "double", {}), found.ensemble, space)

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        return cls(Classes(**state["classes"]), *cls._saved_trees(state, table))
