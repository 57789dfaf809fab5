"""What the readers take and give."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import types as T

from spark_hist_boost.cli.io.spelling import Spelling
from spark_hist_boost.cli.names import column, hint, listing, require_name
from spark_hist_boost.errors import InputError

_FORMAT_VERSION = 2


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
        case T.DateType() | T.TimestampType() | T.TimestampNTZType():
            return Kind.TIME
        case VectorUDT() | T.ArrayType(elementType=T.NumericType()):
            return Kind.VECTOR
        case T.NullType():
            return Kind.EMPTY
    return Kind.OTHER


@dataclass(frozen=True)
class Layout:
    """What a model was trained on. Formats that carry no types are read to match it."""

    kinds: dict[str, Kind] = field(default_factory=dict)  # the columns that must be there
    width: int | None = None  # of libsvm's vectors
    first_index: int = 1
    positions: list[str] = field(default_factory=list)  # all columns, if no header named them
    labels: list[str] = field(default_factory=list)  # the columns that the label read
    spelling: dict[str, Any] = field(default_factory=dict)  # the flags that other files inherit
    time_ranges: dict[str, list[float]] = field(default_factory=dict)  # in seconds since 1970
    readings: dict[str, str] = field(default_factory=dict)  # as in `Typed`

    def to_json(self) -> str:
        kinds = {name: kind.name for name, kind in self.kinds.items()}
        saved = asdict(self) | {"kinds": kinds, "formatVersion": _FORMAT_VERSION}
        return json.dumps(saved, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> "Layout":
        saved = json.loads(text)
        if saved.pop("formatVersion") > _FORMAT_VERSION:
            raise ValueError("it is from a newer spark-hist-boost")
        return cls(**saved | {"kinds": {name: Kind[kind] for name, kind in saved["kinds"].items()}})


@dataclass(frozen=True)
class Request:
    spark: SparkSession
    path: str
    spelling: Spelling = field(default_factory=Spelling)
    layout: Layout = field(default_factory=Layout)  # empty, for the training data
    label: str | None = None  # as typed: the header is the line that has its words
    # From the file's names to those that the job asks for, each with who asks, for a message.
    wanted: Callable[[list[str]], dict[str, str]] = lambda _: {}

    def named(self, rows: DataFrame) -> DataFrame:
        """With the columns' names in the letter case in which the job or the model has them."""
        required, wanted = list(self.layout.kinds), self.wanted(rows.columns)
        spelt = {name.lower(): name for name in [*wanted, *required]}
        names = [spelt.get(name.lower(), name) for name in rows.columns]
        for name, subject in wanted.items():
            require_name(spelt[name.lower()], names, subject)
        if missing := [name for name in required if name not in names]:
            nearby = hint(missing[0], [name for name in names if name not in required] or names)
            lacking = listing([*map(repr, missing)])
            raise InputError(f"{self.path} lacks columns that training used: {lacking}. {nearby}")
        return rows.toDF(*names)

    def lines(self) -> DataFrame:
        """In a column `value`. Of Spark's readers, only that of CSV takes an encoding."""
        if not self.spelling.encoding:
            return self.spark.read.text(self.path)
        reader = self.spark.read.options(encoding=self.spelling.encoding, sep="\uffff", quote="")
        return reader.csv(self.path, "value string", multiLine=self.spelling.is_wide)


class Typed(NamedTuple):
    """How a column's cells become values."""

    value: Column
    reading: str | None = None  # a choice that the cells called for, such as the dates' pattern
    is_exact: bool = False  # whether the values say all that the cells do


@dataclass(frozen=True)
class Table:
    cells: DataFrame  # as the file has them
    format: str
    dialect: list[str] = field(default_factory=list)  # what was understood, for people
    width: int | None = None  # of libsvm's vectors
    first_index: int = 1
    has_names: bool = True
    # Text columns that look like numbers or dates: what stands in the way, and the remedy.
    doubtful: dict[str, str] = field(default_factory=dict)
    typed: dict[str, Typed] = field(default_factory=dict)

    @property
    def values(self) -> list[Column]:
        typed = {name: own.value.alias(name) for name, own in self.typed.items()}
        return [typed.get(name, column(name)) for name in self.cells.columns]

    @cached_property
    def rows(self) -> DataFrame:
        return self.cells.select(self.values)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {column.name: kind_of(column.dataType) for column in self.rows.schema}
