"""What `test_executors.py` runs. It prints its outcomes as JSON."""

import json
import sys

from pyspark.sql import SparkSession

from spark_hist_boost import HistBoostClassifier
from spark_hist_boost.cluster.settings import task_slots
from tests.cluster.faults import after_iteration, descendants, eventually
from tests.frames import same_trees, sample_frame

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

    def outcome(execution):
        model = HistBoostClassifier(**PARAMS, execution=execution, numWorkers=2).fit(data)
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
    return outcomes


def two_cpus_a_task():
    _, outcome = start("local[4]", 2)
    return {execution: outcome(execution) for execution in ("jobs", "resident")}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
    SparkSession.active().stop()
