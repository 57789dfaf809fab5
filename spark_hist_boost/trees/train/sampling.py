"""Which columns a tree or a node may split on: keyed by its place, never by the order of work.

Row sampling, keyed by the rows' content: by a rate, or by their gradients (GOSS).
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from spark_hist_boost.collective.message import Message
from spark_hist_boost.compiled import helper
from spark_hist_boost.data.hashing import key_of, mix, mix_word, number_repeats
from spark_hist_boost.data.sketch import sketch_weighted
from spark_hist_boost.losses.loss import Derivatives
from spark_hist_boost.steps import Step, bind
from spark_hist_boost.trees.hist.batch import NO_NODE, SEARCHES, Batch
from spark_hist_boost.trees.hist.layout import (
    ALLOWED,
    DRAW_WORDS,
    KEY,
    LIMIT,
    NO_LIMIT,
    column_hashes,
    first_from,
    is_drawn,
)
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import sketch_in, sketch_report
from spark_hist_boost.trees.train.settings import TreeSettings

_IMPORTANCE = "importance"
_CAPACITY = 4096  # the top rows are whole buckets, so there are a few more than were asked for


def row_keys(hashes: np.ndarray, groups: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A query's rows are keyed by its content, not by its id."""
    keys = number_repeats(hashes)
    if len(groups):
        content = hashes ^ groups
        of_queries = mix(np.add.reduceat(content, queries[:-1]))
        keys += content - hashes + of_queries.repeat(np.diff(queries))
    return keys


def row_draw(rate: float, seed: int, iteration: int) -> tuple[np.uint64, np.uint64]:
    """The last arguments of `is_kept`."""
    return key_of("rows", seed, iteration), np.uint64(min(int(rate * 2.0**64), 2**64 - 1))


def is_kept(keys: Any, salt: np.uint64, limit: np.uint64) -> Any:
    """For one row's key, or an array of them."""
    return mix(keys + salt) <= limit


def samples_by_gradient(settings: TreeSettings, iteration: int) -> bool:
    """As in LightGBM, GOSS takes all rows until the steps add up to 1."""
    return settings.boosting_type == "goss" and iteration + 1 > 1 / settings.step_size


def other_share(settings: TreeSettings) -> float:
    """Of the rows below the top ones, the share that is kept. They count for all of them."""
    return min(settings.other_rate / (1 - settings.top_rate), 1.0)


def importances(derivatives: Derivatives) -> np.ndarray:
    return reduce(np.add, np.abs(derivatives.gradients * derivatives.hessians))


def importance_report(values: np.ndarray) -> Message:
    sketch = sketch_weighted([(values, np.ones(len(values), np.int64))], _CAPACITY)
    return sketch_report(_IMPORTANCE, sketch, _CAPACITY)


def least_top_importance(settings: TreeSettings, result: Message) -> float:
    sketch = sketch_in(result, _IMPORTANCE)
    from_top = sketch.rows[::-1].cumsum()
    last = from_top.searchsorted(math.ceil(settings.top_rate * from_top[-1]))
    return float(sketch.low[::-1][last])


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


class _NodeSampling(NamedTuple):
    draws: np.ndarray  # each tree's
    columns: np.ndarray  # uint64 (trees, columns): each tree's, unless they are very many
    limit: np.ndarray  # uint64 (1,): of a node's draw where it is not counted
    wanted: np.ndarray  # by the number of columns that a node may choose from; empty for all
    listed: np.ndarray  # the columns that interaction constraints name, ascending
    groups: np.ndarray  # bool (groups, listed)
    spare: np.ndarray


