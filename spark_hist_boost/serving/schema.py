"""What a model's input looked like in training, and what arrives for scoring.

Spark's schema and pandas' dtypes are both translated into `Inputs`. Those of training are
condensed into an `InputSchema`, which is saved with the model. A column of vectors may have
billions of slots, so the schema lists only the slots about which there is something to say.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from spark_hist_boost.data.names import PLAIN, SlotNames, name_of
from spark_hist_boost.errors import InputError


class Kind(StrEnum):
    """A column's type, as far as it changes what a value means."""

    NUMBER = "number"
    FLOAT = "float"  # of 32 bits
    BOOLEAN = "boolean"
    TEXT = "text"
    DATE = "date"
    TIMESTAMP = "timestamp"  # an instant
    TIMESTAMP_NTZ = "timestamp_ntz"  # a reading of a clock, in no particular zone
    INTERVAL = "interval"
    VECTOR = "vector"
    NULL = "null"  # missing in every row
    MIXED = "mixed"  # Python objects of several types, each written as text
    OTHER = "other"


NUMBERS = frozenset({Kind.NUMBER, Kind.FLOAT, Kind.BOOLEAN})
TIMES = frozenset({Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMP_NTZ})

_IN_WORDS = {
    Kind.BOOLEAN: "boolean",
    Kind.TEXT: "a string",
    Kind.DATE: "a date",
    Kind.TIMESTAMP: "a timestamp",
    Kind.TIMESTAMP_NTZ: "a timestamp without a zone",
    Kind.INTERVAL: "an interval",
}


def in_words(kind: Kind | None) -> str:
    return _IN_WORDS.get(kind or Kind.NUMBER, "numeric")


@dataclass(frozen=True)
class InputColumn:
    name: str  # empty where only the position counts
    kind: Kind
    type_name: str  # as Spark or pandas calls it
    width: int | None = PLAIN  # None for vectors whose width only their rows tell
    slot_names: Sequence[str] = ()  # of a vector; empty where no slot has a name
    # By slot within the column: the values that its codes 0, 1, ... stand for.
    nominal: Mapping[int, list[str]] = field(default_factory=dict)
    ordinal: Sequence[int] = ()  # the nominal slots whose values are ranges, as a Bucketizer's
    zone: str | None = None  # in which a column of instants is shown
    has_nan: bool = False  # which is what pandas makes of words such as `None` in a file

    @property
    def type_in_words(self) -> str:
        if self.kind in (Kind.NUMBER, Kind.FLOAT, Kind.VECTOR):
            return f"numeric ({self.type_name})"
        if self.kind is Kind.MIXED:
            return f"a mix of {self.type_name}"
        return _IN_WORDS.get(self.kind, self.type_name)


@dataclass(frozen=True)
class Inputs:
    columns: Sequence[InputColumn]
    title: str  # for messages
    # One column of vectors, as in `featuresCol`. Its slots are the features, whatever it is called.
    assembled: bool = False


@dataclass(frozen=True)
class CellFormat:
    """How the text file was written from which the train job read its rows."""

    missing: list[str]  # the cells that count as empty, in any letter case
    time_patterns: dict[str, str] = field(default_factory=dict)  # by column, as in `read_times`
    decimal_marks: dict[str, str] = field(default_factory=dict)  # of the columns that needed one


