"""A task's GPU: choosing it, reusing its memory, and launching kernels on it.

Every kernel works on *runs* of items, such as the rows of several nodes. `launch` gives each run
its own `blockIdx.x`, and the threads of that run stride over its items from `first_item` in steps
of `item_step`.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.cudadrv import driver

from spark_hist_boost.errors import FitError
from spark_hist_boost.trees.cuda.translation import device_function

THREADS = 512  # in a block
MAX_BLOCKS = 528  # for one run: four for each multiprocessor of a large GPU
ITEMS_PER_THREAD = 16  # Fewer would not repay a block's set-up.

_LOCK = threading.RLock()  # The shards of one process take turns.
_OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"

warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")  # Small leaves are normal.


@contextmanager
def using(address: str | None) -> Iterator[None]:
    """Make the GPU that Spark assigned the current one. Without an address, take the first."""
    try:
        with _LOCK, _gpu_at(address or "0"):
            yield
            _free_unused()
    except Exception as error:  # The driver's bindings have several classes for this error.
        if _OUT_OF_MEMORY not in str(error):
            raise
        raise FitError("The GPU ran out of memory. Use more GPUs, or device='cpu'.") from None


def require_memory(needed: int) -> None:
    """Raise unless the current GPU has so many bytes free."""
    if needed > (free := cuda.current_context().get_memory_info().free):
        raise FitError(
            f"A worker's rows need {needed / 2**20:,.0f} MB on its GPU, and {free / 2**20:,.0f} MB "
            "are free. Use more GPUs, with a higher numWorkers, or device='cpu'."
        )


class Workspace:
    """Named arrays on the GPU that are used again, since allocating costs more than a small kernel.

    Asking for a name overwrites what was last given under it. Only an array's length may vary.
    Copies call the driver directly, because the arrays' own methods mostly spend time on checks.
    """

    def __init__(self) -> None:
        self._slices: dict[str, dict[int, Any]] = {}  # by name and length; the longest owns them
        self._pinned = np.empty(0, np.int64)  # Page-locked memory takes a copy in one transfer.

    def empty(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return an array with arbitrary content."""
        slices, length = self._slices.get(name, {}), shape[0]
        if length not in slices:
            if length > max(slices, default=-1):
                room = 1 << (length - 1).bit_length()
                slices = self._slices[name] = {room: cuda.device_array((room, *shape[1:]), dtype)}
            slices[length] = slices[max(slices)][:length]
        return slices[length]

    def upload(self, name: str, values: np.ndarray) -> Any:
        """Return a copy of `values`."""
        array = self.empty(name, values.shape, values.dtype)
        if values.size:
            driver.host_to_device(array, np.ascontiguousarray(values), values.nbytes)
        return array

    def zeros(self, name: str, shape: tuple[int, ...]) -> Any:
        """Return an int64 array of zeros."""
        array = self.empty(name, shape, np.int64)
        driver.device_memset(array, 0, 8 * array.size)
        return array

    def download(self, array: Any) -> np.ndarray:
        """Return a copy of an int64 array, which the next download overwrites."""
        if len(self._pinned) < array.size:
            self._pinned = cuda.pinned_array(2 * array.size, np.int64)
        values = self._pinned[: array.size].reshape(array.shape)
        if array.size:
            driver.device_to_host(values, array, values.nbytes)
        return values


def launch(kernel: Any, runs: int, longest: int, *arguments: Any) -> None:
    """Start `kernel` on so many runs, of at most `longest` items each."""
    if runs and longest:
        blocks = min(-(-longest // (THREADS * ITEMS_PER_THREAD)), MAX_BLOCKS)
        kernel[(int(runs), int(blocks)), THREADS](*arguments)


@device_function
def first_item() -> int:
    return cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x


@device_function
def item_step() -> int:
    return cuda.gridDim.y * cuda.blockDim.x


@cache
def _gpu_at(address: str) -> Any:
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


def _free_unused() -> None:
    """Free dropped arrays now. Numba frees in batches, and an idle worker would keep the last."""
    if not cuda.config.ENABLE_CUDASIM:
        cuda.current_context().memory_manager.deallocations.clear()
