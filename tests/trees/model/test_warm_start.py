import numpy as np
import pytest

from tests.local import fit, sample
from tests.trees.variants import fit_variant


@pytest.mark.parametrize("name", ["absolute", "huber", "tweedie", "goss", "ranking", "constraints"])
@pytest.mark.parametrize("learner", ["data", "column"])
def test_two_fits_in_a_row_give_the_trees_of_one(name, learner):
    prior = fit_variant(name, max_iter=3).learner.ensemble()
    continued = fit_variant(name, max_iter=3, prior=prior, tree_learner=learner)
    assert continued.trees.equals(fit_variant(name).trees)


def test_earlier_trees_take_new_categories_as_missing():
    x, y = sample()
    early, late = x[:, 4] < 6, x[:, 4] > 2
    settings = {"categorical": [4], "max_iter": 10, "min_instances_per_category": 10}
    x[:300:2, 4], y[:300:2] = np.nan, y[:300:2] + 1
    first = fit(x[early], y[early], **settings)
    both = fit(x[late], y[late], prior=first.learner.ensemble(), **settings)
    residuals = (y - both.scores(x)[0])[late]
    assert np.mean(residuals**2) / 2 == pytest.approx(both.learner.objective_history[-1])
    assert both.learner.ensemble().is_sound(5)
    assert both.trees.query("tree < 10").categories.tolist() != first.trees.categories.tolist()
