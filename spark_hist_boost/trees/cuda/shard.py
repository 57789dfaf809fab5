"""A shard of the data-parallel learner whose bins, scores and row order stay on a GPU."""

from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.errors import FitError
from spark_hist_boost.steps import Step
from spark_hist_boost.trees.cuda import card, histograms
from spark_hist_boost.trees.cuda.gradients import MOST_TERMS
from spark_hist_boost.trees.cuda.partition import (
    Order,
    add_values,
    child_records,
    launch_on_runs,
    runs_of,
)
from spark_hist_boost.trees.cuda.rows import GpuRows
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.histogram import Histograms
from spark_hist_boost.trees.hist.partition import MARKED_GO_LEFT, SplitList
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Request, Update
from spark_hist_boost.trees.train.shard import TreeShard

_ROW_BYTES, _OUTPUT_BYTES = 43, 32  # besides the bins, at most
_SPARE_BYTES = 1 << 29  # for a round's histograms, the kernels and their local arrays


class GpuShard(TreeShard):
    def __init__(self, problem: Problem, store: Store, address: str | None) -> None:
        bins, (trees, rows) = store["bins"], store["scores"].shape
        if trees * rows > MOST_TERMS:
            raise FitError(f"A GPU got over {MOST_TERMS:,} rows times classes. Raise numWorkers.")
        with card.using(address):
            own_bytes = rows * (_ROW_BYTES + _OUTPUT_BYTES * trees)
            card.require_memory(bins.nbytes + own_bytes + _SPARE_BYTES)
            super().__init__(problem, store, GpuRows(problem, store), problem.layout)
            self._bins, self._order = cuda.to_device(bins), Order(trees, rows)
        self._address, store["bins"] = address, bins[:0].copy()

    def __del__(self) -> None:
        if hasattr(self, "_address"):
            with card.using(self._address):
                vars(self).clear()

    def restore(self, snapshot: Message) -> None:
        with card.using(self._address):
            super().restore(snapshot)

    def respond(self, request: Request) -> Message:
        with card.using(self._address):
            return super().respond(request)

    def splitting_step(self, splits: SplitList) -> Step:
        return partial(self._split_rows, splits)

    def building_steps(self, batch: Batch, out: Histograms, scale: np.ndarray) -> list[Step]:
        return [partial(self._build, batch, out)]

    def _build(self, batch: Batch, out: Histograms) -> None:
        runs = self._records[batch.builds[: batch.sizes[BUILDS], 0], :3]
        with card.using(self._address):
            for tree in np.unique(runs[:, 0]):
                places, starts = np.flatnonzero(runs[:, 0] == tree), self.layouts.starts[tree]
                arrays = self._bins, self._order.rows, self._rows.gradient_pairs
                built = histograms.build(runs[places], starts, *arrays)
                out.dense[places, : starts[-1]] = built
                out.totals[places] = built[:, : starts[starts > 0][0]].sum(axis=1)

    def _put_in_roots(self, bag: Any) -> int:
        self._order.reset()
        if bag is None:
            return self._rows.training
        runs = np.array([[tree, 0, self._rows.training] for tree in range(self._trees)])
        bitmaps = np.tile(np.packbits(MARKED_GO_LEFT), (self._trees, 1))
        return int(self._order.part(runs, bag, np.zeros(self._trees, np.int64), bitmaps)[0])

    def _split_rows(self, splits: SplitList) -> None:
        """In waves, each of all the next splits whose nodes have their rows already."""
        records, (first, stop) = self._records, splits.span.tolist()
        with card.using(self._address):
            while (applied := int(self._applied[0])) < stop:
                used, rest = self._trees + 2 * applied, splits.table[applied - first : stop - first]
                nodes, columns, masks = rest[np.logical_and.accumulate(rest[:, 0] < used)].T
                twice = np.tile(columns, 2), np.tile(splits.masks[masks], (2, 1))
                middles = self._order.part(runs_of(records[nodes]), self._bins, *twice)
                records[used : used + 2 * len(nodes)] = child_records(records, nodes, middles)
                self._applied += len(nodes)

    def _add_leaf_values(self, update: Update) -> None:
        runs, values = runs_of(self._records[update.leaves]), np.tile(update.values, 2)
        launch_on_runs(
            add_values, runs, self._order.rows, cuda.to_device(values), self._rows.scores
        )

    def _bagged(self, node: int) -> tuple[int, Any]:
        tree, start, stop, *_ = self._records[node].tolist()
        return tree, self._order.rows[tree][start:stop] if start < stop else np.empty(0, np.uint32)
