"""Several targets, quantiles, intervals and DART, from the estimators' params to their models."""

import numpy as np
import pytest
from pyspark.ml.functions import array_to_vector

from spark_hist_boost import HistBoostClassifier, HistBoostRegressor, InputError

SMALL = {"featuresCols": ["x", "shop"], "maxIter": 4, "maxLeaves": 4, "dropRate": 0.9}
QUANTILES = {"lossType": "quantile", "quantileProbabilities": [0.1, 0.5, 0.9]}
KINDS = {
    "targets": (HistBoostRegressor, {"labelCol": "both", "boostingType": "dart"}),
    "labels": (HistBoostClassifier, {"labelCol": "tags"}),
    "quantiles": (HistBoostRegressor, QUANTILES | {"coverage": 0.8}),
}


@pytest.fixture(scope="module")
def rows(spark):
    frame = spark.range(0, 400, 1, 3).selectExpr(
        "id as x", "concat('s', id % 5) as shop", "id % 5 + pmod(hash(id), 9) * id / 99 as label"
    )
    return frame.selectExpr("*", "array(label, x) as both", "array(x > 99, label > 5) as tags")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_execution_gives_the_same_model(rows, kind):
    (estimator, params), frame = KINDS[kind], rows.toPandas()
    first, *others = (
        estimator(**SMALL | params, execution=execution, numWorkers=2).fit(rows).scoreLocal(frame)
        for execution in ("driver", "resident", "jobs")
    )
    assert first["quantiles" if kind == "quantiles" else "prediction"].ndim == 2
    for other in others:
        np.testing.assert_equal(other, first)


def test_vectors_and_arrays_are_the_same_labels(rows):
    estimator, frame = HistBoostRegressor(**SMALL, labelCol="both"), rows.toPandas()
    as_vectors = estimator.fit(rows.withColumn("both", array_to_vector("both")))
    np.testing.assert_equal(as_vectors.scoreLocal(frame), estimator.fit(rows).scoreLocal(frame))


def test_coverage_leaves_the_predictions_alone(rows):
    estimator, frame = HistBoostRegressor(featuresCols=["x", "shop"]), rows.toPandas()
    plain, banded = (
        e.fit(rows).scoreLocal(frame) for e in (estimator, estimator.copy().setCoverage(0.9))
    )
    np.testing.assert_equal(banded["prediction"], plain["prediction"])
    low, high = banded["interval"].T
    assert ((low <= plain["prediction"]) & (plain["prediction"] <= high)).all()


def test_fits_on_the_same_validation_rows_do_not_take_each_others_blocks(spark):
    rows = spark.range(1200).selectExpr(
        "id % 40 as x",
        "id % 7 as shift",
        "pmod(hash(id), 4) = 0 as held",
        "10 * (id % 40) + id % 7 + pmod(hash(id, 1), 100) / 100 as label",
    )
    estimator = HistBoostRegressor(
        featuresCols=["x"], offsetCol="shift", validationIndicatorCol="held", coverage=0.8
    )
    frame = rows.where("held").toPandas()
    low, high = estimator.setMaxIter(99).fit(rows).scoreLocal(frame)["interval"].T
    assert ((low <= frame["label"]) & (frame["label"] <= high)).mean() == pytest.approx(
        0.8, abs=0.05
    )
    assert np.median(high - low) < 3  # Only the band that starts from a centre is so narrow.


def test_each_fit_of_a_grid_checks_its_labels(rows):
    estimator = HistBoostRegressor(**SMALL, labelCol="both", lossType="quantile")
    with pytest.raises(InputError, match="quantileProbabilities needs one target"):
        estimator.fit(rows, [{}, {estimator.quantileProbabilities: [0.1, 0.9]}])


def test_a_loss_in_python_is_its_own_metric(rows):
    def lopsided(y, s):
        return np.where(s < y, 6.0, 2.0) * (s - y), np.where(s < y, 6.0, 2.0)

    marked = rows.selectExpr("*", "x % 3 = 0 as held")
    model = HistBoostRegressor(**SMALL, lossType=lopsided, validationIndicatorCol="held").fit(
        marked
    )
    frame = marked.toPandas()
    errors = model.scoreLocal(frame)["prediction"] - frame["label"]
    losses = np.where(errors < 0, 3, 1) * errors**2
    assert model.metricHistory["lopsided"][-1] == pytest.approx(losses[frame["held"]].mean())
    assert model.summary.objectiveHistory[-1] == pytest.approx(losses[~frame["held"]].mean())


@pytest.mark.parametrize(
    ("label", "params", "message"),
    [
        ("if(x = 7, array(1), array(1, 2))", {}, "'y' is ragged: its length is 2 .* in 1 row"),
        ("array(1, if(x < 2, null, 2))", {}, "'y' is null, NaN or infinite in 2 rows"),
        ("array(1, -x)", {"lossType": "poisson"}, r"'y\[1\]' is negative in 399 rows"),
        ("array(1, x)", {"coverage": 0.9}, "coverage needs one target"),
        ("array(1, x)", {"classify": True}, r"'y\[1\]' is neither 0 nor 1 in 398 rows"),
        ("x", {"quantileProbabilities": [0.5]}, "needs lossType='quantile'"),
        ("x", QUANTILES | {"alpha": 0.3}, "alpha=0.3 picks the prediction"),
        ("x", {"quantileProbabilities": [0.9, 0.1]}, "must be a list of ascending numbers"),
        ("x", {"boostingType": "dart", "splitMethod": "exact"}, "'dart' does not go with exact"),
    ],
)
def test_bad_input_is_named(rows, label, params, message):
    params = SMALL | params | {"labelCol": "y"}
    estimator = HistBoostClassifier if params.pop("classify", False) else HistBoostRegressor
    with pytest.raises(InputError, match=message):
        estimator(**params).fit(rows.selectExpr("*", f"{label} as y"))


def test_a_warm_start_must_predict_the_same_kind(rows):
    first = HistBoostRegressor(**SMALL | QUANTILES).fit(rows)
    assert HistBoostRegressor(**SMALL | QUANTILES, initialModel=first).fit(rows).getNumTrees == 24
    with pytest.raises(
        InputError, match=r"predicts the quantiles .* but this fit is for one number"
    ):
        HistBoostRegressor(**SMALL, initialModel=first).fit(rows)
