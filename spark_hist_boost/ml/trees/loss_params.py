"""The params that choose the trees' loss and metrics, and the objects of `losses/` for them."""

from collections.abc import Callable
from typing import Any

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.custom import custom_metric
from spark_hist_boost.losses.loss import Function
from spark_hist_boost.losses.metrics import (
    CLASS_METRICS,
    Metric,
    loss_metric,
    ndcg_metric,
    ndcg_positions,
)
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import RegressionLoss, regression_losses
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.params import (
    StageParams,
    declare_param,
)
from spark_hist_boost.ml.validators import CUSTOM
from spark_hist_boost.spark.functions import Shipped

NDCG = "ndcg@K"  # in a list of metric names, this stands for every K
_LOSS_FUNCTION = (
    "a function of labels and scores that returns gradients, hessians and, if it can, losses"
)


def regression_metrics(losses: dict[str, RegressionLoss]) -> dict[str, Metric]:
    """Return the metrics of these losses, by name."""
    return {metric.name: metric for metric in map(loss_metric, losses.values())}


def name_of_function(function: Any) -> str:
    """Return what the metric of a user's function is called."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else CUSTOM


def is_among(name: str, names: list[str]) -> bool:
    """Return whether a metric's name is in the list, or is an NDCG that the list allows."""
    return name != NDCG and (name in names or (NDCG in names and ndcg_positions(name) is not None))


def declare_metric_param(names: Callable[[], list[str]], default: str) -> Any:
    accepted = ", ".join(map(repr, names()))
    return declare_param(
        None,
        validators.metrics(lambda name: is_among(name, names()), accepted),
        f"What is measured on the validation rows: {accepted}, a function of labels and "
        "predictions that returns each row's loss, or a list of these. Early stopping follows the "
        f"first, so put the one that you care about there. The default is {default}.",
    )


class LossParams(StageParams):
    """The reading of `lossType` and `metricName`, either of which may hold a Python function."""

    def _loss_function(self) -> Function | None:
        return self._function(self._value("lossType"), "lossType")

    def _metrics_by(self, default: str, look_up: Callable[[str], Metric]) -> list[Metric]:
        """Return the metrics in `metricName`, in order and with distinct names."""
        wanted = self._value("metricName") or default
        metrics: dict[str, Metric] = {}
        for item in wanted if isinstance(wanted, list) else [wanted]:
            if function := self._function(item, "metricName"):
                name = name_of_function(item)
                if name in metrics:
                    name += f"_{len(metrics)}"
                metrics[name] = custom_metric(name, function)
            else:
                metrics.setdefault(item, look_up(item))
        return list(metrics.values())

    def _function(self, value: Any, param: str) -> Function | None:
        if value == CUSTOM:
            raise InputError(f"{param}='{CUSTOM}' only stands for a Python function. Pass that.")
        return Shipped(value, param) if callable(value) else None


class LossShapes(StageParams):
    """The params of the regression losses and their metrics, which the evaluator also has."""

    alpha = declare_param(
        0.9,
        validators.between(0, 1),
        "The quantile that the quantile loss predicts and its metric measures. Use 0.5 for the "
        "median, or 0.9 for a value that 90% of labels stay below. The L1 penalty is regAlpha.",
    )
    huberDelta = declare_param(
        1.0,
        validators.positive,
        "The error, in the label's units, at which the Huber loss and metric turn from squared to "
        "linear. Set it near the largest ordinary error, and lower to give outliers less weight.",
    )
    variancePower = declare_param(
        1.5,
        validators.between(1, 2),
        "The power of the mean that the labels' variance grows with, under the Tweedie loss and "
        "metric. Move it towards 1 for labels like counts, and towards 2 for skewed amounts.",
    )

    def _regression_losses(self) -> dict[str, RegressionLoss]:
        return regression_losses(*map(self._value, ("alpha", "huberDelta", "variancePower")))


class RegressionLossParams(LossParams, LossShapes):
    """The loss and the metrics of a regressor."""

    lossType = declare_param(
        "squared",
        lambda value: validators.name_or_function(*regression_losses())(value),
        f"The loss that training minimises: {', '.join(regression_losses())}, or {_LOSS_FUNCTION}. "
        "Use absolute or huber if the labels have outliers, poisson for counts, gamma for positive "
        "amounts, and tweedie for amounts that are often 0.",
    )
    metricName = declare_metric_param(
        lambda: list(regression_metrics(regression_losses())), "the metric of the loss"
    )

    quantileProbabilities = declare_param(
        None,
        validators.probabilities,
        "With lossType='quantile', fits several quantiles at once, such as [0.1, 0.5, 0.9]. They "
        "never cross. The prediction is the one nearest the median, or alpha if that is set.",
    )
    quantilesCol = declare_param(
        "quantiles",
        validators.text,
        "Output column of the quantiles, as an ascending vector, given quantileProbabilities.",
        scoring=True,
    )
    coverage = declare_param(
        None,
        validators.between(0, 1),
        "Gives each prediction an interval that holds the label with this probability, such as "
        "0.9. It is calibrated on the validation rows, or else on held-out training rows.",
    )
    intervalCol = declare_param(
        "interval",
        validators.text,
        "Output column of the interval, as a vector [low, high], given coverage.",
        scoring=True,
    )

    def _loss(self) -> RegressionLoss:
        """Return the loss of one target. A function in `lossType` stands in for the squared one."""
        name = "squared" if self._loss_function() else self._value("lossType")
        return self._regression_losses()[name]

    def _metrics(self) -> list[Metric]:
        known = regression_metrics(self._regression_losses())
        return self._metrics_by(loss_metric(self._loss()).name, known.__getitem__)


class ClassLossParams(LossParams):
    """The loss, the metrics and the class weights of a classifier."""

    lossType = declare_param(
        "logistic",
        validators.name_or_function("logistic"),
        "The loss that training minimises. The default is the log loss, for any number of classes. "
        f"For another, such as the focal loss, pass {_LOSS_FUNCTION}.",
    )
    metricName = declare_metric_param(lambda: list(CLASS_METRICS), "logloss")
    classWeights = declare_param(
        None,
        validators.class_weights,
        "Multiplies each training row's weight by a factor for its class: a dict by label, a list "
        "in the order of the classes, or 'balanced', which gives every class the same total. Set "
        "it if missing a rare class costs more. It shifts the predicted probabilities.",
    )

    def _metrics(self) -> list[Metric]:
        return self._metrics_by("logloss", CLASS_METRICS.__getitem__)


class RankingLossParams(LossParams):
    """The queries, the loss and the metrics of a ranker."""

    groupCol = declare_param(
        "group",
        validators.text,
        "The column of query ids, of any type. Rows are ranked only against rows with the same id.",
    )
    maxPosition = declare_param(
        LambdaRank.positions,
        validators.whole(1),
        "Training improves the NDCG of this many top positions in each query. Set it a little "
        "above the number of results that you show.",
    )
    metricName = declare_metric_param(lambda: [NDCG], "ndcg@10")

    def _metrics(self) -> list[Metric]:
        return self._metrics_by("ndcg@10", ndcg_metric)
