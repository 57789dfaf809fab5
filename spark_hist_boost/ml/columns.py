"""The user's columns: found, validated, and selected in the form that `data/` reads.

`FeatureColumns` is the features, which a fit and `transform` select in the same way.
`ResolvedColumn` is one column that a param names. Features are described in the terms of
`serving/schema.py`, where a *slot* is a feature's index among all.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import VECTOR_FIELDS, name_of, nearest
from spark_hist_boost.data.packs import Packs
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.params import ColumnParams, StageParams
from spark_hist_boost.serving.schema import (
    TIMES,
    InputColumn,
    Inputs,
    Kind,
    find_features,
    find_names,
)
from spark_hist_boost.spark.refusals import read_conf, session_zone

_NUMBER_TYPES = (types.NumericType, types.BooleanType)
_TEXT_TYPES = (types.StringType, types.CharType, types.VarcharType)
_TIME_TYPES = (
    types.DateType,
    types.TimestampType,
    types.TimestampNTZType,
    types.DayTimeIntervalType,
)
_KINDS: list[tuple[Any, Kind]] = [
    (types.FloatType, Kind.FLOAT),
    (types.NumericType, Kind.NUMBER),
    (types.BooleanType, Kind.BOOLEAN),
    (_TEXT_TYPES, Kind.TEXT),
    (types.DateType, Kind.DATE),
    (types.TimestampType, Kind.TIMESTAMP),
    (types.TimestampNTZType, Kind.TIMESTAMP_NTZ),
    (types.DayTimeIntervalType, Kind.INTERVAL),
    (types.NullType, Kind.NULL),
]
_FEW_COLUMNS = 100  # Spark compiles a query of up to this many as a whole, and so needs no packs.


@dataclass(frozen=True)
class FeatureColumns:
    """The columns of `featuresCol` or `featuresCols`."""

    inputs: Inputs
    packs: Packs
    resolved: list["ResolvedColumn"]
    time_zone: str  # the session's, if a column holds times

    @classmethod
    def of(
        cls, frame: DataFrame, params: ColumnParams, *, scoring: bool = False
    ) -> "FeatureColumns":
        """Validate and describe the feature columns, without starting a Spark job."""
        names = params._value("featuresCols")
        if names is None:
            resolved = [find_column(frame, params, "featuresCol")]
            if not resolved[0].is_vector:
                wanted = "a vector or a numeric array; featuresCols takes plain columns"
                raise resolved[0].wrong_type("Features column", wanted)
        elif params.isSet("featuresCol"):
            raise InputError("featuresCol and featuresCols are both set. Set only one of them.")
        else:
            written = _as_written(names, frame.columns) if scoring else names
            resolved = find_columns(frame, written, "featuresCols")
        kinds, zone = list(map(_kind, resolved)), "UTC"
        if TIMES.intersection(kinds):
            zone = session_zone(frame.sparkSession)
        title = "featuresCols" if names else resolved[0].field.name
        described = map(partial(_describe, zone=zone), names or [title], kinds, resolved)
        inputs = Inputs(list(described), title, assembled=names is None)
        return cls(inputs, _packs(frame, resolved), resolved, zone)

    def packed(self) -> list[Column]:
        """Return a column for each pack, converted for Arrow."""
        return [_select_pack([self.resolved[index] for index in pack]) for pack in self.packs]

    def alone(self) -> list[Column]:
        """Return the columns that are in no pack, converted for Arrow."""
        return list(map(_select_feature, self._unpacked))

    def numbered(self) -> list[Column]:
        """Return the columns of `packed` and then of `alone`, as `f0`, `f1`, ..."""
        columns = [*self.packed(), *self.alone()]
        return [column.alias(f"f{index}") for index, column in enumerate(columns)]

    def flattened(self) -> list[Column]:
        """Return all columns, with vectors split into fields, which Spark writes twice as fast."""
        selected = [column.alias(f"pack{index}") for index, column in enumerate(self.packed())]
        for index, (column, found) in enumerate(zip(self.alone(), self._unpacked, strict=True)):
            if isinstance(found.field.dataType, VectorUDT):
                selected += [column[name].alias(f"f{index}_{name}") for name in VECTOR_FIELDS]
            else:
                selected.append(column.alias(f"f{index}"))
        return selected

    @property
    def vectors(self) -> list[int]:
        """The indices of the vectors, among the columns of `packed` and then of `alone`."""
        found = enumerate(self._unpacked, len(self.packs))
        return [index for index, one in found if isinstance(one.field.dataType, VectorUDT)]

    @property
    def _unpacked(self) -> list["ResolvedColumn"]:
        packed = {index for pack in self.packs for index in pack}
        return [found for index, found in enumerate(self.resolved) if index not in packed]

    def with_widths(self, frame: DataFrame) -> Inputs:
        """Return `inputs` with the width of each vector in `featuresCols`. This may run a job."""
        if self.inputs.assembled:
            return self.inputs
        columns = [
            replace(column, width=found.first_width(frame)) if column.width is None else column
            for column, found in zip(self.inputs.columns, self.resolved, strict=True)
        ]
        return replace(self.inputs, columns=columns)


@dataclass(frozen=True)
class ResolvedColumn:
    """A column of a DataFrame, with its type and metadata."""

    path: str  # as `sql.col` takes it
    field: types.StructField

    @cached_property
    def column(self) -> Column:
        """It is made on demand, since that takes several calls to the JVM."""
        return sql.col(self.path)

    @property
    def is_text(self) -> bool:
        return isinstance(self.field.dataType, _TEXT_TYPES)

    @property
    def is_vector(self) -> bool:
        """Whether it holds MLlib's vectors, or arrays of numbers."""
        kind = self.field.dataType
        is_array = isinstance(kind, types.ArrayType) and isinstance(kind.elementType, _NUMBER_TYPES)
        return is_array or isinstance(kind, VectorUDT)

    @property
    def slot_names(self) -> list[str]:
        """The names of a vector's slots, if its metadata has any."""
        named = {slot["idx"]: slot["name"] for slot in self.slots if "name" in slot}
        width = self.attribute.get("num_attrs") or 0
        return [named.get(slot, name_of(slot)) for slot in range(width)] if named else []

    @property
    def slots(self) -> list[dict[str, Any]]:
        """The metadata of those slots of a vector that have any."""
        return [slot for group in self.attribute.get("attrs", {}).values() for slot in group]

    @property
    def attribute(self) -> dict:
        """Spark ML's metadata, which has slot names and nominal values."""
        return self.field.metadata.get("ml_attr", {})

    def plain(self, role: str, *, text: bool) -> Column:
        """Return the column as doubles, or as strings if `text` allows. Errors cite `role`."""
        if isinstance(self.field.dataType, (*_NUMBER_TYPES, types.NullType)):
            return self.column.cast("double")
        if text and self.is_text:
            return self.column.cast("string")
        raise self.wrong_type(role, "numeric, boolean or string" if text else "numeric or boolean")

    def labels(self, trained: list[str] | None, *, text: bool) -> Column:
        """Return plain labels, in the codes of an indexer that had the `trained` values.

        A value that training's indexer lacked becomes -1.
        """
        value, given = self.plain("Label column", text=text), self.attribute.get("vals")
        if not (trained and given) or given == trained or self.is_text:
            return value
        codes = [-1.0 if code is None else float(code) for code in find_names(given, trained)]
        return sql.get(sql.lit(codes), sql.when(is_finite(value), value).cast("int"))

    def numbers(self, role: str) -> Column:
        """Return vectors or arrays as arrays of doubles. Null stays null. Errors cite `role`."""
        if not self.is_vector:
            raise self.wrong_type(role, "a vector or an array of numbers")
        if isinstance(self.field.dataType, VectorUDT):
            return sql.when(self.column.isNotNull(), vector_to_array(self.column))
        return self.column.cast("array<double>")

    def vectors(self) -> Column:
        """Return a column of vectors or arrays in the form that crosses to Arrow fastest."""
        kind = self.field.dataType
        if isinstance(kind, types.ArrayType):
            floats = isinstance(kind.elementType, types.FloatType)
            return self.column if floats else self.column.cast("array<double>")
        # A dense vector's indices are null, and Spark writes a run of null lists to Arrow in
        # quadratic time: ten times slower than all the rest.
        vector, no_indices = sql.unwrap_udt(self.column), sql.array().cast("array<int>")
        return vector.withField("indices", sql.coalesce(vector["indices"], no_indices))

    def width(self) -> Column:
        """Return the length of each vector or array. That of a null is null or -1."""
        if not isinstance(self.field.dataType, VectorUDT):
            return sql.size(self.column)
        vector = sql.unwrap_udt(self.column)
        return sql.coalesce(vector["size"], sql.size(vector["values"]))

    def first_width(self, frame: DataFrame) -> int:
        """Find the width of the first row that has one. Reading checks all rows against it."""
        first = frame.select(self.width().alias("width")).where("width > 0").first()
        return first[0] if first else 1

    def hashed(self) -> Column:
        """Return a 64-bit hash of each value, whatever its type. Null stays null."""
        value = self.column
        atomic = (*_NUMBER_TYPES, *_TEXT_TYPES, *_TIME_TYPES, types.BinaryType)
        if not isinstance(self.field.dataType, atomic):
            # Spark hashes no maps, and skips the nulls within a struct or an array.
            precise = "yyyy-MM-dd HH:mm:ss.SSSSSS"
            options = {"timestampFormat": f"{precise}XXX", "timestampNTZFormat": precise}
            value = sql.to_json(sql.struct(value), options)
        return sql.when(self.column.isNotNull(), sql.xxhash64(value))

    def is_same(self, other: "ResolvedColumn", frame: DataFrame) -> bool:
        """Return whether both name one column. Only Spark can tell for `table.x` or `struct.x`."""
        if self.path == other.path or self.field.name.lower() != other.field.name.lower():
            return self.path == other.path
        return frame.select(self.column).sameSemantics(frame.select(other.column))

    def wrong_type(self, role: str, wanted: str) -> InputError:
        kind = self.field.dataType.simpleString()
        return InputError(f"{role} '{self.field.name}' has type {kind}, but must be {wanted}.")


