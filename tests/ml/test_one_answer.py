"""A model gives one answer, or names the column, however its input is arranged and typed.

The first test holds every way of scoring to that, over random schemas and models.
"""

import copy
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from pyspark import cloudpickle
from pyspark.ml.classification import OneVsRest
from pyspark.ml.feature import Bucketizer, OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sql

import spark_hist_boost
from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassifier,
    HistBoostEvaluator,
    HistBoostRanker,
    HistBoostRegressor,
    HistBoostSurvivalRegressor,
    InputError,
    serving,
)
from spark_hist_boost.ml.columns import quoted
from tests.frames import column, in_zone
from tests.ml.random_tables import KINDS, random_table
from tests.serving.formats import test_onnx, test_sql

SMALL = {"maxIter": 4, "stepSize": 0.5, "minInstancesPerNode": 2, "minInstancesPerCategory": 2}
COLOURS = ["red", "green", "blue", "Köln", "grey"]

LOST = ["offsetCol", "intervalCol", "quantilesCol", "order"]
TREES = SMALL | {"maxIter": 12, "maxLeaves": 12}
ESTIMATORS = [
    HistBoostClassifier(labelCol="class", predictedLabelCol="guess", **TREES),
    HistBoostClassifier(labelCol="flag", boostingType="rf", subsamplingRate=0.6, **TREES),
    HistBoostRegressor(labelCol="amount", lossType="poisson", offsetCol="offset", **TREES),
    HistBoostRanker(labelCol="grade", groupCol="query", **TREES),
    FetchPushLogisticRegression(labelCol="class", regParam=0.1, maxIter=5),
    HistBoostRegressor(labelCol="amounts", boostingType="dart", **TREES),
    HistBoostClassifier(labelCol="flags", **TREES),
    HistBoostRegressor(
        labelCol="amount",
        lossType="quantile",
        quantileProbabilities=[0.4, 0.5, 0.6],
        coverage=0.8,
        **TREES,
    ),
    HistBoostSurvivalRegressor(labelCol="time", censorCol="flag", quantilesCol="times", **TREES),
]


def in_spark(spark, table, folder):
    folder.mkdir()
    frame = test_sql.as_frame(spark, table, folder)
    vectors = [name for name in frame.columns if "vector" in name]
    return frame.withColumns({name: array_to_vector(quoted(name)) for name in vectors})


def as_json(row):
    """Return a row as a web service would get it."""
    return {name: x.isoformat() if hasattr(x, "isoformat") else x for name, x in row.items()}


def margins_in_peers(model, table):
    """Yield the raw scores of both exports without any offset, each with its tolerance."""
    given = model.toExportInput(table, missing=np.nan)
    booster = lightgbm.Booster(model_str=model.toLightGBM(accept=LOST))
    yield booster.predict(given, raw_score=True), 1e-9
    try:
        exported = model.toXGBoost(missing=np.nan, accept=LOST)
    except InputError as refusal:
        if "precision" not in str(refusal):  # Only float32 may stand in the way.
            raise
        return
    booster = xgboost.Booster(model_file=bytearray(exported, "utf-8"))
    yield booster.predict(xgboost.DMatrix(given, enable_categorical=True), output_margin=True), 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(ESTIMATORS)))
