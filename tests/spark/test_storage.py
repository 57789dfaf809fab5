import shutil
from pathlib import Path

import pytest
from pyspark.ml.util import DefaultParamsWriter

from spark_hist_boost import HistBoostClassifier, InputError
from spark_hist_boost.spark.storage import HadoopPath, StorageError, real_parts, replacing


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


@pytest.fixture
def hadoop(spark):
    """Return a function that changes Hadoop's settings until the test ends."""
    conf, earlier = spark._jsc.hadoopConfiguration(), {}

    def configure(settings):
        for key, value in settings.items():
            earlier.setdefault(key, conf.get(key))
            conf.set(key, value)

    yield configure
    for key, value in earlier.items():
        conf.unset(key) if value is None else conf.set(key, value)


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        ("file", "RawLocalFileSystem"),
        ("file", "LocalFileSystem"),
        ("viewfs", "viewfs.ViewFileSystem"),
    ],
)
def test_files_work_alike_on_any_file_system(spark, hadoop, tmp_path, scheme, kind):
    hadoop({f"fs.{scheme}.impl": f"org.apache.hadoop.fs.{kind}"})
    hadoop({f"fs.{scheme}.impl.disable.cache": "true"})
    hadoop({"fs.viewfs.mounttable.store.link./lake": f"file://{tmp_path}"})
    folder = f"file://{tmp_path}/out" if scheme == "file" else "viewfs://store/lake/out"
    for text in ("first", "second"):
        write(spark, folder, text)
    result = HadoopPath(spark, folder) / "result"
    assert result._files.getClass().getName().endswith(f".{kind}")
    assert (result.read_bytes(), result.head(3)) == (b"second", b"sec")
    assert list(result.parent.entries()) == [("result", 6)]
    with pytest.raises(StorageError, match=r"^cannot use .*absent: .*FileNotFoundException.*$"):
        (result.parent / "absent").child_names()


def test_a_bucket_without_a_slash_is_its_root(spark, hadoop, tmp_path):
    hadoop({"fs.viewfs.mounttable.bucket.link./lake": f"file://{tmp_path}"})
    assert HadoopPath(spark, "viewfs://bucket").child_names() == ["lake"]


def test_a_missing_connector_is_named(spark, hadoop):
    hadoop({"fs.store.impl": "com.example.StoreFileSystem"})
    with pytest.raises(InputError, match=r"^cannot use the path .*StoreFileSystem not found$"):
        HadoopPath(spark, "store://bucket/model")


@pytest.mark.parametrize("failing", ["earlier-model", "model"])
def test_a_rename_that_fails_half_way_loses_nothing(spark, tmp_path, monkeypatch, failing):
    def fill(folder, text):
        folder.mkdir()
        for name in "abc":
            (folder / name).write_text(text)

    def copy_and_fail(source, target):
        if target.name != failing:
            return rename(source, target)
        monkeypatch.undo()
        target.local.mkdir()
        shutil.move(source.local / "a", target.local)
        shutil.copy(source.local / "b", target.local)
        raise StorageError("the store went away")

    fill(tmp_path / "model", "old")
    rename = HadoopPath.rename
    monkeypatch.setattr(HadoopPath, "rename", copy_and_fail)
    replacement = replacing(HadoopPath(spark, str(tmp_path)), ["model"])
    with pytest.raises(StorageError, match="went away"), replacement as scratch:
        fill(scratch.local / "model", "new")
    assert content(tmp_path / "model") == dict.fromkeys("abc", "old")
    assert content(scratch.local / "model") == dict.fromkeys("abc", "new")


def test_a_stage_that_stays_on_the_executors_disks_replaces_nothing(spark, tmp_path, monkeypatch):
    def save_elsewhere(stage, path, *rest):
        save(stage, path, *rest)
        for part in Path(path).glob("metadata/part-*"):
            part.unlink()

    path, save = tmp_path / "stage", DefaultParamsWriter.saveMetadata
    HistBoostClassifier(maxIter=7).save(path)
    monkeypatch.setattr(DefaultParamsWriter, "saveMetadata", save_elsewhere)
    with pytest.raises(InputError, match="to their own disks"):
        HistBoostClassifier().write().overwrite().save(path)
    assert HistBoostClassifier.loadLocal(path).getMaxIter() == 7
