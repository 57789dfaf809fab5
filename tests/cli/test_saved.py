"""What the predict and inspect jobs agree to load."""

import json
import shutil
import sys

import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.classification import LogisticRegression, OneVsRest
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import TrainValidationSplit

from spark_hist_boost import HistBoostClassificationModel, HistBoostClassifier, InputError
from spark_hist_boost.cli.saved import load_stages
from tests.processes import ROOT

SAVED = ROOT / "tests/ml/saved/format-1"


@pytest.fixture(scope="module")
def nested(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    inner = PipelineModel([HistBoostClassificationModel.loadLocal(SAVED / "model")])
    PipelineModel([VectorAssembler(inputCols=["a"], outputCol="b"), inner]).save(str(path))
    return path


def edit(folder, change):
    (file,) = folder.glob("metadata/part-*")
    change(metadata := json.loads(file.read_text()))
    file.write_text(json.dumps(metadata))
    file.with_name(f".{file.name}.crc").unlink(missing_ok=True)


def test_our_stages_and_sparks_are_loaded(spark, nested):
    assembler, inner = load_stages(spark, str(nested))
    assert isinstance(assembler, VectorAssembler)
    assert isinstance(inner.stages[0], HistBoostClassificationModel)
    assert type(*load_stages(spark, str(SAVED / "tables"))).__name__ == "ParameterServer"


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("stages/1_*/stages/0_*", "stranger.Stage"),
        ("stages/0_*", "pyspark.ml.connect.PipelineModel"),
        ("stages/0_*", "spark_hist_boost.showProgress"),
    ],
)
def test_another_class_is_refused_before_its_import(
    spark, nested, tmp_path, monkeypatch, part, name
):
    (tmp_path / "stranger.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    (stage,) = shutil.copytree(nested, tmp_path / "model").glob(part)
    edit(stage, lambda metadata: metadata.update({"class": name}))
    for path in (tmp_path / "model", stage):
        with pytest.raises(InputError, match=f"names the class '{name}'"):
            load_stages(spark, str(path))
    assert "stranger" not in sys.modules


def test_a_stage_outside_the_folder_is_refused(spark, nested, tmp_path):
    model = shutil.copytree(nested, tmp_path / "model")
    edit(model, lambda metadata: metadata["paramMap"].update(stageUids=["x/../../../other"]))
    with pytest.raises(InputError, match="no plain folder name"):
        load_stages(spark, str(model))


def test_a_tuner_is_loaded_unless_its_grid_leads_out_of_the_folder(spark, tmp_path):
    def lead_out(metadata):
        metadata["paramMap"]["estimatorParamMaps"][0][0]["value"] = "../other"

    rest, path = OneVsRest(classifier=HistBoostClassifier()), tmp_path / "tuner"
    grid, evaluator = [{rest.classifier: LogisticRegression()}], BinaryClassificationEvaluator()
    TrainValidationSplit(estimator=rest, estimatorParamMaps=grid, evaluator=evaluator).save(
        str(path)
    )
    assert isinstance(*load_stages(spark, str(path)), TrainValidationSplit)
    edit(path, lead_out)
    with pytest.raises(InputError, match="no plain folder name"):
        load_stages(spark, str(path))


def test_what_the_jvm_saved_is_loaded(spark, tmp_path):
    logistic, evaluator = LogisticRegression(), BinaryClassificationEvaluator()
    grid = [{logistic.maxIter: 1}]
    tuner = TrainValidationSplit(estimator=logistic, estimatorParamMaps=grid, evaluator=evaluator)
    tuner.save(str(tmp_path / "tuner"))
    assert isinstance(*load_stages(spark, str(tmp_path / "tuner")), TrainValidationSplit)
