"""Callbacks on Spark: under each transport, in MLlib's tools, and when they raise."""

import threading
from dataclasses import replace

import pytest
from pyspark.errors import AnalysisException
from pyspark.ml import Pipeline
from pyspark.ml.tuning import CrossValidator

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassifier,
    HistBoostEvaluator,
    InputError,
)
from spark_hist_boost.spark.settings import ClusterSettings
from tests.collective.test_callback import Listener
from tests.frames import same_trees
from tests.spark.faults import eventually

PARAMS = {"featuresCols": ["x", "z"], "maxIter": 9, "maxLeaves": 4}


@pytest.fixture(scope="module")
def rows(spark):
    return spark.range(0, 300, 1, 2).selectExpr(
        "sin(id) x", "id % 7 z", "sin(id) + id % 3 > 1 label"
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["resident", "jobs", "without a port"])
def test_every_transport_stops_at_the_iteration(spark, rows, way, monkeypatch):
    settings = replace(ClusterSettings.of(spark), listens_on_driver=way != "without a port")
    monkeypatch.setattr(ClusterSettings, "of", lambda _: settings)
    execution = "jobs" if way == "jobs" else "resident"
    estimator = HistBoostClassifier(**PARAMS, execution=execution, numWorkers=2)
    model = estimator.setCallback(heard := Listener(2)).fit(rows)
    assert same_trees(model, HistBoostClassifier(**PARAMS).setMaxIter(2).fit(rows))
    assert (heard.iterations, model.summary.transports) == ([1, 2], [execution])


def test_an_exception_arrives_unchanged_and_leaves_nothing_behind(spark, rows):
    error, threads = AnalysisException("of the callback's own"), set(threading.enumerate())
    estimator = HistBoostClassifier(**PARAMS, execution="resident", callback=Listener(2, error))
    with pytest.raises(AnalysisException) as raised:
        estimator.fit(rows)
    assert raised.value is error
    assert eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())
    assert not spark.sparkContext._jsc.getPersistentRDDs()
    assert set(threading.enumerate()) <= threads


def test_a_tuner_of_a_pipeline_keeps_it(rows):
    heard = []
    estimator = HistBoostClassifier(**PARAMS).setCallback(lambda n, _: heard.append(n) or n == 2)
    tuner = CrossValidator(
        estimator=Pipeline(stages=[estimator]),
        estimatorParamMaps=[{estimator.maxLeaves: 2}],
        evaluator=HistBoostEvaluator(),
        numFolds=2,
    )
    assert tuner.fit(rows).bestModel.stages[0].getNumTrees == 2
    assert heard == [1, 2] * 3


def test_it_is_copied_but_not_saved(tmp_path):
    estimator = HistBoostClassifier(callback=print)
    assert estimator.copy().getCallback() is print
    estimator.saveLocal(tmp_path / "saved")
    assert HistBoostClassifier.loadLocal(tmp_path / "saved").getCallback() is None
    assert estimator.setCallback(None).getCallback() is None
    with pytest.raises(InputError, match=r"must be a function .* not a list"):
        estimator.setCallback([print])


def test_logistic_regression_stops(rows):
    estimator = FetchPushLogisticRegression(featuresCols=["x", "z"], callback=Listener(2))
    summary = estimator.fit(rows).summary
    assert (summary.totalIterations, summary.converged) == (2, False)
