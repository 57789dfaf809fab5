"""Several targets, labels and quantiles, intervals and survival, from random trees.

The first tests check what each kind outputs. The others hold every way of scoring to that.
"""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import scipy.stats
import xgboost

from spark_hist_boost import (
    HistBoostClassificationModel,
    HistBoostRegressionModel,
    HistBoostSurvivalModel,
    InputError,
    serving,
)
from spark_hist_boost.serving.classes import Labels
from spark_hist_boost.serving.links import Quantiles, Times, Value, Values
from spark_hist_boost.serving.models import TreeModel
from tests.frames import column
from tests.peers import as_lightgbm, as_xgboost
from tests.serving.formats import cases
from tests.serving.formats.cases import KINDS, make
from tests.serving.formats.test_sql import as_frame

EXPLAINED = {"leafCol": "leaves", "contributionCol": "shap"}


def scores(model, rows, ensemble=None):
    """Return (rows, scores) without offsets, from a plain model of the same trees."""
    trees = ensemble or model._ensemble
    link = Values(len(trees.initial_scores))
    plain = HistBoostRegressionModel(TreeModel(model._schema, link, trees))
    return plain.setFeaturesCols(model.featureNames).scoreLocal(rows)["prediction"]


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, values in found.items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_each_target_is_the_sum_of_its_own_trees():
    model, rows = make(cases.targets)
    found = model.setLeafCol("leaves").scoreLocal(rows)
    expected = np.tile(model._ensemble.initial_scores, (len(rows), 1))
    for tree, leaves in model.treesToPandas().query("feature < 0").groupby("tree"):
        reached = leaves.iloc[found["leaves"][:, tree].astype(int)]
        expected[:, leaves.output.iloc[0]] += reached.value
    np.testing.assert_array_equal(found["prediction"], expected)
    model, rows = make(cases.one_target)
    assert model.scoreLocal(rows)["prediction"].shape == (len(rows), 1)


def test_the_offset_multiplies_every_count():
    model, rows = make(cases.counts)
    expected = np.exp(scores(model, rows)) * np.exp(rows["base"])[:, None]
    np.testing.assert_allclose(model.scoreLocal(rows)["prediction"], expected, rtol=1e-13)


def test_each_label_has_its_own_probability_and_threshold():
    model, rows = cases.of_link(np.random.default_rng(0), Labels(3, list("abc")), 3)
    model.setPredictedLabelCol("tags")
    logits = scores(model, rows)
    for thresholds in None, [0.4, 1.0, 0.0]:
        found = model.setThresholds(thresholds).scoreLocal(rows)
        is_on = scipy.special.expit(logits) > (thresholds or 0.5)
        np.testing.assert_array_equal(found["rawPrediction"], logits)
        np.testing.assert_allclose(found["probability"], scipy.special.expit(logits), rtol=1e-14)
        np.testing.assert_array_equal(found["prediction"], is_on)
        assert found["tags"].tolist() == [np.array(model.classes)[on].tolist() for on in is_on]
    assert (model.numClasses, model.trainedClasses) == (3, ["a", "b", "c"])
    for thresholds, fault in ([0.5, 0.5], "2 values, for 3 labels"), ([1, 2, 1], "2.0 is above 1"):
        with pytest.raises(InputError, match=fault):
            model.setThresholds(thresholds).scoreLocal(rows)


def test_quantiles_are_sorted_and_the_prediction_is_one_of_them():
    model, rows = make(cases.quantiles)
    raw, found = scores(model, rows) + np.array(rows["base"])[:, None], model.scoreLocal(rows)
    assert (np.diff(raw) < 0).any()
    np.testing.assert_array_equal(found["quantiles"], np.sort(raw))
    np.testing.assert_array_equal(found["prediction"], found["quantiles"][:, 1])
    with pytest.raises(InputError, match=r"trees for the quantiles \[0.1, 0.5, 0.6, 0.9\]"):
        model.copy({model.quantileProbabilities: [0.2, 0.8]}).scoreLocal(rows)


def test_an_interval_follows_the_offset_and_reaches_the_prediction():
    model, rows = make(cases.intervals)
    found, raw = model.scoreLocal(rows), np.sort(scores(model, rows, model._band.ensemble))
    band = np.maximum(raw + (np.diff(raw) + 0.1) * [-0.5, 0.5], 0) * np.exp(rows["base"])[:, None]
    ends = np.sort(np.column_stack([band, found["prediction"]]))[:, [0, 2]]
    assert 0 < (ends != band).any(axis=1).mean() < 1
    np.testing.assert_allclose(found["interval"], ends, rtol=1e-12, atol=1e-15)


