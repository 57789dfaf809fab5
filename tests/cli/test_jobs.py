"""Both jobs, from their flags to their files."""

import json
import os
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel
from sklearn.metrics import roc_auc_score

from spark_hist_boost import FitError, HistBoostClassifier
from spark_hist_boost.cli import inspecting, predict, train
from spark_hist_boost.cli.job import start_spark
from spark_hist_boost.cli.report import building
from tests import processes
from tests.cli.calls import run
from tests.cli.report.examples import answer_of, text_of

pytestmark = pytest.mark.slow

QUICK = ["--set", "maxIter=5", "--set", "stepSize=0.5"]


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def customers(rows, seed):
    random = np.random.default_rng(seed)
    shop = random.choice(["10", "20", "A1"], rows)
    age = random.integers(18, 80, rows)
    leaves = (shop == "10") ^ (age > 70) ^ (random.random(rows) < 0.05)
    return pd.DataFrame(
        {"shop": shop, "age.years": age, "since": "2024-01-31", "status": np.where(leaves, 2, 1)}
    )


@pytest.fixture(scope="module")
def trained(spark, tmp_path_factory):
    """A folder with train.csv, test.csv, and the output of train.py in out/."""
    folder = tmp_path_factory.mktemp("jobs")
    customers(900, seed=0).to_csv(folder / "train.csv", index=False)
    # On its own, this file's `shop` would pass for numbers.
    customers(300, seed=1).query("shop != 'A1'").to_csv(folder / "test.csv", index=False)
    assert run(train, *train_flags(folder), "--test", folder / "test.csv") == 0
    return folder


def train_flags(folder):
    return ["--data", folder / "train.csv", "--label", "status", "--output", folder / "out", *QUICK]


def predict_flags(folder, output):
    return ["--model", folder / "out/model", "--data", folder / "test.csv", "--output", output]


def test_the_predictions_have_the_reported_auc(trained, tmp_path):
    assert run(predict, *predict_flags(trained, tmp_path / "scored.csv")) == 0
    scored, test = pd.read_csv(tmp_path / "scored.csv"), pd.read_csv(trained / "test.csv")
    metrics = metrics_of(trained / "out")
    assert scored[test.columns].equals(test)
    assert metrics["rows"] == {"train": 900, "test": len(test), "skipped": 0}
    auc = roc_auc_score(scored["status"], scored["probability_2"])
    assert metrics["test"]["auc"] == pytest.approx(auc)
    assert metrics["test"]["accuracy"] == pytest.approx((scored.prediction == scored.status).mean())
    assert auc > 0.9
    assert metrics["baseline"].keys() == metrics["test"].keys()
    assert metrics["baseline"]["accuracy"] == pytest.approx((scored.status == 1).mean())
    assert "whether status is 2" in answer_of((trained / "out/report.html").read_text())


def test_logistic_regression_takes_text_gaps_and_an_offset(spark, tmp_path):
    rows = customers(900, seed=0).assign(prior=lambda table: 3.0 * (table["age.years"] > 70))
    rows.loc[::9, "age.years"], rows.loc[::10, "shop"] = None, None
    rows.to_csv(tmp_path / "train.csv", index=False)
    rows.replace({"shop": {"A1": "new"}}).to_csv(tmp_path / "test.csv", index=False)
    flags = [*train_flags(tmp_path), "--algorithm", "logistic", "--set", "offsetCol=prior"]
    assert run(train, *flags, "--set", "standardization=false") == 0
    params = metrics_of(tmp_path / "out")["params"]
    assert params["standardization"] is False
    assert params["featuresCols"] == ["shop", "age.years", "since"]
    assert run(predict, *predict_flags(tmp_path, tmp_path / "scored.csv")) == 0
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert roc_auc_score(scored["status"], scored["probability_2"]) > 0.7


def test_the_model_scores_raw_columns(spark, trained):
    rows = spark.createDataFrame([(30.0, "10"), (30.0, "20")], ["age.years", "shop"])
    rows = rows.selectExpr("*", "date'2024-01-31' as since")
    scored = PipelineModel.load(str(trained / "out/model")).transform(rows)
    assert [row.prediction for row in scored.collect()] == [2, 1]


