"""Passes over a DataFrame that bring only a summary of its rows to the driver."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from spark_hist_boost.data.dataset import Summariser, summary_of
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.session import JobRunner, pack, runner_for

Reading = Callable[[Iterable[pa.RecordBatch]], Iterator]  # to the chunks that a summariser takes


@contextmanager
def running(dataset: DataFrame, context: str) -> Iterator[JobRunner]:
    """Yield a runner of jobs. An error that the rows cause gets `context` in front."""
    with runner_for(dataset.sparkSession) as runner, blaming_input(context):
        yield runner


def summarise(
    runner: JobRunner, rows: DataFrame, read: Reading, summariser: Summariser, partitions: int = 0
) -> Any:
    """Run one pass. `partitions` is their number, if it is known."""
    task = runner.ship(partial(_summarise_batches, read, summariser))
    cells = rows.mapInArrow(task, "summary binary")
    return runner.run_once(partial(runner.merge_cells, cells, summariser.merge, partitions), None)


def _summarise_batches(
    read: Reading, summariser: Summariser, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    yield pa.record_batch({"summary": [pack(summary_of(read(batches), summariser))]})
