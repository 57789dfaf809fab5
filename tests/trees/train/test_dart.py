"""DART, against a plain restatement that keeps every tree's predictions."""

import numpy as np
import pytest
from lightgbm import LGBMRegressor

from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.losses.metrics import loss_metric
from spark_hist_boost.losses.regression import AbsoluteLoss, SquaredLoss
from spark_hist_boost.trees.model.dropout import Dropout
from spark_hist_boost.trees.model.predictor import Predictor
from tests.local import Forgetful, chunked, fit, sample, workers

X, Y = sample(1200)
DART = {"boosting_type": "dart", "drop_rate": 0.4, "max_iter": 14, "max_leaves": 6}


def scores_of(ensemble):
    return Predictor.of(ensemble).scores(next(iter(chunked(X))).features)


def test_it_is_the_published_algorithm():
    trees, start, drops = [], Y.mean(), 0
    for iteration in range(DART["max_iter"]):
        dropped = Dropout(0.4, 0).dropped(iteration).tolist()
        kept = start + sum(tree for i, tree in enumerate(trees) if i not in dropped)
        one = fit(X, Y - kept, max_iter=1, step_size=1.0, max_leaves=6).scores(X)[0]
        for i in dropped:
            trees[i] = trees[i] * len(dropped) / (len(dropped) + 1)
        trees.append(0.1 * one / (len(dropped) + 1))
        drops += len(dropped)
    done = fit(X, Y, **DART)
    assert drops > 10
    np.testing.assert_allclose(done.scores(X)[0], start + sum(trees), atol=1e-10)
    last_loss = ((done.scores(X)[0] - Y) ** 2).mean() / 2
    assert done.learner.objective_history[-1] == pytest.approx(last_loss)


@pytest.mark.parametrize("task", [{}, {"loss": AbsoluteLoss()}, {"classify": True}])
@pytest.mark.parametrize("transport", [workers(3, 2), workers(2, can_link=False), Forgetful])
def test_any_workers_give_the_same_trees(task, transport):
    y = sample(1200, classes=3)[1] if "classify" in task else Y
    options = DART | task | {"subsampling_rate": 0.7}
    assert fit(X, y, **options).same_as(
        fit(X[::-1], y[::-1], parts=4, transport=transport, **options)
    )


@pytest.mark.parametrize("can_link", [True, False])
def test_a_lost_round_changes_nothing(can_link):
    rounds = iter(range(10**6))

    def failing(blocks):
        transport = workers(2, can_link=can_link)(blocks)
        run = transport.ask

        def ask(*arguments, **named):
            if next(rounds) % 9 == 8:
                raise StateLost("a test's fault")
            return run(*arguments, **named)

        transport.ask = ask
        return transport

    assert fit(X, Y, **DART).same_as(fit(X, Y, parts=2, transport=failing, **DART))
    assert next(rounds) > 9


def test_truncating_and_early_stopping_give_the_shorter_fit():
    first = fit(X, Y, **DART).learner.ensemble()
    both = fit(X, Y, prior=first, seed=3, **DART).learner.ensemble()
    shorter = fit(X, Y, **DART | {"max_iter": 9}).scores(X)
    np.testing.assert_allclose(scores_of(both.truncated(9)), shorter, atol=1e-13)
    shorter = fit(X, Y, prior=first, seed=3, **DART | {"max_iter": 8}).scores(X)
    np.testing.assert_allclose(scores_of(both.truncated(25).truncated(22)), shorter, atol=1e-13)

    held_out = np.arange(len(X)) % 3 == 0
    options = DART | {"max_iter": 99, "step_size": 0.9, "early_stopping_rounds": 6}
    stopped = fit(X, Y, held_out=held_out, metrics=[loss_metric(SquaredLoss())], **options)
    history = stopped.learner.metric_history.values["rmse"]
    error = np.sqrt(((stopped.scores(X)[0] - Y)[held_out] ** 2).mean())
    assert error == pytest.approx(min(history))
    assert history[-1] > min(history)


def test_it_is_as_accurate_as_lightgbm_and_automatic_mode_is_too():
    (x, y), (new_x, new_y) = sample(3000), sample(3000, seed=1)
    peer = LGBMRegressor(boosting_type="dart", n_jobs=1, verbose=-1).fit(x, y).predict(new_x)
    for automatic in False, True:
        ours = fit(x, y, boosting_type="dart", automatic=automatic).scores(new_x)[0]
        assert ((ours - new_y) ** 2).mean() < 1.03 * ((peer - new_y) ** 2).mean()
