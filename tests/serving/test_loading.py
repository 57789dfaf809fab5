"""`serving.load` takes every kind of saved folder, and needs neither Spark nor a compiler."""

import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import spark_hist_boost
from spark_hist_boost import InputError, serving
from spark_hist_boost.serving.loading import MODELS
from tests.processes import ROOT, run

SAVED = ROOT / "tests/ml/saved"
TREES, TIMES = SAVED / "format-1/model", SAVED / "format-2/times"
JOB = ROOT / "tests/cli/saved/format-1/model"


def stage_at(folder, name, **params):
    """Write the metadata of one of Spark's stages."""
    (folder / "metadata").mkdir(parents=True)
    metadata = {"class": f"org.apache.spark.ml.{name}", "paramMap": params}
    (folder / "metadata/part-00000").write_text(json.dumps(metadata))
    return folder


def pipeline_of(folder, *stages):
    """Write a pipeline of saved folders, and of Spark's stages by their class names."""
    stage_at(folder, "PipelineModel", stageUids=[f"s{n}" for n in range(len(stages))])
    for number, stage in enumerate(stages):
        inner = folder / f"stages/{number}_s{number}"
        stage_at(inner, stage) if isinstance(stage, str) else shutil.copytree(stage, inner)
    return folder


def words(count):
    n = np.arange(count)
    x = np.where(n % 11 == 0, np.nan, n % 300 / 7)
    return pd.DataFrame({"x": x, "word": np.take(list('aé"\n☃'), n % 5).astype(object)})


def test_every_model_class_can_be_served():
    names = [name for name in spark_hist_boost.__all__ if name.endswith("Model")]
    assert {
        f"spark_hist_boost.{n}": getattr(spark_hist_boost, n)._model_type for n in names
    } == MODELS


@pytest.mark.parametrize("name", ["model", "model-of-spark-3.5"])
def test_format_1_scores_as_it_did(name):
    scorer, rows = serving.load(SAVED / "format-1" / name), words(300)
    rows = pd.concat([rows[::2], rows[1::2]])[::30]
    expected = json.loads((SAVED / "format-1/probabilities.json").read_text())
    for given in rows, rows.to_dict("records"):
        assert scorer.score(given)["probability"].tolist() == expected


def test_the_train_jobs_folder_gives_its_models_outputs():
    model = spark_hist_boost.HistBoostClassificationModel.loadLocal(JOB)
    row = dict.fromkeys(model.featureNames)
    np.testing.assert_equal(serving.load(JOB).score(row), model.scoreLocal(pd.DataFrame([row])))


def test_a_new_process_on_a_new_host_scores_without_spark_and_compiles_nothing(tmp_path):
    """Python then runs the kernels' source, and must give the bits of their machine code."""
    width = serving.load(SAVED / "format-1/logistic").local_reader.reader.schema.width
    calls = [
        (str(TREES), [{"x": 3.5, "word": "é"}, {"x": None, "word": "new"}]),
        (str(TIMES), {"moment": "2024-06-02 08:00", "colour": "Red", "code": 1}),
        (str(SAVED / "format-1/logistic"), [[0.37] * width]),
    ]
    program = f"""
import json, sys
from spark_hist_boost import compiled, serving
compiled.PromptKernel._seconds_left = 60
found = [serving.load(path).score(rows) for path, rows in {calls}]
print(json.dumps(found, default=lambda values: values.tolist()))
assert not {{"pyspark", "py4j"}} & sys.modules.keys()
"""
    printed = run(sys.executable, "-c", program, NUMBA_CACHE_DIR=tmp_path)
    assert not list(tmp_path.rglob("*.nbc"))
    for (path, rows), found in zip(calls, json.loads(printed), strict=True):
        many = rows * 2000 if isinstance(rows, list) else [rows] * 2000
        expected = serving.load(path).score(many)
        assert found == {
            name: values[: len(found[name])].tolist() for name, values in expected.items()
        }


