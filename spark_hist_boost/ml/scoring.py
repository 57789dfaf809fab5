"""Features in, named outputs out: for a DataFrame, through one Arrow UDF, and for a single row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import Column
from pyspark.sql import functions as sql

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns

Outputs = dict[str, np.ndarray]  # float64: (rows,), or (rows, k) for a vector


@dataclass(frozen=True)
class FeatureSpace:
    """The features that a model was trained on."""

    width: int
    names: list[str]  # empty where no slot had a name
    text_slots: list[int]

    def name_of(self, slot: int) -> str:
        return self.names[slot] if self.names else f"f{slot}"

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


def scored(
    features: FeatureColumns,
    space: FeatureSpace,
    score: Callable[[Features], Outputs],
    types: dict[str, str],
) -> Column:
    """A struct of the outputs named in `types`. Only the features leave the JVM."""
    space.check(features)
    title = features.title

    def score_batches(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for batch in batches:
            outputs = score(space.read(batch.flatten(), title))
            yield pa.StructArray.from_arrays([_to_arrow(outputs[n]) for n in types], list(types))

    struct = sql.struct(*(column.alias(f"f{n}") for n, column in enumerate(features.columns)))
    returned = ", ".join(f"{name} {kind}" for name, kind in types.items())
    return sql.arrow_udf(score_batches, returned)(struct)  # type: ignore[call-overload]


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.ravel())
