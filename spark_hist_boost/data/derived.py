"""Features that a model derives from its input: the parts of a date, and target statistics.

A *derivation* makes one or more numeric features from one input slot, its *source*. They take the
slots after the input's, in order, and the trees split on them as on any other number. Importances
and SHAP values count them as their source. `trees/train/encoding.py` learns the target statistics.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.features import CategoryIndex, Features, Row
from spark_hist_boost.data.matrix import with_columns
from spark_hist_boost.data.zones import DAY, steady_offset, to_clock
from spark_hist_boost.records import Uncached

DATE_PARTS = ("weekday", "dayOfYear")
TIME_PARTS = ("hour", *DATE_PARTS)

THURSDAY = 3  # the weekday of 1970-01-01
_EPOCH = date(1970, 1, 1).toordinal()
_NEAR = 6e10  # Python's dates reach this many seconds from 1970.
_FARTHEST = 1e13  # Spark's times lie within this many seconds of 1970.


@dataclass(frozen=True)
class Calendar:
    """The parts of a date or a time. They are missing where it is.

    The hour has whole minutes as its fraction, Monday is weekday 0, and days count from 1.
    """

    source: int
    parts: Sequence[str]
    zone: str | None = None  # whose clocks show the source's instants; None for readings

    def columns(self, features: Features) -> np.ndarray:
        """Return float64 (rows, parts)."""
        return self.of(features.numbers.columns(np.array([self.source]), 0, len(features))[:, 0])

    def of(self, seconds: np.ndarray) -> np.ndarray:
        """Return the parts of times that are given in seconds since 1970."""
        is_time = np.abs(seconds) < _FARTHEST
        seconds = np.floor(np.where(is_time, seconds, 0.0))
        readings = to_clock(seconds, self.zone) if self.zone else seconds
        numbers, since_midnight = np.divmod(readings.astype(np.int64), DAY)
        known = numbers[is_time]
        if len(known) and np.ptp(known) < len(known):  # The calendar is slow, and rows share days.
            by_day, places = (
                _day_parts(np.arange(known.min(), known.max() + 1)),
                numbers - known.min(),
            )
            parts = {part: values.take(places, mode="clip") for part, values in by_day.items()}
        else:
            parts = _day_parts(numbers)
        parts["hour"] = since_midnight // 60 / 60
        return np.where(is_time[:, None], np.column_stack([parts[p] for p in self.parts]), np.nan)

    def of_row(self, row: Row) -> Sequence[float]:
        """Return what `columns` does, for one row."""
        seconds = row.numbers.item(self.source)
        if seconds != seconds:
            return [seconds] * len(self.parts)
        offset = None
        if abs(seconds) < _NEAR:
            offset = steady_offset(seconds, self.zone) if self.zone else 0
        if offset is None:
            return self.of(np.array([seconds]))[0].tolist()
        number, since_midnight = divmod(math.floor(seconds) + offset, DAY)
        day = date.fromordinal(_EPOCH + number)
        day_of_year = day.toordinal() - date(day.year, 1, 1).toordinal() + 1
        values = since_midnight // 60 / 60, day.weekday(), day_of_year  # as in TIME_PARTS
        if self.parts == TIME_PARTS:
            return values
        return [day.month if p == "month" else values[TIME_PARTS.index(p)] for p in self.parts]

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"parts": list(self.parts)}


@dataclass(frozen=True)
class TargetEncoding(Uncached):
    """For each category, how far its training rows' labels lay from the start, for each output."""

    source: int
    vocabulary: pa.Array  # sorted strings or floats
    # Float64 (vocabulary + 1, outputs). The last row is for missing and unknown categories.
    values: np.ndarray

    @property
    def parts(self) -> Sequence[str]:
        outputs = self.values.shape[1]
        return ["target"] if outputs == 1 else [f"target{output}" for output in range(outputs)]

    def columns(self, features: Features) -> np.ndarray:
        """Return float64 (rows, parts)."""
        return self.values[category_rows(features, self.source, self._index)]

    def of_row(self, row: Row) -> list[float]:
        """Return what `columns` does, for one row."""
        code = row.code(self.source, self._index)
        return self.values[-1 if code is None else code].tolist()

    def to_state(self) -> dict[str, Any]:
        """Return plain JSON values. Decimals would take a second to load for a million words."""
        return {
            "source": self.source,
            "vocabulary": self.vocabulary.to_pylist(),
            "values": base64.b64encode(self.values.astype("<f8").tobytes()).decode(),
        }

    @cached_property
    def _index(self) -> CategoryIndex:
        return CategoryIndex(self.vocabulary)


