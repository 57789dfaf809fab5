"""A fit from end to end: read and survey the rows, bin them, and boost."""

from collections.abc import Callable
from typing import Any

from pyspark.sql import DataFrame

from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.profile import Profiler
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.survey import Survey, Surveyor
from spark_hist_boost.ml.estimator import Trainer
from spark_hist_boost.ml.params import TreeParams
from spark_hist_boost.ml.summary import PhaseClock
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.rounds.loop import train
from spark_hist_boost.trees.learner import TreeLearner
from spark_hist_boost.trees.targets import Target


class TreeEstimator(Trainer, TreeParams):
    _label_summary: type[LabelMean] | type[ClassWeights]

    def _model_maker(self, source: TrainingInput, survey: Survey) -> Callable[..., Any]:
        """Check the labels, and return what builds the model from trees, features and summary."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> Any:
        source = TrainingInput.of(dataset, self, text_labels=self._label_summary is ClassWeights)
        settings, clock = self._tree_settings(), PhaseClock()
        with self._placed(source.frame) as placement:
            with clock.phase("reading"):
                profiler = Profiler(source.schema.categorical, settings.max_bins)
                surveyor = Surveyor(source.schema, self._label_summary, profiler)
                survey = surveyor.conclude(placement.read(read_rows, surveyor))
                make_model = self._model_maker(source, survey)
                target = Target.of(survey.labels)
            with clock.phase("binning"):
                placement.collect_if_small(survey.entries * len(target.initial_scores))
                bins = find_bins(
                    placement,
                    survey,
                    source.schema,
                    settings.max_bins,
                    settings.min_instances_per_node,
                    settings.category_smoothing,
                    exact=settings.exact,
                )
                learner = TreeLearner(settings, survey, bins, target)
                route = placement.route(
                    learner.to_blocks, learner.shard_bytes, needs_dealing=settings.needs_dealing
                )
            with clock.phase("training"):
                traffic = train(learner, learner.program, route, survey.tally)
        summary = clock.summary(learner.objective_history, survey.rows, traffic)
        return self._adopt(make_model(learner.ensemble(), source.space(survey.width), summary))
