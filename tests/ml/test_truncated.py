"""A truncated model is the one that a shorter fit gives. No JVM is started."""

from dataclasses import asdict, replace

import lightgbm
import numpy as np
import pyarrow as pa
import pytest
import xgboost

from spark_hist_boost import HistBoostClassificationModel, HistBoostRegressionModel, InputError
from spark_hist_boost.data.derived import Calendar, Derived, TargetEncoding
from spark_hist_boost.losses.metrics import loss_metric
from spark_hist_boost.losses.regression import SquaredLoss
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.links import Value
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model.ensemble import Ensemble, TreeNode
from tests.local import fit, sample

X, Y = sample(600)
SCHEMA = InputSchema(5, [], [])


def fitted(iterations, classes=0, prior=None, **settings):
    y = sample(600, classes=classes)[1]
    options = {"classify": bool(classes), "categorical": [4], "prior": prior and prior._ensemble}
    learner = fit(X, y, max_iter=iterations, **options, **settings).learner
    link, model_class = Value(), HistBoostRegressionModel
    if classes:
        link = Classes(list(np.arange(classes) * 1.0), list(range(classes)), "double", {})
        model_class = HistBoostClassificationModel
    history = asdict(learner.metric_history)
    model = model_class(TreeModel(SCHEMA, link, learner.ensemble(), validation=history))
    return model._set(maxIter=iterations, boostingType=settings.get("boosting_type", "gbdt"))


def reloaded(model, folder):
    model.saveLocal(folder)
    return type(model).loadLocal(folder)


def assert_same(found, expected):
    for name, values in expected.scoreLocal(X).items():
        np.testing.assert_allclose(found.scoreLocal(X)[name], values, rtol=0, atol=1e-12)
    assert found.getNumTrees == expected.getNumTrees
    assert found._ensemble.vocabularies.keys() == expected._ensemble.vocabularies.keys()


FOREST = {"boosting_type": "rf", "subsampling_rate": 0.5}


@pytest.mark.parametrize("settings", [{}, FOREST], ids=["boosted", "forest"])
@pytest.mark.parametrize("classes", [0, 3])
def test_it_is_the_shorter_fit(tmp_path, classes, settings):
    model = reloaded(fitted(5, classes, **settings), tmp_path / "whole")
    for n in 0, 2, 5:
        shorter = reloaded(model.truncated(n), tmp_path / str(n))
        assert_same(shorter, fitted(n, classes, **settings))
        assert (shorter.getMaxIter(), model.getMaxIter()) == (n, 5)
    assert_same(model.truncated(4).truncated(2), model.truncated(2))


def test_a_warm_start_counts_the_initial_iterations_and_keeps_its_own_history(tmp_path):
    forest = fitted(3, **FOREST)
    watched = {"held_out": np.arange(600) % 3 == 0, "step_size": 0.7}
    watched["metrics"] = [loss_metric(SquaredLoss())]
    model = reloaded(fitted(12, prior=forest, **watched), tmp_path / "model")
    model._model = replace(model._model, chosen={"maxIter": 12, "maxLeaves": 31})
    assert 1 < model.bestIteration < 12
    for added in 0, 1, 11:
        found, expected = model.truncated(3 + added), fitted(added, prior=forest, **watched)
        assert_same(found, expected)
        assert found.metricHistory == expected.metricHistory
        assert found.bestIteration == expected.bestIteration
        assert found.chosenParams == {"maxIter": added, "maxLeaves": 31}
    model.clear(model.maxIter)
    assert model.truncated(5).getMaxIter() == 2
    assert_same(model.truncated(2), fitted(2, **FOREST))
    assert (model.truncated(2).metricHistory, model.truncated(2).bestIteration) == ({}, None)


def test_only_the_derivations_that_are_still_needed_stay(tmp_path):
    def stump(tree, feature, threshold):
        split = TreeNode(tree, 0.0, 2.0, 2, feature, threshold=threshold)
        return [split, TreeNode(tree, 1.0 + tree, 1.0, 1), TreeNode(tree, -1.0, 1.0, 1)]

    encoding = TargetEncoding(4, pa.array([1.0, 2.0]), np.array([[1.0], [-1.0], [0.0]]))
    trees = Ensemble.of([*stump(0, 6, 0.5), *stump(1, 5, 2.5)], np.zeros(1), {})
    trees = replace(trees, derived=Derived(5, [Calendar(0, ["weekday"]), encoding]))
    whole = HistBoostRegressionModel(TreeModel(SCHEMA, Value(), trees))
    first = reloaded(whole.truncated(1), tmp_path / "model")
    assert first.treesToPandas().featureName[0] == "f4.target"
    assert len(first._ensemble.derived) == 1
    np.testing.assert_array_equal(first.scoreLocal(X)["prediction"], np.where(X[:, 4] == 1, -1, 1))


@pytest.mark.parametrize(
    "params", [{"zero_as_missing": True}, {"boosting": "rf", "subsample": 0.5, "subsample_freq": 1}]
)
def test_an_imported_model_is_cut_as_lightgbm_cuts_it(tmp_path, params):
    rows = lightgbm.Dataset(X, Y, categorical_feature=[4])
    theirs = lightgbm.train({"verbose": -1, "num_threads": 1, "num_leaves": 3} | params, rows, 12)
    model = reloaded(HistBoostRegressionModel.fromLightGBM(theirs), tmp_path / "whole")
    for n in 1, 7:
        found = reloaded(model.truncated(n), tmp_path / str(n)).scoreLocal(X)["prediction"]
        np.testing.assert_allclose(found, theirs.predict(X, num_iteration=n), atol=1e-12)


def test_an_iteration_of_xgboost_may_have_several_trees():
    theirs = xgboost.XGBRegressor(n_estimators=4, num_parallel_tree=3, subsample=0.5, n_jobs=1)
    model = HistBoostRegressionModel.fromXGBoost(theirs.fit(X, Y))
    expected = theirs.predict(X, iteration_range=(0, 2))
    np.testing.assert_allclose(model.truncated(2).scoreLocal(X)["prediction"], expected, atol=1e-5)
    for n in 5, -1, 1.0, True, None:
        with pytest.raises(InputError, match="n must be from 0 to the model's 4 iterations"):
            model.truncated(n)
