"""The executors' side of the `jobs` transport: the pandas UDF that answers one round."""

import pickle
import shutil
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import pandas as pd

from spark_hist_boost.cluster.dataset import CELL, pack
from spark_hist_boost.cluster.scratch import FileStore, locked_folder
from spark_hist_boost.cluster.tasks import shorten_collections, task_threads, this_task
from spark_hist_boost.rounds.message import Message, size_of
from spark_hist_boost.rounds.roles import OutOfStep, Program
from spark_hist_boost.rounds.worker import Merge, Worker, lay_out, merge_answers


@dataclass(frozen=True)
class Call:
    """What a job broadcasts."""

    fit_id: str | None  # names the scratch folder; None where there must be no files
    request: Message | None = None  # to answer
    ticket: int | None = None  # whose keys to name
    # Only in a job that also carries the blocks: who is to answer, from what state.
    rebuilding: frozenset[int] = frozenset()
    snapshot: Message | None = None


@dataclass(frozen=True)
class Reply:
    answer: Message | None = None
    keys: Message | None = None
    missed: frozenset[int] = frozenset()  # partitions that had no usable scratch files
    bytes_sent: int = 0


@dataclass(frozen=True)
class Replies:
    """`treeAggregate` fixes which replies meet in a task, but not their order, which float sums
    depend on. So they are only gathered, and merged in order when they leave the task.
    """

    merge: Merge
    by_partition: dict[int, Reply]

    def joined(self, other: "Replies") -> "Replies":
        return Replies(self.merge, self.by_partition | other.by_partition)

    def merged(self) -> Reply:
        """Consumes the replies."""
        replies = [self.by_partition[partition] for partition in sorted(self.by_partition)]
        answers = [reply.answer for reply in replies if reply.answer is not None]
        keys = [reply.keys for reply in replies if reply.keys is not None]
        return Reply(
            reduce(partial(merge_answers, self.merge), answers) if answers else None,
            reduce(self.merge, keys) if keys else None,
            frozenset().union(*(reply.missed for reply in replies)),
            sum(reply.bytes_sent for reply in replies),
        )

    def __reduce__(self) -> tuple:
        if len(self.by_partition) > 1:
            first, merged = min(self.by_partition), self.merged()
            self.by_partition.clear()
            self.by_partition[first] = merged
        return Replies, (self.merge, self.by_partition)


def answer_call(
    program: Program, call: Call, frames: Iterable[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    shorten_collections()
    partition = this_task().partitionId()
    if call.snapshot is None or partition in call.rebuilding:
        scratch = locked_folder(call.fit_id, partition) if call.fit_id else nullcontext()
        with scratch as folder:
            if call.snapshot is None:
                reply = _resume(program, call, folder) or Reply(missed=frozenset([partition]))
            else:
                worker = _rebuilt(program, folder, frames)
                worker.restore(call.snapshot)
                reply = _reply(worker, call)
        yield pd.DataFrame({CELL: [pack(Replies(program.merge, {partition: reply}))]})
    for _ in frames:  # Spark discards a worker that leaves input unread
        pass


def _reply(worker: Worker, call: Call) -> Reply:
    answer = None if call.request is None else worker.answer(call.request)
    keys = None if call.ticket is None else worker.wants(call.ticket)
    return Reply(answer, keys, bytes_sent=size_of(answer or {}) + size_of(keys or {}))


def _stores(folder: Path) -> list[FileStore]:
    return [FileStore(folder / str(thread)) for thread in range(task_threads())]


def _resume(program: Program, call: Call, folder: Path | None) -> Reply | None:
    try:
        return _reply(Worker(program, _stores(folder)), call) if folder else None
    except (KeyError, OutOfStep):
        return None


def _rebuilt(program: Program, folder: Path | None, frames: Iterable[pd.DataFrame]) -> Worker:
    blocks = (pickle.loads(cell) for frame in frames for cell in frame[CELL])
    if folder is None:
        return Worker.in_memory(program, blocks, task_threads())
    shutil.rmtree(folder, ignore_errors=True)
    lay_out(program, blocks, _stores(folder))
    return Worker(program, _stores(folder))
