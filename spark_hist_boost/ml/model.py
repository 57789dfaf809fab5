"""What every model has: its features, its summary, and a step from features to scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Vector, VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.fitting import TrainingSummary
from spark_hist_boost.ml.local_input import LocalInput
from spark_hist_boost.ml.params import ClassParams, ColumnParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.transform import Scoring, Vectors, checked_offsets
from spark_hist_boost.serving import local
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.outputs import Outputs
from spark_hist_boost.serving.schema import NUMBERS, InputSchema, Kind


class Fitted(ColumnParams, Saveable):
    _scores: Callable[[Features], np.ndarray]  # refers to nothing but what an executor needs

    def __init__(self, space: InputSchema, summary: TrainingSummary | None) -> None:
        super().__init__()
        self._reader, self._summary = FeatureReader(space), summary

    @property
    def _space(self) -> InputSchema:
        return self._reader.schema

    def _amend_schema(self, **fields: Any) -> None:
        """With what only the jobs know of the input, such as how its file was written."""
        self._reader = replace(self._reader, schema=replace(self._space, **fields))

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
        data = self._local_input().rows(data)
        features = self._read_local(data)
        outputs = self._local_outputs(self._scores(features) + self._local_offsets(data))
        outputs |= {param: own(features).to_numpy() for param, own in self._vectors().items()}
        return {name: array for param, array in outputs.items() if (name := self._value(param))}

    def _local_input(self) -> LocalInput:
        return LocalInput(self._space, self._value("featuresCols"), self._value("featuresCol"))

    def _read_local(self, data: Any) -> Features:
        """`data` is what `LocalInput.rows` gives."""
        names, vectors = self._value("featuresCols"), self._value("featuresCol")
        return local.read_rows(self._reader, data, names, vectors)

    def _read_row(self, value: Vector | Sequence[Any]) -> Features:
        row = self._local_input().row(value)
        if isinstance(row, Mapping):
            return self._read_local(local.as_frame(row))
        return local.read_row(self._reader, row)

    def _local_offsets(self, data: pd.DataFrame | np.ndarray) -> np.ndarray | float:
        if not (name := self._value("offsetCol")):
            return 0.0
        found = local.find_columns(data, [name])[0] if isinstance(data, pd.DataFrame) else None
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
        return scoring.transform(dataset, self, partial(_class_columns, self._classes))

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        state, table = super()._state()
        return state | {"classes": asdict(self._classes)}, table


OUTPUT_TYPES: dict[str, types.DataType] = {
    "margins": VectorUDT(),
    "probabilities": VectorUDT(),
    "place": types.DoubleType(),
    "prediction": types.DoubleType(),
}


def _class_columns(classes: Classes, outputs: Column) -> dict[str, tuple[Column, dict]]:
    """Each output param's column and metadata, from a struct of `outputs`."""
    values = {"values": own} if (own := classes.label_attribute.get("vals")) else {}
    ours = {"spark_hist_boost": {"classes": classes.labels, **values}}  # for HistBoostEvaluator
    vector = ours | {"ml_attr": {"num_attrs": len(classes.labels)}}
    nominal = ours | ({"ml_attr": classes.label_attribute} if classes.label_attribute else {})
    labels = sql.lit(classes.labels).cast(f"array<{classes.label_type}>")
    return {
        "rawPredictionCol": (outputs.margins, vector),
        "probabilityCol": (outputs.probabilities, vector),
        "predictionCol": (outputs.prediction, nominal),
        "predictedLabelCol": (labels[outputs.place.cast("int")], {}),
    }
