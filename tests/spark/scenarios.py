"""What `test_executors.py` runs, each in a process of its own."""

import atexit
import gc
import logging
import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
import pyspark
import pytest
from pyspark.sql import SparkSession
from sklearn.metrics import roc_auc_score

from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier
from spark_hist_boost.progress import Progress, logger
from spark_hist_boost.spark.settings import task_slots
from tests.frames import frame, halves, same_trees, sample_frame, sparse_rows
from tests.linear.local import linear_sample
from tests.local import wide_sample
from tests.spark.faults import (
    after_iteration,
    as_phase_begins,
    descendants,
    eventually,
    executors,
    in_mid_task,
    kill_its_executor,
    python_workers,
    resident_workers,
)

CLUSTER = "local-cluster[2,1,1024]"
PARAMS = {"maxIter": 4, "maxLeaves": 4, "subsamplingRate": 0.8, "numWorkers": 2}
LEARNERS = {
    "data": partial(HistBoostClassifier, **PARAMS),
    "wide": partial(HistBoostClassifier, **PARAMS, minInstancesPerNode=1),
    "column": partial(HistBoostClassifier, **PARAMS, treeLearner="column"),
    "exact": partial(HistBoostClassifier, **PARAMS, splitMethod="exact"),
    "voting": partial(HistBoostClassifier, **PARAMS, treeLearner="voting"),
    "lbfgs": partial(FetchPushLogisticRegression, regParam=0.1, numWorkers=2),
    "sgd": partial(FetchPushLogisticRegression, solver="sgd", maxIter=6, numWorkers=2),
}
EXECUTIONS = ("jobs", "resident")


def start(master=CLUSTER, slots=2, **conf):
    """Start Spark and wait for its slots. `conf` has Spark's keys, with _ for each dot."""
    builder = SparkSession.builder.master(master)
    usual = {"ui_enabled": "false", "ui_showConsoleProgress": "false", "driver_host": "127.0.0.1"}
    for key, value in (usual | conf).items():
        builder.config(f"spark.{key.replace('_', '.')}", value)
    spark = builder.getOrCreate()
    atexit.register(spark.stop)
    spark.sparkContext.setLogLevel("OFF")
    assert eventually(lambda: task_slots(spark) >= slots, 120)
    return spark


class Trial:
    """A learner, its rows, and the model that one undisturbed worker gives."""

    def __init__(self, spark, learner="data"):
        self._spark, self._make = spark, LEARNERS[learner]
        self._learner = learner
        arrays = wide_sample(6000, 6000, classes=2) if learner == "wide" else linear_sample(6000)
        self._x, self._y = arrays
        self.rows = frame(spark, halves(sparse_rows(*arrays)))
        workers = 2 if learner in ("voting", "sgd") else 1
        self._expected = self._make(execution="driver", numWorkers=workers).fit(self.rows)

    def check(self, execution, **params):
        """Fit, compare with the undisturbed model, and return the transports that were used."""
        model, expected = self._make(execution=execution, **params).fit(self.rows), self._expected
        if self._learner in ("voting", "sgd"):
            assert self._auc(model) == pytest.approx(self._auc(expected), abs=0.003)
        elif self._learner == "lbfgs":
            last = expected.summary.objectiveHistory[-1]
            assert model.summary.objectiveHistory[-1] == pytest.approx(last, rel=model.getTol())
        else:
            assert same_trees(model, expected)
        assert eventually(lambda: not self._spark.sparkContext.statusTracker().getActiveJobsIds())
        assert not self._spark.sparkContext._jsc.getPersistentRDDs()
        return model.summary.transports

    def _auc(self, model):
        return roc_auc_score(self._y, model.scoreLocal(self._x)["probability"][:, 1])


def every_learner_loses_a_worker_and_an_executor():
    spark = start()
    for trial in (Trial(spark, learner) for learner in LEARNERS if learner != "data"):
        for execution in EXECUTIONS:
            assert eventually(lambda: task_slots(spark) == 2, 120)
            with (
                after_iteration(1, lambda: python_workers()[-1].kill()),
                after_iteration(2, lambda: executors()[0].kill()),
            ):
                trial.check(execution)


