import doctest
import json

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.ml.tuning import TrainValidationSplit, TrainValidationSplitModel
from pyspark.sql import functions as F
from sklearn import metrics

from spark_hist_boost import HistBoostClassifier, HistBoostEvaluator, InputError

ROWS = 400
random = np.random.default_rng(0)
WEIGHTS = random.integers(0, 4, ROWS) / 2
# Ties, near ties, and both ends of the range.
SCORES = np.r_[random.integers(0, 11, 150) / 10, 0.5 + random.random(100) / 1e4, random.random(150)]
POSITIVE = random.random(ROWS) < 0.1 + 0.8 * SCORES


@pytest.fixture(scope="module", autouse=True)
def _small_batches(spark):
    """Make queries and ranges of scores cross Arrow batches. Arrow also makes frames faster."""
    settings = {"maxRecordsPerBatch": "23", "pyspark.enabled": "true"}
    earlier = {key: spark.conf.get(f"spark.sql.execution.arrow.{key}") for key in settings}
    for key, value in settings.items():
        spark.conf.set(f"spark.sql.execution.arrow.{key}", value)
    yield
    for key, value in earlier.items():
        spark.conf.set(f"spark.sql.execution.arrow.{key}", value)


def frame_of(spark, table):
    return spark.createDataFrame(table).coalesce(2)


def scored(spark, labels, probabilities, classes=None):
    """What a classification model writes; without `classes`, what one of MLlib's does."""
    best = probabilities.argmax(axis=1)
    by_value = classes and isinstance(classes[0], float)
    frame = pd.DataFrame(
        {
            "label": labels,
            "weight": WEIGHTS,
            "probability": list(probabilities),
            "prediction": np.array(classes)[best] if by_value else best.astype(float),
        }
    )
    metadata = {"spark_hist_boost": {"classes": classes}} if classes else {}
    return frame_of(spark, frame).select(
        "label",
        "weight",
        array_to_vector("probability").alias("probability", metadata=metadata),
        F.col("prediction").alias("prediction", metadata=metadata),
    )


def binary(spark, negative=0, positive=1, classes=None):
    probabilities = np.zeros((ROWS, len(classes or "01")))
    probabilities[:, -2:] = np.c_[1 - SCORES, SCORES]
    return scored(spark, np.where(POSITIVE, positive, negative), probabilities, classes)


def evaluate(rows, metric, **params):
    return HistBoostEvaluator(metricName=metric, **params).evaluate(rows)


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("auc", metrics.roc_auc_score),
        ("aucpr", metrics.average_precision_score),
        ("logloss", metrics.log_loss),
    ],
)
def test_weighted_scores_match_scikit_learn(spark, metric, reference):
    found = evaluate(binary(spark).repartition(3), metric, weightCol="weight")
    assert found == pytest.approx(reference(POSITIVE, SCORES, sample_weight=WEIGHTS), rel=1e-12)


@pytest.mark.parametrize(
    ("negative", "positive", "classes"),
    [
        (-1, 1, [-1.0, 1.0]),
        (1, 2, [0.0, 1.0, 2.0]),
        (False, True, [False, True]),
        ("no", "yes", ["no", "yes"]),
    ],
)
def test_every_kind_of_label(spark, negative, positive, classes):
    rows = binary(spark, negative, positive, classes)
    assert evaluate(rows, "auc") == pytest.approx(metrics.roc_auc_score(POSITIVE, SCORES))
    assert evaluate(rows, "error") == pytest.approx(np.mean((SCORES > 0.5) != POSITIVE))


def test_a_label_that_the_model_lacks_counts_as_wrong(spark):
    probabilities = np.random.default_rng(1).dirichlet([1, 1, 1], ROWS)
    labels = np.array(list("abcd"))[np.arange(ROWS) % 4]
    rows = scored(spark, labels, probabilities, ["a", "b", "c"])
    padded = np.c_[probabilities, np.zeros(ROWS)]
    assert evaluate(rows, "logloss") == pytest.approx(metrics.log_loss(labels, padded))
    assert evaluate(rows, "accuracy") == np.mean(padded.argmax(axis=1) == np.arange(ROWS) % 4)


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
    ],
)
def test_regression_matches_scikit_learn(spark, metric, reference):
    labels, guesses = 1e9 + POSITIVE, 1e9 + SCORES  # the offset ruins a one-pass variance
    rows = frame_of(spark, pd.DataFrame({"a.b": labels, "guess": guesses, "w": WEIGHTS}))
    found = evaluate(rows, metric, labelCol="a.b", predictionCol="guess", weightCol="w")
    assert found == pytest.approx(reference(labels, guesses, sample_weight=WEIGHTS), rel=1e-6)


def test_a_perfect_model_scores_exactly_one(spark):
    rows = spark.range(0, 98, 1, 2).select(
        (F.col("id") >= 49).alias("label"),
        array_to_vector(F.array(1 - F.col("id") / 98, F.col("id") / 98)).alias("probability"),
    )
    assert evaluate(rows, "auc") == 1


