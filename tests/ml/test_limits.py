"""The largest params, classes, models and trees that a fit takes."""

import numpy as np
import pytest

from spark_hist_boost import HistBoostClassifier, HistBoostRegressor, InputError
from spark_hist_boost.losses.metrics import loss_metric
from spark_hist_boost.losses.regression import SquaredLoss
from spark_hist_boost.trees.train import settings
from tests.local import fit, sample


@pytest.mark.parametrize(
    ("name", "most"), [("maxLeaves", 131_072), ("maxDepth", 131_071), ("maxBins", 65_535)]
)
def test_a_param_beyond_its_limit_is_refused(name, most):
    assert HistBoostRegressor(**{name: most}).getOrDefault(name) == most
    with pytest.raises(InputError, match=name):
        HistBoostRegressor(**{name: most + 1})


def test_too_many_classes_are_refused(spark):
    rows = spark.range(5000).selectExpr("id", "string(id % 1001) as label")
    with pytest.raises(InputError, match=r"1,?000"):
        HistBoostClassifier(featuresCols=["id"]).fit(rows)


def test_too_large_a_model_is_refused_before_any_tree():
    with pytest.raises(InputError, match="the most is 100,000,000"):
        fit(*sample(), max_iter=10**7)


def test_early_stopping_that_never_comes_meets_the_limit_too(monkeypatch):
    monkeypatch.setattr(settings, "MOST_NODES", 100)
    validation = {"held_out": np.arange(2000) % 4 == 0, "metrics": [loss_metric(SquaredLoss())]}
    with pytest.raises(InputError, match="the most is 100"):
        fit(*sample(), max_iter=50, max_leaves=8, early_stopping_rounds=5, **validation)


def test_a_tree_deeper_than_pythons_stack():
    x = np.arange(1100.0)[:, None]
    y = x[:, 0] % 2
    sizes = {"max_leaves": 1100, "max_bins": 2000, "min_instances_per_node": 1}
    grown = fit(x, y, max_iter=1, step_size=1.0, **sizes)
    assert grown.trees.depth.max() > 1000
    np.testing.assert_allclose(grown.scores(x)[0], y, atol=1e-9)
