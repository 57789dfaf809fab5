"""Automatic mode and derived features, as the estimators show them."""

import logging

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

from spark_hist_boost import (
    HistBoostClassifier,
    HistBoostRegressionModel,
    HistBoostRegressor,
    InputError,
)
from spark_hist_boost.progress import logger
from tests.frames import column, in_zone, same_trees, sample_frame

FEATURES = ["when", "shop", "x"]


def sales(rows, seed=0):
    """Return rows whose label follows the hour in Tokyo, the weekday and one of 200 shops."""
    rng = np.random.default_rng(seed)
    hours = pd.to_timedelta(rng.integers(0, 24 * 300, rows) + seed * 24 * 300, "h")
    when, shops = pd.Timestamp("2023-01-01", tz="Asia/Tokyo") + hours, rng.integers(0, 200, rows)
    label = 3.0 * (when.hour >= 12) + 2.0 * (when.weekday == 6) + shops % 4
    names = [f"shop {shop}" for shop in shops]
    return pd.DataFrame({"when": when, "shop": names, "x": rng.normal(size=rows), "label": label})


@pytest.fixture(scope="module")
def derived(spark):
    with in_zone(spark, "Asia/Tokyo"):
        estimator = HistBoostRegressor(
            featuresCols=FEATURES, maxIter=15, stepSize=0.5, minInstancesPerCategory=20
        )
        return estimator.fit(spark.createDataFrame(sales(8000)))


def test_hours_weekdays_and_many_shops_are_learned_for_later_times(spark, derived):
    later = sales(300, seed=1)
    found = column(derived.transform(spark.createDataFrame(later)), "prediction")
    assert np.std(found - later.label) < 0.1
    assert found.tolist() == derived.scoreLocal(later)["prediction"].tolist()
    assert {"when.hour", "when.weekday", "shop.target"} <= set(derived.treesToPandas().featureName)


def test_explanations_are_by_input_column(derived):
    assert derived.importancesToPandas().featureName.tolist()[:2] == ["when", "shop"]
    assert derived.featureImportances.toArray() == pytest.approx([0.69, 0.31, 0], abs=0.02)
    rows = sales(50, seed=1)
    scored = derived.copy({derived.contributionCol: "shap"}).scoreLocal(rows)
    np.testing.assert_allclose(scored["shap"].sum(axis=1), scored["prediction"], atol=1e-12)
    shops = rows.shop.str[5:].astype(int) % 4
    assert np.abs(scored["shap"][:, 1] - (shops - 1.5)).mean() < 0.05


def test_exports_and_saved_models_give_the_same_scores(derived, tmp_path):
    rows = sales(200, seed=1)
    rows.loc[:3, "shop"], rows.loc[5, "when"] = ["new", None, " SHOP 3", "shop 3"], pd.NaT
    expected, given = derived.scoreLocal(rows)["prediction"], derived.toExportInput(rows)
    np.testing.assert_allclose(
        lightgbm.Booster(model_str=derived.toLightGBM()).predict(given), expected, atol=1e-12
    )
    booster = xgboost.Booster(model_file=bytearray(derived.toXGBoost(), "utf-8"))
    np.testing.assert_allclose(booster.inplace_predict(given), expected, atol=1e-5)
    derived.save(str(tmp_path / "model"))
    loaded = HistBoostRegressionModel.loadLocal(tmp_path / "model")
    assert loaded.scoreLocal(rows)["prediction"].tolist() == expected.tolist()


def test_a_warm_start_keeps_the_derived_features_of_both_fits(spark, derived):
    rows = sales(4000, seed=1)
    rows["label"] += rows.shop.str.endswith("7") * 5 + (rows["when"].dt.weekday == 2) * 3
    estimator = HistBoostRegressor(featuresCols=FEATURES[::-1], maxIter=10, stepSize=0.5)
    with in_zone(spark, "Asia/Tokyo"):
        model = estimator.setInitialModel(derived).fit(spark.createDataFrame(rows))
    assert np.std(model.scoreLocal(rows)["prediction"] - rows.label) < 0.2
    earlier = model.truncated(15).scoreLocal(rows)["prediction"]
    assert earlier.tolist() == derived.scoreLocal(rows)["prediction"].tolist()


def test_a_monotone_time_has_no_parts_and_both_kinds_can_be_turned_off(spark):
    rows, estimator = spark.createDataFrame(sales(1000)), HistBoostRegressor(featuresCols=FEATURES)
    estimator.setParams(maxIter=3, targetEncodingThreshold=0)
    for params in {"monotoneConstraints": {"when": 1}}, {"calendarFeatures": False}:
        trees = estimator.copy().setParams(**params).fit(rows).treesToPandas()
        assert set(trees.featureName.dropna()) <= set(FEATURES)


def test_the_choices_are_params_that_give_the_same_trees_and_are_saved(spark, tmp_path):
    rows, estimator = sample_frame(spark, 300), HistBoostClassifier(maxLeaves=5)
    model = estimator.fit(rows)
    chosen = model.chosenParams
    assert chosen["maxIter"] == model.getNumTrees == model.getMaxIter() > 0
    assert "maxLeaves" not in chosen
    assert model.treesToPandas().groupby("tree").size().max() == 9
    assert (model.summary.numRows, model.metricHistory) == (300, {})
    again = estimator.copy().setParams(**chosen).fit(rows)
    assert same_trees(again, model)
    assert again.chosenParams == {}
    model.save(str(tmp_path / "model"))
    loaded = type(model).load(str(tmp_path / "model"))
    assert (loaded.chosenParams, loaded.getStepSize()) == (chosen, chosen["stepSize"])


