"""Voting: a search takes two rounds, and only a few columns' histograms travel.

In the first, each shard searches its own rows and nominates its best columns for each node. Those
with the greatest gain in sum are elected. The second round merges their bins that have rows,
and finds the split as usual. So the trees depend on how the rows are shared out.
"""

import math

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Exchange, Owner, Store
from spark_hist_boost.trees.hist.gain import Rules
from spark_hist_boost.trees.hist.histogram import (
    COUNT,
    KEY,
    NO_CELLS,
    Histogram,
    as_message,
    bin_of,
)
from spark_hist_boost.trees.hist.layout import Layout, Spans, TreeLayout
from spark_hist_boost.trees.hist.search import best_columns
from spark_hist_boost.trees.own_histograms import OwnHistograms
from spark_hist_boost.trees.owner import find_splits
from spark_hist_boost.trees.parallel.data import DataShard
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request
from spark_hist_boost.trees.train.reports import passed_on, raise_fault

VOTES = "votes"  # float64 (nominations, 3): the node's place in the search, the column, its gain
_ELECTED = "elected"  # int64 (searched nodes, top_k): columns, ascending, then -1 for the rest
_NOMINEES_A_SEAT = 5  # a nomination is a few bytes, and a missing one counts as no gain at all
_RIVAL = 2 / 3  # a column with less than this share of the leader's votes is not worth its bytes
_NO_BINS = np.empty((0, 3), np.int64)


def ask_by_vote(exchange: Exchange, request: Request) -> Message:
    election = exchange.ask(request.packed())
    raise_fault(election)
    if not len(request.searches.nodes):
        return election
    found = exchange.ask(request._replace(asked={_ELECTED: election.pop(_ELECTED)}).packed())
    return found | election | {"sizes": election["sizes"] // exchange.costs.workers}


class VotingShard(DataShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store)
        self._own = OwnHistograms()

    def _report(self, request: Request) -> Message:
        if _ELECTED not in request.asked:
            self._own.trim(request)
        histograms = self._own.searched(request, self._histogram)
        trees = [self._layout.of_tree(draw) for draw in request.draws[request.searches.outputs]]
        if _ELECTED not in request.asked:
            return self._nominations(request, histograms, trees)
        elected = (columns[columns >= 0] for columns in request.asked[_ELECTED])
        listed = zip(histograms, trees, elected, strict=True)
        return as_message([_listed(self._layout, *each) for each in listed], sparse=True)

    def _nominations(
        self, request: Request, histograms: list[Histogram], trees: list[TreeLayout]
    ) -> Message:
        problem, votes = self._problem, []
        listed = zip(histograms, trees, problem.rules_by_search(request), strict=True)
        for place, (histogram, tree, whole) in enumerate(listed):
            rules = _for_share(whole, self._rows.training / problem.rows)
            search = histogram, tree.shares(1)[0].spans, rules, request.searches.draws[place]
            best = best_columns(problem.layout, *search, _NOMINEES_A_SEAT * problem.settings.top_k)
            votes += [(place, candidate.column, candidate.gain) for candidate in best]
        sizes = np.array([histogram.nbytes for histogram in histograms], np.int64)
        return {VOTES: np.array(votes, float).reshape(-1, 3), "sizes": sizes}


def _for_share(rules: Rules, share: float) -> Rules:
    """What is asked of all rows, scaled down to one shard's share of them."""
    sums = "min_hessian", "min_gain", "l2", "l1", "smoothing", "category_l2"
    return rules._replace(
        min_rows=max(math.floor(rules.min_rows * share), 1),
        min_category_rows=math.floor(rules.min_category_rows * share),
        **{name: getattr(rules, name) * share for name in (*sums, "min_ranked_rows")},
    )


def _listed(
    layout: Layout, histogram: Histogram, tree: TreeLayout, columns: np.ndarray
) -> Histogram:
    """The columns' bins that have rows, as cells whose keys are their places among all of them."""
    parts = [_NO_BINS]
    for column, size in zip(columns.tolist(), layout.sizes(columns).tolist(), strict=True):
        if layout.sparse[column]:
            bins, cells = np.zeros((size, 3), np.int64), histogram.cells_of(column, column + 1)
            bins[bin_of(cells[:, KEY])] = cells[:, :KEY]
            bins[layout.defaults[column]] = histogram.total - bins.sum(axis=0)
        else:
            bins = histogram.dense[tree.starts[layout.dense.searchsorted(column)] :][:size]
        parts.append(bins)
    bins = np.concatenate(parts)
    places = np.flatnonzero(bins[:, COUNT])
    return Histogram(histogram.total, _NO_BINS, np.column_stack([bins[places], places]))


def _spread(merged: Message, place: int, spans: Spans) -> Histogram:
    """The reverse of `_listed`."""
    listed, bins = Histogram.received(merged, place), np.zeros((spans.bins, 3), np.int64)
    bins[listed.cells[:, KEY]] = listed.cells[:, :KEY]
    return Histogram(listed.total, bins, NO_CELLS)


class VotingOwner(Owner):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def settle(self, message: Message, merged: Message) -> Message:
        request = Request.unpacked(message)
        if _ELECTED not in request.asked:
            elected = _elect(merged[VOTES], len(merged["sizes"]), self._problem.settings.top_k)
            return passed_on(merged) | {_ELECTED: elected, "sizes": merged["sizes"]}
        spans = [self._problem.layout.spans(own[own >= 0]) for own in request.asked[_ELECTED]]
        histograms = [_spread(merged, place, own) for place, own in enumerate(spans)]
        return find_splits(self._problem, request, histograms, spans)._asdict()


def _elect(votes: np.ndarray, nodes: int, count: int) -> np.ndarray:
    votes = votes[np.argsort(votes[:, 2])]  # so that the sums do not depend on who voted first
    elected = np.full((nodes, count), -1)
    for place, seats in enumerate(elected):
        _, columns, gains = votes[votes[:, 0] == place].T
        nominees, which = np.unique(columns, return_inverse=True)
        sums = np.bincount(which, gains)
        leaders = np.argsort(-sums, kind="stable")[:count]
        winners = np.sort(nominees[leaders[sums[leaders] >= _RIVAL * sums.max(initial=0)]])
        seats[: len(winners)] = winners
    return elected
