"""The libraries that are timed, behind one interface.

Each imports its library on use, so that a trial's memory holds no other contender's code.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql.functions import col

from benchmarks import CORES
from benchmarks.frames import cached_vectors
from benchmarks.settings import BEST_FIRST, DEPTH_SIX, Settings
from benchmarks.workloads import DENSE_FEATURES

Arrays = tuple[np.ndarray, np.ndarray]


class Contender(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def load(self, folder: Path) -> Any:
        """The rows, in memory, in the form that a timed call starts from."""

    @abstractmethod
    def fit(self, data: Any, settings: Settings) -> Any: ...

    @abstractmethod
    def transform(self, model: Any, data: Any) -> None:
        """Compute every output for every row, and keep none."""

    @abstractmethod
    def labels_and_probabilities(self, model: Any, data: Any) -> Arrays: ...

    def summary(self, model: Any) -> dict[str, Any]:
        """The library's own account of the fit."""
        return {}


class OnSpark(Contender):
    def load(self, folder: Path) -> DataFrame:
        return cached_vectors(folder)

    def transform(self, model: Any, data: DataFrame) -> None:
        model.transform(data).write.format("noop").mode("overwrite").save()

    def labels_and_probabilities(self, model: Any, data: DataFrame) -> Arrays:
        positive = vector_to_array(col("probability"))[1].alias("positive")
        scored = model.transform(data).select("label", positive).toArrow()
        return scored["label"].to_numpy(), scored["positive"].to_numpy()


class HistBoost(OnSpark):
    def __init__(self, settings: Settings, execution: str) -> None:
        super().__init__(settings)
        self.execution = execution

    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from spark_hist_boost import HistBoostClassifier

        params = settings.for_hist_boost()
        model = HistBoostClassifier(execution=self.execution, numWorkers=CORES, **params).fit(data)
        if list(model.summary.transports) != [self.execution]:
            raise RuntimeError(f"asked for {self.execution}, ran on {model.summary.transports}")
        return model

    def summary(self, model: Any) -> dict[str, Any]:
        names = ("rounds", "bytesMoved", "secondsByPhase")
        return {name: getattr(model.summary, name) for name in names}


class XGBoostSpark(OnSpark):
    """Its tracker listens on `spark.driver.host`; its workers' ports have no address setting."""

    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from xgboost.spark import SparkXGBClassifier

        params = settings.for_xgboost()
        return SparkXGBClassifier(num_workers=CORES, verbose=False, **params).fit(data)


class MLlib(OnSpark):
    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from pyspark.ml.classification import GBTClassifier

        return GBTClassifier(**settings.for_mllib()).fit(data)


class Native(Contender):
    def load(self, folder: Path) -> Arrays:
        table = pq.read_table(folder)
        features = np.column_stack([table[name].to_numpy() for name in DENSE_FEATURES])
        return features, table["label"].to_numpy()

    def transform(self, model: Any, data: Arrays) -> None:
        self.labels_and_probabilities(model, data)

    def labels_and_probabilities(self, model: Any, data: Arrays) -> Arrays:
        features, labels = data
        return labels, model.predict_proba(features)[:, 1]


class LightGBM(Native):
    def fit(self, data: Arrays, settings: Settings) -> Any:
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_jobs=CORES, **settings.for_lightgbm()).fit(*data)


class XGBoost(Native):
    def fit(self, data: Arrays, settings: Settings) -> Any:
        from xgboost import XGBClassifier

        return XGBClassifier(n_jobs=CORES, **settings.for_xgboost()).fit(*data)


CONTENDERS: dict[str, Contender] = {
    "resident": HistBoost(BEST_FIRST, "resident"),
    "xgboost.spark": XGBoostSpark(BEST_FIRST),
    "lightgbm": LightGBM(BEST_FIRST),
    "xgboost": XGBoost(BEST_FIRST),
    "jobs": HistBoost(DEPTH_SIX, "jobs"),
    "mllib": MLlib(DEPTH_SIX),
}
OURS = [name for name, contender in CONTENDERS.items() if isinstance(contender, HistBoost)]
