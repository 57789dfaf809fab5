"""Converters for param values. Each raises ValueError with the words for what it accepts."""

import json
import math
import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from pyspark.ml.linalg import DenseVector

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.train.sampling import subset_size

Check = Callable[[Any], Any]

CUSTOM = "custom"  # in a model's params, in place of a Python function


def checked(subject: str, value: Any, check: Check) -> Any:
    try:
        return check(value)
    except ValueError as accepted:
        raise InputError(f"{subject} must be {accepted}, not {value!r}.") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _as_list(value: Any) -> list:
    if isinstance(value, DenseVector):
        return value.toArray().tolist()
    is_collection = hasattr(value, "__iter__") and not isinstance(value, str | bytes | dict | set)
    return list(value) if is_collection else [None]


def whole(least: int, most: int = 2**31 - 1) -> Check:
    def check(value: Any) -> int:
        if _is_number(value) and value == int(value) and least <= value <= most:
            return int(value)
        raise ValueError(f"a whole number from {least} to {most}")

    return check


def at_least_zero(value: Any) -> float:
    if _is_number(value) and value >= 0:
        return float(value)
    raise ValueError("a number, 0 or more")


def positive(value: Any) -> float:
    if _is_number(value) and value > 0:
        return float(value)
    raise ValueError("a number above 0")


def fraction(value: Any) -> float:
    if _is_number(value) and 0 < value <= 1:
        return float(value)
    raise ValueError("a number above 0 and at most 1")


def share(value: Any) -> float:
    if _is_number(value) and 0 <= value <= 1:
        return float(value)
    raise ValueError("a number from 0 to 1")


def between(low: float, high: float) -> Check:
    def check(value: Any) -> float:
        if _is_number(value) and low < value < high:
            return float(value)
        raise ValueError(f"a number above {low} and below {high}")

    return check


def boolean(value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise ValueError("True or False")


def text(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    raise ValueError("a string")


def path(value: Any) -> str:
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    raise ValueError("a path")


def interval(value: Any) -> int:
    if _is_number(value) and value == int(value) and (value == -1 or value > 0):
        return int(value)
    raise ValueError("a whole number from 1, or -1")


def one_of(*choices: str) -> Check:
    def check(value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise ValueError("one of " + ", ".join(map(repr, choices)))

    return check


def name_or_function(*names: str) -> Check:
    def check(value: Any) -> Any:
        if callable(value) or (isinstance(value, str) and value in (*names, CUSTOM)):
            return value
        raise ValueError(f"{', '.join(map(repr, names))}, or a function")

    return check


def metrics(is_known: Callable[[str], bool], accepted: str) -> Check:
    def is_metric(item: Any) -> bool:
        return callable(item) or (isinstance(item, str) and (item == CUSTOM or is_known(item)))

    def check(value: Any) -> Any:
        if is_metric(value):
            return value
        if (items := _as_list(value)) and all(map(is_metric, items)):
            return items
        raise ValueError(f"{accepted}, a function, or a list of these")

    return check


def _numbers(value: Any, check: Check, accepted: str) -> list | dict:
    """A list, or a dict. Its keys become the strings that saving would make of them."""
    try:
        if not isinstance(value, dict):
            return list(map(check, _as_list(value)))
        keys = (key.item() if isinstance(key, np.generic) else key for key in value)
        return json.loads(json.dumps(dict(zip(keys, map(check, value.values()), strict=True))))
    except (TypeError, ValueError):
        raise ValueError(accepted) from None


def directions(value: Any) -> list | dict:
    return _numbers(value, whole(-1, 1), "a list of -1, 0 and 1, or a dict of them by name")


def class_weights(value: Any) -> str | list | dict:
    if isinstance(value, str) and value == "balanced":
        return value
    return _numbers(value, positive, "'balanced', or numbers above 0 in a list or a dict by label")


def feature_groups(value: Any) -> list[list[int | str]]:
    try:
        return list(map(slots_or_names, _as_list(value)))
    except ValueError:
        raise ValueError("a list of lists of slot indices or feature names") from None


def column_names(value: Any) -> list[str]:
    names = _as_list(value)
    if names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
        return [str(name) for name in names]
    raise ValueError("a list of distinct column names")


def slots_or_names(value: Any) -> list[int | str]:
    items = _as_list(value)
    for item in items:
        if not (
            isinstance(item, str)
            or (isinstance(item, Integral) and _is_number(item) and int(item) >= 0)
        ):
            raise ValueError("a list of slot indices or feature names")
    return [str(item) if isinstance(item, str) else int(item) for item in items]


def thresholds(value: Any) -> list[float]:
    items = _as_list(value)
    if (
        items
        and all(map(_is_number, items))
        and min(items) >= 0
        and np.sum(np.equal(items, 0)) <= 1
    ):
        return [float(item) for item in items]
    raise ValueError("a list of numbers above 0, of which one may be 0")


def subset_strategy(value: Any) -> str:
    strategy = str(value).lower()
    try:
        subset_size(strategy, 1)
    except ValueError:
        raise ValueError("all, auto, sqrt, log2, onethird, a fraction or a count") from None
    return strategy
