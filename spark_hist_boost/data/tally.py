"""Counting each slot's entries, to find the features of wide data that could fill a leaf.

Hashed or one-hot data has millions of slots with an entry or two. A count is a quarter the size of
the smallest sketch and needs no sort by value, so those slots are cheap to rule out this way.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.arrays import run_bounds, union
from spark_hist_boost.data.blocks import partition_rows
from spark_hist_boost.data.rows import Rows

_MOST = 2**31 - 1  # Counts stop here.


class Tally(NamedTuple):
    """The number of entries in each slot that has any."""

    slots: np.ndarray  # int32, ascending
    counts: np.ndarray  # uint32


@dataclass(frozen=True)
class FrequentSlots:
    """The `SharedSummariser` that finds the slots with at least `min_entries`."""

    min_entries: int

    def summarise(self, rows: Rows) -> Tally:
        slots = np.sort(rows.features.numbers.entries().slots)
        bounds = run_bounds(slots)
        return Tally(slots[bounds[:-1]], np.diff(bounds).astype(np.uint32))

    def merge(self, first: Tally, second: Tally) -> Tally:
        slots, own_places, other_places = union(first.slots, second.slots)
        counts = np.zeros(len(slots), np.uint32)
        counts[own_places] = first.counts
        np.add.at(counts, other_places, second.counts)
        return Tally(slots, np.minimum(counts, _MOST, out=counts))

    def cut(self, tally: Tally, shares: int) -> list[Tally]:
        parts = partition_rows(tally.slots.astype(np.uint64), shares, salt=0)
        return [Tally(tally.slots[part], tally.counts[part]) for part in parts]

    def finish(self, tally: Tally) -> np.ndarray:
        return tally.slots[tally.counts >= min(self.min_entries, _MOST)]
