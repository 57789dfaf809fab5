"""The servers' part in L-BFGS: each holds one range of every vector, and reports dot products.

The solver's variables are the weights divided by `scales`, in which all have about equal curvature.
A server holds the accepted point and a trial point. Workers fetch the trial's weights and push
their gradients. The server then measures the trial as if it were accepted, so that an iteration
whose first trial succeeds takes one round.

The history has a *slot* for each correction pair, and a spare one for the trial's. Slot i is the
rows 2i (s, the change of the point) and 2i + 1 (y, the change of the gradient). The pairs only
shape the direction, so float32 is enough. Their products are summed in float64.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import choose, helper, kernel, use_widest_vectors
from spark_hist_boost.linear.problem import LinearSettings, penalties
from spark_hist_boost.ps.client import StepShard
from spark_hist_boost.ps.learner import ServerStrategy
from spark_hist_boost.ps.tables import REPORT, Server, Span, Table

HISTORY = 10  # how many correction pairs approximate the inverse Hessian
ROWS = 2 * (HISTORY + 1)  # of the history

# A command holds some of these. A server carries them out in this order.
BEGIN = "/begin"  # The tables are written. Make `place` the trial, and report `Y_PRODUCTS`.
ACCEPT = "/accept"  # Make the trial the accepted point.
SLOTS = "/slots"  # those in use, from the oldest, and then the spare one
DIRECTION = "/direction"  # the factors of the history's rows, and last that of the gradient
LENGTH = "/length"  # Make a trial this far along the direction.

Y_PRODUCTS = f"{REPORT}.y_products"  # (ROWS, slots in use): each row times each y
PRODUCTS = f"{REPORT}.products"  # (ROWS, 2): each row times the trial's y, and times its gradient
# The trial's penalty, its gradient's squared norm, and the change that the old gradient predicts.
FIGURES = f"{REPORT}.figures"

STATS = "variances", "mean_squares", "priors"  # the fields of `KeyStats` that the servers get

_LOSS_CURVATURE = 0.25  # the log loss's greatest second derivative, at a margin of 0
_BLOCK = 2048  # The kernels go through the history in blocks of this many columns.
_LANES = 256  # partial sums of a dot product


class Scaling(NamedTuple):
    """Each key's scale, and the penalties on its variable."""

    scales: np.ndarray
    l1: np.ndarray
    l2: np.ndarray

    @classmethod
    def of(
        cls,
        settings: LinearSettings,
        variances: np.ndarray,
        mean_squares: np.ndarray,
        priors: np.ndarray | None = None,
    ) -> "Scaling":
        l1, l2 = penalties(settings, variances, priors)
        scales = (_LOSS_CURVATURE * mean_squares + l2) ** -0.5
        l1 *= scales
        l2 *= scales**2
        return cls(scales, l1, l2)


def declare_tables(shape: tuple[int, ...], stats: Iterable[str]) -> dict[str, Table]:
    """Return the tables that the learner and the workers can reach, for weights of this shape."""
    history = {f"history{row}": Table(shape, "float32") for row in range(ROWS)}
    by_key = dict.fromkeys(stats, Table(shape[:1]))
    return dict.fromkeys(["weights", "place"], Table(shape)) | by_key | history


@dataclass(frozen=True)
class LbfgsStrategy(ServerStrategy):
    """Its workers see only the weights, and its servers do the solver's arithmetic."""

    settings: LinearSettings
    total_weight: float

    def shard(self, store: Store) -> StepShard:
        tables = {"weights": self.tables["weights"]}
        return StepShard(self.algorithm, tables, self.batch_size, store)

    def server(self, span: Span) -> Server:
        return _VectorServer(self.tables, span, self.settings, self.total_weight)


class _Point(NamedTuple):
    x: np.ndarray
    smooth: np.ndarray  # the gradient of the mean loss and the L2 penalty
    gradient: np.ndarray  # with the L1 penalty; at 0, the subgradient that is nearest to 0


