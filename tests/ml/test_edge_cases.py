"""Inputs that trip other Spark learners, on both transports that use executors."""

from decimal import Decimal
from functools import partial

import numpy as np
import pytest
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector, SparseVector, Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as sql

from spark_hist_boost import HistBoostClassifier, HistBoostRegressor, InputError
from tests.frames import column, frame, halves, same_trees, sample_frame, vector_rows
from tests.local import sample

SMALL = {"maxIter": 2, "maxLeaves": 4, "minInstancesPerNode": 1, "stepSize": 1.0}


@pytest.fixture(params=["resident", pytest.param("jobs", marks=pytest.mark.slow)])
def execution(request):
    return request.param


@pytest.fixture
def fit(execution):
    def fit_on_executors(data, estimator=HistBoostClassifier, **params):
        model = estimator(**SMALL | {"execution": execution, "numWorkers": 2} | params).fit(data)
        assert model.summary.transports == [execution]
        return model

    return fit_on_executors


def on_one_worker(spark, rows, **params):
    return HistBoostClassifier(**SMALL | params, execution="driver").fit(frame(spark, [rows]))


def test_empty_partitions(spark, fit):
    rows = vector_rows(*sample(40, classes=2))
    model = fit(frame(spark, [[], rows[:25], [], rows[25:]]))
    assert same_trees(model, on_one_worker(spark, rows))


def test_a_worker_without_rows(spark, fit):
    model = fit(frame(spark, [vector_rows([[1.0]], [7.0])]), HistBoostRegressor)
    assert model.predict([0.0]) == 7


def test_classes_and_priors_are_global(spark, fit):
    rows = sorted(vector_rows(*sample(60, classes=3)), key=lambda row: row[1])
    model = fit(frame(spark, [rows[:30], rows[30:]]))
    assert same_trees(model, on_one_worker(spark, rows))


def test_dense_sparse_and_assembled_vectors_agree(spark, fit):
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 4, (80, 3)) * (rng.random((80, 3)) < 0.5) * 1.0
    y = (x.sum(axis=1) > 1) * 1.0
    sparse = [
        (SparseVector(3, {j: v for j, v in enumerate(r) if v}), t) for r, t in vector_rows(x, y)
    ]
    plain = frame(spark, halves(np.column_stack([x, y]).tolist()), "f0, f1, f2, label")
    mixed = VectorAssembler(inputCols=["f0", "f1", "f2"], outputCol="features").transform(plain)
    assert {type(row.features) for row in mixed.collect()} == {DenseVector, SparseVector}
    expected = on_one_worker(spark, vector_rows(x, y))
    scores = column(expected.transform(frame(spark, halves(vector_rows(x, y)))), "rawPrediction")
    for data in frame(spark, halves(sparse)), mixed:
        model = fit(data)
        assert same_trees(model, expected)
        np.testing.assert_array_equal(column(model.transform(data), "rawPrediction"), scores)


def test_nan_and_zero_stay_distinct(spark, fit):
    rows = [
        (Vectors.dense(1, 0, np.nan), 1.0),
        (Vectors.dense(np.nan, 0, 0), 1.0),
        (Vectors.sparse(3, {}), 0.0),
        (Vectors.dense(1, 0, 0), 0.0),
    ]
    data = frame(spark, halves(rows * 5))
    scored = fit(data).transform(data)
    assert scored.where("prediction != label").count() == 0


