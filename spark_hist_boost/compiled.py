"""How the package compiles with Numba: three decorators, a cache on disk, and some intrinsics.

Python calls a `kernel`. A `helper` is inlined into its callers, or bound as a step (`steps.py`).
Machine code is cached once for each host, in a folder that is named for the package's source. A
`PromptKernel` does not wait for the compiler on a host whose cache is empty. The intrinsics give
kernels the few machine instructions that Numba has no words for.
"""

import fcntl
import os
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import Linkage
from numba import types
from numba.core import cgutils
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic, is_jitted, models, register_model

from spark_hist_boost.folders import private_folder

Function = TypeVar("Function", bound=Callable[..., Any])

_LONGEST_WAIT = 20.0  # seconds to wait for another process, which may freeze while it compiles
_LONGEST_INTERPRETED = 0.25  # seconds that a process spends in Python before it compiles instead
_FEW_STEPS = 10_000  # Python takes up to some tens of microseconds for each.

MASK_WORDS = 8  # A mask is this many uint64, which is the widest vector of any CPU.

_WORD = ir.IntType(64)
_INT = ir.IntType(32)
_MASK = ir.VectorType(_WORD, MASK_WORDS)


def kernel(function: Function) -> Function:
    """Compile a function on first use, and cache it. `fastmath` would change the last bits."""
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    compiled._cache = HostCache(function)
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function for kernels and steps only. It cannot allocate or return an array.

    In return it counts no references, which would be two atomic writes for each array it is given.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    compiled = numba.njit(
        error_model="numpy", _nrt=False, pipeline_class=_HelperCompiler, **options
    )(function)
    # Numba would compile it once more for each constant argument, which inlining folds anyway.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, named: template(tuple(map(_unliteral, args)), named)
    return cast(Function, compiled)


class PromptKernel:
    """A kernel whose first small calls Python itself runs, if this host has not yet compiled it.

    Compiling takes a second or two, and a new process should answer sooner. Both run the same
    source, and so the same IEEE operations. A call's first argument is its work in steps, which
    the function does not get.
    """

    _seconds_left = _LONGEST_INTERPRETED  # for all such kernels together

    def __init__(self, function: Callable[..., None]) -> None:
        self.compiled: Any = kernel(function)

    def __call__(self, steps: int, *arguments: Any) -> None:
        if self.compiled.overloads or not self._is_better_interpreted(steps, arguments):
            self.compiled(*arguments)
            return
        start = time.perf_counter()
        with np.errstate(all="ignore"):
            interpreted(self.compiled)(*arguments)
        PromptKernel._seconds_left -= time.perf_counter() - start

    def _is_better_interpreted(self, steps: int, arguments: tuple) -> bool:
        if steps > _FEW_STEPS or self._seconds_left <= 0:
            return False
        return not self.compiled._cache.has(tuple(map(numba.typeof, arguments)))


@cache
def interpreted(function: Any) -> Callable[..., Any]:
    """Return a kernel or a helper as plain Python, which calls plain Python in its turn."""
    source = function.py_func
    named = {name: source.__globals__.get(name) for name in source.__code__.co_names}
    plain = {name: interpreted(callee) for name, callee in named.items() if is_jitted(callee)}
    plain["uint64"] = int
    plain["choose"] = lambda condition, first, second: first if condition else second
    plain["float_bits"] = lambda value: struct.unpack("q", struct.pack("d", value))[0]
    plain["float_from_bits"] = lambda bits: struct.unpack("d", struct.pack("Q", bits % 2**64))[0]
    return FunctionType(source.__code__, source.__globals__ | plain)


@cache
def cache_folder() -> Path:
    """Return a folder named for all of the source. Numba would miss a change to a helper."""
    # Executors often have no home folder, and a read-only site-packages.
    parent = Path(os.environ.get("NUMBA_CACHE_DIR") or tempfile.gettempdir())
    checksum = zlib.crc32(_sources(files("spark_hist_boost")))
    folder = private_folder(parent / f"spark-hist-boost-{os.getuid()}-{checksum:08x}")
    # Environments share the folder, and Numba's versions would overwrite each other's files.
    return private_folder(folder / f"{sys.implementation.cache_tag}-numba-{numba.__version__}")


def _sources(entry: Traversable) -> bytes:
    if entry.is_dir():
        return b"".join(map(_sources, sorted(entry.iterdir(), key=lambda file: file.name)))
    return entry.read_bytes() if entry.name.endswith(".py") else b""


def _lock_path(function: Callable) -> Path:
    return cache_folder() / f"{function.__module__}.{function.__name__}.lock"


