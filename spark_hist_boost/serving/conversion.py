"""From raw values to a model's features. Every way of scoring comes through here.

A `FeatureReader` belongs to a model. Given the types of some columns it makes a `Conversion`,
or raises if they cannot be matched; that needs no rows, so `transform` does it on the driver.
The conversion then reads batches of Arrow columns. Columns that are as in training are passed on
untouched, so the usual path costs nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data import features as reading
from spark_hist_boost.data.features import Features, to_floats
from spark_hist_boost.data.matrix import Matrix, with_columns, with_slots_moved
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving import cells
from spark_hist_boost.serving.schema import (
    NUMBERS,
    TIMES,
    InputColumn,
    Inputs,
    InputSchema,
    Kind,
    Match,
    Recoding,
    in_words,
    listing,
)

Step = Callable[[pa.Array], pa.Array]

_EXACT_UP_TO = 2**53  # beyond it, a double stands for several whole numbers
_NAN_IN_PANDAS = pa.array(
    ["NA", "N/A", "n/a", "<NA>", "#N/A", "None", "NULL", "null", "NaN", "nan"]
)
_AS_TEXT = "Read the column as text, in pandas with dtype=str."


@dataclass(frozen=True)
class FeatureReader:
    schema: InputSchema
    vocabularies: Mapping[int, pa.Array] = field(default_factory=dict)  # of the trees, by slot
    # By the slot of a time, the trees' ascending thresholds. None where every value matters.
    thresholds: Mapping[int, np.ndarray] | None = None

    def conversion(self, inputs: Inputs) -> "Conversion":
        match = Match.of(self.schema, inputs)
        steps, plain = {}, {}
        for place, column in enumerate(match.columns):
            if column.kind is not Kind.VECTOR:
                start = int(match.starts[place])
                slot = match.moved.get(start, start)
                plain[slot] = column.kind
                if step := self._step(slot, column):
                    steps[place] = step
        floats = []
        for slot, kind in sorted(self.schema.typed_slots.items()):
            if slot not in plain and kind not in NUMBERS:
                raise self._mismatch(slot, "part of a numeric vector")
            if kind is Kind.FLOAT and plain.get(slot) is not Kind.FLOAT:
                floats.append(slot)
        missing = cells.numbers_among(self.schema.cells.missing) if self.schema.cells else []
        return Conversion(self.schema, inputs, match, steps, floats, missing)

    def read_matrix(self, numbers: Matrix, title: str) -> Features:
        """Numbers by position, as a vector has them. One row takes microseconds."""
        self.schema.check_width(numbers.width, title)
        return self._of_vectors.finished(Features(numbers))

    @cached_property
    def _of_vectors(self) -> "Conversion":
        return self.conversion(Inputs([InputColumn("", Kind.VECTOR, "vector", None)], "", True))

    def _step(self, slot: int, column: InputColumn) -> Step | None:
        """What turns a plain column into the type of training; None if it needs nothing."""
        trained, given = self.schema.kind_of(slot), column.kind
        from_file = self.schema.cells is not None  # so a CSV reader's guess of the type is undone
        if trained is Kind.TEXT and from_file:
            if column.has_nan:
                self._check_lost_words(slot)
            if given in (Kind.TEXT, Kind.MIXED, *NUMBERS):
                return partial(self._text_from_cells, slot, column)
        if given is trained or (given in NUMBERS and trained in (*NUMBERS, None)):
            return None
        if given is Kind.NULL:
            return partial(_nulls, pa.string() if trained is Kind.TEXT else pa.float64())
        if trained is None and given in (*TIMES, Kind.INTERVAL):
            return None
        if trained in TIMES and given in TIMES:
            return partial(self._from_times, slot, column)
        is_written = given in (Kind.TEXT, Kind.MIXED)
        are_digits = given is Kind.NUMBER and cells.is_compact(self._time_pattern(slot))
        if (is_written or are_digits) and trained in (*TIMES, None):
            return partial(self._times_from_text, slot)
        if is_written and (trained is Kind.BOOLEAN or (trained in NUMBERS and from_file)):
            return partial(self._numbers_from_text, slot)
        lost_text = trained is Kind.TEXT and given in (Kind.NUMBER, Kind.MIXED)
        raise self._mismatch(slot, column.type_in_words, _AS_TEXT * lost_text)

    def _mismatch(self, slot: int, given: str, remedy: str = "") -> InputError:
        name, trained = self.schema.name_of(slot), in_words(self.schema.kind_of(slot))
        message = f"Feature '{name}' was {trained} in training, not {given}. {remedy}"
        return InputError(message.strip())

    def _check_lost_words(self, slot: int) -> None:
        words = self.vocabularies.get(slot, pa.array([], pa.string()))
        for word in words.filter(pc.is_in(words, _NAN_IN_PANDAS))[:1].to_pylist():
            raise InputError(
                f"Feature '{self.schema.name_of(slot)}' has the category {word!r}, which pandas "
                "reads as NaN, like an empty cell. Read the file with keep_default_na=False, or "
                "give None for a missing value."
            )

    def _from_times(self, slot: int, column: InputColumn, times: pa.Array) -> pa.Array:
        seconds = to_floats(times)
        if column.kind is not Kind.TIMESTAMP:
            return pa.array(self._from_readings(slot, seconds))
        # An instant is on another day or hour in each zone: the model's, and the column's own.
        both = self.schema.time_zone, column.zone or self.schema.time_zone
        ours, theirs = (self._from_readings(slot, cells.to_clock(seconds, zone)) for zone in both)
        if self._differ(slot, ours, theirs).any():
            remedy = f"It reads differently in {both[0]}, the zone of training, and in {both[1]}."
            raise self._mismatch(slot, "a timestamp", f"{remedy} Give it the type of training.")
        return pa.array(ours)

    def _from_readings(self, slot: int, readings: np.ndarray) -> np.ndarray:
        """From times that have no zone."""
        trained, zone = self.schema.kind_of(slot), self.schema.time_zone
        if trained is Kind.DATE:
            return np.floor(readings / cells.DAY) * cells.DAY
        if trained is not Kind.TIMESTAMP:
            return readings
        first, last = cells.to_instants(readings, zone)
        for reading_ in readings[self._differ(slot, first, last)][:1]:
            raise InputError(
                f"Feature '{self.schema.name_of(slot)}' has {np.datetime64(int(reading_), 's')}, "
                f"which the clocks of {zone} showed twice, and the model tells the two apart. "
                "Give the column's times with their zone, as DataFrame.toArrow() does."
            )
        return first

    def _differ(self, slot: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The rows that might score differently with one value and with the other."""
        if self.thresholds is None:
            return np.abs(one - other) > 0
        cuts = self.thresholds.get(slot, np.empty(0))
        return cuts.searchsorted(one) != cuts.searchsorted(other)

    def _times_from_text(self, slot: int, text: pa.Array) -> pa.Array:
        pattern = self._time_pattern(slot)
        text = text if reading.is_text(text) else cells.as_digits(text, len(pattern))
        written = self._present(text)
        seconds, zoned = cells.read_times(written, pattern or None)
        self._check_read(slot, written, seconds, "Parse it first, or write it as 2024-01-31 18:00.")
        seconds[~zoned] = self._from_readings(slot, seconds[~zoned])
        if self.schema.kind_of(slot) is not Kind.TIMESTAMP:
            readings = cells.to_clock(seconds[zoned], self.schema.time_zone)
            seconds[zoned] = self._from_readings(slot, readings)
        return pa.array(seconds)

    def _numbers_from_text(self, slot: int, text: pa.Array) -> pa.Array:
        written, own = self._present(text), self.schema.cells
        if own is None:
            numbers = cells.read_booleans(written)
        else:
            numbers = cells.read_numbers(written, own.decimal_marks.get(self.schema.name_of(slot)))
        self._check_read(slot, written, numbers, "Convert the column first.")
        return pa.array(numbers)

    def _time_pattern(self, slot: int) -> str:
        own = self.schema.cells
        return own.time_patterns.get(self.schema.name_of(slot), "") if own else ""

    def _present(self, text: pa.Array) -> pa.Array:
        return cells.present(text, self.schema.cells.missing if self.schema.cells else ())

    def _check_read(self, slot: int, written: pa.Array, values: np.ndarray, remedy: str) -> None:
        for cell in written.filter(np.isnan(values)).drop_null()[:1].to_pylist():
            raise self._mismatch(slot, f"a string such as {cell!r}", remedy)

    def _text_from_cells(self, slot: int, column: InputColumn, values: pa.Array) -> pa.Array:
        """A CSV reader leaves the spaces around a cell, and types a long file in pieces."""
        if slot not in self.vocabularies:
            return _nulls(pa.string(), values)
        if column.kind in NUMBERS:
            return self._text_from_numbers(slot, column, to_floats(values))
        words = self.vocabularies[slot]
        if words.equals(pc.utf8_trim_whitespace(words)):
            values = pc.utf8_trim_whitespace(values.cast(pa.string()))
        if column.kind is Kind.TEXT:
            return values
        return pc.coalesce(
            self._text_from_numbers(slot, column, cells.read_numbers(values)), values
        )

    def _text_from_numbers(self, slot: int, column: InputColumn, given: np.ndarray) -> pa.Array:
        """The categories that a CSV reader took for numbers: 7 is `007`, unless `07` is one too."""
        words, given = self.vocabularies[slot], given + 0.0
        read = cells.read_booleans if column.kind is Kind.BOOLEAN else cells.read_numbers
        numbers = read(cells.present(words, ())) + 0.0
        words, numbers = words.filter(~np.isnan(numbers)), numbers[~np.isnan(numbers)]
        if not len(words) and column.kind is not Kind.MIXED:
            raise self._mismatch(slot, column.type_in_words, _AS_TEXT)
        distinct, counts = np.unique(numbers, return_counts=True)
        doubtful = distinct[(counts > 1) | (np.abs(distinct) >= _EXACT_UP_TO)]
        for number in doubtful[np.isin(doubtful, given)][:1]:
            could_be = listing(words.filter(numbers == number).to_pylist())
            remedy = f"{number:.15g} may or may not be {could_be}. {_AS_TEXT}"
            raise self._mismatch(slot, column.type_in_words, remedy)
        return words.take(pc.index_in(given, pa.array(numbers)))


