"""The GPU's kernels against the CPU's. `test_cuda.py` runs this in the simulator, and on a GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

from spark_hist_boost import FitError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.losses.exact import ExactSum, from_digits
from spark_hist_boost.losses.metrics import CLASS_METRICS
from spark_hist_boost.losses.regression import AbsoluteLoss, regression_losses
from spark_hist_boost.trees.cuda import device, histograms, partition
from spark_hist_boost.trees.cuda.gradients import LANES, SUM_WORDS, gradient_kernel, joined_lanes
from spark_hist_boost.trees.cuda.strategy import GpuStrategy
from tests.local import fit, sample

# 32-bit words wrap by design, and small leaves make small grids.
pytestmark = pytest.mark.filterwarnings("ignore:overflow", "ignore:.*Grid size")

IS_SIMULATED = cuda.config.ENABLE_CUDASIM
ROWS = 90 if IS_SIMULATED else 200_000
USUAL = {"max_iter": 2, "max_leaves": 4, "categorical": [4], "min_instances_per_node": 3}
USUAL |= {"min_instances_per_category": 3, "category_smoothing": 1, "step_size": 0.7}
RANDOM = np.random.default_rng(0)
WEIGHTS, OFFSETS = RANDOM.integers(1, 9, ROWS) / 7, RANDOM.normal(0, 0.3, ROWS)


def shared_array(block, shape, dtype):
    """The simulator's own looks and then allocates, so two threads can get different arrays."""
    return block._allocations.setdefault(sys._getframe(1).f_lineno, np.empty(shape, dtype))


@pytest.fixture(autouse=True)
def small_launches(monkeypatch):
    """A simulated thread is a Python thread. Few rows must still fill several blocks and tiles."""
    if IS_SIMULATED:
        sys.setswitchinterval(1e-5)  # the simulator waits for its threads in a busy loop
        monkeypatch.setattr("numba.cuda.simulator.kernelapi.FakeCUDAShared.array", shared_array)
        for module, name, value in [
            (device, "THREADS", 3),
            (device, "MAX_BLOCKS", 2),
            (device, "ITEMS_PER_THREAD", 8),
            (partition, "TILE", 16),
            (histograms, "WINDOW", 50),
        ]:
            monkeypatch.setattr(module, name, value)


def check(x, y, *, transport=LocalTransport, **params):
    on_gpu = fit(x, y, **USUAL | params, transport=transport, on_gpu=True)
    assert isinstance(on_gpu.learner.strategy, GpuStrategy)
    assert on_gpu.same_as(fit(x, y, **USUAL | params))
    assert (on_gpu.trees.feature >= 0).any()


@pytest.mark.parametrize(
    "loss", regression_losses(0.8, 0.5, 1.3).values(), ids=lambda own: own.name
)
def test_regression(loss):
    x, y = sample(ROWS)
    check(x, np.abs(y), weights=WEIGHTS, offsets=OFFSETS, loss=loss)


@pytest.mark.parametrize("classes", [2, 3])
def test_classes_with_sampling_and_validation(classes):
    sampling = {"subsampling_rate": 0.7, "feature_fraction": 0.6}
    validation = {"held_out": np.arange(ROWS) % 4 == 0, "metrics": [CLASS_METRICS["logloss"]]}
    check(*sample(ROWS, classes=classes), classify=True, **sampling, **validation)


@pytest.mark.parametrize("precision", ["low", "full"])
def test_gradient_precision(precision):
    check(*sample(ROWS, classes=2), weights=WEIGHTS, classify=True, gradient_precision=precision)


def test_float32_values_sparse_vectors_and_wide_bins():
    x, y = sample(max(ROWS, 300))
    check(x.astype(np.float32), y, max_bins=1000, max_iter=1, min_instances_per_node=1, parts=2)
    x[np.arange(len(x)) % 5 > 0] = 0
    check(x, y, sparse=3, categorical=[], max_iter=1)


def test_a_shard_with_no_rows():
    x, y = np.tile([[0.0] * 5, [1.0] * 5], (6, 1)), np.tile([0.0, 1.0], 6)
    check(x, y, transport=lambda blocks: LocalTransport(blocks, 3), subsampling_rate=0.9)


def test_a_fit_moves_between_gpu_and_cpu_workers():
    attempts = []

    class Failing(LocalTransport):
        def __init__(self, blocks):
            super().__init__(blocks, 2, can_link=not len(attempts) % 2)

        def start(self, strategy, snapshot):
            attempts.append(strategy if self.costs.can_link else strategy.for_short_tasks())
            self.rounds_left = 3 if self.costs.can_link else 6
            super().start(attempts[-1], snapshot)

        def ask(self, request):
            self.rounds_left -= 1
            if self.rounds_left < 0:
                raise StateLost
            return super().ask(request)

    check(*sample(ROWS), transport=Failing, max_iter=6, max_leaves=5)
    assert len(attempts) >= 3


def test_magnitudes_are_exact_at_every_exponent():
    exponents = np.arange(-1074, 1023, 5)
    values = np.ldexp(RANDOM.uniform(-1, 1, len(exponents)), exponents)
    sums = cuda.to_device(np.zeros((SUM_WORDS, LANES), np.int64))
    given = map(cuda.to_device, (values[None], np.zeros(len(values)), np.ones(1)))
    pairs = cuda.device_array((1, len(values), 2), np.int64)
    rounding = (1.0, 1.0), cuda.device_array(0, np.uint16), 0
    device.launch(
        gradient_kernel(AbsoluteLoss), 1, len(values), *given, 0.0, *rounding, pairs, sums
    )
    digits, exponents = joined_lanes(sums.copy_to_host())
    assert from_digits(digits[2]) == ExactSum(absolute=True).add(values).total()
    # The gradients are 1 or -1 unless the value is 0, and the hessians are 1.
    counts = np.count_nonzero(values), len(values)
    assert exponents.tolist() == [[count, 1023 * count, 1023**2 * count, 1023] for count in counts]


def test_too_little_memory_is_named(monkeypatch):
    nearly_full = SimpleNamespace(free=1 << 20)
    manager = SimpleNamespace(deallocations=[])
    context = SimpleNamespace(get_memory_info=lambda: nearly_full, memory_manager=manager)
    monkeypatch.setattr(cuda, "current_context", lambda: context)
    with pytest.raises(FitError, match=r"need \d+ MB on its GPU, and 1 MB are free"):
        check(*sample(ROWS))
