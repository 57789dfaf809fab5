"""Metrics of predictions, as `Loss.predictions` gives them, in forms that merge exactly."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from spark_hist_boost.losses.elementary import log_of
from spark_hist_boost.losses.exact import ExactSum
from spark_hist_boost.losses.loss import NO_CLASS, UNGRADED, Function, Loss, Truth, metric_values
from spark_hist_boost.losses.ranking import ndcg
from spark_hist_boost.losses.regression import AbsoluteLoss, SquaredLoss, TweedieLoss

# These keep one hopeless row from making a mean infinite.
LEAST_PROBABILITY = sys.float_info.epsilon
LEAST_MEAN = 1e-10  # stands in for a prediction that is not above 0

Weighted = tuple[np.ndarray, np.ndarray]  # values, and their weights (empty where all are 1)


@dataclass(frozen=True)
class Mean:
    """A weighted mean over rows or queries, or a function of one."""

    name: str
    terms: Callable[[np.ndarray, Truth], Weighted]
    finish: Callable[[float], float] = float
    larger_is_better: bool = False
    refused_labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Area:
    """Under a curve. It takes the weights of both classes at each score, the highest first."""

    name: str
    of: Callable[[np.ndarray, np.ndarray], float]
    larger_is_better = True
    refused_labels = ()


Metric = Mean | Area


def _auc(misses: np.ndarray, hits: np.ndarray) -> float:
    ordered_pairs = misses / misses.sum() * ((hits.cumsum() - hits / 2) / hits.sum())
    return float(ExactSum().add(ordered_pairs).total())  # a tie counts half


def _average_precision(misses: np.ndarray, hits: np.ndarray) -> float:
    precisions = hits.cumsum() / np.maximum((hits + misses).cumsum(), 1)
    return float(ExactSum().add(hits / hits.sum() * precisions).total())


def _log_losses(predictions: np.ndarray, truth: Truth) -> Weighted:
    labels = truth.labels.astype(np.intp)
    if predictions.ndim == 1:
        own = np.where(labels == 1, predictions, 1.0 - predictions)
    else:
        own = predictions[np.arange(len(labels)), labels]
    return -log_of(np.maximum(own * (labels != NO_CLASS), LEAST_PROBABILITY)), truth.weights


def _errors(predictions: np.ndarray, truth: Truth) -> Weighted:
    chosen = predictions > 0.5 if predictions.ndim == 1 else predictions.argmax(axis=1)
    return (chosen != truth.labels).astype(np.float64), truth.weights


def _complement(share: float) -> float:
    return 1.0 - share


def _losses(loss: Loss, factor: float, predictions: np.ndarray, truth: Truth) -> Weighted:
    if isinstance(loss, TweedieLoss):
        predictions = log_of(np.where(predictions > 0, predictions, LEAST_MEAN))
    return factor * loss.derivatives(predictions[None], truth.labels).losses, truth.weights


def _ndcg_terms(positions: int, predictions: np.ndarray, truth: Truth) -> Weighted:
    """A query's weight is the mean of its rows'."""
    weights = truth.weights
    if len(weights):
        weights = np.add.reduceat(weights, truth.queries[:-1]) / np.diff(truth.queries)
    return ndcg(predictions, truth, positions), weights


def _custom_terms(function: Function, predictions: np.ndarray, truth: Truth) -> Weighted:
    return metric_values(function, truth.labels, predictions), truth.weights


CLASS_METRICS: dict[str, Metric] = {
    "logloss": Mean("logloss", _log_losses),
    "auc": Area("auc", _auc),
    "aucpr": Area("aucpr", _average_precision),
    "error": Mean("error", _errors),
    "accuracy": Mean("accuracy", _errors, _complement, larger_is_better=True),
}


def loss_metric(loss: Loss) -> Metric:
    """The metric that goes with a regression loss. For the logarithmic ones, the deviance."""
    if isinstance(loss, SquaredLoss):
        return Mean("rmse", partial(_losses, loss, 2.0), math.sqrt)
    terms = partial(_losses, loss, 2.0 if isinstance(loss, TweedieLoss) else 1.0)
    name = "mae" if isinstance(loss, AbsoluteLoss) else loss.name
    return Mean(name, terms, refused_labels=loss.refused_labels)


def ndcg_positions(name: str) -> int | None:
    """None unless the name is `ndcg@K`, or `ndcg` for `ndcg@10`."""
    kind, _, positions = ("ndcg@10" if name == "ndcg" else name).partition("@")
    known = kind == "ndcg" and positions.isdecimal() and 0 < int(positions) < 2**31
    return int(positions) if known else None


def ndcg_metric(name: str) -> Metric:
    terms = partial(_ndcg_terms, ndcg_positions(name) or 0)
    return Mean(name, terms, larger_is_better=True, refused_labels=(UNGRADED,))


def custom_metric(name: str, function: Function) -> Metric:
    return Mean(name, partial(_custom_terms, function))
