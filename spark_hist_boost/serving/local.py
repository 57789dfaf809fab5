"""Reading the rows that a caller passes in this process, to `scoreLocal` or `predict`.

Frames, arrays and Python objects become the Arrow columns that a `Conversion` reads. pandas' dtypes
get their `Kind` here, as Spark's types do in `ml/`. Spark's rows and vectors and SciPy's matrices
are known by their members, so neither library is imported.

PySpark drops a timestamp's zone on both ways out of a DataFrame. `collect` writes it in this
process's zone, which is undone here. `toPandas` writes it in the session's, which gets a warning.
"""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import groupby
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import (
    DENSE_VECTOR,
    SPARSE_VECTOR,
    VECTOR_FIELDS,
    Features,
    to_floats,
)
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.data.zones import to_instants
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.schema import NUMBERS, InputColumn, Inputs, Kind, find_features

TypedColumn = tuple[InputColumn, pa.Array]

_KINDS = [
    (pa.types.is_null, Kind.NULL),
    (pa.types.is_float32, Kind.FLOAT),
    (pa.types.is_floating, Kind.NUMBER),
    (pa.types.is_integer, Kind.NUMBER),
    (pa.types.is_boolean, Kind.BOOLEAN),
    (pa.types.is_string, Kind.TEXT),
    (pa.types.is_date, Kind.DATE),
    (lambda kind: pa.types.is_timestamp(kind) and kind.tz, Kind.TIMESTAMP),
    (pa.types.is_timestamp, Kind.TIMESTAMP_NTZ),
    (pa.types.is_duration, Kind.INTERVAL),
]


