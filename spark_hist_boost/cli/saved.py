"""A job's model: a PipelineModel, with the layout of its input beside the stages."""

from typing import Any

from pyspark.ml import PipelineModel
from pyspark.ml.util import DefaultParamsReader
from pyspark.sql import SparkSession

from spark_hist_boost.cli.io.cell_types import DECIMAL_READINGS
from spark_hist_boost.cli.io.spelling import MISSING_TOKENS
from spark_hist_boost.cli.io.table import Kind, Layout
from spark_hist_boost.cli.saved_classes import check_classes
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.schema import CellFormat
from spark_hist_boost.spark.compat import metadata_context
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

LAYOUT = "input.json"


def teach_cells(model: Any, layout: Layout, file_format: str) -> None:
    """So that the model reads its text file's cells as the jobs do, however they reach it."""
    if file_format not in ("csv", "json"):
        return
    missing, readings = layout.spelling.get("missing"), layout.readings.items()
    marks = {reading: mark for mark, reading in DECIMAL_READINGS.items()}
    cells = CellFormat(
        missing=MISSING_TOKENS if missing is None else missing,
        time_patterns={name: own for name, own in readings if layout.kinds[name] is Kind.TIME},
        decimal_marks={name: marks[own] for name, own in readings if own in marks},
    )
    model._amend_schema(cells=cells)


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
