"""A Spark job that runs beside the calling thread, for as long as a fit's workers live."""

import io
import pickle
import threading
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
_PIECE_BYTES = 1 << 24  # Spark Connect limits the size of a row.


class BackgroundJob:
    """Runs `task` on each partition's batches, and can be stopped without touching other jobs.

    It inherits the caller's job group and pool, so cancelling that group cancels it too.
    """

    def __init__(
        self, runner: JobRunner, frame: DataFrame, task: Callable[[Iterator], Iterable]
    ) -> None:
        def packed(batches: Iterator) -> Iterator[pa.RecordBatch]:
            for result in map(pack, task(batches)):
                for start in range(0, len(result), _PIECE_BYTES):
                    yield pa.record_batch({"result": [result[start : start + _PIECE_BYTES]]})

        self._runner, self._shipped = runner, ExitStack()
        self._error: Exception | None = None
        self._ended = threading.Event()  # After Ctrl-C in `join`, a live thread passes for ended.
        tasks = frame.mapInArrow(runner.ship(packed, self._shipped), "result binary")

        def run() -> None:
            try:
                self._results = to_arrow(tasks)["result"]
            except Exception as error:
                self._error = error
            finally:
                self._ended.set()

        with runner.labelled() as self.tag:  # The thread inherits the tag when it starts.
            self._thread = inheriting_thread(runner.spark, run)
            self._thread.start()

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def results(self) -> list[Any]:
        """Wait for the job, and return all that its tasks yielded. A failure is a loss."""
        self._ended.wait()
        if self._error is not None:
            raise as_loss(self._error)
        pickles, results = io.BytesIO(b"".join(self._results.to_pylist())), []
        while pickles.tell() < pickles.getbuffer().nbytes:
            results.append(pickle.load(pickles))
        return results

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Let the job end, or else cancel it repeatedly: a cancel before its submission is lost."""
        with self._shipped:
            self._ended.wait(grace_seconds)
            deadline, spark = time.monotonic() + _CANCEL_SECONDS, self._runner.spark
            while self.running and time.monotonic() < deadline and not is_stopped(spark):
                self._runner.cancel(self.tag)
                self._ended.wait(POLL_SECONDS)
            self._thread.join(0 if self.running else _CANCEL_SECONDS)
