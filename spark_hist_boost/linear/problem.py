"""What is minimised, as in MLlib: the weighted mean of the log loss, plus an elastic net."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.linear.space import Spreads


@dataclass(frozen=True)
class LinearSettings:
    """The params, under Python names. `ml/linear_params.py` documents them."""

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
