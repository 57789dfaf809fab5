"""Which items of a run a thread takes, as `card.launch` lays the threads out."""

from typing import Any

from numba import cuda

from spark_hist_boost.trees.cuda.translation import device_function


@device_function
def first_item() -> int:
    return cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x


@device_function
def item_step() -> int:
    return cuda.gridDim.y * cuda.blockDim.x


@cuda.jit
def clear(array: Any) -> None:
    for item in range(first_item(), len(array), item_step()):
        array[item] = 0
