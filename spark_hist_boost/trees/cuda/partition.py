"""Which rows are in which node, as in `trees/hist/partition.py`, but on a GPU.

A node's rows lie together in its tree's order. Unlike on the CPU they are not ascending, since sums
of integers need no order.
Kernels take *runs* of rows: int64 (runs, 3), of a tree, a start and a stop.
"""

from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.trees.cuda import device
from spark_hist_boost.trees.cuda.device import Workspace, first_item, item_step
from spark_hist_boost.trees.hist.partition import (
    PARENT,
    START,
    STOP,
    TREE,
    UNUSED_START,
    UNUSED_STOP,
)

TILE = 4096  # A block partitions this many rows at once. They stay close, which keeps reads local.


def runs_of(records: np.ndarray) -> np.ndarray:
    """Return a run for each node's rows in the bag, and then for each node's rows out of it."""
    ranges = [TREE, START, STOP], [TREE, UNUSED_START, UNUSED_STOP]
    return np.concatenate([records.take(fields, axis=1) for fields in ranges])


def child_records(records: np.ndarray, nodes: np.ndarray, middles: np.ndarray) -> np.ndarray:
    """Return the records of the nodes' children. `middles` are where their `runs_of` were split."""
    children = records[nodes.repeat(2)]
    children[:, PARENT] = nodes.repeat(2)
    children[::2, [STOP, UNUSED_STOP]] = middles.reshape(2, -1).T
    children[1::2, [START, UNUSED_START]] = middles.reshape(2, -1).T
    return children


def launch_on_runs(workspace: Workspace, kernel: Any, runs: np.ndarray, *arguments: Any) -> None:
    """Start a kernel whose first argument is `runs`."""
    longest = (runs[:, 2] - runs[:, 1]).max(initial=0)
    device.launch(kernel, len(runs), longest, workspace.upload("runs", runs), *arguments)


class RowOrder:
    """Each tree's order of a shard's rows: uint32 (trees, rows)."""

    def __init__(self, workspace: Workspace, trees: int, rows: int) -> None:
        self._workspace = workspace
        self.rows, self._spare = (cuda.device_array((trees, rows), np.uint32) for _ in range(2))

    def reset(self) -> None:
        device.launch(number_rows, *self.rows.shape, self.rows)

    def partition(
        self, runs: np.ndarray, bins: Any, columns: np.ndarray, bitmaps: np.ndarray
    ) -> np.ndarray:
        """Move the rows whose bin has its bit set to the front of each run, and return their stops.

        Each run has a column of `bins`, and a bitmap over that column's bins.
        """
        workspace = self._workspace
        cursors = workspace.upload("cursors", runs[:, 1:])
        splits = (
            workspace.upload("split columns", columns),
            workspace.upload(f"bitmaps of {bitmaps.shape[1]} bytes", bitmaps),
        )
        launch_on_runs(
            workspace, partition_rows, runs, self.rows, bins, *splits, cursors, self._spare
        )
        launch_on_runs(workspace, copy_rows, runs, self._spare, self.rows)
        return workspace.download(cursors)[:, 0].copy()


@cuda.jit
def number_rows(order: Any) -> None:
    for row in range(first_item(), order.shape[1], item_step()):
        order[cuda.blockIdx.x, row] = row


@cuda.jit
def partition_rows(
    runs: Any, order: Any, bins: Any, columns: Any, bitmaps: Any, cursors: Any, out: Any
) -> None:
    """Write each run to `out` with its left rows first.

    A block partitions a tile in shared memory, and then claims room for it at both ends of the run.
    `cursors` (runs, 2) begin as the runs' starts and stops, and meet where the left rows end.
    """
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
            row_bin = np.int64(bins[row, column])
            if bitmaps[run, row_bin >> 3] << (row_bin & 7) & 0x80:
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
    """Add each run's leaf value to the scores of its rows."""
    tree, start, stop = runs[cuda.blockIdx.x]
    for place in range(start + first_item(), stop, item_step()):
        scores[tree, order[tree, place]] += values[cuda.blockIdx.x]
