import resource
from types import SimpleNamespace

import numpy as np
import pytest
from pyspark import TaskContext

from spark_hist_boost.spark.scratch import FileStore, locked_folder


def test_changes_in_place_outlive_the_store(tmp_path):
    FileStore(tmp_path)["a"] = np.zeros(3)
    FileStore(tmp_path)["a"][1] = 7
    assert FileStore(tmp_path)["a"].tolist() == [0, 7, 0]


@pytest.mark.parametrize("kept_bytes", [0, 20, 500])
def test_a_file_cut_short_is_a_miss(tmp_path, kept_bytes):
    FileStore(tmp_path)["a"] = np.ones(1000)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(KeyError):
        FileStore(tmp_path)["a"]


@pytest.mark.parametrize("values", [200, 200_000])
def test_on_a_full_disk_an_array_stays_in_memory(tmp_path, values):
    store, limits = FileStore(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        store["a"] = np.ones(values)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store["a"].sum() == values
    assert not list(tmp_path.iterdir())


def test_a_second_attempt_at_a_task_does_not_share_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", f"{tmp_path},/unused")
    with locked_folder("fit", 0) as first, locked_folder("fit", 0) as second:
        assert second is None
        assert first.parent.stat().st_mode & 0o777 == 0o700
    with locked_folder("fit", 0) as later:
        assert later == first


def test_a_task_writes_no_file_where_only_it_knows_of_encryption(tmp_path, monkeypatch):
    task = SimpleNamespace(getLocalProperty={"spark.io.encryption.enabled": "TRUE"}.get)
    monkeypatch.setattr(TaskContext, "get", lambda: task)
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    with locked_folder("fit", 0) as folder:
        assert folder is None
    assert not list(tmp_path.iterdir())
