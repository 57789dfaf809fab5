"""Blocks for column-parallel training. They are partitioned by column, which transposes the data.

Each column has a *position* on a line, where it takes up room in proportion to its cost. A block
has some rows of the columns in one *span* of the line, so equal spans give the workers equal work.
Every block has its rows' labels.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import SlotIndex, offsets_of
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.data.blocks import (
    HASHES,
    LENGTHS,
    ArrayBlock,
    Arrays,
    RowCoder,
    row_order,
    taken,
)
from spark_hist_boost.data.hashing import key_of, row_checksum_of
from spark_hist_boost.data.matrix import DenseMatrix, Matrix
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.errors import FitError

_LINE = 2**31  # the length of the line
_DENSE_COST = 0.15  # the cost of a dense column's bin, where a sparse entry costs 1
_TABLE_DENSITY = 0.25  # the density from which exact values travel as a table


class _Table(NamedTuple):
    """Columns that store a bin or a value for every row."""

    columns: np.ndarray  # ascending
    positions: np.ndarray
    cells: np.ndarray  # (rows, columns)

    def within(self, span: tuple[int, int]) -> "_Table":
        kept = slice(*self.positions.searchsorted(span))
        return _Table(self.columns[kept], self.positions[kept], self.cells[:, kept].copy())


class _Entries(NamedTuple):
    """The entries of the columns that are in no table, by ascending position."""

    positions: np.ndarray
    rows: np.ndarray  # uint32
    keys: np.ndarray  # uint32: cells, or columns if splits are exact
    values: np.ndarray  # empty unless splits are exact

    def within(self, span: tuple[int, int]) -> "_Entries":
        kept = slice(*self.positions.searchsorted(span))
        return _Entries(*(array[kept] for array in self))


@dataclass(frozen=True)
class ColumnBlock:
    """Some rows of the columns in one span."""

    span: tuple[int, int]
    by_row: Arrays
    bins: _Table
    values: _Table  # the raw values of the denser columns with exact splits
    listing: _Entries

    @property
    def row_count(self) -> int:
        return len(self.by_row[HASHES])

    @property
    def row_checksum(self) -> np.ndarray:
        """A part of the checksum. The parts add up only if each row is in every span once."""
        start, stop = ({0: 0, _LINE: 1}.get(end, int(key_of("span", end))) for end in self.span)
        parts = np.array([self.span[0] == 0, (stop - start) % 2**64], np.uint64)
        return row_checksum_of(self.by_row[HASHES]) * parts

    def hash_partition(self, partitions: int, salt: int) -> list["ColumnBlock"]:
        """Divide the span into equal parts, each with all of the rows."""
        start, stop = self.span
        spans = pairwise(
            start + (stop - start) * part // partitions for part in range(partitions + 1)
        )
        return [
            ColumnBlock(
                span,
                self.by_row,
                self.bins.within(span),
                self.values.within(span),
                self.listing.within(span),
            )
            for span in spans
        ]


@dataclass(frozen=True)
class ColumnBinning:
    """Turns rows into `ColumnBlock`s that span all columns."""

    bins: Bins

    def blocks(self, rows: Rows, coder: RowCoder) -> Iterator[ColumnBlock]:
        for part, by_row in coder.parts(rows):
            first = 0
            for block in self.bins.binned(part, by_row):
                numbers = part.features.numbers.rows(first, first + block.row_count)
                first += block.row_count
                yield self._by_column(block, numbers)

    def _by_column(self, block: ArrayBlock, numbers: Matrix) -> ColumnBlock:
        dense, cells = self.bins.dense, block.by_entry["cells"]
        bins = _Table(dense, self._positions[dense], block.by_row.pop("bins"))
        lengths = block.by_row.pop(LENGTHS)
        listing = self._listed(numbers) if self.bins.exact else self._binned(lengths, cells)
        return ColumnBlock((0, _LINE), block.by_row, bins, self._tabled(numbers), listing)

    @cached_property
    def _positions(self) -> np.ndarray:
        costs = self.bins.densities.astype(np.float64)
        costs[self.bins.dense] = _DENSE_COST
        middles = (costs.cumsum() - costs / 2) / costs.sum()
        return (middles * (_LINE - 1)).astype(np.uint32)

    @cached_property
    def _exact_columns(self) -> tuple[np.ndarray, np.ndarray, SlotIndex]:
        """The exact columns kept in a table, those kept as entries, and the latter's slots."""
        exact = np.full(len(self.bins.slots), self.bins.exact)
        exact[self.bins.dense] = False
        frequent = self.bins.densities >= _TABLE_DENSITY
        listed = np.flatnonzero(exact & ~frequent)
        return np.flatnonzero(exact & frequent), listed, SlotIndex(self.bins.slots[listed])

    @cached_property
    def _first_cells(self) -> np.ndarray:
        return offsets_of(self.bins.edge_counts.astype(np.int64) + 2)

    def _tabled(self, numbers: Matrix) -> _Table:
        columns = self._exact_columns[0]
        values = DenseMatrix(numbers.columns(self.bins.slots[columns], 0, len(numbers)))
        return _Table(columns, self._positions[columns], values.compacted().values)

    def _listed(self, numbers: Matrix) -> _Entries:
        _, listed, index = self._exact_columns
        values, places, offsets = numbers.restricted(index).entries()
        return self._listing(np.diff(offsets), listed[places], listed[places], values)

    def _binned(self, lengths: np.ndarray, cells: np.ndarray) -> _Entries:
        columns = self._first_cells.searchsorted(cells, "right") - 1
        return self._listing(lengths, columns, cells, np.empty(0))

    def _listing(
        self, lengths: np.ndarray, columns: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> _Entries:
        rows = np.arange(len(lengths), dtype=np.uint32).repeat(lengths)
        listing = _Entries(self._positions[columns], rows, keys.astype(np.uint32), values)
        return _Entries(**taken(listing._asdict(), listing.positions.argsort()))


def joined(blocks: Iterable[ColumnBlock]) -> ColumnBlock:
    """Join a worker's blocks into one, with the rows in an order that all workers agree on."""
    ordered = sorted(blocks, key=lambda block: (block.span, block.by_row[HASHES].tobytes()))
    spans = [_stacked(list(same)) for _, same in groupby(ordered, lambda block: block.span)]
    first, *others = spans
    if not all(np.array_equal(other.by_row[HASHES], first.by_row[HASHES]) for other in others):
        raise FitError(
            "A worker's columns differ in their rows: the DataFrame is not deterministic."
        )
    if not others:
        return first
    bins = _side_by_side([span.bins for span in spans])
    values = _side_by_side([span.values for span in spans])
    listing = _side_by_side([span.listing for span in spans])
    return ColumnBlock(first.span, first.by_row, bins, values, listing)


def _side_by_side(parts: list) -> Any:
    """Join several tables, or several lists of entries, array by array."""
    return type(parts[0])(*map(np.hstack, zip(*parts, strict=True)))


def _stacked(blocks: list[ColumnBlock]) -> ColumnBlock:
    """Join the blocks of one span, with the rows ordered by their hashes.

    A hash stays the same if Spark computes a row again. Where two different rows have the same
    hash, the order of the blocks decides.
    """
    first = blocks[0]
    by_row = {name: np.concatenate([b.by_row[name] for b in blocks]) for name in first.by_row}
    order = row_order(by_row)
    places = np.empty(len(order), np.uint32)
    places[order] = np.arange(len(order))
    starts = offsets_of(np.array([block.row_count for block in blocks]))
    listings = [
        block.listing._replace(rows=places[start:][block.listing.rows])
        for block, start in zip(blocks, starts, strict=False)
    ]
    bins, values = (
        tables[0]._replace(cells=np.vstack([table.cells for table in tables]).take(order, axis=0))
        for tables in ([block.bins for block in blocks], [block.values for block in blocks])
    )
    return ColumnBlock(first.span, taken(by_row, order), bins, values, _side_by_side(listings))