def is_being_compiled(function: Callable) -> bool:
    """Say whether some process of this host holds the lock to compile a function."""
    with suppress(OSError), _lock_path(function).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class _ModuleLocator(UserProvidedCacheLocator):
    """Files a function under its module's name, where Numba would use the path of its source.

    That path is new for each application that ships an environment, and may lead into an archive.
    """

    def __init__(self, function: Callable, file: str) -> None:
        super().__init__(function, file)
        self._module = function.__module__

    @classmethod
    def from_function(cls, function: Callable, file: str) -> "_ModuleLocator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(cache_folder() / self._module)

    def get_source_stamp(self) -> Any:
        is_in_checksum = self._module.startswith("spark_hist_boost.")
        return None if is_in_checksum else super().get_source_stamp()


class _CacheByModule(CompileResultCacheImpl):
    _locator_classes = (_ModuleLocator,)


class HostCache(FunctionCache):
    """Numba's cache on disk. One process of a host compiles a function, and the others wait for it.

    A cache that cannot be written, as on a full disk, only costs time.
    """

    _impl_class = _CacheByModule

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._lock_path = _lock_path(function)
        self._held = ExitStack()

    def has(self, signature: Any) -> bool:
        """Return whether the function is cached for these types, without loading it."""
        codegen = cpu_target.target_context.codegen()
        with suppress(OSError):
            return self._index_key(signature, codegen) in self._cache_file._load_index()
        return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load the function. After a miss, hold its lock until `save_overload` has saved it."""
        if (found := self._find(signature, context)) is None:
            self._lock()
            if (found := self._find(signature, context)) is not None:
                self._held.close()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with self._held:
            super().save_overload(signature, compiled)

    def _find(self, signature: Any, context: Any) -> Any:
        """Look in the cache, without the half second of imports that Numba would do first."""
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def _lock(self) -> None:
        self._held.close()  # An earlier compilation may have been interrupted.
        deadline = time.monotonic() + _LONGEST_WAIT
        with suppress(OSError):
            file = self._held.enter_context(self._lock_path.open("w"))
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                time.sleep(0.02)

    def _guard_against_spurious_io_errors(self) -> Any:
        return suppress(OSError)


class _HelperLibrary(JITCodeLibrary):
    """A helper runs only within its callers, so it is neither optimised nor emitted on its own."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration and function.linkage != Linkage.internal:
                    function.linkage = linkage


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Callable) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__name__)
        return super().compile_extra(function)


def _unliteral(kind: Any) -> Any:
    if isinstance(kind, types.BaseAnonymousTuple):
        return types.Tuple(list(map(_unliteral, kind)))
    return types.unliteral(kind)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@intrinsic
def use_widest_vectors(_typing: Any) -> Any:
    """Let the calling kernel use 512-bit vectors. LLVM otherwise keeps to 256 bits."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        # llvmlite's own `add` knows no attributes with values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


@intrinsic
def never_inline(_typing: Any) -> Any:
    """Keep the calling helper from being inlined, so that its hot loop has all registers."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.void(), emit


@intrinsic
def float_bits(_typing: Any, _value: Any) -> Any:
    """Return a float64's bits as an int64."""
    return types.int64(types.float64), lambda _c, builder, _s, args: builder.bitcast(args[0], _WORD)


@intrinsic
def float_from_bits(_typing: Any, _bits: Any) -> Any:
    return types.float64(types.int64), lambda _c, b, _s, args: b.bitcast(args[0], ir.DoubleType())


@intrinsic
def bit_length(_typing: Any, _bits: Any) -> Any:
    """Return the position of the highest set bit, from 1 to 64; 0 for 0."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.sub(_WORD(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.int64), emit


@intrinsic
def prefetch(_typing: Any, array: Any, _index: Any) -> Any:
    """Start loading the cache line of a contiguous array's flat element `index`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature.args[0], *args)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        read, keep_close, data = _INT(0), _INT(3), _INT(1)
        builder.call(
            function, [builder.bitcast(pointer, cgutils.voidptr_t), read, keep_close, data]
        )

    return types.void(array, types.uint64), emit


def _add_lanes(builder: Any, pointer: Any, lanes: Any) -> None:
    values = cgutils.unpack_tuple(builder, lanes)
    vector = ir.VectorType(_WORD, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _INT(lane))
    pointer = builder.bitcast(pointer, vector.type.as_pointer())
    builder.store(builder.add(builder.load(pointer, align=8), vector), pointer, align=8)


