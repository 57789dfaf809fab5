"""DataFrames of awkward shapes: many partitions, many columns, and long rows."""

import os
import signal
import threading
import time
from dataclasses import replace

import pytest
from pyspark.sql import functions as sql

from spark_hist_boost import HistBoostClassifier, HistBoostEvaluator, HistBoostRegressor
from spark_hist_boost.ml import columns
from spark_hist_boost.spark import session
from spark_hist_boost.spark.compat import to_arrow
from spark_hist_boost.spark.session import ClassicRunner
from tests.frames import column, in_zone, same_trees

PARAMS = {"featuresCols": ["x", "noise"], "maxIter": 2, "maxLeaves": 4}


def jobs_in(spark, group):
    """Return the task counts of the stages that the group's jobs have run."""
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    status = spark.sparkContext.statusTracker()
    stages = {s for job in status.getJobIdsForGroup(group) for s in status.getJobInfo(job).stageIds}
    return [count for stage in stages if (count := status.getStageInfo(stage).numCompletedTasks)]


@pytest.fixture
def group(spark, request):
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", request.node.name)
    yield request.node.name
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


def test_many_partitions_are_read_by_few_tasks(spark, group, monkeypatch):
    monkeypatch.setattr(session, "_TASKS_PER_SLOT", 2)
    selected = "sin(id) as x", "rand(1) as noise", "sin(id) > 0 as label", "0 as prediction"
    rows = spark.range(0, 600, 1, 30).selectExpr(*selected)
    model = HistBoostClassifier(**PARAMS).fit(rows)
    assert HistBoostEvaluator(metricName="mae").evaluate(rows) == pytest.approx(0.5, abs=0.01)
    assert max(jobs_in(spark, group)) == 4
    assert same_trees(model, HistBoostClassifier(**PARAMS).fit(rows.repartition(1)))


def test_counting_the_partitions_does_not_repeat_a_shuffle(spark, group):
    rows = spark.range(0, 60, 1, 7).repartition(3, "id")
    few = ClassicRunner(spark, 2).in_few_partitions(rows)
    assert sorted(row.id for row in few.collect()) == list(range(60))
    assert sorted(jobs_in(spark, group)) == [3, 7]


@pytest.mark.parametrize(
    ("conf", "partitions"),
    [
        ({}, 100),
        ({"executor.instances": "3", "executor.cores": "4"}, 600),
        ({"dynamicAllocation.enabled": "true", "dynamicAllocation.maxExecutors": "5"}, 250),
        ({"dynamicAllocation.enabled": "true"}, 1600),
    ],
)
def test_executors_that_are_yet_to_come_get_tasks_too(spark, monkeypatch, conf, partitions):
    monkeypatch.setattr(session, "read_conf", lambda _, key, default: conf.get(key[6:], default))
    runner = ClassicRunner(spark, 2)
    runner.settings = replace(runner.settings, is_local=False)
    few = runner.in_few_partitions(spark.range(0, 5000, 1, 5000))
    assert few.rdd.getNumPartitions() == partitions


@pytest.mark.parametrize("planning_seconds", [0, 0.6])
def test_an_interrupt_ends_a_job_even_before_it_has_started(spark, group, planning_seconds):
    slow = spark.range(0, 400, 1, 400).selectExpr("java_method('java.lang.Thread', 'sleep', 50L)")

    def action():
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        time.sleep(planning_seconds)
        to_arrow(slow)

    # A notebook has this handler in place of PySpark's, which cancels all jobs.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ClassicRunner(spark, 2).run(action)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert sum(jobs_in(spark, group)) < 400
    status = spark.sparkContext.statusTracker()
    assert [status.getJobInfo(job).status for job in status.getJobIdsForGroup(group)] == ["FAILED"]


EVERY_TYPE = {
    "long": "16777216 + (id * {n}) % 5",  # A float cannot tell these apart.
    "float": "float(sin(id * {n}))",
    "a.`b` c": "if(id % 9 = 0, null, cos(id * {n}))",
    "${x}": "tan(id * {n})",
    "decimal": "cast(id % (3 + {n}) as decimal(5, 2))",
    "flag": "id % (1 + {n}) = 0",
    "word": "if(id % 11 = 0, null, string(id % (4 + {n})))",
    "date": "date_from_unix_date(int(nullif(id % (5 + {n}), 0)))",
    "instant": "timestamp_seconds(nullif(id % (6 + {n}), 0))",
    "clock": "cast(timestamp_seconds(nullif(id % (7 + {n}), 0)) as timestamp_ntz)",
    "interval": "make_dt_interval(int(nullif(id % (9 + {n}), 0)))",
    "array": "array(sin(id * 7 * {n}), 1)",
    "nothing": "null",
}


@pytest.mark.slow
def test_columns_that_travel_in_packs_give_the_same_model_and_scores(spark, monkeypatch):
    features = {
        f"{name} {n}": sql.expr(value.format(n=n))
        for n in (1, 2)
        for name, value in EVERY_TYPE.items()
    }
    roles = {"label": sql.expr("sin(id * id)"), "weight": sql.expr("id % 4"), "offset": sql.lit(1)}
    rows = spark.range(0, 400, 1, 1).withColumns(features | roles)
    estimator = HistBoostRegressor(
        featuresCols=list(features), weightCol="weight", offsetCol="offset", maxIter=30
    ).setParams(minInstancesPerNode=2, featureSubsetStrategy="2", maxLeaves=4)
    with in_zone(spark, "Asia/Tokyo"):
        expected = estimator.fit(rows)
        scores = column(expected.transform(rows), "prediction").tolist()
        monkeypatch.setattr(columns, "_FEW_COLUMNS", 1)
        assert len(columns.FeatureColumns.of(rows, estimator).packs) == len(EVERY_TYPE) - 2
        assert same_trees(estimator.fit(rows), expected)
        scored = expected.transform(rows)
        assert column(scored, "prediction").tolist() == scores
    assert scored.columns == [*rows.columns, "prediction"]
