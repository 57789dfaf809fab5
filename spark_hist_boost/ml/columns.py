"""What a fit reads from the user's DataFrame.

The user's feature columns: selected for Arrow, and described in the terms of `serving/`.

The user's columns: found, checked, and selected in the form that `data/` reads.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import PLAIN, VECTOR_FIELDS, SlotNames, name_of, nearest
from spark_hist_boost.data.labels import MAX_CLASSES, Label, class_list
from spark_hist_boost.data.rows import GROUP, LABEL, OFFSET, VALIDATION, WEIGHT, read_rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.params import ColumnParams, StageParams
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.schema import (
    TIMES,
    InputColumn,
    Inputs,
    InputSchema,
    Kind,
    find_features,
)

NUMBERS = (types.NumericType, types.BooleanType)
TEXT = (types.StringType, types.CharType, types.VarcharType)
_TIME_TYPES = (
    types.DateType,
    types.TimestampType,
    types.TimestampNTZType,
    types.DayTimeIntervalType,
)


@dataclass(frozen=True)
class ResolvedColumn:
    column: Column
    field: types.StructField

    @property
    def is_text(self) -> bool:
        return isinstance(self.field.dataType, TEXT)

    @property
    def attribute(self) -> dict:
        """Spark ML's description of the column."""
        return self.field.metadata.get("ml_attr", {})

    def plain(self, role: str, *, text: bool) -> Column:
        """As doubles, or as strings where `text` allows them."""
        if isinstance(self.field.dataType, (*NUMBERS, types.NullType)):
            return self.column.cast("double")
        if text and self.is_text:
            return self.column.cast("string")
        raise self.wrong_type(role, "numeric, boolean or string" if text else "numeric or boolean")

    def flags(self, role: str) -> Column:
        if not isinstance(self.field.dataType, types.BooleanType):
            raise self.wrong_type(role, "boolean")
        return self.column

    def hashed(self) -> Column:
        """A long for a value of any type; null for null."""
        value = self.column
        if not isinstance(self.field.dataType, (*NUMBERS, *TEXT, *_TIME_TYPES, types.BinaryType)):
            # Spark hashes no maps, and skips the nulls within a struct or an array.
            precise = "yyyy-MM-dd HH:mm:ss.SSSSSS"
            options = {"timestampFormat": f"{precise}XXX", "timestampNTZFormat": precise}
            value = sql.to_json(sql.struct(value), options)
        return sql.when(self.column.isNotNull(), sql.xxhash64(value))

    def wrong_type(self, role: str, wanted: str) -> InputError:
        kind = self.field.dataType.simpleString()
        return InputError(f"{role} '{self.field.name}' has type {kind}, but must be {wanted}.")


def is_distributed(data: object) -> bool:
    """Whether it is a Spark DataFrame, of a classic session or of Connect."""
    return hasattr(type(data), "isStreaming")


def require_spark(data: object, method: str, remedy: str = "") -> None:
    if not is_distributed(data):
        kind = type(data)
        make = "data.to_spark()" if hasattr(kind, "to_spark") else "spark.createDataFrame(data)"
        library = kind.__module__.removeprefix("pyspark.").partition(".")[0]
        given = kind.__name__ if library == "builtins" else f"{library} {kind.__name__}"
        raise InputError(f"{method} takes a Spark DataFrame, not a {given}. Pass {make}{remedy}.")


def quoted(name: str) -> str:
    """So that Spark takes the name as written, whatever dots or spaces it has."""
    return "`" + name.replace("`", "``") + "`"


