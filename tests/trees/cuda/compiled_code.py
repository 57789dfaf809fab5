"""Every kernel through NVIDIA's compiler, which needs no GPU. `test_cuda.py` runs this."""

import re
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from numba import cuda
from numba.cuda.types import UniTuple, float32, float64, int64, uint8, uint16, uint32, uint64

from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.regression import RobustLoss, regression_losses
from spark_hist_boost.trees.cuda import binning, device, gradients, histograms, partition
from spark_hist_boost.trees.cuda.gradients import gradient_kernel
from tests.processes import run

FLOATS, WORDS, TABLE, ORDER = float64[::1], int64[::1], int64[:, ::1], uint32[:, ::1]
SCORES, PAIRS, BYTES = float64[:, ::1], int64[:, :, ::1], uint8[:, ::1]
REGRESSION = regression_losses(0.5, 1, 1.5).values()
GRADED = [loss.graded() for loss in REGRESSION if isinstance(loss, RobustLoss)]
LOSSES = [LogisticLoss, SoftmaxLoss, *map(type, [*REGRESSION, *GRADED])]
SIGNATURES = [
    (binning.bin_cells, [float32[:, ::1], WORDS, WORDS, WORDS, FLOATS, BYTES]),
    (binning.bin_cells, [SCORES, WORDS, WORDS, WORDS, FLOATS, uint16[:, ::1]]),
    (gradients.draw_bag, [uint64[::1], uint64, uint64, BYTES]),
    (gradients.gather_residuals, [uint32[::1], SCORES, FLOATS, PAIRS, FLOATS, WORDS]),
    (partition.number_rows, [ORDER]),
    (partition.partition_rows, [TABLE, ORDER, BYTES, WORDS, BYTES, TABLE, ORDER]),
    (partition.copy_rows, [TABLE, ORDER, ORDER]),
    (partition.add_values, [TABLE, ORDER, FLOATS, SCORES]),
]


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """Numba asks the card at hand what to compile device functions for."""
    gpu = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)


def ptx_of(kernel, types):
    """It must assemble, with few enough registers for a block of threads."""
    ptx = cuda.compile_ptx(kernel.py_func, tuple(types), cc=(9, 0))[0]
    assembler = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        printed = run(assembler, "--verbose", "--gpu-name=sm_90", "kernel.ptx", cwd=folder)
    assert int(re.search(r"Used (\d+) registers", printed)[1]) * device.THREADS <= 1 << 16
    return ptx


def fusable(ptx):
    """The assembler may fuse a product too, unless it names its rounding."""
    return re.findall(r"\b(?:fma\.\w+|mad\.\w+|mul|div\.approx|div\.full)\.f(?:32|64)", ptx)


@pytest.mark.parametrize(("kernel", "types"), SIGNATURES)
def test_kernels_compile(kernel, types):
    assert not fusable(ptx_of(kernel, types))


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_round_as_on_the_cpu(loss):
    types = [
        SCORES,
        FLOATS,
        FLOATS,
        float64,
        UniTuple(float64, 2),
        uint16[::1],
        int64,
        PAIRS,
        TABLE,
    ]
    ptx = ptx_of(gradient_kernel(loss), types)
    assert "mul.rn.f64" in ptx
    assert not fusable(ptx)


def test_a_plain_product_would_be_fused():
    @cuda.jit
    def plain(values):
        values[0] += values[1] * values[2]

    assert fusable(ptx_of(plain, [FLOATS]))


def test_histograms_add_in_shared_memory():
    ptx = ptx_of(histograms.add_rows, [TABLE, ORDER, BYTES, PAIRS, TABLE, WORDS, WORDS, WORDS])
    assert "atom.shared.add.u32" in ptx
    assert int(re.search(r"\.shared .*\[(\d+)\]", ptx)[1]) <= 48 * 1024
