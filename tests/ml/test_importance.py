from datetime import date

import lightgbm
import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sql
from sklearn.metrics import log_loss

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassifier,
    HistBoostRanker,
    HistBoostRegressionModel,
    HistBoostRegressor,
    HistBoostSurvivalRegressor,
    InputError,
)
from tests.serving.explaining.samples import sample_of
from tests.survival import lifetimes

COLUMNS = (
    "id % 2 as flag",
    "nullif(string(id % 3), '2') as `the shop`",
    "date_add(date'2024-01-01', int(id % 7)) as day",
    "1 as same",
    "4 * (id % 2) + 2 * int(id % 3 = 0) + int(id % 7 = 5) as label",
)
FEATURES = ["flag", "the shop", "day", "same"]


@pytest.fixture(scope="module")
def rows(spark):
    """These are 42 distinct rows, each 210 times, and so two blocks."""
    return spark.range(0, 8820, 1, 2).selectExpr(*COLUMNS)


@pytest.fixture(scope="module")
def model(rows):
    return HistBoostRegressor(featuresCols=FEATURES, maxIter=8, stepSize=1).fit(rows)


def test_importance_is_true_and_the_same_however_the_rows_lie(spark, rows, model):
    table = model.permutationImportance(rows)
    assert table.featureName.tolist() == FEATURES
    true = [2 * 16 / 4, 2 * 4 * 2 / 9, 2 * 6 / 49, 0]  # twice the variance of each one's term
    assert (abs(table.importance - true) <= 3 * table.standardError).all()
    assert (table.standardError <= 0.04 * table.importance).all()
    reads = spark.sparkContext.accumulator(0)
    counted = sql.udf(lambda: reads.add(1) or True, "boolean").asNondeterministic()
    by_label = rows.where(counted()).repartition(30, "label").sortWithinPartitions("flag")
    assert model.permutationImportance(by_label).equals(table)
    assert reads.value == 8820
    assert not model.permutationImportance(rows, seed=1).equals(table)
    assert spark._jsparkSession.sharedState().cacheManager().isEmpty()


def test_dependence_is_the_mean_of_transform(rows, model):
    rows = rows.selectExpr("*", "1 + 2 * flag as w")
    weighted = model.copy({model.weightCol: "w"})
    table = weighted.partialDependence(rows.repartition(5, "label"), "the shop")
    assert table.value.tolist() == ["0", "1", None]
    scored = model.transform(rows.withColumn("the shop", sql.lit("0")))
    mean = scored.selectExpr("sum(w * prediction) / sum(w)").first()[0]
    np.testing.assert_allclose(table.prediction, [mean, mean - 2, mean - 2], atol=1e-3)
    days = weighted.partialDependence(
        rows.drop("w", "label"), "day", [date(2024, 1, 6), "2024-01-07"]
    )
    assert days.value.tolist() == [pd.Timestamp("2024-01-06"), pd.Timestamp("2024-01-07")]
    np.testing.assert_allclose(days.prediction, [2 + 2 / 3 + 1, 2 + 2 / 3], atol=1e-3)


def test_labels_of_another_indexer_are_matched_by_their_values(spark):
    def indexed(*values):
        rows = spark.range(0, 100, 1, 1).selectExpr("id % 2 as x")
        code = (sql.col("x") == values.index("yes")).cast("double")
        nominal = {"ml_attr": {"type": "nominal", "vals": list(values)}}
        return rows.select("x", code.alias("label", metadata=nominal))

    model = HistBoostClassifier(featuresCols=["x"], maxIter=2).fit(indexed("no", "yes"))
    table = model.permutationImportance(indexed("yes", "no"))
    assert table.attrs["baseLoss"] == pytest.approx(-np.log(model.predictProbability([1])[1]))


def test_a_sample_tells_the_same(rows, model):
    sample = model._sample_to_explain(rows.orderBy("label"), 3000)
    table = sample.importance()
    assert len(sample) == 3000
    assert table.importance[0] == pytest.approx(8, abs=3 * table.standardError[0])
    assert sample.plottable(table) == FEATURES[:3]
    np.testing.assert_allclose(np.diff(sample.dependence("flag").prediction), 4, atol=1e-3)


@pytest.mark.slow
def test_a_ranker_is_judged_by_whole_queries(spark):
    rows = spark.range(0, 900, 1, 3).selectExpr("id % 300 as group", "id div 300 as x", "1 as z")
    rows = rows.selectExpr("*", "int(x = 2) as label")
    ranker = HistBoostRanker(featuresCols=["x", "z"], maxIter=2).fit(rows)
    table = ranker.permutationImportance(rows)
    assert table.attrs == {"loss": "1 - NDCG@10", "baseLoss": 0.0, "rows": 900}
    at_random = 1 - np.mean(1 / np.log2([2, 3, 4]))
    assert table.importance[0] == pytest.approx(at_random, abs=3 * table.standardError[0])
    assert len(ranker._sample_to_explain(rows, 100)) == 99


@pytest.mark.slow
def test_logistic_regression_on_an_assembled_vector(rows):
    rows = rows.limit(840).selectExpr("flag", "string(day) as day", "label > 4 as label")
    rows = StringIndexer(inputCol="day", outputCol="code").fit(rows).transform(rows)
    rows = VectorAssembler(inputCols=["flag", "code"], outputCol="features").transform(rows)
    linear = FetchPushLogisticRegression(maxIter=10, regParam=0.01).fit(rows)
    assert linear.permutationImportance(rows).featureName.tolist() == ["flag", "code"]
    table = linear.partialDependence(rows, "code", ["2024-01-06"])
    assert table.to_dict("list") == {
        "value": ["2024-01-06"],
        "probability": [pytest.approx(0.2, abs=0.1)],
    }
    assert "Coefficients" in linear._repr_html_()


