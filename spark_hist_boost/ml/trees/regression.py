"""Boosted trees for a numeric label. The losses themselves are in `losses/regression.py`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.regression import RegressionModel, Regressor

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import LabelMean, check_labels, typical_labels
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.stacked import PerTarget, SeveralQuantiles
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.trees.estimator import TreeEstimator
from spark_hist_boost.ml.trees.loss_params import RegressionLossParams
from spark_hist_boost.ml.trees.model import ValueModel
from spark_hist_boost.serving.links import Link, Quantiles, Value, Values
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.formats.portable import LOGARITHMIC, Task
from spark_hist_boost.trees.train.conformal import fit_band
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings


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

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(202).selectExpr("id % 2 as x", "id div 2 + id % 2 * 500 as label")
        >>> estimator = HistBoostRegressor(featuresCols=["x"], lossType="quantile", stepSize=1)
        >>> model = estimator.setQuantileProbabilities([0.1, 0.5, 0.9]).setMaxIter(1).fit(rows)
        >>> model.predictQuantiles([1]).round(-1)
        array([510., 550., 590.])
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

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(4000).selectExpr("id % 2 as x", "id / 40 + id % 2 * 500 as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], coverage=0.8, maxIter=50).fit(rows)
        >>> model.predictInterval([1]).round(-1)
        array([510., 590.])
        """
        lack = "The model has no intervals. Fit with coverage, such as 0.9."
        return self._predict_vector(value, "interval", lack)


class HistBoostRegressor(TreeEstimator, RegressionLossParams, Regressor):
    """Gradient-boosted trees for a numeric label, or for a vector of several targets.

    Features may be missing or categorical. `coverage` adds an interval to each prediction.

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
    _takes_targets = True
    _model_class = HistBoostRegressionModel

    def _tree_settings(self) -> TreeSettings:
        self._link_for(0)  # This validates the quantiles before any row is read.
        return super()._tree_settings()

    def _build_objective(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        for param in "quantileProbabilities", "coverage":
            if source.schema.targets and self._value(param):
                raise InputError(
                    f"{param} needs one target, but label column '{source.label.field.name}' "
                    "holds vectors. Fit each target by itself."
                )
        loss: Loss = self._loss()
        link, user = self._link_for(source.schema.targets), f"lossType='{loss.name}'"
        check_labels(stats.labels, loss.refused_labels, source.schema.label_column, user)
        self._check_initial_link(link)
        self._warn_of_unused_alpha(loss)
        if isinstance(link, Quantiles):
            loss = SeveralQuantiles.of(link.probabilities, link.predicted)
        elif isinstance(link, Values):
            loss = PerTarget.of(loss, link.count)
        if function := self._loss_function():
            typical = typical_labels(stats.labels)
            loss = PythonLoss(function, loss).probed(typical, source.schema.targets or 1)
        return Objective.of_numbers(loss, rows, stats, prior)

    def _calibrates(self) -> bool:
        return bool(self._value("coverage"))

    def _calibrated(
        self, holdout: Holdout, settings: TreeSettings, objective: Objective
    ) -> tuple[Objective, Band | None]:
        return objective, fit_band(holdout, settings, objective.loss, self._value("coverage"))

    def _model_link(self, source: TrainingInput, stats: DatasetStats, loss: Loss) -> Link:
        link = self._link_for(source.schema.targets)
        return replace(link, names=source.target_names) if isinstance(link, Values) else link

    def _link_for(self, targets: int) -> Link:
        """Return what the model's scores will mean."""
        task, levels = cast(Task, self._loss().task), self._value("quantileProbabilities")
        if not levels:
            return Values(targets, task) if targets else Value(task)
        if self._value("lossType") != "quantile":
            raise InputError("quantileProbabilities needs lossType='quantile'.")
        wanted = self._value("alpha") if self.isSet("alpha") else 0.5
        if self.isSet("alpha") and wanted not in levels:
            raise InputError(
                f"alpha={wanted} picks the prediction among quantileProbabilities, and is not "
                f"one of {levels}. Add it there, or unset it."
            )
        distances = [round(abs(level - wanted), 12) for level in levels]
        return Quantiles(levels, distances.index(min(distances)))

    def _check_initial_link(self, link: Link) -> None:
        """Refuse to add scores to an initial model's that mean something else."""
        if self._initial_model is None:
            return
        had = self._initial_model._link
        if had.is_logarithmic != link.is_logarithmic:
            negation = "" if had.is_logarithmic else "not "
            raise InputError(
                f"The initial model's scores are {negation}logarithms, so "
                f"lossType must {negation}be {', '.join(LOGARITHMIC)}."
            )
        if (was := _in_words(had)) != (wanted := _in_words(link)):
            raise InputError(f"The initial model predicts {was}, but this fit is for {wanted}.")

    def _warn_of_unused_alpha(self, loss: Loss) -> None:
        """Warn XGBoost's users, to whom `alpha` is the L1 penalty."""
        users = {name for name, kind in self._regression_losses().items() if "level" in vars(kind)}
        if self.isSet("alpha") and users.isdisjoint(use.name for use in [loss, *self._metrics()]):
            message = "alpha is the quantile, and is not used here. The L1 penalty is regAlpha."
            warnings.warn(message, stacklevel=2)


def _in_words(link: Link) -> str:
    if isinstance(link, Quantiles):
        return f"the quantiles {list(link.probabilities)}"
    return f"a vector of {link.count} targets" if isinstance(link, Values) else "one number"
