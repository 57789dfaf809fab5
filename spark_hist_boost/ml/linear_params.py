"""The params of whatever runs on the parameter server, and those of logistic regression."""

from typing import Any, Self

from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.ml import checks
from spark_hist_boost.ml.params import CheckpointParams, ClassParams, ColumnParams, ExecutionParams
from spark_hist_boost.ml.stage_params import setting

_DEFAULT = LinearSettings()


class ServerParams(ExecutionParams):
    maxIter = setting(_DEFAULT.max_iter, checks.whole(0), "most passes, or iterations of l-bfgs")
    batchSize = setting(_DEFAULT.batch_size, checks.whole(1), "most rows in a mini-batch")
    localSteps = setting(
        None,
        checks.whole(1),
        "mini-batches that a worker takes between two exchanges with the servers; by default as "
        "many as make 8 exchanges a pass",
    )
    numServers = setting(
        None,
        checks.whole(1, 100_000),
        "owners to shard the parameters over; by default one a worker",
    )


class LogisticParams(ColumnParams, ClassParams, ServerParams, CheckpointParams):
    featuresCols = setting(
        None,
        checks.column_names,
        "columns of numbers, booleans, times, arrays or vectors, in place of featuresCol",
        scoring=True,
    )
    solver = setting(_DEFAULT.solver, checks.one_of("l-bfgs", "sgd"), "l-bfgs or sgd")
    family = setting(
        "auto",
        checks.one_of("auto", "binomial", "multinomial"),
        "binomial, multinomial, or auto: binomial for two classes",
    )
    tol = setting(_DEFAULT.tol, checks.at_least_zero, "relative gain below which training stops")
    regParam = setting(_DEFAULT.reg_param, checks.at_least_zero, "strength of the penalty")
    elasticNetParam = setting(
        _DEFAULT.elastic_net_param, checks.share, "the penalty's share of L1; the rest is L2"
    )
    fitIntercept = setting(_DEFAULT.fit_intercept, checks.boolean, "whether to fit an intercept")
    standardization = setting(
        _DEFAULT.standardization,
        checks.boolean,
        "whether the penalty is on the coefficients of features scaled to a variance of 1",
    )
    stepSize = setting(_DEFAULT.step_size, checks.positive, "size of a key's first steps, for sgd")
    threshold = setting(
        0.5,
        checks.share,
        "of two classes, the second is predicted above this probability",
        scoring=True,
    )

    def _set(self, **values: Any) -> Self:
        """As in MLlib, setting `threshold` or `thresholds` clears the other."""
        given = [name for name in ("threshold", "thresholds") if values.get(name) is not None]
        if len(given) == 2:
            raise InputError("threshold and thresholds are both given. Set only one of them.")
        cleared = {"threshold": None, "thresholds": None} if given else {}
        return super()._set(**(cleared | values))

    def _thresholds(self, classes: int, trained: list[int]) -> list[float] | None:
        pair = [0, 1] if classes == 2 else trained
        if self.isDefined("thresholds") or len(pair) != 2:
            return super()._thresholds(classes, trained)
        thresholds, threshold = [1.0] * classes, self._value("threshold")
        thresholds[pair[0]], thresholds[pair[1]] = 1 - threshold, threshold
        return thresholds
