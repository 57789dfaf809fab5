"""The params that choose losses and metrics, and what they stand for."""

from collections.abc import Callable
from typing import Any

from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.loss import Function, Loss
from spark_hist_boost.losses.metrics import (
    CLASS_METRICS,
    Metric,
    custom_metric,
    loss_metric,
    ndcg_metric,
    ndcg_positions,
)
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import regression_losses
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.params import StageParams, setting
from spark_hist_boost.ml.validators import CUSTOM
from spark_hist_boost.spark.functions import Shipped

_LOSSES = regression_losses(0.5, 1.0, 1.5)
NUMBER_METRICS = [loss_metric(loss).name for loss in _LOSSES.values()]
NDCG = "ndcg@K"

_LOSS_FUNCTION = "a function of labels and scores that returns gradients and hessians"


def is_among(name: str, names: list[str]) -> bool:
    return name != NDCG and (name in names or (NDCG in names and ndcg_positions(name) is not None))


def _metric_setting(names: list[str], default: str) -> Any:
    accepted = ", ".join(map(repr, names))
    return setting(
        None,
        validators.metrics(lambda name: is_among(name, names), accepted),
        f"of the validation rows: {accepted}, a function of labels and predictions that returns "
        f"each row's loss, or a list of these, whose first can stop the fit. Default: {default}",
    )


class LossParams(StageParams):
    def _loss_function(self) -> Function | None:
        return self._function(self._value("lossType"), "lossType")

    def _metrics_by(self, default: str, known: Callable[[str], Metric]) -> list[Metric]:
        wanted = self._value("metricName") or default
        metrics: dict[str, Metric] = {}
        for item in wanted if isinstance(wanted, list) else [wanted]:
            if function := self._function(item, "metricName"):
                name = getattr(item, "__name__", "")
                name = name if name.isidentifier() else CUSTOM
                name += f"_{len(metrics)}" * (name in metrics)
                metrics[name] = custom_metric(name, function)
            else:
                metrics.setdefault(item, known(item))
        return list(metrics.values())

    def _function(self, value: Any, param: str) -> Function | None:
        if value == CUSTOM:
            raise InputError(f"{param}='{CUSTOM}' only stands for a Python function. Pass that.")
        return Shipped(value, param) if callable(value) else None


class LossShapes(StageParams):
    alpha = setting(0.9, validators.between(0, 1), "the quantile, for the loss and the metric")
    huberDelta = setting(1.0, validators.positive, "the error from which Huber's loss is linear")
    variancePower = setting(1.5, validators.between(1, 2), "of the Tweedie loss and deviance")

    def _regression_losses(self) -> dict[str, Loss]:
        return regression_losses(*map(self._value, ("alpha", "huberDelta", "variancePower")))


class RegressionLossParams(LossParams, LossShapes):
    lossType = setting(
        "squared",
        validators.name_or_function(*_LOSSES),
        f"{', '.join(_LOSSES)}, or {_LOSS_FUNCTION}",
    )
    metricName = _metric_setting(NUMBER_METRICS, "that of the loss")

    def _loss(self) -> Loss:
        """For a function, the loss that is reported."""
        return self._regression_losses()[
            "squared" if self._loss_function() else self._value("lossType")
        ]

    def _metrics(self) -> list[Metric]:
        known = {
            (own := loss_metric(loss)).name: own for loss in self._regression_losses().values()
        }
        return self._metrics_by(loss_metric(self._loss()).name, known.__getitem__)


class ClassLossParams(LossParams):
    lossType = setting(
        "logistic", validators.name_or_function("logistic"), f"logistic, or {_LOSS_FUNCTION}"
    )
    metricName = _metric_setting(list(CLASS_METRICS), "logloss")
    classWeights = setting(
        None,
        validators.class_weights,
        "factors of the training rows' weights: a dict by label, a list in the order of the "
        "classes, or 'balanced', which gives every class the same total",
    )

    def _metrics(self) -> list[Metric]:
        return self._metrics_by("logloss", CLASS_METRICS.__getitem__)


class RankingLossParams(LossParams):
    groupCol = setting("group", validators.text, "column of query ids, of any type")
    maxPosition = setting(
        LambdaRank.positions, validators.whole(1), "the k of the NDCG@k that training improves"
    )
    metricName = _metric_setting([NDCG], "ndcg@10")

    def _metrics(self) -> list[Metric]:
        return self._metrics_by("ndcg@10", ndcg_metric)
