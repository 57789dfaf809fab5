"""Sorting a shard's columns, once, for exact splits.

Each distinct value of each column has a *rank*. A column's ranks are consecutive: its negative
values, its positive ones, then NaN. Zeros are not stored. An *entry* is a uint64 with a rank in the
high half and a row in the low one, so entries sort by column and value.

The entries of a frequent column are also cut into *stretches* of equal length, numbered from 1 by
ascending value. None has values of both signs. Rows with 0 or NaN get the number 0. A stretch's
number serves as a bin, so `hist/dense.py` can sum each stretch's gradient pairs.
"""

from collections.abc import Iterator

import numpy as np

from spark_hist_boost.arena import Arena
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.column_blocks import ColumnBlock
from spark_hist_boost.errors import FitError
from spark_hist_boost.trees.hist.layout import Packing

RANK_SHIFT = np.uint64(32)
STRETCHES = 256
_MOST_RANKS = 2**32 - 1

# A row of `bounds`, int64: a column, and the ranks at which its parts start and at which it stops.
COLUMN, NEGATIVE, POSITIVE, MISSING, STOP = range(5)


def lay_out_sorted(block: ColumnBlock, outputs: int, store: Store) -> None:
    """Store a block's sorted entries, each rank's value and column, and the stretches."""
    count = np.count_nonzero(block.values.cells) + np.count_nonzero(block.listing.values)
    entries = np.empty(count, np.uint64)
    distinct, bounds, used, ranks = [], [], 0, 0
    stretches = np.zeros(block.values.cells.shape[::-1], np.uint8)
    for part, (columns, values, rows) in enumerate(_sorted_parts(block)):
        if part < len(stretches):
            stretches[part, rows] = _stretches(values)
        new = _starts_a_rank(columns, values)
        distinct.append(values[new])
        bounds.append(_bounds(columns[new], distinct[-1], ranks))
        entry_ranks = new.cumsum(dtype=np.uint64) + np.uint64(ranks) - np.uint64(1)
        entries[used : used + len(rows)] = entry_ranks << RANK_SHIFT | rows.astype(np.uint64)
        used, ranks = used + len(rows), ranks + len(distinct[-1])
    if ranks > _MOST_RANKS:
        raise FitError(f"A worker got over {_MOST_RANKS:,} distinct values. Raise numWorkers.")
    table = store["bounds"] = np.concatenate(bounds)
    lengths = table[:, STOP] - table[:, NEGATIVE]
    store["rank_columns"] = np.arange(len(table), dtype=np.uint32).repeat(lengths)
    store["peaks"] = np.zeros(outputs, np.int64)
    starts = store["stretch_starts"] = np.arange(len(stretches) + 1) * STRETCHES
    store["stretches"] = Packing.of(starts).slabs_from(stretches, Arena())
    store["rank_values"] = np.concatenate(distinct, dtype=np.float64)
    store["entries"], store["entry_order"] = entries, np.zeros((outputs, used), np.uint64)


def _sorted_parts(block: ColumnBlock) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield sorted columns, values and rows: for each frequent column, then for all the rest."""
    for column, cells in zip(block.values.columns, block.values.cells.T, strict=True):
        rows = np.flatnonzero(cells)
        values = cells[rows]
        order = values.argsort()
        yield np.full(len(rows), column, np.uint32), values[order], rows[order]
    _, rows, columns, values = block.listing
    order = np.flatnonzero(values)
    order = order[values[order].argsort()]
    order = order[columns[order].argsort(kind="stable")]
    yield columns[order], values[order], rows[order]


def _stretches(values: np.ndarray) -> np.ndarray:
    """Number the stretches of a column's sorted values. Positive ones skip a number."""
    numbers = np.arange(len(values)) * (STRETCHES - 2) // max(len(values), 1) + 1 + (values > 0)
    return np.where(np.isnan(values), 0, numbers)


def _starts_a_rank(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    new = np.ones(len(values), np.bool_)
    other_value = (values[1:] != values[:-1]) & ~np.isnan(values[:-1])
    new[1:] = other_value | (columns[1:] != columns[:-1])
    return new


def _bounds(columns: np.ndarray, values: np.ndarray, first_rank: int) -> np.ndarray:
    """Return rows of `bounds`, given the column and the value of each rank from `first_rank`."""
    runs = run_bounds(columns)
    starts, stops = runs[:-1], runs[1:]
    positive = starts + np.add.reduceat(values < 0, starts, dtype=np.int64)
    ranks = np.column_stack([starts, positive, stops - np.isnan(values[stops - 1]), stops])
    return np.column_stack([columns[starts], ranks + first_rank])
