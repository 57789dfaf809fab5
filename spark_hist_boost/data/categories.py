"""Exact counts of a feature's categories, and the choice of those that get a bin."""

from typing import TypeAlias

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
