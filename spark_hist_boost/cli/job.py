"""What every job has: a Spark session, and an exit code."""

import logging
import sys
from collections.abc import Callable

from pyspark.sql import SparkSession

from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.spark.compat import is_connect

_SETTINGS = {
    # Or the cached rows would lie in spark.sql.shuffle.partitions pieces, however few they are.
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
    # A filter on n columns that are then renamed would be rewritten in 2^n ways.
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.session.timeZone": "UTC",  # so that a file means the same on every machine
    "spark.sql.ansi.enabled": "true",  # a cast that fails in --label or --where is an error
    "spark.sql.legacy.javaCharsets": "true",  # --encoding cp1252
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
}


def start_spark(job_name: str) -> SparkSession:
    spark = SparkSession.builder.appName(f"spark_hist_boost {job_name}").getOrCreate()
    if is_connect(spark):
        raise InputError("the jobs need a classic Spark session, not Connect: unset SPARK_REMOTE")
    for key, value in _SETTINGS.items():
        spark.conf.set(key, spark.sparkContext.getConf().get(key, value))
    # Spark and PySpark log a stack trace for each error that the jobs report in one line.
    spark.sparkContext.setLogLevel(spark.sparkContext.getConf().get("spark.log.level", "OFF"))
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
    return spark


def exit_code_of(job: Callable[[], object]) -> int:
    """Any other error is unforeseen: it keeps its traceback, and Python exits with 1."""
    try:
        job()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    except (InputError, FitError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
