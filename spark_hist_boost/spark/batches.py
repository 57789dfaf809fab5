"""Bounds on the Arrow batches in which Spark 3.5 hands rows to Python.

Spark 4 ends a batch at 64 MB. Spark 3.5 ends it only at 10,000 rows, and fails where a column of it
reaches 2 GiB. That number is a setting of the session, which other threads and fits are using. So
a DataFrame is moved to a copy of its session that has a lower one. Copies share Spark's cache, and
all DataFrames that are derived from the moved one stay in its copy.

What `transform` returns must stay in the user's session, so there long rows go round the batches.
"""

import math
import re
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.spark.compat import VERSION

COUNTS_ONLY_ROWS = VERSION < (4, 0)

_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
_DEFAULT_BATCH_ROWS = 10_000
_BATCH_BYTES = 64 << 20
_MOST_BATCH_BYTES = 512 << 20  # for batches that cannot be made smaller
_SAMPLED_ROWS = 16
_OVERFLOW = re.compile(r"OversizedAllocationException|arrow\.memory\.OutOfMemory|direct buffer")


def batch_rows(spark: SparkSession) -> int:
    """Return the session's most rows in a batch."""
    rows = int(str(spark.conf.get(_BATCH_ROWS)))
    return rows if rows > 0 else 2**31 - 1


def in_batches_of(frame: DataFrame, rows: int) -> DataFrame:
    """Return the DataFrame with at most so many rows in a batch, where bytes do not end one."""
    if not COUNTS_ONLY_ROWS or batch_rows(frame.sparkSession) <= rows:
        return frame
    spark: Any = frame.sparkSession
    copy = SparkSession(spark.sparkContext, spark._jsparkSession.cloneSession())
    copy.conf.set(_BATCH_ROWS, str(rows))
    datasets = spark._jvm.org.apache.spark.sql.Dataset
    return DataFrame(datasets.ofRows(copy._jsparkSession, frame._jdf.logicalPlan()), copy)


def in_bounded_batches(frame: DataFrame) -> DataFrame:
    """Return the DataFrame with batches that suit its first rows. This may run a job."""
    if not COUNTS_ONLY_ROWS:
        return frame
    sample = frame.limit(_SAMPLED_ROWS)._jdf.queryExecution().executedPlan().executeCollect()
    longest = max((row.getSizeInBytes() for row in sample), default=1)
    return in_batches_of(frame, max(_BATCH_BYTES // longest, 1))


def longest_batched_row(spark: SparkSession) -> float:
    """Return the most doubles that a row may have if the session's batches are to fit."""
    if not COUNTS_ONLY_ROWS:
        return math.inf
    # A session without a limit must not send even short rows the slow way.
    return _MOST_BATCH_BYTES // (8 * min(batch_rows(spark), _DEFAULT_BATCH_ROWS))


def is_overflow(error: BaseException) -> bool:
    """Return whether a job failed for a batch that fewer rows would have made small enough."""
    return COUNTS_ONLY_ROWS and bool(_OVERFLOW.search(str(error)))
