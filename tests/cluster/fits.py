"""The fits that the tests have the driver's host run, in its Spark session."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from spark_hist_boost import FetchPushLogisticRegression, HistBoostClassifier
from tests.cluster.remote import RemotePython, pause
from tests.cluster.standalone import WORKERS
from tests.frames import frame, sparse_rows
from tests.linear.local import linear_sample
from tests.spark.faults import after_iteration, eventually

LEARNERS = {
    "trees": (HistBoostClassifier, {"maxIter": 6, "maxLeaves": 8, "subsamplingRate": 0.8}),
    "logistic": (FetchPushLogisticRegression, {"regParam": 0.1, "tol": 1e-12}),
}


@dataclass
class Outcome:
    """What a fit on the cluster gave, beside what one undisturbed worker gives."""

    model: pd.DataFrame | np.ndarray  # the trees, or the coefficients
    expected: pd.DataFrame | np.ndarray
    summary: object
    seconds: float
    tasks_left: int

    def check(self) -> list[str]:
        """Compare the models, and return the transports that were used."""
        if isinstance(self.model, pd.DataFrame):
            assert (self.model.feature >= 0).any()
            pd.testing.assert_frame_equal(self.model, self.expected, check_exact=True)
        else:
            np.testing.assert_allclose(self.model, self.expected, rtol=1e-4, atol=1e-6)
        assert self.tasks_left == 0
        return self.summary.transports


def fit_on(driver: RemotePython, learner: str = "trees", midway=None, **params) -> Outcome:
    """Fit on all workers. `midway` is called after the second iteration, while the fit waits."""
    return driver.call(_fit, learner, midway is not None, params, in_pause=midway)


@cache
def rows() -> DataFrame:
    """Return the training rows, in a partition for each worker."""
    every, count = sparse_rows(*linear_sample(6000)), len(WORKERS)
    return frame(SparkSession.active(), [every[first::count] for first in range(count)])


def estimator(learner: str, **params):
    kind, usual = LEARNERS[learner]
    return kind(**usual | {"execution": "resident", "numWorkers": len(WORKERS)} | params)


@cache
def expected(learner: str) -> pd.DataFrame | np.ndarray:
    return contents(estimator(learner, execution="driver", numWorkers=1).fit(rows()))


def contents(model) -> pd.DataFrame | np.ndarray:
    if hasattr(model, "treesToPandas"):
        return model.treesToPandas()
    return np.append(model.coefficients.toArray(), model.intercept)


def _fit(learner: str, pauses: bool, params: dict) -> Outcome:
    reference, start = expected(learner), time.monotonic()
    with after_iteration(2, pause) if pauses else nullcontext():
        model = estimator(learner, **params).fit(rows())
    seconds = time.monotonic() - start
    eventually(lambda: not _running_tasks(), 10)
    return Outcome(contents(model), reference, model.summary, seconds, _running_tasks())


def _running_tasks() -> int:
    """Count the tasks that hold a slot, also those whose job was cancelled."""
    tracker = SparkSession.active().sparkContext._jsc.sc().statusTracker()
    return sum(executor.numRunningTasks() for executor in tracker.getExecutorInfos())
