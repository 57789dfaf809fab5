"""The base classes of the tree models: inspecting, explaining and truncating an `Ensemble`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from numbers import Integral
from types import SimpleNamespace
from typing import Any, Self, cast

import pandas as pd
from pyspark.ml.linalg import DenseVector, SparseVector, Vector

from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.trees.exchange import Exchangeable
from spark_hist_boost.ml.trees.params import TreeParams
from spark_hist_boost.serving import models
from spark_hist_boost.serving.links import Hazard, Link, Times, Value, Values
from spark_hist_boost.trees.model import describe
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.formats.portable import SURVIVAL, Portable, Task
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.validation import MetricHistory, Validation


class TreeModel(Exchangeable, TreeParams):
    """A fitted ensemble of trees."""

    _model: models.TreeModel
    _model_type = models.TreeModel

    @property
    def chosenParams(self) -> dict[str, Any]:
        """What an automatic fit chose, by param. It is empty if `maxIter` or `stepSize` was set.

        Setting these params on the estimator gives the same trees, without the search.
        """
        return dict(self._model.chosen)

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
        known = self._reader.vocabularies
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

    def truncated(self, n: int) -> Self:
        """Return the model of the first `n` iterations. This model stays as it is.

        Parameters
        ----------
        n : int
            The iterations to keep, from 0 to all. An iteration has a tree for each target, label or
            quantile, or for each class if there are more than two. Those of a warm start's initial
            model count too.

        Returns
        -------
        Self
            The model that a fit would have given had it ended there, with that part of
            `metricHistory` and no `summary`. A random forest averages the trees that it keeps.
            The trees of the intervals, and a survival model's scale, stay as they are.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 16) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=3, stepSize=0.5).fit(rows)
        >>> [model.truncated(n).predict([80]) for n in range(4)]
        [8.0, 12.0, 14.0, 15.0]
        """
        ensemble, history = self._ensemble, self._validation
        total = ensemble.iterations
        if isinstance(n, bool) or not isinstance(n, Integral) or not 0 <= n <= total:
            raise InputError(f"n must be from 0 to the model's {total} iterations, not {n!r}.")
        added, chosen = int(n) - ensemble.earlier_iterations, self.chosenParams
        if "maxIter" in chosen:
            chosen["maxIter"] = max(added, 0)
        tolerance = chosen.get("validationTol", self._value("validationTol"))
        stage = self.copy()
        stage._summary, stage._scorers = None, (None, {}, {})
        stage._setDefault(**chosen)  # An automatic fit's choices are its model's defaults.
        stage._model = replace(
            self._model,
            ensemble=ensemble.truncated(int(n)),
            validation=asdict(_history_until(history, added, tolerance)),
            chosen=chosen,
        )
        return stage._set(maxIter=max(added, 0)) if self.isSet("maxIter") else stage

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
        features = self._local_reader().read_row(value)
        return DenseVector(self._model.predictor.leaves(features)[:, 0])

    def __repr__(self) -> str:
        sizes = f"numTrees={self.getNumTrees}, numFeatures={self.numFeatures}"
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    @property
    def _ensemble(self) -> Ensemble:  # type: ignore[override]
        ensemble = self._model.ensemble  # Format 1 does not say that trees were averaged.
        return ensemble.as_forest if self._value("boostingType") == "rf" else ensemble

    @property
    def _band(self) -> Band | None:
        return self._model.band

    @property
    def _validation(self) -> MetricHistory:
        return MetricHistory(**self._model.validation)


class ValueModel(TreeModel):
    """A tree model that predicts numbers. Its link (`serving/links.py`) says which."""

    def _task(self) -> Task:
        return cast(Value, self._link).task

    def _predict_vector(self, value: Vector | Sequence[Any], output: str, lack: str) -> DenseVector:
        """Return one row's quantiles or interval. `lack` is the error for a model without them."""
        scorer = self._scorer(explaining=False, **{"intervalCol": "", f"{output}Col": output})
        if output not in scorer.link.widths:
            raise InputError(lack)
        return DenseVector(scorer.score_row(value, output))

    @staticmethod
    def _imported_link(imported: Portable, labels: list[Label]) -> Link:
        if imported.task in SURVIVAL:
            return Times(imported.scale) if imported.task == "aft" else Hazard()
        targets = imported.targets
        return Values(targets, imported.task) if targets > 1 else Value(imported.task)


def _history_until(history: MetricHistory, iterations: int, tolerance: float) -> MetricHistory:
    """Return the history that a fit would have had after so many iterations."""
    values = {name: series[: iterations + 1] for name, series in history.values.items()}
    if iterations < 0 or (best := history.best_iteration) is None:
        return MetricHistory()
    if best <= iterations:
        return MetricHistory(values, best)
    # A model does not keep its metrics, but the first one's best value shows which way is better.
    name, series = next(iter(history.values.items()))
    metric = SimpleNamespace(name=name, larger_is_better=series[best] > series[0])
    validation, replayed = Validation([cast(Any, metric)], Fraction(1)), MetricHistory()
    for done, value in enumerate(values[name]):
        replayed.record(validation, TreeSettings(validation_tol=tolerance), done, [value])
    return MetricHistory(values, replayed.best_iteration)
