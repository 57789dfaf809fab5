"""A Spark job that runs beside the calling thread, for as long as a fit's workers live."""

import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from spark_hist_boost.collective.channel import POLL_SECONDS
from spark_hist_boost.spark.compat import inheriting_thread, is_stopped, to_arrow
from spark_hist_boost.spark.failures import as_loss
from spark_hist_boost.spark.session import JobRunner, pack

_CANCEL_SECONDS = 10.0


class BackgroundJob:
    """Runs `task` on each partition's batches, and can be stopped without touching other jobs.

    It inherits the caller's job group and pool, so cancelling that group cancels it too.
    """

    def __init__(
        self, runner: JobRunner, frame: DataFrame, task: Callable[[Iterator], Iterable]
    ) -> None:
        def packed(batches: Iterator) -> Iterator[pa.RecordBatch]:
            return (pa.record_batch({"result": [pack(result)]}) for result in task(batches))

        self._runner, self._shipped = runner, ExitStack()
        self._error: Exception | None = None
        tasks = frame.mapInArrow(runner.ship(packed, self._shipped), "result binary")

        def run() -> None:
            try:
                self._results = to_arrow(tasks)["result"]
            except Exception as error:
                self._error = error

        with runner.labelled() as self.tag:  # The thread inherits the tag when it starts.
            self._thread = inheriting_thread(runner.spark, run)
            self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def ends_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self.running

    def results(self) -> list[Any]:
        """Wait for the job, and return all that its tasks yielded. A failure is a loss."""
        self._thread.join()
        if self._error is not None:
            raise as_loss(self._error)
        return [pickle.loads(result.as_buffer()) for result in self._results]

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Let the job end, or else cancel it repeatedly: a cancel before its submission is lost."""
        with self._shipped:
            self._thread.join(grace_seconds)
            deadline, spark = time.monotonic() + _CANCEL_SECONDS, self._runner.spark
            while self.running and time.monotonic() < deadline and not is_stopped(spark):
                self._runner.cancel(self.tag)
                self._thread.join(POLL_SECONDS)
