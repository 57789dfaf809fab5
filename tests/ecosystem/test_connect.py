import json
import logging.handlers
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql import SparkSession

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassificationModel,
    HistBoostClassifier,
    HistBoostEvaluator,
    InputError,
)
from spark_hist_boost.progress import logger
from spark_hist_boost.spark import monitor
from tests.ecosystem.serverless import as_a_restricted_client
from tests.frames import same_trees
from tests.processes import run_apart
from tests.spark.faults import as_phase_begins, eventually

pytestmark = pytest.mark.slow

COLUMNS = "sin(id) as x", "string(id % 7) as word", "sin(id) + id % 7 % 3 > 1 as label"
PARAMS = {"featuresCols": ["x", "word"], "maxIter": 3, "maxLeaves": 4, "subsamplingRate": 0.8}


def rows_on(spark):
    return spark.range(0, 3000, 1, 10).selectExpr(*COLUMNS)


def linear_on(spark, execution):
    params = {"featuresCols": ["x"], "maxIter": 3, "execution": execution, "numWorkers": 2}
    return FetchPushLogisticRegression(**params).fit(rows_on(spark))


def over_connect(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    conf = {"binding.address": "127.0.0.1", "binding.port": port}
    server = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    server.config(map={f"spark.connect.grpc.{key}": value for key, value in conf.items()})
    server.config("spark.plugins", "org.apache.spark.sql.connect.SparkConnectPlugin").getOrCreate()
    run_apart(as_a_client, folder, port)
    run_apart(as_a_restricted_client, port)


def interrupt_and_queue(spark, rows):
    """A fit says that it waits while another holds the slots, and Ctrl-C frees those."""
    logger.addHandler(heard := logging.handlers.BufferingHandler(1000))
    monitor._POLL_SECONDS = 0.5

    def has_waited():
        return any("none is free" in record.getMessage() for record in heard.buffer)

    def queue_then_interrupt():
        time.sleep(3)
        waiting = threads.submit(HistBoostClassifier(**PARAMS).fit, rows)
        eventually(has_waited)
        os.kill(os.getpid(), signal.SIGINT)
        return waiting

    endless = HistBoostClassifier(**PARAMS, execution="resident", numWorkers=2).setMaxIter(10**6)
    with ThreadPoolExecutor() as threads:
        training = as_phase_begins("training", lambda: threads.submit(queue_then_interrupt))
        with pytest.raises(KeyboardInterrupt), training as acted:
            endless.fit(rows)
        assert acted[0].result().result(60)
    assert has_waited()


def as_a_client(folder, port):
    spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
    rows, expected = rows_on(spark), HistBoostClassificationModel.load(f"{folder}/classic")
    for params in (
        {},
        {"execution": "resident", "numWorkers": 2},
        {"execution": "jobs", "numWorkers": 9},
        {"execution": "jobs", "treeLearner": "column"},
    ):
        model = HistBoostClassifier(
            **PARAMS, **params, checkpointDir=f"{folder}/state", checkpointInterval=1
        ).fit(rows)
        assert same_trees(model, expected)
        assert model.summary.transports == [params.get("execution", "driver")]
    stopping = HistBoostClassifier(**PARAMS, execution="resident", numWorkers=2).setMaxIter(9)
    stopping.setCallback(lambda iteration, _: spark and iteration == 3)  # It cannot be pickled.
    assert same_trees(stopping.fit(rows), expected)
    assert model.check(rows.selectExpr("x + 9 as x", "word"))["outOfRange"].tolist() == [1, 0]
    assert (model.permutationImportance(rows).importance > 0).all()
    assert model.partialDependence(rows, "word").value.nunique() == 7
    assert linear_on(spark, "driver").transform(rows).where("prediction = 1").count()
    # These rows coincide, so they are shuffled to be numbered before their categories are encoded.
    shops = spark.range(4000).selectExpr(
        "string(id % 50) as shop", "int(id % 50 < id % 47) as label"
    )
    encoding = HistBoostClassifier(featuresCols=["shop"], maxIter=2)
    assert same_trees(encoding.fit(shops), encoding.setParams(execution="resident").fit(shops))
    interrupt_and_queue(spark, rows)
    model.save(f"{folder}/connect")
    model.write().overwrite().save(f"{folder}/connect")
    with pytest.raises(InputError, match="not just a saved model"):
        model.write().overwrite().save(folder)
    Pipeline(stages=[HistBoostClassifier(**PARAMS)]).fit(rows).save(f"{folder}/pipeline")
    auc = HistBoostEvaluator().evaluate(PipelineModel.load(f"{folder}/pipeline").transform(rows))
    with open(f"{folder}/found.json", "w") as file:
        json.dump([auc, *(linear_on(spark, way).intercept for way in ("jobs", "resident"))], file)


def test_a_connect_client_gets_the_same_model(spark, tmp_path):
    model = HistBoostClassifier(**PARAMS).fit(rows_on(spark))
    model.save(tmp_path / "classic")
    run_apart(over_connect, str(tmp_path))
    assert same_trees(HistBoostClassificationModel.load(tmp_path / "connect"), model)
    auc = HistBoostEvaluator().evaluate(model.transform(rows_on(spark)))
    expected = [auc, *[linear_on(spark, "driver").intercept] * 2]
    assert json.loads((tmp_path / "found.json").read_text()) == pytest.approx(expected, rel=1e-9)
