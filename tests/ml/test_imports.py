"""An imported model gives its library's own `predict`, or the import raises. No JVM is needed."""

import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

from spark_hist_boost import HistBoostClassificationModel as Classifier
from spark_hist_boost import HistBoostRegressionModel as Regressor
from spark_hist_boost import HistBoostRegressor, InputError
from tests.local import sample
from tests.peers import CITIES, SPELLINGS, assert_exports_agree, predictions

LIGHT = {"verbose": -1, "n_jobs": 1, "min_data_per_group": 5, "min_child_samples": 5}
NAMES = ["home city", "größe", "a=b", "it's", "x.y", "日本 語", "o_>18", "a b c"]


def in_xgboost(rows, labels, kind=xgboost.XGBRegressor, **params):
    params = {"n_estimators": 4, "n_jobs": 1, "enable_categorical": True} | params
    return kind(**params).fit(rows, labels)


def in_lightgbm(rows, labels, categorical="auto", **params):
    estimator = lightgbm.LGBMRegressor(n_estimators=4, learning_rate=0.5, **LIGHT, **params)
    return estimator.fit(rows, labels, categorical_feature=categorical)


def as_json(estimator):
    return estimator.get_booster().save_raw("json")


def assert_agrees(model, theirs, rows, ours=None):
    expected = theirs.predict_proba(rows) if hasattr(theirs, "classes_") else theirs.predict(rows)
    found = predictions(model, rows if ours is None else ours)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def by_city(cities):
    codes = np.arange(60 * len(cities)) % len(cities)
    return pd.DataFrame({"city": pd.Categorical.from_codes(codes, cities)}), codes * 1.0


@pytest.mark.parametrize(("classes", "parallel"), [(0, 1), (3, 2)])
def test_xgboost_stops_at_its_best_iteration_unless_it_is_a_booster(classes, parallel):
    x, y = sample(500, classes=classes)
    kind, ours = (
        (xgboost.XGBClassifier, Classifier) if classes else (xgboost.XGBRegressor, Regressor)
    )
    theirs = kind(early_stopping_rounds=3, learning_rate=1, num_parallel_tree=parallel, n_jobs=1)
    theirs.fit(x[:300], y[:300], eval_set=[(x[300:], y[300:])], verbose=False)
    booster, rows = theirs.get_booster(), xgboost.DMatrix(x)
    assert theirs.best_iteration + 1 < booster.num_boosted_rounds()
    assert_agrees(ours.fromXGBoost(theirs), theirs, x)
    assert_agrees(ours.fromXGBoost(as_json(theirs)), theirs, x)
    for model, expected in [
        (ours.fromXGBoost(booster), booster.predict(rows)),
        (ours.fromXGBoost(theirs, iterations=2), booster.predict(rows, iteration_range=(0, 2))),
    ]:
        np.testing.assert_allclose(predictions(model, x), expected, atol=1e-5)
    with pytest.raises(InputError, match="iterations must be from 1 to"):
        ours.fromXGBoost(theirs, iterations=1000)


def test_lightgbm_stops_at_its_best_iteration():
    x, y = sample(500)
    booster = lightgbm.train(
        {"objective": "regression", "learning_rate": 1, "early_stopping_round": 3} | LIGHT,
        lightgbm.Dataset(x[:300], y[:300]),
        valid_sets=[lightgbm.Dataset(x[300:], y[300:])],
        keep_training_booster=True,
    )
    last = booster.current_iteration()
    assert booster.best_iteration < last
    assert_agrees(Regressor.fromLightGBM(booster), booster, x)
    found = predictions(Regressor.fromLightGBM(booster, iterations=last), x)
    np.testing.assert_allclose(found, booster.predict(x, num_iteration=last), atol=1e-12)


