"""Scratch files in an executor's local folder. They are only a cache, so any may be lost.

*Spill files* hold large chunks of rows between two passes, while Spark caches only their names. A
trip through the JVM's cache copies a chunk about ten times, which costs more than reading it did.
A task that lands away from its files fails with `SpillFileLost`, and the rows are read again.

A `FileStore` holds a shard's arrays under `jobs`. Python workers have no affinity to partitions,
so state that is to outlive a task cannot stay in a process. Lost shards are rebuilt from blocks.
"""

import fcntl
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.arena import Arena
from spark_hist_boost.folders import private_folder
from spark_hist_boost.spark.failures import SPARK_ERRORS
from spark_hist_boost.spark.recovery import DeadlineMissed
from spark_hist_boost.spark.session import JobRunner
from spark_hist_boost.spark.tasks import executor_encrypts_disk, this_task

_LEAST_SPILLED_BYTES = 1 << 20  # Smaller chunks are not worth the job that removes the files.
_REMOVAL_SECONDS = 10.0


class SpillFileLost(Exception):
    """A chunk's file is on another machine, gone, or cut short."""


@dataclass(frozen=True)
class SpillFiles:
    """One fit's spill files, which only its first `partitions` partitions write."""

    fit_id: str
    partitions: int

    def write(self, chunk: Any) -> bytes | None:
        """Return a small pickle that loads as the chunk, or None if that is not spilled."""
        if this_task().partitionId() >= self.partitions or _size_of(chunk) < _LEAST_SPILLED_BYTES:
            return None
        with suppress(OSError), ExitStack() as on_failure:  # The disk may be full.
            path = _writable_folder(self.fit_id) / uuid.uuid4().hex
            on_failure.callback(path.unlink)
            with path.open("wb") as file:
                pickle.dump(chunk, file, pickle.HIGHEST_PROTOCOL)
            on_failure.pop_all()
            return pickle.dumps(_SpilledChunk(path))
        return None


class FileStore:
    """A `Store` of memory-mapped files. `folder` must lie within a private one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.arena = folder, Arena()
        self._mapped: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        """Map an array, or raise KeyError if its file is gone or cut short."""
        if name not in self._mapped:
            path = self._folder / f"{name}.npy"
            try:
                np.load(path, mmap_mode="r")  # "r+" would pad a short file with zeros.
                self._mapped[name] = np.asarray(np.load(path, mmap_mode="r+"))
            except (FileNotFoundError, EOFError, ValueError) as error:
                raise KeyError(name) from error
        return self._mapped[name]

    def __setitem__(self, name: str, array: np.ndarray) -> None:
        """Save an array. On a full disk it stays in this process, and the next one misses it."""
        path = self._folder / f"{name}.npy"
        self._mapped.pop(name, None)
        path.unlink(missing_ok=True)  # Overwriting would pull pages from under a reader.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.save(path, array)
            self[name]  # NumPy misses an error in writing a file's last bytes, so read it back.
        except (OSError, KeyError):
            path.unlink(missing_ok=True)
            self._mapped[name] = array


@contextmanager
def locked_folder(fit_id: str, partition: int) -> Iterator[Path | None]:
    """Yield a partition's folder, or None if another task has locked it or the disk is full."""
    with ExitStack() as held:
        try:
            folder: Path | None = _writable_folder(fit_id) / str(partition)
            lock = held.enter_context(open(f"{folder}.lock", "w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            folder = None
        yield folder


def remove_scratch(runner: JobRunner, fit_id: str, where: DataFrame) -> None:
    """Remove a fit's folder from the executors on which the partitions of `where` run."""

    def remove(batches: Iterator) -> Iterator:
        shutil.rmtree(_fit_folder(fit_id), ignore_errors=True)
        for _ in batches:  # Spark discards a worker that leaves input unread.
            yield from ()

    with suppress(DeadlineMissed, *SPARK_ERRORS):  # What is left goes with its executor.
        runner.run_once(where.mapInArrow(remove, "unused int").collect, _REMOVAL_SECONDS)


def _size_of(chunk: Any) -> int:
    """Return the length of a chunk's pickle, without copying its arrays."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    return len(rest) + sum(array.raw().nbytes for array in arrays)


def _writable_folder(fit_id: str) -> Path:
    if executor_encrypts_disk():
        raise PermissionError("Spark encrypts its files, and these would be plain")
    return private_folder(_fit_folder(fit_id))


def _fit_folder(fit_id: str) -> Path:
    """Return a path in the executor's local folder, which Spark removes when the executor ends."""
    return Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], f"hist-boost-{fit_id}")


@dataclass(frozen=True)
class _SpilledChunk:
    path: Path

    def __reduce__(self) -> tuple:
        return _load_spilled, (self.path,)


def _load_spilled(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise SpillFileLost(str(error)) from None