Derivation = Calendar | TargetEncoding


@dataclass(frozen=True)
class Derived:
    """A model's derivations, whose features start at the slot `first`."""

    first: int = 0  # the input's width, if there is any derivation
    derivations: Sequence[Derivation] = ()

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def features(self) -> dict[int, tuple[Derivation, int]]:
        """Each derived slot's derivation, and its index in that one's parts."""
        pairs = ((one, part) for one in self.derivations for part in range(len(one.parts)))
        return dict(enumerate(pairs, self.first))

    @property
    def vocabularies(self) -> dict[int, pa.Array]:
        """The categories that have a target statistic, by source. A warm start may add some."""
        found: dict[int, list[pa.Array]] = {}
        for one in self.derivations:
            if isinstance(one, TargetEncoding):
                found.setdefault(one.source, []).append(one.vocabulary)
        return {source: joined_vocabularies(parts) for source, parts in found.items()}

    def sources(self, slots: np.ndarray) -> np.ndarray:
        """Return the slots with each derived one replaced by its source."""
        if not self:
            return slots
        sources = np.array([one.source for one, _ in self.features.values()], slots.dtype)
        return np.where(slots < self.first, slots, sources[np.maximum(slots - self.first, 0)])

    def name_of(self, slot: int, input_name: Any) -> str:
        """Return a name such as `when.hour`. `input_name` is the function for the input's slots."""
        if slot not in self.features:
            return input_name(slot)
        derivation, part = self.features[slot]
        return f"{input_name(derivation.source)}.{derivation.parts[part]}"

    def extend(self, features: Features, columns: Sequence[np.ndarray] | None = None) -> Features:
        """Return the features with the derived ones. Training has `columns` of its own for them."""
        if not self:
            return features
        values = np.hstack(columns or [one.columns(features) for one in self.derivations])
        numbers = with_columns(features.numbers, np.fromiter(self.features, np.int64), values)
        return replace(features, numbers=numbers)

    def to_state(self) -> list[dict[str, Any]]:
        """Return plain JSON values."""
        return [derivation.to_state() for derivation in self.derivations]

    @classmethod
    def from_state(cls, state: list[dict[str, Any]], width: int) -> "Derived":
        """Load the derivations of an input with `width` slots. Raise ValueError for a fault."""
        derivations = list(map(_derivation, state))
        if not all(0 <= one.source < width for one in derivations):
            raise ValueError("a derived feature has no source")
        return cls(width if derivations else 0, derivations)


def category_rows(
    features: Features, slot: int, vocabulary: pa.Array | CategoryIndex
) -> np.ndarray:
    """Return each row's index in the vocabulary, or its length for any other category."""
    return np.nan_to_num(features.codes(slot, vocabulary), nan=len(vocabulary)).astype(np.intp)


def joined_vocabularies(parts: Sequence[pa.Array]) -> pa.Array:
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts).unique().sort()


def _day_parts(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Return the parts of days that are counted from 1970."""
    days = numbers.astype("datetime64[D]")
    return {
        "weekday": (numbers + THURSDAY) % 7,
        "dayOfYear": (days - days.astype("datetime64[Y]")).astype(float) + 1,
        "month": days.astype("datetime64[M]").astype(np.int64) % 12 + 1,
    }


def _derivation(state: dict[str, Any]) -> Derivation:
    if "parts" in state:
        if not set(state["parts"]) <= set(TIME_PARTS):
            raise ValueError(f"a time has the parts {state['parts']}")
        return Calendar(state["source"], tuple(state["parts"]), state["zone"])
    vocabulary = pa.array(state["vocabulary"])
    values = np.frombuffer(base64.b64decode(state["values"]), "<f8")
    return TargetEncoding(state["source"], vocabulary, values.reshape(len(vocabulary) + 1, -1))
