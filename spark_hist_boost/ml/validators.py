"""Type converters for params, which also check that a value is in range.

A converter returns the value as plain Python, so that it can be saved as JSON. It rejects a value
with a ValueError that holds only what it expects, such as "a number above 0". `checked` turns that
into the message that the user sees.
"""

import json
import math
import os
from collections.abc import Callable
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
from pyspark.ml.linalg import DenseVector

from spark_hist_boost.errors import InputError
from spark_hist_boost.trees.train.sampling import subset_size

Converter = Callable[[Any], Any]

CUSTOM = "custom"  # A model's params hold this in place of a Python function.


def checked(subject: str, value: Any, converter: Converter) -> Any:
    """Return the converted value, or raise an InputError that names `subject`."""
    try:
        return converter(value)
    except ValueError as expected:
        raise InputError(f"{subject} must be {expected}, not {value!r}.") from None


def _converter(
    expected: str, accepts: Callable[[Any], bool], convert: Converter = lambda value: value
) -> Converter:
    def converter(value: Any) -> Any:
        if not accepts(value):
            raise ValueError(expected)
        return convert(value)

    return converter


def _real(expected: str, in_range: Callable[[Any], bool]) -> Converter:
    return _converter(expected, lambda x: _is_number(x) and in_range(x), float)


def _integer(expected: str, in_range: Callable[[Any], bool]) -> Converter:
    return _converter(expected, lambda x: _is_number(x) and x == int(x) and in_range(x), int)


at_least_zero = _real("a number, 0 or more", lambda x: x >= 0)
positive = _real("a number above 0", lambda x: x > 0)
fraction = _real("a number above 0 and at most 1", lambda x: 0 < x <= 1)
share = _real("a number from 0 to 1", lambda x: 0 <= x <= 1)
interval = _integer("a whole number from 1, or -1", lambda x: x == -1 or x > 0)
boolean = _converter("True or False", lambda x: isinstance(x, bool | np.bool_), bool)
text = _converter("a string", lambda x: isinstance(x, str), str)
path = _converter(
    "a path", lambda x: isinstance(x, str | os.PathLike) and bool(os.fspath(x)), os.fspath
)


def whole(low: int, high: int = 2**31 - 1) -> Converter:
    """Accept a whole number from `low` to `high`, both included."""
    return _integer(f"a whole number from {low} to {high}", lambda x: low <= x <= high)


def between(low: float, high: float) -> Converter:
    """Accept a number strictly between `low` and `high`."""
    return _real(f"a number above {low} and below {high}", lambda x: low < x < high)


def one_of(*choices: str) -> Converter:
    """Accept one of the given strings."""
    expected = "one of " + ", ".join(map(repr, choices))
    return _converter(expected, lambda x: isinstance(x, str) and x in choices)


def name_or_function(*names: str) -> Converter:
    """Accept one of the given names, or a Python function."""
    return _converter(
        f"{', '.join(map(repr, names))}, or a function",
        lambda x: callable(x) or (isinstance(x, str) and x in (*names, CUSTOM)),
    )


def metrics(is_known: Callable[[str], bool], accepted: str) -> Converter:
    """Accept a metric's name, a Python function, or a list of these."""

    def is_metric(item: Any) -> bool:
        return callable(item) or (isinstance(item, str) and (item == CUSTOM or is_known(item)))

    def converter(value: Any) -> Any:
        if is_metric(value):
            return value
        if (items := _as_list(value)) and all(map(is_metric, items)):
            return items
        raise ValueError(f"{accepted}, a function, or a list of these")

    return converter


def directions(value: Any) -> list | dict:
    """Accept the directions of monotone constraints."""
    return _numbers(value, whole(-1, 1), "a list of -1, 0 and 1, or a dict of them by name")


def class_weights(value: Any) -> str | list | dict:
    """Accept 'balanced', or a positive weight for each class."""
    if isinstance(value, str) and value == "balanced":
        return value
    return _numbers(value, positive, "'balanced', or numbers above 0 in a list or a dict by label")


def column_names(value: Any) -> list[str]:
    """Accept one or more distinct column names."""
    names = _as_list(value)
    if names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
        return [str(name) for name in names]
    raise ValueError("a list of distinct column names")


def slots_or_names(value: Any) -> list[int | str]:
    """Accept a list of features, each given by its index or its name."""
    items = _as_list(value)
    for item in items:
        is_index = isinstance(item, Integral) and _is_number(item) and int(item) >= 0
        if not (is_index or isinstance(item, str)):
            raise ValueError("a list of slot indices or feature names")
    return [str(item) if isinstance(item, str) else int(item) for item in items]


def feature_groups(value: Any) -> list[list[int | str]]:
    """Accept the groups of interaction constraints."""
    try:
        return list(map(slots_or_names, _as_list(value)))
    except ValueError:
        raise ValueError("a list of lists of slot indices or feature names") from None


def thresholds(value: Any) -> list[float]:
    """Accept class thresholds, under MLlib's rule."""
    items = _as_list(value)
    if items and all(map(_is_number, items)) and min(items) >= 0 and items.count(0) <= 1:
        return [float(item) for item in items]
    raise ValueError("a list of numbers above 0, of which one may be 0")


def probabilities(value: Any) -> list[float]:
    """Accept the probabilities of quantiles."""
    items = _as_list(value)
    if items and all(map(_is_number, items)) and all(a < b for a, b in pairwise([0, *items, 1])):
        return [float(item) for item in items]
    raise ValueError("a list of ascending numbers above 0 and below 1")


def subset_strategy(value: Any) -> str:
    """Accept what MLlib accepts for `featureSubsetStrategy`."""
    strategy = str(value).lower()
    try:
        subset_size(strategy, 1)
    except ValueError:
        raise ValueError("all, auto, sqrt, log2, onethird, a fraction or a count") from None
    return strategy


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _as_list(value: Any) -> list:
    """Return a sequence's items. Anything else gives [None], which every converter rejects."""
    if isinstance(value, DenseVector):
        return value.toArray().tolist()
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str | bytes | dict | set)
    return list(value) if is_sequence else [None]


def _numbers(value: Any, converter: Converter, expected: str) -> list | dict:
    """Convert a list or a dict of numbers. Keys become the strings that saving makes of them."""
    try:
        if not isinstance(value, dict):
            return list(map(converter, _as_list(value)))
        keys = (key.item() if isinstance(key, np.generic) else key for key in value)
        return json.loads(json.dumps(dict(zip(keys, map(converter, value.values()), strict=True))))
    except (TypeError, ValueError):
        raise ValueError(expected) from None
