"""The kinds of feature, label and weight columns that a fit takes, and those it refuses."""

from datetime import date
from functools import partial

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import IndexToString, StringIndexer, VectorAssembler
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import SparseVector
from pyspark.sql import functions as sql

from spark_hist_boost import (
    FitError,
    HistBoostClassifier,
    HistBoostEvaluator,
    HistBoostRegressor,
    InputError,
)
from tests.frames import column, frame, halves, same_trees, sample_frame
from tests.local import fit, sample

MIXED_COLUMNS = ["day", "moment", "price", "pair", "vector", "shop"]


@pytest.fixture(scope="module")
def shop(spark):
    rows = [
        (f"c{n % 8}", n % 8, n % 5 * 1.0, "yes" if n % 8 in (1, 2, 6) else "no") for n in range(800)
    ]
    return frame(spark, halves(rows), "colour string, code int, size double, sold string")


def test_vectors_arrays_and_columns_give_the_model_of_the_core(spark):
    vectors = sample_frame(spark, classes=0)
    arrays = vectors.withColumn("features", vector_to_array("features"))
    columns = arrays.select("label", *(sql.col("features")[j].alias(f"f{j}") for j in range(5)))
    estimator = HistBoostRegressor(maxIter=3, categoricalFeatures=[4])
    model = estimator.fit(vectors)
    assert model.summary.transports == ["driver"]
    expected = fit(*sample(600), max_iter=3, categorical=[4]).trees.drop(columns="featureName")
    assert model.treesToPandas().drop(columns="featureName").equals(expected)
    assert same_trees(estimator.fit(arrays), model)
    with_nulls = columns.withColumn("f3", sql.nanvl("f3", sql.lit(None)))
    estimator.setParams(featuresCols=columns.columns[1:], categoricalFeatures=["f4"])
    assert same_trees(estimator.fit(with_nulls), model)


@pytest.mark.parametrize(
    ("params", "categories"),
    [
        ({"featuresCols": ["size", "colour"]}, ("c1", "c2", "c6")),
        ({"featuresCols": ["size", "code"], "categoricalFeatures": ["code"]}, (1, 2, 6)),
    ],
)
def test_string_labels_and_categories(shop, params, categories):
    model = HistBoostClassifier(
        labelCol="sold", predictedLabelCol="guess", maxIter=9, **params
    ).fit(shop)
    assert model.classes == ["no", "yes"]
    assert model.treesToPandas().categories[0] == categories
    scored = model.transform(shop)
    assert scored.where("guess != sold or prediction != int(sold = 'yes')").count() == 0
    assert HistBoostEvaluator(labelCol="sold", metricName="auc").evaluate(scored) == 1


def test_slot_names_and_nominal_metadata_are_honoured(shop):
    stages = [
        StringIndexer(inputCols=["colour", "sold"], outputCols=["index", "label"]),
        VectorAssembler(inputCols=["size", "index"], outputCol="features"),
        HistBoostClassifier(maxIter=9),
        IndexToString(inputCol="prediction", outputCol="guess"),
    ]
    fitted = Pipeline(stages=stages).fit(shop)
    root = fitted.stages[2].treesToPandas().iloc[0]
    assert fitted.stages[2].featureNames == ["size", "index"]
    assert (root.featureName, len(root.categories)) == ("index", 3)
    assert fitted.transform(shop).where("guess != sold").count() == 0


def test_label_metadata_declares_classes_that_have_no_rows(spark):
    declared = sql.col("label").alias(
        "label", metadata={"ml_attr": {"type": "nominal", "num_vals": 4}}
    )
    data = sample_frame(spark).select("features", declared)
    assert HistBoostClassifier(maxIter=1).fit(data).numClasses == 4


@pytest.mark.parametrize(
    ("label", "classes"), [("code < 3", [False, True]), ("int(code < 3) * 2 - 1", [-1, 1])]
)
def test_the_predicted_label_keeps_its_type(shop, label, classes):
    data = shop.withColumn("label", sql.expr(label))
    model = HistBoostClassifier(featuresCols=["code"], predictedLabelCol="guess", maxIter=9).fit(
        data
    )
    scored = model.transform(data)
    assert model.classes == classes
    assert scored.schema["guess"].dataType == data.schema["label"].dataType
    assert scored.where("guess != label or prediction != double(label)").count() == 0


def test_wide_sparse_vectors_store_only_usable_features(spark):
    width = 2**31 - 1
    rows = [
        (SparseVector(width, {n: 1.0, width - 1 - n % 2: 2.0}), n % 2 * 1.0) for n in range(100)
    ]
    data = frame(spark, halves(rows))
    model = HistBoostClassifier(maxIter=2).fit(data)
    assert model.featureImportances == SparseVector(width, {width - 2: 1.0})
    assert model.transform(data).where("prediction != label").count() == 0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"featuresCols": ["color"]}, r"no column 'color' \(featuresCols\). Did you mean 'colour'"),
        ({"featuresCol": "size"}, "'size' has type double, but must be a vector"),
        ({"featuresCols": ["tags"]}, "'tags' has type map"),
        ({"featuresCols": ["size"], "featuresCol": "x"}, "both set"),
        ({"featuresCols": ["size", "sold"]}, "includes the label column 'sold'"),
        ({"featuresCols": ["size", "Sold"]}, "includes the label column 'sold'"),
        ({"featuresCols": ["`SOLD`"], "labelCol": "Sold"}, "includes the label column 'sold'"),
        (
            {"featuresCols": ["size"], "weightCol": "colour"},
            "Weight column 'colour' has type string",
        ),
        ({"featuresCols": ["size"], "categoricalFeatures": ["sise"]}, "Did you mean 'size'"),
        (
            {"featuresCols": ["size"], "categoricalFeatures": [1]},
            "slot 1, but there are 1 features",
        ),
        ({"featuresCols": ["size"], "thresholds": [1, 1, 1]}, "3 values, for 2 classes"),
        ({"featuresCols": ["size"], "labelCol": "price"}, "'price' has values such as"),
    ],
)
def test_a_wrong_column_is_named(shop, params, message):
    data = shop.withColumns({"tags": sql.expr("map(1, 2)"), "price": sql.col("code") + 0.99})
    with pytest.raises(InputError, match=message):
        HistBoostClassifier(**{"labelCol": "sold"} | params).fit(data)


