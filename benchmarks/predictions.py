"""Fit on one part of a data set and predict the other, with our estimators and with the peers.

Each library gets the columns of categories in its own way, and no setting but those passed in.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import SparseVector
from pyspark.sql import DataFrame
from pyspark.sql.functions import col

import spark_hist_boost
from benchmarks import CORES
from benchmarks.datasets import Dataset
from benchmarks.session import local_spark

OURS = "ours"


class Predicted(NamedTuple):
    predictions: np.ndarray  # for each held-out row, a row of class probabilities, or a value
    seconds: float  # of the fit


def with_ours(
    train: Dataset,
    test: Dataset,
    vector: str = "",
    held_out: np.ndarray | None = None,
    **params: Any,
) -> Predicted:
    """Return the output `vector` if one is named. `held_out` marks validation rows in `train`."""
    vector = vector or ("probability" if train.classes else "")
    if not train.is_sparse:
        params["featuresCols"] = list(train.features)
        params["categoricalFeatures"] = list(train.coded_categories)
    if held_out is not None:
        train = replace(train, features=train.features.assign(held=held_out))
        params["validationIndicatorCol"] = "held"
    estimator = getattr(spark_hist_boost, f"HistBoost{_kind(train)}")(**params)
    with TemporaryDirectory() as scratch:
        rows, started = _to_spark(train, Path(scratch, "train")), time.monotonic()
        model = estimator.fit(rows)
        seconds = time.monotonic() - started
        scored = model.transform(_to_spark(test, Path(scratch, "test")))
        output = vector_to_array(col(vector)) if vector else col("prediction")
        table = scored.select("row", output.alias("output")).toArrow().sort_by("row")
    return Predicted(np.array(table["output"].to_pylist()), seconds)


def with_lightgbm(train: Dataset, test: Dataset, **params: Any) -> Predicted:
    import lightgbm

    model = getattr(lightgbm, f"LGBM{_kind(train)}")(**{"n_jobs": CORES, "verbosity": -1} | params)
    sizes = {} if train.groups is None else {"group": np.unique_counts(train.groups).counts}
    return _fit_and_predict(model, train, *_with_pandas_categories(train, test), **sizes)


def with_xgboost(train: Dataset, test: Dataset) -> Predicted:
    import xgboost

    model = getattr(xgboost, f"XGB{_kind(train)}")(n_jobs=CORES, enable_categorical=True)
    queries = {} if train.groups is None else {"qid": train.groups}
    return _fit_and_predict(model, train, *_with_pandas_categories(train, test), **queries)


def with_catboost(train: Dataset, test: Dataset) -> Predicted:
    import catboost

    quiet = {"verbose": False, "allow_writing_files": False}
    model = getattr(catboost, f"CatBoost{_kind(train)}")(thread_count=CORES, **quiet)
    as_text = dict.fromkeys(train.categorical, str)
    features = (
        part.features.astype(as_text) if as_text else part.features for part in (train, test)
    )
    queries = {} if train.groups is None else {"group_id": train.groups}
    return _fit_and_predict(model, train, *features, cat_features=train.categorical, **queries)


LIBRARIES: dict[str, Callable[[Dataset, Dataset], Predicted]] = {
    OURS: with_ours,
    "CatBoost": with_catboost,
    "LightGBM": with_lightgbm,
    "XGBoost": with_xgboost,
}


def _kind(data: Dataset) -> str:
    return "Ranker" if data.groups is not None else "Classifier" if data.classes else "Regressor"


def _fit_and_predict(model: Any, train: Dataset, seen: Any, new: Any, **options: Any) -> Predicted:
    started = time.monotonic()
    model.fit(seen, train.labels, **options)
    seconds = time.monotonic() - started
    return Predicted((model.predict_proba if train.classes else model.predict)(new), seconds)


def _to_spark(data: Dataset, path: Path) -> DataFrame:
    spark = local_spark()
    columns = {"label": data.labels, "row": np.arange(len(data.labels))}
    columns |= {} if data.groups is None else {"group": data.groups}
    if data.is_sparse:
        vectors = [SparseVector(row.shape[1], row.indices, row.data) for row in data.features]
        rows = list(zip(vectors, *(column.tolist() for column in columns.values()), strict=True))
        return spark.createDataFrame(rows, ["features", *columns])
    # Through a file: a large table would otherwise travel inside every task.
    table = pa.Table.from_pandas(data.features.assign(**columns), preserve_index=False)
    pq.write_table(table, path, row_group_size=100_000)
    return spark.read.parquet(str(path))


def _with_pandas_categories(train: Dataset, test: Dataset) -> tuple[Any, Any]:
    """Return both parts' features, with the categories of training as pandas' categories."""
    if train.is_sparse:
        return train.features, test.features
    seen = train.features.astype(dict.fromkeys(train.categorical, "category"))
    for name in train.coded_categories:  # XGBoost takes no categories that are floats.
        seen[name] = seen[name].cat.rename_categories(int)
    return seen, test.features.astype({name: seen[name].dtype for name in train.categorical})
