"""How much memory a task's shards may use, and the worker that keeps within it.

A task shares its container with the executor's JVM and with the executor's other tasks, and its
machine with other executors. Its share is the least that any of these leaves it. What does not fit
goes to mapped files in the executor's local folder (`arena.py`). That costs little while the system
can cache them, so the estimate errs on the low side.

Spark gives the tasks of a DataFrame's action its configuration as local properties, under Spark
Connect too.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pyspark import TaskContext

from spark_hist_boost import quota
from spark_hist_boost.arena import Arena
from spark_hist_boost.collective.roles import DictStore, ParallelStrategy
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.spark.tasks import executor_encrypts_disk

_JVM_BYTES = 900 << 20  # what a JVM takes beside its heap, with Arrow's buffers
_LEAST_OVERHEAD = 384 << 20  # what Spark allows for that
_LEAST_BYTES = 128 << 20  # With less, a sweep's pieces would be too small to read quickly.

Conf = Callable[[str], str | None]


def build_worker(
    strategy: ParallelStrategy, blocks: Iterable, threads: int, *, encrypts_disk: bool
) -> Worker:
    """Return a task's worker. Where Spark encrypts its files, all of it stays in memory."""
    arenas = [Arena() if encrypts_disk else thread_arena(threads) for _ in range(threads)]
    return Worker.build(strategy, blocks, list(map(DictStore, arenas)))


def thread_arena(threads: int) -> Arena:
    """Return the arena for one of this task's threads. Tasks take the local folders in turn."""
    if (task := TaskContext.get()) is None or executor_encrypts_disk():
        return Arena()
    folders = os.environ["SPARK_LOCAL_DIRS"].split(",")
    limit = max(task_share(task.getLocalProperty, task.cpus()) // threads, _LEAST_BYTES)
    return Arena(limit, Path(folders[task.partitionId() % len(folders)]))


def task_share(conf: Conf, task_cpus: int) -> int:
    """Return the bytes that a task may still allocate. It may be negative."""
    master, machine_cpus = conf("spark.master") or "", os.cpu_count() or 1
    local = re.fullmatch(r"local(?:\[(\d+|\*).*\])?", master)
    heap = _bytes(conf("spark.driver.memory" if local else "spark.executor.memory") or "1g")
    jvm = heap + _JVM_BYTES
    if (conf("spark.memory.offHeap.enabled") or "").lower() == "true":
        jvm += _bytes(conf("spark.memory.offHeap.size") or "0", unit="b")
    if local:
        cores = quota.cpus() if local[1] == "*" else int(local[1] or 1)
    else:  # Unless told otherwise, only a standalone executor has more than one core.
        usual = quota.cpus() if master.startswith("spark:") else 1
        cores = int(conf("spark.executor.cores") or usual)
    beside_jvm = quota.container_memory() - jvm
    if master == "yarn":  # It need not use control groups: it also adds up the processes' sizes.
        beside_jvm = min(beside_jvm, _yarn_overhead(conf, heap) - _JVM_BYTES)
    task_cpus = max(task_cpus, 1)
    return min(
        beside_jvm // max(cores // task_cpus, 1) - quota.memory_in_use(),
        quota.machine_memory() * task_cpus // max(cores, machine_cpus),
        quota.process_memory(),
    )


def _yarn_overhead(conf: Conf, heap: int) -> int:
    """Return what Spark asks YARN for beside an executor's heap and off-heap memory."""
    factor = float(conf("spark.executor.memoryOverheadFactor") or 0.1)
    given = conf("spark.executor.memoryOverhead")
    overhead = _bytes(given) if given else max(int(heap * factor), _LEAST_OVERHEAD)
    return overhead + _bytes(conf("spark.executor.pyspark.memory") or "0")


def _bytes(size: str, unit: str = "m") -> int:
    """Parse a size that Spark has accepted, such as 512m or 4GB. A bare number is in `unit`."""
    number, suffix = re.findall(r"(\d+)([a-z]?)", size.lower())[0]
    return int(number) << 10 * "bkmgtp".index(suffix or unit)