@pytest.mark.parametrize("labels", [[-1, 1], [1, 2, 5], ["no", "yes"], [False, True]])
def test_lightgbms_classifier_brings_its_classes(labels):
    x, y = sample(300, classes=len(labels))
    rows = pd.DataFrame(x, columns=list("abcde"))
    theirs = lightgbm.LGBMClassifier(n_estimators=3, **LIGHT)
    theirs.fit(rows, np.array(labels)[y.astype(int)])
    model = Classifier.fromLightGBM(theirs).setPredictedLabelCol("label")
    np.testing.assert_array_equal(model.scoreLocal(rows)["label"], theirs.predict(rows))


@pytest.mark.parametrize("cities", [CITIES, ["Århus", "Bern", "Zagreb"], ["Bern", "Café"]])
def test_xgboosts_categories_need_not_be_ascii(cities):
    rows, labels = by_city(cities)
    theirs = in_xgboost(rows, labels)
    model = Regressor.fromXGBoost(as_json(theirs))
    assert_agrees(model, theirs, rows, rows.astype(str))
    unknown = pd.DataFrame({"city": ["Zagreg", "Zürichberg", "bern", None]})
    assert len(set(predictions(model, unknown))) == 1


@pytest.mark.parametrize("version", [[3, 2, 0], [3, 4, 1]])
def test_xgboosts_categories_may_be_cut_by_bytes(version):
    """As all versions save Arrow's, and later ones pandas' too."""
    rows, labels = by_city(["Bern", "K__ln", "Paris", "Z__rich"])
    theirs = in_xgboost(rows, labels)
    document = json.loads(as_json(theirs)) | {"version": version}
    (encoding,) = document["learner"]["gradient_booster"]["model"]["cats"]["enc"]
    encoding["values"] = np.frombuffer("".join(CITIES).encode(), np.int8).tolist()
    model = Regressor.fromXGBoost(json.dumps(document))
    assert_agrees(model, theirs, rows, by_city(CITIES)[0])


@pytest.mark.skipif(xgboost.__version__ >= "3.4", reason="it saves them whole")
def test_the_categories_that_xgboost_lost_are_taken_from_a_frame():
    rows, labels = by_city(["東京", "大阪", "札幌"])
    theirs = in_xgboost(rows, labels)
    with pytest.raises(InputError, match=r"as in 'city'\. Pass frame="):
        Regressor.fromXGBoost(theirs)
    with pytest.raises(InputError, match="'city' in frame are not those of training"):
        Regressor.fromXGBoost(theirs, frame=by_city(CITIES[:3])[0])
    assert_agrees(Regressor.fromXGBoost(theirs, frame=rows[:0]), theirs, rows)
    with pytest.raises(InputError, match=r"Import the model again\. Pass frame="):
        Regressor.fromXGBoost(in_xgboost(*by_city(CITIES))).toLightGBM()


def test_the_categories_that_old_xgboost_did_not_save_are_taken_from_a_frame():
    rows, labels = by_city([5, 7, 11])
    theirs = in_xgboost(rows, labels)
    document = json.loads(as_json(theirs)) | {"version": [2, 1, 4]}
    document["learner"]["gradient_booster"]["model"].pop("cats", None)
    with pytest.raises(InputError, match=r"saved no categories\. Pass frame="):
        Regressor.fromXGBoost(json.dumps(document))
    assert_agrees(Regressor.fromXGBoost(json.dumps(document), frame=rows), theirs, rows)


def with_gaps(missing):
    x, y = sample(600)
    gaps = np.random.default_rng(1).random(x.shape) < 0.3
    return np.where(gaps, missing, x), y + 3 * gaps[:, 0] - 2 * gaps[:, 4]


