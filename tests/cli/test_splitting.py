"""The test rows are chosen so that the train job's score is one that new rows would give."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import PipelineModel

from spark_hist_boost import HistBoostRegressor, InputError
from spark_hist_boost.cli import splitting, train
from spark_hist_boost.cli.columns import column
from spark_hist_boost.cli.holdout import add_split_keys
from spark_hist_boost.cli.options import parse_train_options
from spark_hist_boost.cli.preparing import prepare_data
from spark_hist_boost.cli.splitting import split
from tests.cli.calls import options

pytestmark = pytest.mark.slow

DAY = "date_add(date'2024-01-01', int(id / 10))"


def sides(spark, columns, flags="", times=("day",)):
    """The first and last id of each role among 1,000 rows, and how the test rows were chosen."""
    values = {"x": "hash(id) / 7", "y": "id % 2", "day": DAY, "mark": "false"} | columns
    rows = spark.range(0, 1000, 1, 1).selectExpr("id", *(f"{v} as {k}" for k, v in values.items()))
    chosen = options(flags)
    keyed = add_split_keys(rows, ["x"], "y", chosen.side_columns.get("group"))
    made = split(rows, keyed, list(times), column("mark"), chosen, classes="y")
    ids = keyed.rows.select("id", made.role.alias("role")).toPandas().groupby("role").id
    return {role: (group.min(), group.max()) for role, group in ids}, made.test_rows


def test_the_latest_fifth_is_tested_and_the_next_latest_validate(spark):
    roles, how = sides(spark, {}, "--validation-time day")
    assert roles == {"train": (0, 639), "validation": (640, 799), "test": (800, 999)}
    assert how == {"by": "time", "column": "day", "from": "2024-03-21"}


@pytest.mark.parametrize("day", ["int(id / 100)", "id", "greatest(id, 500)"])
def test_the_cut_holds_where_times_are_too_many_to_collect(spark, monkeypatch, day):
    monkeypatch.setattr(splitting, "_MAX_TIMES_COLLECTED", 200)
    first, last = sides(spark, {"day": day}, "--test-time day")[0]["test"]
    assert (first, last) == (pytest.approx(800, abs=50), 999)


def test_ties_stay_together_and_rows_without_a_time_are_not_tested(spark):
    day = "case when id >= 990 then double('nan') when id < 980 then int(id / 350) end"
    roles, _ = sides(spark, {"day": day}, "--test-time day")
    assert roles == {"train": (0, 999), "test": (700, 979)}


def test_a_time_that_sets_no_rows_apart_is_passed_over_unless_it_is_named(spark):
    columns = {"same": "date'2024-01-01'", "rare": f"if(id % 10 = 0, {DAY}, null)"}
    assert sides(spark, columns, times=["same", "rare", "day"])[1]["column"] == "day"
    with pytest.raises(InputError, match="'same' needs more values: pass --test-time none"):
        sides(spark, columns, "--test-time same")


def test_marked_validation_rows_are_not_all_taken_for_the_test(spark):
    roles, _ = sides(spark, {"mark": "id >= 900"}, "--validation-column mark")
    assert roles == {"train": (0, 899), "validation": (900, 949), "test": (950, 999)}


def test_a_query_across_the_cut_is_not_tested(spark):
    roles, _ = sides(spark, {"q": "int(id / 30)"}, "--set groupCol=q")
    assert roles == {"train": (0, 799), "overlapping": (800, 809), "test": (810, 999)}


@pytest.mark.parametrize(
    ("columns", "flags", "validated"),
    [
        ({}, "", (640, 799)),
        ({"q": "int(id / 30)"}, "--set groupCol=q", (660, 799)),
        ({}, "--set stepSize=0.1", None),
        ({}, "--set boostingType=rf", None),
        ({}, "--algorithm logistic", None),
        ({"q": "if(id < 750, id % 10, id)"}, "--set groupCol=q", None),  # Too few are new.
        ({"day": "int(id >= 800)"}, "", None),
        ({"y": "if(id = 700, 2, id % 2)"}, "", None),  # No class may be lost to training.
        ({"y": "if(id between 640 and 799, 0, id % 2)"}, "", None),
    ],
)
def test_automatic_mode_validates_on_the_latest_rows(spark, monkeypatch, columns, flags, validated):
    monkeypatch.setattr(splitting, "_MIN_VALIDATED", 100)
    roles, how = sides(spark, columns, flags)
    assert (roles.get("validation"), how["by"]) == (validated, "time")


def test_a_time_that_only_tells_duplicates_apart_is_passed_over(spark):
    assert sides(spark, {"x": "hash(id % 200) / 7"})[1] == {"by": "content"}


def test_a_series_for_each_shop_is_tested_on_its_future(spark):
    roles, _ = sides(spark, {"x": "hash(id % 200) / 7", "y": "hash(id) % 2"})
    assert roles == {"train": (0, 799), "test": (800, 999)}


def test_dropped_dates_that_cannot_be_read_are_not_passed_over_in_silence(spark, tmp_path, capsys):
    lines = "".join(f"2024-02-{n % 30 + 1:02},{n / 7},{n % 2}\n" for n in range(60))
    (tmp_path / "rows.csv").write_text(f"day,x,y\n{lines}")
    flags = f"--data {tmp_path}/rows.csv --label y --drop day"
    with prepare_data(spark, options(flags)):
        assert "Not testing by day" in capsys.readouterr().out
    named = options(f"{flags} --test-time day")
    with pytest.raises(InputError, match="2024-02-30"), prepare_data(spark, named):
        pass


def test_no_test_row_is_a_training_row_with_a_later_stamp(spark, tmp_path):
    originals = pd.DataFrame({"x": np.arange(500) / 7, "y": np.arange(500) % 2})
    rows = pd.concat([originals, originals[:50]], ignore_index=True)
    rows.assign(seen=pd.date_range("2024", periods=550).date).to_parquet(tmp_path / "rows")
    with prepare_data(spark, options(f"--data {tmp_path}/rows --label y")) as data:
        assert data.row_counts == {"train": 440, "test": 60, "overlapping": 50, "skipped": 0}
        assert not data.warnings  # the test rows are later than the others by design


def test_dates_that_parquet_stores_as_text_are_tested_by_time(spark, tmp_path):
    days = pd.date_range("2024", periods=100).strftime("%Y-%m-%d")
    rows = pd.DataFrame({"due": [*days[1:], "2024-02-30"], "day": days, "x": np.arange(100) / 7})
    rows.assign(y=np.arange(100) % 2).to_parquet(tmp_path / "rows")
    flags = f"--data {tmp_path}/rows --label y"
    with prepare_data(spark, options(flags)) as data:
        assert data.test_rows == {"by": "time", "column": "day", "from": "2024-03-21 00:00:00"}
        assert data.test.agg({"x": "min"}).head()[0] == 80 / 7
    named = options(f"{flags} --test-time due")
    with pytest.raises(InputError, match="'2024-02-30'"), prepare_data(spark, named):
        pass


def run(folder, rows, flags):
    rows.to_parquet(folder / "rows.parquet")
    paths = ["--data", str(folder / "rows.parquet"), "--output", str(folder)]
    assert train.main([*paths, "--label", "y", *shlex.split(flags)]) == 0
    return json.loads((folder / "metrics.json").read_text())


def test_coin_flips_score_as_chance_despite_duplicates_and_a_telling_id(spark, tmp_path, capsys):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(1000, 5))).add_prefix("x")
    rows = pd.concat([rows.assign(y=random.integers(2, size=1000))] * 5)
    rows = rows.sort_values("y", ignore_index=True).reset_index(names="id")
    metrics = run(tmp_path, rows, "--set maxIter=20 --set stepSize=0.5")
    assert metrics["test"]["auc"] == pytest.approx(0.5, abs=0.1)
    assert (metrics["testRows"], metrics["refitted"]) == ({"by": "content"}, False)
    assert "pass --keep id): id" in capsys.readouterr().out


def test_a_drifting_label_is_tested_on_later_days_and_then_refitted(spark, tmp_path):
    days = np.arange(1000) // 10
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).date
    rows = pd.DataFrame({"day": dates, "x": np.arange(1000) % 3, "y": days + 0.5})
    flags = "--validation-time day --set maxIter=8 --set stepSize=1 --set earlyStoppingRounds=2"
    metrics = run(tmp_path, rows, flags)
    assert metrics["test"]["mae"] > 25  # from day 63 to the middle of days 80 to 99
    assert metrics["refitted"]
    page = (tmp_path / "report.html").read_text()
    assert all(x in page for x in ("from 2024-03-21.", "The saved model was then refitted"))
    (model,) = PipelineModel.load(str(tmp_path / "model")).stages
    assert model.treesToPandas().tree.nunique() == metrics["validation"]["bestIteration"]
    assert model.scoreLocal(rows.tail(1))["prediction"][0] > 95
    repeated = parse_train_options(["--config", str(tmp_path / "resolved.toml")])
    assert (repeated.test_time, repeated.set["maxIter"]) == ("day", 8)


def test_the_default_does_not_learn_the_luck_of_each_day(spark, tmp_path):
    random, days = np.random.default_rng(0), np.arange(8000) // 80
    luck, x = random.normal(size=100), random.normal(size=8000)
    luck[[63, 79]] = 3  # A tree takes the last day that it saw for all later ones.
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).date
    rows = pd.DataFrame({"day": dates, "x": x, "y": x + luck[days] + random.normal(size=8000)})
    metrics = run(tmp_path, rows, "")
    assert metrics["rows"] == {"train": 5120, "validation": 1280, "test": 1600, "skipped": 0}
    assert metrics["test"]["rmse"] < metrics["baseline"]["rmse"]
    on_folds = HistBoostRegressor(featuresCols=["day", "x"], labelCol="y").fit(
        spark.read.parquet(str(tmp_path / "rows.parquet")).where("day < '2024-03-21'")
    )
    errors = on_folds.scoreLocal(rows[6400:])["prediction"] - rows.y[6400:].to_numpy()
    assert np.sqrt(np.mean(errors**2)) > metrics["baseline"]["rmse"]

    (saved,) = PipelineModel.load(str(tmp_path / "model")).stages
    assert metrics["refitted"]
    assert saved.getNumTrees == metrics["validation"]["bestIteration"]
    repeated = parse_train_options(["--config", str(tmp_path / "resolved.toml")])
    assert (repeated.validation_time, "maxIter" in repeated.set) == ("day", False)
    with prepare_data(spark, repeated) as data:
        assert data.row_counts == metrics["rows"]
