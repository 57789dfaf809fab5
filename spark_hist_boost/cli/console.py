"""What the jobs print."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from pyspark.sql import SparkSession

from spark_hist_boost.display import showProgress


def say(line: str) -> None:
    print(line, flush=True)


def warn(problem: str) -> str:
    say(f"Warning: {problem}")
    return problem


def showing_progress(spark: SparkSession) -> AbstractContextManager:
    """spark-submit pipes Python's output through its JVM, so only that can see the terminal."""
    jvm: Any = spark._jvm
    return showProgress(bar=sys.stdout.isatty() or jvm.System.console() is not None)