def killed_again_and_again():
    """Kill workers and executors in mid-task, from the reading of the rows to the last tree."""
    spark = start()
    trial = Trial(spark)
    lost_without_reading_again(trial)
    for execution, strikes in zip(EXECUTIONS, (1, -1), strict=True):
        assert eventually(lambda: task_slots(spark) == 2, 120)
        before = set(executors())
        first, second = (psutil.Process.kill, kill_its_executor)[::strikes]
        with ExitStack() as faults:
            acts = [
                faults.enter_context(as_phase_begins("reading", in_mid_task(first))),
                faults.enter_context(as_phase_begins("training", in_mid_task(second))),
                faults.enter_context(after_iteration(2, lambda: executors()[0].kill())),
                faults.enter_context(after_iteration(3, in_mid_task(psutil.Process.kill))),
            ]
            trial.check(execution)
        assert not any(act[0].is_alive() for act in acts[:2])
        assert not before <= set(executors())
        while acts[3][0].is_alive():  # A strike that came too late gets a harmless target.
            trial.rows.rdd.count()


def lost_without_reading_again(trial):
    """The other executor has a copy of the lost blocks."""
    with tempfile.TemporaryDirectory() as readings:

        def noted(batches):
            os.close(tempfile.mkstemp(dir=readings)[0])
            yield from batches

        rows, trial.rows = trial.rows, trial.rows.mapInArrow(noted, trial.rows.schema)
        with after_iteration(2, lambda: executors()[0].kill()):
            assert trial.check("resident") == ["resident"]
        assert len(os.listdir(readings)) == rows.rdd.getNumPartitions()
    trial.rows = rows


def workers_that_stop():
    trial = Trial(start(histBoost_timeout=5))
    lost_at_a_barrier(trial)
    frozen_workers(trial)


def frozen_workers(trial):
    frozen = []

    def freeze(worker):
        worker.suspend()
        frozen.append(worker)

    try:
        with after_iteration(1, in_mid_task(freeze)):
            trial.check("jobs")
        with after_iteration(1, lambda: freeze(resident_workers()[0])):
            trial.check("resident")
        assert len(frozen) == 2
    finally:
        for worker in frozen:
            with suppress(psutil.NoSuchProcess):
                worker.kill()


def lost_at_a_barrier(trial):
    """The workers share memory, though each is a task of its own executor.

    One is stopped before the other gets to the barrier, and is then killed or left frozen.
    """
    struck = []

    def with_shared_memory():
        return python_workers(
            lambda worker: "memfd:hist-boost" in Path(f"/proc/{worker.pid}/maps").read_text()
        )

    def strike(place, dies):
        victim, _ = sorted(with_shared_memory(), key=lambda worker: worker.pid)[::place]
        victim.suspend()
        struck.append(victim)
        if dies:
            threading.Timer(1, victim.kill).start()

    try:
        for place, dies in (1, True), (-1, True), (1, False), (-1, False):
            with after_iteration(1, partial(strike, place, dies)):
                assert trial.check("resident") == ["resident"]
            assert eventually(lambda: not {*with_shared_memory()} - {*struck})
    finally:
        for victim in struck:
            with suppress(psutil.NoSuchProcess):
                victim.kill()


def scratch_folders():
    roots = {worker.environ()["SPARK_LOCAL_DIRS"] for worker in python_workers()}
    return [folder for root in roots for folder in Path(root).glob("hist-boost-*")]


def block_manager(spark):
    """Py4J cannot list `SparkEnv`'s methods: one names a class that PySpark does not ship."""
    fields = spark._jvm.org.apache.commons.lang3.reflect.FieldUtils
    return fields.readField(spark._jsc.sc().env(), "blockManager", True)


