"""What the readers take and give."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import types as T


class Kind(Enum):
    """What a column holds, as far as the jobs care."""

    NUMBER = "numbers"
    BOOLEAN = "booleans"
    TEXT = "text"
    TIME = "dates or times"
    VECTOR = "vectors"
    EMPTY = "no values"
    OTHER = "nested or binary values"


def kind_of(data_type: T.DataType) -> Kind:
    match data_type:
        case T.NumericType():
            return Kind.NUMBER
        case T.BooleanType():
            return Kind.BOOLEAN
        case T.StringType():
            return Kind.TEXT
        case T.DateType() | T.TimestampType() | T.TimestampNTZType() | T.AnsiIntervalType():
            return Kind.TIME
        case VectorUDT() | T.ArrayType(elementType=T.NumericType()):
            return Kind.VECTOR
        case T.NullType():
            return Kind.EMPTY
    return Kind.OTHER


@dataclass(frozen=True)
class Layout:
    """What a model was trained on. Formats that carry no types are read to match it."""

    kinds: dict[str, Kind]  # the columns that must be there
    width: int | None = None  # of the feature vectors, if any


@dataclass(frozen=True)
class Table:
    rows: DataFrame
    format: str
    width: int | None = None  # of libsvm's vectors
    # Text columns that look like numbers written badly, each with a cell that is no number.
    doubtful: dict[str, str] = field(default_factory=dict)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {column.name: kind_of(column.dataType) for column in self.rows.schema}
