"""Logistic regression whose workers fetch and push only the weights that their rows use.

The model that `FetchPushLogisticRegression` fits.

The params of whatever runs on the parameter server, and those of logistic regression.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseMatrix, DenseVector, Matrix, SparseMatrix, SparseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.collective.loop import Traffic
from spark_hist_boost.data import matrix
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.stats import StatsCollector
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.linear.space import MomentFinder, not_finite
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import TrainingInput, find_classes
from spark_hist_boost.ml.estimator import Resumable
from spark_hist_boost.ml.fitting import PhaseClock, TrainingSummary
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.ml.params import (
    CheckpointParams,
    ClassParams,
    ColumnParams,
    ExecutionParams,
    setting,
)
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.schema import InputSchema, Kind
from spark_hist_boost.spark.failures import short_errors

_DEFAULT = LinearSettings()


class ServerParams(ExecutionParams):
    maxIter = setting(
        _DEFAULT.max_iter, validators.whole(0), "most passes, or iterations of l-bfgs"
    )
    batchSize = setting(_DEFAULT.batch_size, validators.whole(1), "most rows in a mini-batch")
    localSteps = setting(
        None,
        validators.whole(1),
        "mini-batches that a worker takes between two exchanges with the servers; by default as "
        "many as make 8 exchanges a pass",
    )
    numServers = setting(
        None,
        validators.whole(1, 100_000),
        "owners to shard the parameters over; by default one a worker",
    )


class LogisticParams(ColumnParams, ClassParams, ServerParams, CheckpointParams):
    featuresCols = setting(
        None,
        validators.column_names,
        "columns of numbers, booleans, times, arrays or vectors, in place of featuresCol",
        scoring=True,
    )
    solver = setting(_DEFAULT.solver, validators.one_of("l-bfgs", "sgd"), "l-bfgs or sgd")
    family = setting(
        "auto",
        validators.one_of("auto", "binomial", "multinomial"),
        "binomial, multinomial, or auto: binomial for two classes",
    )
    tol = setting(
        _DEFAULT.tol, validators.at_least_zero, "relative gain below which training stops"
    )
    regParam = setting(_DEFAULT.reg_param, validators.at_least_zero, "strength of the penalty")
    elasticNetParam = setting(
        _DEFAULT.elastic_net_param, validators.share, "the penalty's share of L1; the rest is L2"
    )
    fitIntercept = setting(
        _DEFAULT.fit_intercept, validators.boolean, "whether to fit an intercept"
    )
    standardization = setting(
        _DEFAULT.standardization,
        validators.boolean,
        "whether the penalty is on the coefficients of features scaled to a variance of 1",
    )
    stepSize = setting(
        _DEFAULT.step_size, validators.positive, "size of a key's first steps, for sgd"
    )
    threshold = setting(
        0.5,
        validators.share,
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


_SPARSE_BYTES = 1.5  # of a sparse entry, against a dense one


@dataclass(frozen=True)
class _Shown:
    """The coefficients in Spark's types, made on first use. Spark reads all of a stage's own
    cached properties whenever it lists the params.
    """

    coefficients: Coefficients
    rows: list[int]  # of the matrix, for each output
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


class FetchPushLogisticRegressionModel(
    FittedClassifier, LogisticParams, ProbabilisticClassificationModel
):
    """The model that `FetchPushLogisticRegression` fits."""

    def __init__(
        self,
        classes: Classes,
        coefficients: Coefficients,
        multinomial: bool,
        space: InputSchema,
        summary: TrainingSummary | None = None,
    ) -> None:
        super().__init__(space, summary)
        self._classes, self._coefficients, self._multinomial = classes, coefficients, multinomial
        self._scores = partial(_checked_scores, coefficients, space)
        rows, height = (classes.trained, len(classes.labels)) if multinomial else ([0], 1)
        self._shown = _Shown(coefficients, rows, (height, space.width))

    @property
    def coefficients(self) -> Vector:
        """Sparse where that is smaller."""
        self._require_binomial("coefficientMatrix")
        return self._shown.vector

    @property
    def intercept(self) -> float:
        self._require_binomial("interceptVector")
        return float(self.interceptVector[0])

    @property
    def coefficientMatrix(self) -> Matrix:
        """A row for each class; one row in all for the binomial family."""
        return self._shown.matrix

    @property
    def interceptVector(self) -> DenseVector:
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

    def _state(self) -> tuple[dict[str, Any], pa.Table]:
        own = self._coefficients
        slots, values, intercepts = own.slots, own.values, own.intercepts
        ours = {
            "multinomial": self._multinomial,
            "intercepts": intercepts.tolist(),
            "slots": len(slots),
        }
        columns = {f"output{output}": column for output, column in enumerate(values.T)}
        return super()._state()[0] | ours, pa.table({"slot": slots} | columns)

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table) -> Self:
        space, intercepts = (
            InputSchema.from_state(state["features"]),
            np.array(state["intercepts"], float),
        )
        columns = [table[f"output{output}"].to_numpy() for output in range(len(intercepts))]
        coefficients = Coefficients(table["slot"].to_numpy(), np.column_stack(columns), intercepts)
        if len(table) != state["slots"] or not coefficients.is_sound(space.width):
            raise ValueError("its coefficients are not those that were saved")
        return cls(Classes(**state["classes"]), coefficients, state["multinomial"], space)


def largest_coefficients(model: FetchPushLogisticRegressionModel, count: int) -> dict[str, float]:
    """By feature, the largest in magnitude first. Of several classes', each feature's largest."""
    slots, values = model._coefficients.slots, model._coefficients.values
    largest = values[np.arange(len(slots)), np.abs(values).argmax(axis=1)]
    order = np.argsort(-np.abs(largest), kind="stable")[:count]
    return {model._space.name_of(int(slots[place])): float(largest[place]) for place in order}


def _checked_scores(
    coefficients: Coefficients, space: InputSchema, features: Features
) -> np.ndarray:
    numbers = features.numbers
    if (flawed := ~np.isfinite(numbers.values)).any():
        place = flawed.nonzero()[-1][0]
        slot = numbers.slots[place] if isinstance(numbers, matrix.SparseMatrix) else place
        raise InputError(not_finite(space.name_of(int(slot))))
    return coefficients.scores(features)


class FetchPushLogisticRegression(Resumable, LogisticParams, ProbabilisticClassifier):
    """Takes the place of MLlib's `LogisticRegression`. `explainParams()` lists the arguments."""

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict]) -> Iterator[Any]:
        return ProbabilisticClassifier.fitMultiple(self._one_of_many(), dataset, paramMaps)

    def _fit(self, dataset: DataFrame) -> FetchPushLogisticRegressionModel:
        source, clock = self._source(dataset), PhaseClock()
        with self._placed(source.frame) as placement:
            with clock.phase("reading"):
                collector = StatsCollector(source.schema, ClassWeights, MomentFinder())
                stats = collector.conclude(placement.read(source.read, collector))
                classes = find_classes(sorted(stats.labels.by_label), stats.rows, source.label)
                self._thresholds(len(classes.labels), classes.trained)
                multinomial = self._is_multinomial(classes)
                settings = self._as_settings(LinearSettings)
                fit = LogisticFit(settings, stats, source.schema, multinomial=multinomial)
            with clock.phase("training"):
                traffic = Traffic()
                if not fit.is_constant:
                    placement.size_for(stats.entries * len(classes.trained) // 2)
                    failover = placement.failover(
                        fit.to_blocks,
                        fit.shard_bytes(),
                        needs_shuffle=fit.shuffles,
                        workers_matter=fit.shuffles,
                    )
                    traffic = fit.train(failover, self._checkpoints(dataset, stats.row_checksum))
        summary = clock.summary(
            fit.objective_history, stats.rows, traffic, from_start=not fit.shuffles
        )
        summary = replace(summary, converged=fit.converged)
        parts = classes, fit.coefficients(), multinomial, source.space(stats.width), summary
        return self._adopt(FetchPushLogisticRegressionModel(*parts))

    def _source(self, dataset: DataFrame) -> TrainingInput:
        with short_errors(dataset):
            source = TrainingInput.of(dataset, self, text_labels=True)
        if names := ", ".join(f"'{c.name}'" for c in source.inputs.columns if c.kind is Kind.TEXT):
            raise InputError(
                f"Logistic regression needs numeric features, but these hold strings: {names}. "
                "Leave them out, or encode them with OneHotEncoder or FeatureHasher."
            )
        return source

    def _is_multinomial(self, classes: Classes) -> bool:
        """Labels such as 1 and 2 make three classes, as in MLlib, but can be fitted as two."""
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
