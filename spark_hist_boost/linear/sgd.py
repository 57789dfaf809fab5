"""Logistic regression by stochastic gradient descent, with AdaGrad's step size for each key.

A worker fetches the weights that a mini-batch uses, takes a step for each row, and pushes the
changes, which the servers average. A row touches only its own keys, so each key's penalty is
spread over the rows that have it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import helper, kernel
from spark_hist_boost.data.arrays import numbered
from spark_hist_boost.data.blocks import HASHES, ArrayBlock, concatenate, reordered
from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.problem import BY_ROW, LinearSettings, Problem, penalties, store_rows
from spark_hist_boost.linear.space import KeyStats
from spark_hist_boost.losses.elementary import exp, log
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.learner import PassLearner, Schedule, ServerStrategy, shuffled_order
from spark_hist_boost.ps.tables import Table

_PATIENCE = 5  # SGD stops once this many passes together gain less than the tolerance.
_INITIAL_SQUARES = 0.1  # This keeps a key's first step in proportion to its gradient.
_SCALE, _L1, _L2 = range(3)  # the columns of `terms`; a key's scale is 1 / its typical value


class SgdLearner(PassLearner):
    """Runs SGD on two tables: the weights, and AdaGrad's sums of squared gradients."""

    def __init__(
        self,
        settings: LinearSettings,
        problem: Problem,
        stats: KeyStats,
        start: np.ndarray,
        total_weight: float,
        rows: int,
    ) -> None:
        schedule = Schedule(settings.max_iter, settings.batch_size, settings.local_steps)
        values = {"weights": start, "squares": np.zeros(start.shape)}
        super().__init__(values, schedule, rows, total_weight)
        self._tolerance = settings.tol
        by_key = penalties(settings, stats.variances, stats.priors)
        l1, l2 = (penalty / stats.shares for penalty in by_key)
        terms = np.column_stack([np.sqrt(stats.shares / stats.mean_squares), l1, l2])
        algorithm = _Sgd(problem, terms, settings.step_size, total_weight / rows)
        tables = {"weights": Table(start.shape, averaged=True), "squares": Table(start.shape)}
        self.strategy = ServerStrategy(algorithm, tables, settings.batch_size, settings.num_servers)

    @property
    def weights(self) -> np.ndarray:
        if not np.isfinite(self.values["weights"]).all():
            raise InputError("The weights overflowed. Lower stepSize.")
        return self.values["weights"]

    @property
    def objective_history(self) -> list[float]:
        return self.costs

    def _stops_early(self, costs: Sequence[float]) -> bool:
        earlier = min(costs[:-_PATIENCE], default=math.inf)
        return bool(costs) and not min(costs[-_PATIENCE:]) < earlier * (1 - self._tolerance)


