"""No job costs the user a file: it replaces only what it wrote, and nothing that it reads."""

import json
import runpy
import shutil

import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli import predict, train
from spark_hist_boost.cli.results import input_of, writing_results
from spark_hist_boost.spark.storage import HadoopPath
from tests.cli.calls import run
from tests.processes import ROOT

FIRST_VERSION = ROOT / "tests/cli/saved/format-1"
RESULTS = ["model", "metrics.json", "report.html", "resolved.toml"]


def write(spark, output, text="new", data=None, overwrite=True, meanwhile=None, file_format=None):
    """As the predict job does: one file if the name ends in .csv, and else a folder."""
    path = HadoopPath(spark, str(output))
    inputs = [input_of(spark, "--data", str(data), file_format)] if data else []
    names = [path.name]
    with writing_results("predict", path.parent, names, inputs, names * overwrite) as scratch:
        result = scratch / path.name
        (result if path.name.endswith(".csv") else result / "year=2024/part-0").write_text(text)
        if meanwhile:
            meanwhile()


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("name", "file"), [("a.csv", "a.csv"), ("a", "a/year=2024/part-0")])
def test_results_are_replaced_only_on_request(spark, tmp_path, name, file):
    write(spark, tmp_path / name, "first")
    with pytest.raises(InputError, match="exists already: pass --overwrite"):
        write(spark, tmp_path / name, "second", overwrite=False)
    assert (tmp_path / file).read_text() == "first"
    write(spark, tmp_path / name, "second")
    assert (tmp_path / file).read_text() == "second"


def test_a_run_that_is_overtaken_loses_neither_result(spark, tmp_path):
    output = tmp_path / "a.csv"
    with pytest.raises(InputError, match="pass --overwrite"):
        write(spark, output, "slow", None, False, lambda: write(spark, output, "quick"))
    assert output.read_text() == "quick"
    assert [file.read_text() for file in tmp_path.glob("incomplete-*/a.csv")] == ["slow"]


@pytest.fixture(scope="module")
def lake(spark, tmp_path_factory):
    """A folder whose lake/ is the job's own earlier output, so that only the paths protect it."""
    folder = tmp_path_factory.mktemp("paths")
    write(spark, folder / "lake")
    write(spark, folder / "scored.csv")
    for name in ("other", "links", "chain"):
        (folder / name).mkdir()
    (folder / "alias").symlink_to("lake")
    (folder / "parent").symlink_to(".")
    (folder / "links/rows").symlink_to("../lake/year=2024/part-0")
    (folder / "chain/next").symlink_to("../links")
    return folder


@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("@/lake/year=2024", "@/lake"),
        ("@/lake/", "@/other/../lake/"),
        ("file://@/lake", "file:@//lake"),
        ("@/alias/year=2024", "@/lake"),
        ("@/lake", "@/parent/lake"),
        ("@/links", "@/lake"),
        ("@/chain", "@/lake"),
        ("@/l?ke/year=*", "@/lake"),
        ("@/{other,lake/year=2024}", "@/lake"),
        ("@/*.csv", "@/scored.csv"),
        ("@/*.csv", "@/parent/new.csv"),
        ("@/parent/{x/y,new*}", "@/new/deep/scored"),
        ("@/alias", "@/lake/scored"),
    ],
)
def test_no_output_holds_or_joins_an_input(spark, lake, data, output):
    before = content(lake)
    with pytest.raises(InputError, match=r"(reads as|a part of) --data"):
        write(spark, output.replace("@", str(lake)), data=data.replace("@", str(lake)))
    assert content(lake) == before


@pytest.mark.parametrize(("data", "output"), [("lake", "lake2"), ("a*.csv", "b.csv")])
def test_an_output_may_lie_beside_the_input(spark, lake, data, output):
    write(spark, lake / output, data=lake / data)
    assert (lake / output).exists()


def test_a_catalog_table_is_known_by_its_files(spark, lake):
    spark.sql(f"create table results (value string) using text location '{lake}/lake/year=2024'")
    spark.sql("create temporary view seen as select * from results")
    for table, output in [("results", "lake"), ("seen", "lake"), ("results", "alias/year=2024/x")]:
        with pytest.raises(InputError, match=f"the table {table}"):
            write(spark, lake / output, data=table, file_format="table")
    spark.sql("drop table results")


