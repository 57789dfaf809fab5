import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import StringIndexer
from pyspark.sql import functions as F

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassifier,
    InputError,
    serving,
)
from tests.processes import ROOT

SHARES = ["missing", "trainingMissing", "unknown", "trainingUnknown", "outOfRange"]


def rows_of(spark, partitions, shift=0, words=3):
    return spark.range(0, 600, 1, partitions).selectExpr(
        f"if(id % 10 < {1 + bool(shift)}, null, id + {shift}) as x",
        f"concat('w', id % {words}) as word",
        f"concat('u', id div 6 % {words}) as unused",
        f"date_add(date'2024-01-01', int(id + {shift})) as day",
        "id % 3 = 0 as label",
    )


@pytest.fixture(scope="module")
def estimator():
    return HistBoostClassifier(featuresCols=["x", "word", "unused", "day"], maxIter=1, maxLeaves=2)


@pytest.fixture(scope="module")
def model(spark, estimator):
    return estimator.fit(rows_of(spark, 2))


def test_the_cluster_and_a_local_scorer_count_alike_in_one_pass(spark, model, tmp_path):
    reads = spark.sparkContext.accumulator(0)
    counted = F.udf(lambda day: reads.add(1) or day, "date", useArrow=False).asNondeterministic()
    later = rows_of(spark, 3, shift=60, words=4)
    table = model.check(later.withColumn("day", counted("day")).repartition(3))
    assert reads.value == 600
    assert list(model.textCategories) == ["word"]
    expected = [[0.2, 0.1, 0, 0, 0.08], [0, 0, 0.25, 0, 0], [0, 0, 0.25, 0, 0], [0, 0, 0, 0, 0.1]]
    assert table[SHARES].to_numpy().tolist() == expected
    model.saveLocal(tmp_path / "model")
    pd.testing.assert_frame_equal(serving.load(tmp_path / "model").check(later.toPandas()), table)
    assert model.check(later.limit(0))["missing"].isna().all()


def test_a_checkpoint_does_not_depend_on_the_initial_models_profile(estimator, model):
    without = model.copy()
    without._amend_schema(profile=None)
    first, second = (estimator.copy().setInitialModel(one) for one in (model, without))
    assert model._schema.profile
    assert first._initial_digest() == second._initial_digest()


@pytest.mark.slow
def test_logistic_regression_is_checked_on_values_that_it_would_refuse(spark):
    rows = spark.range(100).selectExpr("array(id, 1) as features", "id % 2 as label")
    model = FetchPushLogisticRegression(maxIter=1).fit(rows)
    table = model.check(spark.range(4).selectExpr("array(nullif(id, 0), id) as features"))
    assert table[SHARES].to_numpy().tolist() == [[0.25, 0, 0, 0, 0], [0, 0, 0, 0, 0.75]]
    with pytest.raises(InputError, match="has 2 features, but 'features' has 1"):
        model.check(spark.range(4).selectExpr("array(id) as features"))


@pytest.mark.slow
def test_what_an_indexer_has_not_seen_is_unknown(spark):
    indexer = StringIndexer(inputCol="word", outputCol="code", handleInvalid="keep")
    trees = HistBoostClassifier(featuresCols=["code"], maxIter=1)
    indexed, model = Pipeline(stages=[indexer, trees]).fit(rows_of(spark, 1)).stages
    assert model.check(indexed.transform(rows_of(spark, 1, words=6)))["unknown"].tolist() == [0.5]


@pytest.mark.slow
def test_many_columns_travel_in_packs(spark):
    names = [f"c{number}" for number in range(101)]
    rows = spark.range(100).selectExpr(*(f"id as {name}" for name in names), "id % 2 as label")
    model = FetchPushLogisticRegression(featuresCols=names, maxIter=1).fit(rows)
    table = model.check(rows.withColumn("c7", rows.c7 + 50))
    assert table["outOfRange"].tolist() == [0.5 * (name == "c7") for name in names]


def test_a_model_in_format_1_has_no_figures_of_training():
    scorer = serving.load(ROOT / "tests/ml/saved/format-1/logistic")
    table = scorer.check(np.array([[np.nan, 1.0], [1.0, 1.0]]))
    assert table["missing"].tolist() == [0.5, 0]
    assert table[["outOfRange", "trainingMissing", "trainingMax"]].isna().all(axis=None)


def test_only_a_finite_dataframe_is_checked(spark, model):
    with pytest.raises(InputError, match="foreachBatch"):
        model.check(spark.readStream.format("rate").load())
    with pytest.raises(InputError, match="check takes a Spark DataFrame"):
        model.check(pd.DataFrame())
