"""Logistic regression by L-BFGS. The servers are on the driver, which needs the whole gradient.

L-BFGS, and under an L1 penalty its orthant-wise variant, OWL-QN (Andrew and Gao, 2007).
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Exchange
from spark_hist_boost.compiled import kernel
from spark_hist_boost.linear.problem import Gradient, LinearSettings, Penalties, Problem
from spark_hist_boost.linear.space import Spreads
from spark_hist_boost.progress import Progress
from spark_hist_boost.ps.learner import WHOLE_SHARD, ServerStrategy
from spark_hist_boost.ps.server import read_tables, write_tables
from spark_hist_boost.ps.shard import Slice, run_slice
from spark_hist_boost.ps.tables import Table

Smooth = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a point's value and gradient

_PAIRS = 10
_ENOUGH_DESCENT = 1e-4  # Armijo's share of the descent that the slope promises
_MOST_TRIALS = 25
_PATIENCE = 3  # iterations that must together gain less than the tolerance
_FLAT = 1e-3  # a curvature below which a valley can hide its gain for longer
_LAST_DIGITS = 2.0**-52


class _Point(NamedTuple):
    place: np.ndarray
    value: float  # with the L1 penalty
    gradient: np.ndarray  # without it


class _Pair(NamedTuple):
    """They only shape the search direction, so float32 is enough, and twice as fast."""

    step: np.ndarray
    change: np.ndarray  # of the gradient
    curvature: float  # their product


class QuasiNewton:
    """The variables should be scaled to a curvature near 1.

    An iteration changes nothing until it has succeeded, so one that raised can be run again.
    """

    def __init__(
        self, start: np.ndarray, l1: np.ndarray | None, tolerance: float, least_curvature: float
    ) -> None:
        """`least_curvature` is what the function is known to have in every direction."""
        # In a narrow valley the gradient is tiny, and so are the gains until the pairs have found
        # the valley's direction.
        may_hide = least_curvature < _FLAT
        self._patience, self._least_slope = (_PAIRS, 0.0) if may_hide else (_PATIENCE, tolerance)
        self.place = start
        self.values: list[float] = []  # at the start, and after each iteration
        self.converged = False
        self._l1, self._tolerance = l1, tolerance
        self._pairs: deque[_Pair] = deque(maxlen=_PAIRS)

    def advance(self, smooth: Smooth) -> None:
        """The first call evaluates the start. Each further one tries an iteration."""
        if not self.values:
            self._accept(self._evaluate(smooth, self.place))
        elif (point := self._search(smooth)) is not None:
            self._remember(point)
            self._accept(point)
        else:
            self.converged = not self._pairs
            self._pairs.clear()

    def state(self) -> dict[str, np.ndarray]:
        """After at least one `advance`."""
        return {
            "place": self.place,
            "gradient": self._point.gradient,
            "values": np.array(self.values),
            "pairs": np.array([pair[:2] for pair in self._pairs], np.float32),
            "curvatures": np.array([pair.curvature for pair in self._pairs]),
        }

    def resume(self, state: dict[str, np.ndarray]) -> None:
        *self.values, value = state["values"].tolist()
        self._accept(_Point(state["place"], value, state["gradient"]))
        listed = zip(state["pairs"], state["curvatures"].tolist(), strict=True)
        self._pairs.extend(_Pair(step, change, curvature) for (step, change), curvature in listed)

    def _evaluate(self, smooth: Smooth, place: np.ndarray) -> _Point:
        value, gradient = smooth(place)
        return _Point(
            place, value + (0 if self._l1 is None else self._l1 @ np.abs(place)), gradient
        )

    def _accept(self, point: _Point) -> None:
        self._point, self.place, self._slope = point, point.place, self._steepest(point)
        self.values.append(float(point.value))
        recent = self.values[-1 - self._patience :]
        is_slow = recent[0] - recent[-1] <= self._tolerance * recent[-1]
        settled = is_slow and len(recent) > self._patience
        self.converged = bool(settled or np.sqrt(self._slope @ self._slope) <= self._least_slope)

    def _steepest(self, point: _Point) -> np.ndarray:
        """The gradient; where the penalty has a kink, the least of the slopes there."""
        if self._l1 is None:
            return point.gradient
        at_zero = point.gradient - point.gradient.clip(-self._l1, self._l1)
        return np.where(point.place == 0, at_zero, point.gradient + np.sign(point.place) * self._l1)

    def _search(self, smooth: Smooth) -> _Point | None:
        """Back off from the full step until the value falls enough."""
        direction, start, length = self._direction(), self._point, 1.0
        for _ in range(_MOST_TRIALS):
            place = self._moved(direction, length)
            promised = self._slope @ (place - start.place)
            if self._l1 is None and not promised < -_LAST_DIGITS * start.value:
                break
            if promised < 0:
                point = self._evaluate(smooth, place)
                if point.value <= start.value + _ENOUGH_DESCENT * promised:
                    return point
                lowest = -promised / (2 * (point.value - start.value - promised))  # of a parabola
            length *= min(lowest, 0.5) if promised < 0 and lowest > 0.1 else 0.1
        return None

    def _moved(self, direction: np.ndarray, length: float) -> np.ndarray:
        place = self.place + np.float64(length) * direction
        if self._l1 is not None:  # a penalised variable stops at 0, and leaves it only downhill
            sides = np.where(self.place == 0, -self._slope, self.place)
            place[(place * sides <= 0) & (self._l1 > 0)] = 0
        return place

    def _direction(self) -> np.ndarray:
        """The two-loop recursion."""
        direction, shares = -self._slope.astype(np.float32), []
        for step, change, curvature in reversed(self._pairs):
            shares.append(float(step @ direction) / curvature)
            _add_multiple(direction, -shares[-1], change)
        for _, change, curvature in list(self._pairs)[-1:]:
            direction *= curvature / float(change @ change)
        for step, change, curvature in self._pairs:
            _add_multiple(direction, shares.pop() - float(change @ direction) / curvature, step)
        return direction

    def _remember(self, point: _Point) -> None:
        step, change = np.empty((2, len(self.place)), np.float32)
        np.subtract(point.place, self.place, out=step)
        np.subtract(point.gradient, self._point.gradient, out=change)
        if self._l1 is not None:  # the curvature that counts is among the variables that can move
            change[step == 0] = 0
        curvature = float(step @ change)
        if curvature > 1e-30 and change @ change > 1e-30:
            self._pairs.append(_Pair(step, change, curvature))


@kernel
def _add_multiple(total: np.ndarray, factor: float, vector: np.ndarray) -> None:
    narrow = np.float32(factor)
    for i in range(len(total)):
        total[i] += narrow * vector[i]


_LOSS_CURVATURE = 0.25  # at a margin of 0, where it is greatest


class LbfgsLearner:
    """It works on the weights divided by `units`, in which all curve about equally."""

    def __init__(
        self,
        settings: LinearSettings,
        problem: Problem,
        spreads: Spreads,
        start: np.ndarray,
        total_weight: float,
        earlier_iterations: int = 0,
    ) -> None:
        """The earlier iterations led to `start`, and count towards the most that are allowed."""
        tables = dict.fromkeys(["weights", "gradient"], Table(start.shape))
        self.strategy = ServerStrategy(
            Gradient(problem), tables, WHOLE_SHARD, settings.num_servers, may_live_in_tasks=False
        )
        self._shape, self._iterations = start.shape, settings.max_iter
        self._total_weight, self._earlier = total_weight, earlier_iterations
        l1, l2 = (array.repeat(problem.outputs) for array in Penalties.of(settings, spreads))
        self._units = (_LOSS_CURVATURE * spreads.mean_squares.repeat(problem.outputs) + l2) ** -0.5
        self._mean_units, self._l2 = self._units / total_weight, l2 * self._units**2
        scaled_l1 = l1 * self._units if l1.any() else None
        least_l2 = self._l2[problem.outputs :].min(initial=1.0)  # the intercepts have none
        self._solver = QuasiNewton(start.ravel() / self._units, scaled_l1, settings.tol, least_l2)

    @property
    def weights(self) -> np.ndarray:
        return (self._solver.place * self._units).reshape(self._shape)

    @property
    def objective_history(self) -> list[float]:
        return self._solver.values

    @property
    def converged(self) -> bool:
        return self._solver.converged

    def snapshot(self) -> Message:
        return {}

    def state(self, exchange: Exchange) -> Message:
        return self._solver.state()

    def resume(self, state: Message) -> None:
        self._solver.resume(state)

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        values = self._solver.values
        while self._earlier + len(values) <= self._iterations and not self._solver.converged:
            self._solver.advance(partial(self._evaluate, exchange))
            done = self._earlier + len(values) - 1
            yield Progress("training", done, self._iterations, values[-1])

    def _evaluate(self, exchange: Exchange, place: np.ndarray) -> tuple[float, np.ndarray]:
        weights = (place * self._units).reshape(self._shape)
        write_tables(exchange, {"weights": weights, "gradient": np.broadcast_to(0.0, self._shape)})
        loss = run_slice(exchange, Slice(0, 1), len(self._solver.values)) / self._total_weight
        gradient, pull = read_tables(exchange, "gradient")["gradient"].ravel(), self._l2 * place
        gradient *= self._mean_units
        gradient += pull
        return loss + pull @ place / 2, gradient
