"""The user's columns: found, checked, and selected in the form that `data/` reads."""

import difflib
from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import name_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.ml.stage_params import StageParams

NUMBERS = (types.NumericType, types.BooleanType)
TEXT = (types.StringType, types.CharType, types.VarcharType)


@dataclass(frozen=True)
class Found:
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

    def wrong_type(self, role: str, wanted: str) -> InputError:
        kind = self.field.dataType.simpleString()
        return InputError(f"{role} '{self.field.name}' has type {kind}, but must be {wanted}.")


def quoted(name: str) -> str:
    """So that Spark takes the name as written, whatever dots or spaces it has."""
    return "`" + name.replace("`", "``") + "`"


def find_columns(frame: DataFrame, names: list[str], param: str) -> list[Found]:
    """A name is first taken as written, dots included, and then as Spark would resolve it."""
    fields: dict[str, list[types.StructField]] = {}
    for field in frame.schema:
        fields.setdefault(field.name, []).append(field)
    found = []
    for name in names:
        if len(fields.get(name, ())) > 1:
            raise InputError(f"{param} names '{name}', but several columns have that name.")
        if name in fields:
            found.append(Found(sql.col(quoted(name)), fields[name][0]))
            continue
        try:
            found.append(Found(sql.col(name), frame.select(name).schema[0]))
        except AnalysisException:
            close = difflib.get_close_matches(name, fields, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"It has: {', '.join(fields)[:300]}."
            raise InputError(f"The DataFrame has no column '{name}' ({param}). {hint}") from None
    return found


def find_column(frame: DataFrame, params: StageParams, param: str) -> Found:
    return find_columns(frame, [params._value(param)], param)[0]


@dataclass(frozen=True)
class FeatureColumns:
    columns: list[Column]
    title: str  # for messages
    width: int | None  # where the schema tells it
    names: list[str]  # empty where no slot has a name
    nominal: list[int]  # slots
    text: list[int]

    @classmethod
    def of(cls, frame: DataFrame, params: ColumnParams) -> "FeatureColumns":
        names = params._value("featuresCols")
        if names is None:
            return cls._of_vectors(find_column(frame, params, "featuresCol"))
        if params.isSet("featuresCol"):
            raise InputError("featuresCol and featuresCols are both set. Set only one of them.")
        found = find_columns(frame, names, "featuresCols")
        return cls(
            [one.plain("Feature column", text=True) for one in found],
            "featuresCols",
            len(names),
            list(names),
            [slot for slot, one in enumerate(found) if one.attribute.get("type") == "nominal"],
            [slot for slot, one in enumerate(found) if one.is_text],
        )

    @classmethod
    def _of_vectors(cls, found: Found) -> "FeatureColumns":
        kind = found.field.dataType
        if isinstance(kind, VectorUDT):
            # A dense vector's indices are null, and Spark writes a run of null lists to Arrow in
            # quadratic time: ten times slower than all the rest.
            vector = sql.unwrap_udt(found.column)
            no_indices = sql.array().cast("array<int>")
            column = vector.withField("indices", sql.coalesce(vector["indices"], no_indices))
        elif isinstance(kind, types.ArrayType) and isinstance(kind.elementType, NUMBERS):
            floats = isinstance(kind.elementType, types.FloatType)
            column = found.column if floats else found.column.cast("array<double>")
        else:
            wanted = "a vector or a numeric array; featuresCols takes plain columns"
            raise found.wrong_type("Features column", wanted)
        width, groups = found.attribute.get("num_attrs"), found.attribute.get("attrs", {})
        named = {s["idx"]: s["name"] for group in groups.values() for s in group if "name" in s}
        names = [named.get(slot, name_of(slot)) for slot in range(width or 0)] if named else []
        nominal = [slot["idx"] for slot in groups.get("nominal", [])]
        return cls([column], found.field.name, width, names, nominal, [])
