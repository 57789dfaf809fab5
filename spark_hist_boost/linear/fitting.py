"""From the survey of the rows to learners, and from their weights to coefficients.

SGD cannot tell the optimum from a narrow valley, such as correlated features make: in both, its
passes stop gaining. So once it slows down, L-BFGS takes over for the iterations that are left.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.loop import FailoverPolicy, Traffic, train
from spark_hist_boost.collective.roles import Learner, ParallelStrategy
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.lbfgs import LbfgsLearner
from spark_hist_boost.linear.problem import LinearSettings, Problem
from spark_hist_boost.linear.sgd import SgdLearner
from spark_hist_boost.linear.space import find_space
from spark_hist_boost.losses.classification import CERTAIN, LogisticLoss, SoftmaxLoss
from spark_hist_boost.progress import logger

_WEIGHT_RANGE = 1e150  # the total weight is squared
_MOST_HANDED_OVER = 1_000_000  # weights. L-BFGS takes about 250 bytes of the driver for each


class LogisticFit:
    def __init__(
        self, settings: LinearSettings, stats: DatasetStats, schema: Schema, *, multinomial: bool
    ) -> None:
        labels = sorted(stats.labels.by_label)
        by_class = [stats.labels.by_label[label] for label in labels]
        if not 1 / _WEIGHT_RANGE < sum(by_class) < _WEIGHT_RANGE:
            raise InputError(f"Weight column '{schema.weight_column}' is too large or too small.")
        self._settings, self._stats, total = settings, stats, float(sum(by_class))
        self.is_constant = len(labels) == 1  # then there is nothing to learn
        self._space, spreads = find_space(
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
        self._lbfgs = partial(LbfgsLearner, settings, problem, spreads, total_weight=total)
        self._hands_over = self.shuffles and start.size <= _MOST_HANDED_OVER
        self._learners: list[SgdLearner | LbfgsLearner] = []  # in the order in which they run
        if self.shuffles:
            own = replace(settings, tol=math.sqrt(settings.tol)) if self._hands_over else settings
            self._learners.append(SgdLearner(own, problem, spreads, start, total, stats.rows))
        else:
            self._learners.append(self._lbfgs(start))

    def train(self, failover: FailoverPolicy, checkpoints: Checkpoints | None = None) -> Traffic:
        first, row_checksum = self._learners[0], self._stats.row_checksum
        traffic = train(
            first, first.strategy, failover, row_checksum, checkpoints, self._successors()
        )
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
        if self._hands_over and (done := self.iterations) < self._settings.max_iter:
            learner = self._lbfgs(self._learners[0].weights, earlier_iterations=done)
            self._learners.append(learner)
            yield learner, learner.strategy

    @property
    def objective_history(self) -> list[float]:
        """After each iteration, and before the first if that is one of L-BFGS."""
        first, *later = (learner.objective_history for learner in self._learners)
        return first + [value for own in later for value in own[1:]]

    @property
    def iterations(self) -> int:
        return max(len(self.objective_history) - (not self.shuffles), 0)

    @property
    def converged(self) -> bool:
        last = self._learners[-1]
        return self.is_constant or (isinstance(last, LbfgsLearner) and last.converged)

    @property
    def shuffles(self) -> bool:
        return self._settings.solver == "sgd"

    def shard_bytes(self) -> int:
        """Roughly what all shards take together."""
        stats, size = self._stats, np.dtype(self._space.value_type).itemsize
        sparse = stats.entries * (size + 4) * bool(len(self._space.sparse_slots))
        return stats.rows * (size * len(self._space.dense_slots) + 32) + sparse

    def coefficients(self) -> Coefficients:
        space = self._space
        if self.is_constant:
            return Coefficients(np.empty(0, np.int32), np.empty((0, 1)), np.array([CERTAIN]))
        weights = self._learners[-1].weights
        values = weights[1:]
        intercepts = weights[0] - space.centres @ values[: len(space.centres)]
        if len(intercepts) > 1:  # a softmax ignores what all classes share; MLlib takes it out too
            intercepts = intercepts - intercepts.mean()
            values = values if self._settings.reg_param else values - values.mean(axis=1)[:, None]
        slots = np.concatenate([space.dense_slots, space.sparse_slots])
        order = np.argsort(slots, kind="stable")
        order = order[np.count_nonzero(values, axis=1)[order] > 0]
        return Coefficients(slots[order], values.take(order, axis=0), intercepts)
