"""Logistic regression whose workers fetch and push only the weights that their rows use.

This module has its params, its model and its estimator. The solvers are in `linear/`, and run on
the parameter server, whose own params (`ServerParams`) are therefore declared here too.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseMatrix, DenseVector, Matrix, SparseMatrix, SparseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.collective.loop import FailoverPolicy, Traffic
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.stats import StatsCollector
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.linear.space import MomentFinder
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import TrainingInput, find_classes
from spark_hist_boost.ml.estimator import BaseEstimator, ModelTrainer
from spark_hist_boost.ml.fitting import BlockPlan, TrainingRows, TrainingSummary
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.params import (
    CheckpointParams,
    ClassParams,
    ColumnParams,
    ExecutionParams,
    declare_param,
)
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.schema import InputSchema, Kind

_DEFAULT = LinearSettings()
_SPARSE_BYTES = 1.5  # the size of a sparse entry, relative to a dense one


class ServerParams(ExecutionParams):
    """The params of every algorithm that runs on the parameter server."""

    maxIter = declare_param(
        _DEFAULT.max_iter,
        validators.whole(0),
        "Maximum number of passes over the rows, or of L-BFGS iterations. Raise it if the fit has "
        "not converged.",
    )
    batchSize = declare_param(
        _DEFAULT.batch_size,
        validators.whole(1),
        "Maximum number of rows in a mini-batch. Lower it to let workers exchange their changes "
        "more often. L-BFGS does not use it.",
    )
    localSteps = declare_param(
        None,
        validators.whole(1),
        "Number of mini-batches that a worker takes between two exchanges with the servers. By "
        "default a pass has at most 8 exchanges. Lower it for fresher weights, or raise it for "
        "less traffic. L-BFGS does not use it.",
    )
    numServers = declare_param(
        None,
        validators.whole(1, 100_000),
        "Maximum number of servers that the parameters are divided among. A worker holds at most "
        "one. The default is one for every 10,000 values of the model or the largest table. Under "
        "'jobs', and where workers cannot reach each other, the driver is the only server. It "
        "changes the model by rounding at most, and rarely needs setting.",
    )


class LogisticParams(ColumnParams, ClassParams, ServerParams, CheckpointParams):
    """The params of `FetchPushLogisticRegression` and its model."""

    featuresCols = declare_param(
        None,
        validators.column_names,
        "Columns of numbers, booleans, times, arrays or vectors to use as features. Set it in "
        "place of featuresCol to do without a VectorAssembler.",
        scoring=True,
    )
    solver = declare_param(
        _DEFAULT.solver,
        validators.one_of("l-bfgs", "sgd"),
        "The optimiser: 'l-bfgs' is usually faster, and gives exact zeros under an L1 penalty. "
        "Choose 'sgd' for a few passes over very many rows.",
    )
    family = declare_param(
        "auto",
        validators.one_of("auto", "binomial", "multinomial"),
        "Whether to fit one set of coefficients for two classes ('binomial'), or a set for each "
        "class ('multinomial'). 'auto' is binomial for two classes. Set 'binomial' for two labels "
        "such as 1 and 2, which otherwise count as three classes.",
    )
    tol = declare_param(
        _DEFAULT.tol,
        validators.at_least_zero,
        "Training stops once the objective improves by less than this share of itself. Lower it "
        "for more exact coefficients, or raise it for a faster fit.",
    )
    regParam = declare_param(
        _DEFAULT.reg_param,
        validators.at_least_zero,
        "Strength of the penalty on the coefficients. Raise it if the model overfits, or does not "
        "converge.",
    )
    elasticNetParam = declare_param(
        _DEFAULT.elastic_net_param,
        validators.share,
        "Share of the penalty that is L1. The rest is L2. Raise it to make more coefficients "
        "exactly 0.",
    )
    fitIntercept = declare_param(
        _DEFAULT.fit_intercept,
        validators.boolean,
        "Whether to fit an intercept, which is never penalised. Turn it off only if a row of zeros "
        "must get a margin of 0.",
    )
    standardization = declare_param(
        _DEFAULT.standardization,
        validators.boolean,
        "Whether the penalty treats every feature as if scaled to a variance of 1. Turn it off to "
        "penalise the coefficients in the features' own units.",
    )
    stepSize = declare_param(
        _DEFAULT.step_size,
        validators.positive,
        "Size of each weight's first steps under solver='sgd'. Lower it if the loss jumps about, "
        "or raise it if the loss falls slowly.",
    )
    threshold = declare_param(
        0.5,
        validators.share,
        "With two classes, the second is predicted if its probability is above this value. Lower "
        "it to predict that class more often. Setting it clears thresholds.",
        scoring=True,
    )

    def _set(self, **values: Any) -> Self:
        """As in MLlib, setting `threshold` or `thresholds` clears the other."""
        given = [name for name in ("threshold", "thresholds") if values.get(name) is not None]
        if len(given) == 2:
            raise InputError("threshold and thresholds are both given. Set only one of them.")
        cleared = {"threshold": None, "thresholds": None} if given else {}
        return super()._set(**(cleared | values))


class FetchPushLogisticRegressionModel(
    FittedClassifier, LogisticParams, ProbabilisticClassificationModel
):
    """The model that `FetchPushLogisticRegression` fits.

    It has the coefficients and the output columns of MLlib's `LogisticRegressionModel`.
    `scoreLocal` and the `predict` methods score without Spark.

    Examples
    --------
    >>> from spark_hist_boost import FetchPushLogisticRegression
    >>> rows = spark.range(100).selectExpr("id % 2 as x", "int(id % 2 = 1 or id < 50) as label")
    >>> model = FetchPushLogisticRegression(featuresCols=["x"], regParam=0.1).fit(rows)
    >>> model.coefficients.toArray().round(1)
    array([1.9])
    >>> model.predict([1])
    1.0
    """

    _model: LinearModel
    _model_type = LinearModel
    _in_spark_types: "_SparkCoefficients | None" = None

    def __init__(
        self,
        classes: Classes,
        coefficients: Coefficients,
        multinomial: bool,
        schema: InputSchema,
        summary: TrainingSummary | None = None,
    ) -> None:
        super().__init__(LinearModel(schema, classes, coefficients, multinomial), summary)

    @property
    def coefficients(self) -> Vector:
        """The coefficients of a binomial model. The vector is sparse if that is smaller."""
        self._require_binomial("coefficientMatrix")
        return self._for_spark.vector

    @property
    def intercept(self) -> float:
        """The intercept of a binomial model."""
        self._require_binomial("interceptVector")
        return float(self.interceptVector[0])

    @property
    def coefficientMatrix(self) -> Matrix:
        """The coefficients, with a row for each class, or only one row for a binomial model."""
        return self._for_spark.matrix

    @property
    def interceptVector(self) -> DenseVector:
        """An intercept for each row of `coefficientMatrix`. A class without rows has -1000."""
        intercepts, trained = self._coefficients.intercepts, self._classes.trained
        if not self._multinomial:
            return DenseVector(-intercepts if trained == [0] else intercepts.copy())
        by_class = np.full(self.numClasses, -CERTAIN)
        by_class[trained] = intercepts
        return DenseVector(by_class)

    def __repr__(self) -> str:
        sizes = f"numClasses={self.numClasses}, numFeatures={self.numFeatures}"
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    def _require_binomial(self, instead: str) -> None:
        if self._multinomial:
            raise InputError(f"A multinomial model has a set for each class. Use {instead}.")

    @property
    def _coefficients(self) -> Coefficients:
        return self._model.coefficients

    @property
    def _multinomial(self) -> bool:
        return self._model.multinomial

    @property
    def _for_spark(self) -> "_SparkCoefficients":
        if self._in_spark_types is None:
            classes = self._classes
            rows, height = (classes.trained, self.numClasses) if self._multinomial else ([0], 1)
            shape = height, self.numFeatures
            self._in_spark_types = _SparkCoefficients(self._coefficients, rows, shape)
        return self._in_spark_types


class FetchPushLogisticRegression(BaseEstimator, LogisticParams, ProbabilisticClassifier):
    """Logistic regression that takes the place of MLlib's, and finds the same optimum.

    Workers exchange only the weights that their rows use, so it suits very wide sparse features.
    Features must be numeric and finite.

    Parameters
    ----------
    **params
        Any of the params that `explainParams()` lists. `regParam`, `elasticNetParam`, `family`,
        `maxIter` and `tol` mean what they do in MLlib. `solver` is "l-bfgs" or "sgd".

    Examples
    --------
    >>> from spark_hist_boost import FetchPushLogisticRegression
    >>> rows = spark.range(100).selectExpr("id as x", "int(id >= 50) as label")
    >>> model = FetchPushLogisticRegression(featuresCols=["x"], regParam=0.01).fit(rows)
    >>> model.summary.converged
    True
    >>> model.transform(rows).where("prediction = label").count()
    100
    """

    def _training_input(self, dataset: DataFrame) -> TrainingInput:
        source = TrainingInput.of(dataset, self, text_labels=True)
        if names := ", ".join(f"'{c.name}'" for c in source.inputs.columns if c.kind is Kind.TEXT):
            raise InputError(
                f"Logistic regression needs numeric features, but these hold strings: {names}. "
                "Leave them out, or encode them with OneHotEncoder or FeatureHasher."
            )
        return source

    def _trainer(self, source: TrainingInput) -> ModelTrainer:
        return _LogisticTrainer(self, source)

    def _is_multinomial(self, classes: Classes) -> bool:
        """Resolve `family`. Labels 1 and 2 make three classes, as in MLlib, but can be binomial."""
        family, trained = self._value("family"), len(classes.trained)
        if family == "binomial" and trained > 2:
            raise InputError(f"family is 'binomial', but the label has {trained} classes.")
        counted = trained if self._value("offsetCol") else len(classes.labels)
        multinomial = family == "multinomial" or (family == "auto" and counted > 2)
        if multinomial and self._value("offsetCol"):
            raise InputError(
                "offsetCol needs the binomial family: it would shift all classes alike."
            )
        return multinomial


class _LogisticTrainer(ModelTrainer):
    """One fit of logistic regression."""

    def __init__(self, estimator: FetchPushLogisticRegression, source: TrainingInput) -> None:
        self._estimator, self._source = estimator, source
        self._settings = estimator._as_settings(LinearSettings)

    def read(self, rows: TrainingRows) -> int | None:
        estimator, source = self._estimator, self._source
        collector = StatsCollector(source.schema, ClassWeights, MomentFinder())
        collect = partial(rows.aggregate, collector)
        stats = collector.conclude(rows.once("stats", collect) if rows.shared else collect())
        self._stats = replace(stats, features=None)  # The moments take 28 bytes a feature.
        classes = find_classes(sorted(stats.labels.by_label), stats.rows, source.label)
        estimator._thresholds(len(classes.labels), classes.trained)  # This validates their number.
        self._classes, self._multinomial = classes, estimator._is_multinomial(classes)
        self._fit = LogisticFit(self._settings, stats, source.schema, multinomial=self._multinomial)
        return None if self._fit.is_constant else stats.entries * len(classes.trained) // 2

    def plan_blocks(self, rows: TrainingRows) -> BlockPlan:
        fit = self._fit  # Its blocks depend on the rows alone, so the plan needs no key.
        return BlockPlan(
            fit.to_blocks,
            fit.shard_bytes,
            needs_shuffle=fit.uses_sgd,
            workers_matter=fit.uses_sgd,
            mappable=True,
        )

    def train(self, failover: FailoverPolicy) -> Traffic:
        checkpoints = self._estimator._checkpoints(self._source.frame, self._stats.row_checksum)
        return self._fit.train(failover, checkpoints, self._estimator._new_callback())

    def summary_fields(self) -> dict[str, Any]:
        return {
            "numRows": self._stats.rows,
            "objectiveHistory": self._fit.objective_history,
            "totalIterations": self._fit.iterations,
            "converged": self._fit.converged,
        }

    def model(self, summary: TrainingSummary) -> FetchPushLogisticRegressionModel:
        schema = self._source.input_schema(self._stats.width).profiled(self._stats)
        return FetchPushLogisticRegressionModel(
            self._classes, self._fit.coefficients(), self._multinomial, schema, summary
        )


def largest_coefficients(model: FetchPushLogisticRegressionModel, count: int) -> dict[str, float]:
    """Return the `count` coefficients of largest magnitude, by feature name, the largest first.

    In a multinomial model, a feature counts with its largest coefficient over the classes.
    """
    slots, values = model._coefficients.slots, model._coefficients.values
    largest = values[np.arange(len(slots)), np.abs(values).argmax(axis=1)]
    order = np.argsort(-np.abs(largest), kind="stable")[:count]
    return {model._schema.name_of(int(slots[index])): float(largest[index]) for index in order}


@dataclass(frozen=True)
class _SparkCoefficients:
    """The coefficients in Spark's types, made on first use.

    They are kept outside the model, since Spark evaluates all of a stage's cached properties
    whenever it lists the params.
    """

    coefficients: Coefficients
    rows: list[int]  # the matrix's row for each output
    shape: tuple[int, int]

    @cached_property
    def vector(self) -> Vector:
        slots, values = self.coefficients.slots, self.coefficients.values[:, 0]
        if _SPARSE_BYTES * len(slots) < self.shape[1]:
            return SparseVector(self.shape[1], slots, values)
        return DenseVector(self.matrix.toArray()[0])

    @cached_property
    def matrix(self) -> Matrix:
        slots, (height, width) = self.coefficients.slots, self.shape
        values = np.zeros((height, len(slots)))
        values[self.rows] = self.coefficients.values.T
        stored = values != 0
        if _SPARSE_BYTES * stored.sum() < height * width:
            starts, columns = offsets_of(stored.sum(axis=1)), slots[stored.nonzero()[1]]
            return SparseMatrix(height, width, starts, columns, values[stored], isTransposed=True)
        dense = np.zeros(self.shape)
        dense[:, slots] = values
        return DenseMatrix(height, width, dense.ravel(), isTransposed=True)
