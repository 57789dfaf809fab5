"""Prediction intervals by conformalised quantile regression (Romano, Patterson and Candès, 2019).

Trees for a low and a high quantile give each row a band of its own width. They are fitted without
some *calibration* rows. Each of those needs the band stretched by some amount, in multiples of its
own width, to lie within it. The stretch that suffices for the share `coverage` of them then does so
for new rows of the same kind, however poor the trees are.

A tail is learned slowly, so where the features tell much of the label, it pays to start both
quantiles from trees for the centre. Where most labels are 0 it does not. Both ways are tried.
"""

import math
from dataclasses import replace
from operator import itemgetter
from typing import cast

import numpy as np
import pyarrow as pa

from spark_hist_boost.data.rows import Rows, label_array, label_values
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.elementary import exp_of
from spark_hist_boost.losses.loss import NEGATIVE, Loss
from spark_hist_boost.losses.metrics import loss_metric
from spark_hist_boost.losses.regression import (
    AbsoluteLoss,
    QuantileLoss,
    RegressionLoss,
    SquaredLoss,
)
from spark_hist_boost.losses.stacked import SeveralQuantiles
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.train.holdout import HeldOut, Holdout
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings

_MOST_ITERATIONS, _STEP, _PATIENCE = 300, 0.15, 15
_FARTHEST_LEVEL = 0.02  # Trees learn little of a farther tail, so the stretch does the rest.
_LEAST_LEAF_ROWS = 20
_LEAST_SPREAD = 0.1  # as a share of the typical width; a narrow band may still need to grow


def fit_band(holdout: Holdout, settings: TreeSettings, loss: Loss, coverage: float) -> Band:
    """Return the band of a regressor with these settings and this loss."""
    stats = holdout.data.stats
    is_signed = any(
        one and one.unusual[NEGATIVE] for one in (stats.labels, stats.validation_labels)
    )
    is_shifted = stats.has_offsets and not loss.has_link
    if stats.has_offsets and loss.has_link:
        holdout = replace(holdout, data=holdout.data.after(_as_rates))
    data, settings = holdout.data, _band_settings(settings)
    needed = math.ceil(round(coverage / (1 - coverage), 9))

    def fitted(loss: Loss, prior: Ensemble | None = None) -> HeldOut:
        objective = Objective.of_numbers(loss, data.rows, data.stats, prior)
        metrics = [loss_metric(cast(RegressionLoss, loss.part(0)))]
        held = next(holdout.calibrations(settings, objective, metrics), None)
        rows = len(held.truth.labels) if held else 0
        if not held or rows < needed:
            raise InputError(
                f"coverage={coverage} needs {needed:,} rows to calibrate on, and there are "
                f"{rows:,}: the validation rows, or else a quarter of all. Lower it, or add rows."
            )
        return held

    tail = max(round((1 - coverage) / 2, 12), _FARTHEST_LEVEL)
    quantiles = SeveralQuantiles.of([tail, round(1 - tail, 12)])
    centre = fitted(AbsoluteLoss() if loss.is_robust else SquaredLoss()).ensemble
    floor = -math.inf if is_signed or is_shifted else 0.0
    is_central = not isinstance(loss, PythonLoss) or loss.predicts_label
    holds_prediction = is_central and not isinstance(loss.part(0), QuantileLoss)
    bands = []
    for held in fitted(quantiles), fitted(quantiles, _twice(centre)):
        band = Band(held.ensemble, coverage, *calibrate(held, coverage), floor, holds_prediction)
        bands.append((_interval_score(band, held), band))
    return min(bands, key=itemgetter(0))[1]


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
    place = min(int(running.searchsorted(wanted * (1 - 1e-12))), len(order) - 1)
    return float(stretches[order[place]]), least_spread


def _interval_score(band: Band, held: HeldOut) -> float:
    """Return the total of the widths and of a charge for each miss. True quantiles minimise it."""
    (low, high), (labels, weights, _) = band.bounds(held.scores), held.truth
    misses = np.maximum(np.maximum(low - labels, labels - high), 0.0)
    return math.fsum((high - low + 2 / (1 - band.coverage) * misses) * weights)


def _twice(ensemble: Ensemble) -> Ensemble:
    """Return an ensemble with two outputs, which both have the trees of this one."""
    trees = np.concatenate([2 * ensemble.column("tree") + output for output in (0, 1)])
    nodes = pa.concat_tables([ensemble.nodes] * 2).set_column(0, "tree", pa.array(trees))
    nodes, scores = nodes.take(trees.argsort(kind="stable")), ensemble.initial_scores.repeat(2)
    return replace(ensemble, nodes=nodes.combine_chunks(), initial_scores=scores)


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
