"""`HistBoostEvaluator`, which runs the metrics of `losses/metrics.py` on the executors.

Spark selects the columns and puts the labels in the model's terms. Each task then checks its Arrow
batches and returns exact sums, which the driver adds up. Most metrics take that one job. NDCG first
shuffles each query to one task. An area under a curve shuffles the distinct scores by ranges, and
each range starts from the weight of the ranges above it, so that no process sees all the scores.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.labels import count_unusual, refuse_labels
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import NO_CLASS, Truth
from spark_hist_boost.losses.metrics import (
    CLASS_METRICS,
    R2,
    AreaMetric,
    Metric,
    mean_sums,
    ndcg_metric,
    ndcg_positions,
)
from spark_hist_boost.losses.regression import RegressionLoss, regression_losses
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import ResolvedColumn, find_column, require_spark
from spark_hist_boost.ml.params import KeywordParams, declare_param
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.tree_params import NDCG, LossShapes, is_among, regression_metrics
from spark_hist_boost.serving.schema import find_names
from spark_hist_boost.spark.session import JobRunner, runner_for
from spark_hist_boost.spark.tasks import guarded

_SCORE_RANGES = 4096  # probabilities are shuffled in this many equal ranges
_ROUNDING = 1e-6  # the most by which two orders of adding up the weights differ, as a share

Batches = Iterable[pa.RecordBatch]


def _named_metrics(losses: dict[str, RegressionLoss]) -> dict[str, Metric]:
    return CLASS_METRICS | regression_metrics(losses) | {R2.name: R2}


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
    **params
        `labelCol`, `predictionCol`, `probabilityCol`, `weightCol` and the params named above.
        `explainParams()` describes them.

    Notes
    -----
    The classes come from the metadata that a classification model puts on its output. Without
    that metadata, as with MLlib's models, the labels must be class indices.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostEvaluator
    >>> scored = spark.createDataFrame([(1.0, 1.5), (4.0, 3.0)], ["label", "prediction"])
    >>> HistBoostEvaluator(metricName="mae").evaluate(scored)
    0.75
    """

    metricName = declare_param(
        "auc",
        _metric_name,
        f"The metric to compute: {', '.join(_metric_names())}. The default suits two classes, so "
        "change it for more classes, for regression and for ranking.",
    )
    labelCol = declare_param(
        "label", validators.text, "The column of true labels. Use the estimator's labelCol."
    )
    predictionCol = declare_param(
        "prediction",
        validators.text,
        "The model's column of predictions, which all metrics but auc, aucpr and logloss read.",
    )
    probabilityCol = declare_param(
        "probability",
        validators.text,
        "The model's column of probability vectors, which auc, aucpr and logloss read.",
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

    def _metric(self) -> Metric:
        name = self._value("metricName")
        return _named_metrics(self._regression_losses()).get(name) or ndcg_metric(name)

    def _evaluate(self, dataset: DataFrame) -> float:
        require_spark(dataset, "evaluate")
        metric = self._metric()
        rows = self._select(dataset, metric)
        with runner_for(dataset.sparkSession) as runner:
            return runner.run_once(partial(self._measure, metric, rows, runner), None)

    def _measure(self, metric: Metric, rows: DataFrame, runner: JobRunner) -> float:
        rows = runner.in_few_partitions(rows)
        if not isinstance(metric, AreaMetric):
            return metric.value(self._checked_totals(rows, metric).sums)
        runner.persist(rows)  # An area takes three passes, and one scoring is enough.
        return _area(metric, rows, _positive_class(self._checked_totals(rows, metric).classes))

    def _select(self, dataset: DataFrame, metric: Metric) -> DataFrame:
        """Return the columns that the metric reads, each under the name of its param."""
        if metric.reads == "probabilities":
            output = find_column(dataset, self, "probabilityCol")
            columns = [_probabilities(output).alias("probabilityCol")]
        else:
            output = find_column(dataset, self, "predictionCol")
            columns = [output.plain("Prediction column", text=False).alias("predictionCol")]
        if self._value("weightCol"):
            weight = find_column(dataset, self, "weightCol").plain("Weight column", text=False)
            columns.append(weight.alias("weightCol"))
        label = _comparable_label(find_column(dataset, self, "labelCol"), output, metric)
        columns.insert(0, label.alias("labelCol"))
        if not ndcg_positions(metric.name):
            return dataset.select(columns)
        group = find_column(dataset, self, "groupCol").hashed().alias("groupCol")
        rows = dataset.select(*columns, group)
        return rows.repartition("groupCol").sortWithinPartitions("groupCol")

    def _checked_totals(self, rows: DataFrame, metric: Metric) -> "_Totals":
        """Sum the rows in one job, and raise an InputError if any of them cannot be evaluated."""
        totals = _aggregate(rows, partial(_row_totals, metric))
        for param in rows.columns:
            if count := totals.counts[param]:
                faults = "null, negative" if param == "weightCol" else "null"
                raise InputError(
                    f"{param} '{self._value(param)}' is {faults} or not finite "
                    f"in {count:,} of {totals.counts['rows']:,} rows."
                )
        if not totals.counts["weighted"]:
            raise InputError("There are no rows with a weight above 0 to evaluate.")
        user = f"metricName='{metric.name}'"
        refuse_labels(totals.counts, metric.refused_labels, self._value("labelCol"), user)
        return totals


@dataclass
class _Totals:
    """What a task reports of its rows. Totals merge by `+`."""

    # These count all "rows", the "weighted" ones, bad values by param, and unusual labels by kind.
    counts: Counter[str] = field(default_factory=Counter)
    sums: list[Fraction] = field(default_factory=list)  # the metric's
    classes: set[int] = field(default_factory=set)  # the labels that occur, for an area

    def __add__(self, other: "_Totals") -> "_Totals":
        sums = [a + b for a, b in zip_longest(self.sums, other.sums, fillvalue=Fraction())]
        return _Totals(self.counts + other.counts, sums, self.classes | other.classes)


def _aggregate(rows: DataFrame, measure: Callable[[Batches], Iterator[_Totals]]) -> _Totals:
    """Run `measure` on every partition, and add up all that it yields."""

    def task(batches: Batches) -> Iterator[pa.RecordBatch]:
        with np.errstate(all="ignore"):
            totals = sum(measure(batch for batch in batches if len(batch)), _Totals())
        yield pa.record_batch({"totals": [pickle.dumps(totals)]})

    results = rows.mapInArrow(guarded(task), "totals binary").collect()
    return sum((pickle.loads(row.totals) for row in results), _Totals())


def _row_totals(metric: Metric, batches: Batches) -> Iterator[_Totals]:
    """Check and sum a partition's rows. Bad rows end in an error, so they are only counted."""
    for batch in _whole_queries(batches) if ndcg_positions(metric.name) else batches:
        columns = {name: _to_numpy(batch[name]) for name in batch.schema.names}
        invalid = {name: _count_invalid(name, batch[name], columns[name]) for name in columns}
        yield _Totals(Counter(invalid | {"rows": len(batch)}))
        weights = columns.get("weightCol", np.empty(0))
        if not weights.all():
            columns = {name: values[weights != 0] for name, values in columns.items()}
        labels, predictions, *_ = columns.values()  # `_select` puts these two first.
        unusual = count_unusual(labels) if metric.refused_labels else Counter()
        yield _Totals(unusual + Counter(weighted=len(labels)))
        is_refused = any(unusual[kind] for kind in metric.refused_labels)
        if is_refused or any(invalid.values()) or not len(labels):
            continue
        if isinstance(metric, AreaMetric):
            yield _Totals(classes=set(np.unique(labels).astype(int).tolist()))
            continue
        queries = run_bounds(columns["groupCol"]) if "groupCol" in columns else np.empty(0, int)
        truth = Truth(labels, columns.get("weightCol", weights), queries)
        yield _Totals(sums=metric.sums(predictions, truth))


def _whole_queries(batches: Batches) -> Batches:
    """Cut batches that are sorted by query anew, so that no query is divided between two."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        if last_start := run_bounds(_to_numpy(batch["groupCol"]))[-2]:
            yield pa.concat_batches([*held, batch[:last_start]])
            held = []
        held.append(batch[last_start:])
    if held:
        yield pa.concat_batches(held)


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Return query ids as int64, numbers as floats, and probabilities as (rows, classes)."""
    if pa.types.is_integer(column.type):
        return column.fill_null(0).to_numpy()
    if not pa.types.is_nested(column.type):
        return to_floats(column)
    lengths = column.value_lengths().fill_null(0).to_numpy()
    table = np.zeros((len(column), max(lengths.max(), 1)))  # Shorter vectors are padded with 0.
    table[np.arange(table.shape[1]) < lengths[:, None]] = to_floats(column.flatten())
    return table


def _count_invalid(param: str, column: pa.Array, values: np.ndarray) -> int:
    is_valid = np.isfinite(values) & (values >= 0) if param == "weightCol" else np.isfinite(values)
    if values.ndim > 1:
        is_valid = is_valid.all(axis=1)
    return int(np.count_nonzero(~is_valid | np.asarray(column.is_null())))


def _positive_class(classes: set[int]) -> int:
    if NO_CLASS in classes:
        raise InputError("auc and aucpr cannot rank rows whose label is no class of the model.")
    if len(classes) != 2:
        found = "only one" if len(classes) == 1 else "more than two"
        raise InputError(
            f"auc and aucpr need two distinct labels, and the rows have {found}. "
            "Use logloss or accuracy."
        )
    return max(classes)


def _area(metric: AreaMetric, rows: DataFrame, positive: int) -> float:
    """Return the exact area. The driver sees only each range's total weights."""
    score, is_positive = rows.probabilityCol[positive], rows.labelCol == positive
    weight = rows.weightCol if "weightCol" in rows.columns else F.lit(1.0)
    points = rows.where(weight > 0).select(
        F.floor(score * _SCORE_RANGES).alias("range"),
        score.alias("score"),
        F.when(is_positive, 0.0).otherwise(weight).alias("negatives"),
        F.when(is_positive, weight).otherwise(0.0).alias("positives"),
    )
    sums = [F.sum(name).alias(name) for name in ("negatives", "positives")]
    above, total = {}, np.zeros(2)
    for key, *weights in sorted(points.groupBy("range").agg(*sums).collect(), reverse=True):
        above[key], total = total, total + weights
    distinct = points.groupBy("range", "score").agg(*sums).repartition("range")
    ordered = distinct.sortWithinPartitions(F.desc("score")).drop("score")
    bounds = dict(zip(above, pairwise([*above.values(), total]), strict=True))
    totals = _aggregate(ordered, partial(_area_totals, metric, bounds, total[1]))
    if totals.counts["changed"] or totals.counts["unchanged"] != len(bounds):
        raise InputError(
            "The DataFrame is not deterministic: its scores differed between two passes. "
            "Write it out, and evaluate that."
        )
    area, mass = totals.sums
    return float(area / mass)


def _area_totals(
    metric: AreaMetric, bounds: dict[int, tuple], positives: float, batches: Batches
) -> Iterator[_Totals]:
    """Sum a partition's distinct scores, which descend, and fill whole ranges.

    For each range, `bounds` has the weights of the negative and the positive rows in all higher
    ranges, and then those with its own. A range that ends elsewhere is counted as "changed".
    """
    reached: dict[int, np.ndarray] = {}  # A range may go on in the next batch.
    for batch in batches:
        ranges = batch["range"].to_numpy()
        weights = np.array([to_floats(batch["negatives"]), to_floats(batch["positives"])])
        running = np.empty_like(weights)
        for start, stop in pairwise(run_bounds(ranges).tolist()):
            key = ranges[start]
            before = reached.get(key, bounds[key][0] if key in bounds else np.zeros(2))
            running[:, start:stop] = before[:, None] + weights[:, start:stop].cumsum(axis=1)
            reached[key] = running[:, stop - 1].copy()
        yield _Totals(sums=mean_sums(*metric.terms(weights, running, positives)))
    for key, end in reached.items():
        is_same = key in bounds and np.allclose(end, bounds[key][1], rtol=_ROUNDING, atol=0)
        yield _Totals(Counter(["unchanged" if is_same else "changed"]))


def _probabilities(output: ResolvedColumn) -> Column:
    if not isinstance(output.field.dataType, VectorUDT):
        raise output.wrong_type("Probability column", "a vector")
    return F.when(output.column.isNotNull(), vector_to_array(output.column))


def _comparable_label(label: ResolvedColumn, output: ResolvedColumn, metric: Metric) -> Column:
    """Return the label in the terms of the model's output: a number, or its class's index."""
    value = label.plain("Label column", text=metric.reads != "values")
    metadata = output.field.metadata.get("spark_hist_boost", {})
    trained, given = metadata.get("values"), label.attribute.get("vals")
    if trained and given and given != trained and not label.is_text:
        # The labels come from another StringIndexer than in training, so their codes differ.
        codes = [-1.0 if code is None else float(code) for code in find_names(given, trained)]
        value = F.get(F.lit(codes), F.when(_is_finite(value), value).cast("int"))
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
        return F.when(is_index, value).when(_is_finite(value), float(NO_CLASS))
    return value


def _is_finite(number: Column) -> Column:
    return F.abs(number) < float("inf")  # Spark orders NaN above infinity.


def _class_index(label: Column, classes: list[Any]) -> Column:
    """Return the index of the label's class: -1 if it is no class, and null if it is missing."""
    if not isinstance(classes[0], str):
        label, classes = F.when(_is_finite(label), label), [float(value) for value in classes]
    return (F.call_function("array_position", F.lit(classes), label) - 1).cast("double")
