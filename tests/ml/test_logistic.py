"""Logistic regression on Spark: its model, its columns and its refusals."""

from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression, OneVsRest
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as sql

from spark_hist_boost import FetchPushLogisticRegression as Ours
from spark_hist_boost import (
    FetchPushLogisticRegressionModel,
    InputError,
)
from spark_hist_boost.ml.logistic import largest_coefficients
from tests.frames import column, frame, halves, sparse_rows, vector_rows
from tests.linear.local import linear_sample

FORMAT_1 = Path(__file__).parent / "saved" / "format-1" / "logistic"


@pytest.fixture(scope="module")
def data(spark):
    rows = frame(spark, halves(sparse_rows(*linear_sample(300, 12))))
    return rows.withColumn("w", sql.abs(sql.hash("features") % 3) + 0.5)


@pytest.fixture(scope="module")
def model(data):
    return Ours(regParam=0.01).fit(data)


@pytest.mark.parametrize(
    "params",
    [
        {"weightCol": "w", "regParam": 0.05, "threshold": 0.3},
        pytest.param(
            {
                "family": "multinomial",
                "regParam": 0.02,
                "elasticNetParam": 0.5,
                "fitIntercept": False,
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_model_and_its_columns_are_mllibs(data, params):
    ours, theirs = (
        kind(tol=1e-12, maxIter=300, **params).fit(data) for kind in (Ours, LogisticRegression)
    )
    scale = np.std(column(data, "features"), axis=0)
    matrices = (model.coefficientMatrix.toArray() * scale for model in (ours, theirs))
    np.testing.assert_allclose(*matrices, atol=1e-5)
    np.testing.assert_allclose(ours.interceptVector, theirs.interceptVector, atol=1e-4)
    for name in ("rawPrediction", "probability", "prediction"):
        columns = (column(model.transform(data), name) for model in (ours, theirs))
        np.testing.assert_allclose(*columns, atol=1e-4)


@pytest.mark.parametrize("solver", ["l-bfgs", "sgd"])
def test_every_transport_gives_the_same_weights(data, solver):
    params = {"solver": solver, "maxIter": 2, "numWorkers": 2, "numServers": 2, "batchSize": 80}
    models = {e: Ours(**params, execution=e).fit(data) for e in ("driver", "resident", "jobs")}
    for execution, model in models.items():
        assert model.summary.transports == [execution]
        assert model.summary.totalIterations == 2
        rounding = 0 if solver == "sgd" else 1e-5  # Only SGD partitions rows by content.
        np.testing.assert_allclose(model.coefficients, models["driver"].coefficients, rounding)


def test_offsets_count_in_training_and_in_scoring(data, model):
    shifted = data.withColumn("prior", sql.lit(2.0))
    other = Ours(regParam=0.01, offsetCol="prior", tol=1e-10).fit(shifted)
    assert other.intercept == pytest.approx(model.intercept - 2, abs=0.01)
    columns = (
        column(other.transform(shifted), "probability"),
        column(model.transform(data), "probability"),
    )
    np.testing.assert_allclose(*columns, atol=1e-3)
    with pytest.raises(InputError, match="no column 'prior'"):
        other.transform(data)


def test_threshold_and_thresholds_replace_each_other(model):
    row, copy = Vectors.zeros(12), model.copy()
    probability = model.predictProbability(row)[1]
    assert copy.setThreshold(probability - 0.01).predict(row) == 1
    assert copy.setThresholds([0.0, 1.0]).predict(row) == 0
    assert copy.setThreshold(probability - 0.01).getThresholds() is None
    assert copy.setThreshold(probability + 0.01).predict(row) == 0


@pytest.mark.parametrize("label", [0.0, 1.0])
def test_one_class_is_predicted_with_certainty(data, label):
    model = Ours().fit(data.withColumn("label", sql.lit(label)))
    assert (model.intercept, model.coefficients.numNonzeros()) == (2000 * label - 1000, 0)
    assert model.predictProbability(Vectors.zeros(12)).tolist() == [1 - label, label]


def test_an_absent_class_has_probability_zero(data):
    model = Ours(regParam=0.1).fit(data.withColumn("label", sql.col("label") * 2))
    assert model.predictProbability(Vectors.zeros(12))[1] == 0
    assert model.coefficientMatrix.toArray().any(axis=1).tolist() == [True, False, True]
    with pytest.raises(InputError, match="Use coefficientMatrix"):
        _ = model.coefficients


@pytest.mark.slow
def test_it_is_tuned_in_a_pipeline_saved_and_loaded(data, tmp_path):
    estimator = Ours(threshold=0.4)
    grid = ParamGridBuilder().addGrid(estimator.regParam, [5.0, 0.01]).build()
    estimator.setElasticNetParam(1).save(tmp_path / "unfitted")
    assert Ours.load(tmp_path / "unfitted").getElasticNetParam() == 1
    tuning = {"estimatorParamMaps": grid, "evaluator": BinaryClassificationEvaluator(), "seed": 0}
    best = (
        TrainValidationSplit(estimator=Pipeline(stages=[estimator]), **tuning).fit(data).bestModel
    )
    best.save(str(tmp_path / "model"))
    loaded = PipelineModel.load(str(tmp_path / "model"))
    assert (loaded.stages[0].getRegParam(), loaded.stages[0].getThreshold()) == (0.01, 0.4)
    assert loaded.transform(data).collect() == best.transform(data).collect()


@pytest.mark.slow
def test_one_against_the_rest(spark):
    data = frame(spark, halves(vector_rows(*linear_sample(200, 6, classes=3))))
    scored = OneVsRest(classifier=Ours(maxIter=10)).fit(data).transform(data)
    assert scored.where("prediction = label").count() > 100


def test_format_1_still_loads_and_scores(spark):
    model = FetchPushLogisticRegressionModel.load(FORMAT_1)
    assert model.classes == ["a", "b", "c"]
    assert model.predictRaw([1.0, 2.0]).tolist() == [2.0, -0.75, -1.25]


def test_a_wide_model_takes_room_for_its_used_features_only(spark):
    spread = (2**31 - 1) // 12
    data = frame(spark, halves(sparse_rows(*linear_sample(300, 12), spread)))
    model = Ours(maxIter=5).fit(data)
    assert model.coefficients.indices.tolist() == list(range(0, 12 * spread, spread))
    assert model.transform(data).where("prediction = label").count() > 200


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"featuresCols": ["x", "gap"]}, "'gap' has null, NaN or infinite"),
        ({"featuresCols": ["x", "word"]}, "these hold strings: 'word'"),
        ({"offsetCol": "gap"}, "Offset column 'gap' is null, NaN or infinite in 1 row"),
        ({"labelCol": "word", "family": "binomial"}, "the label has 3 classes"),
        ({"labelCol": "word", "offsetCol": "x"}, "needs the binomial family"),
        ({"threshold": 0.2, "thresholds": [1, 2]}, "Set only one"),
        ({"elasticNetParam": 2}, "from 0 to 1"),
    ],
)
def test_bad_input_is_named(spark, params, complaint):
    rows = [(1.0, 2.0, "a", 0), (2.0, None, "b", 1), (3.0, 1.0, "c", 1)]
    data = frame(spark, [rows], "x double, gap double, word string, label int")
    with pytest.raises(InputError, match=complaint):
        Ours(**{"featuresCols": ["x"]} | params).fit(data)


def test_a_missing_value_is_not_scored(model):
    with pytest.raises(InputError, match="'f3' has null, NaN"):
        model.predict(Vectors.sparse(12, {3: np.nan}))


def test_the_threshold_holds_where_a_class_has_no_rows(spark):
    rows = spark.range(200).selectExpr("id / 200 as x", "1 + int(id % 10 < id / 20) as label")
    model = Ours(featuresCols=["x"], maxIter=5).fit(rows)
    assert model.trainedClasses == [1, 2]
    assert [model.setThreshold(value).predict([0.5]) for value in (0.1, 0.9)] == [2, 1]


def test_the_largest_coefficients_keep_their_signs(model):
    named = zip(model.featureNames, model.coefficients.toArray(), strict=True)
    expected = sorted(named, key=lambda pair: -abs(pair[1]))[:5]
    assert list(largest_coefficients(model, 5).items()) == expected
