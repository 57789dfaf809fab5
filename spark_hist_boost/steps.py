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

# What a step may return. Nothing means GO_ON, and AGAIN asks to be called once more.
GO_ON, STOP, AGAIN = range(3)

Step = Callable[[], int | None]

_NATIVE_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)  # it releases the GIL
_entries: dict[tuple, Any] = {}  # by the helper and its arguments' types
_compiling = threading.Lock()


class Bound:
    """A compiled step. It keeps its arrays alive, and sees what is written into them later."""

    meanwhile: Callable[[], None] | None = None  # is called before each repeat, and may raise

    def __init__(self, function: Any, arguments: tuple) -> None:
        words: list[int] = []
        self._key, self._arguments = (function, _flatten(arguments, words)), arguments
        self._words = np.array(words, np.int64)
        self.pointer = self._words.ctypes.data

    def is_elsewhere(self) -> bool:
        """Whether it would have to wait for another process to compile it."""
        return self._key not in _entries and is_being_compiled(self._key[0])

    @cached_property
    def address(self) -> int:
        """Of the machine code, which is compiled or loaded now."""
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
    """The arguments are arrays, Python's ints and floats, and tuples of those."""
    return Bound(function, arguments)


class Loop:
    def __init__(self, steps: Sequence[Step]) -> None:
        """A host's processes compile side by side, since each first takes what no other has."""
        self._steps, self._table = steps, np.zeros((len(steps), 2), np.int64)
        left = {place: step for place, step in enumerate(steps) if isinstance(step, Bound)}
        while left:
            place = next((own for own in left if not left[own].is_elsewhere()), min(left))
            self._table[place] = left[place].address, left.pop(place).pointer
        self._next = np.zeros(1, np.int64)
        self._run_compiled = bind(_run_compiled, self._table, self._next)

    def run(self) -> None:
        """From the first step, round and round, until one says STOP."""
        self._next[0] = 0
        while self._run_compiled() != STOP and self._steps[self._next[0]]() != STOP:
            self._next[0] = (self._next[0] + 1) % len(self._steps)


@helper
def _run_compiled(table: np.ndarray, place: np.ndarray) -> int:
    """Leaves `place` at a step that Python has to call."""
    while table[place[0], 0]:
        status = _call_address(table[place[0], 0], table[place[0], 1])
        if status != GO_ON:
            return STOP if status == STOP else GO_ON
        place[0] = (place[0] + 1) % len(table)
    return GO_ON


def _flatten(value: Any, words: list[int]) -> Any:
    """Append the value as Numba lays it out in memory. Returns what decides its type."""
    if isinstance(value, np.ndarray):
        owner = [0, 0]  # none, so that no reference is counted
        words += *owner, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable
    if isinstance(value, tuple):
        return type(value), *(_flatten(item, words) for item in value)
    if type(value) not in (int, float):
        raise TypeError(f"a step cannot take {type(value)}")
    words += (value,) if isinstance(value, int) else struct.unpack("q", struct.pack("d", value))
    return type(value)


_function: Any = None  # each copy of `_template` finds its own helper under this name


def _template(pointer: Any) -> int:
    return _status(_function(*pointer[0]))


def _entry(function: Any, arguments_type: Any) -> CFunc:
    """A C function of a pointer to the arguments, cached under the helper's name and file."""
    source = function.py_func
    place = {"co_filename": source.__code__.co_filename, "co_name": source.__name__}
    names = {"__name__": source.__module__, "_function": function, "_status": _status}
    entry = FunctionType(_template.__code__.replace(**place), names)
    entry.__qualname__ = f"{source.__name__}_step"
    signature = (types.CPointer(arguments_type),), types.int64
    compiled: Any = CFunc(entry, signature, {}, {"_nrt": False, "error_model": "numpy"})
    compiled._cache = HostCache(entry)
    compiled.compile()
    return compiled


@intrinsic
def _status(_typing: Any, result: Any) -> Any:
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
