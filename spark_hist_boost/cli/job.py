"""What all jobs share: the Spark session, the exit code and the console output."""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from pyspark.sql import SparkSession

from spark_hist_boost.display import showProgress
from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.spark.compat import active_context, is_connect
from spark_hist_boost.spark.failures import SPARK_ERRORS, cause_of
from spark_hist_boost.spark.storage import StorageError

_SETTINGS = {
    # Without this, cached rows lie in spark.sql.shuffle.partitions pieces, however few they are.
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
    # A filter on n columns that are then renamed would be rewritten in 2^n ways.
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.session.timeZone": "UTC",  # A file must mean the same on every machine.
    "spark.sql.ansi.enabled": "true",  # A cast that fails in --label or --where is an error.
    "spark.sql.legacy.javaCharsets": "true",  # This allows --encoding cp1252.
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
}


def start_spark(job_name: str) -> SparkSession:
    """Return a session with the jobs' settings, except where the user has configured others."""
    is_borrowed = active_context() is not None  # A platform has started Spark, and may share it.
    try:
        spark = SparkSession.builder.appName(f"spark_hist_boost {job_name}").getOrCreate()
    except SPARK_ERRORS as error:
        raise FitError(f"Spark did not start: {cause_of(error)}") from None
    if is_connect(spark):
        raise InputError("the jobs need a classic Spark session, not Connect: unset SPARK_REMOTE")
    setting = spark.sparkContext.getConf().get
    for key, value in _SETTINGS.items():
        spark.conf.set(key, setting(key, value))
    # Spark and PySpark log a stack trace for each error that the jobs report in one line. In
    # cluster mode nobody watches the console, and the log is all that an operator has.
    if not is_borrowed and setting("spark.submit.deployMode") != "cluster":
        spark.sparkContext.setLogLevel(setting("spark.log.level", "OFF"))
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
    return spark


def exit_code_of(job: Callable[[], object]) -> int:
    """Run a job, and report its failure in one line. Unforeseen errors keep their traceback."""
    try:
        job()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    except (InputError, FitError, StorageError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def say(line: str) -> None:
    print(line, flush=True)


def warn(problem: str) -> str:
    """Print a warning and return it, so that the caller can keep it for the report."""
    say(f"Warning: {problem}")
    return problem


def showing_progress(spark: SparkSession) -> AbstractContextManager:
    """Show a fit's progress: as a bar on a terminal, and as lines elsewhere."""
    jvm: Any = spark._jvm  # spark-submit pipes Python's output, so only the JVM sees the terminal.
    return showProgress(bar=sys.stdout.isatty() or jvm.System.console() is not None)
