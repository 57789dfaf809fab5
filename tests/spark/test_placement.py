"""A cluster's `numWorkers`, tried on a sample that is small enough for the driver."""

from types import SimpleNamespace

import pytest

from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.ml import parameter_server
from spark_hist_boost.spark import placement
from tests.frames import frame, vector_rows
from tests.linear.local import linear_sample

PARAMS = {"maxIter": 1, "numWorkers": 5}


@pytest.fixture(scope="module")
def rows(spark):
    return frame(spark, [vector_rows(*linear_sample(200, 6))])


@pytest.fixture
def threads(monkeypatch):
    counts = []

    def counted(blocks, count):
        counts.append(count)
        return LocalTransport(blocks, count)

    monkeypatch.setattr(placement.quota, "cpus", lambda: 3)
    monkeypatch.setattr(placement, "LocalTransport", counted)
    return counts


def test_of_the_tree_learners_only_voting_gets_more_threads_than_cpus(rows, threads):
    estimator = HistBoostClassifier(**PARAMS, maxLeaves=2)
    estimator.fit(rows, [{estimator.treeLearner: name} for name in ("data", "voting", "data")])
    assert threads == [3, 5, 3]


def test_of_the_solvers_only_sgd_gets_more_threads_than_cpus(rows, threads):
    for solver in ("l-bfgs", "sgd"):
        FetchPushLogisticRegression(**PARAMS, solver=solver).fit(rows)
    assert threads == [3, 5]


def test_the_parameter_server_gets_every_thread(rows, threads):
    parameter_server.ParameterServer({"unused": parameter_server.Vector(1)}, **PARAMS).run(
        rows.select("label"), lambda *_: 0
    )
    assert threads == [5]


@pytest.mark.parametrize(
    ("mappable", "encrypts_disk", "transport"),
    [(True, False, "resident"), (True, True, "jobs"), (False, False, "jobs")],
)
def test_huge_shards_stay_resident_if_they_can_be_mapped(mappable, encrypts_disk, transport):
    settings = SimpleNamespace(encrypts_disk=encrypts_disk)
    runner = SimpleNamespace(settings=settings, usable_slots=lambda: 2)
    config = placement.ExecutionConfig("auto", None, 2)
    assert config.on_spark(runner, 10**9, 10**11, 200 << 30, mappable)[0] == transport
