"""A model's input schema, and how the input for scoring is matched to it. No row is read here.

Spark's schema and pandas' dtypes are both translated into `Inputs`. Those of training become the
`InputSchema`, which is saved with the model. A *slot* is one feature: a plain column, or a position
in a vector. There may be billions, so the schema lists only the slots that are special in some way.

A `Match` orders the given columns by their names, and then the named slots of vectors by theirs. It
matches an indexer's codes by the values that nominal metadata gives them. Where either side has no
names, the position decides, and where either has no values, the code.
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
from spark_hist_boost.data.stats import DatasetStats, FeatureStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.profile import Categories, Profile

UNKNOWN = "__unknown"  # StringIndexer's value for nulls, and for all that it was not fitted on
_MAX_LISTED = 8  # names in an error message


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
    """Describe a kind for an error message."""
    return _IN_WORDS.get(kind or Kind.NUMBER, "numeric")


@dataclass(frozen=True)
class InputColumn:
    """One feature column's name, type and Spark ML metadata."""

    name: str  # empty where only the position counts
    kind: Kind
    type_name: str  # as Spark or pandas calls it
    width: int | None = PLAIN  # None for vectors whose width only their rows tell
    slot_names: Sequence[str] = ()  # of a vector; empty where no slot has a name
    # For each nominal slot within the column, this has the values that its codes stand for.
    nominal: Mapping[int, list[str]] = field(default_factory=dict)
    ordinal: Sequence[int] = ()  # the nominal slots whose values are ranges, as a Bucketizer's
    zone: str | None = None  # the zone in which a column of instants is shown
    has_nan: bool = False  # pandas makes NaN of words such as `None` in a file.

    @property
    def type_in_words(self) -> str:
        if self.kind in (Kind.NUMBER, Kind.FLOAT, Kind.VECTOR):
            return f"numeric ({self.type_name})"
        if self.kind is Kind.MIXED:
            return f"a mix of {self.type_name}"
        return _IN_WORDS.get(self.kind, self.type_name)


@dataclass(frozen=True)
class Inputs:
    """The feature columns that a fit or a scoring call is given."""

    columns: Sequence[InputColumn]
    title: str  # what error messages call them
    # An assembled input is the one vector column of `featuresCol`, whose own name does not count.
    assembled: bool = False


@dataclass(frozen=True)
class CellFormat:
    """How the train job's text file wrote missing values, times and decimal marks."""

    missing: list[str]  # the cells that count as empty, in any letter case
    time_patterns: dict[str, str] = field(default_factory=dict)  # by column, as in `read_times`
    decimal_marks: dict[str, str] = field(default_factory=dict)  # of the columns that needed one


