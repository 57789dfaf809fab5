"""A shard of the data-parallel learner whose bins, scores and row order stay on a GPU."""

from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.errors import FitError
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
from spark_hist_boost.trees.hist.histogram import NO_CELLS, Histogram, as_message
from spark_hist_boost.trees.hist.partition import MARKED_GO_LEFT
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import ListedSplit, Request, Step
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
            super().__init__(problem, store, GpuRows(problem, store))
            self._bins, self._order = cuda.to_device(bins), Order(trees, rows)
        self._address, store["bins"] = address, bins[:0].copy()

    def __del__(self) -> None:
        if hasattr(self, "_address"):
            with card.using(self._address):
                vars(self).clear()

    def restore(self, snapshot: Message) -> None:
        with card.using(self._address):
            super().restore(snapshot)

    def answer(self, request: Message) -> Message:
        with card.using(self._address):
            return super().answer(request)

    def _report(self, request: Request) -> Message:
        runs, built = self._store["records"][request.builds[:, 0], :3], {}
        for tree in np.unique(runs[:, 0]):
            places = np.flatnonzero(runs[:, 0] == tree).tolist()
            layout = self._problem.layout.of_tree(request.draws[tree])
            arrays = self._bins, self._order.rows, self._rows.pairs
            for place, own in zip(
                places, histograms.build(runs[places], layout, *arrays), strict=True
            ):
                first_column = own[: layout.starts[layout.places[0] + 1]]
                built[place] = Histogram(first_column.sum(axis=0), own, NO_CELLS)
        return as_message([built[place] for place in range(len(runs))], sparse=False)

    def _put_in_roots(self, bag: Any) -> int:
        self._order.reset()
        if bag is None:
            return self._rows.training
        runs = np.array([[tree, 0, self._rows.training] for tree in range(self._trees)])
        bitmaps = np.tile(np.packbits(MARKED_GO_LEFT), (self._trees, 1))
        return int(self._order.part(runs, bag, np.zeros(self._trees, np.int64), bitmaps)[0])

    def _split(self, records: np.ndarray, splits: list[ListedSplit]) -> None:
        """In waves, each of all the next splits whose nodes have their rows already."""
        while splits:
            used = len(records) - 2 * len(splits)
            wave = splits[: next((i for i, own in enumerate(splits) if own[0] >= used), None)]
            nodes, columns, bitmaps = map(np.array, zip(*wave, strict=True))
            twice = np.tile(columns, 2), np.tile(bitmaps, (2, 1))
            middles = self._order.part(runs_of(records[nodes]), self._bins, *twice)
            records[used : used + 2 * len(wave)] = child_records(records, nodes, middles)
            splits = splits[len(wave) :]

    def _add_leaf_values(self, records: np.ndarray, step: Step) -> None:
        runs, values = runs_of(records[step.leaves]), cuda.to_device(np.tile(step.values, 2))
        launch_on_runs(add_values, runs, self._order.rows, values, self._rows.scores)

    def _bagged(self, node: int) -> tuple[int, Any]:
        tree, start, stop, *_ = self._store["records"][node].tolist()
        return tree, self._order.rows[tree][start:stop] if start < stop else np.empty(0, np.uint32)