class Examples(NamedTuple):
    """A whole shard or a mini-batch, as `store_rows` describes it."""

    keys: np.ndarray
    dense: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    indptr: np.ndarray  # where each row's sparse entries start, and where the last row's stop
    indices: np.ndarray
    values: np.ndarray

    @property
    def num_rows(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class _Sgd:
    """A parameter-server `Algorithm`: run SGD on a local copy, and push the differences."""

    problem: Problem
    terms: np.ndarray  # (keys, 3)
    step_size: float
    mean_weight: float  # of a row

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        block = concatenate(blocks, self.problem.empty_block, store.arena)
        block = reordered(block, shuffled_order(block.by_row[HASHES]), store.arena)
        store["indptr"], store["indices"], store["values"] = store_rows(block, store)

    def load(self, store: Store) -> Examples:
        return Examples(*(store[name] for name in Examples._fields))

    def batch(self, rows: Examples, start: int, stop: int) -> Examples:
        """Return some rows, with only the keys and entries that they use."""
        if stop - start == rows.num_rows:
            return rows
        entries, first = slice(rows.indptr[start], rows.indptr[stop]), 1 + rows.dense.shape[1]
        used, indices = numbered(rows.indices[entries])
        return Examples(
            keys=np.concatenate([rows.keys[:first], rows.keys[used]]),
            indptr=rows.indptr[start : stop + 1] - entries.start,
            indices=indices + np.int32(first),
            values=rows.values[entries],
            **{name: getattr(rows, name)[start:stop] for name in BY_ROW},
        )

    def step(self, batch: Examples, servers: Client) -> float:
        old_weights, old_squares = servers.fetch(weights=batch.keys, squares=batch.keys)
        weights, squares = old_weights.copy(), old_squares.copy()
        terms = self.terms.take(batch.keys, axis=0)
        centres, bias, rate = self.problem.centres, self.problem.bias, self.step_size
        cost = _sgd_steps(batch, weights, squares, terms, centres, bias, rate, self.mean_weight)
        servers.push("weights", batch.keys, weights - old_weights)
        servers.push("squares", batch.keys, squares - old_squares)
        return cost


@kernel
def _sgd_steps(
    rows: Examples,
    weights: np.ndarray,
    squares: np.ndarray,
    terms: np.ndarray,
    centres: np.ndarray,
    bias: float,
    rate: float,
    mean_weight: float,
) -> float:
    """Take a step for each row, and return the weighted sum of the costs just before the steps.

    `weights` and `squares`, both (keys, outputs), are changed in place. They and `terms` have a row
    for each of `rows.keys`.
    """
    cost, margins, longest = 0.0, np.empty(weights.shape[1]), 0
    for row in range(len(rows.labels)):
        longest = max(longest, rows.indptr[row + 1] - rows.indptr[row])
    num_dense = 1 + len(centres)  # with the intercept
    keys, values = np.arange(num_dense + longest), np.full(num_dense + longest, bias)
    for row in range(len(rows.labels)):
        count = num_dense + rows.indptr[row + 1] - rows.indptr[row]
        for i in range(1, num_dense):
            values[i] = rows.dense[row, i - 1] - centres[i - 1]
        for i in range(num_dense, count):
            entry = rows.indptr[row] + i - num_dense
            keys[i], values[i] = rows.indices[entry], rows.values[entry]
        for output in range(len(margins)):
            margins[output] = rows.offsets[row] if len(rows.offsets) else 0.0
            for i in range(uint64(count)):
                margins[output] += values[i] * weights[uint64(keys[i]), output]
        weight = rows.weights[row] if len(rows.weights) else 1.0
        row_cost = _to_derivatives(margins, int(rows.labels[row]))
        for i in range(uint64(count)):
            key, share = uint64(keys[i]), weight / mean_weight
            row_cost += _update((weights, squares, terms), key, values[i], margins, rate, share)
        cost += weight * row_cost
    return cost


@helper
def _to_derivatives(margins: np.ndarray, label: int) -> float:
    """Replace a row's margins by the derivatives of its log loss, and return the loss."""
    implicit = 0.0 if len(margins) == 1 else -np.inf  # Of two classes, the first's margin is 0.
    correct = margins[label] if len(margins) > 1 else margins[0] * label
    peak = implicit
    for margin in margins:
        peak = max(peak, margin)
    total = exp(max(implicit - peak, -800.0))
    for output in range(len(margins)):
        margins[output] = exp(margins[output] - peak)
        total += margins[output]
    for output in range(len(margins)):
        margins[output] = margins[output] / total - (output + (len(margins) == 1) == label)
    return peak + log(total) - correct


@helper
def _update(
    model: tuple, key: int, value: float, derivatives: np.ndarray, rate: float, share: float
) -> float:
    """Take a proximal step for one key, in a row of relative weight `share`. Return its penalty."""
    weights, squares, terms = model
    scale, l1, l2, penalty = terms[key, _SCALE], terms[key, _L1], terms[key, _L2], 0.0
    for output in range(uint64(len(derivatives))):
        weight, gradient = weights[key, output], share * derivatives[output] * value * scale
        penalty += l1 * abs(weight) + l2 * weight * weight / 2
        squares[key, output] += gradient * gradient
        step = rate * scale / np.sqrt(squares[key, output] + _INITIAL_SQUARES)
        weight -= step * gradient
        shrunk = max(abs(weight) - step * scale * share * l1, 0.0) / (1 + step * scale * share * l2)
        weights[key, output] = shrunk if weight >= 0 else -shrunk
    return penalty
