"""A callback hears of each iteration once, and a fit that it stops is the shorter fit."""

import itertools
import threading
from functools import partial

import pytest

from spark_hist_boost.collective import loop
from spark_hist_boost.collective.callback import Callback
from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import StateLost
from tests.collective.test_segments import Copying
from tests.linear.local import linear_sample, prepare_linear
from tests.local import fit, sample, workers
from tests.trees.variants import NAMES, fit_variant


class Listener:
    """A callback that stops at one iteration. Its lock keeps it from being pickled."""

    def __init__(self, last=None, error=None):
        self.last, self.error, self.lock = last, error, threading.Lock()
        self.iterations, self.metrics = [], []

    def __call__(self, iteration, metrics):
        assert threading.current_thread() is threading.main_thread()
        self.iterations.append(iteration)
        self.metrics.append(metrics)
        if self.error and iteration == self.last:
            raise self.error
        return iteration == self.last


def mortal(*fatal_rounds):
    """Return a maker of transports that together lose these rounds."""
    rounds = itertools.count()

    class Mortal(LocalTransport):
        def ask(self, request):
            if next(rounds) in fatal_rounds:
                raise StateLost
            return super().ask(request)

    return Mortal


def delegated(transport=LocalTransport):
    return partial(Copying, opened=[], transport=transport)


@pytest.mark.parametrize("name", NAMES)
def test_stopped_trees_are_those_of_fewer_iterations(name):
    expected = fit_variant(name, max_iter=3)
    for transport in (workers(2), workers(1, can_link=False), delegated()):
        found = fit_variant(name, transport=transport, callback=(heard := Listener(3)))
        assert found.same_as(expected)
        assert heard.iterations == [1, 2, 3]


def test_it_gets_the_loss_and_the_validation_metrics():
    learner = fit_variant("validation", callback=(heard := Listener())).learner
    expected = {"trainingLoss": learner.objective_history} | learner.metric_history.values
    assert {name: [one[name] for one in heard.metrics] for name in heard.metrics[0]} == {
        name: values[1:] for name, values in expected.items()
    }


@pytest.mark.parametrize("last", [1, 4, 17, 18, 19, 30])
@pytest.mark.parametrize("in_segments", [False, True])
def test_a_stop_within_a_long_round_or_segment_after_losses(last, in_segments, monkeypatch):
    monkeypatch.setattr(loop.Segment, "_least_seconds", lambda own, _: 99 * (not own.progress[4:]))
    grow, transport = partial(fit, *sample(200), max_leaves=4), mortal(2, 9, 12)
    transport = delegated(transport) if in_segments else transport
    found = grow(max_iter=30, transport=transport, callback=(heard := Listener(last)))
    assert found.same_as(grow(max_iter=last))
    assert heard.iterations == list(range(1, last + 1))


def test_trials_are_not_heard():
    found = fit(*sample(200), automatic=True, callback=(heard := Listener(2)))
    assert heard.iterations == [1, 2]
    assert found.learner.kept_iterations == 2


@pytest.mark.parametrize("transport", [LocalTransport, delegated()])
def test_checkpoints_outlast_an_exception_but_not_a_stop(tmp_path, transport):
    def grow(callback):
        checkpoints = Checkpoints([tmp_path / name for name in FILE_NAMES], 3, {})
        options = {"transport": transport, "checkpoints": checkpoints, "callback": callback}
        return fit(*sample(200), max_iter=12, **options)

    with pytest.raises(KeyError) as raised:
        grow(first := Listener(6, KeyError("pruned")))
    assert raised.value is first.error
    assert grow(second := Listener(8)).same_as(fit(*sample(200), max_iter=8))
    assert second.iterations == [4, 5, 6, 7, 8]
    assert not list(tmp_path.iterdir())


def solve(transport=LocalTransport, callback=None, **settings):
    solver, blocks, _ = prepare_linear(*linear_sample(300), reg_param=0.01, tol=1e-3, **settings)
    solver.train(lambda _: transport(blocks), None, Callback(callback))
    found = solver.coefficients()
    return solver.objective_history, found.values.tolist(), found.intercepts.tolist()


@pytest.mark.parametrize("solver", ["l-bfgs", "sgd"])
@pytest.mark.parametrize("in_segments", [False, True])
def test_stopped_logistic_regression_is_that_of_fewer_iterations(solver, in_segments, caplog):
    solve(callback=(whole := Listener()), solver=solver)
    for last in (2, whole.iterations[-2]):  # By the second, L-BFGS has taken over from SGD.
        expected, transport = solve(solver=solver, max_iter=last), mortal(6)
        caplog.clear()
        transport = delegated(transport) if in_segments else transport
        assert solve(transport, heard := Listener(last), solver=solver) == expected
        assert heard.iterations == list(range(1, last + 1))
        assert "converged" not in caplog.text
