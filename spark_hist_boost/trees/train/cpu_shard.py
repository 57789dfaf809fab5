"""A shard whose arrays lie in its store: in the worker's memory, or in scratch files."""

import numpy as np

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import dense, partition, sparse
from spark_hist_boost.trees.hist.batch import Batch
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.layout import Layout
from spark_hist_boost.trees.hist.packing import columns_from
from spark_hist_boost.trees.hist.partition import Columns, NodeRows, SplitList
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW, Update
from spark_hist_boost.trees.train.scored_rows import ScoredRows
from spark_hist_boost.trees.train.shard import TreeShard


def lay_out_columns(layout: Layout, block: ArrayBlock, store: Store) -> None:
    """Takes the bins out of `block`, so that they are freed as soon as they are copied."""
    by_column = columns_from(block.by_row.pop("bins"))
    store["by_column"], store["slabs"] = by_column, layout.packing.slabs_from(by_column)
    if layout.has_sparse:
        sparse.lay_out_sparse(layout, block.by_row[LENGTHS], block.by_entry.pop("cells"), store)


class CpuShard(TreeShard):
    def __init__(self, problem: Problem, store: Store, layout: Layout) -> None:
        super().__init__(problem, store, ScoredRows(problem, store), layout)
        self._order, self._spare = store["order"], np.empty(self.rows, np.uint32)
        bins, by_cell = store["by_column"], (np.empty(0, int), np.empty(0, int), self._spare[:0])
        if layout.has_sparse:
            self._sparse = sparse.SparseRows.of(store)
            by_cell = store["keys"], store["cell_offsets"], store["cell_rows"]
        marks = np.zeros(self.rows * layout.has_sparse, bins.dtype)
        spare = marks, np.empty(layout.widest, np.uint8)
        self._columns = Columns(
            layout.dense.astype(np.int64), bins, layout.defaults, *by_cell, *spare
        )

    def splitting_step(self, splits: SplitList) -> Step:
        rows = self._order, self._spare, self._records
        return bind(partition.split_rows, self._columns, *rows, splits, self._applied)

    def building_steps(self, batch: Batch, out: Histograms, scale: np.ndarray) -> list[Step]:
        rows = NodeRows(self._order, self._records, self._rows.pairs_at(scale))
        starts = self.layouts.starts
        steps = self._dense_steps((rows, batch, starts, out.dense), in_words=bool(scale[IS_LOW]))
        steps.append(bind(dense.sum_totals, rows, batch, starts, out))
        if self._layout.has_sparse:
            steps.append(
                bind(sparse.build_cells, self._sparse, rows, batch, self.layouts.draws, out)
            )
        return steps

    def _dense_steps(self, work: dense.Work, *, in_words: bool) -> list[Step]:
        if not len(self._layout.dense):
            return []
        slabs, packing = self._store["slabs"], self._layout.packing
        return [dense.building_step(slabs, packing, 0, work, in_words=in_words)]

    def _put_in_roots(self, bag: np.ndarray | None) -> int:
        partition.number_rows(self._order)
        if bag is None:
            return self._rows.training
        bagged = int(np.count_nonzero(bag))
        self._order[:, :bagged] = np.flatnonzero(bag)
        self._order[:, bagged : len(bag)] = np.flatnonzero(~bag)
        return bagged

    def _add_leaf_values(self, update: Update) -> None:
        rows = self._rows.scores, self._order, self._records
        partition.add_leaf_values(*rows, update.leaves, update.values)

    def _bagged(self, node: int) -> tuple[int, np.ndarray]:
        record = self._records[node]
        return int(record[partition.TREE]), partition.ranges_of(self._order, record)[0]
