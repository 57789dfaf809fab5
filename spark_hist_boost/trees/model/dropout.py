"""DART's schedule: which earlier trees an iteration leaves out, and what that does to them.

An iteration that drops k iterations fits its trees to the model without those. Its trees then get
1 / (k + 1) of the step, and the dropped ones keep k / (k + 1) of their values (Rashmi and
Gilad-Bachrach, 2015). The initial score and an initial model are never dropped. The schedule
depends on the seed alone, so a model can work out the weights that it had at any iteration.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.hashing import key_of, mix

# As in LightGBM, half of the iterations drop nothing, and the others about 50 at most.
_SKIPPED, _MOST_DROPPED = 0.5, 50


class Dropout(NamedTuple):
    """The schedule of one fit. At the rate 0 it drops nothing."""

    rate: float
    seed: int

    def dropped(self, iteration: int) -> np.ndarray:
        """Return the earlier iterations that this one leaves out."""
        if not (self.rate and iteration):
            return np.empty(0, np.intp)
        keys = np.arange(iteration + 1, dtype=np.uint64) + key_of("dropout", self.seed, iteration)
        draws = mix(keys) * 2.0**-64
        rate = min(self.rate, _MOST_DROPPED / iteration) if draws[-1] >= _SKIPPED else 0.0
        return np.flatnonzero(draws[:-1] < rate)

    def share(self, iteration: int) -> float:
        """Return the share of the step that an iteration's trees get."""
        return 1 / (len(self.dropped(iteration)) + 1)

    def advance(self, factors: np.ndarray) -> np.ndarray:
        """Return the `factors` after one more iteration."""
        dropped, factors = self.dropped(len(factors)), np.append(factors, 1.0)
        factors[dropped] *= len(dropped) / (len(dropped) + 1)
        return factors

    def factors(self, iterations: int) -> np.ndarray:
        """Return what is left of each iteration's first values, once so many are finished."""
        factors = np.empty(0)
        for _ in range(iterations):
            factors = self.advance(factors)
        return factors
