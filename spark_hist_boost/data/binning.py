"""Finding the bins that all workers share, and turning rows into blocks of bins.

A *slot* is a feature's index in the input. A *column* is its index among the features that could
ever be split on, which are the only ones stored. In every column, bin 0 holds the missing values. A
*cell* is a bin's index among the bins of all columns.

A dense column stores every row's bin. A sparse one leaves out the rows in its *default* bin, which
is zero's, and by far its fullest. For exact splits only the categorical columns are binned, so the
numeric ones are neither dense nor sparse.

Edges come from sketches of the values (`sketch.py`, `edges.py`). Narrow data is sketched while it
is read. Wide data has too many features for one process to hold their sketches, so those are merged
in shares on the executors, and only finished edges reach the driver.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import choose, helper, kernel, prefetch, use_widest_vectors
from spark_hist_boost.data.arrays import SlotIndex, offsets_of, places_in_runs
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock, Arrays, RowCoder, partition_rows
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.edges import RARE, Edges, Limits, find_edges
from spark_hist_boost.data.features import (
    MAX_DISTINCT,
    Counts,
    Features,
    choose_vocabulary,
    is_text,
    name_of,
)
from spark_hist_boost.data.matrix import Matrix
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch, merge_sketches, sketch_values
from spark_hist_boost.data.stats import DatasetStats, Schema, sketch_capacity, sketch_of
from spark_hist_boost.data.tally import FrequentSlots
from spark_hist_boost.errors import InputError
from spark_hist_boost.records import Uncached

_BLOCK_BYTES = 8 << 20
_FEW_COLUMNS = 64  # up to this many are all dense: packed into bytes, they cost little
_MOST_CELLS = 2**32 - 1

DenseBins = Callable[["Bins", Features], Iterator[tuple[slice, np.ndarray]]]

_COUNTING_CAPACITY = 4  # the least: exact splits need only the number of entries
_REFINED_CAPACITY = 512  # each further pass resolves at least 8 more bits of a crowded bucket


def find_bins(
    dataset: Dataset,
    stats: DatasetStats,
    schema: Schema,
    max_bins: int,
    min_rows: int,
    min_category_rows: float,
    *,
    exact: bool = False,
) -> "Bins":
    """Return the bins, perhaps after reading `dataset` again. A leaf needs `min_rows` rows."""
    limits = Limits(stats.rows, max_bins, min_rows)
    find = _usable_features if exact else _edges
    edges = find(dataset, stats, limits, np.array(schema.categorical, np.int32))
    return Bins.of(edges, _vocabularies(stats, schema, limits, min_category_rows), exact)


@dataclass(frozen=True)
class Bins(Uncached):
    """The bin edges of the numeric columns, and the vocabularies of the categorical ones."""

    slots: np.ndarray  # each column's slot, ascending
    densities: np.ndarray  # each column's share of rows that are not 0
    edge_counts: np.ndarray  # a column has two more bins than edges
    edges: np.ndarray  # column after column; for a category, its index in the vocabulary
    vocabularies: dict[int, pa.Array]  # by slot, for the categorical columns
    exact: bool  # whether splits are exact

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
        """Return a hash that is equal for bins that give the same blocks."""
        arrays = self.slots, self.edge_counts, self.edges, self.dense, self.sparse
        words = {slot: self.vocabularies[slot].to_pylist() for slot in sorted(self.vocabularies)}
        parts = (*(array.astype(float).tobytes() for array in arrays), repr(words).encode())
        return hashlib.sha256(b"".join([*parts, bytes([self.exact])])).hexdigest()

    @cached_property
    def categorical(self) -> np.ndarray:
        """The indices of the categorical columns."""
        return np.searchsorted(self.slots, np.array(sorted(self.vocabularies), np.int32))

    @cached_property
    def sparse(self) -> np.ndarray:
        """A mask of the sparse columns."""
        return (self.densities < 1 / RARE) & (len(self.slots) > _FEW_COLUMNS and not self.exact)

    @cached_property
    def dense(self) -> np.ndarray:
        """The indices of the dense columns."""
        return self.categorical if self.exact else np.flatnonzero(~self.sparse)

    @cached_property
    def edge_starts(self) -> np.ndarray:
        return offsets_of(self.edge_counts)

    @cached_property
    def widest(self) -> int:
        """The most bins that any column has."""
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
        """Return the greatest value that falls into each of these bins."""
        has_edge, values = bins <= self.edge_counts[columns], np.full(len(bins), np.inf)
        values[has_edge] = self.edges[(self.edge_starts[columns] + bins - 1)[has_edge]]
        return values

    def empty_block(self, coder: RowCoder) -> ArrayBlock:
        bins, none = np.empty((0, len(self.dense)), self.dtype), np.empty(0, np.uint32)
        return ArrayBlock({"bins": bins, LENGTHS: none} | coder.empty(), {"cells": none})

    def dense_bins(self, features: Features) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield ranges of rows, each with its bins (rows, dense columns)."""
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
        """Yield a chunk's blocks: those of its training rows, and then of its validation rows."""
        for part, by_row in coder.parts(rows):
            yield from self.binned(part, by_row, dense_bins)

    def binned(
        self, rows: Rows, by_row: Arrays, dense_bins: DenseBins = dense_bins
    ) -> Iterator[ArrayBlock]:
        """Yield these rows' bins in blocks of a few MB, each with its part of `by_row`."""
        lengths, cells = self._sparse_cells(rows.features.numbers)
        offsets = offsets_of(lengths)
        for kept, bins in dense_bins(self, rows.features):
            entries = cells[offsets[kept.start] : offsets[kept.stop]] if len(lengths) else cells
            arrays = {name: array[kept] for name, array in ({LENGTHS: lengths} | by_row).items()}
            yield ArrayBlock({"bins": bins} | arrays, {"cells": entries})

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


