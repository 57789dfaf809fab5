"""Which of the given slots and codes are which of a model's. No row is read.

Columns are put in the order of training by their names, and then the named slots of vectors by
theirs. Codes are matched by the values that nominal metadata gives them. Where either side has
no names, the position decides, and where either has no values, the code.

What a model's input looked like in training, and what arrives for scoring.

Spark's schema and pandas' dtypes are both translated into `Inputs`. Those of training are
condensed into an `InputSchema`, which is saved with the model. A column of vectors may have
billions of slots, so the schema lists only the slots about which there is something to say.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import PLAIN, SlotNames, find_categories, name_of, to_floats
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


UNKNOWN = "__unknown"  # StringIndexer's value for nulls, and for all that it was not fitted on
_MOST_LISTED = 8


class Recoding(NamedTuple):
    codes: np.ndarray  # for each given code, that of training or NaN
    lacked: np.ndarray  # the codes of training that no given one stands for
    unknown: int | None  # the given code for any other value

    @property
    def completed(self) -> np.ndarray:
        """With further codes for the lacked ones."""
        return np.append(self.codes, self.lacked)


@dataclass(frozen=True)
class Match:
    order: list[int]  # the places of the given columns, in the order of training
    columns: list[InputColumn]  # in that order, with their widths
    renamed: set[int]  # the places of those among them that had another name in training
    moved: dict[int, int]  # from a slot of those columns to the model's, where the two differ
    recodings: dict[int, Recoding]  # by the model's slot

    @classmethod
    def of(cls, schema: InputSchema, inputs: Inputs) -> "Match":
        order, columns = list(range(len(inputs.columns))), list(inputs.columns)
        names, renamed = [column.name for column in columns], set[int]()
        if len(names) == len(schema.names) and all(names) and not inputs.assembled:
            order, renamed = _column_order(schema.names, names, inputs.title)
            columns = [
                replace(columns[place], name=name)
                for place, name in zip(order, schema.names, strict=True)
            ]
        columns = [_with_width(schema, columns, place) for place in range(len(columns))]
        given = InputSchema.of(replace(inputs, columns=columns))
        if given.width != schema.width:
            schema.check_width(given.width, inputs.title, _other_names(schema, given))
        if schema.widths and given.widths and given.widths != schema.widths:
            raise InputError(
                f"{inputs.title} had the widths {schema.widths} in training, not {given.widths}."
            )
        moved = _moved_slots(schema, given, inputs.title)
        values = {moved.get(slot, slot): own for slot, own in given.nominal.items()}
        recodings = {
            slot: _recoding(schema, slot, values[slot])
            for slot, trained in schema.nominal.items()
            if slot in values and values[slot] != trained[: len(values[slot])]
        }
        return cls(order, columns, renamed, moved, recodings)

    @cached_property
    def widths(self) -> list[int]:
        return [column.width or PLAIN for column in self.columns]

    @cached_property
    def starts(self) -> np.ndarray:
        """Each column's first slot, and then the number of slots."""
        return offsets_of(np.maximum(self.widths, 1))

    def is_renamed(self, slot: int) -> bool:
        return int(self.starts.searchsorted(slot, "right")) - 1 in self.renamed

    def given_slots(self, slots: list[int]) -> list[int]:
        """Where these slots of the model lie in the inputs, as those were given."""
        back = {trained: slot for slot, trained in self.moved.items()}
        ordered = np.array([back.get(slot, slot) for slot in slots], np.int64)
        places = self.starts.searchsorted(ordered, "right") - 1
        given_starts = offsets_of(np.diff(self.starts)[np.argsort(self.order)])
        return (given_starts[np.take(self.order, places)] + ordered - self.starts[places]).tolist()


