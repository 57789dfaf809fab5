"""The base of the tree estimators, and the trees' part of the fit pipeline.

`_TreeTrainer` collects the dataset's stats, runs the trials of automatic mode, finds the bins and
boosts. Each estimator supplies the objective, and the link that says what the model's scores mean.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar, Self

import pyarrow as pa
from pyspark.sql import DataFrame

from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.loop import FailoverPolicy, Traffic
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.derived import DATE_PARTS
from spark_hist_boost.data.labels import ClassWeights, LabelSummary, Targets
from spark_hist_boost.data.stats import DatasetStats
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.custom import PythonLoss
from spark_hist_boost.losses.loss import Loss
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.losses.stacked import PerTarget
from spark_hist_boost.ml.estimator import BaseEstimator, ModelTrainer
from spark_hist_boost.ml.fitting import BlockPlan, TrainingRows, TrainingSummary
from spark_hist_boost.ml.params import param_name
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.ml.trees.loss_params import name_of_function
from spark_hist_boost.ml.trees.params import TreeParams, constrained_settings
from spark_hist_boost.ml.trees.warm_start import initial_trees, with_initial_codes
from spark_hist_boost.progress import logger
from spark_hist_boost.serving.conversion import known_categories
from spark_hist_boost.serving.links import Link
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.spark.tasks import assigned_gpu
from spark_hist_boost.trees.cuda.strategy import move_to_gpu
from spark_hist_boost.trees.model.band import Band
from spark_hist_boost.trees.model.ensemble import Ensemble
from spark_hist_boost.trees.train.fitting import TrainingSet, View
from spark_hist_boost.trees.train.holdout import Holdout
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.precompile import precompile, read_while_compiling
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.tuning import CHOSEN, Choices, Tuner, fixed_schedule


class TreeEstimator(BaseEstimator, TreeParams):
    """An estimator of trees. A subclass implements `_build_objective` and `_model_link`."""

    _model_class: ClassVar[Any]
    _label_summary: LabelSummary  # what the first pass counts of labels that are not vectors
    _takes_targets = False  # whether a label may be a vector
    _metrics: Callable[[], list[Metric]]  # from the subclass's loss params
    _initial_model: Any = None  # It is not a param, since Spark saves params as JSON.

    def setInitialModel(self, model: Any) -> Self:
        """Warm-start later fits: each adds `maxIter` iterations to the trees of `model`.

        Parameters
        ----------
        model : Model or None
            A fitted, loaded or imported model of the class that this estimator fits, with the same
            features. It is saved with the estimator. None clears it.

        Returns
        -------
        self

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "2 * id as label")
        >>> estimator = HistBoostRegressor(featuresCols=["x"], maxIter=3)
        >>> estimator.setInitialModel(estimator.fit(rows)).fit(rows).getNumTrees
        6
        """
        if model is not None and not isinstance(model, self._model_class):
            wanted, given = self._model_class.__name__, type(model).__name__
            raise InputError(f"The initial model must be a {wanted}, not a {given}.")
        self._initial_model = model
        return self

    def getInitialModel(self) -> Any:
        """Return the model that fits start from, or None."""
        return self._initial_model

    def _build_objective(
        self, source: TrainingInput, rows: Dataset, stats: DatasetStats, prior: Ensemble | None
    ) -> Objective:
        """Validate the labels, and return the loss with its initial scores.

        `prior` has the trees of the initial model, if there is one.
        """
        raise NotImplementedError

    def _model_link(self, source: TrainingInput, stats: DatasetStats, loss: Loss) -> Link:
        """Return what the scores mean, of a model that was fitted with this loss."""
        raise NotImplementedError

    def _metrics_of(self, loss: Loss) -> list[Metric]:
        """Return the metrics of a fit with this loss. A function's default is its own value."""
        if isinstance(loss, PythonLoss) and not self._value("metricName"):
            own = loss.metric(name_of_function(self._value("lossType")))
            return [own] if own else self._metrics()
        return self._metrics()

    def _calibrates(self) -> bool:
        """Return whether a fit needs `_calibrated`."""
        return False

    def _calibrated(
        self, holdout: Holdout, settings: TreeSettings, objective: Objective
    ) -> tuple[Objective, Band | None]:
        """Learn from held-out rows, once the settings are chosen.

        Return the objective of the final fit, and the band of any intervals.
        """
        raise NotImplementedError

    def _training_input(self, dataset: DataFrame) -> TrainingInput:
        text = self._label_summary is ClassWeights
        source = TrainingInput.of(
            dataset, self, text_labels=text, vector_labels=self._takes_targets
        )
        return replace(source, read=partial(read_while_compiling, source.read))

    def _trainer(self, source: TrainingInput) -> ModelTrainer:
        return _TreeTrainer(self, source)

    def _fit_rows(self, source: TrainingInput, rows: TrainingRows) -> Any:
        model = super()._fit_rows(source, rows)
        return model._setDefault(**model.chosenParams)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"the params left to choose": self._open_params()}

    def _set(self, **values: Any) -> Self:
        if "initialModel" in values:
            self.setInitialModel(values.pop("initialModel"))
        return super()._set(**values)

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        if self._initial_model is None:
            return {}, None
        state, table = self._initial_model._state()
        return {"initialModel": state}, table

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table | None) -> Self:
        saved = state.get("initialModel")
        return cls(initialModel=saved and cls._model_class._from_state(saved, table))