def test_a_band_that_shrinks_stops_at_its_middle():
    model, rows = make(cases.quantiles)
    raw = scores(model, rows, model._band.ensemble)
    widths = np.maximum(0.6 * np.ptp(raw, axis=1) - 0.2, 0)
    low, high = model.scoreLocal(rows)["interval"].T
    assert (low <= high).all()
    assert 0 < (widths == 0).mean() < 1
    np.testing.assert_allclose(high - low, widths, atol=1e-14)
    np.testing.assert_allclose((low + high) / 2, raw.mean(axis=1) + rows["base"], atol=1e-14)


def test_a_band_changes_nothing_else_and_outlasts_truncation():
    model, rows = make(cases.quantiles)
    bare = model._set(**EXPLAINED).copy()
    bare._model = replace(model._model, band=None)
    found = model.scoreLocal(rows)
    interval = found.pop("interval")
    assert_equal(found, bare.scoreLocal(rows))
    assert_equal(found, model.copy().setIntervalCol("").scoreLocal(rows))
    assert model.treesToPandas().equals(bare.treesToPandas())
    assert model.featureImportances == bare.featureImportances
    assert model.textCategories == {"word": ["a", "b", "c", "d"]}
    np.testing.assert_array_equal(model.truncated(0).scoreLocal(rows)["interval"], interval)
    assert model.truncated(2).getNumTrees == 8


def test_times_are_log_normal_at_the_current_probabilities():
    model, rows = make(cases.aft)
    median = np.exp(scores(model, rows))
    found = model.setQuantileProbabilities([0.01, 0.5, 0.8]).scoreLocal(rows)
    expected = scipy.stats.lognorm(0.7, scale=median).ppf([0.01, 0.5, 0.8])
    np.testing.assert_allclose(found["quantiles"], expected, rtol=1e-12)
    np.testing.assert_array_equal(found["prediction"], found["quantiles"][:, 1])


def test_a_hazard_ratio_has_no_quantiles():
    model, rows = make(cases.cox)
    (found,) = model.scoreLocal(rows).values()
    np.testing.assert_allclose(found, np.exp(scores(model, rows)[:, 0]), rtol=1e-14)


def test_an_output_that_the_model_lacks_is_refused():
    model, rows = make(cases.targets)
    for method, remedy in ("Quantiles", "quantileProbabilities"), ("Interval", "coverage"):
        with pytest.raises(InputError, match=f"has no .* Fit with .*{remedy}"):
            getattr(model, f"predict{method}")(rows.to_pylist()[0])


@pytest.mark.parametrize("case", KINDS)
def test_contributions_add_up_to_what_is_output(case):
    model, rows = make(case)
    found = model._set(offsetCol=None, **EXPLAINED).scoreLocal(rows)
    sums = found["shap"].reshape(len(rows), -1, model.numFeatures + 1).sum(axis=2)
    output = {cases.labels: "rawPrediction", cases.quantiles: "quantiles"}.get(case, "prediction")
    expected = np.log(found[output]) if model._link.is_logarithmic else found[output]
    np.testing.assert_allclose(sums, expected.reshape(sums.shape), atol=1e-12)
    assert found["leaves"].shape == (len(rows), model.getNumTrees)


