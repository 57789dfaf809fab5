"""Sampling rows, by bagging or by their gradients (GOSS), and sampling columns by tree and by node.

Every choice is a hash: of a row's content, or of a tree's number and a node's path from the root.
So no sample depends on the order of the rows, on where they lie, or on the order of the work.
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
from spark_hist_boost.trees.hist import layout
from spark_hist_boost.trees.hist.batch import NO_NODE, SEARCHES, Batch
from spark_hist_boost.trees.hist.layout import ALLOWED, LIMIT, NO_LIMIT, SALT, SAMPLE_WORDS
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import sketch_in, sketch_report
from spark_hist_boost.trees.train.settings import TreeSettings

_IMPORTANCE = "importance"
_CAPACITY = 4096  # GOSS keeps whole buckets of this sketch, so a few more rows than were asked for.
_COUNTED_COLUMNS = 4096  # Up to this many, a node hashes all its tree's columns to count a sample.

_STRATEGIES: dict[str, Callable[[int], float]] = {
    "all": lambda features: features,
    "auto": lambda features: features,  # as in MLlib's boosted trees
    "sqrt": math.sqrt,
    "log2": lambda features: (features - 1).bit_length(),
    "onethird": lambda features: features / 3,
}


def row_keys(hashes: np.ndarray, groups: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the keys that rows are sampled by. A query counts by its content, not by its id."""
    keys = number_repeats(hashes)
    if len(groups):
        content = hashes ^ groups
        query_keys = mix(np.add.reduceat(content, queries[:-1]))
        keys += content - hashes + query_keys.repeat(np.diff(queries))
    return keys


def salt_and_limit(rate: float, seed: int, iteration: int) -> tuple[np.uint64, np.uint64]:
    """Return the arguments with which `is_kept` samples an iteration's rows at this rate."""
    return key_of("rows", seed, iteration), np.uint64(min(int(rate * 2.0**64), 2**64 - 1))


def is_kept(keys: Any, salt: np.uint64, limit: np.uint64) -> Any:
    """Say whether a row is in the sample, given its key or an array of keys."""
    return mix(keys + salt) <= limit


def uses_goss(settings: TreeSettings, iteration: int) -> bool:
    """Say whether GOSS samples yet. As in LightGBM, it waits until the step sizes add up to 1."""
    return settings.boosting_type == "goss" and iteration + 1 > 1 / settings.step_size


def goss_rate(settings: TreeSettings) -> float:
    """Return the share of the rows below GOSS's threshold that is kept, to stand for them all."""
    return min(settings.other_rate / (1 - settings.top_rate), 1.0)


def importances(derivatives: Derivatives) -> np.ndarray:
    """Return what GOSS ranks rows by: |gradient * hessian|, summed over the outputs."""
    return reduce(np.add, np.abs(derivatives.gradients * derivatives.hessians))


def importance_report(values: np.ndarray) -> Message:
    sketch = sketch_weighted([(values, np.ones(len(values), np.int64))], _CAPACITY)
    return sketch_report(_IMPORTANCE, sketch, _CAPACITY)


def goss_threshold(settings: TreeSettings, result: Message) -> float:
    """Return the importance from which a row is always kept, given all shards' reports."""
    sketch = sketch_in(result, _IMPORTANCE)
    from_top = sketch.rows[::-1].cumsum()
    last = from_top.searchsorted(math.ceil(settings.top_rate * from_top[-1]))
    return float(sketch.low[::-1][last])


def subset_size(strategy: str, features: int) -> int:
    """Return how many features a node may try. Raise ValueError for an unknown strategy."""
    if strategy in _STRATEGIES:
        size = _STRATEGIES[strategy](features)
    elif strategy.isdecimal() and int(strategy) > 0:
        size = int(strategy)
    elif 0 < float(strategy) <= 1:
        size = round(float(strategy) * features, 9)  # 0.07 * 100 must be 7, not just above it.
    else:
        raise ValueError(strategy)
    return min(max(math.ceil(size), 1), features)


