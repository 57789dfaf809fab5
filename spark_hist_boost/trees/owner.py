"""Turns its share of the merged histograms into best splits, and keeps parents to subtract from."""

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Owner, expected
from spark_hist_boost.trees.hist.histogram import Histogram
from spark_hist_boost.trees.hist.layout import Spans
from spark_hist_boost.trees.hist.search import as_found, best_columns
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import NO_NODE, Found, Request
from spark_hist_boost.trees.train.reports import passed_on


class TreeOwner(Owner):
    def __init__(self, problem: Problem, share: int, shares: int) -> None:
        self._problem, self._share, self._shares = problem, share, shares
        self._kept: dict[int, Histogram] = {}  # by node

    def settle(self, message: Message, merged: Message) -> Message:
        request = Request.unpacked(message)
        self._kept = {node: self._kept[node] for node in request.keep.tolist()}
        searches = request.searches
        spans = [self._spans(request, output) for output in searches.outputs.tolist()]
        sources = searches.nodes, searches.built, searches.parents
        listed = zip(*(array.tolist() for array in sources), spans, strict=True)
        for node, built, parent, own in listed:
            histogram = _received(merged, built, own)
            if parent != NO_NODE:
                histogram = self._kept.pop(parent).less(histogram)
            self._kept[node] = histogram.detached()
        histograms = [self._kept[node] for node in searches.nodes.tolist()]
        return passed_on(merged) | find_splits(self._problem, request, histograms, spans)._asdict()

    def _spans(self, request: Request, output: int) -> Spans:
        tree = self._problem.layout.of_tree(request.draws[output])
        return tree.shares(self._shares)[self._share].spans


def _received(merged: Message, place: int, spans: Spans) -> Histogram:
    histogram = Histogram.received(merged, place)
    expected(histogram.dense, np.int64, (spans.bins, 3))
    return histogram


def find_splits(
    problem: Problem, request: Request, histograms: list[Histogram], spans: list[Spans]
) -> Found:
    """For the nodes that a request has to be searched."""
    rules, draws = problem.rules_by_search(request), request.searches.draws
    listed = zip(histograms, spans, rules, draws, strict=True)
    best = [best_columns(problem.layout, *search, 1) for search in listed]
    return as_found(problem.layout, histograms, best)
