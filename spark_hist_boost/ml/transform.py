"""Features in, named outputs out, for a DataFrame.

A function over Arrow structs as a Spark UDF. Before PySpark 4.1 they pass through pandas.
"""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, StructField, StructType

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import DENSE_VECTOR, Features
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, find_column, require_spark
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.serving.conversion import Conversion, FeatureReader
from spark_hist_boost.serving.outputs import Outputs, RowVectors
from spark_hist_boost.spark.compat import VERSION
from spark_hist_boost.spark.tasks import Task, guarded


def applied(task: Task, frame: DataFrame, struct: Column, returned: StructType) -> Column:
    """`task` maps batches of `frame`'s `struct` to batches of the type `returned`."""
    if VERSION >= (4, 1):
        return _udf(sql.arrow_udf, task, pa.Array, returned)(struct)
    given = to_arrow_type(frame.select(struct).schema[0].dataType)

    def through_pandas(tables: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for scored in task(_from_pandas(table, given) for table in tables):
            listed = zip(returned.names, scored.flatten(), strict=True)
            yield pd.DataFrame({name: _to_pandas(column) for name, column in listed})

    # Nor can these versions return a vector within a struct: it travels as its plain fields.
    vectors = {field.name for field in returned if isinstance(field.dataType, VectorUDT)}
    plain = [StructField(f.name, VectorUDT.sqlType()) if f.name in vectors else f for f in returned]
    scored = _udf(sql.pandas_udf, through_pandas, pd.DataFrame, StructType(plain))(struct)
    fields = ((_vector(scored[n]) if n in vectors else scored[n]).alias(n) for n in returned.names)
    return sql.struct(*fields)


def _vector(fields: Column) -> Column:
    """JSON is the JVM's only way to a sparse vector, and it keeps every bit."""
    holder = StructType([StructField("vector", VectorUDT())])
    sparse = sql.from_json(sql.to_json(sql.struct(fields.alias("vector"))), holder)["vector"]
    is_dense = fields["type"] == DENSE_VECTOR
    return sql.when(is_dense, array_to_vector(fields["values"])).otherwise(sparse)


def _udf(declare: Any, task: Task, batch: Any, returned: StructType) -> Any:
    run = guarded(task)
    run.__annotations__ = dict.fromkeys(["batches", "return"], Iterator[batch])  # Spark reads them
    return declare(run, returned)


def _from_pandas(table: pd.DataFrame, kind: pa.StructType) -> pa.Array:
    columns = [pa.array(table[field.name], field.type, from_pandas=True) for field in kind]
    return pa.StructArray.from_arrays(columns, list(table))


def _to_pandas(column: pa.Array) -> Any:
    """Spark takes an inner struct as a dict of its fields."""
    is_vector = pa.types.is_struct(column.type)
    return pd.Series(column.to_pylist(), dtype=object) if is_vector else column.to_numpy()


Vectors = dict[str, Callable[[Features], RowVectors]]  # further output columns, by their params


@dataclass(frozen=True)
class Scoring:
    """Scores a DataFrame through one UDF. Only the features and offsets leave the JVM."""

    reader: FeatureReader
    score: Callable[[Features], np.ndarray]  # (outputs, rows)
    finish: Callable[[np.ndarray], Outputs]
    types: dict[str, DataType]  # of the outputs
    vectors: Vectors

    def transform(
        self,
        dataset: DataFrame,
        params: ColumnParams,
        describe: Callable[[Column], dict[str, tuple[Column, dict]]],
    ) -> DataFrame:
        """`describe` gives each output param's column and metadata, from the struct of outputs."""
        require_spark(dataset, "transform", ", or use scoreLocal")
        features = FeatureColumns.of(dataset, params, scoring=True)
        conversion = self.reader.conversion(features.inputs)
        # Given a columnar scan, Spark 4.3 fails to carry vector columns past an Arrow UDF. A
        # projection in between hands it rows, and the optimiser keeps one that is used twice.
        marker = f"marker_{uuid.uuid4().hex}"
        marked = dataset.withColumn(marker, features.columns[0].isNull().cast("int"))
        offsets = []
        if offset_name := params._value("offsetCol"):
            offsets = [find_column(dataset, params, "offsetCol").plain("Offset column", text=False)]
        inputs = [*features.columns, *offsets, sql.col(marker) + sql.col(marker)]
        struct = sql.struct(*(column.alias(f"f{place}") for place, column in enumerate(inputs)))
        kinds = self.types | dict.fromkeys(self.vectors, VectorUDT())
        returned = StructType([StructField(name, kind) for name, kind in kinds.items()])
        task = partial(self._score_batches, conversion, offset_name)
        scored = applied(task, marked, struct, returned)
        outputs = describe(scored)
        outputs.update((param, (scored[param], {})) for param in self.vectors)
        return marked.select("*", *_named(outputs, params, dataset.columns)).drop(marker)

    def _score_batches(
        self, conversion: Conversion, offset_name: str | None, batches: Iterator[pa.Array]
    ) -> Iterator[pa.Array]:
        for batch in batches:
            *columns, _marker = batch.flatten()
            offsets = checked_offsets(columns.pop(), offset_name) if offset_name else 0.0
            features = conversion.read(columns)
            outputs = self.finish(self.score(features) + offsets)
            arrays = [_to_arrow(outputs[name]) for name in self.types]
            arrays += [vectors_of(features).to_arrow() for vectors_of in self.vectors.values()]
            yield pa.StructArray.from_arrays(arrays, [*self.types, *self.vectors])


def checked_offsets(column: pa.Array, name: str) -> np.ndarray:
    offsets = reading.to_floats(column)
    if not np.isfinite(offsets).all():
        raise InputError(f"Offset column '{name}' is null, NaN or infinite in some rows.")
    return offsets


def _named(
    outputs: dict[str, tuple[Column, dict]], params: ColumnParams, existing: list[str]
) -> Iterator[Column]:
    """The outputs whose params give them a name."""
    taken = {name.lower() for name in existing}
    for param, (column, metadata) in outputs.items():
        if name := params._value(param):
            if name.lower() in taken:
                raise InputError(f"Column '{name}' exists already. Drop it, or change {param}.")
            taken.add(name.lower())
            yield column.alias(name, metadata=metadata)


def _to_arrow(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else RowVectors.dense(values).to_arrow()
