"""Helpers for ragged arrays, for sorted sets of integers, and for looking up slots.

A ragged array holds *runs* of different lengths one after another, as CSR holds its rows.
"""

import numpy as np
from numba import int64, uint64

from spark_hist_boost.compiled import choose, kernel, prefetch

_TABLE_CELLS_PER_KEY = 8  # up to this size, a table of all possible keys beats a sort

ABSENT = -1  # the index of a slot that was not found


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each run starts, and then where the last one stops, as int64."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def places_in_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return every index within these runs, one run after another."""
    offsets = offsets_of(lengths)
    places = np.repeat(starts - offsets[:-1], lengths)
    places += np.arange(offsets[-1])
    return places


def run_bounds(keys: np.ndarray) -> np.ndarray:
    """Return where each run of equal keys starts, and then where the last one stops."""
    changes = np.ones(len(keys) + 1, np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=changes[1:-1])
    return np.flatnonzero(changes)


def is_set(keys: np.ndarray) -> bool:
    """Return whether the keys ascend strictly."""
    return bool((keys[1:] > keys[:-1]).all())


def distinct(keys: np.ndarray) -> np.ndarray:
    """Return the distinct keys in ascending order."""
    if is_set(keys):
        return keys
    ordered = np.sort(keys)  # NumPy's `unique` hashes integers, which is over ten times as slow.
    return ordered[run_bounds(ordered)[:-1]]


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys, and each key's int32 index among them. No key may be negative."""
    stop = int(keys.max(initial=0)) + 1
    if stop > _TABLE_CELLS_PER_KEY * len(keys):
        found, places = np.unique(keys, return_inverse=True)
        return found, places.astype(np.int32)
    table = np.zeros(stop, np.int32)
    table[keys] = 1
    found = np.flatnonzero(table)
    table[found] = np.arange(len(found))
    return found.astype(keys.dtype), table.take(keys)


def union(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the union of two sorted sets, and the indices in it of each set's keys."""
    keys = np.empty(len(first) + len(second), first.dtype)
    places = np.empty(len(first), np.int64), np.empty(len(second), np.int64)
    return keys[: _union(first, second, keys, *places)], *places


class SlotIndex:
    """A lookup among ascending slots, whose cost does not depend on the vectors' width.

    A table leads from a slot's leading bits to the few slots that share them.
    """

    def __init__(self, slots: np.ndarray) -> None:
        self.slots = slots.astype(np.int32)
        last = int(slots[-1]) if len(slots) else 0
        self._shift = max(last.bit_length() - len(slots).bit_length(), 0)
        counts = np.bincount(self.slots >> self._shift, minlength=1)
        self._starts = offsets_of(counts).astype(np.int32)

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """Return each wanted slot's index as int32, or ABSENT."""
        places = wanted.astype(np.int32)
        _find(self.slots, self._starts, self._shift, places)
        return places


@kernel
def _union(
    first: np.ndarray,
    second: np.ndarray,
    keys: np.ndarray,
    first_places: np.ndarray,
    second_places: np.ndarray,
) -> int:
    i = j = used = uint64(0)
    while i < len(first) and j < len(second):  # The keys are random, so nothing branches on them.
        keys[used] = key = min(first[i], second[j])
        first_places[i] = second_places[j] = used
        i, j, used = i + uint64(first[i] == key), j + uint64(second[j] == key), used + uint64(1)
    for rest in range(i, uint64(len(first))):
        keys[used], first_places[rest], used = first[rest], used, used + uint64(1)
    for rest in range(j, uint64(len(second))):
        keys[used], second_places[rest], used = second[rest], used, used + uint64(1)
    return int(used)


@kernel
def _find(slots: np.ndarray, starts: np.ndarray, shift: int, wanted: np.ndarray) -> None:
    """Replace each of `wanted` by its index. `starts[slot >> shift]` is where its search begins."""
    for i in range(len(wanted)):
        far, near = wanted[min(i + 32, len(wanted) - 1)], wanted[min(i + 12, len(wanted) - 1)]
        prefetch(starts, uint64(far >> shift))
        prefetch(slots, uint64(starts[min(uint64(near >> shift), uint64(len(starts) - 1))]))
        slot, place = wanted[i], ABSENT
        if 0 <= slot >> shift < len(starts) - 1:
            low, high = int64(starts[slot >> shift]), int64(starts[(slot >> shift) + 1])
            while high - low > 1:
                middle = (low + high) >> 1
                beyond = slots[uint64(middle)] <= slot
                low, high = choose(beyond, middle, low), choose(beyond, high, middle)
            if low < high:
                place = choose(slots[uint64(low)] == slot, low, ABSENT)
        wanted[i] = place
