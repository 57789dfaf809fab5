"""What each feature does to a linear model's scores when it takes its value from another row.

Only the entries of the two rows are read, so a sparse row costs as little as it has of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import Matrix
from spark_hist_boost.linear.predictor import LinearPredictor
from spark_hist_boost.trees.model.swaps import Changes

_MOST_CELLS = 1 << 21  # entries times outputs, at a time


@dataclass(frozen=True)
class LinearSwaps:
    """A linear model whose coefficients each belong to one feature, as in `TreeSwaps`."""

    predictor: LinearPredictor
    owners: np.ndarray  # by coefficient: its feature

    def changes(self, features: Features, donors: Features) -> Iterator[Changes]:
        """Yield the pairs whose scores change, each once. Row i has the donor `donors[i]`."""
        found, count = self.predictor.coefficients, len(features)
        sides = [found.used(self.predictor.terms(side)) for side in (features, donors)]
        step = max(_MOST_CELLS * count // max(sides[0].values.size * len(found.intercepts), 1), 1)
        for start in range(0, count, step):
            own, given = (self._parts(side.rows(start, start + step)) for side in sides)
            keys = [side.features * count + side.rows + start for side in (own, given)]
            pairs, places = np.unique(np.concatenate(keys), return_inverse=True)
            before, after = (
                np.array([np.bincount(at, amounts, len(pairs)) for amounts in side.amounts])
                for side, at in zip((own, given), np.split(places, [len(own.rows)]), strict=True)
            )
            differs = (before != after).any(axis=0)
            owners, rows = np.divmod(pairs[differs], count)
            yield Changes(owners, rows, (after - before)[:, differs])

    def _parts(self, terms: Matrix) -> Changes:
        """Return what each entry adds to its row's scores. A feature may have several in a row."""
        values, places, offsets = terms.entries()
        rows = np.repeat(np.arange(len(terms)), np.diff(offsets))
        weights = self.predictor.coefficients.values[places]
        return Changes(self.owners[places], rows, weights.T * values)
