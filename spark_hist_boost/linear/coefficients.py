"""A fitted linear model, which scores its terms as they are: neither centred nor scaled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import PromptKernel
from spark_hist_boost.data.arrays import SlotIndex
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix, Matrix
from spark_hist_boost.records import Uncached

_NO_SLOTS = np.empty(0, np.int32)


@dataclass(frozen=True)
class Coefficients(Uncached):
    """The intercepts, and the coefficients of the terms that have any other than 0."""

    slots: np.ndarray  # int32, ascending
    values: np.ndarray  # (slots, outputs)
    intercepts: np.ndarray
    means: np.ndarray | None = None  # of those terms in training; format version 1 has none

    def used(self, features: Features) -> Matrix:
        """Return the terms that have coefficients, numbered by their place in `slots`."""
        return features.numbers.restricted(self._index)

    def scores(self, features: Features) -> np.ndarray:
        """Return the margins, float64 (outputs, rows). Dense and sparse rows give the same bits."""
        used = self.used(features)
        if isinstance(used, DenseMatrix):
            values, places = used.values.ravel().astype(float), _NO_SLOTS
            offsets = np.arange(len(used) + 1) * used.width
        else:
            values, places, offsets = used.entries()
        margins = np.empty((len(self.intercepts), len(used)))
        steps = (len(values) + len(used)) * len(margins)
        _multiply(steps, values, places, offsets, *self._weights, margins)
        return margins

    def is_sound(self, width: int) -> bool:
        """Return whether the slots ascend within the width, and all values are finite."""
        edges = np.concatenate([[-1], self.slots, [width]])
        arrays = [self.values] if self.means is None else [self.values, self.means]
        return bool((np.diff(edges) > 0).all() and all(np.isfinite(a).all() for a in arrays))

    @cached_property
    def _index(self) -> SlotIndex:
        return SlotIndex(self.slots)

    @cached_property
    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The values and the intercepts, in the one layout that the kernel is compiled for."""
        return np.array(self.values, float, order="C"), np.array(self.intercepts, float)


@PromptKernel
def _multiply(
    values: np.ndarray,
    places: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    intercepts: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Fill `margins` for CSR rows. If `places` is empty, the rows are dense."""
    for row in range(len(offsets) - 1):
        start, stop = uint64(offsets[row]), uint64(offsets[row + 1])
        for output in range(len(margins)):
            total = 0.0
            for entry in range(start, stop):
                place = uint64(places[entry]) if len(places) else entry - start
                total += values[entry] * weights[place, output]
            margins[output, row] = total + intercepts[output]