@intrinsic
def add_lanes(_typing: Any, array: Any, _index: Any, lanes: Any) -> Any:
    """Do `array.flat[index : index + len(lanes)] += lanes` for int64, as one vector add."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _add_lanes(builder, _address(context, builder, array, args[0], args[1]), args[2])

    return types.void(array, types.uint64, types.UniTuple(types.int64, lanes.count)), emit


def unrolled_adds(most: int, stride: int) -> Any:
    """Return an intrinsic that adds lanes to the cell `j * stride + values[j]` for each j < count.

    The count is 1 to `most`. It jumps into a row of adds, each of which is then two instructions.
    """

    @intrinsic
    def add_to_cells(_typing: Any, cells: Any, values: Any, _count: Any, lanes: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            blocks = [builder.append_basic_block() for _ in range(most + 1)]
            jump = builder.switch(args[2], blocks[0])
            for j in range(most):
                jump.add_case(_WORD(j + 1), blocks[j + 1])
                builder.position_at_end(blocks[j + 1])
                value = builder.load(_address(context, builder, values, args[1], _WORD(j)))
                first = _address(context, builder, cells, args[0], _WORD(j * stride * lanes.count))
                offset = builder.mul(builder.zext(value, _WORD), _WORD(lanes.count))
                _add_lanes(builder, builder.gep(first, [offset]), args[3])
                builder.branch(blocks[j])
            builder.position_at_end(blocks[0])

        lanes_type = types.UniTuple(types.int64, lanes.count)
        return types.void(cells, values, types.int64, lanes_type), emit

    return add_to_cells


@intrinsic
def choose(_typing: Any, _condition: Any, first: Any, _second: Any) -> Any:
    """Return `first if condition else second`, which the compiler may not make a branch."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    first = types.unliteral(first)
    return first(types.boolean, first, first), emit


@intrinsic
def lowest_bit(_typing: Any, _word: Any) -> Any:
    """Return the position of the lowest set bit of a uint64 that is not 0."""
    return types.uint64(types.uint64), lambda _c, b, _s, args: b.cttz(args[0], ir.IntType(1)(1))


class _MaskType(types.Type):
    """MASK_WORDS words, which stay in vector registers."""


@register_model(_MaskType)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _MASK)


_mask = _MaskType("mask")


def _mask_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    first = _address(context, builder, signature.args[0], args[0], _WORD(0))
    return builder.gep(builder.bitcast(first, _MASK.as_pointer()), [args[1]])


@intrinsic
def load_mask(_typing: Any, array: Any, _index: Any) -> Any:
    """Return a row of a contiguous uint64 array of shape (masks, MASK_WORDS)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_mask_address(context, builder, signature, args), align=8)

    return _mask(array, types.uint64), emit


@intrinsic
def store_mask(_typing: Any, array: Any, _index: Any, _value: Any) -> Any:
    """Set a row of an array that `load_mask` takes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _mask_address(context, builder, signature, args), align=8)

    return types.void(array, types.uint64, _mask), emit


@intrinsic
def xor_masks(_typing: Any, _first: Any, _second: Any) -> Any:
    return _mask(_mask, _mask), lambda _c, builder, _s, args: builder.xor(*args)


@intrinsic
def blend_masks(_typing: Any, _condition: Any, _first: Any, _second: Any) -> Any:
    """Return the bits of `first` where those of `condition` are set, and else those of `second`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        condition, first, second = args
        return builder.xor(second, builder.and_(condition, builder.xor(first, second)))

    return _mask(_mask, _mask, _mask), emit


@intrinsic
def bytes_of_masks(_typing: Any, out: Any, _index: Any, masks: Any, _word: Any) -> Any:
    """Fill 64 bytes from `out.flat[index]` on, from one word in each of 8 consecutive masks.

    Bit b of byte i is bit i of `masks.flat[word + b * MASK_WORDS]`.
    """

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        bytes_type, lanes_type = (ir.VectorType(ir.IntType(bits), 64) for bits in (8, 1))
        found = bytes_type([0] * 64)
        for bit in range(8):
            index = builder.add(args[3], _WORD(bit * MASK_WORDS))
            word = builder.load(_address(context, builder, masks, args[2], index))
            with_bit = builder.add(found, bytes_type([1 << bit] * 64))
            found = builder.select(builder.bitcast(word, lanes_type), with_bit, found)
        first = _address(context, builder, out, args[0], args[1])
        builder.store(found, builder.bitcast(first, bytes_type.as_pointer()), align=1)

    return types.void(out, types.uint64, masks, types.uint64), emit


@intrinsic
def load_acquire(_typing: Any, array: Any, _index: Any) -> Any:
    """Load an int64 that another process writes. All its earlier writes are then visible."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _address(context, builder, signature.args[0], *args)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(array, types.int64), emit


@intrinsic
def store_release(_typing: Any, array: Any, _index: Any, _value: Any) -> Any:
    """Store an int64 for `load_acquire`, after all of this process's earlier writes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature.args[0], args[0], args[1])
        builder.store_atomic(args[2], pointer, "release", 8)

    return types.void(array, types.int64, types.int64), emit
