"""Row sampling, keyed by the rows' content: by a rate, or by their gradients (GOSS)."""

import math
from functools import reduce
from typing import Any

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.data.hashing import key_of, mix, number_repeats
from spark_hist_boost.data.sketch import sketch_weighted
from spark_hist_boost.losses.loss import Derivatives
from spark_hist_boost.trees.train.reports import sketch_in, sketch_report
from spark_hist_boost.trees.train.settings import TreeSettings

_IMPORTANCE = "importance"
_CAPACITY = 4096  # the top rows are whole buckets, so there are a few more than were asked for


def row_keys(hashes: np.ndarray, groups: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A query's rows are keyed by its content, not by its id."""
    keys = number_repeats(hashes)
    if len(groups):
        content = hashes ^ groups
        of_queries = mix(np.add.reduceat(content, queries[:-1]))
        keys += content - hashes + of_queries.repeat(np.diff(queries))
    return keys


def row_draw(rate: float, seed: int, iteration: int) -> tuple[np.uint64, np.uint64]:
    """The last arguments of `is_kept`."""
    return key_of("rows", seed, iteration), np.uint64(min(int(rate * 2.0**64), 2**64 - 1))


def is_kept(keys: Any, salt: np.uint64, limit: np.uint64) -> Any:
    """For one row's key, or an array of them."""
    return mix(keys + salt) <= limit


def samples_by_gradient(settings: TreeSettings, iteration: int) -> bool:
    """As in LightGBM, GOSS takes all rows until the steps add up to 1."""
    return settings.boosting_type == "goss" and iteration + 1 > 1 / settings.step_size


def other_share(settings: TreeSettings) -> float:
    """Of the rows below the top ones, the share that is kept. They count for all of them."""
    return min(settings.other_rate / (1 - settings.top_rate), 1.0)


def importances(derivatives: Derivatives) -> np.ndarray:
    return reduce(np.add, np.abs(derivatives.gradients * derivatives.hessians))


def importance_report(values: np.ndarray) -> Message:
    sketch = sketch_weighted([(values, np.ones(len(values), np.int64))], _CAPACITY)
    return sketch_report(_IMPORTANCE, sketch, _CAPACITY)


def least_top_importance(settings: TreeSettings, result: Message) -> float:
    sketch = sketch_in(result, _IMPORTANCE)
    from_top = sketch.rows[::-1].cumsum()
    last = from_top.searchsorted(math.ceil(settings.top_rate * from_top[-1]))
    return float(sketch.low[::-1][last])
