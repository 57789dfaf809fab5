"""The base classes of the tree models: inspecting, explaining and saving an `Ensemble`."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, SparseVector, Vector

from spark_hist_boost.data.derived import Derived
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.exchange import Exchangeable
from spark_hist_boost.ml.fitting import TrainingSummary
from spark_hist_boost.ml.tree_params import TreeParams
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.serving.scorer import Contributions, Explanations, Scorer, leaf_vectors
from spark_hist_boost.trees.model import describe
from spark_hist_boost.trees.model.ensemble import NODE_SCHEMA, Conventions, Ensemble
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Portable, Task
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer
from spark_hist_boost.trees.train.validation import MetricHistory


class TreeModel(Exchangeable, TreeParams):
    """A fitted ensemble of trees."""

    def __init__(
        self, ensemble: Ensemble, schema: InputSchema, summary: TrainingSummary | None = None
    ) -> None:
        super().__init__(schema, summary)
        self._ensemble = ensemble
        self._predictor = Predictor.of(ensemble)
        self._scores = self._predictor.scores
        self._reader = FeatureReader.of_trees(schema, ensemble)
        self._chosen: dict[str, Any] = {}
        self._validation = MetricHistory()
        if summary is not None:
            self._validation = MetricHistory(summary.metricHistory, summary.bestIteration)

    @property
    def chosenParams(self) -> dict[str, Any]:
        """What an automatic fit chose, by param. It is empty if `maxIter` or `stepSize` was set.

        Setting these params on the estimator gives the same trees, without the search.
        """
        return dict(self._chosen)

    @property
    def metricHistory(self) -> dict[str, list[float]]:
        """Each validation metric's values by its name: before any tree, then by iteration."""
        return {name: list(values) for name, values in self._validation.values.items()}

    @property
    def bestIteration(self) -> int | None:
        """The number of iterations after which the first validation metric was best, or None."""
        return self._validation.best_iteration

    @property
    def getNumTrees(self) -> int:
        """The number of trees. It is a property, as in MLlib."""
        return len(self._ensemble.roots)

    @property
    def totalNumNodes(self) -> int:
        """The number of splits and leaves in all trees."""
        return len(self._ensemble.nodes)

    @property
    def textCategories(self) -> dict[str, list[str]]:
        """The strings that the trees know, by feature name. Other strings count as missing."""
        known = self._ensemble.known_categories
        slots = (slot for slot in self._schema.text_slots if slot in known)
        return {self._schema.name_of(slot): known[slot].to_pylist() for slot in slots}

    @property
    def featureImportances(self) -> SparseVector:
        """Each feature's share of the total gain of all splits."""
        gains = self._ensemble.gain_by_feature()
        total = sum(gains.values())
        return SparseVector(self.numFeatures, {slot: gain / total for slot, gain in gains.items()})

    @property
    def toDebugString(self) -> str:
        """The trees as nested conditions, as in MLlib."""
        scores = f"  Initial scores: {self._ensemble.initial_scores.tolist()}"
        return "\n".join([repr(self), scores, *describe.debug_lines(self.treesToPandas())]) + "\n"

    def treesToPandas(self) -> pd.DataFrame:
        """List the nodes of all trees.

        Returns
        -------
        pandas.DataFrame
            A row for each node, tree after tree, in preorder. A split sends a row to the node
            `left` if its `feature` is at most `threshold`, or among `categories`. `missingLeft`
            says where missing values go. A leaf has the feature -1, and adds `value` to the score.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> model.treesToPandas()[["node", "feature", "threshold", "count", "value"]]
           node  feature  threshold  count  value
        0     0        0       49.5    100    0.0
        1     1       -1        NaN     50   -5.0
        2     2       -1        NaN     50    5.0
        >>> model.predictLeaf([80])
        DenseVector([1.0])
        """
        return describe.trees_table(self._ensemble, self._schema.name_of)

    def importancesToPandas(self) -> pd.DataFrame:
        """List the importance of each feature that the trees split on.

        Returns
        -------
        pandas.DataFrame
            `feature`, `featureName`, and the splits' total `gain`, `cover` and `count`, with the
            largest gain first.
        """
        return describe.importance_table(self.treesToPandas(), self._schema.name_of)

    def drawTree(self, tree: int = 0) -> describe.Svg:
        """Draw one tree.

        Parameters
        ----------
        tree : int, default 0
            The tree's number, below `getNumTrees`.

        Returns
        -------
        str
            SVG text, which a notebook shows as a picture.
        """
        if tree not in range(self.getNumTrees):
            raise InputError(
                f"There is no tree {tree!r}: the model has {self.getNumTrees}, from 0."
            )
        trees = self.treesToPandas()
        return describe.draw(trees[trees["tree"] == tree])

    def predictLeaf(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Find the leaves that one row reaches. `treesToPandas` has an example.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`.

        Returns
        -------
        DenseVector
            For each tree, the leaf's number among that tree's leaves, from left to right.
        """
        return DenseVector(self._predictor.leaves(self._local_reader().read_row(value))[:, 0])

    def __repr__(self) -> str:
        sizes = f"numTrees={self.getNumTrees}, numFeatures={self.numFeatures}"
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    def _explanations(self) -> Explanations:
        explanations: dict[str, Any] = {}
        if self._value("leafCol"):
            explanations["leaf"] = partial(leaf_vectors, self._predictor)
        if self._value("contributionCol"):
            explainer = Explainer.of(self._ensemble, self._predictor)
            blocks, scored = self._score_blocks()
            explanations["contribution"] = Contributions(
                explainer, self.numFeatures, blocks, scored
            )
        return explanations

    def _score_blocks(self) -> tuple[int, list[int]]:
        """Return the number of blocks in a vector of contributions, and each output's block."""
        return 1, [0]

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        ensemble = self._ensemble
        state = {
            "initialScores": ensemble.initial_scores.tolist(),
            "vocabularies": {str(s): v.to_pylist() for s, v in ensemble.vocabularies.items()},
            "conventions": ensemble.conventions.to_state(),
            "derived": ensemble.derived.to_state(),
            "nodes": len(ensemble.nodes),
            "validation": asdict(self._validation),
            "chosenParams": self._chosen,
        }
        return super()._state()[0] | state, ensemble.nodes

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        schema = InputSchema.from_state(state["features"])
        vocabularies = {int(slot): pa.array(words) for slot, words in state["vocabularies"].items()}
        scores = np.array(state["initialScores"])
        conventions = Conventions.from_state(state.get("conventions", {}))
        derived = Derived.from_state(state.get("derived", []), schema.width)
        ensemble = Ensemble(table.cast(NODE_SCHEMA), scores, vocabularies, conventions, derived)
        if len(table) != state["nodes"] or not ensemble.is_sound(schema.width):
            raise ValueError("its nodes do not form the trees that were saved")
        model = cls._of_saved(state, ensemble, schema)
        model._validation = MetricHistory(**state.get("validation", {}))
        model._chosen = state.get("chosenParams", {})
        return model

    @classmethod
    def _of_saved(cls, state: dict[str, Any], ensemble: Ensemble, schema: InputSchema) -> Self:
        """Construct the model from loaded trees, and the subclass's own part of `state`."""
        raise NotImplementedError


class ValueModel(TreeModel):
    """A tree model that predicts a number: a regressor or a ranker."""

    def __init__(
        self,
        ensemble: Ensemble,
        schema: InputSchema,
        summary: TrainingSummary | None = None,
        task: Task = "regression",
    ) -> None:
        super().__init__(ensemble, schema, summary)
        self._task_name = task

    def _task(self) -> Task:
        return self._task_name

    def _scorer(self, **fields: Any) -> Scorer:
        return super()._scorer(log_link=self._task_name in LOGARITHMIC, **fields)

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        state, table = super()._state()
        return state | {"task": self._task_name}, table

    @classmethod
    def _of_saved(cls, state: dict[str, Any], ensemble: Ensemble, schema: InputSchema) -> Self:
        if (task := state.get("task", "regression")) not in get_args(Task):
            raise ValueError(f"its task is {task!r}")
        return cls(ensemble, schema, task=task)

    @classmethod
    def _of_portable(cls, imported: Portable, schema: InputSchema, labels: list) -> Self:
        return cls(imported.ensemble, schema, task=imported.task)
