"""A shard whose arrays lie in its store: in the worker's memory, or in scratch files."""

from abc import abstractmethod

import numpy as np

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.trees.columns import Columns, Marks
from spark_hist_boost.trees.hist import partition
from spark_hist_boost.trees.hist.histogram import Histogram
from spark_hist_boost.trees.hist.layout import Layout
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW, ListedSplit, Request, Step
from spark_hist_boost.trees.train.scored_rows import ScoredRows
from spark_hist_boost.trees.train.shard import TreeShard


class CpuShard(TreeShard):
    def __init__(self, problem: Problem, store: Store, layout: Layout) -> None:
        super().__init__(problem, store, ScoredRows(problem, store))
        self._layout, self._order = layout, store["order"]
        self._columns = Columns(layout, store)
        self._spare = np.empty(self.rows, np.uint32)

    @abstractmethod
    def _marks(self, node: np.ndarray, column: int, bits: np.ndarray) -> Marks:
        """How a split parts the rows of the node that has this record."""

    def _put_in_roots(self, bag: np.ndarray | None) -> int:
        partition.number_rows(self._order)
        if bag is None:
            return self._rows.training
        bagged = int(np.count_nonzero(bag))
        self._order[:, :bagged] = np.flatnonzero(bag)
        self._order[:, bagged : len(bag)] = np.flatnonzero(~bag)
        return bagged

    def _split(self, records: np.ndarray, splits: list[ListedSplit]) -> None:
        used = len(records) - 2 * len(splits)
        for node, column, bitmap in splits:
            used += 2
            with self._marks(records[node], column, np.unpackbits(bitmap)) as marks:
                partition.split_node(*marks, self._order, self._spare, records[:used], node)

    def _add_leaf_values(self, records: np.ndarray, step: Step) -> None:
        partition.add_leaf_values(self._rows.scores, self._order, records, step.leaves, step.values)

    def _bagged(self, node: int) -> tuple[int, np.ndarray]:
        tree, start, stop, *_ = self._store["records"][node].tolist()
        return tree, self._order[tree, start:stop]

    def _histogram(self, node: int, request: Request) -> Histogram:
        tree, rows = self._bagged(node)
        pairs, is_low = self._rows.pairs[tree], bool(request.scale[IS_LOW])
        return self._columns.histogram(rows, pairs, request.draws[tree], low_precision=is_low)
