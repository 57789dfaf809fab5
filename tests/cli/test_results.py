import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli.results import writing_results
from spark_hist_boost.cluster.storage import HadoopPath


def write(spark, folder, text, overwrite=False, meanwhile=lambda: None):
    path = HadoopPath(spark, str(folder))
    with writing_results(path, ["result"], overwrite, also=["config"]) as scratch:
        for name in ("result", "config"):
            (scratch / name).write_text(text)
        meanwhile()


def test_results_are_replaced_only_on_request(spark, tmp_path):
    (tmp_path / "config").write_text("of a dry run")
    write(spark, tmp_path, "first")
    with pytest.raises(InputError, match="result exists already: pass --overwrite"):
        write(spark, tmp_path, "second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"] * 2
    write(spark, tmp_path, "second", overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["second"] * 2


def test_a_run_that_is_overtaken_loses_neither_result(spark, tmp_path):
    with pytest.raises(InputError, match="pass --overwrite"):
        write(spark, tmp_path, "slow", meanwhile=lambda: write(spark, tmp_path, "quick"))
    assert (tmp_path / "result").read_text() == "quick"
    assert [file.read_text() for file in tmp_path.glob("incomplete-*/result")] == ["slow"]
