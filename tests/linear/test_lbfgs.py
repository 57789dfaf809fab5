from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from spark_hist_boost import InputError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import StateLost
from tests.linear.local import fit_linear, linear_sample, objective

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
    workers=st.integers(1, 3),
    servers=st.sampled_from([None, 3]),
)
def test_no_small_change_lowers_the_objective(
    seed, classes, reg, l1_share, standardized, sparse, workers, servers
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
        transport=partial(LocalTransport, threads=workers),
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
        (np.nan, "has null, NaN"),
        (np.inf, "has null, NaN"),
        (-np.inf, "has null"),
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


@SOLVERS
def test_a_fit_goes_on_after_losses_to_the_same_weights(solver):
    rounds = iter(range(10**6))

    class Mortal(LocalTransport):
        def ask(self, request):
            result = super().ask(request)
            if next(rounds) in (0, 4, 5, 11):
                raise StateLost
            return result

    train = partial(fit_linear, *linear_sample(), solver=solver, max_iter=15)
    disturbed, undisturbed = train(transport=Mortal), train()
    assert disturbed.history == undisturbed.history
    np.testing.assert_array_equal(disturbed.matrix, undisturbed.matrix)
