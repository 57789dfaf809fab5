"""Boosting, as the driver sees it: iterations, one after another, and the trees that they leave."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import numpy as np

from spark_hist_boost.collective.message import Message, as_json, from_json, with_prefix
from spark_hist_boost.collective.roles import Exchange, Program
from spark_hist_boost.data.bins import Bins
from spark_hist_boost.data.column_blocks import ColumnBinning
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import RobustLoss
from spark_hist_boost.progress import Progress
from spark_hist_boost.trees.column_program import ColumnProgram
from spark_hist_boost.trees.hist.layout import Layout
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble, TreeNode
from spark_hist_boost.trees.model.warm_start import continued
from spark_hist_boost.trees.train import limits, ties
from spark_hist_boost.trees.train.booster import Iteration
from spark_hist_boost.trees.train.constraints import Constraints
from spark_hist_boost.trees.train.history import History
from spark_hist_boost.trees.train.leaves import Finisher
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.program import TreeProgram
from spark_hist_boost.trees.train.protocol import ANY_SCALE, IS_LOW, Step
from spark_hist_boost.trees.train.reports import SCORES
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.targets import Target
from spark_hist_boost.trees.train.validation import MetricHistory, Validation


class TreeLearner:
    def __init__(
        self,
        settings: TreeSettings,
        survey: Survey,
        bins: Bins,
        target: Target,
        validation: Validation | None = None,
    ) -> None:
        self._settings, self._bins, self._target = settings, bins, target
        outputs, coder = len(target.initial_scores), target.coder()
        limits.check_size(settings, survey.rows, outputs)
        self.problem = Problem(
            settings=settings,
            loss=target.loss,
            initial_scores=np.array(target.initial_scores),
            observations=target.observations,
            class_weights=np.array(target.class_weights),
            earlier_iterations=len(target.prior.roots) // outputs if target.prior else 0,
            validation=validation,
            constraints=Constraints.of(settings, bins.slots),
            layout=Layout.of(bins, outputs),
            empty_block=bins.empty_block(coder),
            rows=survey.rows,
            all_rows=survey.all_rows,
            entries_a_row=survey.entries / survey.rows * (len(bins.dense) < len(bins.slots)),
        )
        self.program: Program = (ColumnProgram if settings.by_column else TreeProgram)(self.problem)
        binning = ColumnBinning(bins) if settings.by_column else bins
        self.to_blocks = partial(binning.blocks, coder=coder)
        self.shard_bytes = self.problem.shard_bytes()
        self.needs_dealing = settings.needs_dealing or isinstance(target.loss, LambdaRank)
        self.objective_history: list[float] = []  # before any tree, then after each iteration
        self.metric_history = MetricHistory()
        self._history = History(np.empty((outputs, 0)))
        self._iteration: Iteration | None = None  # while one is under way
        self._nodes: list[list[TreeNode]] = []  # by iteration
        self._scales = [ANY_SCALE] * 2  # the last of the even and of the odd iterations, as guesses
        self._cutoffs = [0.0] * outputs

    def snapshot(self) -> Message:
        under_way = self._iteration.splits()._asdict() if self._iteration else {}
        return self._history.packed() | with_prefix("split", under_way)

    def state(self, exchange: Exchange) -> Message:
        histories = self.objective_history, asdict(self.metric_history)
        shifts = self._scales[self._history.iterations % 2][:IS_LOW].tolist()
        plain = self._bins.digest(), self._nodes, shifts, self._cutoffs, *histories
        return self._history.packed() | {"plain": as_json(plain)}

    def resume(self, state: Message) -> None:
        bins, nodes, shifts, self._cutoffs, self.objective_history, metrics = from_json(
            state["plain"]
        )
        if bins != self._bins.digest():
            raise InputError("The checkpoint is from a fit with other bins. Delete it.")
        self._history, self.metric_history = History.unpacked(state), MetricHistory(**metrics)
        self._nodes = [[TreeNode(*node) for node in own] for own in nodes]
        self._scales = [np.array([*shifts, 0])] * 2

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        total, previous = self._settings.max_iter, None
        try:
            for done in range(self._history.iterations, total + 1):
                last = (self._nodes[-1], self.objective_history[done - 1]) if done else ([], 0.0)
                guess = self._scales[done % 2]
                bounds = ties.bounds_to_try(self.problem, done, *last)
                self._iteration = Iteration(self.problem, exchange, done, guess, bounds)
                self._open(self._iteration, previous, growing=done < total)
                metrics = {name: own[-1] for name, own in self.metric_history.values.items()}
                yield Progress("training", done, total, self.objective_history[-1], metrics)
                if done == total or self.metric_history.says_stop(self._settings, done):
                    return
                self._cutoffs = self._iteration.grow(self._cutoffs)
                previous = self._keep(self._iteration)
        finally:
            self._iteration = None

    def ensemble(self) -> Ensemble:
        stopping = self._settings.early_stopping_rounds > 0
        kept = self._nodes[: self.metric_history.best_iteration if stopping else None]
        nodes = [node for own in kept for node in own]
        if self._settings.is_forest:
            nodes = [node._replace(value=node.value / len(kept)) for node in nodes]
        new = Ensemble.of(nodes, self.problem.initial_scores, self._bins.vocabularies)
        return continued(self._target.prior, new) if self._target.prior else new

    def _open(self, iteration: Iteration, previous: Step | None, *, growing: bool) -> None:
        done, rows, settings = self._history.iterations, self.problem.all_rows, self._settings
        saving = growing and settings.by_column and self._history.outweighs_scores(rows)
        loss, result = iteration.open(previous, growing=growing, saving=saving)
        self.objective_history[done:] = [float(loss / self._target.total_weight)]
        if self.problem.validation is not None:
            self.metric_history.record(self.problem.validation, settings, done, result)
        if saving:
            self._history = History(result[SCORES], done)

    def _keep(self, iteration: Iteration) -> Step:
        """Returns what the shards have yet to hear of it."""
        nodes = list(Finisher(self.problem, self._bins).nodes(iteration))
        leaves = {number: node.value for number, node in nodes if node.feature == LEAF}
        numbers, values = np.array(list(leaves)), np.array(list(leaves.values()))
        self._history.steps.append(Step(*iteration.splits(), numbers, values))
        self._nodes.append([node for _, node in nodes])
        self._scales[iteration.number % 2] = iteration.scale
        if not isinstance(self.problem.loss, RobustLoss):  # whose gradients take turns
            self._scales = [iteration.scale] * 2
        limits.check_nodes(sum(map(len, self._nodes)))
        return Step(*iteration.splits(iteration.sent), numbers, values)
