"""Which PySpark is imported, among stand-ins that have only a version."""

import os
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.processes import ROOT

PACKAGE_FIRST = "import spark_hist_boost, pyspark; print(pyspark.__version__)"
PYSPARK_FIRST = f"import pyspark; {PACKAGE_FIRST}"


@pytest.fixture
def last_line(tmp_path):
    def run(code, pip=None, home=None, has_jars=True, **variables):
        def files(version):
            return {"__init__": "from .version import __version__", "version": version}.items()

        if pip:
            (tmp_path / "pyspark" / ("jars" if has_jars else "")).mkdir(parents=True)
            for name, text in files(f"__version__: str = '{pip}'"):
                (tmp_path / f"pyspark/{name}.py").write_text(text)
        if home:
            variables["SPARK_HOME"] = str(tmp_path / "spark")
            (libraries := tmp_path / "spark/python/lib").mkdir(parents=True)
            with zipfile.ZipFile(libraries / "pyspark.zip", "w") as archive:
                for name, text in files(f'__version__ = "{home}"'):
                    archive.writestr(f"pyspark/{name}.py", text)
        variables |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}", "JAVA_HOME": "unused"}
        command = [sys.executable, "-S", "-c", code]  # -S hides the real PySpark.
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        return (done.stdout + done.stderr).splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("code", "setup", "version"),
    [
        (PACKAGE_FIRST, {"pip": "4.3.0"}, "4.3.0"),
        (PACKAGE_FIRST, {"home": "3.5.1+amzn.0"}, "3.5.1+amzn.0"),
        (PACKAGE_FIRST, {"pip": "4.3.0", "home": "3.5.1"}, "3.5.1"),
        (PYSPARK_FIRST, {"pip": "3.5.3", "home": "3.5.1"}, "3.5.3"),
        (PACKAGE_FIRST, {"pip": "4.3.0", "home": "3.5.1", "has_jars": False}, "4.3.0"),
        (PYSPARK_FIRST, {"pip": "4.3.0", "home": "3.5.1", "SPARK_REMOTE": "local"}, "4.3.0"),
    ],
)
def test_pyspark_matches_the_spark_that_it_will_talk_to(last_line, code, setup, version):
    assert last_line(code, **setup) == version


def test_a_clash_names_both_versions(last_line):
    line = last_line(PYSPARK_FIRST, pip="4.3.0", home="3.5.1")
    assert line.startswith("ImportError: PySpark 4.3.0 is imported")
    assert "holds Spark 3.5.1" in line


@pytest.mark.parametrize(("home", "cause"), [(None, "pip install pyspark"), ("3.3.2", "is 3.3.2")])
@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("from spark_hist_boost import HistBoostClassifier", "ImportError: "),
        ("import sys, spark_hist_boost.cli.command as c; sys.argv += ['train']; c.main()", "error"),
    ],
)
def test_an_absent_or_old_pyspark_is_named(last_line, code, start, home, cause):
    line = last_line(code, home=home)
    assert line.startswith(start)
    assert cause in line


def test_a_pyspark_that_overwrote_databricks_client_is_named(last_line, tmp_path):
    for name in "pyspark", "databricks_connect":
        (record := tmp_path / f"{name}-1.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}")
    line = last_line("import spark_hist_boost.ml", pip="4.3.0")
    assert line.startswith("ImportError: pip has written pyspark over")


def test_the_recipe_without_pyspark_installs_every_other_dependency():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    recipe = (ROOT / "docs/cluster.md").read_text().split("```sh")[1].split("--no-deps")[0]
    assert [need for need in needs if need not in recipe] == ["pyspark>=3.5,<5"]
