"""A fit from end to end: read and survey the rows, bin them, and boost."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from pyspark.sql import DataFrame

from spark_hist_boost.cluster.failures import short_errors
from spark_hist_boost.cluster.tasks import assigned_gpu
from spark_hist_boost.collective.loop import train
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.survey import Survey
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.ml.columns import require_spark
from spark_hist_boost.ml.constraints import constrained_settings
from spark_hist_boost.ml.initial_model import Continuing
from spark_hist_boost.ml.preparation import Preparation
from spark_hist_boost.ml.shared_fits import SharedFits
from spark_hist_boost.ml.summary import PhaseClock
from spark_hist_boost.ml.training_input import INPUT_PARAMS, TrainingInput
from spark_hist_boost.ml.tree_params import TreeParams
from spark_hist_boost.trees.cuda.program import move_to_gpu
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.targets import Target
from spark_hist_boost.trees.train.validation import Validation


class Goal(NamedTuple):
    target: Target
    make_model: Callable[..., Any]  # from the trees, the features and the summary


class TreeEstimator(Continuing, TreeParams):
    _label_summary: type[LabelMean] | type[ClassWeights]
    _metrics: Callable[[], list[Metric]]

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict]) -> Iterator[Any]:
        """Maps that read the same columns read them once, and bin once for each distinct bins."""
        require_spark(dataset, "fitMultiple")
        estimators = [self._one_of_many(each) for each in paramMaps]
        keys = [repr([own._wishes(), *map(own._value, INPUT_PARAMS)]) for own in estimators]

        def fit(index: int, preparation: Callable[[], Preparation]) -> Any:
            with short_errors(dataset):
                return estimators[index]._fit_on(preparation())

        def prepare(index: int) -> Preparation:
            return estimators[index]._prepared(dataset, shared=keys.count(keys[index]) > 1)

        return SharedFits(keys, prepare, fit)

    def _goal(self, source: TrainingInput, dataset: Dataset, survey: Survey) -> Goal:
        """Checks the labels."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> Any:
        with short_errors(dataset), closing(self._prepared(dataset, shared=False)) as preparation:
            return self._fit_on(preparation)

    def _prepared(self, dataset: DataFrame, *, shared: bool) -> Preparation:
        source = TrainingInput.of(dataset, self, text_labels=self._label_summary is ClassWeights)
        return Preparation(source, self._wishes(), shared=shared)

    def _fit_on(self, preparation: Preparation) -> Any:
        source, clock = preparation.source, PhaseClock()
        settings, metrics = self._tree_settings(), self._metrics()
        with preparation.lock:
            with clock.phase("reading"):
                survey = preparation.survey(self._label_summary, settings.max_bins)
                settings = constrained_settings(self, source.schema, survey.width)
                target, make_model = self._goal(source, preparation.rows, survey)
                validation = Validation.of(metrics, survey, source.schema, target.labels)
            with clock.phase("binning"):
                bins = preparation.bins(survey, settings, len(target.initial_scores))
                learner = TreeLearner(settings, survey, bins, target, validation)
                if self._value("device") == "cuda":
                    under_jobs = preparation.rows.starts_with_jobs(learner.shard_bytes)
                    move_to_gpu(learner, assigned_gpu, under_jobs=under_jobs)
                route = preparation.route(learner, bins, settings)
        with clock.phase("training"):
            checkpoints = self._checkpoints(source.frame, survey.tally)
            traffic = train(learner, learner.program, route, survey.tally, checkpoints)
        summary = replace(
            clock.summary(learner.objective_history, survey.rows, traffic),
            metricHistory=learner.metric_history.values,
            bestIteration=learner.metric_history.best_iteration,
        )
        schema = self._input_schema(source, survey)
        return self._adopt(make_model(learner.ensemble(), schema, summary))