@pytest.mark.parametrize("missing", [0.0, -999, 0.1, np.inf, -np.inf])
def test_xgboosts_number_for_missing_is_missing(missing):
    x, y = with_gaps(missing)
    theirs = in_xgboost(x, y, missing=missing, feature_types=list("qqqqc"))
    saved = json.loads(as_json(theirs))
    saved["learner"]["attributes"]["scikit_learn"] = json.dumps({"missing": missing})
    for model in [
        Regressor.fromXGBoost(as_json(theirs), missing=missing),
        Regressor.fromXGBoost(json.dumps(saved)),
        pickle.loads(pickle.dumps(Regressor.fromXGBoost(theirs))),
    ]:
        assert_agrees(model, theirs, x)
    rows = xgboost.DMatrix(x, missing=missing, feature_types=list("qqqqc"))
    explained = theirs.get_booster().predict(rows, pred_contribs=True)
    found = model.setContributionCol("shap").scoreLocal(x)["shap"]
    np.testing.assert_allclose(found, explained, atol=2e-5)

    with pytest.raises(InputError, match="Export it with missing="):
        model.toXGBoost()
    again = xgboost.Booster(model_file=bytearray(model.toXGBoost(missing=missing), "utf-8"))
    np.testing.assert_allclose(again.predict(rows), theirs.predict(x), atol=1e-5)
    assert_agrees(Regressor.fromXGBoost(again), theirs, x)
    if missing:
        with pytest.raises(InputError, match=r"LightGBM would need NaN.*accept=\['missing'\]"):
            model.toLightGBM()
    assert_exports_agree(model, x, missing=np.nan, accept=["missing", "codes"])


def test_a_checkpoint_is_not_resumed_with_another_number_for_missing():
    text = as_json(in_xgboost(*with_gaps(0.0)))
    models = (Regressor.fromXGBoost(text, missing=missing) for missing in (None, 0.0, -999))
    assert len({HistBoostRegressor(initialModel=model)._initial_digest() for model in models}) == 3


def test_xgboosts_sparse_matrices_need_zero_for_missing():
    x, y = with_gaps(0.0)
    rows = scipy.sparse.csr_matrix(x)
    theirs = in_xgboost(rows, y)
    assert_agrees(Regressor.fromXGBoost(theirs, missing=0.0), theirs, rows)
    with pytest.raises(InputError, match=r"Import it with missing=0\.0"):
        Regressor.fromXGBoost(theirs).scoreLocal(rows)


def test_lightgbms_zero_may_be_missing():
    x, y = with_gaps(0.0)
    theirs = in_lightgbm(x, y, [4], zero_as_missing=True).booster_
    model = Regressor.fromLightGBM(theirs)
    assert_agrees(model, theirs, x)
    assert_agrees(model, theirs, scipy.sparse.csr_matrix(x))
    assert_agrees(model, lightgbm.Booster(model_str=model.toLightGBM()), x)


def test_odd_codes_go_where_each_library_sends_them():
    codes = np.append(np.arange(300.0) % 5, [np.nan] * 60)[:, None]
    labels = np.nan_to_num(codes[:, 0], nan=0.0) % 3
    odd = np.array([[1.5, 0.99999999, 2.7, -0.5, -0.0, -1, 5, 9999, 2.0**30, 1e30, np.nan]]).T
    theirs = in_lightgbm(codes, labels, [0]).booster_
    assert_agrees(Regressor.fromLightGBM(theirs), theirs, odd)
    theirs = in_xgboost(codes, labels, feature_types=["c"])
    model = Regressor.fromXGBoost(theirs)
    assert_agrees(model, theirs, odd)
    with pytest.raises(InputError, match=r"accept=\['codes'\]"):
        model.toLightGBM()
    assert_exports_agree(model, odd, accept="codes")


def test_lightgbms_names_find_columns_with_spaces():
    rows, labels = by_city(CITIES)
    rows = rows.rename(columns={"city": "home city"}).assign(age=labels % 2)
    theirs = in_lightgbm(rows, labels)
    assert_agrees(Regressor.fromLightGBM(theirs), theirs, rows, rows.iloc[:, ::-1])
    assert Regressor.fromLightGBM(theirs, frame=rows).featureNames == ["home city", "age"]


def graded(sizes, shops):
    rng = np.random.default_rng(0)
    size, shop, day = (rng.integers(0, count, 600) for count in (len(sizes), len(shops), 3))
    columns = {
        "size": pd.Categorical.from_codes(size, sizes, ordered=True),
        "shop": pd.Categorical.from_codes(shop, shops),
        "day": day,
    }
    return pd.DataFrame(columns), size + 3.0 * (shop == 1) + 2 * (day == 1)


