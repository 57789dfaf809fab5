"""Prediction intervals: a band between two quantiles, stretched by conformal calibration.

`trees/train/conformal.py` fits the quantiles and finds the stretch.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spark_hist_boost.trees.model.ensemble import Ensemble


@dataclass(frozen=True, eq=False)
class Band:
    """What turns a row's two quantiles into an interval that holds its label.

    The quantiles are of the label without its offset. Under a log link that is the label divided
    by exp(offset), and otherwise the label minus the offset. `bounds` are in the same terms.
    """

    ensemble: Ensemble  # Its two outputs are a low and a high quantile.
    coverage: float
    stretch: float  # how many spreads each end moves outwards; it may be negative
    least_spread: float  # added to the quantiles' distance, which may be 0
    floor: float  # 0 if no label was negative, and otherwise -inf
    holds_prediction: bool  # whether an interval is widened to reach the model's prediction

    def bounds(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the intervals (2, rows) for the ensemble's scores (2, rows)."""
        low, high = np.minimum(*quantiles), np.maximum(*quantiles)
        margin = np.maximum(self.stretch * (high - low + self.least_spread), (low - high) / 2)
        low, high = low - margin, high + margin
        return np.maximum([np.minimum(low, high), high], self.floor)

    def without_trees(self) -> "Band":
        """Return a band that is small to send, for where a `Predictor` stands for its trees."""
        return replace(self, ensemble=Ensemble.of([], self.ensemble.initial_scores, {}))

    def is_sound(self) -> bool:
        """Return whether there are two quantiles, and numbers that give ordered intervals."""
        return (
            len(self.ensemble.initial_scores) == 2
            and 0 < self.coverage < 1
            and self.stretch > -np.inf
            and 0 <= self.least_spread < np.inf
            and self.floor < np.inf
        )

    def to_state(self) -> dict[str, Any]:
        """Return all but the trees as plain JSON. That has no infinity, so some are strings."""
        return {
            "coverage": float(self.coverage),
            "stretch": repr(float(self.stretch)),
            "leastSpread": float(self.least_spread),
            "floor": repr(float(self.floor)),
            "holdsPrediction": bool(self.holds_prediction),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], ensemble: Ensemble) -> "Band":
        numbers = (float(state[key]) for key in ("coverage", "stretch", "leastSpread", "floor"))
        coverage, stretch, least_spread, floor = numbers
        return cls(ensemble, coverage, stretch, least_spread, floor, state["holdsPrediction"])
