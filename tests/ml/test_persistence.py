import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import OneVsRest, OneVsRestModel
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import DataFrameWriter

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassificationModel,
    HistBoostClassifier,
    HistBoostEvaluator,
    HistBoostRegressionModel,
    HistBoostRegressor,
    InputError,
    serving,
)
from tests.frames import column, frame, halves, same_trees, sample_frame

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"
PARAMS = {"featuresCols": ["x", "word"], "maxIter": 3, "minInstancesPerCategory": 5}


def words(spark):
    rows = [
        (None if n % 11 == 0 else n / 7, 'aé"\n☃'[n % 5], "abc"[(n % 5 + n // 100) % 3])
        for n in range(300)
    ]
    return frame(spark, halves(rows), "x double, word string, label string")


@pytest.fixture(scope="module")
def data(spark):
    return words(spark).localCheckpoint()


@pytest.fixture(scope="module")
def model(data):
    return HistBoostClassifier(**PARAMS, predictedLabelCol="guess", thresholds=[1, 2, 1]).fit(data)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    model.save(path)
    return path


def test_a_model_comes_back_whole(model, saved, data):
    loaded = HistBoostClassificationModel.load(saved)
    assert same_trees(loaded, model)
    assert (loaded.uid, loaded.classes, loaded.hasSummary) == (model.uid, model.classes, False)
    assert loaded.extractParamMap() == model.extractParamMap()
    assert loaded.transform(data).collect() == model.transform(data).collect()


def test_what_is_saved_locally_loads_in_spark(model, tmp_path):
    model.saveLocal(tmp_path / "model")
    loaded = HistBoostClassificationModel.load(tmp_path / "model")
    assert same_trees(loaded, model)
    assert loaded.extractParamMap() == model.extractParamMap()
    with pytest.raises(InputError, match="exists already"):
        model.saveLocal(tmp_path / "model")


def test_saving_over_needs_overwrite_and_a_model_may_have_no_trees(spark, tmp_path):
    path, data = f"file://{tmp_path}/model", sample_frame(spark, classes=0).localCheckpoint()
    HistBoostRegressor(maxIter=1).fit(data).save(path)
    empty = HistBoostRegressor(maxIter=0).fit(data)
    with pytest.raises(Exception, match="already exists"):
        empty.save(path)
    empty.write().overwrite().save(path)
    assert HistBoostRegressionModel.load(path).predict([0] * 5) == empty.predict([1] * 5)


def test_a_failed_overwrite_leaves_the_earlier_model(model, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("the disk is full")

    model.save(tmp_path / "model")
    monkeypatch.setattr(DataFrameWriter, "parquet", fail)
    with pytest.raises(OSError, match="full"):
        model.copy().setPredictionCol("other").write().overwrite().save(tmp_path / "model")
    assert HistBoostClassificationModel.load(tmp_path / "model").getPredictionCol() == "prediction"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_unfitted_pipeline_is_saved_loaded_and_fitted(model, data, tmp_path):
    Pipeline(stages=[HistBoostClassifier(**PARAMS, weightCol=None)]).save(
        str(tmp_path / "unfitted")
    )
    Pipeline.load(str(tmp_path / "unfitted")).fit(data).save(str(tmp_path / "fitted"))
    assert same_trees(PipelineModel.load(str(tmp_path / "fitted")).stages[0], model)


@pytest.mark.slow
def test_a_cross_validator_model(data, tmp_path):
    estimator = HistBoostClassifier(**PARAMS)
    grid = ParamGridBuilder().addGrid(estimator.maxLeaves, [2, 8]).build()
    evaluator = HistBoostEvaluator(metricName="logloss")
    tuned = CrossValidator(
        estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2
    ).fit(data)
    tuned.save(str(tmp_path / "tuned"))
    loaded = CrossValidatorModel.load(str(tmp_path / "tuned"))
    assert loaded.bestModel.getMaxLeaves() == 8
    assert loaded.getEstimatorParamMaps() == grid
    assert loaded.transform(data).collect() == tuned.transform(data).collect()
    served = serving.load(tmp_path / "tuned").score(data.toPandas())["probability"]
    np.testing.assert_array_equal(served, column(tuned.transform(data), "probability"))


@pytest.mark.slow
def test_a_one_vs_rest_model(spark, tmp_path):
    data = sample_frame(spark, 100, classes=3)
    fitted = OneVsRest(classifier=HistBoostClassifier(maxIter=2)).fit(data)
    fitted.save(str(tmp_path / "ovr"))
    loaded = OneVsRestModel.load(str(tmp_path / "ovr"))
    assert all(map(same_trees, loaded.models, fitted.models))


@pytest.mark.parametrize("name", ["model", "model-of-spark-3.5"])
def test_format_1_still_loads_and_scores(data, name):
    loaded = HistBoostClassificationModel.load(FORMAT_1 / name)
    expected = json.loads((FORMAT_1 / "probabilities.json").read_text())
    np.testing.assert_array_equal(column(loaded.transform(data), "probability")[::30], expected)


def test_the_wrong_class_is_refused(saved):
    with pytest.raises(InputError, match=r"holds a spark_hist_boost\.HistBoostClassificationModel"):
        HistBoostRegressionModel.load(saved)


@pytest.fixture
def editable(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy", ignore=shutil.ignore_patterns("*.crc"))


def test_a_newer_format_is_refused(editable):
    (file,) = (editable / "metadata").glob("part-*")
    file.write_text(file.read_text().replace('"formatVersion":2', '"formatVersion":99'))
    with pytest.raises(InputError, match="format version 99"):
        HistBoostClassificationModel.load(editable)


def test_missing_nodes_are_refused(editable):
    (file,) = (editable / "data").glob("part-*")
    pq.write_table(pq.read_table(file)[:-1], file)
    with pytest.raises(InputError, match="damaged"):
        HistBoostClassificationModel.load(editable)
    file.unlink()
    with pytest.raises(InputError, match="damaged"):
        HistBoostClassificationModel.load(editable)


@pytest.mark.slow
def test_a_new_process_loads_a_pipeline_without_importing_us(model, tmp_path):
    PipelineModel([model]).save(str(tmp_path / "pipeline"))
    code = f"""
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
row = spark.sql("select 3.0d as x, 'a' as word")
scored = PipelineModel.load({str(tmp_path / "pipeline")!r}).transform(row)
print(scored.first().probability.tolist())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert json.loads(run.stdout) == model.predictProbability([3.0, "a"]).tolist()


def test_a_format_1_checkpoint_goes_on_with_times_and_codes_as_numbers(spark, tmp_path, caplog):
    plain = spark.range(300).selectExpr(
        "date_add(date '2024-01-01', int(id)) as day",
        "id % 3 as code",
        "int(pmod(hash(id), 300) < id / 2 + id % 3 * 50) as label",
    )
    nominal = plain.withMetadata("code", {"ml_attr": {"type": "nominal", "vals": ["a", "b", "c"]}})
    saved = Path(__file__).with_name("saved") / "format-1" / "logistic-checkpoint"
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    estimator = FetchPushLogisticRegression(featuresCols=["day", "code"])
    with caplog.at_level("INFO"):
        resumed = estimator.copy().setCheckpointDir(tmp_path).setCheckpointInterval(1).fit(nominal)
    assert "after 1 iterations" in caplog.text
    expected = estimator.setCalendarFeatures(False).fit(plain)
    np.testing.assert_allclose(resumed.coefficients, expected.coefficients, rtol=1e-3)
