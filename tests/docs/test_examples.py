"""Runs the code in the docs. Each page starts from the tutorial's rows and the README's model."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel

from spark_hist_boost.cli import inspecting, predict, train
from spark_hist_boost.cli.options import parse_train_options
from tests.processes import ROOT

pytestmark = pytest.mark.slow


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_page(page, names):
    names = dict(names)
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    return names


@pytest.fixture(scope="module")
def tutorial(working_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    with working_in(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/store.db")
        yield run_page("docs/tutorial.md", {})


@pytest.fixture(scope="module")
def readme(tutorial):
    return run_page("README.md", tutorial)


def test_the_tutorial_learns_something(tutorial):
    assert tutorial["evaluator"].evaluate(tutorial["model"].transform(tutorial["test"])) > 0.6


@pytest.mark.parametrize("page", ["estimators", "logistic-regression", "faults"])
def test_a_page_fits_its_own_model(readme, page):
    assert run_page(f"docs/{page}.md", readme)["model"] is not readme["model"]


def test_the_chosen_params_give_the_same_trees(spark):
    names = run_page("docs/automatic.md", {"spark": spark})
    assert names["again"].treesToPandas().equals(names["model"].treesToPandas())


def test_the_forecast_holds_its_labels_and_the_quantiles_spread(spark, capsys):
    model = run_page("docs/forecasting.md", {"spark": spark})["model"]
    assert float(capsys.readouterr().out.split()[0]) == pytest.approx(0.8, abs=0.06)
    low, middle, high = model.predictQuantiles([10])
    assert low < middle < high


def test_the_exact_estimators_can_be_made():
    run_page("docs/exact-splits.md", {})


def test_the_custom_loss_trains(readme):
    estimator = run_page("docs/learning.md", readme)["estimator"]
    estimator.setParams(featuresCols=["dep_delay"], labelCol="arr_delay", maxIter=3)
    assert len(estimator.fit(readme["train"]).metricHistory["miss"]) == 4


def test_the_callback_stops_a_fit_and_optuna_prunes_trials(readme):
    names = run_page("docs/callbacks.md", readme)
    *_, before, last = names["model"].summary.objectiveHistory
    assert before >= 0.52 > last
    assert {trial.state.name for trial in names["study"].trials} == {"COMPLETE", "PRUNED"}
    assert min(names["best"].metricHistory["logloss"]) == names["study"].best_value


def test_the_exported_model_scores_as_ours(readme):
    flights = pd.read_csv("flights.csv", nrows=200)
    names = run_page("docs/exchange.md", readme)
    expected = names["model"].scoreLocal(flights)["probability"][:, 1]
    np.testing.assert_allclose(names["in_lightgbm"].predict(names["given"]), expected, atol=1e-9)


def test_a_model_is_loaded_cut_and_saved_locally(readme):
    model = run_page("docs/models.md", readme)["model"]
    assert type(model).loadLocal("small-model").getNumTrees == 10 < model.getNumTrees


def test_late_flights_are_explained_by_their_hour(readme, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = run_page("docs/explaining.md", readme)
    assert names["importance"].featureName[0] == "hour"
    assert names["by_hour"].probability.iloc[-3] > names["by_hour"].probability.iloc[0]
    assert names["explanation"].shape == (200, 3)


def test_mlflow_gives_the_pipeline_back_in_both_flavours(readme):
    names = run_page("docs/cluster.md", readme)
    expected = names["pipeline"].transform(readme["test"]).select("probability", "prediction")
    assert names["scored"].select(expected.columns).collect() == expected.collect()
    assert list(names["served"]) == [row.prediction for row in expected.head(3)]


def test_every_way_of_serving_scores_as_ours(readme):
    names = run_page("docs/serving.md", readme)
    expected = readme["model"].scoreLocal(names["rows"])["probability"]
    assert names["served"].probability.tolist() == expected.tolist()
    np.testing.assert_allclose(names["probability"], expected)

    flavour = names["spark_hist_boost"].mlflow
    with names["mlflow"].start_run():
        uri = flavour.log_model(PipelineModel([readme["model"]])).model_uri
    np.testing.assert_equal(flavour.load_model(uri).score(names["rows"])["probability"], expected)


def test_the_jobs_commands(tutorial):
    shutil.copy("flights.csv", "new.csv")
    jobs = {"train": train, "predict": predict, "inspect": inspecting}
    for command in blocks("docs/jobs.md", "sh")[0].replace("\\\n", "").splitlines():
        _, name, *flags = shlex.split(command)
        assert jobs[name].main(flags) == 0
    metrics = json.loads(Path("late/metrics.json").read_text())
    assert (metrics["testRows"]["column"], metrics["refitted"]) == ("time_hour", True)
    assert 0.55 < metrics["test"]["auc"] < 0.68
    assert len(pd.read_csv("scored.csv")) == 28_065
    Path("grid.toml").write_text(*blocks("docs/jobs.md", "toml"))
    assert list(parse_train_options(["--config", "grid.toml"]).grid) == ["maxLeaves", "regLambda"]
