"""Which rows are in which node, as in `trees/hist/partition.py`, but in no order within a node.

Sums of integers need none. Kernels take *runs*: int64 (runs, 3), of a tree, a start and a stop.
"""

from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.trees.cuda import card
from spark_hist_boost.trees.cuda.threads import first_item, item_step
from spark_hist_boost.trees.hist.partition import (
    PARENT,
    START,
    STOP,
    TREE,
    UNUSED_START,
    UNUSED_STOP,
)

TILE = 4096  # rows that a block parts together. They stay neighbours, which keeps reads local


def runs_of(records: np.ndarray) -> np.ndarray:
    """Each node's rows in the bag, and then each one's rows out of it."""
    ranges = [TREE, START, STOP], [TREE, UNUSED_START, UNUSED_STOP]
    return np.concatenate([records.take(fields, axis=1) for fields in ranges])


def child_records(records: np.ndarray, nodes: np.ndarray, middles: np.ndarray) -> np.ndarray:
    """Two for each node, given where its `runs_of` were parted."""
    children = records[nodes.repeat(2)]
    children[:, PARENT] = nodes.repeat(2)
    children[::2, [STOP, UNUSED_STOP]] = middles.reshape(2, -1).T
    children[1::2, [START, UNUSED_START]] = middles.reshape(2, -1).T
    return children


def launch_on_runs(kernel: Any, runs: np.ndarray, *arguments: Any) -> None:
    longest = (runs[:, 2] - runs[:, 1]).max(initial=0)
    card.launch(kernel, len(runs), longest, cuda.to_device(runs), *arguments)


class Order:
    def __init__(self, trees: int, rows: int) -> None:
        self.rows, self._spare = (cuda.device_array((trees, rows), np.uint32) for _ in range(2))

    def reset(self) -> None:
        card.launch(number_rows, *self.rows.shape, self.rows)

    def part(
        self, runs: np.ndarray, bins: Any, columns: np.ndarray, bitmaps: np.ndarray
    ) -> np.ndarray:
        """Move the rows whose bin has its bit set to the front of each run. Returns their stops."""
        cursors = cuda.to_device(np.ascontiguousarray(runs[:, 1:]))
        splits = cuda.to_device(columns), cuda.to_device(bitmaps)
        launch_on_runs(part_rows, runs, self.rows, bins, *splits, cursors, self._spare)
        launch_on_runs(copy_rows, runs, self._spare, self.rows)
        return cursors.copy_to_host()[:, 0]


@cuda.jit
def number_rows(order: Any) -> None:
    for row in range(first_item(), order.shape[1], item_step()):
        order[cuda.blockIdx.x, row] = row


@cuda.jit
def part_rows(
    runs: Any, order: Any, bins: Any, columns: Any, bitmaps: Any, cursors: Any, out: Any
) -> None:
    """A block parts a tile in shared memory, and claims room for it at both ends of the run."""
    tile = cuda.shared.array(TILE, np.uint32)
    counts = cuda.shared.array(2, np.int32)  # of the left and the right rows
    claimed = cuda.shared.array(2, np.int64)
    run, thread = cuda.blockIdx.x, cuda.threadIdx.x
    tree, stop, column = runs[run, 0], runs[run, 2], columns[run]
    for start in range(runs[run, 1] + cuda.blockIdx.y * TILE, stop, cuda.gridDim.y * TILE):
        length = min(TILE, stop - start)
        if thread == 0:
            counts[0] = counts[1] = 0
        cuda.syncthreads()
        for place in range(thread, length, cuda.blockDim.x):
            row = order[tree, start + place]
            own = np.int64(bins[row, column])
            if bitmaps[run, own >> 3] << (own & 7) & 0x80:
                tile[cuda.atomic.add(counts, 0, 1)] = row
            else:
                tile[length - 1 - cuda.atomic.add(counts, 1, 1)] = row
        cuda.syncthreads()
        lefts = np.int64(counts[0])
        if thread == 0:
            claimed[0] = cuda.atomic.add(cursors, (run, 0), lefts)
            claimed[1] = cuda.atomic.add(cursors, (run, 1), lefts - length) - length
        cuda.syncthreads()
        for place in range(thread, length, cuda.blockDim.x):
            out[tree, claimed[0 if place < lefts else 1] + place] = tile[place]


@cuda.jit
def copy_rows(runs: Any, source: Any, order: Any) -> None:
    tree, start, stop = runs[cuda.blockIdx.x]
    for place in range(start + first_item(), stop, item_step()):
        order[tree, place] = source[tree, place]


@cuda.jit
def add_values(runs: Any, order: Any, values: Any, scores: Any) -> None:
    tree, start, stop = runs[cuda.blockIdx.x]
    for place in range(start + first_item(), stop, item_step()):
        scores[tree, order[tree, place]] += values[cuda.blockIdx.x]
