"""The column learner on Spark."""

import shutil
from pathlib import Path

import pytest

from spark_hist_boost import HistBoostClassifier, InputError
from spark_hist_boost.spark.dataset import SparkDataset
from tests.frames import frame, same_trees, sparse_rows
from tests.local import wide_sample
from tests.spark.faults import after_iteration, resident_workers

PARAMS = {"maxIter": 2, "maxLeaves": 4, "subsamplingRate": 0.8, "categoricalFeatures": [4]}
EXACT, HIST = {"splitMethod": "exact"}, {"treeLearner": "column"}


@pytest.fixture(scope="module")
def data(spark):
    rows = sparse_rows(*wide_sample(600, 120, classes=3)) * 2
    return frame(spark, [rows[:100], rows[100:900], rows[900:]])


def on_one_worker(data, params):
    method = params.get("splitMethod", "hist")
    return HistBoostClassifier(**PARAMS, splitMethod=method, execution="driver").fit(data)


@pytest.mark.parametrize(
    ("execution", "workers", "params"),
    [
        ("resident", 2, EXACT),
        pytest.param("jobs", 3, EXACT, marks=pytest.mark.slow),
        pytest.param("resident", 2, HIST, marks=pytest.mark.slow),
        pytest.param("jobs", 3, HIST, marks=pytest.mark.slow),
    ],
)
def test_columns_are_shuffled_past_the_driver(data, execution, workers, params, monkeypatch):
    expected = on_one_worker(data, params)
    monkeypatch.delattr(SparkDataset, "collect")
    estimator = HistBoostClassifier(**PARAMS, **params, execution=execution, numWorkers=workers)
    model = estimator.fit(data)
    assert same_trees(model, expected)
    assert model.summary.transports == [execution]


@pytest.mark.slow
@pytest.mark.parametrize("execution", ["resident", "jobs"])
def test_a_lost_shard_costs_no_tree(spark, data, execution):
    def harm():
        if execution == "resident":
            return resident_workers()[0].kill()
        return shutil.rmtree(next(Path(spark.conf.get("spark.local.dir")).glob("*/hist-boost-*/1")))

    estimator = HistBoostClassifier(**PARAMS, **EXACT, execution=execution, numWorkers=2)
    with after_iteration(1, harm):
        model = estimator.fit(data)
    assert same_trees(model, on_one_worker(data, EXACT))


@pytest.mark.parametrize("learner", ["data", "voting"])
def test_exact_splits_refuse_another_learner(data, learner):
    with pytest.raises(InputError, match=f"needs treeLearner='column', not '{learner}'"):
        HistBoostClassifier(**EXACT, treeLearner=learner).fit(data)
