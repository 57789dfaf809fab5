"""Duplicates of a row stay on one side of every split, and rows that merely coincide do not."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors

from spark_hist_boost.cli.holdout import BUCKETS, _expected_collisions, add_split_keys

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)


def with_keys(rows, query=None):
    features = [name for name in rows.columns if name not in ("y", "id", query)]
    keyed = add_split_keys(rows, features, "y", query)
    marks = keyed.is_held_out.alias("held"), (keyed.bucket / BUCKETS).alias("bucket")
    return keyed.rows.select("*", *marks).toPandas()


def test_a_fifth_is_held_out_however_the_rows_and_columns_lie(spark):
    rows = spark.range(2000).selectExpr("id", "id as x", "map('k', id % 7) as tags", "id % 2 as y")
    held = set(with_keys(rows).query("held").id)
    assert 340 < len(held) < 460
    rearranged = rows.repartition(5).selectExpr("y", "tags", "id", "cast(x as double) as z")
    assert set(with_keys(rearranged).query("held").id) == held


def table(columns, labels):
    return pd.DataFrame(columns).add_prefix("x").assign(y=labels)


def coins(rows):
    return RANDOM.integers(2, size=rows)


@pytest.mark.parametrize(
    "originals",
    [
        table(RANDOM.normal(size=(400, 5)), coins(400)),
        table(RANDOM.choice(list("abcdefghij"), (400, 5)), coins(400)),
        table(RANDOM.integers(15, size=(400, 2)), RANDOM.normal(size=400)),
    ],
    ids=["real features", "categories", "few features and a real label"],
)
def test_duplicates_stay_on_one_side_and_in_one_fold(spark, originals):
    rows = pd.concat([originals] * 5).reset_index(names="id")
    rows = with_keys(spark.createDataFrame(rows))
    assert (rows.groupby("id")[["held", "bucket"]].nunique() == 1).all(axis=None)
    assert 0.14 < rows.held.mean() < 0.26


def test_duplicates_stay_together_although_some_have_another_label(spark):
    label = "(hash(id % 400) > 0) != (id % 7 = 0) as y"
    rows = with_keys(spark.range(2000).selectExpr("hash(id % 400) / 7 as x", label))
    assert (rows.groupby("x")[["held", "bucket"]].nunique() == 1).all(axis=None)


@pytest.mark.parametrize("stamp", ["timestamp_seconds(id * 60) as seen", "id * 60 as loaded_at"])
def test_duplicates_stay_together_although_their_timestamps_differ(spark, stamp):
    duplicates = "hash(id % 400) / 7 as x", "hash(id % 400, 1) > 0 as y"
    rows = with_keys(spark.range(2000).selectExpr(*duplicates, stamp))
    assert (rows.groupby("x")[["held", "bucket"]].nunique() == 1).all(axis=None)


def test_duplicates_of_events_that_only_a_time_tells_apart_stay_together(spark):
    columns = "timestamp_seconds(hash(id % 400)) as seen", "id % 2 as x", "hash(id % 400) > 0 as y"
    rows = with_keys(spark.range(2000).selectExpr(*columns))
    assert (rows.groupby("seen").held.nunique() == 1).all()
    assert rows.groupby("x").held.mean().between(0.1, 0.3).all()


@pytest.mark.parametrize(
    "columns",
    [
        "id % 3 as x, id % 3 = 0 as y",
        "id % 3 as x, int(id / 3) % 200 as y",
        "string(id % 150) as city, string(id % 150) as zip, id % 50 as state, id % 7 < 3 as y",
        "id % 10 as x, id % 11 as z, id % 10 > id % 11 as y",
    ],
)
def test_rows_that_coincide_are_on_both_sides(spark, columns):
    rows = with_keys(spark.sql(f"select {columns} from range(3000)"))
    shares = rows.groupby(list(rows.columns[:-3])).held.mean()
    assert shares.between(0.1, 0.3).all()


def test_a_row_that_fills_the_table_is_on_both_sides_among_duplicates(spark):
    x = "if(id < 1000, 0, hash(id % 200) / 7)"
    rows = with_keys(spark.sql(f"select {x} as x, hash({x}) > 0 as y from range(2000)"))
    shares = rows.groupby("x").held.mean()
    assert shares.pop(0) == 0.2
    assert set(shares) == {0, 1}


def test_chance_is_judged_inside_vectors():
    one_hot = [(Vectors.sparse(10**6, {slot: 1}),) for slot in range(200)]
    assert _expected_collisions(one_hot, 200) > 1
    assert _expected_collisions([(Vectors.dense(RANDOM.random(3)),) for _ in range(200)], 200) == 0
    assert _expected_collisions([(float(age),) for age in range(200)], 200) == pytest.approx(
        1, 0.01
    )


def test_a_query_stays_whole_with_its_duplicate_and_its_bucket_is_independent(spark):
    columns = "id % 2000 as query", "hash(id % 3000) / 7 as x", "id % 3000 % 7 as y"
    rows = with_keys(spark.range(6000).selectExpr(*columns), "query")
    assert (rows.groupby(rows["query"] % 1000).split_key.nunique() == 1).all()
    assert rows.groupby("held").bucket.mean().between(0.44, 0.56).all()
