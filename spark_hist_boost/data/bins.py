"""The bins that every worker shares, and the step from rows to blocks of them.

A *slot* is a feature's place in the input. A *column* is its place among the features that could
ever be split on, which are the only ones stored. In every column, bin 0 holds the missing values.
A *cell* is a bin's place among all columns' bins.

A dense column stores every row's bin. A sparse one leaves out the rows in its *default* bin, which
is zero's, and by far its fullest. For exact splits only the categorical columns are binned, so the
numeric ones are neither.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import choose, helper, kernel, prefetch
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock, Arrays
from spark_hist_boost.data.edges import RARE, Edges
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import Matrix
from spark_hist_boost.data.row_coder import RowCoder
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.data.slots import SlotIndex
from spark_hist_boost.errors import InputError

_BLOCK_BYTES = 8 << 20
_FEW_COLUMNS = 64  # up to this many are all dense: packed into bytes, they cost little
_MOST_CELLS = 2**32 - 1

DenseBins = Callable[["Bins", Features], Iterator[tuple[slice, np.ndarray]]]


@dataclass(frozen=True)
class Bins:
    slots: np.ndarray  # of each column, ascending
    densities: np.ndarray  # of each column, as in `Edges`
    edge_counts: np.ndarray  # of each column, which has two more bins than that
    edges: np.ndarray  # column after column; for a category, its place in the vocabulary
    vocabularies: dict[int, pa.Array]  # by slot, for the categorical columns
    exact: bool

    @classmethod
    def of(cls, numeric: Sequence[Edges], vocabularies: dict[int, pa.Array], exact: bool) -> "Bins":
        parts = [*numeric, *(_whole_numbers(s, len(words)) for s, words in vocabularies.items())]
        # With nothing to split on, one useless column keeps the arrays' shapes ordinary.
        slots, densities, counts, edges = Edges.joined(
            [part for part in parts if len(part.slots)] or [_whole_numbers(0, 1)]
        )
        if len(edges) + 2 * len(slots) > _MOST_CELLS:
            raise InputError(
                f"The features have over {_MOST_CELLS:,} bins in all. Lower maxBins, or raise "
                "minInstancesPerNode."
            )
        return cls(slots, densities, counts, edges, vocabularies, exact)

    def digest(self) -> str:
        """Equal for bins that give the same blocks."""
        arrays = self.slots, self.edge_counts, self.edges, self.dense, self.sparse
        words = {slot: own.to_pylist() for slot, own in sorted(self.vocabularies.items())}
        parts = (*(array.astype(float).tobytes() for array in arrays), repr(words).encode())
        return hashlib.sha256(b"".join([*parts, bytes([self.exact])])).hexdigest()

    def __reduce__(self) -> tuple:
        """Without what is cached."""
        return Bins, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def categorical(self) -> np.ndarray:
        """Columns."""
        return np.searchsorted(self.slots, np.array(sorted(self.vocabularies), np.int32))

    @cached_property
    def sparse(self) -> np.ndarray:
        """bool, of each column."""
        return (self.densities < 1 / RARE) & (len(self.slots) > _FEW_COLUMNS and not self.exact)

    @cached_property
    def dense(self) -> np.ndarray:
        """Columns."""
        return self.categorical if self.exact else np.flatnonzero(~self.sparse)

    @cached_property
    def edge_starts(self) -> np.ndarray:
        return offsets_of(self.edge_counts)

    @cached_property
    def widest(self) -> int:
        return int(self.edge_counts.max()) + 2

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint8 if self.widest <= 256 else np.uint16

    @cached_property
    def defaults(self) -> np.ndarray:
        """Each column's bin for 0."""
        negative = offsets_of(self.edges < 0)[self.edge_starts]
        return (np.diff(negative) + 1).astype(np.uint16)

    def thresholds(self, columns: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """The greatest value in each of these bins."""
        has_edge, values = bins <= self.edge_counts[columns], np.full(len(bins), np.inf)
        values[has_edge] = self.edges[(self.edge_starts[columns] + bins - 1)[has_edge]]
        return values

    def empty_block(self, coder: RowCoder) -> ArrayBlock:
        bins, none = np.empty((0, len(self.dense)), self.dtype), np.empty(0, np.uint32)
        return ArrayBlock({"bins": bins, LENGTHS: none} | coder.empty(), {"cells": none})

    def dense_bins(self, features: Features) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of rows, each with its bins in the dense columns."""
        held, first = [], 0
        for run, tile in features.tiles(self.slots[self.dense], self.vocabularies):
            held.append(np.empty(tile.shape, self.dtype))
            _bin_tile(tile, self.dense, self.edge_starts, self.edges, held[-1])
            if run.stop == len(features) or (run.stop - first) * tile.shape[1] >= _BLOCK_BYTES:
                yield slice(first, run.stop), np.vstack(held)
                held, first = [], run.stop

    def blocks(
        self, rows: Rows, coder: RowCoder, dense_bins: DenseBins = dense_bins
    ) -> Iterator[ArrayBlock]:
        for part, by_row in coder.parts(rows):
            yield from self.binned(part, by_row, dense_bins)

    def binned(
        self, rows: Rows, by_row: Arrays, dense_bins: DenseBins = dense_bins
    ) -> Iterator[ArrayBlock]:
        lengths, cells = self._sparse_cells(rows.features.numbers)
        offsets = offsets_of(lengths)
        for kept, bins in dense_bins(self, rows.features):
            entries = cells[offsets[kept.start] : offsets[kept.stop]] if len(lengths) else cells
            own = {name: array[kept] for name, array in ({LENGTHS: lengths} | by_row).items()}
            yield ArrayBlock({"bins": bins} | own, {"cells": entries})

    @cached_property
    def _index(self) -> SlotIndex:
        return SlotIndex(self.slots)

    def _sparse_cells(self, numbers: Matrix) -> tuple[np.ndarray, np.ndarray]:
        if not self.sparse.any():
            return np.empty(0, np.uint32), np.empty(0, np.uint32)
        values, columns, offsets = numbers.restricted(self._index).entries()
        lengths, cells = np.empty(len(numbers), np.uint32), np.empty(len(values), np.uint32)
        bins = self.sparse, self.defaults, self.edge_starts, self.edges
        return lengths, cells[: _bin_entries(values, columns, offsets, *bins, lengths, cells)]


def _whole_numbers(slot: int, count: int) -> Edges:
    edges = np.arange(count - 1.0)
    counts = np.array([len(edges)], np.uint16)
    return Edges(np.array([slot], np.int32), np.ones(1, np.float32), counts, edges)


@kernel
def _bin_tile(
    tile: np.ndarray, columns: np.ndarray, starts: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> None:
    """A branch-free binary search, for all rows of a column in step."""
    rows = uint64(tile.shape[0])
    values = np.empty(tile.shape[0], np.float64)
    places = np.empty(tile.shape[0], np.uint64)
    for place in range(tile.shape[1]):
        first = uint64(starts[columns[place]])
        candidates = uint64(starts[columns[place] + 1]) - first + uint64(1)
        for row in range(rows):
            values[row] = tile[row, place]
            places[row] = first
        while candidates > 1:
            half = candidates >> uint64(1)
            for row in range(rows):
                low, middle = places[row], places[row] + half
                places[row] = choose(edges[middle - uint64(1)] < values[row], middle, low)
            candidates -= half
        for row in range(rows):
            out[row, place] = places[row] - first + uint64(1) if values[row] == values[row] else 0


@helper
def bin_of_value(value: float, edges: np.ndarray, start: int, stop: int) -> int:
    place, candidates = start, stop - start + 1
    while candidates > 1:
        half = candidates >> 1
        place = choose(edges[uint64(place + half - 1)] < value, place + half, place)
        candidates -= half
    return place - start + 1 if value == value else 0


@kernel
def _bin_entries(
    values: np.ndarray,
    columns: np.ndarray,
    offsets: np.ndarray,
    sparse: np.ndarray,
    defaults: np.ndarray,
    starts: np.ndarray,
    edges: np.ndarray,
    lengths: np.ndarray,
    cells: np.ndarray,
) -> int:
    used, last = 0, uint64(len(columns) - 1)
    for row in range(len(lengths)):
        first = used
        for entry in range(uint64(offsets[row]), uint64(offsets[row + 1])):
            far, near = (
                columns[min(entry + uint64(32), last)],
                columns[min(entry + uint64(12), last)],
            )
            prefetch(starts, uint64(far))  # with millions of columns, each of these is a cache miss
            prefetch(defaults, uint64(far))
            prefetch(sparse, uint64(far))
            prefetch(edges, uint64(starts[near]))
            column = uint64(columns[entry])
            own = bin_of_value(values[entry], edges, starts[column], starts[column + uint64(1)])
            cells[used] = starts[column] + 2 * columns[entry] + own
            used += sparse[column] and own != defaults[column]
        lengths[row] = used - first
    return used
