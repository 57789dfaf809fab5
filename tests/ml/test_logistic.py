"""Logistic regression on Spark: its model, its columns and its refusals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression, OneVsRest
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as sql

from spark_hist_boost import FetchPushLogisticRegression as Ours
from spark_hist_boost import (
    FetchPushLogisticRegressionModel,
    InputError,
    serving,
)
from spark_hist_boost.ml.logistic.model import largest_coefficients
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
    assert copy.copy({copy.threshold: probability - 0.01}).predict(row) == 1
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
    with pytest.raises(InputError, match="has null, NaN"):  # It has no means to fill in.
        model.predict([1.0, np.nan])
    with pytest.raises(InputError, match="Fit it again"):
        model.setContributionCol("shap").scoreLocal([[1.0, 2.0]])


def test_a_wide_model_takes_room_for_its_used_features_only(spark):
    spread = (2**31 - 1) // 12
    data = frame(spark, halves(sparse_rows(*linear_sample(300, 12), spread)))
    model = Ours(maxIter=5).fit(data)
    assert model.coefficients.indices.tolist() == list(range(0, 12 * spread, spread))
    assert model.transform(data).where("prediction = label").count() > 200


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"featuresCols": ["gap", "word", "far"]}, "'far' has infinite values"),
        ({"categoricalFeatures": ["y"]}, "has 'y', which is not a feature"),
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
    data = data.withColumn("far", data.gap * np.inf)
    with pytest.raises(InputError, match=complaint):
        Ours(**{"featuresCols": ["x"]} | params).fit(data)


def test_a_missing_value_counts_as_the_mean_and_an_infinite_one_is_refused(data, model):
    mean = np.mean(column(data, "features"), axis=0)[7]
    missing, usual = (model.predictRaw(Vectors.sparse(12, {7: x})) for x in (np.nan, mean))
    np.testing.assert_allclose(missing, usual, rtol=1e-12)
    with pytest.raises(InputError, match="'f3' has infinite"):
        model.predict(Vectors.sparse(12, {3: np.inf}))


def test_the_threshold_holds_where_a_class_has_no_rows(spark):
    rows = spark.range(200).selectExpr("id / 200 as x", "1 + int(id % 10 < id / 20) as label")
    model = Ours(featuresCols=["x"], maxIter=5).fit(rows)
    assert model.trainedClasses == [1, 2]
    assert [model.setThreshold(value).predict([0.5]) for value in (0.1, 0.9)] == [2, 1]


def test_the_largest_coefficients_keep_their_signs(model):
    named = zip(model.featureNames, model.coefficients.toArray(), strict=True)
    expected = sorted(named, key=lambda pair: -abs(pair[1]))[:5]
    assert list(largest_coefficients(model, 5).items()) == expected


@pytest.fixture(scope="module")
def raw(spark):
    return spark.range(0, 600, numPartitions=2).selectExpr(
        "if(id % 9 = 0, null, id % 13) as age",
        "array('Private', 'State', null)[id % 3] as workclass",
        "date_add(date'2024-01-01', int(id % 60)) as day",
        "id % 4 = 1 as flag",
        "int(id % 5) * 10 as code",
        "int(abs(hash(id)) % 10 < 2 + 3 * (id % 3)) as label",
    )


RAW = {"featuresCols": ["age", "workclass", "day", "flag", "code"], "categoricalFeatures": ["code"]}


def test_raw_columns_have_coefficients_by_name_and_are_saved(raw, tmp_path):
    Ours(**RAW, contributionCol="shap").fit(raw).saveLocal(tmp_path / "model")
    model = FetchPushLogisticRegressionModel.load(tmp_path / "model")
    table = model.coefficientTable().set_index("name")
    assert list(table.index[:8]) == [
        *("(intercept)", "age", "age=(missing)", "workclass=Private", "workclass=State"),
        *("workclass=(missing)", "day", "day.weekday=Mon"),
    ]
    assert table["mean"]["workclass=Private"] == pytest.approx(1 / 3)
    assert (
        table.coefficient["workclass=Private"] < -1 < 1 < table.coefficient["workclass=(missing)"]
    )
    assert table.coefficient.tolist() == [
        model.intercept,
        *model.coefficients.toArray()[table["index"][1:]],
    ]
    assert table.featureName["code=20"] == "code"
    assert set(largest_coefficients(model, 2)) == {"workclass=Private", "workclass=(missing)"}

    scored = model.transform(raw)
    shap, margins = column(scored, "shap"), column(scored, "rawPrediction")[:, 1]
    np.testing.assert_allclose(shap.sum(axis=1), margins, atol=1e-9)
    np.testing.assert_allclose(shap.mean(axis=0), [0, 0, 0, 0, 0, margins.mean()], atol=1e-9)
    rows = raw.limit(4).toPandas().assign(workclass=["Army", "State", "state", None])
    assert serving.load(tmp_path / "model").check(rows).unknown.tolist() == [0, 0.25, 0, 0, 0]


@pytest.mark.slow
def test_raw_columns_give_one_model_under_every_execution_and_in_a_grid(raw, tmp_path):
    estimator = Ours(**RAW, maxIter=3, numWorkers=2, family="multinomial")
    grid = [{}, {estimator.calendarFeatures: False}, {estimator.minCategoryRows: 150}]
    tables = [model.coefficientTable() for model in estimator.fit(raw, grid)]
    names = [set(table.name) & {"day.weekday=Mon", "code=0"} for table in tables]
    assert names == [{"day.weekday=Mon", "code=0"}, {"code=0"}, {"day.weekday=Mon"}]
    assert tables[0]["class"].unique().tolist() == [0, 1]
    saving = {"checkpointDir": str(tmp_path), "checkpointInterval": 1}
    for params in {"execution": "jobs"}, {"execution": "resident", **saving}, saving:
        table = estimator.copy()._set(**params).fit(raw.repartition(3)).coefficientTable()
        pd.testing.assert_frame_equal(table, tables[0], rtol=1e-5, atol=1e-8)


@pytest.mark.slow
def test_an_indexed_column_is_categorical_unless_it_is_within_a_vector(raw):
    indexer = StringIndexer(inputCol="workclass", outputCol="job", handleInvalid="skip")
    assembler = VectorAssembler(inputCols=["job"], outputCol="features")
    rows = Pipeline(stages=[indexer, assembler]).fit(raw).transform(raw)
    names = [
        Ours(**p).fit(rows).coefficientTable().name[1:] for p in ({"featuresCols": ["job"]}, {})
    ]
    assert list(map(sorted, names)) == [["job=Private", "job=State"], ["job"]]
