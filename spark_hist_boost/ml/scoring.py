"""Features in, named outputs out, for a DataFrame."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import DataType, StructField, StructType

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import find_column, require_spark
from spark_hist_boost.ml.feature_columns import FeatureColumns
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.ml.udfs import applied
from spark_hist_boost.ml.vectors import RowVectors
from spark_hist_boost.serving.conversion import Conversion, FeatureReader

Outputs = dict[str, np.ndarray]  # float64: (rows,), or (rows, k) for a vector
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
