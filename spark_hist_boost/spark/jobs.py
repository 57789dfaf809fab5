"""The `jobs` transport: a round is a `broadcast`, a pandas UDF and `treeAggregate`.

It needs no port and no free slots, so it runs on any cluster. Most jobs do not carry the blocks:
a task lands where its partition is cached, and finds its shard in the executor's scratch files.
Shards that are not found are rebuilt from their blocks by a second job, within the same round.

Tasks cannot call the driver, so fetched values travel in the broadcast too. It has those of all
keys that any task named in its reply to the round before.
"""

import pickle
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.collective.message import Merge, Message, size_of, with_prefix
from spark_hist_boost.collective.roles import (
    FETCH,
    FETCHED,
    Costs,
    OutOfStep,
    ParallelStrategy,
    Snapshot,
    Transport,
)
from spark_hist_boost.collective.worker import DriverReducer, Worker, merge_answers
from spark_hist_boost.spark.compat import is_stopped
from spark_hist_boost.spark.dataset import CELL, SparkDataset
from spark_hist_boost.spark.failures import SPARK_ERRORS, as_loss
from spark_hist_boost.spark.rounds import RepeatedJob
from spark_hist_boost.spark.scratch import FileStore, locked_folder, remove_scratch
from spark_hist_boost.spark.session import merge_present, pack_tightly
from spark_hist_boost.spark.task_memory import thread_arena
from spark_hist_boost.spark.tasks import task_threads, this_task


@dataclass(frozen=True)
class _Call:
    """What a job broadcasts."""

    fit_id: str | None  # the scratch folder's name, or None if there must be no files
    request: Message | None = None  # what the shards are to answer
    fetch_id: int | None = None  # the fetch whose keys they are to name
    # A job that carries the blocks also says which partitions to rebuild, and to which state.
    rebuilding: frozenset[int] = frozenset()
    snapshot: Message | None = None


@dataclass(frozen=True)
class _Reply:
    """What a task returns. The answer and the keys are None unless they were asked for."""

    answer: Message | None = None
    keys: Message | None = None
    missed: frozenset[int] = frozenset()  # partitions that had no usable scratch files
    bytes_sent: int = 0


