"""Fit on one part of a data set and predict the other, with our estimators and with LightGBM.

Both return the held-out labels and their predictions: a row of class probabilities, or a value.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lightgbm import LGBMClassifier, LGBMRegressor
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import SparseVector
from pyspark.sql import DataFrame
from pyspark.sql.functions import col

import spark_hist_boost
from benchmarks import CORES
from benchmarks.datasets import Dataset
from benchmarks.session import local_spark
from benchmarks.settings import BEST_FIRST

Predictions = tuple[np.ndarray, np.ndarray]


def predict_with_ours(train: Dataset, test: Dataset) -> Predictions:
    with TemporaryDirectory() as scratch:
        model = _our_estimator(train).fit(_to_spark(train, Path(scratch, "train")))
        scored = model.transform(_to_spark(test, Path(scratch, "test")))
        output = vector_to_array(col("probability")) if train.classes else col("prediction")
        table = scored.select("label", output.alias("output")).toArrow()
    return table["label"].to_numpy(), np.array(table["output"].to_pylist())


def predict_with_lightgbm(train: Dataset, test: Dataset) -> Predictions:
    estimator = LGBMClassifier if train.classes else LGBMRegressor
    model = estimator(n_jobs=CORES, **BEST_FIRST.for_lightgbm())
    model.fit(_with_pandas_categories(train).features, train.labels)
    predict = model.predict_proba if train.classes else model.predict
    return test.labels, predict(_with_pandas_categories(test).features)


def _our_estimator(data: Dataset) -> Any:
    params = BEST_FIRST.for_hist_boost()
    if not data.is_sparse:
        params["featuresCols"] = list(data.features)
        params["categoricalFeatures"] = list(data.coded_categories)
    if data.classes:
        return spark_hist_boost.HistBoostClassifier(**params)
    return spark_hist_boost.HistBoostRegressor(**params)


def _to_spark(data: Dataset, path: Path) -> DataFrame:
    spark = local_spark()
    if data.is_sparse:
        vectors = [SparseVector(row.shape[1], row.indices, row.data) for row in data.features]
        rows = list(zip(vectors, data.labels.tolist(), strict=True))
        return spark.createDataFrame(rows, ["features", "label"])
    # Through a file: a large table would otherwise travel inside every task.
    table = pa.Table.from_pandas(data.features.assign(label=data.labels), preserve_index=False)
    pq.write_table(table, path, row_group_size=100_000)
    return spark.read.parquet(str(path))


def _with_pandas_categories(data: Dataset) -> Dataset:
    """LightGBM splits by category on the columns of this dtype."""
    if data.is_sparse:
        return data
    columns = [*data.features.select_dtypes("object"), *data.coded_categories]
    return replace(data, features=data.features.astype(dict.fromkeys(columns, "category")))
