"""Spark 3.5's batches, in a JVM where Arrow's largest buffer has 16 MB in place of 2 GiB."""

import os

import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier, ps
from spark_hist_boost.spark import batches, dataset
from tests.frames import same_trees
from tests.processes import run_apart

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not batches.COUNTS_ONLY_ROWS, reason="Spark 4 ends a batch by its bytes"),
]

BATCH_ROWS, WIDTH = 100_000, 100


def with_small_buffers():
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    spark = builder.config(batches._BATCH_ROWS, BATCH_ROWS).getOrCreate()
    batches._BATCH_BYTES, batches._MOST_BATCH_BYTES, dataset._CELLS_PER_BATCH = 1 << 21, 1 << 22, 1
    dataset.CachedRows._spilling_partitions = lambda _: 0
    values = f"transform(sequence(1, {WIDTH}), slot -> sin(id * slot))"
    rows = spark.range(0, 30_000, 1, 1).selectExpr(f"{values} as features", "sin(id) > 0 as label")
    with pytest.raises(Exception, match="OversizedAllocation"):
        rows.mapInArrow(lambda given: given, rows.schema).count()

    trees = [
        HistBoostClassifier(maxIter=1, maxLeaves=3, execution=execution, numWorkers=2).fit(rows)
        for execution in ("driver", "jobs", "resident")
    ]
    assert all(same_trees(model, trees[0]) for model in trees[1:])
    # This fit's blocks are as large as its rows.
    linear = FetchPushLogisticRegression(maxIter=1, execution="jobs", numWorkers=1).fit(rows)
    assert linear.summary.numRows == 30_000
    score_long_and_short_rows(trees[0], rows)
    read_rows_that_grow(spark)
    assert batches.batch_rows(spark) == BATCH_ROWS
    assert SparkSession.getActiveSession()._jsparkSession == spark._jsparkSession


def score_long_and_short_rows(model, rows):
    dense = rows.select(array_to_vector("features").alias("features"))
    short = [(Vectors.sparse(WIDTH, {0: value}),) for value in (-0.5, 0.5)]
    mixed = dense.union(rows.sparkSession.createDataFrame(short, dense.schema))
    for frame in mixed.coalesce(1), dense.limit(3):
        scored = model.transform(frame).collect()
        expected = model.scoreLocal([row.features for row in scored])
        assert [list(row.probability) for row in scored] == expected["probability"].tolist()
        assert [row.prediction for row in scored] == expected["prediction"].tolist()


def read_rows_that_grow(spark):
    """The first rows, which decide the size of a batch, are far shorter than the rest."""
    batches._BATCH_BYTES = 1 << 23
    rows = spark.range(0, 40_000, 1, 1).selectExpr("repeat('x', if(id < 100, 0, 500)) as text")
    server = ps.ParameterServer({"letters": ps.Vector(1, "long")}, maxIter=1, batchSize=10_000)
    server.run(rows, lambda batch, servers: servers.push("letters", [0], sum(map(len, batch.text))))
    assert server.collect()["letters"].tolist() == [39_900 * 500]


def test_no_batch_outgrows_arrows_buffers():
    options = f"{os.environ['JAVA_TOOL_OPTIONS']} -Darrow.vector.max_allocation_bytes={1 << 24}"
    run_apart(with_small_buffers, JAVA_TOOL_OPTIONS=options)
