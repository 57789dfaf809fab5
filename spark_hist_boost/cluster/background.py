"""A Spark job that runs beside the calling thread, and can be stopped without touching others."""

import time
from collections.abc import Callable

from pyspark.sql import SparkSession

from spark_hist_boost.cluster.engine import new_tag
from spark_hist_boost.cluster.versions import inheriting_thread, is_stopped

_CANCEL_SECONDS = 10.0


class BackgroundJob:
    """It inherits the caller's job group and pool, so cancelling that group cancels it too."""

    def __init__(self, spark: SparkSession, action: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self._spark, self._context = spark, spark.sparkContext
        self._tag = new_tag()
        self._thread = inheriting_thread(spark, lambda: self._run(action))
        self._thread.start()

    def _run(self, action: Callable[[], object]) -> None:
        try:
            self._context.addJobTag(self._tag)
            action()
        except Exception as error:
            self.error = error

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self, grace_seconds: float) -> None:
        """Let it end by itself, or else cancel it. A cancel sent before submission is lost."""
        self._thread.join(grace_seconds)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self.running and time.monotonic() < deadline and not is_stopped(self._spark):
            self._context.cancelJobsWithTag(self._tag)
            self._thread.join(0.1)
