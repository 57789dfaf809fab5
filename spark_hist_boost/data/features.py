"""Features: reading them from Arrow, their names, and their categories.

Training and scoring both read through here, so they see the same values. Numbers and times become
floats, and strings stay Arrow arrays. A categorical feature's *vocabulary* is the sorted list of
the categories that have a bin, and a category's *code* is its index in that list.
"""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.arrays import offsets_of
from spark_hist_boost.data.hashing import hash_strings, mix
from spark_hist_boost.data.matrix import DenseMatrix, Matrix, SparseMatrix, side_by_side
from spark_hist_boost.records import Uncached

PLAIN = 0  # the width of a column that holds single values, not vectors

MAX_DISTINCT = 5_000_000  # past this, counting stops and the feature is refused
_MAX_KEPT = 4095  # categories with a bin, unless maxBins is larger

Counts: TypeAlias = pa.Table | None  # columns `values` and `counts`; None where there were too many

_TILE_CELLS = 1 << 17  # a tile of float64 stays in the CPU's cache
_WORDS_A_LOOKUP = 8  # Arrow hashes this many words in the time that Python looks up one.
VECTOR_FIELDS = "type", "size", "indices", "values"  # of Spark's VectorUDT
SPARSE_VECTOR, DENSE_VECTOR = 0, 1  # its types


