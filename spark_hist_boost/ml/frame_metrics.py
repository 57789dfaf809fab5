"""Metrics of a scored DataFrame, in Spark SQL. `losses/metrics.py` has them for arrays."""

from collections.abc import Callable

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import NEGATIVE, TOP_GRADE, UNGRADED, ZERO, Loss
from spark_hist_boost.losses.metrics import LEAST_MEAN, LEAST_PROBABILITY
from spark_hist_boost.losses.regression import HuberLoss, QuantileLoss, TweedieLoss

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
