import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from numba.core import event

import spark_hist_boost
from spark_hist_boost.compiled import helper
from spark_hist_boost.steps import AGAIN, GO_ON, STOP, Loop, bind
from spark_hist_boost.trees.train.precompile import precompile
from tests.local import fit, sample
from tests.processes import run, run_apart
from tests.spark.faults import eventually


@helper
def add(values, terms):
    values[0] += terms[0] * terms[1]


@helper
def stop_from(values, limit):
    return STOP if values[0] >= limit else GO_ON


@helper
def again_until(values, limit):
    return AGAIN if values[0] < limit else GO_ON


def test_compiled_steps_and_pythons_take_turns_until_one_stops():
    table, seen = np.zeros((2, 3)), []
    column = table[:, 1]
    steps = bind(add, column, (3, 0.5)), lambda: seen.append(column[0]), bind(stop_from, column, 4)
    Loop(steps).run()
    assert seen == [1.5, 3.0, 4.5]
    assert np.count_nonzero(table) == 1


def test_a_step_that_is_not_done_lets_python_run_meanwhile():
    values = np.zeros(1)
    waiting = bind(again_until, values, 3)
    waiting.meanwhile = bind(add, values, (1, 1.0))
    Loop([waiting, lambda: STOP]).run()
    assert values[0] == 3


@pytest.mark.parametrize("value", [True, "1", np.float32(1), None])
def test_a_value_of_another_layout_is_refused(value):
    with pytest.raises(TypeError, match="cannot take"):
        bind(stop_from, np.zeros(1), value)


def test_one_process_of_a_host_compiles_and_the_others_load(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = (
        "import numpy as np; from spark_hist_boost.losses.exact import ExactSum, _accumulate;"
        "print(ExactSum().add(np.ones(3)).total(), sum(_accumulate.stats.cache_misses.values()))"
    )
    started = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(3)
    ]
    assert sorted(process.communicate()[0] for process in started) == [b"3 0\n", b"3 0\n", b"3 1\n"]


def test_a_copy_or_an_archive_of_the_package_has_the_same_cache(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(
        spark_hist_boost.__path__[0], copy / "spark_hist_boost", copy_function=shutil.copy
    )
    wheel = Path(shutil.make_archive(str(copy), "zip", copy)).rename(tmp_path / "package.whl")
    code = (
        "import numpy as np; from spark_hist_boost.losses import exact;"
        "from spark_hist_boost.steps import STOP, Loop, _entries;"
        "exact.ExactSum().add(np.ones(3)); Loop([lambda: STOP]).run(); (step,) = _entries.values();"
        "print(exact.__file__, len(exact._accumulate.stats.cache_hits), step.cache_hits)"
    )
    for place, hits in ((wheel, 0), (copy, 1)):
        variables = {"NUMBA_CACHE_DIR": tmp_path, "PYTHONPATH": place}
        printed = run(sys.executable, "-c", code, cwd=tmp_path, **variables)
        assert printed == f"{place}/spark_hist_boost/losses/exact.py {hits} {hits}\n"


def test_a_change_to_any_source_file_takes_a_new_cache(tmp_path):
    package = shutil.copytree(spark_hist_boost.__path__[0], tmp_path / "spark_hist_boost")

    def folder():
        code = "from spark_hist_boost.compiled import cache_folder; print(cache_folder())"
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables)

    before = folder()
    assert folder() == before
    with (package / "trees" / "hist" / "gain.py").open("a") as file:
        file.write("# It has helpers, but no kernel.")
    assert folder() != before


@pytest.mark.slow
def test_a_host_precompiles_once_and_a_large_fit_then_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    run_apart(precompile_and_fit)


def precompile_and_fit():
    precompile()
    precompile()
    (_,) = psutil.Process().children()
    assert eventually(lambda: not psutil.Process().children(), 120)
    with event.install_recorder("numba:run_pass") as passes:
        fit(*sample(classes=2), classify=True, parts=2, max_iter=2, gradient_precision="low")
    assert not passes.buffer
