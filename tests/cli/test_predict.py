"""The predict job's check, and its scoring with models that were saved from Python."""

import json

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import SQLTransformer, StringIndexer, VectorAssembler
from pyspark.ml.tuning import TrainValidationSplit

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassifier,
    HistBoostEvaluator,
    HistBoostRegressor,
)
from spark_hist_boost.cli import predict, train
from tests.cli.calls import run
from tests.frames import column

CODES = "array('007', '7', '?')[int(id % 3)] as code"


def score(folder, output, *flags, data="new.csv"):
    paths = "--model", folder / "model", "--data", folder / data, "--output", folder / output
    return run(predict, *paths, *flags)


def check_in(file):
    return pd.DataFrame(json.loads(file.read_text())).set_index("featureName")


@pytest.fixture
def bare(spark, tmp_path):
    rows = spark.range(90).selectExpr(CODES, "id as x", "if(id % 3 = 2, 'yes', 'no') as label")
    model = HistBoostClassifier(featuresCols=["code", "x"], maxIter=2, stepSize=1).fit(rows)
    model.saveLocal(tmp_path / "model")
    (tmp_path / "new.csv").write_text("x,code\n1,007\n2,?\n500,8\nNA,7\n")
    return model


def test_a_model_from_python_scores_and_is_checked(bare, tmp_path, capsys):
    assert score(tmp_path, "scored.csv") == 0
    scored = pd.read_csv(tmp_path / "scored.csv", dtype={"code": str}, float_precision="round_trip")
    expected = bare.scoreLocal([["007", 1], ["?", 2], ["8", 500], ["7", None]])["probability"]
    assert scored["probability_yes"].tolist() == expected[:, 1].tolist()
    assert scored["predictedLabel"].tolist()[:2] == ["no", "yes"]
    check = check_in(tmp_path / "_scored.csv.check.json")
    shares = check[["missing", "unknown", "outOfRange"]].to_numpy().tolist()
    assert shares == [[0, 0.25, 0], [0.25, 0, 0.25]]
    printed = capsys.readouterr().out
    assert "'code' has a category that the model does not know in 25% of the rows" in printed
    assert "'x' lies outside the training range (0 to 89) in 25% of the rows" in printed
    assert "'x' is missing in 25% of the rows, against 0% in training" in printed


@pytest.mark.slow
def test_the_check_costs_neither_the_output_nor_a_users_file(spark, bare, tmp_path, capsys):
    assert score(tmp_path, "scored") == score(tmp_path, "scored", "--overwrite") == 0
    assert check_in(tmp_path / "scored/_check.json").loc["code", "unknown"] == 0.25
    assert len(pd.read_parquet(tmp_path / "scored", columns=["prediction"])) == 4
    assert spark.read.parquet(str(tmp_path / "scored")).count() == 4

    pd.read_csv(tmp_path / "new.csv", dtype=str).to_json(tmp_path / "new.json", orient="records")
    for _ in range(2):  # The earlier check is neither in the way, nor read as rows.
        assert score(tmp_path, "scored.csv", data="*.json") == 0
        assert len(pd.read_csv(tmp_path / "scored.csv")) == 4
        (tmp_path / "scored.csv").unlink()
    (tmp_path / "_scored.csv.check.json").write_text("mine")
    assert score(tmp_path, "scored.csv", "--overwrite") == 2
    assert (tmp_path / "_scored.csv.check.json").read_text() == "mine"

    (tmp_path / "new.csv").write_text("x,code\n")
    assert score(tmp_path, "empty.csv") == 0
    assert check_in(tmp_path / "_empty.csv.check.json")["missing"].isna().all()


@pytest.mark.slow
def test_a_tuned_pipeline_gets_the_scores_of_its_transform(spark, tmp_path):
    rows = spark.range(200).selectExpr(
        CODES, "double(id % 2) as size", "id as x", "id % 6 as label"
    )
    names = {"inputCols": ["code", "size"], "outputCols": ["a", "b"]}
    trees = HistBoostRegressor(maxIter=3, minInstancesPerNode=2, predictionCol="guess")
    assembler = VectorAssembler(inputCols=["a", "b", "x"], outputCol="features")
    tuned = TrainValidationSplit(
        estimator=Pipeline(stages=[StringIndexer(**names, handleInvalid="keep"), assembler, trees]),
        estimatorParamMaps=[{trees.maxLeaves: 8}],
        evaluator=HistBoostEvaluator(metricName="rmse", predictionCol="guess"),
        seed=0,
    ).fit(rows)
    tuned.save(str(tmp_path / "model"))
    (tmp_path / "new.csv").write_text("code,size,x\n007,0,9\n7,1,9\n?,1,9\n8,0,9\n")
    assert score(tmp_path, "scored.csv") == 0
    new = [("007", 0.0, 9), ("7", 1.0, 9), ("?", 1.0, 9), ("8", 0.0, 9)]
    expected = column(tuned.transform(spark.createDataFrame(new, ["code", "size", "x"])), "guess")
    scored = pd.read_csv(tmp_path / "scored.csv", float_precision="round_trip")
    assert list(scored) == ["code", "size", "x", "guess"]
    np.testing.assert_array_equal(scored["guess"], expected)
    assert check_in(tmp_path / "_scored.csv.check.json")["unknown"].tolist() == [0.25, 0, 0]


@pytest.mark.slow
def test_libsvm_gets_the_width_of_a_logistic_model(spark, tmp_path):
    rows = spark.range(50).selectExpr("array(id, 1, id % 2) as features", "id % 2 as label")
    model = FetchPushLogisticRegression(maxIter=2, rawPredictionCol="").fit(rows)
    model.saveLocal(tmp_path / "model")
    (tmp_path / "new").write_text("0 1:3\n")
    assert score(tmp_path, "scored.csv", data="new") == 0
    scored = pd.read_csv(tmp_path / "scored.csv", float_precision="round_trip")
    assert scored["probability_1"].tolist() == [model.predictProbability([3, 0, 0])[1]]
    assert check_in(tmp_path / "_scored.csv.check.json")["outOfRange"].tolist() == [0, 1, 0]


@pytest.mark.slow
def test_the_train_jobs_model_checks_times_and_text_that_no_tree_uses(spark, tmp_path, capsys):
    days = pd.date_range("2024-01-01", periods=100)
    rows = pd.DataFrame({"day": days, "shop": "a", "x": range(100), "y": np.arange(100) / 3})
    rows.to_csv(tmp_path / "old.csv", index=False)
    flags = "--label", "y", "--set", "maxIter=1", "--output", tmp_path
    assert run(train, "--data", tmp_path / "old.csv", *flags) == 0
    (tmp_path / "new.csv").write_text("day,shop,x\n2024-02-01,a,1\n2025-01-01,b,1\n")
    assert score(tmp_path, "scored.csv") == 0
    warning = "'day' lies outside the training range (2024-01-01 to 2024-04-09) in 50% of the rows"
    assert capsys.readouterr().out.count(warning) == 1
    shop = check_in(tmp_path / "_scored.csv.check.json").loc["shop"]
    assert (shop["missing"], shop["unknown"]) == (0, 0.5)


@pytest.mark.slow
def test_sql_and_what_is_no_fitted_model_are_refused(bare, tmp_path, capsys):
    for saved, message in [
        (PipelineModel([SQLTransformer(statement="select * from __THIS__"), bare]), "any code"),
        (HistBoostClassifier(), "must hold a fitted model of spark-hist-boost"),
    ]:
        saved.write().overwrite().save(str(tmp_path / "model"))
        assert score(tmp_path, "scored.csv") == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "scored.csv").exists()
