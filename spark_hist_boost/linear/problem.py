"""What both solvers share: the objective's settings and penalties, and a shard's rows.

As in MLlib, the objective is the weighted mean of the log loss, plus an elastic-net penalty. The
weights are an array (keys, outputs). A shard holds its dense features as a matrix, and its sparse
ones as entries, in the order that its solver visits them.
"""

from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.roles import Store
from spark_hist_boost.data.blocks import LENGTHS, ArrayBlock, entry_offsets, numbered_entries

BY_ROW = "dense", "labels", "weights", "offsets"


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


def store_rows(block: ArrayBlock, store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Store a shard's `keys` and its arrays BY_ROW, and return its sparse entries in CSR form.

    `keys` are all that the rows use: the intercept's, the dense ones, and then sparse ones. An
    entry has an index into them, and a value. `dense` (rows, dense features) is not yet centred.
    `weights` and `offsets` are empty without their columns.
    """
    arena, by_row, lengths = store.arena, block.by_row, block.by_row[LENGTHS]
    first = 1 + by_row["dense"].shape[1]
    keys, indices = numbered_entries(block.by_entry.pop("keys"), first, arena)
    store["keys"] = np.concatenate([np.arange(first, dtype=np.int32), keys])
    for name in BY_ROW:
        store[name] = by_row[name]
    no_entries = np.broadcast_to(np.uint32(0), block.row_count)
    indptr = entry_offsets(lengths if len(lengths) else no_entries, arena)
    return indptr, indices, block.by_entry["values"]
