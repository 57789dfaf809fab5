"""The estimator of logistic regression, and its part of the fit pipeline."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.ml.classification import ProbabilisticClassifier
from pyspark.sql import DataFrame

from spark_hist_boost.collective.loop import FailoverPolicy, Traffic
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.stats import DatasetStats, FeatureStats, StatsCollector
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.design import Design, Surveyor, Terms
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.ml.estimator import BaseEstimator, ModelTrainer
from spark_hist_boost.ml.fitting import BlockPlan, TrainingRows, TrainingSummary
from spark_hist_boost.ml.logistic.model import FetchPushLogisticRegressionModel
from spark_hist_boost.ml.logistic.params import LogisticParams
from spark_hist_boost.ml.training_input import TrainingInput, find_classes, slots_of
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.schema import Kind

_AS_NUMBERS = {"expands": False}
_DATE_PARTS = "weekday", "month"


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
        estimator._check_thresholds(classes)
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
        model = LinearModel(
            schema, self._classes, fit.coefficients(), self._multinomial, fit.expansion
        )
        return FetchPushLogisticRegressionModel(model, summary)


def _once(rows: TrainingRows, key: Hashable, compute: Callable[[], Any]) -> Any:
    """Keep a large result only if other fits will use it."""
    return rows.once(key, compute) if rows.shared else compute()
