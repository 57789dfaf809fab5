"""jobs/train.py: train, test, and save the model with its metrics."""

import json
import time
from collections.abc import Sequence
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession

import spark_hist_boost
from spark_hist_boost.cli.console import say, showing_progress
from spark_hist_boost.cli.job import exit_code_of, start_spark
from spark_hist_boost.cli.options import TrainOptions, parse_train_options
from spark_hist_boost.cli.preparing import Prepared, prepared
from spark_hist_boost.cluster.storage import HadoopPath, replacing
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.classification import HistBoostClassifier
from spark_hist_boost.ml.evaluation import HistBoostEvaluator
from spark_hist_boost.ml.logistic import FetchPushLogisticRegression
from spark_hist_boost.ml.regression import HistBoostRegressor

_OUTPUT_PARAMS = ("predictionCol", "rawPredictionCol", "probabilityCol", "predictedLabelCol")
_EVALUATOR_PARAMS = ("labelCol", "weightCol", "predictionCol", "probabilityCol")


def main(argv: Sequence[str]) -> int:
    def job() -> None:
        options = parse_train_options(argv)
        train(start_spark("train"), options)

    return exit_code_of(job)


def train(spark: SparkSession, options: TrainOptions) -> None:
    if "labelCol" in options.set:
        raise InputError("name the label with --label, not with labelCol")
    # A wrong param fails before any data is read.
    _estimator_class(options.algorithm, options.task)(**options.set)
    folder = HadoopPath(spark, options.output)
    with (
        replacing(folder, ["model", "metrics.json"], options.overwrite) as scratch,
        prepared(spark, options) as data,
    ):
        estimator = make_estimator(data, options.set, options.algorithm)
        started = time.monotonic()
        with showing_progress():
            model = estimator.fit(data.train)
        seconds = time.monotonic() - started
        record = _record(data, estimator, model, seconds)
        PipelineModel([model]).save(str(scratch / "model"))
        (scratch / "metrics.json").write_text(json.dumps(record, indent=2) + "\n")
    say(f"Wrote {folder / 'model'} and {folder / 'metrics.json'}")


def _estimator_class(algorithm: str, task: str | None) -> Any:
    if algorithm == "logistic":
        if task == "regression":
            raise InputError("--algorithm logistic predicts classes, but the task is regression")
        return FetchPushLogisticRegression
    return HistBoostRegressor if task == "regression" else HistBoostClassifier


def make_estimator(data: Prepared, params: dict[str, Any], algorithm: str = "trees") -> Any:
    estimator = _estimator_class(algorithm, data.task.name)(**(data.column_params | params))
    taken = {name.lower() for name in data.train.columns}
    for param, name in _values(estimator, _OUTPUT_PARAMS).items():
        if name.lower() in taken:
            raise InputError(
                f"the data has a column {name!r}, where the model writes its output: "
                f"pass --set {param}=ANOTHER_NAME"
            )
        if not name and param in _EVALUATOR_PARAMS:
            raise InputError(f"{param} cannot be empty: the test metrics read that column")
    return estimator


def _values(stage: Any, names: Sequence[str]) -> dict[str, Any]:
    defined = (name for name in names if stage.hasParam(name) and stage.isDefined(name))
    return {name: stage.getOrDefault(name) for name in defined}


def _record(data: Prepared, estimator: Any, model: Any, seconds: float) -> dict[str, Any]:
    """The content of metrics.json."""
    summary = model.summary
    say(f"Trained in {seconds:.1f} s on {', then '.join(summary.transports)}")
    return {
        "rows": data.row_counts,
        "test": _test_metrics(data, estimator, model),
        "task": data.task.name,
        **({"classes": list(model.classes)} if data.task.is_classification else {}),
        "format": data.format,
        "params": _values(estimator, [param.name for param in estimator.params]),
        "training": {
            "seconds": seconds,
            "secondsByPhase": summary.secondsByPhase,
            "transports": summary.transports,
            "rounds": summary.rounds,
            "bytesMoved": summary.bytesMoved,
            "objectiveHistory": summary.objectiveHistory,
        },
        "version": spark_hist_boost.__version__,
    }


def _test_metrics(data: Prepared, estimator: Any, model: Any) -> dict[str, float]:
    evaluator = HistBoostEvaluator(**_values(estimator, _EVALUATOR_PARAMS))
    scored = model.transform(data.test).persist()
    metrics = {}
    try:
        for name in data.task.metrics:
            try:
                metrics[name] = evaluator.setParams(metricName=name).evaluate(scored)
            except InputError as undefined:  # such as AUC on one class: not worth the model
                say(f"Warning: no test {name}: {undefined}")
    finally:
        scored.unpersist()
    say("Test: " + ", ".join(f"{name} {value:.6g}" for name, value in metrics.items()))
    return metrics
