"""Scoring raw features with a linear model, and dividing its scores among them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spark_hist_boost.data.arrays import distinct
from spark_hist_boost.data.features import Features, Row
from spark_hist_boost.data.matrix import DenseMatrix, Matrix, SparseMatrix, side_by_side
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.expansion import Expansion, filled
from spark_hist_boost.linear.space import not_finite_message
from spark_hist_boost.records import Uncached

_MOST_CONTRIBUTIONS = 1 << 27  # in one batch, which then takes 1 GB


@dataclass(frozen=True)
class LinearPredictor(Uncached):
    """Coefficients, with the expansion that makes their terms."""

    expansion: Expansion
    coefficients: Coefficients
    input_name: Callable[[int], str]

    def terms(self, features: Features) -> Features:
        """Return what the coefficients multiply."""
        numbers = self._finite(self.expansion.numbers(features))
        if not self.expansion:
            return Features(numbers)
        return Features(side_by_side([numbers, self.expansion.indicators(features)]))

    def scores(self, features: Features) -> np.ndarray:
        """Return the margins, float64 (outputs, rows)."""
        numbers = self.expansion.numbers(features)
        return self._margins(
            numbers, self.expansion.indicators(features) if self.expansion else None
        )

    def row_scores(self, row: Row) -> np.ndarray:
        """Return what `scores` does, for one row."""
        if not self.expansion:
            return self._margins(DenseMatrix(row.numbers[None]), None)
        return self._margins(*self.expansion.of_row(row))

    @cached_property
    def slots(self) -> np.ndarray:
        """The input slots in use, ascending."""
        return distinct(self.expansion.sources(self.coefficients.slots))

    @cached_property
    def biases(self) -> np.ndarray:
        """Each output's mean margin in training."""
        found = self.coefficients
        assert found.means is not None
        return (found.values * found.means[:, None]).sum(axis=0) + found.intercepts

    def contributions(self, features: Features) -> np.ndarray:
        """Return SHAP values as (rows, outputs, slots + 1), with the mean margin last.

        A feature's value is its terms' part of the margin, less the mean of that part in training.
        """
        found, size = self.coefficients, len(self.slots) + 1
        assert found.means is not None
        if len(features) * len(found.intercepts) * size > _MOST_CONTRIBUTIONS:
            raise InputError(
                f"contributionCol has a value for each of {size - 1:,} features in use, which is "
                f"too many for {len(features):,} rows at once. Score fewer rows, or lower "
                "spark.sql.execution.arrow.maxRecordsPerBatch."
            )
        values, used, offsets = found.used(self.terms(features)).entries()
        places = self.slots.searchsorted(self.expansion.sources(found.slots))
        cells = np.repeat(np.arange(len(features)) * size, np.diff(offsets)) + places[used]
        result = np.empty((len(features), len(found.intercepts), size))
        for output, weights in enumerate(found.values.T):
            parts = np.bincount(cells, values * weights[used], len(features) * size)
            usual = np.bincount(places, found.means * weights, size)
            result[:, output] = parts.reshape(-1, size) - usual
        result[:, :, -1] = self.biases
        return result

    def _margins(self, numbers: Matrix, indicators: Matrix | None) -> np.ndarray:
        """Score the two kinds of terms apart, since joining them would take most of the time."""
        if indicators is None:
            return self.coefficients.scores(Features(self._finite(numbers)))
        first, later = self._halves
        return first.scores(Features(self._finite(numbers))) + later.scores(Features(indicators))

    @cached_property
    def _halves(self) -> tuple[Coefficients, Coefficients]:
        found, inputs = self.coefficients, self.expansion.inputs
        cut = found.slots.searchsorted(inputs)
        return (
            Coefficients(found.slots[:cut], found.values[:cut], found.intercepts),
            Coefficients(found.slots[cut:] - inputs, found.values[cut:], 0 * found.intercepts),
        )

    def _finite(self, numbers: Matrix) -> Matrix:
        """Replace missing values by the means of training, and refuse what is still not finite."""
        if np.isfinite(numbers.values).all():
            return numbers
        if (means := self.coefficients.means) is not None:
            numbers = filled(numbers, self.coefficients.slots, means)
        if len(faults := (~np.isfinite(numbers.values)).nonzero()[-1]):
            slot = numbers.slots[faults[0]] if isinstance(numbers, SparseMatrix) else faults[0]
            name = self.input_name(int(slot))
            raise InputError(not_finite_message(name, takes_missing=means is not None))
        return numbers
