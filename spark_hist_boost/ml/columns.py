"""The user's columns: found, checked, and selected in the form that `data/` reads."""

from contextlib import suppress
from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.names import nearest
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.stage_params import StageParams

NUMBERS = (types.NumericType, types.BooleanType)
TEXT = (types.StringType, types.CharType, types.VarcharType)
TIMES = (types.DateType, types.TimestampType, types.TimestampNTZType, types.DayTimeIntervalType)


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

    def flags(self, role: str) -> Column:
        if not isinstance(self.field.dataType, types.BooleanType):
            raise self.wrong_type(role, "boolean")
        return self.column

    def hashed(self) -> Column:
        """A long for a value of any type; null for null."""
        value = self.column
        if not isinstance(self.field.dataType, (*NUMBERS, *TEXT, *TIMES, types.BinaryType)):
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


def find_columns(frame: DataFrame, names: list[str], param: str) -> list[Found]:
    """A name is first taken as written, dots included, and then as Spark would resolve it."""
    fields: dict[str, list[types.StructField]] = {}
    for field in frame.schema:
        fields.setdefault(field.name, []).append(field)
    found, folded = [], {name.lower() for name in fields}
    for name in names:
        if len(fields.get(name, ())) > 1:
            raise InputError(f"{param} names '{name}', but several columns have that name.")
        if name in fields:
            found.append(Found(sql.col(quoted(name)), fields[name][0]))
            continue
        # PySpark logs a long stack trace for a name that fails, so a hopeless one is not tried.
        if "." in name or "`" in name or name.lower() in folded:
            with suppress(AnalysisException):
                found.append(Found(sql.col(name), frame.select(name).schema[0]))
                continue
        hint = nearest(name, fields) or f" It has: {', '.join(fields)[:300]}."
        raise InputError(f"The DataFrame has no column '{name}' ({param}).{hint}")
    return found


def find_column(frame: DataFrame, params: StageParams, param: str) -> Found:
    return find_columns(frame, [params._value(param)], param)[0]
