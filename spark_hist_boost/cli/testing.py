"""The metrics of a model's test rows: which suit the model, and their values."""

from contextlib import suppress
from typing import Any

from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import as_array, column
from spark_hist_boost.cli.job import say, warn
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.evaluation import HistBoostEvaluator
from spark_hist_boost.ml.trees.ranking import HistBoostRankingModel
from spark_hist_boost.spark.failures import blaming_input

_OF_CLASSES = ["logloss", "accuracy", "error"]
# By `Task.kind`. A grid is judged by the first, unless the params name a metric or a loss.
_USUAL = {
    "binary": ["auc", "aucpr", *_OF_CLASSES],
    "multiclass": _OF_CLASSES,
    "regression": ["rmse", "mae", "r2"],
    "ranking": ["ndcg@10", "ndcg@5", "ndcg@1"],
    "survival": ["concordance"],
}
_KIND_OF_LINK = {"labels": "binary", "aft": "survival", "cox": "survival"}
READ_COLUMNS = (  # the params that an evaluator takes over from the model
    *("labelCol", "weightCol", "groupCol", "censorCol"),
    *("predictionCol", "probabilityCol", "quantilesCol", "intervalCol"),
)
_MAX_TARGETS = 10  # Each takes a pass over the test rows for each metric.


def metric_names(stage: Any, kind: str | None = None) -> list[str]:
    """Return the metrics in `metricName`, then that of the loss, then the task's usual ones.

    `kind` is the `Task.kind`, which a fitted model tells itself.
    """
    asked, loss = stage._value("metricName") or [], stage._value("lossType")
    names = [*([asked] if isinstance(asked, str) else asked), "mae" if loss == "absolute" else loss]
    names += [*_USUAL[kind or _kind_of(stage)], stage._value("coverage") and "coverage"]
    return list(filter(_can_be_evaluated, dict.fromkeys(names)))


def evaluator_for(stage: Any, name: str) -> HistBoostEvaluator:
    """Return the evaluator of one metric, for the columns and the loss of an estimator or model."""
    # Of several quantiles the metric is the mean loss, and of one it is the prediction's.
    taken = {*READ_COLUMNS, "alpha", "huberDelta", "variancePower"}
    taken.remove("alpha" if stage._value("quantileProbabilities") else "quantilesCol")
    params = {param: value for param in taken if (value := stage._value(param))}
    return HistBoostEvaluator(metricName=name, **params)


def evaluate(model: Any, scored: DataFrame, name: str) -> float:
    """Return one metric of the rows that the model has scored, or raise InputError."""
    with blaming_input("cannot compute it"):
        return evaluator_for(model, name).evaluate(scored)


def measure(model: Any, scored: DataFrame, warnings: list[str]) -> dict[str, float]:
    """Return and print all metrics. One that fails, such as AUC on one class, becomes a warning."""
    metrics = {}
    for name in metric_names(model):
        try:
            metrics[name] = evaluate(model, scored, name)
        except InputError as error:
            warnings.append(warn(f"no test {name}: {error}"))
    if metrics:
        say(f"Test: {_in_words(metrics)}")
    return metrics


def measure_targets(
    model: Any, scored: DataFrame, targets: list[str]
) -> dict[str, dict[str, float]]:
    """Return and print the metrics of the first few targets, whose scales may differ widely."""
    label = model._value("labelCol")
    outputs = filter(None, map(model._value, ("predictionCol", "probabilityCol")))
    arrays = {name: vector_to_array(column(name)) for name in outputs}
    arrays[label] = as_array(column(label), scored)
    by_target: dict[str, dict[str, float]] = {}
    for index, target in enumerate(targets[:_MAX_TARGETS]):
        rows = scored.withColumns({name: F.slice(arrays[name], index + 1, 1) for name in arrays})
        metrics = by_target[target] = {}
        for name in metric_names(model):
            with suppress(InputError):  # A rare label may have one class only, and so no AUC.
                metrics[name] = evaluate(model, rows, name)
        say(f"  {target}: {_in_words(metrics)}")
    return by_target


def _kind_of(model: Any) -> str:
    if isinstance(model, HistBoostRankingModel):
        return "ranking"
    if model._link.kind == "classes":
        return "binary" if len(model.trainedClasses) == 2 else "multiclass"
    return _KIND_OF_LINK.get(model._link.kind, "regression")


def _can_be_evaluated(name: str | None) -> bool:
    """Some losses have no metric of their name, and survival's are known only within a fit."""
    try:
        return bool(name and HistBoostEvaluator(metricName=name))
    except InputError:
        return False


def _in_words(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())