def test_infinities_use_the_end_bins(spark, fit):
    values = [-np.inf, 1, 2, 1e300, np.inf]
    data = frame(spark, halves(vector_rows([[v] for v in values], np.arange(5.0))))
    model = fit(data, HistBoostRegressor, maxLeaves=5, maxIter=1)
    assert [model.predict([value]) for value in values] == pytest.approx(range(5))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((DenseVector([1]), None, 1.0), "Label column 'y' .* in 2 rows"),
        ((DenseVector([1]), np.nan, 1.0), "Label column 'y' .* in 2 rows"),
        ((DenseVector([1]), 1.0, None), "Weight column 'w' .* in 2 rows"),
        ((DenseVector([1]), 1.0, -1.0), "Weight column 'w' .* in 2 rows"),
        ((None, 1.0, 1.0), "Features column 'x' is null in 2 rows"),
        ((SparseVector(4, {}), 1.0, 1.0), "'x' has vectors of mixed widths, from 1 to 4"),
    ],
)
def test_bad_rows_are_named_and_counted(spark, fit, bad, message):
    good = (DenseVector([0]), 0.0, 1.0)
    with pytest.raises(InputError, match=message):
        fit(
            frame(spark, [[good, bad], [good], [bad]], "x, y, w"),
            featuresCol="x",
            labelCol="y",
            weightCol="w",
        )
    assert not spark.sparkContext._jsc.getPersistentRDDs()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [([-1, 1], [-1, 1]), ([2, 3, 5], [0, 1, 2, 3, 4, 5]), ([0, 2], [0, 1, 2]), ([1], [0, 1])],
)
def test_unusual_sets_of_labels(spark, fit, labels, classes):
    data = frame(spark, halves(vector_rows([[label] for label in labels], labels) * 6))
    model = fit(data)
    assert model.classes == classes
    for row in model.transform(data).collect():
        assert row.prediction == row.label
        assert np.isfinite(row.rawPrediction.toArray()).all()
        assert sum(row.probability) == pytest.approx(1)
        assert [p > 0 for p in row.probability] == [label in labels for label in classes]


def test_column_types_and_odd_names(spark, fit):
    rows = [(Decimal(n) / 4, n % 2 == 0, int(n > 9), n + 1) for n in range(20)]
    schema = "`unit.price` decimal(10,2), `is ``even``` boolean, `the label` int, `w.t` long"
    data = frame(spark, halves(rows), schema)
    model = fit(
        data, featuresCols=["unit.price", "is `even`"], labelCol="the label", weightCol="w.t"
    )
    scored = model.transform(data)
    assert scored.columns[:4] == data.columns
    assert scored.where("prediction != `the label`").count() == 0


def test_values_that_differ_only_beyond_float32(spark, fit):
    start = 1_700_000_000_000
    data = frame(
        spark, halves([(start + n, int(n >= 50)) for n in range(100)]), "ms long, label int"
    )
    assert fit(data, featuresCols=["ms"]).transform(data).where("prediction != label").count() == 0


@pytest.mark.slow
def test_concurrent_cross_validation_on_two_slots(spark, execution):
    data = sample_frame(spark, 300)
    estimator = HistBoostClassifier(maxIter=1, maxLeaves=3, execution=execution, numWorkers=2)
    grid = ParamGridBuilder().addGrid(estimator.minInstancesPerNode, [1, 20, 40, 60]).build()
    validator = partial(
        CrossValidator,
        estimatorParamMaps=grid,
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
        seed=1,
    )
    serial = validator(estimator=estimator.copy({estimator.execution: "driver"})).fit(data)
    assert validator(estimator=estimator, parallelism=4).fit(data).avgMetrics == serial.avgMetrics
    assert len(set(serial.avgMetrics)) > 1


def test_more_workers_than_slots(spark, fit, caplog):
    rows = vector_rows(*sample(60, classes=2))
    assert same_trees(fit(frame(spark, halves(rows)), numWorkers=3), on_one_worker(spark, rows))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_an_empty_dataframe(spark, fit):
    with pytest.raises(InputError, match="0 rows"):
        fit(sample_frame(spark, 10).limit(0))


def test_a_dataframe_that_changes_is_read_once(spark, fit):
    draw = sql.udf(
        lambda: float(np.random.default_rng().integers(1000)), "double"
    ).asNondeterministic()
    data = spark.range(0, 200, 1, 2).select(draw().alias("x")).withColumn("label", sql.col("x"))
    model = fit(data, HistBoostRegressor, featuresCols=["x"], maxIter=1, maxLeaves=2)
    root, left, right = model.treesToPandas().itertuples()
    assert left.value < root.threshold - root.initialScore < right.value
    # The initial score is the first pass's mean; a second reading's residuals would not cancel.
    assert root.value == pytest.approx(0, abs=1e-9)


def test_an_unseen_category_is_missing(spark, fit):
    rows = [("a", 0.0), ("b", 1.0), (None, 5.0)] * 4
    model = fit(
        frame(spark, halves(rows), "s string, label double"), HistBoostRegressor, featuresCols=["s"]
    )
    scored = model.transform(frame(spark, [[("new",), (None,), ("b",)]], "s string"))
    assert column(scored, "prediction") == pytest.approx([5, 5, 1])
