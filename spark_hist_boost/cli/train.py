"""The train job: fit a model, test it, and save it with its metrics and its report.

`train` shows the whole job. `preparing.py` gives it the rows, and `results.py` a scratch folder
whose files are moved into place at the end. The fit itself is an ordinary Spark ML estimator's.
"""

import json
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import Any

from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import SparkSession

import spark_hist_boost
from spark_hist_boost.cli import results
from spark_hist_boost.cli.data_checks import time_ranges
from spark_hist_boost.cli.job import exit_code_of, say, showing_progress, start_spark, warn
from spark_hist_boost.cli.options import TrainOptions, parse_train_options
from spark_hist_boost.cli.preparing import PreparedData, prepare_data
from spark_hist_boost.cli.report.page import report_page
from spark_hist_boost.cli.results import CONFIG, METRICS, MODEL, REPORT
from spark_hist_boost.cli.saved import attach_cell_format, save_model
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.classification import HistBoostClassifier
from spark_hist_boost.ml.evaluation import HistBoostEvaluator
from spark_hist_boost.ml.logistic import FetchPushLogisticRegression
from spark_hist_boost.ml.ranking import HistBoostRanker
from spark_hist_boost.ml.regression import HistBoostRegressor
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

_TREES = {
    "classification": HistBoostClassifier,
    "regression": HistBoostRegressor,
    "ranking": HistBoostRanker,
}
_OUTPUTS = ("prediction", "rawPrediction", "probability", "predictedLabel", "leaf", "contribution")
_METRIC_COLUMNS = ("labelCol", "weightCol", "predictionCol", "probabilityCol", "groupCol")
_LOSS_PARAMS = ("alpha", "huberDelta", "variancePower")
# resolved.toml omits params with these endings. Columns follow from the flags, and setting the
# others can conflict, even at their defaults.
_NOT_RESOLVED = ("Col", "Cols", "treeLearner", "threshold", "alpha", "minSumHessian")


def main(argv: Sequence[str], prog: str = "train.py") -> int:
    """Run the job with these flags, and return its exit code."""

    def job() -> None:
        options = parse_train_options(argv, prog)
        _check_params(options)
        run = dry_run if options.dry_run else train
        run(start_spark("train"), options)

    return exit_code_of(job)


def train(spark: SparkSession, options: TrainOptions) -> None:
    """Fit, test, refit and save. If only the test or the refit fails, save first and then raise."""
    folder, started = HadoopPath(spark, options.output), time.monotonic()
    names = [MODEL, METRICS, REPORT, *_config_to_write(folder, options)]
    with _writing(spark, options, names) as scratch, prepare_data(spark, options) as data:
        estimator = make_estimator(data)
        ready = time.monotonic()
        with showing_progress(spark):
            model, tuning = _fit(estimator, data)
        fitted = time.monotonic()
        say(f"Trained in {fitted - ready:.1f} s on {', then '.join(model.summary.transports)}")
        attach_cell_format(model, data.layout, data.format)
        metrics = _test_metrics(model, data)
        tested = time.monotonic()
        seconds = {"preparing": ready - started, "testing": tested - fitted}
        saved, layout = model, data.layout
        failure = None if metrics else data.warnings[-1]
        if data.refits and not failure:
            try:
                saved = _refit(spark, estimator, model, data)
                layout = replace(layout, time_ranges=time_ranges(data.labelled, [*layout.kinds]))
                seconds["refitting"] = time.monotonic() - tested
            except InputError as error:
                failure = warn(f"cannot train on all rows: {error}")
                data.warnings.append(failure)
        record = _metrics_record(data, model, saved, metrics, fitted - ready) | {"seconds": seconds}
        if tuning:
            record["crossValidation"] = tuning
        save_model(saved, layout, scratch / MODEL)
        (scratch / METRICS).write_text(json.dumps(record, indent=2) + "\n")
        (scratch / REPORT).write_text(report_page(record, model, data.test))
        if CONFIG in names:
            (scratch / CONFIG).write_text(_resolved_config(spark, data.options, estimator))
    say(f"Wrote {', '.join(names[:-1])} and {names[-1]} in {folder}")
    if failure:
        raise InputError(f"{failure} (the model of the training rows is in {folder / MODEL})")


