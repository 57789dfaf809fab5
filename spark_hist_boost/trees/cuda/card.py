"""A task's GPU: choosing it, and launching kernels on it."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import cuda

from spark_hist_boost.errors import FitError

THREADS = 512  # in a block
MOST_BLOCKS = 528  # along one run of rows: four for each multiprocessor of a large card
ITEMS_A_THREAD = 16  # fewer would not repay a block's set-up

_LOCK = threading.RLock()  # a process's shards take turns
_OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"

warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")  # small leaves are no fault


@contextmanager
def using(address: str | None) -> Iterator[None]:
    """`address` is the one that Spark assigned. Without one, the first GPU is taken."""
    try:
        with _LOCK, _card_at(address or "0"):
            yield
            _free_unused()
    except Exception as error:  # the driver's bindings have several classes for it
        if _OUT_OF_MEMORY not in str(error):
            raise
        raise FitError("The GPU ran out of memory. Use more GPUs, or device='cpu'.") from None


def _free_unused() -> None:
    """Numba frees in batches, and an idle Python worker would keep the last one."""
    if not cuda.config.ENABLE_CUDASIM:
        cuda.current_context().memory_manager.deallocations.clear()


def _card_at(address: str) -> Any:
    if not cuda.is_available():
        raise FitError(
            "device='cuda' found no GPU with a working CUDA driver on a worker. Ask Spark for GPUs "
            "as conf/gpu.conf does, or use device='cpu'."
        )
    if not (address.isdecimal() and int(address) < len(cuda.gpus)):
        raise FitError(
            f"Spark assigned the GPU '{address}', but CUDA numbers {len(cuda.gpus)} from 0 on that "
            "worker. Check the discovery script and CUDA_VISIBLE_DEVICES."
        )
    return cuda.gpus[int(address)]


def require_memory(needed: int) -> None:
    if needed > (free := cuda.current_context().get_memory_info().free):
        raise FitError(
            f"A worker's rows need {needed / 2**20:,.0f} MB on its GPU, and {free / 2**20:,.0f} MB "
            "are free. Use more GPUs, with a higher numWorkers, or device='cpu'."
        )


def launch(kernel: Any, runs: int, longest: int, *arguments: Any) -> None:
    """Blocks with the same x share a run, which has at most `longest` items."""
    if runs and longest:
        blocks = min(-(-longest // (THREADS * ITEMS_A_THREAD)), MOST_BLOCKS)
        kernel[(int(runs), int(blocks)), THREADS](*arguments)
