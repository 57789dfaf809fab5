"""`HistBoostEvaluator`: which columns a metric reads, and the labels in the model's terms.

The passes over those columns are in `measuring.py`.
"""

from functools import partial
from typing import Any

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import NO_CLASS
from spark_hist_boost.losses.metrics import CLASS_METRICS, R2, ndcg_metric, ndcg_positions
from spark_hist_boost.losses.regression import QuantileLoss, RegressionLoss, regression_losses
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import ResolvedColumn, find_column, is_finite, require_batch
from spark_hist_boost.ml.measuring import COVERAGE, AnyMetric, Concordance, Measurement
from spark_hist_boost.ml.params import KeywordParams, declare_param
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.trees.loss_params import NDCG, LossShapes, is_among, regression_metrics
from spark_hist_boost.spark.session import runner_for


def _named_metrics(losses: dict[str, RegressionLoss]) -> dict[str, AnyMetric]:
    others: list[AnyMetric] = [R2, COVERAGE, Concordance()]
    return {**CLASS_METRICS, **regression_metrics(losses), **{one.name: one for one in others}}


def _metric_names() -> list[str]:
    return [*_named_metrics(regression_losses()), NDCG]


def _metric_name(value: Any) -> str:
    if isinstance(value, str) and is_among(value, _metric_names()):
        return value
    raise ValueError("one of " + ", ".join(map(repr, _metric_names())))


class HistBoostEvaluator(KeywordParams, LossShapes, Saveable, Evaluator):
    """Score a model's output against labels that are numbers, booleans or strings.

    It takes the output of this package's models and of MLlib's, and works in `CrossValidator`.

    Parameters
    ----------
    metricName : str, default "auc"
        - "auc", "aucpr": the exact area under the ROC curve, and the average precision. They need
          exactly two distinct labels, and the later of the model's `classes` is the positive one.
        - "logloss": the mean negative logarithm of the label's probability.
        - "accuracy", "error": the share of rows that are predicted right, or wrong.
        - "rmse", "mae", "r2": the usual metrics for numeric labels.
        - "quantile", "huber": the mean loss, under `alpha` or `huberDelta`.
        - "poisson", "gamma", "tweedie": the mean deviance, the last under `variancePower`.
        - "ndcg@K", such as "ndcg@10": the mean NDCG of the queries in `groupCol`.
        - "coverage": the share of the labels that lie within `intervalCol`, ends included.
        - "concordance": Harrell's exact index for survival, of `labelCol` and `censorCol`.
    **params
        `labelCol`, `predictionCol`, `probabilityCol`, `weightCol` and the params named above.
        `explainParams()` describes them.

    Notes
    -----
    The classes come from the metadata that a classification model puts on its output. Without
    that metadata, as with MLlib's models, the labels must be class indices.

    If `labelCol` holds vectors, a metric is of all entries together, but "r2" is the targets' mean.
    For a model of several quantiles, "quantile" is the mean of their losses, unless `alpha` is set.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostEvaluator
    >>> scored = spark.createDataFrame([(1.0, 1.5), (4.0, 3.0)], ["label", "prediction"])
    >>> HistBoostEvaluator(metricName="mae").evaluate(scored)
    0.75
    >>> rows = [(1, 1, 2.0), (2, 1, 5.0), (3, 0, 4.0), (4, 0, 6.0)]
    >>> scored = spark.createDataFrame(rows, ["label", "censor", "prediction"])
    >>> HistBoostEvaluator(metricName="concordance").evaluate(scored)
    0.8
    """

    metricName = declare_param(
        "auc",
        _metric_name,
        f"The metric to compute: {', '.join(_metric_names())}. The default suits two classes, so "
        "change it for more classes, regression, ranking and survival.",
    )
    labelCol = declare_param(
        "label", validators.text, "The column of true labels. Use the estimator's labelCol."
    )
    predictionCol = declare_param(
        "prediction",
        validators.text,
        "The model's column of predictions, which most metrics read.",
    )
    probabilityCol = declare_param(
        "probability",
        validators.text,
        "The model's column of probability vectors, which auc, aucpr and logloss read.",
    )
    quantilesCol = declare_param(
        "quantiles",
        validators.text,
        "The model's column of several quantiles, which the metric quantile reads if it exists.",
    )
    quantileProbabilities = declare_param(
        None,
        validators.probabilities,
        "Which quantiles quantilesCol holds. Set it only if the column's metadata does not say.",
    )
    intervalCol = declare_param(
        "interval", validators.text, "The model's column of intervals, which coverage reads."
    )
    censorCol = declare_param(
        "censor",
        validators.text,
        "The column that is 1 where the event was seen and else 0, which concordance reads.",
    )
    predictionType = declare_param(
        None,
        validators.one_of("time", "hazard"),
        "For concordance, whether a larger prediction means a later event ('time') or an earlier "
        "one ('hazard'). The default is 'time', unless the column's metadata says that a Cox model "
        "wrote it.",
    )
    groupCol = declare_param(
        "group", validators.text, "The column of query ids, which only ndcg reads."
    )
    weightCol = declare_param(
        None,
        validators.text,
        "The column of row weights. Set it for a weighted metric. Rows of weight 0 are left out.",
    )

    def isLargerBetter(self) -> bool:
        """Return whether a tuner should maximise the metric."""
        return self._metric().larger_is_better

    def _metric(self) -> AnyMetric:
        name = self._value("metricName")
        return _named_metrics(self._regression_losses()).get(name) or ndcg_metric(name)

    def _evaluate(self, dataset: DataFrame) -> float:
        require_batch(dataset, "evaluate")
        measurement, columns = self._plan(dataset)
        rows = dataset.select([column.alias(param) for param, column in columns.items()])
        if "groupCol" in columns:
            rows = rows.repartition("groupCol").sortWithinPartitions("groupCol")
        names = {param: self._value(param) for param in columns}
        with runner_for(dataset.sparkSession) as runner:
            return runner.run_once(partial(measurement.run, rows, names, runner), None)

    def _plan(self, dataset: DataFrame) -> tuple[Measurement, dict[str, Column]]:
        """Return what to measure, and the columns by their params: label, output, any others."""
        metric, levels = self._metric(), self._quantile_levels(dataset)
        param = "probabilityCol" if metric.reads == "probabilities" else "predictionCol"
        param = "quantilesCol" if levels else "intervalCol" if metric is COVERAGE else param
        output, label = (find_column(dataset, self, name) for name in (param, "labelCol"))
        needs_number = isinstance(metric, Concordance) or bool(ndcg_positions(metric.name))
        if param in ("quantilesCol", "intervalCol"):
            values = label.plain("Label column", text=False), output.numbers(param)
        elif _is_vector(label) and not needs_number:
            values = label.numbers("Label column"), output.numbers(param)
        elif metric.reads == "probabilities":
            values = _comparable_label(label, output, metric), _probabilities(output)
        else:
            predictions = output.plain("Prediction column", text=False)
            values = _comparable_label(label, output, metric), predictions
        columns = dict(zip(("labelCol", param), values, strict=True))
        if self._value("weightCol"):
            weight = find_column(dataset, self, "weightCol")
            columns["weightCol"] = weight.plain("Weight column", text=False)
        if ndcg_positions(metric.name):
            columns["groupCol"] = find_column(dataset, self, "groupCol").hashed()
        if isinstance(metric, Concordance):
            censor = find_column(dataset, self, "censorCol")
            columns["censorCol"] = censor.plain("Censor column", text=False)
            default = "hazard" if _our_metadata(output).get("task") == "cox" else "time"
            metric = Concordance((self._value("predictionType") or default) == "hazard")
        return Measurement(metric, tuple(levels)), columns

    def _quantile_levels(self, dataset: DataFrame) -> list[float]:
        """Return the probabilities of `quantilesCol`, or none if the metric is not to read it."""
        if self._value("metricName") != QuantileLoss.name:
            return []
        if given := self._value("quantileProbabilities"):
            return given
        is_asked_for = self.isSet("quantilesCol")
        if not is_asked_for and (
            self.isSet("alpha") or self._value("quantilesCol") not in dataset.columns
        ):
            return []
        quantiles = find_column(dataset, self, "quantilesCol")
        levels = _our_metadata(quantiles).get("quantileProbabilities", [])
        if is_asked_for and not levels:
            raise InputError(
                f"Column '{quantiles.field.name}' does not say which quantiles it holds. "
                "Set quantileProbabilities."
            )
        return levels


