"""Large chunks wait for their next pass in scratch files, while Spark caches only their names.

A trip through the JVM's cache copies a chunk about ten times, which costs more than reading it
did. A task that lands away from its files fails with `StashMissed`, and the rows are read again.
"""

import pickle
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spark_hist_boost.cluster.scratch import fit_folder
from spark_hist_boost.cluster.tasks import this_task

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
