"""Which of the given slots and codes are which of a model's. No row is read.

Columns are put in the order of training by their names, and then the named slots of vectors by
theirs. Codes are matched by the values that nominal metadata gives them. Where either side has
no names, the position decides, and where either has no values, the code.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.categories import find_categories
from spark_hist_boost.data.features import to_floats
from spark_hist_boost.data.names import PLAIN
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.schema import InputColumn, Inputs, InputSchema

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
