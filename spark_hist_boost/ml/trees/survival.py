"""Boosted trees for the time until an event. The losses are in `losses/survival.py`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.regression import RegressionModel, Regressor
from pyspark.sql import DataFrame

from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import Targets
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.losses.survival import AFT_METRIC, LEAST_SCALE, SURVIVAL_METRICS, AftLoss
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.params import declare_param
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.trees.estimator import TreeEstimator
from spark_hist_boost.ml.trees.loss_params import LossParams, declare_metric_param
from spark_hist_boost.ml.trees.model import ValueModel
from spark_hist_boost.serving.links import ONLY_HAZARDS, Hazard, Link, Times
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.survival import aft_objective, cox_objective, with_held_out_scale


class SurvivalParams(LossParams):
    """The censoring, the loss, the metrics and the quantiles of a survival regressor."""

    censorCol = declare_param(
        "censor",
        validators.text,
        "The column that is 1 where the event was seen, and 0 where the row was censored: it "
        "lasted longer than the time in labelCol. Booleans work too.",
    )
    lossType = declare_param(
        AftLoss.name,
        validators.one_of(*SURVIVAL_METRICS),
        "'aft' fits log-normal times, and predicts their median and quantiles. 'cox' assumes "
        "proportional hazards, and predicts the hazard ratio. Use it if only the order matters.",
    )
    metricName = declare_metric_param(
        lambda: [*SURVIVAL_METRICS, "concordance"], "the metric of the loss"
    )
    aftScale = declare_param(
        None,
        validators.between(LEAST_SCALE / 2, 1 / LEAST_SCALE),
        "The standard deviation of the time's logarithm about the predicted one, under 'aft'. By "
        "default it is fitted on held-out rows. Set it to an earlier model's scale for the same "
        "trees without those fits.",
    )
    quantileProbabilities = declare_param(
        [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99],
        validators.probabilities,
        "Which quantiles of the time quantilesCol and predictQuantiles give. A fitted model gives "
        "any that you set.",
        scoring=True,
    )
    quantilesCol = declare_param(
        "",
        validators.text,
        "Output column of the time's quantiles under 'aft'. Set it to add the column.",
        scoring=True,
    )

    def _metrics(self) -> list[Metric]:
        loss = self._value("lossType")
        known = {metric.name: metric for metric in SURVIVAL_METRICS[loss]}

        def look_up(name: str) -> Metric:
            if name not in known:
                raise InputError(f"metricName='{name}' needs lossType='{name}', not '{loss}'.")
            return known[name]

        return self._metrics_by(loss, look_up)


class HistBoostSurvivalModel(ValueModel, SurvivalParams, RegressionModel):
    """The model that `HistBoostSurvivalRegressor` fits.

    Its `prediction` is the median time under "aft", and the hazard ratio under "cox".

    Examples
    --------
    >>> from spark_hist_boost import HistBoostSurvivalRegressor
    >>> rows = spark.range(100).selectExpr("id % 2 as x", "10 + 20 * x as label", "1 as censor")
    >>> params = {"featuresCols": ["x"], "maxIter": 2, "stepSize": 1, "aftScale": 0.5}
    >>> model = HistBoostSurvivalRegressor(**params).fit(rows)
    >>> round(model.predict([1]), 2), model.scale
    (30.0, 0.5)
    >>> model.setQuantileProbabilities([0.1, 0.5, 0.9]).predictQuantiles([1]).round(1)
    array([15.8, 30. , 56.9])
    """

    @property
    def scale(self) -> float:
        """The standard deviation of the time's logarithm about that of the prediction."""
        if not isinstance(self._link, Times):
            raise InputError(ONLY_HAZARDS.format("scale"))
        return self._link.scale

    def predictQuantiles(self, value: Vector | Sequence[Any]) -> DenseVector:
        """Predict the quantiles of one row's time. The class has an example.

        Parameters
        ----------
        value : Vector, sequence, dict, Row, named tuple or pandas.Series
            The features, as in `predict`.

        Returns
        -------
        DenseVector
            For each of `quantileProbabilities`, the time by which the event is that likely.
        """
        return self._predict_vector(value, "quantiles", ONLY_HAZARDS.format("quantiles"))


class HistBoostSurvivalRegressor(TreeEstimator, SurvivalParams, Regressor):
    """Gradient-boosted trees for the time until an event, which some rows have not yet had.

    Parameters
    ----------
    **params
        Any of the params that `explainParams()` lists. `labelCol` is the time, and `censorCol` is
        1 where the event was seen and 0 where it was not, as in MLlib. `lossType` is "aft" or
        "cox". The other params are mostly those of `HistBoostRegressor`.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostSurvivalRegressor
    >>> rows = spark.range(200).selectExpr(
    ...     "id % 2 as loyal", "1 + id % 7 + 4 * loyal as months", "months < 10 as left"
    ... )
    >>> columns = {"featuresCols": ["loyal"], "labelCol": "months", "censorCol": "left"}
    >>> model = HistBoostSurvivalRegressor(**columns, lossType="cox", maxIter=20).fit(rows)
    >>> model.predict([1]) < 1 < model.predict([0])
    True
    """

    _label_summary = Targets
    _model_class = HistBoostSurvivalModel

    def _tree_settings(self) -> TreeSettings:
        settings = super()._tree_settings()
        if self._value("lossType") == AftLoss.name:
            return settings
        for param in "aftScale", "quantilesCol":
            if self._value(param):
                raise InputError(ONLY_HAZARDS.format(param))
        if (kind := settings.boosting_type) in ("rf", "dart"):  # They have two sets of scores.
            raise InputError(f"boostingType='{kind}' needs lossType='aft', not 'cox'.")
        return settings

    def _training_input(self, dataset: DataFrame) -> TrainingInput:
        if not self._value("censorCol"):
            raise InputError("censorCol must name the column that says which events were seen.")
        return super()._training_input(dataset)

    def _build_objective(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        loss = self._value("lossType")
        if prior and (had := self._initial_model._link.kind) != loss:
            raise InputError(f"The initial model has lossType='{had}', but this fit has '{loss}'.")
        if loss == AftLoss.name:
            return aft_objective(rows, stats, source.schema, prior, self._value("aftScale"))
        return cox_objective(rows, stats, source.schema, prior)

    def _calibrates(self) -> bool:
        return self._value("lossType") == AftLoss.name and not self._value("aftScale")

    def _calibrated(
        self, holdout: Holdout, settings: TreeSettings, objective: Objective
    ) -> tuple[Objective, Band | None]:
        stopping = self._metrics()[:1] if settings.early_stopping_rounds else [AFT_METRIC]
        objective = with_held_out_scale(holdout, settings, objective, stopping)
        if self._initial_model is not None and not holdout.data.stats.validation_labels:
            # The initial model may have seen the folds, whose errors would then be too small.
            loss = cast(AftLoss, objective.loss)
            scale = max(loss.scale, self._initial_model.scale)
            objective = replace(objective, loss=replace(loss, scale=scale))
        return objective, None

    def _model_link(self, source: TrainingInput, stats: DatasetStats, loss: Loss) -> Link:
        return Times(loss.scale) if isinstance(loss, AftLoss) else Hazard()
