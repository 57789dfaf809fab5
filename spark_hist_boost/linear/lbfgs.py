"""Logistic regression by L-BFGS, and under an L1 penalty by OWL-QN (Andrew and Gao, 2007).

The optimiser, `_Lbfgs`, runs on the driver. Each evaluation of the objective is one round of the
parameter server, in which every shard fetches the weights that it uses and pushes its gradient. The
servers live on the driver, because it needs the whole gradient.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Exchange
from spark_hist_boost.compiled import kernel
from spark_hist_boost.linear.problem import (
    Examples,
    LinearAlgorithm,
    LinearSettings,
    Problem,
    add_gradients,
    add_products,
    penalties,
)
from spark_hist_boost.linear.space import KeyStats
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.progress import Progress
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.learner import ServerStrategy, run_round
from spark_hist_boost.ps.tables import Table, read_tables, write_tables

_Function = Callable[[np.ndarray], tuple[float, np.ndarray]]  # value and gradient, without the L1

_WHOLE_SHARD = 1 << 62  # a batch size
_CHUNK_CELLS = 1 << 16  # This many float64 values stay in the CPU's cache.
_LOSS_CURVATURE = 0.25  # the log loss's greatest second derivative, at a margin of 0
_HISTORY = 10  # how many correction pairs approximate the inverse Hessian
_ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve
_MAX_TRIALS = 25  # in one line search
_PATIENCE = 3  # how many iterations must together gain less than the tolerance
_FLAT = 1e-3  # a curvature below which a valley can hide its gain for longer
_EPSILON = 2.0**-52


class LbfgsLearner:
    """Minimises over the weights divided by `_scales`, in which all have about equal curvature."""

    def __init__(
        self,
        settings: LinearSettings,
        problem: Problem,
        stats: KeyStats,
        start: np.ndarray,
        total_weight: float,
        earlier_iterations: int = 0,
    ) -> None:
        """The earlier iterations led to `start`, and count towards `max_iter`."""
        tables = dict.fromkeys(["weights", "gradient"], Table(start.shape))
        self.strategy = ServerStrategy(
            _Gradient(problem), tables, _WHOLE_SHARD, settings.num_servers, servers_on_driver=True
        )
        self._shape, self._max_iter = start.shape, settings.max_iter
        self._total_weight, self._earlier = total_weight, earlier_iterations
        l1, l2 = (array.repeat(problem.outputs) for array in penalties(settings, stats))
        self._scales = (_LOSS_CURVATURE * stats.mean_squares.repeat(problem.outputs) + l2) ** -0.5
        self._gradient_scales = self._scales / total_weight
        self._l2 = l2 * self._scales**2
        scaled_l1 = l1 * self._scales if l1.any() else None
        min_l2 = self._l2[problem.outputs :].min(initial=1.0)  # The intercepts have none.
        self._solver = _Lbfgs(start.ravel() / self._scales, scaled_l1, settings.tol, min_l2)

    @property
    def weights(self) -> np.ndarray:
        return (self._solver.x * self._scales).reshape(self._shape)

    @property
    def objective_history(self) -> list[float]:
        return self._solver.values

    @property
    def converged(self) -> bool:
        return self._solver.converged

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        """Iterate until convergence or `max_iter`, and yield after each iteration."""
        values = self._solver.values
        while self._earlier + len(values) <= self._max_iter and not self._solver.converged:
            self._solver.advance(partial(self._evaluate, exchange))
            yield Progress("training", self._earlier + len(values) - 1, self._max_iter, values[-1])

    def snapshot(self) -> Message:
        return {}  # Shards have no state to restore.

    def state(self, exchange: Exchange) -> Message:
        return self._solver.state()

    def resume(self, state: Message) -> None:
        self._solver.resume(state)

    def _evaluate(self, exchange: Exchange, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Run one round, and return the mean loss plus the L2 penalty, with its gradient."""
        weights = (x * self._scales).reshape(self._shape)
        write_tables(exchange, {"weights": weights, "gradient": np.broadcast_to(0.0, self._shape)})
        loss = run_round(exchange, len(self._solver.values)) / self._total_weight
        gradient = read_tables(exchange, "gradient")["gradient"].ravel()
        l2_gradient = self._l2 * x
        gradient *= self._gradient_scales
        gradient += l2_gradient
        return loss + l2_gradient @ x / 2, gradient


