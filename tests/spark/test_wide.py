"""Wide data on Spark: bins found in shares, and histograms that stay with the tasks."""

import socket
from dataclasses import replace
from functools import partial

import pytest

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassificationModel,
    HistBoostClassifier,
)
from spark_hist_boost.spark import resident
from spark_hist_boost.spark.resident import ResidentTask
from tests.frames import column, frame, halves, same_trees, sparse_rows
from tests.linear.local import linear_sample
from tests.local import wide_sample
from tests.spark.faults import after_iteration, resident_workers

pytestmark = pytest.mark.slow

PARAMS = {"maxIter": 2, "maxLeaves": 4, "minInstancesPerNode": 1, "numWorkers": 2}
WIDTH = 6005
SPREAD = (2**31 - 1) // WIDTH


@pytest.fixture(scope="module")
def data(spark):
    rows = sparse_rows(*wide_sample(3000, WIDTH - 5, classes=2), SPREAD)
    return frame(spark, halves(rows))


@pytest.fixture(scope="module")
def expected(data):
    return HistBoostClassifier(**PARAMS | {"numWorkers": 1}, execution="driver").fit(data)


def test_every_way_of_merging_gives_the_same_model(data, expected):
    linked, jobs = (
        HistBoostClassifier(**PARAMS, execution=name).fit(data) for name in ("resident", "jobs")
    )
    assert same_trees(linked, expected)
    assert same_trees(jobs, expected)
    assert linked.summary.bytesToDriver < 0.01 * jobs.summary.bytesToDriver


def test_a_lost_worker_costs_no_tree(data, expected):
    with after_iteration(1, lambda: resident_workers()[0].kill()):
        assert same_trees(HistBoostClassifier(**PARAMS, execution="resident").fit(data), expected)


@pytest.fixture
def tasks_without_ports(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

        def task(tracker, settings, *rest):
            return ResidentTask(tracker, replace(settings, ports=range(port, port + 1)), *rest)

        monkeypatch.setattr(resident, "ResidentTask", task)
        yield


@pytest.mark.usefixtures("tasks_without_ports")
def test_one_hosts_tasks_share_memory_and_need_no_port(spark, data, expected, caplog):
    model = HistBoostClassifier(**PARAMS, execution="resident").fit(data)
    assert same_trees(model, expected)
    rows = frame(spark, halves(sparse_rows(*linear_sample(600))))
    make = partial(FetchPushLogisticRegression, solver="sgd", regParam=0.1, numWorkers=2)
    linked, alone = (make(execution=name).fit(rows).summary for name in ("resident", "driver"))
    assert "cannot reach each other" not in caplog.text
    assert linked.transports == model.summary.transports == ["resident"]
    assert linked.objectiveHistory[-1] == pytest.approx(alone.objectiveHistory[-1], rel=1e-4)


def test_voting_gives_one_model_on_every_transport(data):
    first, *others = (
        HistBoostClassifier(**PARAMS, treeLearner="voting", topK=3, execution=execution).fit(data)
        for execution in ("driver", "resident", "jobs")
    )
    assert all(same_trees(model, first) for model in others)


def test_a_model_of_the_greatest_width_is_small_and_scores(data, expected, tmp_path):
    expected.save(tmp_path / "model")
    loaded = HistBoostClassificationModel.load(tmp_path / "model")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 20_000
    assert loaded.featureImportances.size == WIDTH * SPREAD
    some = data.limit(20)
    one_by_one = [expected.predictRaw(row.features) for row in some.collect()]
    assert (column(loaded.transform(some), "rawPrediction") == one_by_one).all()
