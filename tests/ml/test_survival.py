import numpy as np
import pandas as pd
import pytest
from pyspark.ml.tuning import TrainValidationSplit
from pyspark.sql import functions as F
from scipy import stats

from spark_hist_boost import (
    HistBoostEvaluator,
    HistBoostSurvivalModel,
    HistBoostSurvivalRegressor,
    InputError,
    serving,
)
from tests.docs.test_examples import run_page
from tests.survival import lifetimes

X, LABELS, _, _ = lifetimes(600)
TABLE = pd.DataFrame(X[:, :3], columns=list("abc")).assign(
    shop=[f"shop {row % 60}" for row in range(len(X))],
    label=LABELS[:, 0],
    censor=LABELS[:, 1] == 1,
    late=np.arange(len(X)) % 4 == 0,
)
LOSSES = ["aft", "cox"]


@pytest.fixture(scope="module")
def rows(spark):
    return spark.createDataFrame(TABLE).coalesce(2).localCheckpoint()


def estimator(**params):
    defaults = {"featuresCols": [*"abc", "shop"], "maxIter": 10, "stepSize": 0.3}
    return HistBoostSurvivalRegressor(**defaults | params)


@pytest.fixture(scope="module")
def models(rows):
    return {loss: estimator(lossType=loss).fit(rows) for loss in LOSSES}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_model_ranks_the_times_and_is_saved_and_served(rows, models, tmp_path, loss):
    model = models[loss]
    assert HistBoostEvaluator(metricName="concordance").evaluate(model.transform(rows)) > 0.8
    model.saveLocal(tmp_path / "model")
    loaded, expected = HistBoostSurvivalModel.loadLocal(tmp_path / "model"), model.scoreLocal(TABLE)
    assert list(expected) == ["prediction"]
    np.testing.assert_equal(loaded.scoreLocal(TABLE), expected)
    np.testing.assert_equal(serving.load(tmp_path / "model").score(TABLE), expected)


def test_the_quantiles_are_those_of_a_log_normal_time(rows, models):
    model, row = models["aft"].copy(), TABLE.iloc[0]
    time = stats.lognorm(model.scale, scale=model.predict(row))
    np.testing.assert_allclose(
        model.predictQuantiles(row), time.ppf(model.getQuantileProbabilities())
    )
    model.setQuantileProbabilities([0.2, 0.5]).setQuantilesCol("by")
    scored = model.transform(rows).first()
    assert list(scored.by) == [pytest.approx(time.ppf(0.2)), scored.prediction]


def test_hazards_have_no_quantiles(models):
    with pytest.raises(InputError, match="has no quantiles"):
        models["cox"].predictQuantiles(TABLE.iloc[0])
    with pytest.raises(InputError, match="has no scale"):
        _ = models["cox"].scale


def test_a_fitted_scale_gives_the_same_trees_without_the_search(rows, models):
    again = estimator(aftScale=models["aft"].scale).fit(rows)
    assert again.treesToPandas().equals(models["aft"].treesToPandas())


def test_validation_measures_what_the_evaluator_does(rows):
    metrics = {"metricName": ["cox", "concordance"], "validationIndicatorCol": "late"}
    model = estimator(lossType="cox", **metrics).fit(rows)
    found = HistBoostEvaluator(metricName="concordance").evaluate(
        model.transform(rows.where("late"))
    )
    assert model.metricHistory["concordance"][::10] == [0.5, pytest.approx(found)]
    assert model.metricHistory["cox"][-1] < model.metricHistory["cox"][0]


@pytest.mark.parametrize(
    ("params", "spoiled", "message"),
    [
        ({}, {"label": "if(late, -1, label)"}, "'label' is negative in 150 rows"),
        ({}, {"label": "if(late, 0, label)"}, "'label' is 0 in 150 rows, which lossType='aft'"),
        ({}, {"label": "if(late, null, label)"}, "'label' is null"),
        ({}, {"censor": "if(late, 2, 1)"}, "'censor' is null, or neither 0 nor 1, in 150"),
        ({"lossType": "cox"}, {"censor": "0"}, "'censor' is 0 in all training rows"),
        ({"validationIndicatorCol": "late"}, {"censor": "not late"}, "all validation rows"),
        ({}, {"label": "array(label, label)"}, "'label' has type array"),
        ({"censorCol": ""}, {}, "censorCol must name"),
        ({"metricName": "cox"}, {}, "metricName='cox' needs lossType='cox'"),
        ({"lossType": "cox", "boostingType": "dart"}, {}, "'dart' needs lossType='aft'"),
        ({"lossType": "cox", "quantilesCol": "by"}, {}, "has no quantilesCol"),
    ],
)
def test_bad_input_is_named(rows, params, spoiled, message):
    rows = rows.withColumns({name: F.expr(value) for name, value in spoiled.items()})
    with pytest.raises(InputError, match=message):
        estimator(**params).fit(rows)


def test_a_cox_model_gives_no_quantiles(rows, models):
    with pytest.raises(InputError, match="has no quantilesCol"):
        models["cox"].copy().setQuantilesCol("by").transform(rows)


def test_a_warm_start_keeps_its_loss(rows, models):
    more = estimator(initialModel=models["aft"], maxIter=2).fit(rows)
    assert (more.getNumTrees, more.scale >= models["aft"].scale) == (12, True)
    with pytest.raises(InputError, match="initial model has lossType='cox'"):
        estimator(initialModel=models["cox"]).fit(rows)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("execution", ["resident", "jobs"])
def test_every_execution_gives_the_same_model(rows, loss, execution):
    params = {"lossType": loss, "maxIter": 2, "maxLeaves": 3, "validationIndicatorCol": "late"}
    expected = estimator(**params, execution="driver").fit(rows)
    model = estimator(**params, execution=execution, numWorkers=2).fit(rows.repartition(3))
    assert model.treesToPandas().equals(expected.treesToPandas())
    assert model.metricHistory == expected.metricHistory


@pytest.mark.slow
def test_a_tuner_compares_times_with_hazards(rows):
    tuned, evaluator = estimator(), HistBoostEvaluator(metricName="concordance")
    grid = [{tuned.lossType: loss} for loss in LOSSES]
    tuner = TrainValidationSplit(estimator=tuned, estimatorParamMaps=grid, evaluator=evaluator)
    assert min(tuner.fit(rows).validationMetrics) > 0.75


@pytest.mark.slow
def test_the_recipe_for_churn_finds_the_true_quantiles(spark):
    names = run_page("docs/survival.md", {"spark": spark})
    model, truth = names["model"], stats.lognorm(0.5, scale=200)
    assert names["evaluator"].evaluate(model.transform(names["test"])) == pytest.approx(
        0.8, abs=0.03
    )
    found = model.predictQuantiles({"plan": "monthly", "price": 50})
    np.testing.assert_allclose(found, truth.ppf([0.1, 0.5, 0.9]), rtol=0.12)
    assert names["risk"] == pytest.approx(1 - truth.sf(130) / truth.sf(100), abs=0.04)
