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
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.losses.loss import PythonLoss
from spark_hist_boost.losses.metrics import AreaMetric, Metric
from spark_hist_boost.trees.train.fitting import TrainingSet, View
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings

Choices = dict[str, Any]  # by the name of a field of `TreeSettings`

_FOLDS, _MOST_FOLDS = 5, 100  # Large data has more and smaller folds, and validates on one.
_ENOUGH_ROWS, _PLENTY_ROWS = 8000, 100_000  # the least and the most that are wanted for validation
_LARGE_ROWS = 500_000  # From here on, sampling gains less than its shuffle costs.

# Work is the stored values times the outputs. The final fit's limit on its iterations falls with
# the square root of it, and the limit for all trials together in proportion to it.
_MOST_ITERATIONS, _FEWEST_ITERATIONS, _LIGHT_WORK = 1000, 200, 3e6
_MOST_TRIAL_ITERATIONS, _TRIAL_WORK = 3000, 3e9

_REFINEMENT = 4  # the final fit's iterations for each of a trial's
_TRIAL_STEP, _LONGEST_TRIAL_STEP = 0.2, 0.6
_PATIENCE = 15
_NEGLIGIBLE = 1e-5  # as a share of the metric's first value
_GROWTH = 1.2  # Shorter steps and more rows both put off overfitting.
_CLEAR_GAIN = 0.001  # A change must beat the best trial by this share.


class _Trial(NamedTuple):
    choices: Choices
    loss: float  # the least of the folds' mean, with the sign that makes less better
    iterations: int  # where that was reached


