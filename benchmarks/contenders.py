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
from benchmarks.frames import cached_columns, cached_vectors
from benchmarks.session import local_spark
from benchmarks.settings import Settings
from benchmarks.workloads import WIDTH, held_out_folder

Arrays = tuple[Any, np.ndarray]  # the first may be a sparse matrix or a pandas DataFrame


class Contender(ABC):
    scale = 1.0  # the share of the workload's rows that it trains on
    warms_up_in_full = False  # whether its first fit is the same as the timed one

    def __init__(self, workload: str, settings: Settings) -> None:
        self.workload, self.settings = workload, settings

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
        return cached_vectors(folder, WIDTH.get(self.workload, 0))

    def transform(self, model: Any, data: DataFrame) -> None:
        model.transform(data).write.format("noop").mode("overwrite").save()

    def labels_and_probabilities(self, model: Any, data: DataFrame) -> Arrays:
        positive = vector_to_array(col("probability"))[1].alias("positive")
        scored = model.transform(data).select("label", positive).toArrow()
        return scored["label"].to_numpy(), scored["positive"].to_numpy()


class HistBoost(OnSpark):
    def __init__(self, workload: str, settings: Settings, execution: str, **params: Any) -> None:
        super().__init__(workload, settings)
        workers = {} if execution == "auto" else {"numWorkers": CORES}
        self.execution, self._params = execution, workers | params

    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from spark_hist_boost import HistBoostClassifier

        params = settings.for_hist_boost() | self._params
        if "features" not in data.columns:
            params["featuresCols"] = data.drop("label").columns
        model = HistBoostClassifier(execution=self.execution, **params).fit(data)
        if self.execution != "auto" and list(model.summary.transports) != [self.execution]:
            raise RuntimeError(f"asked for {self.execution}, ran on {model.summary.transports}")
        return model

    def summary(self, model: Any) -> dict[str, Any]:
        return _our_summary(model)


class OnColumns(HistBoost):
    def load(self, folder: Path) -> DataFrame:
        return cached_columns(folder)


class Small(HistBoost):
    scale = 0.005


class FewRows(HistBoost):
    scale = 0.01


class Cold(HistBoost):
    warms_up_in_full = True


class Crowded(HistBoost):
    """Twice as many workers as cores, as in a container that gets less CPU than it sees."""

    def __init__(self, workload: str, settings: Settings) -> None:
        super().__init__(workload, settings, "resident", numWorkers=2 * CORES)

    def load(self, folder: Path) -> DataFrame:
        local_spark(f"local[{2 * CORES}]")
        return super().load(folder)


class Exact(HistBoost):
    scale = 0.25

    def __init__(self, workload: str, settings: Settings) -> None:
        super().__init__(workload, settings, "resident", splitMethod="exact")


class Tenfold(HistBoost):
    scale = 10.0

    def transform(self, model: Any, data: DataFrame) -> None:
        """Not timed."""


class XGBoostSpark(OnSpark):
    """Its tracker listens on `spark.driver.host`; its workers' ports have no address setting."""

    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from xgboost.spark import SparkXGBClassifier

        params = settings.for_xgboost()
        return SparkXGBClassifier(num_workers=CORES, verbose=False, **params).fit(data)


class SmallXGBoostSpark(XGBoostSpark):
    scale = Small.scale


class MLlib(OnSpark):
    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from pyspark.ml.classification import GBTClassifier

        return GBTClassifier(**settings.for_mllib()).fit(data)


class Native(Contender):
    def load(self, folder: Path) -> Arrays:
        table = pq.read_table(folder)
        features = table.drop_columns("label").to_pandas(strings_to_categorical=True)
        has_text = "category" in list(features.dtypes.astype(str))
        return features if has_text else np.ascontiguousarray(features), table["label"].to_numpy()

    def transform(self, model: Any, data: Arrays) -> None:
        self.labels_and_probabilities(model, data)

    def labels_and_probabilities(self, model: Any, data: Arrays) -> Arrays:
        features, labels = data
        return labels, model.predict_proba(features)[:, 1]


