"""A parameter server for your own algorithms. `docs/parameter-server.md` shows how to use it."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.collective.loop import train
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import ResolvedColumn, quoted, require_spark
from spark_hist_boost.ml.estimator import Trainer
from spark_hist_boost.ml.fitting import PhaseClock, TrainingSummary
from spark_hist_boost.ml.logistic import ServerParams
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.frames import FrameAlgorithm, Measurer, Step, read_frames
from spark_hist_boost.ps.learner import PassLearner, Schedule, ServerStrategy
from spark_hist_boost.ps.tables import Table, tables_from, tables_to_rows
from spark_hist_boost.spark.dataset import as_it_is
from spark_hist_boost.spark.functions import Shipped

__all__ = ["Client", "Matrix", "ParameterServer", "Vector"]

_TYPES = {"int": "int32", "long": "int64", "float": "float32", "double": "float64"}


class Vector:
    """A number for each key from 0 up to `size`.

    `dtype` is int, long, float or double. `push` says whether the workers' changes to a key in one
    round are summed ("sum") or averaged ("mean"). `initial` is a number, or an array of all values.
    """

    def __init__(
        self, size: int, dtype: str = "double", push: str = "sum", initial: ArrayLike = 0
    ) -> None:
        self._declare((size,), dtype, push, initial)

    def _declare(self, shape: tuple[int, ...], dtype: str, push: str, initial: ArrayLike) -> None:
        self.table = Table(
            tuple(validators.checked("A size", size, validators.whole(1, 2**62)) for size in shape),
            _TYPES[validators.checked("dtype", dtype, validators.one_of(*_TYPES))],
            validators.checked("push", push, validators.one_of("sum", "mean")) == "mean",
        )
        if self.table.averaged and dtype in ("int", "long"):
            raise InputError(f"Pushes of type {dtype} cannot be averaged. Use float or double.")
        self.initial = self.table.zeros(self.table.shape[0])
        try:
            if np.any(initial) or np.ndim(initial):
                np.copyto(self.initial, initial, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise InputError(f"initial must be {dtype} of shape {shape}: {error}") from None


class Matrix(Vector):
    """A row of `columns` numbers for each key from 0 up to `rows`. The rest is as for `Vector`."""

    def __init__(
        self,
        rows: int,
        columns: int,
        dtype: str = "double",
        push: str = "sum",
        initial: ArrayLike = 0,
    ) -> None:
        self._declare((rows, columns), dtype, push, initial)


class ParameterServer(Trainer, ServerParams):
    """Named vectors and matrices. `explainParams()` lists the keyword arguments."""

    __module__ = "spark_hist_boost.ps"  # Spark saves this name, and imports it to load the stage.

    def __init__(self, tables: Mapping[str, Vector] | None = None, **params: Any) -> None:
        super().__init__(**params)
        for name, declared in (tables := dict(tables or {})).items():
            if not (isinstance(name, str) and name.isidentifier() and isinstance(declared, Vector)):
                raise InputError(
                    f"Table {name!r} must be a Vector or Matrix, named like a variable."
                )
        self._tables = {name: declared.table for name, declared in tables.items()}
        self._values = {name: declared.initial for name, declared in tables.items()}

    def run(self, dataset: DataFrame, step: Step) -> TrainingSummary:
        """Call `step(batch, servers)` on each mini-batch, for `maxIter` passes.

        `batch` is a pandas DataFrame, and `servers` a `Client`. The sum of what the steps return,
        divided by the rows, is a pass's entry in `objectiveHistory`. A further run goes on from the
        values that this one leaves; one that fails changes nothing.
        """
        require_spark(dataset, "run")
        if dataset.isStreaming or not self._tables:
            raise InputError("A run needs at least one table, and a DataFrame that is no stream.")
        clock, names = PhaseClock(), ("maxIter", "batchSize", "localSteps")
        schedule, servers = Schedule(*map(self._value, names)), self._value("numServers")
        algorithm = FrameAlgorithm(Shipped(step, "step"))
        strategy = ServerStrategy(algorithm, self._tables, schedule.batch_size, servers)
        with self._placed(_with_hashes(dataset)) as placement:
            with clock.phase("reading"):
                if (size := placement.read(read_frames, Measurer())) is None:
                    raise InputError("The DataFrame is empty.")
                rows = int(size.row_checksum[0])
            with clock.phase("training"):
                placement.size_for(size.nbytes // 8)
                failover = placement.failover(
                    as_it_is, size.nbytes, needs_shuffle=True, workers_matter=True
                )
                learner = PassLearner(self._values, schedule, rows, rows)
                traffic = train(learner, strategy, failover, size.row_checksum)
        self._values = learner.values
        return clock.summary(learner.costs, rows, traffic, from_start=False)

    def collect(self) -> dict[str, np.ndarray]:
        """A copy of every table, by name."""
        return {name: values.copy() for name, values in self._values.items()}

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        return tables_to_rows(self._tables, self._values)

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        server = cls()
        server._tables, server._values = tables_from(state, table)
        return server


def _with_hashes(dataset: DataFrame) -> DataFrame:
    cells = (
        ResolvedColumn(sql.col(quoted(field.name)), field).hashed() for field in dataset.schema
    )
    filled = (sql.coalesce(cell, sql.lit(0)) for cell in cells)  # Spark's hash skips a null
    return dataset.select(sql.xxhash64(*filled).alias("row hash"), "*")