def test_a_failed_fit_leaves_the_earlier_model(trained, monkeypatch, capsys):
    def fail(*_):
        raise FitError("Spark gave up")

    before = sorted((trained / "out").rglob("*"))
    monkeypatch.setattr(HistBoostClassifier, "fit", fail)
    assert run(train, *train_flags(trained), "--overwrite") == 1
    assert capsys.readouterr().err == "error: Spark gave up\n"
    assert sorted((trained / "out").rglob("*")) == before


def test_a_fault_in_the_report_does_not_cost_the_model(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "Baseline", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(train, *train_flags(trained), "--output", tmp_path)
    assert metrics_of(tmp_path)["test"]["auc"] > 0.8
    assert "the report lacks the test" in text_of((tmp_path / "report.html").read_text())
    assert PipelineModel.load(str(tmp_path / "model")).stages


def test_wrong_calls_stop_before_any_data_is_read(trained, capsys):
    scoring = predict_flags(trained, trained / "new")
    for job, flags, message in [
        (train, train_flags(trained), "pass --overwrite"),
        (train, [*train_flags(trained), "--set", "maxLeafs=3"], "maxLeaves"),
        (predict, [*scoring, "--output", trained / "train.csv"], "not written by the predict"),
        (predict, [*scoring, "--output", trained, "--overwrite"], "holds what the job reads"),
        (predict, [*scoring, "--model", trained / "out"], "Did you mean"),
    ]:
        assert run(job, *flags) == 2
        printed = capsys.readouterr()
        assert message in printed.err
        assert not printed.out


def test_regression_on_libsvm(spark, tmp_path, capsys):
    (tmp_path / "train").write_text("".join(f"{i % 3}.5 {i % 3 + 1}:1\n" for i in range(300)))
    (tmp_path / "new").write_text("0 3:1 9:1\n")
    flags = ["--data", tmp_path / "train", "--output", tmp_path, *QUICK, "--set", "stepSize=1"]
    assert run(train, *flags) == 0
    assert "training 5/5" in capsys.readouterr().out
    metrics = metrics_of(tmp_path)
    assert metrics["rows"] == {"train": 240, "test": 60, "skipped": 0}
    assert metrics["test"]["rmse"] < 1e-3
    flags = ["--model", tmp_path / "model", "--data", tmp_path / "new"]
    assert run(predict, *flags, "--output", tmp_path / "scored") == 0
    assert spark.read.parquet(str(tmp_path / "scored")).head().prediction == pytest.approx(2.5)


def test_parquet_vectors_of_another_width_are_refused(spark, tmp_path, capsys):
    rows = spark.range(200).selectExpr("id % 2 = 0 as even", "array(id % 2, id) as values")
    rows.write.parquet(str(tmp_path / "train"))
    rows.selectExpr("array(1) as values").write.parquet(str(tmp_path / "new"))
    flags = ["--data", tmp_path / "train", "--label", "even", "--output", tmp_path, *QUICK]
    assert run(train, *flags) == 0
    flags = ["--model", tmp_path / "model", "--output", tmp_path / "scored.csv", "--data"]
    assert run(predict, *flags, tmp_path / "new") == 2
    assert "has 2 features, but 'values' has 1" in capsys.readouterr().err
    assert run(predict, *flags, tmp_path / "train") == 0
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert scored.predictedLabel.equals(scored.even)
    assert (scored.probability_true > 0.5).equals(scored.even)


def test_faulty_test_rows_fail_the_job_but_do_not_cost_the_model(spark, tmp_path, capsys):
    for name, values in (("train", "array(id % 2, id)"), ("test", "array(id)")):
        rows = spark.range(200).selectExpr("id % 2 = 0 as even", f"{values} as values")
        rows.write.parquet(str(tmp_path / name))
    flags = ["--data", tmp_path / "train", "--test", tmp_path / "test", "--label", "even"]
    assert run(train, *flags, "--output", tmp_path, "--refit", *QUICK) == 2
    assert re.fullmatch("error: no test metrics: .*has 2 features.*\n", capsys.readouterr().err)
    assert (metrics_of(tmp_path)["test"], metrics_of(tmp_path)["refitted"]) == ({}, False)
    assert (tmp_path / "report.html").read_text().count("has 2 features, but") == 1
    assert PipelineModel.load(str(tmp_path / "model")).stages


@pytest.mark.parametrize(
    ("data", "test", "label", "metric", "least"),
    [
        ("heart_scale/heart_scale.gz", None, "label", "auc", 0.8),
        ("sparse_text/small_train.dat.gz", "sparse_text/small_test.dat.gz", "label", "auc", 0.95),
        ("letter/letter-recognition.data.gz", None, "Letter", "accuracy", 0.85),
        ("california_housing/housing.csv.gz", None, "median_house_value", "r2", 0.7),
        (
            "california_housing/housing.csv.gz",
            None,
            "(median_house_value > 2e5)::int - 0.5",
            "auc",
            0.9,
        ),
    ],
)
def test_public_data(spark, public_data, tmp_path, data, test, label, metric, least):
    flags = ["--data", public_data / data, "--label", label, "--output", tmp_path]
    flags += ["--test", public_data / test] if test else []
    assert run(train, *flags, "--set", "maxIter=25") == 0
    assert metrics_of(tmp_path)["test"][metric] > least


def submit(script, *argv, code=0):
    return processes.run("spark-submit", "--master", "local[2]", f"jobs/{script}", *argv, code=code)


def test_spark_submit(public_data, tmp_path):
    titanic = public_data / "titanic"
    flags = ["--data", titanic / "train.csv.gz", "--label", "Survived", "--output", tmp_path]
    submit("train.py", *flags, "--drop", "PassengerId,Name", *QUICK)
    assert metrics_of(tmp_path)["test"]["auc"] > 0.8

    flags = ["--model", tmp_path / "model", "--output", tmp_path / "scored", "--data"]
    refusal = submit("predict.py", *flags, public_data / "california_housing", code=2)
    assert "lacks columns that training used: 'Pclass'" in refusal
    assert "Traceback" not in refusal

    submit("predict.py", *flags, titanic / "test.csv.gz")
    scored = pd.read_parquet(tmp_path / "scored", columns=["PassengerId", "prediction"])
    assert list(scored.PassengerId) == list(range(892, 1310))
    assert set(scored.prediction) == {0, 1}


@pytest.mark.parametrize(
    ("flags", "metric", "least"),
    [
        (
            "--data adult/adult.data.gz --test adult/adult.test.gz --label \"rtrim('.', _c14)\"",
            "auc",
            0.9,
        ),
        ("--data agaricus/agaricus.txt.train.gz --test agaricus/*.test.gz", "auc", 0.99),
        ("--data higgs_sample/binary.train.gz --label _c0", "auc", 0.72),
        (
            "--data lgbm_lambdarank/rank.train.gz --test lgbm_lambdarank/rank.test.gz "
            "--task ranking",
            "ndcg@10",
            0.7,
        ),
        (
            "--data bike_sharing/hour.csv.gz --label cnt --drop casual,registered,instant "
            "--date-format M/d/yy --set lossType=poisson --validation-time dteday",
            "r2",
            0.6,
        ),
        (
            "--data veterans --label Survival_label_lower_bound --drop Survival_label_upper_bound",
            "mae",
            0,
        ),
    ],
)
def test_public_data_with_flags(spark, public_data, tmp_path, flags, metric, least):
    flags = re.sub("(--data|--test) ", rf"\1 {public_data}/", flags)
    assert run(train, *shlex.split(flags), "--output", tmp_path, "--set", "maxIter=25") == 0
    assert metrics_of(tmp_path)["test"][metric] > least


def test_the_flights_are_tested_on_their_last_weeks(spark, public_data, tmp_path):
    flights = pd.read_csv(public_data / "flights/flights.csv.gz", dtype=str, keep_default_na=False)
    flights[::4].to_csv(data := tmp_path / "flights.csv", index=False)
    flags = ["--data", data, "--label", "arr_delay > 15", "--output", tmp_path]
    flags += ["--drop", "dep_time,dep_delay,arr_time,air_time", "--no-refit"]
    assert run(train, *flags, "--set", "maxIter=25") == 0
    metrics = metrics_of(tmp_path)
    assert metrics["testRows"]["from"].startswith("2013-10-19")
    assert 0.58 < metrics["test"]["auc"] < 0.68  # a random fifth gives over 0.7
    assert not metrics["refitted"]


def test_a_dry_run_leaves_the_config_that_repeats_a_grid_search(trained, tmp_path, capsys):
    (tmp_path / "job.toml").write_text("folds = 2\n[grid]\nmaxDepth = [1, 3]\n")
    flags = [*train_flags(trained), "--output", tmp_path / "a", "--config", tmp_path / "job.toml"]
    assert run(train, *flags, "--validation-fraction", "0.1", "--dry-run") == 0
    assert "separated by commas, with a header" in capsys.readouterr().out
    assert sorted(os.listdir(tmp_path / "a")) == [".resolved.toml.written", "resolved.toml"]
    assert run(train, "--config", tmp_path / "a/resolved.toml") == 0
    assert run(train, "--config", tmp_path / "a/resolved.toml", "--output", tmp_path / "b") == 0
    first, again = metrics_of(tmp_path / "a"), metrics_of(tmp_path / "b")
    assert first["crossValidation"]["best"] == {"maxDepth": 3}
    for key in ("rows", "test", "validation", "crossValidation", "params"):
        assert first[key] == again[key]


def test_a_csv_of_many_columns_does_not_swamp_the_planner(spark, tmp_path, capsys):
    rows = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 40))).add_prefix("x")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--data", tmp_path / "rows.csv", "--label", "x0", "--output", tmp_path, "--dry-run"]
    assert run(train, *flags) == 0
    assert "and 19 more" in capsys.readouterr().out


