"""libsvm files: a `label` column, and sparse vectors in `features`."""

from pyspark.ml.linalg import SparseVector, VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.table import Layout, Table
from spark_hist_boost.errors import InputError

_VALUE = r"(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|NaN|[-+]?Infinity)"
_LINE = rf"^\s*(?:#.*|{_VALUE}(?: +0*[1-9]\d*:{_VALUE})*+)?\s*$"


def read_libsvm(spark: SparkSession, path: str, layout: Layout | None) -> Table:
    """A file's width is its highest index, so files of one data set can differ in it."""
    _check_lines(spark, path)
    rows = spark.read.format("libsvm").load(path)
    found = rows.schema["features"].metadata["numFeatures"]
    width = layout.width if layout and layout.width else found
    if found < width:
        rows = spark.read.format("libsvm").load(path, numFeatures=width)
    elif found > width:
        say(f"  indices {width + 1} to {found} are left out: the training data has none of them")
        rows = _truncated(rows, width)
    return Table(rows, "libsvm", width)


def _check_lines(spark: SparkSession, path: str) -> None:
    """Spark's own errors do not show the line, and it reads `1:2:3` as `1:2`."""
    if bad := spark.read.text(path).where(~F.col("value").rlike(_LINE)).head():
        raise InputError(
            f"{path} has a line that is not 'LABEL INDEX:VALUE ...', with spaces between "
            f"the entries and indices from 1: {bad.value[:200]!r}"
        )


def _truncated(rows: DataFrame, width: int) -> DataFrame:
    # VectorSlicer would take time in proportion to the width, not to the entries.
    def truncate(vector: SparseVector) -> SparseVector:
        kept = vector.indices < width
        return SparseVector(width, vector.indices[kept], vector.values[kept])

    return rows.withColumn("features", F.udf(truncate, VectorUDT(), useArrow=False)("features"))
