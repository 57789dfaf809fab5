"""The bins that every worker shares.

A *slot* is a feature's place in the input. A *column* is its place among the features that could
ever be split on, which are the only ones stored. In every column, bin 0 holds the missing values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numba import uint64

from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.blocks import BinnedBlock
from spark_hist_boost.data.categories import MAX_DISTINCT, Counts, choose_vocabulary
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.edges import find_edges
from spark_hist_boost.data.features import is_text, name_of
from spark_hist_boost.data.labels import Label, encode_labels
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.sketch import Sketch
from spark_hist_boost.data.survey import Schema, Survey
from spark_hist_boost.errors import InputError

_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class Bins:
    slots: np.ndarray  # of each column, ascending
    starts: np.ndarray  # column c has the bins [starts[c], starts[c + 1]) of a histogram
    edges: np.ndarray  # each bin's greatest value; for a category, its place in the vocabulary
    vocabularies: dict[int, pa.Array]  # by slot, for the categorical columns

    @classmethod
    def of(cls, edges: dict[int, np.ndarray], vocabularies: dict[int, pa.Array]) -> "Bins":
        edges = edges | {slot: np.arange(len(words)) for slot, words in vocabularies.items()}
        edges = edges or {0: np.empty(0)}  # a tree's totals are read from some column
        slots = sorted(edges)
        with_missing = [np.append(np.nan, edges[slot]) for slot in slots]
        starts = np.cumsum([0, *map(len, with_missing)])
        return cls(np.array(slots), starts, np.concatenate(with_missing), vocabularies)

    @cached_property
    def widest(self) -> int:
        return int(np.diff(self.starts).max())

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint8 if self.widest <= 256 else np.uint16

    @property
    def categorical(self) -> np.ndarray:
        return np.isin(self.slots, list(self.vocabularies))

    def blocks(self, rows: Rows, classes: list[Label] | None) -> Iterator[BinnedBlock]:
        """Bin the rows. `classes` are the labels that occur, or None for regression."""
        labels = encode_labels(rows.labels, classes)
        weights = np.empty(0) if rows.weights is None else rows.weights
        held, first = [], 0
        for run, tile in rows.features.tiles(self.slots, self.vocabularies):
            held.append(np.empty(tile.shape, self.dtype))
            _bin_tile(tile, self.starts, self.edges, held[-1])
            if run.stop == rows.row_count or (run.stop - first) * len(self.slots) >= _BLOCK_BYTES:
                kept = slice(first, run.stop)
                yield BinnedBlock(np.vstack(held), labels[kept], weights[kept], rows.hashes[kept])
                held, first = [], run.stop


def find_bins(
    dataset: Dataset,
    survey: Survey,
    schema: Schema,
    max_bins: int,
    min_rows: int,
    min_category_rows: float,
) -> Bins:
    """`min_rows` is the least that a leaf may hold. May read `dataset` again."""
    numeric = ~np.isin(survey.features.sketch.group, schema.categorical)
    sketch = Sketch(*(array[numeric] for array in survey.features.sketch))
    edges = find_edges(dataset, sketch, survey.rows, max_bins, min_rows)
    vocabularies = {}
    for slot, unchecked in survey.features.categories.items():
        counts = _checked(unchecked, name_of(slot, schema.feature_names))
        sizes = counts["counts"].to_numpy()
        commonest = sizes.max(initial=survey.rows - sizes.sum())  # or the missing values
        if survey.rows - commonest >= min_rows:
            vocabularies[slot] = choose_vocabulary(counts, max_bins, min_category_rows)
    return Bins.of(edges, vocabularies)


def _checked(counts: Counts, name: str) -> pa.Table:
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


@kernel
def _bin_tile(tile: np.ndarray, starts: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """A branch-free binary search, for all rows of a column in step."""
    rows = uint64(tile.shape[0])
    values = np.empty(tile.shape[0], np.float64)
    places = np.empty(tile.shape[0], np.uint64)
    for column in range(tile.shape[1]):
        missing = uint64(starts[column])
        candidates = uint64(starts[column + 1]) - missing - uint64(1)
        for row in range(rows):
            values[row] = tile[row, column]
            places[row] = missing + uint64(candidates > 0)
        while candidates > 1:
            half = candidates >> uint64(1)
            for row in range(rows):
                places[row] += half * uint64(edges[places[row] + half - uint64(1)] < values[row])
            candidates -= half
        for row in range(rows):
            out[row, column] = places[row] - missing if values[row] == values[row] else 0
