import pickle
import pydoc

import numpy as np
import pytest

from spark_hist_boost import (
    HistBoostClassificationModel,
    HistBoostClassifier,
    HistBoostRegressor,
    InputError,
)
from spark_hist_boost.trees.train.settings import TreeSettings

DEFAULTS = {
    "maxIter": 100,
    "stepSize": 0.1,
    "maxLeaves": 31,
    "maxDepth": -1,
    "maxBins": 255,
    "minInstancesPerNode": 20,
    "minSumHessian": 1e-3,
    "minSplitGain": 0,
    "regLambda": 0,
    "regAlpha": 0,
    "subsamplingRate": 1,
    "featureFraction": 1,
    "featureSubsetStrategy": "all",
    "seed": 0,
    "maxCategoriesPerSplit": 32,
    "minInstancesPerCategory": 100,
    "categorySmoothing": 10,
    "categoryRegLambda": 10,
    "treeLearner": "data",
    "topK": 20,
    "splitMethod": "hist",
    "maxMemoryInMB": 512,
    "execution": "auto",
    "aggregationDepth": 2,
}


@pytest.mark.parametrize("estimator", [HistBoostClassifier, HistBoostRegressor])
def test_defaults(estimator):
    assert {name: estimator().getOrDefault(name) for name in DEFAULTS} == DEFAULTS


def test_getters_setters_and_copies():
    estimator = HistBoostClassifier(maxLeaves=np.int32(7)).setStepSize(np.float32(0.5))
    copy = estimator.setParams(weightCol="w").copy({estimator.maxLeaves: 9})
    assert (estimator.getMaxLeaves(), copy.getMaxLeaves(), copy.getStepSize()) == (7, 9, 0.5)
    assert copy.setWeightCol(None).getWeightCol() is None
    assert estimator.getWeightCol() == "w"
    assert estimator._as_settings(TreeSettings).max_leaves == 7


def test_help_on_a_getter_or_setter_shows_the_params_text():
    estimator = HistBoostClassifier()
    for name in ("getMaxLeaves", "setMaxLeaves"):
        shown = pydoc.render_doc(getattr(estimator, name), renderer=pydoc.plaintext)
        assert f"{name}(" in shown
        assert estimator.maxLeaves.doc in " ".join(shown.split())


def test_a_pickled_estimator_keeps_its_values_and_checks():
    estimator = pickle.loads(pickle.dumps(HistBoostClassifier(maxLeaves=7)))
    assert estimator.getMaxLeaves() == 7
    with pytest.raises(InputError, match="maxLeaves must be"):
        estimator.setMaxLeaves(1)


def test_models_can_change_only_what_scoring_uses():
    assert hasattr(HistBoostClassificationModel, "setThresholds")
    assert hasattr(HistBoostClassificationModel, "getMaxIter")
    assert not hasattr(HistBoostClassificationModel, "setMaxIter")


@pytest.mark.parametrize(
    ("wrong", "ours"),
    [
        ("n_estimators", "maxIter"),
        ("numLeaves", "maxLeaves"),
        ("minInfoGain", "minSplitGain"),
        ("learning_rate", "stepSize"),
        ("max_depth", "maxDepth"),
        ("lableCol", "labelCol"),
        ("zzz", "maxBins"),
    ],
)
def test_an_unknown_param_gets_ours_offered(wrong, ours):
    with pytest.raises(InputError, match=f"no param '{wrong}'.*{ours}"):
        HistBoostRegressor(**{wrong: 1})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("maxLeaves", 1),
        ("maxIter", 2.5),
        ("maxIter", True),
        ("maxBins", 70_000),
        ("stepSize", 0),
        ("stepSize", "fast"),
        ("regLambda", float("nan")),
        ("subsamplingRate", 1.5),
        ("execution", "gpu"),
        ("featureSubsetStrategy", "0"),
        ("featuresCols", "age"),
        ("featuresCols", ["a", "a"]),
        ("categoricalFeatures", [-1]),
        ("thresholds", [0, 0, 1]),
    ],
)
def test_a_bad_value_is_refused_also_in_a_param_map(name, value):
    estimator = HistBoostClassifier()
    with pytest.raises(InputError, match=f"{name} must be"):
        estimator.setParams(**{name: value})
    with pytest.raises(InputError, match=f"{name} must be"):
        estimator.copy({estimator.getParam(name): value})
