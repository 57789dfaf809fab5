"""A shard of the column learner whose numeric columns are sorted, not binned."""

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.trees.exact.sorted_columns import Search, SortedColumns
from spark_hist_boost.trees.hist.gain import Rules
from spark_hist_boost.trees.hist.histogram import GRADIENT, Histogram
from spark_hist_boost.trees.hist.search import Candidate, ranked
from spark_hist_boost.trees.parallel.column import ColumnShard
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request


class ExactShard(ColumnShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store)
        self._sorted = SortedColumns(store, self.rows)

    def _plant(self, bag: np.ndarray | None) -> None:
        super()._plant(bag)
        self._sorted.forget()

    def _derive(self, scale: np.ndarray, top: float, stamp: np.ndarray) -> Message:
        try:
            return super()._derive(scale, top, stamp)
        finally:  # the report of a user's faulty loss comes with a search
            self._store["peaks"] = np.abs(self._rows.pairs[:, :, GRADIENT]).max(axis=1)

    def _report(self, request: Request) -> Message:
        if len(request.searches.nodes):
            with self._changing():
                self._sorted.follow(self._order, self._store["records"])
        return super()._report(request)

    def _histogram(self, node: int, request: Request) -> Histogram:
        """The stretches follow the bins."""
        histogram, (tree, rows) = super()._histogram(node, request), self._bagged(node)
        stretches = self._sorted.stretches(rows, self._rows.pairs[tree])
        histogram.dense = np.concatenate([histogram.dense, stretches])
        return histogram

    def _search(
        self, request: Request, place: int, histogram: Histogram, rules: Rules
    ) -> list[Candidate]:
        node, output = request.searches.nodes[place], request.searches.outputs[place]
        search = Search(
            self._rows.pairs[output],
            histogram.dense[self._spans(request, place).bins :],
            self._store["peaks"][output],
            tuple(histogram.total.tolist()),
            rules,
            request.draws[output],
            request.searches.draws[place],
        )
        binned = super()._search(request, place, histogram, rules)
        return ranked(binned + self._sorted.best(node, search, self._layout.widest))

    def _sides(self, node: int, split: Candidate) -> np.ndarray:
        if np.isnan(split.threshold):
            return super()._sides(node, split)
        return self._sorted.sides(node, self._rows_of(self._store["records"][node]), split)