def dry_run(spark: SparkSession, options: TrainOptions) -> None:
    """Check the data and the params, and write only resolved.toml."""
    folder = HadoopPath(spark, options.output)
    if (folder / MODEL).exists():  # That model keeps its own config.
        with prepare_data(spark, options) as data:
            make_estimator(data)
        say("Dry run: nothing was trained or written")
        return
    names = _config_to_write(folder, options)
    with _writing(spark, options, names) as scratch, prepare_data(spark, options) as data:
        config = _resolved_config(spark, data.options, make_estimator(data))
        if CONFIG in names:
            (scratch / CONFIG).write_text(config)
    file = folder / CONFIG
    how = f"pass --config {file}" if file.local else f"download {file}, and pass it as --config"
    say(f"Dry run: nothing was trained. To train, {how}")


def make_estimator(data: PreparedData) -> Any:
    """Return the estimator for the task, with the data's columns and the user's params."""
    params = data.column_params | data.options.set
    if data.options.has_validation:  # The user's condition has become a column of ours.
        params["validationIndicatorCol"] = data.column_params["validationIndicatorCol"]
    estimator = _estimator_class(data.options.algorithm, data.task.name)(**params)
    taken = {name.lower() for name in data.train.columns}
    for param, name in _param_values(estimator, [f"{output}Col" for output in _OUTPUTS]).items():
        if name.lower() in taken:
            raise InputError(
                f"the data has a column {name!r}, where the model writes its output: "
                f"pass --set {param}=ANOTHER_NAME"
            )
        if not name and param in _METRIC_COLUMNS:
            raise InputError(f"{param} cannot be empty: the test metrics read that column")
    return estimator


def _check_params(options: TrainOptions) -> None:
    """Refuse, before any data is read, params that suit none of the possible tasks."""
    errors = []
    for task in [options.task] if options.task else ["classification", "regression"]:
        try:
            _grid_points(_estimator_class(options.algorithm, task)(**options.set), options.grid)
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _estimator_class(algorithm: str, task: str) -> Any:
    if algorithm == "logistic" and task != "classification":
        raise InputError(f"--algorithm logistic predicts classes, but the task is {task}")
    return FetchPushLogisticRegression if algorithm == "logistic" else _TREES[task]