@pytest.mark.parametrize("categorical", ["auto", ["size"], []])
def test_lightgbms_ordered_categories_keep_their_lists(categorical):
    rows, labels = graded(["S", "M", "L", "XL"], [1.5, 2.5, 4.0, 8.0, 9.0])
    rows["day"] += 5  # from 0 to 2, it could be the codes of the shops
    theirs = in_lightgbm(rows, labels, categorical)
    model = Regressor.fromLightGBM(theirs)
    assert_agrees(model, theirs, rows)
    assert_exports_agree(model, rows)


@pytest.mark.parametrize(
    ("sizes", "shops"), [(["S", "M", "L", "XL"], list("abc")), ([30, 20, 10], [7, 8, 9])]
)
def test_lightgbms_lists_are_not_guessed_beside_a_column_of_codes(sizes, shops):
    rows, labels = graded(sizes, shops)
    theirs = in_lightgbm(rows, labels, ["shop", "day"])
    with pytest.raises(InputError, match=r"does not tell which columns those are\. Pass frame="):
        Regressor.fromLightGBM(theirs)
    assert_agrees(Regressor.fromLightGBM(theirs, frame=rows.assign(y=labels)), theirs, rows)


def test_lightgbms_ordered_numbers_are_not_guessed_beside_small_counts():
    rooms, stars = np.random.default_rng(0).integers(0, [3, 2], (300, 2)).T
    rows = pd.DataFrame(
        {"rooms": rooms, "stars": pd.Categorical.from_codes(stars, [3, 4, 5], ordered=True)}
    )
    theirs = in_lightgbm(rows, rooms + 3.0 * stars)
    with pytest.raises(InputError, match="Pass frame="):
        Regressor.fromLightGBM(theirs)
    assert_agrees(Regressor.fromLightGBM(theirs, frame=rows), theirs, rows)


@pytest.mark.parametrize(
    ("listed", "counts", "categorical"),
    [([1, 2, 3, 4, 5], 5, "auto"), ([0, 1, 2, 3, 4], 5, "auto"), ([1, 2, 3, 4, 5], 2, ["rooms"])],
)
def test_lightgbms_unused_ordered_numbers_are_not_given_to_another_column(
    listed, counts, categorical
):
    rooms, stars = np.random.default_rng(0).integers(0, [counts, 2], (300, 2)).T
    rows = pd.DataFrame(
        {"rooms": rooms, "stars": pd.Categorical.from_codes(stars + 1, listed, ordered=True)}
    )
    theirs = in_lightgbm(rows, rooms + 3.0 * stars, categorical)
    with pytest.raises(InputError, match="Pass frame="):
        Regressor.fromLightGBM(theirs)
    assert_agrees(Regressor.fromLightGBM(theirs, frame=rows), theirs, rows)


def random_table(rng, kinds):
    """Columns of these kinds under odd names, and a signal that depends on each."""
    columns, signal = {}, rng.normal(0, 0.1, 400)
    for name, kind in zip(rng.permutation(NAMES).tolist(), kinds, strict=False):
        codes, count = rng.integers(0, 1000, 400), int(rng.integers(3, 8))
        gaps = rng.random(400) < rng.choice([0, 0.15])
        values = {
            "text": rng.permutation(np.array(SPELLINGS, object))[:count],
            "ordered": rng.permutation(list("stuvwxyz"))[:count].tolist(),
            "whole": rng.permutation([-3, 0, 5, 7, 11, 70_000, 10**12])[:count],
            "fraction": rng.permutation(np.arange(8) / 2)[:count],
            "flag": [False, True],
            "number": rng.normal(size=40).round(1) * rng.integers(0, 2, 40),
        }[kind]
        codes = np.where(gaps, -1, codes % len(values))
        signal += rng.normal(size=len(values) + 1)[codes]
        if kind == "number":
            columns[name] = np.where(gaps, np.nan, values[codes])
        else:
            columns[name] = pd.Categorical.from_codes(codes, values, ordered=kind == "ordered")
    return pd.DataFrame(columns), signal


