"""Large chunks wait for their next pass in scratch files, while Spark caches only their names.

A trip through the JVM's cache copies a chunk about ten times, which costs more than reading it
did. A task that lands away from its files fails with `StashMissed`, and the rows are read again.

A shard's arrays as memory-mapped files on its executor.

Python workers have no affinity to partitions, so state that is to outlive a task cannot stay in a
process. The files are only a cache of the blocks that Spark has persisted.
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

from spark_hist_boost.folders import private_folder
from spark_hist_boost.spark.failures import SPARK_ERRORS
from spark_hist_boost.spark.session import Engine, Overdue
from spark_hist_boost.spark.tasks import this_task

_SWEEP_SECONDS = 10.0


class FileStore:
    def __init__(self, folder: Path) -> None:
        """`folder` lies within a private one."""
        self._folder = folder
        self._mapped: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        """Raises KeyError if the file is gone or cut short."""
        if name not in self._mapped:
            try:
                np.load(self._path(name), mmap_mode="r")  # "r+" would pad a short file with zeros
                self._mapped[name] = np.asarray(np.load(self._path(name), mmap_mode="r+"))
            except (FileNotFoundError, EOFError, ValueError) as error:
                raise KeyError(name) from error
        return self._mapped[name]

    def __setitem__(self, name: str, array: np.ndarray) -> None:
        """On a full disk the array stays in this process, and the next one finds it missing."""
        self._mapped.pop(name, None)
        self._path(name).unlink(missing_ok=True)  # overwriting would pull pages from under a reader
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.save(self._path(name), array)
            self[name]  # NumPy misses an error in writing a file's last bytes
        except (OSError, KeyError):
            self._path(name).unlink(missing_ok=True)
            self._mapped[name] = array

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npy"


def fit_folder(fit_id: str) -> Path:
    return private_folder(_path_of(fit_id))


def _path_of(fit_id: str) -> Path:
    """In the executor's own local folder, which Spark removes when the executor ends."""
    return Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], f"hist-boost-{fit_id}")


@contextmanager
def locked_folder(fit_id: str, partition: int) -> Iterator[Path | None]:
    """A partition's folder. None if another attempt at the task has it, or the disk is full."""
    with ExitStack() as held:
        try:
            folder: Path | None = fit_folder(fit_id) / str(partition)
            lock = held.enter_context(open(f"{folder}.lock", "w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            folder = None
        yield folder


def sweep(engine: Engine, fit_id: str, where: DataFrame) -> None:
    """Remove a fit's folder from the executors on which the partitions of `where` run."""

    def remove(batches: Iterator) -> Iterator:
        shutil.rmtree(_path_of(fit_id), ignore_errors=True)
        for _ in batches:  # Spark discards a worker that leaves input unread
            yield from ()

    with suppress(Overdue, *SPARK_ERRORS):  # the rest go with their executor
        engine.within(_SWEEP_SECONDS, where.mapInArrow(remove, "unused int").collect)


_LEAST_BYTES = 1 << 20  # smaller chunks are not worth the job that removes the files


class StashMissed(Exception):
    """A chunk's file is on another machine, gone, or cut short."""


@dataclass(frozen=True)
class Stash:
    fit_id: str
    partitions: int  # only the first this many use it

    def put(self, packed: bytes) -> bytes | None:
        """A small pickle that loads as `packed` does. None if the chunk is to stay in its cell."""
        if len(packed) < _LEAST_BYTES or this_task().partitionId() >= self.partitions:
            return None
        with suppress(OSError), ExitStack() as undoing:  # the disk may be full
            path = fit_folder(self.fit_id) / uuid.uuid4().hex
            undoing.callback(path.unlink)
            path.write_bytes(packed)
            undoing.pop_all()
            return pickle.dumps(_Ticket(path))
        return None


@dataclass(frozen=True)
class _Ticket:
    path: Path

    def __reduce__(self) -> tuple:
        return _redeem, (self.path,)


def _redeem(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise StashMissed(str(error)) from None
