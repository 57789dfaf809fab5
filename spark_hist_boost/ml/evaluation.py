"""An evaluator for every kind of label that the estimators take.

Metrics of a scored DataFrame, in Spark SQL. `losses/metrics.py` has them for arrays.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from spark_hist_boost.data.labels import refuse_labels
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import NEGATIVE, TOP_GRADE, UNGRADED, ZERO, Loss
from spark_hist_boost.losses.metrics import LEAST_MEAN, LEAST_PROBABILITY, ndcg_positions
from spark_hist_boost.losses.regression import HuberLoss, QuantileLoss, TweedieLoss
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import ResolvedColumn, find_column, require_spark
from spark_hist_boost.ml.loss_params import NDCG, NUMBER_METRICS, LossShapes, is_among
from spark_hist_boost.ml.params import KeywordParams, setting
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.serving.schema import find_names

# The metrics read `label`, `weight`, either `prediction` or `probabilities`, and perhaps `group`.
# Where they read `probabilities`, `label` is an index into it, or -1 if the model lacks the class.

_SCORE_RANGES = 4096


def _mean(rows: DataFrame, value: Column) -> float:
    return rows.agg(F.sum(value * F.col("weight")) / F.sum("weight")).collect()[0][0]


def _accuracy(rows: DataFrame) -> float:
    return _mean(rows, (rows.label == rows.prediction).cast("double"))


def _logloss(rows: DataFrame) -> float:
    probability = F.get(rows.probabilities, rows.label.cast("int"))
    return _mean(rows, -F.log(F.greatest(probability, F.lit(LEAST_PROBABILITY))))


def _squared_error(rows: DataFrame) -> float:
    return _mean(rows, F.pow(rows.label - rows.prediction, 2))


def _r2(rows: DataFrame) -> float:
    error = _squared_error(rows)
    if rows.select("label").distinct().limit(2).count() == 1:
        return float(error == 0)  # there is no variance to explain
    return 1 - error / _mean(rows, F.pow(rows.label - _mean(rows, rows.label), 2))


def _positive_class(rows: DataFrame) -> int:
    present = [int(row.label) for row in rows.select("label").distinct().limit(3).collect()]
    if min(present) < 0:
        raise InputError("auc and aucpr cannot rank rows whose label is no class of the model.")
    if len(present) != 2:
        found = "only one" if len(present) == 1 else "more than two"
        raise InputError(
            f"auc and aucpr need two distinct labels, and the rows have {found}. "
            "Use logloss or accuracy."
        )
    return max(present)


def _curve(rows: DataFrame) -> DataFrame:
    """A row for each distinct score, with the weight of the `hits` and `misses` that have this
    score, and of those that have it or a higher one (`all_hits`, `all_misses`).

    The running sums are taken within ranges of scores, so that no task sorts all the rows.
    """
    positive = _positive_class(rows)
    score = rows.probabilities[positive]
    points = rows.groupBy(F.floor(score * _SCORE_RANGES).alias("range"), score.alias("score")).agg(
        F.sum(F.when(rows.label == positive, rows.weight).otherwise(0.0)).alias("hits"),
        F.sum(F.when(rows.label != positive, rows.weight).otherwise(0.0)).alias("misses"),
    )
    # One partition for the few ranges. Naming it spares the user Spark's warning on such windows.
    higher_ranges = (
        Window.partitionBy(F.col("range") >= 0)
        .orderBy(F.desc("range"))
        .rowsBetween(Window.unboundedPreceding, -1)
    )
    offsets = points.groupBy("range").agg(
        *(
            F.coalesce(F.sum(F.sum(kind)).over(higher_ranges), F.lit(0.0)).alias(f"{kind}_above")
            for kind in ("hits", "misses")
        )
    )
    within_range = Window.partitionBy("range").orderBy(F.desc("score"))
    return points.join(F.broadcast(offsets), "range").withColumns(
        {
            f"all_{kind}": F.col(f"{kind}_above") + F.sum(kind).over(within_range)
            for kind in ("hits", "misses")
        }
    )


def _auc(rows: DataFrame) -> float:
    curve = _curve(rows)
    ordered_pairs = F.sum(curve.misses * (curve.all_hits - curve.hits / 2))  # a tie counts half
    return curve.agg(ordered_pairs / (F.sum("hits") * F.sum("misses"))).collect()[0][0]


def _average_precision(rows: DataFrame) -> float:
    curve = _curve(rows)
    precision = curve.all_hits / (curve.all_hits + curve.all_misses)
    return curve.agg(F.sum(curve.hits * precision) / F.sum("hits")).collect()[0][0]


def mean_loss(loss: Loss, rows: DataFrame) -> float:
    """Of the quantile loss, Huber's or a Tweedie loss: for the last, the deviance."""
    error = rows.prediction - rows.label
    if isinstance(loss, QuantileLoss):
        return _mean(rows, error * ((error >= 0).cast("double") - loss.level))
    if isinstance(loss, HuberLoss):
        slope = F.least(F.abs(error), F.lit(loss.delta))
        return _mean(rows, slope * (F.abs(error) - slope / 2))
    assert isinstance(loss, TweedieLoss)
    mean = F.when(rows.prediction > 0, rows.prediction).otherwise(LEAST_MEAN)
    return 2 * _mean(rows, _half_deviance(rows.label, mean, loss.power))