def find_names(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Each wanted name's place among `names`, by the rule for categories."""
    known = pa.array(names, pa.string())
    return find_categories(pa.array(wanted, pa.string()), known).to_pylist()


def find_features(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """As `find_names`. Failing that, `home_city` is `home city`, since LightGBM writes it so."""
    places = find_names(wanted, names)
    spaced = {name.replace(" ", "_"): place for place, name in enumerate(names) if " " in name}
    free = {name: place for name, place in spaced.items() if place not in places}
    return [
        free.get(w) if place is None else place for w, place in zip(wanted, places, strict=True)
    ]


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_MOST_LISTED])) + ", ..." * (len(names) > _MOST_LISTED)


def _column_order(trained: list[str], names: list[str], title: str) -> tuple[list[int], set[int]]:
    """Whoever sets `featuresCols` to new names says that they stand for the old ones, in order."""
    if names == trained:
        return list(range(len(names))), set()
    places = find_features(trained, names)
    found = [place for place in places if place is not None]
    if len(set(found)) == len(names):
        return found, set()
    if all(place in (None, own) for own, place in enumerate(places)):
        return list(range(len(names))), {own for own, place in enumerate(places) if place is None}
    raise _unmatched(title, trained, names)


def _with_width(schema: InputSchema, columns: list[InputColumn], place: int) -> InputColumn:
    """Vectors without metadata are expected to be as wide as in training. Reading checks that."""
    column = columns[place]
    if column.width is not None:
        return column
    if len(columns) == 1:
        return replace(column, width=schema.width)
    if place < len(schema.widths) and schema.widths[place]:
        return replace(column, width=schema.widths[place])
    raise InputError(
        f"Feature column '{column.name}' has type {column.type_name}, but must be a plain value, "
        "as it was in training."
    )


def _other_names(schema: InputSchema, given: InputSchema) -> str:
    """Sentences on the slots that only one side has, if both sides name theirs."""
    before, now = (dict.fromkeys(own.assembled_names().values()) for own in (schema, given))
    lacked, added = (
        [n for n in own if n not in other] for own, other in [(before, now), (now, before)]
    )
    sentences = {" It lacks": lacked, " Training had no": added} if before and now else {}
    return "".join(f"{start} {listing(names)}." for start, names in sentences.items() if names)


def _moved_slots(schema: InputSchema, given: InputSchema, title: str) -> dict[int, int]:
    if not given.names or (given.names, given.vector_names) == (schema.names, schema.vector_names):
        return {}
    before, now = schema.assembled_names(), given.assembled_names()
    slots = [slot for slot, name in before.items() if now.get(slot, name) != name]
    trained, names = [before[slot] for slot in slots], [now[slot] for slot in slots]
    places = [place for place in find_features(trained, names) if place is not None]
    counts = Counter(before.values())
    if len(set(places)) < len(slots) or any(counts[name] > 1 for name in trained):
        raise _unmatched(title, trained, names)
    return {slots[p]: slot for p, slot in zip(places, slots, strict=True) if slots[p] != slot}


def _unmatched(title: str, trained: list[str], names: list[str]) -> InputError:
    """Names on one side only say most. If there are none, some occur twice."""
    common = set(trained) & set(names)
    had, has = ([name for name in own if name not in common] or own for own in (trained, names))
    return InputError(
        f"'{title}' has the features {listing(has)}, where training had {listing(had)}. "
        "Give it the features of training, made by the same fitted stages."
    )


def _recoding(schema: InputSchema, slot: int, values: list[str]) -> Recoding:
    """A value that is new gets the code which the indexer of training would have given it."""
    trained = schema.nominal[slot]
    known = pa.array(trained, pa.string())
    codes = to_floats(find_categories(pa.array(values, pa.string()), known))
    if slot in schema.ordinal and np.isnan(codes).any():
        raise InputError(
            f"Feature '{schema.name_of(slot)}' has the ranges {listing(values)}, where training "
            f"had {listing(trained)}. Make it with the same fitted stages as in training."
        )
    if UNKNOWN in trained:
        codes = np.nan_to_num(codes, nan=trained.index(UNKNOWN))
    lacked = np.setdiff1d(np.arange(len(trained)), codes)
    return Recoding(codes, lacked, values.index(UNKNOWN) if UNKNOWN in values else None)
