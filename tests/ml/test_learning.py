"""Losses, validation, ranking and warm starts, as a user of Spark meets them."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.sql import functions as sql

from spark_hist_boost import (
    HistBoostClassifier,
    HistBoostEvaluator,
    HistBoostRanker,
    HistBoostRankingModel,
    HistBoostRegressionModel,
    HistBoostRegressor,
    InputError,
)
from tests.frames import column, frame, same_trees
from tests.local import sample

SMALL = {"maxIter": 3, "maxLeaves": 5, "featuresCols": list("abcde")}
ON_EXECUTORS = pytest.mark.parametrize(
    "execution", [pytest.param("jobs", marks=pytest.mark.slow), "resident"]
)


@pytest.fixture(scope="module")
def table():
    x, y = sample(400)
    rng = np.random.default_rng(1)
    return pd.DataFrame(x, columns=list("abcde")).assign(
        label=y,
        positive=np.exp(y),
        grade=np.clip(np.rint(y), 0, 3),
        answer=np.where(y > 1.2, "yes", "no"),
        shift=rng.normal(0, 0.3, 400),
        weight=rng.integers(1, 4, 400) / 2,
        held=rng.random(400) < 0.3,
        group=rng.integers(0, 30, 400),
    )


@pytest.fixture(scope="module")
def rows(spark, table):
    cached = spark.createDataFrame(table).cache()
    yield cached
    cached.unpersist()


def squared(labels, scores):
    return scores - labels, np.ones_like(scores)


VALIDATED = {"validationIndicatorCol": "held", "weightCol": "weight"}
WAYS = {
    "huber": (HistBoostRegressor, {"lossType": "huber", "offsetCol": "shift", **VALIDATED}),
    "gamma": (HistBoostRegressor, {"lossType": "gamma", "labelCol": "positive", **VALIDATED}),
    "forest": (HistBoostRegressor, {"boostingType": "rf", "subsamplingRate": 0.6}),
    "function": (HistBoostRegressor, {"lossType": lambda y, s: (np.tanh(s - y), 1 + 0 * s)}),
    "goss": (
        HistBoostClassifier,
        {"labelCol": "answer", "boostingType": "goss", "stepSize": 1, "classWeights": "balanced"},
    ),
    "ranking": (HistBoostRanker, {"labelCol": "grade", **VALIDATED}),
    "constraints": (
        HistBoostRegressor,
        {"monotoneConstraints": {"a": 1}, "interactionConstraints": [["a", "b"], [2, 3, 4]]},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_every_transport_and_learner_gives_the_drivers_model(rows, way):
    kind, params = WAYS[way]
    expected = kind(**SMALL | params, execution="driver").fit(rows)
    for execution, learner in ("jobs", "data"), ("resident", "data"), ("resident", "column"):
        estimator = kind(**SMALL | params, execution=execution, treeLearner=learner, numWorkers=2)
        model = estimator.fit(rows.repartition(3))
        assert model.summary.transports == [execution]
        assert same_trees(model, expected)
        assert model.metricHistory == expected.metricHistory


@ON_EXECUTORS
@pytest.mark.parametrize("held_out", [1, 30])
def test_workers_with_no_validation_rows_or_only_those(spark, execution, held_out):
    x, y = sample(60)
    listed = [(x[n].tolist(), float(y[n]), n < held_out) for n in range(60)]
    schema = "features array<double>, label double, held boolean"
    estimator = HistBoostRegressor(
        validationIndicatorCol="held",
        earlyStoppingRounds=2,
        minInstancesPerNode=2,
        maxLeaves=3,
        maxIter=100,
    )
    expected = estimator.fit(frame(spark, [listed], schema))
    estimator.setParams(execution=execution, numWorkers=2)
    model = estimator.fit(frame(spark, [listed[:30], listed[30:]], schema))
    assert same_trees(model, expected)
    assert model.metricHistory == expected.metricHistory
    assert model.getNumTrees == model.bestIteration == len(model.metricHistory["rmse"]) - 3


@ON_EXECUTORS
def test_queries_shuffled_over_partitions(spark, execution):
    rng = np.random.default_rng(0)
    listed = [([rng.random()], float(rng.integers(3)), f"q{n // 6}") for n in range(30)]
    schema = "features array<double>, label double, group string"
    estimator = HistBoostRanker(maxIter=2, maxLeaves=4, minInstancesPerNode=2)
    expected = estimator.fit(frame(spark, [listed], schema))
    shuffled = [[listed[n] for n in part] for part in rng.permutation(30).reshape(3, 10)]
    estimator.setParams(execution=execution, numWorkers=2)
    assert same_trees(estimator.fit(frame(spark, shuffled, schema)), expected)


def test_any_type_of_group_id(rows):
    estimator = HistBoostRanker(**SMALL, labelCol="grade")
    expected = estimator.fit(rows)
    for ids in [
        "date_add(date'2020-01-01', int(group))",
        "struct(nullif(group % 2, 0), nullif(group div 2, 0))",
        "map('id', group)",
    ]:
        assert same_trees(estimator.fit(rows.withColumn("group", sql.expr(ids))), expected)


@pytest.mark.parametrize(
    ("kind", "params", "names"),
    [
        (HistBoostClassifier, {"labelCol": "answer"}, ["auc", "aucpr", "logloss", "error"]),
        pytest.param(
            HistBoostRegressor,
            {"labelCol": "positive", "lossType": "poisson", "offsetCol": "shift"},
            ["poisson", "gamma", "tweedie", "huber", "quantile", "mae", "rmse"],
            marks=pytest.mark.slow,
        ),
        (HistBoostRanker, {"labelCol": "grade"}, ["ndcg@3"]),
    ],
)
def test_the_evaluator_finds_the_fits_own_metrics(rows, kind, params, names):
    model = kind(**SMALL | params | VALIDATED, metricName=names).fit(rows)
    scored = model.transform(rows.where("held")).localCheckpoint()
    evaluator = HistBoostEvaluator(labelCol=params["labelCol"], weightCol="weight")
    for name in names:
        found = evaluator.setMetricName(name).evaluate(scored)
        assert found == pytest.approx(model.metricHistory[name][-1], rel=1e-6), name


def test_offsets_and_the_link_survive_saving(rows, table, tmp_path):
    params = {"labelCol": "positive", "lossType": "tweedie", "offsetCol": "shift"}
    model = HistBoostRegressor(**SMALL | params | VALIDATED).fit(rows)
    model.save(tmp_path / "model")
    loaded = HistBoostRegressionModel.loadLocal(tmp_path / "model")
    assert (loaded.metricHistory, loaded.bestIteration) == (model.metricHistory, 3)
    unshifted = loaded.scoreLocal(table.assign(shift=0))["prediction"]
    np.testing.assert_allclose(
        column(model.transform(rows), "prediction"), unshifted * np.exp(table["shift"])
    )


def test_a_python_loss_is_not_saved_but_its_model_is(rows, table, tmp_path):
    def miss(labels, predictions):
        return abs(labels - predictions)

    estimator = HistBoostRegressor(**SMALL | VALIDATED, lossType=squared, metricName=[miss, "mae"])
    model = estimator.fit(rows)
    assert model.metricHistory["miss"] == pytest.approx(model.metricHistory["mae"])
    with pytest.raises(InputError, match="has a Python function"):
        Pipeline(stages=[estimator]).save(str(tmp_path / "pipeline"))
    model.save(tmp_path / "model")
    loaded = HistBoostRegressionModel.loadLocal(tmp_path / "model")
    assert loaded.getLossType() == "custom"
    assert same_trees(loaded, model)


@ON_EXECUTORS
def test_a_failing_python_loss_is_named_at_once(rows, execution):
    estimator = HistBoostRegressor(**SMALL, lossType=lambda y, s: 1 / 0, execution=execution)
    with pytest.raises(InputError, match=r"lossType.*ZeroDivisionError"):
        estimator.fit(rows)


def test_class_weights_are_row_weights(rows):
    params = SMALL | {"labelCol": "answer"}
    by_class = HistBoostClassifier(**params, classWeights={"yes": 4}).fit(rows)
    weighted = rows.withColumn("weight", sql.expr("if(answer = 'yes', 4, 1)"))
    by_row = HistBoostClassifier(**params, weightCol="weight").fit(weighted)
    pd.testing.assert_frame_equal(by_class.treesToPandas(), by_row.treesToPandas(), rtol=1e-5)
    balanced = HistBoostClassifier(**params | {"maxIter": 0}, classWeights="balanced").fit(rows)
    assert list(balanced.predictProbability([0] * 5)) == pytest.approx([0.5, 0.5])


def test_a_warm_start_that_only_does_harm_gives_the_initial_model(spark, tmp_path):
    listed = [(x, x, False) for x in [0.0, 1.0] * 50] + [(x, 1 - x, True) for x in [0.0, 1.0] * 9]
    data = spark.createDataFrame(listed, "x double, label double, held boolean")
    usual = {"featuresCols": ["x"], "validationIndicatorCol": "held"}
    initial = HistBoostRegressor(**usual, maxIter=2).fit(data)
    stopping = HistBoostRegressor(**usual, earlyStoppingRounds=2)
    cold, warm = stopping.fit(data), stopping.setInitialModel(initial).fit(data)
    assert cold.bestIteration == warm.bestIteration == 0
    assert warm.transform(data).collect() == initial.transform(data).collect()
    cold.save(str(tmp_path / "cold"))
    assert {
        row.prediction for row in type(cold).load(str(tmp_path / "cold")).transform(data).collect()
    } == {0.5}


def test_only_a_set_least_hessian_is_a_plain_number(spark):
    data = spark.createDataFrame(
        [(x, x, 1e-6) for x in [0.0, 1.0] * 100], "x double, label double, w double"
    )
    estimator = HistBoostRegressor(featuresCols=["x"], weightCol="w")
    assert estimator.fit(data).predict([1.0]) == pytest.approx(1, abs=1e-4)
    assert estimator.setMinSumHessian(1e-3).fit(data).predict([1.0]) == 0.5


def test_a_saved_warm_start_goes_on_to_the_longer_fits_trees(rows, tmp_path):
    estimator = HistBoostRanker(**SMALL, labelCol="grade")
    estimator.copy().setInitialModel(estimator.fit(rows)).save(tmp_path / "estimator")
    model = HistBoostRanker.load(tmp_path / "estimator").fit(rows)
    assert isinstance(model, HistBoostRankingModel)
    assert same_trees(model, estimator.setMaxIter(6).fit(rows))


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        (HistBoostRegressor, {"lossType": "poisson"}, "'label'.*negative.*poisson"),
        (HistBoostRegressor, {"lossType": "gamma", "labelCol": "grade"}, "'grade'.*gamma"),
        (HistBoostRanker, {"labelCol": "positive"}, "'positive'.*ranking"),
        (HistBoostRanker, {"labelCol": "grade", "groupCol": "grp"}, "Did you mean 'group'"),
        (HistBoostRegressor, {"offsetCol": "d"}, "Offset column 'd'"),
        (HistBoostRegressor, {"validationIndicatorCol": "group"}, "must be boolean"),
        (HistBoostRegressor, {"earlyStoppingRounds": 3}, "needs validation rows"),
        (HistBoostRegressor, {"monotoneConstraints": [1]}, "1 values, for 5 features"),
        (HistBoostRegressor, {"boostingType": "rf"}, "same tree again"),
        (HistBoostClassifier, {"labelCol": "grade", "offsetCol": "shift"}, "needs two classes"),
        (HistBoostClassifier, {"labelCol": "answer", "classWeights": {"ye": 2}}, "not among"),
    ],
)
def test_refusals(rows, kind, params, message):
    with pytest.raises(InputError, match=message):
        kind(**SMALL | params).fit(rows)
