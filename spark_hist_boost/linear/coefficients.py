"""A fitted linear model, which scores features as they are: neither centred nor scaled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spark_hist_boost.data.arrays import SlotIndex
from spark_hist_boost.data.features import Features
from spark_hist_boost.linear.problem import add_products


@dataclass(frozen=True)
class Coefficients:
    """The intercepts, and the coefficients of the features that have any other than 0."""

    slots: np.ndarray  # int32, ascending
    values: np.ndarray  # (slots, outputs)
    intercepts: np.ndarray

    def __reduce__(self) -> tuple:
        """Pickle without the cached index."""
        return Coefficients, (self.slots, self.values, self.intercepts)

    def scores(self, features: Features) -> np.ndarray:
        """Return the margins, float64 (outputs, rows). Dense and sparse rows give the same bits."""
        values, indices, indptr = features.numbers.restricted(self._index).entries()
        margins = np.zeros((len(features), len(self.intercepts)))
        add_products(indptr, indices, values, self.values, margins)
        return (margins + self.intercepts).T

    def is_sound(self, width: int) -> bool:
        """Return whether the slots ascend within the width, and all values are finite."""
        edges = np.concatenate([[-1], self.slots, [width]])
        return bool((np.diff(edges) > 0).all() and np.isfinite(self.values).all())

    @cached_property
    def _index(self) -> SlotIndex:
        return SlotIndex(self.slots)
