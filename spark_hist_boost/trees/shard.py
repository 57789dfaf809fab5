"""A worker's rows, with their scores, gradients and places in the growing trees."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.blocks import BinnedBlock, concatenate
from spark_hist_boost.data.hashing import number_repeats
from spark_hist_boost.losses.exact import ExactSum
from spark_hist_boost.losses.fixed_point import quantise
from spark_hist_boost.losses.pointwise import Loss
from spark_hist_boost.rounds.message import Message, under_prefix
from spark_hist_boost.rounds.roles import OutOfStep, Store
from spark_hist_boost.trees import partition, sampling
from spark_hist_boost.trees.histogram import HistogramBuilder
from spark_hist_boost.trees.packing import Packing, columns_from
from spark_hist_boost.trees.protocol import Splits, Step, unpack_steps
from spark_hist_boost.trees.settings import TreeSettings

_SCORES_AT_ONCE = 1 << 15  # their derivatives stay in the CPU's cache
_UNKNOWN = np.iinfo(np.int64).min
_ITERATION, _SCALE = 0, slice(1, 3)  # the stamp: which state the arrays are in


@dataclass(frozen=True)
class Problem:
    """What shards and owner know of a fit."""

    settings: TreeSettings
    loss: Loss
    initial_scores: np.ndarray  # one for each output
    slots: np.ndarray  # these as in `Bins`
    starts: np.ndarray
    categorical: np.ndarray
    widest: int
    bin_type: type
    packing: Packing

    @property
    def mask_bytes(self) -> int:
        return (self.widest + 7) // 8


def lay_out(problem: Problem, blocks: Iterable[BinnedBlock], store: Store) -> None:
    bins, labels, weights, hashes = concatenate(blocks, len(problem.slots), problem.bin_type)
    shape = (len(problem.initial_scores), len(labels))
    sampled = problem.settings.subsampling_rate < 1
    store["row_keys"] = number_repeats(hashes) if sampled else np.empty(0, np.uint64)
    by_column = columns_from(bins)
    del bins, hashes
    store["by_column"], store["by_row"] = by_column, problem.packing.rows_from(by_column)
    store["labels"], store["weights"] = labels, weights
    store["scores"] = np.zeros(shape)
    store["pairs"] = np.zeros((*shape, 2), np.int64)
    store["order"] = np.zeros(shape, np.uint32)
    store["stamp"] = np.full(3, _UNKNOWN)


class TreeShard:
    def __init__(self, problem: Problem, store: Store) -> None:
        self._problem, self._store = problem, store
        self._stamp, self._scores = store["stamp"], store["scores"]
        self._pairs, self._order = store["pairs"], store["order"]
        self._spare = np.empty(self._order.shape[1], np.uint32)
        self._builder = HistogramBuilder(store["by_row"], problem.packing, problem.starts)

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
        return answer | {"histograms": self._histograms(request["build"], iteration)}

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
        sums = ExactSum(), ExactSum(), ExactSum()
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
        return np.array([total.magnitude_digits() for total in sums])

    def _apply(self, splits: Splits) -> None:
        """Apply those of the iteration's splits that are new here."""
        records = self._store["records"]
        applied = (len(records) - len(self._order)) // 2
        nodes, columns, masks = (array[applied:] for array in splits)
        if len(nodes):
            records = np.concatenate([records, np.empty((2 * len(nodes), 5), np.int64)])
            goes_left = np.unpackbits(masks, axis=1)
            by_column = self._store["by_column"]
            partition.apply_splits(
                by_column, self._order, self._spare, records, nodes, columns, goes_left
            )
            self._store["records"] = records

    def _histograms(self, nodes: np.ndarray, iteration: int) -> np.ndarray:
        problem = self._problem
        allocate = np.zeros if problem.settings.feature_fraction < 1 else np.empty
        histograms = allocate((len(nodes), problem.starts[-1], 3), np.int64)
        records = self._store["records"][nodes].tolist()
        for histogram, (tree, start, stop, *_) in zip(histograms, records, strict=True):
            number = iteration * len(self._order) + tree
            columns = sampling.tree_columns(problem.settings, problem.slots, number)
            self._builder.build(
                self._order[tree, start:stop], self._pairs[tree], columns, histogram
            )
        return histograms
