"""Rows in this process, as the Arrow columns that a `Conversion` reads.

Here pandas' dtypes and Python's objects get their `Kind`, as Spark's types do in `ml/`. Spark's
vectors and SciPy's matrices are known by their members, so neither library is imported.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from itertools import groupby
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import DENSE_VECTOR, SPARSE_VECTOR, Features
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.schema import NUMBERS, InputColumn, Inputs, Kind, find_features

Typed = tuple[InputColumn, pa.Array]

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


def as_frame(data: Any) -> Any:
    """Arrow's columns and a dict's keys are names, which an array of the rows would lose."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data.to_pandas()
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return pd.DataFrame(data, dtype=object)
    if isinstance(data, Mapping):  # one row
        return pd.DataFrame(np.fromiter(data.values(), object)[None], None, list(data), object)
    return data


def read_rows(
    reader: FeatureReader, data: Any, columns: Sequence[str] | None, vectors: str
) -> Features:
    """`data` is a DataFrame, or rows by position: an array, a sparse matrix or a list.

    `columns` and `vectors` are the model's `featuresCols` and `featuresCol`.
    """
    title = "the data"
    if isinstance(data, pd.DataFrame):
        return _read_frame(reader, data, columns, vectors)
    if hasattr(data, "tocsr"):
        rows = data.tocsr(copy=True)
        rows.sum_duplicates()  # which also sorts each row's slots
        parts = rows.data.astype(float), rows.indices.astype(np.int32), rows.indptr.astype(np.int64)
        return reader.read_matrix(SparseMatrix(*parts, rows.shape[1]), title)
    cells = np.array(data, object) if isinstance(data, list) else data  # rows may be ragged
    if hasattr(data, "columns") or np.ndim(cells) != 2:
        raise InputError("The data must be a pandas DataFrame, or an array of rows.")
    if type(data) is np.ndarray and data.dtype.kind in "biuf" and _takes_vectors(reader):
        return reader.read_matrix(DenseMatrix(np.asarray(data, float)), title)
    return _read_by_position(reader, pd.DataFrame(data), title)


def read_row(reader: FeatureReader, row: Any) -> Features:
    """A vector, or the slots' values in order."""
    schema, title = reader.schema, "the row"
    if hasattr(row, "toArray") and hasattr(row, "indices"):
        offsets = np.array([0, len(row.indices)])
        return reader.read_matrix(SparseMatrix(row.values, row.indices, offsets, len(row)), title)
    if hasattr(row, "toArray"):
        return reader.read_matrix(DenseMatrix(row.toArray()[None]), title)
    if _takes_vectors(reader) and all(map(_is_number, set(map(type, row)))):
        return reader.read_matrix(DenseMatrix(np.array([row], float)), title)
    schema.check_width(len(row), title)

    def is_plain(placed: tuple[int, Any]) -> bool:
        return schema.kind_of(placed[0]) in (*NUMBERS, None) and _is_number(type(placed[1]))

    # A run of numbers travels as one vector, since an Arrow array for each would be slow.
    parts = []
    for are_plain, run in groupby(enumerate(row), is_plain):
        values = [value for _, value in run]
        if are_plain:
            column = InputColumn("", Kind.VECTOR, "vector", len(values))
            parts.append((column, pa.array([np.array(values, float)])))
        else:
            parts += [_objects("", np.fromiter([value], object)) for value in values]
    return _read(reader, parts, title)


def _is_number(kind: type) -> bool:
    """Or None. NumPy counts its intervals among the whole numbers."""
    return issubclass(kind, Real | Decimal | np.bool_ | NoneType) and kind is not np.timedelta64


def find_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[pd.Series | None]:
    """A name as written, or else the one that differs only in case or spaces. None if absent."""
    wanted = set(names)
    # Spark calls the columns of a file without a header _c0, _c1, ..., and pandas 0, 1, ...
    labels = [f"_c{own}" if f"_c{own}" in wanted else str(own) for own in frame.columns]
    places, counts = find_features(names, labels), Counter(labels)
    for name in (name for name in names if counts[name] > 1):
        raise InputError(f"The data has several columns named '{name}'.")
    # A column that has one feature's very name does not stand in for another feature.
    return [
        None if place is None or labels[place] in wanted - {name} else frame.iloc[:, place]
        for name, place in zip(names, places, strict=True)
    ]


def _read_frame(
    reader: FeatureReader, frame: pd.DataFrame, columns: Sequence[str] | None, vectors: str
) -> Features:
    """By the columns' names; else from the column of vectors; else by position."""
    (found,) = find_columns(frame, [vectors])
    assembled = [] if found is None else [typed("", found)]
    assembled = [own for own in assembled if own[0].kind is Kind.VECTOR or frame.empty]
    absent: list[str] = []
    for names in filter(None, (columns, reader.schema.names)):
        named = dict(zip(names, find_columns(frame, names), strict=True))
        if lacked := [name for name, own in named.items() if own is None]:
            absent = absent or lacked
            continue
        features = _read(reader, [typed(name, named[name]) for name in names], "the data")
        if assembled and not columns:
            _check_alike(features, _read(reader, assembled, vectors, assembled=True), vectors)
        return features
    if assembled:
        return _read(reader, assembled, vectors, assembled=True)
    if absent and reader.schema.names:
        raise InputError(f"The data lacks the features {', '.join(map(repr, absent))}.")
    return _read_by_position(reader, frame, "the data")


