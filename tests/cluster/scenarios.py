"""What `test_executors.py` runs. It prints its outcomes as JSON."""

import json
import sys

import numpy as np
from pyspark.sql import SparkSession

from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier
from spark_hist_boost.cluster.settings import task_slots
from tests.cluster.faults import after_iteration, descendants, eventually
from tests.frames import frame, halves, same_trees, sample_frame, sparse_rows
from tests.local import wide_sample

PARAMS = {"maxIter": 4, "maxLeaves": 5, "subsamplingRate": 0.8, "categoricalFeatures": [4]}


def start(master, task_cpus):
    spark = (
        SparkSession.builder.master(master)
        .config("spark.task.cpus", task_cpus)
        .config("spark.ui.enabled", "false")
        .config("spark.driver.host", "127.0.0.1")
        .getOrCreate()
    )
    assert eventually(lambda: task_slots(spark) == 2, 120)
    data = sample_frame(spark, 3000, classes=3)
    expected = HistBoostClassifier(**PARAMS, execution="driver").fit(data)

    def outcome(execution, **params):
        model = HistBoostClassifier(**PARAMS, **params, execution=execution, numWorkers=2).fit(data)
        return {"same": same_trees(model, expected), "transports": model.summary.transports}

    return spark, outcome


def kill_an_executor():
    descendants("--executor-id")[0].kill()


def separate_executors():
    spark, outcome = start("local-cluster[2,1,1024]", 1)
    outcomes = {execution: outcome(execution) for execution in ("jobs", "resident")}
    for execution in ("jobs", "resident"):
        assert eventually(lambda: task_slots(spark) == 2, 120)
        with after_iteration(2, kill_an_executor):
            outcomes[f"{execution}, executor killed"] = outcome(execution)
    assert eventually(lambda: task_slots(spark) == 2, 120)
    with after_iteration(2, kill_an_executor):
        outcomes["column, executor killed"] = outcome("resident", treeLearner="column")
    return outcomes


def owners_in_executors():
    """Wide trees and SGD, whose tasks talk to each other."""
    spark, _ = start("local-cluster[2,1,1024]", 1)
    data = frame(spark, halves(sparse_rows(*wide_sample(6000, 6000, classes=2))))
    trees = HistBoostClassifier(maxIter=4, minInstancesPerNode=1, numWorkers=2)
    sgd = FetchPushLogisticRegression(solver="sgd", maxIter=4, numWorkers=2, execution="resident")
    expected = trees.setExecution("driver").fit(data)
    with after_iteration(2, kill_an_executor):
        model = trees.setExecution("resident").fit(data)
    assert eventually(lambda: task_slots(spark) == 2, 120)
    finite = frame(spark, halves(sparse_rows(*map(np.nan_to_num, wide_sample(classes=2)))))
    undisturbed = sgd.fit(finite).summary.objectiveHistory
    with after_iteration(2, kill_an_executor):
        disturbed = sgd.fit(finite).summary.objectiveHistory
    return {"same": same_trees(model, expected), "sgd": [undisturbed, disturbed]}


def two_cpus_a_task():
    _, outcome = start("local[4]", 2)
    return {
        execution: [outcome(execution, treeLearner=learner) for learner in ("data", "column")]
        for execution in ("jobs", "resident")
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
    SparkSession.active().stop()
