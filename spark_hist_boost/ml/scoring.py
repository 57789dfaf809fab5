"""Features in, named outputs out: for a DataFrame, through one Arrow UDF, and for a single row."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.tasks import shorten_collections
from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, find_column
from spark_hist_boost.ml.params import ColumnParams

Outputs = dict[str, np.ndarray]  # float64: (rows,), or (rows, k) for a vector


@dataclass(frozen=True)
class FeatureSpace:
    """The features that a model was trained on."""

    width: int
    names: list[str]  # empty where no slot had a name
    text_slots: list[int]

    def name_of(self, slot: int) -> str:
        return reading.name_of(slot, self.names)

    def check(self, features: FeatureColumns) -> None:
        """What the schema alone can tell."""
        if features.width is not None:
            self._check_widths([features.width], features.title)
        for slot in sorted(set(features.text) ^ set(self.text_slots))[:1]:
            kinds = ("a string", "numeric") if slot in self.text_slots else ("numeric", "a string")
            raise InputError(
                f"Feature '{self.name_of(slot)}' was {kinds[0]} in training, not {kinds[1]}."
            )

    def read(self, columns: Sequence[pa.Array], title: str) -> Features:
        if not reading.is_vector(columns):
            return reading.read_columns(columns)
        if columns[0].null_count:
            raise InputError(f"Features column '{title}' is null in some rows.")
        self._check_widths(reading.widths_of(columns[0]), title)
        return reading.read_vectors(columns[0], self.width)

    def read_row(self, row: Vector | Sequence[Any]) -> Features:
        """A vector, or the features' values in order, with None for a missing one."""
        self._check_widths([len(row)], "the row")
        if isinstance(row, SparseVector) and not self.text_slots:
            offsets = np.array([0, len(row.indices)])
            return Features(SparseMatrix(row.values, row.indices, offsets, self.width))
        values = list(row.toArray() if isinstance(row, Vector) else row)
        try:
            text = {
                slot: pa.array([values[slot]], pa.string(), from_pandas=True)
                for slot in self.text_slots
            }
            numbers = np.array([[0 if slot in text else v for slot, v in enumerate(values)]], float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The row's values do not have the types of training: {error}"
            ) from None
        return Features(DenseMatrix(numbers), text)

    def _check_widths(self, widths: list[int], title: str) -> None:
        for width in widths:
            if width != self.width:
                raise InputError(f"The model has {self.width} features, but '{title}' has {width}.")


@dataclass(frozen=True)
class Scoring:
    """Scores a DataFrame through one UDF. Only the features and offsets leave the JVM."""

    space: FeatureSpace
    score: Callable[[Features], np.ndarray]  # (outputs, rows)
    finish: Callable[[np.ndarray], Outputs]
    types: dict[str, str]  # of the outputs, as Spark SQL writes them

    def transform(
        self,
        dataset: DataFrame,
        params: ColumnParams,
        describe: Callable[[Column], dict[str, tuple[Column, dict]]],
    ) -> DataFrame:
        """`describe` gives each output param's column and metadata, from the struct of outputs."""
        features = FeatureColumns.of(dataset, params)
        self.space.check(features)
        # Given a columnar scan, Spark 4.3 fails to carry vector columns past an Arrow UDF. A
        # projection in between hands it rows, and the optimiser keeps one that is used twice.
        marker = f"marker_{uuid.uuid4().hex}"
        marked = dataset.withColumn(marker, features.columns[0].isNull().cast("int"))
        offsets = []
        if offset_name := params._value("offsetCol"):
            offsets = [find_column(dataset, params, "offsetCol").plain("Offset column", text=False)]
        inputs = [*features.columns, *offsets, sql.col(marker) + sql.col(marker)]
        struct = sql.struct(*(column.alias(f"f{place}") for place, column in enumerate(inputs)))
        outputs = describe(self._udf(features.title, offset_name)(struct))
        return marked.select("*", *_named(outputs, params, dataset.columns)).drop(marker)

    def _udf(self, title: str, offset_name: str | None) -> Callable[[Column], Column]:
        def score_batches(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            shorten_collections()
            for batch in batches:
                *columns, _marker = batch.flatten()
                offsets = _offsets(columns.pop(), offset_name) if offset_name else 0.0
                outputs = self.finish(self.score(self.space.read(columns, title)) + offsets)
                arrays = [_to_arrow(outputs[name]) for name in self.types]
                yield pa.StructArray.from_arrays(arrays, list(self.types))

        returned = ", ".join(f"{name} {kind}" for name, kind in self.types.items())
        return sql.arrow_udf(score_batches, returned)  # type: ignore[call-overload]


def _offsets(column: pa.Array, name: str) -> np.ndarray:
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
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.ravel())