class JobsTransport(Transport):
    """Runs each round as a Spark job over the persisted blocks. The reducer is on the driver."""

    name = "jobs"

    def __init__(self, blocks: SparkDataset) -> None:
        partitions, settings = blocks.partitions, blocks.runner.settings
        self._blocks, self._runner = blocks.frame, blocks.runner
        self._without_cells = blocks.without_cells()
        self._all_partitions = frozenset(range(partitions))
        self._fit_id = None if settings.encrypts_disk else uuid.uuid4().hex
        self._has_scratch = False
        self._strategy: Any = None  # its broadcast
        self._fetch_id: int | None = None  # the fetch whose keys are known
        answer_bytes = min(settings.max_result_bytes // (2 * partitions), 64 << 20)
        self.costs = Costs(round_seconds=0.15, workers=partitions, answer_bytes=answer_bytes)
        self.bytes_moved = self.bytes_to_driver = 0

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        self._merge, self._snapshot = partial(_merge_replies, strategy.merge), snapshot
        self._reducer = DriverReducer(strategy, self.costs)
        self._strategy = self._runner.broadcast(strategy.for_short_tasks())
        self._resuming = self._job_over(self._without_cells)

    def ask(self, request: Message) -> Message:
        call = _Call(self._fit_id, request)
        if FETCH in request:
            fetch_id, next_id = request[FETCH].tolist()
            if fetch_id != self._fetch_id:
                self._call_all(_Call(self._fit_id, fetch_id=fetch_id))
            fetched = request | with_prefix(FETCHED, self._reducer.serve(self._keys))
            call = _Call(self._fit_id, fetched, None if next_id == fetch_id else next_id)
        answer = self._call_all(call)
        assert answer is not None
        return self._reducer.reduce(request, [answer])

    def consult(self, message: Message) -> Message:
        return self._reducer.consult(message)

    def close(self) -> None:
        if is_stopped(self._runner.spark):
            return
        if self._strategy is not None:
            self._strategy.destroy()
        if self._has_scratch and self._fit_id:
            remove_scratch(self._runner, self._fit_id, self._without_cells)

    def _call_all(self, call: _Call) -> Message | None:
        """Have every shard reply, rebuilt if need be. Keep the keys, and return the answer."""
        replies = [self._run_job(call, self._resuming)] if self._has_scratch else []
        missed = replies[0].missed if replies else self._all_partitions
        if missed:
            self._has_scratch = self._fit_id is not None
            cells = self._blocks.select(CELL).where(sql.spark_partition_id().isin(*missed))
            rebuild = replace(call, rebuilding=missed, snapshot=self._snapshot())
            replies.append(self._run_job(rebuild, self._job_over(cells)))
        reply = reduce(self._merge, replies)
        if reply.keys is not None:
            self._fetch_id, self._keys = call.fetch_id, reply.keys
        return reply.answer

    def _job_over(self, frame: DataFrame) -> RepeatedJob:
        strategy = self._strategy

        def udf(call: _Call, frames: Iterator) -> Iterator[pd.DataFrame]:
            return _run_task(strategy.value, call, frames)

        return RepeatedJob(self._runner, frame, self.costs.workers, udf, self._merge)

    def _run_job(self, call: _Call, job: RepeatedJob) -> _Reply:
        try:
            reply: _Reply = job(call)
        except SPARK_ERRORS as error:
            raise as_loss(error) from None
        sent = size_of(call.request or {}) + size_of(call.snapshot or {})
        self.bytes_moved += sent * len(call.rebuilding or self._all_partitions) + reply.bytes_sent
        self.bytes_to_driver += reply.bytes_sent
        return reply


def _run_task(strategy: ParallelStrategy, call: _Call, frames: Iterable) -> Iterator[pd.DataFrame]:
    """Reply to a call for one partition. This is the pandas UDF."""
    partition = this_task().partitionId()
    if call.snapshot is None or partition in call.rebuilding:
        scratch = locked_folder(call.fit_id, partition) if call.fit_id else nullcontext()
        with scratch as folder:
            if call.snapshot is None:
                reply = _resume(strategy, call, folder) or _Reply(missed=frozenset([partition]))
            else:
                worker = _rebuild(strategy, folder, frames)
                worker.restore(call.snapshot)
                reply = _reply(worker, call)
        yield pd.DataFrame({CELL: [pack_tightly(reply)]})
    for _ in frames:  # Spark discards a worker that leaves input unread.
        pass


def _resume(strategy: ParallelStrategy, call: _Call, folder: Path | None) -> _Reply | None:
    """Reply from the scratch files, or return None if they are missing or stale."""
    try:
        return _reply(Worker(strategy, _stores(folder)), call) if folder else None
    except (KeyError, OutOfStep):
        return None


def _rebuild(strategy: ParallelStrategy, folder: Path | None, frames: Iterable) -> Worker:
    blocks = (pickle.loads(cell) for frame in frames for cell in frame[CELL])
    if folder is None:
        return Worker.in_memory(strategy, blocks, task_threads())
    shutil.rmtree(folder, ignore_errors=True)
    stores = _stores(folder)
    for store in stores:  # Laying out keeps within the task's memory.
        store.arena = thread_arena(len(stores))
    return Worker.build(strategy, blocks, stores)


def _stores(folder: Path) -> list[FileStore]:
    return [FileStore(folder / str(thread)) for thread in range(task_threads())]


def _reply(worker: Worker, call: _Call) -> _Reply:
    answer = None if call.request is None else worker.answer(call.request)
    keys = None if call.fetch_id is None else worker.wants(call.fetch_id)
    return _Reply(answer, keys, bytes_sent=size_of(answer or {}) + size_of(keys or {}))


def _merge_replies(merge: Merge, first: _Reply, second: _Reply) -> _Reply:
    """Merge two replies, both of which are consumed."""
    return _Reply(
        merge_present(partial(merge_answers, merge), first.answer, second.answer),
        merge_present(merge, first.keys, second.keys),
        first.missed | second.missed,
        first.bytes_sent + second.bytes_sent,
    )