def find_columns(frame: DataFrame, names: list[str], param: str) -> list[ResolvedColumn]:
    """A name is first taken as written, dots included, and then as Spark would resolve it."""
    fields: dict[str, list[types.StructField]] = {}
    for field in frame.schema:
        fields.setdefault(field.name, []).append(field)
    found, folded = [], {name.lower() for name in fields}
    for name in names:
        if len(fields.get(name, ())) > 1:
            raise InputError(f"{param} names '{name}', but several columns have that name.")
        if name in fields:
            found.append(ResolvedColumn(sql.col(quoted(name)), fields[name][0]))
            continue
        # PySpark logs a long stack trace for a name that fails, so a hopeless one is not tried.
        if "." in name or "`" in name or name.lower() in folded:
            with suppress(AnalysisException):
                found.append(ResolvedColumn(sql.col(name), frame.select(name).schema[0]))
                continue
        hint = nearest(name, fields) or f" It has: {', '.join(fields)[:300]}."
        raise InputError(f"The DataFrame has no column '{name}' ({param}).{hint}")
    return found


def find_column(frame: DataFrame, params: StageParams, param: str) -> ResolvedColumn:
    return find_columns(frame, [params._value(param)], param)[0]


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
    found: list[ResolvedColumn]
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


def categorical_slots(found: ResolvedColumn) -> list[int]:
    """Within the column. Nominal metadata need not list the values."""
    if found.is_text or found.attribute.get("type") == "nominal":
        return [0]
    return [slot["idx"] for slot in found.attribute.get("attrs", {}).get("nominal", [])]


def _as_written(names: list[str], columns: list[str]) -> list[str]:
    places = find_features(names, columns)
    return [name if p is None else columns[p] for name, p in zip(names, places, strict=True)]


def _is_nested(found: ResolvedColumn) -> bool:
    kind = found.field.dataType
    is_array = isinstance(kind, types.ArrayType) and isinstance(kind.elementType, NUMBERS)
    return is_array or isinstance(kind, VectorUDT)


def _kind(found: ResolvedColumn) -> Kind:
    if _is_nested(found):
        return Kind.VECTOR
    for spark_type, kind in _KINDS:
        if isinstance(found.field.dataType, spark_type):
            return kind
    wanted = "numeric, boolean, string, a date or time, a numeric array or a vector"
    raise found.wrong_type("Feature column", wanted)


def _described(name: str, kind: Kind, found: ResolvedColumn, zone: str) -> InputColumn:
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


def _selected(kind: Kind, found: ResolvedColumn) -> Column:
    if kind is Kind.VECTOR:
        return _vectors(found)
    if kind is Kind.TIMESTAMP:  # a pandas UDF would shift it to the session's zone
        return sql.unix_micros(found.column) / 1e6
    if kind in (*TIMES, Kind.INTERVAL):
        return found.column
    return found.plain("Feature column", text=True)


def _vectors(found: ResolvedColumn) -> Column:
    kind = found.field.dataType
    if isinstance(kind, types.ArrayType):
        floats = isinstance(kind.elementType, types.FloatType)
        return found.column if floats else found.column.cast("array<double>")
    # A dense vector's indices are null, and Spark writes a run of null lists to Arrow in
    # quadratic time: ten times slower than all the rest.
    vector, no_indices = sql.unwrap_udt(found.column), sql.array().cast("array<int>")
    return vector.withField("indices", sql.coalesce(vector["indices"], no_indices))


def _first_width(frame: DataFrame, found: ResolvedColumn) -> int:
    """Reading checks all rows against it."""
    width = sql.size(found.column)
    if isinstance(found.field.dataType, VectorUDT):
        vector = sql.unwrap_udt(found.column)
        width = sql.coalesce(vector["size"], sql.size(vector["values"]))
    first = frame.select(width.alias("width")).where("width > 0").first()
    return first[0] if first else 1


_SIDE_COLUMNS: dict[str, Callable[[ResolvedColumn], Column]] = {
    WEIGHT: lambda found: found.plain("Weight column", text=False),
    OFFSET: lambda found: found.plain("Offset column", text=False),
    GROUP: ResolvedColumn.hashed,
    VALIDATION: lambda found: found.flags("Validation column"),
}
INPUT_PARAMS = [
    *("featuresCol", "featuresCols", "categoricalFeatures"),
    *(f"{role}Col" for role in (LABEL, *_SIDE_COLUMNS)),
]


