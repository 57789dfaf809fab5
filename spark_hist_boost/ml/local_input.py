"""What a model's caller passes in this process, in the forms that `serving/local.py` reads.

PySpark drops the zone of an instant on both ways out of a DataFrame: `collect` shows it in this
process's zone, and `toPandas` in the session's.
"""

import warnings
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Row, SparkSession

from spark_hist_boost.data.features import to_floats
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import is_distributed
from spark_hist_boost.serving import local
from spark_hist_boost.serving.cells import to_instants
from spark_hist_boost.serving.schema import InputSchema, Kind, find_features


@dataclass(frozen=True)
class LocalInput:
    schema: InputSchema
    columns: list[str] | None  # the model's `featuresCols`
    vectors: str  # and its `featuresCol`

    def rows(self, data: Any) -> Any:
        """A pandas frame if the columns have names, and otherwise rows by position."""
        if is_distributed(data):
            raise InputError("This takes a pandas DataFrame. For one of Spark's, use transform.")
        if isinstance(data, pd.DataFrame):
            self._warn_of_sessions_zone(data)
        elif isinstance(data, list) and data and _keys(data[0]):
            data = list(map(self.row, data))
        return local.as_frame(data)

    def row(self, row: Any) -> Any:
        """A dict if the row's keys name the model's columns, and otherwise its values in order."""
        if is_distributed(row) or not isinstance(row, Sized) or getattr(row, "ndim", 1) != 1:
            raise InputError(
                f"This takes one row, not this {type(row).__name__}. For many rows use "
                "scoreLocal, or transform in Spark."
            )
        if isinstance(row, Mapping) or not ((keys := _keys(row)) or isinstance(row, Row)):
            return row
        by_name = bool(_places((*(self.columns or [self.vectors]), *self.schema.names), keys))
        cells: Any = row
        if isinstance(row, Row):
            instants = _places(self._instant_names, keys) if by_name else self._instant_slots
            cells = (
                own.astimezone(UTC) if place in instants and isinstance(own, datetime) else own
                for place, own in enumerate(row)
            )
        return dict(zip(keys, cells, strict=True)) if by_name else list(cells)

    @cached_property
    def _instant_slots(self) -> list[int]:
        return [slot for slot, kind in self.schema.typed_slots.items() if kind is Kind.TIMESTAMP]

    @cached_property
    def _instant_names(self) -> tuple[str, ...]:
        """Those of training, and the new ones in `featuresCols` that stand for them."""
        trained, given = list(map(self.schema.name_of, self._instant_slots)), self.columns or []
        pairs = zip(self.schema.names, given, strict=False)
        return (*trained, *(new for old, new in pairs if old in trained and old not in given))

    def _warn_of_sessions_zone(self, frame: pd.DataFrame) -> None:
        """Nothing in the frame says whether this session wrote it, or one like training's."""
        if not self._instant_slots or not (spark := SparkSession.getActiveSession()):
            return
        trained = self.schema.time_zone
        zone = spark.conf.get("spark.sql.session.timeZone") or trained
        for values in local.find_columns(frame, self._instant_names):
            if values is not None and pd.api.types.is_datetime64_dtype(values):
                times = to_floats(pa.array(values))
                ours, theirs = (to_instants(times, own)[0] for own in (trained, zone))
                if not np.array_equal(ours, theirs, equal_nan=True):
                    warnings.warn(
                        f"'{values.name}' has no zone, so it is read in {trained}, as in "
                        f"training. If toPandas() wrote it in {zone}, add that with tz_localize.",
                        stacklevel=4,
                    )


@lru_cache(maxsize=8)  # since the rows of a list have the same keys
def _places(names: tuple[str, ...], keys: tuple[str, ...]) -> list[int]:
    return [place for place in find_features(names, keys) if place is not None]


def _keys(row: Any) -> tuple[str, ...]:
    """Of a row that has an order too. A named tuple has `_1` where it lost a column's name."""
    if isinstance(row, pd.Series):
        return tuple(map(str, row.index))
    if isinstance(row, Row):
        return tuple(getattr(row, "__fields__", ()))
    fields = getattr(row, "_fields", ())
    return () if any(own.startswith("_") for own in fields) else fields
