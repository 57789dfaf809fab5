"""Prediction intervals by conformalised quantile regression (Romano, Patterson and Candès, 2019).

Trees for a low and a high quantile give each row a band of its own width. They are fitted without
some *calibration* rows. Each of those needs the band stretched by some amount, in multiples of its
own width, to lie within it. The stretch that suffices for the share `coverage` of them then does so
for new rows of the same kind, however poor the trees are.
"""

import math
from dataclasses import replace

import numpy as np

from spark_hist_boost.data.rows import Rows, label_array, label_values
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.elementary import exp_of
from spark_hist_boost.losses.loss import NEGATIVE, Loss
from spark_hist_boost.losses.metrics import loss_metric
from spark_hist_boost.losses.regression import QuantileLoss
from spark_hist_boost.losses.stacked import SeveralQuantiles
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.train.holdout import HeldOut, Holdout
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings

_MOST_ITERATIONS, _STEP, _PATIENCE = 300, 0.15, 15
_FARTHEST_LEVEL = 0.02  # Trees learn little of a farther tail, so the stretch does the rest.
_LEAST_LEAF_ROWS = 20
_LEAST_SPREAD = 0.2  # as a share of the typical width; a narrow band may still need to grow


def fit_band(holdout: Holdout, settings: TreeSettings, loss: Loss, coverage: float) -> Band:
    """Return the band of a regressor with these settings and this loss."""
    stats = holdout.data.stats
    is_signed = any(
        one and one.unusual[NEGATIVE] for one in (stats.labels, stats.validation_labels)
    )
    is_shifted = stats.has_offsets and not loss.has_link
    if stats.has_offsets and loss.has_link:
        holdout = replace(holdout, data=holdout.data.after(_as_rates))
    tail = max(round((1 - coverage) / 2, 12), _FARTHEST_LEVEL)
    quantiles, data = SeveralQuantiles.of([tail, round(1 - tail, 12)]), holdout.data
    objective = Objective.of_numbers(quantiles, data.rows, data.stats)
    fits = holdout.calibrations(_band_settings(settings), objective, [loss_metric(QuantileLoss())])
    held = next(fits, None)
    rows, needed = (
        len(held.truth.labels) if held else 0,
        math.ceil(coverage / (1 - coverage) - 1e-9),
    )
    if not held or rows < needed:
        raise InputError(
            f"coverage={coverage} needs {needed:,} rows to calibrate on, and there are {rows:,}: "
            "the validation rows, or else a quarter of all. Lower it, or train on more rows."
        )
    stretch, least_spread = calibrate(held, coverage)
    floor = -math.inf if is_signed or is_shifted else 0.0
    holds_prediction = not isinstance(loss.part(0), QuantileLoss)
    return Band(held.ensemble, coverage, stretch, least_spread, floor, holds_prediction)


def calibrate(held: HeldOut, coverage: float) -> tuple[float, float]:
    """Return the stretch and the least spread, given two quantiles of each calibration row."""
    (low, high), (labels, weights, _) = np.sort(held.scores, axis=0), held.truth
    misses = np.maximum(low - labels, labels - high)
    typical = np.median(high - low) or math.fsum(abs(misses)) / len(misses) or 1.0
    least_spread = float(_LEAST_SPREAD * typical)
    stretches = misses / (high - low + least_spread)
    order = stretches.argsort(kind="stable")
    # A new row is one more among them, and is as likely to come in any place.
    running = (weights[order] / weights.max()).cumsum()
    wanted = coverage * (running[-1] + running[-1] / len(running))
    place = min(int(running.searchsorted(wanted)), len(order) - 1)
    lower, upper = stretches[order[max(place - 1, 0)]], stretches[order[place]]
    part = (running[place] - wanted) / (running[place] - (running[place - 1] if place else 0.0))
    return float(upper - max(part, 0.0) * (upper - lower)), least_spread


def _band_settings(settings: TreeSettings) -> TreeSettings:
    """Keep the user's constraints and the trees' size, but nothing in the units of their loss."""
    return replace(
        settings,
        boosting_type="gbdt",
        max_iter=_MOST_ITERATIONS,
        step_size=_STEP,
        early_stopping_rounds=_PATIENCE,
        validation_tol=0.0,
        min_instances_per_node=max(settings.min_instances_per_node, _LEAST_LEAF_ROWS),
        min_sum_hessian=None,
        min_split_gain=0.0,
        reg_lambda=0.0,
        reg_alpha=0.0,
        max_leaf_step=0.0,
    )


def _as_rates(rows: Rows) -> Rows:
    """Divide the labels by the exposures, whose logarithms the offsets are."""
    assert rows.offsets is not None
    rates = label_array(label_values(rows.labels) * exp_of(-rows.offsets))
    held_out = rows.validation and _as_rates(rows.validation)
    return replace(rows, labels=rates, offsets=None, validation=held_out)
