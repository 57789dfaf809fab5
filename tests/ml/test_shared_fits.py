"""A grid of param maps reads and bins its rows once."""

from collections import Counter

import pytest
from pyspark.sql import functions as sql

from spark_hist_boost import HistBoostClassifier, InputError
from spark_hist_boost.ml import fitting
from tests.frames import same_trees, sample_frame


def cached(spark):
    return len(spark.sparkContext._jsc.getPersistentRDDs())


@pytest.mark.parametrize(
    "execution", ["driver", "resident", pytest.param("jobs", marks=pytest.mark.slow)]
)
def test_a_grid_reads_and_bins_once(spark, monkeypatch, execution):
    rows, before = sample_frame(spark), cached(spark)
    read, calls = spark.sparkContext.accumulator(0), Counter()

    def counted(label):
        read.add(1)
        return label

    def find_bins(*arguments, original=fitting.find_bins, **named):
        calls["bins"] += 1
        return original(*arguments, **named)

    monkeypatch.setattr(fitting, "find_bins", find_bins)
    estimator = HistBoostClassifier(maxIter=2, maxLeaves=4, execution=execution, numWorkers=2)
    grid = [{estimator.maxLeaves: 3}, {estimator.subsamplingRate: 0.5}, {estimator.stepSize: 1.0}]
    label = sql.udf(counted, "double", useArrow=False)("label")
    models = estimator.fit(rows.withColumn("label", label), grid)
    assert (read.value, calls["bins"], cached(spark)) == (600, 1, before)
    for model, params in zip(models, grid, strict=True):
        assert same_trees(model, estimator.fit(rows, params | {estimator.execution: "driver"}))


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
