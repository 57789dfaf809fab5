"""Monotone and interaction constraints, by column. A node's depend on its ancestors alone."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.data.slots import ABSENT, SlotIndex
from spark_hist_boost.trees.train.settings import TreeSettings

Bounds = tuple[float, float]  # of a step


def clipped(step: float, bounds: Bounds) -> float:
    return min(max(step, bounds[0]), bounds[1])


@dataclass(frozen=True)
class Constraints:
    directions: np.ndarray  # int8, by column; empty where none is monotone
    groups: list[frozenset[int]]  # the columns that may meet on a path; empty where all may

    @classmethod
    def of(cls, settings: TreeSettings, slots: np.ndarray) -> "Constraints":
        """`slots` are the columns'."""
        directions = np.zeros(len(slots) * bool(settings.monotone_constraints), np.int8)
        for direction in -1, 1:
            listed = (slot for slot, own in settings.monotone_constraints if own == direction)
            directions[_columns(listed, slots)] = direction
        groups = [frozenset(_columns(own, slots)) for own in settings.interaction_constraints]
        return cls(directions, groups)

    def divided(self, bounds: Bounds, column: int, steps: Iterable[float]) -> tuple[Bounds, Bounds]:
        """The children's bounds, given their steps: under a monotone split, they meet halfway."""
        if not (len(self.directions) and self.directions[column]):
            return bounds, bounds
        left, right = (clipped(step, bounds) for step in steps)
        middle = clipped(left / 2 + right / 2, bounds)
        lower, upper = (bounds[0], middle), (middle, bounds[1])
        return (lower, upper) if self.directions[column] > 0 else (upper, lower)

    def allowed(self, used: frozenset[int]) -> list[int]:
        """The columns that may follow those on a path, ascending. Empty where all may."""
        if not self.groups or not used:
            return []
        return sorted(used.union(*(group for group in self.groups if used <= group)))


def _columns(wanted: Iterable[int], slots: np.ndarray) -> list[int]:
    listed = np.fromiter(wanted, np.int32)
    places = SlotIndex(slots).find(listed) if len(listed) else listed
    return places[places != ABSENT].tolist()
