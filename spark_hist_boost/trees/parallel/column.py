"""A shard of the column learner: some columns of all rows.

It answers with its own best split for each node, as `Found`, and with that split's *sides*: a bit
for each of the node's rows, set if it goes left. All shards keep their rows in the same order, so
the winner's sides are all that the others need. Electing and parting thus take one round.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock
from spark_hist_boost.data.column_blocks import ColumnBlock, joined
from spark_hist_boost.trees.columns import Marks, lay_out_columns
from spark_hist_boost.trees.cpu_shard import CpuShard
from spark_hist_boost.trees.exact.sorting import lay_out_sorted
from spark_hist_boost.trees.hist.gain import Rules
from spark_hist_boost.trees.hist.histogram import Histogram
from spark_hist_boost.trees.hist.layout import Spans
from spark_hist_boost.trees.hist.partition import MARKED_GO_LEFT, ranges_of
from spark_hist_boost.trees.hist.search import Candidate, as_found, best_columns
from spark_hist_boost.trees.own_histograms import OwnHistograms
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import SIDES, Request
from spark_hist_boost.trees.train.shard import lay_out_state


def lay_out(problem: Problem, blocks: Iterable[ColumnBlock], store: Store) -> None:
    block = joined(blocks)
    store["dense_columns"], store["reports"] = block.bins.columns, np.array([not block.span[0]])
    lay_out_columns(replace(problem.layout, dense=block.bins.columns), _binned(block), store)
    if problem.settings.exact:
        lay_out_sorted(block, len(problem.initial_scores), store)
    lay_out_state(problem, block.by_row, store)


def _binned(block: ColumnBlock) -> ArrayBlock:
    _, rows, cells, values = block.listing
    rows = rows[:0] if len(values) else rows
    by_row = {"bins": block.bins.cells, LENGTHS: np.bincount(rows, minlength=block.row_count)}
    return ArrayBlock(by_row, {"cells": cells[rows.argsort()]})


class ColumnShard(CpuShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, replace(problem.layout, dense=store["dense_columns"]))
        self._own, self._reports = OwnHistograms(), bool(store["reports"][0])
        self._marked = np.empty(self.rows, np.uint8)

    def _marks(self, node: np.ndarray, column: int, bits: np.ndarray) -> Marks:
        rows = self._rows_of(node)
        self._marked[rows] = np.resize(bits, len(rows))  # of other rows, the tally will tell
        return nullcontext((self._marked, MARKED_GO_LEFT))

    def _report(self, request: Request) -> Message:
        self._own.trim(request)
        histograms = self._own.searched(request, self._histogram)
        listed = enumerate(zip(histograms, self._problem.rules_by_search(request), strict=True))
        best = [self._search(request, place, *search) for place, search in listed]
        answer = as_found(self._layout, histograms, best)._asdict()
        for place, node in enumerate(request.searches.nodes.tolist()):
            if best[place]:
                answer[f"{SIDES}.{place}"] = np.packbits(self._sides(node, best[place][0]))
        return answer

    def _spans(self, request: Request, place: int) -> Spans:
        draw = request.draws[request.searches.outputs[place]]
        return self._layout.of_tree(draw).shares(1)[0].spans

    def _search(
        self, request: Request, place: int, histogram: Histogram, rules: Rules
    ) -> list[Candidate]:
        spans, draw = self._spans(request, place), request.searches.draws[place]
        return best_columns(self._layout, histogram, spans, rules, draw, 1)

    def _sides(self, node: int, split: Candidate) -> np.ndarray:
        rows = self._rows_of(self._store["records"][node])
        with self._columns.marks(split.column, split.goes_left) as (marks, goes_left):
            return goes_left.take(marks.take(rows))

    def _rows_of(self, node: np.ndarray) -> np.ndarray:
        return np.concatenate(ranges_of(self._order, node), dtype=np.intp)
