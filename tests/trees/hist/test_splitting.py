"""Where a split sends missing values and categories, and when none is made."""

import numpy as np
import pytest

from tests.local import fit, sample


@pytest.mark.parametrize("missing_label", [0.0, 1.0])
def test_missing_values_learn_their_side(missing_label):
    x = np.repeat([0.0, 1.0, np.nan], 50)[:, None]
    y = np.repeat([0.0, 1.0, missing_label], 50)
    assert fit(x, y, max_iter=1, max_leaves=2, step_size=1).scores(x)[0] == pytest.approx(y)


def test_unseen_values_stay_with_the_present_ones_when_only_missing_is_split_off():
    x, y = np.repeat([1.0, 2.0, np.nan], 50)[:, None], np.repeat([0.0, 0.0, 1.0], 50)
    grown = fit(x, y, max_iter=1, step_size=1)
    assert grown.scores(np.array([[np.inf], [-9], [np.nan]]))[0] == pytest.approx([0, 0, 1])


@pytest.mark.parametrize("categorical", [[], [0]])
@pytest.mark.parametrize("ones", [30, 70])
def test_missing_values_first_seen_when_scoring_follow_the_larger_child(categorical, ones):
    x = np.repeat([0.0, 1.0], [100 - ones, ones])[:, None]
    grown = fit(x, x[:, 0], categorical=categorical, max_iter=1, step_size=1)
    assert grown.scores(np.array([[np.nan]]))[0] == pytest.approx([float(ones > 50)])


def test_one_split_parts_many_categories_from_many():
    x = np.arange(6000.0)[:, None] % 20
    y = np.isin(x[:, 0], [1, 4, 5, 11, 12, 17, 19]) * 1.0
    trees = fit(x, y, categorical=[0], max_iter=1, max_leaves=2).trees
    assert trees.categories[0] == (1, 4, 5, 11, 12, 17, 19)


def test_more_categories_than_max_bins_are_all_learned():
    x = np.arange(30_000.0)[:, None] % 1000
    y = np.random.default_rng(0).integers(0, 2, 1000)[x[:, 0].astype(int)] * 1.0
    assert ((fit(x, y, categorical=[0], max_iter=20).scores(x)[0] > 0.5) == y).all()


def test_a_pure_node_is_not_split_on_rounding_error():
    x, _ = sample()
    assert len(fit(x.round(1), (x[:, 0].round(1) > 0) * 0.1, max_iter=5).trees) == 5 * 3


@pytest.mark.parametrize("most", [1, 4])
def test_a_node_tries_only_so_many_thresholds_and_each_node_others(most):
    x = np.repeat(np.arange(101.0), 20)[:, None]
    params = {"max_iter": 200, "step_size": 1e-9, "max_leaves": 2, "max_thresholds": most}
    trees = fit(x, (x[:, 0] > 49) * 1.0, **params).trees
    misses = np.abs(trees.threshold.dropna() - 49.5)
    assert 0.4 * 100 / most < misses.max() <= 0.55 * 100 / most
    assert misses.nunique() > 10