class _Gradient(LinearAlgorithm):
    """The workers' step: fetch the weights of a whole shard, and push the gradient of its loss."""

    shuffles = False

    def step(self, batch: Examples, servers: Client) -> float:
        weights = servers.fetch(weights=batch.keys)
        gradient = np.zeros(weights.shape)
        size = max(_CHUNK_CELLS // (batch.dense.shape[1] + self.problem.outputs + 8), 64)
        chunks = (batch.slice(start, start + size) for start in range(0, batch.num_rows, size))
        loss = sum(self._accumulate(chunk, weights, gradient) for chunk in chunks)
        servers.push("gradient", batch.keys, gradient)
        return loss

    def _accumulate(self, rows: Examples, weights: np.ndarray, gradient: np.ndarray) -> float:
        """Add the rows' gradient to `gradient`, and return their weighted loss."""
        problem, dense = self.problem, slice(1, 1 + rows.dense.shape[1])
        centred = rows.dense - problem.centres
        margins = centred @ weights[dense] + problem.bias * weights[0]
        if len(rows.indices):
            add_products(rows.indptr, rows.indices, rows.values, weights, margins)
        if len(rows.offsets):
            margins += rows.offsets[:, None]
        loss = LogisticLoss() if problem.outputs == 1 else SoftmaxLoss()
        derivatives, _, losses = loss.derivatives(margins.T, rows.labels)
        if len(rows.weights):
            derivatives, losses = derivatives * rows.weights, losses * rows.weights
        gradient[0] += problem.bias * derivatives.sum(axis=1)
        gradient[dense] += (derivatives @ centred).T
        if len(rows.indices):
            by_row = np.ascontiguousarray(derivatives.T)
            add_gradients(rows.indptr, rows.indices, rows.values, by_row, gradient)
        return float(losses.sum())


class _Point(NamedTuple):
    x: np.ndarray
    value: float  # with the L1 penalty
    gradient: np.ndarray  # without it


class _Pair(NamedTuple):
    """A correction pair. It only shapes the direction, so float32 is enough, and twice as fast."""

    s: np.ndarray  # the change of x in one iteration
    y: np.ndarray  # the change of the gradient
    curvature: float  # s @ y


class _Lbfgs:
    """Minimises a smooth function plus `l1 @ abs(x)`. Its curvature should be near 1.

    An iteration changes nothing until it has succeeded, so one that raised can be run again.
    """

    def __init__(
        self, start: np.ndarray, l1: np.ndarray | None, tolerance: float, min_curvature: float
    ) -> None:
        """The function is known to have at least `min_curvature` in every direction."""
        self.x = start
        self.values: list[float] = []  # at the start, and after each iteration
        self.converged = False
        self._l1, self._tolerance = l1, tolerance
        self._pairs: deque[_Pair] = deque(maxlen=_HISTORY)
        # In a narrow valley the gradient is tiny, and so are the gains until the pairs have found
        # the valley's direction.
        self._patience = _HISTORY if min_curvature < _FLAT else _PATIENCE
        self._gradient_tolerance = 0.0 if min_curvature < _FLAT else tolerance

    def advance(self, function: _Function) -> None:
        """Evaluate the start on the first call, and try an iteration on each later one."""
        if not self.values:
            self._accept(self._evaluate(function, self.x))
        elif (point := self._line_search(function)) is not None:
            self._add_pair(point)
            self._accept(point)
        else:  # Restart from steepest descent, unless that is what has just failed.
            self.converged = not self._pairs
            self._pairs.clear()

    def state(self) -> Message:
        """Return what a checkpoint holds. `advance` must have been called."""
        return {
            "place": self.x,
            "gradient": self._point.gradient,
            "values": np.array(self.values),
            "pairs": np.array([(pair.s, pair.y) for pair in self._pairs], np.float32),
            "curvatures": np.array([pair.curvature for pair in self._pairs]),
        }

    def resume(self, state: Message) -> None:
        *self.values, value = state["values"].tolist()
        self._accept(_Point(state["place"], value, state["gradient"]))
        for (s, y), curvature in zip(state["pairs"], state["curvatures"].tolist(), strict=True):
            self._pairs.append(_Pair(s, y, curvature))

    def _evaluate(self, function: _Function, x: np.ndarray) -> _Point:
        value, gradient = function(x)
        return _Point(x, value + (0 if self._l1 is None else self._l1 @ np.abs(x)), gradient)

    def _accept(self, point: _Point) -> None:
        """Move to the point, and test for convergence."""
        self._point, self.x = point, point.x
        self._gradient = self._pseudo_gradient(point)
        self.values.append(float(point.value))
        recent = self.values[-1 - self._patience :]
        is_slow = recent[0] - recent[-1] <= self._tolerance * recent[-1]
        is_level = np.sqrt(self._gradient @ self._gradient) <= self._gradient_tolerance
        self.converged = bool((is_slow and len(recent) > self._patience) or is_level)

    def _pseudo_gradient(self, point: _Point) -> np.ndarray:
        """Return the gradient with the L1 penalty. At 0, take the subgradient nearest to 0."""
        if self._l1 is None:
            return point.gradient
        at_zero = point.gradient - point.gradient.clip(-self._l1, self._l1)
        return np.where(point.x == 0, at_zero, point.gradient + np.sign(point.x) * self._l1)

    def _line_search(self, function: _Function) -> _Point | None:
        """Backtrack from the full step until the value falls enough. Return None if it doesn't."""
        direction, start, length = self._direction(), self._point, 1.0
        for _ in range(_MAX_TRIALS):
            x = self._step(direction, length)
            predicted = self._gradient @ (x - start.x)
            if self._l1 is None and not predicted < -_EPSILON * start.value:
                break
            if predicted < 0:
                point = self._evaluate(function, x)
                if point.value <= start.value + _ARMIJO * predicted:
                    return point
                vertex = -predicted / (2 * (point.value - start.value - predicted))  # of a parabola
            length *= min(vertex, 0.5) if predicted < 0 and vertex > 0.1 else 0.1
        return None

    def _step(self, direction: np.ndarray, length: float) -> np.ndarray:
        x = self.x + np.float64(length) * direction
        if self._l1 is not None:  # A penalised variable stops at 0, and leaves it only downhill.
            orthant = np.where(self.x == 0, -self._gradient, self.x)
            x[(x * orthant <= 0) & (self._l1 > 0)] = 0
        return x

    def _direction(self) -> np.ndarray:
        """Return the quasi-Newton direction, by the two-loop recursion."""
        direction, alphas = -self._gradient.astype(np.float32), []
        for s, y, curvature in reversed(self._pairs):
            alphas.append(float(s @ direction) / curvature)
            _axpy(-alphas[-1], y, direction)
        if self._pairs:
            newest = self._pairs[-1]
            direction *= newest.curvature / float(newest.y @ newest.y)
        for s, y, curvature in self._pairs:
            _axpy(alphas.pop() - float(y @ direction) / curvature, s, direction)
        return direction

    def _add_pair(self, point: _Point) -> None:
        s, y = np.empty((2, len(self.x)), np.float32)
        np.subtract(point.x, self.x, out=s)
        np.subtract(point.gradient, self._point.gradient, out=y)
        if self._l1 is not None:  # The curvature that counts is among the variables that can move.
            y[s == 0] = 0
        curvature = float(s @ y)
        if curvature > 1e-30 and y @ y > 1e-30:
            self._pairs.append(_Pair(s, y, curvature))


@kernel
def _axpy(factor: float, vector: np.ndarray, total: np.ndarray) -> None:
    """Do `total += factor * vector` in float32, without a temporary array."""
    narrow = np.float32(factor)
    for i in range(len(total)):
        total[i] += narrow * vector[i]