@dataclass(frozen=True)
class Features:
    """The feature values of some rows."""

    numbers: Matrix  # with zeros in the slots of text
    text: dict[int, pa.Array] = field(default_factory=dict)  # by slot
    exact: bool = False  # whether a category must be spelt as the vocabulary has it

    def __len__(self) -> int:
        return len(self.numbers)

    def categories(self, slot: int) -> pa.Array:
        """Return one slot's values as strings or floats, with nulls for the missing ones."""
        if slot in self.text:
            return self.text[slot]
        values = self.numbers.columns(np.array([slot]), 0, len(self))[:, 0]
        return pa.array(values + 0.0, mask=np.isnan(values))  # Adding 0.0 turns -0.0 into 0.0.

    def rows(self, start: int, stop: int) -> "Features":
        text = {slot: values[start:stop] for slot, values in self.text.items()}
        return Features(self.numbers.rows(start, stop), text, self.exact)

    def codes(self, slot: int, vocabulary: "pa.Array | CategoryIndex") -> np.ndarray:
        """Return each row's index in the vocabulary, or NaN if its category is not there."""
        return to_floats(find_categories(self.categories(slot), vocabulary, exact=self.exact))

    def tiles(
        self,
        slots: np.ndarray,
        vocabularies: Mapping[int, "pa.Array | CategoryIndex"],
        group: int = 16,
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield whole groups of rows as float64 (rows, slots), with categories as their `codes`."""
        codes = {
            int(np.searchsorted(slots, slot)): self.codes(slot, vocabulary)
            for slot, vocabulary in vocabularies.items()
        }
        step = max(_TILE_CELLS // max(len(slots), 1) // group, 1) * group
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


class Row(NamedTuple):
    """The feature values of one row. Each Arrow array would take as long as scoring it does."""

    numbers: np.ndarray  # float64 (width,), with zeros in the slots of text
    text: dict[int, str | None]
    exact: bool

    def code(self, slot: int, index: "CategoryIndex") -> int | None:
        """Return the slot's index in a vocabulary, or None if its category is not there."""
        value = self.text[slot] if slot in self.text else self.numbers.item(slot)
        return index.code(value, self.exact)

    def features(self) -> Features:
        text = {slot: pa.array([word], pa.string()) for slot, word in self.text.items()}
        return Features(DenseMatrix(self.numbers[None]), text, self.exact)


@dataclass(frozen=True)
class CategoryIndex(Uncached):
    """A vocabulary that is searched often. A search takes no longer in a million words."""

    words: pa.Array

    def __len__(self) -> int:
        return len(self.words)

    def code(self, value: str | float | None, exact: bool) -> int | None:
        """Return what `find_categories` would for one value."""
        code = self._codes.get(value)
        if code is not None or exact or not isinstance(value, str):
            return code
        folded = (
            value.strip().lower() if value.isascii() else folded_words(pa.array([value]))[0].as_py()
        )
        return self._folded_codes.get(folded)

    def find(self, values: pa.Array, exact: bool) -> pa.Array:
        """Return what `find_categories` would, which is faster if the vocabulary is short."""
        if len(self.words) <= _WORDS_A_LOOKUP * len(values):
            return find_categories(values, self.words, exact=exact)
        distinct = values.dictionary_encode()
        codes = [self.code(value, exact) for value in distinct.dictionary.to_pylist()]
        return pa.array(codes, pa.int32()).take(distinct.indices)

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return dict(zip(_as_list(self.words), range(len(self.words)), strict=True))

    @cached_property
    def _folded_codes(self) -> dict[Any, int]:
        words, codes = _unambiguous(self.words)
        return dict(zip(_as_list(words), codes.tolist(), strict=True))


def read_columns(columns: Sequence[pa.Array], widths: Sequence[int] = ()) -> Features:
    """Read feature columns. `widths` are as in `SlotNames`, and there must be no `misfits`."""
    parts, first = [], 0
    for place, width in enumerate(widths):
        if width:
            if first < place:
                parts.append(_read_plain(columns[first:place]))
            parts.append(_read_vectors(columns[place], width))
            first = place + 1
    if first < len(columns):
        parts.append(_read_plain(columns[first:]))
    text: dict[int, pa.Array] = {}
    start = 0
    for part in parts:
        text.update((start + slot, column) for slot, column in part.text.items())
        start += part.numbers.width
    return Features(side_by_side([part.numbers for part in parts]), text)


def to_floats(column: pa.Array) -> np.ndarray:
    """Return floats, with NaN for null and times as seconds since 1970 UTC. It may be read-only."""
    if pa.types.is_duration(column.type):
        return to_floats(column.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        return to_floats(column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_vector(columns: Sequence[pa.Array]) -> bool:
    """Return whether the features are a single column of vectors or arrays."""
    return len(columns) == 1 and pa.types.is_nested(columns[0].type)


def widths_of(vectors: pa.Array) -> list[int]:
    """Return the distinct lengths in a column of vectors or arrays, ignoring nulls."""
    return sorted(pc.unique(_lengths(vectors)).drop_null().to_pylist())


def misfits(columns: Sequence[pa.Array], widths: Sequence[int]) -> dict[int, int]:
    """Count the vectors that are null or of the wrong width, by the index of their column."""
    counts = {
        place: int((to_floats(_lengths(columns[place])) != width).sum())
        for place, width in enumerate(widths)
        if width
    }
    return {place: count for place, count in counts.items() if count}


@dataclass(frozen=True)
class SlotNames(Sequence[str]):
    """The features' names, which are computed on demand since there may be millions.

    A plain column gives its name to its slot. The slots of a vector `v` are `v_0`, `v_1`, ...
    """

    columns: Sequence[str] = ()
    widths: Sequence[int] = ()  # by column; empty where all are PLAIN

    @cached_property
    def starts(self) -> np.ndarray:
        """Each column's first slot, and then the number of slots."""
        return offsets_of(np.maximum(self.widths or [PLAIN] * len(self.columns), 1))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, slot: Any) -> Any:
        if not self.widths:
            return self.columns[slot]
        place = int(self.starts.searchsorted(slot, "right")) - 1
        name = self.columns[place]
        return f"{name}_{slot - self.starts[place]}" if self.widths[place] else name

    def find(self, name: str) -> int | None:
        """Return the slot with this name, or None. Unnamed features are `f0`, `f1`, ..."""
        if not self.columns:
            return int(name[1:]) if name[:1] == "f" and name[1:].isdecimal() else None
        stem, _, index = name.rpartition("_")
        for column, offset in (name, 0), (stem, int(index) if index.isdecimal() else len(self)):
            if column in self.columns:
                slot = int(self.starts[self.columns.index(column)]) + offset
                if slot < len(self) and self[slot] == name:
                    return slot
        return None


def name_of(slot: int, names: Sequence[str] = ()) -> str:
    return names[slot] if names else f"f{slot}"


def nearest(name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest name, with a leading space, or else ""."""
    by_folded = {known.lower(): known for known in names}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def count_categories(column: pa.Array) -> Counts:
    return pa.Table.from_struct_array(pc.value_counts(column.drop_null()))


def merge_counts(first: Counts, second: Counts) -> Counts:
    if first is None or second is None:
        return None
    grouped = pa.concat_tables([first, second]).group_by("values", use_threads=False)
    merged = grouped.aggregate([("counts", "sum")]).rename_columns({"counts_sum": "counts"})
    if len(merged) > MAX_DISTINCT:
        return None
    # The chunks are slices of one buffer, which a pickle would repeat whole for each.
    return merged.select(["values", "counts"]).combine_chunks()


def commonest_first(counts: pa.Table) -> pa.Table:
    return counts.sort_by([("counts", "descending"), ("values", "ascending")])


def choose_vocabulary(counts: pa.Table, max_bins: int, min_rows: float) -> pa.Array:
    """Return, sorted, the `max_bins` commonest categories and any more with `min_rows` rows.

    The other categories share the bin of the missing values.
    """
    ranked = commonest_first(counts)
    frequent = int((ranked["counts"].to_numpy() >= min_rows).sum())
    kept = max(max_bins, min(frequent, _MAX_KEPT))
    return ranked["values"][:kept].combine_chunks().sort()


def find_categories(
    values: pa.Array, vocabulary: pa.Array | CategoryIndex, *, exact: bool = False
) -> pa.Array:
    """Return each value's index in the vocabulary, or null.

    Unless `exact`, a string that is not there as written matches the one category that differs from
    it only in letter case, outer spaces or Unicode form. If there are two such, it matches none.
    """
    if isinstance(vocabulary, CategoryIndex):
        return vocabulary.find(values, exact)
    places = pc.index_in(values, value_set=vocabulary)
    if exact or places.null_count == values.null_count or not pa.types.is_string(values.type):
        return places
    strays = pc.if_else(places.is_null(), values, None).dictionary_encode()
    words, codes = _unambiguous(vocabulary)
    found = pa.array(codes).take(pc.index_in(folded_words(strays.dictionary), words))
    return pc.coalesce(places, found.take(strays.indices))


def _unambiguous(vocabulary: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the normalised words that stand for only one category, and its code."""
    words = folded_words(vocabulary)
    firsts = pc.index_in(words, value_set=words).to_numpy()
    alone = np.flatnonzero(np.bincount(firsts) == 1).astype(np.int32)
    return words.take(alone), alone


def _as_list(words: pa.Array) -> list:
    return words.to_numpy(zero_copy_only=False).tolist()  # `to_pylist` may take ten times as long.


def folded_words(words: pa.Array) -> pa.Array:
    """Normalise strings. Upper case comes first, since Greek has two small sigmas."""
    if pc.all(pc.string_is_ascii(words)).as_py():
        return pc.ascii_lower(pc.utf8_trim_whitespace(words))
    lower = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(words, "NFKD")))
    return pc.replace_substring(pc.utf8_trim_whitespace(lower), "ß", "ss")  # Arrow keeps ß.


def _lengths(vectors: pa.Array) -> pa.Array:
    if not pa.types.is_struct(vectors.type):
        return pc.list_value_length(vectors)
    kinds, sizes, _, values = vectors.flatten()
    return pc.if_else(pc.equal(kinds, DENSE_VECTOR), pc.list_value_length(values), sizes)


def _read_vectors(vectors: pa.Array, width: int) -> Features:
    """Read arrays or VectorUDT structs, none of them null and all `width` long."""
    if not pa.types.is_struct(vectors.type):
        return Features(DenseMatrix(to_floats(vectors.flatten()).reshape(len(vectors), width)))
    kinds, _, indices, values = vectors.flatten()
    dense_rows = kinds.to_numpy() == DENSE_VECTOR
    if dense_rows.all():
        return _read_vectors(values, width)
    lengths = pc.list_value_length(values).to_numpy()
    offsets = offsets_of(lengths)
    slots = indices.flatten().to_numpy().astype(np.int32)
    if dense_rows.any():
        sparse_slots = slots
        slots = (np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)).astype(np.int32)
        slots[np.repeat(~dense_rows, lengths)] = sparse_slots
    return Features(SparseMatrix(to_floats(values.flatten()), slots, offsets, width))


def _read_plain(columns: Sequence[pa.Array]) -> Features:
    """Read one feature from each column."""
    text = {slot: c.cast(pa.string()) for slot, c in enumerate(columns) if is_text(c)}
    numbers = {slot: to_floats(c) for slot, c in enumerate(columns) if slot not in text}
    values, step = np.zeros((len(columns[0]), len(columns))), max(_TILE_CELLS // len(columns), 2048)
    for start in range(0, len(values), step):  # A tile stays in the cache while it is filled.
        tile = values[start : start + step]
        for slot, column in numbers.items():
            tile[:, slot] = column[start : start + step]
    return Features(DenseMatrix(values), text)
