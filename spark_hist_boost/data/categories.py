"""A feature's categories: their exact counts, those that get a bin, and finding them again."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_DISTINCT = 5_000_000  # past this, counting stops and the feature is refused
_MAX_KEPT = 4095  # unless maxBins is larger

Counts: TypeAlias = pa.Table | None  # columns `values` and `counts`; None where there were too many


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


def choose_vocabulary(counts: pa.Table, max_bins: int, min_rows: float) -> pa.Array:
    """The `max_bins` most frequent categories, and further ones that have `min_rows` rows.

    The rest share the bin of missing values. The result is sorted.
    """
    ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])
    frequent = int((ranked["counts"].to_numpy() >= min_rows).sum())
    kept = max(max_bins, min(frequent, _MAX_KEPT))
    return ranked["values"][:kept].combine_chunks().sort()


def find_categories(values: pa.Array, vocabulary: pa.Array, *, exact: bool = False) -> pa.Array:
    """Each value's place in the vocabulary, or null.

    A string that is not there as written takes the place of the one word that differs from it
    only in letter case, outer spaces or Unicode form. If there are two such words, it has none.
    """
    places = pc.index_in(values, value_set=vocabulary)
    if exact or places.null_count == values.null_count or not pa.types.is_string(values.type):
        return places
    strays = pc.if_else(places.is_null(), values, None).dictionary_encode()
    words = _folded(vocabulary)
    firsts = pc.index_in(words, value_set=words).to_numpy()
    alone = np.flatnonzero(np.bincount(firsts) == 1).astype(np.int32)
    found = pa.array(alone).take(pc.index_in(_folded(strays.dictionary), words.take(alone)))
    return pc.coalesce(places, found.take(strays.indices))


def _folded(words: pa.Array) -> pa.Array:
    """Upper case comes first since Greek has two small sigmas. Arrow keeps ß, which is SS."""
    if pc.all(pc.string_is_ascii(words)).as_py():
        return pc.ascii_lower(pc.utf8_trim_whitespace(words))
    lower = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(words, "NFKD")))
    return pc.replace_substring(pc.utf8_trim_whitespace(lower), "ß", "ss")
