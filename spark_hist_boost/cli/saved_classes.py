"""Spark imports whatever class a saved stage names, so all the names are checked beforehand."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession

import spark_hist_boost
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.storage import HadoopPath

# Not all of pyspark.ml: its `connect` package has models that load through pickle.
_SPARKS = re.compile(
    r"(pyspark|org\.apache\.spark)\.ml\."
    r"((classification|clustering|evaluation|feature|fpm|pipeline|recommendation|regression|tuning)"
    r"\.)?[A-Z]\w*"
)
_FOLDER_NAME = re.compile(r"\w[\w .-]*")  # neither a path nor a glob


def check_classes(spark: SparkSession, folder: HadoopPath) -> None:
    """Pipelines, tuners and OneVsRest keep their parts in folders below their own."""
    if (folder / "metadata").exists():
        for line in spark.read.text(str(folder / "metadata")).collect():
            _check_metadata(line[0], folder)
    for name in folder.child_names():
        if (folder / name).is_folder():
            check_classes(spark, folder / name)


def _check_metadata(line: str, folder: HadoopPath) -> None:
    try:
        metadata = json.loads(line)
        is_known = _is_known(metadata["class"])
        strays = [name for name in _named_parts(metadata) if not _FOLDER_NAME.fullmatch(name)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / 'metadata'} cannot be read: {error!r}") from None
    if not is_known:
        raise InputError(
            f"{folder} names the class {metadata['class']!r}, which is neither ours nor one of "
            "pyspark.ml's stages. If you trust the model, load it in PySpark."
        )
    if strays:
        raise InputError(f"{folder} names a part {strays[0]!r}, which is no plain folder name.")


def _is_known(name: str) -> bool:
    module, _, own = name.rpartition(".")
    if module == "spark_hist_boost":
        return own in spark_hist_boost.__all__ and hasattr(getattr(spark_hist_boost, own), "load")
    return name == "spark_hist_boost.ps.ParameterServer" or bool(_SPARKS.fullmatch(name))


def _named_parts(metadata: dict[str, Any]) -> Iterator[str]:
    """Spark joins these to the path, so they could lead out of the folders that are checked."""
    params = metadata["paramMap"]
    yield from params.get("stageUids", ())
    decoded = (lambda value: value) if metadata["class"].startswith("pyspark.") else json.loads
    for param in (param for own in params.get("estimatorParamMaps", ()) for param in own):
        if "isJson" in param and not decoded(param["isJson"]):  # then the value is a stage's folder
            yield decoded(param["value"])
