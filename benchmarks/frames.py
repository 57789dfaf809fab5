"""The workloads as cached DataFrames, one partition a slot."""

from functools import partial
from pathlib import Path

from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql.functions import array
from pyspark.sql.types import DoubleType, StructType

from benchmarks.session import local_spark
from benchmarks.workloads import sparse_vectors

_SCHEMA = StructType().add("features", VectorUDT()).add("label", DoubleType())


def cached_columns(folder: Path) -> DataFrame:
    return _cached(_read(folder))


def cached_vectors(folder: Path, width: int = 0) -> DataFrame:
    """Of `features` and `label`. `width` is the one that sparse vectors declare."""
    rows = _read(folder)
    if "indices" in rows.columns:
        return _cached(rows.mapInArrow(partial(sparse_vectors, width), _SCHEMA))
    features = array_to_vector(array(*rows.drop("label").columns))
    return _cached(rows.select(features.alias("features"), "label"))


def _read(folder: Path) -> DataFrame:
    spark = local_spark()
    return spark.read.parquet(str(folder)).repartition(spark.sparkContext.defaultParallelism)


def _cached(frame: DataFrame) -> DataFrame:
    frame.cache().count()
    return frame
