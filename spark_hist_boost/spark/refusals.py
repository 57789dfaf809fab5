"""The calls that a managed Spark Connect server may refuse, each with what stands in for it.

Databricks' serverless compute has no cache, and raises an error for all but a few keys of the
configuration, even if a default is given. No call tells what a server allows, so each is tried.
"""

from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost.spark.compat import is_connect


def read_conf(spark: SparkSession, key: str, default: str) -> str:
    """Return a key of the session's configuration, or `default` if it is unset or refused."""
    try:
        return str(spark.conf.get(key, default))
    except PySparkException:
        return default


def session_zone(spark: SparkSession) -> str:
    """Return the session's time zone. Another would change what times mean, so none is guessed."""
    try:
        return str(spark.conf.get("spark.sql.session.timeZone"))
    except PySparkException:  # Spark evaluates this query without a job.
        return spark.sql("SELECT current_timezone() FROM VALUES (0)").collect()[0][0]


def try_persist(frame: DataFrame, copies: int) -> bool:
    """Persist the DataFrame, or return False if the server refuses. Each job then computes it."""
    try:
        frame.persist(StorageLevel(True, True, False, deserialized=True, replication=copies))
    except PySparkException:
        if is_connect(frame.sparkSession):
            return False
        raise
    return True
