"""A worker's rows, with their scores, gradients and places in the growing trees."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from spark_hist_boost.data.blocks import HASHES, ArrayBlock, concatenate
from spark_hist_boost.data.hashing import number_repeats
from spark_hist_boost.errors import FitError
from spark_hist_boost.losses.exact import ExactSum
from spark_hist_boost.losses.fixed_point import quantise
from spark_hist_boost.losses.pointwise import Derivatives
from spark_hist_boost.rounds.message import Message, under_prefix
from spark_hist_boost.rounds.roles import OutOfStep, Shard, Store
from spark_hist_boost.trees import partition, sampling
from spark_hist_boost.trees.columns import Columns, lay_out_columns
from spark_hist_boost.trees.histogram import Histogram, as_message
from spark_hist_boost.trees.problem import Problem
from spark_hist_boost.trees.protocol import Splits, Step, unpack_steps

MOST_ROWS = 2**32 - 1  # in one shard, which numbers them as uint32
_SCORES_AT_ONCE = 1 << 13  # their derivatives stay in the CPU's cache, and in the same pages
_UNKNOWN = np.iinfo(np.int64).min
_ITERATION, _SCALE = 0, slice(1, 3)  # the stamp: which state the arrays are in


def lay_out(problem: Problem, blocks: Iterable[ArrayBlock], store: Store) -> None:
    block = concatenate(blocks, problem.empty_block)
    if block.row_count > MOST_ROWS:
        raise FitError(f"A worker got over {MOST_ROWS:,} rows. Raise numWorkers.")
    shape = (len(problem.initial_scores), block.row_count)
    hashes = block.by_row.pop(HASHES)
    sampled = problem.settings.subsampling_rate < 1
    store["row_keys"] = number_repeats(hashes) if sampled else np.empty(0, np.uint64)
    del hashes
    lay_out_columns(problem.layout, block, store)
    store["labels"], store["weights"] = block.by_row["labels"], block.by_row["weights"]
    store["scores"] = np.zeros(shape)
    store["pairs"] = np.zeros((*shape, 2), np.int64)
    store["order"] = np.zeros(shape, np.uint32)
    store["stamp"] = np.full(3, _UNKNOWN)


class TreeShard(Shard):
    def __init__(self, problem: Problem, store: Store) -> None:
        self._problem, self._store = problem, store
        self._stamp, self._scores = store["stamp"], store["scores"]
        self._pairs, self._order = store["pairs"], store["order"]
        self._columns = Columns(problem.layout, store)
        self.rows = self._order.shape[1]

    def restore(self, snapshot: Message) -> None:
        with self._changing() as stamp:
            self._scores[:] = self._problem.initial_scores[:, None]
            stamp[:] = 0, _UNKNOWN, _UNKNOWN
            self._plant(0)
            for step in unpack_steps(snapshot):
                self._finish(step, stamp)

    def answer(self, request: Message) -> Message:
        iteration, previous = int(request["iteration"]), under_prefix("previous", request)
        if self._stamp[_ITERATION] not in (iteration, iteration - bool(previous)):
            raise OutOfStep
        answer = {}
        with self._changing() as stamp:
            if stamp[_ITERATION] < iteration:
                self._finish(Step(**previous), stamp)
            if "opening" in request or stamp[_SCALE].tolist() != request["scale"].tolist():
                magnitudes = self._compute_gradients(request["scale"])
                stamp[_SCALE] = request["scale"]
                if "opening" in request:
                    answer["magnitudes"] = magnitudes
            self._apply(Splits(**under_prefix("split", request)))
        return answer | self._report(request)

    def _report(self, request: Message) -> Message:
        histograms = [self._histogram(node, request) for node in request["build.nodes"].tolist()]
        return as_message(histograms, sparse=self._problem.layout.has_sparse)

    def _histogram(self, node: int, request: Message) -> Histogram:
        tree, start, stop, *_ = self._store["records"][node].tolist()
        rows = self._order[tree, start:stop]
        return self._columns.histogram(rows, self._pairs[tree], request["draws"][tree])

    @contextmanager
    def _changing(self) -> Iterator[np.ndarray]:
        """A process that dies in here leaves a stamp that matches no request."""
        stamp = self._stamp.copy()
        self._stamp[_ITERATION] = _UNKNOWN
        yield stamp
        self._stamp[_SCALE] = stamp[_SCALE]
        self._stamp[_ITERATION] = stamp[_ITERATION]

    def _finish(self, step: Step, stamp: np.ndarray) -> None:
        self._apply(step.splits)
        records = self._store["records"]
        partition.add_leaf_values(self._scores, self._order, records, step.leaves, step.values)
        stamp[:] = stamp[_ITERATION] + 1, _UNKNOWN, _UNKNOWN
        self._plant(int(stamp[_ITERATION]))

    def _plant(self, iteration: int) -> None:
        """Put every row into the roots, with the sampled ones first."""
        trees, rows = self._order.shape
        if self._problem.settings.subsampling_rate < 1:
            bag = sampling.in_bag(self._problem.settings, self._store["row_keys"], iteration)
            bagged = int(bag.sum())
            self._order[:, :bagged] = np.flatnonzero(bag)
            self._order[:, bagged:] = np.flatnonzero(~bag)
        else:
            bagged = rows
            self._order[:] = np.arange(rows, dtype=np.uint32)
        self._store["records"] = partition.root_records(trees, bagged, rows)

    def _compute_gradients(self, scale: np.ndarray) -> np.ndarray:
        labels, weights = self._store["labels"], self._store["weights"]
        factors = np.ldexp(1.0, scale)
        sums = [ExactSum(absolute=True) for _ in Derivatives._fields]
        step = max(_SCORES_AT_ONCE // len(self._scores), 256)
        for start in range(0, len(labels), step):
            rows = slice(start, start + step)
            with np.errstate(over="ignore", invalid="ignore"):  # the learner sees it in the sums
                derivatives = self._problem.loss.derivatives(self._scores[:, rows], labels[rows])
                for total, values in zip(sums, derivatives, strict=True):
                    if len(weights):
                        values *= weights[rows]
                    total.add(values)
            for gradients, hessians, pairs in zip(*derivatives[:2], self._pairs, strict=True):
                quantise(gradients, hessians, factors, pairs[rows])
        return np.array([total.digits() for total in sums])

    def _apply(self, splits: Splits) -> None:
        """Apply those of the iteration's splits that are new here."""
        records = self._store["records"]
        applied = (len(records) - len(self._order)) // 2
        nodes, columns, masks = (array[applied:] for array in splits)
        if len(nodes):
            used = len(records)
            records = np.concatenate([records, np.empty((2 * len(nodes), 5), np.int64)])
            listed = nodes.tolist(), columns.tolist(), np.unpackbits(masks, axis=1)
            for node, column, goes_left in zip(*listed, strict=True):
                used += 2
                self._columns.split(column, goes_left, self._order, records[:used], node)
            self._store["records"] = records
