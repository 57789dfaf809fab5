"""Building the report of a tested model. `build_report` shows the whole of it.

The test rows have been scored and cached already. The constant's metrics are exact: the evaluator
measures the same rows, with constants in place of the model's outputs. All else is computed on the
driver, from bounded samples that follow from the rows' content.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import Kind, as_array, column, kind_of, type_of
from spark_hist_boost.cli.job import warn
from spark_hist_boost.cli.report.answer import Record
from spark_hist_boost.cli.report.baseline import Baseline, takes_offsets
from spark_hist_boost.cli.report.comparison import Comparison
from spark_hist_boost.cli.report.describing import describe, task_of
from spark_hist_boost.cli.report.page import Description, render_page
from spark_hist_boost.cli.report.sample import Outputs, Sample, Task
from spark_hist_boost.cli.testing import evaluate
from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import to_arrow

_TRAINING_ROWS, _TEST_ROWS, _EXPLAINED_ROWS = 1_000_000, 200_000, 20_000
_OUTPUT_CELLS = 4_000_000  # With many classes or labels, a sample has fewer rows.
_SEGMENT_FEATURES = 30
_WIDEST_VECTOR = 2000  # Spark makes a vector dense to take one slot from it.
READ_OUTPUTS = "prediction", "probability", "quantiles", "interval"
_KEY, _COPIES, _KEYS = "key", "copies", 1 << 30


class Rows(NamedTuple):
    """The rows behind a report."""

    scored: DataFrame | None  # the test rows with the model's outputs, unless scoring failed
    training: DataFrame | None = None  # Without them, the constant is chosen on the test rows.
    time: str | None = None  # a column of `scored` to show the score over


def build_report(record: Record, model: Any, rows: Rows) -> tuple[dict[str, float], str]:
    """Return the constant's metrics, and report.html.

    `record` is the content of metrics.json. A warning about the report is added to its own.
    """
    task, scored = task_of(model, record), rows.scored
    if scored is None or not record["test"]:
        return {}, render_page(record, describe(model, task, record), None)
    try:
        description = describe(
            model, task, record, model._sample_to_explain(scored, _EXPLAINED_ROWS)
        )
    except InputError as error:  # The loss may refuse labels that other metrics take.
        record["warnings"].append(warn(f"no importances in the report: {error}"))
        description = describe(model, task, record)
    test = _test_sample(model, description, scored, record["rows"]["test"], rows.time)
    basis = test
    if rows.training is not None and task.kind not in ("ranking", "survival"):
        basis = _training_sample(model, task, rows.training, record["rows"]["train"])
    with np.errstate(all="ignore"):
        baseline = Baseline(task, basis)
        constant = _measure_constant(model, task, baseline, scored, record["test"])
    is_another_period = record["testRows"]["by"] in ("time", "file")
    comparison = Comparison(task, test, baseline, record["test"], constant, is_another_period)
    return constant, render_page(record, description, comparison)


def _measure_constant(
    model: Any, task: Task, baseline: Baseline, scored: DataFrame, metrics: Iterable[str]
) -> dict[str, float]:
    found: dict[str, float] = {}
    all_tie = not task.has_several and not model._value("offsetCol")
    for metric in metrics:
        if metric in ("auc", "concordance") and all_tie:
            found[metric] = 0.5
        elif metric == "error" and "accuracy" in found:
            found[metric] = 1 - found["accuracy"]
        else:
            columns = _constant_columns(model, task, baseline.constants(metric))
            kept = [column(name) for name in scored.columns if name not in columns]
            added = (x.alias(n, metadata=scored.schema[n].metadata) for n, x in columns.items())
            with suppress(InputError):  # Offsets may make it overflow.
                found[metric] = evaluate(model, scored.select(*kept, *added), metric)
    return found


def _constant_columns(model: Any, task: Task, constants: Outputs) -> dict[str, Column]:
    """Restate `Baseline.outputs` as the model's own output columns, by their names."""
    values = {name: list(map(F.lit, np.ravel(x).tolist())) for name, x in constants.items()}
    if model._value("offsetCol") and takes_offsets(task):
        offset = column(model._value("offsetCol")).cast("double")
        if "probability" not in values:
            shifted = (lambda x: x * F.exp(offset)) if task.is_logarithmic else offset.__add__
            values = {name: list(map(shifted, cells)) for name, cells in values.items()}
        else:
            shares = constants["probability"][task.is_binary :]
            positive = [1 / (1 + F.exp(-offset - float(np.log(p / (1 - p))))) for p in shares]
            values["probability"] = [1 - positive[0], *positive] if task.is_binary else positive
            values["prediction"] = [(p > 0.5).cast("double") for p in positive]
    if task.kind == "classes":
        by_index = dict(zip(model._link.trained, values["probability"], strict=True))
        values["probability"] = [by_index.get(at, F.lit(0.0)) for at in range(model.numClasses)]
        predicted = F.lit(_predicted_values(model))
        values["prediction"] = [F.get(predicted, values["prediction"][0].cast("int"))]
    return {
        name: array_to_vector(F.array(values[output]))
        if constants[output].ndim
        else values[output][0]
        for output, name in _output_columns(model).items()
        if output in values
    }


