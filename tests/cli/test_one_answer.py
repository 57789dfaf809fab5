"""The train job's model scores its own file alike in the predict job and from pandas."""

import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from spark_hist_boost import HistBoostRegressionModel
from spark_hist_boost.cli import predict, train
from spark_hist_boost.cli.columns import Kind
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import Layout, ReadRequest
from tests.frames import in_zone
from tests.ml.test_saved_schema import ROWS, SAVED, recorded

pytestmark = pytest.mark.slow


def run(job, **flags):
    return job.main([str(part) for name, value in flags.items() for part in (f"--{name}", value)])


def untidy_rows():
    """Each column moves the label, and pandas gives it another type or value than the jobs do."""
    random = np.random.default_rng(0)
    columns = {
        "moment": ["2024-06-01 08:00", "2024-06-01 09:00", "?"],
        "day": ["01/02/2024", "13/01/2024", "02/01/2024"],
        "clock": ["08.00.00", "18.00.00", "09.30.00"],
        "price": ["1,5", "1.234,5", "?"],
        "depth": ["-999", "-999.0", "4"],
        "shop": [" us", "US", " de "],
        "code": ["007", "012", "100"],
    }
    picks = random.integers(0, 3, (len(columns), 400))
    listed = zip(columns.items(), picks, strict=True)
    rows = pd.DataFrame({name: np.take(cells, pick) for (name, cells), pick in listed})
    return rows.assign(y=picks.sum(axis=0) + random.random(400))


def test_pandas_reading_of_the_file_gets_the_predict_jobs_scores(spark, tmp_path):
    data, model, scored = (tmp_path / name for name in ("rows.csv", "out/model", "scored.csv"))
    untidy_rows().to_csv(data, sep=";", index=False)
    flags = {"label": "y", "missing": "?,-999", "set": "categoricalFeatures=code"}
    assert run(train, data=data, output=model.parent, **flags) == 0
    assert run(predict, model=model, data=data, output=scored) == 0
    expected = pd.read_csv(scored, float_precision="round_trip").prediction
    loaded = HistBoostRegressionModel.loadLocal(model)
    assert set(loaded.importancesToPandas().featureName) == set(untidy_rows()) - {"y"}
    assert loaded.treesToPandas().query("featureName == 'depth' and threshold < 4").empty
    for options in {}, {"dtype": str}, {"decimal": ",", "na_values": "?"}:
        rows = pd.read_csv(data, sep=";", **options)
        np.testing.assert_array_equal(loaded.scoreLocal(rows)["prediction"], expected)


def test_the_predict_job_matches_letter_case_for_a_model_in_format_1(spark, tmp_path):
    data, scored = tmp_path / "rows.csv", tmp_path / "scored.csv"
    model = Path(__file__).parent / "saved/format-1/model"
    data.write_text("shop,age\n" + "".join(f"{shop},30\n" for shop in "ABCabc"))
    assert run(predict, model=model, data=data, output=scored) == 0
    scores = pd.read_csv(scored).filter(like="probability").iloc[:, -1].tolist()
    assert scores[:3] == scores[3:]
    assert len(set(scores)) > 1


def test_text_without_a_zone_is_in_the_sessions(spark, tmp_path):
    data = tmp_path / "rows.csv"
    data.write_text("day,moment\n2024-06-01,2024-06-01 09:00\n2024-06-02,2024-06-01T00:00Z\n")
    with in_zone(spark, "Asia/Tokyo"):
        rows = read_table(ReadRequest(spark, str(data))).rows
        found = rows.selectExpr("day", "unix_seconds(moment)").collect()
    assert found == [(date(2024, 6, day), 1717200000) for day in (1, 2)]


def test_the_predict_job_reads_times_in_the_zone_of_training(spark, tmp_path):
    data, model, scored = (tmp_path / name for name in ("rows.csv", "model", "scored.csv"))
    shutil.copytree(SAVED / "format-2" / "times", model)
    kinds = {"moment": Kind.TIME, "colour": Kind.TEXT, "code": Kind.NUMBER}
    (model / "input.json").write_text(Layout(kinds).to_json())
    ROWS.to_csv(data, index=False)
    with in_zone(spark, "UTC"):
        assert run(predict, model=model, data=data, output=scored) == 0
    assert pd.read_csv(scored, float_precision="round_trip").prediction.tolist() == recorded(2)
