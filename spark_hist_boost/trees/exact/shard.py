"""A shard of the column learner whose numeric columns are sorted, not binned.

A shard's sorted entries, parted among the nodes just as its rows are.

Parting keeps the order, so a node's entries lie together and stay sorted. Searching a node costs
in proportion to them, whatever the other nodes and the absent entries.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.edges import midpoint
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.exact.sorting import COLUMN, MISSING, NEGATIVE, RANK_SHIFT, STOP
from spark_hist_boost.trees.exact.splitting import ALL_PRESENT, ZERO, best_boundary
from spark_hist_boost.trees.hist import dense, partition
from spark_hist_boost.trees.hist.batch import SEARCHES
from spark_hist_boost.trees.hist.gain import SplitParams, Sums
from spark_hist_boost.trees.hist.histogram import GRADIENT
from spark_hist_boost.trees.hist.layout import Packing
from spark_hist_boost.trees.hist.splitting import Searcher
from spark_hist_boost.trees.parallel.column import ColumnShard
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request

_ROW_BITS = np.uint64(0xFFFFFFFF)


class Search(NamedTuple):
    """As `best_boundary` takes them."""

    gradient_pairs: np.ndarray
    stretches: np.ndarray
    peak: int
    total: Sums
    params: SplitParams
    tree_draw: np.ndarray
    node_draw: np.ndarray


class SortedColumns:
    def __init__(self, store: Store, rows: int) -> None:
        self._store, self._entries, self._order = store, store["entries"], store["entry_order"]
        self._bounds, self._values = store["bounds"], store["rank_values"]
        self._rank_columns = store["rank_columns"]
        self._spare = np.empty(len(self._entries), np.uint64)
        self._marks = np.empty(rows, np.uint8)

    def forget(self) -> None:
        """No node outlives its tree."""
        self._store["entry_records"] = partition.root_records(0, 0, 0)

    def follow(self, row_order: np.ndarray, row_records: np.ndarray) -> None:
        """Make the splits that the rows have been through since the last call."""
        records = self._store["entry_records"]
        if not len(records):
            records = self._planted(*partition.ranges_of(row_order, row_records[0]))
        first, records = len(records), partition.with_room(records, len(row_records) - len(records))
        for left in range(first, len(records), 2):
            for child, goes_left in (left, 1), (left + 1, 0):
                for rows in partition.ranges_of(row_order, row_records[child]):
                    self._marks[rows.astype(np.intp)] = goes_left
            self._split(records[: left + 2], row_records[left, partition.PARENT])
        self._store["entry_records"] = records

    def offer(self, node: int, search: Search, best: np.void, mask: np.ndarray) -> None:
        """Put the node's best split in `best` and `mask`, if it outranks the one that is there."""
        entries, _ = partition.ranges_of(self._order, self._store["entry_records"][node])
        own, parent_score = best_boundary(entries, self._rank_columns, self._bounds, *search)
        rival = (-best["score"], best["column"]) if best["column"] >= 0 else (np.inf, 0)
        if own.column >= 0 and (-own.score, own.column) < rival:
            best["score"], best["parent_score"], best["column"] = (
                own.score,
                parent_score,
                own.column,
            )
            best["left_gradient"], best["left_hessian"], best["left_count"] = own.left
            best["threshold"] = self._threshold(own.below, own.above)
            mask[:], mask[0] = 0, own.missing_left << 7

    def sides(self, node: int, rows: np.ndarray, split: np.void, missing_left: bool) -> np.ndarray:
        """Whether each of the node's rows goes left."""
        bounds = self._bounds[self._bounds[:, COLUMN] == split["column"]][0]
        values = self._values[bounds[NEGATIVE] : bounds[MISSING]]
        right = bounds[NEGATIVE] + values.searchsorted(split["threshold"], "right")
        cuts = np.array([bounds[NEGATIVE], right, bounds[MISSING], bounds[STOP]], np.uint64)
        zero_left = split["threshold"] >= 0
        self._marks[rows] = zero_left
        for entries in partition.ranges_of(self._order, self._store["entry_records"][node]):
            parts = np.split(entries, entries.searchsorted(cuts << RANK_SHIFT))[1:-1]
            for part, goes_left in zip(parts, (True, False, missing_left), strict=True):
                if goes_left != zero_left:
                    self._marks[(part & _ROW_BITS).view(np.int64)] = goes_left
        return self._marks.take(rows)

    def _planted(self, bagged: np.ndarray, unused: np.ndarray) -> np.ndarray:
        """The roots' records, with the entries of the sampled rows first."""
        in_bag = count = len(self._entries)
        self._order[0] = self._entries
        if len(unused):
            self._marks[bagged], self._marks[unused] = 1, 0
            records = partition.with_room(partition.root_records(1, count, count), 2)
            self._split(records, 0)
            in_bag = records[1, partition.STOP]
        self._order[1:] = self._order[0]
        return partition.root_records(len(self._order), in_bag, count)

    def _split(self, records: np.ndarray, node: int) -> None:
        """The children get the last two records."""
        nodes = int(node), len(records) - 2
        partition.split_marked(self._marks, self._order, self._spare, records, *nodes)

    def _threshold(self, below: int, above: int) -> float:
        if above == ALL_PRESENT:
            return np.inf
        return midpoint(
            *(0.0 if rank == ZERO else float(self._values[rank]) for rank in (below, above))
        )


class ExactShard(ColumnShard):
    """In its histograms, the stretches follow the categorical columns' bins."""

    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store)
        self._sorted, sizes = SortedColumns(store, self.rows), np.diff(store["stretch_starts"])
        self.layouts = self._layout.of_trees(self._trees, tuple(sizes.tolist()))

    def _plant(self, bag: np.ndarray | None) -> None:
        super()._plant(bag)
        self._sorted.forget()

    def _compute_gradients(self, scale: np.ndarray, top: float, stamp: np.ndarray) -> Message:
        try:
            return super()._compute_gradients(scale, top, stamp)
        finally:  # the report of a user's faulty loss comes with a search
            gradients = self._rows.gradient_pairs_at(scale)[:, :, GRADIENT]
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
        searcher, params = super()._searched(request), self._split_params(request.scale)
        for place in range(searcher.batch.sizes[SEARCHES]):
            node, tree, *_, low, high = searcher.batch.searches[place].tolist()
            total, bins, _ = searcher.pool.histogram_of(node)
            search = Search(
                self._rows.gradient_pairs_at(request.scale)[tree],
                bins[self.layouts.starts[tree, len(self._layout.dense)] :],
                self._store["peaks"][tree],
                tuple(total.tolist()),
                params._replace(low=low, high=high),
                request.draws[tree],
                searcher.batch.draws[place],
            )
            self._sorted.offer(node, search, searcher.best.info[place], searcher.best.masks[place])
        return searcher

    def _sides(self, node: int, split: np.void, mask: np.ndarray) -> np.ndarray:
        if np.isnan(split["threshold"]):
            return super()._sides(node, split, mask)
        return self._sorted.sides(node, self._rows_of(node), split, bool(mask[0] >> 7))