def _check_alike(named: Features, assembled: Features, vectors: str) -> None:
    """The vectors may be in another order. But `VectorIndexer` changes values, and keeps names."""
    slots = np.arange(named.numbers.width)
    one, other = (np.sort(own.numbers.columns(slots, 0, len(own))) for own in (named, assembled))
    if not np.array_equal(one, other, equal_nan=True):
        raise InputError(
            f"The data has the features both as columns and in '{vectors}', with other values. "
            "Drop those that the model is not to read."
        )


def _read_by_position(reader: FeatureReader, frame: pd.DataFrame, title: str) -> Features:
    reader.schema.check_width(frame.shape[1], title)
    return _read(reader, [typed("", values) for _, values in frame.items()], title)


def _read(
    reader: FeatureReader, parts: list[Typed], title: str, *, assembled: bool = False
) -> Features:
    if not len(parts[0][1]):  # without rows, pandas cannot tell a column of vectors from others
        text = dict.fromkeys(reader.schema.text_slots, pa.array([], pa.string()))
        return Features(DenseMatrix(np.empty((0, reader.schema.width))), text)
    inputs = Inputs([column for column, _ in parts], title, assembled)
    return reader.conversion(inputs).read([values for _, values in parts])


def _takes_vectors(reader: FeatureReader) -> bool:
    return set(reader.schema.typed_slots.values()) <= NUMBERS


def typed(name: str, values: pd.Series) -> Typed:
    column, array = _typed(name, values)
    if array.null_count:
        absent = values.array[values.isna().to_numpy()]
        column = replace(column, has_nan=any(isinstance(own, float) for own in absent))
    return column, array


def _typed(name: str, values: pd.Series) -> Typed:
    if values.dtype != object:
        with suppress(pa.ArrowException, TypeError):
            array = pa.array(values, from_pandas=True)
            if not pa.types.is_nested(array.type):
                return _plain(name, array, str(values.dtype))
    return _objects(name, values.to_numpy(object))


def _objects(name: str, values: np.ndarray) -> Typed:
    """Arrow would give all objects the type of the first, and so drop a zone or a time of day."""
    absent = pd.isna(values)
    present = values[~absent]
    kinds = set(map(type, present))
    if any(hasattr(kind, "toArray") or kind in (list, tuple, np.ndarray) for kind in kinds):
        with suppress(TypeError, ValueError):
            return _vectors(name, [None if no else v for no, v in zip(absent, values, strict=True)])
    type_name = ", ".join(sorted(kind.__name__ for kind in kinds))
    if all(map(_is_number, kinds)) and kinds != {bool}:
        numbers = np.where(absent, np.nan, values).astype(float)
        return _plain(name, pa.array(numbers, mask=absent), type_name)
    are_times = all(issubclass(kind, datetime) for kind in kinds)
    if len({own.tzinfo is None for own in present} if are_times else kinds) == 1:
        with suppress(pa.ArrowException, TypeError, ValueError):
            return _plain(name, pa.array(values, mask=absent, from_pandas=True), type_name)
    written = pa.array(list(map(str, values)), pa.string(), mask=absent)
    if all(issubclass(kind, str) for kind in kinds):
        return _plain(name, written, type_name)
    readable = all(issubclass(kind, str | Real | Decimal | date) for kind in kinds)
    return InputColumn(name, Kind.MIXED if readable else Kind.OTHER, type_name), written


def _plain(name: str, values: pa.Array | pa.ChunkedArray, type_name: str) -> Typed:
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if values.null_count == len(values):  # pandas gives such a column any type
        values = pa.nulls(len(values))
    elif pa.types.is_decimal(values.type):  # Arrow's own cast does not round as Spark's does
        values = values.cast(pa.string()).cast(pa.float64())
    elif values.type in (pa.large_string(), pa.string_view()):
        values = values.cast(pa.string())
    kind = next((kind for is_kind, kind in _KINDS if is_kind(values.type)), Kind.OTHER)
    return InputColumn(name, kind, type_name, zone=getattr(values.type, "tz", None)), values


def _vectors(name: str, rows: list[Any]) -> Typed:
    """Spark's vectors, arrays or lists, with None for a null. Sparse ones stay sparse."""
    sparse = [hasattr(row, "indices") for row in rows]
    empty, sizes = np.empty(0, np.int32), [0 if row is None else len(row) for row in rows]
    slots = [row.indices if own else empty for row, own in zip(rows, sparse, strict=True)]
    values = [empty if r is None else np.asarray(getattr(r, "values", r), float) for r in rows]
    lists = (
        pa.ListArray.from_arrays(offsets_of(np.array(list(map(len, own)))), np.concatenate(own))
        for own in (slots, values)
    )
    fields = np.where(sparse, SPARSE_VECTOR, DENSE_VECTOR), sizes, *lists
    structs = pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])
    return InputColumn(name, Kind.VECTOR, "vector", max(*sizes, 1)), structs
