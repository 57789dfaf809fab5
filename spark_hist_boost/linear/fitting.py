"""One fit of logistic regression: from the dataset's stats to a solver, and then to coefficients.

SGD cannot tell the optimum from a narrow valley, such as correlated features make: in both, its
passes stop gaining. So once it slows down, L-BFGS takes over for the iterations that are left.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from spark_hist_boost.collective.callback import Callback
from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.loop import FailoverPolicy, Traffic, train
from spark_hist_boost.collective.roles import Learner, ParallelStrategy
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.lbfgs import LbfgsLearner
from spark_hist_boost.linear.problem import LinearSettings, Problem
from spark_hist_boost.linear.sgd import SgdLearner
from spark_hist_boost.linear.space import build_key_space
from spark_hist_boost.losses.classification import CERTAIN, LogisticLoss, SoftmaxLoss
from spark_hist_boost.progress import logger

_WEIGHT_RANGE = 1e150  # The total weight gets squared, which must not overflow or vanish.
# L-BFGS takes over from SGD only up to this many weights: each takes 200 bytes of the servers.
_MOST_HANDED_OVER = 1_000_000


class LogisticFit:
    """A fit's solvers, set up from the dataset's stats.

    The caller makes blocks with `to_blocks`, calls `train` unless the fit `is_constant`, and then
    takes `coefficients()`.
    """

    def __init__(
        self, settings: LinearSettings, stats: DatasetStats, schema: Schema, *, multinomial: bool
    ) -> None:
        labels = sorted(stats.labels.by_label)
        by_class = [stats.labels.by_label[label] for label in labels]
        if not 1 / _WEIGHT_RANGE < sum(by_class) < _WEIGHT_RANGE:
            raise InputError(f"Weight column '{schema.weight_column}' is too large or too small.")
        self._settings, self._stats = settings, replace(stats, features=None)
        self.is_constant = len(labels) == 1  # With one class there is nothing to learn.
        self.uses_sgd = settings.solver == "sgd"
        total = float(sum(by_class))
        self._space, key_stats = build_key_space(
            stats.features, total, schema, centring=settings.fit_intercept
        )
        self.to_blocks = partial(self._space.blocks, classes=labels)
        loss = SoftmaxLoss() if multinomial or self.is_constant else LogisticLoss()
        intercepts = loss.initial_scores(by_class)
        start = np.zeros((len(self._space), len(intercepts)))
        start[0] = np.multiply(intercepts, settings.fit_intercept)
        problem = Problem(
            self._space.empty_block(),
            self._space.centres,
            float(settings.fit_intercept),
            len(intercepts),
        )
        lbfgs = partial(LbfgsLearner, settings, problem, key_stats, total_weight=total)
        self._hands_over = self.uses_sgd and start.size <= _MOST_HANDED_OVER
        self._learners: list[SgdLearner | LbfgsLearner] = []  # in the order in which they run
        if self.uses_sgd:
            self._lbfgs = lbfgs
            if self._hands_over:  # SGD may stop early, since L-BFGS finishes the work.
                settings = replace(settings, tol=math.sqrt(settings.tol))
            self._learners.append(
                SgdLearner(settings, problem, key_stats, start, total, stats.rows)
            )
        else:
            self._learners.append(lbfgs(start))

    def train(
        self,
        failover: FailoverPolicy,
        checkpoints: Checkpoints | None = None,
        callback: Callback | None = None,
    ) -> Traffic:
        """Run the solver, and warn if it has not converged, unless the callback stopped it."""
        first, row_checksum = self._learners[0], self._stats.row_checksum
        traffic = train(
            first, first.strategy, failover, row_checksum, checkpoints, self._successors(), callback
        )
        if callback and callback.has_stopped:
            return traffic
        if self.iterations == self._settings.max_iter and not self.converged:
            logger.warning(
                "The fit has not converged after %d iterations. Raise maxIter or regParam.",
                self.iterations,
            )
        elif not self.converged:
            logger.warning(
                "SGD has stopped gaining, but may not have converged. With over %s weights it is "
                "not checked: solver='l-bfgs' finds the optimum.",
                f"{_MOST_HANDED_OVER:,}",
            )
        return traffic

    def _successors(self) -> Iterator[tuple[Learner, ParallelStrategy]]:
        """Yield L-BFGS if it is to take over. Being lazy, this runs after SGD has stopped."""
        if self._hands_over and (done := self.iterations) < self._settings.max_iter:
            learner = self._lbfgs(self._learners[0].weights, earlier_iterations=done)
            self._learners.append(learner)
            yield learner, learner.strategy

    @property
    def objective_history(self) -> list[float]:
        """The objective after each iteration. Without SGD, it begins with that of the start."""
        first, *later = (learner.objective_history for learner in self._learners)
        return first + [value for history in later for value in history[1:]]

    @property
    def iterations(self) -> int:
        entries = len(self.objective_history)
        return entries if self.uses_sgd else max(entries - 1, 0)

    @property
    def converged(self) -> bool:
        """Whether the optimum was reached, which only L-BFGS can tell."""
        last = self._learners[-1]
        return self.is_constant or (isinstance(last, LbfgsLearner) and last.converged)

    @property
    def shard_bytes(self) -> int:
        """The rough memory of all shards together."""
        stats, size = self._stats, np.dtype(self._space.value_type).itemsize
        sparse = stats.entries * (size + 4) if len(self._space.sparse_slots) else 0
        return stats.rows * (size * len(self._space.dense_slots) + 32) + sparse

    def coefficients(self) -> Coefficients:
        """Return the nonzero coefficients by slot, with the features' centring undone."""
        space = self._space
        if self.is_constant:
            return Coefficients(np.empty(0, np.int32), np.empty((0, 1)), np.array([CERTAIN]))
        weights = self._learners[-1].weights
        values = weights[1:]
        intercepts = weights[0] - space.centres @ values[: len(space.centres)]
        if len(intercepts) > 1:  # A softmax ignores what all classes share. MLlib removes it too.
            intercepts = intercepts - intercepts.mean()
            if not self._settings.reg_param:
                values = values - values.mean(axis=1)[:, None]
        slots = np.concatenate([space.dense_slots, space.sparse_slots])
        order = np.argsort(slots, kind="stable")
        order = order[np.count_nonzero(values, axis=1)[order] > 0]
        return Coefficients(slots[order], values.take(order, axis=0), intercepts)
