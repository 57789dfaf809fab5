"""Reading one row of plain Python values in microseconds, where pandas and Arrow take milliseconds.

This knows only the usual cases: exact names, numbers, strings, dates and ISO times. At anything
else it raises one of `UNUSUAL`, and its caller starts again with `local.py`, which has all the
rules and all the error messages. So whatever this accepts, it must read as that does.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from spark_hist_boost.data.features import Row
from spark_hist_boost.data.zones import DAY, steady_offset
from spark_hist_boost.serving.cells import numbers_among
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import NUMBERS, TIMES, Kind


class Unusual(ValueError):
    """A row needs the general rules."""


UNUSUAL = (KeyError, ValueError, OverflowError)
MAX_WIDTH = 4096  # Longer rows are better kept sparse.
NUMBER_TYPES = frozenset(
    {float, int, bool, NoneType, Decimal, np.float64, np.float32, np.int64, np.int32, np.bool_}
)

_EPOCH, _UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_DAY, _MICROSECOND = _EPOCH.toordinal(), timedelta(microseconds=1)
_ISO_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?)?", re.ASCII
)


@dataclass(frozen=True)
class RowReader:
    """A model's plan for reading one row."""

    local: LocalReader
    names: Sequence[str]  # empty unless the columns are those of training
    words: list[int]  # the slots of text
    times: list[tuple[int, Callable[[Any], float]]]  # by slot, what gives a cell's seconds
    float32_slots: np.ndarray
    markers: list[float]  # the numbers that stand for a missing value in `marked_slots`
    marked_slots: list[int]

    @classmethod
    def of(cls, local: LocalReader) -> "RowReader":
        schema = local.reader.schema
        kinds, file = schema.typed_slots.items(), schema.cells
        times: list[tuple[int, Callable[[Any], float]]] = []
        for slot, kind in kinds:
            if kind in TIMES:
                # A file may have had the day before the month, or a date for its missing cells.
                fields = re.sub("[^yMd]", "", local.reader.time_pattern(slot)) or "yMd"
                has_marker = file and any(map(_ISO_TIME.fullmatch, map(str.upper, file.missing)))
                takes_text = bool(re.fullmatch("y+M+d+", fields)) and not has_marker
                times.append((slot, partial(_seconds, kind, schema.time_zone, takes_text)))
            elif kind not in (*NUMBERS, Kind.TEXT):
                times.append((slot, _duration))
        markers = numbers_among(file.missing) if file else []
        return cls(
            local,
            schema.names if list(local.columns or schema.names) == schema.names else [],
            schema.text_slots,
            times,
            np.array([slot for slot, kind in kinds if kind is Kind.FLOAT], np.intp),
            markers,
            [s for s in schema.plain_slots if schema.kind_of(s) is Kind.NUMBER] if markers else [],
        )

    def read(self, row: Any) -> Row:
        """Read a dict of columns, or the features' values in order."""
        if type(row) is not dict:
            return self._read_cells(list(row) if type(row) in (list, tuple) else self._vector(row))
        if self.local.columns or self.local.vector_column not in row:
            return self.read_columns(row)
        if self.names and len(row) > 1:  # The features may be there as columns too.
            raise Unusual
        return self.read_vector(row[self.local.vector_column])

    def read_columns(self, row: dict[str, Any]) -> Row:
        """Read the columns of training, by their names."""
        cells = [row[name] for name in self.names]
        if cells and (widths := self.local.reader.schema.widths):
            pairs = zip(cells, widths, strict=True)
            cells = [x for cell, width in pairs for x in (_slots(cell, width) if width else [cell])]
        return self._read_cells(cells)

    def read_vector(self, vector: Any) -> Row:
        """Read all features from one vector."""
        return self._read_cells(self._vector(vector))

    def _vector(self, vector: Any) -> list:
        if self.words or self.times:
            raise Unusual
        return _slots(vector, self.local.reader.schema.width)

    def _read_cells(self, cells: list) -> Row:
        """Read a value for each slot. This changes `cells`."""
        reader, text = self.local.reader, {}
        if len(cells) != reader.schema.width:
            raise Unusual
        for slot in self.words:
            word, cells[slot] = cells[slot], 0.0
            if type(word) is str:
                word.encode()  # JSON can hold half of a character, which Arrow refuses.
                if reader.schema.cells and word != word.strip():
                    raise Unusual
            elif word is not None:
                if not is_missing(word) or slot in reader.nan_categories:
                    raise Unusual
                word = None
            text[slot] = word
        for slot, seconds in self.times:
            cells[slot] = seconds(cells[slot])
        if not NUMBER_TYPES.issuperset(map(type, cells)):
            raise Unusual
        numbers = np.array(cells, float)
        for slot in self.marked_slots:
            if numbers.item(slot) in self.markers:
                numbers[slot] = np.nan
        if len(self.float32_slots):
            with np.errstate(over="ignore"):
                numbers[self.float32_slots] = numbers[self.float32_slots].astype(np.float32)
        return Row(numbers, text, reader.schema.exact_categories)


def is_missing(cell: Any) -> bool:
    return cell is None or cell is pd.NaT or (isinstance(cell, float) and cell != cell)


def finite_number(cell: Any) -> float:
    if cell is None or type(cell) not in NUMBER_TYPES or not math.isfinite(cell):
        raise Unusual
    return float(cell)


def _slots(vector: Any, width: int) -> list:
    """Return a new list of the values in a list, an array or one of Spark's vectors."""
    if width > MAX_WIDTH:
        raise Unusual
    if hasattr(type(vector), "toArray") and len(vector) == width:
        vector = vector.toArray()
    if type(vector) is np.ndarray and vector.dtype.kind in "biuf":
        vector = vector.tolist()
    if type(vector) not in (list, tuple) or len(vector) != width:
        raise Unusual
    return list(vector)


def _duration(cell: Any) -> float:
    if type(cell) is timedelta:
        return cell // _MICROSECOND / 1e6
    if is_missing(cell):
        return math.nan
    raise Unusual


def _seconds(kind: Kind, zone: str, takes_text: bool, cell: Any) -> float:
    """Return a time as the feature of a slot that had this kind of time in training."""
    if type(cell) is str and takes_text and _ISO_TIME.fullmatch(cell):
        cell = datetime.fromisoformat(cell)
    elif type(cell) is pd.Timestamp and not cell.nanosecond:
        cell = cell.to_pydatetime()
    if type(cell) is date:
        reading = float((cell.toordinal() - _EPOCH_DAY) * DAY)
    elif type(cell) is datetime and cell.tzinfo is None:
        reading = (cell - _EPOCH) // _MICROSECOND / 1e6
    elif type(cell) is datetime and kind is Kind.TIMESTAMP:
        return (cell - _UTC_EPOCH) // _MICROSECOND / 1e6
    elif is_missing(cell):
        return math.nan
    else:
        raise Unusual
    if kind is Kind.DATE:
        return float(math.floor(reading / DAY) * DAY)
    if kind is Kind.TIMESTAMP_NTZ or (offset := steady_offset(reading, zone)) == 0:
        return reading
    if offset is None:
        raise Unusual
    return (round(reading * 1e6) - offset * 1e6) / 1e6
