"""jobs/predict.py: score rows with a saved model."""

from collections.abc import Sequence
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame, SparkSession

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.csv_writer import write_csv
from spark_hist_boost.cli.job import exit_code_of, start_spark
from spark_hist_boost.cli.names import column, unused_name
from spark_hist_boost.cli.options import PredictOptions, parse_predict_options
from spark_hist_boost.cli.reading import read_table
from spark_hist_boost.cli.table import Kind, Layout
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.cluster.storage import HadoopPath, replacing
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.model import Fitted, FittedClassifier


def main(argv: Sequence[str]) -> int:
    def job() -> None:
        options = parse_predict_options(argv)
        predict(start_spark("predict"), options)

    return exit_code_of(job)


def predict(spark: SparkSession, options: PredictOptions) -> None:
    output = HadoopPath(spark, options.output)
    if output.is_folder() and output.child_names() and not (output / "_SUCCESS").exists():
        raise InputError(f"{output} is a folder of other files than predictions: name a new one")
    with replacing(output.parent, [output.name], options.overwrite) as scratch:
        model = _load_model(spark, options.model)
        table = read_table(spark, options.data, options.format, _layout(model))
        scored = model.transform(table.rows)
        with blaming_input(f"cannot score {options.data}"):
            if output.name.lower().endswith(".csv"):
                write_csv(_with_plain_probabilities(scored, model), scratch / output.name)
            else:
                scored.write.parquet(str(scratch / output.name))
    say(f"Wrote {output}")


def _load_model(spark: SparkSession, path: str) -> Any:
    folder = HadoopPath(spark, path)
    if not (folder / "stages").exists():
        nearby = f" Did you mean {folder / 'model'}?" if (folder / "model").exists() else ""
        raise InputError(f"{path} is not a model that train.py saved.{nearby}")
    with blaming_input(f"cannot load the model {path}"):
        stages = PipelineModel.load(path).stages
    if len(stages) != 1 or not isinstance(stages[0], Fitted):
        raise InputError(f"{path} is a pipeline that train.py did not save: load it in PySpark")
    return stages[0]


def _layout(model: Any) -> Layout:
    offset = model.getOffsetCol() if model.hasParam("offsetCol") else None
    kinds = {offset: Kind.NUMBER} if offset else {}
    if not model.isSet("featuresCols"):
        return Layout({model.getFeaturesCol(): Kind.VECTOR} | kinds, model.numFeatures)
    text = set(model.textFeatures)
    names = model.getFeaturesCols()
    return Layout({name: Kind.TEXT if name in text else Kind.NUMBER for name in names} | kinds)


def _with_plain_probabilities(scored: DataFrame, model: Any) -> DataFrame:
    """A column for each class in place of the vectors, which a spreadsheet cannot use."""
    if not isinstance(model, FittedClassifier):
        return scored
    name, raw = (model.getOrDefault(param) for param in ("probabilityCol", "rawPredictionCol"))
    probabilities = vector_to_array(column(name))
    by_class: dict[str, Column] = {}
    for index, label in enumerate(model.classes):
        class_name = unused_name(f"{name}_{_spelt(label)}", [*scored.columns, *by_class])
        by_class[class_name] = probabilities[index]
    return scored.withColumns(by_class).drop(name, raw)


def _spelt(label: float | bool | str) -> str:
    if isinstance(label, bool):
        return str(label).lower()
    return label if isinstance(label, str) else f"{label:.15g}"
