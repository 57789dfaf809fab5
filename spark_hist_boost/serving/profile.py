"""The profile of a model's training rows, which is saved with its input schema for drift checks.

It has the range and the missing values of each span of slots (`data/extents.py`), and counts of
the categories. All of it comes from the fit's first pass, and depends on the set of rows alone.

A model has no vocabulary for a column that no tree splits on, or that only trees which were cut
off split on. So the profile keeps each column's commonest categories, to stand in for one.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.extents import Extents
from spark_hist_boost.data.features import commonest_first, find_categories, is_text

_CATEGORY_BYTES = 32_000  # for one column's commonest categories
_ENTRY_BYTES = 8  # what a category takes of those, besides its text


@dataclass(frozen=True)
class Categories:
    """What training had in one categorical slot."""

    commonest: list[str] | list[float]
    beyond_commonest: int  # the rows with any other category
    beyond_vocabulary: int  # the rows with a category that the model takes as missing

    @classmethod
    def of(
        cls, counts: pa.Table, vocabulary: pa.Array | None, catch_all: int | None
    ) -> "Categories":
        """Summarise `counts`, given the model's vocabulary if it has one for the slot."""
        ranked = commonest_first(counts)
        values, rows = ranked["values"].combine_chunks(), ranked["counts"].to_numpy()
        text = pc.binary_length(values).to_numpy() if is_text(values) else np.zeros(len(values))
        kept = np.cumsum(text + _ENTRY_BYTES) <= _CATEGORY_BYTES
        if not kept.all():  # Those of a single row are then ids, which say nothing of new rows.
            kept &= rows > 1
        commonest = values.filter(kept)
        beyond = (
            int(rows[is_unknown(values, known, catch_all)].sum())
            for known in (commonest, commonest if vocabulary is None else vocabulary)
        )
        return cls(commonest.to_pylist(), *beyond)


@dataclass(frozen=True)
class Profile:
    """What the training rows held. The lists are by span, as in `Extents`."""

    bounds: list[int]
    rows: int
    least: list[float]
    most: list[float]
    missing: list[int]
    categories: dict[int, Categories]  # by slot

    @classmethod
    def of(cls, extents: Extents, categories: Mapping[int, Categories]) -> "Profile":
        arrays = extents.least, extents.most, extents.missing
        least, most, missing = (array.tolist() for array in arrays)
        return cls(extents.bounds.tolist(), extents.rows, least, most, missing, dict(categories))

    def to_state(self) -> dict[str, Any]:
        """Return plain JSON values. Infinities are strings, since JSON has none.

        Most slots of a sparse vector are alike, so each run of equal spans is listed once: as its
        length, the slots of a span, and their least value, greatest value and missing rows.
        """
        least, most = (
            [value if math.isfinite(value) else repr(value) for value in values]
            for values in (self.least, self.most)
        )
        categories = {str(slot): asdict(found) for slot, found in self.categories.items()}
        spans = zip(np.diff(self.bounds).tolist(), least, most, self.missing, strict=True)
        runs = [[len(list(run)), *span] for span, run in groupby(spans)]
        return {"rows": self.rows, "spans": runs, "categories": categories}

    @classmethod
    def from_state(cls, state: dict[str, Any], width: int) -> "Profile":
        """Load the profile of an input with `width` slots. Raise ValueError for a fault."""
        runs = state["spans"]
        if min(min(run[:2]) for run in runs) < 1 or sum(n * size for n, size, *_ in runs) != width:
            raise ValueError("its profile does not match its features")
        sizes, least, most, missing = zip(
            *(run[1:] for run in runs for _ in range(run[0])), strict=True
        )
        categories = {int(s): Categories(**found) for s, found in state["categories"].items()}
        ranges = list(map(float, least)), list(map(float, most))
        return cls([0, *accumulate(sizes)], state["rows"], *ranges, list(missing), categories)


def is_unknown(
    values: pa.Array, known: pa.Array, catch_all: int | None, *, exact: bool = False
) -> np.ndarray:
    """Return which values are there but not `known`, or are an indexer's code for any other."""
    found = find_categories(values, known.cast(values.type), exact=exact)
    unknown = pc.and_(values.is_valid(), found.is_null())
    if catch_all is not None:
        unknown = pc.or_(unknown, pc.equal(values, float(catch_all)).fill_null(False))
    return unknown.to_numpy(zero_copy_only=False)
