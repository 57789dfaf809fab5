"""A saved pipeline scores without Spark as its own `transform` does."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors

from spark_hist_boost import FetchPushLogisticRegression, HistBoostRegressor, InputError, serving

pytestmark = pytest.mark.slow

TYPES = "id int, shop string, size int, price float, x double, floor int, label string, y double"
SMALL = {"maxIter": 6, "stepSize": 0.5, "minInstancesPerNode": 2, "minInstancesPerCategory": 2}
INVALID = [{"shop": "new"}, {"shop": "A"}, {"shop": None}, {"size": 8}, {"size": None}]
INVALID += [{"price": 0.7}, {"x": None}, {"x": float("nan")}, {"floor": None}]


def shops(changes=()):
    rows = [
        {"id": n, "shop": "abcé"[n % 4], "size": n % 3 * 10**7, "price": [0.1, 2.0][n % 7 // 4]}
        | {"x": n % 11 / 2, "floor": n % 5 % 3, "label": "yn"[n % 4 < n % 3 + n % 7 // 4]}
        | {"y": n % 4 * 3.0 + n % 3 * 2 + n % 11 + n % 5 % 3 - n % 7 // 4}
        for n in range(120)
    ]
    return [row | change for row, change in zip(rows, changes, strict=False)] + rows[len(changes) :]


def fitted(spark, mode, drop_last, estimator):
    names = ["shop", "size", "price"]
    indexer = StringIndexer(
        inputCols=names, outputCols=[f"{n}I" for n in names], handleInvalid=mode
    )
    encoder = OneHotEncoder(inputCols=["shopI", "floor"], outputCols=["shopV", "floorV"])
    encoder.setParams(dropLast=drop_last, handleInvalid="keep" if mode == "keep" else "error")
    inputs = ["shopV", "x", "SIZEi", "floorV", "priceI"]
    stages = [
        StringIndexer(inputCol="label", outputCol="class"),
        Pipeline(stages=[indexer, encoder]),
        VectorAssembler(inputCols=inputs, outputCol="features", handleInvalid=mode),
        estimator,
    ]
    return Pipeline(stages=stages).fit(spark.createDataFrame(shops(), TYPES).coalesce(1))


def saved(pipeline, folder):
    pipeline.save(str(folder / "pipeline"))
    return serving.load(folder / "pipeline")


def assert_as_in_spark(spark, pipeline, scorer, rows, output="prediction", types=TYPES):
    """Compare frames and single rows, which have no label. Return the ids that Spark kept."""
    scored = pipeline.transform(spark.createDataFrame(rows, types).drop("label").coalesce(1))
    ids, expected = map(np.array, zip(*scored.select("id", output).collect(), strict=True))
    assert len(np.unique(expected)) > 10
    rows = [{name: cell for name, cell in row.items() if name != "label"} for row in rows]
    for given in rows, pd.DataFrame(rows):
        found = scorer.score(given)
        np.testing.assert_array_equal(found[output], expected)
        np.testing.assert_array_equal(found.get("row", range(len(rows))), ids)
    np.testing.assert_array_equal(np.concatenate([scorer.score(r)[output] for r in rows]), expected)
    return ids.tolist()


@pytest.mark.parametrize(("mode", "drop_last"), [("keep", False), ("skip", True)])
def test_invalid_values_are_kept_or_skipped(spark, tmp_path, mode, drop_last):
    pipeline = fitted(spark, mode, drop_last, HistBoostRegressor(labelCol="y", **SMALL))
    rows = shops(INVALID + [{"floor": 7}, {"floor": -1}] * (mode == "keep"))
    scorer = saved(pipeline, tmp_path)
    ids = assert_as_in_spark(spark, pipeline, scorer, rows)
    assert ids == list(range(len(INVALID) if mode == "skip" else 0, len(rows)))
    assert scorer._score_plain(rows[-1]) is not None


def test_invalid_values_are_refused_by_column(spark, tmp_path):
    estimator = FetchPushLogisticRegression(labelCol="class", regParam=0.1, maxIter=5)
    pipeline = fitted(spark, "error", True, estimator)
    scorer = saved(pipeline, tmp_path)
    assert_as_in_spark(spark, pipeline, scorer, shops(), "probability")
    for change in [*INVALID, {"floor": 3}]:
        with pytest.raises(InputError, match=f"^Column '{next(iter(change))}V?' has .*='error'"):
            scorer.score(shops([change])[0])
    with pytest.raises(InputError, match="lacks the columns 'size', 'price'"):
        scorer.score({"shop": "a", "x": 1, "floor": 0})


def test_stages_that_were_fitted_anew_are_matched_by_name_and_value(spark, tmp_path):
    rows = [row | {"v": Vectors.sparse(2, {1: row["floor"]})} for row in shops()]
    frame = spark.createDataFrame(rows).coalesce(1)

    def stages(order, *inputs):
        indexer = StringIndexer(inputCol="shop", outputCol="code", stringOrderType=order)
        return [indexer.fit(frame), VectorAssembler(inputCols=list(inputs), outputCol="joined")]

    trees = HistBoostRegressor(featuresCols=["joined", "v", "size"], labelCol="y", **SMALL)
    model = trees.fit(PipelineModel(stages("alphabetAsc", "code", "x")).transform(frame))
    pipeline = PipelineModel([*stages("alphabetDesc", "x", "code"), model])
    assert_as_in_spark(spark, pipeline, saved(pipeline, tmp_path), rows, types=frame.schema)