def test_names_stay_text_in_the_report(spark, tmp_path):
    name, status = '<script>"a"&', {1: "<b>stays", 2: "</svg><img src=x>"}
    rows = customers(400, seed=0).rename(columns={"shop": name}).replace({"status": status})
    rows.to_csv(tmp_path / "train.csv", index=False)
    assert run(train, *train_flags(tmp_path)) == 0
    page = (tmp_path / "out/report.html").read_text()
    assert not re.search("<(script|b>stays|img|link)|https?:", page)
    assert all(one in text_of(page) for one in (name, *status.values()))


def test_other_letter_case_and_column_order_score_alike(trained, tmp_path):
    rows = customers(50, seed=2)
    rows.to_csv(tmp_path / "clean.csv", index=False)
    untidy = rows.assign(shop=rows.shop.str.lower()).rename(columns=str.upper).iloc[:, ::-1]
    untidy.to_json(tmp_path / "untidy.json", orient="records", lines=True)
    for name in ("clean.csv", "untidy.json"):
        flags = predict_flags(trained, tmp_path / f"{name}.csv")
        assert run(predict, *flags, "--data", tmp_path / name) == 0
    clean, other = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("clean.csv", "untidy.json"))
    assert clean.probability_2.equals(other.probability_2)
    assert other.shop.equals(untidy.SHOP)


def test_inspect(trained, capsys):
    saved = processes.ROOT / "tests/ml/saved/format-1/logistic"
    assert run(inspecting, trained / "out/model", "--trees") == run(inspecting, saved) == 0
    printed = capsys.readouterr().out
    for words in ("numTrees=5", "As text: shop", "maxIter=5", "Tree 4", "Largest coefficients"):
        assert words in printed


def test_a_job_leaves_the_log_of_a_session_that_it_did_not_start(spark):
    spark.sparkContext.setLogLevel("FATAL")
    try:
        start_spark("train")
        assert (
            spark._jvm.org.apache.log4j.LogManager.getRootLogger().getLevel().toString() == "FATAL"
        )
    finally:
        spark.sparkContext.setLogLevel("OFF")
