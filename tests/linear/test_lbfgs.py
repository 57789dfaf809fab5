import pickle
import tracemalloc
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from spark_hist_boost import InputError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import _CheckedExchange
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.linear import lbfgs, space
from spark_hist_boost.linear.design import Design, Terms
from spark_hist_boost.linear.expansion import Expansion
from spark_hist_boost.linear.fitting import LogisticFit
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.ps import learner as passes
from tests.linear.local import fit_linear, linear_sample, objective, prepare_linear
from tests.local import workers

CONVERGED = {"tol": 1e-13, "max_iter": 1000}
SOLVERS = pytest.mark.parametrize("solver", ["l-bfgs", "sgd"])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_optimum_is_scikit_learns(classes, intercept):
    x, y = linear_sample(classes=classes)
    weights = np.random.default_rng(0).uniform(0.1, 3, len(y))
    chosen = {"reg_param": 0.01, "standardization": False, "fit_intercept": intercept}
    ours = fit_linear(x, y, layout={"weights": weights}, **chosen, **CONVERGED)
    strength = 1 / (0.01 * weights.sum())
    theirs = LogisticRegression(C=strength, fit_intercept=intercept, solver="newton-cg", tol=1e-12)
    theirs.fit(x, y, weights)
    np.testing.assert_allclose(ours.matrix, theirs.coef_, atol=1e-5)
    np.testing.assert_allclose(ours.intercepts, theirs.intercept_, atol=1e-4)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([2, 3]),
    reg=st.sampled_from([0.001, 0.05]),
    l1_share=st.sampled_from([0, 0.5, 1]),
    standardized=st.booleans(),
    sparse=st.booleans(),
    transport=st.builds(workers, st.integers(1, 5), st.integers(1, 3), can_link=st.booleans()),
    servers=st.sampled_from([None, 3]),
)
def test_no_small_change_lowers_the_objective(
    seed, classes, reg, l1_share, standardized, sparse, transport, servers
):
    x, y = linear_sample(300, 10, classes, seed)
    rng = np.random.default_rng(seed)
    given = {"weights": rng.uniform(0.1, 3, 300)}
    if classes == 2:
        given["offsets"] = rng.normal(size=300)
    found = fit_linear(
        x,
        y,
        layout=given | {"sparse": sparse, "parts": 3},
        transport=transport,
        reg_param=reg,
        elastic_net_param=l1_share,
        standardization=standardized,
        num_servers=servers,
        **CONVERGED,
    )
    value = partial(objective, x, y, reg=reg, l1_share=l1_share, standardized=standardized, **given)
    least = value(found.matrix, found.intercepts)
    assert found.history[-1] == pytest.approx(least, rel=1e-10)
    assert (np.diff(found.history) <= 0).all()
    for nudge in np.eye(found.matrix.size).reshape(-1, *found.matrix.shape) * 1e-3 / x.std(axis=0):
        assert (
            min(value(found.matrix + s * nudge, found.intercepts) for s in (1, -1)) > least - 1e-11
        )


def test_l1_leaves_exact_zeros():
    found = fit_linear(*linear_sample(), reg_param=0.03, elastic_net_param=1)
    assert 3 < np.count_nonzero(found.matrix) < 20


@SOLVERS
def test_constant_features_get_no_coefficient(solver):
    x, y = linear_sample()
    x[:, 0], x[:, 7] = 0.1, 0
    weights = np.random.default_rng(0).random(len(y))
    for sparse in (False, True):
        layout = {"weights": weights, "parts": 4, "sparse": sparse}
        found = fit_linear(x, y, layout=layout, solver=solver, max_iter=5)
        assert np.flatnonzero(found.matrix[0] == 0).tolist() == [0, 7]
    alone = fit_linear(x[:, [0, 7]], y, solver=solver)
    assert alone.intercepts[0] == pytest.approx(np.log(y.mean() / (1 - y.mean())), abs=0.03)


@SOLVERS
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e100, 0), (1e-100, 0), (1, 1.7e12)])
def test_separable_data_on_any_scale_gives_a_finite_model(solver, scale, shift):
    x = np.arange(-50.0, 50)[:, None] * scale + shift
    y = (np.arange(100) >= 50) * 1.0
    found = fit_linear(x, y, solver=solver)
    assert np.isfinite([*found.matrix[0], *found.intercepts, *found.history]).all()
    assert ((found.margins(x)[:, 0] > 0) == y).mean() >= 0.99


