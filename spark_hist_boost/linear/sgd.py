"""Logistic regression by SGD, with AdaGrad's step for each key.

A row touches only its own keys, so a key's penalty is shared out over the rows that have it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numba import uint64

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.problem import (
    ExampleBatches,
    Examples,
    LinearSettings,
    Penalties,
    Problem,
    lay_out_examples,
)
from spark_hist_boost.linear.space import Spreads
from spark_hist_boost.losses.elementary import exp, log
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.learner import PassLearner, Schedule, ServerStrategy
from spark_hist_boost.ps.tables import Table

_PATIENCE = 5  # passes without a gain of the tolerance, after which it stops
_FIRST_SQUARES = 0.1  # keeps a key's first step in proportion to its gradient
_UNIT, _L1, _L2 = range(3)  # a key's terms. Its weight is stepped in units of 1 / its usual value


@dataclass(frozen=True)
class Descent:
    problem: Problem
    terms: np.ndarray  # (keys, 3)
    step_size: float
    mean_weight: float  # of a row

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        lay_out_examples(blocks, self.problem.empty_block, store, shuffled=True)

    def batches(self, store: Store) -> ExampleBatches:
        return ExampleBatches(store)

    def step(self, batch: Examples, servers: Client) -> float:
        fetched = servers.fetch(weights=batch.keys, squares=batch.keys)
        weights, squares = (array.copy() for array in fetched)
        terms = self.terms.take(batch.keys, axis=0)
        constants = self.problem.centres, self.problem.bias, self.step_size, self.mean_weight
        cost = _descend(batch, weights, squares, terms, *constants)
        servers.push("weights", batch.keys, weights - fetched[0])
        servers.push("squares", batch.keys, squares - fetched[1])
        return cost


class SgdLearner(PassLearner):
    def __init__(
        self,
        settings: LinearSettings,
        problem: Problem,
        spreads: Spreads,
        start: np.ndarray,
        total_weight: float,
        rows: int,
    ) -> None:
        self._tolerance = settings.tol
        schedule = Schedule(settings.max_iter, settings.batch_size, settings.local_steps)
        values = {"weights": start, "squares": np.zeros(start.shape)}
        super().__init__(values, schedule, rows, total_weight, self._has_stalled)
        l1, l2 = (penalty / spreads.shares for penalty in Penalties.of(settings, spreads))
        terms = np.column_stack([np.sqrt(spreads.shares / spreads.mean_squares), l1, l2])
        self.strategy = ServerStrategy(
            Descent(problem, terms, settings.step_size, total_weight / rows),
            {"weights": Table(start.shape, averaged=True), "squares": Table(start.shape)},
            settings.batch_size,
            settings.num_servers,
        )

    @property
    def weights(self) -> np.ndarray:
        if not np.isfinite(self.values["weights"]).all():
            raise InputError("The weights overflowed. Lower stepSize.")
        return self.values["weights"]

    @property
    def objective_history(self) -> list[float]:
        return self.costs

    def _has_stalled(self, costs: Sequence[float]) -> bool:
        earlier = min(costs[:-_PATIENCE], default=math.inf)
        return bool(costs) and not min(costs[-_PATIENCE:]) < earlier * (1 - self._tolerance)


@helper
def _slopes(margins: np.ndarray, label: int) -> float:
    """Replaces a row's margins by its loss's slopes, and returns the loss."""
    rival = 0.0 if len(margins) == 1 else -np.inf  # of two classes, the first has the margin 0
    own = margins[label] if len(margins) > 1 else margins[0] * label
    peak = rival
    for margin in margins:
        peak = max(peak, margin)
    total = exp(max(rival - peak, -800.0))
    for output in range(len(margins)):
        margins[output] = exp(margins[output] - peak)
        total += margins[output]
    for output in range(len(margins)):
        margins[output] = margins[output] / total - (output + (len(margins) == 1) == label)
    return peak + log(total) - own


@helper
def _update(
    model: tuple, key: int, value: float, slopes: np.ndarray, rate: float, share: float
) -> float:
    """A proximal step for one key, in a row of weight `share`. Returns the key's penalty."""
    weights, squares, terms = model
    unit, l1, l2, penalty = terms[key, _UNIT], terms[key, _L1], terms[key, _L2], 0.0
    for output in range(uint64(len(slopes))):
        weight, gradient = weights[key, output], share * slopes[output] * value * unit
        penalty += l1 * abs(weight) + l2 * weight * weight / 2
        squares[key, output] += gradient * gradient
        step = rate * unit / np.sqrt(squares[key, output] + _FIRST_SQUARES)
        weight -= step * gradient
        shrunk = max(abs(weight) - step * unit * share * l1, 0.0) / (1 + step * unit * share * l2)
        weights[key, output] = shrunk if weight >= 0 else -shrunk
    return penalty


@kernel
def _descend(
    rows: Examples,
    weights: np.ndarray,
    squares: np.ndarray,
    terms: np.ndarray,
    centres: np.ndarray,
    bias: float,
    rate: float,
    mean_weight: float,
) -> float:
    """Takes a step for each row. Returns the weighted sum of the costs just before them."""
    cost, margins, longest = 0.0, np.empty(weights.shape[1]), 0
    for row in range(len(rows.labels)):
        longest = max(longest, rows.bounds[row + 1] - rows.bounds[row])
    always = 1 + len(centres)
    keys, values = np.arange(always + longest), np.full(always + longest, bias)
    for row in range(len(rows.labels)):
        count = always + rows.bounds[row + 1] - rows.bounds[row]
        for place in range(1, always):
            values[place] = rows.dense[row, place - 1] - centres[place - 1]
        for place in range(always, count):
            entry = rows.bounds[row] + place - always
            keys[place], values[place] = rows.places[entry], rows.values[entry]
        for output in range(len(margins)):
            margins[output] = rows.offsets[row] if len(rows.offsets) else 0.0
            for place in range(uint64(count)):
                margins[output] += values[place] * weights[uint64(keys[place]), output]
        weight = rows.weights[row] if len(rows.weights) else 1.0
        own = _slopes(margins, int(rows.labels[row]))
        for place in range(uint64(count)):
            key, share = uint64(keys[place]), weight / mean_weight
            own += _update((weights, squares, terms), key, values[place], margins, rate, share)
        cost += weight * own
    return cost
