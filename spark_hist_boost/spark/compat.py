"""The calls that differ between PySpark 3.5, 4.x and Spark Connect."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyspark
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from spark_hist_boost.spark_home import release

VERSION = release(pyspark.__version__)
_IS_SPARK_3 = VERSION < (4, 0)
_ROWS_PER_PARTITION = 50_000


def is_connect(spark: SparkSession) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def to_arrow(frame: DataFrame) -> pa.Table:
    if _IS_SPARK_3:
        batches = frame._collect_as_arrow()  # type: ignore[operator]
        return pa.Table.from_batches(batches, None if batches else to_arrow_schema(frame.schema))
    return frame.toArrow()


def from_arrow(spark: SparkSession, table: pa.Table) -> DataFrame:
    if _IS_SPARK_3:
        rows = list(zip(*table.to_pydict().values(), strict=True))
        return spark.createDataFrame(rows, from_arrow_schema(table.schema))
    return spark.createDataFrame(table)


def coalesced(cached: DataFrame, rows: int) -> DataFrame:
    """Merge small partitions. Spark 3 caches a shuffle's 200, and each costs a Python task."""
    if not _IS_SPARK_3:
        return cached
    slots = cached.sparkSession.sparkContext.defaultParallelism
    return cached.coalesce(max(slots, rows // _ROWS_PER_PARTITION))


def metadata_context(spark: SparkSession) -> Any:
    """Return the object that `saveMetadata` and `loadMetadata` take."""
    return spark.sparkContext if _IS_SPARK_3 else spark


def inheriting_thread(spark: SparkSession, run: Callable[[], None]) -> pyspark.InheritableThread:
    """Return a thread whose jobs get the job group, pool and tags of the one that starts it."""
    session: dict[str, Any] = {} if _IS_SPARK_3 else {"session": spark}
    return pyspark.InheritableThread(run, daemon=True, **session)


def is_stopped(spark: SparkSession) -> bool:
    if is_connect(spark):
        return bool(spark.is_stopped)  # type: ignore[attr-defined]
    return spark.sparkContext._jsc is None


def active_context() -> Any:
    """Return this process's SparkContext, or None. A Connect client may lack the very class."""
    return getattr(getattr(pyspark, "SparkContext", None), "_active_spark_context", None)
