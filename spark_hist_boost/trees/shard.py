"""A worker's rows, with their scores, gradients and places in the growing trees."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from spark_hist_boost.data.blocks import HASHES, Arrays
from spark_hist_boost.data.hashing import number_repeats
from spark_hist_boost.errors import FitError
from spark_hist_boost.losses.exact import ExactSum
from spark_hist_boost.losses.fixed_point import quantise
from spark_hist_boost.losses.pointwise import Derivatives
from spark_hist_boost.rounds.message import Message, under_prefix
from spark_hist_boost.rounds.roles import OutOfStep, Shard, Store
from spark_hist_boost.trees import partition, sampling
from spark_hist_boost.trees.columns import Columns, Marks
from spark_hist_boost.trees.histogram import Histogram
from spark_hist_boost.trees.history import History
from spark_hist_boost.trees.layout import Layout
from spark_hist_boost.trees.problem import Problem
from spark_hist_boost.trees.protocol import Splits, Step

MOST_ROWS = 2**32 - 1  # in one shard, which numbers them as uint32
_SCORES_AT_ONCE = 1 << 13  # their derivatives stay in the CPU's cache, and in the same pages
_UNKNOWN = np.iinfo(np.int64).min
_ITERATION, _SCALE = 0, slice(1, 3)  # the stamp: which state the arrays are in


def lay_out_rows(problem: Problem, by_row: Arrays, store: Store) -> None:
    """Takes the hashes out of `by_row`, so that they are freed."""
    hashes = by_row.pop(HASHES)
    if len(hashes) > MOST_ROWS:
        advice = "Use treeLearner='data'" if problem.settings.by_column else "Raise numWorkers"
        raise FitError(f"A worker got over {MOST_ROWS:,} rows. {advice}.")
    shape = (len(problem.initial_scores), len(hashes))
    sampled = problem.settings.subsampling_rate < 1
    store["row_keys"] = number_repeats(hashes) if sampled else np.empty(0, np.uint64)
    store["labels"], store["weights"] = by_row["labels"], by_row["weights"]
    store["scores"] = np.zeros(shape)
    store["pairs"] = np.zeros((*shape, 2), np.int64)
    store["order"] = np.zeros(shape, np.uint32)
    store["stamp"] = np.full(3, _UNKNOWN)


class TreeShard(Shard):
    """What the shards of all tree learners have in common."""

    def __init__(self, problem: Problem, store: Store, layout: Layout) -> None:
        self._problem, self._store, self._layout = problem, store, layout
        self._stamp, self._scores = store["stamp"], store["scores"]
        self._pairs, self._order = store["pairs"], store["order"]
        self._columns = Columns(layout, store)
        self.rows = self._order.shape[1]
        self._spare = np.empty(self.rows, np.uint32)

    def restore(self, snapshot: Message) -> None:
        history = History.unpacked(snapshot)
        with self._changing() as stamp:
            self._scores[:] = history.scores
            stamp[:] = history.saved_after, _UNKNOWN, _UNKNOWN
            self._plant(history.saved_after)
            for step in history.steps:
                self._finish(step, stamp)
            if under_way := under_prefix("split", snapshot):
                self._apply(Splits(**under_way))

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

    @abstractmethod
    def _report(self, request: Message) -> Message:
        """The answer, once the state is the one that the request names."""

    @abstractmethod
    def _marks(self, node: np.ndarray, column: int, bits: np.ndarray) -> Marks:
        """How a split parts the rows of the node that has this record."""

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
        """Apply those of the splits that are new here."""
        records = self._store["records"]
        known = (len(records) - len(self._order)) // 2 - int(splits.earlier[0])
        if known < 0:
            raise OutOfStep
        if known < len(splits.nodes):
            used, records = (
                len(records),
                partition.with_room(records, 2 * (len(splits.nodes) - known)),
            )
            for node, column, bits in islice(splits.listed(), known, None):
                used += 2
                with self._marks(records[node], column, bits) as marks:
                    partition.split_node(*marks, self._order, self._spare, records[:used], node)
            self._store["records"] = records
