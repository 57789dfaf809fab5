"""Saving and loading a job's model: a PipelineModel, with its input's `Layout` beside the stages.

Spark imports whatever class a saved stage names, so all the names are checked before loading.
An `SQLTransformer` may be loaded but not run, since SQL can call any Java method or drop a table.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.ml.util import DefaultParamsReader
from pyspark.sql import SparkSession

import spark_hist_boost
from spark_hist_boost.cli.columns import Kind
from spark_hist_boost.cli.io.cell_types import DECIMAL_READINGS
from spark_hist_boost.cli.io.table import Layout
from spark_hist_boost.cli.options import MISSING_TOKENS
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.schema import CellFormat
from spark_hist_boost.spark.compat import metadata_context
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath

_LAYOUT_FILE = "input.json"
# This leaves out pyspark.ml.connect, whose models load through pickle.
_SPARK_STAGE = re.compile(
    r"(pyspark|org\.apache\.spark)\.ml\."
    r"((classification|clustering|evaluation|feature|fpm|pipeline|recommendation|regression|tuning)"
    r"\.)?[A-Z]\w*"
)
_FOLDER_NAME = re.compile(r"\w[\w .-]*")  # neither a path nor a glob


def attach_cell_format(model: Any, layout: Layout, file_format: str) -> None:
    """Make the model read text cells as the jobs do, even where they come from pandas."""
    if file_format not in ("csv", "json"):
        return
    missing, readings = layout.spelling.get("missing"), layout.readings.items()
    marks = {reading: mark for mark, reading in DECIMAL_READINGS.items()}
    cells = CellFormat(
        missing=MISSING_TOKENS if missing is None else missing,
        time_patterns={name: how for name, how in readings if layout.kinds[name] is Kind.TIME},
        decimal_marks={name: marks[how] for name, how in readings if how in marks},
    )
    model._amend_schema(cells=cells)


def save_model(model: Any, layout: Layout, folder: HadoopPath) -> None:
    PipelineModel([model]).save(str(folder))
    (folder / _LAYOUT_FILE).write_text(layout.to_json())


def load_stages(spark: SparkSession, path: str, *, to_run: bool = False) -> list[Any]:
    """Load the stages of a pipeline, or a model that was saved alone, if all are trusted."""
    folder = HadoopPath(spark, path)
    if not (folder / "metadata").exists():
        nearby = f" Did you mean {folder / 'model'}?" if (folder / "model").exists() else ""
        raise InputError(f"{path} is not a saved model.{nearby}")
    with blaming_input(f"cannot load the model {path}"):
        _check_classes(spark, folder, to_run)
        if (folder / "stages").exists():
            return PipelineModel.load(path).stages
        return [DefaultParamsReader.loadParamsInstance(path, metadata_context(spark))]


def load_layout(spark: SparkSession, path: str) -> Layout | None:
    """Load the layout of the model at `path`, or return None if the train job did not save it."""
    file = HadoopPath(spark, path) / _LAYOUT_FILE
    if not file.exists():
        return None
    try:
        return Layout.from_json(file.read_bytes())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} cannot be read: {error!r}") from None


def _check_classes(spark: SparkSession, folder: HadoopPath, to_run: bool) -> None:
    """Check this folder and those below, where pipelines, tuners and OneVsRest keep parts."""
    if (folder / "metadata").exists():
        for line in spark.read.text(str(folder / "metadata")).collect():
            _check_metadata(line[0], folder, to_run)
    for name in folder.child_names():
        if (folder / name).is_folder():
            _check_classes(spark, folder / name, to_run)


def _check_metadata(line: str, folder: HadoopPath, to_run: bool) -> None:
    try:
        metadata = json.loads(line)
        is_trusted = _is_trusted(metadata["class"])
        unsafe = [name for name in _subfolders(metadata) if not _FOLDER_NAME.fullmatch(name)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / 'metadata'} cannot be read: {error!r}") from None
    if not is_trusted:
        raise InputError(
            f"{folder} names the class {metadata['class']!r}, which is neither ours nor one of "
            "pyspark.ml's stages. If you trust the model, load it in PySpark."
        )
    if to_run and metadata["class"].endswith(".SQLTransformer"):
        raise InputError(
            f"{folder} is an SQLTransformer, whose statement could run any code. If you trust the "
            "model, load it in PySpark."
        )
    if unsafe:
        raise InputError(f"{folder} names a part {unsafe[0]!r}, which is no plain folder name.")


def _is_trusted(path: str) -> bool:
    module, _, name = path.rpartition(".")
    if module == "spark_hist_boost":
        return name in spark_hist_boost.__all__ and hasattr(getattr(spark_hist_boost, name), "load")
    return path == "spark_hist_boost.ps.ParameterServer" or bool(_SPARK_STAGE.fullmatch(path))


def _subfolders(metadata: dict[str, Any]) -> Iterator[str]:
    """Yield the names that Spark joins to the path, which could lead out of the checked folders."""
    params = metadata["paramMap"]
    yield from params.get("stageUids", ())
    decoded = (lambda value: value) if metadata["class"].startswith("pyspark.") else json.loads
    for param in (param for point in params.get("estimatorParamMaps", ()) for param in point):
        if "isJson" in param and not decoded(param["isJson"]):  # The value is a stage's folder.
            yield decoded(param["value"])
