"""The best constant prediction, which a model has to beat.

Each metric has its own: the mean for the squared error, the median for the absolute error, and so
on. Where rows have offsets, the constant is added to them, since the model did not learn those.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from spark_hist_boost.cli.report.sample import Outputs, Sample, Task, quantile
from spark_hist_boost.losses.regression import (
    AbsoluteLoss,
    QuantileLoss,
    RegressionLoss,
    SquaredLoss,
    TweedieLoss,
)

_HALVINGS = 60  # After these, a bracket is as narrow as doubles allow.
_LARGEST_LOG_ODDS = 40.0


class Baseline:
    """The constants that suit some rows best."""

    def __init__(self, task: Task, rows: Sample) -> None:
        self._task, self._rows = task, rows
        self._found: dict[str, Outputs] = {}

    def constants(self, metric: str) -> Outputs:
        """Return the outputs of one row whose offset is 0."""
        if metric not in self._found:
            self._found[metric] = _best_constants(self._task, self._rows, metric)
        return self._found[metric]

    def outputs(self, metric: str, rows: Sample) -> Outputs:
        """Return what the constant predicts for these rows."""
        constants, task = self.constants(metric), self._task
        outputs = {name: np.repeat([value], len(rows), axis=0) for name, value in constants.items()}
        if rows.offsets is None or not takes_offsets(task):
            return outputs
        if "probability" not in outputs:
            shift = np.exp(rows.offsets) if task.is_logarithmic else rows.offsets
            combine = np.multiply if task.is_logarithmic else np.add
            return {name: combine(values.T, shift).T for name, values in outputs.items()}
        positive = _logistic(_log_odds(outputs["probability"]).T + rows.offsets).T
        if task.is_binary:
            positive = positive[:, 1]
            both = np.column_stack([1 - positive, positive])
            return {"probability": both, "prediction": (positive > 0.5).astype(float)}
        return {"probability": positive, "prediction": (positive > 0.5).astype(float)}


def takes_offsets(task: Task) -> bool:
    """Return whether offsets change the constant. One that all classes share changes nothing."""
    return task.kind != "classes" or task.is_binary


def loss_of(task: Task, metric: str) -> RegressionLoss:
    """Return the loss that is least where the metric of an amount is best."""
    by_metric = {loss.metric_name or loss.name: loss for loss in task.losses.values()}
    return by_metric.get(metric, SquaredLoss())


def _best_constants(task: Task, rows: Sample, metric: str) -> Outputs:
    if task.has_several:
        parts = [
            _best_constants(task.of_one, replace(rows, labels=labels), metric)
            for labels in rows.labels.T
        ]
        # A label's probability is that of its second class.
        return {name: np.array([np.ravel(part[name])[-1] for part in parts]) for name in parts[0]}
    if task.kind == "classes":
        shares = _class_shares(task, rows)
        return {"probability": shares, "prediction": np.array(float(shares.argmax()))}
    if task.kind != "amount":  # Only the order counts, in which all rows tie.
        return {"prediction": np.array(1.0)}
    best = partial(_best_amount, rows, task.is_logarithmic)
    constants = {"prediction": np.array(best(loss_of(task, metric)))}
    tail = (1 - task.coverage) / 2 if task.coverage else None
    for name, levels in ("quantiles", task.levels), ("interval", [tail, 1 - tail] if tail else []):
        if levels:
            constants[name] = np.array([best(QuantileLoss(level)) for level in levels])
    return constants


def _class_shares(task: Task, rows: Sample) -> np.ndarray:
    if (offsets := rows.offsets) is None or not task.is_binary:
        weights = np.bincount(rows.labels.astype(int) + 1, rows.weights, len(task.names) + 1)[1:]
        return weights / (weights.sum() or 1)

    def excess(log_odds: float) -> float:
        return rows.mean(_logistic(log_odds + offsets) - (rows.labels == 1))

    reach = _LARGEST_LOG_ODDS + np.abs(offsets).max()
    log_odds = _root(excess, -reach, reach)
    return _logistic(np.array([-log_odds, log_odds]))


def _best_amount(rows: Sample, is_logarithmic: bool, loss: RegressionLoss) -> float:
    """Return the constant whose predictions, `constant * factors + shifts`, have the least loss."""
    offsets = np.zeros(len(rows)) if rows.offsets is None else rows.offsets
    factors, shifts = (np.exp(offsets), 0.0) if is_logarithmic else (np.ones(len(rows)), offsets)
    fitting = (rows.labels - shifts) / factors  # the constant that suits each row
    if isinstance(loss, QuantileLoss | AbsoluteLoss):
        return quantile(fitting, rows.weights * factors, loss.level)
    if isinstance(loss, SquaredLoss | TweedieLoss):
        return float(np.average(fitting, weights=rows.weights * factors ** (2 - loss.shape)))

    def slope(constant: float) -> float:
        predictions = constant * factors + shifts
        scores = np.log(predictions) if loss.has_link else predictions
        gradients = loss.derivatives(scores[None], rows.labels).gradients[0]
        return rows.mean(gradients * factors / (predictions if loss.has_link else 1))

    return _root(slope, fitting.min(), fitting.max())


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    for _ in range(_HALVINGS):
        middle = low / 2 + high / 2
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return high


def _logistic(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities / (1 - probabilities))
