"""Every transport gives the one-worker model, also after faults, and leaves nothing behind."""

import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from pyspark.sql import functions as sql

from spark_hist_boost import FitError, HistBoostClassifier, InputError
from spark_hist_boost.arena import Arena, is_mapped
from spark_hist_boost.collective.roles import DictStore
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.spark import placement, resident
from spark_hist_boost.spark.background import BackgroundJob
from spark_hist_boost.spark.dataset import _partition_keys
from spark_hist_boost.spark.growth import _hold_slot
from spark_hist_boost.spark.session import ClassicRunner
from spark_hist_boost.spark.settings import ClusterSettings
from tests.frames import frame, same_trees, vector_rows
from tests.local import sample
from tests.spark.faults import after_iteration, eventually, once_read, resident_workers

PARAMS = {"maxIter": 3, "maxLeaves": 5, "categoricalFeatures": [4], "subsamplingRate": 0.8}


@pytest.fixture(scope="module")
def data(spark):
    rows = vector_rows(*sample(400, classes=3)) * 3
    return frame(spark, [rows[:100], rows[100:900], rows[900:]])


@pytest.fixture(scope="module")
def expected(data):
    return HistBoostClassifier(**PARAMS, execution="driver").fit(data.coalesce(1))


@pytest.fixture
def fit(spark, data, expected):
    """Fit, compare with the one-worker model, and return the transports that were used."""
    threads = set(threading.enumerate())

    def checked_fit(execution, rows=data, **params):
        model = HistBoostClassifier(**PARAMS | {"numWorkers": 2} | params, execution=execution).fit(
            rows
        )
        assert same_trees(model, expected)
        assert model.summary.objectiveHistory == expected.summary.objectiveHistory
        return model.summary.transports

    yield checked_fit
    assert eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())
    assert not spark.sparkContext._jsc.getPersistentRDDs()
    assert not scratch_folders(spark)
    assert not resident_workers()
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def configure(spark, monkeypatch):
    def change(**changes):
        settings = replace(ClusterSettings.of(spark), **changes)
        monkeypatch.setattr(ClusterSettings, "of", lambda _: settings)

    return change


def scratch_folders(spark):
    return list(Path(spark.conf.get("spark.local.dir")).glob("*/hist-boost-*"))


@pytest.mark.parametrize(
    ("execution", "workers"),
    [("resident", 1), ("resident", 2), pytest.param("jobs", 5, marks=pytest.mark.slow)],
)
def test_every_transport_gives_the_same_model(fit, data, execution, workers):
    assert fit(execution, data.orderBy(sql.rand(1)), numWorkers=workers) == [execution]


def test_the_shuffle_keys_reach_every_partition_and_cost_no_job(spark):
    scheduler = spark.sparkContext._jsc.sc().dagScheduler()
    jobs = scheduler.numTotalJobs()
    found = _partition_keys.__wrapped__(spark, 7)
    assert scheduler.numTotalJobs() == jobs
    keys = spark.range(0, 7, 1, 1).select("id", sql.lit(found)[sql.col("id")].alias("key"))
    placed = keys.repartition(7, "key").select("id", sql.spark_partition_id()).collect()
    assert [tuple(row) for row in placed] == [(n, n) for n in range(7)]


def test_auto_leaves_the_driver_for_larger_data(fit, monkeypatch):
    monkeypatch.setattr(placement, "_DRIVER_CELLS", 1200 * 5 * 3 - 1)
    assert fit("auto") == ["resident"]


@pytest.mark.slow
def test_sparks_encryption_is_kept_to(spark, fit, configure, monkeypatch, caplog):
    issued, new = [], Credentials.new
    monkeypatch.setattr(Credentials, "new", lambda **kind: issued.append(new(**kind)) or issued[-1])
    monkeypatch.setattr(placement, "_DRIVER_CELLS", 0)
    configure(encrypts_network=True, encrypts_disk=True)
    assert fit("auto") == ["resident"]
    assert [bool(credentials.certificate) for credentials in issued] == [True]
    monkeypatch.setattr(placement, "_RESIDENT_BYTES", 0)
    with after_iteration(1, lambda: scratch_folders(spark)) as seen:
        assert fit("auto") == ["jobs"]
    assert seen == [[]]
    assert caplog.text.count("Training with jobs") == 1


