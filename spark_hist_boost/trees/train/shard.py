"""A worker's side of the boosting loop: its rows' scores, row partition and histograms.

`TreeShard` keeps the rows in step with the loop, on whichever device they lie, and `CpuShard` does
the work on a CPU. All state lies in a store, in memory or in files that outlive a task. Its *stamp*
says which iteration, GOSS threshold and scale that state reflects, so a request can come twice, and
a shard that has missed one raises `OutOfStep`, to be restored from a snapshot.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_hist_boost import quota
from spark_hist_boost.arena import is_mapped, release
from spark_hist_boost.collective.communicator import Communicator
from spark_hist_boost.collective.message import Message, under_prefix
from spark_hist_boost.collective.roles import OutOfStep, Shard, Store
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock, Arrays
from spark_hist_boost.errors import InputError
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import dense, partition, sparse
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.layout import SAMPLE_WORDS, WHOLE, Layout, transposed
from spark_hist_boost.trees.hist.partition import Columns, NodeRows, SplitList
from spark_hist_boost.trees.hist.sweeps import DenseSweeps, SparseSweeps
from spark_hist_boost.trees.train import protocol
from spark_hist_boost.trees.train.history import Droppable, History
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import IS_LOW, SCORES, Partitions, Request, Update
from spark_hist_boost.trees.train.robust import residual_report
from spark_hist_boost.trees.train.scored_rows import ScoredRows, lay_out_rows

_ITERATION, _GOSS, _SCALE = 0, 1, slice(2, 5)  # the parts of a stamp; NaN matches no request
_DISK_BYTES_A_SECOND = 1e9
_MOST_SWEEP_BYTES, _LEAST_POOL_BYTES = 64 << 20, 1 << 20


def lay_out_columns(layout: Layout, block: ArrayBlock, store: Store) -> None:
    """Store the bins for a `CpuShard`. They are taken out of `block`, to be freed once copied."""
    arena, packing = store.arena, layout.packing
    if is_mapped(block.by_row["bins"]):  # The slabs are read most, so they get any memory first.
        store["slabs"] = packing.slabs_from(block.by_row["bins"].T, arena)
        store["by_column"] = transposed(block.by_row.pop("bins"), arena)
    else:
        by_column = transposed(block.by_row.pop("bins"), arena)
        store["by_column"], store["slabs"] = by_column, packing.slabs_from(by_column, arena)
    if layout.has_sparse:
        sparse.lay_out_sparse(layout, block.by_row[LENGTHS], block.by_entry.pop("cells"), store)


def lay_out_state(problem: Problem, by_row: Arrays, store: Store) -> None:
    """Store all that a shard has besides its bins. It must be restored before its first request."""
    lay_out_rows(problem, by_row, store)
    store["order"] = store.arena.zeros(store["scores"].shape, np.uint32)
    store["records"] = np.zeros((problem.most_nodes, partition.FIELDS), np.int64)
    store["applied"], store["stamp"] = np.zeros(1, np.int64), np.full(_SCALE.stop, np.nan)


class Budget(NamedTuple):
    """What a shard's memory means for the grower's plan."""

    pool_bytes: int  # the most that its histogram pool may take
    sweep_seconds: float  # what each batch costs to read its bins, if those lie in files

    @property
    def sweep_bytes(self) -> int:
        """The bytes of histograms that a sweep may build. The more, the fewer sweeps."""
        return min(self.pool_bytes, _MOST_SWEEP_BYTES) if self.sweep_seconds else 0

    def agreed(self, communicator: Communicator) -> "Budget":
        """Return the tightest of all workers' budgets, since all must plan the same batches."""

        def tighter(one: Message, other: Message) -> Message:
            return {"budget": np.maximum(one["budget"], other["budget"])}

        ours = {"budget": np.array([-self.pool_bytes, self.sweep_seconds], float)}
        pool_bytes, sweep_seconds = communicator.allreduce(ours, tighter)["budget"].tolist()
        return Budget(-int(pool_bytes), sweep_seconds)


