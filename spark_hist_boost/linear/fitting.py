"""From the survey of the rows to a learner, and from its weights to coefficients."""

from functools import partial

import numpy as np

from spark_hist_boost.data.survey import Schema, Survey
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.lbfgs import LbfgsLearner
from spark_hist_boost.linear.problem import LinearSettings, Problem
from spark_hist_boost.linear.sgd import SgdLearner
from spark_hist_boost.linear.space import find_space
from spark_hist_boost.losses.classification import CERTAIN, LogisticLoss, SoftmaxLoss

_WEIGHT_RANGE = 1e150  # the total weight is squared


class LogisticFit:
    def __init__(
        self, settings: LinearSettings, survey: Survey, schema: Schema, *, multinomial: bool
    ) -> None:
        labels = sorted(survey.labels.by_label)
        by_class = [survey.labels.by_label[label] for label in labels]
        if not 1 / _WEIGHT_RANGE < sum(by_class) < _WEIGHT_RANGE:
            raise InputError(f"Weight column '{schema.weight_column}' is too large or too small.")
        self._settings, self._survey, total = settings, survey, float(sum(by_class))
        self.is_constant = len(labels) == 1  # then there is nothing to learn
        self._space, spreads = find_space(
            survey.features, total, schema, centring=settings.fit_intercept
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
        parts = settings, problem, spreads, start, total
        self.learner = SgdLearner(*parts, survey.rows) if self.shuffles else LbfgsLearner(*parts)

    @property
    def shuffles(self) -> bool:
        return self._settings.solver == "sgd"

    def shard_bytes(self) -> int:
        """Roughly what all shards take together."""
        survey, size = self._survey, np.dtype(self._space.value_type).itemsize
        sparse = survey.entries * (size + 4) * bool(len(self._space.sparse_slots))
        return survey.rows * (size * len(self._space.dense_slots) + 32) + sparse

    def coefficients(self) -> Coefficients:
        space = self._space
        if self.is_constant:
            return Coefficients(np.empty(0, np.int32), np.empty((0, 1)), np.array([CERTAIN]))
        weights = self.learner.weights
        values = weights[1:]
        intercepts = weights[0] - space.centres @ values[: len(space.centres)]
        if len(intercepts) > 1:  # a softmax ignores what all classes share; MLlib takes it out too
            intercepts = intercepts - intercepts.mean()
            values = values if self._settings.reg_param else values - values.mean(axis=1)[:, None]
        slots = np.concatenate([space.dense_slots, space.sparse_slots])
        order = np.argsort(slots, kind="stable")
        order = order[np.count_nonzero(values, axis=1)[order] > 0]
        return Coefficients(slots[order], values.take(order, axis=0), intercepts)
