"""The parameter server's public API, which users import from `spark_hist_boost.ps`.

`Vector` and `Matrix` declare tables of parameters. `ParameterServer.run` passes a DataFrame's rows
through the pipeline of `fitting.py`, and calls the user's step on each mini-batch.
`docs/parameter-server.md` has a whole example.
"""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.collective.loop import FailoverPolicy, Traffic, train
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import ResolvedColumn, quoted, require_spark
from spark_hist_boost.ml.fitting import BlockPlan, Trainer, TrainingRows, TrainingSummary, run_fit
from spark_hist_boost.ml.params import KeywordParams, ServerParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.frames import FrameAlgorithm, SizeCollector, Step, read_frames
from spark_hist_boost.ps.learner import PassLearner, Schedule, ServerStrategy
from spark_hist_boost.ps.tables import Table, tables_from_rows, tables_to_rows
from spark_hist_boost.spark.dataset import as_it_is
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.functions import Shipped

__all__ = ["Client", "Matrix", "ParameterServer", "Vector"]

_TYPES = {"int": "int32", "long": "int64", "float": "float32", "double": "float64"}


class Vector:
    """A table with a number for each key.

    Parameters
    ----------
    size : int
        The keys run from 0 to `size - 1`.
    dtype : {"double", "float", "long", "int"}
        The type of the numbers.
    push : {"sum", "mean"}
        Whether the workers' changes to a key in one round are summed or averaged.
    initial : number or array
        The first value of every key, or an array with one for each.

    Examples
    --------
    >>> from spark_hist_boost import ps
    >>> ps.ParameterServer({"bias": ps.Vector(3, initial=0.5)}).collect()
    {'bias': array([0.5, 0.5, 0.5])}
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
    """A table with a row of numbers for each key.

    Parameters
    ----------
    rows : int
        The keys run from 0 to `rows - 1`.
    columns : int
        The length of each key's row.
    dtype, push, initial
        As for `Vector`. An `initial` array has the shape (rows, columns).

    Examples
    --------
    >>> from spark_hist_boost import ps
    >>> ps.ParameterServer({"users": ps.Matrix(300, 4, push="mean")}).collect()["users"].shape
    (300, 4)
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        dtype: str = "double",
        push: str = "sum",
        initial: ArrayLike = 0,
    ) -> None:
        self._declare((rows, columns), dtype, push, initial)


class ParameterServer(KeywordParams, ServerParams, Saveable):
    """Named tables of parameters, which a function of yours trains on a DataFrame's rows.

    Parameters
    ----------
    tables : dict of str to Vector or Matrix
        The tables. Their names must be valid as Python variables.
    **params
        Any of the params that `explainParams()` lists, such as `maxIter` (the number of passes),
        `batchSize` and `numWorkers`.

    Examples
    --------
    >>> from spark_hist_boost import ps
    >>> def count(batch, servers):
    ...     servers.push("counts", batch.key, 1)
    >>> server = ps.ParameterServer({"counts": ps.Vector(3, "long")}, maxIter=1)
    >>> summary = server.run(spark.range(10).selectExpr("id % 3 as key"), count)
    >>> server.collect()
    {'counts': array([4, 3, 3])}
    """

    __module__ = "spark_hist_boost.ps"  # Spark saves this name, and imports it to load the stage.

    def __init__(self, tables: Mapping[str, Vector] | None = None, **params: Any) -> None:
        super().__init__(**params)
        tables = dict(tables or {})
        for name, declared in tables.items():
            if not (isinstance(name, str) and name.isidentifier() and isinstance(declared, Vector)):
                raise InputError(
                    f"Table {name!r} must be a Vector or Matrix, named like a variable."
                )
        self._tables = {name: declared.table for name, declared in tables.items()}
        self._values = {name: declared.initial for name, declared in tables.items()}

    def run(self, dataset: DataFrame, step: Step) -> TrainingSummary:
        """Call `step(batch, servers)` on each mini-batch, for `maxIter` passes.

        A further run goes on from the values that this one leaves. A run that fails changes none.

        Parameters
        ----------
        dataset : pyspark.sql.DataFrame
            The rows, which are shuffled by their content.
        step : callable
            `batch` is a pandas DataFrame, and `servers` a `Client` with `fetch` and `push`. The
            step must name all its keys in one call of `fetch`. It may return the batch's cost.

        Returns
        -------
        TrainingSummary
            Its `objectiveHistory` has each pass's total cost, divided by the number of rows.

        Examples
        --------
        >>> from spark_hist_boost import ps
        >>> def approach(batch, servers):
        ...     errors = batch.value.to_numpy() - servers.fetch(means=batch.key)
        ...     servers.push("means", batch.key, errors / 2)
        ...     return errors @ errors
        >>> rows = spark.range(2).selectExpr("id as key", "8 as value")
        >>> server = ps.ParameterServer({"means": ps.Vector(2)}, maxIter=3)
        >>> server.run(rows, approach).objectiveHistory
        [64.0, 16.0, 4.0]
        """
        require_spark(dataset, "run")
        if dataset.isStreaming or not self._tables:
            raise InputError("A run needs at least one table, and a DataFrame that is no stream.")
        trainer, frame = _ServerTrainer(self, step), _with_hashes(dataset)
        config = self._execution_config()
        with short_errors(frame), closing(TrainingRows(frame, read_frames, config)) as rows:
            summary = run_fit(trainer, rows)
        self._values = trainer.learner.values
        return summary

    def collect(self) -> dict[str, np.ndarray]:
        """Return a copy of every table as a NumPy array, by name."""
        return {name: values.copy() for name, values in self._values.items()}

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        return tables_to_rows(self._tables, self._values)

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        server = cls()
        server._tables, server._values = tables_from_rows(state, table)
        return server


class _ServerTrainer(Trainer):
    """One run of a user's step. `learner.values` then has the tables."""

    def __init__(self, server: ParameterServer, step: Step) -> None:
        self._values = server._values
        self._schedule = Schedule(*map(server._value, ("maxIter", "batchSize", "localSteps")))
        algorithm, servers = FrameAlgorithm(Shipped(step, "step")), server._value("numServers")
        batch_size = self._schedule.batch_size
        self._strategy = ServerStrategy(algorithm, server._tables, batch_size, servers)

    def read(self, rows: TrainingRows) -> int:
        if (size := rows.aggregate(SizeCollector())) is None:
            raise InputError("The DataFrame is empty.")
        self._size, self._row_count = size, int(size.row_checksum[0])
        return size.nbytes // 8

    def plan_blocks(self, rows: TrainingRows) -> BlockPlan:
        self.learner = PassLearner(self._values, self._schedule, self._row_count, self._row_count)
        return BlockPlan(as_it_is, self._size.nbytes, needs_shuffle=True, workers_matter=True)

    def train(self, failover: FailoverPolicy) -> Traffic:
        return train(self.learner, self._strategy, failover, self._size.row_checksum)

    def summary_fields(self) -> dict[str, Any]:
        return {
            "numRows": self._row_count,
            "objectiveHistory": self.learner.costs,
            "totalIterations": len(self.learner.costs),
        }


def _with_hashes(dataset: DataFrame) -> DataFrame:
    """Put a hash of each row in front of its columns, as `read_frames` expects."""
    cells = (ResolvedColumn(quoted(field.name), field).hashed() for field in dataset.schema)
    filled = (sql.coalesce(cell, sql.lit(0)) for cell in cells)  # Spark's hash would skip a null.
    return dataset.select(sql.xxhash64(*filled).alias("row hash"), "*")
