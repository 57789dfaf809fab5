"""Every algorithm goes through the one pipeline, and reports its own phases."""

import logging

import pytest

from spark_hist_boost import FetchPushLogisticRegression, HistBoostRegressor, ps

PARAMS = {"featuresCols": ["x"], "maxIter": 2}


def trees(rows):
    return HistBoostRegressor(**PARAMS).fit(rows).summary


def logistic(rows):
    return FetchPushLogisticRegression(**PARAMS).fit(rows).summary


def one_class(rows):
    return logistic(rows.selectExpr("x", "1 as label"))


def server(rows):
    return ps.ParameterServer({"unused": ps.Vector(1)}, maxIter=2).run(rows, lambda *_: 1.0)


@pytest.mark.parametrize(
    ("fit", "phases", "iterations"),
    [
        (trees, ["reading", "binning", "training"], 2),
        (logistic, ["reading", "training"], 2),
        (one_class, ["reading", "training"], 0),
        (server, ["reading", "training"], 2),
    ],
)
def test_each_phase_is_announced_once_and_timed(spark, caplog, fit, phases, iterations):
    caplog.set_level(logging.INFO, "spark_hist_boost")
    summary = fit(spark.range(0, 100, 1, 1).selectExpr("id as x", "int(id > 60) as label"))
    reports = [record.progress for record in caplog.records if hasattr(record, "progress")]
    assert [report.phase for report in reports if report.objective is None] == phases
    assert list(summary.secondsByPhase) == phases
    assert min(summary.secondsByPhase.values()) >= 0
    assert (summary.numRows, summary.totalIterations) == (100, iterations)
    assert summary.transports == (["driver"] if iterations else [])
