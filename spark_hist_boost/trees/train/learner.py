"""Boosting, as the driver sees it: finished trees, progress, early stopping and checkpoints.

The boosting loop itself is in `booster.py`. Where the workers can reach each other, they all run it
and the driver asks them for some iterations at a time. Otherwise it runs on the driver, which asks
the workers for histograms. Either way, `TreeLearner` receives an `Outcome` for each iteration.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_hist_boost.collective.callback import Callback
from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.loop import FailoverPolicy, Traffic, train
from spark_hist_boost.collective.message import Message, as_json, from_json, with_prefix
from spark_hist_boost.collective.roles import Exchange, ParallelStrategy
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.data.column_blocks import ColumnBinning
from spark_hist_boost.data.derived import Derived
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.progress import Progress
from spark_hist_boost.trees.model.ensemble import Ensemble, TreeNode, continued
from spark_hist_boost.trees.parallel.strategy import (
    COUNT,
    TreeStrategy,
    booster_on_driver,
    outcomes_in,
)
from spark_hist_boost.trees.train.booster import Booster, Start
from spark_hist_boost.trees.train.grower import row_seconds
from spark_hist_boost.trees.train.history import History, NodeTable
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import Outcome
from spark_hist_boost.trees.train.settings import TreeSettings, check_nodes, check_size
from spark_hist_boost.trees.train.validation import MetricHistory, Validation

# These estimates decide how many iterations the driver asks for in one round.
_VISITS = 3  # roughly how often a tree adds a row to a histogram
_LEAF_SECONDS = 1e-4
_ROUND_SECONDS, _ROUND_SECONDS_A_WORKER = 0.1, 1e-2  # long enough to hide the driver's part
# A lost round may cost at most a share of the finished iterations. All workers idle while the
# driver hears from each, so the share grows with them: fewer rounds save more than they risk.
_SHARE_AT_STAKE, _SHARE_AT_STAKE_A_WORKER = 0.25, 1 / 256


class TreeLearner:
    """The trees' `Learner`, which `fitting.TrainingSet` sets up.

    The caller makes blocks with `to_blocks`, calls `train`, and then takes `ensemble()`.
    """

    def __init__(
        self,
        settings: TreeSettings,
        stats: DatasetStats,
        bins: Bins,
        objective: Objective,
        validation: Validation | None = None,
        derived: Derived | None = None,
        convert: Callable[[Rows], Rows] | None = None,
    ) -> None:
        """`convert` turns stored rows into those that `stats` and `bins` describe."""
        self.phase = "training"  # the name under which it reports its progress
        self._derived = derived or Derived()
        self._settings, self._bins, self.objective = settings, bins, objective
        self._row_checksum = stats.row_checksum
        self.problem = problem = Problem.of(settings, stats, bins, objective, validation)
        check_size(settings, problem.most_leaves, problem.outputs)
        self.strategy: ParallelStrategy = TreeStrategy(problem)
        binning = ColumnBinning(bins) if settings.by_column else bins
        self.to_blocks = partial(_blocks, binning, convert, coder=objective.coder)
        self.shard_bytes = problem.shard_bytes()
        self.needs_shuffle = settings.needs_shuffle or objective.loss.by_query
        self.objective_history: list[float] = []  # before any tree, then after each iteration
        self.metric_history = MetricHistory()
        self._history, self._nodes = (
            History(np.empty((problem.outputs, 0))),
            NodeTable(bins, problem.outputs),
        )
        self._booster: Booster | None = None  # while it runs on the driver

    def train(
        self,
        failover: FailoverPolicy,
        checkpoints: Checkpoints | None = None,
        callback: Callback | None = None,
    ) -> Traffic:
        """Grow all trees, over the transports that `failover` opens."""
        return train(self, self.strategy, failover, self._row_checksum, checkpoints, (), callback)

    def snapshot(self) -> Message:
        """Return what a new shard needs to catch up: past updates, and any unfinished tree."""
        under_way = self._booster.under_way()._asdict() if self._booster else {}
        under_way |= {"loss_state": self._booster.loss_state} if self._booster else {}
        start = with_prefix("start", self._start()._asdict())
        return self._history.packed() | with_prefix("split", under_way) | start

    def state(self, exchange: Exchange) -> Message:
        """Return the content of a checkpoint."""
        nodes = zip(*self._nodes.table().to_pydict().values(), strict=True)
        plain = {"bins": self._bins.digest(), "nodes": list(nodes), "loss": self.objective_history}
        return self._history.packed() | {"plain": as_json(plain | asdict(self.metric_history))}

    def resume(self, state: Message) -> None:
        """Go on from a checkpoint's `state`."""
        if isinstance(plain := from_json(state["plain"]), list):  # format version 1
            bins, by_iteration, _, _, losses, metrics = plain
            nodes = [node for iteration in by_iteration for node in iteration]
            plain = {"bins": bins, "nodes": nodes, "loss": losses} | metrics
        if plain["bins"] != self._bins.digest():
            raise InputError("The checkpoint is from a fit with other bins. Delete it.")
        self._history, self.objective_history = History.unpacked(state), plain["loss"]
        self.metric_history = MetricHistory(plain["values"], plain["best_iteration"])
        self._nodes = NodeTable(
            self._bins, self.problem.outputs, [TreeNode(*node) for node in plain["nodes"]]
        )

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        """Boost until `max_iter` or early stopping, and yield after each iteration."""
        total = self._settings.max_iter
        try:
            if exchange.costs.can_link:
                outcomes = self._from_workers(exchange)
            else:
                self._booster = booster_on_driver(self.problem, exchange)
                outcomes = self._booster.outcomes(self._start(), self._history.updates)
            for outcome in outcomes:
                done = self._record(outcome)
                metrics = {name: values[-1] for name, values in self.metric_history.values.items()}
                yield Progress(self.phase, done, total, self.objective_history[-1], metrics)
                if done == total or self.metric_history.patience(self._settings, done) <= 0:
                    return
        finally:
            self._booster = None

    def finish(self, exchange: Exchange) -> None:
        """Do nothing: an outcome is recorded only when `learn` gets to it, so none is ahead."""

    @property
    def kept_iterations(self) -> int:
        """The iterations of this fit that the model has. Early stopping ends it at the best."""
        best = self.metric_history.best_iteration
        stops_early = self._settings.early_stopping_rounds > 0
        return best if stops_early and best is not None else self._history.iterations

    def ensemble(self) -> Ensemble:
        """Return the model's trees."""
        nodes, kept = self._nodes.table(), self.kept_iterations
        end = (self.problem.earlier_iterations + kept) * self.problem.outputs
        nodes = nodes[: nodes["tree"].to_numpy().searchsorted(end)]
        if self._settings.is_forest:  # A forest predicts the mean of its trees, not their sum.
            values = pa.array(nodes["value"].to_numpy() / max(kept, 1))
            nodes = nodes.set_column(nodes.column_names.index("value"), "value", values)
        new = Ensemble.of_table(nodes, self.problem.initial_scores, self._bins.vocabularies)
        new = (new.as_forest if self._settings.is_forest else new).deriving(self._derived)
        whole = continued(self.objective.prior, new) if self.objective.prior else new
        dropout, first = self._settings.dropout, self.problem.earlier_iterations
        return whole.after_dropout(dropout, first, kept) if dropout.rate else whole

    def _start(self) -> Start:
        done = self._history.iterations
        loss = self.objective_history[done - 1] if done else 0.0
        unsaved = sum(update.bitmaps.nbytes for update in self._history.updates)
        return Start(np.array(done), np.array(unsaved), self._nodes.last_leaves, np.array(loss))

    def _from_workers(self, exchange: Exchange) -> Iterator[Outcome]:
        """Ask the workers for whole iterations, in rounds that grow to a worthwhile length.

        The first outcome has no tree, so that the rows are checked before any tree is grown.
        """
        workers, problem, settings = exchange.costs.workers, self.problem, self._settings
        count = 1
        while True:
            yield from outcomes_in(exchange.ask({COUNT: np.array(count)}), count, problem)
            done = self._history.iterations
            left = min(settings.max_iter - done, self.metric_history.patience(settings, done))
            count = max(math.floor(min(iterations_a_round(problem, workers, done), left)), 1)

    def _record(self, outcome: Outcome) -> int:
        """Keep an iteration's trees, loss and metrics, and return how many are finished."""
        if outcome.update is not None:
            overall = self.problem.earlier_iterations + self._history.iterations
            self._nodes.add(overall * self.problem.outputs, outcome.nodes, outcome.masks)
            self._history.updates.append(outcome.update)
            check_nodes(len(self._nodes))
        done, (loss, *metrics) = self._history.iterations, outcome.figures.tolist()
        self.objective_history[done:] = [loss]
        if self.problem.validation is not None:
            self.metric_history.record(self.problem.validation, self._settings, done, metrics)
        if outcome.scores.size:  # The rows' scores replace all updates so far.
            self._history = History(outcome.scores, done)
        return done


def _blocks(
    binning: Bins | ColumnBinning, convert: Callable | None, rows: Rows, **options: Any
) -> Iterator:
    return binning.blocks(convert(rows) if convert else rows, **options)


def iterations_a_round(problem: Problem, workers: int, done: int) -> int:
    """Return how many iterations to ask of linked workers, once `done` are finished."""
    histogram_seconds = _VISITS * problem.rows * problem.outputs * row_seconds(problem)
    leaf_seconds = _LEAF_SECONDS * problem.most_leaves * problem.outputs
    iteration_seconds = histogram_seconds / workers + leaf_seconds
    enough = (_ROUND_SECONDS + _ROUND_SECONDS_A_WORKER * workers) / iteration_seconds
    at_stake = done * max(_SHARE_AT_STAKE, _SHARE_AT_STAKE_A_WORKER * workers)
    return max(math.floor(min(enough, at_stake)), 1)
