"""Categories with many values: they help where they matter, and do no harm where they do not."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.losses.ranking import LambdaRank
from spark_hist_boost.losses.regression import PoissonLoss, SquaredLoss, regression_losses
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, fit, workers

QUICK = {"max_iter": 12, "step_size": 0.4, "max_leaves": 8, "categorical": [0]}


def coded(rows, categories, seed=0):
    """Return a code and a number for each row, and each row's effect of its code."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, categories, rows)
    effects = np.random.default_rng(1).normal(size=categories)
    return np.column_stack([codes, rng.normal(size=rows)]), effects[codes], rng


def encoded(x, y, loss=None, **columns):
    """Return the encoding, and the statistic that each training row gets."""
    dataset = chunked(x, y, **columns)
    data = TrainingSet(dataset, Schema(categorical=[0]), LabelMean, 255)
    view = data.view(
        TreeSettings(), Objective.of_numbers(loss or SquaredLoss(), dataset, data.stats)
    )
    (encoding,), (rows,) = view.derived.derivations, dataset
    return encoding, view.convert(rows).features.numbers.values[:, -1]


def test_statistics_are_shrunk_as_bayes_would():
    x, effects, rng = coded(40_000, 4000)
    y = effects + rng.normal(0, 3, len(x))
    encoding, _ = encoded(x * [1, 0], y)  # The pilot would fit a little noise.
    codes = x[:, 0].astype(int)
    best = np.bincount(codes, y - y.mean()) / (np.bincount(codes) + 9)
    known = encoding.vocabulary.to_numpy().astype(int)
    np.testing.assert_allclose(encoding.values[:-1, 0], best[known], rtol=0.06, atol=0.003)


def test_a_rows_own_label_does_not_enter_its_statistic():
    x, effects, rng = coded(4000, 500)
    y = effects + rng.normal(0, 1, len(x))
    _, before = encoded(x, y)
    y[0] += 10
    _, after = encoded(x, y)
    others = np.flatnonzero(x[:, 0] == x[0, 0])[1:]
    assert abs(after[0] - before[0]) < 0.05  # The pilot and the shrinkage follow all labels.
    assert (after[others] - before[others]).max() > 0.5


def test_statistics_leave_out_what_the_offsets_explain():
    x, effects, rng = coded(30_000, 100)
    exposures = x[:, 0] % 5
    y = rng.poisson(np.exp(exposures + effects / 5)) * 1.0
    _, found = encoded(x, y, PoissonLoss(), offsets=exposures)
    assert np.corrcoef(found, effects)[0, 1] > 0.95


@pytest.mark.parametrize("alone", [False, True])
def test_more_categories_than_bins_are_learned(alone):
    x, effects, rng = coded(200_000, 10_000)
    y, x = (rng.random(len(x)) < expit(2 * effects)) * 1.0, x[:, : 2 - alone]
    scores = fit(x[20_000:], y[20_000:], classify=True, **QUICK).scores(x[:20_000])[0]
    assert roc_auc_score(y[:20_000], scores) > roc_auc_score(y[:20_000], effects[:20_000]) - 0.03


@pytest.mark.parametrize("is_discrete", [False, True])
def test_meaningless_codes_cost_nothing(is_discrete):
    x, _, rng = coded(40_000, 2000)
    x[:, 1] = x[:, 1].round() if is_discrete else x[:, 1]
    y = (rng.random(len(x)) < expit(x[:, 1])) * 1.0
    train, test = slice(20_000), slice(20_000, None)
    given = fit(x[train], y[train], classify=True, **QUICK).scores(x[test])[0]
    without = fit(x[train] * [0, 1], y[train], classify=True, **QUICK).scores(x[test])[0]
    assert roc_auc_score(y[test], given) > roc_auc_score(y[test], without) - 0.002


@pytest.mark.parametrize("kind", [*regression_losses(), "classes", "ranking", "python"])
def test_every_loss_learns_from_them_and_the_same_on_any_cluster(kind):
    x, effects, rng = coded(6000, 300)
    y = np.exp(effects / 2 + rng.normal(0, 0.2, len(x)))
    grades, order = np.digitize(y, [0.8, 1.3]) * 1.0, rng.permutation(len(x))
    y, params = {
        "classes": (grades, {"classify": True}),
        "ranking": (grades, {"loss": LambdaRank(), "groups": np.arange(len(x)) // 10}),
        "python": (
            grades // 2,
            {"classify": True, "loss": lambda y, s: (expit(s) - y, 0 * s + 0.25)},
        ),
    }.get(kind) or (y, {"loss": regression_losses()[kind]})
    one = fit(x, y, **QUICK, **params)
    assert np.corrcoef(one.scores(x)[-1], effects)[0, 1] > 0.75
    params |= {"groups": params["groups"][order]} if "groups" in params else {}
    assert fit(x[order], y[order], parts=5, transport=workers(2), **QUICK, **params).same_as(one)


def test_a_common_category_can_still_be_split_off_by_name():
    x, _, rng = coded(20_000, 100)
    x[:6000, 0] = np.arange(6000) % 2
    y = (x[:, 0] == 0) * np.sign(x[:, 1]) + rng.normal(0, 0.1, len(x))  # with no mean effect
    assert np.std(fit(x, y, **QUICK).scores(x)[0] - y) < 0.15


def test_a_statistic_interacts_only_where_its_source_may():
    x, effects, _ = coded(5000, 100)
    y = effects * (1 + (x[:, 1] > 0))

    def error(groups):
        return np.std(fit(x, y, **QUICK, interaction_constraints=groups).scores(x)[0] - y)

    assert error([[0, 1]]) < 0.25 < 0.4 < error([[0], [1]])


@pytest.mark.parametrize("categories", [50, 1000])
def test_a_larger_effect_of_another_feature_does_not_hide_them(categories):
    x, effects, rng = coded(14_000, categories)
    x[:, 1] = rng.integers(0, 20, len(x))
    y = 10 * x[:, 1] + effects + rng.normal(0, 0.1, len(x))
    fitted = fit(x[4000:], y[4000:], categorical=[0], max_iter=60, step_size=0.3)
    assert np.std(fitted.scores(x[:4000])[0] - y[:4000]) < 0.3


def test_copies_of_a_row_do_not_lend_it_their_label():
    x, _, rng = coded(9000, 2000)
    x = np.column_stack([x[:, 0], rng.integers(0, 10, (len(x), 9))])
    y = (rng.random(len(x)) < expit(x[:, 1] / 3 - 4)) * 1.0
    rows = np.repeat(np.arange(len(x)), 1 + 4 * y.astype(int))
    fitted = fit(x[rows], y[rows], rng.random(len(rows)) + 0.5, classify=True, **QUICK)
    assert not fitted.learner.ensemble().derived


def test_a_ranker_puts_an_unknown_category_in_the_middle():
    x, effects, rng = coded(6000, 100)
    grades = np.clip(np.rint(2 + effects + rng.normal(0, 0.5, len(x))), 0, 4)
    fitted = fit(x, grades, loss=LambdaRank(), groups=np.arange(len(x)) // 10, **QUICK)
    (encoding,) = fitted.learner.ensemble().derived.derivations
    assert 0.3 < (encoding.values[:-1] < encoding.values[-1]).mean() < 0.7