def is_distributed(data: object) -> bool:
    """Return whether `data` is a Spark DataFrame, of a classic session or of Spark Connect."""
    return hasattr(type(data), "isStreaming")


def require_spark(data: object, method: str, remedy: str = "") -> None:
    """Refuse anything but a Spark DataFrame, and say how to make one."""
    if not is_distributed(data):
        kind = type(data)
        make = "data.to_spark()" if hasattr(kind, "to_spark") else "spark.createDataFrame(data)"
        library = kind.__module__.removeprefix("pyspark.").partition(".")[0]
        given = kind.__name__ if library == "builtins" else f"{library} {kind.__name__}"
        raise InputError(f"{method} takes a Spark DataFrame, not a {given}. Pass {make}{remedy}.")


def require_batch(data: DataFrame, method: str, remedy: str = "") -> None:
    """Refuse a stream too, for a method that reads all rows."""
    require_spark(data, method, remedy)
    if data.isStreaming:
        raise InputError(f"{method} needs rows that end. Call it on each batch, in foreachBatch.")


def is_finite(number: Column) -> Column:
    return sql.abs(number) < float("inf")  # Spark orders NaN above infinity.


def quoted(name: str) -> str:
    """Quote a column name, so that Spark takes it as written, whatever dots or spaces it has."""
    return "`" + name.replace("`", "``") + "`"


