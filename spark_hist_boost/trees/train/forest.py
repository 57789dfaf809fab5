"""The leaves of a random forest under a link: the logarithms of their rows' means, or odds.

Boosting mends a short or long Newton step with later trees. A forest's trees all start from the
same scores, so each leaf has to land on its value at once. One more round counts what is observed
and what is expected in each leaf, exactly.
"""

from fractions import Fraction

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.losses.elementary import log_of_fraction
from spark_hist_boost.losses.exact import from_digits, weighted_sum
from spark_hist_boost.trees.hist.gain import Rules
from spark_hist_boost.trees.train.reports import SUMS

# As digits (leaves + 1, sides, 2, digits). The last is of all rows, under the trees so far.
COUNTS = f"{SUMS}.counts"


def digits_of(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A shard's side. `terms` are as `LinkLoss.observed_and_expected` gives them."""
    return np.array([[weighted_sum(own, weights).digits() for own in side] for side in terms])


def fitted_leaves(result: Message, trees: int, unit: float, rules: Rules) -> list[float]:
    """The values of a new tree's leaves, where the output has this many trees already.

    A mean of logarithms lies below the logarithm of the mean, by far where events are rare. So
    the new tree also takes on the shift that the earlier ones need to predict the right total.
    """
    *leaves, whole = ([list(map(from_digits, side)) for side in own] for own in result[COUNTS])
    # An observation may be far smaller than the typical one, and then a leaf's sum shows it.
    least = min([Fraction(unit), *(side[0] for leaf in leaves for side in leaf if side[0])])
    owed = trees * _shift(whole, least, 0.0, 0.0)
    return [_shift(leaf, least, rules.l1, rules.l2) + owed for leaf in leaves]


def _shift(sides: list[list[Fraction]], least: Fraction, l1: float, l2: float) -> float:
    ratios = []
    for observed, expected in sides:
        # Where nothing is observed, half the least observation keeps the logarithm finite.
        observed = observed or min(least, expected) / 2
        observed += max(-Fraction(l1), min(expected - observed, Fraction(l1)))
        ratios.append((observed + Fraction(l2)) / (expected + Fraction(l2)) if expected else 1)
    return log_of_fraction(Fraction(ratios[0], *ratios[1:]))
