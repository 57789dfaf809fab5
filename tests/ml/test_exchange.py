"""Models that come from LightGBM and XGBoost, and that go on to the other. No JVM is needed."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

from spark_hist_boost import (
    HistBoostClassificationModel,
    HistBoostRankingModel,
    HistBoostRegressionModel,
    InputError,
)
from spark_hist_boost.serving.links import Value
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from tests.local import fit, sample
from tests.peers import as_lightgbm, as_xgboost

KINDS = {
    0: HistBoostRegressionModel,
    2: HistBoostClassificationModel,
    3: HistBoostClassificationModel,
}
# On so few rows, the libraries' threads only wait for each other.
LIGHT, ONE_THREAD = {"verbose": -1, "num_threads": 1}, {"nthread": 1}
SHOPS = np.array(["z", "b b", "A", "c", "d", "e", "f", "g", "h"])


def table(seed, classes, *, words):
    x, y = sample(1500, seed, classes)
    rng = np.random.default_rng(seed)
    x[rng.random(x.shape) < 0.05 * seed] = np.nan  # also where training had none
    x[rng.random(len(x)) < 0.1, 4] = np.nan
    rows = pd.DataFrame(x, columns=list("abcde"))
    if words:
        rows["e"] = pd.Categorical.from_codes(np.nan_to_num(x[:, 4], nan=-1).astype(int), SHOPS)
    return rows, y


def raw_scores(model, rows):
    scored = model.scoreLocal(rows)
    raw = scored.get("rawPrediction", scored["prediction"][:, None])
    return raw[:, 1:] if raw.shape[1] == 2 else raw


def margins(booster, rows):
    matrix = xgboost.DMatrix(rows, enable_categorical=True)
    return booster.predict(matrix, output_margin=True).reshape(len(rows), -1)


@pytest.mark.parametrize("words", [False, True])
@pytest.mark.parametrize(
    ("classes", "params"),
    [
        (0, {"objective": "regression"}),
        (0, {"objective": "quantile"}),
        (0, {"objective": "regression", "min_gain_to_split": 1e9}),
        (2, {"objective": "binary"}),
        (3, {"objective": "multiclass", "num_class": 3}),
    ],
)
def test_lightgbms_models_score_alike_here_and_in_xgboost(classes, params, words):
    data = lightgbm.Dataset(*table(0, classes, words=words), categorical_feature=["e"])
    booster = lightgbm.train(params | LIGHT | {"min_data_per_group": 10}, data, 6)
    model = KINDS[classes].fromLightGBM(booster.model_to_string().replace("\n", "\r\n"))
    rows = table(1, classes, words=words)[0].astype(dict.fromkeys("abcd", np.float32))
    expected = booster.predict(rows, raw_score=True).reshape(len(rows), -1)
    np.testing.assert_allclose(raw_scores(model, rows), expected, rtol=0, atol=1e-12)
    again = KINDS[classes].fromLightGBM(model.toLightGBM())
    np.testing.assert_array_equal(raw_scores(again, rows), raw_scores(model, rows))
    if model.totalNumNodes > 1:
        np.testing.assert_allclose(margins(as_xgboost(model), rows), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "params", [{"sigmoid": 2.5}, {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1}]
)
def test_lightgbms_other_links_give_its_probabilities(params):
    x, y = sample(classes=2)
    booster = lightgbm.train(params | LIGHT | {"objective": "binary"}, lightgbm.Dataset(x, y), 4)
    model = HistBoostClassificationModel.fromLightGBM(booster.model_to_string())
    np.testing.assert_allclose(
        model.scoreLocal(x)["probability"][:, 1], booster.predict(x), atol=1e-12
    )


@pytest.mark.parametrize("words", [False, True])
@pytest.mark.parametrize(
    ("classes", "params"),
    [
        (0, {"objective": "reg:squarederror"}),
        (2, {"objective": "binary:logistic"}),
        (3, {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2}),
    ],
)
def test_xgboosts_models_score_and_explain_alike(classes, params, words):
    kinds = {"enable_categorical": True, "feature_types": list("qqqqc")}
    booster = xgboost.train(
        params | ONE_THREAD, xgboost.DMatrix(*table(0, classes, words=words), **kinds), 5
    )
    model = KINDS[classes].fromXGBoost(booster.save_raw("json")).setContributionCol("shap")
    rows, _ = table(1, classes, words=words)
    np.testing.assert_allclose(raw_scores(model, rows), margins(booster, rows), rtol=0, atol=1e-5)
    np.testing.assert_allclose(
        margins(as_xgboost(model), rows), margins(booster, rows), rtol=0, atol=1e-5
    )
    theirs = booster.predict(xgboost.DMatrix(rows, **kinds), pred_contribs=True)
    np.testing.assert_allclose(
        model.scoreLocal(rows)["shap"], theirs.reshape(len(rows), -1), atol=2e-5
    )


@pytest.mark.parametrize(
    ("kind", "objective"),
    [
        *((HistBoostRegressionModel, name) for name in ("poisson", "gamma", "tweedie")),
        (HistBoostRankingModel, "lambdarank"),
    ],
)
def test_links_and_rankers_make_the_round_trip(kind, objective):
    x, y = sample(classes=3)
    x = x.astype(np.float32)
    data = lightgbm.Dataset(x, y + 1, group=[20] * 100)
    booster = lightgbm.train(LIGHT | {"objective": objective}, data, 4)
    model = kind.fromLightGBM(booster.model_to_string())
    for predictions, tolerance in [
        (model.scoreLocal(x)["prediction"], 1e-12),
        (as_lightgbm(model).predict(x), 1e-12),
        (as_xgboost(model).inplace_predict(x), 1e-5),
        (kind.fromXGBoost(as_xgboost(model).save_raw("json")).scoreLocal(x)["prediction"], 1e-5),
    ]:
        np.testing.assert_allclose(predictions, booster.predict(x), rtol=0, atol=tolerance)


def test_float64_values_round_as_in_xgboost():
    x = np.array([[1.0], [1 + 2.0**-23], [1 + 2.0**-22]] * 9)
    booster = xgboost.train(ONE_THREAD, xgboost.DMatrix(x, np.arange(27) % 3), 3)
    near = 1 + np.arange(-2, 19)[:, None] * 2.0**-26
    model = HistBoostRegressionModel.fromXGBoost(booster.save_raw("json"))
    np.testing.assert_allclose(raw_scores(model, near), margins(booster, near), atol=1e-6)


def ours(x, y, **params):
    trees = fit(x, y, **params).learner.ensemble()
    return HistBoostRegressionModel(TreeModel(InputSchema(x.shape[1], [], []), Value(), trees))


@pytest.mark.parametrize("shift", [0, -3, 10**12])
def test_numeric_categories_of_any_size_reach_both_libraries(shift):
    x, y = sample()
    x[:, :4], x[:, 4] = x[:, :4].astype(np.float32), x[:, 4] + shift
    model = ours(x, y, categorical=[4], max_iter=5)
    rows = pd.DataFrame(x).astype({4: int}).astype({4: "category"})
    expected = raw_scores(model, x)
    assert list(model.exportedCategories) == (["f4"] if shift else [])
    np.testing.assert_allclose(margins(as_xgboost(model), rows), expected, rtol=0, atol=1e-5)
    theirs = as_lightgbm(model).predict(rows)
    np.testing.assert_allclose(theirs, expected[:, 0], rtol=0, atol=1e-12)
    for listed in model.exportedCategories.values():
        x[:, 4] = np.searchsorted(listed, x[:, 4])
    np.testing.assert_allclose(margins(as_xgboost(model), x), expected, rtol=0, atol=1e-5)
    theirs = as_lightgbm(model).predict(x)
    np.testing.assert_allclose(theirs, expected[:, 0], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"objective": "cross_entropy_lambda"}, "'cross_entropy_lambda' cannot be read"),
        ({"reg_sqrt": True}, "objective 'regression sqrt' cannot be read"),
        ({"linear_tree": True}, "linear trees"),
        ({"objective": "binary"}, "Use HistBoostClassificationModel"),
    ],
)
def test_what_would_score_otherwise_is_refused_from_lightgbm(params, message):
    booster = lightgbm.train(
        LIGHT | {"objective": "regression"} | params, lightgbm.Dataset(*sample(classes=2)), 2
    )
    with pytest.raises(InputError, match=message):
        HistBoostRegressionModel.fromLightGBM(booster.model_to_string())


@pytest.mark.parametrize(
    ("params", "targets", "message"),
    [
        ({"objective": "binary:hinge"}, 1, "'binary:hinge' cannot be read"),
        ({"booster": "dart", "rate_drop": 0.5}, 1, "only gbtree"),
        ({"booster": "gblinear"}, 1, "only gbtree"),
        ({"multi_strategy": "multi_output_tree"}, 2, "vector leaves"),
    ],
)
def test_what_would_score_otherwise_is_refused_from_xgboost(params, targets, message):
    x, y = sample(classes=2)
    booster = xgboost.train(
        params | ONE_THREAD, xgboost.DMatrix(x, np.column_stack([y] * targets)), 2
    )
    with pytest.raises(InputError, match=message):
        HistBoostRegressionModel.fromXGBoost(booster.save_raw("json"))


@pytest.mark.parametrize("library", ["LightGBM", "XGBoost"])
def test_a_path_or_a_cut_model_is_refused(library):
    whole = getattr(ours(*sample(), max_iter=2), f"to{library}")()
    for text in "model.txt", whole[: len(whole) // 2], None:
        with pytest.raises(InputError, match=f"not a whole model in {library}'s"):
            getattr(HistBoostRegressionModel, f"from{library}")(text)


@pytest.mark.parametrize(
    ("classes", "method"),
    [(0, "predict"), (2, "predict"), (2, "predictRaw"), (2, "predictProbability")],
)
def test_one_row_is_not_scored_without_its_offset(classes, method):
    x, y = sample(100, classes=classes)
    params = LIGHT | {"objective": "binary" if classes else "regression"}
    booster = lightgbm.train(params, lightgbm.Dataset(x, y), 1)
    model, row = KINDS[classes].fromLightGBM(booster.model_to_string()), x[0].tolist()
    plain = getattr(model, method)(row)
    with pytest.raises(InputError, match=r"'exposure' \(offsetCol\)"):
        getattr(model.setOffsetCol("exposure"), method)(row)
    assert len(model.predictLeaf(row)) == 1
    assert getattr(model.setOffsetCol(None), method)(row) == plain
