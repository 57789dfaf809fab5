"""A saved model as the predict job applies it: its stages, and how a file is read for them.

The train job saves the `Layout` of its training file. A model that was saved from Python has none,
so its columns' types come from its input schema, and its categories say how text was written.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.ml.feature import StringIndexerModel
from pyspark.ml.tuning import CrossValidatorModel, TrainValidationSplitModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli.columns import Kind, column, listing
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import Conversion, Layout, ReadRequest, Table
from spark_hist_boost.cli.options import MISSING_TOKENS, ReadOptions
from spark_hist_boost.cli.saved import load_layout, load_stages
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.model import Fitted, FittedClassifier
from spark_hist_boost.serving import schema as slots

_KINDS = {
    **dict.fromkeys([slots.Kind.NUMBER, slots.Kind.FLOAT], Kind.NUMBER),
    **dict.fromkeys(slots.TIMES, Kind.TIME),
    slots.Kind.BOOLEAN: Kind.BOOLEAN,
    slots.Kind.TEXT: Kind.TEXT,
}
_CAST_DOUBLE = re.compile(r"-?(0|[1-9]\d*)\.(0|\d*[1-9])(E-?\d+)?|NaN|-?Infinity")  # as Spark casts


@dataclass(frozen=True)
class SavedModel:
    """The last model of ours in a folder, and the stages that run before and after it."""

    before: list[Any]
    model: Any
    after: list[Any]
    layout: Layout | None  # the train job's

    @classmethod
    def load(cls, spark: SparkSession, path: str) -> "SavedModel":
        """Load a model, a tuner or a pipeline. Times are then read in the zone of training."""
        stages = list(_flattened(load_stages(spark, path, to_run=True)))
        ours = [index for index, stage in enumerate(stages) if isinstance(stage, Fitted)]
        if not ours or not all(hasattr(stage, "transform") for stage in stages):
            found = listing([type(stage).__name__ for stage in stages]) or "no stage"
            raise InputError(
                f"{path} must hold a fitted model of spark-hist-boost, but has {found}"
            )
        model, layout = stages[ours[-1]], load_layout(spark, path)
        if layout:  # The train job's models of format version 1 would match categories exactly.
            model._amend_schema(exact_categories=False)
        elif isinstance(model, FittedClassifier) and isinstance(model.classes[0], str | bool):
            model._set(predictedLabelCol=model._value("predictedLabelCol") or "predictedLabel")
        if slots.TIMES.intersection(model._schema.typed_slots.values()):
            spark.conf.set("spark.sql.session.timeZone", model._schema.time_zone)
        return cls(stages[: ours[-1]], model, stages[ours[-1] + 1 :], layout)

    def read(self, spark: SparkSession, path: str, options: ReadOptions) -> Table:
        """Read the file to score, with the types that its columns had in training."""
        if self.layout:
            spelt = options.with_defaults(**self.layout.spelling)
            return read_table(ReadRequest(spark, path, spelt, self.layout))
        layout = Layout() if self.before else _layout_of(self.model)
        table = read_table(ReadRequest(spark, path, options, layout))
        if table.format not in ("csv", "json"):
            return table
        tokens = MISSING_TOKENS if options.missing is None else []
        conversions = dict(table.conversions)
        for name, known, is_indexed in _categorical_columns([*self.before, self.model]):
            if name in conversions:
                conversions[name] = _as_categories(table, name, known, is_indexed, tokens)
        return replace(table, conversions=conversions)

    def transform(self, rows: DataFrame) -> DataFrame:
        """Apply all stages, and drop the columns that were made only for the model."""
        prepared = PipelineModel(self.before).transform(rows)
        made = [name for name in prepared.columns if name not in rows.columns]
        return PipelineModel([self.model, *self.after]).transform(prepared).drop(*made)


def _flattened(stages: Sequence[Any]) -> Iterator[Any]:
    for stage in stages:
        if isinstance(stage, PipelineModel):
            yield from _flattened(stage.stages)
        elif isinstance(stage, CrossValidatorModel | TrainValidationSplitModel):
            yield from _flattened([stage.bestModel])
        else:
            yield stage


def _layout_of(model: Any) -> Layout:
    """Describe the columns that a model reads, as far as it knows their types."""
    schema, names = model._schema, model._value("featuresCols")
    if names is None:
        return Layout({model._value("featuresCol"): Kind.VECTOR}, width=schema.width)
    trained = {schema.name_of(slot): schema.kind_of(slot) for slot in schema.plain_slots}
    return Layout({name: _KINDS[trained[name]] for name in names if trained.get(name) in _KINDS})


def _categorical_columns(stages: list[Any]) -> Iterator[tuple[str, Sequence[str], bool]]:
    """Yield each column that a stage reads as text, its categories, and whether it is indexed."""
    for stage in stages:
        if isinstance(stage, StringIndexerModel):
            names = stage.getInputCols() if stage.isSet("inputCols") else [stage.getInputCol()]
            yield from ((n, known, True) for n, known in zip(names, stage.labelsArray, strict=True))
        elif isinstance(stage, Fitted):
            known = getattr(stage, "textCategories", {})
            yield from ((name, known.get(name, []), False) for name in stage.textFeatures)


def _as_categories(
    table: Table, name: str, known: Sequence[str], is_indexed: bool, tokens: list[str]
) -> Conversion:
    """Write cells as training's categories were: `007` is no number, and `NA` may be a value."""
    typed = table.conversions[name].value
    if is_indexed and table.kinds[name] is Kind.NUMBER and all(map(_CAST_DOUBLE.fullmatch, known)):
        return Conversion(typed.cast("double"))
    has_spaces = any(word != word.strip() for word in known)
    cell = column(name) if has_spaces else F.trim(column(name))
    values = [word for word in known if word.strip().upper() in tokens]
    return Conversion(F.when(typed.isNotNull() | cell.isin(values), cell))
