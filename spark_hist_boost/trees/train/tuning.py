"""Automatic mode: choosing the settings that the user has left open.

The rows' number and width give a first guess, and a limit on the work. *Trials* then fit it on some
rows and measure it on the others, with early stopping: on the user's validation rows if there are
any, and otherwise on folds. While the limit allows, further trials change one setting at a time,
and keep a change that helps.

Trials take long steps, so they need few trees. The loss is least where the steps add up to about
the same sum, whatever their length. So the final fit, on all rows, covers the best trial's sum with
more and shorter steps.

Work is counted in iterations and never in seconds, so the choices are the same on any cluster.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.data.rows import Rows
from spark_hist_boost.losses.metrics import AreaMetric, Metric
from spark_hist_boost.losses.regression import RegressionLoss
from spark_hist_boost.losses.stacked import PerTarget, Stacked
from spark_hist_boost.trees.train.fitting import View
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.validation import classes_in

Choices = dict[str, Any]  # by the name of a field of `TreeSettings`
CHOSEN = (  # all that may be chosen
    *("max_iter", "step_size", "early_stopping_rounds", "max_leaves", "min_instances_per_node"),
    *("reg_lambda", "subsampling_rate", "feature_subset_strategy", "max_thresholds"),
    *("min_instances_per_category", "target_encoding_threshold"),
)

_FOLDS, _MOST_FOLDS = 5, 100  # Large data has more and smaller folds, and validates on one.
_ENOUGH_ROWS, _PLENTY_ROWS = 8000, 100_000  # the least and the most that are wanted for validation
_SMALL_ROWS = 10_000  # With fewer, the best of all thresholds is often so by chance.
_LARGE_ROWS = 500_000  # From here on, sampling gains less than its shuffle costs.

# Work is the values to visit times the outputs. The final fit's limit on its iterations falls with
# the square root of it, and the limit for all trials together in proportion to it.
_MOST_ITERATIONS, _FEWEST_ITERATIONS, _LIGHT_WORK = 1000, 200, 3e6
_MOST_TRIAL_ITERATIONS, _TRIAL_WORK = 3000, 3e9

_REFINEMENT, _MOST_REFINEMENT = 4, 8  # the final fit's iterations for each of a trial's
_TRIAL_STEP, _LONGEST_TRIAL_STEP = 0.2, 0.6
_PATIENCE = 15
# Both are shares of a trial's whole gain. It goes on for more than the first. It may end later than
# its best iteration at the cost of the second, so that a model that cannot overfit converges.
_NEGLIGIBLE, _HARMLESS = 1e-4, 0.005
_GROWTH = 1.1  # Shorter steps and more rows both put off overfitting.
_CLEAR_GAIN = 0.001  # A change must beat the best trial by this share of its loss.
# Chance alone can take about this many validation rows' worth off the loss.
_CHANCE_GAIN, _MOST_CHANCE_GAIN = 5, 0.05
_FEW_FEATURES = 6  # Among fewer, a node's sample would often lack the one that it needs.
_FEW_ROWS = 4  # Where no more rows than this make up the loss, it says nothing of the others.


class _Trial(NamedTuple):
    choices: Choices
    loss: float  # the least of the folds' mean, with the sign that makes less better
    iterations: int  # the last at which it was about as low


class Tuner:
    """Chooses the settings of one fit.

    Only the fields of `settings` that are `open_fields` are chosen. All trials obey the others.
    """

    def __init__(
        self,
        holdout: Holdout,
        settings: TreeSettings,
        open_fields: Collection[str],
        objective: Objective,
        metric: Metric,
    ) -> None:
        self._holdout, self._data = holdout, (data := holdout.data)
        self._settings, self._open, self._objective = settings, open_fields, objective
        self._metric = objective.loss.adapted(metric, for_trials=True)
        work = max(data.stats.values_to_visit(len(data.stats.features.categories)), 1) * len(
            objective.initial_scores
        )
        iterations = _MOST_ITERATIONS * math.sqrt(_LIGHT_WORK / work)
        self._most = round(min(max(iterations, _FEWEST_ITERATIONS), _MOST_ITERATIONS))
        self._step = min(
            _TRIAL_STEP * math.sqrt(_MOST_ITERATIONS / self._most), _LONGEST_TRIAL_STEP
        )
        # Several quantiles or targets tell more in each trial than one, and cost more.
        parts = len(objective.loss.parts) if isinstance(objective.loss, Stacked) else 1
        most = _MOST_TRIAL_ITERATIONS / math.sqrt(parts)
        self._left = min(most, _TRIAL_WORK / work)  # iterations for the trials
        self._cost = 0  # the iterations of the last trial
        self._views: dict[int, list[View]] = {}

    def choose(self) -> Choices:
        """Run the trials, and return a value for each setting that is open."""
        if not self._trials_can_tell() or not (best := self._try(self._first_guess())):
            return fixed_schedule(self._settings)
        for name, directions in self._alternatives(best.choices):
            for values in directions:
                if (better := self._climb(best, name, values)) is not best:
                    best = better
                    break
        return best.choices | self._schedule(best.iterations)

    def _trials_can_tell(self) -> bool:
        """A forest cannot have too many trees, and a few huge labels would hide all gains."""
        loss = self._objective.loss
        if self._settings.is_forest:
            return False
        if not isinstance(loss, RegressionLoss) or loss.is_robust:
            return True
        if self._data.stats.rows <= _FEW_ROWS * _MOST_FOLDS:
            return True
        total, squares = self._data.sums(partial(_losses_and_squares, self._objective))
        return total * total >= _FEW_ROWS * squares

    def _first_guess(self) -> Choices:
        rows, settings = self._data.stats.rows, self._settings
        is_large = rows >= _LARGE_ROWS
        has_few = self._data.stats.width < _FEW_FEATURES and not self._data.calendars
        guess = {
            "max_leaves": min(max(round(math.sqrt(rows) / 5), 12), 255),
            "min_instances_per_node": min(max(round(math.sqrt(rows) / 25), 2), 50),
            "reg_lambda": 2 * self._objective.observations.unit,
            "subsampling_rate": 1.0 if is_large or settings.boosting_type == "goss" else 0.8,
            "feature_subset_strategy": "all" if has_few else "0.5",
            "max_thresholds": 0 if is_large else 32 if rows >= _SMALL_ROWS else 8,
            "min_instances_per_category": min(max(round(math.sqrt(rows) / 3), 2), 100),
        }
        return {name: value for name, value in guess.items() if name in self._open}

    def _alternatives(self, guess: Choices) -> Iterator[tuple[str, list[list]]]:
        """Yield each setting with its directions: lists of values that lead away from the guess."""
        if leaves := guess.get("max_leaves"):
            fewer = sorted({max(leaves // 3, 2), max(leaves // 9, 2)}, reverse=True)
            yield "max_leaves", [fewer, [min(3 * leaves, 1023)]]
        if "max_thresholds" in guess:
            yield "max_thresholds", [[2], [0]]
        # Trees that always see a time learn its past by heart, which random folds reward. Sampling
        # makes them use its calendar parts too, and those still hold later.
        if (strategy := guess.get("feature_subset_strategy")) and not self._data.calendars:
            yield "feature_subset_strategy", [["0.2"], ["all"]] if strategy == "0.5" else [["0.5"]]
        if "target_encoding_threshold" in self._open and self._data.encoded(self._settings):
            yield "target_encoding_threshold", [[0]]

    def _climb(self, best: _Trial, name: str, values: Sequence) -> _Trial:
        """Try the values in turn for as long as they help, and work is left."""
        for value in values:
            if self._cost > self._left or value == best.choices.get(name):
                break
            trial = self._try(best.choices | {name: value})
            if not trial or trial.loss >= best.loss - _CLEAR_GAIN * abs(best.loss):
                break
            best = trial
        return best

    def _schedule(self, trial_iterations: int) -> Choices:
        """Return the iterations and the step of the final fit."""
        iterations = min(trial_iterations * _MOST_REFINEMENT, self._most)
        step = _GROWTH * self._step * max(trial_iterations / self._most, 1 / _MOST_REFINEMENT)
        if (dropout := self._settings.dropout).rate and iterations:  # Dropping shrinks the trees.
            shares = dropout.factors(iterations) * list(map(dropout.share, range(iterations)))
            step = min(step * iterations / math.fsum(shares), 1.0)
        schedule: Choices = {"max_iter": iterations, "step_size": float(f"{step:.2g}")}
        # A metric of several targets is mostly that of the largest, which must not stop the others.
        may_stop = "early_stopping_rounds" in self._open and not isinstance(
            self._objective.loss.rowwise, PerTarget
        )
        if self._data.stats.validation_labels and may_stop:
            stopping = {"early_stopping_rounds": _PATIENCE * _REFINEMENT}
            return schedule | stopping | {"max_iter": self._most}
        return schedule

    def _try(self, choices: Choices) -> _Trial | None:
        """Fit these choices on each fold. Return None if no fold can be measured."""
        schedule: Choices = {"max_iter": self._most // _REFINEMENT, "step_size": self._step}
        stopping: Choices = {"early_stopping_rounds": _PATIENCE, "validation_tol": 0.0}
        settings = replace(self._settings, **choices, **schedule, **stopping, drop_rate=0.0)
        curves, weights, rows = [], [], 0
        for view in self._validating(settings):
            measured = self._objective, [self._metric], _NEGLIGIBLE
            learner = self._holdout.fit(view, "tuning", settings, *measured)
            curves.append(learner.metric_history.values[self._metric.name])
            weights.append(view.stats.validation_labels.weight)
            rows += view.stats.all_rows - view.stats.rows
        if not curves:
            return None
        self._cost = sum(map(len, curves))
        self._left -= self._cost
        longest, sign = max(map(len, curves)), -1 if self._metric.larger_is_better else 1
        # A fold that has stopped keeps its last value.
        by_fold = sign * np.array([np.pad(c, (0, longest - len(c)), "edge") for c in curves])
        shares = (float(weight / sum(weights)) for weight in weights)
        losses = reduce(np.add, map(np.multiply, by_fold, shares))
        best = int(losses.argmin())
        # Outliers can make up most of a robust loss, so its relative gain says nothing.
        by_chance = 0 if self._objective.loss.is_robust else _CHANCE_GAIN / rows
        if losses[0] - losses[best] < min(by_chance, _MOST_CHANCE_GAIN) * abs(losses[0]):
            best = 0
        as_low = losses <= losses[best] + _HARMLESS * (losses[0] - losses[best])
        last = int(np.flatnonzero(as_low)[-1]) if best else 0
        return _Trial(choices, float(losses[best]), last)

    def _validating(self, settings: TreeSettings) -> list[View]:
        """Return the views that a trial is fitted on. They are made once for each encoding."""
        if (key := settings.target_encoding_threshold) not in self._views:
            self._views[key] = self._new_views(settings)
        return self._views[key]

    def _new_views(self, settings: TreeSettings) -> list[View]:
        count = min(max(self._data.stats.rows // _PLENTY_ROWS, _FOLDS), _MOST_FOLDS)
        views: list[View] = []
        for view in self._holdout.views(count, "trials", settings, self._objective):
            views += [view] if self._is_measurable(view) else []
            if sum(view.stats.all_rows - view.stats.rows for view in views) >= _ENOUGH_ROWS:
                break
        return views

    def _is_measurable(self, view: View) -> bool:
        """The user's own rows are always tried, so that a fit tells what is wrong with them."""
        is_area = isinstance(self._metric, AreaMetric) and not self._data.stats.validation_labels
        return not is_area or len(classes_in(view.stats.validation_labels)) == 2


def fixed_schedule(settings: TreeSettings) -> Choices:
    """Return the choices of a fit that has nothing to go by."""
    return {"max_iter": settings.max_iter, "step_size": settings.step_size}


def _losses_and_squares(objective: Objective, rows: Rows) -> list[np.ndarray]:
    """Return the rows' losses at the start, and their squares, for sums that add one weight."""
    losses = objective.derivatives_at_start(rows).losses
    return [losses, losses * losses * rows.weights_or_ones]