def storage_faults():
    spark = start()
    trial = Trial(spark)

    def cut_short():
        files = [file for folder in scratch_folders() for file in folder.rglob("*.npy")]
        for file in files:
            os.truncate(file, file.stat().st_size // 2)
        assert files

    def evict():
        blocks = block_manager(spark).master()
        cached = list(spark.sparkContext._jsc.getPersistentRDDs())
        for rdd in cached:
            blocks.removeRdd(rdd, True)
        for folder in scratch_folders():
            shutil.rmtree(folder)
        assert cached

    def fill_the_disk():
        for process in descendants("pyspark.daemon"):
            process.rlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    for execution in EXECUTIONS:
        assert trial.check(execution) == [execution]
        with as_phase_begins("binning", evict), after_iteration(2, evict):
            trial.check(execution)
    with after_iteration(1, cut_short), after_iteration(3, cut_short):
        assert trial.check("jobs") == ["jobs"]
    with after_iteration(1, fill_the_disk), after_iteration(2, cut_short):
        assert trial.check("jobs") == ["jobs"]
    assert trial.check("resident") == ["resident"]
    assert not scratch_folders()


def blocks_larger_than_memory():
    spark = start("local[2]", memory_fraction=0.015)
    columns = [f"hash(id, {slot}) % 200 as x{slot}" for slot in range(60)]
    rows = spark.range(0, 300_000, 1, 2).selectExpr(*columns).selectExpr("*", "x0 > x1 as label")
    make = partial(HistBoostClassifier, **PARAMS, featuresCols=rows.columns[:-1])

    def on_disk():
        return sum(rdd.diskSize() for rdd in spark.sparkContext._jsc.sc().getRDDStorageInfo())

    for execution in EXECUTIONS:
        with after_iteration(2, on_disk) as found:
            model = make(execution=execution).fit(rows)
        assert found[0] > 10 << 20
    assert same_trees(model, make(execution="driver").fit(rows))


def crowded_cluster():
    spark = start(histBoost_timeout=4)
    expected = LEARNERS["data"](execution="driver").fit(rows := sample_frame(spark, 3000))

    def fit(execution):
        return LEARNERS["data"](execution=execution).fit(rows)

    def take_every_slot():
        sleep = "java_method('java.lang.Thread', 'sleep', 15000L)"
        pool.submit(spark.range(0, 2, 1, 2).selectExpr(sleep).collect)
        time.sleep(1)

    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(fit, ["resident", "resident", "jobs", "resident"]))
        for execution in EXECUTIONS:
            with as_phase_begins("training", take_every_slot):
                models.append(fit(execution))
    assert all(same_trees(model, expected) for model in models)