def _half_deviance(label: Column, mean: Column, power: float) -> Column:
    if power == 1:
        return F.when(label > 0, label * F.log(label / mean)).otherwise(0.0) - label + mean
    if power == 2:
        return F.log(mean / label) + label / mean - 1
    low, high = 1 - power, 2 - power
    return label**high / (low * high) - label * mean**low / low + mean**high / high


def ndcg(positions: int, rows: DataFrame) -> float:
    def discount(order: str) -> Column:
        position = F.row_number().over(Window.partitionBy("group").orderBy(F.desc(order)))
        return F.when(position <= positions, 1 / F.log2(position + 1)).otherwise(0.0)

    placed = rows.withColumns({"own": discount("prediction"), "ideal": discount("label")})
    shared = F.avg("own").over(Window.partitionBy("group", "prediction"))
    gain = F.pow(2.0, "label") - 1
    queries = (
        placed.withColumn("own", shared)
        .groupBy("group")
        .agg(
            F.try_divide(F.sum(gain * F.col("own")), F.sum(gain * F.col("ideal"))).alias("ndcg"),
            F.avg("weight").alias("weight"),
        )
    )
    return _mean(queries, F.coalesce("ndcg", F.lit(1.0)))


def is_refused(kind: str, label: Column) -> Column:
    ungraded = (label % 1 != 0) | ~label.between(0, TOP_GRADE)
    return {NEGATIVE: label < 0, ZERO: label == 0, UNGRADED: ungraded}[kind]


PLAIN_METRICS: dict[str, Callable[[DataFrame], float]] = {
    "auc": _auc,
    "aucpr": _average_precision,
    "logloss": _logloss,
    "error": lambda rows: 1 - _accuracy(rows),
    "accuracy": _accuracy,
    "rmse": lambda rows: _squared_error(rows) ** 0.5,
    "mae": lambda rows: _mean(rows, F.abs(rows.label - rows.prediction)),
    "r2": _r2,
}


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
    labelCol = setting("label", validators.text, "column of labels")
    predictionCol = setting("prediction", validators.text, "the model's column of predictions")
    probabilityCol = setting("probability", validators.text, "the model's column of probabilities")
    groupCol = setting("group", validators.text, "column of query ids, for ndcg")
    weightCol = setting(
        None, validators.text, "column of row weights; rows of weight 0 are left out"
    )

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


def _probabilities(output: ResolvedColumn) -> Column:
    if not isinstance(output.field.dataType, VectorUDT):
        raise output.wrong_type("Probability column", "a vector")
    return F.when(output.column.isNotNull(), vector_to_array(output.column))


def _comparable_label(label: ResolvedColumn, output: ResolvedColumn, metric: str) -> Column:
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
