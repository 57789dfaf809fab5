"""A linear model's scores as a sum of *terms*, one for each feature, which explain it directly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spark_hist_boost.data.arrays import SlotIndex
from spark_hist_boost.data.features import Features
from spark_hist_boost.records import Uncached
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.trees.model.swaps import Changes

_MOST_CELLS = 1 << 21  # of terms at a time


@dataclass(frozen=True)
class LinearTerms(Uncached):
    """A linear model whose coefficients each belong to one feature."""

    model: LinearModel
    used: np.ndarray  # the features that have a coefficient, ascending
    owners: np.ndarray  # by coefficient: its feature's index in `used`

    @classmethod
    def of(
        cls, model: LinearModel, feature_of: Callable[[np.ndarray], np.ndarray]
    ) -> "LinearTerms":
        """Group the coefficients. `feature_of` maps input slots to features."""
        sources = model.coefficients.slots.astype(np.int64)
        return cls(model, *np.unique(feature_of(sources), return_inverse=True))

    def terms(self, features: Features) -> Changes:
        """Return what the rows' entries add to their scores. A pair may be listed several times."""
        values, places, offsets = features.numbers.restricted(self._index).entries()
        rows = np.repeat(np.arange(len(features)), np.diff(offsets))
        return Changes(self.owners[places], rows, self.model.coefficients.values[places].T * values)

    def changes(self, features: Features, donors: Features) -> Iterator[Changes]:
        """Yield the pairs whose scores change, each once. Row i has the donor `donors[i]`."""
        count = len(features)
        step = max(
            _MOST_CELLS * count // max(features.numbers.values.size * self.model.outputs, 1), 1
        )
        for start in range(0, count, step):
            stop = min(start + step, count)
            own, given = (self.terms(side.rows(start, stop)) for side in (features, donors))
            keys = [side.features * count + side.rows + start for side in (own, given)]
            pairs, places = np.unique(np.concatenate(keys), return_inverse=True)
            before, after = (
                np.array([np.bincount(at, amounts, len(pairs)) for amounts in side.amounts])
                for side, at in zip((own, given), np.split(places, [len(own.rows)]), strict=True)
            )
            differs = (before != after).any(axis=0)
            yield Changes(*np.divmod(pairs[differs], count), (after - before)[:, differs])

    @cached_property
    def _index(self) -> SlotIndex:
        return SlotIndex(self.model.coefficients.slots)
