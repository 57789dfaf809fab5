"""A model's features as a user knows them: which slots count as one, their names and their values.

A feature goes by its first slot. A vector is split into its slots if it is the only input, or if
they have names. Any other vector, such as an embedding among plain columns, is one feature.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.arrays import places_in_runs
from spark_hist_boost.data.features import nearest, to_floats
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.local import typed_column
from spark_hist_boost.serving.schema import TIMES, Kind, find_features

MOST_LISTED = 10_000  # Beyond this many features, a result leaves out those that are not used.


@dataclass(frozen=True)
class InputFeatures:
    """The features of one model."""

    reader: FeatureReader

    def firsts(self, slots: np.ndarray) -> np.ndarray:
        """Return the feature that each slot belongs to."""
        starts = self.reader.schema.slot_names.starts
        if not self._wholes:
            return slots
        columns = starts[starts.searchsorted(slots, "right") - 1]
        return np.where(np.isin(columns, list(self._wholes)), columns, slots)

    def listed(self, used: np.ndarray) -> np.ndarray:
        """Return all features in ascending order, or just the `used` ones if they are too many."""
        schema = self.reader.schema
        starts = schema.slot_names.starts if self._wholes else np.array([0, schema.width])
        counts = np.where(np.isin(starts[:-1], list(self._wholes)), 1, np.diff(starts))
        return places_in_runs(starts[:-1], counts) if counts.sum() <= MOST_LISTED else used

    def name(self, feature: int) -> str:
        return self._wholes.get(feature) or self.slot_name(feature)

    def slot_name(self, slot: int) -> str:
        return self._named_slots.get(slot) or self.reader.schema.name_of(slot)

    def is_whole_vector(self, feature: int) -> bool:
        return feature in self._wholes

    def is_categorical(self, slot: int) -> bool:
        schema = self.reader.schema
        known = schema.text_slots, schema.categorical, self.reader.vocabularies, schema.nominal
        return any(slot in slots for slots in known)

    def slot_of(self, feature: Any) -> int:
        """Find one slot by its name or its index, or raise an error that suggests a name."""
        schema = self.reader.schema
        if isinstance(feature, Integral) and not isinstance(feature, bool):
            if not 0 <= int(feature) < schema.width:
                raise InputError(f"There is no feature {feature}: the model has {schema.width}.")
            return int(feature)
        if not isinstance(feature, str):
            raise InputError(f"feature must be one feature's name or index, not {feature!r}.")
        if (slot := schema.slot_names.find(feature)) is not None and slot < schema.width:
            return slot
        by_name = {name: slot for slot, name in schema.assembled_names().items()}
        if (index := find_features([feature], list(by_name))[0]) is not None:
            return list(by_name.values())[index]
        if feature in schema.names:
            first = self.slot_name(int(schema.slot_names.starts[schema.names.index(feature)]))
            raise InputError(f"'{feature}' is a vector. Name one of its slots, such as '{first}'.")
        some = ", ".join(islice(map(self.slot_name, range(schema.width)), 20))
        hint = nearest(feature, by_name) or f" It has: {some[:300]}."
        raise InputError(f"The model has no feature '{feature}'.{hint}")

    def read(self, slot: int, values: Any) -> pa.Array:
        """Convert a user's values as a column of them would be, to strings or floats."""
        schema, name = self.reader.schema, self.slot_name(slot)
        if not pd.api.types.is_list_like(values) or not (cells := list(values)):
            raise InputError(f"values must be a list of one or more values, not {values!r}.")
        if words := schema.nominal.get(slot):
            if unknown := [cell for cell in cells if isinstance(cell, str) and cell not in words]:
                hint = nearest(unknown[0], words)
                raise InputError(f"Feature '{name}' has no category {unknown[0]!r}.{hint}")
            cells = [words.index(cell) if isinstance(cell, str) else cell for cell in cells]
        column, array = typed_column(name, pd.Series(cells).infer_objects())
        if cast := self.reader.cast(slot, column):
            array = cast(array)
        if slot in schema.text_slots:
            return array
        numbers = to_floats(array)
        if schema.kind_of(slot) is Kind.FLOAT:
            numbers = numbers.astype(np.float32).astype(float)
        return pa.array(numbers, from_pandas=True)

    def shown(self, slot: int, values: pa.Array) -> pd.Series:
        """Return a slot's strings or floats in the type that training had."""
        schema, kind = self.reader.schema, self.reader.schema.kind_of(slot)
        if kind is Kind.TEXT:
            return pd.Series(values.to_pylist(), dtype=object)
        numbers = to_floats(values)
        words = [False, True] if kind is Kind.BOOLEAN else schema.nominal.get(slot, [])
        if by_code := dict[Any, Any](enumerate(words)):
            codes = pa.array(numbers, from_pandas=True).to_pylist()
            return pd.Series([by_code.get(code, code) for code in codes], dtype=object)
        if kind not in (*TIMES, Kind.INTERVAL):
            return pd.Series(numbers)
        unit = "timedelta64[us]" if kind is Kind.INTERVAL else "datetime64[us]"
        times = pd.Series(np.rint(numbers * 1e6).astype(unit))
        if kind is Kind.TIMESTAMP:
            return times.dt.tz_localize("UTC").dt.tz_convert(schema.time_zone)
        return times

    @cached_property
    def _wholes(self) -> dict[int, str]:
        """The names of the vectors that are one feature, by their first slots."""
        schema = self.reader.schema
        if len(schema.widths) < 2:
            return {}
        starts, named = schema.slot_names.starts.tolist(), schema.vector_names
        vectors = (i for i, width in enumerate(schema.widths) if width > 1 and i not in named)
        return {starts[index]: schema.names[index] for index in vectors}

    @cached_property
    def _named_slots(self) -> dict[int, str]:
        return self.reader.schema.assembled_names() if self.reader.schema.vector_names else {}
