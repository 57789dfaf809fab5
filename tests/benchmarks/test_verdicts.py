"""Each benchmark verdict can go either way."""

import numpy as np
import pytest

from benchmarks.accuracy import Result, judge
from benchmarks.memory import DRIVER, JVM, LARGEST, WORKERS, Sample, peak_bytes
from benchmarks.objectives import AUC, RMSE
from benchmarks.parity import Comparison
from benchmarks.targets import judge_fixed_costs, judge_memory, judge_others, judge_speed
from benchmarks.trial import Trial


def trial(fit_seconds=1.0, worker_bytes=0):
    return Trial({"fit": fit_seconds}, {"fit": {WORKERS: worker_bytes}}, auc=0.5, summary={})


@pytest.mark.parametrize(("peer_seconds", "met"), [(11.9, False), (12.1, True)])
def test_speed_is_judged_by_medians(peer_seconds, met):
    trials = {"jobs": [trial(1), trial(2), trial(30)], "mllib": [trial(peer_seconds)]}
    assert [verdict.met for verdict in judge_speed(trials)] == [met]


@pytest.mark.parametrize(("bytes_per_row", "met"), [(69, True), (71, False)])
def test_memory_is_judged_by_growth_whatever_the_constant(bytes_per_row, met):
    small, large = ([trial(worker_bytes=10**9 + bytes_per_row * rows)] for rows in (1000, 3000))
    verdict = judge_memory("resident", small, 1000, large, 3000)
    assert verdict.met == met
    assert verdict.measured == f"{bytes_per_row} bytes a row and 1000 MB"


@pytest.mark.parametrize(("auc", "met"), [(0.798, True), (0.796, False)])
def test_voting_is_judged_by_its_auc(auc, met):
    trials = {"text": [Trial({}, {}, 0.8, {})], "text-voting": [Trial({}, {}, auc, {})]}
    assert [verdict.met for verdict in judge_others(trials)] == [met]


@pytest.mark.parametrize(("factor", "met"), [(0.99, True), (1.01, False)])
def test_fixed_costs_are_judged(factor, met):
    def timed(first, training=0):
        return Trial(
            {"first fit": first, "fit": 1}, {}, 0, {"secondsByPhase": {"training": training}}
        )

    trials = {
        "few-rows": [timed(0, 0.5 * factor)],
        "few-rows-lightgbm": [timed(0)],
        "cold": [timed(1.3 * factor)],
    }
    verdicts = judge_fixed_costs(trials, {"empty": timed(2 + 6 * factor), "warm": timed(2)})
    assert [verdict.met for verdict in verdicts] == [met] * 3


def test_memory_is_not_judged_without_a_worker():
    with pytest.raises(RuntimeError, match="no Python worker"):
        judge_memory("resident", [trial()], 1000, [trial()], 3000)


def test_peak_sums_the_busy_workers_at_one_moment_of_the_step():
    sizes_by_pid = {1: [900, 50, 10], 2: [900, 20, 40]}
    busy = [
        Sample(time, pid, WORKERS, size, cpu_seconds=time)
        for pid, sizes in sizes_by_pid.items()
        for time, size in enumerate(sizes)
    ]
    idle = [
        Sample(time, pid, role, 500, cpu_seconds=7)
        for pid, role in [(3, WORKERS), (4, DRIVER)]
        for time in range(3)
    ]
    assert peak_bytes(busy + idle, start=1, end=2) == {
        WORKERS: 70,
        DRIVER: 500,
        JVM: 0,
        LARGEST: 500,
    }


@pytest.mark.parametrize(
    ("metric", "shift", "no_worse"),
    [
        (AUC, -0.015, False),
        (AUC, -0.014, True),
        (AUC, 0.1, True),
        (RMSE, 0.015, False),
        (RMSE, -0.1, True),
    ],
)
def test_accuracy_may_fall_short_by_two_paired_standard_errors(metric, shift, no_worse):
    lightgbm = np.linspace(0.6, 0.8, 5)
    noise = np.array([-0.02, -0.01, 0, 0.01, 0.02])  # a standard error of 0.00707
    assert Comparison("any", metric, lightgbm + noise + shift, lightgbm).no_worse == no_worse


@pytest.mark.parametrize(("loss", "holds"), [(0.97, [True] * 3), (1.03, [False] * 3)])
def test_defaults_are_judged_on_the_reported_sets(loss, holds):
    def result(name, ours):
        seconds = {"ours": loss, "CatBoost": 3}
        return Result(name, {"ours": ours, "CatBoost": 1, "LightGBM": 2}, seconds)

    verdicts = judge([result("letter", loss), result("adult", 1 / loss**3)])
    assert [verdict.holds for verdict in verdicts] == holds
