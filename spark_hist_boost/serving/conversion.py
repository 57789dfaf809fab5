"""Converting raw values to a model's features. Every way of scoring comes through here.

A `FeatureReader` belongs to a model. Given the types of some columns it plans a `Conversion`, or
raises if they cannot be matched. Planning needs no rows, so `transform` does it on the driver.
The conversion then reads batches of Arrow columns. Columns that are as in training are passed on
untouched, so the usual path costs nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.derived import Calendar, joined_vocabularies
from spark_hist_boost.data.features import (
    Features,
    is_text,
    misfits,
    read_columns,
    to_floats,
    widths_of,
)
from spark_hist_boost.data.matrix import Matrix, with_columns, with_slots_moved
from spark_hist_boost.data.zones import DAY, to_clock, to_instants
from spark_hist_boost.errors import InputError
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving import cells
from spark_hist_boost.serving.schema import (
    NUMBERS,
    TIMES,
    InputColumn,
    Inputs,
    InputSchema,
    Kind,
    Match,
    in_words,
    listing,
)
from spark_hist_boost.trees.model.ensemble import XGBOOST, Ensemble

Cast = Callable[[pa.Array], pa.Array]  # from a given column to the type of training

EXACT_UP_TO = 2**53  # Beyond it, a double stands for several whole numbers.
_NAN_IN_PANDAS = ["NA", "N/A", "n/a", "<NA>", "#N/A", "None", "NULL", "null", "NaN", "nan"]
_AS_TEXT = "Read the column as text, in pandas with dtype=str."


@dataclass(frozen=True)
class FeatureReader(Uncached):
    """What a model knows of its input, from which it plans conversions."""

    schema: InputSchema
    vocabularies: Mapping[int, pa.Array] = field(default_factory=dict)  # the trees', by slot
    # This has the trees' ascending thresholds for each time's slot. With None, every value matters.
    thresholds: Mapping[int, np.ndarray] | None = None
    # XGBoost read the absent entries of SciPy's matrices as missing, and we read them as 0.
    # Spark's sparse vectors are not affected, since `xgboost.spark` fills them with zeros.
    absent_is_missing: bool = False
    calendars: Sequence[Calendar] = ()  # the parts of times that the trees split on

    @classmethod
    def of_trees(cls, schema: InputSchema, *ensembles: Ensemble) -> "FeatureReader":
        """Return a reader that refuses an ambiguous value only if these trees depend on it."""
        thresholds = {
            slot: np.unique(np.concatenate([one.thresholds_of(slot) for one in ensembles]))
            for slot, kind in schema.typed_slots.items()
            if kind in TIMES
        }
        conventions = ensembles[0].conventions  # Only a point model may have imported trees.
        absent_is_missing = conventions.library == XGBOOST and conventions.missing != 0
        derivations = (one for ensemble in ensembles for one in ensemble.derived.derivations)
        calendars = [one for one in derivations if isinstance(one, Calendar)]
        return cls(schema, known_categories(*ensembles), thresholds, absent_is_missing, calendars)

    def conversion(self, inputs: Inputs) -> "Conversion":
        """Plan how to read these columns, or raise an error that names the feature."""
        match = Match.of(self.schema, inputs)
        casts, plain_kinds = {}, {}
        for index, column in enumerate(match.columns):
            if column.kind is not Kind.VECTOR:
                start = int(match.starts[index])
                slot = match.moved.get(start, start)
                plain_kinds[slot] = column.kind
                if cast := self.cast(slot, column):
                    casts[index] = cast
        float32_slots = []
        for slot, kind in sorted(self.schema.typed_slots.items()):
            if slot not in plain_kinds and kind not in NUMBERS:
                raise self._mismatch(slot, "part of a numeric vector")
            if kind is Kind.FLOAT and plain_kinds.get(slot) is not Kind.FLOAT:
                float32_slots.append(slot)
        missing = cells.numbers_among(self.schema.cells.missing) if self.schema.cells else []
        return Conversion(self.schema, inputs, match, casts, float32_slots, missing)

    def read_matrix(self, numbers: Matrix, title: str) -> Features:
        """Read numbers by position, as a vector has them. One row takes microseconds."""
        self.schema.check_width(numbers.width, title)
        return self._vector_conversion.convert_slots(Features(numbers))

    @cached_property
    def _vector_conversion(self) -> "Conversion":
        return self.conversion(Inputs([InputColumn("", Kind.VECTOR, "vector", None)], "", True))

    def cast(self, slot: int, column: InputColumn) -> Cast | None:
        """Return what turns a plain column into the type of training, or None if it has that."""
        trained, given = self.schema.kind_of(slot), column.kind
        is_textual = given in (Kind.TEXT, Kind.MIXED)
        from_file = self.schema.cells is not None  # Then a CSV reader's guess of a type is undone.
        if trained is Kind.TEXT and from_file:
            if column.has_nan:
                self._check_no_category_is_nan(slot)
            if is_textual or given in NUMBERS:
                return partial(self._text_from_cells, slot, column)
        if given is trained or (given in NUMBERS and trained in (*NUMBERS, None)):
            return None
        if given is Kind.NULL:
            return partial(_nulls, pa.string() if trained is Kind.TEXT else pa.float64())
        if trained is None and given in (*TIMES, Kind.INTERVAL):
            return None
        if trained in TIMES and given in TIMES:
            return partial(self._from_times, slot, column)
        are_digits = given is Kind.NUMBER and cells.is_compact(self.time_pattern(slot))
        if (is_textual or are_digits) and trained in (*TIMES, None):
            return partial(self._times_from_text, slot)
        if is_textual and (trained is Kind.BOOLEAN or (trained in NUMBERS and from_file)):
            return partial(self._numbers_from_text, slot)
        was_text = trained is Kind.TEXT and given in (Kind.NUMBER, Kind.MIXED)
        raise self._mismatch(slot, column.type_in_words, _AS_TEXT if was_text else "")

    def _mismatch(self, slot: int, given: str, remedy: str = "") -> InputError:
        name, trained = self.schema.name_of(slot), in_words(self.schema.kind_of(slot))
        message = f"Feature '{name}' was {trained} in training, not {given}. {remedy}"
        return InputError(message.strip())

    @cached_property
    def nan_categories(self) -> dict[int, str]:
        """For a model of a text file: by slot, a category that pandas would read as NaN."""
        slots = self.vocabularies.keys() & self.schema.text_slots if self.schema.cells else ()
        lost = {s: pc.is_in(self.vocabularies[s], pa.array(_NAN_IN_PANDAS)) for s in slots}
        found = {slot: self.vocabularies[slot].filter(mask) for slot, mask in lost.items()}
        return {slot: words[0].as_py() for slot, words in found.items() if len(words)}

    @cached_property
    def trimmed_slots(self) -> set[int]:
        """The slots of text in which no category has outer spaces."""
        words = {s: self.vocabularies[s] for s in self.vocabularies.keys() & self.schema.text_slots}
        return {slot for slot in words if words[slot].equals(pc.utf8_trim_whitespace(words[slot]))}

    def _check_no_category_is_nan(self, slot: int) -> None:
        if lost := self.nan_categories.get(slot):
            raise InputError(
                f"Feature '{self.schema.name_of(slot)}' has the category {lost!r}, which "
                "pandas reads as NaN, like an empty cell. Read the file with "
                "keep_default_na=False, or give None for a missing value."
            )

    def _from_times(self, slot: int, column: InputColumn, times: pa.Array) -> pa.Array:
        seconds = to_floats(times)
        if column.kind is not Kind.TIMESTAMP:
            return pa.array(self._from_readings(slot, seconds))
        # An instant may be on another day or hour in the model's zone than in the column's.
        zones = self.schema.time_zone, column.zone or self.schema.time_zone
        ours, theirs = (self._from_readings(slot, to_clock(seconds, zone)) for zone in zones)
        if self._may_differ(slot, ours, theirs).any():
            remedy = f"It reads differently in {zones[0]}, the zone of training, and in {zones[1]}."
            raise self._mismatch(slot, "a timestamp", f"{remedy} Give it the type of training.")
        return pa.array(ours)

    def _from_readings(self, slot: int, readings: np.ndarray) -> np.ndarray:
        """Convert times without a zone to the kind of time that training had."""
        trained, zone = self.schema.kind_of(slot), self.schema.time_zone
        if trained is Kind.DATE:
            return np.floor(readings / DAY) * DAY
        if trained is not Kind.TIMESTAMP:
            return readings
        first, last = to_instants(readings, zone)
        if len(twice := readings[self._may_differ(slot, first, last)]):
            raise InputError(
                f"Feature '{self.schema.name_of(slot)}' has {np.datetime64(int(twice[0]), 's')}, "
                f"which the clocks of {zone} showed twice, and the model tells the two apart. "
                "Give the column's times with their zone, as DataFrame.toArrow() does."
            )
        return first

    def _may_differ(self, slot: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return which rows might score differently with one value than with the other."""
        if self.thresholds is None:
            return np.abs(one - other) > 0
        cuts = self.thresholds.get(slot, np.empty(0))
        differs = cuts.searchsorted(one) != cuts.searchsorted(other)
        for calendar in self.calendars:
            if calendar.source == slot:
                differs |= (np.abs(calendar.of(one) - calendar.of(other)) > 0).any(axis=1)
        return differs

    def _times_from_text(self, slot: int, text: pa.Array) -> pa.Array:
        pattern = self.time_pattern(slot)
        text = text if is_text(text) else cells.as_digits(text, len(pattern))
        written = self._present(text)
        seconds, zoned = cells.read_times(written, pattern or None)
        self._check_read(slot, written, seconds, "Parse it first, or write it as 2024-01-31 18:00.")
        seconds[~zoned] = self._from_readings(slot, seconds[~zoned])
        if self.schema.kind_of(slot) is not Kind.TIMESTAMP:
            readings = to_clock(seconds[zoned], self.schema.time_zone)
            seconds[zoned] = self._from_readings(slot, readings)
        return pa.array(seconds)

    def _numbers_from_text(self, slot: int, text: pa.Array) -> pa.Array:
        written, file = self._present(text), self.schema.cells
        if file is None:
            numbers = cells.read_booleans(written)
        else:
            numbers = cells.read_numbers(written, file.decimal_marks.get(self.schema.name_of(slot)))
        self._check_read(slot, written, numbers, "Convert the column first.")
        return pa.array(numbers)

    def time_pattern(self, slot: int) -> str:
        file = self.schema.cells
        return file.time_patterns.get(self.schema.name_of(slot), "") if file else ""

    def _present(self, text: pa.Array) -> pa.Array:
        return cells.present(text, self.schema.cells.missing if self.schema.cells else ())

    def _check_read(self, slot: int, written: pa.Array, values: np.ndarray, remedy: str) -> None:
        if len(unread := written.filter(np.isnan(values)).drop_null()):
            raise self._mismatch(slot, f"a string such as {unread[0].as_py()!r}", remedy)

    def _text_from_cells(self, slot: int, column: InputColumn, values: pa.Array) -> pa.Array:
        """Recover categories from a CSV reader, which keeps spaces and types a file in pieces."""
        if slot not in self.vocabularies:
            return values.cast(pa.string())  # No tree reads it, but a drift check does.
        if column.kind in NUMBERS:
            return self._text_from_numbers(slot, column, to_floats(values))
        if slot in self.trimmed_slots:
            values = pc.utf8_trim_whitespace(values.cast(pa.string()))
        if column.kind is Kind.TEXT:
            return values
        recovered = self._text_from_numbers(slot, column, cells.read_numbers(values))
        return pc.coalesce(recovered, values)

    def _text_from_numbers(self, slot: int, column: InputColumn, given: np.ndarray) -> pa.Array:
        """Recover categories that were read as numbers: 7 is `007`, unless `07` is one too."""
        words, given = self.vocabularies[slot], given + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        read = cells.read_booleans if column.kind is Kind.BOOLEAN else cells.read_numbers
        numbers = read(cells.present(words, ())) + 0.0
        words, numbers = words.filter(~np.isnan(numbers)), numbers[~np.isnan(numbers)]
        if not len(words) and column.kind is not Kind.MIXED:
            raise self._mismatch(slot, column.type_in_words, _AS_TEXT)
        distinct, counts = np.unique(numbers, return_counts=True)
        ambiguous = distinct[(counts > 1) | (np.abs(distinct) >= EXACT_UP_TO)]
        if len(found := ambiguous[np.isin(ambiguous, given)]):
            could_be = listing(words.filter(numbers == found[0]).to_pylist())
            remedy = f"{found[0]:.15g} may or may not be {could_be}. {_AS_TEXT}"
            raise self._mismatch(slot, column.type_in_words, remedy)
        found = words.take(pc.index_in(given, pa.array(numbers)))
        if column.kind is Kind.MIXED:
            return found
        # Any other number stays a word, since an unknown category is not a missing one.
        values = pa.array(
            given == 1 if column.kind is Kind.BOOLEAN else given, mask=np.isnan(given)
        )
        return pc.coalesce(found, values.cast(pa.string()))


