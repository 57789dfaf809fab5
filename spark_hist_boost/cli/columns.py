"""Columns as the jobs see them: their kinds, and the names and SQL expressions that users type."""

import re
from collections.abc import Collection, Sequence
from enum import Enum

from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_hist_boost.data.features import nearest
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import quoted
from spark_hist_boost.spark.failures import blaming_input

_MAX_LISTED = 20
_SQL_TOKEN = re.compile(r"""(?s)'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|.""")
# A column with such a name probably holds a time, even if its values are plain numbers.
TIME_NAME = re.compile(
    r"(?i)(\b|_)(year|month|week|day|hour|date|time|datetime|epoch|timestamp|ts|age)s?(\b|_)"
    r"|_at$"
)


class Kind(Enum):
    """A coarse column type. The names are saved in input.json, and the values go into messages."""

    NUMBER = "numbers"
    BOOLEAN = "booleans"
    TEXT = "text"
    TIME = "dates or times"
    VECTOR = "vectors"
    EMPTY = "no values"
    OTHER = "nested or binary values"


def kind_of(data_type: T.DataType) -> Kind:
    """Return the kind that a Spark type belongs to."""
    match data_type:
        case T.NumericType():
            return Kind.NUMBER
        case T.BooleanType():
            return Kind.BOOLEAN
        case T.StringType():
            return Kind.TEXT
        case T.DateType() | T.TimestampType() | T.TimestampNTZType():
            return Kind.TIME
        case VectorUDT() | T.ArrayType(elementType=T.NumericType()):
            return Kind.VECTOR
        case T.NullType():
            return Kind.EMPTY
    return Kind.OTHER


def kinds_of(rows: DataFrame) -> dict[str, Kind]:
    return {field.name: kind_of(field.dataType) for field in rows.schema}


def type_of(value: Column, rows: DataFrame) -> T.DataType:
    return rows.select(value).schema[0].dataType


def as_array(vector: Column, rows: DataFrame) -> Column:
    """Return a column of vectors or arrays as arrays of doubles."""
    if isinstance(type_of(vector, rows), VectorUDT):
        return F.when(vector.isNotNull(), vector_to_array(vector))
    return vector.cast("array<double>")


def column(name: str) -> Column:
    """Return the column of exactly this name, whatever dots or spaces it has."""
    return F.col(quoted(name))


def expression(text: str, names: list[str]) -> Column:
    """Return the column that `text` names, or else `text` as a SQL expression."""
    return column(text) if text.lower() in map(str.lower, names) else F.expr(text)


def split_expressions(text: str, names: list[str]) -> list[str]:
    """Split at the commas that lie outside quotes and brackets, unless `text` names a column."""
    if text.lower() in map(str.lower, names):
        return [text]
    parts, depth = [""], 0
    for token in _SQL_TOKEN.findall(text):
        depth += (token in "([") - (token in ")]")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def columns_read(spark: SparkSession, text: str, names: list[str], flag: str) -> list[str]:
    """Return the columns that a name or SQL expression refers to, without reading any data.

    They are spelt as in `names`. Unknown ones stay as the user typed them.
    """
    spelt = {name.lower(): name for name in names}
    if text.lower() in spelt:
        return [spelt[text.lower()]]
    with blaming_input(f"cannot use {flag} {text!r}, which is no column's name"):
        parsed = spark._jsparkSession.sessionState().sqlParser().parseExpression(text)
    listed = parsed.collectLeaves()
    nodes = (listed.apply(index) for index in range(listed.size()))
    typed = (node.nameParts().head() for node in nodes if node.nodeName() == "UnresolvedAttribute")
    return list(dict.fromkeys(spelt.get(name.lower(), name) for name in typed))


def unused_name(wanted: str, taken: Sequence[str]) -> str:
    """Append underscores until the name is free in any letter case, since Spark ignores case."""
    folded = {name.lower() for name in taken}
    while wanted.lower() in folded:
        wanted += "_"
    return wanted


def listing(values: Collection[object]) -> str:
    """Join values for a message, cutting a long list short."""
    more = f" and {len(values) - _MAX_LISTED:,} more" if len(values) > _MAX_LISTED else ""
    return ", ".join(map(str, list(values)[:_MAX_LISTED])) + more


def hint(name: str, known: Sequence[str]) -> str:
    """Return a sentence that suggests the closest known name, or else lists them."""
    return nearest(name, known).strip() or f"Found: {listing(known)}."


def require_name(name: str, known: Sequence[str], subject: str) -> None:
    if name not in known:
        raise InputError(f"{subject} {name!r}, which is unknown. {hint(name, known)}")