def test_a_step_alone_gives_the_fixed_defaults(spark):
    model = HistBoostClassifier(stepSize=0.1).fit(sample_frame(spark, 100))
    assert (model.getNumTrees, model.chosenParams) == (100, {})


def test_a_loss_in_python_is_tuned_only_by_a_measure_of_its_own(spark):
    rows = sample_frame(spark, 100)
    estimator = HistBoostClassifier(lossType=lambda y, s: (np.tanh(s) - y, np.ones_like(s)))
    assert estimator.fit(rows).chosenParams == {"maxIter": 100, "stepSize": 0.1}
    assert "maxLeaves" in estimator.setMetricName("logloss").fit(rows).chosenParams


def test_a_loss_in_python_learns_as_well_far_from_0(spark):
    rows = spark.range(300).selectExpr("id % 10 as x", "1e6 + id % 10 as label")
    estimator = HistBoostRegressor(
        featuresCols=["x"], lossType=lambda y, s: (s - y, np.ones_like(s))
    )
    model = estimator.setMaxLeaves(12).fit(rows)
    assert "minInstancesPerNode" in model.chosenParams
    assert model.predict([9]) == pytest.approx(1e6 + 9, abs=0.05)


def test_folds_are_measured_by_the_loss_whatever_the_metric(spark):
    rows = spark.range(400).selectExpr("id % 2 as x", "int(id % 10 = 1) as label")
    estimator = HistBoostClassifier(featuresCols=["x"], metricName="accuracy", maxLeaves=2)
    assert estimator.fit(rows).predictProbability([1])[1] == pytest.approx(0.2, abs=0.02)


class Interrupting(logging.Handler):
    def __init__(self, phase):
        super().__init__()
        self.phase = phase

    def emit(self, record):
        progress = getattr(record, "progress", None)
        if progress and (progress.phase, progress.done) == (self.phase, 7):
            raise KeyboardInterrupt


@pytest.mark.slow
def test_any_cluster_chooses_the_same_and_a_resumed_fit_does_not_choose_again(
    spark, tmp_path, monkeypatch, caplog
):
    table = sales(3000)[["shop", "label"]]  # Its rows coincide, and so are numbered.
    table["label"] += np.random.default_rng(0).integers(0, 2, 3000)
    rows = spark.createDataFrame(table)
    given = {"maxLeaves": 4, "maxThresholds": 0, "featureSubsetStrategy": "all"}
    estimator = HistBoostRegressor(featuresCols=["shop"], targetEncodingThreshold=32, **given)
    expected = estimator.fit(rows)
    estimator.setParams(execution="resident", numWorkers=2)
    assert same_trees(estimator.fit(rows.repartition(3)), expected)

    monkeypatch.setattr(
        "spark_hist_boost.spark.placement._DRIVER_CELLS", 10
    )  # Trials leave it too.
    estimator.setParams(checkpointDir=str(tmp_path), checkpointInterval=3)
    caplog.set_level(logging.INFO, logger.name)
    for phase in "tuning", "training":
        monkeypatch.setattr(logger, "handlers", [Interrupting(phase)])
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(rows)
    monkeypatch.setattr(logger, "handlers", [])
    resumed = estimator.fit(rows)
    assert caplog.text.count("Going on from") == 2
    assert "tuning" not in resumed.summary.secondsByPhase
    assert same_trees(resumed, expected)
    assert resumed.chosenParams == expected.chosenParams
    assert not spark.sparkContext._jsc.getPersistentRDDs()


@pytest.mark.slow
def test_a_raw_timestamp_forecasts_bikes_as_well_as_calendar_columns(spark, public_data):
    table = pd.read_csv(public_data / "bike_sharing" / "hour.csv.gz")
    table["when"] = pd.to_datetime(table.dteday, format="mixed") + pd.to_timedelta(table.hr, "h")
    is_late, weather = table["when"] >= "2012-10-01", ["weathersit", "temp", "hum", "windspeed"]

    def error(features, **params):
        estimator = HistBoostRegressor(featuresCols=[*features, *weather], labelCol="cnt", **params)
        with in_zone(spark, "UTC"):
            model = estimator.fit(spark.createDataFrame(table[~is_late]))
            found = model.scoreLocal(table[is_late])["prediction"]
        return np.sqrt(np.mean((found - table.cnt[is_late]) ** 2))

    assert error(["when"]) < 1.05 * error(["yr", "mnth", "weekday", "hr"], maxIter=100)


def test_a_checkpoint_is_not_resumed_by_other_clocks(spark, tmp_path, monkeypatch, caplog):
    rows, estimator = spark.createDataFrame(sales(300)), HistBoostRegressor(featuresCols=["when"])
    estimator.setParams(maxIter=9, checkpointDir=str(tmp_path), checkpointInterval=3)
    caplog.set_level(logging.INFO, logger.name)
    monkeypatch.setattr(logger, "handlers", [Interrupting("training")])
    with in_zone(spark, "UTC"), pytest.raises(KeyboardInterrupt):
        estimator.fit(rows)
    with in_zone(spark, "Asia/Tokyo"), pytest.raises(InputError, match="time zone"):
        estimator.fit(rows)