def _param_values(stage: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the value or default of each param that has one, or only of those in `names`."""
    names = [param.name for param in stage.params] if names is None else names
    return {n: stage.getOrDefault(n) for n in names if stage.hasParam(n) and stage.isDefined(n)}


def _chosen(model: Any) -> dict[str, Any]:
    return model.chosenParams if isinstance(model, TreeModel) else {}


def _grid_points(estimator: Any, grid: dict[str, list]) -> list[dict]:
    builder = ParamGridBuilder()
    for name, values in grid.items():
        for value in values:
            estimator.copy().setParams(**{name: value})  # This raises if the value is invalid.
        builder.addGrid(estimator.getParam(name), values)
    return builder.build()


def _fit(estimator: Any, data: PreparedData) -> tuple[Any, dict[str, Any] | None]:
    """Return the model and, with a grid, the cross-validation results of its points."""
    if not data.options.grid:
        return estimator.fit(data.train), None
    metric, points = _metric_names(estimator, data)[0], _grid_points(estimator, data.options.grid)
    say(f"Cross-validating {len(points)} settings in {data.options.folds} folds, by {metric}")
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=points,
        evaluator=_evaluator(estimator, metric),
        numFolds=data.options.folds,
        foldCol=data.fold_column,
    ).fit(data.train)
    scores = []
    for point, mean, spread in zip(points, validator.avgMetrics, validator.stdMetrics, strict=True):
        params = {param.name: value for param, value in point.items()}
        scores.append({"params": params, "mean": float(mean), "deviation": float(spread)})
        say(f"  {metric} {mean:.6g} (deviation {spread:.2g}) with {params}")
    best = _param_values(validator.bestModel, list(data.options.grid))
    say(f"Best: {best}")
    return validator.bestModel, {"metric": metric, "best": best, "results": scores}


def _refit(spark: SparkSession, estimator: Any, tested: Any, data: PreparedData) -> Any:
    """Fit on all rows, with the tested model's choices, point of the grid and best iteration."""
    say("Training the model to save on all rows (--no-refit saves the tested one)")
    params = _chosen(tested) | _param_values(tested, list(data.options.grid))
    if data.options.has_validation:
        params |= {"validationIndicatorCol": None, "earlyStoppingRounds": None}
        if tested.getEarlyStoppingRounds():
            params["maxIter"] = tested.bestIteration
    # A run that is resumed starts with the first fit, which must not find this one's checkpoint.
    if folder := _param_values(estimator).get("checkpointDir"):
        params["checkpointDir"] = f"{folder}/refit"
    with showing_progress(spark):
        model = estimator.copy().setParams(**params).fit(data.labelled)
    attach_cell_format(model, data.layout, data.format)
    return model


def _test_metrics(model: Any, data: PreparedData) -> dict[str, float]:
    """Score the test rows. A metric that fails, such as AUC on one class, becomes a warning."""
    metrics = {}
    try:
        with blaming_input("cannot score the test rows"), ExitStack() as cached:
            scored = model.transform(data.test).persist()
            cached.callback(scored.unpersist)
            scored.count()
            for name in _metric_names(model, data):
                try:
                    with blaming_input("cannot compute it"):
                        metrics[name] = _evaluator(model, name).evaluate(scored)
                except InputError as error:
                    data.warnings.append(warn(f"no test {name}: {error}"))
    except InputError as error:  # Faulty test rows cost the metrics, but not the model.
        data.warnings.append(warn(f"no test metrics: {error}"))
    if metrics:
        say(f"Test: {', '.join(f'{name} {value:.6g}' for name, value in metrics.items())}")
    return metrics


def _metric_names(stage: Any, data: PreparedData) -> list[str]:
    """Return the metrics in `metricName`, then that of the loss, then the task's usual ones."""
    params = _param_values(stage)
    asked, loss = params.get("metricName") or [], params.get("lossType")
    of_loss = {"squared": [], "absolute": ["mae"], "logistic": [], None: []}.get(loss, [loss])
    listed = [asked] if isinstance(asked, str) else asked
    return list(dict.fromkeys([*listed, *of_loss, *data.task.metrics]))


def _evaluator(stage: Any, metric: str) -> HistBoostEvaluator:
    params = _param_values(stage, [*_METRIC_COLUMNS, *_LOSS_PARAMS])
    return HistBoostEvaluator(metricName=metric, **params)


def _metrics_record(
    data: PreparedData, model: Any, saved: Any, test: dict[str, float], seconds: float
) -> dict[str, Any]:
    """Return the content of metrics.json. All but the classes describe the tested `model`."""
    summary = model.summary
    validation = {"history": summary.metricHistory, "bestIteration": summary.bestIteration}
    return {
        "rows": data.row_counts,
        "test": test,
        "testRows": data.test_rows,
        "refitted": saved is not model,
        **({"validation": validation} if summary.metricHistory else {}),
        "task": data.task.name,
        "label": data.options.label or "label",
        **({"classes": saved.classes} if data.task.is_classification else {}),
        "format": data.format,
        "warnings": data.warnings,
        "params": _param_values(model),
        **({"chosenParams": _chosen(model)} if _chosen(model) else {}),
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


def _writing(
    spark: SparkSession, options: TrainOptions, names: list[str]
) -> AbstractContextManager[HadoopPath]:
    paths = {"--data": options.data, "--test": options.test}
    inputs = [results.input_of(spark, flag, p, options.format) for flag, p in paths.items() if p]
    folder = HadoopPath(spark, options.output)
    # A dry run's config gives way without --overwrite, since it is there to be trained from.
    replaceable = names if options.overwrite else [CONFIG]
    return results.writing_results("train", folder, names, inputs, replaceable)


def _config_to_write(folder: HadoopPath, options: TrainOptions) -> list[str]:
    """Return [CONFIG], unless that file describes this run already: the user may have edited it."""
    file = folder / CONFIG
    if file.local and results.came_from("train", file):
        with suppress(InputError):
            if parse_train_options(["--config", str(file.local)]).to_toml() == options.to_toml():
                return []
    return [CONFIG]


def _resolved_config(spark: SparkSession, options: TrainOptions, estimator: Any) -> str:
    """Return resolved.toml, with the params' defaults spelt out and with absolute paths."""
    params = {k: v for k, v in _param_values(estimator).items() if not k.endswith(_NOT_RESOLVED)}
    # A default that is written out would no longer be chosen.
    for name in estimator._open_params() if isinstance(estimator, TreeEstimator) else ():
        del params[name]
    paths = {"output": options.output, "data": options.data, "test": options.test}
    if options.format == "table":
        paths = {"output": options.output}
    absolute: dict[str, Any] = {key: HadoopPath(spark, p).absolute for key, p in paths.items() if p}
    return replace(options, set=params | options.set, **absolute).to_toml()
