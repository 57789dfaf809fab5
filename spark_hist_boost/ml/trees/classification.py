"""Boosted trees for two or more classes.

A model's classes are all the labels that its probability vector covers. Only those that had
training rows have scores: one for two classes (the log-odds), and otherwise one each (a softmax).
"""

import json
from contextlib import suppress
from fractions import Fraction

import numpy as np
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import ClassWeights, Label, check_labels
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.classification import LogisticLoss
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.loss import NOT_BINARY, Loss
from spark_hist_boost.losses.stacked import PerTarget
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.params import ClassParams
from spark_hist_boost.ml.training_input import TrainingInput, find_classes
from spark_hist_boost.ml.trees.estimator import TreeEstimator
from spark_hist_boost.ml.trees.loss_params import ClassLossParams
from spark_hist_boost.ml.trees.model import TreeModel
from spark_hist_boost.serving.classes import Classes, Labels
from spark_hist_boost.serving.links import Link
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.formats.portable import Portable, Task
from spark_hist_boost.trees.train.objective import Objective


class HistBoostClassificationModel(
    TreeModel, FittedClassifier, ClassLossParams, ProbabilisticClassificationModel
):
    """The model that `HistBoostClassifier` fits.

    `transform` adds the columns `rawPrediction`, `probability` and `prediction` to a DataFrame.
    `scoreLocal` and the `predict` methods give the same numbers without Spark.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostClassifier
    >>> rows = spark.range(100).selectExpr("id as x", "int(id >= 50) as label")
    >>> model = HistBoostClassifier(featuresCols=["x"], maxIter=5).fit(rows)
    >>> model.transform(rows).columns
    ['x', 'label', 'rawPrediction', 'probability', 'prediction']
    >>> model.predict([80])
    1.0
    """

    def _task(self) -> Task:
        if isinstance(classes := self._classes, Labels):
            return classes.task
        if len(classes.trained) == 1:
            raise InputError("The model was trained on one class, and other libraries need two.")
        return "binary" if classes.share(self._model.outputs) else "multiclass"

    @staticmethod
    def _imported_link(imported: Portable, labels: list[Label]) -> Link:
        if imported.targets > 1:
            return Labels(imported.targets)
        indices = list(range(max(len(imported.ensemble.initial_scores), 2)))
        if labels and type(labels[0]) in (str, bool):
            label_type = "string" if isinstance(labels[0], str) else "boolean"
        else:
            label_type, labels = "double", [float(label) for label in labels or indices]
        if len(labels) != len(indices):
            raise InputError(f"The model has {len(indices)} outputs, but the classes {labels}.")
        return Classes(labels, indices, label_type, {})


class HistBoostClassifier(TreeEstimator, ClassParams, ClassLossParams, ProbabilisticClassifier):
    """Gradient-boosted trees for two or more classes.

    Labels may be whole numbers, booleans or strings, or a vector of several labels that are 0 or 1
    each. Features may be missing or categorical.

    Parameters
    ----------
    **params
        Any of the params that `explainParams()` lists. Most fits set `featuresCols` (or
        `featuresCol`) and `labelCol`, and tune `maxIter`, `stepSize` and `maxLeaves`.
        `classWeights` reweights the classes.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostClassifier
    >>> rows = spark.range(100).selectExpr("id as age", "if(id < 30, 'no', 'yes') as bought")
    >>> model = HistBoostClassifier(featuresCols=["age"], labelCol="bought", maxIter=9).fit(rows)
    >>> model.classes
    ['no', 'yes']
    >>> model.transform(rows).where("prediction = 1").count()
    70
    """

    _label_summary = ClassWeights
    _takes_targets = True
    _model_class = HistBoostClassificationModel

    def _build_objective(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        self._check_initial_labels(source.schema.targets)
        if source.schema.targets:
            return self._objective_of_labels(source, rows, stats, prior)
        classes, labels = self._find_classes(source, stats)
        self._check_thresholds(classes)
        factors = _class_weights(self._value("classWeights"), classes, stats.labels.by_label)
        objective = Objective.of_classes(labels, factors, rows, stats, prior)
        if stats.has_offsets and len(objective.initial_scores) > 1:
            raise InputError("offsetCol needs two classes: it would shift all of more alike.")
        function = self._loss_function()
        return objective.by_function(function) if function else objective

    def _model_link(self, source: TrainingInput, stats: DatasetStats, loss: Loss) -> Link:
        if targets := source.schema.targets:
            return Labels(targets, source.target_names)
        return self._find_classes(source, stats)[0]

    def _objective_of_labels(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        """Return the objective of vectors of labels, which are 0 or 1 each."""
        targets, column = source.schema.targets, source.schema.label_column
        for labels in filter(None, (stats.labels, stats.validation_labels)):
            check_labels(labels, [NOT_BINARY], column, "a classifier of several labels")
        if self._value("classWeights"):
            raise InputError("classWeights does not apply to several labels. Set thresholds.")
        self._check_thresholds(Labels(targets))
        loss: Loss = PerTarget.of(LogisticLoss(), targets)
        if function := self._loss_function():
            loss = PythonLoss(function, loss).probed(np.eye(2, targets), targets)
        return Objective.of_numbers(loss, rows, stats, prior)

    def _check_initial_labels(self, targets: int) -> None:
        if self._initial_model is not None:
            link = self._initial_model._link
            if (had := link.count if isinstance(link, Labels) else 0) != targets:
                was, now = (f"a vector of {n} labels" if n else "one class" for n in (had, targets))
                raise InputError(f"The initial model predicts {was}, but this fit is for {now}.")

    def _find_classes(
        self, source: TrainingInput, stats: DatasetStats
    ) -> tuple[Classes, list[Label]]:
        """Return the classes, and the labels of those with scores as strings or floats."""
        seen = sorted(stats.labels.by_label)
        if self._initial_model is None:
            return find_classes(seen, stats.rows, source.label), seen
        classes = self._initial_model._classes
        classes.check_codes(source.label.field.name, source.label.attribute.get("vals", ()))
        known = [classes.labels[index] for index in classes.trained]
        labels: list[Label] = [label if isinstance(label, str) else float(label) for label in known]
        if new := [label for label in seen if label not in labels]:
            raise InputError(
                f"Label column '{source.label.field.name}' has {new[0]!r}, which is not among the "
                f"classes that the initial model was trained on: {known[:20]}."
            )
        return classes, labels


def _class_weights(
    given: str | list[float] | dict[str, float] | None,
    classes: Classes,
    totals: dict[Label, Fraction],
) -> list[float]:
    """Return the `classWeights` of the classes that have scores, or [] if none are given."""
    if not given:
        return []
    if isinstance(given, str):  # "balanced"
        mean = sum(totals.values(), Fraction()) / len(totals)
        given = [float(mean / totals.get(label, mean)) for label in classes.labels]
    elif isinstance(given, dict):
        by_index = {_class_index(key, classes.labels): factor for key, factor in given.items()}
        given = [by_index.get(index, 1.0) for index in range(len(classes.labels))]
    if len(given) != len(classes.labels):
        raise InputError(
            f"classWeights has {len(given)} values, for {len(classes.labels)} classes."
        )
    return [given[index] for index in classes.trained]


def _class_index(key: str, labels: list[Label]) -> int:
    """Find the class that a key of `classWeights` names. Numbers and booleans come as JSON."""
    with suppress(ValueError):
        return labels.index(key if isinstance(labels[0], str) else json.loads(key))
    raise InputError(f"classWeights has '{key}', which is not among the classes {labels[:20]}.")