@pytest.mark.parametrize(
    ("output", "file", "message"),
    [
        ("mine.csv", "mine.csv", "was not written by the predict job"),
        ("table", "table/_SUCCESS", "was not written by the predict job"),
        ("a.csv", "a.csv", "has changed since"),
        ("a", "a/year=2024/notes", "has year=2024/notes, which"),
        ("a", "a/.notes", "has .notes, which"),
        ("link.csv", "mine.csv", "is a link"),
    ],
)
def test_the_users_files_are_never_replaced(spark, tmp_path, output, file, message):
    write(spark, tmp_path / "a")
    write(spark, tmp_path / "a.csv")
    (tmp_path / "link.csv").symlink_to("a.csv")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("own")
    before = content(tmp_path)
    with pytest.raises(InputError, match=message):
        write(spark, tmp_path / output)
    assert content(tmp_path) == before


@pytest.fixture
def earlier(spark, tmp_path):
    """The flags that train again in a copy of what the first version wrote."""
    shutil.copytree(FIRST_VERSION, tmp_path / "out")
    rows = "".join(f"{'ABC'[i % 3]},{18 + i % 41},{int(i % 3 == 0)}\n" for i in range(120))
    (tmp_path / "rows.csv").write_text(f"shop,age,status\n{rows}")
    flags = ["--data", tmp_path / "rows.csv", "--output", tmp_path / "out", "--label", "status"]
    return [*flags, "--set", "maxIter=1", "--overwrite"]


@pytest.mark.parametrize("name", [*RESULTS[1:], "model/notes", "model/input.json"])
def test_the_train_job_leaves_the_users_files(earlier, tmp_path, capsys, name):
    with open(tmp_path / "out" / name, "a") as file:
        file.write("# mine\n")
    before = content(tmp_path)
    assert run(train, *earlier) == 2
    printed = capsys.readouterr()
    assert "was not written by the train job" in printed.err
    assert not printed.out
    assert content(tmp_path) == before


@pytest.mark.parametrize("flag", ["--dry-run", "--no-overwrite", "--overwrite"])
def test_a_config_that_the_user_put_there_stays(earlier, tmp_path, flag):
    config = shutil.copy(FIRST_VERSION / "resolved.toml", tmp_path)
    assert run(train, *earlier, "--config", config, "--output", tmp_path, flag) == 2
    assert (tmp_path / "resolved.toml").read_text() == (FIRST_VERSION / RESULTS[3]).read_text()


def test_the_predict_job_leaves_its_inputs_and_any_model(earlier, tmp_path):
    shutil.copytree(FIRST_VERSION, tmp_path / "other")
    before = content(tmp_path)
    flags = ["--model", tmp_path / "out/model", "--data", tmp_path / "rows.csv", "--overwrite"]
    for output in ("rows.csv", "out", "out/model", "out/model/new", "other/model", "out/.."):
        assert run(predict, *flags, "--output", tmp_path / output) == 2
    assert content(tmp_path) == before


@pytest.mark.slow
def test_the_first_versions_results_score_and_are_replaced(earlier, tmp_path):
    flags = ["--model", tmp_path / "out/model", "--data", tmp_path / "rows.csv", "--overwrite"]
    for _ in range(2):
        assert run(predict, *flags, "--output", tmp_path / "out/scored") == 0
    assert run(train, *earlier) == 0
    config = tmp_path / "out/resolved.toml"
    edited = config.read_text().replace("maxIter = 1", "maxIter = 3  # more")
    config.write_text(edited)
    assert run(train, "--config", config, "--overwrite", "--set", "maxIter=4") == 2
    assert run(train, "--config", config, "--overwrite") == 0
    assert config.read_text() == edited
    assert json.loads((tmp_path / "out/metrics.json").read_text())["params"]["maxIter"] == 3
    assert (tmp_path / "out/scored/_SUCCESS").exists()


@pytest.mark.slow
def test_the_demo_leaves_a_file_that_it_did_not_unpack(tmp_path):
    unpack_flights = runpy.run_path(str(ROOT / "jobs/demo.py"))["unpack_flights"]
    (tmp_path / "flights.csv").write_text("mine")
    with pytest.raises(SystemExit, match="move it away"):
        unpack_flights(tmp_path / "flights.csv")
    assert (tmp_path / "flights.csv").read_text() == "mine"
