"""Histograms on a GPU, accumulated in shared memory.

A block of threads takes a *window* of one node's bins, as many as its shared memory holds, and a
share of the node's rows. At its end it adds the window to the node's histogram in global memory.
Shared memory adds only 32 bits atomically, so each 64-bit sum is two words with a carry.
"""

from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.trees.cuda.device import Workspace, first_item, item_step
from spark_hist_boost.trees.cuda.partition import launch_on_runs
from spark_hist_boost.trees.cuda.translation import device_function

WINDOW = 2448  # bins of five words: the 48 KB that a block gets on every GPU
_LOW, _COUNT, _WORDS = 0xFFFFFFFF, 4, 5


def build(
    workspace: Workspace,
    runs: np.ndarray,
    starts: np.ndarray,
    bins: Any,
    order: Any,
    gradient_pairs: Any,
) -> np.ndarray:
    """Return each run's histogram, as int64 (runs, bins, 3), until the workspace's next download.

    All runs are of one tree, whose columns' bins begin at `starts`. A column that the tree has not
    sampled has no bins.
    """
    columns = np.flatnonzero(np.diff(starts))
    starts = np.append(starts[columns], starts[-1])
    firsts = np.arange(0, starts[-1], WINDOW)
    spans = np.column_stack(
        [starts.searchsorted(firsts, "right") - 1, starts[:-1].searchsorted(firsts + WINDOW)]
    )
    out = workspace.zeros("histograms", (len(runs) * int(starts[-1]) * 3,))
    layout = map(workspace.upload, ("spans", "columns", "starts"), (spans, columns, starts))
    by_window = runs.repeat(len(firsts), axis=0)
    launch_on_runs(workspace, add_rows, by_window, order, bins, gradient_pairs, *layout, out)
    return workspace.download(out).reshape(len(runs), -1, 3)


@device_function
def _add_wide(words: Any, lane: int, cell: int, value: int) -> None:
    """Add an int64 to the two words from `lane` on. A small value rarely changes the high one."""
    low = value & _LOW
    carry = np.int64(cuda.atomic.add(words, (lane, cell), np.uint32(low))) + low >> 32
    high = (value >> 32) + carry & _LOW
    if high:
        cuda.atomic.add(words, (lane + 1, cell), np.uint32(high))


@device_function
def _flush(words: Any, cells: int, out: Any, first: int) -> None:
    """Add a block's window to the flat histograms, from the bin `first` on."""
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
    """Add each run's rows to one window of its histogram in `out`.

    `runs` repeats a node once for each window, and `spans` (windows, 2) has the range of `columns`
    that reach into each. `bins` is (rows, all columns).
    """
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
    # Threads start at different columns, or they would collide in one that has few values.
    column = first + cuda.threadIdx.x % (last - first)
    for place in range(start + first_item(), stop, item_step()):
        row = order[tree, place]
        gradient, hessian = gradient_pairs[tree, row, 0], gradient_pairs[tree, row, 1]
        for _ in range(last - first):
            column = column + 1 if column + 1 < last else first
            cell = starts[column] + bins[row, columns[column]] - window * WINDOW
            if 0 <= cell < cells:
                _add_wide(words, 0, cell, gradient)
                _add_wide(words, 2, cell, hessian)
                cuda.atomic.add(words, (_COUNT, cell), np.uint32(1))
    cuda.syncthreads()
    _flush(words, cells, out, cuda.blockIdx.x // len(spans) * all_cells + window * WINDOW)