def test_every_way_of_scoring_gives_one_answer(spark, tmp_path, seed):
    rng, estimator = np.random.default_rng(seed), ESTIMATORS[seed % len(ESTIMATORS)].copy()
    is_linear = isinstance(estimator, FetchPushLogisticRegression)
    kinds = rng.permutation(list(KINDS))[: rng.integers(6, 11)]
    names, training = random_table(rng, kinds, 900)
    _, table = random_table(rng, kinds, 100, is_new=True)
    estimator.setCategoricalFeatures([name for name in names if "code" in name])
    with in_zone(spark, rng.choice(["UTC", "America/New_York", "Asia/Kathmandu"])):
        model = estimator.setFeaturesCols(names).fit(in_spark(spark, training, tmp_path / "old"))
    frame = in_spark(spark, table, tmp_path / "new")
    expected = test_sql.outputs(model.transform(frame), table.num_columns)
    assert len(np.unique(expected.get("probability", expected["prediction"]))) > 30

    model.saveLocal(tmp_path / "model")
    scorer, dicts = serving.load(tmp_path / "model"), table.to_pylist()
    np.testing.assert_equal(model.scoreLocal(table.to_pandas()), expected)
    for rows in table, dicts, list(map(as_json, dicts)):
        np.testing.assert_equal(scorer.score(rows), expected)
    for rows in dicts, map(as_json, dicts):
        by_row = list(map(scorer.score, rows))
        found = {name: np.concatenate([one[name] for one in by_row]) for name in expected}
        np.testing.assert_equal(found, expected)

    in_sql = test_sql.outputs(model.toSQLTransformer().transform(frame), table.num_columns)
    in_onnx = test_onnx.score(model.toONNX(), table, missing=test_onnx.missing_word(model))
    for found in in_sql, in_onnx:
        assert set(found) == set(expected) - {"rawPrediction", "guess"}
        for name, values in found.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-10, atol=1e-13)

    if not is_linear:
        is_sorted = model._link.kind == "quantiles"
        margins = expected.get(
            "rawPrediction", expected["quantiles" if is_sorted else "prediction"]
        )
        margins = margins[:, 1] if margins.shape[1:] == (2,) else margins
        margins = np.log(margins) if model._link.is_logarithmic else margins
        if model.getOffsetCol():
            margins = margins - table["offset"].to_numpy()
        for found, tolerance in margins_in_peers(model, table):
            found = np.sort(found) if is_sorted else found
            np.testing.assert_allclose(found, margins, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def rows(spark):
    n = np.arange(300)
    table = pd.DataFrame({"a": n % 7 * 1.0, "b": n % 11 * 1.0, "colour": np.take(COLOURS, n % 5)})
    table["y"] = table.a - 2 * table.b + 9 * (n % 5) ** 2 % 13
    table["label"] = (table.y + n % 3 > table.y.median()).astype(float)
    return spark.createDataFrame(table).coalesce(1).localCheckpoint()


def assembled(rows, *names):
    return VectorAssembler(inputCols=list(names), outputCol="features").transform(rows)


def indexed(rows, order, name="colour", output="code", **params):
    indexer = StringIndexer(inputCol=name, outputCol=output, stringOrderType=order, **params)
    return indexer.fit(rows).transform(rows)


def one_hot(rows):
    encoder = OneHotEncoder(inputCol="code", outputCol="hot", dropLast=False)
    return encoder.fit(rows).transform(rows)


def scores(model, rows):
    return column(
        model.transform(rows), "probability" if hasattr(model, "classes") else "prediction"
    )


def assert_same(found, expected):
    assert len(np.unique(expected)) > 3
    np.testing.assert_array_equal(found, expected)


@pytest.fixture(scope="module")
def first(rows):
    return indexed(rows, "alphabetAsc")


@pytest.fixture(scope="module")
def second(rows):
    return indexed(rows, "alphabetDesc")


@pytest.fixture(scope="module")
def trees(first):
    return HistBoostRegressor(labelCol="y", **SMALL).fit(assembled(first, "a", "b", "code"))


@pytest.fixture(scope="module")
def expected(trees, first):
    return scores(trees, assembled(first, "a", "b", "code"))


@pytest.fixture(scope="module")
def encoded(first):
    return one_hot(first)


@pytest.fixture(scope="module")
def logistic(encoded):
    return FetchPushLogisticRegression(featuresCols=["a", "hot", "b"], maxIter=5).fit(encoded)


def test_slots_are_matched_by_name_and_codes_by_value(trees, second, expected):
    assert_same(scores(trees, assembled(second, "code", "b", "a")), expected)
    by_columns = trees.copy().setFeaturesCols(["B", "code", "a"])
    assert_same(scores(by_columns, second), expected)


def test_one_hot_slots_are_matched_within_their_vector(logistic, encoded, second):
    expected, anew = scores(logistic, encoded), one_hot(second)
    assert_same(scores(logistic.copy().setFeaturesCols(["hot", "b", "a"]), anew), expected)
    by_vector = logistic.copy().setFeaturesCols(None)
    assert_same(scores(by_vector, assembled(anew, "b", "a", "hot")), expected)
    assert_same(logistic.scoreLocal(encoded.toPandas())["probability"], expected)


def test_other_slots_are_refused_by_name(trees, first):
    with pytest.raises(InputError, match="'features' has the features 'y', where training had 'b'"):
        trees.transform(assembled(first, "y", "a", "code"))
    with pytest.raises(InputError, match="'y', where training had 'a'"):
        trees.copy().setFeaturesCols(["b", "y", "code"]).transform(first)
    with pytest.raises(InputError, match=r"has 2\. It lacks 'a', 'b'\. Training had no 'y'\."):
        trees.transform(assembled(first, "y", "code"))


def test_renamed_columns_stand_for_the_old_ones_in_order(trees, first, expected):
    renamed = first.withColumnsRenamed({"a": "p", "b": "q"})
    model = trees.copy().setFeaturesCols(["p", "q", "code"])
    assert_same(scores(model, renamed), expected)
    assert_same(model.scoreLocal(renamed.toPandas())["prediction"], expected)


def test_other_buckets_are_refused(rows):
    def buckets(middle):
        return Bucketizer(splits=[0, 2, middle, 11], inputCol="b", outputCol="bin").transform(rows)

    model = HistBoostRegressor(featuresCols=["bin"], labelCol="y", maxIter=0).fit(buckets(5))
    with pytest.raises(InputError, match=r"'bin' has the ranges .*7\.0"):
        model.transform(buckets(7))


def test_a_warm_start_follows_moved_slots_and_new_codes(trees, rows, first, expected):
    changed = rows.withColumn("colour", sql.expr("if(colour = 'red', 'amber', colour)"))
    anew = assembled(indexed(changed, "alphabetDesc", handleInvalid="keep"), "code", "b", "a")
    estimator = HistBoostRegressor(labelCol="y", **SMALL, initialModel=trees)
    unchanged = estimator.copy().setMaxIter(0).fit(anew)
    before = scores(trees, anew)
    assert_same(scores(unchanged, anew), before)
    assert_same(scores(unchanged, assembled(first, "a", "b", "code")), expected)
    longer, labels = estimator.fit(anew), column(anew, "y")
    losses = [np.mean((found - labels) ** 2) / 2 for found in (before, scores(longer, anew))]
    assert longer.summary.objectiveHistory[::4] == pytest.approx(losses)


def test_labels_indexed_anew_are_evaluated_by_value_and_not_trained_on(rows):
    rows = rows.withColumn("sold", sql.expr("if(label = 1, 'yes', 'no')"))
    one, other = (
        indexed(rows, order, "sold", "index") for order in ("alphabetAsc", "alphabetDesc")
    )
    estimator = HistBoostClassifier(featuresCols=["a", "b"], labelCol="index", **SMALL)
    model = estimator.fit(one)
    scored_one, scored_other = (model.transform(data).localCheckpoint() for data in (one, other))
    for metric in "auc", "accuracy":
        evaluate = HistBoostEvaluator(labelCol="index", metricName=metric).evaluate
        assert evaluate(scored_other) == evaluate(scored_one) > 0.7
    with pytest.raises(InputError, match="'index' has the code 0 for 'yes'"):
        estimator.setInitialModel(model).fit(other)


def test_a_category_in_another_spelling_is_the_same_on_every_path(rows):
    estimator = HistBoostRegressor(featuresCols=["colour", "a"], labelCol="y", **SMALL)
    model = estimator.fit(rows)
    expected = scores(model, rows)
    spelt = sql.expr("concat(' ', upper(replace(colour, 'ö', 'o\u0308')), '\u00a0')")
    shouted = rows.withColumn("colour", spelt)
    assert_same(scores(model, shouted), expected)
    assert_same(model.scoreLocal(shouted.toPandas())["prediction"], expected)
    assert [model.predict([row.colour, row.a]) for row in shouted.head(5)] == list(expected[:5])
    longer = estimator.setInitialModel(model).fit(shouted)
    loss = np.mean((scores(longer, rows) - column(rows, "y")) ** 2) / 2
    assert loss == pytest.approx(longer.summary.objectiveHistory[-1])


@pytest.fixture(scope="module")
def hours(spark):
    return spark.range(0, 240, 1, 1).selectExpr(
        "timestamp_seconds(1717200000 + id * 3600) as moment",
        "date_add(date'2024-06-01', int(id % 9)) as day",
        "id + id % 9 * 30 as label",
    )


@pytest.fixture(scope="module")
def from_tokyo(spark, hours, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokyo") / "model"
    with in_zone(spark, "Asia/Tokyo"):
        model = HistBoostRegressor(featuresCols=["moment", "day"], **SMALL).fit(hours)
    model.save(path)
    return type(model).loadLocal(path)


def test_times_without_a_zone_are_in_that_of_training(spark, hours, from_tokyo):
    with in_zone(spark, "America/Lima"):
        expected = scores(from_tokyo, hours)
    with in_zone(spark, "Asia/Tokyo"):
        table = hours.select("*").toPandas()
        as_text = hours.selectExpr("string(moment) as moment", "string(day) as day")
        swapped = hours.selectExpr("cast(moment as timestamp_ntz) moment", "timestamp(day) day")
        for other in as_text, swapped:
            assert_same(scores(from_tokyo, other), expected)
        assert [from_tokyo.predict(row) for row in hours.collect()] == list(expected)
        for local in table, hours.select("day", "moment").collect():
            assert_same(from_tokyo.scoreLocal(local)["prediction"], expected)
    with in_zone(spark, "America/Lima"), pytest.warns(UserWarning, match="'moment'.*Tokyo.*Lima"):
        assert_same(from_tokyo.scoreLocal(table)["prediction"], expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("day", "20240601", r"'day' was a date in training, not numeric \(int\)"),
        ("moment", "unix_millis(moment)", r"'moment' was a timestamp .* not numeric \(bigint\)"),
        ("day", "interval 1 day", "'day' was a date in training, not an interval"),
    ],
)
def test_a_number_is_no_time(hours, from_tokyo, name, value, message):
    with pytest.raises(InputError, match=message):
        from_tokyo.transform(hours.withColumn(name, sql.expr(value)))


def test_a_warm_start_takes_no_number_for_a_time(hours, from_tokyo):
    estimator = HistBoostRegressor(featuresCols=["day", "moment"], initialModel=from_tokyo)
    with pytest.raises(InputError, match="'day' is a date in the initial model, but numeric here"):
        estimator.fit(hours.withColumn("day", sql.unix_date("day")))


COPIERS = [
    lambda stage: pickle.loads(pickle.dumps(stage)),
    lambda stage: cloudpickle.loads(cloudpickle.dumps(stage)),
    copy.deepcopy,
]
UNFITTED = [
    n for n in spark_hist_boost.__all__ if n[0] in "HF" and n[-5:] not in ("Model", "Error")
]


@pytest.mark.parametrize("copied", COPIERS)
@pytest.mark.parametrize("name", UNFITTED)
def test_a_copied_stage_keeps_its_params_and_their_checks(name, copied):
    stage = getattr(spark_hist_boost, name)(labelCol="y")
    twin = copied(stage)
    assert twin.extractParamMap() == stage.extractParamMap()
    assert twin.copy({stage.labelCol: "z"}).getLabelCol() == "z"
    with pytest.raises(InputError, match="labelCol must be"):
        twin.setLabelCol(3)


@pytest.mark.parametrize("copied", COPIERS)
def test_a_copied_model_scores_alike(trees, logistic, copied):
    for model in trees, logistic:
        x, twin = np.random.default_rng(0).integers(0, 5, (30, model.numFeatures)), copied(model)
        np.testing.assert_equal(twin.scoreLocal(x), model.scoreLocal(x))
        assert (twin.uid, twin.summary) == (model.uid, model.summary)
    assert copied(HistBoostRegressor(initialModel=trees)).getInitialModel().getNumTrees == 4


def test_the_wrong_kind_of_frame_gets_its_remedy(rows, trees):
    table = pd.DataFrame({"a": [1.0], "label": [0.0]})
    for call in HistBoostClassifier().fit, HistBoostEvaluator().evaluate, trees.transform:
        with pytest.raises(InputError, match=r"not a pandas DataFrame. Pass spark.createDataFrame"):
            call(table)
    with pytest.raises(InputError, match="not a numpy ndarray"):
        FetchPushLogisticRegression().fit(np.ones((2, 2)), np.ones(2))
    with pytest.raises(InputError, match="use transform"):
        trees.scoreLocal(rows)
    for many in rows, table, np.ones((3, 3)):
        with pytest.raises(InputError, match="takes one row"):
            trees.predict(many)


def test_one_vs_rest_with_plain_columns_gets_its_remedy(rows):
    with pytest.raises(InputError, match=r"no featuresCols. Fit the HistBoostClassifier itself"):
        OneVsRest(classifier=HistBoostClassifier(featuresCols=["a", "b"])).fit(rows)
    with pytest.raises(InputError, match=r"no column 'features' \(OneVsRest's own featuresCol\)"):
        OneVsRest(classifier=HistBoostClassifier(featuresCol="vector")).fit(rows)
    for param in "weightCol", "validationIndicatorCol":
        with pytest.raises(InputError, match=f"no {param}. Fit the HistBoostClassifier itself"):
            OneVsRest(classifier=HistBoostClassifier(**{param: "a"})).fit(rows)
