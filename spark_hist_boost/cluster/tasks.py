"""What every task of ours needs from its Python worker."""

import gc

from pyspark import TaskContext

_MANY_OBJECTS = 20_000


def this_task() -> TaskContext:
    context = TaskContext.get()
    assert context is not None
    return context


def task_threads() -> int:
    return max(this_task().cpus(), 1)


def shorten_collections() -> None:
    """Spark collects garbage after each task, which takes 50 ms once Numba and pandas are loaded.

    Frozen objects are skipped. Freezing only when there are many new ones keeps a task's own
    garbage collectable.
    """
    if len(gc.get_objects()) > _MANY_OBJECTS:
        gc.collect()
        gc.freeze()
