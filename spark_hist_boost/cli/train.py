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
from pyspark.sql import DataFrame, SparkSession

import spark_hist_boost
from spark_hist_boost.cli import results, testing
from spark_hist_boost.cli.data_checks import time_ranges
from spark_hist_boost.cli.job import exit_code_of, say, showing_progress, start_spark, warn
from spark_hist_boost.cli.options import TrainOptions, parse_train_options
from spark_hist_boost.cli.preparing import PreparedData, prepare_data
from spark_hist_boost.cli.report.building import Rows, build_report
from spark_hist_boost.cli.results import CONFIG, METRICS, MODEL, REPORT
from spark_hist_boost.cli.saved import attach_cell_format, save_model
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.logistic.estimator import FetchPushLogisticRegression
from spark_hist_boost.ml.trees.classification import HistBoostClassifier
from spark_hist_boost.ml.trees.estimator import TreeEstimator
from spark_hist_boost.ml.trees.model import TreeModel
from spark_hist_boost.ml.trees.ranking import HistBoostRanker
from spark_hist_boost.ml.trees.regression import HistBoostRegressor
from spark_hist_boost.ml.trees.survival import HistBoostSurvivalRegressor
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

_TREES = {
    "classification": HistBoostClassifier,
    "regression": HistBoostRegressor,
    "ranking": HistBoostRanker,
    "survival": HistBoostSurvivalRegressor,
}
_OUTPUTS = ("prediction", "rawPrediction", "probability", "predictedLabel", "leaf", "contribution")
_OUTPUTS_ASKED_FOR = {"quantileProbabilities": "quantiles", "coverage": "interval"}
_CONDITION_COLUMNS = ("validationIndicatorCol", "censorCol")
# resolved.toml omits params with these endings. Columns follow from the flags, and setting the
# others can conflict, even at their defaults.
_NOT_RESOLVED = (
    *("Col", "Cols", "treeLearner", "threshold", "alpha"),
    *("minSumHessian", "quantileProbabilities"),
)


def main(argv: Sequence[str], prog: str = "train.py") -> int:
    """Run the job with these flags, and return its exit code."""

    def job() -> None:
        options = parse_train_options(argv, prog)
        _check_params(options)
        run = dry_run if options.dry_run else train
        run(start_spark("train"), options)

    return exit_code_of(job)


def train(spark: SparkSession, options: TrainOptions) -> None:
    """Fit, test, refit and save. If only a step after the fit fails, save first and then raise."""
    folder, started = HadoopPath(spark, options.output), time.monotonic()
    names = [MODEL, METRICS, REPORT, *_config_to_write(folder, options)]
    with ExitStack() as held:
        scratch = held.enter_context(_writing(spark, options, names))
        data = held.enter_context(prepare_data(spark, options))
        estimator = make_estimator(data)
        ready = time.monotonic()
        with showing_progress(spark):
            model, tuning = _fit(estimator, data)
        fitted = time.monotonic()
        say(f"Trained in {fitted - ready:.1f} s on {', then '.join(model.summary.transports)}")
        attach_cell_format(model, data.layout, data.format)
        scored = _score(model, data, held)
        metrics = _test(model, scored, data)
        tested = time.monotonic()
        seconds = {"preparing": ready - started, "testing": tested - fitted}
        saved, layout = model, data.layout
        failure = None if metrics["test"] else data.warnings[-1]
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
        rows, reporting = Rows(scored, data.train, data.time_column), time.monotonic()
        page, fault = _report(record, model, rows)
        seconds["reporting"] = time.monotonic() - reporting
        (scratch / METRICS).write_text(json.dumps(record, indent=2) + "\n")
        (scratch / REPORT).write_text(page)
        if CONFIG in names:
            (scratch / CONFIG).write_text(_resolved_config(spark, data.options, estimator))
    say(f"Wrote {', '.join(names[:-1])} and {names[-1]} in {folder}")
    if fault:
        raise fault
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
    options, outputs = data.options, list(_OUTPUTS)
    params = data.column_params | options.set
    # The user's conditions have become columns of ours.
    params |= {k: v for k, v in data.column_params.items() if k in _CONDITION_COLUMNS}
    for param, output in _OUTPUTS_ASKED_FOR.items():
        if param in options.set | options.grid:
            params.setdefault(f"{output}Col", output)  # Survival has no default, as in MLlib.
            outputs.append(output)
    if data.task.targets and options.algorithm == "logistic":
        raise InputError("--algorithm logistic predicts one label, not several")
    estimator = _estimator_class(options.algorithm, data.task.name)(**params)
    if isinstance(estimator, TreeEstimator) and not options.grid:
        estimator._tree_settings()  # A dry run should find the params that conflict, too.
    taken = {name.lower() for name in data.train.columns}
    for param, name in _param_values(estimator, [f"{output}Col" for output in outputs]).items():
        if name.lower() in taken:
            raise InputError(
                f"the data has a column {name!r}, where the model writes its output: "
                f"pass --set {param}=ANOTHER_NAME"
            )
        if not name and param in testing.READ_COLUMNS:
            raise InputError(f"{param} cannot be empty: the test metrics read that column")
    return estimator


