import numpy as np
import pytest
from pyspark.errors import PythonException
from pyspark.ml.classification import OneVsRest
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as sql

from spark_hist_boost import HistBoostClassifier, HistBoostRegressor, InputError
from tests.frames import column, frame, sample_frame


@pytest.fixture(scope="module")
def data(spark):
    return sample_frame(spark).localCheckpoint()


@pytest.fixture(scope="module")
def model(data):
    return HistBoostClassifier(maxIter=10).fit(data)


def test_binary_outputs_agree_with_each_other_and_with_single_rows(model, data):
    for row in model.transform(data).head(30):
        margin = row.rawPrediction[1]
        assert row.rawPrediction[0] == -margin
        assert row.probability[1] == pytest.approx(1 / (1 + np.exp(-margin)), rel=1e-14)
        assert row.prediction == (margin > 0) == model.predict(row.features)
        assert model.predictRaw(row.features) == row.rawPrediction
        sparse = Vectors.sparse(5, {j: v for j, v in enumerate(row.features) if v})
        assert model.predictProbability(sparse) == row.probability


def test_thresholds_move_the_prediction(model, data):
    rows = model.transform(data, {model.thresholds: [0.3, 0.7]}).collect()
    assert [row.prediction for row in rows] == [row.probability[1] > 0.7 for row in rows]


def test_output_columns_can_be_renamed_or_left_out_but_never_replace(model, data):
    renamed = model.copy().setRawPredictionCol("").setProbabilityCol("p.1")
    assert renamed.transform(data).columns == ["features", "label", "p.1", "prediction"]
    with pytest.raises(InputError, match=r"'Label' exists already.*predictionCol"):
        model.transform(data, {model.predictionCol: "Label"})


def test_transform_starts_no_job(spark, model, data):
    context = spark.sparkContext
    context.setLocalProperty("spark.jobGroup.id", "lazy")
    try:
        scored = model.transform(data)
        assert not context.statusTracker().getJobIdsForGroup("lazy")
        scored.first()
        assert context.statusTracker().getJobIdsForGroup("lazy")
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)


def test_vectors_from_parquet_are_scored_and_filters_still_reach_the_scan(
    spark, model, data, tmp_path
):
    data.coalesce(1).write.partitionBy("label").parquet(str(tmp_path / "in"))
    scored = model.transform(spark.read.parquet(str(tmp_path / "in"))).where("label = 1")
    assert len(scored.collect()) == 300
    assert "PartitionFilters: [isnotnull(label" in scored._jdf.queryExecution().toString()


@pytest.mark.slow
def test_a_stream_gets_the_batch_scores(spark, model, data, tmp_path):
    data.coalesce(1).write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(data.schema).parquet(str(tmp_path / "in"))
    writer = model.transform(stream).writeStream.format("memory").queryName("streamed")
    writer.trigger(availableNow=True).start().awaitTermination(60)
    streamed = column(spark.table("streamed"), "probability")
    np.testing.assert_array_equal(streamed, column(model.transform(data), "probability"))
    with pytest.raises(InputError, match="streaming"):
        HistBoostClassifier().fit(stream)


def test_another_width_is_an_error_with_both_numbers(spark, model):
    narrow = frame(spark, [[(Vectors.dense(1, 2), 0.0)]])
    with pytest.raises(PythonException, match="5 features, but 'features' has 2"):
        model.transform(narrow).collect()
    with pytest.raises(InputError, match="5 features, but 'features' has 2"):
        model.transform(narrow.withMetadata("features", {"ml_attr": {"num_attrs": 2}}))
    with pytest.raises(InputError, match=r"5 features, but .* has 2"):
        model.predict(Vectors.dense(1, 2))


def test_a_feature_of_another_kind_is_refused_when_scoring(spark):
    numbers = spark.range(0, 50, 1, 1).selectExpr("id as x", "id as label")
    model = HistBoostRegressor(featuresCols=["x"], maxIter=1).fit(numbers)
    with pytest.raises(InputError, match="'x' was numeric in training, not a string"):
        model.transform(numbers.selectExpr("string(x) as x"))


def test_the_model_describes_itself(model):
    trees = model.treesToPandas()
    gains = trees.query("feature >= 0").groupby("feature").gain.sum()
    assert model.featureImportances.toArray() == pytest.approx((gains / gains.sum()).to_numpy())
    assert (model.getNumTrees, model.totalNumNodes, model.numFeatures) == (10, len(trees), 5)
    assert model.toDebugString.count("Predict: ") == (trees.feature < 0).sum()
    summary = model.summary
    assert (summary.totalIterations, summary.numRows) == (10, 600)
    assert summary.objectiveHistory == sorted(summary.objectiveHistory, reverse=True)
    assert list(summary.secondsByPhase) == ["reading", "binning", "training"]


def test_mllibs_log_loss_is_the_last_objective(spark):
    data = sample_frame(spark, classes=3).localCheckpoint()
    model = HistBoostClassifier(maxIter=5).fit(data)
    loss = MulticlassClassificationEvaluator(metricName="logLoss").evaluate(model.transform(data))
    assert loss == pytest.approx(model.summary.objectiveHistory[-1])


@pytest.mark.slow
def test_one_vs_rest_passes_weights_on(spark):
    data = sample_frame(spark, 300, classes=3).withColumn("w", sql.col("label") + 1)
    fitted = OneVsRest(classifier=HistBoostClassifier(maxIter=20), weightCol="w").fit(data)
    priors = [model.treesToPandas().initialScore[0] for model in fitted.models]
    assert priors == pytest.approx(np.log([1 / 5, 2 / 4, 3 / 3]))
    assert (
        MulticlassClassificationEvaluator(metricName="accuracy").evaluate(fitted.transform(data))
        > 0.7
    )


def test_train_validation_split_picks_the_better_params(spark):
    estimator = HistBoostRegressor()
    grid = ParamGridBuilder().addGrid(estimator.maxIter, [1, 30]).build()
    tuner = TrainValidationSplit(
        estimator=estimator, estimatorParamMaps=grid, evaluator=RegressionEvaluator(), seed=0
    )
    assert tuner.fit(sample_frame(spark, classes=0)).bestModel.getNumTrees == 30
