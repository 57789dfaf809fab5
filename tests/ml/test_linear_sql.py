"""A narrow logistic model is scored in the JVM, with the bits of every other path."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from spark_hist_boost import FetchPushLogisticRegressionModel, InputError
from spark_hist_boost.linear.coefficients import Coefficients
from spark_hist_boost.linear.expansion import Expansion
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.spark.failures import blaming_input
from tests.frames import column

AWKWARD = "it's `${x}` \\ é"


def model_of(width, labels, trained, outputs, names=(), widths=(), fills=False, **params):
    rng = np.random.default_rng(width)
    slots = np.arange(1, width, dtype=np.int32)  # The first feature has no coefficient.
    values, intercepts = rng.normal(size=(width - 1, outputs)), rng.normal(size=outputs)
    means = rng.normal(size=width - 1) if fills else None
    classes = Classes(labels, trained, "string" if isinstance(labels[0], str) else "double", {})
    schema = InputSchema(width, list(names), [], list(widths), kinds={})
    found = Coefficients(slots, values, intercepts, means)
    model = FetchPushLogisticRegressionModel(
        LinearModel(schema, classes, found, outputs > 1, Expansion(width))
    )
    return model._set(predictedLabelCol="chosen", **params)


def vectors(spark, width, rows=300):
    """Return dense and sparse rows, whose margins run from almost 0 to beyond certainty."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width)) * (rng.random((rows, width)) < 0.6)
    x *= 10 ** rng.uniform(-3, 3, (rows, 1))
    sparse = [Vectors.sparse(width, np.flatnonzero(row), row[row != 0]) for row in x[::2]]
    listed = zip(
        [*sparse, *map(Vectors.dense, x[1::2])], rng.normal(size=rows).tolist(), strict=True
    )
    return spark.createDataFrame(list(listed), ["features", "prior"])


def plan_of(frame):
    return frame._jdf.queryExecution().executedPlan().toString()


def assert_scored_alike(model, frame):
    scored = model.transform(frame)
    assert "EvalPython" not in plan_of(scored)
    rows = scored.collect()
    expected = model.scoreLocal([{name: row[name] for name in frame.columns} for row in rows])
    assert scored.columns == [*frame.columns, *expected]
    for name, values in expected.items():
        np.testing.assert_array_equal([np.array(row[name]) for row in rows], values)
    return scored


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("width", "labels", "trained", "outputs", "params"),
    [
        (5, [0.0, 1.0], [0, 1], 1, {"threshold": 0.3, "offsetCol": "prior"}),
        pytest.param(
            15, list("abcde"), [0, 1, 3, 4], 4, {"thresholds": [1, 2, 1, 0, 1]}, marks=slow
        ),
        pytest.param(256, [0.0, 1.0, 2.0], [1, 2], 1, {}, marks=slow),
        pytest.param(3, [-1.0, 1.0], [0, 1], 2, {}, marks=slow),
        pytest.param(2, [0.0, 1.0], [0], 1, {}, marks=slow),
    ],
)
def test_the_jvm_gives_the_bits_of_local_scoring(spark, width, labels, trained, outputs, params):
    assert_scored_alike(model_of(width, labels, trained, outputs, **params), vectors(spark, width))


@pytest.fixture
def by_name():
    names = ["a", AWKWARD, "v"]
    return model_of(4, [0.0, 1.0], [0, 1], 1, names, [0, 0, 2], featuresCols=names[::-1])


def columns(
    spark, a="id > 3", awkward="cast(id / 3 as decimal(9, 2))", v="array(float(id / 7), 1)"
):
    return spark.range(8).selectExpr(a, awkward, v).toDF("a", AWKWARD, "v")


def test_columns_are_matched_by_name_and_a_filter_copies_no_margin(spark, by_name):
    scored = assert_scored_alike(by_name, columns(spark))
    coefficient = repr(float(by_name.coefficients[1]))
    assert plan_of(scored.where("prediction = 1")).count(coefficient) == 1


def test_a_missing_value_is_filled_in_and_an_infinite_one_named(spark):
    names = ["a", AWKWARD, "v"]
    model = model_of(4, [0.0, 1.0], [0, 1], 1, names, [0, 0, 2], fills=True, featuresCols=names)
    gaps = {"a": "nullif(id, 5)", "awkward": "if(id = 2, double('NaN'), id)"}
    assert_scored_alike(model, columns(spark, **gaps, v="array(nullif(id, 1) / 3, 1D)"))
    scored = model.transform(columns(spark, v="array(null, double('inf'))"))
    with pytest.raises(InputError, match="'v_1' has infinite"), blaming_input("scoring"):
        scored.select("rawPrediction").collect()


@slow
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": "nullif(id, 5)"}, "Feature 'a' has null, NaN"),
        ({"awkward": "-double('inf')"}, f"Feature '{AWKWARD}' has null, NaN"),
        ({"v": "array(id / 1e9, null)"}, "Feature 'v_1' has null, NaN"),
        ({"v": "array(id)"}, "Feature column 'v' is null or not 2 wide"),
        ({"awkward": "1.79e308", "v": "array(1.79e308, -1.79e308)"}, "margin overflows"),
    ],
)
def test_a_bad_value_is_named(spark, by_name, values, message):
    with pytest.raises(InputError) as raised, blaming_input("scoring"):
        by_name.transform(columns(spark, **values)).select("rawPrediction").collect()
    assert message in str(raised.value)


@slow
def test_a_bad_vector_or_offset_is_named(spark):
    model, rows = model_of(3, [0.0, 1.0], [0, 1], 1, offsetCol="prior"), vectors(spark, 3, 4)
    for frame, message in [
        (vectors(spark, 4, 4), "The model has 3 features, but 'features' has 4."),
        (rows.withColumn("features", F.when(rows.prior > 9, rows.features)), "'features' is null"),
        (rows.withColumn("prior", F.lit(np.nan)), "Offset column 'prior' is null, NaN"),
    ]:
        with pytest.raises(Exception, match=message):
            model.transform(frame).collect()


@slow
def test_a_stream_from_parquet_gets_the_batch_scores_and_no_job_starts_early(spark, tmp_path):
    model, rows = model_of(3, [0.0, 1.0], [0, 1], 1), vectors(spark, 3, 20)
    rows.coalesce(1).write.parquet(str(tmp_path / "in"))
    tracker = spark.sparkContext.statusTracker()
    jobs = max(tracker.getJobIdsForGroup())
    scored = model.transform(rows)
    assert max(tracker.getJobIdsForGroup()) == jobs
    stream = spark.readStream.schema(rows.schema).parquet(str(tmp_path / "in"))
    writer = model.transform(stream).writeStream.format("memory").queryName("linear")
    writer.trigger(availableNow=True).start().awaitTermination(60)
    streamed = column(spark.table("linear"), "probability")
    np.testing.assert_array_equal(streamed, column(scored, "probability"))
