"""The user's feature columns, selected in the form that `data/` reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.names import PLAIN, SlotNames, name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import NUMBERS, TEXT, TIMES, Found, find_column, find_columns
from spark_hist_boost.ml.params import ColumnParams

WidthOf = Callable[[int, Found], int]  # of a column of vectors, and its place, without metadata


@dataclass(frozen=True)
class FeatureColumns:
    columns: list[Column]
    title: str  # for messages
    width: int | None  # where the schema tells it
    names: SlotNames  # empty where no slot has a name
    nominal: list[int]  # slots
    text: list[int]

    @classmethod
    def of(
        cls, frame: DataFrame, params: ColumnParams, width_of: WidthOf | None = None
    ) -> "FeatureColumns":
        """Without `width_of`, a job may look at a row."""
        names = params._value("featuresCols")
        if names is None:
            return cls._of_vectors(find_column(frame, params, "featuresCol"))
        if params.isSet("featuresCol"):
            raise InputError("featuresCol and featuresCols are both set. Set only one of them.")
        found = find_columns(frame, names, "featuresCols")
        return cls._of_columns(names, found, width_of or partial(_first_width, frame))

    @classmethod
    def _of_columns(
        cls, names: list[str], found: list[Found], width_of: WidthOf
    ) -> "FeatureColumns":
        columns = [_vectors(one) if _is_nested(one) else _values(one) for one in found]
        widths = [
            one.attribute.get("num_attrs") or width_of(place, one) if _is_nested(one) else PLAIN
            for place, one in enumerate(found)
        ]
        slots = SlotNames(list(names), widths if any(widths) else [])
        if len(slots) >= 2**31:
            raise InputError(f"featuresCols has {len(slots):,} slots, and the most is 2^31 - 1.")
        listed = list(zip(slots.starts.tolist(), found, strict=False))
        nominal = [start + slot for start, one in listed for slot in _nominal_slots(one)]
        text = [start for start, one in listed if one.is_text]
        return cls(columns, "featuresCols", len(slots), slots, nominal, text)

    @classmethod
    def _of_vectors(cls, found: Found) -> "FeatureColumns":
        if not _is_nested(found):
            wanted = "a vector or a numeric array; featuresCols takes plain columns"
            raise found.wrong_type("Features column", wanted)
        width, groups = found.attribute.get("num_attrs"), found.attribute.get("attrs", {})
        named = {s["idx"]: s["name"] for group in groups.values() for s in group if "name" in s}
        names = [named.get(slot, name_of(slot)) for slot in range(width or 0)] if named else []
        parts = found.field.name, width, SlotNames(names, []), _nominal_slots(found)
        return cls([_vectors(found)], *parts, [])


def _is_nested(found: Found) -> bool:
    kind = found.field.dataType
    is_array = isinstance(kind, types.ArrayType) and isinstance(kind.elementType, NUMBERS)
    return is_array or isinstance(kind, VectorUDT)


def _values(found: Found) -> Column:
    kind = found.field.dataType
    if not isinstance(kind, (*NUMBERS, *TEXT, *TIMES, types.NullType)):
        wanted = "numeric, boolean, string, a date or time, a numeric array or a vector"
        raise found.wrong_type("Feature column", wanted)
    if isinstance(kind, types.TimestampType):  # a pandas UDF would shift it to the session's zone
        return sql.unix_micros(found.column) / 1e6
    return found.column if isinstance(kind, TIMES) else found.plain("Feature column", text=True)


def _vectors(found: Found) -> Column:
    kind = found.field.dataType
    if isinstance(kind, types.ArrayType):
        floats = isinstance(kind.elementType, types.FloatType)
        return found.column if floats else found.column.cast("array<double>")
    # A dense vector's indices are null, and Spark writes a run of null lists to Arrow in
    # quadratic time: ten times slower than all the rest.
    vector, no_indices = sql.unwrap_udt(found.column), sql.array().cast("array<int>")
    return vector.withField("indices", sql.coalesce(vector["indices"], no_indices))


def _nominal_slots(found: Found) -> list[int]:
    if found.attribute.get("type") == "nominal":
        return [0]
    return [slot["idx"] for slot in found.attribute.get("attrs", {}).get("nominal", [])]


def _first_width(frame: DataFrame, _place: int, found: Found) -> int:
    """Reading checks all rows against it."""
    width = sql.size(found.column)
    if isinstance(found.field.dataType, VectorUDT):
        vector = sql.unwrap_udt(found.column)
        width = sql.coalesce(vector["size"], sql.size(vector["values"]))
    first = frame.select(width.alias("width")).where("width > 0").first()
    return first[0] if first else 1
