"""A tree model's methods for exporting to LightGBM and XGBoost, and for importing from them.

`trees/model/formats/` reads and writes the files. This module adds what those know nothing of: the
model classes, and the params that change a prediction. Neither library is imported.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

import spark_hist_boost
from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.model import Fitted
from spark_hist_boost.serving.links import Link, Times
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model.ensemble import Ensemble, Growth
from spark_hist_boost.trees.model.formats.export_input import LIMITATIONS, ExportInput, refuse
from spark_hist_boost.trees.model.formats.lightgbm import from_lightgbm, to_lightgbm
from spark_hist_boost.trees.model.formats.portable import SURVIVAL, Portable, Task
from spark_hist_boost.trees.model.formats.xgboost_export import to_xgboost
from spark_hist_boost.trees.model.formats.xgboost_import import from_xgboost

_MODEL_BY_TASK = {
    "binary": "HistBoostClassificationModel",
    "multiclass": "HistBoostClassificationModel",
    "ranking": "HistBoostRankingModel",
    "aft": "HistBoostSurvivalModel",
    "cox": "HistBoostSurvivalModel",
}


class Exchangeable(Fitted):
    """A model whose trees can be exported and imported."""

    _ensemble: Ensemble

    def toLightGBM(self, *, accept: str | Sequence[str] = ()) -> str:
        """Export the model in LightGBM's text format.

        Parameters
        ----------
        accept : str or list of str, optional
            What the export may lose: "offsetCol", "thresholds", "intervalCol", "quantilesCol",
            "order", "precision", "missing" or "codes". Where the format cannot hold the model,
            the error names what to list here.

        Returns
        -------
        str
            The content of a model file.

        Examples
        --------
        >>> import lightgbm
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> lightgbm.Booster(model_str=model.toLightGBM()).predict(model.toExportInput({"x": 80}))
        array([10.])
        """
        return to_lightgbm(self._portable(), self._accepted(accept))

    def toXGBoost(self, *, missing: float | None = None, accept: str | Sequence[str] = ()) -> str:
        """Export the model in XGBoost's JSON format.

        Parameters
        ----------
        missing : float, optional
            The value as which the export scores whatever XGBoost takes for missing: 0.0 for
            sparse matrices, and NaN for dense ones. The default suits the training rows.
        accept : str or list of str, optional
            What the export may lose, as in `toLightGBM`.

        Returns
        -------
        str
            The content of a `.json` model file.

        Examples
        --------
        >>> import xgboost
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> booster = xgboost.Booster(model_file=bytearray(model.toXGBoost(), "utf-8"))
        >>> booster.inplace_predict(model.toExportInput({"x": 80})).tolist()
        [10.0]
        """
        return to_xgboost(self._portable(), self._accepted(accept), missing)

    def toExportInput(self, frame: Any, *, missing: float | None = None) -> pd.DataFrame:
        """Convert rows to the frame on which both exports give this model's scores.

        Parameters
        ----------
        frame : pandas.DataFrame, or anything else that `scoreLocal` takes
            The rows.
        missing : float, optional
            The value given to `toXGBoost`. Unless it is NaN, that export cannot score every NaN,
            and rows that it would score wrongly are refused.

        Returns
        -------
        pandas.DataFrame
            A column for each feature, in order, of floats or of pandas categories. The parts of
            dates and the target statistics that the trees use follow, such as `when.hour`.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(400).selectExpr("if(id < 200, 'a', 'b') as shop", "id as label")
        >>> model = HistBoostRegressor(featuresCols=["shop"], maxIter=1).fit(rows)
        >>> model.toExportInput([{"shop": "B"}, {"shop": "new"}]).shop.tolist()
        ['b', nan]
        """
        inputs = ExportInput(self._portable())
        self._check_local(frame)
        rows = inputs.frame(self._local_reader().read_rows(frame))
        inputs.check_nan(rows, missing)
        return rows.set_axis(frame.index) if isinstance(frame, pd.DataFrame) else rows

    @property
    def exportedCategories(self) -> dict[str, list]:
        """Lists of categories by feature name. In an array, an export takes an index in these."""
        return ExportInput(self._portable()).category_lists

    @classmethod
    def fromLightGBM(
        cls, text: Any, *, iterations: int | None = None, frame: pd.DataFrame | None = None
    ) -> Self:
        """Import a LightGBM model. Call it on the model class that suits the objective.

        Parameters
        ----------
        text : lightgbm.Booster, lightgbm.LGBMModel, str or bytes
            The model, or the content of its file.
        iterations : int, optional
            The number of iterations to keep. The default is the number that its `predict` uses.
        frame : pandas.DataFrame, optional
            The columns and categories of training, for a model that does not tell them. It needs
            no rows.

        Returns
        -------
        Self
            A model that gives the scores of LightGBM's `predict`.

        Examples
        --------
        >>> from lightgbm import LGBMRegressor
        >>> from spark_hist_boost import HistBoostRegressionModel
        >>> theirs = LGBMRegressor(verbose=-1).fit([[0], [1]] * 50, [0, 10] * 50)
        >>> round(HistBoostRegressionModel.fromLightGBM(theirs).predict([1]), 1)
        10.0
        """
        labels = getattr(text, "classes_", None)
        return cls._imported(lambda kept: from_lightgbm(text, kept, frame), iterations, labels)

    @classmethod
    def fromXGBoost(
        cls,
        text: Any,
        *,
        missing: float | None = None,
        iterations: int | None = None,
        frame: pd.DataFrame | None = None,
    ) -> Self:
        """Import an XGBoost model. Call it on the model class that suits the objective.

        Parameters
        ----------
        text : xgboost.Booster, xgboost.XGBModel, a model of xgboost.spark, str or bytes
            The model, or the content of its JSON file.
        missing : float, optional
            The number that counted as missing in training, beside NaN. A `Booster` and a file do
            not record it.
        iterations : int, optional
            The number of iterations to keep, as in `fromLightGBM`.
        frame : pandas.DataFrame, optional
            The columns and categories of training, as in `fromLightGBM`.

        Returns
        -------
        Self
            A model that gives the scores of XGBoost's `predict`.

        Examples
        --------
        >>> from xgboost import XGBRegressor
        >>> from spark_hist_boost import HistBoostRegressionModel
        >>> theirs = XGBRegressor().fit([[0], [1]] * 50, [0, 10] * 50)
        >>> round(HistBoostRegressionModel.fromXGBoost(theirs).predict([1]), 1)
        10.0
        """
        return cls._imported(lambda kept: from_xgboost(text, kept, frame, missing), iterations)

    @classmethod
    def _imported(
        cls, read: Callable[[int | None], Portable], iterations: int | None, labels: Any = None
    ) -> Self:
        """Construct the model. `read` imports a given number of iterations."""
        imported = read(iterations)
        if imported.ensemble.iterations > 1:
            growth = _growth(imported.ensemble, read(1).ensemble)
            imported = replace(imported, ensemble=replace(imported.ensemble, growth=growth))
        wanted = _MODEL_BY_TASK.get(imported.task, "HistBoostRegressionModel")
        if not issubclass(cls, getattr(spark_hist_boost, wanted)):
            raise InputError(f"This model's task is {imported.task}. Use {wanted}.")
        schema = InputSchema(imported.width, imported.names, imported.text_slots)
        schema = replace(schema, categorical=list(imported.categorical), exact_categories=True)
        labels = [] if labels is None else np.array(labels).tolist()
        model = cls(TreeModel(schema, cls._imported_link(imported, labels), imported.ensemble))
        if imported.task in SURVIVAL:
            model._set(lossType=imported.task)
        return model._set(featuresCols=model.featureNames) if imported.text_slots else model

    @staticmethod
    def _imported_link(imported: Portable, labels: list[Label]) -> Link:
        """Return what imported scores mean. `labels` is empty if the library knew none."""
        raise NotImplementedError

    def _task(self) -> Task:
        raise NotImplementedError

    def _portable(self) -> Portable:
        schema, derived = self._schema, self._ensemble.derived
        width = schema.width + len(derived)
        return Portable(
            self._ensemble,
            self._task(),
            width,
            [derived.name_of(slot, schema.name_of) for slot in range(width if schema.names else 0)],
            schema.text_slots,
            schema.categorical,
            schema.sparse,
            schema.has_missing,
            self._link.scale if isinstance(self._link, Times) else 1.0,
        )

    def _accepted(self, accept: str | Sequence[str]) -> list[str]:
        """Return `accept` as a list. Raise if it lacks something that neither format holds."""
        accept = [accept] if isinstance(accept, str) else accept
        if not isinstance(accept, Sequence) or not set(accept) <= set(LIMITATIONS):
            raise InputError(f"accept must list some of {', '.join(LIMITATIONS)}, not {accept!r}.")
        if name := self._value("offsetCol"):
            fault = f"An export cannot add column '{name}' (offsetCol) to its scores."
            refuse("offsetCol", accept, fault)
        for limitation, fault in self._scorer().link.limitations.items():
            refuse(limitation, accept, fault)
        return list(accept)


def _growth(ensemble: Ensemble, first: Ensemble) -> Growth:
    """Tell how a library grew its trees, from its model of only the `first` iteration."""
    if (bundle := first.iterations) > 1:
        return Growth(bundled_iterations=ensemble.iterations // bundle, bundle=bundle)
    is_averaged = (first.column("value") != ensemble.column("value")[: len(first.nodes)]).any()
    return Growth(forest_iterations=ensemble.iterations if is_averaged else 0)
