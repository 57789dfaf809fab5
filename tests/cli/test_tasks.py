"""Quantiles, intervals, several targets and survival, from the flags to the files."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import VectorAssembler
from sklearn.metrics import mean_pinball_loss, roc_auc_score

from spark_hist_boost import InputError
from spark_hist_boost.cli import predict, train
from spark_hist_boost.cli.columns import split_expressions
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.cli.labels import choose_task, resolve_label
from spark_hist_boost.cli.options import parse_train_options
from spark_hist_boost.cli.preparing import prepare_data
from tests.cli.calls import options, run

QUICK = "--set maxIter=8 --set stepSize=0.5 --set maxLeaves=4"


def shops(rows, seed):
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, rows))
    lifetime, watched = np.exp(x + random.normal(0, 0.7, rows)), random.uniform(0, 4, rows)
    amounts = {
        "net sales": 100 * x + random.normal(0, 60, rows),
        "units": z + random.normal(size=rows),
    }
    status = np.where(lifetime < watched, "left", "active")
    return pd.DataFrame(
        {"x": x, "z": z, **amounts, "years": lifetime.clip(0, watched), "status": status}
    )


@pytest.fixture(scope="module")
def files(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = shops(3000, seed=0)
    rows.loc[:2, "units"], rows.loc[:4, "status"] = np.nan, None
    rows.to_parquet(folder / "train.parquet")
    shops(3000, seed=1).to_parquet(folder / "test.parquet")
    return folder


@pytest.fixture
def train_and_predict(spark, files, tmp_path):
    """Return metrics.json and the predictions of the test rows, after checking resolved.toml."""

    def both(flags, output="scored.csv"):
        paths = ["--data", files / "train.parquet", "--test", files / "test.parquet"]
        assert run(train, *paths, "--output", tmp_path, *shlex.split(f"{QUICK} {flags}")) == 0
        again = parse_train_options(["--config", str(tmp_path / "resolved.toml")])
        tested = json.loads((tmp_path / "metrics.json").read_text())
        with prepare_data(spark, again) as data:
            assert train._param_values(train.make_estimator(data)) == tested["params"]
        scoring = ["--model", tmp_path / "model", "--data", files / "test.parquet"]
        assert run(predict, *scoring, "--output", tmp_path / output) == 0
        read = pd.read_csv if output.endswith(".csv") else pd.read_parquet
        return tested, read(tmp_path / output)

    return both


@pytest.mark.slow
def test_quantiles_and_an_interval_by_dart(train_and_predict):
    metrics, scored = train_and_predict(
        "--label 'net sales' --set lossType=quantile --set quantileProbabilities=0.1,0.5,0.9 "
        "--set coverage=0.8 --set boostingType=dart"
    )
    sales, levels = scored["net sales"], (0.1, 0.5, 0.9)
    losses = [mean_pinball_loss(sales, scored[f"quantiles_{p}"], alpha=p) for p in levels]
    covered = sales.between(scored["interval_low"], scored["interval_high"]).mean()
    assert list(metrics["test"]) == ["quantile", "rmse", "mae", "r2", "coverage"]
    assert metrics["test"]["quantile"] == pytest.approx(np.mean(losses))
    assert metrics["test"]["coverage"] == pytest.approx(covered)
    assert covered == pytest.approx(0.8, abs=0.05)


@pytest.mark.slow
def test_several_targets(train_and_predict):
    metrics, scored = train_and_predict("--label 'net sales,UNITS'", output="scored")
    assert metrics["targets"] == ["net sales", "units"]
    assert metrics["rows"] == {"train": 2997, "test": 3000, "skipped": 3}
    assert list(scored.columns[-2:]) == ["prediction_net sales", "prediction_units"]
    errors = np.abs(scored[["net sales", "units"]].to_numpy() - scored.iloc[:, -2:]).mean()
    assert [one["mae"] for one in metrics["testByTarget"].values()] == pytest.approx(list(errors))
    assert metrics["test"]["mae"] == pytest.approx(errors.mean())
    assert metrics["test"]["r2"] > 0.4


@pytest.mark.slow
def test_several_labels(train_and_predict):
    metrics, scored = train_and_predict("""--label "units > 0, status in ('left', 'lost')" """)
    assert (metrics["task"], list(metrics["leftOut"])) == ("classification", ["units", "status"])
    truths = scored["units"] > 0, scored["status"] == "left"
    for truth, (name, found) in zip(truths, metrics["testByTarget"].items(), strict=True):
        assert found["auc"] == pytest.approx(roc_auc_score(truth, scored[f"probability_{name}"]))
        assert found["accuracy"] == pytest.approx((truth == scored[f"prediction_{name}"]).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ("--set quantileProbabilities=0.9", ["prediction", "quantiles_0.9"]),
        ("--set lossType=cox --validation-fraction 0.2 --refit", ["prediction"]),
    ],
)
def test_survival(train_and_predict, flags, added):
    metrics, scored = train_and_predict(f"""--label years --event "status = 'left'" {flags}""")
    assert list(scored.columns[6:]) == added
    assert metrics["params"]["featuresCols"] == ["x", "z", "net sales", "units"]
    assert (metrics["task"], metrics["rows"]["skipped"]) == ("survival", 5)
    assert metrics["refitted"] == ("--refit" in flags)
    years, later = scored["years"].to_numpy(), scored["prediction"].to_numpy()
    later = -later if "cox" in flags else later
    comparable = (years[:, None] < years) & (scored["status"] == "left").to_numpy()[:, None]
    concordance = (np.sign(later - later[:, None])[comparable].mean() + 1) / 2
    tolerance = 0.02 if metrics["refitted"] else 1e-9  # A refit saves another model.
    assert metrics["test"] == {"concordance": pytest.approx(concordance, abs=tolerance)}
    assert concordance > 0.75


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label x,X", "a target more than once"),
        ("--label x,status", "'status' holds text, not numbers or booleans"),
        ("--label x,z --task classification", "must each be 0 or 1"),
        ("--label 'if(x > 0, array(x), array(x, z))'", "same targets, but rows have 1, 2"),
        ("--label years --event status", "A condition will do"),
        ("--label years --event 'int(x > 0) + 1'", "but a row has 2"),
        ("--label years --event 'x > 9'", "no row has an event"),
        ("--label z --event 'x > 0'", "cannot be negative"),
        ("--label x,z --event 'x > 0'", "one time as its label"),
    ],
)
def test_unusable_labels(spark, files, flags, message):
    def task():
        label = resolve_label(table, chosen.label, chosen.event)
        return choose_task(table.rows.select(label.columns), label, chosen.task)

    chosen, table = options(flags), Table(spark.read.parquet(f"{files}/test.parquet"), "parquet")
    with pytest.raises(InputError, match=message):
        task()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label x,unts", "Did you mean 'units'"),
        ("--label years --event 'z > 0' --set featuresCols=x,z", "'z' cannot be a feature"),
        ("--label years --set censorCol=z --set featuresCols=x,z", "'z' cannot be a feature"),
    ],
)
def test_wrong_columns(spark, files, flags, message):
    chosen = options(flags, files / "test.parquet")
    with pytest.raises(InputError, match=message), prepare_data(spark, chosen):
        pass


@pytest.mark.slow
def test_a_vector_of_targets_keeps_its_names_and_its_duplicates_together(spark, tmp_path):
    rows = spark.range(600).selectExpr("id % 3 shop", "sin(id % 300) a", "id % 300 % 3 * 2.0 b")
    rows = rows.selectExpr("*", "date'2024-01-01' + int(shop) as day")
    assembled = VectorAssembler(inputCols=["a", "b"], outputCol="y").transform(rows)
    assembled.drop("a", "b").write.parquet(str(tmp_path / "rows"))
    chosen = options("--label y --drop day --test-time none", tmp_path / "rows")
    with prepare_data(spark, chosen) as data:
        assert (data.task.name, data.task.targets) == ("regression", ["a", "b"])
        assert data.test.select("y").intersect(data.train.select("y")).isEmpty()
        assert [warning.split(", and")[0] for warning in data.warnings] == [
            "'shop' alone explains 100% of 'b'"
        ]
        assert data.time_column == "day"
        assert "day" in data.test.columns


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task survival", "needs --event"),
        ("--event a --task regression", "makes the task survival"),
        ("--event a --set censorCol=b", "in one way"),
        ("--event a --algorithm logistic", "the task is survival"),
        ("--event a --set lossType=poisson", "'aft', 'cox'"),
        ("--set coverage=90", "coverage must be"),
        (
            "--set lossType=quantile --set quantileProbabilities=0.9,0.1",
            "quantileProbabilities must",
        ),
    ],
)
def test_wrong_flags_need_no_data(flags, message):
    with pytest.raises(InputError, match=message):
        train._check_params(options(flags))


def test_labels_are_split_at_commas_outside_quotes_and_brackets():
    parts = ["if(a, b[0], c)", "d = 'it\\'s, (so'", "`e,f`", "net sales"]
    assert split_expressions(" , ".join(parts), []) == parts
    assert split_expressions("Price, net", ["price, net"]) == ["Price, net"]


def test_a_config_may_list_the_labels(tmp_path):
    (tmp_path / "job.toml").write_text('label = ["a", "b > 0"]')
    assert options(f"--config {tmp_path}/job.toml").label == "a,b > 0"
