"""Times, decimals, arrays, vectors and very many categories in `featuresCols`."""

from datetime import date

import numpy as np
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sql

from spark_hist_boost import HistBoostRegressor, InputError
from tests.frames import column

COLUMNS = ["day", "moment", "price", "pair", "vector", "shop"]


@pytest.fixture(scope="module")
def rows(spark):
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
def model(rows):
    params = {"maxIter": 30, "maxLeaves": 2, "stepSize": 1, "minInstancesPerCategory": 10}
    return HistBoostRegressor(featuresCols=COLUMNS, **params).fit(rows)


def test_every_kind_of_column_is_learned(rows, model):
    used = {"day", "moment", "price", "pair_1", "vector_0", "shop"}
    assert set(model.featureNames) == used | {"pair_0", "vector_1", "vector_2"}
    assert set(model.treesToPandas().featureName.dropna()) >= used
    assert abs(column(model.transform(rows), "prediction") - column(rows, "label")).max() < 0.2


def test_they_score_alike_without_spark(spark, rows, model):
    expected, table = column(model.transform(rows), "prediction"), rows.toPandas()
    zone = spark.conf.get("spark.sql.session.timeZone")
    table["moment"] = table["moment"].dt.tz_localize(zone).dt.tz_convert("Asia/Tokyo")
    np.testing.assert_array_equal(model.scoreLocal(table)["prediction"], expected)
    early, late = ([date(2024, month, 1), None, *[0] * 6, "1"] for month in (2, 4))
    assert model.predict(late) - model.predict(early) == pytest.approx(1, abs=0.1)


def test_a_ragged_array_is_refused(rows):
    ragged = rows.withColumn("pair", sql.expr("if(shop = '3', array(1), pair)"))
    with pytest.raises(InputError, match="'pair'"):
        HistBoostRegressor(featuresCols=COLUMNS).fit(ragged)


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