@dataclass(frozen=True)
class LocalReader:
    """Finds a model's features in local data, by name where there are names, else by position."""

    reader: FeatureReader
    columns: Sequence[str] | None = None  # the model's `featuresCols`
    vector_column: str = "features"  # the model's `featuresCol`

    def normalized(self, data: Any) -> Any:
        """Return a pandas frame if the data names its columns, and otherwise rows by position."""
        if isinstance(data, list) and data and _keys(data[0]):
            data = list(map(self._normalized_row, data))
        if isinstance(data, pa.Table | pa.RecordBatch):
            return data.to_pandas()
        if isinstance(data, list) and any(issubclass(t, Mapping) for t in set(map(type, data))):
            if not all(isinstance(row, Mapping) for row in data):
                raise InputError("Either all rows must name their columns, or none.")
            return pd.DataFrame(data, dtype=object)
        if isinstance(data, Mapping):  # This is one row.
            return pd.DataFrame(np.fromiter(data.values(), object)[None], None, list(data), object)
        return data

    def read_rows(self, data: Any) -> Features:
        """Read anything that `scoreLocal` takes."""
        data = self.normalized(data)
        if isinstance(data, pd.DataFrame):
            return self._read_frame(data)
        if isinstance(data, list) and not data:
            return self.no_rows()
        if hasattr(data, "tocsr"):
            return self._read_scipy(data)
        cells = np.array(data, object) if isinstance(data, list) else data  # Rows may be ragged.
        if hasattr(data, "columns") or np.ndim(cells) != 2:
            raise InputError("The data must be a pandas DataFrame, or an array of rows.")
        if type(data) is np.ndarray and data.dtype.kind in "biuf" and self._takes_only_numbers():
            return self.reader.read_matrix(DenseMatrix(np.asarray(data, float)), "the data")
        return self._read_by_position(pd.DataFrame(data))

    def read_row(self, row: Any) -> Features:
        """Read anything that `predict` takes."""
        row = self._normalized_row(row)
        reader, title = self.reader, "the row"
        if isinstance(row, Mapping):
            return self.read_rows(row)
        if hasattr(row, "toArray") and hasattr(row, "indices"):
            matrix = SparseMatrix(row.values, row.indices, np.array([0, len(row.values)]), len(row))
            return reader.read_matrix(matrix, title)
        if hasattr(row, "toArray"):
            return reader.read_matrix(DenseMatrix(row.toArray()[None]), title)
        if self._takes_only_numbers() and all(map(_is_number, set(map(type, row)))):
            return reader.read_matrix(DenseMatrix(np.array([row], float)), title)
        reader.schema.check_width(len(row), title)

        def is_plain_number(item: tuple[int, Any]) -> bool:
            slot, value = item
            return reader.schema.kind_of(slot) in (*NUMBERS, None) and _is_number(type(value))

        # A run of numbers travels as one vector, since an Arrow array for each would be slow.
        columns = []
        for are_numbers, run in groupby(enumerate(row), is_plain_number):
            values = [value for _, value in run]
            if are_numbers:
                column = InputColumn("", Kind.VECTOR, "vector", len(values))
                columns.append((column, pa.array([np.array(values, float)])))
            else:
                columns += [_from_objects("", np.fromiter([value], object)) for value in values]
        return self._convert(columns, title)

    def no_rows(self) -> Features:
        text = dict.fromkeys(self.reader.schema.text_slots, pa.array([], pa.string()))
        return Features(DenseMatrix(np.empty((0, self.reader.schema.width))), text)

    def warn_of_session_zone(self, frame: pd.DataFrame, session_zone: str) -> None:
        """Warn of times without a zone that are other instants in the session than in training.

        Nothing in the frame says whether this session wrote it, or one like training's.
        """
        trained_zone = self.reader.schema.time_zone
        for values in find_columns(frame, self.timestamp_names):
            if values is not None and pd.api.types.is_datetime64_dtype(values):
                times = to_floats(pa.array(values))
                as_read, _ = to_instants(times, trained_zone)
                if not np.array_equal(as_read, to_instants(times, session_zone)[0], equal_nan=True):
                    warnings.warn(
                        f"'{values.name}' has no zone, so it is read in {trained_zone}, as in "
                        f"training. If toPandas() wrote it in {session_zone}, add that with "
                        "tz_localize.",
                        stacklevel=4,
                    )

    @cached_property
    def timestamp_names(self) -> tuple[str, ...]:
        """The timestamps' names in training, and the new names in `featuresCols` for them."""
        schema, given = self.reader.schema, self.columns or []
        trained = list(map(schema.name_of, schema.timestamp_slots))
        pairs = zip(schema.names, given, strict=False)
        return (*trained, *(new for old, new in pairs if old in trained and old not in given))

    def _normalized_row(self, row: Any) -> Any:
        """Return a dict if the row's keys name the model's columns, and otherwise its values."""
        if not hasattr(type(row), "__len__") or getattr(row, "ndim", 1) != 1:
            raise InputError(
                f"This takes one row, not this {type(row).__name__}. For many rows use "
                "scoreLocal, or transform in Spark."
            )
        if isinstance(row, Mapping) or not ((keys := _keys(row)) or _is_spark_row(row)):
            return row
        schema = self.reader.schema
        by_name = bool(_positions((*(self.columns or [self.vector_column]), *schema.names), keys))
        cells = list(row)
        if _is_spark_row(row):
            instants = _positions(self.timestamp_names, keys) if by_name else schema.timestamp_slots
            for position, cell in enumerate(cells):
                if position in instants and isinstance(cell, datetime):
                    cells[position] = cell.astimezone(UTC)
        return dict(zip(keys, cells, strict=True)) if by_name else cells

    def _takes_only_numbers(self) -> bool:
        return set(self.reader.schema.typed_slots.values()) <= NUMBERS

    def _read_frame(self, frame: pd.DataFrame) -> Features:
        """Read the columns by name, or else the column of vectors, or else all by position."""
        trained_names, vector_name = self.reader.schema.names, self.vector_column
        (found,) = find_columns(frame, [vector_name])
        vectors = [] if found is None else [typed_column("", found)]
        if vectors and vectors[0][0].kind is not Kind.VECTOR and not frame.empty:
            vectors = []
        absent: list[str] = []
        for names in filter(None, (self.columns, trained_names)):
            by_name = dict(zip(names, find_columns(frame, names), strict=True))
            if lacking := [name for name, values in by_name.items() if values is None]:
                absent = absent or lacking
                continue
            features = self._convert([typed_column(name, by_name[name]) for name in names])
            if vectors and not self.columns:
                assembled = self._convert(vectors, vector_name, assembled=True)
                _check_same_values(features, assembled, vector_name)
            return features
        if vectors:
            return self._convert(vectors, vector_name, assembled=True)
        if absent and trained_names:
            raise InputError(f"The data lacks the features {', '.join(map(repr, absent))}.")
        return self._read_by_position(frame)

    def _read_scipy(self, data: Any) -> Features:
        if self.reader.absent_is_missing:
            raise InputError(
                "XGBoost takes an absent entry of a SciPy matrix for missing, and this model for "
                "0. Import it with missing=0.0, or pass toarray() if those entries are zeros."
            )
        rows = data.tocsr(copy=True)
        rows.sum_duplicates()  # This also sorts each row's slots.
        slots, offsets = rows.indices.astype(np.int32), rows.indptr.astype(np.int64)
        matrix = SparseMatrix(rows.data.astype(float), slots, offsets, rows.shape[1])
        return self.reader.read_matrix(matrix, "the data")

    def _read_by_position(self, frame: pd.DataFrame) -> Features:
        self.reader.schema.check_width(frame.shape[1], "the data")
        return self._convert([typed_column("", values) for _, values in frame.items()])

    def _convert(
        self, columns: list[TypedColumn], title: str = "the data", *, assembled: bool = False
    ) -> Features:
        described, arrays = zip(*columns, strict=True)
        if not len(arrays[0]):  # Without rows, pandas cannot tell a column of vectors from others.
            return self.no_rows()
        return self.reader.conversion(Inputs(described, title, assembled)).read(arrays)


