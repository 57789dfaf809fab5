"""`fitMultiple`: a grid of param maps reads and bins its rows once."""

from collections import Counter

import numpy as np
import pytest
from pyspark.sql import functions as sql

from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier, InputError
from spark_hist_boost.trees.train import fitting
from tests.frames import frame, halves, same_trees, sample_frame, vector_rows
from tests.linear.local import linear_sample

SMALL = {"maxIter": 2, "maxLeaves": 4, "numWorkers": 2}
GRID = [{"maxLeaves": 3}, {"subsamplingRate": 0.5}, {"stepSize": 1.0}]


def cached(spark):
    return len(spark.sparkContext._jsc.getPersistentRDDs())


def with_counted_reads(rows):
    """Return the same rows, and an accumulator of how many of them Spark has computed."""
    read = rows.sparkSession.sparkContext.accumulator(0)

    def counted(label):
        read.add(1)
        return label

    return rows.withColumn("label", sql.udf(counted, "double", useArrow=False)("label")), read


def param_maps(estimator, grid):
    return [{estimator.getParam(name): value for name, value in one.items()} for one in grid]


@pytest.fixture(scope="module")
def separate_fits(spark):
    rows = sample_frame(spark)
    return [HistBoostClassifier(**SMALL | one, execution="driver").fit(rows) for one in GRID]


@pytest.mark.parametrize(
    "execution", ["driver", "resident", pytest.param("jobs", marks=pytest.mark.slow)]
)
def test_a_grid_reads_and_bins_once(spark, separate_fits, monkeypatch, execution):
    rows, read = with_counted_reads(sample_frame(spark))
    before, calls = cached(spark), Counter()

    def find_bins(*arguments, original=fitting.find_bins, **named):
        calls["bins"] += 1
        return original(*arguments, **named)

    monkeypatch.setattr(fitting, "find_bins", find_bins)
    estimator = HistBoostClassifier(**SMALL, execution=execution)
    models = estimator.fit(rows, param_maps(estimator, GRID))
    assert (read.value, calls["bins"], cached(spark)) == (600, 1, before)
    for model, expected in zip(models, separate_fits, strict=True):
        assert same_trees(model, expected)


@pytest.mark.parametrize("execution", ["driver", pytest.param("resident", marks=pytest.mark.slow)])
def test_a_grid_of_logistic_regressions_reads_once(spark, execution):
    rows, before = frame(spark, halves(vector_rows(*linear_sample(200, 6)))), cached(spark)
    counted, read = with_counted_reads(rows)
    estimator = FetchPushLogisticRegression(maxIter=3, numWorkers=2, execution=execution)
    grid = param_maps(estimator, [{"regParam": 0.1}, {"fitIntercept": False}, {"solver": "sgd"}])
    models = estimator.fit(counted, grid)
    assert (read.value, cached(spark)) == (200, before)
    for model, params in zip(models, grid, strict=True):
        np.testing.assert_array_equal(model.coefficients, estimator.fit(rows, params).coefficients)


@pytest.mark.slow
def test_maps_that_need_other_bins_or_columns_get_them(spark):
    rows = sample_frame(spark).withColumn("weight", sql.col("label") + 1)
    estimator = HistBoostClassifier(maxIter=1, execution="resident")
    grid = [{}, {estimator.maxBins: 4}, {estimator.splitMethod: "exact"}]
    grid.append({estimator.weightCol: "weight"})
    for model, params in zip(estimator.fit(rows, grid), grid, strict=True):
        assert same_trees(model, estimator.fit(rows, params | {estimator.execution: "driver"}))


def test_a_failed_fit_releases_what_was_shared(spark):
    estimator, before = HistBoostClassifier(maxIter=1), cached(spark)
    with pytest.raises(InputError, match="monotoneConstraints has 1 values"):
        estimator.fit(sample_frame(spark), [{}, {estimator.monotoneConstraints: [1]}, {}])
    assert cached(spark) == before
