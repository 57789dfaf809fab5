"""A user's Python functions: sending them to workers, and fingerprinting them for checkpoints."""

from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from pyspark import cloudpickle

from spark_hist_boost.data.hashing import key_of
from spark_hist_boost.errors import InputError

_MAX_DEPTH = 8  # A function may refer to itself.


class Shipped:
    """A user's function, in a form that a broadcast's plain pickle can carry."""

    def __init__(self, function: Callable, param: str) -> None:
        try:
            self._pickled = cloudpickle.dumps(function)
        except Exception as error:
            raise InputError(
                f"The function in {param} cannot be sent to workers: {error}"
            ) from None

    def __call__(self, *arguments: Any) -> Any:
        if "_function" not in vars(self):
            self._function = cloudpickle.loads(self._pickled)
        return self._function(*arguments)

    def __getstate__(self) -> dict:
        return {"_pickled": self._pickled}


def fingerprint(function: Callable) -> str:
    """Return a hash of a function's code and bound values, but not of the globals that it reads."""
    return f"{key_of(_described(function, _MAX_DEPTH)):x}"


def _described(value: Any, depth: int) -> Any:
    match value:
        case None | str() | bytes() | int() | float():
            return value
        case np.ndarray() | np.generic():
            return value.tolist()
        case list() | tuple():
            parts = list(value)
        case dict():
            parts = list(value.items())
        case partial():
            parts = [value.func, value.args, value.keywords]
        case FunctionType():
            bound = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, bound]
        case CodeType():
            parts = [value.co_code, value.co_consts, value.co_names]
        case _:
            return getattr(value, "__qualname__", type(value).__qualname__)
    return [_described(part, depth - 1) for part in parts] if depth else None