class _TreeTrainer(ModelTrainer):
    """One fit of boosted trees."""

    placing_phase = "binning"

    def __init__(self, estimator: TreeEstimator, source: TrainingInput) -> None:
        self._estimator, self._source = estimator, source
        self._settings = estimator._tree_settings()
        estimator._metrics()  # This validates them before any row is read.
        self._choices: Choices | None = None
        self._band: Band | None = None
        self._trials: Counter[str] = Counter()  # by phase

    def read(self, rows: TrainingRows) -> int:
        estimator, source, max_bins = self._estimator, self._source, self._settings.max_bins
        precompile()  # This is for the driver's host. The reading tasks do it for theirs.
        summary = Targets if source.schema.targets else estimator._label_summary
        self._data = rows.once(
            ("training set", max_bins),
            lambda: TrainingSet(
                rows, source.schema, summary, max_bins, source.calendars(DATE_PARTS)
            ),
        )
        stats, prior = self._data.stats, None
        self._settings = constrained_settings(estimator, source.schema, stats.width)
        if estimator._initial_model is not None:
            if self._settings.is_forest:
                raise InputError("boostingType='rf' cannot go on from an initial model.")
            prior = initial_trees(estimator._initial_model, source, stats.width)
        self._objective = estimator._build_objective(source, rows, stats, prior)
        self._checkpoints = self._checkpoints_named("")
        if self._checkpoints:  # The first release derived no features.
            underived = {"calendar_features": False, "target_encoding_threshold": 0}
            self._choices = self._checkpoints.saved_choices(of_version_1=underived)
        entries = stats.entries * stats.all_rows // stats.rows  # with the validation rows'
        return entries * len(self._objective.initial_scores)

    def needs_trials(self) -> bool:
        return self._needs_tuning() or self._estimator._calibrates()

    def run_trials(self, rows: TrainingRows) -> None:
        estimator, holdout = self._estimator, Holdout(self._data, partial(self._run_trial, rows))
        if self._needs_tuning():
            self._choices = self._tuned(holdout)
        if estimator._calibrates():
            settings = replace(self._settings, **self._choices or {})
            self._objective, self._band = estimator._calibrated(holdout, settings, self._objective)

    def plan_blocks(self, rows: TrainingRows) -> BlockPlan:
        settings = replace(self._settings, **self._choices or {})
        view = self._data.view(settings, self._objective)
        metrics = self._estimator._metrics_of(self._objective.loss)
        self._learner = view.learner(settings, self._objective, metrics)
        return self._plan(rows, view, self._learner)

    def train(self, failover: FailoverPolicy) -> Traffic:
        if self._checkpoints:
            self._checkpoints.choices = self._choices or {}
        return self._learner.train(failover, self._checkpoints, self._estimator._new_callback())

    def _run_trial(self, rows: TrainingRows, view: View, learner: TreeLearner) -> None:
        """Trials on the driver's small data are soon done again, and so need no checkpoints."""
        kind, checkpoints = "trial" if learner.phase == "tuning" else "calibration", None
        self._trials[kind] += 1
        if rows.placement.is_large:
            checkpoints = self._checkpoints_named(f"{kind}-{self._trials[kind]}-")
        plan = self._plan(rows, view, learner, may_use_gpu=rows.placement.is_large)
        learner.train(rows.place(plan), checkpoints)

    def _plan(
        self, rows: TrainingRows, view: View, learner: TreeLearner, *, may_use_gpu: bool = True
    ) -> BlockPlan:
        settings = learner.problem.settings
        if may_use_gpu and self._estimator._value("device") == "cuda":
            under_jobs = rows.placement.starts_with_jobs(learner.shard_bytes)
            move_to_gpu(learner, assigned_gpu, under_jobs=under_jobs)
        # Other settings often give the same bins and starting scores, and so the same blocks.
        digests = view.bins(settings).digest(), learner.objective.digest()
        return BlockPlan(
            learner.to_blocks,
            learner.shard_bytes,
            needs_shuffle=learner.needs_shuffle or rows.shared,  # A later fit may need it.
            workers_matter=settings.votes,
            key=(view, *digests, settings.by_column),
            mappable=not settings.by_column,
            is_compact=True,
        )

    def _checkpoints_named(self, prefix: str) -> Checkpoints | None:
        zones = (one.zone for one in self._data.calendars if self._settings.calendar_features)
        frame, row_checksum = self._source.frame, self._data.stats.row_checksum
        return self._estimator._checkpoints(
            frame, row_checksum, prefix, next(filter(None, zones), None)
        )

    def _needs_tuning(self) -> bool:
        return self._choices is None and bool(self._estimator._open_params())

    def _tuned(self, holdout: Holdout) -> Choices:
        if not (metric := self._trials_metric()):
            return fixed_schedule(self._settings)
        fields = [name for name in CHOSEN if param_name(name) in self._estimator._open_params()]
        choices = Tuner(holdout, self._settings, fields, self._objective, metric).choose()
        logger.info("chose %s", ", ".join(f"{param_name(k)}={v}" for k, v in choices.items()))
        return choices

    def _trials_metric(self) -> Metric | None:
        """Folds are measured by the loss itself, since accuracy, say, can stand still for long."""
        estimator, loss = self._estimator, self._objective.loss
        if isinstance(loss, PythonLoss):  # Only its user can say how to measure it.
            if not (estimator._value("metricName") or loss.metric("")):
                return None
        elif isinstance(loss, PerTarget) or not (
            self._data.stats.validation_labels or loss.by_query
        ):
            estimator = estimator.copy()._set(metricName=None)
        return estimator._metrics_of(loss)[0]

    def _chosen_params(self) -> dict[str, Any]:
        chosen = {param_name(name): value for name, value in (self._choices or {}).items()}
        return chosen | {"maxIter": self._learner.kept_iterations}

    def summary_fields(self) -> dict[str, Any]:
        losses, metrics = self._learner.objective_history, self._learner.metric_history
        return {
            "numRows": self._data.stats.rows,
            "objectiveHistory": losses,
            "totalIterations": len(losses) - 1,
            "metricHistory": metrics.values,
            "bestIteration": metrics.best_iteration,
        }

    def model(self, summary: TrainingSummary) -> Any:
        estimator, source, stats = self._estimator, self._source, self._data.stats
        model = TreeModel(
            _model_schema(estimator._initial_model, source, stats),
            estimator._model_link(source, stats, self._objective.loss),
            self._learner.ensemble(),
            self._band,
            asdict(self._learner.metric_history),
            self._chosen_params() if estimator._open_params() else {},
        )
        schema = model.schema.profiled(stats, known_categories(*model.ensembles))
        return estimator._model_class(replace(model, schema=schema), summary)


def _model_schema(initial: Any, source: TrainingInput, stats: DatasetStats) -> InputSchema:
    """Return the new model's input schema, which is that of the training rows."""
    has_missing = stats.has_missing or (initial is not None and initial._schema.has_missing)
    # An export to XGBoost serves either sparse rows or NaN. Without NaN, fewer zeros decide.
    has_many_zeros = stats.nonzeros < stats.rows * stats.width * (1 / 2 if has_missing else 4 / 5)
    schema = replace(
        source.input_schema(stats.width),
        categorical=list(source.schema.categorical),
        sparse=stats.has_sparse_vectors or has_many_zeros,
        has_missing=has_missing,
    )
    if initial is None:
        return schema
    return with_initial_codes(schema, initial, source)