@dataclass(frozen=True)
class Conversion:
    schema: InputSchema
    inputs: Inputs
    match: Match
    steps: dict[int, Step]  # by the place of a column in `match.columns`
    floats: list[int]  # the slots that had 32 bits in training, and may have more now
    missing: list[float]  # the numbers that stand for a missing value

    def read(self, columns: Sequence[pa.Array]) -> Features:
        """`columns` are as in the inputs. A column of instants may hold seconds since 1970."""
        columns = [columns[place] for place in self.match.order]
        self._check_vectors(columns)
        for place, step in self.steps.items():
            columns[place] = step(columns[place])
        return self.finished(reading.read_columns(columns, self.match.widths))

    def finished(self, features: Features) -> Features:
        """The steps that go by slot, and so reach into vectors too."""
        schema, moved, recodings = self.schema, self.match.moved, self.match.recodings
        numbers = with_slots_moved(features.numbers, moved)
        if missing := self.missing:
            slots = [s for s in schema.plain_slots if schema.kind_of(s) is Kind.NUMBER]
            numbers = _changed(numbers, slots, lambda x: np.where(np.isin(x, missing), np.nan, x))
        if self.floats:
            with np.errstate(over="ignore"):
                numbers = _changed(numbers, self.floats, lambda x: x.astype(np.float32))
        if slots := sorted(recodings):

            def recoded(codes: np.ndarray) -> np.ndarray:
                listed = zip(slots, codes.T, strict=True)
                return np.column_stack([self._recoded(s, recodings[s], own) for s, own in listed])

            numbers = _changed(numbers, slots, recoded)
        text = {moved.get(slot, slot): own for slot, own in features.text.items()}
        return Features(numbers, text, schema.exact_categories)

    def _check_vectors(self, columns: list[pa.Array]) -> None:
        for place in reading.misfits(columns, self.match.widths):
            column, title = self.match.columns[place], self.inputs.title
            if not self.inputs.assembled:
                fault = f"null or not {column.width} wide in some rows"
                raise InputError(f"Feature column '{column.name}' is {fault}.")
            for width in reading.widths_of(columns[place]):
                self.schema.check_width(width, title)
            raise InputError(f"Features column '{title}' is null in some rows.")

    def _recoded(self, slot: int, recoding: Recoding, codes: np.ndarray) -> np.ndarray:
        if len(recoding.lacked) and (codes == recoding.unknown).any():
            raise InputError(
                f"Feature '{self.schema.name_of(slot)}' has its indexer's code for any other "
                "value, and that indexer lacks values which training had. Use that of training."
            )
        is_code = np.isin(codes, np.arange(len(recoding.codes)))
        return np.where(is_code, recoding.codes[np.where(is_code, codes, 0).astype(int)], np.nan)


def _nulls(kind: pa.DataType, column: pa.Array) -> pa.Array:
    return pa.nulls(len(column), kind)


def _changed(
    numbers: Matrix, slots: list[int], change: Callable[[np.ndarray], np.ndarray]
) -> Matrix:
    """`change` maps the values of these ascending slots, as (rows, slots), to new ones."""
    own = np.array(slots, np.int64)
    return with_columns(numbers, own, change(numbers.columns(own, 0, len(numbers))))
