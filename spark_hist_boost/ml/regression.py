"""Boosted trees for a numeric label. The losses themselves are in `losses/regression.py`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.regression import RegressionModel, Regressor

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import LabelMean, refuse_labels
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Loss, PythonLoss
from spark_hist_boost.ml.columns import TrainingInput
from spark_hist_boost.ml.tree_estimator import TreeEstimator
from spark_hist_boost.ml.tree_model import ValueModel
from spark_hist_boost.ml.tree_params import RegressionLossParams
from spark_hist_boost.serving.links import Value
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Task
from spark_hist_boost.trees.train.objective import Objective


class HistBoostRegressionModel(ValueModel, RegressionLossParams, RegressionModel):
    """The model that `HistBoostRegressor` fits.

    `transform` adds the column `prediction` to a DataFrame. `scoreLocal` and `predict` give the
    same numbers without Spark.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRegressor
    >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 10, 30) as label")
    >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
    >>> model.transform(rows).first()
    Row(x=0, label=10, prediction=10.0)
    """

    def predictQuantiles(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Predict one row's quantiles, with a model that was fitted with `quantileProbabilities`.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`.

        Returns
        -------
        DenseVector
            A quantile for each of `quantileProbabilities`, in ascending order.
        """
        lack = "The model has no quantiles. Fit with lossType='quantile' and quantileProbabilities."
        return self._predict_vector(value, "quantiles", lack)

    def predictInterval(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Predict one row's interval, with a model that was fitted with `coverage`.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`.

        Returns
        -------
        DenseVector
            The low end and the high end.
        """
        lack = "The model has no intervals. Fit with coverage, such as 0.9."
        return self._predict_vector(value, "interval", lack)


class HistBoostRegressor(TreeEstimator, RegressionLossParams, Regressor):
    """Gradient-boosted trees for a numeric label. Features may be missing or categorical.

    Parameters
    ----------
    **params
        Any of the params that `explainParams()` lists. Most fits set `featuresCols` (or
        `featuresCol`) and `labelCol`, and tune `maxIter`, `stepSize` and `maxLeaves`. `lossType`
        chooses what is predicted, such as a mean, a quantile or a count's rate.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostRegressor
    >>> rows = spark.range(100).selectExpr("id as age", "if(id < 50, 1, 3) as visits")
    >>> estimator = HistBoostRegressor(featuresCols=["age"], labelCol="visits", lossType="poisson")
    >>> round(estimator.fit(rows).predict([70]), 2)
    3.0
    """

    _label_summary = LabelMean
    _model_class = HistBoostRegressionModel

    def _build_objective(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        loss: Loss = self._loss()
        user = f"lossType='{loss.name}'"
        refuse_labels(stats.labels.unusual, loss.refused_labels, source.schema.label_column, user)
        self._check_link(loss)
        self._warn_of_unused_alpha(loss)
        if function := self._loss_function():
            loss = PythonLoss(function, loss)
        return Objective.of_numbers(loss, rows, stats, prior)

    def _model_factory(self, source: TrainingInput, stats: DatasetStats) -> Callable[..., Any]:
        return partial(HistBoostRegressionModel, link=Value(cast(Task, self._loss().task)))

    def _check_link(self, loss: Loss) -> None:
        """Refuse to add logarithms to an initial model's plain scores, or the reverse."""
        if self._initial_model is None:
            return
        had_link = self._initial_model._link.is_logarithmic
        if had_link != loss.has_link:
            negation = "" if had_link else "not "
            raise InputError(
                f"The initial model's scores are {negation}logarithms, so "
                f"lossType must {negation}be {', '.join(LOGARITHMIC)}."
            )

    def _warn_of_unused_alpha(self, loss: Loss) -> None:
        """Warn XGBoost's users, to whom `alpha` is the L1 penalty."""
        users = {name for name, kind in self._regression_losses().items() if "level" in vars(kind)}
        if self.isSet("alpha") and users.isdisjoint(use.name for use in [loss, *self._metrics()]):
            message = "alpha is the quantile, and is not used here. The L1 penalty is regAlpha."
            warnings.warn(message, stacklevel=2)
