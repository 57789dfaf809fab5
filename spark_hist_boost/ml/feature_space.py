"""The features that a model was trained on, and reading them again for scoring."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.data.names import PLAIN, SlotNames, name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import Found
from spark_hist_boost.ml.feature_columns import FeatureColumns
from spark_hist_boost.ml.params import ColumnParams


@dataclass(frozen=True)
class FeatureSpace:
    width: int
    names: list[str]  # with `widths`, as in `SlotNames`; empty where no slot had a name
    text_slots: list[int]
    widths: list[int] = field(default_factory=list)

    @property
    def slot_names(self) -> SlotNames:
        return SlotNames(self.names, self.widths)

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.slot_names if self.widths else self.names)

    def columns_in(self, frame: DataFrame, params: ColumnParams) -> FeatureColumns:
        """Checked as far as the schema can tell."""
        features = FeatureColumns.of(frame, params, self._trained_width)
        if features.width is not None:
            self._check_widths([features.width], features.title)
        for slot in sorted(set(features.text) ^ set(self.text_slots))[:1]:
            kinds = ("a string", "numeric") if slot in self.text_slots else ("numeric", "a string")
            raise InputError(
                f"Feature '{self.name_of(slot)}' was {kinds[0]} in training, not {kinds[1]}."
            )
        if self.widths and (given := features.names.widths) and given != self.widths:
            raise InputError(f"featuresCols had the widths {self.widths} in training, not {given}.")
        return features

    def read(self, columns: Sequence[pa.Array], title: str, names: SlotNames) -> Features:
        if reading.is_vector(columns) and not names.widths:
            if columns[0].null_count:
                raise InputError(f"Features column '{title}' is null in some rows.")
            self._check_widths(reading.widths_of(columns[0]), title)
            return reading.read_vectors(columns[0], self.width)
        for place in reading.misfits(columns, names.widths):
            name, width = names.columns[place], names.widths[place]
            raise InputError(f"Feature column '{name}' is null or not {width} wide in some rows.")
        return reading.read_columns(columns, names.widths)

    def read_row(self, row: Vector | Sequence[Any]) -> Features:
        """A vector, or the slots' values in order, with None for a missing one."""
        self._check_widths([len(row)], "the row")
        if isinstance(row, SparseVector) and not self.text_slots:
            offsets = np.array([0, len(row.indices)])
            return Features(SparseMatrix(row.values, row.indices, offsets, self.width))
        values = list(row.toArray() if isinstance(row, Vector) else map(_without_time, row))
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
        frame, names = pd.DataFrame(data), SlotNames()
        if self.names and isinstance(data, pd.DataFrame):
            if absent := [name for name in self.names if name not in frame]:
                raise InputError(f"The data lacks the features {', '.join(map(repr, absent))}.")
            frame, names = frame[self.names], self.slot_names
        self._check_widths([len(names) if names.widths else frame.shape[1]], "the data")
        slots = names.starts.tolist() if names.widths else range(self.width)
        listed = zip(slots, frame.items(), names.widths or repeat(PLAIN), strict=False)
        columns = [self._local_column(slot, values, width) for slot, (_, values), width in listed]
        return self.read(columns, "the data", names)

    def _local_column(self, slot: int, values: pd.Series, width: int) -> pa.Array:
        is_text = slot in self.text_slots
        with suppress(pa.ArrowException, TypeError, ValueError):
            if width:
                vectors = [None if own is None else np.asarray(own, float) for own in values]
                return pa.array(vectors, pa.list_(pa.float64()))
            column = pa.array(np.asarray(values), from_pandas=True)
            if column.null_count == len(column):
                return pa.nulls(len(column), pa.string() if is_text else pa.float64())
            if reading.is_text(column) == is_text and not pa.types.is_binary(column.type):
                return column.cast(pa.string()) if is_text else pa.array(reading.to_floats(column))
        kind = "a string" if is_text else "part of a vector" if width else "numeric"
        raise InputError(f"Feature '{self.name_of(slot)}' was {kind} in training, but is not now.")

    def _trained_width(self, place: int, found: Found) -> int:
        if place < len(self.widths) and self.widths[place]:
            return self.widths[place]
        raise found.wrong_type("Feature column", "a plain value, as it was in training")

    def _check_widths(self, widths: list[int], title: str) -> None:
        for width in widths:
            if width != self.width:
                raise InputError(f"The model has {self.width} features, but '{title}' has {width}.")


def _without_time(value: Any) -> Any:
    if isinstance(value, date | timedelta):
        return (
            reading.to_floats(pa.array([value], from_pandas=True))[0] if pd.notna(value) else None
        )
    return value
