"""What docs/serving.md installs is enough to serve: its web service, and MLflow's pyfunc."""

import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

import spark_hist_boost
from spark_hist_boost import HistBoostClassificationModel, InputError
from tests.docs.test_examples import blocks
from tests.processes import ROOT, run
from tests.serving.test_loading import TREES

pytestmark = pytest.mark.slow

ROWS = [{"x": 3.5, "word": "é"}, {"x": None, "word": "new"}]


def environment_with(folder, requirements):
    """Return the Python of a new environment that has only these packages, and what they require.

    They are links to the installed ones, which is much faster than a download.
    """
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    waiting, seen = list(map(Requirement, requirements)), set()
    while waiting:
        wanted = waiting.pop()
        if wanted.name in seen or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        seen.add(wanted.name)
        found = distribution(wanted.name)
        waiting += map(Requirement, found.requires or ())
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):
                (packages / name).symlink_to(found.locate_file(name))
    assert "pyspark" not in seen
    return folder / "bin/python"


@pytest.fixture(autouse=True)
def _without_spark(monkeypatch):
    for variable in "PYTHONPATH", "SPARK_HOME":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(scope="module")
def model():
    return HistBoostClassificationModel.loadLocal(TREES)


def post(port, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, json.load(response)


def test_the_web_service_runs_in_the_small_install(tmp_path, model):
    needs, ours = blocks("docs/serving.md", "sh")[0].splitlines()
    python = environment_with(tmp_path / "env", re.findall(r'"(.+?)"', needs))
    assert ours.startswith("pip install --no-deps ")
    shutil.copytree(ROOT / "spark_hist_boost", tmp_path / "source/spark_hist_boost")
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path / "source")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", tmp_path / "source"
    )
    assert "No module named 'pyspark'" in run(python, "-c", "import pyspark", code=1)

    shutil.copytree(TREES, tmp_path / "late-model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (program,) = blocks("docs/serving.md", "py")
    command = [python, "-c", program.replace("8000", str(port))]
    service = subprocess.Popen(command, cwd=tmp_path, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    try:
        deadline, answer = time.monotonic() + 60, None
        while answer is None and service.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            with suppress(ConnectionRefusedError):
                answer = post(port, json.dumps(ROWS))
        assert answer == (200, {name: x.tolist() for name, x in model.scoreLocal(ROWS).items()})
        assert post(port, '{"x": 1}') == (400, {"error": "The data lacks the features 'word'."})
        assert post(port, "{")[0] == 400
    finally:
        service.terminate()
        service.wait()


def test_mlflow_serves_a_model_with_its_own_requirements_and_code(tmp_path, model):
    from spark_hist_boost import mlflow

    mlflow.save_model(model, tmp_path / "model", code_paths=spark_hist_boost.__path__)
    needs = (tmp_path / "model/requirements.txt").read_text().replace("mlflow", "mlflow-skinny")
    program = (
        "import json, mlflow.pyfunc, pandas;"
        f"scored = mlflow.pyfunc.load_model('model').predict(pandas.DataFrame({ROWS}));"
        "print(json.dumps(scored.to_dict('list')))"
    )
    printed = run(environment_with(tmp_path / "env", needs.split()), "-c", program, cwd=tmp_path)
    expected = {name: values.tolist() for name, values in model.scoreLocal(ROWS).items()}
    assert json.loads(printed.splitlines()[-1]) == expected


def test_mlflow_keeps_nothing_of_what_cannot_be_served(tmp_path):
    from spark_hist_boost import mlflow

    for wrong in spark_hist_boost.HistBoostRegressor(), tmp_path / "absent", 7:
        with pytest.raises(InputError):
            mlflow.save_model(wrong, tmp_path / "model")
        assert not (tmp_path / "model").exists()
