from functools import partial

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from benchmarks.datasets import PUBLIC
from spark_hist_boost.collective.local import LocalTransport
from tests.linear.local import fit_linear, linear_sample, objective

THREE = partial(LocalTransport, threads=3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_share", [0, 0.5])
def test_default_steps_come_near_the_optimum_on_rows_sorted_by_label(classes, l1_share):
    x, y = linear_sample(4000, classes=classes)
    x, y = x[np.argsort(y)], np.sort(y)
    weights = np.random.default_rng(0).uniform(100, 900, len(y))
    layout = {"weights": weights, "parts": 4, "sparse": True}
    train = partial(fit_linear, x, y, layout=layout, reg_param=0.01, elastic_net_param=l1_share)
    found, least = train(solver="sgd", transport=THREE), train().history[-1]
    reached = objective(x, y, found.matrix, found.intercepts, 0.01, l1_share, weights=weights)
    assert least - 1e-6 < reached < least * 1.005
    assert found.history[-1] == pytest.approx(reached, rel=0.01)
    assert found.history[0] > found.history[-1]


def test_a_run_depends_on_the_workers_but_not_on_the_servers():
    train = partial(fit_linear, *linear_sample(), solver="sgd", max_iter=3, batch_size=20)
    first, *others = (train(transport=THREE, num_servers=n, local_steps=2) for n in (1, 2, 7))
    assert first.traffic.rounds == 3 * 5
    for other in others:
        np.testing.assert_array_equal(other.matrix, first.matrix)


def test_the_weights_bypass_the_driver():
    x, y = linear_sample(width=300)
    train = partial(fit_linear, x, y, solver="sgd", batch_size=50, transport=THREE, tol=0)
    short, long = train(max_iter=1).traffic, train(max_iter=5).traffic
    assert long.bytes_to_driver - short.bytes_to_driver < 100 * long.rounds
    assert long.bytes_moved - short.bytes_moved > 10_000 * long.rounds


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heart_scale", "agaricus", "higgs_sample", "sparse_text"])
def test_held_out_auc_is_that_of_lbfgs(public_data, name):
    data = PUBLIC[name](public_data / name)
    x = data.features.toarray() if data.is_sparse else data.features.to_numpy()
    held = np.random.default_rng(0).random(len(x)) < 0.3
    layout = {"sparse": data.is_sparse}
    train = partial(fit_linear, x[~held], data.labels[~held], layout=layout, reg_param=0.01)
    exact, stepped = (
        roc_auc_score(data.labels[held], found.margins(x[held]))
        for found in (train(), train(solver="sgd", transport=THREE))
    )
    assert stepped > exact - 0.005


def years_and_their_squares(reach=10):
    """The risk is U-shaped, so the two nearly equal features need large opposite weights."""
    rng = np.random.default_rng(0)
    years = rng.integers(2015 - reach, 2016 + reach, 5000) * 1.0
    y = rng.random(len(years)) < expit(4 * ((years - 2015) / reach) ** 2 - 1.4)
    return np.column_stack([years, years**2]), y * 1.0


@pytest.mark.parametrize("solver", ["sgd", "l-bfgs"])
@pytest.mark.parametrize("reach", [1, 5, 10])
def test_correlated_features_reach_the_optimum(reach, solver, caplog):
    x, y = years_and_their_squares(reach)
    centred = np.column_stack([x[:, 0] - 2015, (x[:, 0] - 2015) ** 2])
    least = fit_linear(centred, y).history[-1]
    found = fit_linear(x, y, solver=solver, transport=THREE)
    assert objective(x, y, found.matrix, found.intercepts) == pytest.approx(least, abs=1e-4)
    assert found.converged
    assert not caplog.text


@pytest.mark.parametrize("solver", ["sgd", "l-bfgs"])
def test_a_fit_that_runs_out_of_iterations_says_so(solver, caplog):
    assert not fit_linear(*years_and_their_squares(), solver=solver, max_iter=2).converged
    assert "has not converged after 2 iterations" in caplog.text


def test_a_model_too_large_to_check_is_not_called_converged(monkeypatch, caplog):
    monkeypatch.setattr("spark_hist_boost.linear.fitting._MOST_HANDED_OVER", 2)
    assert not fit_linear(*years_and_their_squares(), solver="sgd", tol=1e-3).converged
    assert "not have converged" in caplog.text