def test_r2_of_equal_labels_and_an_error_that_overflows(spark):
    rows = frame_of(spark, pd.DataFrame({"label": 0.1, "same": 0.1, "huge": 1e200, "w": SCORES}))
    assert evaluate(rows, "r2", predictionCol="same", weightCol="w") == 1
    assert evaluate(rows, "r2", predictionCol="w", weightCol="w") == 0
    assert evaluate(rows, "rmse", predictionCol="huge") == np.inf


def test_ndcg_of_queries_that_are_scattered_and_longer_than_a_batch(spark):
    grades, group = np.arange(ROWS) % 7 // 2, np.arange(ROWS) % 10
    table = pd.DataFrame({"label": grades, "prediction": SCORES, "group": group, "weight": WEIGHTS})
    queries = [query for _, query in table[table.weight > 0].groupby("group")]
    values = [metrics.ndcg_score([2**q.label - 1], [q.prediction], k=5) for q in queries]
    expected = np.average(values, weights=[query.weight.mean() for query in queries])
    found = evaluate(frame_of(spark, table), "ndcg@5", weightCol="weight")
    assert found == pytest.approx(expected, rel=1e-12)


def test_the_docstrings_example(spark):
    (example,) = doctest.DocTestFinder(recurse=False).find(
        HistBoostEvaluator, globs={"spark": spark}
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize(
    ("spoil", "metric", "message"),
    [
        (lambda rows: rows.where("label = 1"), "auc", "two distinct labels.*only one"),
        (lambda rows: rows.withColumn("label", rows.label * 7), "auc", "no class of the model"),
        (lambda rows: rows.limit(0), "rmse", "no rows"),
        (lambda rows: rows, "gamma", "is 0 in .* metricName='gamma' does not allow"),
        (
            lambda rows: rows.selectExpr("-1 label", "weight", "prediction", "1 group"),
            "ndcg",
            "whole",
        ),
        (lambda rows: rows.withColumn("group", F.nullif("label", F.lit(1))), "ndcg", "groupCol"),
        (
            lambda rows: rows.withColumn("probability", F.when(rows.label == 0, rows.probability)),
            "auc",
            f"probabilityCol 'probability' .* in {POSITIVE.sum()} of",
        ),
        (lambda rows: rows.drop("probability"), "auc", "no column 'probability'"),
        (lambda rows: rows.withColumn("label", F.lit("a")), "mae", "must be numeric"),
        (lambda rows: rows.withColumn("label", F.lit("a")), "accuracy", "list its classes"),
        (
            lambda rows: rows.withColumn("label", F.nullif("label", F.lit(1))),
            "logloss",
            f"labelCol 'label' .* in {POSITIVE.sum()} of {ROWS} rows",
        ),
        (
            lambda rows: rows.withColumn("weight", rows.weight - 0.25),
            "rmse",
            f"weightCol 'weight' .* in {(WEIGHTS == 0).sum()} of",
        ),
    ],
)
def test_bad_input_is_named(spark, spoil, metric, message):
    with pytest.raises(InputError, match=message):
        evaluate(spoil(binary(spark)), metric, weightCol="weight")


def test_labels_of_another_kind_than_the_classes_are_refused(spark):
    with pytest.raises(InputError, match="like the model's class 'no'"):
        evaluate(binary(spark, classes=["no", "yes"]), "accuracy")


def test_params():
    larger = {"auc", "aucpr", "accuracy", "r2"}
    for metric in [*larger, "logloss", "error", "rmse", "mae"]:
        assert HistBoostEvaluator().setMetricName(metric).isLargerBetter() == (metric in larger)
    with pytest.raises(InputError, match="'auc', 'aucpr'"):
        HistBoostEvaluator(metricName="areaUnderROC")
    with pytest.raises(InputError, match="Use 'metricName'"):
        HistBoostEvaluator(metricname="auc")


@pytest.mark.slow
def test_tunes_a_classifier_of_strings(spark, tmp_path):
    rows = spark.createDataFrame(pd.DataFrame({"x": SCORES, "label": np.where(POSITIVE, "y", "n")}))
    classifier = HistBoostClassifier(featuresCols=["x"], maxLeaves=3)
    tuned = TrainValidationSplit(
        estimator=classifier,
        estimatorParamMaps=[{classifier.maxIter: count} for count in (1, 15)],
        evaluator=HistBoostEvaluator(metricName="logloss"),
        seed=0,
    ).fit(rows)
    tuned.save(str(tmp_path / "tuned"))
    loaded = TrainValidationSplitModel.load(str(tmp_path / "tuned"))
    assert loaded.bestModel.getNumTrees == 15
    assert loaded.getEvaluator().getMetricName() == "logloss"


def test_save_and_load(spark, tmp_path):
    path = str(tmp_path / "evaluator")
    saved = HistBoostEvaluator(metricName="mae", labelCol="y", weightCol=None)
    saved.save(path)
    loaded = HistBoostEvaluator.load(path)
    assert (loaded.uid, loaded.getMetricName(), loaded.getLabelCol()) == (saved.uid, "mae", "y")
    (metadata,) = (tmp_path / "evaluator" / "metadata").glob("part-*")
    assert json.loads(metadata.read_text())["class"] == "spark_hist_boost.HistBoostEvaluator"
