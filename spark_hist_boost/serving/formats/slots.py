"""The first part of a formula: the raw columns, and the features that they hold."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import PLAIN
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.cells import numbers_among
from spark_hist_boost.serving.formats import terms
from spark_hist_boost.serving.formats.terms import Column, Term, where
from spark_hist_boost.serving.schema import (
    NUMBERS,
    InputColumn,
    Inputs,
    InputSchema,
    Kind,
    Match,
    in_words,
)


def feature_columns(schema: InputSchema, names: Sequence[str] | None, vector: str) -> list[Column]:
    """Return the columns of `featuresCols`, or else of `featuresCol`, in the order of training."""
    if names is None or len(names) == 1 < schema.width:
        for slot, kind in schema.typed_slots.items():
            if kind not in NUMBERS:
                raise InputError(
                    f"Feature '{schema.name_of(slot)}' was {in_words(kind)} in training, not part "
                    "of a numeric vector."
                )
        return [Column(names[0] if names else vector, Kind.VECTOR, schema.width)]
    widths = [PLAIN] * len(names)
    if len(names) == len(schema.names):
        given = Inputs([InputColumn(name, Kind.NUMBER, "") for name in names], "featuresCols")
        order = Match.of(InputSchema(len(names), schema.names, []), given).order
        names, widths = [names[index] for index in order], schema.widths or widths
    *starts, width = offsets_of(np.maximum(widths, 1)).tolist()
    schema.check_width(width, "featuresCols")
    kinds = (schema.kind_of(start) or Kind.NUMBER for start in starts)
    return [
        Column(name, Kind.VECTOR if width else Kind.NUMBER if kind in NUMBERS else kind, width)
        for name, kind, width in zip(names, kinds, widths, strict=True)
    ]


class Slots:
    """The input's slots, as `Conversion` reads them."""

    def __init__(self, schema: InputSchema, columns: Sequence[Column]) -> None:
        self.schema, self.columns = schema, columns
        self.raw = list(map(terms.read, columns))
        self.starts = offsets_of(np.maximum([column.width for column in columns], 1))
        self._missing = numbers_among(schema.cells.missing) if schema.cells else []
        plain = schema.plain_slots if self._missing else []
        self._masked = {slot for slot in plain if schema.kind_of(slot) is Kind.NUMBER}
        self._narrow = {slot for slot, kind in schema.typed_slots.items() if kind is Kind.FLOAT}
        self.value = cache(self._value)

    def _value(self, slot: int) -> Term:
        index = int(self.starts.searchsorted(slot, "right")) - 1
        value = self.raw[index]
        if self.columns[index].width:
            value = terms.at(value, slot - self.starts[index])
        if slot in self._masked:
            listed = terms.look_up(value, dict.fromkeys(self._missing, 1.0))
            value = where(terms.is_nan(listed), value, np.nan)
        return terms.to_float32(value) if slot in self._narrow else value

    def in_bulk(self, slots: np.ndarray) -> list[tuple[Term, np.ndarray, int]]:
        """For each column of vectors, return those slots that need no term of their own.

        The results are the column, the slots, and the column's first slot.
        """
        slots = without(slots, np.array([*self._masked, *self._narrow], int))
        parts = np.split(slots, slots.searchsorted(self.starts[1:]))
        placed = zip(self.columns, self.raw, parts, self.starts.tolist(), strict=False)
        return [(raw, part, start) for c, raw, part, start in placed if c.width and len(part)]


def without(slots: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.setdiff1d(slots, others, assume_unique=True)
