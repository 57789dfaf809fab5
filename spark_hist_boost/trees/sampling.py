"""Row and feature sampling, keyed by content and place in the tree, never by order of work."""

import math
from collections.abc import Callable

import numpy as np

from spark_hist_boost.data.hashing import key_of, mix
from spark_hist_boost.trees.settings import TreeSettings

_STRATEGIES: dict[str, Callable[[int], float]] = {
    "all": lambda features: features,
    "auto": lambda features: features,  # as in MLlib's boosted trees
    "sqrt": math.sqrt,
    "log2": lambda features: (features - 1).bit_length(),
    "onethird": lambda features: features / 3,
}


def subset_size(strategy: str, features: int) -> int:
    """How many features a node may try. Raises ValueError for an unknown strategy."""
    if strategy in _STRATEGIES:
        size = _STRATEGIES[strategy](features)
    elif strategy.isdecimal() and int(strategy) > 0:
        size = int(strategy)
    elif 0 < float(strategy) <= 1:
        size = round(float(strategy) * features, 9)  # 0.07 * 100 is 7, not just above it
    else:
        raise ValueError(strategy)
    return min(max(math.ceil(size), 1), features)


def _chosen(slots: np.ndarray, count: int, key: np.uint64) -> np.ndarray:
    """Ascending places of the `count` slots with the least hashes."""
    return np.sort(np.argsort(mix(slots.astype(np.uint64) + key))[:count])


def tree_columns(settings: TreeSettings, slots: np.ndarray, tree: int) -> np.ndarray:
    count = max(round(settings.feature_fraction * len(slots)), 1)
    if count == len(slots):
        return np.arange(count)
    return _chosen(slots, count, key_of("tree", settings.seed, tree))


def node_key(settings: TreeSettings, tree: int, path: int) -> np.uint64:
    return key_of("node", settings.seed, tree, hex(path))


def node_columns(
    settings: TreeSettings, slots: np.ndarray, columns: np.ndarray, key: np.uint64
) -> np.ndarray:
    """The part of its tree's `columns` that a node may split on."""
    count = subset_size(settings.feature_subset_strategy, len(columns))
    return columns if count == len(columns) else columns[_chosen(slots[columns], count, key)]


def in_bag(settings: TreeSettings, row_keys: np.ndarray, iteration: int) -> np.ndarray:
    draws = mix(row_keys + key_of("rows", settings.seed, iteration))
    return draws < np.uint64(settings.subsampling_rate * 2.0**64)