@dataclass(frozen=True)
class TrainingInput:
    frame: DataFrame  # only the columns that are read, as `data/rows.py` names them
    schema: Schema
    label: ResolvedColumn
    inputs: Inputs
    time_zone: str

    @classmethod
    def of(cls, dataset: DataFrame, params: ColumnParams, *, text_labels: bool) -> "TrainingInput":
        if dataset.isStreaming:
            raise InputError("A streaming DataFrame can be scored, but not trained on.")
        features = FeatureColumns.of(dataset, params)
        inputs = features.measured(dataset)
        layout = SlotNames((), [column.width or PLAIN for column in inputs.columns])
        if len(layout) >= 2**31:
            raise InputError(f"featuresCols has {len(layout):,} slots, and the most is 2^31 - 1.")
        label = find_column(dataset, params, "labelCol")
        if params._value("labelCol") in (params._value("featuresCols") or ()):
            raise InputError(f"featuresCols includes the label column '{label.field.name}'.")
        selected = features.flattened()
        selected.append(label.plain("Label column", text=text_labels).alias(LABEL))
        sides = {role: params._value(f"{role}Col") for role in _SIDE_COLUMNS}
        for role in (role for role, name in sides.items() if name):
            found = find_column(dataset, params, f"{role}Col")
            selected.append(_SIDE_COLUMNS[role](found).alias(role))
        schema = Schema(inputs.title, label.field.name, *sides.values())
        schema = replace(schema, feature_names=InputSchema.of(inputs).slot_names)
        listed = slots_of(params._value("categoricalFeatures") or [], schema, "categoricalFeatures")
        placed = zip(layout.starts.tolist(), features.found, strict=False)
        marked = (start + slot for start, found in placed for slot in categorical_slots(found))
        schema = replace(schema, categorical=sorted({*listed, *marked}))
        return cls(dataset.select(selected), schema, label, inputs, features.time_zone)

    @property
    def read(self) -> Callable:
        return partial(read_rows, widths=self.schema.feature_names.widths)

    def inputs_of(self, width: int) -> Inputs:
        """`width` is that of the rows, which the schema of `featuresCol` may not tell."""
        if not self.inputs.assembled:
            return self.inputs
        return replace(self.inputs, columns=[replace(self.inputs.columns[0], width=width)])

    def space(self, width: int) -> InputSchema:
        return InputSchema.of(self.inputs_of(width), self.time_zone)


def slots_of(features: list[int | str], schema: Schema, param: str) -> Iterator[int]:
    """A number that has become a string, as a dict's key does, is still a slot."""
    names = schema.feature_names
    for feature in features:
        if isinstance(feature, str) and (slot := names.find(feature)) is not None:
            yield slot
        elif isinstance(feature, int) or feature.isdecimal():
            yield int(feature)
        else:
            hint = nearest(feature, names.columns) if names else " The slots have no names."
            if feature in names.columns:
                hint = f" It is a vector, whose slots are '{feature}_0', '{feature}_1', ..."
            raise InputError(f"{param} has '{feature}', which is not a feature.{hint}")


def find_classes(seen: list[Label], rows: int, column: ResolvedColumn) -> Classes:
    name, kind = column.field.name, column.field.dataType
    attribute = column.attribute if column.attribute.get("type") == "nominal" else {}
    declared = attribute.get("num_vals") or len(attribute.get("vals", ()))
    labels: list[Label] = [float(index) for index in range(max(declared, 2))]
    if isinstance(kind, types.BooleanType):
        labels = [False, True]
    elif not (2 <= declared <= MAX_CLASSES and set(seen) <= set(labels)):
        labels, attribute = class_list(seen, rows, name), {}
    label_type = "string" if column.is_text else kind.simpleString()
    return Classes(labels, [labels.index(label) for label in seen], label_type, attribute)