def _usable_features(
    dataset: Dataset, stats: DatasetStats, limits: Limits, categorical: np.ndarray
) -> list[Edges]:
    """Return the numeric features that exact splits can use. They need no edges."""
    finish = partial(Edges.without_values, limits=limits)
    return _finished_sketches(dataset, stats, limits, categorical, _COUNTING_CAPACITY, finish)


def _edges(
    dataset: Dataset, stats: DatasetStats, limits: Limits, categorical: np.ndarray
) -> list[Edges]:
    """Return the numeric features' edges, refining crowded buckets until none is left."""
    capacity, finish = sketch_capacity(limits.max_bins), partial(find_edges, limits=limits)
    searches = _finished_sketches(dataset, stats, limits, categorical, capacity, finish)
    edges = [search.edges for search in searches]
    unfinished = Sketch.concatenated(search.unfinished for search in searches)
    crowded = np.concatenate([search.crowded for search in searches])
    while len(crowded):
        finished, unfinished, crowded = find_edges(_refined(dataset, unfinished, crowded), limits)
        edges.append(finished)
    return edges


def _numeric(sketch: Sketch, categorical: np.ndarray) -> Sketch:
    return sketch.where(~np.isin(sketch.group, categorical)) if len(categorical) else sketch


def _finished_sketches(
    dataset: Dataset,
    stats: DatasetStats,
    limits: Limits,
    categorical: np.ndarray,
    capacity: int,
    finish: Callable[[Sketch], Any],
) -> list:
    """Return `finish` of the numeric features' sketch or, for wide data, of each share of it."""
    if stats.features.sketch is not None:
        return [finish(_numeric(stats.features.sketch, categorical))]
    only = None
    # Where features too rare to fill a leaf could hold most entries, counting them out pays.
    if 2 * stats.width * (limits.min_rows - 1) > stats.entries:
        frequent = dataset.in_shares(FrequentSlots(limits.min_rows))
        only = SlotIndex(np.sort(np.concatenate(frequent)))
    return dataset.in_shares(_WideSketcher(categorical, capacity, finish, only))


@dataclass(frozen=True)
class _WideSketcher:
    """Sketches the numeric features, or `only` some. Each share has whole features."""

    categorical: np.ndarray
    capacity: int
    finish: Callable[[Sketch], Any]
    only: SlotIndex | None = None

    def summarise(self, rows: Rows) -> Sketch:
        numbers = rows.features.numbers
        if self.only is None:
            return _numeric(sketch_of(numbers, self.capacity), self.categorical)
        sketch = sketch_of(numbers.restricted(self.only), self.capacity)
        return _numeric(sketch._replace(group=self.only.slots[sketch.group]), self.categorical)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, self.capacity)

    def cut(self, sketch: Sketch, shares: int) -> list[Sketch]:
        slots, starts, stops = sketch.runs()
        parts = partition_rows(slots.astype(np.uint64), shares, salt=0)
        lengths = stops - starts
        return [sketch.where(places_in_runs(starts[part], lengths[part])) for part in parts]


