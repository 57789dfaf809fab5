"""A model of trees whose only output is a number.

What the models of trees share.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, SparseVector, Vector
from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, DoubleType

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.elementary import exp_of
from spark_hist_boost.ml.exchange import Exchangeable
from spark_hist_boost.ml.fitting import TrainingSummary
from spark_hist_boost.ml.transform import Scoring, Vectors
from spark_hist_boost.ml.tree_params import TreeParams
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.outputs import Contributions, Outputs, leaf_vectors
from spark_hist_boost.serving.schema import TIMES, InputSchema
from spark_hist_boost.trees.model.describe import (
    Svg,
    debug_lines,
    draw,
    importance_table,
    trees_table,
)
from spark_hist_boost.trees.model.ensemble import NODE_SCHEMA, Conventions, Ensemble
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Portable, Task
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer
from spark_hist_boost.trees.train.validation import MetricHistory


class TreeModel(Exchangeable, TreeParams):
    def __init__(
        self, ensemble: Ensemble, space: InputSchema, summary: TrainingSummary | None = None
    ) -> None:
        super().__init__(space, summary)
        self._ensemble, self._predictor = ensemble, Predictor.of(ensemble)
        self._scores = self._predictor.scores
        times = (slot for slot, kind in space.typed_slots.items() if kind in TIMES)
        thresholds = {slot: ensemble.thresholds_of(slot) for slot in times}
        self._reader = FeatureReader(space, ensemble.vocabularies, thresholds)
        self._validation = MetricHistory()
        if summary is not None:
            self._validation = MetricHistory(summary.metricHistory, summary.bestIteration)

    @property
    def metricHistory(self) -> dict[str, list[float]]:
        """By name: each validation metric before any tree, and then after each iteration."""
        return {name: list(values) for name, values in self._validation.values.items()}

    @property
    def bestIteration(self) -> int | None:
        """After how many iterations the first metric was best. None without validation rows."""
        return self._validation.best_iteration

    @property
    def getNumTrees(self) -> int:
        """A property, as in MLlib."""
        return len(self._ensemble.roots)

    @property
    def totalNumNodes(self) -> int:
        return len(self._ensemble.nodes)

    @property
    def textCategories(self) -> dict[str, list[str]]:
        """By feature: the strings that the model tells apart. Others count as missing."""
        known = self._ensemble.vocabularies
        slots = (slot for slot in self._space.text_slots if slot in known)
        return {self._space.name_of(slot): known[slot].to_pylist() for slot in slots}

    @property
    def featureImportances(self) -> SparseVector:
        """Each feature's share of the total gain."""
        gains = self._ensemble.gain_by_feature()
        total = sum(gains.values())
        return SparseVector(self.numFeatures, {slot: gain / total for slot, gain in gains.items()})

    @property
    def toDebugString(self) -> str:
        scores = f"  Initial scores: {self._ensemble.initial_scores.tolist()}"
        return "\n".join([repr(self), scores, *debug_lines(self.treesToPandas())]) + "\n"

    def treesToPandas(self) -> pd.DataFrame:
        """A row for each node, tree after tree, in preorder."""
        return trees_table(self._ensemble, self._space.name_of)

    def importancesToPandas(self) -> pd.DataFrame:
        """Each used feature's total gain, cover and count of splits, by falling gain."""
        return importance_table(self.treesToPandas())

    def drawTree(self, tree: int = 0) -> Svg:
        """SVG text, which a notebook shows as a picture."""
        if tree not in range(self.getNumTrees):
            raise InputError(
                f"There is no tree {tree!r}: the model has {self.getNumTrees}, from 0."
            )
        trees = self.treesToPandas()
        return draw(trees[trees["tree"] == tree])

    def predictLeaf(self, value: Vector | Sequence[Any]) -> DenseVector:
        """The leaf that the row reaches in each tree, counted in preorder."""
        return DenseVector(self._predictor.leaves(self._read_row(value))[:, 0])

    def _score_blocks(self) -> tuple[int, list[int]]:
        """As `Contributions` has them."""
        return 1, [0]

    def _vectors(self) -> Vectors:
        vectors: Vectors = {}
        if self._value("leafCol"):
            vectors["leafCol"] = partial(leaf_vectors, self._predictor)
        if self._value("contributionCol"):
            explainer = Explainer.of(self._ensemble, self._predictor)
            vectors["contributionCol"] = Contributions(
                explainer, self.numFeatures, *self._score_blocks()
            )
        return vectors

    def __repr__(self) -> str:
        name, trees, features = type(self).__name__, self.getNumTrees, self.numFeatures
        return f"{name}: uid={self.uid}, numTrees={trees}, numFeatures={features}"

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        ensemble = self._ensemble
        state = {
            "initialScores": ensemble.initial_scores.tolist(),
            "vocabularies": {
                str(s): words.to_pylist() for s, words in ensemble.vocabularies.items()
            },
            "conventions": ensemble.conventions.to_state(),
            "nodes": len(ensemble.nodes),
            "validation": asdict(self._validation),
        }
        return super()._state()[0] | state, ensemble.nodes

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        space = InputSchema.from_state(state["features"])
        vocabularies = {int(slot): pa.array(words) for slot, words in state["vocabularies"].items()}
        scores = np.array(state["initialScores"])
        conventions = Conventions.from_state(state.get("conventions", {}))
        ensemble = Ensemble(table.cast(NODE_SCHEMA), scores, vocabularies, conventions)
        if len(table) != state["nodes"] or not ensemble.is_sound(space.width):
            raise ValueError("its nodes do not form the trees that were saved")
        model = cls._of_saved(state, ensemble, space)
        model._validation = MetricHistory(**state.get("validation", {}))
        return model

    @classmethod
    def _of_saved(cls, state: dict[str, Any], ensemble: Ensemble, space: InputSchema) -> Self:
        raise NotImplementedError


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