@pytest.mark.parametrize("case", KINDS)
def test_every_local_path_gives_the_same_bits(case, tmp_path):
    model, rows = make(case)
    expected, listed = model.scoreLocal(rows), rows.to_pylist()
    model.saveLocal(tmp_path / "model")
    loaded, served = type(model).loadLocal(tmp_path / "model"), serving.load(tmp_path / "model")
    for score in loaded.scoreLocal, served.score, pickle.loads(pickle.dumps(served)).score:
        assert_equal(score(rows), expected)
    assert served._score_plain(listed[:60]) is not None
    for count in 1, 60:
        assert_equal(served.score(listed[:count]), {k: v[:count] for k, v in expected.items()})
    assert_equal(served.score(rows[:0]), {k: v[:0] for k, v in expected.items()})
    methods = {"prediction": "predict", "rawPrediction": "predictRaw"}
    for name, (values,) in model.setOffsetCol(None).scoreLocal(listed[0]).items():
        method = getattr(model, methods.get(name, f"predict{name.title()}"))
        np.testing.assert_array_equal(method(listed[0]), values, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", [cases.one_target, cases.labels, cases.quantiles, cases.aft])
def test_transform_gives_the_same_bits(spark, tmp_path, case):
    model, rows = make(case)
    model._set(**EXPLAINED, **{"predictedLabelCol": "tags"} if case is cases.labels else {})
    scored, expected = model.transform(as_frame(spark, rows, tmp_path)), model.scoreLocal(rows)
    assert scored.columns == [*rows.column_names, *expected]
    found = scored.collect()
    for name, values in expected.items():
        assert [np.array(row[name]).tolist() for row in found] == values.tolist()


@pytest.mark.slow
def test_later_stages_know_the_names_of_the_targets(spark, tmp_path):
    from pyspark.ml.feature import VectorSlicer

    model, rows = make(cases.targets)
    scored = model.transform(as_frame(spark, rows, tmp_path))
    south = VectorSlicer(inputCol="prediction", outputCol="one", names=["south"]).transform(scored)
    assert column(south, "one")[:, 0].tolist() == scores(model, rows)[:, 1].tolist()


@pytest.mark.parametrize(
    ("case", "change"),
    [
        (cases.targets, lambda model: {"link": Values(2)}),
        (cases.targets, lambda model: {"link": Values(3, "binary")}),
        (cases.targets, lambda model: {"link": Value()}),
        (cases.labels, lambda model: {"link": Labels(3, ["a"])}),
        (cases.quantiles, lambda model: {"link": Quantiles([0.1, 0.5, 0.4, 0.9], 1)}),
        (cases.quantiles, lambda model: {"link": Quantiles([0.1, 0.2, 0.4, 0.9], 4)}),
        (cases.quantiles, lambda model: {"link": Values(4)}),
        (cases.aft, lambda model: {"link": Times(-1.0)}),
        (cases.intervals, lambda model: {"band": replace(model.band, stretch=np.nan)}),
        (cases.intervals, lambda model: {"band": replace(model.band, ensemble=model.ensemble)}),
        (cases.intervals, lambda model: {"band": _without_derived_features(model.band)}),
    ],
)
def test_a_model_whose_parts_do_not_fit_is_refused(case, change, tmp_path):
    model, _ = make(case)
    model._model = replace(model._model, **change(model._model))
    model.saveLocal(tmp_path / "model")
    with pytest.raises(InputError, match="is damaged: its"):
        serving.load(tmp_path / "model")


def _without_derived_features(band):
    return replace(band, ensemble=replace(band.ensemble, derived=cases.Derived()))


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        (cases.targets, []),
        (cases.one_target, []),
        (cases.counts, []),
        (cases.labels, ["thresholds"]),
        (cases.quantiles, ["order", "intervalCol"]),
        (cases.intervals, ["intervalCol"]),
        (cases.aft, ["quantilesCol"]),
        (cases.cox, []),
    ],
)
def test_the_libraries_give_our_outputs_or_the_export_names_what_is_lost(case, lost):
    model, rows = make(case)
    found, given = model.setOffsetCol(None).scoreLocal(rows), model.toExportInput(rows)
    output = {cases.labels: "probability", cases.quantiles: "quantiles"}.get(case, "prediction")
    for export in model.toLightGBM, model.toXGBoost:
        for count, name in enumerate(lost):
            with pytest.raises(InputError, match=f"accept=.*'{name}']"):
                export(accept=lost[:count])
    theirs = [as_xgboost(model, accept=lost).inplace_predict(given)]
    if case is cases.counts:
        with pytest.raises(InputError, match="cannot hold several targets with lossType='poisson'"):
            model.toLightGBM()
    else:
        theirs.append(as_lightgbm(model, accept=lost).predict(given, num_threads=1))
    for values in theirs:
        values = np.sort(values) if "order" in lost else values
        np.testing.assert_allclose(values, found[output].squeeze(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "model_class", "output"),
    [
        ("reg:squarederror", HistBoostRegressionModel, "prediction"),
        ("binary:logistic", HistBoostClassificationModel, "probability"),
        ("survival:cox", HistBoostSurvivalModel, "prediction"),
        ("survival:aft", HistBoostSurvivalModel, "prediction"),
    ],
)
def test_the_same_kinds_are_imported_from_xgboost(objective, model_class, output):
    x = np.random.default_rng(0).normal(size=(200, 3))
    times, params = np.exp(x[:, 0]), {"objective": objective, "nthread": 1}
    data = xgboost.DMatrix(x, times if "survival" in objective else x[:, :2] > [0, 1], nthread=1)
    if objective == "survival:aft":
        data.set_info(label_lower_bound=times, label_upper_bound=times)
        params["aft_loss_distribution_scale"] = 0.75
    booster = xgboost.train(params, data, 3)
    model = model_class.fromXGBoost(booster)
    np.testing.assert_allclose(model.scoreLocal(x)[output], booster.predict(data), rtol=1e-5)
    assert model.truncated(1).getNumTrees == model.getNumTrees // 3
    if objective == "survival:aft":
        again = model_class.fromXGBoost(model.toXGBoost(accept="quantilesCol"))
        assert model._link == again._link == Times(0.75)


@pytest.mark.parametrize(
    ("params", "fault"),
    [
        ({"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, "several quantiles"),
        ({"objective": "survival:aft", "aft_loss_distribution": "extreme"}, "must be 'normal'"),
    ],
)
def test_what_xgboost_means_otherwise_is_refused(params, fault):
    y = np.arange(1.0, 9)
    data = xgboost.DMatrix(y[:, None], y, label_lower_bound=y, label_upper_bound=y, nthread=1)
    with pytest.raises(InputError, match=fault):
        HistBoostRegressionModel.fromXGBoost(xgboost.train(params | {"nthread": 1}, data, 1))
