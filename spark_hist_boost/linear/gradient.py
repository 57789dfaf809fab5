"""The step for L-BFGS: fetch the weights of a whole shard, and push its loss's gradient."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numba import uint64

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import kernel, prefetch
from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.linear.examples import ExampleBatches, Examples, lay_out_examples
from spark_hist_boost.linear.problem import Problem
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.servers.client import Client

_CELLS_AT_ONCE = 1 << 16  # as float64, they stay in the CPU's cache
_AHEAD = 32  # entries to prefetch


@dataclass(frozen=True)
class Gradient:
    problem: Problem

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        lay_out_examples(blocks, self.problem.empty_block, store, shuffled=False)

    def batches(self, store: Store) -> ExampleBatches:
        return ExampleBatches(store)

    def step(self, batch: Examples, servers: Client) -> float:
        weights = servers.fetch(weights=batch.keys)
        gradient, rows = np.zeros(weights.shape), len(batch.labels)
        step = max(_CELLS_AT_ONCE // (batch.dense.shape[1] + self.problem.outputs + 8), 64)
        pieces = (batch.rows(start, start + step) for start in range(0, rows, step))
        cost = sum(self._add(piece, weights, gradient) for piece in pieces)
        servers.push("gradient", batch.keys, gradient)
        return cost

    def _add(self, rows: Examples, weights: np.ndarray, gradient: np.ndarray) -> float:
        problem, dense = self.problem, slice(1, 1 + rows.dense.shape[1])
        centred = rows.dense - problem.centres
        margins = centred @ weights[dense] + problem.bias * weights[0]
        if len(rows.places):
            add_products(rows.bounds, rows.places, rows.values, weights, margins)
        if len(rows.offsets):
            margins += rows.offsets[:, None]
        loss = LogisticLoss() if problem.outputs == 1 else SoftmaxLoss()
        slopes, _, losses = loss.derivatives(margins.T, rows.labels)
        if len(rows.weights):
            slopes, losses = slopes * rows.weights, losses * rows.weights
        gradient[0] += problem.bias * slopes.sum(axis=1)
        gradient[dense] += (slopes @ centred).T
        if len(rows.places):
            by_row = np.ascontiguousarray(slopes.T)
            _add_slopes(rows.bounds, rows.places, rows.values, by_row, gradient)
        return float(losses.sum())


@kernel
def add_products(
    bounds: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    margins: np.ndarray,
) -> None:
    """`margins += sparse rows @ weights`."""
    outputs, last = uint64(weights.shape[1]), uint64(len(places) - 1)
    for row in range(len(margins)):
        for output in range(outputs):
            total = 0.0
            for entry in range(uint64(bounds[row]), uint64(bounds[row + 1])):
                prefetch(weights, uint64(places[min(entry + uint64(_AHEAD), last)]) * outputs)
                total += values[entry] * weights[uint64(places[entry]), output]
            margins[row, output] += total


@kernel
def _add_slopes(
    bounds: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    slopes: np.ndarray,
    gradient: np.ndarray,
) -> None:
    outputs, last = uint64(gradient.shape[1]), uint64(len(places) - 1)
    for row in range(len(slopes)):
        for output in range(outputs):
            slope = slopes[row, output]
            for entry in range(uint64(bounds[row]), uint64(bounds[row + 1])):
                prefetch(gradient, uint64(places[min(entry + uint64(_AHEAD), last)]) * outputs)
                gradient[uint64(places[entry]), output] += values[entry] * slope
