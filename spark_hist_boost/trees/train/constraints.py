"""Monotone and interaction constraints, by column. A node's depend on its ancestors alone."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.compiled import helper
from spark_hist_boost.data.slots import ABSENT, SlotIndex
from spark_hist_boost.trees.train.settings import TreeSettings

Bounds = tuple[float, float]  # of a step


def divided(bounds: Bounds, direction: int, steps: tuple[float, float]) -> tuple[Bounds, Bounds]:
    """The children's bounds, given their steps: under a monotone split, they meet halfway."""
    low, high = bounds
    left, right = min(max(steps[0], low), high), min(max(steps[1], low), high)
    middle = min(max(left / 2 + right / 2, low), high)
    if direction > 0:
        return (low, middle), (middle, high)
    return ((middle, high), (low, middle)) if direction else (bounds, bounds)


divided_inline = helper(divided)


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


def _columns(wanted: Iterable[int], slots: np.ndarray) -> list[int]:
    listed = np.fromiter(wanted, np.int32)
    places = SlotIndex(slots).find(listed) if len(listed) else listed
    return places[places != ABSENT].tolist()
