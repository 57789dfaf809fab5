"""Turns merged histograms into best splits. It keeps parents' histograms, to subtract from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spark_hist_boost.rounds.message import Message, under_prefix
from spark_hist_boost.rounds.roles import StateLost
from spark_hist_boost.trees import sampling
from spark_hist_boost.trees.protocol import NO_NODE, Found, Searches
from spark_hist_boost.trees.shard import Problem
from spark_hist_boost.trees.splitting import Rules, best_categories, best_threshold, sums_of


class _Candidates(NamedTuple):
    """The columns that a node may split on."""

    columns: np.ndarray
    by_kind: list[tuple[Callable, np.ndarray]]  # each search, with the columns that it is for


class TreeOwner:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._splittable: dict[int, np.ndarray] = {}  # histograms by node
        self._by_tree: dict[int, _Candidates] = {}

    def settle(self, request: Message, merged: Message) -> Message:
        if "opening" in request:
            self._splittable.clear()
            self._by_tree.clear()
        histograms = merged.pop("histograms")
        if histograms.shape != (len(request["build"]), self._problem.starts[-1], 3):
            raise StateLost(f"a worker sent histograms of shape {histograms.shape}")
        rules = Rules.of(self._problem.settings, request["scale"])
        searches = Searches(**under_prefix("search", request))
        count = len(searches.nodes)
        found = Found(
            np.zeros(count),
            np.full(count, -1),
            np.zeros((count, 3), np.int64),
            np.zeros((count, 3), np.int64),
            np.zeros((count, self._problem.mask_bytes), np.uint8),
        )
        listed = zip(*(array.tolist() for array in searches), strict=True)
        for index, (node, built, parent, tree, key) in enumerate(listed):
            histogram = histograms[built]
            if parent != NO_NODE:
                whole = self._splittable.pop(parent)
                histogram = np.subtract(whole, histogram, out=whole)
            self._search(histogram, self._candidates(tree, key), rules, found, index)
            if found.columns[index] >= 0:
                self._splittable[node] = histogram
        return merged | found._asdict()

    def _candidates(self, tree: int, key: int) -> _Candidates:
        settings, slots = self._problem.settings, self._problem.slots
        if tree not in self._by_tree:
            self._by_tree[tree] = self._by_kind(sampling.tree_columns(settings, slots, tree))
        candidates = self._by_tree[tree]
        columns = sampling.node_columns(settings, slots, candidates.columns, np.uint64(key))
        return candidates if len(columns) == len(candidates.columns) else self._by_kind(columns)

    def _by_kind(self, columns: np.ndarray) -> _Candidates:
        categorical = self._problem.categorical[columns]
        kinds = (best_threshold, columns[~categorical]), (best_categories, columns[categorical])
        # Leaving out a kind that has no column also spares compiling its kernel.
        return _Candidates(columns, [(search, own) for search, own in kinds if len(own)])

    def _search(
        self, histogram: np.ndarray, candidates: _Candidates, rules: Rules, found: Found, index: int
    ) -> None:
        starts, some = self._problem.starts, candidates.columns[0]
        found.totals[index] = total = sums_of(histogram[starts[some] : starts[some + 1]])
        goes_left = np.empty(self._problem.widest, np.bool_)
        for search, own in candidates.by_kind:
            gain, column, left = search(histogram, starts, own, total, rules, goes_left)
            if column >= 0 and (gain, -column) > (found.gains[index], -found.columns[index]):
                found.gains[index], found.columns[index], found.lefts[index] = gain, column, left
                found.masks[index] = np.packbits(goes_left)
