"""A fitted linear model, in the features' own values. Only coefficients other than 0 take room."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spark_hist_boost.data.arrays import SlotIndex
from spark_hist_boost.data.features import Features
from spark_hist_boost.linear.problem import add_products


@dataclass(frozen=True)
class Coefficients:
    slots: np.ndarray  # int32, ascending
    values: np.ndarray  # (slots, outputs)
    intercepts: np.ndarray

    def __reduce__(self) -> tuple:
        """Without what is cached."""
        return Coefficients, (self.slots, self.values, self.intercepts)

    def scores(self, features: Features) -> np.ndarray:
        """float64 (outputs, rows). Dense and sparse rows give the same bits."""
        values, places, bounds = features.numbers.restricted(self._index).entries()
        margins = np.zeros((len(features), len(self.intercepts)))
        add_products(bounds, places, values, self.values, margins)
        return (margins + self.intercepts).T

    def is_sound(self, width: int) -> bool:
        edges = np.concatenate([[-1], self.slots, [width]])
        return bool((np.diff(edges) > 0).all() and np.isfinite(self.values).all())

    @cached_property
    def _index(self) -> SlotIndex:
        return SlotIndex(self.slots)
