"""The features that a model was trained on, and reading them again for scoring."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import SparseVector, Vector

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns


@dataclass(frozen=True)
class FeatureSpace:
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

    def read_local(self, data: pd.DataFrame | np.ndarray) -> Features:
        """A DataFrame's columns are found by name, if the features have names."""
        if np.ndim(data) != 2:
            raise InputError("The data must be a pandas DataFrame, or an array of rows.")
        frame = pd.DataFrame(data)
        if self.names and isinstance(data, pd.DataFrame):
            if absent := [name for name in self.names if name not in frame]:
                raise InputError(f"The data lacks the features {', '.join(map(repr, absent))}.")
            frame = frame[self.names]
        self._check_widths([frame.shape[1]], "the data")
        columns = enumerate(column for _, column in frame.items())
        return reading.read_columns([self._local_column(*each) for each in columns])

    def _local_column(self, slot: int, values: pd.Series) -> pa.Array:
        is_text = slot in self.text_slots
        with suppress(pa.ArrowException):
            column = pa.array(np.asarray(values), from_pandas=True)
            if column.null_count == len(column):
                return pa.nulls(len(column), pa.string() if is_text else pa.float64())
            if reading.is_text(column) == is_text:
                return column.cast(pa.string() if is_text else pa.float64(), safe=False)
        kind = "a string" if is_text else "numeric"
        raise InputError(f"Feature '{self.name_of(slot)}' was {kind} in training, but is not now.")

    def _check_widths(self, widths: list[int], title: str) -> None:
        for width in widths:
            if width != self.width:
                raise InputError(f"The model has {self.width} features, but '{title}' has {width}.")
