"""The executors' side of the `jobs` transport: the pandas UDF that answers one round."""

import pickle
import shutil
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from spark_hist_boost.cluster.dataset import CELL, pack
from spark_hist_boost.cluster.scratch import FileStore, locked_folder
from spark_hist_boost.cluster.tasks import shorten_collections, task_threads, this_task
from spark_hist_boost.rounds.message import Message, size_of
from spark_hist_boost.rounds.roles import OutOfStep, Program
from spark_hist_boost.rounds.worker import Worker, lay_out, merge_answers


@dataclass(frozen=True)
class Call:
    """What a job broadcasts."""

    fit_id: str | None  # names the scratch folder; None where there must be no files
    program: Program
    request: Message
    # Only in a job that also carries the blocks: who is to answer, from what state.
    rebuilding: frozenset[int] = frozenset()
    snapshot: Message | None = None


@dataclass(frozen=True)
class Reply:
    answer: Message | None = None
    missed: frozenset[int] = frozenset()  # partitions that had no usable scratch files
    bytes_sent: int = 0

    def merged(self, other: "Reply", program: Program) -> "Reply":
        answer = self.answer or other.answer
        if self.answer and other.answer:
            answer = merge_answers(program, self.answer, other.answer)
        return Reply(answer, self.missed | other.missed, self.bytes_sent + other.bytes_sent)


def answer_call(call: Call, frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    shorten_collections()
    partition = this_task().partitionId()
    if call.snapshot is None or partition in call.rebuilding:
        scratch = locked_folder(call.fit_id, partition) if call.fit_id else nullcontext()
        with scratch as folder:
            answer = (
                _resume(call, folder) if call.snapshot is None else _rebuild(call, folder, frames)
            )
        missed = frozenset([] if answer else [partition])
        yield pd.DataFrame({CELL: [pack(Reply(answer, missed, size_of(answer or {})))]})
    for _ in frames:  # Spark discards a worker that leaves input unread
        pass


def _stores(folder: Path) -> list[FileStore]:
    return [FileStore(folder / str(thread)) for thread in range(task_threads())]


def _resume(call: Call, folder: Path | None) -> Message | None:
    try:
        return Worker(call.program, _stores(folder)).answer(call.request) if folder else None
    except (KeyError, OutOfStep):
        return None


def _rebuild(call: Call, folder: Path | None, frames: Iterable[pd.DataFrame]) -> Message:
    assert call.snapshot is not None
    blocks = (pickle.loads(cell) for frame in frames for cell in frame[CELL])
    if folder is None:
        worker = Worker.in_memory(call.program, blocks, task_threads())
    else:
        shutil.rmtree(folder, ignore_errors=True)
        lay_out(call.program, blocks, _stores(folder))
        worker = Worker(call.program, _stores(folder))
    worker.restore(call.snapshot)
    return worker.answer(call.request)
