"""The inspect job: print what a saved model is and, given rows, test it and write its report."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import spark_hist_boost
from spark_hist_boost.cli import testing
from spark_hist_boost.cli.columns import Kind, column, hint, kinds_of, listing, unused_name
from spark_hist_boost.cli.io.table import Conversion, Table
from spark_hist_boost.cli.job import exit_code_of, say, start_spark, warn
from spark_hist_boost.cli.labels import resolve_label
from spark_hist_boost.cli.options import InspectOptions, parse_inspect_options
from spark_hist_boost.cli.report.building import READ_OUTPUTS, Rows, build_report
from spark_hist_boost.cli.results import input_of, writing_results
from spark_hist_boost.cli.saved import load_stages
from spark_hist_boost.cli.scoring import SavedModel
from spark_hist_boost.cli.splitting import date_columns
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.logistic.model import largest_coefficients
from spark_hist_boost.ml.model import Fitted
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

_MAX_FEATURES = 15
_OTHER_OUTPUTS = "rawPrediction", "predictedLabel", "leaf", "contribution"


def main(argv: Sequence[str], prog: str = "inspect") -> int:
    """Run the job with these flags, and return its exit code."""

    def job() -> None:
        options = parse_inspect_options(argv, prog)
        spark = start_spark("inspect")
        for stage in load_stages(spark, options.model):
            say(repr(stage))
            if isinstance(stage, Fitted):
                _describe(stage, options.trees)
        if options.data and options.report:
            _write_report(spark, options, options.data, HadoopPath(spark, options.report))

    return exit_code_of(job)


def _describe(model: Any, with_trees: bool) -> None:
    if hasattr(model, "classes"):
        say(f"Classes: {listing(model.classes)}")
    say(f"Reads: {listing(model.getFeaturesCols() or [model.getFeaturesCol()])}")
    if model.textFeatures:
        say(f"As text: {listing(model.textFeatures)}")
    for name, values in getattr(model, "metricHistory", {}).items():
        best = model.bestIteration
        say(f"Validation {name}: {values[best]:.6g} at iteration {best}")
    chosen = [p.name for p in model.params if model.isSet(p) and p.name != "featuresCols"]
    say(f"Params: {', '.join(f'{name}={model.getOrDefault(name)}' for name in chosen)}")
    title, weights = _importances(model)
    say(f"{title}:")
    for name, weight in weights.items():
        say(f"  {weight:10.4g}  {name}")
    if with_trees and hasattr(model, "toDebugString"):
        say(model.toDebugString)


def _importances(model: Any) -> tuple[str, dict[str, float]]:
    """Return the name of the importance measure, and its values for the leading features."""
    if hasattr(model, "importancesToPandas"):
        table = model.importancesToPandas()
        shares = (table["gain"] / table["gain"].sum())[:_MAX_FEATURES]
        return "Share of the gain", dict(zip(table["featureName"], shares, strict=False))
    return "Largest coefficients", largest_coefficients(model, _MAX_FEATURES)


def _write_report(
    spark: SparkSession, options: InspectOptions, data: str, file: HadoopPath
) -> None:
    """Test the model on the rows, and write the page that the train job would."""
    if not file.name.lower().endswith((".html", ".htm")):
        raise InputError(f"--report must name a file that ends in .html, not {options.report}")
    inputs = [
        input_of(spark, "--data", data, options.format),
        input_of(spark, "PATH", options.model),
    ]
    names = [file.name]
    writing = writing_results("inspect", file.parent, names, inputs, names * options.overwrite)
    with writing as scratch, ExitStack() as cached:
        saved = SavedModel.load(spark, options.model)
        table, model, warnings = saved.read(spark, data, options), saved.model, list[str]()
        with blaming_input(f"cannot score {data}"):
            time = _time_column(table, options.time)
            rows, label = _labelled(saved, table, options)
            _suit_columns(model, rows.columns, warnings)
            scored = model.transform(rows).persist()
            cached.callback(scored.unpersist)
            if not (count := scored.count()):
                raise InputError(f"{data} has no row that has a label")
            skipped = table.rows.count() - count
        if not (metrics := testing.measure(model, scored, warnings)):
            raise InputError(warnings[-1])
        record = {
            "rows": {"test": count, "skipped": skipped},
            "test": metrics,
            "testRows": {"by": "file", "path": data},
            "label": label,
            **({"event": event} if (event := options.event or model._value("censorCol")) else {}),
            "leftOut": _unread_columns(saved, table),
            "warnings": warnings,
            "version": spark_hist_boost.__version__,
        }
        _, page = build_report(record, model, Rows(scored, time=time))
        (scratch / file.name).write_text(page)
    say(f"Wrote {file}")


def _labelled(saved: SavedModel, table: Table, options: InspectOptions) -> tuple[DataFrame, str]:
    """Return the rows that have a label, as the model reads them, and what the label is called."""
    model, names = saved.model, table.rows.columns
    name, censor = model._value("labelCol"), model._value("censorCol")
    if options.event and not censor:
        raise InputError("--event is for survival models")
    source = _indexed_from(saved.before, name)
    text = options.label or source
    if not options.label and text.lower() not in map(str.lower, names):
        raise InputError(
            f"the rows lack the label {text!r}: name it with --label. {hint(text, names)}"
        )
    is_text = source != name or isinstance(getattr(model, "classes", [0])[0], str)
    if is_text and text in table.conversions and table.kinds[text] is not Kind.TEXT:
        # The classes were written as text, even if this file's all look like numbers.
        cell = F.when(table.conversions[text].value.isNotNull(), F.trim(column(text)))
        table = replace(table, conversions=table.conversions | {text: Conversion(cell)})
    label = resolve_label(table, text, options.event or censor)
    values = {source: label.value} | ({censor: label.event.value} if label.event else {})
    rows = table.rows.where(label.value.isNotNull()).withColumns(values)
    return PipelineModel(saved.before).transform(rows), text


def _indexed_from(stages: list[Any], label: str) -> str:
    """Return the column that an earlier stage, such as an indexer, makes the label from."""
    for stage in reversed(stages):
        given = {param.name: value for param, value in stage.extractParamMap().items()}
        outputs = given.get("outputCols", [given.get("outputCol")])
        inputs = given.get("inputCols", [given.get("inputCol")])
        if label in outputs and len(inputs) == len(outputs):
            label = inputs[outputs.index(label)] or label
    return label


def _suit_columns(model: Any, names: list[str], warnings: list[str]) -> None:
    """Have the model write just what the test reads, under free names, and do without weights."""
    needed = set(READ_OUTPUTS) - ({"quantiles"} if model._link.kind == "cox" else set())
    for output in (*READ_OUTPUTS, *_OTHER_OUTPUTS):
        if model.hasParam(f"{output}Col"):
            model._set(**{f"{output}Col": unused_name(output, names) if output in needed else ""})
    weight = model._value("weightCol")
    if weight and weight.lower() not in map(str.lower, names):
        warnings.append(warn(f"the rows lack the weights {weight!r}, so all count alike"))
        model.clear(model.getParam("weightCol"))


def _time_column(table: Table, wanted: str | None) -> str | None:
    if not wanted:
        return next(filterfalse(table.has_unread_dates, date_columns(table)), None)
    kinds = kinds_of(table.rows)
    name = next((name for name in kinds if name.lower() == wanted.lower()), None)
    if name is None:
        raise InputError(f"--time names {wanted!r}, which is unknown. {hint(wanted, list(kinds))}")
    if kinds[name] not in (Kind.TIME, Kind.NUMBER, Kind.TEXT):
        raise InputError(
            f"--time needs dates, times or numbers: {name!r} holds {kinds[name].value}"
        )
    return name


def _unread_columns(saved: SavedModel, table: Table) -> dict[str, str]:
    """Return the columns that no stage's params name, each with that as its reason."""
    named = set()
    for stage in [*saved.before, saved.model]:
        for param, value in stage.extractParamMap().items():
            if param.name.endswith(("Col", "Cols")):
                named |= {
                    str(name).lower() for name in (value if isinstance(value, list) else [value])
                }
    unread = (name for name in table.rows.columns if name.lower() not in named)
    return dict.fromkeys(unread, "not among the model's inputs")
