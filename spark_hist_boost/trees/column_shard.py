"""A shard of the column learner: some columns of all rows.

It answers with its own best split for each node, as `Found`, and with that split's *sides*: a bit
for each of the node's rows, set if it goes left. All shards keep their rows in the same order, so
the winner's sides are all that the others need. Electing and parting thus take one round.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock
from spark_hist_boost.data.column_blocks import ColumnBlock, joined
from spark_hist_boost.rounds.message import Message
from spark_hist_boost.rounds.roles import Store
from spark_hist_boost.trees.columns import Marks, lay_out_columns
from spark_hist_boost.trees.gain import Rules
from spark_hist_boost.trees.histogram import GRADIENT, Histogram
from spark_hist_boost.trees.own_histograms import OwnHistograms
from spark_hist_boost.trees.partition import MARKED_GO_LEFT, TREE, ranges_of
from spark_hist_boost.trees.problem import Problem
from spark_hist_boost.trees.protocol import SIDES
from spark_hist_boost.trees.search import Candidate, as_found, best_columns, ranked
from spark_hist_boost.trees.shard import TreeShard, lay_out_rows
from spark_hist_boost.trees.sorted_columns import Search, SortedColumns
from spark_hist_boost.trees.sorting import lay_out_sorted


def lay_out(problem: Problem, blocks: Iterable[ColumnBlock], store: Store) -> None:
    block = joined(blocks)
    store["dense_columns"], store["reports_scores"] = (
        block.bins.columns,
        np.array([not block.span[0]]),
    )
    lay_out_columns(replace(problem.layout, dense=block.bins.columns), _binned(block), store)
    if problem.settings.exact:
        lay_out_sorted(block, len(problem.initial_scores), store)
    lay_out_rows(problem, block.by_row, store)


def _binned(block: ColumnBlock) -> ArrayBlock:
    _, rows, cells, values = block.listing
    rows = rows[:0] if len(values) else rows
    by_row = {"bins": block.bins.cells, LENGTHS: np.bincount(rows, minlength=block.row_count)}
    return ArrayBlock(by_row, {"cells": cells[rows.argsort()]})


class ColumnShard(TreeShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, replace(problem.layout, dense=store["dense_columns"]))
        self._own = OwnHistograms()
        self._sorted = SortedColumns(store, self.rows) if problem.settings.exact else None
        self._marked = np.empty(self.rows, np.uint8)

    def _plant(self, iteration: int) -> None:
        super()._plant(iteration)
        if self._sorted is not None:
            self._sorted.forget()

    def _compute_gradients(self, scale: np.ndarray) -> np.ndarray:
        magnitudes = super()._compute_gradients(scale)
        if self._sorted is not None:
            self._store["peaks"] = np.abs(self._pairs[:, :, GRADIENT]).max(axis=1)
        return magnitudes

    def _marks(self, node: np.ndarray, column: int, bits: np.ndarray) -> Marks:
        rows = self._rows_of(node)
        self._marked[rows] = np.resize(bits, len(rows))  # of other rows, the tally will tell
        return nullcontext((self._marked, MARKED_GO_LEFT))

    def _report(self, request: Message) -> Message:
        nodes, rules = (
            request["search.nodes"].tolist(),
            Rules.of(self._problem.settings, request["scale"]),
        )
        if self._sorted is not None and nodes:
            with self._changing():
                self._sorted.follow(self._order, self._store["records"])
        self._own.trim(request)
        histograms = self._own.searched(request, self._histogram)
        best = [self._search(request, place, each, rules) for place, each in enumerate(histograms)]
        answer = as_found(self._layout, histograms, best)._asdict()
        for place, (node, candidates) in enumerate(zip(nodes, best, strict=True)):
            if candidates:
                answer[f"{SIDES}.{place}"] = np.packbits(self._sides(node, candidates[0]))
        if "saving" in request and self._store["reports_scores"][0]:
            answer["scores_now"] = self._scores.copy()
        return answer

    def _histogram(self, node: int, request: Message) -> Histogram:
        """For exact splits, the stretches follow the bins."""
        histogram = super()._histogram(node, request)
        if self._sorted is not None:
            record = self._store["records"][node]
            stretches = self._sorted.stretches(
                ranges_of(self._order, record)[0], self._pairs[record[TREE]]
            )
            histogram.dense = np.concatenate([histogram.dense, stretches])
        return histogram

    def _search(
        self, request: Message, place: int, histogram: Histogram, rules: Rules
    ) -> list[Candidate]:
        node, output = request["search.nodes"][place], request["search.outputs"][place]
        draws = request["draws"][output], request["search.draws"][place]
        spans = self._layout.of_tree(draws[0]).shares(1)[0].spans
        candidates = best_columns(self._layout, histogram, spans, rules, draws[1], 1)
        if self._sorted is not None:
            sums = histogram.dense[spans.bins :], self._store["peaks"][output]
            search = Search(
                self._pairs[output], *sums, tuple(histogram.total.tolist()), rules, *draws
            )
            candidates += self._sorted.best(node, search, self._layout.widest)
        return ranked(candidates)

    def _sides(self, node: int, split: Candidate) -> np.ndarray:
        rows = self._rows_of(self._store["records"][node])
        if self._sorted is not None and not np.isnan(split.threshold):
            return self._sorted.sides(node, rows, split)
        with self._columns.marks(split.column, split.goes_left) as (marks, goes_left):
            return goes_left.take(marks.take(rows))

    def _rows_of(self, node: np.ndarray) -> np.ndarray:
        return np.concatenate(ranges_of(self._order, node), dtype=np.intp)
