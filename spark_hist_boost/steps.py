"""Steps: compiled functions, bound to their arguments, that run one after another without Python.

A step is anything that can be called with no arguments. `bind` makes one from a `helper` and the
arrays that it works on. A `Loop` repeats a list of steps: it runs neighbouring compiled ones in a
single native call, without the GIL, and comes back to Python only for the others. So a fit lists
just the steps that its data needs, only those are compiled, and a step that talks to a socket, to
Spark or to a GPU takes its place in the same list.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from spark_hist_boost.compiled import HostCache, helper, is_being_compiled

# A step returns one of these. None means GO_ON, and AGAIN asks to be called once more.
GO_ON, STOP, AGAIN = range(3)

Step = Callable[[], int | None]

_NATIVE_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)  # Calling one releases the GIL.
_entries: dict[tuple, Any] = {}  # the compiled C functions, by helper and argument types
_compiling = threading.Lock()
_function: Any = None  # Each copy of `_template` finds its own helper under this name.


class Bound:
    """A compiled step. It keeps its arrays alive, and sees what is written into them later."""

    meanwhile: Callable[[], None] | None = None  # It is called after each AGAIN, and may raise.

    def __init__(self, function: Any, arguments: tuple) -> None:
        words: list[int] = []
        self._key, self._arguments = (function, _flatten(arguments, words)), arguments
        self._words = np.array(words, np.int64)
        self.pointer = self._words.ctypes.data

    def would_wait(self) -> bool:
        """Say whether another process is compiling this step, so that `address` would wait."""
        return self._key not in _entries and is_being_compiled(self._key[0])

    @cached_property
    def address(self) -> int:
        """The address of the machine code, which is compiled or loaded on first use."""
        if self._key not in _entries:
            with _compiling:
                if self._key not in _entries:
                    _entries[self._key] = _entry(self._key[0], numba.typeof(self._arguments))
        return _entries[self._key].address

    @cached_property
    def _call(self) -> Callable[[int], int]:
        return _NATIVE_CALL(self.address)

    def __call__(self) -> int:
        while (status := self._call(self.pointer)) == AGAIN:
            if self.meanwhile is not None:
                self.meanwhile()
        return status


def bind(function: Callable, *arguments: Any) -> Bound:
    """Make a step of a `helper` and its arguments: arrays, ints, floats and tuples of those."""
    return Bound(function, arguments)


class Loop:
    """A list of steps, compiled or not, that are repeated until one returns STOP."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._table = steps, np.zeros((len(steps), 2), np.int64)
        pending = {i: step for i, step in enumerate(steps) if isinstance(step, Bound)}
        while pending:  # Taking first what no other process has, they all compile side by side.
            index = next((i for i in pending if not pending[i].would_wait()), min(pending))
            step = pending.pop(index)
            self._table[index] = step.address, step.pointer
        self._next = np.zeros(1, np.int64)
        self._run_compiled = bind(_run_compiled, self._table, self._next)

    def run(self) -> None:
        """Run the steps from the first, round and round, until one returns STOP."""
        self._next[0] = 0
        while self._run_compiled() != STOP and self._steps[self._next[0]]() != STOP:
            self._next[0] = (self._next[0] + 1) % len(self._steps)


@helper
def _run_compiled(table: np.ndarray, next_step: np.ndarray) -> int:
    """Run steps until one returns STOP, or until `next_step[0]` is one that Python has to call.

    `table` is int64 (steps, 2): the address of each one's code, or 0, and that of its arguments.
    """
    while table[next_step[0], 0]:
        status = _call_address(table[next_step[0], 0], table[next_step[0], 1])
        if status != GO_ON:
            return STOP if status == STOP else GO_ON
        next_step[0] = (next_step[0] + 1) % len(table)
    return GO_ON


def _flatten(value: Any, words: list[int]) -> Any:
    """Append a value to `words` as Numba lays it out in memory, and return a key of its type."""
    if isinstance(value, np.ndarray):
        # The first two words would name the array's owner. Without one, no reference is counted.
        words += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable
    if isinstance(value, tuple):
        return type(value), *(_flatten(item, words) for item in value)
    if type(value) not in (int, float):
        raise TypeError(f"a step cannot take {type(value)}")
    words += (value,) if isinstance(value, int) else struct.unpack("q", struct.pack("d", value))
    return type(value)


def _template(pointer: Any) -> int:
    return _status(_function(*pointer[0]))


def _entry(function: Any, arguments_type: Any) -> CFunc:
    """Compile a C function that calls a helper, given a pointer to its flattened arguments.

    It is a copy of `_template` with the helper's name and file, under which Numba caches it.
    """
    source = function.py_func
    origin = {"co_filename": source.__code__.co_filename, "co_name": source.__name__}
    names = {"__name__": source.__module__, "_function": function, "_status": _status}
    entry = FunctionType(_template.__code__.replace(**origin), names)
    entry.__qualname__ = f"{source.__name__}_step"
    signature = (types.CPointer(arguments_type),), types.int64
    compiled: Any = CFunc(entry, signature, {}, {"_nrt": False, "error_model": "numpy"})
    compiled._cache = HostCache(entry)
    compiled.compile()
    return compiled


@intrinsic
def _status(_typing: Any, result: Any) -> Any:
    """Convert what a helper returns to an int64, where None becomes GO_ON."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if result == types.none:
            return context.get_constant(types.int64, GO_ON)
        return context.cast(builder, args[0], result, types.int64)

    return types.int64(result), emit


@intrinsic
def _call_address(_typing: Any, _address: Any, _pointer: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        shape = ir.FunctionType(args[0].type, [args[1].type])
        return builder.call(builder.inttoptr(args[0], shape.as_pointer()), [args[1]])

    return types.int64(types.int64, types.int64), emit
