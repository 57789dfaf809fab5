"""The retry policy and the freeze detectors, without a JVM."""

import math
import os
import signal
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from py4j.protocol import Py4JError

from spark_hist_boost import FitError
from spark_hist_boost.collective.loop import StateTooLarge
from spark_hist_boost.collective.resident import DriverUnreachable, PeersUnreachable
from spark_hist_boost.collective.roles import Paused, StateLost, TooFewTasks
from spark_hist_boost.spark import failover
from spark_hist_boost.spark.dataset import SparkDataset
from spark_hist_boost.spark.failures import is_loss
from spark_hist_boost.spark.recovery import DeadlineMissed, watchdog
from spark_hist_boost.spark.session import JobRunner
from tests.processes import run_apart

LOST = Py4JError("Python worker exited unexpectedly")


class Runner(JobRunner):
    """Its jobs fail with the given errors, and then succeed."""

    def __init__(self, *errors, timeout=60):
        super().__init__(None, SimpleNamespace(timeout=timeout, listens_on_driver=True), 2)
        self._monitor, self.slot_count = SimpleNamespace(), 2
        self.errors, self.deadlines, self.cancelled = list(errors), [], threading.Event()

    def job(self):
        if self.errors:
            raise self.errors.pop(0)
        return "done"

    def run_once(self, action, seconds):
        self.deadlines.append(seconds)
        return super().run_once(action, seconds)

    def labelled(self):
        return nullcontext("tag")

    def cancel(self, tag):
        self.cancelled.set()

    def slots(self):
        return self.slot_count

    broadcast = _count_partitions = None


def test_a_step_survives_seven_losses_and_seven_missed_deadlines():
    runner = Runner(*[LOST, DeadlineMissed("late")] * 7)
    assert runner.run(runner.job, is_loss) == "done"
    assert runner.deadlines[::2] == [60 * 2**n for n in range(8)]


@pytest.mark.parametrize("error", [LOST, DeadlineMissed("it had not ended")])
def test_the_eighth_failure_ends_the_fit_and_is_named(error):
    runner = Runner(*[error] * 8)
    with pytest.raises(FitError, match=f"failed 8 times in a row: {error}"):
        runner.run(runner.job, is_loss)


def test_another_error_is_not_retried():
    runner = Runner(Py4JError("java.lang.ArithmeticException"))
    with pytest.raises(Py4JError):
        runner.run(runner.job, is_loss)


@pytest.mark.parametrize(("has_deadline", "cancels"), [(True, 1), (False, 0)])
def test_a_slow_job_is_cancelled_only_if_it_has_a_deadline(has_deadline, cancels):
    runner = Runner(timeout=0.01)

    def slow_at_first():
        if len(runner.deadlines) == 1 and runner.cancelled.wait(30 if has_deadline else 0.1):
            raise Py4JError("Job 1 cancelled")

    runner.run(slow_at_first, has_deadline=has_deadline)
    assert len(runner.deadlines) == 1 + cancels


@pytest.fixture
def runner():
    return Runner()


@pytest.fixture
def after(monkeypatch, runner):
    """Return a function that gives the transports which a fit takes after some losses."""

    def described(source, _growth, can_link="delegated"):
        return source.chunks.partitions, can_link

    monkeypatch.setattr(failover, "JobsTransport", lambda _: "jobs")
    monkeypatch.setattr(failover, "SparkResident", described)
    monkeypatch.setattr(failover, "SparkDelegate", described)
    monkeypatch.setattr(
        SparkDataset, "hash_partition", lambda _, __, n: SparkDataset(None, runner, n)
    )
    blocks = SparkDataset(None, runner, partitions=2)
    policy = failover.SparkFailover(
        runner, lambda: blocks, lambda: blocks, "resident", workers=2, wanted=4
    )
    assert policy(None) == (2, True)
    return lambda *losses: list(map(policy, losses))


def test_training_moves_to_jobs_at_the_fourth_loss_and_ends_at_the_eighth(after):
    assert after(*[StateLost()] * 7) == [(2, True)] * 3 + ["jobs"] * 4
    with pytest.raises(FitError, match="failed 8 times in a row: the cause"):
        after(StateLost("the cause"))


def test_a_finished_iteration_starts_the_count_again(after):
    progressed = StateLost()
    progressed.after_progress = True
    assert after(*[StateLost(), StateLost(), progressed] * 5) == [(2, True)] * 15


def test_training_goes_on_with_the_tasks_and_links_that_there_are(after):
    losses = TooFewTasks(1, 2), PeersUnreachable(""), TooFewTasks(0, 1)
    assert after(*losses) == [(1, True), (1, False), "jobs"]


@pytest.mark.parametrize("loss", [PeersUnreachable(""), StateTooLarge()])
def test_jobs_comes_only_after_delegation_has_failed_too(after, loss):
    assert after(DriverUnreachable(), loss) == [(2, "delegated"), "jobs"]


def test_a_failed_call_after_some_training_is_a_lost_host_and_no_firewall(after):
    progressed = Paused()
    progressed.after_progress = True
    assert after(DriverUnreachable(), progressed, PeersUnreachable("")) == [(2, "delegated")] * 3


def test_pauses_take_up_new_slots_and_count_as_no_loss(after, runner):
    runner.slot_count = 9
    assert after(*[Paused()] * 20) == [(4, True)] * 20


def test_busy_slots_are_tried_again_later(after, monkeypatch):
    assert after(TooFewTasks(1, 2), Paused()) == [(1, True)] * 2
    monkeypatch.setattr(failover, "time", SimpleNamespace(monotonic=lambda: math.inf))
    assert after(Paused()) == [(2, True)]


def read_slowly_and_then_freeze():
    with watchdog(1):
        time.sleep(1.5)
        print("still alive", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
def test_the_watchdog_spares_a_slow_reader_and_kills_a_frozen_one():
    assert "still alive" in run_apart(read_slowly_and_then_freeze, code=-signal.SIGKILL)
