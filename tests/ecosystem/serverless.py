"""A Connect client whose session refuses what Databricks' serverless compute does, and more."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from pyspark.errors import AnalysisException
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from spark_hist_boost import (
    FetchPushLogisticRegression,
    FitError,
    HistBoostClassifier,
    HistBoostEvaluator,
    HistBoostRegressor,
    InputError,
    ps,
)
from tests.frames import same_trees

TREES = {"featuresCols": ["x", "word", "time"], "maxIter": 2, "maxLeaves": 4}
ZONE = "Asia/Tokyo"


def refuse(*_, **__):
    raise AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] It is not supported.")


def restrict(spark):
    frame, conf = type(spark.range(1)), type(spark.conf)
    for name in "persist", "unpersist", "cache", "checkpoint", "localCheckpoint":
        setattr(frame, name, refuse)
    for name in "addTag", "removeTag", "interruptTag":
        setattr(type(spark), name, refuse)
    get = conf.get  # PySpark's own `collect` reads a key of `spark.sql.execution`.
    conf.get = lambda self, key, *rest: (get if ".execution." in key else refuse)(self, key, *rest)
    conf.set = conf.unset = refuse


def rows_on(spark, log):
    """Return rows that add a byte to the file `log` whenever they are computed."""

    def counted(batches):
        with open(log, "a") as file:
            file.write(".")
        yield from batches

    ids = spark.range(0, 600, 1, 1).mapInArrow(counted, "id long")
    columns = "sin(id) as x", "string(id % 7) as word", "timestamp_seconds(id * 977 % 600) as time"
    return ids.selectExpr(*columns, "id % 3 as key", "sin(id) + id % 7 % 3 > 1 as label")


def results(rows):
    """Return what logistic regression, the evaluator and the parameter server make of the rows."""
    linear = FetchPushLogisticRegression(featuresCols=["x"], maxIter=2).fit(rows)
    server = ps.ParameterServer({"counts": ps.Vector(3, "long")}, maxIter=1)
    server.run(rows, lambda batch, servers: servers.push("counts", batch.key, 1))
    auc = HistBoostEvaluator().evaluate(linear.transform(rows))
    return [linear.intercept, auc, *server.collect()["counts"]]


def as_a_restricted_client(port):
    spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
    spark.conf.set("spark.sql.session.timeZone", ZONE)
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        rows = rows_on(spark, file.name)
        trees, others = HistBoostClassifier(**TREES).fit(rows), results(rows)
        restrict(spark)
        for params in {}, {"execution": "jobs", "numWorkers": 2}:
            log.write_text("")
            model = HistBoostClassifier(**TREES, **params).fit(rows)
            assert same_trees(model, trees)
            # The rows are read for the statistics and the blocks, and off the driver for the hours.
            assert log.read_text() == ("..." if params else "..")
        assert model._schema.time_zone == ZONE
        assert results(rows) == pytest.approx(others, rel=1e-12)
    draw = sql.udf(lambda: np.random.default_rng().random(), "double", useArrow=False)
    changing = spark.range(0, 200, 1, 1).select(draw.asNondeterministic()().alias("x"), "id")
    with pytest.raises(FitError, match="not deterministic"):
        HistBoostRegressor(featuresCols=["x"], labelCol="id", maxIter=1).fit(changing)
    scored = changing.select(
        array_to_vector(sql.array(1 - changing.x, "x")).alias("probability"),
        (changing.id % 2).alias("label"),
    )
    with pytest.raises(InputError, match="not deterministic"):
        HistBoostEvaluator().evaluate(scored)