class Tuner:
    """Chooses the settings of one fit. `train` runs a trial's learner to its end.

    `given` names the fields of `settings` that the user has set, which are obeyed in all trials.
    """

    def __init__(
        self,
        data: TrainingSet,
        settings: TreeSettings,
        given: Collection[str],
        objective: Objective,
        metric: Metric,
        train: Callable[[TreeLearner], object],
    ) -> None:
        self._data, self._settings, self._given = data, settings, given
        self._objective, self._metric, self._train = objective, metric, train
        work = max(data.stats.entries, 1) * len(objective.initial_scores)
        iterations = _MOST_ITERATIONS * math.sqrt(_LIGHT_WORK / work)
        self._most = round(min(max(iterations, _FEWEST_ITERATIONS), _MOST_ITERATIONS))
        self._step = min(_TRIAL_STEP * math.sqrt(_MOST_ITERATIONS / self._most), _LONGEST_TRIAL_STEP)
        self._left = min(_MOST_TRIAL_ITERATIONS, _TRIAL_WORK / work)  # iterations for the trials
        self._cost = 0  # the iterations of the last trial
        self._views: dict[int, list[View]] = {}

    def choose(self) -> Choices:
        """Run the trials, and return a value for each setting that is open."""
        if not self._can_measure() or not (best := self._try(self._first_guess())):
            return {"max_iter": self._settings.max_iter, "step_size": self._settings.step_size}
        for name, directions in self._alternatives(best.choices):
            for values in directions:
                if (better := self._climb(best, name, values)) is not best:
                    best = better
                    break
        return best.choices | self._schedule(best.iterations)

    def _can_measure(self) -> bool:
        """A forest cannot have too many trees, and only its user can measure a loss in Python."""
        is_unknown = isinstance(self._objective.loss, PythonLoss) and "metric_name" not in self._given
        return not (is_unknown or self._settings.is_forest)

    def _first_guess(self) -> Choices:
        rows, settings = self._data.stats.rows, self._settings
        is_large = rows >= _LARGE_ROWS
        guess = {
            "max_leaves": min(max(round(math.sqrt(rows) / 5), 8), 255),
            "min_instances_per_node": min(max(round(math.sqrt(rows) / 25), 2), 50),
            "reg_lambda": 2 * self._objective.observations.unit,
            "subsampling_rate": 1.0 if is_large or settings.boosting_type == "goss" else 0.8,
            "feature_subset_strategy": "0.5",
            "max_thresholds": 0 if is_large else 32,
            "min_instances_per_category": min(max(round(math.sqrt(rows) / 3), 2), 100),
        }
        return {name: value for name, value in guess.items() if name not in self._given}

    def _alternatives(self, guess: Choices) -> Iterator[tuple[str, list[list]]]:
        """Yield settings with their directions: values, each further from the guess than the last."""
        if leaves := guess.get("max_leaves"):
            fewer = sorted({max(leaves // 3, 2), max(leaves // 9, 2)}, reverse=True)
            yield "max_leaves", [fewer, [min(3 * leaves, 1023)]]
        if "max_thresholds" in guess:
            yield "max_thresholds", [[2], [0]]
        if "feature_subset_strategy" in guess:
            yield "feature_subset_strategy", [["0.2"], ["all"]]
        if "target_encoding_threshold" not in self._given and self._data.encoded(self._settings):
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
        iterations = min(math.ceil(trial_iterations * _REFINEMENT), self._most)
        step = _GROWTH * self._step / _REFINEMENT
        schedule: Choices = {"max_iter": iterations, "step_size": float(f"{step:.2g}")}
        if self._data.stats.validation_labels and "early_stopping_rounds" not in self._given:
            stopping = {"early_stopping_rounds": _PATIENCE * _REFINEMENT}
            return schedule | stopping | {"max_iter": self._most}
        return schedule

    def _try(self, choices: Choices) -> _Trial | None:
        """Fit these choices on each fold. Return None if no fold can be measured."""
        schedule = {"max_iter": self._most // _REFINEMENT, "step_size": self._step}
        stopping = {"early_stopping_rounds": _PATIENCE, "validation_tol": 0.0}
        settings = replace(self._settings, **choices, **schedule, **stopping)
        curves, weights = [], []
        for view in self._validating(settings):
            share = view.stats.labels.weight / self._data.stats.labels.weight
            objective = replace(self._objective, total_weight=self._objective.total_weight * share)
            learner = view.learner(settings, objective, [self._metric], _NEGLIGIBLE)
            learner.phase = "tuning"
            self._train(learner)
            curves.append(learner.metric_history.values[self._metric.name])
            weights.append(view.stats.validation_labels.weight)
        if not curves:
            return None
        self._cost = sum(map(len, curves))
        self._left -= self._cost
        losses = _mean_curve(curves, weights) * (-1 if self._metric.larger_is_better else 1)
        return _Trial(choices, float(losses.min()), int(losses.argmin()))

    def _validating(self, settings: TreeSettings) -> list[View]:
        """Return the views that a trial is fitted on. They are made once for each encoding."""
        data, key = self._data, settings.target_encoding_threshold
        if data.stats.validation_labels:
            return [data.view(settings, self._objective)]
        if key not in self._views:
            count = min(max(data.stats.rows // _PLENTY_ROWS, _FOLDS), _MOST_FOLDS)
            folds = data.folds(count, "trials", settings.seed, self._objective)
            views = self._views[key] = []
            for fold in range(count):
                if sum(view.stats.all_rows - view.stats.rows for view in views) >= _ENOUGH_ROWS:
                    break
                view = data.holding_out(folds, fold, settings, self._objective)
                views += [view] if self._is_measurable(view) else []
        return self._views[key]

    def _is_measurable(self, view: View) -> bool:
        stats = view.stats
        if isinstance(self._metric, AreaMetric) and len(stats.validation_labels.by_label) < 2:
            return False
        return 0 < stats.rows < stats.all_rows


def _mean_curve(curves: list[list[float]], weights: list[Fraction]) -> np.ndarray:
    """Average the folds' metrics by iteration. A fold that has stopped keeps its last value."""
    longest, total = max(map(len, curves)), sum(weights)
    padded = (np.pad(curve, (0, longest - len(curve)), "edge") for curve in curves)
    return sum(curve * float(weight / total) for curve, weight in zip(padded, weights, strict=True))
