"""LightGBM's and XGBoost's own `predict` on an export gives our scores, or the export raises."""

from dataclasses import replace
from itertools import permutations

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors

from spark_hist_boost import HistBoostClassificationModel as Classifier
from spark_hist_boost import HistBoostRegressionModel as Regressor
from spark_hist_boost import HistBoostRegressor, InputError
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.links import Value
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from tests.local import fit, sample
from tests.peers import (
    CITIES,
    SPELLINGS,
    as_lightgbm,
    as_xgboost,
    assert_exports_agree,
    assert_predicts,
    predictions,
)

NAMES = ["o_<18", "o__18", "o_[18", "a b", "a_b", "a,b", 'q"', "k:v", "größe", "{x}", "a\tb", "\\"]


def trained(rows, labels, classes=(), **settings):
    """Fit without a JVM. The pandas categories of `rows` are categorical, and must be sorted."""
    lists = {s: col.cat.categories for s, (_, col) in enumerate(rows.items()) if col.dtype != float}
    codes = rows.apply(lambda col: col if col.dtype == float else col.cat.codes.replace(-1, np.nan))
    settings = {
        "max_iter": 4,
        "min_instances_per_node": 5,
        "min_instances_per_category": 5,
    } | settings
    x, y = codes.to_numpy(float), np.asarray(labels, float)
    ensemble = fit(
        x, y, classify=bool(classes), categorical=list(lists), **settings
    ).learner.ensemble()
    text = [slot for slot, values in lists.items() if values.inferred_type == "string"]
    vocabularies = {
        slot: pa.array(
            lists[slot][known.to_numpy().astype(int)].astype(str if slot in text else float)
        )
        for slot, known in ensemble.vocabularies.items()
    }
    schema = InputSchema(rows.shape[1], list(rows), text, categorical=list(lists))
    ensemble = replace(ensemble, vocabularies=vocabularies)
    if not classes:
        return Regressor(TreeModel(schema, Value("regression"), ensemble))
    link = Classes(classes, list(range(len(classes))), "double", {})
    return Classifier(TreeModel(schema, link, ensemble))


def by_shop(shops):
    codes = np.arange(60 * len(shops)) % len(shops)
    rows = pd.DataFrame({"shop": pd.Categorical.from_codes(codes, shops)})
    return rows, trained(rows, codes)


def assert_reads_as_it_is(model, *frames):
    """Assert that both exports score the user's frames, without `toExportInput`."""
    in_lightgbm, in_xgboost = as_lightgbm(model), as_xgboost(model)
    for rows in frames:
        expected = predictions(model, rows)
        assert_predicts(in_lightgbm.predict(rows, num_threads=1), expected, 1e-9)
        matrix = xgboost.DMatrix(rows, enable_categorical=True, nthread=1)
        assert_predicts(in_xgboost.predict(matrix), expected)


@pytest.mark.parametrize("shops", [[5, 7, 11], [-2, 7, 10**12], ["a", "b", "c"], CITIES])
def test_a_frame_may_have_any_of_the_categories_in_any_order(shops):
    rows, model = by_shop(shops)
    assert len(set(predictions(model, rows))) == len(shops)
    lists = (some for count in range(len(shops)) for some in permutations(shops, count + 1))
    assert_reads_as_it_is(model, *(pd.DataFrame({"shop": pd.Categorical(s, s)}) for s in lists))
    again = Regressor.fromXGBoost(as_xgboost(model))
    np.testing.assert_allclose(predictions(again, rows), predictions(model, rows), atol=1e-5)


@pytest.mark.parametrize(
    ("shops", "unseen"),
    [([5, 7, 11], [-4, 6, 7, 99]), (["b", "d", "f"], ["", "c", "d", "dd", "z"])],
)
def test_an_unseen_category_is_not_taken_for_the_next_one(shops, unseen):
    model, rows = by_shop(shops)[1], pd.DataFrame({"shop": pd.Categorical(unseen)})
    if xgboost.__version__ < "3.3":
        assert_reads_as_it_is(model, rows)
    else:
        with pytest.raises(xgboost.core.XGBoostError, match="not in the training set"):
            assert_reads_as_it_is(model, rows)
    assert_exports_agree(model, rows)