def read_offsets(rows: Any, name: str) -> pa.Array:
    """Return the offset column of rows that `LocalReader.normalized` gave."""
    found = find_columns(rows, [name])[0] if isinstance(rows, pd.DataFrame) else None
    if found is None:
        raise InputError(f"The data has no column '{name}' (offsetCol).")
    column, values = typed_column(name, found)
    if column.kind not in (*NUMBERS, Kind.NULL):
        raise InputError(f"Offset column '{name}' is {column.type_in_words}, not numeric.")
    return values


def typed_column(name: str, values: pd.Series) -> TypedColumn:
    """Return a pandas column's description, and its values in Arrow."""
    try:
        return _typed_column(name, values)
    except (OverflowError, UnicodeError) as error:
        raise InputError(f"Column '{name}' has a value that cannot be read: {error}") from None


def _typed_column(name: str, values: pd.Series) -> TypedColumn:
    array = None
    if values.dtype != object or pd.api.types.infer_dtype(values) == "string":
        with suppress(pa.ArrowException, TypeError):
            array = pa.array(values, from_pandas=True)
    if array is None or pa.types.is_nested(array.type):
        column, array = _from_objects(name, values.to_numpy(object))
    else:
        type_name = "str" if values.dtype == object else str(values.dtype)
        column, array = _from_arrow(name, array, type_name)
    if array.null_count:
        absent = np.asarray(values.array[values.isna().to_numpy()], object)
        column = replace(column, has_nan=any(issubclass(t, float) for t in set(map(type, absent))))
    return column, array


def _from_objects(name: str, values: np.ndarray) -> TypedColumn:
    """Type Python objects. Arrow would give all the first one's type, and so may drop a zone."""
    absent = pd.isna(values)
    present = values[~absent]
    types = set(map(type, present))
    if any(hasattr(kind, "toArray") or kind in (list, tuple, np.ndarray) for kind in types):
        with suppress(TypeError, ValueError):
            rows = [None if is_null else row for is_null, row in zip(absent, values, strict=True)]
            return _from_vectors(name, rows)
    type_name = ", ".join(sorted(kind.__name__ for kind in types))
    if all(map(_is_number, types)) and types != {bool}:
        numbers = np.where(absent, np.nan, values).astype(float)
        return _from_arrow(name, pa.array(numbers, mask=absent), type_name)
    are_times = all(issubclass(kind, datetime) for kind in types)
    if len({time.tzinfo is None for time in present} if are_times else types) == 1:
        with suppress(pa.ArrowException, TypeError, ValueError):
            return _from_arrow(name, pa.array(values, mask=absent, from_pandas=True), type_name)
    text = pa.array(list(map(str, values)), pa.string(), mask=absent)
    if all(issubclass(kind, str) for kind in types):
        return _from_arrow(name, text, type_name)
    readable = all(issubclass(kind, str | Real | Decimal | date) for kind in types)
    return InputColumn(name, Kind.MIXED if readable else Kind.OTHER, type_name), text


