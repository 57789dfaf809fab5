"""Fits on `local-cluster`, whose executors are JVMs of their own. Each runs in a new process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_scenario(name):
    command = [sys.executable, "-m", "tests.cluster.scenarios", name]
    root = Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


def test_separate_executors_give_the_one_worker_model_even_if_one_is_killed():
    outcomes = run_scenario("separate_executors")
    assert outcomes["jobs"] == {"same": True, "transports": ["jobs"]}
    assert outcomes["resident"] == {"same": True, "transports": ["resident"]}
    assert outcomes["jobs, executor killed"]["same"]
    assert outcomes["resident, executor killed"]["same"]
    assert outcomes["column, executor killed"]["same"]


def test_owners_in_the_executors_survive_the_loss_of_one():
    outcomes = run_scenario("owners_in_executors")
    assert outcomes["same"]
    undisturbed, disturbed = outcomes["sgd"]
    assert disturbed == pytest.approx(undisturbed, rel=0.1)
    assert len(disturbed) == 4


def test_tasks_with_two_cpus_give_the_one_worker_model():
    assert run_scenario("two_cpus_a_task") == {
        execution: [{"same": True, "transports": [execution]}] * 2
        for execution in ("jobs", "resident")
    }
