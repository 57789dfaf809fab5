"""The report of real models: the constant's metrics, the samples, and the inspect job."""

import re

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.sql import functions as F
from sklearn import metrics

from spark_hist_boost import (
    FetchPushLogisticRegression,
    HistBoostClassifier,
    HistBoostRanker,
    HistBoostRegressor,
    HistBoostSurvivalRegressor,
)
from spark_hist_boost.cli import inspecting, testing
from spark_hist_boost.cli.report import building
from spark_hist_boost.cli.report.building import Rows, build_report
from spark_hist_boost.cli.report.markup import number
from tests.cli.calls import run
from tests.cli.report.examples import answer_of, text_of

pytestmark = pytest.mark.slow

QUICK = {"featuresCols": ["x", "shop"], "maxIter": 4, "stepSize": 0.5}


def visits(size, seed):
    random = np.random.default_rng(seed)
    x, shop = random.normal(size=size), random.choice(["007", "7", "north"], size)
    amount = np.exp(x + random.normal(size=size) * np.where(shop == "007", 1.2, 0.2))
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(60, size=size), "D")
    more = {
        "w": random.integers(1, 4, size),
        "prior": random.random(size),
        "query": np.arange(size) // 8,
    }
    return pd.DataFrame({"x": x, "shop": shop, "amount": amount, "day": days.astype(str)} | more)


TRAIN, TEST = visits(800, 0), visits(600, 1)


def report_of(spark, estimator, label):
    """Return the constant's metrics and the page, for a label that is a SQL expression."""
    train, test = (
        spark.createDataFrame(x).withColumn("label", F.expr(label)) for x in (TRAIN, TEST)
    )
    model = estimator.fit(train)
    scored = model.transform(test).persist()
    record = {"rows": {"train": len(TRAIN), "test": len(TEST)}, "testRows": {"by": "content"}}
    record |= {
        "test": testing.measure(model, scored, []),
        "label": "y",
        "warnings": [],
        "version": "1",
    }
    baseline, page = build_report(record, model, Rows(scored, train, "day"))
    scored.unpersist()
    assert list(baseline) == list(record["test"])
    assert "It does better than" in answer_of(page)
    for title in ("The score over time", "Importance on held-out rows", "Learning curve"):
        assert title in page
    return baseline, text_of(page)


def test_the_constant_of_classes_has_the_training_rows_shares(spark):
    baseline, text = report_of(
        spark, HistBoostClassifier(weightCol="w", **QUICK), "if(amount > 2, 3, 1)"
    )
    rate, hits = np.average(TRAIN.amount > 2, weights=TRAIN.w), TEST.amount > 2
    share = np.average(hits, weights=TEST.w)
    loss = metrics.log_loss(hits, np.full(len(TEST), rate), sample_weight=TEST.w)
    expected = {"auc": 0.5, "aucpr": share, "logloss": loss, "accuracy": 1 - share, "error": share}
    assert baseline == pytest.approx(expected)
    assert "whether y is 3" in text
    assert f"All rows 100% {text.split('Log loss ')[1].split()[0]} {number(loss)}" in text


def test_the_constant_of_amounts_suits_each_metric_and_the_offsets(spark):
    estimator = HistBoostRegressor(lossType="poisson", offsetCol="prior", coverage=0.8, **QUICK)
    baseline, text = report_of(spark, estimator, "amount")
    before, after = np.exp(TRAIN.prior), np.exp(TEST.prior)
    rate, fitted = TRAIN.amount.sum() / before.sum(), TRAIN.amount @ before / (before @ before)
    assert baseline["poisson"] == pytest.approx(
        metrics.mean_poisson_deviance(TEST.amount, rate * after)
    )
    assert baseline["r2"] == pytest.approx(metrics.r2_score(TEST.amount, fitted * after))
    assert 0.7 < baseline["coverage"] < 0.9
    assert "Do the intervals hold?" in text
    assert "shop 007" in text


@pytest.mark.parametrize("offset", [None, "prior"])
def test_each_label_has_a_constant_of_its_own(spark, offset):
    estimator = HistBoostClassifier(offsetCol=offset, **QUICK)
    baseline, text = report_of(spark, estimator, "array(double(amount > 1), double(x > 1))")
    constants = [float(re.search(rf"y\[{at}\] AUC \S+ \S+ (\S+)", text)[1]) for at in (0, 1)]
    assert baseline["logloss"] == pytest.approx(np.mean(constants), abs=1e-3)
    if not offset:  # AUC pools the labels, so their rates put them in some order.
        rates = np.repeat([(TRAIN.amount > 1).mean(), (TRAIN.x > 1).mean()], len(TEST))
        hits = np.append(TEST.amount > 1, TEST.x > 1)
        assert baseline["auc"] == pytest.approx(metrics.roc_auc_score(hits, rates))


