"""A fit that pauses, or is delegated in segments, ends as an uninterrupted one does."""

import logging
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from pyspark import cloudpickle

from spark_hist_boost.collective import loop
from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.linear.local import fit_linear, linear_sample
from tests.local import chunked, fit, prepare, sample
from tests.trees.variants import fit_variant


class Copying(loop.Delegate):
    """Runs a copy of each segment, as a task does."""

    most_state_bytes = 1 << 30

    def __init__(self, blocks, opened, transport=LocalTransport):
        self._open = partial(transport, blocks)
        opened.append(self)

    def run(self, segment):
        segment = cloudpickle.loads(cloudpickle.dumps(segment))
        with closing(self._open()) as transport:
            segment.run(transport)
        return cloudpickle.loads(cloudpickle.dumps(segment))

    def close(self):
        pass


class Pausing(LocalTransport):
    def __init__(self, blocks, opened):
        super().__init__(blocks)
        self._reports = 0
        opened.append(self)

    def wants_pause(self, progress):
        self._reports += 1
        return self._reports > 1


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(
        loop.Segment, "_least_seconds", lambda own, _: 0 if own.progress[1:] else 99
    )


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("kind", [Copying, Pausing])
@pytest.mark.parametrize("name", ["huber", "goss", "ranking"])
def test_trees(kind, name, caplog):
    caplog.set_level(logging.INFO, "spark_hist_boost")
    found = fit_variant(name, transport=partial(kind, opened=(opened := [])))
    reported = [record.progress.done for record in caplog.records]
    assert reported == list(range(len(found.learner.objective_history)))
    assert len(opened) >= len(reported) - 1 > 1
    assert found.same_as(fit_variant(name))
    assert found.traffic.transports == ["driver"]


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("kind", [Copying, Pausing])
@pytest.mark.parametrize("solver", ["l-bfgs", "sgd"])
def test_logistic_regression(kind, solver):
    solve = partial(fit_linear, *linear_sample(300), solver=solver, reg_param=0.01)
    found, expected = solve(transport=partial(kind, opened=(opened := []))), solve()
    assert len(opened) > 3
    np.testing.assert_allclose(found.history, expected.history, rtol=1e-9)
    np.testing.assert_allclose(found.matrix, expected.matrix, rtol=1e-6)
    assert found.converged


@pytest.mark.usefixtures("short_segments")
def test_a_state_that_is_too_large_to_return_is_not(monkeypatch):
    monkeypatch.setattr(Copying, "most_state_bytes", 0)
    fit(*sample(200), max_iter=5, transport=partial(Copying, opened=(opened := [])))
    assert len(opened) == 1


def test_checkpoints_that_cannot_come_back_are_not_left_out_in_silence(tmp_path, monkeypatch):
    def failover(loss):
        losses.append(type(loss))
        return LocalTransport(blocks) if loss else Copying(blocks, [])

    monkeypatch.setattr(Copying, "most_state_bytes", 0)
    learner, blocks, _ = prepare(chunked(*sample(200)), TreeSettings(max_iter=5))
    losses = []
    learner.train(failover, Checkpoints([tmp_path / name for name in FILE_NAMES], 2, {}))
    assert losses == [type(None), loop.StateTooLarge]


def test_a_segment_keeps_what_it_learned_before_a_loss():
    counts = []

    class Mortal(LocalTransport):
        def ask(self, request):
            counts.append(int(request["count"]))
            if len(counts) == 4:
                raise StateLost
            return super().ask(request)

    grow = partial(fit, *sample(200), max_iter=5)
    assert grow(transport=partial(Copying, opened=[], transport=Mortal)).same_as(grow())
    assert sum(counts) == 5 + 2 + 1  # The trees, each attempt's first report, and the lost round.


def test_a_segment_ends_for_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_STARTUPS", 0)
    checkpoints, saved = Checkpoints([tmp_path / name for name in FILE_NAMES], 3, {}), []
    save = checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda *both: saved.append(both[0]) or save(*both))
    delegate = partial(Copying, opened=(opened := []))
    fit(*sample(200), max_iter=9, transport=delegate, checkpoints=checkpoints)
    assert (saved, len(opened)) == ([3, 6], 3)
