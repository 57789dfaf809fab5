"""How far each factor's coefficients are shrunk towards 0, chosen from the data.

Without a penalty, a level whose rows all have one label gets an infinite coefficient, and thousands
of small levels fit noise. So a factor's coefficients have a normal prior, as random effects do. Its
*precision* is 1 / variance, and no one value suits both a passenger's sex and a plane's number.

The precisions are estimated on the driver, from a sample, by empirical Bayes. A model of the
factors alone is fitted by Newton steps on one factor at a time, each class against the rest. Before
a step, the factor takes the precision under which its levels' residuals are most probable.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import numbered, run_bounds
from spark_hist_boost.linear.expansion import NO_LEVEL

USUAL_PRECISION = 1.0  # Log-odds commonly differ by about 1.

# The candidates lie far apart, so that rounding errors do not change the choice.
_CANDIDATES = USUAL_PRECISION * 2.0 ** np.arange(-4, 13)
_DOUBT = 1.5  # the standard deviation of a precision's logarithm, before any row is seen
_SWEEPS = 4
_LONGEST_STEP = 2.0  # Newton's method overshoots where a probability is near 0 or 1.
_MOST_ROWS, _MOST_CELLS = 300_000, 2_000_000  # A cell is one row, factor and class.


class Sample(NamedTuple):
    """Rows that are chosen and ordered by their hashes. Equal rows are listed once."""

    hashes: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    classes: np.ndarray
    levels: np.ndarray  # (rows, factors)

    def up_to(self, limit: int) -> "Sample":
        return self._distinct(np.flatnonzero(self.hashes <= np.uint64(limit)))

    def merged(self, other: "Sample") -> "Sample":
        joined = Sample(*map(np.concatenate, zip(self, other, strict=True)))
        return joined._distinct(np.arange(len(joined.hashes)))

    def _distinct(self, rows: np.ndarray) -> "Sample":
        rows = rows[np.argsort(self.hashes[rows], kind="stable")]
        bounds = run_bounds(self.hashes[rows])
        counts = np.diff(np.append(0, self.counts[rows].cumsum())[bounds])
        return Sample(*(array[rows[bounds[:-1]]] for array in self))._replace(counts=counts)


def sample_rows(factors: int, classes: int) -> int:
    """Return how many rows the sample should have."""
    outputs = classes if classes > 2 else 1
    return min(_MOST_CELLS // (factors * outputs), _MOST_ROWS) if factors else 0


def precisions(sample: Sample, classes: int) -> list[float]:
    """Return the precision of each factor's prior."""
    chosen = [USUAL_PRECISION] * sample.levels.shape[1]
    if classes < 2 or not len(sample.hashes):
        return chosen
    relative = sample.weights / sample.weights.max()
    # In this unit, the weights add up to the effective number of rows.
    weights = sample.counts * relative * (sample.counts @ relative) / (sample.counts @ relative**2)
    targets = sample.classes == np.arange(0 if classes > 2 else 1, classes)[:, None]
    shares = (targets @ weights + 0.5) / (weights.sum() + 1)
    margins = np.repeat(np.log(shares / (1 - shares))[:, None], len(weights), axis=1)

    levels = [numbered(column - NO_LEVEL)[1] for column in sample.levels.T]
    rows = [np.bincount(column, sample.counts) for column in levels]
    effects = [np.zeros((len(targets), len(counts))) for counts in rows]
    # Coarse factors go first, so that a fine one is not credited with the groups that it lies in.
    for factor in sorted(range(len(levels)), key=lambda place: len(rows[place])) * _SWEEPS:
        column, old = levels[factor], effects[factor]
        fitted = 0.5 + 0.5 * np.tanh(margins / 2)
        residuals = weights * (targets - fitted), weights * fitted * (1 - fitted)
        slopes, curvatures = (np.array([np.bincount(column, r) for r in rs]) for rs in residuals)
        slopes += curvatures * old  # This is the slope at 0, by the quadratic approximation.
        telling = rows[factor] > 1  # One row cannot show how far the levels differ.
        chosen[factor] = _likeliest(slopes[:, telling], curvatures[:, telling])
        step = (slopes / (curvatures + chosen[factor]) - old).clip(-_LONGEST_STEP, _LONGEST_STEP)
        old += step
        margins += step[:, column]
    return chosen


def _likeliest(slopes: np.ndarray, curvatures: np.ndarray) -> float:
    """Return the most probable precision, by Laplace's approximation of each level's evidence."""
    evidence = [
        (slopes**2 / (curvatures + precision) - np.log1p(curvatures / precision)).sum()
        for precision in _CANDIDATES
    ]
    surprise = (np.log(_CANDIDATES / USUAL_PRECISION) / _DOUBT) ** 2
    return float(_CANDIDATES[np.argmax(evidence - surprise)])
