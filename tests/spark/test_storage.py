import pytest

from spark_hist_boost import HistBoostClassifier, InputError
from spark_hist_boost.spark.storage import HadoopPath, real_parts, replacing


def write(spark, folder, text, error=None):
    with replacing(HadoopPath(spark, str(folder)), ["result"]) as scratch:
        (scratch / "result").write_text(text)
        if error:
            raise error


def content(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_results_are_replaced_only_on_success(spark, tmp_path):
    (tmp_path / "notes").write_text("mine")
    write(spark, f"file://{tmp_path}", "first")
    with pytest.raises(KeyboardInterrupt):
        write(spark, tmp_path, "second", error=KeyboardInterrupt())
    assert content(tmp_path) == {"notes": "mine", "result": "first"}
    write(spark, tmp_path, "second")
    assert content(tmp_path) == {"notes": "mine", "result": "second"}


def test_a_failed_first_run_leaves_nothing(spark, tmp_path):
    with pytest.raises(OSError, match="full"):
        write(spark, tmp_path / "new", "text", error=OSError("full"))
    assert not list(tmp_path.iterdir())


def test_unusable_paths_are_refused(spark, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write in"):
        write(spark, tmp_path / "file", "text")
    with pytest.raises(InputError, match='scheme "nosuch"'):
        write(spark, "nosuch:///folder", "text")


@pytest.mark.parametrize("given", ["scored.csv", "./scored.csv", "out/../scored.csv"])
def test_a_bare_name_stays_in_the_working_folder(spark, given):
    path = HadoopPath(spark, given)
    assert (path.parent / path.name).absolute == path.absolute
    assert (HadoopPath(spark, ".") / path.name).absolute == path.absolute


def test_a_store_is_the_same_with_or_without_its_port():
    assert real_parts("hdfs://NN:8020/a/b/") == real_parts("hdfs://nn/a/b") == ("nn", "a", "b")
    assert real_parts("s3a://one/a") != real_parts("s3a://other/a")


def test_saving_replaces_a_saved_stage_and_nothing_else(spark, tmp_path):
    estimator, stage = HistBoostClassifier(), tmp_path / "stage[1]"
    estimator.save(stage)
    estimator.write().overwrite().save(stage)
    for name in ("stage[1]/data/notes", "lake/part-0", "lake2/metadata/part-0", "rows.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for name in ("stage[1]", "lake", "lake2", "rows.csv", "lake/.."):
        for writer in (estimator.write(), estimator.write().overwrite()):
            with pytest.raises(InputError, match="is not just a saved model"):
                writer.save(tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == before
