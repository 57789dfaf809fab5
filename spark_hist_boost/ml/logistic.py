"""Logistic regression whose workers fetch and push only the weights that their rows use.

This module has its params, its model and its estimator. The solvers are in `linear/`, and run on
the parameter server, whose own params (`ServerParams`) are therefore declared here too.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseMatrix, DenseVector, Matrix, SparseMatrix, SparseVector, Vector
from pyspark.sql import DataFrame

from spark_hist_boost.collective.loop import FailoverPolicy, Traffic
from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.stats import DatasetStats, FeatureStats, StatsCollector
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.design import Design, Surveyor, Terms
from spark_hist_boost.linear.expansion import Expansion
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.losses.classification import CERTAIN
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import TrainingInput, find_classes, slots_of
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
_INTERCEPT = "(intercept)"
_AS_NUMBERS = {"expands": False}
_DATE_PARTS = "weekday", "month"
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
        "Columns of numbers, booleans, strings, times, arrays or vectors to use as features. Set "
        "it in place of featuresCol to do without encoders, an Imputer and a VectorAssembler.",
        scoring=True,
    )
    categoricalFeatures = declare_param(
        None,
        validators.slots_or_names,
        "Indices or names of numeric features to treat as categories. Set it for codes that have "
        "no order. Strings, and plain columns with nominal metadata, are categorical anyway.",
    )
    calendarFeatures = declare_param(
        _DEFAULT.calendar_features,
        validators.boolean,
        "Whether a date or a time also gets coefficients for its hour, weekday and month, and has "
        "its trend held within the range of training. Turn it off to use it as a plain number.",
    )
    minCategoryRows = declare_param(
        _DEFAULT.min_category_rows,
        validators.whole(1),
        "Minimum rows of a category that gets its own coefficient. Rarer and unknown ones share "
        "one. Raise it for a smaller model.",
    )
    categoryRegParam = declare_param(
        None,
        validators.at_least_zero,
        "Strength of a further L2 penalty on the unscaled coefficients of categories, parts of "
        "times and missing values. By default each column gets its own, from the data. Set 0 for "
        "plain maximum likelihood, as when the weights are counts of rows.",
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
    contributionCol = declare_param(
        "",
        validators.text,
        "Output column of each feature's SHAP value, and then the bias. Set it to explain scores.",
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
        expansion: Expansion | None = None,
    ) -> None:
        expansion = expansion or Expansion(schema.width)
        super().__init__(
            LinearModel(schema, classes, coefficients, multinomial, expansion), summary
        )

    @property
    def coefficients(self) -> Vector:
        """The coefficients of a binomial model. The vector is sparse if that is smaller.

        Those of the features come first, and then any of indicators. `coefficientTable` names them.
        """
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

    def coefficientTable(self) -> pd.DataFrame:
        """Return the intercept and every coefficient other than 0, by name.

        Returns
        -------
        pandas.DataFrame
            `name` is such as `age`, `age=(missing)`, `city=Oslo` or `when.weekday=Mon`, and
            `featureName` is the feature that it comes from. `coefficient` is the change of the
            margin for each unit. `mean` is that of training, so a category's is its share of the
            rows. `index` is the place in `coefficients`, and -1 for the intercept. A multinomial
            model has these rows for each `class`.

        Examples
        --------
        >>> from spark_hist_boost import FetchPushLogisticRegression
        >>> rows = spark.range(400).selectExpr(
        ...     "if(id < 100, 'Oslo', 'Rome') as city", "int(id % 4 < if(id < 100, 3, 1)) as label"
        ... )
        >>> model = FetchPushLogisticRegression(featuresCols=["city"]).fit(rows)
        >>> model.coefficientTable()[["name", "coefficient", "mean"]].iloc[1:].round(2)
                name  coefficient  mean
        1  city=Oslo         1.06  0.25
        2  city=Rome        -1.06  0.75
        """
        model, found = self._model, self._coefficients
        sources = model.expansion.sources(found.slots)
        order = np.argsort(sources, kind="stable")
        means = np.full(len(order), np.nan) if found.means is None else found.means[order]
        table = pd.DataFrame(
            {
                "name": [_INTERCEPT, *map(model.term_name, found.slots[order].tolist())],
                "featureName": [_INTERCEPT, *map(self._schema.name_of, sources[order].tolist())],
                "coefficient": np.append(self.interceptVector[0], found.values[order, 0]),
                "mean": np.append(1.0, means),
                "index": np.append(-1, found.slots[order]),
            }
        )
        if not self._multinomial:
            return table
        columns = np.vstack([found.intercepts, found.values[order]]).T
        by_class = [
            table.assign(coefficient=column, **{"class": label})
            for label, column in zip(self.trainedClasses, columns, strict=True)
        ]
        return pd.concat(by_class, ignore_index=True)[["class", *table.columns]]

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
            shape = height, self._model.expansion.width
            self._in_spark_types = _SparkCoefficients(self._coefficients, rows, shape)
        return self._in_spark_types


class FetchPushLogisticRegression(BaseEstimator, LogisticParams, ProbabilisticClassifier):
    """Logistic regression that takes the place of MLlib's, and finds the same optimum.

    Workers exchange only the weights that their rows use, so it suits very wide sparse features.
    `featuresCols` may hold strings, dates and missing values, which it encodes itself.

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
        # Within a vector, MLlib takes an indexer's codes as numbers, and so do we.
        listed = self._value("categoricalFeatures") or []
        chosen = {*slots_of(listed, source.schema, "categoricalFeatures")}
        chosen |= {slot for slot, column in source.placed if column.kind is not Kind.VECTOR}
        categorical = [slot for slot in source.schema.categorical if slot in chosen]
        return replace(source, schema=replace(source.schema, categorical=categorical))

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
        self._calendars = source.calendars(_DATE_PARTS) if self._settings.calendar_features else []
        # Fits that share rows and agree on this also share their terms and their blocks.
        self._design_key: Hashable = bool(self._calendars), self._settings.min_category_rows

    def read(self, rows: TrainingRows) -> int | None:
        estimator, stats = self._estimator, self._collect_stats(rows)
        zone = next((one.zone for one in self._calendars if one.zone), None)
        self._checkpoints = estimator._checkpoints(
            self._source.frame, stats.row_checksum, zone=zone
        )
        # The first release took times and nominal codes as numbers, and its checkpoints go on so.
        if self._checkpoints and self._checkpoints.saved_choices(of_version_1=_AS_NUMBERS):
            self._checkpoints.choices, self._calendars, self._design_key = _AS_NUMBERS, [], None
            self._source = replace(
                self._source, schema=replace(self._source.schema, categorical=[])
            )
            stats = self._collect_stats(rows)
        schema = self._source.schema
        # The moments are dropped, since they take 28 bytes a feature.
        self._stats = replace(stats, features=FeatureStats(None, stats.features.categories))
        classes = find_classes(sorted(stats.labels.by_label), stats.rows, self._source.label)
        estimator._thresholds(len(classes.labels), classes.trained)  # This validates their number.
        self._classes, self._multinomial = classes, estimator._is_multinomial(classes)
        cells = stats.entries * len(classes.trained) // 2
        terms = _once(rows, self._design_key, partial(self._find_terms, rows, stats, cells))
        self._fit = LogisticFit(self._settings, stats, schema, terms, multinomial=self._multinomial)
        return None if self._fit.is_constant else cells

    def _collect_stats(self, rows: TrainingRows) -> DatasetStats:
        schema = self._source.schema
        collector = StatsCollector(schema, ClassWeights, Surveyor(schema.categorical))
        key = "stats", *schema.categorical
        return collector.conclude(_once(rows, key, partial(rows.aggregate, collector)))

    def _find_terms(self, rows: TrainingRows, stats: DatasetStats, cells: int) -> Terms:
        least = self._settings.min_category_rows
        design = Design.of(stats, self._source.schema, self._calendars, least)
        if design.expansion:
            rows.size_for(cells)  # Small data then needs no Spark job for the further pass.
        return Terms.of(design, rows, stats)

    def plan_blocks(self, rows: TrainingRows) -> BlockPlan:
        fit = self._fit
        return BlockPlan(
            fit.to_blocks,
            fit.shard_bytes,
            needs_shuffle=fit.uses_sgd,
            workers_matter=fit.uses_sgd,
            key=self._design_key,
            mappable=True,
        )

    def train(self, failover: FailoverPolicy) -> Traffic:
        return self._fit.train(failover, self._checkpoints, self._estimator._new_callback())

    def summary_fields(self) -> dict[str, Any]:
        return {
            "numRows": self._stats.rows,
            "objectiveHistory": self._fit.objective_history,
            "totalIterations": self._fit.iterations,
            "converged": self._fit.converged,
        }

    def model(self, summary: TrainingSummary) -> FetchPushLogisticRegressionModel:
        source, fit = self._source, self._fit
        schema = source.input_schema(self._stats.width)
        schema = replace(schema, categorical=list(source.schema.categorical))
        known = {slot: words for slot, words in fit.expansion.vocabularies.items() if len(words)}
        schema = schema.profiled(self._stats, known)
        return FetchPushLogisticRegressionModel(
            self._classes, fit.coefficients(), self._multinomial, schema, summary, fit.expansion
        )


def _once(rows: TrainingRows, key: Hashable, compute: Callable[[], Any]) -> Any:
    """Keep a large result only if other fits will use it."""
    return rows.once(key, compute) if rows.shared else compute()


def largest_coefficients(model: FetchPushLogisticRegressionModel, count: int) -> dict[str, float]:
    """Return the `count` coefficients of largest magnitude, by name, the largest first.

    In a multinomial model, a term counts with its largest coefficient over the classes.
    """
    slots, values = model._coefficients.slots, model._coefficients.values
    largest = values[np.arange(len(slots)), np.abs(values).argmax(axis=1)]
    order = np.argsort(-np.abs(largest), kind="stable")[:count]
    return {model._model.term_name(int(slots[index])): float(largest[index]) for index in order}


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
