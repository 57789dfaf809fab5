"""An estimator's checkpoints: where they lie, and what tells one fit from another.

What every estimator's fit has in common.

A clear refusal where MLlib's `OneVsRest` cannot pass on the columns that a classifier reads.

`OneVsRest` selects its label and one vector column before it calls anything of its classifier,
and fails there with a long error about a column `features` that the user never named. No method
of ours runs in time to say why, so its fit gets a check in front. Other classifiers pass it.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import wraps
from typing import Any, Self

import numpy as np
from pyspark.ml.classification import OneVsRest
from pyspark.sql import DataFrame

from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import find_columns, require_spark
from spark_hist_boost.ml.params import (
    CheckpointParams,
    ColumnParams,
    ExecutionParams,
    KeywordParams,
)
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.validators import CUSTOM
from spark_hist_boost.serving.checksum import checksum
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.functions import fingerprint
from spark_hist_boost.spark.placement import Placement
from spark_hist_boost.spark.storage import path_on

_NOT_PASSED_ON = {
    "featuresCols": ", or use VectorAssembler",
    "weightCol": ", or set it on OneVsRest",
    "validationIndicatorCol": "",
}
_fit = OneVsRest._fit


@wraps(_fit)
def _checked_fit(self: OneVsRest, dataset: DataFrame) -> Any:
    classifier = self.getClassifier()
    if isinstance(classifier, ColumnParams):
        require_spark(dataset, "fit")
        for param, remedy in _NOT_PASSED_ON.items():
            if classifier._value(param) and not (param == "weightCol" and self.isSet(param)):
                raise InputError(
                    f"OneVsRest passes on one vector column, and no {param}. Fit the "
                    f"{type(classifier).__name__} itself, which takes many classes{remedy}."
                )
        find_columns(dataset, [self.getFeaturesCol()], "OneVsRest's own featuresCol")
        (label,) = find_columns(dataset, [self.getLabelCol()], "OneVsRest's own labelCol")
        label.plain("Under OneVsRest, label column", text=False)
    return _fit(self, dataset)


def check_one_vs_rest() -> None:
    OneVsRest._fit = _checked_fit  # type: ignore[method-assign]


check_one_vs_rest()


class Trainer(KeywordParams, ExecutionParams, Saveable):
    @contextmanager
    def _placed(self, rows: DataFrame) -> Iterator[Placement]:
        with short_errors(rows), closing(Placement(rows, self._execution_config())) as placement:
            yield placement

    def _adopt(self, model: Any) -> Any:
        self._copyValues(model._resetUid(self.uid))
        return model._set(**{param.name: CUSTOM for param in self._functions()})


# Besides these, the output columns never change what is learned.
_WHERE_IT_RUNS = {
    *("execution", "numWorkers", "numServers", "aggregationDepth", "maxMemoryInMB", "device"),
    *("checkpointDir", "checkpointInterval"),
}
_READ_IN_SCORING_TOO = {"featuresCol", "featuresCols", "offsetCol"}


class Resumable(Trainer, CheckpointParams):
    _is_one_of_many = False

    def fit(self, dataset: DataFrame, params: Any = None) -> Any:
        require_spark(dataset, "fit")  # first, since scikit-learn's users pass labels as `params`
        return super().fit(dataset, params)  # type: ignore[misc]

    def _one_of_many(self, params: dict | None = None) -> Self:
        """A copy that keeps its checkpoints in a subfolder, named by its rows and params."""
        copy = self.copy(params)
        copy._is_one_of_many = True
        return copy

    def _checkpoints(self, rows: DataFrame, row_checksum: np.ndarray) -> Checkpoints | None:
        folder, interval = self._value("checkpointDir"), self._value("checkpointInterval")
        if not folder or interval < 0:
            return None
        identity = self._identity() | {"the rows": row_checksum.tolist()}
        folder += f"/{checksum(identity, None)[:16]}" if self._is_one_of_many else ""
        files = [path_on(rows.sparkSession, f"{folder}/{name}") for name in FILE_NAMES]
        return Checkpoints(files, interval, identity)

    def _initial_digest(self) -> str:
        """Of what the initial model had in format version 1, so that its checkpoints still fit."""
        state, table = self._state()
        if model := state.get("initialModel"):
            layout = "width", "names", "text_slots", "widths"
            model["features"] = {key: model["features"][key] for key in layout}
            if missing := model.pop("conventions", {}).get("missing"):  # a string, if there is one
                model["missing"] = missing
        return checksum(state, table)

    def _identity(self) -> dict[str, Any]:
        learning = (s for s in self._settings() if not s.scoring or s.name in _READ_IN_SCORING_TOO)
        names = (setting.name for setting in learning if setting.name not in _WHERE_IT_RUNS)
        return {
            "the estimator": type(self).__name__,
            "the initial model": self._initial_digest(),
            **{name: _plain(self._value(name)) for name in names},
        }


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return fingerprint(value) if callable(value) else value