@SOLVERS
def test_very_large_margins_give_a_finite_model(solver):
    x, y = linear_sample()
    offsets = np.where(np.arange(len(y)) % 50 == 0, 1e6, 0) * (1 - 2 * y)
    found = fit_linear(x, y, layout={"offsets": offsets}, solver=solver, reg_param=0.01)
    assert np.isfinite([*found.matrix[0], *found.intercepts, *found.history]).all()
    assert found.history[-1] == pytest.approx(1e6 / 50, rel=1e-3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (np.inf, "has infinite"),
        (-np.inf, "has infinite"),
        (1e300, "is too"),
    ],
)
@pytest.mark.parametrize("row", [0, 333])
def test_features_that_are_not_finite_are_named(value, complaint, sparse, row):
    x, y = linear_sample(width=60)
    x[row, 12] = value
    with pytest.raises(InputError, match=f"Feature 'f12' {complaint}"):
        fit_linear(x, y, layout={"sparse": sparse, "parts": 3})


@SOLVERS
def test_the_declared_width_moves_no_more_bytes(solver):
    train = partial(fit_linear, *linear_sample(width=200), solver=solver, max_iter=3)
    two = partial(LocalTransport, threads=2)
    narrow, wide = (train(layout={"sparse": spread}, transport=two) for spread in (1, 10**7))
    # Rows are partitioned and ordered by their content, of which the slots are a part.
    assert wide.traffic.bytes_moved == pytest.approx(narrow.traffic.bytes_moved, rel=0.02)
    assert wide.history == pytest.approx(narrow.history, rel=0.05 if solver == "sgd" else 1e-6)


def mortal(*fatal_rounds, **arguments):
    rounds = iter(range(10**6))

    class Mortal(LocalTransport):
        def ask(self, request):
            result = super().ask(request)
            if next(rounds) in fatal_rounds:
                raise StateLost
            return result

    return partial(Mortal, **arguments)


