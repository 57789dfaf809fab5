"""The best columns for one node, from its histogram.

Sums stay integers until a score is computed, so equal row sets have equal scores. Ties go to the
lowest column, then the lowest bin.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.trees.hist.category_splits import best_categories
from spark_hist_boost.trees.hist.gain import Rules, Sums, bars
from spark_hist_boost.trees.hist.histogram import Histogram
from spark_hist_boost.trees.hist.layout import Layout, Spans
from spark_hist_boost.trees.hist.numeric_splits import (
    DEFAULT_BIN,
    EVERY_VALUE,
    Threshold,
    best_dense_thresholds,
    best_sparse_thresholds,
)
from spark_hist_boost.trees.train.protocol import Found


class Candidate(NamedTuple):
    score: float  # of the two children; splits are compared by it, since a gain is rounded again
    gain: float
    column: int
    left: Sums  # these two hold only for the best candidate
    goes_left: np.ndarray  # by bin
    threshold: float = np.nan  # as in `Found`


def best_columns(
    layout: Layout, histogram: Histogram, spans: Spans, rules: Rules, draw: np.ndarray, count: int
) -> list[Candidate]:
    """Up to `count`, the best first. Only the kernels of the kinds at hand get compiled."""
    total = tuple(histogram.total.tolist())
    parent, bar = bars(total, rules)
    scores, columns = np.full((3, count), bar), np.full((3, count), -1)
    splits = {}
    if len(spans.numeric):
        ranking = rules, draw, scores[0], columns[0]
        threshold = best_dense_thresholds(histogram.dense, spans.numeric, total, *ranking)
        splits[0] = _sides(layout, columns[0, 0], threshold)
    if len(histogram.cells):
        threshold = best_sparse_thresholds(
            histogram.cells, total, rules, draw, scores[1], columns[1]
        )
        splits[1] = _sides(layout, columns[1, 0], threshold)
    if len(spans.categorical):
        goes_left = np.empty(layout.widest, np.bool_)
        ranking = rules, draw, scores[2], columns[2]
        left = best_categories(histogram.dense, spans.categorical, total, *ranking, goes_left)
        splits[2] = left, goes_left
    candidates = [
        Candidate(score, score - parent, column, *split)
        for kind, split in splits.items()
        for score, column in zip(scores[kind].tolist(), columns[kind].tolist(), strict=True)
        if column >= 0
    ]
    return ranked(candidates)[:count]


def ranked(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda each: (-each.score, each.column))


def as_found(layout: Layout, histograms: list[Histogram], best: list[list[Candidate]]) -> Found:
    """`best` has each node's candidates, ranked."""
    found = Found.nothing(len(histograms), layout.mask_bytes)
    for place, (histogram, candidates) in enumerate(zip(histograms, best, strict=True)):
        found.totals[place], found.sizes[place] = histogram.total, histogram.nbytes
        for first in candidates[:1]:
            found.scores[place], found.gains[place] = first.score, first.gain
            found.lefts[place], found.masks[place] = first.left, np.packbits(first.goes_left)
            found.columns[place], found.thresholds[place] = first.column, first.threshold
    return found


def _sides(layout: Layout, column: int, threshold: Threshold) -> tuple[Sums, np.ndarray]:
    left, last, missing_left = threshold
    if last == DEFAULT_BIN:
        last = int(layout.defaults[column])
    elif last == EVERY_VALUE:
        last = int(layout.edge_counts[column]) + 1
    goes_left = np.zeros(layout.widest, np.bool_)
    goes_left[: last + 1], goes_left[0] = True, missing_left
    return left, goes_left
