"""Kills a Python worker that freezes while it reads the user's rows.

Reading may rightly take any time, so the driver cannot give it a deadline. A second process listens
for the worker's heartbeat, and Spark then runs the task again.

What every task of ours needs from its Python worker.
"""

import gc
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from pyspark import TaskContext, cloudpickle

from spark_hist_boost import __version__

Task = Callable[[Iterator], Iterator]

_MANY_OBJECTS = 20_000
_LARGEST_CLOSURE = 1 << 19


def guarded(task: Task, share: Callable[[bytes], Any] | None = None) -> Task:
    """`task`, unpickled only once the worker is known to have this version of the package."""
    packed, wanted = cloudpickle.dumps(task), __version__
    is_large = len(packed) > _LARGEST_CLOSURE
    carried = share(packed) if share and is_large else SimpleNamespace(value=packed)
    # Spark shares a cache between equal plans, so one fit would unpersist another's.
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
        importlib.import_module(f"{name}.spark.tasks").shorten_collections()
        yield from loaded(batches)

    return run


def this_task() -> TaskContext:
    context = TaskContext.get()
    assert context is not None
    return context


def task_threads() -> int:
    return max(this_task().cpus(), 1)


def assigned_gpu() -> str | None:
    """Its address. None outside a task, and where Spark does not schedule GPUs."""
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return gpus.addresses[0] if gpus else None


def shorten_collections() -> None:
    """Spark collects garbage after each task, which takes 50 ms once Numba and pandas are loaded.

    Frozen objects are skipped. Freezing only when there are many new ones keeps a task's own
    garbage collectable.
    """
    if len(gc.get_objects()) > _MANY_OBJECTS:
        gc.collect()
        gc.freeze()


_LISTENER = """
import os, select, signal, sys
worker = os.getppid()
while select.select([0], [], [], float(sys.argv[1]))[0]:
    if not os.read(0, 4096):
        sys.exit()
os.kill(worker, signal.SIGKILL)
"""
_BEATS_IN_A_TIMEOUT = 5


@contextmanager
def killed_if_frozen(timeout: float) -> Iterator[None]:
    command, ended = [sys.executable, "-IS", "-c", _LISTENER, str(timeout)], threading.Event()
    listener = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def beat() -> None:
        with suppress(OSError):
            while listener.stdin and not ended.wait(timeout / _BEATS_IN_A_TIMEOUT):
                listener.stdin.write(b".")

    (heart := threading.Thread(target=beat, daemon=True)).start()
    with listener:
        try:
            yield
        finally:
            ended.set()
            heart.join()
