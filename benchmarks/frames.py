"""The workloads as cached DataFrames of `features` and `label`, one partition a core."""

from functools import partial
from pathlib import Path

from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql.functions import array
from pyspark.sql.types import DoubleType, StructType

from benchmarks import CORES
from benchmarks.session import local_spark
from benchmarks.workloads import DENSE_FEATURES, sparse_vectors

_SCHEMA = StructType().add("features", VectorUDT()).add("label", DoubleType())


def cached_vectors(folder: Path, width: int = 0) -> DataFrame:
    """`width` is the one that sparse vectors declare. The dense workload needs none."""
    rows = local_spark().read.parquet(str(folder)).repartition(CORES)
    if "indices" in rows.columns:
        frame = rows.mapInArrow(partial(sparse_vectors, width), _SCHEMA)
    else:
        frame = rows.select(array_to_vector(array(*DENSE_FEATURES)).alias("features"), "label")
    frame.cache().count()
    return frame
