"""A shard of the data-parallel learner whose bins, scores and row order stay on a GPU."""

from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.errors import FitError
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.cuda import device, histograms
from spark_hist_boost.trees.cuda.gradients import MAX_TERMS, GpuRows
from spark_hist_boost.trees.cuda.partition import (
    RowOrder,
    add_values,
    child_records,
    launch_on_runs,
    runs_of,
)
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.partition import MARKED_GO_LEFT, SplitList
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request, Update
from spark_hist_boost.trees.train.shard import TreeShard

_ROW_BYTES, _OUTPUT_BYTES = 43, 32  # besides the bins, at most
_SPARE_BYTES = 1 << 29  # for a round's histograms, the kernels and their local arrays


class GpuShard(TreeShard):
    """A `TreeShard` whose steps launch kernels. It takes the bins out of `store`."""

    batch_seconds = 0.05  # A batch waits about 1 ms for Python, and a GPU adds up rows far faster.

    def __init__(self, problem: Problem, store: Store, address: str | None) -> None:
        bins, (trees, rows) = store["bins"], store["scores"].shape
        if trees * rows > MAX_TERMS:
            raise FitError(f"A GPU got over {MAX_TERMS:,} rows times classes. Raise numWorkers.")
        with device.using(address):
            own_bytes = rows * (_ROW_BYTES + _OUTPUT_BYTES * trees)
            device.require_memory(bins.nbytes + own_bytes + _SPARE_BYTES)
            self._workspace = device.Workspace()
            scored_rows = GpuRows(problem, store, self._workspace)
            super().__init__(problem, store, scored_rows, problem.layout)
            self._bins, self._order = cuda.to_device(bins), RowOrder(self._workspace, trees, rows)
        self._address, store["bins"] = address, bins[:0].copy()

    def __del__(self) -> None:
        """Free the GPU's memory now, since Spark keeps an idle Python worker alive."""
        if hasattr(self, "_address"):
            with device.using(self._address):
                vars(self).clear()

    def restore(self, snapshot: Message) -> None:
        with device.using(self._address):
            super().restore(snapshot)

    def respond(self, request: Request) -> Message:
        with device.using(self._address):
            return super().respond(request)

    def splitting_step(self, splits: SplitList) -> Step:
        return partial(self._split_rows, splits)

    def building_steps(self, batch: Batch, out: Histograms, scale: np.ndarray) -> list[Step]:
        return [partial(self._build, batch, out)]

    def _build(self, batch: Batch, out: Histograms) -> None:
        runs = self._records[batch.builds[: batch.sizes[BUILDS], 0], :3]
        with device.using(self._address):
            for tree in np.unique(runs[:, 0]):
                places, starts = np.flatnonzero(runs[:, 0] == tree), self.layouts.starts[tree]
                arrays = self._bins, self._order.rows, self._rows.gradient_pairs
                built = histograms.build(self._workspace, runs[places], starts, *arrays)
                out.dense[places, : starts[-1]] = built
                out.totals[places] = built[:, : starts[starts > 0][0]].sum(axis=1)

    def _put_in_roots(self, bag: Any) -> int:
        self._order.reset()
        if bag is None:
            return self._rows.training
        runs = np.array([[tree, 0, self._rows.training] for tree in range(self._trees)])
        bitmaps = np.tile(np.packbits(MARKED_GO_LEFT), (self._trees, 1))
        return int(self._order.partition(runs, bag, np.zeros(self._trees, np.int64), bitmaps)[0])

    def _split_rows(self, splits: SplitList) -> None:
        """Apply the new splits in waves. A wave takes all whose nodes already have their rows."""
        records, (first, stop) = self._records, splits.span.tolist()
        with device.using(self._address):
            while (applied := int(self._applied[0])) < stop:
                used, rest = self._trees + 2 * applied, splits.table[applied - first : stop - first]
                nodes, columns, masks = rest[np.logical_and.accumulate(rest[:, 0] < used)].T
                twice = np.tile(columns, 2), np.tile(splits.masks[masks], (2, 1))
                middles = self._order.partition(runs_of(records[nodes]), self._bins, *twice)
                records[used : used + 2 * len(nodes)] = child_records(records, nodes, middles)
                self._applied += len(nodes)

    def _add_leaf_values(self, update: Update, scores: Any) -> None:
        runs, values = runs_of(self._records[update.leaves]), np.tile(update.values, 2)
        arrays = self._order.rows, self._workspace.upload("leaf values", values), scores
        launch_on_runs(self._workspace, add_values, runs, *arrays)

    def _bagged(self, node: int) -> tuple[int, Any]:
        tree, start, stop, *_ = self._records[node].tolist()
        return tree, self._order.rows[tree][start:stop] if start < stop else np.empty(0, np.uint32)