def test_a_failure_in_the_users_own_query_is_one_line(shop):
    data = shop.withColumn("label", sql.expr("1 / (code - 3)"))
    with pytest.raises(FitError, match="DIVIDE_BY_ZERO") as raised:
        HistBoostRegressor(featuresCols=["size"]).fit(data)
    assert "\n" not in str(raised.value)


def test_weights_equal_repeated_rows(spark):
    x, y = sample(200)
    rows = [
        (a, b, n % 3 + 1) for n, (a, b) in enumerate(zip(x[:, 2].tolist(), y.tolist(), strict=True))
    ]
    estimator = HistBoostRegressor(featuresCols=["x"], maxIter=3, minInstancesPerNode=1)
    weighted = estimator.fit(frame(spark, halves(rows), "x, label, w"), {estimator.weightCol: "w"})
    repeated = estimator.fit(
        frame(spark, halves([r for r in rows for _ in range(r[2])]), "x, label, w")
    )
    np.testing.assert_allclose(
        weighted.treesToPandas().value, repeated.treesToPandas().value, atol=1e-12
    )


@pytest.fixture(scope="module")
def mixed(spark):
    """Return rows with times, decimals, arrays, vectors and strings."""
    drawn = {name: f"pmod(hash(id, '{name}'), 10)" for name in "abcdef"}
    return (
        spark.range(400)
        .selectExpr(*(f"{value} as {name}" for name, value in drawn.items()))
        .selectExpr(
            "date_add(date'2024-02-25', a) as day",
            "timestamp_micros(1700000000000000 + b * 1000) as moment",
            "cast(c / 100 as decimal(10, 2)) as price",
            "array(0, d) as pair",
            "array(e, 1, 2) as vector",
            "string(f) as shop",
            "int(a > 4) + int(b > 4) + int(c > 4) + int(d > 4) + int(e > 4) + f % 2 as label",
        )
        .withColumn("vector", array_to_vector("vector"))
    )


@pytest.fixture(scope="module")
def mixed_model(mixed):
    params = {"maxIter": 30, "maxLeaves": 2, "stepSize": 1, "minInstancesPerCategory": 10}
    return HistBoostRegressor(featuresCols=MIXED_COLUMNS, **params).fit(mixed)


def test_every_kind_of_column_is_learned(mixed, mixed_model):
    used = {"day", "moment", "price", "pair_1", "vector_0", "shop"}
    assert set(mixed_model.featureNames) == used | {"pair_0", "vector_1", "vector_2"}
    assert set(mixed_model.treesToPandas().featureName.dropna()) >= used
    assert (
        abs(column(mixed_model.transform(mixed), "prediction") - column(mixed, "label")).max() < 0.2
    )


def test_every_kind_of_column_scores_alike_without_spark(spark, mixed, mixed_model):
    expected, table = column(mixed_model.transform(mixed), "prediction"), mixed.toPandas()
    zone = spark.conf.get("spark.sql.session.timeZone")
    table["moment"] = table["moment"].dt.tz_localize(zone).dt.tz_convert("Asia/Tokyo")
    np.testing.assert_array_equal(mixed_model.scoreLocal(table)["prediction"], expected)
    early, late = ([date(2024, month, 1), None, *[0] * 6, "1"] for month in (2, 4))
    assert mixed_model.predict(late) - mixed_model.predict(early) == pytest.approx(1, abs=0.1)


def test_a_ragged_array_is_refused(mixed):
    ragged = mixed.withColumn("pair", sql.expr("if(shop = '3', array(1), pair)"))
    with pytest.raises(InputError, match="'pair'"):
        HistBoostRegressor(featuresCols=MIXED_COLUMNS).fit(ragged)


@pytest.mark.slow
def test_a_million_distinct_categories(spark):
    rows = spark.range(0, 1_200_000, 1, 2).selectExpr(
        "if(id % 6 = 0, concat('common ', id % 7), concat('user ', id)) as who",
        "int(id % 6 = 0 and id % 7 < 3) as label",
    )
    model = HistBoostRegressor(featuresCols=["who"], maxIter=1, stepSize=1, execution="resident")
    predictions = model.fit(rows).predict
    assert predictions(["common 2"]) == pytest.approx(1, abs=0.01)
    assert predictions(["common 3"]) == predictions(["user 1"]) == pytest.approx(0, abs=0.01)


def test_the_label_is_no_feature_under_any_of_its_names(spark):
    rows = spark.range(60).selectExpr("id % 2 as y", "named_struct('y', id % 3, 'z', id) as s")
    rows, fit = rows.alias("t"), partial(HistBoostClassifier, maxIter=1)
    for feature, label in ("t.y", "y"), ("y", "T.Y"), ("S.Y", "t.s.y"):
        with pytest.raises(InputError, match="includes the label column"):
            fit(featuresCols=["s.z", feature], labelCol=label).fit(rows)
    assert fit(featuresCols=["s.y"], labelCol="y").fit(rows).numFeatures == 1
