"""Boosted trees for two or more classes."""

import json
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Any, Self

from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import ClassWeights, Label
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import TrainingInput, find_classes
from spark_hist_boost.ml.fitting import TrainingSummary
from spark_hist_boost.ml.loss_params import ClassLossParams
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.params import ClassParams
from spark_hist_boost.ml.tree_estimator import Goal, TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.formats.portable import Portable, Task
from spark_hist_boost.trees.train.objective import Objective


class HistBoostClassificationModel(
    TreeModel, FittedClassifier, ClassLossParams, ProbabilisticClassificationModel
):
    """The model that `HistBoostClassifier` fits."""

    def __init__(
        self,
        classes: Classes,
        ensemble: Ensemble,
        space: InputSchema,
        summary: TrainingSummary | None = None,
    ) -> None:
        super().__init__(ensemble, space, summary)
        self._classes = classes

    def _score_blocks(self) -> tuple[int, list[int]]:
        binary = self._classes.share(len(self._ensemble.initial_scores))
        return (1, [0]) if binary else (self.numClasses, self._classes.trained)

    def _task(self) -> Task:
        if len(self._classes.trained) == 1:
            raise InputError("The model was trained on one class, and other libraries need two.")
        return "binary" if self._classes.share(len(self._ensemble.initial_scores)) else "multiclass"

    @classmethod
    def _of_portable(cls, found: Portable, space: InputSchema, labels: list[Label]) -> Self:
        places = list(range(max(len(found.ensemble.initial_scores), 2)))
        label_type = {str: "string", bool: "boolean"}.get(type(labels[0]) if labels else float)
        labels = labels if label_type else [float(label) for label in labels or places]
        if len(labels) != len(places):
            raise InputError(f"The model has {len(places)} outputs, but the classes {labels}.")
        return cls(Classes(labels, places, label_type or "double", {}), found.ensemble, space)

    @classmethod
    def _of_saved(cls, state: dict[str, Any], ensemble: Ensemble, space: InputSchema) -> Self:
        return cls(Classes(**state["classes"]), ensemble, space)


class HistBoostClassifier(TreeEstimator, ClassParams, ClassLossParams, ProbabilisticClassifier):
    """Gradient-boosted trees for classification. `explainParams()` lists the keyword arguments."""

    _label_summary = ClassWeights
    _model_class = HistBoostClassificationModel

    def _goal(self, source: TrainingInput, dataset: Dataset, stats: DatasetStats) -> Goal:
        classes, labels = self._classes_of(source, stats)
        self._thresholds(len(classes.labels), classes.trained)
        factors = class_weights(self._value("classWeights"), classes, stats.labels.by_label)
        objective = Objective.of_classes(
            labels, factors, dataset, stats, self._prior(source, stats.width)
        )
        if stats.has_offsets and len(objective.initial_scores) > 1:
            raise InputError("offsetCol needs two classes: it would shift all of more alike.")
        if function := self._loss_function():
            objective = objective.by_function(function)
        return Goal(objective, partial(HistBoostClassificationModel, classes))

    def _classes_of(
        self, source: TrainingInput, stats: DatasetStats
    ) -> tuple[Classes, list[Label]]:
        """With the labels of those that have outputs, as they are read."""
        seen = sorted(stats.labels.by_label)
        if self._initial_model is None:
            return find_classes(seen, stats.rows, source.label), seen
        classes = self._initial_model._classes
        classes.check_codes(source.label.field.name, source.label.attribute.get("vals", ()))
        known = [classes.labels[place] for place in classes.trained]
        labels: list[Label] = [own if isinstance(own, str) else float(own) for own in known]
        for label in (label for label in seen if label not in labels):
            raise InputError(
                f"Label column '{source.label.field.name}' has {label!r}, which is not among the "
                f"classes that the initial model was trained on: {known[:20]}."
            )
        return classes, labels


def class_weights(
    given: str | list[float] | dict[str, float] | None,
    classes: Classes,
    totals: dict[Label, Fraction],
) -> list[float]:
    """Empty where all are 1."""
    if not given:
        return []
    if isinstance(given, str):
        mean = sum(totals.values(), Fraction()) / len(totals)
        given = [float(mean / totals.get(label, mean)) for label in classes.labels]
    elif isinstance(given, dict):
        by_place = {_place(key, classes.labels): factor for key, factor in given.items()}
        given = [by_place.get(place, 1.0) for place in range(len(classes.labels))]
    if len(given) != len(classes.labels):
        raise InputError(
            f"classWeights has {len(given)} values, for {len(classes.labels)} classes."
        )
    return [given[place] for place in classes.trained]


def _place(key: str, labels: list[Label]) -> int:
    with suppress(ValueError):
        return labels.index(key if isinstance(labels[0], str) else json.loads(key))
    raise InputError(f"classWeights has '{key}', which is not among the classes {labels[:20]}.")
