"""A job's model: a PipelineModel, with the layout of its input beside the stages."""

from typing import Any

from pyspark.ml import PipelineModel
from pyspark.ml.util import DefaultParamsReader
from pyspark.sql import SparkSession

from spark_hist_boost.cli.files.table import Layout
from spark_hist_boost.cli.saved_classes import check_classes
from spark_hist_boost.cluster.failures import blaming_input
from spark_hist_boost.cluster.storage import HadoopPath
from spark_hist_boost.cluster.versions import metadata_context
from spark_hist_boost.errors import InputError

LAYOUT = "input.json"


def save_model(model: Any, layout: Layout, folder: HadoopPath) -> None:
    PipelineModel([model]).save(str(folder))
    (folder / LAYOUT).write_text(layout.to_json())


def load_stages(spark: SparkSession, path: str) -> list[Any]:
    """Of a pipeline, or of a model that was saved alone."""
    folder = HadoopPath(spark, path)
    if not (folder / "metadata").exists():
        nearby = f" Did you mean {folder / 'model'}?" if (folder / "model").exists() else ""
        raise InputError(f"{path} is not a saved model.{nearby}")
    with blaming_input(f"cannot load the model {path}"):
        check_classes(spark, folder)
        if (folder / "stages").exists():
            return PipelineModel.load(path).stages
        return [DefaultParamsReader.loadParamsInstance(path, metadata_context(spark))]


def load_layout(spark: SparkSession, path: str) -> Layout:
    file = HadoopPath(spark, path) / LAYOUT
    if not file.exists():
        raise InputError(f"{path} is a model that the train job did not save: load it in PySpark")
    try:
        return Layout.from_json(file.read_bytes())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} cannot be read: {error!r}") from None