@dataclass(frozen=True)
class Conversion:
    """The plan for reading batches that have the columns `inputs`."""

    schema: InputSchema
    inputs: Inputs
    match: Match
    casts: dict[int, Cast]  # by index in `match.columns`
    float32_slots: list[int]  # These had 32 bits in training, and may have more now.
    missing: list[float]  # the numbers that stand for a missing value

    def read(self, columns: Sequence[pa.Array]) -> Features:
        """Convert one batch. A column of instants may hold seconds since 1970."""
        columns = [columns[index] for index in self.match.order]
        self._check_vectors(columns)
        for index, cast in self.casts.items():
            columns[index] = cast(columns[index])
        return self.convert_slots(read_columns(columns, self.match.widths))

    def convert_slots(self, features: Features) -> Features:
        """Move, mask, round and recode single slots, also those within vectors."""
        schema, moved = self.schema, self.match.moved
        numbers = with_slots_moved(features.numbers, moved)
        if missing := self.missing:
            slots = [s for s in schema.plain_slots if schema.kind_of(s) is Kind.NUMBER]
            numbers = _mapped(numbers, slots, lambda x: np.where(np.isin(x, missing), np.nan, x))
        if self.float32_slots:
            with np.errstate(over="ignore"):
                numbers = _mapped(numbers, self.float32_slots, lambda x: x.astype(np.float32))
        if slots := sorted(self.match.recodings):
            numbers = _mapped(
                numbers, slots, lambda x: np.column_stack(list(map(self._recoded, slots, x.T)))
            )
        text = {moved.get(slot, slot): values for slot, values in features.text.items()}
        return Features(numbers, text, schema.exact_categories)

    def _check_vectors(self, columns: list[pa.Array]) -> None:
        """Raise if a vector is null, or has another width than in training."""
        if faulty := list(misfits(columns, self.match.widths)):
            column, title = self.match.columns[faulty[0]], self.inputs.title
            if not self.inputs.assembled:
                fault = f"null or not {column.width} wide in some rows"
                raise InputError(f"Feature column '{column.name}' is {fault}.")
            for width in widths_of(columns[faulty[0]]):
                self.schema.check_width(width, title)
            raise InputError(f"Features column '{title}' is null in some rows.")

    def _recoded(self, slot: int, codes: np.ndarray) -> np.ndarray:
        recoding = self.match.recodings[slot]
        if len(recoding.lacked) and (codes == recoding.unknown).any():
            raise InputError(
                f"Feature '{self.schema.name_of(slot)}' has its indexer's code for any other "
                "value, and that indexer lacks values which training had. Use that of training."
            )
        is_code = np.isin(codes, np.arange(len(recoding.codes)))
        return np.where(is_code, recoding.codes[np.where(is_code, codes, 0).astype(int)], np.nan)


def known_categories(*ensembles: Ensemble) -> dict[int, pa.Array]:
    """Return by slot the categories that any of the ensembles tells from missing."""
    known = dict(ensembles[0].known_categories)
    for ensemble in ensembles[1:]:
        for slot, words in ensemble.known_categories.items():
            known[slot] = joined_vocabularies([known.get(slot, words), words])
    return known


def _nulls(kind: pa.DataType, column: pa.Array) -> pa.Array:
    return pa.nulls(len(column), kind)


def _mapped(numbers: Matrix, slots: list[int], change: Callable[[np.ndarray], Any]) -> Matrix:
    """Replace the values of these ascending slots. `change` gets them as (rows, slots)."""
    columns = np.array(slots, np.int64)
    return with_columns(numbers, columns, change(numbers.columns(columns, 0, len(numbers))))
