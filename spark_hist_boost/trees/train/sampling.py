"""Feature sampling, keyed by the place in the tree, never by order of work."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spark_hist_boost.compiled import helper
from spark_hist_boost.data.hashing import key_of, mix, mix_word
from spark_hist_boost.trees.train.settings import TreeSettings

_COUNTED_COLUMNS = 4096  # a node's draw costs a hash for each of its tree's columns, up to this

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


class Draw(NamedTuple):
    """A sample of the columns: those whose hash under `key` is at most `limit`."""

    key: np.uint64
    limit: np.uint64

    def takes(self, columns: np.ndarray) -> np.ndarray:
        return _hashes(columns, self.key) <= self.limit


_NO_LIMIT = np.uint64(2**64 - 1)
EVERY_COLUMN = Draw(np.uint64(0), _NO_LIMIT)


@helper
def is_drawn(column: int, draw: np.ndarray) -> bool:
    """`draw` is a `Draw` as an array. Any further words are the only columns allowed, ascending."""
    low, high = 2, len(draw) - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if draw[middle] < np.uint64(column) else (low, middle)
    if len(draw) > 2 and draw[low] != np.uint64(column):
        return False
    return draw[1] == _NO_LIMIT or mix_word(np.uint64(column) + draw[0]) <= draw[1]


def _hashes(columns: np.ndarray, key: np.uint64) -> np.ndarray:
    return mix(columns.astype(np.uint64) + key)


def _exactly(count: int, columns: np.ndarray, key: np.uint64) -> Draw:
    return Draw(key, np.partition(_hashes(columns, key), count - 1)[count - 1])


def as_draws(draws: list[Draw], allowed: list[list[int]]) -> np.ndarray:
    """For `is_drawn`. Either all nodes have lists of allowed columns, or none has."""
    longest = max(map(len, allowed), default=0)
    padded = (own + own[-1:] * (longest - len(own)) for own in allowed)
    rows = [(*draw, *own) for draw, own in zip(draws, padded, strict=True)]
    return np.array(rows, np.uint64).reshape(len(rows), 2 + longest)


class TreeSample:
    """The columns of one tree, and of each of its nodes."""

    def __init__(self, settings: TreeSettings, columns: int, tree: int) -> None:
        self._seed, self._tree, self._all = settings.seed, tree, columns
        self._strategy = settings.feature_subset_strategy
        self._count = max(round(settings.feature_fraction * columns), 1)
        self._node_count = subset_size(self._strategy, self._count)
        self.draw = EVERY_COLUMN
        if self._count < columns:
            self.draw = _exactly(self._count, np.arange(columns), key_of("tree", self._seed, tree))

    def node_draw(self, path: int, allowed: Sequence[int] = ()) -> Draw:
        """Among the `allowed` columns, if any are given.

        Among very many columns, a node draws the right number only on average.
        """
        if self._node_count == self._count:
            return EVERY_COLUMN
        key = key_of("node", self._seed, self._tree, hex(path))
        if allowed:
            columns = np.array(allowed)[self.draw.takes(np.array(allowed))]
            return _exactly(subset_size(self._strategy, len(columns)), columns, key)
        if self._count > _COUNTED_COLUMNS:
            return Draw(key, np.uint64((self._node_count << 64) // self._count))
        return _exactly(self._node_count, self._columns, key)

    @cached_property
    def _columns(self) -> np.ndarray:
        return np.flatnonzero(self.draw.takes(np.arange(self._all)))
