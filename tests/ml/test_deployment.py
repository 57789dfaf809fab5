"""Fitted and imported models give `transform`'s answers as SQL and as ONNX.

`tests/serving/formats/` probes the edges, with models that are built for it.
"""

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from pyspark.ml import Pipeline
from pyspark.ml.feature import StringIndexer, VectorAssembler

from spark_hist_boost import HistBoostClassifier, HistBoostRegressionModel
from tests.frames import column
from tests.serving.formats.cases import assert_same
from tests.serving.formats.test_onnx import score


def test_a_forest_follows_the_stages_of_its_pipeline(spark):
    rows = spark.range(300).selectExpr(
        "float(id / 7) as x", "string(id % 5) as shop", "(id div 100 + id % 5) % 3 as label"
    )
    indexer = StringIndexer(inputCol="shop", outputCol="code")
    assembler = VectorAssembler(inputCols=["x", "code"], outputCol="features")
    forest = HistBoostClassifier(boostingType="rf", subsamplingRate=0.7, maxIter=3)
    pipeline = Pipeline(stages=[indexer, assembler, forest]).fit(rows)
    expected = column(pipeline.transform(rows), "probability")
    pipeline.stages[-1] = pipeline.stages[-1].toSQLTransformer()
    assert len(np.unique(expected, axis=0)) > 3
    np.testing.assert_allclose(column(pipeline.transform(rows), "probability"), expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["LightGBM", "XGBoost"])
def test_an_imported_model_keeps_its_categories_and_its_missing_value(library):
    rng = np.random.default_rng(0)
    towns, x = rng.choice(["Bern", "BERN", "Genf", "Chur"], 500), rng.integers(-3, 4, 500) / 3
    rows, labels = pd.DataFrame({"town": towns, "x": x}), (towns == "Bern") + x + 5 * (x == 0)
    theirs = {
        "LightGBM": lightgbm.LGBMRegressor(zero_as_missing=True, verbose=-1),
        "XGBoost": xgboost.XGBRegressor(missing=0.0, enable_categorical=True),
    }[library].set_params(n_estimators=5, n_jobs=1)
    theirs.fit(rows.astype({"town": "category"}), labels)
    model = getattr(HistBoostRegressionModel, f"from{library}")(theirs)
    rows.loc[:50, "town"] = "bern"
    assert_same(score(model.toONNX(), pa.table(rows)), model.scoreLocal(rows))