class ColumnSampler:
    """The columns of an iteration's trees, and of each of their nodes."""

    def __init__(self, problem: Problem) -> None:
        settings, trees, groups = problem.settings, problem.outputs, problem.constraints.groups
        self._seed, self._all = settings.seed, len(problem.layout)
        self._count = count = max(round(settings.feature_fraction * self._all), 1)
        of_node = subset_size(settings.feature_subset_strategy, count)
        self._by_node, counted = of_node < count, count * (of_node < count <= _COUNTED_COLUMNS)
        listed = np.array(sorted(set().union(*groups)), np.int64)
        choices = range(max(counted, len(listed), 1) + 1) if self._by_node else ()
        self.draws = np.tile(np.array([0, NO_LIMIT, 0], np.uint64), (trees, 1))
        self.root_keys = np.zeros(trees, np.uint64)
        self.draw_words = DRAW_WORDS + len(listed) + 1
        self._nodes = _NodeSampling(
            self.draws,
            np.tile(np.arange(counted, dtype=np.uint64), (trees, 1)),
            np.array([min((of_node << 64) // count, int(NO_LIMIT))], np.uint64),
            np.array([subset_size(settings.feature_subset_strategy, n) for n in choices], np.int64),
            listed,
            np.array([np.isin(listed, list(own)) for own in groups]).reshape(
                len(groups), len(listed)
            )
            > 0,
            np.empty(max(counted, len(listed)) + 1, np.uint64),
        )

    def draw(self, iteration: int) -> None:
        for output, draw in enumerate(self.draws):
            tree = iteration * len(self.draws) + output
            if self._by_node:
                self.root_keys[output] = key_of("node", self._seed, tree)
            if self._count < self._all:
                hashes = column_hashes(
                    np.arange(self._all), key := key_of("tree", self._seed, tree)
                )
                draw[KEY], draw[LIMIT] = key, np.partition(hashes, self._count - 1)[self._count - 1]
                if self._nodes.columns.size:
                    self._nodes.columns[output] = np.flatnonzero(hashes <= draw[LIMIT])

    def steps(self, batch: Batch, nodes: np.ndarray) -> list[Step]:
        """They fill in the draws of a planned batch. There are none if every column is drawn."""
        batch.draws[:, LIMIT], steps = NO_LIMIT, list[Step]()
        if len(self._nodes.groups):
            steps.append(bind(_allow_interactions, self._nodes, batch, nodes))
        if self._by_node:
            steps.append(bind(_draw_for_nodes, self._nodes, batch, nodes))
        return steps


@helper
def _allow_interactions(sampling: _NodeSampling, batch: Batch, nodes: np.ndarray) -> None:
    """A column may follow those on the path if one group has them all, or if they are all it."""
    listed, groups, is_allowed = sampling.listed, sampling.groups, sampling.spare
    for place in range(batch.sizes[SEARCHES]):
        parent, draw, count = nodes[batch.searches[place].node].parent, batch.draws[place], 0
        for index in range(len(listed)):
            is_allowed[index] = 0
        for group in range(len(groups) if parent != NO_NODE else 0):
            above = parent
            while above != NO_NODE:
                index = first_from(listed, nodes[above].column)
                is_listed = index < len(listed) and listed[index] == nodes[above].column
                if not (is_listed and groups[group, index]):
                    break
                above = nodes[above].parent
            for index in range(len(listed) if above == NO_NODE else 0):
                is_allowed[index] |= uint64(groups[group, index])
        for index in range(len(listed)):
            draw[DRAW_WORDS + count] = listed[index]
            count += int64(is_allowed[index])
        if not count and parent != NO_NODE:
            draw[DRAW_WORDS], count = nodes[parent].column, 1
        draw[ALLOWED] = count


@helper
def _draw_for_nodes(sampling: _NodeSampling, batch: Batch, nodes: np.ndarray) -> None:
    """Among very many columns, a node draws the right number only on average."""
    for place in range(batch.sizes[SEARCHES]):
        node, draw, count = nodes[batch.searches[place].node], batch.draws[place], 0
        allowed = draw[DRAW_WORDS : DRAW_WORDS + int64(draw[ALLOWED])]
        for column in allowed if len(allowed) else sampling.columns[node.tree]:
            sampling.spare[count] = mix_word(column + node.key)
            count += is_drawn(int64(column), sampling.draws[node.tree])
        draw[KEY], draw[LIMIT] = node.key, sampling.limit[0]
        if count:
            draw[LIMIT] = _limit_for(sampling.spare[:count], sampling.wanted[count])


@helper
def _limit_for(hashes: np.ndarray, wanted: int) -> np.uint64:
    """By bisection. The hashes are distinct, so some limit has just so many at or below it."""
    low, high = uint64(0), NO_LIMIT
    while True:
        limit, count = low + (high - low >> uint64(1)), 0
        for own in hashes:
            count += own <= limit
        if count == wanted:
            return limit
        low, high = (limit + uint64(1), high) if count < wanted else (low, limit)