def find_columns(frame: DataFrame, names: list[str], param: str) -> list[ResolvedColumn]:
    """Resolve each name as written, dots included, or else as Spark would. Errors cite `param`."""
    fields: dict[str, list[types.StructField]] = {}
    for field in frame.schema:
        fields.setdefault(field.name, []).append(field)
    found, folded = [], {name.lower(): name for name in fields}
    for name in names:
        if len(fields.get(name, ())) > 1:
            raise InputError(f"{param} names '{name}', but several columns have that name.")
        if name in fields:
            found.append(ResolvedColumn(quoted(name), fields[name][0]))
            continue
        # PySpark logs a long stack trace for a name that fails, so a hopeless one is not tried.
        if "." in name or "`" in name or name.lower() in folded:
            with suppress(AnalysisException):
                field, plain = frame.select(name).schema[0], name.strip("`").lower()
                # Spark names what it selects as it was asked for, whatever the column's own case.
                if field.name.lower() == plain and plain in folded:
                    field = fields[field.name if field.name in fields else folded[plain]][0]
                    name = quoted(field.name)
                found.append(ResolvedColumn(name, field))
                continue
        hint = nearest(name, fields) or f" It has: {', '.join(fields)[:300]}."
        raise InputError(f"The DataFrame has no column '{name}' ({param}).{hint}")
    return found


