"""Small DataFrames for the tests that use real Spark."""

from contextlib import contextmanager

import numpy as np
from pyspark.ml.linalg import Vectors

from tests.local import sample


def frame(spark, partitions, schema="features, label"):
    """Return a DataFrame with exactly these rows in each partition. `schema` is names, or DDL."""
    rows = [row for partition in partitions for row in partition]
    if " " not in schema.replace(", ", ","):
        schema = spark.createDataFrame(rows, schema.split(", ")).schema
    parts = spark.sparkContext.parallelize(partitions, len(partitions))
    return spark.createDataFrame(parts.flatMap(lambda partition: partition), schema)


def vector_rows(x, y):
    return [
        (Vectors.dense(row), label) for row, label in zip(x, np.asarray(y).tolist(), strict=True)
    ]


def sparse_rows(x, y, spread=1):
    """Return rows of sparse vectors and labels. Slot j becomes j * spread."""
    slots = [np.flatnonzero(row != 0) for row in x]
    vectors = (
        Vectors.sparse(len(r) * spread, k * spread, r[k]) for r, k in zip(x, slots, strict=True)
    )
    return list(zip(vectors, np.asarray(y).tolist(), strict=True))


def halves(rows):
    return [rows[::2], rows[1::2]]


def sample_frame(spark, rows=600, classes=2):
    return frame(spark, halves(vector_rows(*sample(rows, classes=classes))))


def column(scored, name):
    return np.array([row[0] for row in scored.select(f"`{name}`").collect()])


def same_trees(first, second):
    trees = first.treesToPandas()
    assert (trees.feature >= 0).any()
    return trees.equals(second.treesToPandas())


@contextmanager
def in_zone(spark, zone):
    before = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        yield
    finally:
        spark.conf.set("spark.sql.session.timeZone", before)
