"""How a linear model reads categories, times and missing values: as numbers and indicators.

A *term* is what a coefficient multiplies. The first terms are the input's own slots, with 0 in a
categorical one. Indicators follow: one for each slot that had gaps in training, and then one for
each *level* of each *factor*. A factor is a categorical slot, or a part of a time.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.arrays import SlotIndex, offsets_of
from spark_hist_boost.data.derived import Calendar, category_rows
from spark_hist_boost.data.features import CategoryIndex, Features, Row, folded_words, is_text
from spark_hist_boost.data.matrix import (
    DenseMatrix,
    Matrix,
    SparseMatrix,
    side_by_side,
    with_columns,
)
from spark_hist_boost.records import Uncached

MISSING, OTHER = "(missing)", "(other)"
NO_LEVEL = -1  # of a time that is missing

# For each part of a time, these are its first value and the names of its levels.
PERIODS = {
    "hour": (0, [str(hour) for hour in range(24)]),
    "weekday": (0, ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
    "month": (1, [str(month) for month in range(1, 13)]),
}


@dataclass(frozen=True)
class Categorical(Uncached):
    """A factor whose levels are the vocabulary, then any other category, then a missing one."""

    source: int
    vocabulary: pa.Array  # sorted strings or floats
    blanks: Sequence[str] = ()  # the words that stand for a missing one, besides the empty word

    def __len__(self) -> int:
        return len(self.vocabulary) + 2

    def levels(self, features: Features) -> np.ndarray:
        values = features.categories(self.source)
        levels = category_rows(features, self.source, self._index)
        unknown = np.flatnonzero(levels == len(self.vocabulary))
        strays = values.take(unknown)
        is_missing = strays.is_null().to_numpy(zero_copy_only=False)
        if is_text(strays):
            is_missing = is_missing | np.asarray(self.blank_index.find(strays, False).is_valid())
        levels[unknown] += is_missing
        return levels

    def level_of(self, row: Row) -> int:
        """Return what `levels` does, for one row."""
        if (code := row.code(self.source, self._index)) is not None:
            return code
        if self.source not in row.text:
            return len(self.vocabulary) + bool(np.isnan(row.numbers[self.source]))
        word = row.text[self.source]
        is_missing = word is None or self.blank_index.code(word, False) is not None
        return len(self.vocabulary) + is_missing

    def name_of(self, level: int, values: Sequence[str]) -> str:
        """Return what follows the source's name. `values` are those of an indexer's codes."""
        if level >= len(self.vocabulary):
            return f"={(OTHER, MISSING)[level - len(self.vocabulary)]}"
        category = self.vocabulary[level].as_py()
        if isinstance(category, str):
            return f"={category}"
        is_code = category.is_integer() and 0 <= category < len(values)
        return f"={values[int(category)] if is_code else repr(category).removesuffix('.0')}"

    def to_state(self) -> dict[str, Any]:
        words = self.vocabulary
        return {"source": self.source, "vocabulary": words.to_pylist(), "text": is_text(words)}

    @cached_property
    def blank_index(self) -> CategoryIndex:
        return CategoryIndex(folded_words(pa.array(["", *self.blanks])).unique().sort())

    @cached_property
    def _index(self) -> CategoryIndex:
        return CategoryIndex(self.vocabulary)


@dataclass(frozen=True)
class Periodic(Uncached):
    """A factor whose levels are the hours, the weekdays or the months."""

    source: int
    part: str
    zone: str | None  # as in `Calendar`

    def __len__(self) -> int:
        return len(PERIODS[self.part][1])

    def levels(self, features: Features) -> np.ndarray:
        values = self.calendar.columns(features)[:, 0] - PERIODS[self.part][0]
        return np.nan_to_num(values, nan=NO_LEVEL).astype(np.intp)

    def level_of(self, row: Row) -> int:
        (value,) = self.calendar.of_row(row)
        return int(value) - PERIODS[self.part][0] if value == value else NO_LEVEL

    def name_of(self, level: int, values: Sequence[str]) -> str:
        return f".{self.part}={PERIODS[self.part][1][level]}"

    def to_state(self) -> dict[str, Any]:
        return {"source": self.source, "part": self.part, "zone": self.zone}

    @cached_property
    def calendar(self) -> Calendar:
        return Calendar(self.source, (self.part,), self.zone)


Factor = Categorical | Periodic


@dataclass(frozen=True)
class Expansion(Uncached):
    """The terms of an input with `inputs` slots. It is false if they are those slots alone."""

    inputs: int
    gaps: Sequence[int] = ()  # ascending slots
    factors: Sequence[Factor] = ()
    # A time is held within its range of training, since a trend rarely goes on for ever.
    ranges: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.width > self.inputs

    @property
    def width(self) -> int:
        """The number of terms."""
        return self.starts[-1]

    @cached_property
    def starts(self) -> list[int]:
        """Each factor's first term, and then the number of terms."""
        sizes = np.array([len(factor) for factor in self.factors], np.int64)
        return (self.inputs + len(self.gaps) + offsets_of(sizes)).tolist()

    @cached_property
    def vocabularies(self) -> dict[int, pa.Array]:
        return {one.source: one.vocabulary for one in self.factors if isinstance(one, Categorical)}

    def with_blanks(self, words: Sequence[str]) -> "Expansion":
        """Return the expansion that takes these words as missing."""
        factors = [
            replace(one, blanks=words) if isinstance(one, Categorical) else one
            for one in self.factors
        ]
        return replace(self, factors=factors)

    def levels(self, features: Features) -> np.ndarray:
        """Return each row's level of each factor, as int32 (rows, factors)."""
        levels = np.empty((len(features), len(self.factors)), np.int32)
        for place, factor in enumerate(self.factors):
            levels[:, place] = factor.levels(features)
        return levels

    def numbers(self, features: Features) -> Matrix:
        """Return the first terms, which are still NaN where a value is missing."""
        numbers = features.numbers
        slots, lows, highs = self._limits
        if not len(slots):
            return numbers
        held = _within(numbers.columns(slots, 0, len(numbers)), lows, highs)
        return with_columns(numbers, slots, held)

    def indicators(self, features: Features, levels: np.ndarray | None = None) -> SparseMatrix:
        """Return the later terms, numbered from 0. `levels` may be known already."""
        levels = self.levels(features) if levels is None else levels
        is_set, starts = levels != NO_LEVEL, np.array(self.starts[:-1], np.int32) - self.inputs
        slots, width = (levels + starts)[is_set], self.width - self.inputs
        offsets = offsets_of(is_set.sum(axis=1))
        if not self.gaps:
            return SparseMatrix(np.ones(len(slots), np.float32), slots, offsets, width)
        gaps = missing_entries(features.numbers.restricted(self._gap_index))
        rest = SparseMatrix(np.ones(len(slots)), slots - gaps.width, offsets, width - gaps.width)
        joined = side_by_side([gaps, rest])
        assert isinstance(joined, SparseMatrix)
        return replace(joined, values=np.ones(len(joined.slots), np.float32))

    def of_row(self, row: Row) -> tuple[DenseMatrix, SparseMatrix]:
        """Return one row's `numbers` and `indicators`."""
        slots, lows, highs = self._limits
        numbers = row.numbers.copy()
        numbers[slots] = _within(numbers[slots], lows, highs)
        ones = np.isnan(row.numbers[self._gap_index.slots]).nonzero()[0].tolist()
        for start, factor in zip(self.starts, self.factors, strict=False):
            if (level := factor.level_of(row)) != NO_LEVEL:
                ones.append(start - self.inputs + level)
        entries = np.ones(len(ones)), np.array(ones, np.int32), np.array([0, len(ones)])
        return DenseMatrix(numbers[None]), SparseMatrix(*entries, self.width - self.inputs)

    def sources(self, terms: np.ndarray) -> np.ndarray:
        """Return the input slot that each term comes from."""
        if not self:
            return terms
        sources = np.array([*self.gaps, *(factor.source for factor in self.factors)])
        firsts = np.append(self.inputs + np.arange(len(self.gaps)), self.starts[:-1])
        return np.where(
            terms < self.inputs, terms, sources[firsts.searchsorted(terms, "right") - 1]
        )

    def name_of(
        self, term: int, input_name: Callable[[int], str], nominal: Mapping[int, Sequence[str]]
    ) -> str:
        """Return a name such as `age`, `age=(missing)`, `city=Oslo` or `when.weekday=Mon`."""
        if term < self.inputs:
            return input_name(term)
        if term < self.starts[0]:
            return f"{input_name(self.gaps[term - self.inputs])}={MISSING}"
        place = bisect_right(self.starts, term) - 1
        factor, level = self.factors[place], term - self.starts[place]
        return input_name(factor.source) + factor.name_of(level, nominal.get(factor.source, ()))

    def to_state(self) -> dict[str, Any]:
        """Return plain JSON values."""
        return {
            "gaps": list(self.gaps),
            "factors": [factor.to_state() for factor in self.factors],
            "ranges": {str(slot): list(ends) for slot, ends in self.ranges.items()},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], inputs: int) -> "Expansion":
        """Load an expansion. Raise ValueError for a fault."""
        ranges = {int(slot): (low, high) for slot, (low, high) in state["ranges"].items()}
        factors = list(map(_factor, state["factors"]))
        sources = [*state["gaps"], *ranges, *(factor.source for factor in factors)]
        if not all(0 <= slot < inputs for slot in sources):
            raise ValueError("a term has no source")
        return cls(inputs, state["gaps"], factors, ranges)

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slots whose values are limited, and their ends. A categorical one is held at 0."""
        limits = dict.fromkeys(self.vocabularies, (0.0, 0.0)) | dict(self.ranges)
        slots = sorted(limits)
        lows, highs = np.array([limits[slot] for slot in slots], float).reshape(-1, 2).T
        return np.array(slots, np.int64), lows, highs

    @cached_property
    def _gap_index(self) -> SlotIndex:
        return SlotIndex(np.array(self.gaps, np.int32))


def missing_entries(numbers: Matrix) -> SparseMatrix:
    """Return a matrix that has 1 for each missing value."""
    is_missing = np.isnan(numbers.values)
    if isinstance(numbers, DenseMatrix):
        slots, offsets = is_missing.nonzero()[1].astype(np.int32), offsets_of(is_missing.sum(1))
    else:
        slots, offsets = numbers.slots[is_missing], offsets_of(is_missing)[numbers.offsets]
    return SparseMatrix(np.ones(len(slots)), slots, offsets, numbers.width)


def filled(numbers: Matrix, slots: np.ndarray, fills: np.ndarray) -> Matrix:
    """Replace NaN by `fills` in these ascending slots, and by 0 in the others."""
    missing = np.isnan(numbers.values).nonzero()
    if not len(missing[0]):
        return numbers
    wanted = missing[1] if isinstance(numbers, DenseMatrix) else numbers.slots[missing]
    places = slots.searchsorted(wanted)
    is_listed = np.append(slots, -1)[places] == wanted
    values = numbers.values.astype(np.float64)
    values[missing] = np.where(is_listed, np.append(fills, 0.0)[places], 0.0)
    return replace(numbers, values=values)


def _within(values: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Limit each slot's values. NaN stays, except where only one value is possible."""
    return np.where(lows == highs, lows, np.minimum(np.maximum(values, lows), highs))


def _factor(state: dict[str, Any]) -> Factor:
    if "part" not in state:
        kind = pa.string() if state["text"] else pa.float64()
        return Categorical(state["source"], pa.array(state["vocabulary"], kind))
    if state["part"] not in PERIODS:
        raise ValueError(f"a time has the part {state['part']!r}")
    return Periodic(**state)
