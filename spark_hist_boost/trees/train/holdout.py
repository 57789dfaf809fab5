"""Fits that leave some rows out, to be measured on them: for tuning, and for calibration.

Calibration learns from errors that the trees have had no chance to fit. `conformal.py` stretches an
interval by them, and survival takes its scale from them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.rows import Rows, label_values
from spark_hist_boost.losses.loss import Truth
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.train.fitting import TrainingSet, View
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.validation import in_sample

_CALIBRATION_FOLDS, _PLENTY_ROWS = 4, 25_000  # Large data has more and smaller folds.
_MOST_SCORED = 1_000_000  # Of more validation rows, a sample comes to the driver.


class HeldOut(NamedTuple):
    """A model's scores of rows that it was not fitted on. Their order depends only on content."""

    ensemble: Ensemble
    scores: np.ndarray  # (outputs, rows), with the offsets
    truth: Truth  # It has weights, even if all are 1.


@dataclass(frozen=True)
class Holdout:
    """The rows of a fit, and `train`, which runs a learner on a view of them to its end."""

    data: TrainingSet
    train: Callable[[View, TreeLearner], object]

    def views(
        self, count: int, purpose: str, settings: TreeSettings, objective: Objective
    ) -> Iterator[View]:
        """Yield the view of the user's validation rows if there are any, and else of each fold."""
        data = self.data
        if data.stats.validation_labels:
            yield data.view(settings, objective)
            return
        folds = data.folds(count, purpose, settings.seed, objective)
        for fold in range(count):
            view = data.holding_out(folds, fold, settings, objective)
            if 0 < view.stats.rows < view.stats.all_rows:
                yield view

    def fit(
        self,
        view: View,
        phase: str,
        settings: TreeSettings,
        objective: Objective,
        metrics: Sequence[Metric] = (),
        negligible: float = 0.0,
    ) -> TreeLearner:
        """Return a learner that has been trained on a view. `phase` names it in the progress."""
        share = view.stats.labels.weight / self.data.stats.labels.weight
        objective = replace(objective, total_weight=objective.total_weight * share)
        learner = view.learner(settings, objective, metrics, negligible)
        learner.phase = phase
        self.train(view, learner)
        return learner

    def calibrations(
        self,
        settings: TreeSettings,
        objective: Objective,
        metrics: Sequence[Metric] = (),
        wanted_rows: int = 0,
    ) -> Iterator[HeldOut]:
        """Fit on all but one fold and score that, for as many folds as the caller takes.

        A fold has a quarter of the rows, or about 25,000 unless more are wanted. Early stopping
        needs `metrics`.
        """
        count = max(self.data.stats.rows // max(_PLENTY_ROWS, wanted_rows), _CALIBRATION_FOLDS)
        for view in self.views(count, "calibration", settings, objective):
            ensemble = self.fit(view, "calibrating", settings, objective, metrics).ensemble()
            share = _MOST_SCORED / (view.stats.all_rows - view.stats.rows)
            found = view.underived.aggregate(_Scores(Predictor.of(ensemble), share))
            if not found:
                continue
            hashes, scores, labels, weights = map(np.concatenate, zip(*found, strict=True))
            order = hashes.argsort()
            truth = Truth(labels[order], weights[order], np.empty(0, np.int64))
            yield HeldOut(ensemble, np.ascontiguousarray(scores[order].T), truth)


@dataclass(frozen=True)
class _Scores:
    """The summariser that scores a share of the validation rows."""

    predictor: Predictor
    share: float

    def summarise(self, rows: Rows) -> list[tuple[np.ndarray, ...]]:
        assert rows.validation
        held = rows.validation.take(np.flatnonzero(in_sample(rows.validation.hashes, self.share)))
        if not held.row_count:
            return []
        scores = self.predictor.scores(held.features, held.offsets)
        return [(held.hashes, scores.T, label_values(held.labels), held.weights_or_ones)]

    def merge(self, first: list, second: list) -> list:
        return first + second
