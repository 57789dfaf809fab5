"""The executors' side of the `jobs` transport: the pandas UDF that answers one round."""

import pickle
import shutil
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from spark_hist_boost.cluster.dataset import CELL
from spark_hist_boost.cluster.merging import merge_present, pack
from spark_hist_boost.cluster.scratch import FileStore, locked_folder
from spark_hist_boost.cluster.tasks import shorten_collections, task_threads, this_task
from spark_hist_boost.collective.message import Merge, Message, size_of
from spark_hist_boost.collective.roles import OutOfStep, Program
from spark_hist_boost.collective.worker import Worker, lay_out, merge_answers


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


def merge_replies(merge: Merge, first: Reply, second: Reply) -> Reply:
    """Consumes both."""
    return Reply(
        merge_present(partial(merge_answers, merge), first.answer, second.answer),
        merge_present(merge, first.keys, second.keys),
        first.missed | second.missed,
        first.bytes_sent + second.bytes_sent,
    )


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
        yield pd.DataFrame({CELL: [pack(reply)]})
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
    stores = _stores(folder)
    lay_out(program, blocks, stores)
    return Worker(program, stores)