class _VectorServer(Server):
    """Its vectors are flat, with all outputs of a key side by side."""

    def __init__(
        self, tables: Mapping[str, Table], span: Span, settings: LinearSettings, total_weight: float
    ) -> None:
        super().__init__(tables, span)
        self._settings, self._total_weight = settings, total_weight
        self._shape = self._rows["weights"].shape
        self._history = np.zeros((ROWS, self._rows["weights"].size), np.float32)
        for row, vector in enumerate(self._history):
            self._rows[f"history{row}"] = vector.reshape(self._shape)
        self._point: _Point | None = None

    def consult(self, message: Message) -> Message:
        if ACCEPT in message:
            self._point = self._trial
            self._rows["place"] = self._point.x.reshape(self._shape)
        if SLOTS in message:
            self._used = (2 * message[SLOTS][:, None] + [0, 1]).ravel()
        if DIRECTION in message:
            assert self._point is not None
            factors, gradient = message[DIRECTION], self._point.gradient
            self._direction = factors[-1] * gradient
            _add_rows(self._history, self._used[:-2], factors, self._direction)
        if LENGTH in message:
            self._try(self._step(float(message[LENGTH])))
        return self._begin() if BEGIN in message else super().consult(message)

    def reduce(self, request: Message, merged: Message) -> Message:
        """Take the pushes as the gradient of the trial's summed loss, and measure the trial."""
        smooth = self._spread("weights", merged).ravel()
        gradient = np.empty_like(smooth) if self._settings.has_l1 else smooth
        self._trial = trial = _Point(self._x, smooth, gradient)
        s, y = (self._history[row] for row in self._used[-2:])
        has_l1, start = self._settings.has_l1, self._point or trial
        figures = np.array(_measure(trial, start, self._scaling, self._total_weight, has_l1, s, y))
        products = _products(self._history, self._used, y, gradient)
        report = with_prefix(REPORT, under_prefix(REPORT, merged))
        return report | {PRODUCTS: products, FIGURES: figures}

    def _begin(self) -> Message:
        rows, history = self._rows, self._history
        scaling = Scaling.of(self._settings, **{n: rows.pop(n) for n in STATS if n in rows})
        self._scaling = Scaling(*(array.repeat(self._shape[1]) for array in scaling))
        self._try(rows["place"].ravel())
        products = np.zeros((ROWS, len(self._used) // 2 - 1))
        for pair, row in enumerate(self._used[1:-2:2]):
            products[:, pair] = _products(history, self._used, history[row], self._x)[:, 0]
        return {Y_PRODUCTS: products}

    def _try(self, x: np.ndarray) -> None:
        self._x = x
        np.multiply(x, self._scaling.scales, out=self._rows["weights"].reshape(-1))

    def _step(self, length: float) -> np.ndarray:
        assert self._point is not None
        start = self._point
        x = length * self._direction
        x += start.x
        if self._settings.has_l1:  # A penalised variable stops at 0, and leaves it only downhill.
            orthant = np.where(start.x == 0, -start.gradient, start.x)
            x[(x * orthant <= 0) & (self._scaling.l1 > 0)] = 0
        return x


@kernel
def _measure(
    trial: _Point,
    start: _Point,
    scaling: Scaling,
    total_weight: float,
    has_l1: bool,
    s: np.ndarray,
    y: np.ndarray,
) -> tuple[float, float, float]:
    """Finish a trial whose `smooth` has the pushed sums, write its pair, and return FIGURES.

    The first trial is its own `start`.
    """
    penalty = squares = predicted = 0.0
    for i in range(uint64(len(s))):
        x, l2_gradient = trial.x[i], scaling.l2[i] * trial.x[i]
        gradient = smooth = trial.smooth[i] * scaling.scales[i] / total_weight + l2_gradient
        penalty += l2_gradient * x / 2
        if has_l1:
            l1 = scaling.l1[i]
            penalty += l1 * abs(x)
            gradient += choose(x == 0, -min(max(smooth, -l1), l1), np.copysign(l1, x))
        trial.smooth[i], trial.gradient[i] = smooth, gradient
        s[i] = step = x - start.x[i]
        # Under L1, the curvature that counts is among the variables that can move.
        y[i] = choose(has_l1 & (s[i] == 0), 0.0, smooth - start.smooth[i])
        squares, predicted = squares + gradient * gradient, predicted + start.gradient[i] * step
    return penalty, squares, predicted


@kernel
def _add_rows(
    history: np.ndarray, rows: np.ndarray, factors: np.ndarray, total: np.ndarray
) -> None:
    """Do `total += factors[rows] @ history[rows]` in float64."""
    use_widest_vectors()
    for start in range(0, len(total), _BLOCK):
        block = total[start : start + _BLOCK]
        for row in rows:
            factor, values = factors[row], history[row, start : start + _BLOCK]
            for i in range(uint64(len(block))):
                block[i] += factor * values[i]


@kernel
def _products(
    history: np.ndarray, rows: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return (len(history), 2): these rows' dot products with two vectors, and 0 for other rows.

    Each lane has a sum of its own, which lets the loop be vectorised without reordering any sum.
    """
    use_widest_vectors()
    lanes = np.zeros((len(history), 2, min(len(first), _LANES)))
    for block in range(0, len(first), _BLOCK):
        for row in rows:
            for start in range(block, min(block + _BLOCK, len(first)), _LANES):
                _add_to_lanes(history[row, start:], first[start:], second[start:], lanes[row])
    products = np.zeros((len(history), 2))
    for row in rows:
        for i in range(lanes.shape[2]):
            products[row, 0] += lanes[row, 0, i]
            products[row, 1] += lanes[row, 1, i]
    return products


@helper
def _add_to_lanes(
    values: np.ndarray, first: np.ndarray, second: np.ndarray, lanes: np.ndarray
) -> None:
    for i in range(uint64(min(len(values), lanes.shape[1]))):
        lanes[0, i] += np.float64(values[i]) * first[i]
        lanes[1, i] += np.float64(values[i]) * second[i]
