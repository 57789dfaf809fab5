"""The step from rows to blocks, with the search for each value's bin on the GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.data.binning import Bins, bin_of_value
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix
from spark_hist_boost.trees.cuda import device
from spark_hist_boost.trees.cuda.device import first_item, item_step
from spark_hist_boost.trees.cuda.translation import on_device

_bin_of = on_device(bin_of_value)


def dense_bins(
    address: str | None, bins: Bins, features: Features
) -> Iterator[tuple[slice, np.ndarray]]:
    """Do what `Bins.dense_bins` does, on a GPU. Numbers are uploaded as they are stored."""
    numbers, columns = features.numbers, np.arange(len(bins.slots))
    if isinstance(numbers, DenseMatrix):
        values, places = numbers.values, bins.slots.astype(np.int64)
    else:
        values, places = numbers.columns(bins.slots, 0, len(features)), columns
    with device.using(address):
        out = cuda.device_array((len(features), len(columns)), bins.dtype)
        edges = cuda.to_device(bins.edge_starts), cuda.to_device(np.append(bins.edges, 0))
        _fill(values, places, columns, edges, out)
        if bins.vocabularies:
            codes = [features.codes(*entry) for entry in sorted(bins.vocabularies.items())]
            _fill(np.column_stack(codes), np.arange(len(codes)), bins.categorical, edges, out)
        binned = out.copy_to_host()
    yield slice(0, len(features)), binned


def _fill(
    values: np.ndarray, places: np.ndarray, columns: np.ndarray, edges: tuple, out: Any
) -> None:
    """Bin `values[:, places]` into `out[:, columns]`."""
    arrays = map(cuda.to_device, (np.ascontiguousarray(values), places, columns))
    device.launch(bin_cells, 1, len(values) * len(columns), *arrays, *edges, out)


@cuda.jit
def bin_cells(values: Any, places: Any, columns: Any, starts: Any, edges: Any, out: Any) -> None:
    """A thread bins one value at a time. `starts` are where each column's `edges` begin."""
    for cell in range(first_item(), len(values) * len(columns), item_step()):
        row, index = cell // len(columns), cell % len(columns)
        column, value = columns[index], np.float64(values[row, places[index]])
        out[row, column] = _bin_of(value, edges, starts[column], starts[column + 1])
