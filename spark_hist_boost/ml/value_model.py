"""A model of trees whose only output is a number."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import Vector
from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, DoubleType

from spark_hist_boost.losses.elementary import exp_of
from spark_hist_boost.ml.scoring import Outputs, Scoring
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.ml.tree_model import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Portable, Task


class ValueModel(TreeModel):
    def __init__(
        self,
        ensemble: Ensemble,
        space: InputSchema,
        summary: TrainingSummary | None = None,
        task: Task = "regression",
    ) -> None:
        super().__init__(ensemble, space, summary)
        self._kind = task
        self._outputs = partial(_outputs, task in LOGARITHMIC)

    def predict(self, value: Vector | Sequence[Any]) -> float:
        return float(self._outputs(self._row_scores(value))["prediction"][0])

    def _task(self) -> Task:
        return self._kind

    def _local_outputs(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"predictionCol": self._outputs(scores)["prediction"]}

    def _transform(self, dataset: DataFrame) -> DataFrame:
        types: dict[str, DataType] = {"prediction": DoubleType()}
        scoring = Scoring(self._reader, self._scores, self._outputs, types, self._vectors())
        return scoring.transform(dataset, self, lambda out: {"predictionCol": (out.prediction, {})})

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        state, table = super()._state()
        return state | {"task": self._kind}, table

    @classmethod
    def _of_saved(cls, state: dict[str, Any], ensemble: Ensemble, space: InputSchema) -> Self:
        if (task := state.get("task", "regression")) not in get_args(Task):
            raise ValueError(f"its task is {task!r}")
        return cls(ensemble, space, task=task)

    @classmethod
    def _of_portable(cls, found: Portable, space: InputSchema, labels: list) -> Self:
        return cls(found.ensemble, space, task=found.task)


def _outputs(logarithmic: bool, scores: np.ndarray) -> Outputs:
    return {"prediction": exp_of(scores[0]) if logarithmic else scores[0]}
