"""What the classification and regression models share."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import SparseVector

from spark_hist_boost.ml.model import Fitted
from spark_hist_boost.ml.params import TreeParams
from spark_hist_boost.ml.scoring import FeatureSpace
from spark_hist_boost.ml.summary import TrainingSummary
from spark_hist_boost.trees.describe import debug_lines, trees_table
from spark_hist_boost.trees.ensemble import NODE_SCHEMA, Ensemble
from spark_hist_boost.trees.predictor import Predictor


class TreeModel(Fitted, TreeParams):
    def __init__(
        self, ensemble: Ensemble, space: FeatureSpace, summary: TrainingSummary | None = None
    ) -> None:
        super().__init__(space, summary)
        self._ensemble, self._scores = ensemble, Predictor.of(ensemble).scores

    @property
    def getNumTrees(self) -> int:
        """A property, as in MLlib."""
        return len(self._ensemble.roots)

    @property
    def totalNumNodes(self) -> int:
        return len(self._ensemble.nodes)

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
            "nodes": len(ensemble.nodes),
        }
        return super()._state()[0] | state, ensemble.nodes

    @staticmethod
    def _saved_trees(state: dict[str, Any], table: pa.Table) -> tuple[Ensemble, FeatureSpace]:
        space = FeatureSpace(**state["features"])
        vocabularies = {int(slot): pa.array(words) for slot, words in state["vocabularies"].items()}
        ensemble = Ensemble(table.cast(NODE_SCHEMA), np.array(state["initialScores"]), vocabularies)
        if len(table) != state["nodes"] or not ensemble.is_sound(space.width):
            raise ValueError("its nodes do not form the trees that were saved")
        return ensemble, space
