"""Keeps a worker's rows in step with the learner, on whichever device they lie."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from spark_hist_boost.collective.message import Message, under_prefix
from spark_hist_boost.collective.roles import OutOfStep, Shard, Store
from spark_hist_boost.data.blocks import Arrays
from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.hist import partition
from spark_hist_boost.trees.train.history import History
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import ANY_SCALE, ListedSplit, Request, Splits, Step
from spark_hist_boost.trees.train.refit import residual_report
from spark_hist_boost.trees.train.reports import SCORES, fault_report
from spark_hist_boost.trees.train.scored_rows import ScoredRows, lay_out_rows

# The stamp says which state the arrays are in. NaN matches no request.
_ITERATION, _TOP, _SCALE = 0, 1, slice(2, 5)


def lay_out_state(problem: Problem, by_row: Arrays, store: Store) -> None:
    lay_out_rows(problem, by_row, store)
    store["order"] = np.zeros(store["scores"].shape, np.uint32)
    store["stamp"] = np.full(_SCALE.stop, np.nan)


class TreeShard(Shard):
    """What the shards of all tree learners have in common."""

    _reports = True  # where shards have the same rows, only one of them does

    def __init__(self, problem: Problem, store: Store, rows: ScoredRows) -> None:
        self._problem, self._store, self._rows = problem, store, rows
        self._stamp, (self._trees, self.rows) = store["stamp"], rows.scores.shape

    def restore(self, snapshot: Message) -> None:
        history = History.unpacked(snapshot)
        with self._changing() as stamp:
            self._rows.reset(history.scores)
            self._begin(history.saved_after, stamp)
            for step in history.steps:
                self._finish(step, stamp)
            if under_way := under_prefix("split", snapshot):
                self._replay(Splits(**under_way), stamp)

    def answer(self, message: Message) -> Message:
        request = Request.unpacked(message)
        try:
            reports = self._advance(request)
            if self._reports:
                reports |= self._answers(request.asked, request.iteration)
        except InputError as error:
            return fault_report(error) | self._report(request)
        return (reports if self._reports else {}) | self._report(request)

    @abstractmethod
    def _report(self, request: Request) -> Message:
        """The answer to the searches, once the state is the one that the request names."""

    @abstractmethod
    def _put_in_roots(self, bag: np.ndarray | None) -> int:
        """Order each tree's rows with those in the bag first. Returns how many those are."""

    @abstractmethod
    def _split(self, records: np.ndarray, splits: list[ListedSplit]) -> None:
        """Part the nodes' rows, and fill the last records with their children, two each."""

    @abstractmethod
    def _add_leaf_values(self, records: np.ndarray, step: Step) -> None: ...

    @abstractmethod
    def _bagged(self, node: int) -> tuple[int, np.ndarray]:
        """Its tree, and its rows that are in the bag."""

    def _advance(self, request: Request) -> Message:
        iteration, previous, splits = request.iteration, request.previous, request.splits
        if self._stamp[_ITERATION] not in (iteration, iteration - bool(previous)):
            raise OutOfStep
        reports, opening = {}, "opening" in request.asked
        with self._changing() as stamp:
            if previous and stamp[_ITERATION] < iteration:
                self._finish(previous, stamp)
            if opening or stamp[_TOP:].tolist() != [splits.top[0], *request.scale.tolist()]:
                reports = self._derive(request.scale, splits.top[0], stamp)
            self._apply(splits)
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

    def _finish(self, step: Step, stamp: np.ndarray) -> None:
        self._replay(step.splits, stamp)
        self._add_leaf_values(self._store["records"], step)
        self._begin(int(stamp[_ITERATION]) + 1, stamp)

    def _replay(self, splits: Splits, stamp: np.ndarray) -> None:
        """Under GOSS, only the gradients tell which rows were in the bag."""
        if stamp[_TOP] != splits.top[0]:
            self._derive(ANY_SCALE, splits.top[0], stamp)
        self._apply(splits)

    def _begin(self, iteration: int, stamp: np.ndarray) -> None:
        stamp[_ITERATION], stamp[_TOP], stamp[_SCALE] = iteration, 0, np.nan
        self._plant(self._rows.bag(iteration))

    def _derive(self, scale: np.ndarray, top: float, stamp: np.ndarray) -> Message:
        reports, bag = self._rows.derive(int(stamp[_ITERATION]), scale, top)
        if stamp[_TOP] != top:
            self._plant(bag)
        stamp[_TOP], stamp[_SCALE] = top, scale
        return reports

    def _plant(self, bag: np.ndarray | None) -> None:
        bagged = self._put_in_roots(bag)
        self._store["records"] = partition.root_records(self._trees, bagged, self.rows)

    def _apply(self, splits: Splits) -> None:
        """Apply those of the splits that are new here."""
        records = self._store["records"]
        known = (len(records) - self._trees) // 2 - int(splits.earlier[0])
        if known < 0:
            raise OutOfStep
        if known < len(splits.nodes):
            records = partition.with_room(records, 2 * (len(splits.nodes) - known))
            self._split(records, splits.listed(known))
            self._store["records"] = records
