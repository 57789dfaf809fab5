"""The step for L-BFGS: fetch the weights of a whole shard, and push its loss's gradient.

What is minimised, as in MLlib: the weighted mean of the log loss, plus an elastic net.

A shard's rows for a linear model: a dense matrix, and sparse entries.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import kernel, prefetch
from spark_hist_boost.data.arrays import numbered, offsets_of
from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock, concatenate
from spark_hist_boost.linear.space import Spreads
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.ps.client import Client
from spark_hist_boost.ps.learner import shuffled_order


class Examples(NamedTuple):
    keys: np.ndarray  # all that these rows use: the intercept's, the dense ones, then sparse ones
    dense: np.ndarray  # (rows, dense features), not yet centred
    bounds: np.ndarray  # of each row's entries
    places: np.ndarray  # by entry: of its key in `keys`
    values: np.ndarray  # by entry
    labels: np.ndarray
    weights: np.ndarray  # these two may be empty
    offsets: np.ndarray

    @classmethod
    def in_store(cls, store: Store) -> "Examples":
        return cls(*(store[name] for name in cls._fields))

    def rows(self, start: int, stop: int) -> "Examples":
        """With the same keys."""
        by_row = ("dense", "labels", "weights", "offsets")
        sliced = {name: getattr(self, name)[start:stop] for name in by_row}
        return self._replace(bounds=self.bounds[start : stop + 1], **sliced)


class ExampleBatches:
    def __init__(self, store: Store) -> None:
        self._all = Examples.in_store(store)

    def __len__(self) -> int:
        return len(self._all.labels)

    def batch(self, start: int, stop: int) -> Examples:
        """With only the keys that it uses."""
        if stop - start == len(self):
            return self._all
        part = self._all.rows(start, stop)
        own = slice(part.bounds[0], part.bounds[-1])
        used, places = _with_dense_keys(part.places[own], part.dense)
        bounds = part.bounds - own.start
        return part._replace(
            keys=part.keys[used], bounds=bounds, places=places, values=part.values[own]
        )


def _with_dense_keys(entries: np.ndarray, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    always = np.arange(1 + dense.shape[1], dtype=np.int32)
    keys, places = numbered(entries)
    places += len(always)
    return np.concatenate([always, keys]), places


def lay_out_examples(
    blocks: Iterable[ArrayBlock], empty: ArrayBlock, store: Store, *, shuffled: bool
) -> None:
    """The order never depends on which block came first, since float sums would."""
    held = sorted(blocks, key=lambda block: block.row_checksum.tolist())
    block = concatenate((held.pop() for _ in range(len(held))), empty)
    if shuffled:
        block = block.take(shuffled_order(block.by_row[HASHES]))
    by_row, lengths = block.by_row, block.by_row[LENGTHS]
    store["keys"], store["places"] = _with_dense_keys(block.by_entry["keys"], by_row["dense"])
    store["bounds"] = offsets_of(lengths if len(lengths) else np.zeros(block.row_count, np.uint32))
    store["values"] = block.by_entry["values"]
    for name in ("dense", "labels", "weights", "offsets"):
        store[name] = by_row[name]


@dataclass(frozen=True)
class LinearSettings:
    """The params, under Python names. `ml/logistic.py` documents them."""

    solver: str = "l-bfgs"
    max_iter: int = 100
    tol: float = 1e-6
    reg_param: float = 0.0
    elastic_net_param: float = 0.0
    fit_intercept: bool = True
    standardization: bool = True
    step_size: float = 0.1
    batch_size: int = 1000
    local_steps: int | None = None
    num_servers: int | None = None


class Penalties(NamedTuple):
    """By key: a weight w costs l1 |w| + l2 w² / 2."""

    l1: np.ndarray
    l2: np.ndarray

    @classmethod
    def of(cls, settings: LinearSettings, spreads: Spreads) -> "Penalties":
        squares = spreads.variances if settings.standardization else 1.0 * (spreads.variances > 0)
        l1 = settings.reg_param * settings.elastic_net_param
        return cls(l1 * np.sqrt(squares), (settings.reg_param - l1) * squares)


@dataclass(frozen=True)
class Problem:
    """What a shard needs to know. Weights are (keys, outputs)."""

    empty_block: ArrayBlock
    centres: np.ndarray
    bias: float  # the intercept's feature: 1, or 0 where there is none
    outputs: int  # 1 stands for two classes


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
