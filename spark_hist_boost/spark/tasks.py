"""What every Spark task of this package needs from its Python worker."""

import ctypes
import gc
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

from pyspark import TaskContext, cloudpickle

from spark_hist_boost import __version__, quota
from spark_hist_boost.spark.compat import active_context
from spark_hist_boost.spark.memory_cap import FRUGAL_ALLOCATORS, MemoryCap

Task = Callable[[Iterator], Iterator]

_LIBC = ctypes.CDLL(None)
_MANY_OBJECTS = 20_000
_LARGEST_CLOSURE = 1 << 19
_FIRST_DESCRIPTORS = range(3, 16)  # A worker's socket to the JVM is among them.


def guarded(task: Task, broadcast: Callable[[bytes], Any] | None = None) -> Task:
    """Wrap a task, so that only a worker with this version of the package unpickles it."""
    if context := active_context():
        _prepare_workers(context)
    packed, wanted = cloudpickle.dumps(task), __version__
    is_large = len(packed) > _LARGEST_CLOSURE
    carried = broadcast(packed) if broadcast and is_large else SimpleNamespace(value=packed)
    # Spark shares a cache between equal plans, so without this one fit would unpersist another's.
    unique = uuid.uuid4()

    def run(batches: Iterator, /) -> Iterator:
        # This function travels by value, so it must not refer to anything of the package.
        import importlib.util
        import pickle
        import sys

        name, _ = "spark_hist_boost", unique
        found = importlib.util.find_spec(name) and importlib.import_module(name).__version__
        if found != wanted:
            has = f"has version {found} of" if found else "lacks"
            raise ImportError(
                f"A worker's Python ({sys.executable}) {has} spark-hist-boost, and the driver's "
                f"has {wanted}. Install that version there, or set PYSPARK_PYTHON to a Python that "
                "has it."
            )
        loaded = pickle.loads(carried.value)
        yield from loaded(importlib.import_module(f"{name}.spark.tasks").begin_task(batches))

    return run


@lru_cache(maxsize=1)
def _prepare_workers(context: Any) -> None:
    """Set the variables and the path that this context's later Python workers start with."""
    setting = context.getConf().get
    if cap := MemoryCap.of(setting):
        cap.check()
        context.environment = FRUGAL_ALLOCATORS | context.environment
    # Spark sends a wheel of --py-files to the executors, but only YARN puts it on their path.
    for file in map(PurePosixPath, setting("spark.submit.pyFiles", "").split(",")):
        if file.match("spark_hist_boost-*.whl"):
            context._python_includes.append(file.name)


def this_task() -> TaskContext:
    context = TaskContext.get()
    assert context is not None
    return context


def task_threads() -> int:
    return max(min(this_task().cpus(), quota.cpus()), 1)


def executor_encrypts_disk() -> bool:
    """A task knows this even where a Connect server hides the setting from its client."""
    context = TaskContext.get()
    setting = context and context.getLocalProperty("spark.io.encryption.enabled")
    return (setting or "").strip().lower() == "true"


def assigned_gpu() -> str | None:
    """Return the address of this task's GPU, or None if Spark has assigned it none."""
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return gpus.addresses[0] if gpus else None


def begin_task(batches: Iterable) -> Iterator:
    """Spare a task two of Spark's waits, and return its input. Call it before reading any."""
    _shorten_collections()
    _acknowledge()
    return _acknowledged(batches)


def _shorten_collections() -> None:
    """Hide long-lived objects from the garbage collection that Spark runs after each task.

    That takes 50 ms once Numba and pandas are loaded. Freezing only when there are many new objects
    keeps a task's own garbage collectable.
    """
    if len(gc.get_objects()) > _MANY_OBJECTS:
        gc.collect()
        gc.freeze()


def _acknowledged(batches: Iterable) -> Iterator:
    """Yield a task's input, and acknowledge its start. A long input is left to the system."""
    for number, batch in enumerate(batches):
        if not number:
            _acknowledge()
        yield batch


def _acknowledge() -> None:
    """Acknowledge what the JVM has sent, at once. Otherwise a task stands still for 40 ms.

    The JVM holds back its last bytes until the earlier ones are acknowledged (Nagle's algorithm),
    and Linux delays that in the hope of a reply. The option does nothing to other descriptors.
    """
    if option := getattr(socket, "TCP_QUICKACK", None):
        on = ctypes.c_int(1)
        for descriptor in _FIRST_DESCRIPTORS:
            _LIBC.setsockopt(descriptor, socket.IPPROTO_TCP, option, ctypes.byref(on), 4)
