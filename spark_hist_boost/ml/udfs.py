"""A function over Arrow structs as a Spark UDF. Before PySpark 4.1 they pass through pandas."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StructField, StructType

from spark_hist_boost.cluster.tasks import Task, guarded
from spark_hist_boost.cluster.versions import VERSION
from spark_hist_boost.data.features import DENSE_VECTOR


def applied(task: Task, frame: DataFrame, struct: Column, returned: StructType) -> Column:
    """`task` maps batches of `frame`'s `struct` to batches of the type `returned`."""
    if VERSION >= (4, 1):
        return _udf(sql.arrow_udf, task, pa.Array, returned)(struct)
    given = to_arrow_type(frame.select(struct).schema[0].dataType)

    def through_pandas(tables: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for scored in task(_to_arrow(table, given) for table in tables):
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


def _to_arrow(table: pd.DataFrame, kind: pa.StructType) -> pa.Array:
    columns = [pa.array(table[field.name], field.type, from_pandas=True) for field in kind]
    return pa.StructArray.from_arrays(columns, list(table))


def _to_pandas(column: pa.Array) -> Any:
    """Spark takes an inner struct as a dict of its fields."""
    is_vector = pa.types.is_struct(column.type)
    return pd.Series(column.to_pylist(), dtype=object) if is_vector else column.to_numpy()