def test_jobs_needs_no_gpu_and_names_the_phase_and_iteration_in_sparks_ui(spark, fit, caplog):
    assert fit("jobs", device="cuda") == ["jobs"]
    assert caplog.text.count("Training on the CPU") == 1
    jobs = spark.sparkContext._jsc.sc().statusStore().jobsList(None)
    described = {jobs.apply(n).description().toString() for n in range(min(jobs.size(), 40))}
    for words in ("reading", "training, iteration 2 of 3"):
        assert f"Some(spark-hist-boost: {words})" in described


@pytest.fixture(scope="module")
def large(spark):
    """Return enough rows for their chunks to be spilled to files."""
    columns = [sql.sin(sql.col("id") * (slot + 1)) for slot in range(8)]
    label = (columns[0] > columns[1]).alias("label")
    return spark.range(0, 60_000, 1, 2).select(sql.array(columns).alias("features"), label)


def cut_short(path):
    path.write_bytes(b"\x80")


@pytest.mark.parametrize(
    ("execution", "damage"),
    [
        ("driver", Path.unlink),
        pytest.param("resident", cut_short, marks=pytest.mark.slow),
        pytest.param("driver", cut_short, marks=pytest.mark.slow),
        pytest.param("resident", Path.unlink, marks=pytest.mark.slow),
    ],
)
def test_rows_are_read_again_if_their_files_are_lost(spark, large, caplog, execution, damage):
    estimator = HistBoostClassifier(maxIter=2, execution=execution, numWorkers=2)
    undisturbed = estimator.fit(large)
    assert "again" not in caplog.text
    with once_read(lambda: damage(next(scratch_folders(spark)[0].iterdir()))):
        assert same_trees(estimator.fit(large), undisturbed)
    assert "Reading the rows again" in caplog.text
    assert not scratch_folders(spark)
    assert not spark.sparkContext._jsc.getPersistentRDDs()


@pytest.mark.slow
def test_a_session_without_a_cache_gets_no_spill_files(spark, large, monkeypatch):
    estimator = HistBoostClassifier(maxIter=2, execution="resident", numWorkers=2)
    with once_read(lambda: scratch_folders(spark)) as seen:
        cached = estimator.fit(large)
    monkeypatch.setattr("spark_hist_boost.spark.session.try_persist", lambda *_: False)
    with once_read(lambda: scratch_folders(spark)) as seen_without:
        assert same_trees(estimator.fit(large), cached)
    assert seen[0]
    assert seen_without == [[]]


@pytest.mark.slow
def test_shards_in_mapped_files_give_the_same_trees(large, monkeypatch, tmp_path):
    def with_little_memory(strategy, blocks, threads, encrypts_disk):
        store = DictStore(Arena(1 << 19, tmp_path))
        worker = Worker.build(strategy, blocks, [store])
        (tmp_path / str(is_mapped(store["slabs"]))).touch()
        return worker

    estimator = HistBoostClassifier(maxIter=3, execution="resident", numWorkers=2)
    in_memory = estimator.fit(large)
    monkeypatch.setattr(resident, "build_worker", with_little_memory)
    assert same_trees(estimator.fit(large), in_memory)
    assert [path.name for path in tmp_path.iterdir()] == ["True"]


@pytest.mark.slow
def test_jobs_rebuilds_deleted_scratch_files(spark, fit):
    with after_iteration(2, lambda: shutil.rmtree(scratch_folders(spark)[0] / "1")):
        assert fit("jobs") == ["jobs"]