def _refined(dataset: Dataset, sketch: Sketch, crowded: np.ndarray) -> Sketch:
    """Read the rows again, and replace each crowded bucket with a sketch of its own."""
    finer = dataset.aggregate(_RangeSketcher(sketch.where(crowded)))
    assert finer is not None
    copies = np.ones(len(crowded), np.int64)
    copies[crowded] = np.bincount(finer.group, minlength=crowded.sum())
    refined = sketch.where(np.repeat(np.arange(len(copies)), copies))
    replaced = crowded.repeat(copies)
    for array, new in zip(refined[1:], finer[1:], strict=True):
        array[replaced] = new
    return refined


@dataclass(frozen=True)
class _RangeSketcher:
    """Sketches the values within each bucket of `ranges` as a group of their own."""

    ranges: Sketch

    def summarise(self, rows: Rows) -> Sketch:
        index = SlotIndex(np.unique(self.ranges.group))
        places, bounds, values = rows.features.numbers.restricted(index).sorted_columns()
        values = values.astype(np.float64)
        wanted, lows, highs = index.find(self.ranges.group), self.ranges.low, self.ranges.high
        starts, stops = bounds[np.searchsorted(places, [wanted, wanted + 1])]
        for at, (first, last) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            starts[at] = first + np.searchsorted(values[first:last], lows[at], "left")
            stops[at] = first + np.searchsorted(values[first:last], highs[at], "right")
        return sketch_values(np.arange(len(starts)), starts, stops, values, _REFINED_CAPACITY)

    def merge(self, first: Sketch, second: Sketch) -> Sketch:
        return merge_sketches(first, second, _REFINED_CAPACITY)


def _vocabularies(
    stats: DatasetStats, schema: Schema, limits: Limits, min_category_rows: float
) -> dict[int, pa.Array]:
    """Return the categories that get a bin, for each feature that could be split on."""
    vocabularies = {}
    for slot, unchecked in stats.features.categories.items():
        counts = checked_counts(unchecked, name_of(slot, schema.feature_names))
        sizes = counts["counts"].to_numpy()
        commonest = sizes.max(initial=stats.rows - sizes.sum())  # or the missing values
        if stats.rows - commonest >= limits.min_rows:
            vocabularies[slot] = choose_vocabulary(counts, limits.max_bins, min_category_rows)
    return vocabularies


def checked_counts(counts: Counts, name: str) -> pa.Table:
    """Return a feature's counts, or raise an InputError if its values are no categories."""
    if counts is None:
        raise InputError(
            f"Feature '{name}' has over {MAX_DISTINCT:,} categories. Leave it out if it is an id."
        )
    if not is_text(counts["values"]):
        values = counts["values"].to_numpy()
        odd = values[(values != np.rint(values)) | (np.abs(values) >= 2**53)]
        if len(odd):
            raise InputError(
                f"Feature '{name}' is categorical, but has the value {odd.min():g}. Categories are "
                "strings, or whole numbers below 2^53."
            )
    return counts


def _whole_numbers(slot: int, count: int) -> Edges:
    """Return edges that give each of the numbers from 0 to `count` - 1 its own bin."""
    edges = np.arange(count - 1.0)
    counts = np.array([len(edges)], np.uint16)
    return Edges(np.array([slot], np.int32), np.ones(1, np.float32), counts, edges)


@helper
def bin_of_value(value: float, edges: np.ndarray, start: int, stop: int) -> int:
    """Return a value's bin, given its column's `edges[start:stop]`. NaN is in bin 0."""
    place, candidates = start, stop - start + 1
    while candidates > 1:
        half = candidates >> 1
        place = choose(edges[uint64(place + half - 1)] < value, place + half, place)
        candidates -= half
    return place - start + 1 if value == value else 0


@kernel
def _bin_tile(
    tile: np.ndarray, columns: np.ndarray, starts: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> None:
    """Bin a (rows, columns) tile into `out`, by a branch-free search of all rows in step."""
    use_widest_vectors()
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
    """Bin CSR rows into `cells` and `lengths`, and return how many cells were written.

    Entries of dense columns, and those in their column's default bin, are left out.
    """
    used, last = 0, uint64(len(columns) - 1)
    for row in range(len(lengths)):
        first = used
        for entry in range(uint64(offsets[row]), uint64(offsets[row + 1])):
            far = columns[min(entry + uint64(32), last)]
            near = columns[min(entry + uint64(12), last)]
            prefetch(starts, uint64(far))  # With millions of columns, each is a cache miss.
            prefetch(defaults, uint64(far))
            prefetch(sparse, uint64(far))
            prefetch(edges, uint64(starts[near]))
            column = uint64(columns[entry])
            found = bin_of_value(values[entry], edges, starts[column], starts[column + uint64(1)])
            cells[used] = starts[column] + 2 * columns[entry] + found
            used += sparse[column] and found != defaults[column]
        lengths[row] = used - first
    return used
