"""The CPU's own functions, compiled for the GPU so that they give the same bits.

CUDA fuses a product into the sum that follows it, which skips a rounding, and Numba has no option
against that. So every product in a function's source becomes `__dmul_rn`, which is never fused.
"""

import ast
import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from spark_hist_boost import compiled
from spark_hist_boost.data.hashing import mix
from spark_hist_boost.losses import elementary

device_function = cuda.jit(device=True)

if cuda.config.ENABLE_CUDASIM:  # The simulator runs Python, which fuses nothing.

    @device_function
    def times(first: float, second: float) -> float:
        return first * second
else:

    @device_function
    def times(first: float, second: float) -> float:
        return cuda.libdevice.dmul_rn(np.float64(first), np.float64(second))


@device_function
def float_bits(value: float) -> np.int64:
    return np.float64(value).view(np.int64)


@device_function
def _float_from_bits(bits: int) -> np.float64:
    return np.int64(bits).view(np.float64)


@device_function
def _choose(condition: bool, first: int, second: int) -> int:
    return first if condition else second


@device_function
def _nearest_whole(value: float) -> int:
    return round(value)


@device_function
def _root(value: float) -> float:
    return math.sqrt(value)


_STAND_INS = {
    compiled.float_bits: float_bits,
    compiled.float_from_bits: _float_from_bits,
    compiled.choose: _choose,
    elementary.nearest_whole: _nearest_whole,
    elementary.root_of: _root,
    mix: device_function(mix),  # Its products are of integers.
}
_FOR_ONE_VALUE = {elementary.exp_of: elementary.any_exp, elementary.log_of: elementary.any_log}


class _Unfused(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Mult):
            return node
        return ast.Call(ast.Name("times", ast.Load()), [node.left, node.right], [])


@cache
def on_device(function: Callable) -> Any:
    """Compile a `helper` or a plain function for the GPU, with the package's functions it calls."""
    if function in _STAND_INS:
        return _STAND_INS[function]
    source = inspect.unwrap(_FOR_ONE_VALUE.get(function, function))
    called = {name: source.__globals__.get(name) for name in source.__code__.co_names}
    ours = {name: on_device(callee) for name, callee in called.items() if _is_ours(callee)}
    module = _Unfused().visit(ast.parse(inspect.getsource(source)))
    module.body[0].decorator_list = []
    ast.increment_lineno(ast.fix_missing_locations(module), source.__code__.co_firstlineno - 1)
    names = source.__globals__ | ours | {"times": times}
    exec(compile(module, inspect.getfile(source), "exec"), names)
    return device_function(names[source.__name__])


def _is_ours(value: Any) -> bool:
    return callable(value) and inspect.unwrap(value).__module__.startswith("spark_hist_boost")
