"""Spark's own `SQLTransformer` gives the model's answers, with no Python."""

from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost import InputError
from tests.frames import in_zone
from tests.serving.formats import cases
from tests.serving.formats.cases import CASES, assert_same, make


def as_frame(spark, rows, folder):
    pq.write_table(rows, folder / "rows.parquet")
    frame = spark.read.parquet(str(folder / "rows.parquet"))
    if "span" in frame.columns:  # Arrow writes a duration as a number of microseconds.
        frame = frame.withColumn("span", frame.span * sql.expr("INTERVAL '0.000001' SECOND"))
    return frame


def outputs(scored, inputs):
    """Collect the columns that follow the first `inputs`, by name."""
    numbered = scored.toDF(*(f"c{place}" for place in range(len(scored.columns))))
    columns = zip(*numbered.select(numbered.columns[inputs:]).collect(), strict=True)
    return dict(zip(scored.columns[inputs:], map(np.array, columns), strict=True))


@contextmanager
def settings(spark, values):
    for key, value in values.items():
        spark.conf.set(f"spark.sql.{key}", value)
    try:
        yield
    finally:
        for key in values:
            spark.conf.unset(f"spark.sql.{key}")


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case is not cases.many_trees])
def test_a_statement_scores_as_the_model_does(spark, tmp_path, case):
    model, rows = make(case)
    # The analyser gets fewer than its 100 passes, so that some are left for larger formulas.
    strict = {"ansi.enabled": "true", "analyzer.maxIterations": "60"}
    with in_zone(spark, "Australia/Lord_Howe"), settings(spark, strict):
        scored = model.toSQLTransformer().transform(as_frame(spark, rows, tmp_path))
        assert scored.columns[: rows.num_columns] == rows.column_names
        assert_same(outputs(scored, rows.num_columns), model.scoreLocal(rows))


@pytest.mark.slow
def test_the_jvm_loads_a_thousand_trees_and_scores_a_stream_to_the_last_bit(spark, tmp_path):
    model, rows = make(cases.many_trees)
    rows = rows.rename_columns(cases.AWKWARD[: rows.num_columns])
    model.setFeaturesCols(rows.column_names).toSQLTransformer().save(str(tmp_path / "stage"))
    stage = spark._jvm.org.apache.spark.ml.feature.SQLTransformer.load(str(tmp_path / "stage"))
    schema = as_frame(spark, rows, tmp_path).schema
    stream = spark.readStream.schema(schema).parquet(str(tmp_path / "*.parquet"))
    scored = DataFrame(stage.transform(stream._jdf), spark).select("prediction")
    writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "checkpoints"))
    query = writer.format("memory").queryName("exported").trigger(availableNow=True).start()
    assert query.awaitTermination(120)
    found = [row.prediction for row in spark.table("exported").collect()]
    spark.catalog.dropTempView("exported")
    assert found == model.scoreLocal(rows)["prediction"].tolist()
    plan = query._jsq.explainInternal(False)
    assert "Generate" in plan
    assert "Python" not in plan


@pytest.mark.slow
def test_names_and_categories_stay_text_under_other_parser_settings(spark, tmp_path):
    model, rows = make(cases.strings)
    rows = rows.rename_columns(["`${env:HOME}` \\ ' __THIS__", "twins"])
    stage = model.setFeaturesCols(rows.column_names).toSQLTransformer()
    frame = as_frame(spark, rows, tmp_path)
    changed = {"parser.escapedStringLiterals": "true", "parser.quotedRegexColumnNames": "true"}
    with settings(spark, changed | {"ansi.enabled": "false", "caseSensitive": "true"}):
        assert_same(outputs(stage.transform(frame), 2), model.scoreLocal(rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "name"), [(cases.imported, "features"), (cases.logistic, "vector")]
)
def test_dense_and_sparse_vectors_score_as_arrays_do(spark, case, name):
    def vector(values, is_dense):
        stored = {slot: value for slot, value in enumerate(values) if value != 0}
        return Vectors.dense(values) if is_dense else Vectors.sparse(len(values), stored)

    model, rows = make(case)
    listed = [r | {name: vector(r[name], i % 3 == 0)} for i, r in enumerate(rows.to_pylist())]
    scored = model.toSQLTransformer().transform(spark.createDataFrame(listed))
    assert_same(outputs(scored, rows.num_columns), model.scoreLocal(rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "name", "value", "message"),
    [
        (cases.numbers, "exposure", "NULL", "Offset column 'exposure' is null"),
        (cases.logistic, "x", "double('NaN')", "Feature 'x' has null, NaN or infinite"),
        (cases.logistic, "x", "'1'", "'x' must be numeric for this model, but has type string"),
        (cases.imported, "features", "array(1, 2)", "'features' is null or not 3 wide"),
        (cases.imported, "features", "CAST(NULL AS ARRAY<INT>)", "'features' is null"),
        (cases.times, "instant", "DATE'2024-01-31'", "'instant' must be a timestamp"),
    ],
)
def test_a_column_that_cannot_be_read_is_refused_by_name(
    spark, tmp_path, case, name, value, message
):
    model, rows = make(case)
    frame = as_frame(spark, rows[:1], tmp_path).withColumn(name, sql.expr(value))
    with pytest.raises(Exception, match=message):
        model.toSQLTransformer().transform(frame).collect()


def test_a_model_too_large_is_refused_with_the_limit():
    model = cases.wide_logistic(np.random.default_rng(0), 11_000_000)
    with pytest.raises(InputError, match=r"too large for SQL: .* 20,000,000 characters"):
        model.toSQLTransformer()
