"""What the readers take, a `ReadRequest`, and what they return, a `Table`."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession

from spark_hist_boost.cli.columns import Kind, column, hint, kinds_of, listing, require_name
from spark_hist_boost.cli.options import ReadOptions
from spark_hist_boost.errors import InputError

_FORMAT_VERSION = 2


@dataclass(frozen=True)
class Layout:
    """The columns of the training file, and how they were read. Later files are read to match.

    A model keeps this as input.json, whose keys are these fields.
    """

    kinds: dict[str, Kind] = field(default_factory=dict)  # the columns that must be there
    width: int | None = None  # the size of libsvm's vectors
    first_index: int = 1  # the index of libsvm's first feature
    positions: list[str] = field(default_factory=list)  # all columns, if no header named them
    labels: list[str] = field(default_factory=list)  # the columns that the label read
    spelling: dict[str, Any] = field(default_factory=dict)  # the ReadOptions that files inherit
    time_ranges: dict[str, list[float]] = field(default_factory=dict)  # in seconds since 1970
    readings: dict[str, str] = field(default_factory=dict)  # each column's `Conversion.reading`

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
class ReadRequest:
    """A path to read, with all that the job knows about it beforehand."""

    spark: SparkSession
    path: str
    options: ReadOptions = field(default_factory=ReadOptions)
    layout: Layout = field(default_factory=Layout)  # It is empty for the training data.
    label: str | None = None  # The words of --label help to find the header.
    # Given the file's columns, this returns those that flags name, each with words for an error.
    wanted: Callable[[list[str]], dict[str, str]] = lambda _: {}

    def match_names(self, rows: DataFrame) -> DataFrame:
        """Check that the needed columns exist, and give them the letter case that the job uses."""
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
        """Return the file's lines, unparsed, in a column `value`."""
        if not self.options.encoding:
            return self.spark.read.text(self.path)
        # The text reader takes no encoding. The CSV reader does, and is given nothing to split at.
        reader = self.spark.read.options(encoding=self.options.encoding, sep="\uffff", quote="")
        return reader.csv(self.path, "value string", multiLine=self.options.has_wide_encoding)


class Conversion(NamedTuple):
    """How a column's cells become typed values."""

    value: Column
    reading: str | None = None  # a choice that the cells called for, such as a date pattern
    is_lossless: bool = False  # This is false where cells such as NA or 007 cannot be restored.


@dataclass(frozen=True)
class Table:
    """A file's content: `cells` as it is written, and `rows` with typed values."""

    cells: DataFrame
    format: str
    notes: list[str] = field(default_factory=list)  # what was inferred, for the user to read
    width: int | None = None  # the size of libsvm's vectors
    first_index: int = 1
    has_names: bool = True
    # These text columns look like numbers or dates. Each has the obstacle and its remedy.
    type_problems: dict[str, str] = field(default_factory=dict)
    conversions: dict[str, Conversion] = field(default_factory=dict)

    @property
    def values(self) -> list[Column]:
        typed = {name: how.value.alias(name) for name, how in self.conversions.items()}
        return [typed.get(name, column(name)) for name in self.cells.columns]

    @property
    def readings(self) -> dict[str, str]:
        return {name: how.reading for name, how in self.conversions.items() if how.reading}

    @cached_property
    def rows(self) -> DataFrame:
        return self.cells.select(self.values)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return kinds_of(self.rows)

    def has_unread_dates(self, name: str) -> bool:
        """Return whether a column is text only because some dates are unreadable or ambiguous."""
        return "--date-format" in self.type_problems.get(name, "")