def test_logistic_regression_counts_the_terms_of_a_column_as_one(spark, rows):
    frame = rows.limit(420).toPandas()
    frame["label"] += np.random.default_rng(0).normal(size=420)
    frame = frame.assign(label=frame.label > 3, flag=frame.flag.mask(frame.index % 11 == 0))
    rows = spark.createDataFrame(frame)
    linear = FetchPushLogisticRegression(featuresCols=FEATURES, maxIter=10).fit(rows)
    sample = sample_of(linear._model, frame)
    table, donors = sample.importance().set_index("featureName"), sample.block.donors()[0]
    for name in FEATURES:
        swapped = frame.assign(**{name: frame[name].to_numpy()[donors]})
        loss = log_loss(frame.label, linear.scoreLocal(swapped)["probability"])
        assert table.importance[name] == pytest.approx(loss - table.attrs["baseLoss"], abs=1e-9)
    assert (table.importance[FEATURES[:2]] > 0.05).all()
    curve = linear.partialDependence(rows, "flag")
    np.testing.assert_array_equal(curve.value, [0, 1, np.nan])
    missing = linear.scoreLocal(frame.assign(flag=np.nan))["probability"][:, 1]
    assert curve.probability[2] == pytest.approx(missing.mean())
    found, margins = linear.toShap(frame), linear.scoreLocal(frame)["rawPrediction"][:, 1]
    np.testing.assert_allclose(found.values.sum(axis=1) + found.base_values, margins)


@pytest.mark.slow
def test_several_targets_and_intervals(rows):
    rows = rows.limit(420).withColumn("both", array_to_vector(sql.array("label", "flag")))
    estimator = HistBoostRegressor(featuresCols=FEATURES, maxIter=8, stepSize=1)
    targets = estimator.fit(rows, {estimator.labelCol: "both"})
    table = targets.permutationImportance(rows)
    assert table.importance[0] == pytest.approx((8 + 0.5) / 2, abs=3 * table.standardError[0])
    with pytest.raises(InputError, match="'both' has type int, but must be a vector or an array"):
        targets.permutationImportance(rows.withColumn("both", sql.lit(1)))
    with pytest.raises(InputError, match="'both' is null"):
        targets.permutationImportance(rows.withColumn("both", sql.expr("if(flag = 1, both, null)")))
    banded = estimator.setCoverage(0.8).fit(rows)
    curve = banded.partialDependence(rows, "flag", [0, 1])
    assert list(curve) == ["value", "prediction"]
    assert curve.prediction[1] - curve.prediction[0] == pytest.approx(4, abs=0.01)
    assert "80% coverage" in banded._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "sign"), [("aft", 1), ("cox", -1)])
def test_a_survival_model_is_explained(spark, loss, sign):
    x, labels, *_ = lifetimes(1200)
    frame = pd.DataFrame({"x": x[:, 0], "noise": x[:, 4], "label": labels[:, 0]})
    frame["censor"] = labels[:, 1] == 1
    train, test = spark.createDataFrame(frame[:600]), spark.createDataFrame(frame[600:])
    estimator = HistBoostSurvivalRegressor(featuresCols=["x", "noise"], maxIter=10, maxLeaves=4)
    fitted = estimator.setLossType(loss).fit(train)
    table = fitted.permutationImportance(test)
    assert (table.importance > 4 * table.standardError).tolist() == [True, False]
    assert table.featureName[0] == "x"
    low, high = fitted.partialDependence(test, "x", [-1, 1]).prediction
    assert sign * np.log(high / low) > 0.5
    assert fitted.toShap(frame).shape == (1200, 2)


@pytest.mark.slow
def test_an_imported_model_has_the_loss_of_its_objective(spark):
    frame = pd.DataFrame({"x": [0.0, 1.0] * 200, "z": 0.0, "label": [1.0, 4.0] * 200})
    theirs = lightgbm.LGBMRegressor(objective="poisson", verbose=-1).fit(
        frame[["x", "z"]], frame.label
    )
    imported = HistBoostRegressionModel.fromLightGBM(theirs).setFeaturesCols(["x", "z"])
    table = imported.permutationImportance(spark.createDataFrame(frame))
    assert table.attrs["loss"] == "Poisson deviance"
    assert table.importance[0] == pytest.approx(3 * np.log(4) / 2, rel=0.15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop("label"), r"no column 'label' \(labelCol\)"),
        (lambda rows: rows.where("false"), "There are no rows"),
        (lambda rows: rows.limit(9).toPandas(), "takes a Spark DataFrame"),
        (
            lambda rows: rows.withColumn("label", sql.expr("nullif(label, 4)")),
            "Label column 'label' is null, NaN or infinite in some rows.$",
        ),
    ],
)
def test_bad_rows_get_one_line(rows, model, change, message):
    with pytest.raises(InputError, match=message):
        model.permutationImportance(change(rows))


def test_names_stay_text_in_a_notebook(spark):
    rows = spark.range(100).selectExpr("id as `<b>x`", "if(id < 50, '<i>', 'a&b') as `<u>`")
    page = (
        HistBoostClassifier(featuresCols=["<b>x"], labelCol="<u>", maxIter=2)
        .fit(rows)
        ._repr_html_()
    )
    assert all(text in page for text in ["&lt;b&gt;x 100%", "&lt;i&gt;, a&amp;b", "&lt;u&gt;"])
    assert not any(tag in page for tag in ["<b>", "<i>", "<u>"])