def test_threads_share_a_new_scorer_and_a_batch_is_the_same_on_any_number():
    rows = words(9000)
    expected = serving.load(TREES, threads=1).score(rows)
    scorer, dicts = serving.load(TREES, threads=3), rows[:200].to_dict("records")
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(scorer.score, [rows, *dicts, rows]))
    np.testing.assert_equal([found[0], found[-1]], [expected] * 2)
    by_row = {name: np.concatenate([one[name] for one in found[1:-1]]) for name in expected}
    np.testing.assert_equal(by_row, {name: values[:200] for name, values in expected.items()})
    np.testing.assert_equal(pickle.loads(pickle.dumps(scorer)).score(rows), expected)


def test_the_saved_params_name_and_choose_the_outputs(tmp_path):
    model = spark_hist_boost.HistBoostClassificationModel.loadLocal(TREES)
    before = model.scoreLocal(words(50))
    model.setRawPredictionCol("").setPredictedLabelCol("as written").setThresholds([1, 1e-9, 1])
    model.setLeafCol("leaves").setContributionCol("why").saveLocal(tmp_path / "model")
    found = serving.load(tmp_path / "model").score(words(50))
    assert list(found) == ["probability", "prediction", "as written", "leaves", "why"]
    assert set(found["as written"]) == {"b"}
    assert len(set(before["prediction"])) > 1
    np.testing.assert_equal(found, model.scoreLocal(words(50)))


@pytest.mark.parametrize(
    "rows",
    [None, 5, "x", {}, [5], [[1]], [{"x": 1, "word": "a"}, 5], [[1, "a"], {"x": 1}]]
    + [{"x": x, "word": "a"} for x in ("1", [], [1, 2], [[1]], ["a"], {"y": 1}, 10**400)]
    + [{"x": 1, "word": word} for word in (7, ["a"], {"y": 1}, "\ud800")],
    ids=lambda rows: ascii(rows)[:30],
)
def test_any_json_that_is_no_row_gets_an_input_error(rows):
    with pytest.raises(InputError):
        serving.load(TREES).score(rows)


def test_no_rows_give_empty_outputs():
    for rows in [], words(0):
        assert serving.load(TREES).score(rows)["probability"].shape == (0, 3)


def test_check_reports_what_the_model_does_not_know():
    rows = pd.DataFrame({"x": [1, None, None, 2], "word": ["a", "new", "A", "é"]})
    table = serving.load(TREES).check(rows).set_index("featureName")
    assert (table.missing.x, table.unknown.word) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["feature.ImputerModel", TREES], r"has a org\S+feature.ImputerModel stage"),
        ([TREES, "feature.IndexToString"], r"ends in a org\S+feature.IndexToString"),
        ([TREES, TIMES], "has a spark_hist_boost.HistBoostClassificationModel stage"),
        (["classification.OneVsRestModel"], r"holds a org\S+OneVsRestModel, not a fitted"),
        (["feature.StringIndexerModel", TREES], "0_s0 is damaged"),
        ([], "without stages"),
    ],
)
def test_any_other_stage_is_refused_by_name(tmp_path, stages, message):
    with pytest.raises(InputError, match=message):
        serving.load(pipeline_of(tmp_path / "pipeline", *stages))


def test_a_pipeline_that_lost_a_stage_is_refused(tmp_path):
    folder = pipeline_of(tmp_path / "pipeline", "feature.ImputerModel", TREES)
    shutil.rmtree(folder / "stages/0_s0")
    with pytest.raises(InputError, match="lacks its stage s0"):
        serving.load(folder)


def test_an_estimator_is_refused(tmp_path):
    spark_hist_boost.HistBoostRegressor().saveLocal(tmp_path / "estimator")
    with pytest.raises(InputError, match=r"holds a spark_hist_boost\.HistBoostRegressor, not a"):
        serving.load(tmp_path / "estimator")


def test_classes_that_do_not_suit_the_trees_are_refused(tmp_path):
    model = spark_hist_boost.HistBoostClassificationModel.loadLocal(TREES)
    model._model = replace(model._model, link=replace(model._classes, trained=[0, 1, 7]))
    model.saveLocal(tmp_path / "model")
    with pytest.raises(InputError, match="damaged: its outputs do not suit"):
        serving.load(tmp_path / "model")
