"""Living under `spark.executor.pyspark.memory`, which caps each Python worker's address space.

Spark divides the setting among an executor's tasks, and applies each share as RLIMIT_AS. That also
counts libraries, mapped files and what allocators reserve but never touch. A worker at its cap
fails in whichever library allocates next, with an error that does not name the setting.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from spark_hist_boost.errors import InputError

SETTING = "spark.executor.pyspark.memory"
# Otherwise Arrow reserves 1 GB at its first allocation, and glibc 64 MB for each thread.
FRUGAL_ALLOCATORS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}

_LEAST_MB = 512  # The libraries do not load in less.
_ADVISED_MB = 1024  # This leaves room to compile the kernels, and for some rows.
_UNIT_MB = {"b": 2**-20, "k": 2**-10, "": 1, "m": 1, "g": 2**10, "t": 2**20, "p": 2**30}
# Native code aborts where Python would raise, so a crashed worker is among the symptoms.
_SYMPTOM = re.compile(
    r"MemoryError|Cannot allocate memory|bad_alloc|failed to map segment|load shared object"
    r"|can't start new thread|Python worker exited unexpectedly"
)


class MemoryCap(NamedTuple):
    """An executor's allowance for Python, and the number of workers that share it."""

    megabytes: int
    workers: int

    @classmethod
    def of(cls, setting: Callable[[str, str], str | None]) -> "MemoryCap | None":
        """Read the cap through `setting(key, default)`. Return None if there is none."""
        size = re.match(r"\s*(\d+)([bkmgtp]?)", str(setting(SETTING, "0")).lower())
        if not size or not (megabytes := int(int(size[1]) * _UNIT_MB[size[2]])):
            return None
        cores, cpus = (setting(f"spark.{key}", "1") or 1 for key in ("executor.cores", "task.cpus"))
        return cls(megabytes, max(int(float(cores) / float(cpus)), 1))

    def check(self) -> None:
        """Refuse a cap under which no task could start."""
        if self.megabytes < _LEAST_MB * self.workers:
            raise InputError(self.advice)

    @property
    def advice(self) -> str:
        figure = max(2 * self.megabytes, _ADVISED_MB * self.workers)
        return (
            f"{SETTING} leaves each Python worker only {self.megabytes // self.workers} MB of "
            f"address space. Set it to {figure}m or more, or unset it and raise "
            "spark.executor.memoryOverhead."
        )


def shows_lack_of_memory(failure: str) -> bool:
    return bool(_SYMPTOM.search(failure))
