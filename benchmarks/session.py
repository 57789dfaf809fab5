"""The Spark session that every contender gets: the default settings, as most users have them."""

import os
import shlex
import sys

from pyspark.sql import SparkSession

from benchmarks import CORES

SPARK_ARGUMENTS = [
    *("--conf", "spark.driver.host=127.0.0.1"),
    # Room for the cached input and for the copies of it that MLlib caches.
    *("--driver-memory", "8g"),
    # A failed trial prints its log.
    *("--conf", "spark.log.level=ERROR"),
]


def local_spark(master: str = f"local[{CORES}]") -> SparkSession:
    """The first call decides the master."""
    if session := SparkSession.getActiveSession():
        return session
    os.environ["PYSPARK_SUBMIT_ARGS"] = shlex.join(
        [*SPARK_ARGUMENTS, "--master", master, "pyspark-shell"]
    )
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    return SparkSession.builder.appName("benchmarks").getOrCreate()