def _training_sample(model: Any, task: Task, rows: DataFrame, total: int) -> Sample:
    if name := model._value("validationIndicatorCol"):
        rows = rows.where(~column(name))
    most = min(_TRAINING_ROWS, _OUTPUT_CELLS // (len(task.names) if task.has_several else 1))
    return _sample_of(model, task, _collect(rows, _truth_columns(model, task, rows), most / total))


def _test_sample(
    model: Any, description: Description, scored: DataFrame, total: int, time: str | None
) -> Sample:
    task, features = description.task, _segment_features(model, description.importance, scored)
    columns = _truth_columns(model, task, scored)
    for output, name in _output_columns(model).items():
        is_vector = kind_of(scored.schema[name].dataType) is Kind.VECTOR
        columns[output] = vector_to_array(column(name)) if is_vector else column(name)
    columns |= {f"feature{place}": values for place, values in enumerate(features.values())}
    if time:
        values = column(time)
        is_text = kind_of(type_of(values, scored)) is Kind.TEXT
        columns["time"] = _plain(F.try_to_timestamp(values) if is_text else values, scored)
    table = _collect(
        scored, columns, min(_TEST_ROWS, _OUTPUT_CELLS // max(len(task.names), 1)) / total
    )
    outputs = {name: _to_numpy(table[name]) for name in READ_OUTPUTS if name in columns}
    if task.kind == "classes":
        outputs["probability"] = outputs["probability"][:, model._link.trained]
        outputs["prediction"] = pd.Index(_predicted_values(model)).get_indexer(
            outputs["prediction"]
        )
    found = {name: table[f"feature{place}"].to_pandas() for place, name in enumerate(features)}
    times = table["time"].to_pandas().rename(time) if time else None
    return replace(
        _sample_of(model, task, table), outputs=outputs, columns=pd.DataFrame(found), times=times
    )


def _truth_columns(model: Any, task: Task, rows: DataFrame) -> dict[str, Column]:
    """Return the label, and the model's other columns that are no features, by their roles."""
    label = column(model._value("labelCol"))
    if task.has_several:
        label = as_array(label, rows)
    elif task.kind != "classes" or not isinstance(model.classes[0], str):
        label = label.cast("double")
    columns = {"label": label, "weight": F.lit(1.0)}
    for role in ("weight", "offset", "censor", "group"):
        if name := model._value(f"{role}Col"):
            values = column(name)
            columns[role] = F.xxhash64(values) if role == "group" else values.cast("double")
    return columns


def _output_columns(model: Any) -> dict[str, str]:
    names = model._scorer().names
    return {output: names[output] for output in READ_OUTPUTS if output in names}


def _predicted_values(model: Any) -> list[float]:
    """Return what `prediction` holds for each class that had training rows."""
    labels, trained = model.classes, model._link.trained
    return [float(at if isinstance(labels[at], str) else labels[at]) for at in trained]


def _segment_features(
    model: Any, importance: pd.DataFrame | None, rows: DataFrame
) -> dict[str, Column]:
    """Return the most important features that are columns, or slots of a narrow vector."""
    inputs, schema = model._value("featuresCols") or [model._value("featuresCol")], model._schema
    vectors = [name for name in inputs if kind_of(type_of(column(name), rows)) is Kind.VECTOR]
    features: dict[str, Column] = {}
    ranked = [] if importance is None else importance[:_SEGMENT_FEATURES].itertuples()
    for one in ranked:
        if one.featureName in inputs and one.featureName not in vectors:
            values = _plain(column(one.featureName), rows)
        elif len(inputs) == len(vectors) == 1 and schema.width <= _WIDEST_VECTOR:
            values = F.get(as_array(column(vectors[0]), rows), int(one.feature))
        else:
            continue
        if words := schema.nominal.get(one.feature):  # An indexer made these codes.
            values = F.get(F.lit(words), F.when(~F.isnan(values), values).cast("int"))
        features[one.featureName] = values
    return features


def _plain(values: Column, rows: DataFrame) -> Column:
    """Return a number as a finite double, a time as the session's clock shows it, or else text."""
    kind = kind_of(type_of(values, rows))
    if kind is Kind.NUMBER:
        return F.when(F.abs(values.cast("double")) < np.inf, values.cast("double"))
    return values.cast("timestamp_ntz" if kind is Kind.TIME else "string")


def _collect(rows: DataFrame, columns: dict[str, Column], share: float) -> pa.Table:
    """Return about this share of the rows or queries, in an order that follows from their content.

    Equal rows have equal hashes, so a hash alone would take all of them or none. They are counted
    instead, and the hash only decides whether their share is rounded up.
    """
    rows = rows.select(*(values.alias(name) for name, values in columns.items())).where(
        "weight > 0"
    )
    # Each cell is hashed alone, since a hash of several values skips the nulls among them.
    key, copies = F.xxhash64(*map(F.xxhash64, columns)), F.lit(1)
    if share < 1:
        is_by_query = "group" in columns
        rows = rows if is_by_query else rows.groupBy(*columns).count()
        draw = F.pmod(F.col("group") if is_by_query else key, F.lit(_KEYS)) / _KEYS
        copies = F.floor((F.lit(1) if is_by_query else F.col("count")) * share + draw)
    table = to_arrow(
        rows.select(*columns, key.alias(_KEY), copies.alias(_COPIES)).where("copies > 0")
    )
    order = table[_KEY].to_numpy().argsort()
    order = np.random.default_rng(0).permutation(order.repeat(table[_COPIES].to_numpy()[order]))
    if "group" in columns:
        order = order[table["group"].to_numpy()[order].argsort(kind="stable")]
    return table.take(order)


def _sample_of(model: Any, task: Task, table: pa.Table) -> Sample:
    def optional(role: str) -> Any:
        return _to_numpy(table[role]) if role in table.column_names else None

    if task.kind == "classes":
        classes = [x if isinstance(x, str) else float(x) for x in model.trainedClasses]
        labels = pd.Index(classes).get_indexer(table["label"].to_pandas())
    else:
        labels = _to_numpy(table["label"])
    queries = run_bounds(table["group"].to_numpy()) if task.kind == "ranking" else None
    return Sample(labels, optional("weight"), {}, optional("offset"), optional("censor"), queries)


def _to_numpy(values: pa.ChunkedArray) -> np.ndarray:
    array = values.combine_chunks()
    if not pa.types.is_nested(array.type):
        return to_floats(array)
    return to_floats(array.flatten()).reshape(len(array), -1)
