"""The step from rows to blocks, with the search for each value's bin on the GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost.data.binning import Bins, bin_of_value
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix
from spark_hist_boost.trees.cuda import card
from spark_hist_boost.trees.cuda.threads import first_item, item_step
from spark_hist_boost.trees.cuda.translation import on_device

_bin_of = on_device(bin_of_value)


def dense_bins(
    address: str | None, bins: Bins, features: Features
) -> Iterator[tuple[slice, np.ndarray]]:
    """As `Bins.dense_bins`, where all columns are dense. Numbers cross as they are stored."""
    numbers, columns = features.numbers, np.arange(len(bins.slots))
    if isinstance(numbers, DenseMatrix):
        values, places = numbers.values, bins.slots.astype(np.int64)
    else:
        values, places = numbers.columns(bins.slots, 0, len(features)), columns
    with card.using(address):
        out = cuda.device_array((len(features), len(columns)), bins.dtype)
        edges = cuda.to_device(bins.edge_starts), cuda.to_device(np.append(bins.edges, 0))
        _fill(values, places, columns, edges, out)
        if bins.vocabularies:
            codes = [features.codes(*own) for own in sorted(bins.vocabularies.items())]
            _fill(np.column_stack(codes), np.arange(len(codes)), bins.categorical, edges, out)
        binned = out.copy_to_host()
    yield slice(0, len(features)), binned


def _fill(
    values: np.ndarray, places: np.ndarray, columns: np.ndarray, edges: tuple, out: Any
) -> None:
    """Bin these places of the values as these columns."""
    arrays = map(cuda.to_device, (np.ascontiguousarray(values), places, columns))
    card.launch(bin_cells, 1, len(values) * len(columns), *arrays, *edges, out)


@cuda.jit
def bin_cells(values: Any, places: Any, columns: Any, starts: Any, edges: Any, out: Any) -> None:
    for cell in range(first_item(), len(values) * len(columns), item_step()):
        row, own = cell // len(columns), cell % len(columns)
        column, value = columns[own], np.float64(values[row, places[own]])
        out[row, column] = _bin_of(value, edges, starts[column], starts[column + 1])