def test_strings_that_xgboost_would_confuse_reach_it_as_numbers():
    rows, model = by_shop(["一", "丁", "七", "万", "丈"])
    assert_exports_agree(model, rows)
    assert_predicts(as_lightgbm(model).predict(rows), predictions(model, rows))
    with pytest.raises(xgboost.core.XGBoostError, match="data type doesn't match"):
        as_xgboost(model).inplace_predict(rows)
    again = Regressor.fromLightGBM(model.toLightGBM())
    np.testing.assert_array_equal(predictions(again, rows), predictions(model, rows))


def test_lightgbm_refuses_categories_where_training_had_numbers():
    rows = pd.DataFrame({"rooms": np.arange(100.0) % 5 + 3})
    with pytest.raises(ValueError, match="categorical_feature do not match"):
        as_lightgbm(trained(rows, rows.rooms)).predict(rows.astype("category"))


def test_names_are_changed_only_where_a_library_needs_it():
    x = np.random.default_rng(0).normal(size=(200, len(NAMES)))
    rows = pd.DataFrame(x, index=np.arange(200)[::-1], columns=NAMES)
    model = trained(rows, x.sum(axis=1))
    given = model.toExportInput(rows.iloc[:, ::-1].assign(label=1))
    assert list(given) == ["o__18_2", "o__18", "o__18_3", *NAMES[3:10], "a_b_2", "\\"]
    assert as_xgboost(model).feature_names == list(given)
    assert given.index.equals(rows.index)
    assert len(set(as_lightgbm(model).dump_model()["feature_names"])) == len(NAMES)
    assert_exports_agree(model, rows)


def test_an_offset_must_be_accepted_and_can_be_added_there():
    x, y = sample(300)
    rows = pd.DataFrame(x[:, :2], columns=["a", "b"])
    model, offsets = trained(rows, y).setOffsetCol("base"), x[:, 2]
    for export in model.toLightGBM, model.toXGBoost:
        with pytest.raises(InputError, match=r"'base' \(offsetCol\).*accept=\['offsetCol'\]"):
            export()
    expected, given = predictions(model, rows.assign(base=offsets)), model.toExportInput(rows)
    assert_predicts(as_lightgbm(model, accept="offsetCol").predict(given) + offsets, expected)
    booster = as_xgboost(model, accept=["offsetCol"])
    assert_predicts(booster.predict(xgboost.DMatrix(given, base_margin=offsets)), expected)


def test_thresholds_must_be_accepted():
    x, y = sample(300, classes=2)
    rows = pd.DataFrame(x[:, :2], columns=["a", "b"])
    model = trained(rows, y, [0.0, 1.0]).setThresholds([0.9, 0.1])
    for export in model.toLightGBM, model.toXGBoost:
        with pytest.raises(InputError, match=r"accept=\['thresholds'\]"):
            export()
    assert_exports_agree(model, rows, accept="thresholds")
    assert_exports_agree(model.setThresholds([0.5, 0.5]), rows)
    for wrong in "offset", True:
        with pytest.raises(InputError, match="accept must list some of offsetCol"):
            model.toLightGBM(accept=wrong)


@pytest.mark.parametrize("leaves", [2, 31])
def test_values_that_float32_merges_must_be_accepted(leaves):
    rows = pd.DataFrame({"time": 1.7e9 + np.arange(120.0)})
    model = trained(rows, np.arange(120), max_iter=1, max_leaves=leaves)
    with pytest.raises(InputError, match=r"merges values of 'time'.*accept=\['precision'\]"):
        model.toXGBoost()
    assert as_xgboost(model, accept="precision").num_boosted_rounds() == 1
    assert_predicts(as_lightgbm(model).predict(rows), predictions(model, rows), 1e-9)


def test_values_that_lightgbm_reads_as_zero_must_be_accepted():
    rows = pd.DataFrame({"p": 10.0 ** -np.arange(120.0)})
    with pytest.raises(InputError, match=r"'p' below 1e-35.*accept=\['precision'\]"):
        trained(rows, np.arange(120)).toLightGBM()


def test_a_decimal_halfway_between_two_others_goes_our_way():
    rows = pd.DataFrame({"price": np.arange(400) % 40 / 10})
    model = trained(rows, np.arange(400) % 40, max_leaves=40)
    assert_reads_as_it_is(model, pd.DataFrame({"price": np.arange(80) * 5 / 100}))