class ColumnSampler:
    """Samples the columns of each tree and of each node. `hist/layout.py` defines a sample."""

    def __init__(self, problem: Problem) -> None:
        settings, trees, groups = problem.settings, problem.outputs, problem.constraints.groups
        self._seed, self._columns = settings.seed, len(problem.layout)
        self._per_tree = max(round(settings.feature_fraction * self._columns), 1)
        strategy = settings.feature_subset_strategy
        per_node = subset_size(strategy, self._per_tree)
        self._by_node = per_node < self._per_tree or settings.max_thresholds > 0
        counted = self._per_tree if self._by_node and self._per_tree <= _COUNTED_COLUMNS else 0
        grouped = np.array(sorted(set().union(*groups)), np.int64)
        members = np.array([np.isin(grouped, list(group)) for group in groups], np.bool_)
        choices = range(max(counted, len(grouped), 1) + 1) if self._by_node else ()
        self.tree_samples = np.tile(layout.ALL_COLUMNS, (trees, 1))
        self.root_keys = np.zeros(trees, np.uint64)
        self.sample_words = SAMPLE_WORDS + len(grouped) + 1
        self._nodes = _NodeSampling(
            tree_samples=self.tree_samples,
            tree_columns=np.tile(np.arange(counted, dtype=np.uint64), (trees, 1)),
            limit=np.array([min((per_node << 64) // self._per_tree, int(NO_LIMIT))], np.uint64),
            sizes=np.array([subset_size(strategy, count) for count in choices], np.int64),
            grouped=grouped,
            members=members.reshape(len(groups), len(grouped)),
            scratch=np.empty(max(counted, len(grouped)) + 1, np.uint64),
        )

    def sample_trees(self, iteration: int) -> None:
        """Fill `tree_samples` and `root_keys` for an iteration."""
        for output, sample in enumerate(self.tree_samples):
            tree = iteration * len(self.tree_samples) + output
            if self._by_node:
                self.root_keys[output] = key_of("node", self._seed, tree)
            if self._per_tree < self._columns:
                sample[SALT] = key_of("tree", self._seed, tree)
                hashes = layout.column_hashes(np.arange(self._columns), sample[SALT])
                sample[LIMIT] = np.partition(hashes, self._per_tree - 1)[self._per_tree - 1]
                if self._nodes.tree_columns.size:
                    self._nodes.tree_columns[output] = np.flatnonzero(hashes <= sample[LIMIT])

    def steps(self, batch: Batch, nodes: np.ndarray) -> list[Step]:
        """Return the steps that fill a planned batch's samples; none if they have all columns."""
        batch.samples[:, LIMIT] = NO_LIMIT
        steps: list[Step] = []
        if len(self._nodes.members):
            steps.append(bind(_allow_interactions, self._nodes, batch, nodes))
        if self._by_node:
            steps.append(bind(_sample_nodes, self._nodes, batch, nodes))
        return steps


class _NodeSampling(NamedTuple):
    tree_samples: np.ndarray  # uint64 (trees, SAMPLE_WORDS)
    tree_columns: np.ndarray  # uint64 (trees, columns): those samples' columns, unless very many
    limit: np.ndarray  # uint64 (1,): the LIMIT of a node's sample if they are very many
    sizes: np.ndarray  # a node's sample size, by the number of columns that it may choose from
    grouped: np.ndarray  # the columns that interaction constraints name, ascending
    members: np.ndarray  # bool (groups, grouped)
    scratch: np.ndarray


@helper
def _allow_interactions(sampling: _NodeSampling, batch: Batch, nodes: np.ndarray) -> None:
    """List each searched node's allowed columns: those of the groups that hold its whole path.

    A root may use any column. Below a column that is in no group, only that column is allowed.
    """
    grouped, members, is_allowed = sampling.grouped, sampling.members, sampling.scratch
    for i in range(batch.sizes[SEARCHES]):
        parent, sample, count = nodes[batch.searches[i].node].parent, batch.samples[i], 0
        for index in range(len(grouped)):
            is_allowed[index] = 0
        for group in range(len(members) if parent != NO_NODE else 0):
            ancestor = parent
            while ancestor != NO_NODE:
                index = layout.lower_bound(grouped, nodes[ancestor].column)
                is_grouped = index < len(grouped) and grouped[index] == nodes[ancestor].column
                if not (is_grouped and members[group, index]):
                    break
                ancestor = nodes[ancestor].parent
            for index in range(len(grouped) if ancestor == NO_NODE else 0):
                is_allowed[index] |= uint64(members[group, index])
        for index in range(len(grouped)):
            sample[SAMPLE_WORDS + count] = grouped[index]
            count += int64(is_allowed[index])
        if not count and parent != NO_NODE:
            sample[SAMPLE_WORDS], count = nodes[parent].column, 1
        sample[ALLOWED] = count


@helper
def _sample_nodes(sampling: _NodeSampling, batch: Batch, nodes: np.ndarray) -> None:
    """Sample each searched node's columns. Among very many, the size is right only on average."""
    for i in range(batch.sizes[SEARCHES]):
        node, sample, count = nodes[batch.searches[i].node], batch.samples[i], 0
        allowed = sample[SAMPLE_WORDS : SAMPLE_WORDS + int64(sample[ALLOWED])]
        for column in allowed if len(allowed) else sampling.tree_columns[node.tree]:
            sampling.scratch[count] = mix_word(column + node.key)
            count += layout.is_sampled(int64(column), sampling.tree_samples[node.tree])
        sample[SALT], sample[LIMIT] = node.key, sampling.limit[0]
        if count:
            sample[LIMIT] = _limit_for(sampling.scratch[:count], sampling.sizes[count])


@helper
def _limit_for(hashes: np.ndarray, size: int) -> np.uint64:
    """Bisect for a limit with `size` hashes at or below it. They are distinct, so there is one."""
    low, high = uint64(0), NO_LIMIT
    while True:
        limit, count = low + (high - low >> uint64(1)), 0
        for value in hashes:
            count += value <= limit
        if count == size:
            return limit
        low, high = (limit + uint64(1), high) if count < size else (low, limit)
