"""Sets of keys, as ascending arrays of integers."""

import numpy as np
from numba import uint64

from spark_hist_boost.compiled import kernel
from spark_hist_boost.data.runs import run_bounds

_TABLE_A_KEY = 8  # a table of all possible keys beats a sort, up to this many for each one given


def is_set(keys: np.ndarray) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def distinct(keys: np.ndarray) -> np.ndarray:
    """NumPy's `unique` hashes integers, which is over ten times as slow as its sort."""
    if is_set(keys):
        return keys
    ordered = np.sort(keys)
    return ordered[run_bounds(ordered)[:-1]]


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, which are not negative, and each given one's place among them (int32)."""
    stop = int(keys.max(initial=0)) + 1
    if stop > _TABLE_A_KEY * len(keys):
        found, places = np.unique(keys, return_inverse=True)
        return found, places.astype(np.int32)
    table = np.zeros(stop, np.int32)
    table[keys] = 1
    found = np.flatnonzero(table)
    table[found] = np.arange(len(found))
    return found.astype(keys.dtype), table.take(keys)


def union(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys of both sets, and the places among them of the first's and of the second's."""
    keys = np.empty(len(first) + len(second), first.dtype)
    places = np.empty(len(first), np.int64), np.empty(len(second), np.int64)
    return keys[: _union(first, second, keys, *places)], *places


@kernel
def _union(
    first: np.ndarray,
    second: np.ndarray,
    keys: np.ndarray,
    first_places: np.ndarray,
    second_places: np.ndarray,
) -> int:
    i = j = used = uint64(0)
    while i < len(first) and j < len(second):  # without a branch on the keys, which are random
        keys[used] = key = min(first[i], second[j])
        first_places[i] = second_places[j] = used
        i, j, used = i + uint64(first[i] == key), j + uint64(second[j] == key), used + uint64(1)
    for rest in range(i, uint64(len(first))):
        keys[used], first_places[rest], used = first[rest], used, used + uint64(1)
    for rest in range(j, uint64(len(second))):
        keys[used], second_places[rest], used = second[rest], used, used + uint64(1)
    return int(used)
