"""What both solvers share: the objective's settings and penalties, and a shard's rows.

As in MLlib, the objective is the weighted mean of the log loss, plus an elastic-net penalty. The
weights are an array (keys, outputs). A shard holds its dense features as a matrix, and its sparse
ones in CSR form.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numba import uint64

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.compiled import kernel, prefetch
from spark_hist_boost.data.arrays import numbered
from spark_hist_boost.data.blocks import (
    HASHES,
    LENGTHS,
    ArrayBlock,
    by_checksum,
    concatenate,
    entry_offsets,
    numbered_entries,
    reordered,
)
from spark_hist_boost.ps.learner import shuffled_order

_AHEAD = 32  # how many entries ahead the kernels prefetch
_BY_ROW = ("dense", "labels", "weights", "offsets")  # the fields of `Examples` that are by row


@dataclass(frozen=True)
class LinearSettings:
    """The estimator's params, in snake case. `ml/logistic/params.py` documents them."""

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
    calendar_features: bool = True
    min_category_rows: int = 2
    category_reg_param: float | None = None

    @property
    def has_l1(self) -> bool:
        return self.reg_param * self.elastic_net_param > 0


def penalties(
    settings: LinearSettings, variances: np.ndarray, priors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's l1 and l2: a weight w costs l1 |w| + l2 w² / 2. The intercept's are 0."""
    scales = variances if settings.standardization else np.sign(variances)
    l1 = settings.reg_param * settings.elastic_net_param
    l2 = (settings.reg_param - l1) * scales
    return l1 * np.sqrt(scales), l2 if priors is None else l2 + priors


@dataclass(frozen=True)
class Problem:
    """What a shard needs to know about the model."""

    empty_block: ArrayBlock
    centres: np.ndarray  # what is subtracted from each dense feature
    bias: float  # the value of the intercept's feature: 1, or 0 without an intercept
    outputs: int  # 1 for the binomial family, else the number of classes


class Examples(NamedTuple):
    """Training rows: a whole shard, or a mini-batch."""

    keys: np.ndarray  # all that these rows use: the intercept's, the dense ones, then sparse ones
    dense: np.ndarray  # (rows, dense features), not yet centred
    indptr: np.ndarray  # where each row's sparse entries start, and where the last row's stop
    indices: np.ndarray  # each entry's index in `keys`
    values: np.ndarray  # each entry's value
    labels: np.ndarray
    weights: np.ndarray  # empty without a weight column
    offsets: np.ndarray  # empty without an offset column

    @property
    def num_rows(self) -> int:
        return len(self.labels)

    def slice(self, start: int, stop: int) -> "Examples":
        """Return a view of some rows, which keeps all keys and entries."""
        by_row = {name: getattr(self, name)[start:stop] for name in _BY_ROW}
        return self._replace(indptr=self.indptr[start : stop + 1], **by_row)


@dataclass(frozen=True)
class LinearAlgorithm:
    """A parameter-server `Algorithm` on `Examples`. Each solver adds its own `step`."""

    shuffles: ClassVar[bool]
    problem: Problem

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        # Sorting the blocks keeps float sums from depending on which block came first.
        arena = store.arena
        block = concatenate(by_checksum(blocks, arena), self.problem.empty_block, arena)
        if self.shuffles:
            block = reordered(block, shuffled_order(block.by_row[HASHES]), arena)
        by_row, lengths = block.by_row, block.by_row[LENGTHS]
        first = 1 + by_row["dense"].shape[1]  # The intercept's key and the dense ones come first.
        keys, store["indices"] = numbered_entries(block.by_entry.pop("keys"), first, arena)
        store["keys"] = np.concatenate([np.arange(first, dtype=np.int32), keys])
        no_entries = np.broadcast_to(np.uint32(0), block.row_count)
        store["indptr"] = entry_offsets(lengths if len(lengths) else no_entries, arena)
        store["values"] = block.by_entry["values"]
        for name in _BY_ROW:
            store[name] = by_row[name]

    def load(self, store: Store) -> Examples:
        return Examples(*(store[name] for name in Examples._fields))

    def batch(self, rows: Examples, start: int, stop: int) -> Examples:
        """Return some rows, with only the keys and entries that they use."""
        if stop - start == rows.num_rows:
            return rows
        part = rows.slice(start, stop)
        entries = slice(part.indptr[0], part.indptr[-1])
        used, indices = _renumber(part.indices[entries], part.dense)
        indptr, values = part.indptr - entries.start, part.values[entries]
        return part._replace(keys=part.keys[used], indptr=indptr, indices=indices, values=values)


def _renumber(entry_keys: np.ndarray, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys in use, and each entry's index among them."""
    dense_keys = np.arange(1 + dense.shape[1], dtype=np.int32)  # with the intercept's
    sparse_keys, indices = numbered(entry_keys)
    indices += len(dense_keys)
    return np.concatenate([dense_keys, sparse_keys]), indices


@kernel
def add_products(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Do `margins += X @ weights` for a CSR matrix X. Both have a column for each output."""
    outputs, last = uint64(weights.shape[1]), uint64(len(indices) - 1)
    for row in range(len(margins)):
        for output in range(outputs):
            total = 0.0
            for entry in range(uint64(indptr[row]), uint64(indptr[row + 1])):
                prefetch(weights, uint64(indices[min(entry + uint64(_AHEAD), last)]) * outputs)
                total += values[entry] * weights[uint64(indices[entry]), output]
            margins[row, output] += total


@kernel
def add_gradients(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    derivatives: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Do `gradient += X.T @ derivatives` for a CSR matrix X. Both have a column per output."""
    outputs, last = uint64(gradient.shape[1]), uint64(len(indices) - 1)
    for row in range(len(derivatives)):
        for output in range(outputs):
            derivative = derivatives[row, output]
            for entry in range(uint64(indptr[row]), uint64(indptr[row + 1])):
                prefetch(gradient, uint64(indices[min(entry + uint64(_AHEAD), last)]) * outputs)
                gradient[uint64(indices[entry]), output] += values[entry] * derivative