def random_labels(rng, signal):
    classes = int(rng.choice([0, 0, 2, 3]))
    ranks = signal.argsort().argsort() * classes // len(signal)
    return classes, ranks if classes else np.exp(signal / 3)


def with_odd_numbers(rng, rows, model):
    """Thresholds and their neighbours, zeros, infinities and NaN."""
    rows, trees = rows.copy(), model.treesToPandas()
    for slot, name in enumerate(rows):
        if rows[name].dtype == float:
            cuts = trees.threshold[trees.feature == slot].to_numpy()
            odd = [*cuts, *np.nextafter(cuts, np.inf), 0, -0.0, 1e-40, np.inf, -np.inf, np.nan]
            rows[name] = np.where(
                rng.random(len(rows)) < 0.3, rng.choice(odd, len(rows)), rows[name]
            )
    return rows


@pytest.mark.parametrize("seed", range(12))
def test_random_lightgbm_models_agree(seed):
    rng = np.random.default_rng(seed)
    kinds = ["text", "ordered", "whole", "fraction", "flag", "number", "number"]
    rows, signal = random_table(rng, rng.permutation(kinds)[: rng.integers(2, 8)])
    classes, labels = random_labels(rng, signal)
    params = [
        {},
        {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1},
        {"boosting_type": "dart"},
        {"zero_as_missing": True},
        {"use_missing": False},
    ][seed % 5] | LIGHT
    if classes:
        theirs = lightgbm.LGBMClassifier(n_estimators=4, sigmoid=rng.choice([1, 0.7]), **params)
    else:
        objective = rng.choice(["regression", "poisson", "huber", "tweedie"])
        theirs = lightgbm.LGBMRegressor(n_estimators=4, objective=str(objective), **params)
    theirs.fit(rows, labels)
    kind = Classifier if classes else Regressor
    try:
        model = kind.fromLightGBM(theirs.booster_.model_to_string())
    except InputError as error:
        if "Pass frame=" not in str(error):
            raise
        model = kind.fromLightGBM(theirs, frame=rows)
    new = with_odd_numbers(rng, rows, model)
    for name in new.select_dtypes("category"):
        if isinstance(first := new[name].cat.categories[0], str):  # an unseen one in its place
            new[name] = new[name].cat.rename_categories({first: first.upper() + " "})
    assert_agrees(model, theirs, new)
    assert_exports_agree(model, new, missing=np.nan, accept="precision")


@pytest.mark.parametrize("seed", range(12))
def test_random_xgboost_models_agree(seed):
    rng = np.random.default_rng(seed)
    kinds = ["text", "ordered", "whole", "number", "number"]
    rows, signal = random_table(rng, rng.permutation(kinds)[: rng.integers(2, 6)])
    classes, labels = random_labels(rng, signal)
    params = {
        "missing": [np.nan, 0.0, -999][seed % 3],
        "num_parallel_tree": int(rng.integers(1, 3)),
        "max_cat_to_onehot": int(rng.choice([1, 9])),
        "base_score": rng.choice([None, 0.3]),
    }
    if not classes:
        params["objective"] = str(rng.choice(["reg:squarederror", "count:poisson", "reg:gamma"]))
    kind = xgboost.XGBClassifier if classes else xgboost.XGBRegressor
    theirs = in_xgboost(rows, labels, kind, **params)
    model = (Classifier if classes else Regressor).fromXGBoost(theirs, frame=rows)
    new = with_odd_numbers(rng, rows, model)
    # XGBoost's own frames are read with codes, since it may confuse strings that are not ASCII.
    coded = new.apply(lambda col: col.cat.codes.replace(-1, np.nan) if col.dtype != float else col)
    theirs.get_booster().feature_names = None
    assert_agrees(model, theirs, coded.to_numpy(float), new)
    assert_exports_agree(model, new, missing=np.nan, accept="missing")
