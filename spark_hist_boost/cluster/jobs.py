"""The `jobs` transport: a round is `broadcast`, a pandas UDF and `treeAggregate`.

It needs no port and no free slots, so it runs on any cluster. Most jobs do not carry the blocks:
a task lands where its partition is cached, and finds its shard in the executor's scratch files.
Partitions that do not are rebuilt from their blocks by a second job, within the same round.

Tasks cannot call the driver, so fetches travel in the broadcast too: the keys that any task wants,
which each names in its reply to the round before.
"""

import uuid
from dataclasses import replace
from functools import partial, reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.dataset import CELL, ROWS, SparkDataset
from spark_hist_boost.cluster.engine import Shared
from spark_hist_boost.cluster.failures import SPARK_ERRORS, as_loss
from spark_hist_boost.cluster.jobs_task import Call, Reply, answer_call, merge_replies
from spark_hist_boost.cluster.scratch import sweep
from spark_hist_boost.collective.message import Message, size_of, with_prefix
from spark_hist_boost.collective.owners import DriverOwners
from spark_hist_boost.collective.roles import FETCH, FETCHED, Costs, Program, Snapshot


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
        self._shared_program: Shared | None = None
        self._ticket: int | None = None  # whose keys are known

    def start(self, program: Program, snapshot: Snapshot) -> None:
        self._merge, self._snapshot = partial(merge_replies, program.merge), snapshot
        self._owners = DriverOwners(program, self.costs.workers)
        self._shared_program = self._engine.share(program.for_short_tasks())

    def ask(self, request: Message) -> Message:
        if FETCH not in request:
            return self._owners.settle(request, self._gather(Call(self._fit_id, request)))
        ticket, following = request[FETCH].tolist()
        if ticket != self._ticket:
            self._gather(Call(self._fit_id, ticket=ticket))
        fetched = request | with_prefix(FETCHED, self._owners.serve(self._keys))
        call = Call(self._fit_id, fetched, None if following == ticket else following)
        return self._owners.settle(request, self._gather(call))

    def consult(self, message: Message) -> Message:
        return self._owners.consult(message)

    def close(self) -> None:
        if self._engine.is_stopped:
            return
        if self._shared_program is not None:
            self._shared_program.destroy()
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
        program, shared = self._shared_program, self._engine.share(call)
        assert program is not None
        try:
            replies = frame.mapInPandas(
                lambda part: answer_call(program.value, shared.value, part), f"{CELL} binary"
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
