"""The LambdaMART loss and the NDCG metric.

A row's label is its relevance *grade* g. The row gains 2**g - 1, discounted by log2(1 + position).
A query's NDCG is its rows' total gain over that of the ideal order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.losses.elementary import exp, log, log_of
from spark_hist_boost.losses.loss import TOP_GRADE, UNGRADED, Derivatives, Loss, Truth
from spark_hist_boost.losses.regression import SquaredLoss

_LN2 = 0.6931471805599453
_LEAST_GAP = 0.01  # added to the gap between two scores, by which their pair's weight is divided


@dataclass(frozen=True)
class LambdaRank(Loss):
    """Each pair of rows is pushed apart in proportion to what swapping them does to the NDCG.

    A row's loss is its query's 1 - NDCG.
    """

    name = "lambdarank"
    has_link = by_query = True
    refused_labels = (UNGRADED,)
    positions: int = 30  # a pair counts if one of its rows is ranked this high

    def against(self, scores: np.ndarray, truth: Truth) -> Derivatives:
        order, ranked = _ranked(scores[0], truth)
        values, ideals = _ndcg(ranked, self.positions)
        gradients, hessians = np.empty((2, *scores.shape))
        gradients[0, order], hessians[0, order] = _lambdas(ranked, ideals, self.positions)
        shortfalls = np.maximum(1.0 - values, 0.0)
        return Derivatives(gradients, hessians, shortfalls.repeat(np.diff(truth.queries)))

    @property
    def rowwise(self) -> Loss:
        return SquaredLoss()


def ndcg(scores: np.ndarray, truth: Truth, positions: int) -> np.ndarray:
    """Return each query's NDCG. Tied rows share positions, and a query with no gain gets 1."""
    return _ndcg(_ranked(scores, truth)[1], positions)[0]


class _Ranked(NamedTuple):
    """Each query's rows by descending score. Equal scores stay in the order of the rows."""

    scores: np.ndarray
    grades: np.ndarray  # int64
    queries: np.ndarray  # as in `Truth`
    discounts: np.ndarray  # by position from 0, as far as the longest query


def _ranked(scores: np.ndarray, truth: Truth) -> tuple[np.ndarray, _Ranked]:
    lengths = np.diff(truth.queries)
    order = np.lexsort((-scores, np.arange(len(lengths)).repeat(lengths)))
    discounts = _LN2 / log_of(np.arange(lengths.max(initial=0)) + 2.0)
    grades = truth.labels[order].astype(np.int64)
    return order, _Ranked(scores[order], grades, truth.queries, discounts)


@helper
def _gain(grade: int) -> float:
    return float((1 << grade) - 1)


@helper
def _ideal_gain(grades: np.ndarray, discounts: np.ndarray, counts: np.ndarray) -> float:
    """Return the gain of the best order. `counts` is scratch space, all zeros before and after."""
    total, position = 0.0, 0
    for grade in grades:
        counts[grade] += 1
    for grade in range(TOP_GRADE, -1, -1):
        for _ in range(min(counts[grade], len(discounts) - position)):
            total, position = total + _gain(grade) * discounts[position], position + 1
        counts[grade] = 0
    return total


@helper
def _gain_by_score(scores: np.ndarray, grades: np.ndarray, discounts: np.ndarray) -> float:
    total, first = 0.0, 0
    while first < min(len(scores), len(discounts)):
        stop, gains, shared = first, 0.0, 0.0
        while stop == first or (stop < len(scores) and scores[stop] == scores[first]):
            gains += _gain(grades[stop])
            shared += discounts[stop] if stop < len(discounts) else 0.0
            stop += 1
        total, first = total + gains * shared / (stop - first), stop
    return total


@kernel
def _ndcg(ranked: _Ranked, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's NDCG and its ideal gain."""
    values, ideals = np.empty(len(ranked.queries) - 1), np.empty(len(ranked.queries) - 1)
    counts, discounts = np.zeros(TOP_GRADE + 1, np.int64), ranked.discounts[:positions]
    for query in range(len(values)):
        start, stop = ranked.queries[query], ranked.queries[query + 1]
        ideals[query] = _ideal_gain(ranked.grades[start:stop], discounts, counts)
        gained = _gain_by_score(ranked.scores[start:stop], ranked.grades[start:stop], discounts)
        values[query] = gained / ideals[query] if ideals[query] else 1.0
    return values, ideals


@kernel
def _lambdas(ranked: _Ranked, ideals: np.ndarray, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients and hessians. As in LightGBM, a query's total is cut to its log."""
    gradients, hessians = np.zeros(len(ranked.scores)), np.zeros(len(ranked.scores))
    pair_gradients, pair_hessians = np.empty(len(ranked.discounts)), np.empty(len(ranked.discounts))
    for query in range(len(ideals)):
        start, stop, total = ranked.queries[query], ranked.queries[query + 1], 0.0
        for upper in range(start, min(start + positions, stop - 1) if ideals[query] else start):
            _pair_with_lower(
                ranked, start, upper, stop, 1.0 / ideals[query], pair_gradients, pair_hessians
            )
            gradient, hessian = gradients[upper], hessians[upper]
            for i in range(uint64(stop - upper - 1)):
                gradient, hessian = gradient - pair_gradients[i], hessian + pair_hessians[i]
                gradients[uint64(upper + 1) + i] += pair_gradients[i]
                hessians[uint64(upper + 1) + i] += pair_hessians[i]
                total += 2.0 * abs(pair_gradients[i])
            gradients[upper], hessians[upper] = gradient, hessian
        factor = log(1.0 + total) / (_LN2 * total) if total else 1.0
        for row in range(start, stop):
            gradients[row], hessians[row] = gradients[row] * factor, hessians[row] * factor
    return gradients, hessians


@helper
def _pair_with_lower(
    ranked: _Ranked,
    start: int,
    upper: int,
    stop: int,
    unit: float,
    pair_gradients: np.ndarray,
    pair_hessians: np.ndarray,
) -> None:
    """Write what `upper` adds to each lower row's gradient and hessian, in a vectorised loop."""
    scores, grades, discounts = ranked.scores, ranked.grades, ranked.discounts
    score, gain, discount = scores[upper], _gain(grades[upper]), discounts[upper - start]
    spread = scores[start] != scores[stop - 1]
    for i in range(uint64(stop - upper - 1)):
        lower = uint64(upper + 1) + i
        gap, lead = score - scores[lower], gain - _gain(grades[lower])
        change = lead * (discount - discounts[lower - uint64(start)]) * unit
        change /= _LEAST_GAP + gap if spread else 1.0
        odds = exp(-gap)
        likelier = 1.0 / (1.0 + odds)
        pair_gradients[i] = change * (odds * likelier if lead > 0 else likelier)
        pair_hessians[i] = abs(change) * odds * likelier * likelier