def _our_metadata(output: ResolvedColumn) -> dict[str, Any]:
    return output.field.metadata.get("spark_hist_boost", {})


def _is_vector(column: ResolvedColumn) -> bool:
    return isinstance(column.field.dataType, VectorUDT | types.ArrayType)


def _probabilities(output: ResolvedColumn) -> Column:
    if not isinstance(output.field.dataType, VectorUDT):
        raise output.wrong_type("Probability column", "a vector")
    return output.numbers("Probability column")


def _comparable_label(label: ResolvedColumn, output: ResolvedColumn, metric: AnyMetric) -> Column:
    """Return the label in the terms of the model's output: a number, or its class's index."""
    metadata = _our_metadata(output)
    value = label.labels(metadata.get("values"), text=metric.reads != "values")
    if classes := metadata.get("classes"):
        if label.is_text != isinstance(classes[0], str):
            raise label.wrong_type("Label column", f"like the model's class {classes[0]!r}")
        if label.is_text or metric.reads == "probabilities":
            return _class_index(value, classes)
    elif label.is_text:
        raise InputError(
            f"Label column '{label.field.name}' holds strings, but '{output.field.name}' does not "
            "list its classes. Evaluate the column as a HistBoostClassificationModel wrote it."
        )
    elif metric.reads == "probabilities":
        is_index = (value >= 0) & (value < F.size(_probabilities(output))) & (value % 1 == 0)
        return F.when(is_index, value).when(is_finite(value), float(NO_CLASS))
    return value


def _class_index(label: Column, classes: list[Any]) -> Column:
    """Return the index of the label's class: -1 if it is no class, and null if it is missing."""
    if not isinstance(classes[0], str):
        label, classes = F.when(is_finite(label), label), [float(value) for value in classes]
    return (F.call_function("array_position", F.lit(classes), label) - 1).cast("double")
