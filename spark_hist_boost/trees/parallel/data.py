"""A shard of the data-parallel learner: all columns of some rows."""

from collections.abc import Iterable

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import ArrayBlock, concatenate
from spark_hist_boost.data.row_coder import needs_ordering, row_order
from spark_hist_boost.trees.columns import Marks, lay_out_columns
from spark_hist_boost.trees.cpu_shard import CpuShard
from spark_hist_boost.trees.hist.histogram import as_message
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request
from spark_hist_boost.trees.train.shard import lay_out_state


def joined_rows(problem: Problem, blocks: Iterable[ArrayBlock]) -> ArrayBlock:
    block = concatenate(blocks, problem.empty_block)
    return block.take(row_order(block.by_row)) if needs_ordering(block.by_row) else block


def lay_out(problem: Problem, blocks: Iterable[ArrayBlock], store: Store) -> None:
    block = joined_rows(problem, blocks)
    lay_out_columns(problem.layout, block, store)
    lay_out_state(problem, block.by_row, store)  # last, to reuse the memory that the bins had


class DataShard(CpuShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, problem.layout)

    def _report(self, request: Request) -> Message:
        histograms = [self._histogram(node, request) for node in request.builds[:, 0].tolist()]
        return as_message(histograms, sparse=self._layout.has_sparse)

    def _marks(self, node: np.ndarray, column: int, bits: np.ndarray) -> Marks:
        return self._columns.marks(column, bits)
