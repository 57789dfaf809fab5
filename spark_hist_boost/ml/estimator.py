"""What all estimators share: `fit`, `fitMultiple`, the callback, and their checkpoints' identity.

An estimator selects its columns (`TrainingInput`), runs the pipeline of `fitting.py` with
its own `Trainer`, and copies its params to the model. `fitMultiple` does the same for each param
map, on rows that the maps share. Importing this module also adds a check to MLlib's `OneVsRest`.
"""

import threading
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import wraps
from typing import Any, Self

import numpy as np
from pyspark.ml.classification import OneVsRest
from pyspark.sql import DataFrame

from spark_hist_boost.collective.callback import Callback, CallbackFunction
from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import find_columns, require_spark
from spark_hist_boost.ml.fitting import Trainer, TrainingRows, TrainingSummary, run_fit
from spark_hist_boost.ml.params import (
    CheckpointParams,
    ColumnParams,
    ExecutionParams,
    KeywordParams,
)
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.training_input import INPUT_PARAMS, TrainingInput
from spark_hist_boost.ml.validators import CUSTOM
from spark_hist_boost.serving.checksum import checksum
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.functions import fingerprint
from spark_hist_boost.spark.storage import path_on

# A checkpoint's identity leaves out the params that never change what is learned: those that say
# where a fit runs, and those of scoring, except for the input columns among them.
_EXECUTION_PARAMS = {
    *("execution", "numWorkers", "numServers", "aggregationDepth", "maxMemoryInMB", "device"),
    *("checkpointDir", "checkpointInterval"),
}
# The params whose columns `OneVsRest` drops, each with a further remedy for the error message.
_DROPPED_BY_ONE_VS_REST = {
    "featuresCols": ", or use VectorAssembler",
    "weightCol": ", or set it on OneVsRest",
    "validationIndicatorCol": "",
}


class ModelTrainer(Trainer):
    """A trainer whose result is a Spark ML model."""

    @abstractmethod
    def model(self, summary: TrainingSummary) -> Any:
        """Return the fitted model, as yet without params."""