@dataclass(frozen=True)
class InputSchema:
    """What a model's input was in training. The fields are saved by their names."""

    width: int  # the number of slots
    names: list[str]  # with `widths`, as in `SlotNames`; empty where no slot had a name
    text_slots: list[int]
    widths: list[int] = field(default_factory=list)
    # This lists the slots that held neither text nor doubles. It is None if the types are unknown,
    # as in an imported model, whose slots take numbers and times alike.
    kinds: dict[int, Kind] | None = None
    vector_names: dict[int, list[str]] = field(default_factory=dict)  # by the column's index
    nominal: dict[int, list[str]] = field(default_factory=dict)  # by slot, as in `InputColumn`
    ordinal: list[int] = field(default_factory=list)
    time_zone: str = "UTC"  # for times without a zone
    exact_categories: bool = False  # as in other libraries, where `RED` is never `red`
    cells: CellFormat | None = None
    profile: Profile | None = field(default=None, repr=False)  # None if saved without one
    categorical: list[int] = field(default_factory=list)  # slots, those of text included
    # Only the exports of trees read the remaining fields.
    sparse: bool = False  # whether the rows were sparse vectors, or had many zeros
    has_missing: bool = True  # whether the trees may have learned where NaN goes

    @classmethod
    def of(cls, inputs: Inputs, time_zone: str = "UTC") -> "InputSchema":
        """Build the schema of these inputs. Every column's width must be known."""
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
            nominal={start + s: vals for start, c in placed for s, vals in c.nominal.items()},
            ordinal=[start + slot for start, column in placed for slot in column.ordinal],
            time_zone=time_zone,
        )
        if inputs.assembled or not all(layout.columns):
            return schema
        named = {index: list(c.slot_names) for index, c in enumerate(columns) if c.slot_names}
        names, widths = list(layout.columns), list(layout.widths)
        return replace(schema, names=names, widths=widths, vector_names=named)

    def profiled(
        self, stats: DatasetStats, vocabularies: Mapping[int, pa.Array] | None = None
    ) -> "InputSchema":
        """Add the profile of the training rows. `vocabularies` are those that the model knows."""
        counts = stats.features.categories if isinstance(stats.features, FeatureStats) else {}
        categories = {
            slot: Categories.of(found, (vocabularies or {}).get(slot), self.catch_all(slot))
            for slot, found in counts.items()
            if found is not None
        }
        return replace(self, profile=Profile.of(stats.extents, categories))

    def catch_all(self, slot: int) -> int | None:
        """Return the code that the slot's indexer gives to all values that it does not know."""
        values = self.nominal.get(slot, [])
        return values.index(UNKNOWN) if UNKNOWN in values else None

    @cached_property
    def slot_names(self) -> SlotNames:
        return SlotNames(self.names, self.widths)

    @cached_property
    def typed_slots(self) -> dict[int, Kind]:
        """The kinds of the slots that are known to have held something other than doubles."""
        return dict.fromkeys(self.text_slots, Kind.TEXT) | (self.kinds or {})

    @cached_property
    def plain_slots(self) -> list[int]:
        """The slots that are named columns of their own."""
        starts = self.slot_names.starts[:-1].tolist()
        return [slot for i, slot in enumerate(starts) if not (self.widths and self.widths[i])]

    @cached_property
    def timestamp_slots(self) -> list[int]:
        return [slot for slot, kind in self.typed_slots.items() if kind is Kind.TIMESTAMP]

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.slot_names if self.widths else self.names)

    def kind_of(self, slot: int) -> Kind | None:
        """Return the slot's kind, or None if the model does not know a number from a time."""
        return self.typed_slots.get(slot, None if self.kinds is None else Kind.NUMBER)

    def assembled_names(self) -> dict[int, str]:
        """Return the names that `VectorAssembler` would give the slots, except numbered ones."""
        names = {}
        for index, start in enumerate(self.slot_names.starts[:-1].tolist()):
            if not (self.widths and self.widths[index]):
                names[start] = self.names[index]
            for slot, name in enumerate(self.vector_names.get(index, ()), start):
                names[slot] = f"{self.names[index]}_{name}"
        return names

    def check_width(self, width: int, title: str, detail: str = "") -> None:
        if width != self.width:
            raise InputError(
                f"The model has {self.width} features, but '{title}' has {width}.{detail}"
            )

    def to_state(self) -> dict[str, Any]:
        """Return the fields as plain JSON values."""
        state = {member.name: getattr(self, member.name) for member in fields(self)}
        profile = self.profile and self.profile.to_state()
        return state | {"cells": self.cells and vars(self.cells), "profile": profile}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "InputSchema":
        """Load the fields. Format version 1 lacks most, and keeps its exact spelling."""
        saved = replace(cls(**state), exact_categories=state.get("exact_categories", True))
        kinds = saved.kinds and {int(slot): Kind(kind) for slot, kind in saved.kinds.items()}
        return replace(
            saved,
            kinds=kinds,
            vector_names={int(index): names for index, names in saved.vector_names.items()},
            nominal={int(slot): values for slot, values in saved.nominal.items()},
            cells=CellFormat(**state["cells"]) if saved.cells else None,
            profile=Profile.from_state(state["profile"], saved.width) if saved.profile else None,
        )


class Recoding(NamedTuple):
    """A map from the codes of one indexer to those of the indexer in training."""

    codes: np.ndarray  # for each given code, that of training or NaN
    lacked: np.ndarray  # the codes of training that no given one stands for
    unknown: int | None  # the given code for any other value

    @property
    def completed(self) -> np.ndarray:
        """The map, extended by new codes for the values that only training had."""
        return np.append(self.codes, self.lacked)


@dataclass(frozen=True)
class Match:
    """Which given columns, slots and codes are which of a model's."""

    order: list[int]  # the indices of the given columns, in the order of training
    columns: list[InputColumn]  # in that order, with their widths
    renamed: set[int]  # the indices in `columns` of those that had another name in training
    moved: dict[int, int]  # from a slot of those columns to the model's, where the two differ
    recodings: dict[int, Recoding]  # by the model's slot

    @classmethod
    def of(cls, schema: InputSchema, inputs: Inputs) -> "Match":
        """Match the inputs to the schema, or raise an error that says how they differ."""
        order, columns = list(range(len(inputs.columns))), list(inputs.columns)
        names, renamed = [column.name for column in columns], set[int]()
        if len(names) == len(schema.names) and all(names) and not inputs.assembled:
            order, renamed = _column_order(schema.names, names, inputs.title)
            columns = [
                replace(columns[i], name=n) for i, n in zip(order, schema.names, strict=True)
            ]
        columns = [_with_width(schema, columns, index) for index in range(len(columns))]
        given = InputSchema.of(replace(inputs, columns=columns))
        if given.width != schema.width:
            schema.check_width(given.width, inputs.title, _name_differences(schema, given))
        if schema.widths and given.widths and given.widths != schema.widths:
            raise InputError(
                f"{inputs.title} had the widths {schema.widths} in training, not {given.widths}."
            )
        moved = _moved_slots(schema, given, inputs.title)
        values = {moved.get(slot, slot): vals for slot, vals in given.nominal.items()}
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
        """Return where these slots of the model lie in the inputs, as those were given."""
        back = {trained: slot for slot, trained in self.moved.items()}
        ordered = np.array([back.get(slot, slot) for slot in slots], np.int64)
        column = self.starts.searchsorted(ordered, "right") - 1
        given_starts = offsets_of(np.diff(self.starts)[np.argsort(self.order)])
        return (given_starts[np.take(self.order, column)] + ordered - self.starts[column]).tolist()


