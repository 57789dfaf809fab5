"""An evaluator for every kind of label that the estimators take."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.data.labels import refuse_labels
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import UNGRADED
from spark_hist_boost.losses.metrics import ndcg_positions
from spark_hist_boost.ml import checks
from spark_hist_boost.ml.columns import Found, find_column, require_spark
from spark_hist_boost.ml.frame_metrics import PLAIN_METRICS, is_refused, mean_loss, ndcg
from spark_hist_boost.ml.loss_params import NDCG, NUMBER_METRICS, LossShapes, is_among
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.stage_params import KeywordParams, setting
from spark_hist_boost.serving.matching import find_names

_OF_PROBABILITIES = {"auc", "aucpr", "logloss"}
_OF_CLASSES = {*_OF_PROBABILITIES, "accuracy", "error"}
_LARGER_IS_BETTER = {"auc", "aucpr", "accuracy", "r2"}
_NAMES = list(dict.fromkeys([*PLAIN_METRICS, *NUMBER_METRICS, NDCG]))


def _metric_name(value: Any) -> str:
    if isinstance(value, str) and is_among(value, _NAMES):
        return value
    raise ValueError("one of " + ", ".join(map(repr, _NAMES)))


class HistBoostEvaluator(KeywordParams, LossShapes, Saveable, Evaluator):
    """Scores a model's output against labels that are numbers, booleans or strings.

    ==================  ==============  ======================================================
    metricName          reads           meaning
    ==================  ==============  ======================================================
    auc (default)       probabilityCol  area under the ROC curve, exact
    aucpr               probabilityCol  average precision
    logloss             probabilityCol  mean negative log of the label's probability
    accuracy, error     predictionCol   share of rows predicted right, or wrong
    rmse, mae, r2       predictionCol   for labels that are numbers
    quantile, huber     predictionCol   the mean loss, with `alpha` or `huberDelta`
    poisson, gamma,     predictionCol   the mean deviance; the last with `variancePower`
    tweedie
    ndcg@K              predictionCol   the mean over the queries in `groupCol`
    ==================  ==============  ======================================================

    `auc` and `aucpr` need exactly two distinct labels; the later of the model's `classes` is the
    positive one. The classes come from the metadata that a classification model puts on its
    output. Without it, as with MLlib's models, labels are class indices.
    """

    metricName = setting("auc", _metric_name, ", ".join(_NAMES))
    labelCol = setting("label", checks.text, "column of labels")
    predictionCol = setting("prediction", checks.text, "the model's column of predictions")
    probabilityCol = setting("probability", checks.text, "the model's column of probabilities")
    groupCol = setting("group", checks.text, "column of query ids, for ndcg")
    weightCol = setting(None, checks.text, "column of row weights; rows of weight 0 are left out")

    def isLargerBetter(self) -> bool:
        return self._value("metricName") in _LARGER_IS_BETTER or self._positions() is not None

    def _positions(self) -> int | None:
        return ndcg_positions(self._value("metricName"))

    def _metric(self) -> tuple[Callable[[DataFrame], float], tuple[str, ...]]:
        """With the kinds of label that it refuses."""
        name = self._value("metricName")
        if name in PLAIN_METRICS:
            return PLAIN_METRICS[name], ()
        if positions := self._positions():
            return partial(ndcg, positions), (UNGRADED,)
        loss = self._regression_losses()[name]
        return partial(mean_loss, loss), loss.refused_labels

    def _evaluate(self, dataset: DataFrame) -> float:
        require_spark(dataset, "evaluate")
        # Metrics take several passes, and the model should score the rows only once.
        rows = self._project(dataset).persist()
        try:
            self._check_values(rows)
            measure, refused = self._metric()
            weighted = rows.where(rows.weight > 0)
            self._check_labels(weighted, refused)
            return measure(weighted)
        finally:
            rows.unpersist()

    def _project(self, dataset: DataFrame) -> DataFrame:
        metric = self._value("metricName")
        if metric in _OF_PROBABILITIES:
            output = find_column(dataset, self, "probabilityCol")
            answer = _probabilities(output).alias("probabilities")
        else:
            output = find_column(dataset, self, "predictionCol")
            answer = output.plain("Prediction column", text=False).alias("prediction")
        weight = F.lit(1.0)
        if self._value("weightCol"):
            weight = find_column(dataset, self, "weightCol").plain("Weight column", text=False)
        label = _comparable_label(find_column(dataset, self, "labelCol"), output, metric)
        selected = [label.alias("label"), answer, weight.alias("weight")]
        if self._positions():
            selected.append(find_column(dataset, self, "groupCol").hashed().alias("group"))
        return dataset.select(selected)

    def _check_values(self, rows: DataFrame) -> None:
        is_sound = {"labelCol": _is_finite(rows.label)}
        if "probabilities" in rows.columns:
            is_sound["probabilityCol"] = F.forall("probabilities", _is_finite)
        else:
            is_sound["predictionCol"] = _is_finite(rows.prediction)
        if "group" in rows.columns:
            is_sound["groupCol"] = rows.group.isNotNull()
        is_sound["weightCol"] = _is_finite(rows.weight) & (rows.weight >= 0)
        total, weighted, *sound = rows.agg(
            F.count("*"), F.count_if(rows.weight > 0), *map(F.count_if, is_sound.values())
        ).collect()[0]
        for param, count in zip(is_sound, sound, strict=True):
            if count < total:
                faults = "null, negative" if param == "weightCol" else "null"
                raise InputError(
                    f"{param} '{self._value(param)}' is {faults} or not finite "
                    f"in {total - count:,} of {total:,} rows."
                )
        if not weighted:
            raise InputError("There are no rows with a weight above 0 to evaluate.")

    def _check_labels(self, rows: DataFrame, refused: tuple[str, ...]) -> None:
        counts = {kind: rows.where(is_refused(kind, rows.label)).count() for kind in refused}
        user = f"metricName='{self._value('metricName')}'"
        refuse_labels(Counter(counts), refused, self._value("labelCol"), user)


def _probabilities(output: Found) -> Column:
    if not isinstance(output.field.dataType, VectorUDT):
        raise output.wrong_type("Probability column", "a vector")
    return F.when(output.column.isNotNull(), vector_to_array(output.column))


def _comparable_label(label: Found, output: Found, metric: str) -> Column:
    """The label in the terms of the model's output: a number, or the index of its class."""
    value = label.plain("Label column", text=metric in _OF_CLASSES)
    ours = output.field.metadata.get("spark_hist_boost", {})
    trained, given = ours.get("values"), label.attribute.get("vals")
    if trained and given and given != trained and not label.is_text:  # from another indexer
        codes = [-1.0 if code is None else float(code) for code in find_names(given, trained)]
        value = F.get(F.lit(codes), F.when(_is_finite(value), value).cast("int"))
    if classes := ours.get("classes"):
        if label.is_text != isinstance(classes[0], str):
            raise label.wrong_type("Label column", f"like the model's class {classes[0]!r}")
        if label.is_text or metric in _OF_PROBABILITIES:
            return _class_index(value, classes)
    elif label.is_text:
        raise InputError(
            f"Label column '{label.field.name}' holds strings, but '{output.field.name}' does not "
            "list its classes. Evaluate the column as a HistBoostClassificationModel wrote it."
        )
    elif metric in _OF_PROBABILITIES:
        is_index = (value >= 0) & (value < F.size(_probabilities(output))) & (value % 1 == 0)
        return F.when(is_index, value).when(_is_finite(value), -1.0)
    return value


def _is_finite(number: Column) -> Column:
    return F.abs(number) < float("inf")  # Spark orders NaN above infinity


def _class_index(label: Column, classes: list[Any]) -> Column:
    """-1 for a label that is no class, and null for a missing one."""
    if not isinstance(classes[0], str):
        label, classes = F.when(_is_finite(label), label), [float(value) for value in classes]
    return (F.call_function("array_position", F.lit(classes), label) - 1).cast("double")
