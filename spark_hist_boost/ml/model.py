"""What every model has: its features, its summary, and a step from features to scores."""

import warnings
from collections.abc import Callable, Sequence, Sized
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.sql import DataFrame, Row, SparkSession

from spark_hist_boost.data.features import Features, to_floats
from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.classes import OUTPUT_TYPES, Classes
from spark_hist_boost.ml.columns import is_distributed
from spark_hist_boost.ml.params import ClassParams, ColumnParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.scoring import Outputs, Scoring, Vectors, checked_offsets
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.serving import local
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.schema import NUMBERS, InputSchema, Kind
from spark_hist_boost.serving.zones import to_instants


class Fitted(ColumnParams, Saveable):
    _scores: Callable[[Features], np.ndarray]  # refers to nothing but what an executor needs

    def __init__(self, space: InputSchema, summary: TrainingSummary | None) -> None:
        super().__init__()
        self._reader, self._summary = FeatureReader(space), summary

    @property
    def _space(self) -> InputSchema:
        return self._reader.schema

    @property
    def numFeatures(self) -> int:
        return self._space.width

    @property
    def featureNames(self) -> list[str]:
        return [self._space.name_of(slot) for slot in range(self.numFeatures)]

    @property
    def textFeatures(self) -> list[str]:
        """The features that were strings in training."""
        return [self._space.name_of(slot) for slot in self._space.text_slots]

    @property
    def hasSummary(self) -> bool:
        """False for a loaded model."""
        return self._summary is not None

    @property
    def summary(self) -> TrainingSummary:
        if self._summary is None:
            raise RuntimeError("A loaded model has no training summary.")
        return self._summary

    def scoreLocal(self, data: pd.DataFrame | np.ndarray) -> dict[str, np.ndarray]:
        """`transform` without Spark: an array for each output column, with a row for each row."""
        features = self._read_local(data)
        outputs = self._local_outputs(self._scores(features) + self._local_offsets(data))
        outputs |= {param: own(features).to_numpy() for param, own in self._vectors().items()}
        return {name: array for param, array in outputs.items() if (name := self._value(param))}

    def _read_local(self, data: Any) -> Features:
        """What `scoreLocal` takes, as the features of training."""
        if is_distributed(data):
            raise InputError("This takes a pandas DataFrame. For one of Spark's, use transform.")
        if isinstance(data, list) and data and isinstance(data[0], Row):
            rows = list(map(self._collected, data))
            data = pd.DataFrame(rows, dtype=object) if isinstance(rows[0], dict) else rows
        if isinstance(data, pd.DataFrame):
            self._warn_of_sessions_zone(data)
        names, vectors = self._value("featuresCols"), self._value("featuresCol")
        return local.read_rows(self._reader, data, names, vectors)

    def _read_row(self, value: Vector | Sequence[Any]) -> Features:
        if is_distributed(value) or not isinstance(value, Sized) or getattr(value, "ndim", 1) != 1:
            raise InputError(
                f"This takes one row, not a {type(value).__name__}. For many rows use scoreLocal, "
                "or transform in Spark."
            )
        if isinstance(value, Row):
            value = self._collected(value)
        if local.has_names(value, self._space):
            return self._read_local(local.as_one_row(value))
        return local.read_row(self._reader, value)

    def _warn_of_sessions_zone(self, frame: pd.DataFrame) -> None:
        """`toPandas` writes instants in its session's zone, and the frame does not say which."""
        schema = self._space
        slots = [slot for slot, kind in schema.typed_slots.items() if kind is Kind.TIMESTAMP]
        if not slots or not (spark := SparkSession.getActiveSession()):
            return
        zone = spark.conf.get("spark.sql.session.timeZone") or schema.time_zone
        for values in local.find_columns(frame, list(map(schema.name_of, slots))):
            if values is not None and pd.api.types.is_datetime64_dtype(values):
                times = to_floats(pa.array(values))
                ours, theirs = (to_instants(times, own)[0] for own in (schema.time_zone, zone))
                if not np.array_equal(ours, theirs, equal_nan=True):
                    warnings.warn(
                        f"'{values.name}' has no zone, so it is read in {schema.time_zone}, as in "
                        f"training. If toPandas() wrote it in {zone}, add that with tz_localize.",
                        stacklevel=4,
                    )

    def _collected(self, row: Row) -> Any:
        """PySpark shows a Row's instants in this process's zone, whatever the session's is."""
        names, schema = getattr(row, "__fields__", None), self._space
        by_name = names and schema.names and not set(names).isdisjoint(schema.names)
        instants = [slot for slot, kind in schema.typed_slots.items() if kind is Kind.TIMESTAMP]
        zoned = set(map(schema.name_of, instants) if by_name else instants)
        cells = {
            key: own.astimezone(UTC) if key in zoned and isinstance(own, datetime) else own
            for key, own in (row.asDict().items() if by_name else enumerate(row))
        }
        return cells if by_name else list(cells.values())

    def _local_offsets(self, data: pd.DataFrame | np.ndarray) -> np.ndarray | float:
        if not (name := self._value("offsetCol")):
            return 0.0
        frame = local.as_frame(data)
        found = local.find_columns(frame, [name])[0] if isinstance(frame, pd.DataFrame) else None
        if found is None:
            raise InputError(f"The data has no column '{name}' (offsetCol).")
        column, values = local.typed(name, found)
        if column.kind not in (*NUMBERS, Kind.NULL):
            raise InputError(f"Offset column '{name}' is {column.type_in_words}, not numeric.")
        return checked_offsets(values, name)

    def _row_scores(self, value: Vector | Sequence[Any]) -> np.ndarray:
        if name := self._value("offsetCol"):
            raise InputError(
                f"The model adds column '{name}' (offsetCol) to its score, and a row of features "
                "has no offset. Use transform or scoreLocal, or setOffsetCol(None) to add none."
            )
        return self._scores(self._read_row(value))

    def _local_outputs(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """By their params."""
        raise NotImplementedError

    def _vectors(self) -> Vectors:
        return {}

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        return {"features": self._space.to_state()}, None


class FittedClassifier(Fitted, ClassParams):
    _classes: Classes

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the probability vector."""
        return list(self._classes.labels)

    @property
    def trainedClasses(self) -> list[Label]:
        """Those that had rows."""
        return [self._classes.labels[place] for place in self._classes.trained]

    @property
    def numClasses(self) -> int:
        return len(self._classes.labels)

    def predict(self, value: Vector | Sequence[Any]) -> float:
        return float(self._score_row(value, "prediction"))

    def predictRaw(self, value: Vector | Sequence[Any]) -> DenseVector:
        return DenseVector(self._score_row(value, "margins"))

    def predictProbability(self, value: Vector | Sequence[Any]) -> DenseVector:
        return DenseVector(self._score_row(value, "probabilities"))

    def _score_row(self, value: Vector | Sequence[Any], output: str) -> Any:
        return self._outputs()(self._row_scores(value))[output][0]

    def _outputs(self) -> Callable[[np.ndarray], Outputs]:
        thresholds = self._thresholds(self.numClasses, self._classes.trained)
        return partial(self._classes.outputs, thresholds=thresholds)

    def _local_outputs(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self._outputs()(scores)
        return {
            "rawPredictionCol": outputs["margins"],
            "probabilityCol": outputs["probabilities"],
            "predictionCol": outputs["prediction"],
            "predictedLabelCol": np.array(self.classes)[outputs["place"].astype(int)],
        }

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scoring = Scoring(
            self._reader, self._scores, self._outputs(), OUTPUT_TYPES, self._vectors()
        )
        return scoring.transform(dataset, self, self._classes.columns)

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        state, table = super()._state()
        return state | {"classes": asdict(self._classes)}, table
