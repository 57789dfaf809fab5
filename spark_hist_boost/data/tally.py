"""Counting each slot's entries, to find the features of wide data that could fill a leaf.

Hashed or one-hot data has millions of slots with an entry or two. A count is a quarter the size of
the smallest sketch and needs no sort by value, so those slots are cheap to rule out this way.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import choose, kernel
from spark_hist_boost.data.arrays import run_bounds
from spark_hist_boost.data.blocks import partition_rows
from spark_hist_boost.data.rows import Rows

_MOST = 2**31 - 1  # Counts stop here.


class Tally(NamedTuple):
    """The number of entries in each slot that has any."""

    slots: np.ndarray  # int32, ascending
    counts: np.ndarray  # int32


@dataclass(frozen=True)
class FrequentSlots:
    """The `SharedSummariser` that finds the slots with at least `min_entries`."""

    min_entries: int

    def summarise(self, rows: Rows) -> Tally:
        slots = np.sort(rows.features.numbers.entries().slots)
        bounds = run_bounds(slots)
        return Tally(slots[bounds[:-1]], np.diff(bounds).astype(np.int32))

    def merge(self, first: Tally, second: Tally) -> Tally:
        slots, counts = np.empty((2, len(first.slots) + len(second.slots)), np.int32)
        used = _add(first.slots, first.counts, second.slots, second.counts, slots, counts)
        return Tally(slots[:used], counts[:used])

    def cut(self, tally: Tally, shares: int) -> list[Tally]:
        parts = partition_rows(tally.slots.astype(np.uint64), shares, salt=0)
        return [Tally(tally.slots[part], tally.counts[part]) for part in parts]

    def finish(self, tally: Tally) -> np.ndarray:
        return tally.slots[tally.counts >= min(self.min_entries, _MOST)]


@kernel
def _add(
    first: np.ndarray,
    first_counts: np.ndarray,
    second: np.ndarray,
    second_counts: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Write the sum of two tallies, and return its length. Nothing branches on the slots."""
    i = j = used = uint64(0)
    while i < len(first) and j < len(second):
        in_first, in_second = first[i] <= second[j], second[j] <= first[i]
        count = int64(first_counts[i]) * in_first + int64(second_counts[j]) * in_second
        slots[used], counts[used] = choose(in_first, first[i], second[j]), min(count, _MOST)
        i, j, used = i + uint64(in_first), j + uint64(in_second), used + uint64(1)
    for rest in range(i, uint64(len(first))):
        slots[used], counts[used], used = first[rest], first_counts[rest], used + uint64(1)
    for rest in range(j, uint64(len(second))):
        slots[used], counts[used], used = second[rest], second_counts[rest], used + uint64(1)
    return int(used)
