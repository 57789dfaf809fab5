"""A fit from end to end: read and survey the rows, bin them, and boost.

An estimator's initial model: kept, saved with it, and matched to the new rows' features.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa
from pyspark.sql import DataFrame

from spark_hist_boost.collective.loop import train
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.ml.columns import INPUT_PARAMS, TrainingInput, require_spark
from spark_hist_boost.ml.estimator import Resumable
from spark_hist_boost.ml.fitting import PhaseClock, Preparation, SharedFits
from spark_hist_boost.ml.tree_params import TreeParams, constrained_settings
from spark_hist_boost.serving.schema import NUMBERS, InputSchema, Kind, Match, in_words
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.tasks import assigned_gpu
from spark_hist_boost.trees.cuda.strategy import move_to_gpu
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble, translated
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.validation import Validation


class Continuing(Resumable):
    """The model is no param, since Spark saves those as JSON."""

    _model_class: ClassVar[Any]
    _initial_model: Any = None

    def setInitialModel(self, model: Any) -> Self:
        """Add `maxIter` iterations to this model's trees. None clears it."""
        if model is not None and not isinstance(model, self._model_class):
            wanted, given = self._model_class.__name__, type(model).__name__
            raise InputError(f"The initial model must be a {wanted}, not a {given}.")
        self._initial_model = model
        return self

    def getInitialModel(self) -> Any:
        return self._initial_model

    def _set(self, **values: Any) -> Self:
        if "initialModel" in values:
            self.setInitialModel(values.pop("initialModel"))
        return super()._set(**values)

    def _prior(self, source: TrainingInput, width: int) -> Ensemble | None:
        """The initial model's trees, with the slots and the codes that these rows have."""
        if self._initial_model is None:
            return None
        if self._value("boostingType") == "rf":
            raise InputError("boostingType='rf' cannot go on from an initial model.")
        before, ensemble = self._initial_model._space, self._initial_model._ensemble
        match, now = self._match(source, width), source.space(width)
        used = sorted(set(ensemble.column("feature").tolist()) - {LEAF})
        slots = dict(zip(used, match.given_slots(used), strict=True))
        categorical = set(source.schema.categorical)
        for old, slot in slots.items():
            name = now.name_of(slot)
            if match.is_renamed(old):
                raise InputError(
                    f"The initial model has '{before.name_of(old)}' in place of '{name}'."
                )
            was = _kind(before.kind_of(old), old in ensemble.vocabularies)
            kind = _kind(now.kind_of(slot), slot in categorical)
            if was != kind and (before.kind_of(old) or {was, kind} & {"a string", "categorical"}):
                raise InputError(
                    f"Feature '{name}' is {was} in the initial model, but {kind} here."
                )
            if old in match.recodings and old not in ensemble.vocabularies:
                raise InputError(f"Feature '{name}' has other codes than in the initial model.")
        codes = {old: own.completed for old, own in match.recodings.items() if old in slots}
        return translated(ensemble, slots, codes)

    def _input_schema(self, source: TrainingInput, stats: DatasetStats) -> InputSchema:
        """That of these rows. Values that only the initial model knew get codes after theirs."""
        width, initial = stats.width, self._initial_model
        has_missing = stats.has_missing or (initial is not None and initial._space.has_missing)
        # An export to XGBoost serves either sparse rows or NaN. Without NaN, fewer zeros decide.
        are_zeros = stats.nonzeros < stats.rows * width * (1 / 2 if has_missing else 4 / 5)
        now = replace(
            source.space(width),
            categorical=list(source.schema.categorical),
            sparse=stats.has_sparse_vectors or are_zeros,
            has_missing=has_missing,
        )
        if initial is None:
            return now
        match, known = self._match(source, width), self._initial_model._space.nominal
        nominal = dict(now.nominal)
        for old, slot in zip(known, match.given_slots(list(known)), strict=True):
            if recoding := match.recodings.get(old):
                nominal[slot] = [*nominal[slot], *(known[old][code] for code in recoding.lacked)]
            else:
                nominal[slot] = known[old]
        return replace(now, nominal=nominal)

    def _match(self, source: TrainingInput, width: int) -> Match:
        before = self._initial_model._space
        if before.width != width:
            raise InputError(f"The initial model has {before.width} features, not {width}.")
        return Match.of(before, source.inputs_of(width))

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        if self._initial_model is None:
            return {}, None
        state, table = self._initial_model._state()
        return {"initialModel": state}, table

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table | None) -> Self:
        saved = state.get("initialModel")
        return cls(initialModel=saved and cls._model_class._from_state(saved, table))


def _kind(kind: Kind | None, is_categorical: bool) -> str:
    if kind in (*NUMBERS, None):
        return "categorical" if is_categorical else "numeric"
    return in_words(kind)


class Goal(NamedTuple):
    objective: Objective
    make_model: Callable[..., Any]  # from the trees, the features and the summary


class TreeEstimator(Continuing, TreeParams):
    _label_summary: type[LabelMean] | type[ClassWeights]
    _metrics: Callable[[], list[Metric]]

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict]) -> Iterator[Any]:
        """Maps that read the same columns read them once, and bin once for each distinct bins."""
        require_spark(dataset, "fitMultiple")
        estimators = [self._one_of_many(each) for each in paramMaps]
        keys = [
            repr([own._execution_config(), *map(own._value, INPUT_PARAMS)]) for own in estimators
        ]

        def fit(index: int, preparation: Callable[[], Preparation]) -> Any:
            with short_errors(dataset):
                return estimators[index]._fit_on(preparation())

        def prepare(index: int) -> Preparation:
            return estimators[index]._prepared(dataset, shared=keys.count(keys[index]) > 1)

        return SharedFits(keys, prepare, fit)

    def _goal(self, source: TrainingInput, dataset: Dataset, stats: DatasetStats) -> Goal:
        """Checks the labels."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> Any:
        with short_errors(dataset), closing(self._prepared(dataset, shared=False)) as preparation:
            return self._fit_on(preparation)

    def _prepared(self, dataset: DataFrame, *, shared: bool) -> Preparation:
        source = TrainingInput.of(dataset, self, text_labels=self._label_summary is ClassWeights)
        return Preparation(source, self._execution_config(), shared=shared)

    def _fit_on(self, preparation: Preparation) -> Any:
        source, clock = preparation.source, PhaseClock()
        settings, metrics = self._tree_settings(), self._metrics()
        with preparation.lock:
            with clock.phase("reading"):
                stats = preparation.stats(self._label_summary, settings.max_bins)
                settings = constrained_settings(self, source.schema, stats.width)
                objective, make_model = self._goal(source, preparation.rows, stats)
                validation = Validation.of(metrics, stats, source.schema, objective.labels)
            with clock.phase("binning"):
                bins = preparation.bins(stats, settings, len(objective.initial_scores))
                learner = TreeLearner(settings, stats, bins, objective, validation)
                if self._value("device") == "cuda":
                    under_jobs = preparation.rows.starts_with_jobs(learner.shard_bytes)
                    move_to_gpu(learner, assigned_gpu, under_jobs=under_jobs)
                failover = preparation.failover(learner, bins, settings)
        with clock.phase("training"):
            checkpoints = self._checkpoints(source.frame, stats.row_checksum)
            traffic = train(learner, learner.strategy, failover, stats.row_checksum, checkpoints)
        summary = replace(
            clock.summary(learner.objective_history, stats.rows, traffic),
            metricHistory=learner.metric_history.values,
            bestIteration=learner.metric_history.best_iteration,
        )
        schema = self._input_schema(source, stats)
        return self._adopt(make_model(learner.ensemble(), schema, summary))