def _check_params(options: TrainOptions) -> None:
    """Refuse, before any data is read, params that suit none of the possible tasks."""
    tasks = ["survival"] if options.event_condition else ["classification", "regression"]
    if options.task or (options.algorithm == "logistic" and not options.event_condition):
        tasks = [options.task or "classification"]
    refusals = [_refusals(_estimator_class(options.algorithm, task)(), options) for task in tasks]
    # The task that the user means is likely the one that finds the fewest and least faults.
    if fewest := min(refusals, key=lambda found: (len(found), sum(found.values()))):
        raise next(iter(fewest))


def _refusals(estimator: Any, options: TrainOptions) -> dict[InputError, bool]:
    """Return an error for each value that the estimator refuses, and if it lacks that param."""
    tried = [*options.set.items(), *((n, v) for n in options.grid for v in options.grid[n])]
    errors = {}
    for name, value in tried:
        try:
            estimator.setParams(**{name: value})
        except InputError as error:
            errors[error] = not estimator.hasParam(name)
    return errors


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
    metric = testing.metric_names(estimator, data.task.kind)[0]
    points = _grid_points(estimator, data.options.grid)
    say(f"Cross-validating {len(points)} settings in {data.options.folds} folds, by {metric}")
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=points,
        evaluator=testing.evaluator_for(estimator, metric),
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


def _score(model: Any, data: PreparedData, cached: ExitStack) -> DataFrame | None:
    """Score and cache the test rows. Faulty ones cost the metrics, but not the model."""
    try:
        with blaming_input("cannot score the test rows"):
            scored = model.transform(data.test).persist()
            cached.callback(scored.unpersist)
            scored.count()
            return scored
    except InputError as error:
        data.warnings.append(warn(f"no test metrics: {error}"))
        return None


def _test(model: Any, scored: DataFrame | None, data: PreparedData) -> dict[str, Any]:
    """Return the keys of metrics.json that hold the test metrics."""
    metrics = {} if scored is None else testing.measure(model, scored, data.warnings)
    if scored is None or not data.task.targets:
        return {"test": metrics}
    by_target = testing.measure_targets(model, scored, data.task.targets)
    return {"test": metrics, "testByTarget": by_target}


def _report(record: dict[str, Any], model: Any, rows: Rows) -> tuple[str, Exception | None]:
    """Return the page, and fill in the baseline. An error is returned too, to save the model."""
    try:
        record["baseline"], page = build_report(record, model, rows)
        return page, None
    except Exception as error:
        record["warnings"].append(warn(f"the report lacks the test: {type(error).__name__}"))
        return build_report(record, model, Rows(scored=None))[1], error


def _metrics_record(
    data: PreparedData, model: Any, saved: Any, test: dict[str, Any], seconds: float
) -> dict[str, Any]:
    """Return the content of metrics.json. All but the classes describe the tested `model`."""
    summary, options = model.summary, data.options
    validation = {"history": summary.metricHistory, "bestIteration": summary.bestIteration}
    return {
        "rows": data.row_counts,
        **test,
        "baseline": {},  # The report fills this in.
        "testRows": data.test_rows,
        "refitted": saved is not model,
        **({"validation": validation} if summary.metricHistory else {}),
        "task": data.task.name,
        "label": options.label or "label",
        **({"classes": saved.classes} if data.task.is_classification else {}),
        **({"targets": data.task.targets} if data.task.targets else {}),
        **({"event": options.event_condition} if options.event_condition else {}),
        "data": options.data,
        **({"where": options.where} if options.where else {}),
        "format": data.format,
        "leftOut": data.left_out,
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
