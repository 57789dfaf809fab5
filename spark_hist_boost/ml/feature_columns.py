"""The user's feature columns: selected for Arrow, and described in the terms of `serving/`."""

from dataclasses import dataclass, replace
from typing import Any

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import VECTOR_FIELDS
from spark_hist_boost.data.names import name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import NUMBERS, TEXT, Found, find_column, find_columns
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.serving.matching import find_features
from spark_hist_boost.serving.schema import TIMES, InputColumn, Inputs, Kind

_KINDS: list[tuple[Any, Kind]] = [
    (types.FloatType, Kind.FLOAT),
    (types.NumericType, Kind.NUMBER),
    (types.BooleanType, Kind.BOOLEAN),
    (TEXT, Kind.TEXT),
    (types.DateType, Kind.DATE),
    (types.TimestampType, Kind.TIMESTAMP),
    (types.TimestampNTZType, Kind.TIMESTAMP_NTZ),
    (types.DayTimeIntervalType, Kind.INTERVAL),
    (types.NullType, Kind.NULL),
]


@dataclass(frozen=True)
class FeatureColumns:
    columns: list[Column]
    inputs: Inputs
    found: list[Found]
    time_zone: str  # the session's, if a column holds times

    @classmethod
    def of(
        cls, frame: DataFrame, params: ColumnParams, *, scoring: bool = False
    ) -> "FeatureColumns":
        """This starts no job."""
        names = params._value("featuresCols")
        if names is None:
            found = [find_column(frame, params, "featuresCol")]
            if not _is_nested(found[0]):
                wanted = "a vector or a numeric array; featuresCols takes plain columns"
                raise found[0].wrong_type("Features column", wanted)
        elif params.isSet("featuresCol"):
            raise InputError("featuresCol and featuresCols are both set. Set only one of them.")
        else:
            written = _as_written(names, frame.columns) if scoring else names
            found = find_columns(frame, written, "featuresCols")
        kinds, zone = list(map(_kind, found)), "UTC"
        if TIMES.intersection(kinds):
            zone = frame.sparkSession.conf.get("spark.sql.session.timeZone") or zone
        listed = list(zip(names or [found[0].field.name], kinds, found, strict=True))
        described = [_described(name, kind, one, zone) for name, kind, one in listed]
        title = "featuresCols" if names else found[0].field.name
        inputs = Inputs(described, title, assembled=names is None)
        return cls([_selected(kind, one) for _, kind, one in listed], inputs, found, zone)

    def flattened(self) -> list[Column]:
        """As `read_rows` takes them. Spark would write a vector's struct half as fast."""
        selected = []
        for place, (column, found) in enumerate(zip(self.columns, self.found, strict=True)):
            if isinstance(found.field.dataType, VectorUDT):
                selected += [column[name].alias(f"f{place}_{name}") for name in VECTOR_FIELDS]
            else:
                selected.append(column.alias(f"f{place}"))
        return selected

    def measured(self, frame: DataFrame) -> Inputs:
        """With the width of every vector in `featuresCols`, for which a job may look at a row."""
        if self.inputs.assembled:
            return self.inputs
        columns = [
            replace(column, width=_first_width(frame, found)) if column.width is None else column
            for column, found in zip(self.inputs.columns, self.found, strict=True)
        ]
        return replace(self.inputs, columns=columns)


def categorical_slots(found: Found) -> list[int]:
    """Within the column. Nominal metadata need not list the values."""
    if found.is_text or found.attribute.get("type") == "nominal":
        return [0]
    return [slot["idx"] for slot in found.attribute.get("attrs", {}).get("nominal", [])]


def _as_written(names: list[str], columns: list[str]) -> list[str]:
    places = find_features(names, columns)
    return [name if p is None else columns[p] for name, p in zip(names, places, strict=True)]


def _is_nested(found: Found) -> bool:
    kind = found.field.dataType
    is_array = isinstance(kind, types.ArrayType) and isinstance(kind.elementType, NUMBERS)
    return is_array or isinstance(kind, VectorUDT)


def _kind(found: Found) -> Kind:
    if _is_nested(found):
        return Kind.VECTOR
    for spark_type, kind in _KINDS:
        if isinstance(found.field.dataType, spark_type):
            return kind
    wanted = "numeric, boolean, string, a date or time, a numeric array or a vector"
    raise found.wrong_type("Feature column", wanted)


def _described(name: str, kind: Kind, found: Found, zone: str) -> InputColumn:
    column = InputColumn(name, kind, found.field.dataType.simpleString(), zone=zone)
    slots: list[dict[str, Any]] = [] if kind is Kind.TEXT else [found.attribute | {"idx": 0}]
    if kind is Kind.VECTOR:
        width = found.attribute.get("num_attrs") or None
        slots = [slot for group in found.attribute.get("attrs", {}).values() for slot in group]
        named = {slot["idx"]: slot["name"] for slot in slots if "name" in slot}
        names = [named.get(slot, name_of(slot)) for slot in range(width or 0)] if named else []
        column = replace(column, width=width, slot_names=names)
    nominal = {slot["idx"]: slot["vals"] for slot in slots if slot.get("vals")}
    ordinal = [slot["idx"] for slot in slots if slot.get("vals") and slot.get("ord")]
    return replace(column, nominal=nominal, ordinal=ordinal)


def _selected(kind: Kind, found: Found) -> Column:
    if kind is Kind.VECTOR:
        return _vectors(found)
    if kind is Kind.TIMESTAMP:  # a pandas UDF would shift it to the session's zone
        return sql.unix_micros(found.column) / 1e6
    if kind in (*TIMES, Kind.INTERVAL):
        return found.column
    return found.plain("Feature column", text=True)


def _vectors(found: Found) -> Column:
    kind = found.field.dataType
    if isinstance(kind, types.ArrayType):
        floats = isinstance(kind.elementType, types.FloatType)
        return found.column if floats else found.column.cast("array<double>")
    # A dense vector's indices are null, and Spark writes a run of null lists to Arrow in
    # quadratic time: ten times slower than all the rest.
    vector, no_indices = sql.unwrap_udt(found.column), sql.array().cast("array<int>")
    return vector.withField("indices", sql.coalesce(vector["indices"], no_indices))


def _first_width(frame: DataFrame, found: Found) -> int:
    """Reading checks all rows against it."""
    width = sql.size(found.column)
    if isinstance(found.field.dataType, VectorUDT):
        vector = sql.unwrap_udt(found.column)
        width = sql.coalesce(vector["size"], sql.size(vector["values"]))
    first = frame.select(width.alias("width")).where("width > 0").first()
    return first[0] if first else 1