class TreeShard(Shard):
    """What the shards of all strategies and devices have in common."""

    batch_seconds: float  # what an empty batch costs, in seconds of one CPU core's work
    _sweep_seconds = 0.0
    _sends_reports = True  # Where shards have the same rows, only one of them reports on those.

    def __init__(self, problem: Problem, store: Store, rows: ScoredRows, layout: Layout) -> None:
        self._problem, self._store, self._rows, self._layout = problem, store, rows, layout
        self._trees, self.rows = rows.scores.shape
        self._stamp, self._records = store["stamp"], store["records"]
        self._applied = store["applied"]  # (1,): how many of this iteration's splits are applied
        self.layouts = layout.of_trees(self._trees)

    def budget(self, threads: int) -> Budget:
        """Return what this shard can afford, in a process that has `threads` of them."""
        asked = self._problem.settings.max_memory_in_mb << 20
        most = min(asked, max(quota.address_space() // 4, _LEAST_POOL_BYTES)) // threads
        return Budget(min(most, self._store.arena.spare_bytes), self._sweep_seconds)

    def restore(self, snapshot: Message) -> None:
        """Replay the finished iterations, and the splits of the one under way."""
        history = History.unpacked(snapshot)
        with self._changing() as stamp:
            self._rows.reset(history.scores)
            self._begin_iteration(history.saved_after, [], stamp)
            droppable = Droppable(self._problem.settings.dropout)
            for update in history.updates:
                droppable.append(update)
                self._finish_iteration(update, droppable.dropped(), stamp)
            if under_way := under_prefix("split", snapshot):
                self._rows.loss_state = under_way.pop("loss_state")
                self._replay(Partitions(**under_way), stamp)

    def answer(self, message: Message) -> Message:
        return self.respond(Request.unpacked(message))

    def respond(self, request: Request) -> Message:
        """Reach the request's state, and return the reports and the answer about its batch."""
        self.layouts.resample(request.samples)
        try:
            gradient_reports = self._advance(request)
            reports = self._report(request, gradient_reports) if self._sends_reports else {}
        except InputError as error:
            reports = protocol.error_report(error)
        return reports | self._answer_batch(request)

    @abstractmethod
    def splitting_step(self, splits: SplitList) -> Step:
        """Return a step that partitions the rows by those of the splits that are new here."""

    @abstractmethod
    def building_steps(self, batch: Batch, out: Histograms, scale: np.ndarray) -> list[Step]:
        """Return the steps that fill `out` with the histograms of the batch's builds."""

    @abstractmethod
    def _put_in_roots(self, bag: np.ndarray | None) -> int:
        """Order each tree's rows with those in the bag first, and return how many those are."""

    @abstractmethod
    def _add_leaf_values(self, update: Update, scores: np.ndarray) -> None:
        """Add each leaf's value to its rows' `scores`."""

    @abstractmethod
    def _bagged(self, node: int) -> tuple[int, np.ndarray]:
        """Return a node's tree, and its rows that are in the bag."""

    def _advance(self, request: Request) -> Message:
        """Reach the request's state. Return the gradients' reports if they had to be computed."""
        iteration, previous = request.iteration, request.previous
        oldest = iteration - 1 if previous else iteration
        if not oldest <= self._stamp[_ITERATION] <= iteration:
            raise OutOfStep
        reports, goss_threshold = {}, request.partitions.top[0]
        self._rows.loss_state = request.loss_state
        with self._changing() as stamp:
            if previous and stamp[_ITERATION] < iteration:
                self._finish_iteration(previous, request.dropped, stamp)
            is_current = stamp[_GOSS:].tolist() == [goss_threshold, *request.scale.tolist()]
            if "gradients" in request.asked or not (is_current or "pooled" in request.asked):
                reports = self._compute_gradients(request.scale, goss_threshold, stamp)
            self._apply(request.partitions)
        return reports

    def _report(self, request: Request, gradient_reports: Message) -> Message:
        asked, reports = request.asked, {}
        if "gradients" in asked:
            reports = gradient_reports | self._rows.validate(request.iteration)
        if "pooled" in asked:
            reports[protocol.POOLED] = self._rows.pooled_sums(asked["pooled"])
        if "scores" in asked:
            reports[SCORES] = self._rows.scores.copy()
        if "leaves" in asked:
            parts = (self._rows.residuals(*self._bagged(leaf)) for leaf in asked["leaves"])
            reports |= residual_report(parts, asked)
        if "counts" in asked:
            leaves = [self._bagged(leaf) for leaf in asked["counts"]]
            reports |= self._rows.count(leaves, request.iteration)
        return reports

    def _answer_batch(self, request: Request) -> Message:
        """Return the histograms that the driver has asked for, if any."""
        if (builds := request.asked.get("builds")) is None:
            return {}
        batch, built = Batch.empty(len(builds), SAMPLE_WORDS), self._histograms(len(builds)).of(0)
        batch.builds[:], batch.sizes[BUILDS] = builds, len(builds)
        for step in self.building_steps(batch, built, request.scale):
            step()
        spans = self.layouts.spans(WHOLE, builds[:, 1])
        return built.packed(spans, self._layout.sparse_share(WHOLE))

    def _histograms(self, builds: int) -> Histograms:
        cells = len(self._store["keys"]) if self._layout.has_sparse else 0
        return Histograms.stacked(builds, int(self.layouts.sizes.sum()), cells)

    @contextmanager
    def _changing(self) -> Iterator[np.ndarray]:
        """Yield a stamp to update. A process that dies meanwhile leaves an invalid one."""
        stamp = self._stamp.copy()
        self._stamp[_ITERATION] = np.nan
        yield stamp
        self._stamp[_GOSS:] = stamp[_GOSS:]
        self._stamp[_ITERATION] = stamp[_ITERATION]

    def _begin_iteration(self, iteration: int, dropped: list[Update], stamp: np.ndarray) -> None:
        stamp[_ITERATION], stamp[_GOSS], stamp[_SCALE] = iteration, 0, np.nan
        for update in dropped:  # Only replaying a tree's splits tells which rows are in its leaves.
            self._reset_partition(None)
            self._apply(update.partitions)
            self._add_leaf_values(update, self._rows.dropped)
        self._reset_partition(self._rows.bag(iteration))

    def _finish_iteration(self, update: Update, dropped: list[Update], stamp: np.ndarray) -> None:
        self._apply_finished(update.partitions, stamp)
        self._add_leaf_values(update, self._rows.scores)
        self._rows.shrink_dropped(iteration := int(stamp[_ITERATION]))
        self._begin_iteration(iteration + 1, dropped, stamp)

    def _apply_finished(self, partitions: Partitions, stamp: np.ndarray) -> None:
        self._apply(partitions)  # All rows get their leaves' values, whatever GOSS kept.

    def _replay(self, partitions: Partitions, stamp: np.ndarray) -> None:
        if stamp[_GOSS] != partitions.top[0]:  # Only the gradients tell which rows GOSS kept.
            scale = protocol.placeholder_scale(is_low=self._problem.allows_low_precision)
            self._compute_gradients(scale, partitions.top[0], stamp)
        self._apply(partitions)

    def _compute_gradients(self, scale: np.ndarray, threshold: float, stamp: np.ndarray) -> Message:
        reports, bag = self._rows.compute_gradients(int(stamp[_ITERATION]), scale, threshold)
        if stamp[_GOSS] != threshold:
            self._reset_partition(bag)
        stamp[_GOSS], stamp[_SCALE] = threshold, scale
        return reports

    def _reset_partition(self, bag: np.ndarray | None) -> None:
        bagged = self._put_in_roots(bag)
        self._records[: self._trees] = partition.root_records(self._trees, bagged, self.rows)
        self._applied[0] = 0

    def _apply(self, partitions: Partitions) -> None:
        """Partition the rows by those of the splits that are new here."""
        first = int(partitions.earlier[0])
        stop = first + len(partitions.nodes)
        if self._applied[0] < first:
            raise OutOfStep
        if self._applied[0] < stop:
            # A checkpoint of format version 1 may have tried more splits than the grower would.
            if (lacking := self._trees + 2 * stop - len(self._records)) > 0:
                self._store["records"] = partition.with_room(self._records, lacking)
                self._records = self._store["records"]
            self._apply_bitmaps(partitions, first, stop)

    def _apply_bitmaps(self, partitions: Partitions, first: int, stop: int) -> None:
        table = np.column_stack([partitions.nodes, partitions.columns, np.arange(stop - first)])
        masks = partitions.bitmaps.reshape(stop - first, -1).copy()
        self.splitting_step(SplitList(np.array([first, stop]), table, masks))()


class CpuShard(TreeShard):
    """A shard that works with the kernels of `hist/`."""

    batch_seconds = 0.0  # All its steps are compiled.

    def __init__(self, problem: Problem, store: Store, layout: Layout) -> None:
        super().__init__(problem, store, ScoredRows(problem, store), layout)
        self._order, self._scratch = store["order"], store.arena.zeros((self.rows,), np.uint32)
        self._dense_sweeps = self._sparse_sweeps = None
        if is_mapped(slabs := store["slabs"]):
            self._dense_sweeps = DenseSweeps(store.arena, slabs, layout.packing)
            self._sweep_seconds += slabs.nbytes / _DISK_BYTES_A_SECOND
        by_cell = np.empty(0, int), np.empty(0, int), np.empty(0, np.uint32)
        if layout.has_sparse:
            self._sparse = sparse.SparseRows.of(store)
            by_cell = store["keys"], store["cell_offsets"], store["cell_rows"]
            if is_mapped(self._sparse.cells):
                self._sparse_sweeps = SparseSweeps(store.arena, self._sparse)
                self._sweep_seconds += self._sparse.cells.nbytes / _DISK_BYTES_A_SECOND
        columns, bins = layout.dense.astype(np.int64), store["by_column"]
        marks = np.zeros(self.rows if layout.has_sparse else 0, bins.dtype)
        goes_left = np.empty(layout.widest, np.uint8)
        self._columns = Columns(columns, bins, layout.defaults, *by_cell, marks, goes_left)

    def splitting_step(self, splits: SplitList) -> Step:
        order, scratch, records, applied = self._order, self._scratch, self._records, self._applied
        return bind(partition.split_rows, self._columns, order, scratch, records, splits, applied)

    def building_steps(self, batch: Batch, out: Histograms, scale: np.ndarray) -> list[Step]:
        nodes = NodeRows(self._order, self._records, self._rows.gradient_pairs_at(scale))
        starts, samples = self.layouts.starts, self.layouts.samples
        steps = self._dense_steps((nodes, batch, starts, out.dense), in_words=bool(scale[IS_LOW]))
        steps.append(bind(dense.sum_totals, nodes, batch, starts, out))
        if self._sparse_sweeps is not None:
            steps.append(self._sparse_sweeps.step(nodes, batch, samples, out))
        elif self._layout.has_sparse:
            steps.append(bind(sparse.build_cells, self._sparse, nodes, batch, samples, out))
        if mapped := list(filter(is_mapped, (self._columns.bins, self._columns.cell_rows))):
            steps.insert(0, partial(release, *mapped))  # The splits are done with these.
        return steps

    def _dense_steps(self, work: dense.Work, *, in_words: bool) -> list[Step]:
        if not len(self._layout.dense):
            return []
        if self._dense_sweeps is not None:
            return [self._dense_sweeps.step(work, in_words=in_words)]
        slabs, packing = self._store["slabs"], self._layout.packing
        joins = min(self._trees, dense.LANES) * self._problem.settings.feature_fraction >= 2
        return [dense.building_step(slabs, packing, 0, work, in_words=in_words, joins_roots=joins)]

    def _put_in_roots(self, bag: np.ndarray | None) -> int:
        partition.reset_order(self._order)
        if bag is None:
            return self._rows.training
        bagged = int(np.count_nonzero(bag))
        self._order[:, :bagged] = np.flatnonzero(bag)
        self._order[:, bagged : len(bag)] = np.flatnonzero(~bag)
        return bagged

    def _add_leaf_values(self, update: Update, scores: np.ndarray) -> None:
        partition.add_leaf_values(scores, self._order, self._records, update.leaves, update.values)

    def _bagged(self, node: int) -> tuple[int, np.ndarray]:
        record = self._records[node]
        return int(record[partition.TREE]), partition.ranges_of(self._order, record)[0]