def find_names(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return each wanted name's index in `names`, with the leeway of `find_categories`."""
    known = pa.array(names, pa.string())
    return find_categories(pa.array(wanted, pa.string()), known).to_pylist()


def find_features(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Extend `find_names` so that `home_city`, as LightGBM writes it, finds `home city`."""
    found = find_names(wanted, names)
    spaced = {name.replace(" ", "_"): index for index, name in enumerate(names) if " " in name}
    taken = set(found)
    free = {name: index for name, index in spaced.items() if index not in taken}
    return [free.get(name) if i is None else i for name, i in zip(wanted, found, strict=True)]


def listing(names: Sequence[str]) -> str:
    """Quote the first few names for an error message."""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + (", ..." if names[_MAX_LISTED:] else "")


def _column_order(trained: list[str], names: list[str], title: str) -> tuple[list[int], set[int]]:
    """Return `Match.order` and `Match.renamed`. New names stand for the old ones, in order."""
    if names == trained:
        return list(range(len(names))), set()
    indices = find_features(trained, names)
    found = [index for index in indices if index is not None]
    if len(set(found)) == len(names):
        return found, set()
    if all(index in (None, i) for i, index in enumerate(indices)):
        return list(range(len(names))), {i for i, index in enumerate(indices) if index is None}
    raise _unmatched(title, trained, names)


def _with_width(schema: InputSchema, columns: list[InputColumn], index: int) -> InputColumn:
    """Give a vector without metadata the width of training. Reading checks the rows against it."""
    column = columns[index]
    if column.width is not None:
        return column
    if len(columns) == 1:
        return replace(column, width=schema.width)
    if index < len(schema.widths) and schema.widths[index]:
        return replace(column, width=schema.widths[index])
    raise InputError(
        f"Feature column '{column.name}' has type {column.type_name}, but must be a plain value, "
        "as it was in training."
    )


def _name_differences(schema: InputSchema, given: InputSchema) -> str:
    """Return sentences on the slots that only one side has, if both sides name theirs."""
    before, now = (dict.fromkeys(side.assembled_names().values()) for side in (schema, given))
    detail = ""
    if now and (lacking := [name for name in before if name not in now]):
        detail += f" It lacks {listing(lacking)}."
    if before and (added := [name for name in now if name not in before]):
        detail += f" Training had no {listing(added)}."
    return detail


def _moved_slots(schema: InputSchema, given: InputSchema, title: str) -> dict[int, int]:
    """Return `Match.moved`, by the names of the slots."""
    if not given.names or (given.names, given.vector_names) == (schema.names, schema.vector_names):
        return {}
    before, now = schema.assembled_names(), given.assembled_names()
    slots = [slot for slot, name in before.items() if now.get(slot, name) != name]
    trained, names = [before[slot] for slot in slots], [now[slot] for slot in slots]
    found = [index for index in find_features(trained, names) if index is not None]
    counts = Counter(before.values())
    if len(set(found)) < len(slots) or any(counts[name] > 1 for name in trained):
        raise _unmatched(title, trained, names)
    return {slots[i]: slot for i, slot in zip(found, slots, strict=True) if slots[i] != slot}


def _unmatched(title: str, trained: list[str], names: list[str]) -> InputError:
    """List the names that only one side has. If there are none, some occur twice, so list all."""
    common = set(trained) & set(names)
    had, has = ([name for name in side if name not in common] or side for side in (trained, names))
    return InputError(
        f"'{title}' has the features {listing(has)}, where training had {listing(had)}. "
        "Give it the features of training, made by the same fitted stages."
    )


def _recoding(schema: InputSchema, slot: int, values: list[str]) -> Recoding:
    """Match codes by value. A new value gets the code that training's indexer would give it."""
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
