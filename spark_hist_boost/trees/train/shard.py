"""A shard whose arrays lie in its store: in the worker's memory, or in scratch files.

Keeps a worker's rows in step with the boosting loop, on whichever device they lie.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from spark_hist_boost.collective.message import Message, under_prefix
from spark_hist_boost.collective.roles import OutOfStep, Shard, Store
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock, Arrays
from spark_hist_boost.errors import InputError
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist import dense, partition, sparse
from spark_hist_boost.trees.hist.batch import BUILDS, Batch, for_one_worker
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.layout import DRAW_WORDS, Layout, Share, columns_from
from spark_hist_boost.trees.hist.partition import Columns, NodeRows, SplitList
from spark_hist_boost.trees.train.history import History
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import (
    IS_LOW,
    SCORES,
    Partitions,
    Request,
    Update,
    any_scale,
    fault_report,
)
from spark_hist_boost.trees.train.robust import residual_report
from spark_hist_boost.trees.train.scored_rows import ScoredRows, lay_out_rows

# The stamp says which state the arrays are in. NaN matches no request.
_ITERATION, _TOP, _SCALE = 0, 1, slice(2, 5)


def lay_out_state(problem: Problem, by_row: Arrays, store: Store) -> None:
    lay_out_rows(problem, by_row, store)
    store["order"] = np.zeros(store["scores"].shape, np.uint32)
    store["records"] = np.zeros((problem.most_nodes, partition.FIELDS), np.int64)
    store["applied"], store["stamp"] = np.zeros(1, np.int64), np.full(_SCALE.stop, np.nan)


class TreeShard(Shard):
    """What the shards of all strategies have in common."""

    grows_without_python = False  # whether its steps are all that a batch takes, and are compiled
    _reports = True  # where shards have the same rows, only one of them does

    def __init__(self, problem: Problem, store: Store, rows: ScoredRows, layout: Layout) -> None:
        self._problem, self._store, self._rows, self._layout = problem, store, rows, layout
        self._stamp, (self._trees, self.rows) = store["stamp"], rows.scores.shape
        self._records, self._applied = store["records"], store["applied"]  # it counts the splits
        self.layouts = layout.of_trees(self._trees)

    def restore(self, snapshot: Message) -> None:
        history = History.unpacked(snapshot)
        with self._changing() as stamp:
            self._rows.reset(history.scores)
            self._begin(history.saved_after, stamp)
            for update in history.updates:
                self._finish(update, stamp)
            if under_way := under_prefix("split", snapshot):
                self._replay(Partitions(**under_way), stamp)

    def answer(self, message: Message) -> Message:
        return self.respond(Request.unpacked(message))

    def respond(self, request: Request) -> Message:
        self.layouts.redraw(request.draws)
        try:
            reports = self._advance(request)
            if self._reports:
                reports |= self._answers(request.asked, request.iteration)
        except InputError as error:
            return fault_report(error) | self._for_strategy(request)
        return (reports if self._reports else {}) | self._for_strategy(request)

    @abstractmethod
    def splitting_step(self, splits: SplitList) -> Step:
        """It parts the rows by those of the splits that are new here."""

    @abstractmethod
    def building_steps(self, batch: Batch, out: Histograms, scale: np.ndarray) -> list[Step]: ...

    @abstractmethod
    def _put_in_roots(self, bag: np.ndarray | None) -> int:
        """Order each tree's rows with those in the bag first. Returns how many those are."""

    @abstractmethod
    def _add_leaf_values(self, update: Update) -> None: ...

    @abstractmethod
    def _bagged(self, node: int) -> tuple[int, np.ndarray]:
        """Its tree, and its rows that are in the bag."""

    def _for_strategy(self, request: Request) -> Message:
        """The histograms that the driver has asked for, if any."""
        if (builds := request.asked.get("builds")) is None:
            return {}
        batch, built = Batch.empty(len(builds), DRAW_WORDS), self._room_for(len(builds)).of(0)
        batch.builds[:], batch.sizes[BUILDS] = builds, len(builds)
        for step in self.building_steps(batch, built, request.scale):
            step()
        cells = (0, len(self._layout)) * self._layout.has_sparse
        return built.packed(self.layouts.spans(Share(), builds[:, 1]), cells)

    def _room_for(self, builds: int) -> Histograms:
        cells = len(self._store["keys"]) if self._layout.has_sparse else 0
        return Histograms.stacked(for_one_worker, builds, int(self.layouts.sizes.sum()), cells)

    def _advance(self, request: Request) -> Message:
        iteration, previous, partitions = request.iteration, request.previous, request.partitions
        if self._stamp[_ITERATION] not in (iteration, iteration - bool(previous)):
            raise OutOfStep
        reports, opening, top = {}, "opening" in request.asked, partitions.top[0]
        with self._changing() as stamp:
            if previous and stamp[_ITERATION] < iteration:
                self._finish(previous, stamp)
            if opening or stamp[_TOP:].tolist() != [top, *request.scale.tolist()]:
                reports = self._compute_gradients(request.scale, top, stamp)
            self._apply(partitions)
        return reports if opening else {}

    def _answers(self, asked: Message, iteration: int) -> Message:
        reports = self._rows.validate(iteration) if "opening" in asked else {}
        if "saving" in asked:
            reports[SCORES] = self._rows.scores.copy()
        if "leaves" in asked:
            parts = (self._rows.residuals(self._bagged(leaf)[1]) for leaf in asked["leaves"])
            reports |= residual_report(parts, asked)
        if "counted" in asked:
            leaves = [self._bagged(leaf) for leaf in asked["counted"]]
            reports |= self._rows.count(leaves, iteration)
        return reports

    @contextmanager
    def _changing(self) -> Iterator[np.ndarray]:
        """A process that dies in here leaves a stamp that matches no request."""
        stamp = self._stamp.copy()
        self._stamp[_ITERATION] = np.nan
        yield stamp
        self._stamp[_TOP:] = stamp[_TOP:]
        self._stamp[_ITERATION] = stamp[_ITERATION]

    def _finish(self, update: Update, stamp: np.ndarray) -> None:
        self._replay(update.partitions, stamp)
        self._add_leaf_values(update)
        self._begin(int(stamp[_ITERATION]) + 1, stamp)

    def _replay(self, partitions: Partitions, stamp: np.ndarray) -> None:
        """Under GOSS, only the gradients tell which rows were in the bag."""
        if stamp[_TOP] != partitions.top[0]:
            self._compute_gradients(
                any_scale(is_low=self._problem.allows_low_precision), partitions.top[0], stamp
            )
        self._apply(partitions)

    def _begin(self, iteration: int, stamp: np.ndarray) -> None:
        stamp[_ITERATION], stamp[_TOP], stamp[_SCALE] = iteration, 0, np.nan
        self._plant(self._rows.bag(iteration))

    def _compute_gradients(self, scale: np.ndarray, top: float, stamp: np.ndarray) -> Message:
        reports, bag = self._rows.compute_gradients(int(stamp[_ITERATION]), scale, top)
        if stamp[_TOP] != top:
            self._plant(bag)
        stamp[_TOP], stamp[_SCALE] = top, scale
        return reports

    def _plant(self, bag: np.ndarray | None) -> None:
        roots = partition.root_records(self._trees, self._put_in_roots(bag), self.rows)
        self._records[: self._trees], self._applied[0] = roots, 0

    def _apply(self, partitions: Partitions) -> None:
        """Apply those of the splits that are new here."""
        first, count = int(partitions.earlier[0]), len(partitions.nodes)
        if self._applied[0] < first:
            raise OutOfStep
        if self._applied[0] < first + count:
            # A checkpoint of format version 1 may have tried more splits than the grower would.
            if (lacking := self._trees + 2 * (first + count) - len(self._records)) > 0:
                self._store["records"] = partition.with_room(self._records, lacking)
                self._records = self._store["records"]
            self._split(partitions)

    def _split(self, partitions: Partitions) -> None:
        first, count = int(partitions.earlier[0]), len(partitions.nodes)
        table = np.column_stack([partitions.nodes, partitions.columns, np.arange(count)])
        masks = partitions.bitmaps.reshape(count, -1).copy()
        self.splitting_step(SplitList(np.array([first, first + count]), table, masks))()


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
        rows = NodeRows(self._order, self._records, self._rows.gradient_pairs_at(scale))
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
