"""A function over Arrow structs as a Spark UDF. Before PySpark 4.1 they pass through pandas."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StructType

from spark_hist_boost.cluster.tasks import Task, guarded
from spark_hist_boost.cluster.versions import VERSION


def applied(task: Task, frame: DataFrame, struct: Column, returned: StructType) -> Column:
    """`task` maps batches of `frame`'s `struct` to batches of the type `returned`."""
    if VERSION >= (4, 1):
        return _udf(sql.arrow_udf, task, pa.Array, returned)(struct)
    given = to_arrow_type(frame.select(struct).schema[0].dataType)

    def through_pandas(tables: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for scored in task(_to_arrow(table, given) for table in tables):
            listed = zip(returned.names, scored.flatten(), strict=True)
            yield pd.DataFrame({name: _to_pandas(column) for name, column in listed})

    return _udf(sql.pandas_udf, through_pandas, pd.DataFrame, returned)(struct)


def _udf(declare: Any, task: Task, batch: Any, returned: StructType) -> Any:
    run = guarded(task)
    run.__annotations__ = dict.fromkeys(["batches", "return"], Iterator[batch])  # Spark reads them
    return declare(run, returned)


def _to_arrow(table: pd.DataFrame, kind: pa.StructType) -> pa.Array:
    columns = [pa.array(table[field.name], field.type, from_pandas=True) for field in kind]
    return pa.StructArray.from_arrays(columns, list(table))


def _to_pandas(column: pa.Array) -> Any:
    """Within a struct, Spark takes a vector as a dict of its fields."""
    is_vector = pa.types.is_struct(column.type)
    return pd.Series(column.to_pylist(), dtype=object) if is_vector else column.to_numpy()