def start_two_hosts():
    """Spark speculates only on another host, and each loopback address counts as one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [f"{pyspark.__path__[0]}/bin/spark-class"]
    master, folder = f"spark://127.0.0.1:{port}", tempfile.mkdtemp()
    commands = [("127.0.0.1", ["org.apache.spark.deploy.master.Master", "--port", str(port)])]
    for host in ("127.0.0.2", "127.0.0.3"):
        flags = ["--cores", "1", "--memory", "1g", "--work-dir", f"{folder}/{host}", master]
        commands.append((host, ["org.apache.spark.deploy.worker.Worker", *flags]))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for host, command in commands:
        variables = {
            "SPARK_LOCAL_IP": host,
            "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
        }
        line = [*launch, command[0], "--host", host, "--webui-port", "0", *command[1:]]
        process = subprocess.Popen(line, env=os.environ | variables, stderr=subprocess.DEVNULL)
        atexit.register(process.terminate)
        assert eventually(lambda: any(c.laddr.port == port for c in psutil.net_connections("tcp")))
    return master


def speculation_and_dynamic_allocation():
    eager = {
        "speculation_interval": "20ms",
        "speculation_minTaskRuntime": "1ms",
        "speculation_multiplier": 0.1,
    }
    spark = start(
        start_two_hosts(),
        slots=0,
        speculation="true",
        speculation_quantile=0.1,
        speculation_efficiency_enabled="false",
        dynamicAllocation_enabled="true",
        dynamicAllocation_executorIdleTimeout="3s",
        dynamicAllocation_cachedExecutorIdleTimeout="3s",
        dynamicAllocation_shuffleTracking_timeout="3s",
        **eager,
    )
    trial = Trial(spark)

    def lose_all_executors():
        assert eventually(lambda: task_slots(spark) == 0, 90)

    with after_iteration(2, lose_all_executors):
        trial.check("jobs")
    lose_all_executors()
    trial.check("resident")
    store = spark.sparkContext._jsc.sc().statusStore()
    stages = range(store.jobsList(None).head().stageIds().head())
    assert any(store.speculationSummary(stage, 0).isDefined() for stage in stages)


def growth_and_a_silent_executor():
    """A fit asks for a second executor, and goes on without it when its JVM freezes."""
    spark = start(
        slots=1,
        dynamicAllocation_enabled="true",
        dynamicAllocation_minExecutors=1,
        dynamicAllocation_shuffleTracking_enabled="true",
        histBoost_timeout=10,
    )
    rows, frozen = sample_frame(spark, 600).coalesce(1), []
    estimator = HistBoostClassifier(maxIter=150, maxLeaves=2, numWorkers=2)
    expected = estimator.setExecution("driver").fit(rows)
    assert task_slots(spark) == 1

    class Pacer(logging.Handler):
        def emit(self, record):
            if frozen or not getattr(record, "progress", Progress("")).total:
                return
            if len(workers := resident_workers()) < 2:
                return time.sleep(0.5)
            executor = workers[0].parent().parent()
            frozen.extend([executor, workers[0]])
            for process in frozen:
                process.suspend()

    logger.addHandler(Pacer())
    logger.setLevel(logging.INFO)
    try:
        model = estimator.setExecution("resident").fit(rows)
        assert frozen
        assert same_trees(model, expected)
        assert model.summary.transports == ["resident"]
        executors_now = spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos
        assert eventually(lambda: not any(info.numRunningTasks() for info in executors_now()), 10)
    finally:
        for process in frozen:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def two_cpus_a_task():
    spark = start("local[4]", task_cpus=2)
    for trial in (Trial(spark, learner) for learner in ("data", "column")):
        assert [trial.check(name) for name in EXECUTIONS] == [[name] for name in EXECUTIONS]


def checkpointed_fit(folder, dies):
    def die():
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)

    trial = Trial(start("local[2]"))
    with after_iteration(2, die if dies else lambda: None):
        assert len(os.listdir(folder)) == (0 if dies else 2)
        trial.check("resident", checkpointDir=folder, checkpointInterval=1)
    assert not os.listdir(folder)


def control_c():
    spark = start("local[2]")
    trial = Trial(spark)
    for execution, seconds in zip(EXECUTIONS * 2, (0.1, 0.1, 0.4, 0.9), strict=True):
        timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT])
        with pytest.raises(KeyboardInterrupt), after_iteration(1, timer.start):
            trial.check(execution, maxIter=10**5)
        trial.check(execution)
        assert not scratch_folders()


def many_fits():
    """Each transport runs at least 15 times between the two counts, which may differ by 3."""
    spark = start("local[2]")
    rows, process = sample_frame(spark, 200).cache(), psutil.Process()
    blocks = block_manager(spark)

    def fit(count):
        for number in range(count):
            execution = ("resident", "driver", "resident", "jobs")[number % 4]
            HistBoostClassifier(maxIter=1, maxLeaves=2, execution=execution).fit(rows)
        gc.collect()
        spark.sparkContext._jvm.System.gc()
        time.sleep(3)  # Spark's cleaner drops the broadcasts that it made itself.
        return {
            "threads": threading.active_count(),
            "files": process.num_fds(),
            "workers": len(python_workers()),
            "blocks": blocks.blockInfoManager().size(),
            "megabytes": process.memory_info().rss / 2**20,
        }

    early, late = fit(20), fit(60)
    assert all(late[key] <= early[key] + (6 if key == "megabytes" else 3) for key in early), (
        early,
        late,
    )
    assert not scratch_folders()
