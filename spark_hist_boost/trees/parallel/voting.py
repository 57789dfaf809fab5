"""The voting-parallel learner: a batch takes two requests, and few columns' histograms travel.

First each shard searches its own rows, and nominates its best columns for each node. Those with
the greatest gain in sum are elected. Then the elected columns' bins that have rows are summed, and
searched as usual. So the trees depend on how the rows are partitioned.
"""

import math
from functools import partial

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import expected
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.hist import histogram
from spark_hist_boost.trees.hist.batch import NO_COLUMN, NO_NODE, SEARCHES, Batch
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.histogram import CELLS, COUNT, KEY, Histograms
from spark_hist_boost.trees.hist.layout import TreeLayouts
from spark_hist_boost.trees.hist.splitting import Splitter
from spark_hist_boost.trees.parallel.local_search import SearchingShard, batch_request
from spark_hist_boost.trees.train.booster import SplitFinder
from spark_hist_boost.trees.train.protocol import MAXIMA, Request

VOTES = "votes"  # int64 (nominations, 3): the search, the column, and its gain's upper 32 bits
_SIZES = f"{MAXIMA}.sizes"  # the bytes of each searched node's histogram
_ELECTED = "elected"  # int64 (searches, seats): columns, ascending, and then NO_COLUMN
_NOMINEES_PER_SEAT = 5  # A nomination takes a few bytes, and a missing one counts as no gain.
_MIN_SHARE = 2 / 3  # A column with less than this share of the leader's votes is not worth sending.


class VotingParallel(SplitFinder):
    """Holds the election, and searches the elected columns."""

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        return [partial(self._vote, params)]

    def _vote(self, params: SplitParams) -> None:
        request, searches = batch_request(self._grower), int(self._grower.batch.sizes[SEARCHES])
        ballots = self._shards.ask(request)
        seats = min(self._problem.settings.top_k, len(self._problem.layout))
        elected = _elect(ballots[VOTES], searches, seats)
        # Without a pool, a shard may have lost its histograms since then, and must build them anew.
        rebuild = {} if self._grower.pool_bytes else request
        self._search_elected(elected, self._shards.ask(rebuild | {_ELECTED: elected}), params)
        self.best.info["size"][0, :searches] = ballots[_SIZES]

    def _search_elected(self, elected: np.ndarray, sums: Message, params: SplitParams) -> None:
        """Search each node as the root of its own tree, whose layout has the elected columns."""
        layout, planned = self._problem.layout, self._grower.batch
        count, roots = len(elected), np.arange(len(elected))
        sizes = np.where(elected == NO_COLUMN, 0, layout.sizes(elected))
        starts = np.array(list(map(offsets_of, sizes)))
        layouts = TreeLayouts(planned.samples, elected, starts, sizes=np.empty(0, np.int64))
        built, cells = Histograms.stacked(count, int(starts.max()), 0), sums[CELLS]
        built.totals[0] = expected(sums["totals"], np.int64, (count, 3))
        built.dense[0][divmod(cells[:, KEY], elected.shape[1] * layout.widest)] = cells[:, :KEY]
        searches = planned.searches[:count].copy()
        searches["node"], searches["tree"], searches["parent"] = roots, roots, NO_NODE
        batch = Batch(np.full(2, count), np.column_stack([roots, roots]), searches, planned.samples)
        splitter = Splitter(layout, layouts, batch, built, self.best.of(0), np.zeros(count, int), 0)
        for step in splitter.summing_steps() + splitter.searching_steps(params):
            step()


class VotingShard(SearchingShard):
    """Answers the first request with nominations, and the second with the elected columns' bins."""

    def _top_k(self) -> int:
        return min(_NOMINEES_PER_SEAT * self._problem.settings.top_k, len(self._layout))

    def _split_params(self, scale: np.ndarray) -> SplitParams:
        """Scale the limits and penalties, which are meant for all rows, to this shard's share."""
        params, share = super()._split_params(scale), self._rows.training / self._problem.rows
        sums = "min_hessian", "min_gain", "l2", "l1", "smoothing", "category_l2", "min_ranked_rows"
        return params._replace(
            min_rows=max(math.floor(params.min_rows * share), 1),
            min_category_rows=math.floor(params.min_category_rows * share),
            **{name: getattr(params, name) * share for name in sums},
        )

    def _answer_batch(self, request: Request) -> Message:
        has_batch = "searches" in request.asked
        if _ELECTED not in request.asked:
            return _nominations(self._search(request)) if has_batch else {}
        splitter = self._build(request) if has_batch else self._splitter
        assert splitter is not None
        totals, cells, elected = [], [], request.asked[_ELECTED]
        for i, columns in enumerate(elected):
            total, bins = self._bins_of(splitter, i, columns[columns != NO_COLUMN])
            filled = np.flatnonzero(bins[:, COUNT])
            keys = i * elected.shape[1] * self._layout.widest + filled
            cells.append(np.column_stack([bins[filled], keys]))
            totals.append(total)
        return {"totals": np.array(totals), CELLS: np.concatenate(cells)}

    def _bins_of(
        self, splitter: Splitter, i: int, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the total of search i, and all bins of these columns, one column after another."""
        search, layout = splitter.batch.searches[i], self._layout
        total, dense, cells = splitter.pool.histogram_of(search["node"])
        parts = [dense[:0]]
        for column, size in zip(columns.tolist(), layout.sizes(columns).tolist(), strict=True):
            if layout.sparse[column]:
                listed = histogram.cells_between(cells, column, column + 1)
                bins = np.zeros((size, 3), np.int64)
                bins[histogram.bin_of(listed[:, KEY])] = listed[:, :KEY]
                bins[layout.defaults[column]] = total - bins.sum(axis=0)
            else:
                first = self.layouts.starts[search["tree"], layout.dense.searchsorted(column)]
                bins = dense[first : first + size]
            parts.append(bins)
        return total, np.concatenate(parts)


def _nominations(splitter: Splitter) -> Message:
    """Return a shard's votes: each searched node's best columns of all kinds, with their gains."""
    best, votes = splitter.best.info[: splitter.batch.sizes[SEARCHES]], [np.empty((0, 3), np.int64)]
    for i, parent_score in enumerate(best["parent_score"].tolist()):
        scores, columns = splitter.top_scores[:, i], splitter.top_columns[:, i]
        scores, columns = scores[columns != NO_COLUMN], columns[columns != NO_COLUMN]
        kept = np.lexsort((columns, -scores))[: splitter.top_scores.shape[2]]
        gains = (scores[kept] - parent_score).view(np.int64) >> 32
        votes.append(np.column_stack([np.full(len(kept), i), columns[kept], gains]))
    return {VOTES: np.concatenate(votes), _SIZES: best["size"].copy()}


def _elect(votes: np.ndarray, searches: int, seats: int) -> np.ndarray:
    """Return each search's elected columns, given all shards' votes."""
    votes = votes[np.argsort(votes[:, 2])]  # The float sums must not depend on who voted first.
    elected = np.full((searches, seats), NO_COLUMN)
    for i in range(searches):
        _, columns, gains = votes[votes[:, 0] == i].T
        nominees, which = np.unique(columns, return_inverse=True)
        sums = np.bincount(which, (gains << 32).view(float))
        leaders = np.argsort(-sums, kind="stable")[:seats]
        winners = np.sort(nominees[leaders[sums[leaders] >= _MIN_SHARE * sums.max(initial=0)]])
        elected[i, : len(winners)] = winners
    return elected
