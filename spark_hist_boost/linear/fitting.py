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
from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.data.labels import Label
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import DatasetStats, Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.design import Design, Terms
from spark_hist_boost.linear.expansion import Expansion
from spark_hist_boost.linear.lbfgs import LbfgsLearner
from spark_hist_boost.linear.problem import LinearSettings, Problem, penalties
from spark_hist_boost.linear.sgd import SgdLearner
from spark_hist_boost.linear.space import DENSE_SHARE, KeySpace, build_key_space
from spark_hist_boost.losses.classification import CERTAIN, LogisticLoss, SoftmaxLoss
from spark_hist_boost.progress import logger

_WEIGHT_RANGE = 1e150  # The total weight gets squared, which must not overflow or vanish.
# L-BFGS takes over from SGD only up to this many weights: each takes 200 bytes of the servers.
_MOST_HANDED_OVER = 1_000_000
_SPARE_CELLS = 20_000_000  # Small data may take this many, to have more of its terms centred.
_LEAST_DENSE_SHARE = 0.02


class LogisticFit:
    """A fit's solvers, set up from the dataset's stats.

    The caller makes blocks with `to_blocks`, calls `train` unless the fit `is_constant`, and then
    takes `coefficients()`.
    """

    def __init__(
        self,
        settings: LinearSettings,
        stats: DatasetStats,
        schema: Schema,
        terms: Terms,
        *,
        multinomial: bool,
    ) -> None:
        labels = sorted(stats.labels.by_label)
        by_class = [stats.labels.by_label[label] for label in labels]
        if not 1 / _WEIGHT_RANGE < sum(by_class) < _WEIGHT_RANGE:
            raise InputError(f"Weight column '{schema.weight_column}' is too large or too small.")
        self._settings, self._stats = settings, replace(stats, features=None)
        self.is_constant = len(labels) == 1  # With one class there is nothing to learn.
        self.uses_sgd = settings.solver == "sgd"
        total = float(sum(by_class))
        self.expansion = terms.design.expansion
        self._space, key_stats, self._means = build_key_space(
            terms.moments,
            total,
            schema,
            centring=settings.fit_intercept,
            dense_share=_dense_share(stats, self.expansion),
        )
        if self.expansion:
            priors = terms.penalties(self._space.slots, total, settings.category_reg_param)
            key_stats = key_stats._replace(priors=np.append(0.0, priors))
            self._l2 = penalties(settings, key_stats.variances, key_stats.priors)[1][1:]
        if not self.uses_sgd:  # Only SGD reads these, and they take 8 bytes a key.
            key_stats = key_stats._replace(shares=np.empty(0))
        self.to_blocks = partial(_blocks, terms.design, self._space, labels)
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
        entries = stats.entries + stats.rows * len(self.expansion.factors)
        sparse = entries * (size + 6) if len(self._space.sparse_slots) else 0
        return stats.rows * (size * len(self._space.dense_slots) + 32) + sparse

    def coefficients(self) -> Coefficients:
        """Return the nonzero coefficients by slot, with the features' centring undone."""
        space = self._space
        if self.is_constant:
            none = np.empty(0, np.int32)
            return Coefficients(none, np.empty((0, 1)), np.array([CERTAIN]), np.empty(0))
        weights = self._learners[-1].weights
        values = weights[1:]
        intercepts = weights[0] - space.centres @ values[: len(space.centres)]
        if self.expansion and self._settings.fit_intercept and not self._settings.has_l1:
            values, intercepts = self._balanced(values, intercepts)
        if len(intercepts) > 1:  # A softmax ignores what all classes share. MLlib removes it too.
            intercepts = intercepts - intercepts.mean()
            if not self._settings.reg_param:
                values = values - values.mean(axis=1)[:, None]
        slots = space.slots
        order = np.argsort(slots, kind="stable")
        order = order[np.count_nonzero(values, axis=1)[order] > 0]
        means = self._means[1:][order]
        return Coefficients(slots[order], values.take(order, axis=0), intercepts, means)

    def _balanced(
        self, values: np.ndarray, intercepts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Move what all levels of a factor share into the intercepts, as far as lowers the penalty.

        That changes no training row's margin, so a solver may stop long before it has done so. But
        it decides what a level without rows, whose coefficient is 0, stands for: the average one.
        """
        values, expansion = values.copy(), self.expansion
        places = np.searchsorted(expansion.starts, self._space.slots, "right") - 1
        for place, factor in enumerate(expansion.factors):
            keys = np.flatnonzero(places == place)
            if len(keys) and factor.source not in expansion.gaps:  # Then every row has a level.
                l2 = self._l2[keys]
                shared = np.average(values[keys], axis=0, weights=l2 if l2.all() else None)
                values[keys] -= shared
                intercepts = intercepts + shared
        return values, intercepts


def _dense_share(stats: DatasetStats, expansion: Expansion) -> float:
    """Return the share of the weight from which a term is stored densely, and so is centred.

    Centred indicators need fewer iterations, above all in small data, where the priors count most.
    """
    if not expansion.factors:
        return DENSE_SHARE
    entries = stats.nonzeros + stats.rows * len(expansion.factors)
    return min(max(entries / _SPARE_CELLS, _LEAST_DENSE_SHARE), DENSE_SHARE)


def _blocks(
    design: Design, space: KeySpace, classes: list[Label], rows: Rows
) -> Iterator[ArrayBlock]:
    return space.blocks(design.expanded(rows), classes)
