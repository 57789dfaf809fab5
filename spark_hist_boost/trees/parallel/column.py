"""The column learner: a shard has some columns of all rows.

It answers with its own best split for each node, and with that split's *sides*: a bit for each of
the node's rows, set if it goes left. All shards keep their rows in the same order, so the winner's
sides are all that the others need. Electing and parting thus take one exchange.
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
from spark_hist_boost.trees.hist.batch import (
    NO_COLUMN,
    SEARCHES,
    SPLIT_INFO,
    Splits,
    better_splits,
    for_one_worker,
)
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.hist.partition import find_sides, ranges_of, split_marked
from spark_hist_boost.trees.parallel.local_search import SEARCHING, SearchingShard, search_question
from spark_hist_boost.trees.train.booster import Shards, SplitFinder
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Partitions, Request
from spark_hist_boost.trees.train.shard import lay_out_columns, lay_out_state

_SIDES = "sides"  # the prefix of a searched node's bitmap, by its place in the batch


def lay_out(problem: Problem, blocks: Iterable[ColumnBlock], store: Store) -> None:
    block = joined(blocks)
    store["dense_columns"], store["reports"] = block.bins.columns, np.array([not block.span[0]])
    lay_out_columns(replace(problem.layout, dense=block.bins.columns), _binned(block), store)
    if problem.settings.exact:
        lay_out_sorted(block, problem.outputs, store)
    lay_out_state(problem, block.by_row, store)


def _binned(block: ColumnBlock) -> ArrayBlock:
    _, rows, cells, values = block.listing
    rows = rows[:0] if len(values) else rows
    by_row = {"bins": block.bins.cells, LENGTHS: np.bincount(rows, minlength=block.row_count)}
    return ArrayBlock(by_row, {"cells": cells[rows.argsort()]})


class ColumnShard(SearchingShard):
    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store, replace(problem.layout, dense=store["dense_columns"]))
        self._reports, self._marked = bool(store["reports"][0]), np.empty(self.rows, np.uint8)

    def _split(self, partitions: Partitions) -> None:
        known, ends = self._applied[0] - partitions.earlier[0], offsets_of(partitions.lengths)
        for place, node in list(enumerate(partitions.nodes.tolist()))[known:]:
            rows, bitmap = self._rows_of(node), partitions.bitmaps[ends[place] : ends[place + 1]]
            # If the bits are of other rows, the tally will tell.
            self._marked[rows] = np.resize(np.unpackbits(bitmap), len(rows))
            left = self._trees + 2 * int(self._applied[0])
            split_marked(self._marked, self._order, self._spare, self._records, node, left)
            self._applied += 1

    def _for_strategy(self, request: Request) -> Message:
        if SEARCHING not in request.asked:
            return {}
        searcher = self._searched(request)
        answer = searcher.best.packed(count := int(searcher.batch.sizes[SEARCHES]))
        for place, node in enumerate(searcher.batch.searches["node"][:count].tolist()):
            if (split := searcher.best.info[place])["column"] != NO_COLUMN:
                sides = self._sides(node, split, searcher.best.masks[place])
                answer[f"{_SIDES}.{place}"] = np.packbits(sides)
        return answer

    def _sides(self, node: int, split: np.void, mask: np.ndarray) -> np.ndarray:
        sides = np.empty(len(rows := self._rows_of(node)), np.uint8)
        bind(find_sides, self._columns, int(split["column"]), mask, rows, sides)()
        return sides

    def _rows_of(self, node: int) -> np.ndarray:
        return np.concatenate(ranges_of(self._order, self._records[node]), dtype=np.intp)


def has_splits(answer: Message) -> bool:
    return "info" in answer


def elect(first: Message, second: Message) -> Message:
    """Each node's better split, with its sides."""
    merged = better_splits(first, second)
    winners, firsts = (own["info"].view(SPLIT_INFO)["column"] for own in (merged, first))
    for place in np.flatnonzero(winners != NO_COLUMN).tolist():
        name = f"{_SIDES}.{place}"
        merged[name] = (first if firsts[place] == winners[place] else second)[name]
    return merged


class ColumnParallel(SplitFinder):
    def __init__(self, problem: Problem, grower: Grower, shards: Shards) -> None:
        self._grower, self._shards = grower, shards
        self.best = Splits.stacked(for_one_worker, grower.pace.capacity, problem.layout.mask_bytes)

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        return [self._elect]

    def _elect(self) -> None:
        batch, result = self._grower.batch, self._shards.ask(search_question(self._grower))
        self.best.of(0).load(result, count := int(batch.sizes[SEARCHES]))
        for place, node in enumerate(batch.searches["node"][:count].tolist()):
            if (sides := result.get(f"{_SIDES}.{place}")) is not None:
                self._grower.sides[node] = sides.copy()  # so that the message can be freed
