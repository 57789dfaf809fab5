"""Each loss and boosting mode in both libraries' words, with the sets and the metric for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn import metrics

from benchmarks.datasets import Dataset


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[Dataset, np.ndarray], float]
    higher_is_better: bool = False


def _of_labels(name: str, score: Callable[..., float], **named: float) -> Metric:
    return Metric(name, lambda data, predictions: score(data.labels, predictions, **named))


def _huber(labels: np.ndarray, predictions: np.ndarray, delta: float) -> float:
    errors = np.abs(labels - predictions)
    return float(np.mean(np.where(errors < delta, errors**2 / 2, delta * (errors - delta / 2))))


def _ndcg(data: Dataset, scores: np.ndarray) -> float:
    assert data.groups is not None
    queries = (data.groups == group for group in np.unique(data.groups))
    ranked = [(2 ** data.labels[rows] - 1, scores[rows]) for rows in queries if rows.sum() > 1]
    return float(np.mean([metrics.ndcg_score([gains], [own], k=10) for gains, own in ranked]))


AUC = Metric("AUC", lambda data, p: metrics.roc_auc_score(data.labels, p[:, 1]), True)
LOG_LOSS = _of_labels("log loss", metrics.log_loss)
ERROR = Metric("error", lambda data, p: metrics.zero_one_loss(data.labels, p.argmax(axis=1)))
NDCG = Metric("NDCG@10", _ndcg, True)
RMSE = _of_labels("RMSE", metrics.root_mean_squared_error)


@dataclass(frozen=True)
class Objective:
    name: str
    datasets: list[str]
    ours: dict[str, Any] = field(default_factory=dict)
    lightgbm: dict[str, Any] = field(default_factory=dict)
    metric: Metric | None = None

    def metrics(self, data: Dataset) -> list[Metric]:
        usual = {0: [RMSE], 2: [AUC]}.get(data.classes, [LOG_LOSS, ERROR])
        return [self.metric] if self.metric else usual


_NUMBERS = ["california_housing", "bike_sharing"]
_MIXED = ["higgs_sample", "adult", *_NUMBERS]
_CLASSES = ["agaricus", "heart_scale", "flights", "letter", "sparse_text", "titanic", "dense"]
_DELTA = 30.0  # bikes: about the median error

OBJECTIVES = [
    Objective("plain", [*_MIXED, *_CLASSES]),
    Objective("low-precision", [*_MIXED, "letter", "sparse_text"], {"gradientPrecision": "low"}),
    Objective(
        "absolute",
        _NUMBERS,
        {"lossType": "absolute"},
        {"objective": "l1"},
        _of_labels("MAE", metrics.mean_absolute_error),
    ),
    Objective(
        "huber",
        ["bike_sharing"],
        {"lossType": "huber", "huberDelta": _DELTA},
        {"objective": "huber", "alpha": _DELTA},
        _of_labels("Huber loss", _huber, delta=_DELTA),
    ),
    Objective(
        "quantile",
        _NUMBERS,
        {"lossType": "quantile", "alpha": 0.9},
        {"objective": "quantile", "alpha": 0.9},
        _of_labels("pinball loss", metrics.mean_pinball_loss, alpha=0.9),
    ),
    *(
        Objective(
            name,
            sets,
            {"lossType": name},
            {"objective": name},
            _of_labels("deviance", metrics.mean_tweedie_deviance, power=power),
        )
        for name, power, sets in [
            ("poisson", 1, ["bike_sharing"]),
            ("gamma", 2, _NUMBERS),
            ("tweedie", 1.5, ["casual_riders"]),
        ]
    ),
    Objective("ranking", ["lgbm_lambdarank"], metric=NDCG),
    Objective("goss", _MIXED, {"boostingType": "goss"}, {"data_sample_strategy": "goss"}),
    Objective("dart", _MIXED, {"boostingType": "dart"}, {"boosting_type": "dart"}),
    Objective(
        "forest",
        _MIXED,
        {"boostingType": "rf", "subsamplingRate": 0.632, "featureFraction": 0.8},
        {"boosting_type": "rf", "subsample": 0.632, "subsample_freq": 1, "colsample_bytree": 0.8},
    ),
    Objective("balanced", ["adult"], {"classWeights": "balanced"}, {"class_weight": "balanced"}),
    Objective(
        "monotone",
        ["california_housing"],
        {"monotoneConstraints": {"median_income": 1}},
        {"monotone_constraints": [0] * 7 + [1, 0]},
    ),
]
