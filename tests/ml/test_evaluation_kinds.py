"""The evaluator on survival, several quantiles, intervals, and several targets or labels."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F
from sklearn import metrics

from spark_hist_boost import HistBoostEvaluator, InputError
from spark_hist_boost.ml import measuring
from tests.losses.test_concordance import by_definition, tied_rows

TIMES, EVENTS, LIFETIMES, WEIGHTS = tied_rows(0)
WEIGHTS[::7] = 0
random = np.random.default_rng(0)
TARGETS = random.normal(size=(len(TIMES), 3)) * [1, 10, 100]
GUESSES = TARGETS * random.random(TARGETS.shape)
CHANCES = random.random(TARGETS.shape).round(2)
FLAGS = random.random(TARGETS.shape) < CHANCES
LEVELS, QUANTILES = [0.1, 0.5, 0.8], np.add.outer(LIFETIMES, [-3, 0, 2])


@pytest.fixture(scope="module")
def rows(spark, tmp_path_factory):
    plain = {"label": TIMES, "censor": EVENTS == 1, "prediction": LIFETIMES, "weight": WEIGHTS}
    wide = {"targets": TARGETS, "guesses": GUESSES, "flags": FLAGS, "probability": CHANCES}
    wide |= {"chosen": 1.0 * (CHANCES > 0.5), "quantiles": QUANTILES, "interval": QUANTILES[:, ::2]}
    path = tmp_path_factory.mktemp("scored") / "rows.parquet"
    pq.write_table(pa.table(plain | {name: list(table) for name, table in wide.items()}), path)
    frame = spark.read.parquet(str(path)).repartition(2)
    return frame.withColumns({name: array_to_vector(name) for name in wide if name != "flags"})


def evaluate(rows, metric, **params):
    return HistBoostEvaluator(metricName=metric, weightCol="weight", **params).evaluate(rows)


def close_to(value):
    return pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize("range_rows", [1000, 30])
def test_the_concordance_is_exact_in_any_number_of_ranges(rows, monkeypatch, range_rows):
    monkeypatch.setattr(measuring, "_RANGE_ROWS", range_rows)
    expected = by_definition(TIMES, EVENTS, LIFETIMES, WEIGHTS)
    assert evaluate(rows, "concordance") == close_to(expected)


def test_hazards_rank_the_other_way(rows):
    expected = by_definition(TIMES, EVENTS, LIFETIMES, WEIGHTS)
    hazards = rows.withMetadata("prediction", {"spark_hist_boost": {"task": "cox"}})
    assert evaluate(hazards, "concordance") == close_to(1 - expected)
    assert evaluate(hazards, "concordance", predictionType="time") == close_to(expected)
    assert HistBoostEvaluator(metricName="concordance").isLargerBetter()


def test_several_quantiles_give_their_mean_loss_unless_alpha_is_set(rows):
    def pinball(level, guesses):
        return metrics.mean_pinball_loss(TIMES, guesses, alpha=level, sample_weight=WEIGHTS)

    expected = close_to(np.mean(list(map(pinball, LEVELS, QUANTILES.T))))
    told = rows.withMetadata("quantiles", {"spark_hist_boost": {"quantileProbabilities": LEVELS}})
    assert evaluate(told, "quantile") == expected
    assert evaluate(rows, "quantile", quantileProbabilities=LEVELS) == expected
    assert evaluate(told, "quantile", alpha=0.3) == close_to(pinball(0.3, LIFETIMES))


def test_coverage_includes_the_ends(rows):
    low, high = QUANTILES[:, ::2].T
    assert np.any(low == TIMES)
    expected = np.average((low <= TIMES) & (high >= TIMES), weights=WEIGHTS)
    assert evaluate(rows, "coverage") == close_to(expected)


@pytest.mark.parametrize(
    ("metric", "reference", "columns", "labels", "outputs"),
    [
        ("rmse", metrics.root_mean_squared_error, ("targets", "guesses"), TARGETS, GUESSES),
        ("accuracy", metrics.accuracy_score, ("flags", "chosen"), FLAGS, CHANCES > 0.5),
        ("logloss", metrics.log_loss, ("flags", "chosen"), FLAGS, CHANCES),
        ("auc", metrics.roc_auc_score, ("flags", "chosen"), FLAGS, CHANCES),
    ],
)
def test_vector_labels_pool_their_entries(rows, metric, reference, columns, labels, outputs):
    expected = reference(labels.ravel(), outputs.ravel(), sample_weight=WEIGHTS.repeat(3))
    found = evaluate(rows, metric, labelCol=columns[0], predictionCol=columns[1])
    assert found == close_to(expected)


def test_r2_is_the_mean_over_the_targets(rows):
    found = evaluate(rows, "r2", labelCol="targets", predictionCol="guesses")
    assert found == close_to(metrics.r2_score(TARGETS, GUESSES, sample_weight=WEIGHTS))


@pytest.mark.parametrize(
    ("spoiled", "metric", "params", "message"),
    [
        ({"censor": "2"}, "concordance", {}, "censorCol 'censor' is null, or neither 0 nor 1"),
        ({"censor": "0"}, "concordance", {}, "outlived another row's event"),
        ({"label": "-1"}, "concordance", {}, "'label' is negative"),
        ({}, "quantile", {"quantilesCol": "quantiles"}, "Set quantileProbabilities"),
        ({}, "coverage", {"intervalCol": "quantiles"}, "has 3 values in a row, not 2"),
        ({}, "rmse", {"labelCol": "targets"}, "must be a vector or an array"),
        ({}, "logloss", {"labelCol": "targets"}, "'targets' is null, or neither 0 nor 1"),
        ({"label": "slice(flags, 1, if(censor, 2, 3))"}, "logloss", {}, "of 2 and 3 values"),
    ],
)
def test_bad_input_is_named(rows, spoiled, metric, params, message):
    rows = rows.withColumns({name: F.expr(value) for name, value in spoiled.items()})
    with pytest.raises(InputError, match=message):
        evaluate(rows, metric, **params)


def test_a_stream_is_refused(spark):
    stream = spark.readStream.format("rate").load()
    with pytest.raises(InputError, match="evaluate needs rows that end"):
        evaluate(stream.selectExpr("value as label", "value as prediction", "1 as w"), "rmse")
