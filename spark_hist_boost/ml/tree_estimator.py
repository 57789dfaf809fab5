"""A fit from end to end: read and survey the rows, bin them, and boost."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

from pyspark.sql import DataFrame

from spark_hist_boost.cluster.failures import short_errors
from spark_hist_boost.cluster.placement import Placement
from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.profile import Profiler
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.survey import Survey, Surveyor
from spark_hist_boost.ml.params import TreeParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.scoring import FeatureSpace
from spark_hist_boost.ml.summary import PhaseClock, TrainingSummary
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.rounds.loop import train
from spark_hist_boost.trees.learner import TreeLearner
from spark_hist_boost.trees.targets import Target


class TreeEstimator(TreeParams, Saveable):
    _label_summary: type[LabelMean] | type[ClassWeights]

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        return self._set(**params)

    def _model_maker(self, source: TrainingInput, survey: Survey) -> Callable[..., Any]:
        """Check the labels, and return what builds the model from trees, features and summary."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> Any:
        source = TrainingInput.of(dataset, self, text_labels=self._label_summary is ClassWeights)
        settings, clock = self._tree_settings(), PhaseClock()
        with (
            short_errors(dataset.sparkSession.sparkContext),
            Placement(source.frame, self._wishes()) as placement,
        ):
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
                )
                learner = TreeLearner(settings, survey, bins, target)
                route = placement.route(
                    partial(bins.blocks, classes=target.labels),
                    learner.program.shard_bytes(),
                    equal_rows_together=settings.subsampling_rate < 1 or settings.votes,
                )
            with clock.phase("training"):
                traffic = train(learner, learner.program, route, survey.tally)
        summary = TrainingSummary(
            learner.objective_history,
            survey.rows,
            traffic.transports,
            traffic.rounds,
            traffic.bytes_moved,
            traffic.bytes_to_driver,
            clock.seconds,
        )
        space = FeatureSpace(survey.width, list(source.schema.feature_names), source.text_slots)
        model = make_model(learner.ensemble(), space, summary)
        return self._copyValues(model._resetUid(self.uid))