@dataclass(frozen=True)
class InputSchema:
    width: int
    names: list[str]  # with `widths`, as in `SlotNames`; empty where no slot had a name
    text_slots: list[int]
    widths: list[int] = field(default_factory=list)
    # The slots that held neither text nor doubles. None where that is unknown, as it is for an
    # imported model: such a slot takes numbers and times alike.
    kinds: dict[int, Kind] | None = None
    vector_names: dict[int, list[str]] = field(default_factory=dict)  # by the column's place
    nominal: dict[int, list[str]] = field(default_factory=dict)  # by slot, as in `InputColumn`
    ordinal: list[int] = field(default_factory=list)
    time_zone: str = "UTC"  # of times that have none
    exact_categories: bool = False  # as in other libraries, where `RED` is never `red`
    cells: CellFormat | None = None
    # What an export of trees must know of training.
    categorical: list[int] = field(default_factory=list)  # slots, those of text included
    sparse: bool = False  # whether the rows were sparse vectors, or had many zeros
    has_missing: bool = True  # whether the trees may have learned where NaN goes

    @classmethod
    def of(cls, inputs: Inputs, time_zone: str = "UTC") -> "InputSchema":
        """Every column's width must be known."""
        columns = inputs.columns
        widths = [column.width or PLAIN for column in columns]
        layout = SlotNames([column.name for column in columns], widths if any(widths) else [])
        placed = list(zip(layout.starts.tolist(), columns, strict=False))
        usual = Kind.NUMBER, Kind.TEXT, Kind.VECTOR, Kind.NULL
        schema = cls(
            len(layout),
            names=list(columns[0].slot_names) if inputs.assembled else [],
            text_slots=[start for start, column in placed if column.kind is Kind.TEXT],
            kinds={start: column.kind for start, column in placed if column.kind not in usual},
            nominal={start + s: own for start, c in placed for s, own in c.nominal.items()},
            ordinal=[start + slot for start, column in placed for slot in column.ordinal],
            time_zone=time_zone,
        )
        if inputs.assembled or not all(layout.columns):
            return schema
        named = {place: list(c.slot_names) for place, c in enumerate(columns) if c.slot_names}
        names, widths = list(layout.columns), list(layout.widths)
        return replace(schema, names=names, widths=widths, vector_names=named)

    @cached_property
    def slot_names(self) -> SlotNames:
        return SlotNames(self.names, self.widths)

    @cached_property
    def typed_slots(self) -> dict[int, Kind]:
        """Those known to have held something other than doubles."""
        return dict.fromkeys(self.text_slots, Kind.TEXT) | (self.kinds or {})

    @cached_property
    def plain_slots(self) -> list[int]:
        """Those that are named columns of their own."""
        starts = self.slot_names.starts[:-1].tolist()
        return [own for place, own in enumerate(starts) if not (self.widths and self.widths[place])]

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.slot_names if self.widths else self.names)

    def kind_of(self, slot: int) -> Kind | None:
        """None for a number or a time, where the model does not know which."""
        return self.typed_slots.get(slot, None if self.kinds is None else Kind.NUMBER)

    def assembled_names(self) -> dict[int, str]:
        """By slot, the names that `VectorAssembler` would give, less those that only count."""
        names = {}
        for place, start in enumerate(self.slot_names.starts[:-1].tolist()):
            if not (self.widths and self.widths[place]):
                names[start] = self.names[place]
            for slot, own in enumerate(self.vector_names.get(place, ()), start):
                names[slot] = f"{self.names[place]}_{own}"
        return names

    def check_width(self, width: int, title: str, detail: str = "") -> None:
        if width != self.width:
            raise InputError(
                f"The model has {self.width} features, but '{title}' has {width}.{detail}"
            )

    def to_state(self) -> dict[str, Any]:
        """Plain JSON."""
        state = {own.name: getattr(self, own.name) for own in fields(self)}
        return state | {"cells": self.cells and vars(self.cells)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "InputSchema":
        """Format version 1 has only the first fields. It keeps its scores, and so its spelling."""
        saved = replace(cls(**state), exact_categories=state.get("exact_categories", True))
        kinds = saved.kinds and {int(slot): Kind(kind) for slot, kind in saved.kinds.items()}
        return replace(
            saved,
            kinds=kinds,
            vector_names={int(place): own for place, own in saved.vector_names.items()},
            nominal={int(slot): own for slot, own in saved.nominal.items()},
            cells=CellFormat(**state["cells"]) if saved.cells else None,
        )
