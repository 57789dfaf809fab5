"""Blocks that are dealt by column, so that dealing them transposes the data.

Each column has a *position* on a line, on which it takes room by its cost. A block has some rows of
the columns in one *span* of the line, and every block has its rows' labels.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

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

_LINE = 2**31
_DENSE_COST = 0.15  # of a dense column's bin, against an entry
_TABLED_FROM = 0.25  # the density from which exact values travel as a table


class Table(NamedTuple):
    columns: np.ndarray  # ascending
    positions: np.ndarray
    cells: np.ndarray  # (rows, columns)

    def within(self, span: tuple[int, int]) -> "Table":
        own = slice(*self.positions.searchsorted(span))
        return Table(self.columns[own], self.positions[own], self.cells[:, own].copy())


class Listing(NamedTuple):
    """The entries of the columns that are in no table, by ascending position."""

    positions: np.ndarray
    rows: np.ndarray  # uint32
    keys: np.ndarray  # uint32: cells or, with `values`, columns
    values: np.ndarray  # empty unless splits are exact

    def within(self, span: tuple[int, int]) -> "Listing":
        own = slice(*self.positions.searchsorted(span))
        return Listing(*(array[own] for array in self))


@dataclass(frozen=True)
class ColumnBlock:
    span: tuple[int, int]
    by_row: Arrays
    bins: Table
    values: Table  # of the columns with exact splits
    listing: Listing

    @property
    def row_count(self) -> int:
        return len(self.by_row[HASHES])

    @property
    def row_checksum(self) -> np.ndarray:
        """The parts add up to the rows' tally only if each row is in every span once."""
        start, stop = ({0: 0, _LINE: 1}.get(end, int(key_of("span", end))) for end in self.span)
        parts = np.array([self.span[0] == 0, (stop - start) % 2**64], np.uint64)
        return row_checksum_of(self.by_row[HASHES]) * parts

    def hash_partition(self, hands: int, salt: int) -> list["ColumnBlock"]:
        start, stop = self.span
        spans = pairwise(start + (stop - start) * hand // hands for hand in range(hands + 1))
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
        bins = Table(dense, self._positions[dense], block.by_row.pop("bins"))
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
        """Those that are tabled, those that are listed, and the slots of the latter."""
        exact = np.full(len(self.bins.slots), self.bins.exact)
        exact[self.bins.dense] = False
        frequent = self.bins.densities >= _TABLED_FROM
        listed = np.flatnonzero(exact & ~frequent)
        return np.flatnonzero(exact & frequent), listed, SlotIndex(self.bins.slots[listed])

    @cached_property
    def _first_cells(self) -> np.ndarray:
        return offsets_of(self.bins.edge_counts.astype(np.int64) + 2)

    def _tabled(self, numbers: Matrix) -> Table:
        columns = self._exact_columns[0]
        values = DenseMatrix(numbers.columns(self.bins.slots[columns], 0, len(numbers)))
        return Table(columns, self._positions[columns], values.compacted().values)

    def _listed(self, numbers: Matrix) -> Listing:
        _, listed, index = self._exact_columns
        values, places, offsets = numbers.restricted(index).entries()
        return self._listing(np.diff(offsets), listed[places], listed[places], values)

    def _binned(self, lengths: np.ndarray, cells: np.ndarray) -> Listing:
        columns = self._first_cells.searchsorted(cells, "right") - 1
        return self._listing(lengths, columns, cells, np.empty(0))

    def _listing(
        self, lengths: np.ndarray, columns: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> Listing:
        rows = np.arange(len(lengths), dtype=np.uint32).repeat(lengths)
        listing = Listing(self._positions[columns], rows, keys.astype(np.uint32), values)
        return Listing(**taken(listing._asdict(), listing.positions.argsort()))


def joined(blocks: Iterable[ColumnBlock]) -> ColumnBlock:
    """All rows of one or more spans, in an order that every worker arrives at by itself."""
    ordered = sorted(blocks, key=lambda block: (block.span, block.by_row[HASHES].tobytes()))
    spans = [_stacked(list(same)) for _, same in groupby(ordered, lambda block: block.span)]
    first, *others = spans
    if not all(np.array_equal(other.by_row[HASHES], first.by_row[HASHES]) for other in others):
        raise FitError(
            "A worker's columns differ in their rows: the DataFrame is not deterministic."
        )
    if not others:
        return first
    bins, values, listing = (
        map(np.hstack, zip(*(getattr(span, name) for span in spans), strict=True))
        for name in ("bins", "values", "listing")
    )
    return ColumnBlock(first.span, first.by_row, Table(*bins), Table(*values), Listing(*listing))


def _stacked(blocks: list[ColumnBlock]) -> ColumnBlock:
    """Rows are ordered by their hashes, which outlast Spark's computing them again.

    The blocks' own order settles it if two different rows have the same hash.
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
    listing = Listing(*map(np.concatenate, zip(*listings, strict=True)))
    return ColumnBlock(first.span, taken(by_row, order), bins, values, listing)