def test_the_constant_of_a_ranking_ties_all_rows(spark):
    baseline, _ = report_of(
        spark, HistBoostRanker(groupCol="query", **QUICK), "int(x > 0) + int(x > -9)"
    )
    gains = np.where(TEST.x > 0, 3, 1).reshape(-1, 8)
    assert baseline["ndcg@5"] == pytest.approx(metrics.ndcg_score(gains, 0 * gains, k=5))


@pytest.mark.parametrize("by_query", [False, True])
def test_a_sample_follows_from_the_content_and_thins_out_equal_rows(spark, by_query):
    rows = spark.range(4000).selectExpr(
        "int(id % 4 = 0) as label", "1.0 as weight", "xxhash64(id div 10) as group"
    )
    columns = {name: F.col(name) for name in rows.columns[: 2 + by_query]}
    one, other = (building._collect(rows.repartition(n), columns, 0.25).to_pandas() for n in (1, 3))
    assert one.equals(other)
    if by_query:
        assert 700 < len(one) < 1300
        assert (one.group[::10].to_numpy() == one.group.to_numpy().reshape(-1, 10).T).all()
    else:
        assert (len(one), one.label.sum()) == (1000, 250)


def test_inspect_reports_on_a_pipeline_from_python(spark, tmp_path):
    train, test = (x.assign(size=np.where(x.amount > 1, "01", "1")) for x in (TRAIN, TEST))
    stages = [
        StringIndexer(inputCols=["shop", "size"], outputCols=["store", "label"]),
        VectorAssembler(inputCols=["x", "store"], outputCol="features"),
        FetchPushLogisticRegression(probabilityCol="", weightCol="w"),
    ]
    Pipeline(stages=stages).fit(spark.createDataFrame(train)).save(str(tmp_path / "model"))
    test.loc[:9, "size"] = None
    test.drop(columns="w").assign(prediction=0).to_csv(tmp_path / "new.csv", index=False)
    flags = [tmp_path / "model", "--data", tmp_path / "new.csv", "--report", tmp_path / "new.html"]
    assert run(inspecting, *flags) == 0
    page = (tmp_path / "new.html").read_text()
    assert "whether size is" in answer_of(page)
    assert "tested on 590 rows of new.csv" in answer_of(page)
    for words in (
        "store 007",
        "The score over time",
        "largest coefficients",
        "lack the weights 'w'",
    ):
        assert words in text_of(page)


def test_inspect_takes_a_label_and_an_event_by_flag(spark, tmp_path, capsys):
    rows = spark.createDataFrame(TRAIN).selectExpr("*", "amount as label", "int(w > 1) as censor")
    HistBoostSurvivalRegressor(lossType="cox", **QUICK).fit(rows).save(str(tmp_path / "model"))
    TEST.to_parquet(tmp_path / "new.parquet")
    flags = [
        tmp_path / "model",
        "--data",
        tmp_path / "new.parquet",
        "--report",
        tmp_path / "r.html",
    ]
    assert run(inspecting, *flags) == 2
    assert "name it with --label" in capsys.readouterr().err
    assert run(inspecting, *flags, "--label", "amount", "--event", "w > 1") == 0
    page = (tmp_path / "r.html").read_text()
    assert "It does better than chance: its concordance" in answer_of(page)
    assert "Survival by predicted risk" in page
    assert "The score over time" in page  # Parquet has the days as text.
    assert run(inspecting, *flags) == 2
    assert "pass --overwrite" in capsys.readouterr().err
    assert run(inspecting, *flags, "--overwrite", "--time", "days") == 2
    assert "'day'" in capsys.readouterr().err
    assert (tmp_path / "r.html").read_text() == page


def test_a_model_without_trees_is_the_constant(spark):
    rows = spark.createDataFrame(TRAIN).selectExpr("*", "amount > 2 as label")
    model = HistBoostClassifier(**QUICK | {"maxIter": 0}).fit(rows)
    scored = model.transform(rows)
    record = {"rows": {"test": len(TRAIN)}, "testRows": {"by": "file", "path": "a"}, "label": "y"}
    record |= {"test": {"logloss": testing.evaluate(model, scored, "logloss")}}
    _, page = build_report(record | {"warnings": [], "version": "1"}, model, Rows(scored))
    assert "is no better than a constant guess: its log loss is the same." in answer_of(page)


def test_labels_that_the_loss_refuses_cost_only_the_importances(spark, tmp_path):
    estimator = HistBoostRegressor(lossType="gamma", labelCol="amount", **QUICK)
    estimator.fit(spark.createDataFrame(TRAIN)).save(str(tmp_path / "model"))
    TEST.assign(amount=TEST.amount.round()).to_parquet(tmp_path / "new.parquet")
    flags = ["--data", tmp_path / "new.parquet", "--report", tmp_path / "r.html"]
    assert run(inspecting, tmp_path / "model", *flags) == 0
    page = (tmp_path / "r.html").read_text()
    assert "its RMSE is" in answer_of(page)
    assert "no importances in the report" in page
