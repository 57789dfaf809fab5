"""A shard of the column learner whose numeric columns are sorted, not binned.

Its entries (`sorting.py`) are partitioned among the nodes just as its rows are, by the same kernel.
That keeps their order, so a node's entries lie together and stay sorted. Searching a node then
costs in proportion to its entries, whatever the other nodes and the zeros.
"""

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.edges import midpoint
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.exact.sorting import COLUMN, MISSING, NEGATIVE, RANK_SHIFT, STOP
from spark_hist_boost.trees.exact.splitting import ALL_PRESENT, ZERO, NodeSearch, best_boundary
from spark_hist_boost.trees.hist import dense, partition
from spark_hist_boost.trees.hist.batch import SEARCHES
from spark_hist_boost.trees.hist.histogram import GRADIENT
from spark_hist_boost.trees.hist.layout import Packing
from spark_hist_boost.trees.hist.splitting import Splitter
from spark_hist_boost.trees.parallel.column import ColumnShard
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request

_ROW_BITS = np.uint64(0xFFFFFFFF)


class ExactShard(ColumnShard):
    """Its histograms have the categorical columns' bins, and after them the stretches."""

    def __init__(self, problem: Problem, store: Store) -> None:
        super().__init__(problem, store)
        self._sorted = _SortedColumns(store, self.rows)
        stretch_bins = tuple(np.diff(store["stretch_starts"]).tolist())
        self.layouts = self._layout.of_trees(self._trees, stretch_bins)

    def _reset_partition(self, bag: np.ndarray | None) -> None:
        super()._reset_partition(bag)
        self._sorted.reset()

    def _compute_gradients(self, scale: np.ndarray, threshold: float, stamp: np.ndarray) -> Message:
        try:
            return super()._compute_gradients(scale, threshold, stamp)
        finally:  # Even if a user's loss fails, its error report comes with a search.
            gradients = self._rows.gradient_pairs_at(scale)[:, :, GRADIENT]
            self._store["peaks"] = np.abs(gradients).max(axis=1).astype(np.int64)

    def _dense_steps(self, work: dense.Work, *, in_words: bool) -> list[Step]:
        slabs, packing = self._store["stretches"], Packing.of(self._store["stretch_starts"])
        step = dense.building_step(slabs, packing, len(self._layout.dense), work, in_words=False)
        return [*super()._dense_steps(work, in_words=in_words), step]

    def _search(self, request: Request) -> Splitter:
        with self._changing():
            self._sorted.follow(self._order, self._records[: self._trees + 2 * self._applied[0]])
        splitter, params = super()._search(request), self._split_params(request.scale)
        for i in range(splitter.batch.sizes[SEARCHES]):
            node, tree, _, _, low, high = splitter.batch.searches[i].tolist()
            total, bins, _ = splitter.pool.histogram_of(node)
            search = NodeSearch(
                pairs=self._rows.gradient_pairs_at(request.scale)[tree].reshape(-1),
                stretches=bins[self.layouts.starts[tree, len(self._layout.dense)] :],
                peak=self._store["peaks"][tree],
                total=tuple(total.tolist()),
                params=params._replace(low=low, high=high),
                tree_sample=request.samples[tree],
                node_sample=splitter.batch.samples[i],
            )
            self._sorted.offer(node, search, splitter.best.info[i], splitter.best.masks[i])
        return splitter

    def _sides(self, node: int, split: np.void, mask: np.ndarray) -> np.ndarray:
        if np.isnan(split["threshold"]):  # The split is categorical.
            return super()._sides(node, split, mask)
        return self._sorted.sides(node, self._rows_of(node), split, bool(mask[0] >> 7))


class _SortedColumns:
    """The partition of a shard's entries, with an order and records as in `hist/partition.py`."""

    def __init__(self, store: Store, rows: int) -> None:
        self._store, self._entries, self._order = store, store["entries"], store["entry_order"]
        self._bounds, self._values = store["bounds"], store["rank_values"]
        self._rank_columns = store["rank_columns"]
        self._scratch = np.empty(len(self._entries), np.uint64)
        self._marks = np.empty(rows, np.uint8)

    def reset(self) -> None:
        """Forget all nodes, so that none outlives its tree."""
        self._store["entry_records"] = partition.root_records(0, 0, 0)

    def follow(self, row_order: np.ndarray, row_records: np.ndarray) -> None:
        """Apply the splits that the rows have been through since the last call."""
        records = self._store["entry_records"]
        if not len(records):
            records = self._roots(*partition.ranges_of(row_order, row_records[0]))
        first = len(records)
        records = partition.with_room(records, len(row_records) - first)
        for left in range(first, len(records), 2):
            for child, goes_left in (left, 1), (left + 1, 0):
                for rows in partition.ranges_of(row_order, row_records[child]):
                    self._marks[rows.astype(np.intp)] = goes_left
            parent = int(row_records[left, partition.PARENT])
            partition.split_marked(self._marks, self._order, self._scratch, records, parent, left)
        self._store["entry_records"] = records

    def offer(self, node: int, search: NodeSearch, best: np.void, mask: np.ndarray) -> None:
        """Put a node's best exact split in `best` and `mask`, if it outranks the one there."""
        entries, _ = partition.ranges_of(self._order, self._store["entry_records"][node])
        found, parent_score = best_boundary(entries, self._rank_columns, self._bounds, search)
        rival = (-best["score"], best["column"]) if best["column"] >= 0 else (np.inf, 0)
        if found.column >= 0 and (-found.score, found.column) < rival:
            best["score"], best["parent_score"] = found.score, parent_score
            best["column"] = found.column
            best["threshold"] = self._threshold(found.below, found.above)
            best["left_gradient"], best["left_hessian"], best["left_count"] = found.left
            mask[:], mask[0] = 0, found.missing_left << 7

    def sides(self, node: int, rows: np.ndarray, split: np.void, missing_left: bool) -> np.ndarray:
        """Return whether each of a node's rows goes left. Rows without an entry go where 0 does."""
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

    def _roots(self, bagged: np.ndarray, unused: np.ndarray) -> np.ndarray:
        """Order the entries with those of the bagged rows first, and return the roots' records."""
        in_bag = count = len(self._entries)
        self._order[0] = self._entries
        if len(unused):
            self._marks[bagged], self._marks[unused] = 1, 0
            records = partition.with_room(partition.root_records(1, count, count), 2)
            partition.split_marked(self._marks, self._order, self._scratch, records, 0, 1)
            in_bag = records[1, partition.STOP]
        self._order[1:] = self._order[0]
        return partition.root_records(len(self._order), in_bag, count)

    def _threshold(self, below: int, above: int) -> float:
        if above == ALL_PRESENT:
            return np.inf
        low, high = (0.0 if rank == ZERO else float(self._values[rank]) for rank in (below, above))
        return midpoint(low, high)