@pytest.mark.slow
def test_the_same_call_goes_on_from_its_checkpoint(fit, data, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    saving = {"checkpointDir": str(tmp_path), "checkpointInterval": 1}
    with pytest.raises(KeyboardInterrupt), after_iteration(2, interrupt):
        fit("resident", **saving)
    with pytest.raises(InputError, match="differs in: stepSize"):
        fit("driver", stepSize=0.2, **saving)
    with pytest.raises(InputError, match="differs in: the rows"):
        fit("driver", data.limit(1000), **saving)
    fit("jobs", **saving)
    assert not list(tmp_path.iterdir())


def test_resident_goes_on_after_a_worker_is_killed(fit, caplog):
    with after_iteration(1, lambda: resident_workers()[0].kill()):
        assert fit("resident") == ["resident"]
    assert "Going on with resident" in caplog.text


@pytest.mark.slow
def test_resident_goes_on_after_a_worker_freezes(fit, configure, caplog):
    def freeze():
        worker = resident_workers()[0]
        worker.suspend()
        return worker

    configure(timeout=3)
    with after_iteration(1, freeze) as frozen:
        try:
            fit("resident")
        finally:
            for worker in frozen:
                if worker.is_running():
                    worker.kill()
    assert "silent for 3 s" in caplog.text


@pytest.mark.slow
def test_with_no_port_anywhere_the_fit_takes_jobs_and_says_why(fit, configure, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        configure(ports=range(port, port + 1), host="127.0.0.1", bind_host="127.0.0.1")
        assert fit("resident") == ["jobs"]
    assert "Going on with jobs from the last snapshot: the tasks cannot reach each" in caplog.text


def test_tasks_that_cannot_call_the_driver_run_its_loop_themselves(fit, configure, caplog):
    configure(host="127.0.0.2", bind_host="127.0.0.1")  # Nothing listens where the tasks call.
    with after_iteration(2, lambda: None):
        assert fit("resident") == ["resident"]
    assert "without a port on the driver: the tasks cannot reach the driver at" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_delegated_fit_writes_checkpoints(fit, configure, tmp_path, workers):
    def interrupt():
        raise KeyboardInterrupt

    configure(listens_on_driver=False, encrypts_network=True)
    params = {"checkpointDir": str(tmp_path), "checkpointInterval": 2, "numWorkers": workers}
    with pytest.raises(KeyboardInterrupt), after_iteration(2, interrupt):
        fit("resident", **params)
    with pytest.raises(InputError, match="differs in: stepSize"):
        fit("driver", stepSize=0.2, **params)
    assert fit("resident", **params) == ["resident"]


@pytest.mark.slow
@pytest.mark.parametrize("listens", [True, False])
def test_a_busy_slot_leaves_fewer_workers(spark, fit, configure, caplog, listens):
    configure(timeout=8, least_join_seconds=0, listens_on_driver=listens)
    with ClassicRunner(spark, 2) as runner:
        runner.callback(BackgroundJob(runner, spark.range(0, 1, 1, 1), _hold_slot).stop)
        assert fit("resident") == ["resident"]
    assert "1 of 2 tasks joined" in caplog.text


@pytest.mark.slow
def test_a_cancelled_fit_raises_and_does_not_fall_back(spark, fit, caplog):
    context = spark.sparkContext

    def in_a_group():
        context.setJobGroup("doomed", "a fit")
        return fit("resident", maxIter=10**5)

    def cancel():
        caplog.clear()  # An earlier test's cancelled job may have taken a Python worker with it.
        context.cancelJobGroup("doomed")

    cancelling = after_iteration(1, cancel)
    with cancelling, ThreadPoolExecutor() as pool, pytest.raises(FitError, match="cancelled"):
        pool.submit(in_a_group).result()
    assert "Going on" not in caplog.text


@pytest.mark.parametrize("execution", [pytest.param("jobs", marks=pytest.mark.slow), "resident"])
def test_an_interrupt_leaves_nothing_behind(fit, execution):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), after_iteration(1, interrupt):
        fit(execution)
