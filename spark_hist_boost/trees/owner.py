"""Turns merged histograms into best splits. It keeps parents' histograms, to subtract from."""

import numpy as np

from spark_hist_boost.rounds.message import Message, under_prefix
from spark_hist_boost.rounds.roles import StateLost
from spark_hist_boost.trees import sampling
from spark_hist_boost.trees.protocol import NO_NODE, Found, Searches
from spark_hist_boost.trees.shard import Problem
from spark_hist_boost.trees.splitting import Rules, best_categories, best_threshold


class TreeOwner:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._splittable: dict[int, np.ndarray] = {}  # histograms by node

    def settle(self, request: Message, merged: Message) -> Message:
        if "opening" in request:
            self._splittable.clear()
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
        for index, (node, built, parent, tree, key) in enumerate(zip(*searches, strict=True)):
            histogram = histograms[built]
            if parent != NO_NODE:
                whole = self._splittable.pop(parent)
                histogram = np.subtract(whole, histogram, out=whole)
            self._search(histogram, self._columns(int(tree), key), rules, found, index)
            if found.columns[index] >= 0:
                self._splittable[node] = histogram
        return merged | found._asdict()

    def _columns(self, tree: int, key: np.uint64) -> np.ndarray:
        settings, slots = self._problem.settings, self._problem.slots
        columns = sampling.tree_columns(settings, slots, tree)
        return sampling.node_columns(settings, slots, columns, key)

    def _search(
        self, histogram: np.ndarray, columns: np.ndarray, rules: Rules, found: Found, index: int
    ) -> None:
        starts, categorical = self._problem.starts, self._problem.categorical[columns]
        found.totals[index] = histogram[starts[columns[0]] : starts[columns[0] + 1]].sum(axis=0)
        total = tuple(found.totals[index].tolist())
        goes_left = np.empty(self._problem.widest, np.bool_)
        kinds = (best_threshold, columns[~categorical]), (best_categories, columns[categorical])
        for search, own in kinds:
            if not len(own):  # also spares compiling a kernel that is not needed
                continue
            gain, column, left = search(histogram, starts, own, total, rules, goes_left)
            if column >= 0 and (gain, -column) > (found.gains[index], -found.columns[index]):
                found.gains[index], found.columns[index], found.lefts[index] = gain, column, left
                found.masks[index] = np.packbits(goes_left)
