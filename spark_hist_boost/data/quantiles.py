"""Exact weighted quantiles of values that lie in many places, by sketching ever narrower ranges."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from spark_hist_boost.data.sketch import Sketch, sketch_weighted


def sketch_within(
    parts: Iterable[tuple[np.ndarray, np.ndarray]], ranges: np.ndarray, capacity: int
) -> Sketch:
    """As `sketch_weighted`, of each part's values within its range: the least and the greatest."""

    def within(part: tuple[np.ndarray, np.ndarray], ends: np.ndarray) -> tuple:
        if ends.tolist() == [-np.inf, np.inf]:
            return part
        inside = np.flatnonzero((part[0] >= ends[0]) & (part[0] <= ends[1]))
        return part[0][inside], part[1][inside]

    return sketch_weighted(map(within, parts, ranges), capacity)


def find_quantiles(
    sketch_of: Callable[[np.ndarray, np.ndarray], Sketch], groups: int, level: float
) -> np.ndarray:
    """`sketch_of(groups, ranges)` merges everybody's `sketch_within`.

    Where the level falls just between two values, their middle is taken. A group with none gets 0.
    """
    searches = [_Search(Fraction(repr(level))) for _ in range(groups)]
    while unsettled := [group for group, each in enumerate(searches) if each.found is None]:
        ranges = np.array([searches[group].range for group in unsettled])
        sketch = sketch_of(np.array(unsettled), ranges)
        bounds = sketch.group.searchsorted(np.arange(len(unsettled) + 1)).tolist()
        for group, start, stop in zip(unsettled, bounds, bounds[1:], strict=False):
            searches[group].narrow(Sketch(*(array[start:stop] for array in sketch)))
    return np.array([each.found for each in searches])


@dataclass
class _Search:
    level: Fraction
    range: tuple[float, float] = -np.inf, np.inf
    wanted: Fraction | None = None  # the weight in the range that is to lie below the quantile
    above: float | None = None  # the least value beyond the range
    found: float | None = None

    def narrow(self, sketch: Sketch) -> None:
        if not len(sketch.rows):
            self.found = 0.0
            return
        reached = sketch.rows.cumsum()
        wanted = self.level * int(reached[-1]) if self.wanted is None else self.wanted
        bucket = int(reached.searchsorted(-(-wanted // 1)))
        if bucket + 1 < len(reached):
            self.above = float(sketch.low[bucket + 1])
        low, high = self.range = float(sketch.low[bucket]), float(sketch.high[bucket])
        self.wanted = wanted - int(reached[bucket] - sketch.rows[bucket])
        if not low < high:
            between = wanted == int(reached[bucket]) and self.above is not None
            self.found = low / 2 + (self.above or 0.0) / 2 if between else low
