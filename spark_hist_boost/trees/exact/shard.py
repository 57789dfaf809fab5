"""A shard of the column learner whose numeric columns are sorted, not binned."""

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.exact.sorted_columns import Search, SortedColumns
from spark_hist_boost.trees.hist import dense
from spark_hist_boost.trees.hist.batch import SEARCHES
from spark_hist_boost.trees.hist.histogram import GRADIENT
from spark_hist_boost.trees.hist.packing import Packing
from spark_hist_boost.trees.hist.search import Searcher
from spark_hist_boost.trees.parallel.column import ColumnShard
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request


class ExactShard(ColumnShard):
    """In its histograms, the stretches follow the categorical columns' bins."""

    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store)
        self._sorted, sizes = SortedColumns(store, self.rows), np.diff(store["stretch_starts"])
        self.layouts = self._layout.of_trees(self._trees, tuple(sizes.tolist()))

    def _plant(self, bag: np.ndarray | None) -> None:
        super()._plant(bag)
        self._sorted.forget()

    def _derive(self, scale: np.ndarray, top: float, stamp: np.ndarray) -> Message:
        try:
            return super()._derive(scale, top, stamp)
        finally:  # the report of a user's faulty loss comes with a search
            gradients = self._rows.pairs_at(scale)[:, :, GRADIENT]
            self._store["peaks"] = np.abs(gradients).max(axis=1).astype(np.int64)

    def _dense_steps(self, work: dense.Work, *, in_words: bool) -> list[Step]:
        packing, first = Packing.of(self._store["stretch_starts"]), len(self._layout.dense)
        stretches = dense.building_step(
            self._store["stretches"], packing, first, work, in_words=False
        )
        return [*super()._dense_steps(work, in_words=in_words), stretches]

    def _searched(self, request: Request) -> Searcher:
        with self._changing():
            self._sorted.follow(self._order, self._records[: self._trees + 2 * self._applied[0]])
        searcher, rules = super()._searched(request), self._rules(request.scale)
        for place in range(searcher.batch.sizes[SEARCHES]):
            node, tree, *_, low, high = searcher.batch.searches[place].tolist()
            total, bins, _ = searcher.pool.histogram_of(node)
            search = Search(
                self._rows.pairs_at(request.scale)[tree],
                bins[self.layouts.starts[tree, len(self._layout.dense)] :],
                self._store["peaks"][tree],
                tuple(total.tolist()),
                rules._replace(low=low, high=high),
                request.draws[tree],
                searcher.batch.draws[place],
            )
            self._sorted.offer(node, search, searcher.best.info[place], searcher.best.masks[place])
        return searcher

    def _sides(self, node: int, split: np.void, mask: np.ndarray) -> np.ndarray:
        if np.isnan(split["threshold"]):
            return super()._sides(node, split, mask)
        return self._sorted.sides(node, self._rows_of(node), split, bool(mask[0] >> 7))
