"""Each format version's input schema, and loading without Spark. No JVM is started."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pyspark.sql import Row

from spark_hist_boost import HistBoostRegressionModel, HistBoostRegressor, InputError
from tests.serving.test_loading import pipeline_of

SAVED = Path(__file__).parent / "saved"
# Both versions' `times` were trained on these columns, in a session in Tokyo.
ROWS = pd.DataFrame(
    {
        "moment": pd.date_range("2024-06-01", periods=12, freq="8h"),
        "colour": ["red", "green", "blue"] * 4,
        "code": [0, 1, 2, 3] * 3,
    }
)


def load(version):
    return HistBoostRegressionModel.loadLocal(SAVED / f"format-{version}" / "times")


def predictions(model, rows):
    return model.scoreLocal(rows)["prediction"].tolist()


def recorded(version):
    return json.loads((SAVED / f"format-{version}" / "times.json").read_text())


def test_format_1_knows_no_types_and_takes_times_as_utc_or_as_seconds():
    seconds = ROWS.moment.astype("int64") / 1e9
    for moments in ROWS.moment, ROWS.moment.dt.tz_localize("UTC"), seconds:
        assert predictions(load(1), ROWS.assign(moment=moments)) == recorded(1)


def test_format_1_keeps_its_exact_spelling():
    shouted, unknown = ROWS.assign(colour=ROWS.colour.str.upper()), ROWS.assign(colour="other")
    assert predictions(load(1), shouted) == predictions(load(1), unknown) != recorded(1)
    assert predictions(load(2), shouted) == recorded(2)


def test_rows_are_read_by_their_names_in_any_case_or_as_renamed():
    instants = [time.to_pydatetime() for time in ROWS.moment.dt.tz_localize("Asia/Tokyo")]
    # As collect() gives them: in the zone of this process, and without it.
    moments = [time.astimezone().replace(tzinfo=None) for time in instants]
    cells = list(zip(moments, ROWS.colour, ROWS.code, strict=True))
    shouted = [Row(CODE=code, COLOUR=colour, MOMENT=moment) for moment, colour, code in cells]
    renamed = [Row(n=code, c=colour, t=moment) for moment, colour, code in cells]
    for model, rows in (load(2), shouted), (load(2).setFeaturesCols(["t", "c", "n"]), renamed):
        assert predictions(model, rows) == list(map(model.predict, rows)) == recorded(2)


def test_a_series_or_a_named_tuple_is_read_by_its_names():
    model, turned = load(2), ROWS.iloc[:, ::-1]
    for rows in [row for _, row in turned.iterrows()], list(turned.itertuples(index=False)):
        assert predictions(model, rows) == list(map(model.predict, rows)) == recorded(2)


def test_a_tuner_loads_as_its_best_model(tmp_path):
    (tmp_path / "metadata").mkdir()
    shutil.copytree(SAVED / "format-2" / "times", tmp_path / "bestModel")
    assert predictions(HistBoostRegressionModel.loadLocal(tmp_path), ROWS) == recorded(2)


def test_format_2_keeps_its_types_and_its_zone():
    for moments in ROWS.moment, ROWS.moment.dt.tz_localize("Asia/Tokyo"):
        assert predictions(load(2), ROWS.assign(moment=moments)) == recorded(2) != recorded(1)
    with pytest.raises(InputError, match="'moment' was a timestamp"):
        load(2).scoreLocal(ROWS.assign(moment=0))


def test_an_initial_model_still_fits_the_checkpoints_of_format_1():
    digest = HistBoostRegressor(initialModel=load(1))._identity()["the initial model"]
    assert digest == "1e137209e2396192f7490f39a4efce1140003c44c2e8892e6795aa009447bf0d"


def test_a_pipeline_of_one_stage_loads_as_that_stage(tmp_path):
    pipeline = pipeline_of(tmp_path / "results" / "model", SAVED / "format-2" / "times")
    assert predictions(HistBoostRegressionModel.loadLocal(pipeline.as_uri()), ROWS) == recorded(2)
    with pytest.raises(InputError, match=r"Did you mean .*results/model\?"):
        HistBoostRegressionModel.loadLocal(pipeline.parent)
    longer = pipeline_of(tmp_path / "longer", "feature.Binarizer", pipeline)
    with pytest.raises(InputError, match=r"a pipeline of 2 stages.*serving\.load"):
        HistBoostRegressionModel.loadLocal(longer)


@pytest.mark.parametrize(("path", "remedy"), [("absent", "Check"), ("hdfs://x/m", "use load")])
def test_an_absent_path_gets_its_remedy(path, remedy):
    with pytest.raises(InputError, match=f"^{path} does not exist on this machine.*{remedy}"):
        HistBoostRegressionModel.loadLocal(path)