class BaseEstimator(KeywordParams, ExecutionParams, Saveable, CheckpointParams):
    """The base of the estimators. A subclass implements `_training_input` and `_trainer`."""

    _in_grid = False  # The fits of a grid keep their checkpoints in a subfolder each.
    _callback: CallbackFunction | None = None  # It is not a param, since it is never saved.

    def fit(self, dataset: DataFrame, params: Any = None) -> Any:
        """Fit a model to the rows of a DataFrame.

        Parameters
        ----------
        dataset : pyspark.sql.DataFrame
            The training rows, with the feature, label and other columns that the params name.
        params : dict or list of dict, optional
            A map from params to values that override the estimator's, or a list of such maps.

        Returns
        -------
        Model or list of Model
            The fitted model, or one for each map of a list.

        Raises
        ------
        InputError
            If the data or the params cannot be trained on. The message names the column or param.
        FitError
            If the fit is cancelled, or Spark gives up on it.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "2 * id as label")
        >>> estimator = HistBoostRegressor(featuresCols=["x"])
        >>> estimator.fit(rows, {estimator.maxIter: 3}).getNumTrees
        3
        """
        # This check comes first, since scikit-learn's users pass the labels as `params`.
        require_spark(dataset, "fit")
        return super().fit(dataset, params)  # type: ignore[misc]

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict]) -> Iterator[Any]:
        """Fit a model for each param map, as `CrossValidator` does for each fold.

        Maps that agree on the input columns and on where the fit runs read the rows only once.
        Trees also bin them only once for each distinct set of bins.

        Parameters
        ----------
        dataset : pyspark.sql.DataFrame
            The training rows.
        paramMaps : sequence of dict
            Maps from params to values that override the estimator's.

        Returns
        -------
        iterator of (int, Model)
            Each call of `next` fits one model, and returns it with the index of its map. Several
            threads may call it at once.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "2 * id as label")
        >>> estimator = HistBoostRegressor(featuresCols=["x"])
        >>> grid = [{estimator.maxIter: 2}, {estimator.maxIter: 5}]
        >>> [(index, model.getNumTrees) for index, model in estimator.fitMultiple(rows, grid)]
        [(0, 2), (1, 5)]
        """
        require_spark(dataset, "fitMultiple")
        estimators = [self.copy(params) for params in paramMaps]
        for estimator in estimators:
            estimator._in_grid = True
        return _GridFits(estimators, dataset)

    def setCallback(self, callback: CallbackFunction | None) -> Self:
        """Have later fits call a function after each iteration, which can stop them there.

        Parameters
        ----------
        callback : callable or None
            `callback(iteration, metrics)` runs on the driver, in the thread that fits. `iteration`
            counts from 1. `metrics` is a dict of "trainingLoss" and each validation metric. If it
            returns true, the fit ends as if `maxIter` were `iteration`. If it raises, so does
            `fit`. Copies of the estimator keep it, but it is not saved. None clears it.

        Returns
        -------
        self

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "2 * id as label")
        >>> estimator = HistBoostRegressor(featuresCols=["x"], maxIter=100)
        >>> estimator.setCallback(lambda iteration, metrics: iteration == 3).fit(rows).getNumTrees
        3
        """
        if callback is not None and not callable(callback):
            raise InputError(
                "The callback must be a function of the iteration and the metrics, not a "
                f"{type(callback).__name__}."
            )
        self._callback = callback
        return self

    def getCallback(self) -> CallbackFunction | None:
        """Return the function that fits call after each iteration, or None."""
        return self._callback

    def _new_callback(self) -> Callback:
        return Callback(self._callback)

    def _set(self, **values: Any) -> Self:
        if "callback" in values:
            self.setCallback(values.pop("callback"))
        return super()._set(**values)

    def _training_input(self, dataset: DataFrame) -> TrainingInput:
        """Validate and select the columns that a fit reads."""
        raise NotImplementedError

    def _trainer(self, source: TrainingInput) -> ModelTrainer:
        """Return the algorithm's part of one fit."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> Any:
        with short_errors(dataset):
            source = self._training_input(dataset)
            with closing(TrainingRows(source.frame, source.read, self._execution_config())) as rows:
                return self._fit_rows(source, rows)

    def _fit_rows(self, source: TrainingInput, rows: TrainingRows) -> Any:
        trainer = self._trainer(source)
        model = trainer.model(run_fit(trainer, rows))
        self._copyValues(model._resetUid(self.uid))
        # A model holds no Python function, so that it can be saved.
        return model._set(**{param.name: CUSTOM for param in self._functions()})

    def _checkpoints(
        self, frame: DataFrame, row_checksum: np.ndarray, prefix: str = "", zone: str | None = None
    ) -> Checkpoints | None:
        """Return the checkpoints of a fit to these rows, or None if the params ask for none.

        `zone` is the time zone, if the fit derives features in it.
        """
        folder, interval = self._value("checkpointDir"), self._value("checkpointInterval")
        if not folder or interval < 0:
            return None
        identity = self._identity() | {"the rows": row_checksum.tolist()}
        identity |= {"the session's time zone": zone} if zone else {}
        if self._in_grid:
            folder += f"/{checksum(identity, None)[:16]}"
        files = [path_on(frame.sparkSession, f"{folder}/{prefix}{name}") for name in FILE_NAMES]
        return Checkpoints(files, interval, identity)

    def _identity(self) -> dict[str, Any]:
        """Return what a checkpoint must agree on, besides the rows, for this fit to resume it."""
        names = [p.name for p in self._declared_params() if not p.scoring or p.name in INPUT_PARAMS]
        return {
            "the estimator": type(self).__name__,
            "the initial model": self._initial_digest(),
            **{name: _plain(self._value(name)) for name in names if name not in _EXECUTION_PARAMS},
        }

    def _initial_digest(self) -> str:
        """Return a digest of the initial model, if there is one.

        It covers only what a model had in format version 1, so that older checkpoints still match.
        """
        state, table = self._state()
        if model := state.get("initialModel"):
            layout = "width", "names", "text_slots", "widths"
            model["features"] = {key: model["features"][key] for key in layout}
            if missing := model.pop("conventions", {}).get("missing"):
                model["missing"] = missing
            del model["chosenParams"]
            if not model["derived"]:
                del model["derived"]
        return checksum(state, table)


class _GridFits(Iterator[tuple[int, Any]]):
    """The iterator of `fitMultiple`. Fits with the same input share their `TrainingRows`.

    Rows are released after their last fit, after a failure, or when the iterator is collected.
    """

    def __init__(self, estimators: Sequence[BaseEstimator], dataset: DataFrame) -> None:
        self._estimators, self._dataset = estimators, dataset
        self._keys = [
            repr([estimator._execution_config(), *map(estimator._value, INPUT_PARAMS)])
            for estimator in estimators
        ]
        self._lock = threading.Lock()
        self._started = self._running = 0
        self._failed = False
        self._unfinished = Counter(self._keys)
        self._sources: dict[str, TrainingInput] = {}
        self._open: dict[str, TrainingRows] = {}
        weakref.finalize(self, _close_in_background, self._open).atexit = False

    def __next__(self) -> tuple[int, Any]:
        with self._lock:
            if self._started == len(self._keys):
                raise StopIteration
            index = self._started
            self._started += 1
            self._running += 1
        estimator, key = self._estimators[index], self._keys[index]
        try:
            with short_errors(self._dataset):
                return index, estimator._fit_rows(*self._input_of(estimator, key))
        except BaseException:
            self._failed = True
            raise
        finally:
            with self._lock:
                self._running -= 1
                self._unfinished[key] -= 1
                if not self._unfinished[key] and key in self._open:
                    self._open.pop(key).close()
                if self._failed and not self._running:
                    _close_all(self._open)

    def _input_of(self, estimator: BaseEstimator, key: str) -> tuple[TrainingInput, TrainingRows]:
        with self._lock:
            if key not in self._open:
                source = self._sources[key] = estimator._training_input(self._dataset)
                config, shared = estimator._execution_config(), self._keys.count(key) > 1
                self._open[key] = TrainingRows(source.frame, source.read, config, shared=shared)
            return self._sources[key], self._open[key]


def _close_all(open_rows: dict[str, TrainingRows]) -> None:
    while open_rows:
        open_rows.popitem()[1].close()


def _close_in_background(open_rows: dict[str, TrainingRows]) -> None:
    """Use a new thread, since the garbage collector may interrupt one that talks to the JVM."""
    if open_rows:
        threading.Thread(target=_close_all, args=(open_rows,), daemon=True).start()


def _plain(value: Any) -> Any:
    """Return a param's value as JSON can hold it, with a fingerprint for each function."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return fingerprint(value) if callable(value) else value


# `OneVsRest` selects its label and one vector column before it calls its classifier, and fails
# there with a long error about a column `features` that the user never named. No method of ours
# runs in time to say why, so its fit gets a check in front, which other classifiers pass.
_one_vs_rest_fit = OneVsRest._fit


@wraps(_one_vs_rest_fit)
def _checked_one_vs_rest_fit(self: OneVsRest, dataset: DataFrame) -> Any:
    classifier = self.getClassifier()
    if isinstance(classifier, ColumnParams):
        require_spark(dataset, "fit")
        for param, remedy in _DROPPED_BY_ONE_VS_REST.items():
            if classifier._value(param) and not (param == "weightCol" and self.isSet(param)):
                raise InputError(
                    f"OneVsRest passes on one vector column, and no {param}. Fit the "
                    f"{type(classifier).__name__} itself, which takes many classes{remedy}."
                )
        find_columns(dataset, [self.getFeaturesCol()], "OneVsRest's own featuresCol")
        (label,) = find_columns(dataset, [self.getLabelCol()], "OneVsRest's own labelCol")
        label.plain("Under OneVsRest, label column", text=False)
    return _one_vs_rest_fit(self, dataset)


OneVsRest._fit = _checked_one_vs_rest_fit  # type: ignore[method-assign]
