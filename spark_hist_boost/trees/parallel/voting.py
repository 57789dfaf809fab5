"""Voting: a search takes two exchanges, and only a few columns' histograms travel.

In the first, each shard searches its own rows and nominates its best columns for each node. Those
with the greatest gain in sum are elected. The second merges their bins that have rows,
and finds the split as usual. So the trees depend on how the rows are shared out.
"""

import math
from functools import partial

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store, expected
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.hist.batch import (
    NO_COLUMN,
    NO_NODE,
    SEARCHES,
    Batch,
    Splits,
    for_one_worker,
)
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.histogram import CELLS, COUNT, KEY, Histograms, bin_of, within
from spark_hist_boost.trees.hist.layout import Layout, TreeLayouts
from spark_hist_boost.trees.hist.splitting import Searcher
from spark_hist_boost.trees.parallel.local_search import SEARCHING, SearchingShard, search_question
from spark_hist_boost.trees.train.booster import Shards, SplitFinder
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import MAXIMA, Request

# int64 (nominations, 3): the node's place in the batch, the column, and its gain's upper 32 bits.
VOTES = "votes"
_SIZES = f"{MAXIMA}.sizes"
_ELECTED = "elected"  # int64 (searched nodes, top_k): columns, ascending, then -1 for the rest
_NOMINEES_A_SEAT = 5  # a nomination is a few bytes, and a missing one counts as no gain at all
_RIVAL = 2 / 3  # a column with less than this share of the leader's votes is not worth its bytes


class Voting(SplitFinder):
    def __init__(self, problem: Problem, grower: Grower, shards: Shards) -> None:
        self._problem, self._grower, self._shards = problem, grower, shards
        self.best = Splits.stacked(for_one_worker, grower.pace.capacity, problem.layout.mask_bytes)

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        return [partial(self._vote, params)]

    def _vote(self, params: SplitParams) -> None:
        grower, count = self._grower, int(self._grower.batch.sizes[SEARCHES])
        election = self._shards.ask(question := search_question(grower))
        seats = min(self._problem.settings.top_k, len(self._problem.layout))
        elected = _elect(election[VOTES], count, seats)
        # Without a pool, a shard may have lost the histograms since the first question.
        sums = self._shards.ask(({} if grower.pool_bytes else question) | {_ELECTED: elected})
        _search_elected(self._problem.layout, grower.batch, elected, sums, params, self.best.of(0))
        self.best.info["size"][0, :count] = election[_SIZES]


class VotingShard(SearchingShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, problem.layout)
        self._ranks = min(_NOMINEES_A_SEAT * problem.settings.top_k, len(problem.layout))

    def _split_params(self, scale: np.ndarray) -> SplitParams:
        return _for_share(super()._split_params(scale), self._rows.training / self._problem.rows)

    def _for_strategy(self, request: Request) -> Message:
        if _ELECTED not in request.asked:
            return _nominations(self._searched(request)) if SEARCHING in request.asked else {}
        searcher = self._summed(request) if SEARCHING in request.asked else self._searcher
        assert searcher is not None
        totals, cells, elected = [], [], request.asked[_ELECTED]
        for place, columns in enumerate(elected):
            total, bins = self._bins_of(searcher, place, columns[columns != NO_COLUMN])
            filled = np.flatnonzero(bins[:, COUNT])
            first = place * elected.shape[1] * self._layout.widest
            cells.append(np.column_stack([bins[filled], first + filled]))
            totals.append(total)
        return {"totals": np.array(totals), CELLS: np.concatenate(cells)}

    def _bins_of(
        self, searcher: Searcher, place: int, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A searched node's total, and all bins of these columns, one column after another."""
        search, layout, parts = searcher.batch.searches[place], self._layout, []
        total, dense, cells = searcher.pool.histogram_of(search["node"])
        for column, size in zip(columns.tolist(), layout.sizes(columns).tolist(), strict=True):
            if layout.sparse[column]:
                bins, own = np.zeros((size, 3), np.int64), within(cells, column, column + 1)
                bins[bin_of(own[:, KEY])] = own[:, :KEY]
                bins[layout.defaults[column]] = total - bins.sum(axis=0)
            else:
                first = self.layouts.starts[search["tree"], layout.dense.searchsorted(column)]
                bins = dense[first : first + size]
            parts.append(bins)
        return total, np.concatenate([dense[:0], *parts])


def _nominations(searcher: Searcher) -> Message:
    best, votes = searcher.best.info[: searcher.batch.sizes[SEARCHES]], [np.empty((0, 3), np.int64)]
    for place, parent_score in enumerate(best["parent_score"].tolist()):
        scores, columns = searcher.scores[:, place], searcher.columns[:, place]
        scores, columns = scores[columns != NO_COLUMN], columns[columns != NO_COLUMN]
        kept = np.lexsort((columns, -scores))[: searcher.scores.shape[2]]
        gains = (scores[kept] - parent_score).view(np.int64) >> 32
        votes.append(np.column_stack([np.full(len(kept), place), columns[kept], gains]))
    return {VOTES: np.concatenate(votes), _SIZES: best["size"].copy()}


def _for_share(params: SplitParams, share: float) -> SplitParams:
    """What is asked of all rows, scaled down to one shard's share of them."""
    sums = "min_hessian", "min_gain", "l2", "l1", "smoothing", "category_l2"
    return params._replace(
        min_rows=max(math.floor(params.min_rows * share), 1),
        min_category_rows=math.floor(params.min_category_rows * share),
        **{name: getattr(params, name) * share for name in (*sums, "min_ranked_rows")},
    )


def _search_elected(
    layout: Layout,
    batch: Batch,
    elected: np.ndarray,
    sums: Message,
    params: SplitParams,
    best: Splits,
) -> None:
    """Each search stands in as a node and a tree of its own, which has the elected columns."""
    count, places = len(elected), np.arange(len(elected))
    starts = np.array(list(map(offsets_of, layout.sizes(elected) * (elected != NO_COLUMN))))
    built = Histograms.stacked(for_one_worker, count, int(starts.max()), 0)
    built.totals[0] = expected(sums["totals"], np.int64, (count, 3))
    cells = sums[CELLS]
    built.dense[0][divmod(cells[:, KEY], elected.shape[1] * layout.widest)] = cells[:, :KEY]
    own = Batch(
        np.full(2, count), np.column_stack([places] * 2), batch.searches.copy(), batch.draws
    )
    for name, values in {"node": places, "tree": places, "parent": NO_NODE}.items():
        own.searches[name][:count] = values
    layouts = TreeLayouts(batch.draws, elected, starts, places)
    searcher = Searcher(layout, layouts, own, built, best, (np.zeros(count, int), 0))
    for step in searcher.summing_steps() + searcher.searching_steps(params):
        step()


def _elect(votes: np.ndarray, nodes: int, count: int) -> np.ndarray:
    votes = votes[np.argsort(votes[:, 2])]  # so that the sums do not depend on who voted first
    elected = np.full((nodes, count), -1)
    for place, seats in enumerate(elected):
        _, columns, gains = votes[votes[:, 0] == place].T
        nominees, which = np.unique(columns, return_inverse=True)
        sums = np.bincount(which, (gains << 32).view(float))
        leaders = np.argsort(-sums, kind="stable")[:count]
        winners = np.sort(nominees[leaders[sums[leaders] >= _RIVAL * sums.max(initial=0)]])
        seats[: len(winners)] = winners
    return elected
