"""jobs/train.py: train, test, and save the model with its metrics and its report."""

import json
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession

import spark_hist_boost
from spark_hist_boost.cli import estimators
from spark_hist_boost.cli.cautions import time_ranges
from spark_hist_boost.cli.console import say, showing_progress, warn
from spark_hist_boost.cli.io.table import Layout
from spark_hist_boost.cli.job import exit_code_of, start_spark
from spark_hist_boost.cli.options import TrainOptions, parse_train_options
from spark_hist_boost.cli.preparing import Prepared, prepared
from spark_hist_boost.cli.report.page import report_page
from spark_hist_boost.cli.results import (
    CONFIG,
    METRICS,
    MODEL,
    REPORT,
    came_from,
    input_of,
    writing_results,
)
from spark_hist_boost.cli.saved import save_model, teach_cells
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

# Columns follow from the flags. Setting the others, even to their defaults, can conflict.
_NOT_SPELT_OUT = ("Col", "Cols", "treeLearner", "threshold", "alpha", "minSumHessian")


def main(argv: Sequence[str], prog: str = "train.py") -> int:
    def job() -> None:
        options = parse_train_options(argv, prog)
        estimators.check_params(options)
        (dry_run if options.dry_run else train)(start_spark("train"), options)

    return exit_code_of(job)


def dry_run(spark: SparkSession, options: TrainOptions) -> None:
    folder = HadoopPath(spark, options.output)
    if (folder / MODEL).exists():  # its own config stays with it
        with prepared(spark, options) as data:
            estimators.make_estimator(data)
        say("Dry run: nothing was trained or written")
        return
    names = _config_to_write(folder, options)
    with _writing(spark, options, names) as scratch, prepared(spark, options) as data:
        config = _resolved_config(spark, data, estimators.make_estimator(data))
        for name in names:
            (scratch / name).write_text(config)
    say(f"Dry run: nothing was trained. To train, pass --config {folder / CONFIG}")


def train(spark: SparkSession, options: TrainOptions) -> None:
    folder, started = HadoopPath(spark, options.output), time.monotonic()
    names = [MODEL, METRICS, REPORT, *_config_to_write(folder, options)]
    with _writing(spark, options, names) as scratch, prepared(spark, options) as data:
        estimator, ready = estimators.make_estimator(data), time.monotonic()
        with showing_progress(spark):
            model, tuning = estimators.fit(estimator, data)
        fitted = time.monotonic()
        say(f"Trained in {fitted - ready:.1f} s on {', then '.join(model.summary.transports)}")
        teach_cells(model, data.layout, data.format)
        metrics, saved, layout = _test_metrics(data, model), model, data.layout
        tested = time.monotonic()
        failure = None if metrics else data.warnings[-1]
        if data.refits and not failure:
            try:
                saved, layout = _refitted(spark, estimator, model, data)
            except InputError as error:
                failure = warn(f"cannot train on all rows: {error}")
                data.warnings.append(failure)
        record = _record(data, model, saved, metrics, fitted - ready)
        record["seconds"] = {"preparing": ready - started, "testing": tested - fitted}
        record["seconds"] |= {"refitting": time.monotonic() - tested} if record["refitted"] else {}
        record |= {"crossValidation": tuning} if tuning else {}
        save_model(saved, layout, scratch / MODEL)
        (scratch / METRICS).write_text(json.dumps(record, indent=2) + "\n")
        (scratch / REPORT).write_text(report_page(record, model, data.test))
        if CONFIG in names:
            (scratch / CONFIG).write_text(_resolved_config(spark, data, estimator))
    say(f"Wrote {', '.join(names[:-1])} and {names[-1]} in {folder}")
    if failure:
        raise InputError(f"{failure} (the model of the training rows is in {folder / MODEL})")


def _refitted(
    spark: SparkSession, estimator: Any, tested: Any, data: Prepared
) -> tuple[Any, Layout]:
    say("Training the model to save on all rows (--no-refit saves the tested one)")
    with showing_progress(spark):
        model = estimators.refit(estimator, tested, data)
    teach_cells(model, data.layout, data.format)
    ranges = time_ranges(data.everything, list(data.layout.kinds))
    return model, replace(data.layout, time_ranges=ranges)


def _writing(
    spark: SparkSession, options: TrainOptions, names: list[str]
) -> AbstractContextManager[HadoopPath]:
    """A dry run's config gives way without --overwrite, since it is there to be trained from."""
    paths = {"--data": options.data, "--test": options.test}
    inputs = [input_of(spark, flag, path, options.format) for flag, path in paths.items() if path]
    folder = HadoopPath(spark, options.output)
    replaceable = names if options.overwrite else [CONFIG]
    return writing_results("train", folder, names, inputs, replaceable)


def _config_to_write(folder: HadoopPath, options: TrainOptions) -> list[str]:
    """Nothing, if an earlier run's config describes this run: the user may have edited it to."""
    file = folder / CONFIG
    if file.local and came_from("train", file):
        with suppress(InputError):
            if parse_train_options(["--config", str(file.local)]).to_toml() == options.to_toml():
                return []
    return [CONFIG]


def _resolved_config(spark: SparkSession, data: Prepared, estimator: Any) -> str:
    """With the defaults spelt out, and paths that hold in any working folder."""
    options = data.options
    defaults = estimators.param_values(estimator)
    params = {name: own for name, own in defaults.items() if not name.endswith(_NOT_SPELT_OUT)}
    paths = {"output": options.output}
    if options.format != "table":
        paths |= {"data": options.data} | ({"test": options.test} if options.test else {})
    absolute: dict[str, Any] = {key: HadoopPath(spark, own).absolute for key, own in paths.items()}
    return replace(options, set=params | options.set, **absolute).to_toml()


def _record(
    data: Prepared, model: Any, saved: Any, test: dict[str, float], seconds: float
) -> dict[str, Any]:
    """The content of metrics.json. It describes the tested model, but the saved one's classes."""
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
        "params": estimators.param_values(model),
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


def _test_metrics(data: Prepared, model: Any) -> dict[str, float]:
    """Faulty test rows cost the metrics, but not the model. The last warning then says why."""
    metrics = {}
    try:
        with blaming_input("cannot score the test rows"), ExitStack() as cached:
            scored = model.transform(data.test).persist()
            cached.callback(scored.unpersist)
            scored.count()
            metrics = _defined_metrics(data, model, scored)
    except InputError as error:
        data.warnings.append(warn(f"no test metrics: {error}"))
    if metrics:
        say(f"Test: {', '.join(f'{name} {own:.6g}' for name, own in metrics.items())}")
    return metrics


def _defined_metrics(data: Prepared, model: Any, scored: DataFrame) -> dict[str, float]:
    """One that is undefined, such as AUC on one class, is left out."""
    metrics = {}
    for name in estimators.metric_names(model, data):
        try:
            with blaming_input("cannot compute it"):
                metrics[name] = estimators.make_evaluator(model, name).evaluate(scored)
        except InputError as error:
            data.warnings.append(warn(f"no test {name}: {error}"))
    return metrics
