"""Logistic regression by L-BFGS. The servers are on the driver, which needs the whole gradient."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Exchange
from spark_hist_boost.linear.gradient import Gradient
from spark_hist_boost.linear.problem import LinearSettings, Penalties, Problem
from spark_hist_boost.linear.quasi_newton import QuasiNewton
from spark_hist_boost.linear.space import Spreads
from spark_hist_boost.progress import Progress
from spark_hist_boost.servers.program import WHOLE_SHARD, ServerProgram
from spark_hist_boost.servers.server import read_tables, write_tables
from spark_hist_boost.servers.shard import Slice, run_slice
from spark_hist_boost.servers.tables import Table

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
        self.program = ServerProgram(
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