def _from_arrow(name: str, values: pa.Array | pa.ChunkedArray, type_name: str) -> TypedColumn:
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if values.null_count == len(values):  # pandas gives such a column any type.
        values = pa.nulls(len(values))
    elif pa.types.is_decimal(values.type):  # Arrow's direct cast does not round as Spark's does.
        values = values.cast(pa.string()).cast(pa.float64())
    elif values.type in (pa.large_string(), pa.string_view()):
        values = values.cast(pa.string())
    kind = next((kind for is_kind, kind in _KINDS if is_kind(values.type)), Kind.OTHER)
    return InputColumn(name, kind, type_name, zone=getattr(values.type, "tz", None)), values


def _from_vectors(name: str, rows: list[Any]) -> TypedColumn:
    """Type Spark's vectors, arrays or lists, with None for a null. Sparse ones stay sparse."""
    sparse, empty = [hasattr(row, "indices") for row in rows], np.empty(0, np.int32)
    sizes = [0 if row is None else len(row) for row in rows]
    slots = [getattr(row, "indices", empty) for row in rows]
    values = [empty if r is None else np.asarray(getattr(r, "values", r), float) for r in rows]
    fields = np.where(sparse, SPARSE_VECTOR, DENSE_VECTOR), sizes, _lists(slots), _lists(values)
    absent = pa.array([row is None for row in rows])
    structs = pa.StructArray.from_arrays(fields, VECTOR_FIELDS, mask=absent)
    return InputColumn(name, Kind.VECTOR, "vector", max(*sizes, 1)), structs


def _lists(arrays: list[np.ndarray]) -> pa.Array:
    offsets = offsets_of(np.array(list(map(len, arrays))))
    return pa.ListArray.from_arrays(offsets, np.concatenate(arrays))


def _is_number(kind: type) -> bool:
    """Return whether the type is a number or None. NumPy counts intervals among the integers."""
    return issubclass(kind, Real | Decimal | np.bool_ | NoneType) and kind is not np.timedelta64


def _is_spark_row(row: Any) -> bool:
    return isinstance(row, tuple) and hasattr(type(row), "asDict")


def _keys(row: Any) -> tuple[str, ...]:
    """Return the names in a Series, a Spark row or a named tuple; nothing for other rows."""
    if isinstance(row, pd.Series):
        return tuple(map(str, row.index))
    if _is_spark_row(row):
        return tuple(getattr(row, "__fields__", ()))
    fields = getattr(row, "_fields", ())  # A named tuple has `_1` where it lost a column's name.
    return () if any(name.startswith("_") for name in fields) else fields


@lru_cache(maxsize=8)  # The rows of a list have the same keys.
def _positions(names: tuple[str, ...], keys: tuple[str, ...]) -> list[int]:
    return [position for position in find_features(names, keys) if position is not None]


def find_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[pd.Series | None]:
    """Return each name's column, which may differ in case or spaces, or None if it is absent."""
    wanted = set(names)
    # Spark calls the columns of a file without a header _c0, _c1, ..., and pandas 0, 1, ...
    labels = [f"_c{label}" if f"_c{label}" in wanted else str(label) for label in frame.columns]
    counts = Counter(labels)
    if repeated := [name for name in names if counts[name] > 1]:
        raise InputError(f"The data has several columns named '{repeated[0]}'.")
    # A column that has one feature's exact name does not stand in for another feature.
    return [
        None if index is None or labels[index] in wanted - {name} else frame.iloc[:, index]
        for name, index in zip(names, find_features(names, labels), strict=True)
    ]


def _check_same_values(named: Features, assembled: Features, vector_column: str) -> None:
    """Compare each row's values in any order. `VectorIndexer` changes values, and keeps names."""
    slots = np.arange(named.numbers.width)
    one, other = (np.sort(f.numbers.columns(slots, 0, len(f))) for f in (named, assembled))
    if not np.array_equal(one, other, equal_nan=True):
        raise InputError(
            f"The data has the features both as columns and in '{vector_column}', with other "
            "values. Drop those that the model is not to read."
        )
