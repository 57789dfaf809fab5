"""The column learner, or feature-parallel learner: a shard has some columns of all rows.

A shard answers with its own best split of each node, and with that split's *sides*: a bit for each
of the node's rows, set if it goes left. All shards keep their rows in the same order, so the
winner's sides are all that the others need to partition theirs. A batch thus takes one request.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock
from spark_hist_boost.data.column_blocks import ColumnBlock, joined
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.exact.sorting import lay_out_sorted
from spark_hist_boost.trees.hist.batch import NO_COLUMN, SPLIT_INFO, better_splits
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.partition import find_sides, ranges_of, split_marked
from spark_hist_boost.trees.parallel.local_search import SearchingShard, batch_request
from spark_hist_boost.trees.train.booster import SplitFinder
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Partitions, Request
from spark_hist_boost.trees.train.shard import lay_out_columns, lay_out_state

_SIDES = "sides"  # In an answer, "sides.i" is the bitmap of the batch's search i.


def lay_out(problem: Problem, blocks: Iterable[ColumnBlock], store: Store) -> None:
    """Store a shard of columns. The shard with the first of them reports on the rows.

    Whatever the store's arena, the blocks are joined in memory, and sorted columns stay there.
    """
    block = joined(blocks)
    store["dense_columns"], store["reports"] = block.bins.columns, np.array([block.span[0] == 0])
    lay_out_columns(replace(problem.layout, dense=block.bins.columns), _binned(block), store)
    if problem.settings.exact:
        lay_out_sorted(block, problem.outputs, store)
    lay_out_state(problem, block.by_row, store)


def _binned(block: ColumnBlock) -> ArrayBlock:
    """Return a block's bins by row. Entries that come with values are for exact splits instead."""
    _, rows, cells, values = block.listing
    rows = rows[:0] if len(values) else rows
    by_row = {"bins": block.bins.cells, LENGTHS: np.bincount(rows, minlength=block.row_count)}
    return ArrayBlock(by_row, {"cells": cells[rows.argsort()]})


class ColumnParallel(SplitFinder):
    """Asks for the shards' best splits, and gives the grower the winners' sides."""

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        return [self._fetch_splits]

    def _fetch_splits(self) -> None:
        result = self._shards.ask(batch_request(self._grower))
        nodes = self._grower.batch.searched_nodes()
        self.best.of(0).load(result, len(nodes))
        for i, node in enumerate(nodes):
            if (sides := result.get(f"{_SIDES}.{i}")) is not None:
                self._grower.sides[node] = sides.copy()  # A view would keep the message alive.


def merge_splits(first: Message, second: Message) -> Message:
    """Merge two shards' answers into each node's better split, with its sides."""
    merged = better_splits(first, second)
    winners = merged["info"].view(SPLIT_INFO)["column"]
    is_first = first["info"].view(SPLIT_INFO)["column"] == winners
    for i in np.flatnonzero(winners != NO_COLUMN).tolist():
        name = f"{_SIDES}.{i}"
        merged[name] = first[name] if is_first[i] else second[name]
    return merged


class ColumnShard(SearchingShard):
    """Searches its own columns, and partitions its rows by the sides of any shard's splits."""

    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, replace(problem.layout, dense=store["dense_columns"]))
        self._sends_reports = bool(store["reports"][0])
        self._marks = np.empty(self.rows, np.uint8)

    def _answer_batch(self, request: Request) -> Message:
        if "searches" not in request.asked:
            return {}
        splitter = self._search(request)
        nodes, best = splitter.batch.searched_nodes(), splitter.best
        answer = best.packed(len(nodes))
        for i, node in enumerate(nodes):
            if best.info[i]["column"] != NO_COLUMN:
                sides = self._sides(node, best.info[i], best.masks[i])
                answer[f"{_SIDES}.{i}"] = np.packbits(sides)
        return answer

    def _apply_finished(self, partitions: Partitions, stamp: np.ndarray) -> None:
        self._replay(partitions, stamp)  # A bitmap lists the rows in GOSS's bag before the others.

    def _replay(self, partitions: Partitions, stamp: np.ndarray) -> None:
        """The loss's state may be a later iteration's. With all rows, a shard can pool its own."""
        rows, state = self._rows, self._rows.loss_state
        if partitions.top[0]:
            rows.loss_state = self._problem.loss.pool(rows.pooled_sums)
        super()._replay(partitions, stamp)
        rows.loss_state = state

    def _apply_bitmaps(self, partitions: Partitions, first: int, stop: int) -> None:
        offsets = offsets_of(partitions.lengths)
        for number in range(self._applied[0], stop):
            i, left = number - first, self._trees + 2 * number
            node, bitmap = int(partitions.nodes[i]), partitions.bitmaps[offsets[i] : offsets[i + 1]]
            # If the bits are of other rows, the row checksum will tell.
            rows = self._rows_of(node)
            self._marks[rows] = np.resize(np.unpackbits(bitmap), len(rows))
            split_marked(self._marks, self._order, self._scratch, self._records, node, left)
            self._applied += 1

    def _sides(self, node: int, split: np.void, mask: np.ndarray) -> np.ndarray:
        """Return whether each of a node's rows goes left under a split of one of our columns."""
        rows = self._rows_of(node)
        sides = np.empty(len(rows), np.uint8)
        bind(find_sides, self._columns, int(split["column"]), mask, rows, sides)()
        return sides

    def _rows_of(self, node: int) -> np.ndarray:
        return np.concatenate(ranges_of(self._order, self._records[node]), dtype=np.intp)