@pytest.fixture
def snapshots_always(monkeypatch):
    monkeypatch.setattr(passes, "_SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(passes, "_SNAPSHOT_SHARE", np.inf)


@SOLVERS
def test_a_fit_goes_on_after_losses_to_the_same_weights(solver):
    train = partial(fit_linear, *linear_sample(), solver=solver, max_iter=15)
    disturbed, undisturbed = train(transport=mortal(0, 4, 5, 11)), train()
    assert disturbed.history == undisturbed.history
    np.testing.assert_array_equal(disturbed.matrix, undisturbed.matrix)


@pytest.mark.usefixtures("snapshots_always")
@pytest.mark.parametrize(("can_link", "fatal_rounds"), [(True, (30, 45, 99)), (False, (3, 6, 14))])
def test_a_loss_costs_only_the_rounds_since_the_snapshot(can_link, fatal_rounds):
    train = partial(fit_linear, *linear_sample(), max_iter=14, tol=0, num_servers=2)
    disturbed = train(transport=mortal(*fatal_rounds, threads=2, can_link=can_link))
    undisturbed = train(transport=workers(2, can_link=can_link))
    assert disturbed.history == undisturbed.history
    assert 3 <= disturbed.traffic.rounds - undisturbed.traffic.rounds <= 6


@pytest.mark.usefixtures("snapshots_always")
@pytest.mark.parametrize("l1_share", [0, 0.5])
def test_a_wide_fit_reaches_the_optimum_from_a_snapshot_without_pairs(l1_share, monkeypatch):
    monkeypatch.setattr(lbfgs, "_MOST_WITH_PAIRS", 0)
    train = partial(fit_linear, *linear_sample(), reg_param=0.001, elastic_net_param=l1_share)
    disturbed, undisturbed = train(transport=mortal(12, 25, threads=2), num_servers=2), train()
    assert disturbed.history[:2] == pytest.approx(undisturbed.history[:2])
    assert disturbed.history[:9] != pytest.approx(undisturbed.history[:9])
    assert disturbed.converged
    assert disturbed.history[-1] == pytest.approx(undisturbed.history[-1], rel=1e-6)


def test_the_driver_hears_no_more_of_an_iteration_when_the_features_grow():
    def to_driver_a_round(width):
        train = partial(fit_linear, *linear_sample(width=width), transport=workers(3), tol=0)
        short, long = train(max_iter=1).traffic, train(max_iter=12).traffic
        assert long.rounds - short.rounds <= 12
        return (long.bytes_to_driver - short.bytes_to_driver) / (long.rounds - short.rounds)

    assert to_driver_a_round(10) == to_driver_a_round(1000) < 1500


@SOLVERS
def test_the_size_of_the_drivers_blocks_changes_nothing(solver, monkeypatch):
    x, y = linear_sample(classes=3)
    x[:, 1], x[:, 20] = 0.5, x[:, 0]  # A constant and a dense feature lie among the others.
    train = partial(fit_linear, x, y, solver=solver, reg_param=0.01, max_iter=8)
    at_once = train()
    monkeypatch.setattr(space, "_BLOCK", 4)
    np.testing.assert_array_equal(train().matrix, at_once.matrix)


def test_setting_up_the_solver_takes_little_more_memory_than_it_keeps():
    count = 1_000_000
    _, _, stats = prepare_linear(*linear_sample())
    moments = space.Moments(np.arange(count, dtype=np.int32), np.ones((count, 3)), 600.0, True)
    terms = Terms(Design(Expansion(count), np.empty(0)), moments)
    tracemalloc.start()
    try:
        fit = LogisticFit(LinearSettings(), stats, Schema(), terms, multinomial=False)
        assert len(fit._learners[0].weights) == 1 + count
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 52 * count  # A key has a slot, three statistics and two copies of its weight.


@pytest.mark.parametrize("transport", [workers(3, hosts=2), workers(2, can_link=False)])
@pytest.mark.parametrize(
    "params", [{}, {"elastic_net_param": 0.5}, {"tol": 0, "max_iter": 70}, {"solver": "sgd"}]
)
def test_a_learner_that_is_handed_over_goes_on_exactly(params, transport, monkeypatch):
    """Each segment has new workers, and a learner that was pickled."""
    monkeypatch.setattr(lbfgs, "_MOST_WITH_PAIRS", 0)
    params = {"max_iter": 16, "reg_param": 0.001, "num_servers": 3} | params
    fit, blocks, stats = prepare_linear(*linear_sample(200, 12, classes=3), **params)

    def learn_in_segments(iterations):
        learner, done = pickle.loads(pickle.dumps(fit._learners[0])), iterations
        while done == iterations:
            with closing(transport(blocks)) as opened:
                opened.start(learner.strategy, learner.snapshot)
                exchange = _CheckedExchange(opened, stats.row_checksum)
                done = len(list(islice(learner.learn(exchange), iterations)))
                state = learner.state(exchange)
            learner = pickle.loads(pickle.dumps(learner))
            learner.resume(state)
        return learner

    whole, in_segments = learn_in_segments(1000), learn_in_segments(4)
    assert len(whole.objective_history) > 5
    assert in_segments.objective_history == whole.objective_history
    np.testing.assert_array_equal(in_segments.weights, whole.weights)


def test_the_direction_from_products_is_that_of_the_bfgs_formula():
    rng = np.random.default_rng(0)
    gradient, history = rng.normal(size=30), rng.normal(size=(lbfgs.ROWS, 30))
    history[1::2] += 3 * history[::2]  # Each pair needs a positive curvature.
    solver = lbfgs._Solver(prepare_linear(*linear_sample())[0]._learners[0].strategy, False)
    solver._slots = [4, 9, 0, 2]
    solver._by_y, solver._by_gradient = history @ history[1::2].T, history @ gradient
    pairs = history.reshape(-1, 2, 30)[solver._slots]
    inverse = np.eye(30) * (pairs[-1, 0] @ pairs[-1, 1]) / (pairs[-1, 1] @ pairs[-1, 1])
    for s, y in pairs:
        projection = np.eye(30) - np.outer(s, y) / (s @ y)
        inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
    direction = solver._direction() @ np.vstack([history, gradient])
    np.testing.assert_allclose(direction, -inverse @ gradient, rtol=1e-10)
