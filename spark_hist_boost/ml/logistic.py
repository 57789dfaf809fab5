"""Logistic regression whose workers fetch and push only the weights that their rows use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pyspark.ml.classification import ProbabilisticClassifier
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.failures import short_errors
from spark_hist_boost.collective.loop import Traffic
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.survey import Surveyor
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.moments import MomentFinder
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.ml.classes import Classes
from spark_hist_boost.ml.linear_params import LogisticParams
from spark_hist_boost.ml.logistic_model import FetchPushLogisticRegressionModel
from spark_hist_boost.ml.resuming import Resumable
from spark_hist_boost.ml.summary import PhaseClock
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.serving.schema import Kind


class FetchPushLogisticRegression(Resumable, LogisticParams, ProbabilisticClassifier):
    """Takes the place of MLlib's `LogisticRegression`. `explainParams()` lists the arguments."""

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict]) -> Iterator[Any]:
        return ProbabilisticClassifier.fitMultiple(self._one_of_many(), dataset, paramMaps)

    def _fit(self, dataset: DataFrame) -> FetchPushLogisticRegressionModel:
        source, clock = self._source(dataset), PhaseClock()
        with self._placed(source.frame) as placement:
            with clock.phase("reading"):
                surveyor = Surveyor(source.schema, ClassWeights, MomentFinder())
                survey = surveyor.conclude(placement.read(source.read, surveyor))
                classes = Classes.of(sorted(survey.labels.by_label), survey.rows, source.label)
                self._thresholds(len(classes.labels), classes.trained)
                multinomial = self._is_multinomial(classes)
                settings = self._as_settings(LinearSettings)
                fit = LogisticFit(settings, survey, source.schema, multinomial=multinomial)
            with clock.phase("training"):
                traffic = Traffic()
                if not fit.is_constant:
                    placement.size_for(survey.entries * len(classes.trained) // 2)
                    route = placement.route(
                        fit.to_blocks,
                        fit.shard_bytes(),
                        needs_dealing=fit.shuffles,
                        workers_matter=fit.shuffles,
                    )
                    traffic = fit.train(route, self._checkpoints(dataset, survey.tally))
        summary = clock.summary(
            fit.objective_history, survey.rows, traffic, from_start=not fit.shuffles
        )
        summary = replace(summary, converged=fit.converged)
        parts = classes, fit.coefficients(), multinomial, source.space(survey.width), summary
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
