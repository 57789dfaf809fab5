"""Faults from outside, on clusters whose executors are JVMs of their own."""

import signal

import pytest

from tests.processes import run_apart
from tests.spark import scenarios

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.workers_that_stop,
        scenarios.storage_faults,
        scenarios.blocks_larger_than_memory,
        scenarios.crowded_cluster,
        scenarios.speculation_and_dynamic_allocation,
        scenarios.growth_and_a_silent_executor,
        scenarios.two_cpus_a_task,
        scenarios.control_c,
        scenarios.many_fits,
        scenarios.killed_again_and_again,
        scenarios.every_learner_loses_a_worker_and_an_executor,
    ],
)
def test_the_model_is_the_same_and_nothing_is_left(scenario):
    run_apart(scenario)


def test_a_killed_driver_goes_on_from_its_checkpoint(tmp_path):
    run_apart(scenarios.checkpointed_fit, str(tmp_path), True, code=-signal.SIGKILL)
    run_apart(scenarios.checkpointed_fit, str(tmp_path), False)
