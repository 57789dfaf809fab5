"""Histograms, accumulated in shared memory.

A block takes a *window* of one node's bins, as many as its shared memory holds, and a share of the
node's rows. Shared memory adds only 32 bits atomically, so a sum is two words with a carry.
"""

from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.trees.cuda import card
from spark_hist_boost.trees.cuda.partition import launch_on_runs
from spark_hist_boost.trees.cuda.threads import clear, first_item, item_step
from spark_hist_boost.trees.cuda.translation import device_function

WINDOW = 2448  # bins of five words: the 48 KB that a block gets on every card
_LOW, _COUNT, _WORDS = 0xFFFFFFFF, 4, 5


def build(
    runs: np.ndarray, starts: np.ndarray, bins: Any, order: Any, gradient_pairs: Any
) -> np.ndarray:
    """int64 (runs, bins, 3). All runs are of one tree, whose columns have these starts."""
    drawn = np.flatnonzero(np.diff(starts))
    starts = np.append(starts[drawn], starts[-1])
    firsts = np.arange(0, starts[-1], WINDOW)
    spans = starts.searchsorted(firsts, "right") - 1, starts[:-1].searchsorted(firsts + WINDOW)
    out = cuda.device_array(len(runs) * int(starts[-1]) * 3, np.int64)
    card.launch(clear, 1, len(out), out)
    layout = map(cuda.to_device, (np.column_stack(spans), drawn, starts))
    launch_on_runs(
        add_rows, runs.repeat(len(firsts), axis=0), order, bins, gradient_pairs, *layout, out
    )
    return out.copy_to_host().reshape(len(runs), -1, 3)


@device_function
def _add_wide(words: Any, lane: int, cell: int, value: int) -> None:
    low = value & _LOW
    carry = np.int64(cuda.atomic.add(words, (lane, cell), np.uint32(low))) + low >> 32
    cuda.atomic.add(words, (lane + 1, cell), np.uint32((value >> 32) + carry & _LOW))


@device_function
def _hand_in(words: Any, cells: int, out: Any, first: int) -> None:
    for cell in range(cuda.threadIdx.x, cells, cuda.blockDim.x):
        if words[_COUNT, cell]:
            for lane in range(2):
                low, high = np.int64(words[2 * lane, cell]), np.int64(words[2 * lane + 1, cell])
                cuda.atomic.add(out, 3 * (first + cell) + lane, high << 32 | low)
            cuda.atomic.add(out, 3 * (first + cell) + 2, np.int64(words[_COUNT, cell]))


@cuda.jit
def add_rows(
    runs: Any,
    order: Any,
    bins: Any,
    gradient_pairs: Any,
    spans: Any,
    columns: Any,
    starts: Any,
    out: Any,
) -> None:
    """`runs` repeats a node for each window, and `spans` has the columns that reach into each."""
    words = cuda.shared.array((_WORDS, WINDOW), np.uint32)
    (tree, start, stop), window = runs[cuda.blockIdx.x], cuda.blockIdx.x % len(spans)
    if start + cuda.blockIdx.y * cuda.blockDim.x >= stop:
        return
    (first, last), all_cells = spans[window], starts[len(columns)]
    cells = min(WINDOW, all_cells - window * WINDOW)
    for cell in range(cuda.threadIdx.x, cells, cuda.blockDim.x):
        for lane in range(_WORDS):
            words[lane, cell] = 0
    cuda.syncthreads()
    own = first + cuda.threadIdx.x % (last - first)  # neighbours would meet in a few-valued column
    for place in range(start + first_item(), stop, item_step()):
        row = order[tree, place]
        gradient, hessian = gradient_pairs[tree, row, 0], gradient_pairs[tree, row, 1]
        for _ in range(last - first):
            own = own + 1 if own + 1 < last else first
            cell = starts[own] + bins[row, columns[own]] - window * WINDOW
            if 0 <= cell < cells:
                _add_wide(words, 0, cell, gradient)
                _add_wide(words, 2, cell, hessian)
                cuda.atomic.add(words, (_COUNT, cell), np.uint32(1))
    cuda.syncthreads()
    _hand_in(words, cells, out, cuda.blockIdx.x // len(spans) * all_cells + window * WINDOW)
