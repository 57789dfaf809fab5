import subprocess
import sys

import numpy as np
import pytest

from spark_hist_boost.compiled import helper
from spark_hist_boost.steps import AGAIN, GO_ON, STOP, Loop, bind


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
    assert sorted(own.communicate()[0] for own in started) == [b"3 0\n", b"3 0\n", b"3 1\n"]