@pytest.mark.parametrize("seed", range(16))
def test_random_models_agree(seed):
    rng = np.random.default_rng(seed)
    pools = [
        np.array(SPELLINGS, object),
        np.array(list("abcdefg"), object),
        np.array([0, 1, 5, 7, 11, 40, 900]),
        np.array([-3, 0, 5, 70_000, 10**12]),
        np.array([False, True]),
    ]
    numbers = [
        rng.normal(size=300),
        rng.normal(size=9).round(1) * rng.integers(0, 2, 9),
        1.7e9 + 3600 * np.arange(200.0),
        np.array([-np.inf, -1, 0, 2.5, np.inf]),
    ]
    columns, new, signal = {}, {}, rng.normal(0, 0.1, 500)
    for name, pick in zip(rng.permutation(NAMES).tolist(), rng.permutation(9)[:5], strict=False):
        pool = [*pools, *numbers][pick]
        values = np.sort(rng.permutation(pool)[: rng.integers(2, 9)]) if pick < 5 else pool
        gaps = rng.random(500) < rng.choice([0, 0.15])
        codes = np.where(gaps, -1, rng.integers(0, len(values), 500))
        signal += rng.normal(size=len(values) + 1)[codes] * rng.choice([0, 1, 1])
        columns[name] = np.where(gaps, np.nan, values[codes]) if pick >= 5 else None
        if pick < 5:
            columns[name] = pd.Categorical.from_codes(codes, values)
        new[name] = rng.choice(np.array([*pool.tolist(), None], object), 500)
    count = int(rng.choice([0, 2, 3]))
    labels = signal.argsort().argsort() * count // 500 if count else signal
    forest = {"boosting_type": "rf", "subsampling_rate": 0.7} if seed % 4 == 0 else {}
    model = trained(pd.DataFrame(columns), labels, list(range(count)), max_leaves=12, **forest)
    trees, rows = model.treesToPandas(), pd.DataFrame(new)
    for name, cuts in trees.dropna(subset="threshold").groupby("featureName").threshold:
        near = [*cuts, *np.nextafter(cuts, np.inf), *np.nextafter(cuts, -np.inf)]
        odd = [x for x in near if not 0 < abs(x) < 1e-35] + [0.0, np.inf, -np.inf, 1e300]
        rows[name] = np.where(rng.random(500) < 0.5, rng.choice(odd, 500), rows[name].astype(float))
    assert_exports_agree(model, rows)


def fitted(spark, rows, **params):
    params = {"featuresCols": list(rows)[:-1], "maxIter": 3, "minInstancesPerNode": 5} | params
    return HistBoostRegressor(**params).fit(spark.createDataFrame(rows).coalesce(1))


@pytest.mark.slow
def test_raw_columns_of_every_type_reach_both_libraries(spark):
    x, y = sample(400)
    rows = pd.DataFrame(
        {
            "shop": np.array([5, 7, 11])[x[:, 4].astype(int) % 3],
            "unused": 3,
            "city": np.array(CITIES)[x[:, 2].astype(int) % 4],
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta((x[:, 0] * 500).round(), "h"),
            "flag": x[:, 1] > 0,
            "label": y,
        }
    )
    model = fitted(spark, rows, categoricalFeatures=["shop", "unused"])
    assert set(model.importancesToPandas().featureName) == {"shop", "city", "at", "flag"}
    assert_exports_agree(model, rows.replace({"city": {"Köln": " KÖLN", "Bern": "Oslo"}}))
    given = model.toExportInput(rows).assign(shop=rows.shop.astype("category"))
    assert_predicts(as_lightgbm(model).predict(given), predictions(model, rows))
    assert_predicts(as_xgboost(model).inplace_predict(given), predictions(model, rows))


@pytest.mark.slow
def test_xgboost_scores_sparse_matrices_if_training_was_sparse(spark):
    x, y = sample(400)
    x[np.random.default_rng(1).random(x.shape) < 0.3] = 0

    def model_of(values, vector):
        listed = [(vector(row), float(label)) for row, label in zip(values, y, strict=True)]
        estimator = HistBoostRegressor(maxIter=3, categoricalFeatures=[4])
        return estimator.fit(spark.createDataFrame(listed, ["features", "label"]))

    def sparse(row):
        return Vectors.sparse(5, np.flatnonzero(row), row[row != 0])

    def assert_scores(booster, model, rows):
        assert_predicts(booster.predict(xgboost.DMatrix(rows)), predictions(model, rows))

    whole = np.nan_to_num(x)
    rare = np.where(np.random.default_rng(2).random(x.shape) < 0.5, 0, whole)
    for values, vector in (whole, sparse), (rare, Vectors.dense):
        model = model_of(values, vector)
        assert_scores(as_xgboost(model), model, values)
        assert_scores(as_xgboost(model), model, scipy.sparse.csr_matrix(values))
    with pytest.raises(InputError, match=r"has missing values.*missing=float\('nan'\) here"):
        model.toExportInput(np.where(rare > 1, np.nan, rare))
    assert_exports_agree(model, np.where(rare > 1, np.nan, rare), missing=np.nan)
    model = model_of(x, sparse)
    with pytest.raises(InputError, match=r"Pass missing=float\('nan'\).*missing=0\.0"):
        model.toXGBoost()
    assert_scores(as_xgboost(model, missing=np.nan), model, x)
    assert_scores(as_xgboost(model, missing=0.0), model, scipy.sparse.csr_matrix(whole))
    assert_predicts(as_lightgbm(model).predict(scipy.sparse.csr_matrix(x)), predictions(model, x))


