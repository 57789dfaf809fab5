"""Numba chooses its simulator when it is imported, so each case runs in a process of its own."""

import json
import sys
from importlib.util import find_spec

import pytest

from spark_hist_boost import FitError, HistBoostClassifier
from tests.frames import same_trees, sample_frame
from tests.processes import run, run_apart

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("numba_cuda"), reason="install the cuda extra"),
]

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]


@pytest.fixture(scope="module")
def has_gpu():
    return "True" in run(sys.executable, "-c", "from numba import cuda; print(cuda.is_available())")


def test_the_kernels_give_the_cpus_model_in_the_simulator():
    run(*PYTEST, "tests/trees/cuda/same_model.py", NUMBA_ENABLE_CUDASIM=1)


def test_the_kernels_give_the_cpus_model_on_a_gpu(has_gpu):
    if not has_gpu:
        pytest.skip("there is no GPU")
    run(*PYTEST, "tests/trees/cuda/same_model.py")


def test_the_kernels_compile_without_fused_products():
    run(*PYTEST, "tests/trees/cuda/compiled_code.py")


@pytest.mark.parametrize("execution", ["driver", "resident"])
def test_a_missing_gpu_is_named(spark, has_gpu, execution):
    if has_gpu:
        pytest.skip("there is a GPU")
    with pytest.raises(FitError, match=r"^device='cuda' found no GPU"):
        HistBoostClassifier(device="cuda", execution=execution).fit(sample_frame(spark, 100))


def on_simulated_gpus(folder, address):
    from tests.spark.scenarios import start

    script = f"{folder}/gpus.sh"
    with open(script, "w") as file:
        file.write(f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': [address]})}'\n")
    run("chmod", "+x", script)
    amounts = {f"{role}_resource_gpu_amount": 1 for role in ("worker", "executor", "task")}
    spark = start(
        "local-cluster[1,1,1024]", 1, worker_resource_gpu_discoveryScript=script, **amounts
    )
    rows, params = sample_frame(spark, 100), {"maxIter": 1, "maxLeaves": 2}
    if address != "0":
        with pytest.raises(FitError, match=f"^Spark assigned the GPU '{address}'"):
            HistBoostClassifier(device="cuda", **params).fit(rows)
        return
    model = HistBoostClassifier(device="cuda", **params).fit(rows)
    assert model.summary.transports == ["resident"]
    assert same_trees(model, HistBoostClassifier(**params).fit(rows))


@pytest.mark.parametrize("address", ["0", "7"])
def test_a_task_uses_the_gpu_that_spark_assigned(tmp_path, address):
    run_apart(on_simulated_gpus, str(tmp_path), address, NUMBA_ENABLE_CUDASIM=1)
