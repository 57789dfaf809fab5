"""The package in an environment of its own, away from the checkout."""

import ast
import json
import re
import shutil
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from spark_hist_boost import __version__
from tests.cli.test_jobs import customers
from tests.processes import ROOT, run

pytestmark = pytest.mark.slow

CLUSTER = ["--master", "local-cluster[1,1,1024]", "--conf", "spark.driver.host=127.0.0.1"]
TRAIN = ["train", "--data", "rows.csv", "--label", "status", "--output", "out", "--overwrite"]
TRAIN += ["--set", "execution=resident", "--set", "maxIter=5"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "spark_hist_boost", folder / "spark_hist_boost")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "--message", "Source"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=folder)
    run(sys.executable, "-m", "build", "--wheel", cwd=folder)
    return folder


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Return the site-packages of an environment that has the dependencies, but not the package."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYSPARK_PYTHON")
    monkeypatch.delenv("SPARK_HOME")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    borrowing = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})"
    (packages / "borrowed.pth").write_text(borrowing)  # venv-pack refuses a bare path
    customers(600, seed=0).to_csv(tmp_path / "rows.csv", index=False)
    return packages


def install(folder, what):
    pip = folder / "env/bin/python", "-m", "pip"  # It is borrowed too.
    run(*pip, "install", "--no-deps", "--ignore-installed", what, cwd=folder)


def test_the_wheel_has_every_module_and_declares_what_they_import(source):
    """The other tests borrow the developer's packages, which would hide an undeclared one."""
    wheel = zipfile.Path(next(source.glob("dist/*.whl")))
    imported = set()
    for path in ROOT.glob("spark_hist_boost/**/*.py"):
        for node in ast.walk(ast.parse((wheel / path.relative_to(ROOT)).read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])

    about = metadata.PathDistribution(wheel / f"spark_hist_boost-{__version__}.dist-info")
    for_users = r"""[^;]*(; extra == ["'](cuda|mlflow|onnx|shap)["'])?"""
    needs = [need for need in about.requires if re.fullmatch(for_users, need)]
    declared = {re.match(r"[\w-]+", need)[0].removesuffix("-skinny") for need in needs}
    brought_along = {"llvmlite", "py4j"}  # by Numba and by PySpark
    known = {name.replace("-", "_") for name in declared} | brought_along | sys.stdlib_module_names
    assert imported - known == {"spark_hist_boost"}


def test_a_git_url_installs_the_files_of_the_wheel(source, environment, tmp_path):
    install(tmp_path, f"git+file://{source}")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if name.startswith("spark_hist_boost/")]
        assert [(environment / name).read_bytes() for name in names] == list(map(wheel.read, names))
    assert __version__ in run(tmp_path / "env/bin/spark-hist-boost", "--version", cwd=tmp_path)


def test_the_installed_command_trains_scores_and_describes(source, environment, tmp_path):
    install(tmp_path, next(source.glob("dist/*.whl")))
    assert (environment / "spark_hist_boost/py.typed").exists()
    command = tmp_path / "env/bin/spark-hist-boost"
    assert "training 5/5" in run(command, *TRAIN, cwd=tmp_path)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["test"]["auc"] > 0.85
    flags = ["--model", "out/model", "--data", "rows.csv", "--output", "scored.csv"]
    run(command, "predict", *flags, cwd=tmp_path)
    assert len((tmp_path / "scored.csv").read_text().splitlines()) == 601
    assert "numTrees=5" in run(command, "inspect", "out/model", cwd=tmp_path)
    program = (
        "import pandas; from spark_hist_boost import serving; "
        "scores = serving.load('out/model').score(pandas.read_csv('rows.csv')); "
        "print(serving.__file__, len(scores['prediction']))"
    )
    printed = run(tmp_path / "env/bin/python", "-c", program, cwd=tmp_path)
    assert f"{environment}/spark_hist_boost/serving/__init__.py 600" in printed


def test_workers_need_this_version_and_can_be_sent_it(source, environment, tmp_path):
    def train(python, *options, code=0):
        command = [Path(sys.executable).with_name("spark-hist-boost"), *options, *TRAIN]
        return run(*command, cwd=tmp_path, code=code, PYSPARK_PYTHON=python)

    python = tmp_path / "env/bin/python"
    printed = train(python, *CLUSTER, code=1)
    assert f"({python}) lacks spark-hist-boost" in printed
    assert "Traceback" not in printed
    install(tmp_path, next(source.glob("dist/*.whl")))
    run("venv-pack", "--prefix", "env", "--output", "environment.tar.gz", cwd=tmp_path)
    init = environment / "spark_hist_boost/__init__.py"
    init.write_text(init.read_text().replace(__version__, "0.0.1.dev0"))
    assert "has version 0.0.1.dev0" in train(python, "--master", "local[1]", code=1)
    shutil.rmtree(tmp_path / "env")
    shipping = "--archives", "environment.tar.gz#environment"
    assert "on resident" in train("./environment/bin/python", *CLUSTER, *shipping)


def test_the_wheel_trains_from_py_files_in_a_managed_clusters_containers(
    source, environment, tmp_path
):
    """The executors have long temporary folders, a cap on Python's memory and no checksum files."""
    (temporary := tmp_path / ("container_" * 12)).mkdir()
    settings = {
        "spark.driver.memory": "1g",
        "spark.executor.memory": "1g",
        "spark.executor.cores": 1,
        "spark.executor.pyspark.memory": "1400m",  # Arrow's own allocator would leave too little.
        "spark.executor.extraJavaOptions": f"-Djava.io.tmpdir={temporary}",
        "spark.hadoop.fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
    }
    options = [word for pair in settings.items() for word in ("--conf", "{}={}".format(*pair))]
    options += ["--properties-file", ROOT / "conf/cluster.conf"]
    options += ["--py-files", next(source.glob("dist/*.whl"))]
    job = [ROOT / "jobs/train.py", *TRAIN[1:], "--set", "checkpointDir=state"]
    job += ["--set", "checkpointInterval=1"]
    variables = {"PYSPARK_PYTHON": tmp_path / "env/bin/python"}
    printed = run("spark-submit", *CLUSTER, *options, *job, cwd=tmp_path, **variables)
    assert "on resident\n" in printed
    assert "Going on" not in printed
    assert json.loads((tmp_path / "out/metrics.json").read_text())["test"]["auc"] > 0.85
