"""An estimator's checkpoints: where they lie, and what tells one fit from another."""

from typing import Any, Self

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.storage import path_on
from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.ml.checksum import checksum
from spark_hist_boost.ml.columns import require_spark
from spark_hist_boost.ml.estimator import Trainer
from spark_hist_boost.ml.functions import fingerprint
from spark_hist_boost.ml.params import CheckpointParams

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

    def _checkpoints(self, rows: DataFrame, tally: np.ndarray) -> Checkpoints | None:
        folder, interval = self._value("checkpointDir"), self._value("checkpointInterval")
        if not folder or interval < 0:
            return None
        identity = self._identity() | {"the rows": tally.tolist()}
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
