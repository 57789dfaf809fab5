"""The `jobs` transport: a round is `broadcast`, a pandas UDF and `treeAggregate`.

It needs no port and no free slots, so it runs on any cluster. Most jobs do not carry the blocks:
a task lands where its partition is cached, and finds its shard in the executor's scratch files.
Partitions that do not are rebuilt from their blocks by a second job, within the same round.

Tasks cannot call the driver, so fetches travel in the broadcast too: the keys that any task wants,
which each names in its reply to the round before.

The executors' side of the `jobs` transport: the pandas UDF that answers one round.
"""

import pickle
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.collective.message import Merge, Message, size_of, with_prefix
from spark_hist_boost.collective.reducers import DriverReducers
from spark_hist_boost.collective.roles import (
    FETCH,
    FETCHED,
    Costs,
    OutOfStep,
    ParallelStrategy,
    Snapshot,
)
from spark_hist_boost.collective.worker import Worker, lay_out, merge_answers
from spark_hist_boost.spark.dataset import CELL, ROWS, SparkDataset
from spark_hist_boost.spark.failures import SPARK_ERRORS, as_loss
from spark_hist_boost.spark.scratch import FileStore, locked_folder, sweep
from spark_hist_boost.spark.session import Shared, merge_present, pack
from spark_hist_boost.spark.tasks import shorten_collections, task_threads, this_task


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
    strategy: ParallelStrategy, call: Call, frames: Iterable[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    shorten_collections()
    partition = this_task().partitionId()
    if call.snapshot is None or partition in call.rebuilding:
        scratch = locked_folder(call.fit_id, partition) if call.fit_id else nullcontext()
        with scratch as folder:
            if call.snapshot is None:
                reply = _resume(strategy, call, folder) or Reply(missed=frozenset([partition]))
            else:
                worker = _rebuilt(strategy, folder, frames)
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


def _resume(strategy: ParallelStrategy, call: Call, folder: Path | None) -> Reply | None:
    try:
        return _reply(Worker(strategy, _stores(folder)), call) if folder else None
    except (KeyError, OutOfStep):
        return None


def _rebuilt(
    strategy: ParallelStrategy, folder: Path | None, frames: Iterable[pd.DataFrame]
) -> Worker:
    blocks = (pickle.loads(cell) for frame in frames for cell in frame[CELL])
    if folder is None:
        return Worker.in_memory(strategy, blocks, task_threads())
    shutil.rmtree(folder, ignore_errors=True)
    stores = _stores(folder)
    lay_out(strategy, blocks, stores)
    return Worker(strategy, stores)


class JobsTransport:
    name = "jobs"

    def __init__(self, blocks: SparkDataset) -> None:
        self._blocks, self._engine = blocks, blocks.engine
        partitions, settings = blocks.partitions, blocks.engine.settings
        self._without_cells = blocks.frame.select(ROWS)
        self._everyone = frozenset(range(partitions))
        self._fit_id = None if settings.encrypts_disk else uuid.uuid4().hex
        self._has_scratch = False
        answer_bytes = min(settings.max_result_bytes // (2 * partitions), 64 << 20)
        self.costs = Costs(round_seconds=0.15, workers=partitions, answer_bytes=answer_bytes)
        self.bytes_moved = self.bytes_to_driver = 0
        self._shared_strategy: Shared | None = None
        self._ticket: int | None = None  # whose keys are known

    def start(self, strategy: ParallelStrategy, snapshot: Snapshot) -> None:
        self._merge, self._snapshot = partial(merge_replies, strategy.merge), snapshot
        self._reducers = DriverReducers(strategy, self.costs.workers)
        self._shared_strategy = self._engine.share(strategy.for_short_tasks())

    def ask(self, request: Message) -> Message:
        if FETCH not in request:
            return self._reducers.reduce(request, self._gather(Call(self._fit_id, request)))
        ticket, following = request[FETCH].tolist()
        if ticket != self._ticket:
            self._gather(Call(self._fit_id, ticket=ticket))
        fetched = request | with_prefix(FETCHED, self._reducers.serve(self._keys))
        call = Call(self._fit_id, fetched, None if following == ticket else following)
        return self._reducers.reduce(request, self._gather(call))

    def consult(self, message: Message) -> Message:
        return self._reducers.consult(message)

    def close(self) -> None:
        if self._engine.is_stopped:
            return
        if self._shared_strategy is not None:
            self._shared_strategy.destroy()
        if self._has_scratch and self._fit_id:
            sweep(self._engine, self._fit_id, self._without_cells)

    def _gather(self, call: Call) -> list[Message]:
        """The merged answer, if the call has a request. Keeps the keys, if it has a ticket."""
        replies = [self._run(call, self._without_cells)] if self._has_scratch else []
        if missed := replies[0].missed if replies else self._everyone:
            self._has_scratch = self._fit_id is not None
            cells = self._blocks.frame.select(CELL).where(sql.spark_partition_id().isin(*missed))
            rebuilding = replace(call, rebuilding=missed, snapshot=self._snapshot())
            replies.append(self._run(rebuilding, cells))
        reply = reduce(self._merge, replies)
        if reply.keys is not None:
            self._ticket, self._keys = call.ticket, reply.keys
        return [] if reply.answer is None else [reply.answer]

    def _run(self, call: Call, frame: DataFrame) -> Reply:
        strategy, shared = self._shared_strategy, self._engine.share(call)
        assert strategy is not None
        try:
            replies = frame.mapInPandas(
                lambda part: answer_call(strategy.value, shared.value, part), f"{CELL} binary"
            )
            reply = self._engine.patiently(
                lambda: self._engine.tree_aggregate(
                    replies.select(CELL), self._merge, self.costs.workers
                )
            )
        except SPARK_ERRORS as error:
            raise as_loss(error) from None
        finally:
            if not self._engine.is_stopped:
                shared.destroy()
        sent = size_of(call.request or {}) + size_of(call.snapshot or {})
        self.bytes_moved += sent * len(call.rebuilding or self._everyone) + reply.bytes_sent
        self.bytes_to_driver += reply.bytes_sent
        return reply