class LightGBM(Native):
    def fit(self, data: Arrays, settings: Settings) -> Any:
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_jobs=CORES, **settings.for_lightgbm()).fit(*data)


class FewRowsLightGBM(LightGBM):
    scale = FewRows.scale


class QuantisedLightGBM(Native):
    def fit(self, data: Arrays, settings: Settings) -> Any:
        from lightgbm import LGBMClassifier

        params = settings.for_lightgbm()
        return LGBMClassifier(n_jobs=CORES, use_quantized_grad=True, **params).fit(*data)


class XGBoost(Native):
    def fit(self, data: Arrays, settings: Settings) -> Any:
        from xgboost import XGBClassifier

        params = settings.for_xgboost()
        return XGBClassifier(n_jobs=CORES, enable_categorical=True, **params).fit(*data)


class XGBoostExact(Native):
    scale = Exact.scale

    def fit(self, data: Arrays, settings: Settings) -> Any:
        from xgboost import XGBClassifier

        by_level = {"tree_method": "exact", "grow_policy": "depthwise", "max_leaves": 0}
        return XGBClassifier(n_jobs=CORES, **settings.for_xgboost() | by_level).fit(*data)


class SparseNative(Native):
    def load(self, folder: Path) -> Arrays:
        from scipy.sparse import csr_matrix

        table = pq.read_table(folder).combine_chunks()
        indices, values = (table[name].chunk(0) for name in ("indices", "values"))
        arrays = (
            part.to_numpy() for part in (values.flatten(), indices.flatten(), indices.offsets)
        )
        return csr_matrix(tuple(arrays), (len(table), WIDTH[self.workload])), table[
            "label"
        ].to_numpy()


class LightGBMByColumn(SparseNative):
    def fit(self, data: Arrays, settings: Settings) -> Any:
        from lightgbm import LGBMClassifier

        params = settings.for_lightgbm()
        return LGBMClassifier(n_jobs=CORES, force_col_wise=True, **params).fit(*data)


class XGBoostOnUsableColumns(SparseNative, XGBoost):
    """It runs out of memory on all columns, so those that cannot split are removed, untimed."""

    def load(self, folder: Path) -> Arrays:
        features, labels = super().load(folder)
        if folder != held_out_folder(self.workload):
            self._usable = np.flatnonzero(features.getnnz(axis=0) >= self.settings.min_rows)
        return features[:, self._usable], labels

    def transform(self, model: Any, data: Arrays) -> None:
        """Not timed: on millions of columns, XGBoost takes over ten minutes."""


class FetchPush(OnSpark):
    def __init__(self, workload: str, **params: Any) -> None:
        super().__init__(workload, Settings())
        self._params: dict[str, Any] = params | {"regParam": 0.01}

    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from spark_hist_boost import FetchPushLogisticRegression

        return FetchPushLogisticRegression(maxIter=settings.trees, **self._params).fit(data)

    def summary(self, model: Any) -> dict[str, Any]:
        return _our_summary(model) | {"iterations": model.summary.totalIterations}


class Widened(FetchPush):
    """The same rows, declared a hundred times as wide."""

    def load(self, folder: Path) -> DataFrame:
        return cached_vectors(folder, 100 * WIDTH[self.workload])


class MLlibLogistic(FetchPush):
    def fit(self, data: DataFrame, settings: Settings) -> Any:
        from pyspark.ml.classification import LogisticRegression

        return LogisticRegression(maxIter=settings.trees, **self._params).fit(data)

    def summary(self, model: Any) -> dict[str, Any]:
        history = model.summary.objectiveHistory
        return {"objective": history[-1], "iterations": len(history) - 1}

    def transform(self, model: Any, data: DataFrame) -> None:
        """Not timed: on millions of columns, MLlib takes over five minutes."""


def _our_summary(model: Any) -> dict[str, Any]:
    names = ("rounds", "bytesMoved", "bytesToDriver", "secondsByPhase")
    summary = {name: getattr(model.summary, name) for name in names}
    seconds = sum(summary["secondsByPhase"].values())
    return summary | {"objective": model.summary.objectiveHistory[-1], "seconds": seconds}
