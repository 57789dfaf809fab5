"""Fit on one part of a data set and predict the other, with our estimators and with LightGBM.

Both return, for each held-out row, a row of class probabilities, or a value.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lightgbm import LGBMClassifier, LGBMRanker, LGBMRegressor
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import SparseVector
from pyspark.sql import DataFrame
from pyspark.sql.functions import col

import spark_hist_boost
from benchmarks import CORES
from benchmarks.datasets import Dataset
from benchmarks.objectives import Objective
from benchmarks.session import local_spark
from benchmarks.settings import BEST_FIRST


def predict_with_ours(objective: Objective, train: Dataset, test: Dataset, seed: int) -> np.ndarray:
    with TemporaryDirectory() as scratch:
        estimator = _our_estimator(train).setParams(seed=seed, **objective.ours)
        model = estimator.fit(_to_spark(train, Path(scratch, "train")))
        scored = model.transform(_to_spark(test, Path(scratch, "test")))
        output = vector_to_array(col("probability")) if train.classes else col("prediction")
        table = scored.select("row", output.alias("output")).toArrow().sort_by("row")
    return np.array(table["output"].to_pylist())


def predict_with_lightgbm(
    objective: Objective, train: Dataset, test: Dataset, seed: int
) -> np.ndarray:
    estimator: Any = LGBMClassifier if train.classes else LGBMRegressor
    queries = {}
    if train.groups is not None:
        estimator, queries = LGBMRanker, {"group": np.unique(train.groups, return_counts=True)[1]}
    params = BEST_FIRST.for_lightgbm() | objective.lightgbm
    model = estimator(n_jobs=CORES, bagging_seed=seed, feature_fraction_seed=seed, **params)
    model.fit(_with_pandas_categories(train).features, train.labels, **queries)
    predict = model.predict_proba if train.classes else model.predict
    return predict(_with_pandas_categories(test).features)


def _our_estimator(data: Dataset) -> Any:
    params = BEST_FIRST.for_hist_boost()
    if not data.is_sparse:
        params["featuresCols"] = list(data.features)
        params["categoricalFeatures"] = list(data.coded_categories)
    if data.groups is not None:
        return spark_hist_boost.HistBoostRanker(**params)
    if data.classes:
        return spark_hist_boost.HistBoostClassifier(**params)
    return spark_hist_boost.HistBoostRegressor(**params)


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


def _with_pandas_categories(data: Dataset) -> Dataset:
    """LightGBM splits by category on the columns of this dtype."""
    if data.is_sparse:
        return data
    columns = [*data.features.select_dtypes("object"), *data.coded_categories]
    return replace(data, features=data.features.astype(dict.fromkeys(columns, "category")))
