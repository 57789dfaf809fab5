"""Harrell's concordance: of the pairs whose order is known, the share that is predicted in order.

A pair's order is known if the earlier of its rows had the event. A row that is censored at the very
time of an event outlived it, and two events at one time are not compared. A pair weighs the product
of its rows' weights, and counts half if its predictions are equal.
"""

import numpy as np

from spark_hist_boost.compiled import kernel
from spark_hist_boost.losses.loss import Truth


def concordance(lifetimes: np.ndarray, truth: Truth) -> float:
    """Return the concordance of predictions that rise with the time, or 0.5 if no pair is known."""
    times, events = truth.labels.T
    weights = truth.weights / truth.weights.max() if len(truth.weights) else np.ones(len(times))
    return from_pair_sums(*pair_sums(exit_order(times, events), events, lifetimes, weights))


def exit_order(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return the times, with each censored one moved just past the events that tie with it."""
    return np.where(events == 1, times, np.nextafter(times, np.inf))


def pair_sums(
    exits: np.ndarray, events: np.ndarray, lifetimes: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Weigh the pairs of an event and a row with a greater exit, in O(n log n).

    Return the weight of those in order minus that of those out of order, and the weight of all.
    """
    distinct, ranks = np.unique(lifetimes, return_inverse=True)
    order = np.argsort(-exits, kind="stable")
    rows = exits[order].astype(float), events[order] == 1, ranks[order], weights[order]
    return _sweep(*rows, len(distinct))


def from_pair_sums(lead: float, total: float) -> float:
    return min(max(0.5 + 0.5 * lead / total, 0.0), 1.0) if total else 0.5


@kernel
def _sweep(
    exits: np.ndarray, events: np.ndarray, ranks: np.ndarray, weights: np.ndarray, count: int
) -> tuple[float, float]:
    """Go back in time, with the later rows' weights by rank in two Fenwick trees."""
    lower, higher = np.zeros(count + 1), np.zeros(count + 1)  # The second has the ranks reversed.
    lead = total = later = 0.0
    entered = 0
    for row in range(len(exits)):
        while exits[entered] > exits[row]:
            for tree, node in (lower, ranks[entered] + 1), (higher, count - ranks[entered]):
                while node <= count:
                    tree[node] += weights[entered]
                    node += node & -node
            later += weights[entered]
            entered += 1
        if events[row]:
            balance = 0.0
            for tree, node, sign in (lower, ranks[row], -1), (higher, count - 1 - ranks[row], 1):
                while node:
                    balance += sign * tree[node]
                    node &= node - 1
            lead, total = lead + weights[row] * balance, total + weights[row] * later
    return lead, total
