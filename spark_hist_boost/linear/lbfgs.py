"""Logistic regression by L-BFGS, and under an L1 penalty by OWL-QN (Andrew and Gao, 2007).

The solver is *vector-free*. All its vectors are divided among the servers (`vectors.py`), and the
driver knows only their dot products. From those it finds the direction as a combination of the
vectors, and runs the line search. Each trial of that search is one round of the parameter server,
in which every shard fetches the weights that it uses and pushes its gradient (`gradient.py`).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import Exchange, expected
from spark_hist_boost.linear import vectors
from spark_hist_boost.linear.gradient import GradientStep
from spark_hist_boost.linear.problem import LinearSettings, Problem
from spark_hist_boost.linear.space import KeyStats, in_blocks
from spark_hist_boost.linear.vectors import HISTORY, ROWS, LbfgsStrategy, Scaling
from spark_hist_boost.progress import Progress
from spark_hist_boost.ps.client import COST
from spark_hist_boost.ps.learner import SnapshotTimer, read_tables, run_round, write_tables

_WHOLE_SHARD = 1 << 62  # a batch size
_ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve
_MAX_TRIALS = 25  # in one line search
_PATIENCE = 3  # how many iterations must together gain less than the tolerance
_FLAT = 1e-3  # a curvature below which a valley can hide its gain for longer
_EPSILON = 2.0**-52
# Up to this many weights, a snapshot has the correction pairs, which take 80 bytes for each. Beyond
# it, a fit that loses a worker goes on from the weights alone, and the driver stays small.
_MOST_WITH_PAIRS = 100_000
_FLAG = np.empty(0)


class LbfgsLearner:
    """Runs the solver, and now and then takes a snapshot of its state to recover from.

    A state holds `place` (the flat variables), `values` (the objective at the start and after each
    iteration), `pairs` (float32 (pairs, 2, variables), from the oldest) and `converged`.
    """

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
        self._stats = {n: a for n in vectors.STATS if (a := getattr(stats, n)) is not None}
        step, tables = GradientStep(problem), vectors.declare_tables(start.shape, self._stats)
        self.strategy = LbfgsStrategy(
            step, tables, _WHOLE_SHARD, settings.num_servers, settings, total_weight
        )
        self._settings, self._shape, self._earlier = settings, start.shape, earlier_iterations
        place, self._is_flat = np.empty(start.shape), False
        for keys, (scales, _, l2) in self._scalings():
            place[keys] = start[keys] / scales[:, None]
            penalised = stats.variances[keys] > 0  # all but the intercept's key
            self._is_flat |= bool((l2[penalised] < _FLAT).any())
        self._saved = {"place": place.ravel(), "values": np.empty(0)}
        self._solver: _Solver | None = None  # while `learn` runs

    @property
    def weights(self) -> np.ndarray:
        weights = self._saved["place"].reshape(self._shape).copy()
        for keys, scaling in self._scalings():
            weights[keys] *= scaling.scales[:, None]
        return weights

    @property
    def objective_history(self) -> list[float]:
        return self._saved["values"].tolist()

    @property
    def converged(self) -> bool:
        return bool(self._saved.get("converged", False))

    def learn(self, exchange: Exchange) -> Iterator[Progress]:
        """Go on from the last snapshot until convergence or `max_iter`. Yield each iteration."""
        total, timer = self._settings.max_iter, SnapshotTimer()
        solver = self._solver = _Solver(self.strategy, self._is_flat)
        solver.load(exchange, self._saved, self._stats)
        if not self.objective_history:
            yield Progress("training", self._earlier, total, solver.values[-1])
        while self._earlier + len(solver.values) <= total and not solver.converged:
            timer.take_if_due(lambda: self._take_snapshot(exchange))
            solver.advance(exchange)
            done = self._earlier + len(solver.values) - 1
            yield Progress("training", done, total, solver.values[-1])
        self.finish(exchange)

    def finish(self, exchange: Exchange) -> None:
        assert self._solver is not None
        self._saved, self._solver = self._solver.state(exchange, with_pairs=False), None

    def snapshot(self) -> Message:
        return {}  # Shards have no state to restore.

    def state(self, exchange: Exchange) -> Message:
        if self._solver is None:
            return self._saved
        state = self._solver.state(exchange, with_pairs=True)
        self._saved = {name: state[name] for name in state if name != "pairs" or self._keeps_pairs}
        return state

    def resume(self, state: Message) -> None:
        self._saved, self._solver = state, None

    @property
    def _keeps_pairs(self) -> bool:
        return self._saved["place"].size <= _MOST_WITH_PAIRS

    def _scalings(self) -> Iterator[tuple[slice, Scaling]]:
        """Yield blocks of keys with their scaling, which only the servers keep."""
        for keys in in_blocks(self._shape[0]):
            stats = {name: values[keys] for name, values in self._stats.items()}
            yield keys, Scaling.of(self._settings, **stats)

    def _take_snapshot(self, exchange: Exchange) -> None:
        assert self._solver is not None
        self._saved = self._solver.state(exchange, with_pairs=self._keeps_pairs)


class _Trial(NamedTuple):
    """What the driver learns of a point."""

    value: float
    predicted: float  # the change of the value, by the gradient at the accepted point
    gradient_norm: float
    products: np.ndarray  # see `vectors.PRODUCTS`


class _Solver:
    """Minimises the function whose vectors the servers hold. Its curvature should be near 1."""

    def __init__(self, strategy: LbfgsStrategy, is_flat: bool) -> None:
        self.values: list[float] = []  # at the start, and after each iteration
        self.converged = False
        self._settings, self._total_weight = strategy.settings, strategy.total_weight
        self._shape = strategy.tables["place"].shape
        self._slots: list[int] = []  # of the correction pairs, from the oldest
        self._by_y = np.zeros((ROWS, HISTORY + 1))  # each row times the y of no older slot
        self._unsent: Message = {}  # a command that goes with the next message
        # In a narrow valley the gradient is tiny, and so are the gains until the pairs have found
        # the valley's direction.
        self._patience = HISTORY if is_flat else _PATIENCE
        self._gradient_tolerance = 0.0 if is_flat else self._settings.tol

    def load(self, exchange: Exchange, state: Message, stats: Message) -> None:
        """Give a state to new servers, and evaluate its point."""
        pairs = state.get("pairs", np.empty(0))
        rows = enumerate(pairs.reshape(2 * len(pairs), *self._shape))
        history = {f"history{row}": vector for row, vector in rows}
        write_tables(exchange, stats | history | {"place": state["place"].reshape(self._shape)})
        self._slots, self.values = list(range(len(pairs))), state["values"][:-1].tolist()
        result = self._run_round(exchange, {vectors.BEGIN: _FLAG})
        products = expected(result[vectors.Y_PRODUCTS], np.float64, (ROWS, len(pairs)))
        self._by_y[:, self._slots] = products
        self._accept(self._trial_in(result))
        self.converged |= bool(state.get("converged", False))

    def state(self, exchange: Exchange, *, with_pairs: bool) -> Message:
        if self._unsent:
            exchange.consult(self._unsent)
            self._unsent = {}
        place = read_tables(exchange, "place")["place"].ravel()
        state = {"place": place, "values": np.array(self.values)}
        if with_pairs:
            state["pairs"] = pairs = np.empty((len(self._slots), 2, len(place)), np.float32)
            for pair, slot in zip(pairs, self._slots, strict=True):
                rows = read_tables(exchange, f"history{2 * slot}", f"history{2 * slot + 1}")
                pair[0], pair[1] = (vector.ravel() for vector in rows.values())
        return state | {"converged": np.array(self.converged)}

    def advance(self, exchange: Exchange) -> None:
        """Try an iteration."""
        if (trial := self._line_search(exchange)) is not None:
            self._add_pair(trial)
            self._accept(trial)
        else:  # Restart from steepest descent, unless that is what has just failed.
            self.converged = not self._slots
            self._slots = []

    @property
    def _spare(self) -> int:
        return min(set(range(HISTORY + 1)).difference(self._slots))

    def _run_round(self, exchange: Exchange, command: Message) -> Message:
        command = command | self._unsent | {vectors.SLOTS: np.array([*self._slots, self._spare])}
        self._unsent = {}
        return run_round(exchange, len(self.values), command=command)

    def _trial_in(self, result: Message) -> _Trial:
        penalty, squares, predicted = expected(result[vectors.FIGURES], np.float64, (3,)).tolist()
        value = float(result[COST][0]) / self._total_weight + penalty
        products = expected(result[vectors.PRODUCTS], np.float64, (ROWS, 2))
        return _Trial(value, predicted, squares**0.5, products)

    def _accept(self, trial: _Trial) -> None:
        """Move to the trial, and test for convergence."""
        self._unsent, self._by_gradient = {vectors.ACCEPT: _FLAG}, trial.products[:, 1]
        self.values.append(trial.value)
        recent = self.values[-1 - self._patience :]
        is_slow = recent[0] - recent[-1] <= self._settings.tol * recent[-1]
        is_level = trial.gradient_norm <= self._gradient_tolerance
        self.converged = (is_slow and len(recent) > self._patience) or is_level

    def _line_search(self, exchange: Exchange) -> _Trial | None:
        """Backtrack from the full step until the value falls enough. Return None if it doesn't."""
        command, start, length = {vectors.DIRECTION: self._direction()}, self.values[-1], 1.0
        for _ in range(_MAX_TRIALS):
            result = self._run_round(exchange, command | {vectors.LENGTH: np.array(length)})
            trial, command, vertex = self._trial_in(result), {}, 0.0
            if not self._settings.has_l1 and not trial.predicted < -_EPSILON * start:
                break
            if (predicted := trial.predicted) < 0:
                if trial.value <= start + _ARMIJO * predicted:
                    return trial
                vertex = -predicted / (2 * (trial.value - start - predicted))  # of a parabola
            length *= min(vertex, 0.5) if vertex > 0.1 else 0.1
        return None

    def _direction(self) -> np.ndarray:
        """Return the quasi-Newton direction's factors, by the two-loop recursion on products."""
        slots = np.array(self._slots, int)
        s, y = 2 * slots, 2 * slots + 1
        s_by_y, y_by_y = self._by_y[np.ix_(s, slots)], np.triu(self._by_y[np.ix_(y, slots)])
        y_by_y += np.triu(y_by_y, 1).T
        of_s, of_y = np.zeros((2, len(slots)))  # the factors; that of the gradient is -scale
        for i in reversed(range(len(slots))):
            along_s = s_by_y[i, i + 1 :] @ of_y[i + 1 :] - self._by_gradient[s[i]]
            of_y[i] = -along_s / s_by_y[i, i]
        scale = s_by_y[-1, -1] / y_by_y[-1, -1] if len(slots) else 1.0
        along_y = scale * (y_by_y @ of_y - self._by_gradient[y])
        for i in range(len(slots)):
            of_s[i] = -of_y[i] - (along_y[i] + of_s[:i] @ s_by_y[:i, i]) / s_by_y[i, i]
        factors = np.append(np.zeros(ROWS), -scale)
        factors[s], factors[y] = of_s, scale * of_y
        return factors

    def _add_pair(self, trial: _Trial) -> None:
        slot = self._spare
        self._by_y[:, slot] = trial.products[:, 0]
        if (self._by_y[2 * slot : 2 * slot + 2, slot] > 1e-30).all():  # s @ y and y @ y
            self._slots = [*self._slots, slot][-HISTORY:]