def find_column(frame: DataFrame, params: StageParams, param: str) -> ResolvedColumn:
    """Resolve the column that the param of this name holds."""
    return find_columns(frame, [params._value(param)], param)[0]


def _as_written(names: list[str], columns: list[str]) -> list[str]:
    """Return a model's feature names as these columns spell them."""
    indices = find_features(names, columns)
    return [name if i is None else columns[i] for name, i in zip(names, indices, strict=True)]


def _kind(found: ResolvedColumn) -> Kind:
    if found.is_vector:
        return Kind.VECTOR
    for spark_type, kind in _KINDS:
        if isinstance(found.field.dataType, spark_type):
            return kind
    wanted = "numeric, boolean, string, a date or time, a numeric array or a vector"
    raise found.wrong_type("Feature column", wanted)


def _describe(name: str, kind: Kind, found: ResolvedColumn, zone: str) -> InputColumn:
    """Describe a feature column, with the slot names and nominal values of its metadata."""
    column = InputColumn(name, kind, found.field.dataType.simpleString(), zone=zone)
    slots: list[dict[str, Any]] = [] if kind is Kind.TEXT else [found.attribute | {"idx": 0}]
    if kind is Kind.VECTOR:
        width, slots = found.attribute.get("num_attrs") or None, found.slots
        column = replace(column, width=width, slot_names=found.slot_names)
    nominal = {slot["idx"]: slot["vals"] for slot in slots if slot.get("vals")}
    ordinal = [slot["idx"] for slot in slots if slot.get("vals") and slot.get("ord")]
    return replace(column, nominal=nominal, ordinal=ordinal)


def _packs(frame: DataFrame, resolved: list[ResolvedColumn]) -> Packs:
    """Group the plain columns by their exact type, since Spark would round mixed ones to fit."""
    if len(resolved) <= _FEW_COLUMNS:
        return []
    # A pack is written in SQL, where `${x}` is a variable, and a name may be taken as a pattern.
    patterns = read_conf(frame.sparkSession, "spark.sql.parser.quotedRegexColumnNames", "false")
    special = re.compile(r"\W" if patterns.lower() == "true" else r"\$\{")
    by_type: dict[str, list[int]] = {}
    for index, found in enumerate(resolved):
        name = found.field.name
        if found.path == quoted(name) and not (special.search(name) or found.is_vector):
            by_type.setdefault(found.field.dataType.simpleString(), []).append(index)
    return [indices for indices in by_type.values() if len(indices) > 1]


def _select_pack(members: list[ResolvedColumn]) -> Column:
    """Select columns of one type as an array, in one call to the JVM."""
    values, kind = sql.expr(f"array({', '.join(m.path for m in members)})"), _kind(members[0])
    if kind is Kind.TIMESTAMP:
        return sql.transform(values, _seconds)
    if kind in (*TIMES, Kind.INTERVAL):
        return values
    return values.cast("array<string>" if kind is Kind.TEXT else "array<double>")


def _select_feature(found: ResolvedColumn) -> Column:
    kind = _kind(found)
    if kind is Kind.VECTOR:
        return found.vectors()
    if kind is Kind.TIMESTAMP:
        return _seconds(found.column)
    if kind in (*TIMES, Kind.INTERVAL):
        return found.column
    return found.plain("Feature column", text=True)


def _seconds(instant: Column) -> Column:
    """Return the seconds since 1970. A pandas UDF would shift a timestamp to the session's zone."""
    return sql.unix_micros(instant) / 1e6
