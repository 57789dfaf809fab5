"""A shard's arrays as memory-mapped files on its executor.

Python workers have no affinity to partitions, so state that is to outlive a task cannot stay in a
process. The files are only a cache of the blocks that Spark has persisted.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from pyspark.sql import DataFrame

from spark_hist_boost.cluster.engine import Engine, Overdue
from spark_hist_boost.cluster.failures import SPARK_ERRORS
from spark_hist_boost.folders import private_folder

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