@pytest.mark.slow
def test_xgboost_scores_sparse_matrices_if_plain_columns_had_many_zeros(spark):
    x, draws = np.random.default_rng(0).normal(size=(2, 400, 3))

    def model_of(values):
        rows = pd.DataFrame(values, columns=list("abc"))
        return fitted(spark, rows.assign(label=np.nansum(np.abs(values), axis=1)))

    values = np.where(draws > 0.6, 0, x)  # about a quarter
    model = model_of(values)
    for rows in values, scipy.sparse.csr_matrix(values):
        assert_predicts(as_xgboost(model).inplace_predict(rows), predictions(model, rows))
    model = model_of(np.where(draws > -0.6, 0, np.where(x > 1, np.nan, x)))
    with pytest.raises(InputError, match=r"many zeros and on NaN.*missing=0\.0"):
        model.toXGBoost()


def test_an_import_keeps_its_rules_when_it_goes_on_and_is_saved(spark, tmp_path):
    x, y = sample(400)
    gaps = np.random.default_rng(1).random(400) < 0.3
    city = pd.Categorical(np.array(CITIES)[x[:, 2].astype(int) % 4])
    rows = pd.DataFrame({"a": np.where(gaps, -999, x[:, 0].clip(-1, 1)), "city": city})
    labels = y + 3 * rows.a.clip(0, 1) + 3 * gaps + city.codes
    theirs = xgboost.XGBRegressor(n_estimators=3, missing=-999, enable_categorical=True, n_jobs=1)
    codes = xgboost.XGBRegressor(n_estimators=3, feature_types=["c"], n_jobs=1)
    days = np.where(gaps, np.nan, x[:, 4])[:, None]
    for peer, earlier, later in [
        (theirs.fit(rows, labels), rows, rows.astype({"city": str})),
        (
            codes.fit(days, np.nan_to_num(days[:, 0]) % 3),
            days + 3,
            pd.DataFrame({"f0": days[:, 0] + 3}),
        ),
    ]:
        initial, categorical = Regressor.fromXGBoost(peer), list(later)[-1:]
        params = {"initialModel": initial, "categoricalFeatures": categorical, "stepSize": 1e-9}
        model = fitted(spark, later.assign(label=labels), **params)
        model.write().overwrite().save(str(tmp_path / "model"))
        loaded = Regressor.loadLocal(tmp_path / "model")
        assert loaded.getNumTrees == 6
        assert_predicts(predictions(loaded, later), peer.predict(earlier))
        loss = np.mean((labels - peer.predict(earlier)) ** 2) / 2
        assert model.summary.objectiveHistory[0] == pytest.approx(loss, rel=1e-4)


def test_lightgbms_names_find_sparks_columns_with_spaces(spark):
    x, y = sample(200)
    rows = pd.DataFrame({"home city": pd.Categorical(np.array(CITIES)[x[:, 2].astype(int) % 4])})
    rows = rows.assign(**{"a b": x[:, 0], "c d": x[:, 1]})
    frame = spark.createDataFrame(rows.astype({"home city": str}).assign(label=y))
    assembled = VectorAssembler(inputCols=["c d", "a b"], outputCol="features").transform(frame)
    for columns in list(rows), ["a b", "c d"]:
        theirs = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1).fit(rows[columns], y)
        model = Regressor.fromLightGBM(theirs)
        found = model.transform(assembled).toPandas().prediction.to_numpy()
        assert_predicts(found, theirs.predict(rows[columns]), 1e-9)
    estimator = HistBoostRegressor(featuresCols=columns, maxIter=1, initialModel=model)
    assert estimator.fit(frame).getNumTrees == 4
