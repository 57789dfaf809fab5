"""Feature columns, from Arrow to numbers. Training and scoring both read through here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.hashing import hash_strings, mix
from spark_hist_boost.data.matrix import DenseMatrix, Matrix, SparseMatrix
from spark_hist_boost.data.runs import offsets_of

_TILE_CELLS = 1 << 17  # a tile of float64 stays in the CPU's cache
_DENSE_VECTOR = 1  # the `type` field of Spark's VectorUDT


@dataclass(frozen=True)
class Features:
    numbers: Matrix  # a text slot holds zeros
    text: dict[int, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def categories(self, slot: int) -> pa.Array:
        """One slot's values, as strings or floats, with nulls for the missing ones."""
        if slot in self.text:
            return self.text[slot]
        return _as_categories(self.numbers.columns(np.array([slot]), 0, len(self))[:, 0])

    def tiles(
        self, slots: np.ndarray, vocabularies: Mapping[int, pa.Array]
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of rows, as float64 (rows, slots).

        A category becomes its place in the slot's vocabulary, or NaN if it is not there.
        """
        codes = {
            int(np.searchsorted(slots, slot)): _codes(self.categories(slot), vocabulary)
            for slot, vocabulary in vocabularies.items()
        }
        step = max(_TILE_CELLS // max(len(slots), 1), 16)
        for start in range(0, len(self), step):
            rows = slice(start, min(start + step, len(self)))
            tile = self.numbers.columns(slots, rows.start, rows.stop)
            for place, column in codes.items():
                tile[:, place] = column[rows]
            yield rows, tile

    def hashes(self) -> np.ndarray:
        hashes = self.numbers.hashes()
        for column in self.text.values():
            hashes = mix(hashes) + hash_strings(column)
        return hashes


def name_of(slot: int, names: Sequence[str] = ()) -> str:
    return names[slot] if names else f"f{slot}"


def _as_categories(values: np.ndarray) -> pa.Array:
    return pa.array(values + 0.0, mask=np.isnan(values))  # adding 0.0 turns -0.0 into 0.0


def _codes(column: pa.Array, vocabulary: pa.Array) -> np.ndarray:
    return to_floats(pc.index_in(column, value_set=vocabulary))


def to_floats(column: pa.Array) -> np.ndarray:
    """Nulls become NaN. The result may be a read-only view."""
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_vector(columns: Sequence[pa.Array]) -> bool:
    """Whether the features are one column of vectors or arrays, rather than a column each."""
    return pa.types.is_nested(columns[0].type)


def widths_of(vectors: pa.Array) -> list[int]:
    """The distinct lengths in a column of vectors or arrays, without its nulls."""
    if pa.types.is_struct(vectors.type):
        kinds, sizes, _, values = vectors.flatten()
        lengths = pc.if_else(pc.equal(kinds, _DENSE_VECTOR), pc.list_value_length(values), sizes)
    else:
        lengths = pc.list_value_length(vectors)
    return sorted(pc.unique(lengths).drop_null().to_pylist())


def read_vectors(vectors: pa.Array, width: int) -> Features:
    """Read arrays, or VectorUDT structs. None is null, and all are `width` long."""
    if not pa.types.is_struct(vectors.type):
        return Features(DenseMatrix(to_floats(vectors.flatten()).reshape(len(vectors), width)))
    kinds, _, indices, values = vectors.flatten()
    dense_rows = kinds.to_numpy() == _DENSE_VECTOR
    if dense_rows.all():
        return read_vectors(values, width)
    lengths = pc.list_value_length(values).to_numpy()
    offsets = offsets_of(lengths)
    slots = indices.flatten().to_numpy().astype(np.int32)
    if dense_rows.any():
        sparse_slots = slots
        slots = (np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)).astype(np.int32)
        slots[np.repeat(~dense_rows, lengths)] = sparse_slots
    return Features(SparseMatrix(to_floats(values.flatten()), slots, offsets, width))


def read_columns(columns: Sequence[pa.Array]) -> Features:
    """Read one feature from each numeric or string column."""
    values = np.zeros((len(columns[0]), len(columns)))
    text = {}
    for slot, column in enumerate(columns):
        if is_text(column):
            text[slot] = column.cast(pa.string())
        else:
            values[:, slot] = to_floats(column)
    return Features(DenseMatrix(values), text)
